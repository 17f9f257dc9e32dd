"""How long does a training step of a probe take with the pocket model, here and at a release?

    python benchmarks/loop.py --release e63f2dc [PROBE ...]

Each version trains in a process of its own, on one thread, and saves every step to a run folder. The two take their
steps in turn, so whatever else the machine does slows both alike. The release has neither the pocket model nor the
probes, so it is given this code's model folder and the probes' source. The last column says how far apart their
adapters end, which only rounding should cause.

A third process takes the same steps with no run folder, as the runs of `wb.prove` do. The release cannot do that.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path
from statistics import fmean
from typing import Any

from compatibility import ROOT, adapter_distance, extract_release

import agentrl_wb as wb

WARM_UP = 2  # steps 0 and 1 are not timed


def load_probe(name: str, source: str) -> Any:
    """The probe `name` from the folder `source`, on top of whichever agentrl_wb this process imports."""
    if not (Path(wb.__file__).parent / "core" / "util").exists():  # the release keeps these modules one level up
        for module in ("errors", "seeds"):
            sys.modules[f"agentrl_wb.core.util.{module}"] = importlib.import_module(f"agentrl_wb.core.{module}")
    package = types.ModuleType("agentrl_wb.probes")  # without its index, which imports what the release lacks
    package.__path__ = [source]
    sys.modules[package.__name__] = package
    return getattr(importlib.import_module(f"agentrl_wb.probes.{name}"), name.capitalize())()


def build_trainer(job: dict[str, Any]) -> Any:
    probe = load_probe(job["probe"], job["source"])
    trainer_type = wb.Trainer
    saving = {"dir": job["dir"]}
    if job["dir"] is None:
        from agentrl_wb.train.unsaved import UnsavedTrainer

        trainer_type = UnsavedTrainer
        saving = {}
    return trainer_type(
        wb.Policy(job["model"], **job["options"]),
        probe,
        agent=probe.default_agent(),
        losses=[wb.losses.Clipped()],
        lr=probe.pocket_lr,
        tasks_per_step=probe.tasks_per_step,
        group_size=probe.group_size,
        eval_tasks=0,
        **saving,
    )


def work(job: dict[str, Any]) -> None:
    """Take a step for each line of input, and answer with its seconds."""
    answers = sys.stdout
    sys.stdout = sys.stderr
    steps = build_trainer(job).steps(job["steps"], progress=False)
    for _ in sys.stdin:
        wall = time.perf_counter()
        cpu = time.process_time()
        next(steps)
        seconds = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
        print(json.dumps(seconds), file=answers, flush=True)
    steps.close()


class Version:
    """A process that trains with the package in the folder `code`."""

    def __init__(self, code: Path, job: dict[str, Any], folder: Path | None) -> None:
        self.folder = folder
        self.seconds: list[dict[str, float]] = []
        command = [sys.executable, __file__, "--worker", json.dumps(job | {"dir": folder and str(folder)})]
        variables = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def step(self) -> None:
        print(file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit("A trainer stopped. Its error is above.")
        self.seconds.append(json.loads(answer))

    def milliseconds(self, clock: str) -> float:
        return 1000 * fmean(seconds[clock] for seconds in self.seconds[WARM_UP:])


def compare(job: dict[str, Any], root: Path) -> None:
    """Print the probe's rows of the table."""
    release = Version(root / "code", job, root / f"{job['probe']}-release")
    current = Version(ROOT, job, root / f"{job['probe']}-current")
    unsaved = Version(ROOT, job, None)
    with release.process, current.process, unsaved.process:
        for _ in range(job["steps"]):
            for version in (release, current, unsaved):
                version.step()

    distance = adapter_distance(release.folder, current.folder)
    for clock in ("wall", "cpu"):
        before = release.milliseconds(clock)
        cells = [job["probe"], clock, f"{before:.0f}"]
        for version in (current, unsaved):
            after = version.milliseconds(clock)
            cells += [f"{after:.0f}", f"{before / after:.2f}"]
        print("|", " | ".join([*cells, f"{distance:.0e}"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probes", nargs="*", default=["delay", "novel"])
    parser.add_argument("--release", default="e63f2dc")
    parser.add_argument("--steps", type=int, default=20, help="how many steps are timed")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(json.loads(options.worker))
        return

    policy = wb.pocket()
    job = {
        "model": policy.name,
        "options": {name: policy.options[name] for name in ("dtype", "lora_rank", "lora_layers")} | {"device": "cpu"},
        "source": str(ROOT / "agentrl_wb" / "probes"),
        "steps": WARM_UP + options.steps,
    }
    print("| Probe | Clock | Release, ms | Now, ms | Speed-up | Unsaved, ms | Speed-up | Adapters apart |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        extract_release(options.release, Path(folder) / "code")
        for probe in options.probes:
            compare(job | {"probe": probe}, Path(folder))


if __name__ == "__main__":
    main()
