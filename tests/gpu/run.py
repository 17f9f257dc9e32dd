"""Run the tests of this folder within 8 minutes: `python tests/gpu/run.py [arguments for pytest]`.

After one fault in a kernel, CUDA refuses all further work in that process. So on a GPU each file has a process of its
own. The files run side by side, since most of their time goes into compiling. On the CPU, one process runs them all.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from threading import Thread

import torch

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[1]
SECONDS = 430
PYTEST = ["-m", "pytest", "-v", "--tb=short", "--no-header", "--capture=tee-sys", "-m", "not (unsloth or vllm or gpu)"]
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OMP_NUM_THREADS": "1",
}
NOTHING_SELECTED = 5  # pytest's exit status


class Tests:
    """A pytest process on `path`, whose lines are printed as they come."""

    def __init__(self, path):
        self.name = path.stem.removeprefix("test_")
        self.process = subprocess.Popen(
            [sys.executable, "-u", *PYTEST, str(path), *sys.argv[1:]],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.printer = Thread(target=self._print_lines, daemon=True)
        self.printer.start()

    def outcome(self, deadline):
        try:
            status = self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return f"FAILED to end within {SECONDS} s"
        return {0: "passed", NOTHING_SELECTED: "had no test to run"}.get(status, f"FAILED with status {status}")

    def stop(self):
        """End the process, and the compilers that it started. The last line names a test that was left unfinished."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.printer.join(5)

    def _print_lines(self):
        for line in self.process.stdout:
            print(f"{self.name} | {line.rstrip()}\n", end="", flush=True)


def main():
    deadline = time.monotonic() + SECONDS
    if torch.cuda.is_available():
        print(f"Testing on {torch.cuda.get_device_name()}, with torch {torch.__version__}.", flush=True)
        paths = sorted(FOLDER.glob("test_*.py"))
    else:
        print("There is no GPU, so the same tests run on the CPU at a small size.", flush=True)
        paths = [FOLDER]

    started = [Tests(path) for path in paths]
    try:
        outcomes = {tests.name: tests.outcome(deadline) for tests in started}
    finally:
        for tests in started:
            tests.stop()
    for name, outcome in outcomes.items():
        print(f"{name} {outcome}.")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
