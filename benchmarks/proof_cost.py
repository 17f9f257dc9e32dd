"""The time and memory of a whole proof of one new estimator, from a cold start and with no cached baseline."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


def resident_bytes(process: psutil.Process) -> int:
    """Of `process` and its workers. Memory that they share is counted in each."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_info().rss
    return total


def main() -> None:
    estimator = f"{Path(__file__).with_name('reference_arms.py')}:discounted"
    program = Path(sys.executable).with_name("agentrl-wb")
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "prove", "--credit", estimator, "--dir", f"{folder}/proof"]
        began = time.perf_counter()
        proof = subprocess.Popen(command, env=os.environ | {"AGENTRL_WB_CACHE": f"{folder}/cache"})
        process = psutil.Process(proof.pid)
        peak = 0
        while proof.poll() is None:
            peak = max(peak, resident_bytes(process))
            time.sleep(0.5)
    print(f"{time.perf_counter() - began:.0f} s, and at most {peak / 1e9:.2f} GB in all processes")
    sys.exit(proof.returncode)


if __name__ == "__main__":
    main()
