"""Do costs grow as the work does? Exits with status 1 if a target is missed. docs/benchmarks.md holds the results."""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agentrl_wb as wb
from agentrl_wb.core.sampler import Sampler
from agentrl_wb.models.tiny import tiny_model

TURNS = ((20, 200), (40, 400))
MAX_RATIO = 15.0
GROUP_SIZE = 8
TASK_COUNT = 100_000
MAX_START_SECONDS = 3.0
EVALUATION = "step 0's evaluation"
PARTS = ["random", "window", "policy", "tasks"]


def timed(work: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """The result of `work`, and the seconds that it took. Earlier garbage is collected first."""
    gc.collect()
    began = time.perf_counter()
    result = work(*args, **kwargs)
    return result, time.perf_counter() - began


class Corridor(wb.Env):
    """Lasts exactly `turns` turns."""

    def __init__(self, turns: int) -> None:
        self.max_turns = turns

    def reset(self, task: wb.Task) -> wb.Step:
        return wb.Step("go", choices=["a", "b"])

    def step(self, action: str) -> wb.Step:
        return wb.Step("go on", choices=["a", "b"])


def play_save_load(sampler: Sampler, agent: wb.Agent | None, turns: int, file: Path) -> dict[str, float]:
    """The seconds of each stage, for one group of episodes."""
    played, play = timed(wb.rollout, sampler, Corridor(turns), tasks=1, group_size=GROUP_SIZE, agent=agent)
    _, save = timed(played.save, file)
    loaded, load = timed(wb.Rollouts.load, file)
    if loaded != played or any(len(episode.turns) != turns for episode in played.episodes):
        raise RuntimeError(f"The episodes of {turns} turns were cut short, or changed in the file.")
    return {"play": play, "save": save, "load": load, "all three": play + save + load}


def medians(trials: list[dict[str, float]]) -> dict[str, float]:
    return {stage: statistics.median(trial[stage] for trial in trials) for stage in trials[0]}


def report_turns(name: str, sampler: Sampler, agent: wb.Agent | None, repeats: int, folder: Path) -> list[str]:
    """Print how each stage grows with the turns, and return the targets that were missed."""
    file = folder / "rollouts.jsonl"
    play_save_load(sampler, agent, 5, file)  # to warm up
    missed = []
    for few, many in TURNS:
        trials: dict[int, list[dict[str, float]]] = {few: [], many: []}
        for _ in range(repeats):  # the sizes alternate, so that a slow spell of the machine affects both
            for turns in (few, many):
                trials[turns].append(play_save_load(sampler, agent, turns, file))
        short = medians(trials[few])
        long = medians(trials[many])
        for stage in short:
            ratio = long[stage] / short[stage]
            print(f"| {name} | {few} to {many} | {stage} | {short[stage]:.3f} s | {long[stage]:.3f} s | {ratio:.1f} |")
            if ratio > MAX_RATIO:
                missed.append(f"{name}, {few} to {many} turns, {stage}: {ratio:.1f} times")
    return missed


class FirstStepStarted(BaseException):
    """Ends a fit at the moment that is being measured."""


class StopAtFirstStep(wb.Curriculum):
    """A training step begins by asking its curriculum for tasks."""

    def propose(self, *args: Any, **kwargs: Any) -> Any:
        raise FirstStepStarted


def start_training(policy: wb.Policy, **options: Any) -> wb.Trainer:
    """Build a trainer, and run it up to the start of its first training step."""
    trainer = wb.Trainer(policy, wb.ToolEnv([], max_turns=1), curriculum=StopAtFirstStep(), **options)
    try:
        trainer.fit(1, progress=False)
    except FirstStepStarted:
        return trainer
    raise RuntimeError("The trainer never asked its curriculum for tasks.")


def start_and_refit(policy: wb.Policy, file: Path, held_out: bool) -> dict[str, float]:
    """The seconds until the first step less its evaluation, of that evaluation, and of an idle `fit`."""
    options = {"tasks": wb.load_tasks(file)}
    if held_out:
        train, test = options["tasks"].split(test=0.001, seed=0)
        options = {"tasks": train, "eval_tasks": test}
    with tempfile.TemporaryDirectory() as folder:
        trainer, start = timed(start_training, policy, dir=Path(folder) / "run", **options)
        _, refit = timed(trainer.fit, 0, progress=False)
        evaluation = sum(wb.Run(Path(folder) / "run").metrics.get("time", []))  # step 0, which is the model's work
    return {"until the first step": start - evaluation, EVALUATION: evaluation, "a fit with nothing to do": refit}


def report_tasks(policy: wb.Policy, repeats: int, folder: Path) -> list[str]:
    """Print how long a trainer with many tasks takes to start, and return the targets that were missed."""
    file = folder / "tasks.jsonl"
    rows = ({"question": f"What is {number} plus 1?", "answer": str(number + 1)} for number in range(TASK_COUNT))
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    missed = []
    for name, held_out in (("the default", False), ("100 tasks split off", True)):
        seconds = medians([start_and_refit(policy, file, held_out) for _ in range(repeats)])
        for stage in seconds:
            print(f"| {name} | {stage} | {seconds[stage]:.2f} s |")
            if seconds[stage] > MAX_START_SECONDS and stage != EVALUATION:
                missed.append(f"{TASK_COUNT:,} tasks, evaluation on {name}, {stage}: {seconds[stage]:.1f} s")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="each figure is the median of this many")
    parser.add_argument("--only", choices=PARTS, help="measure one part")
    parser.add_argument("--model", help="a hub name or folder to use in place of the tiny model")
    args = parser.parse_args()
    parts = [args.only] if args.only else PARTS

    players: dict[str, tuple[Sampler, wb.Agent | None]] = {}
    if "random" in parts:
        players["wb.Random"] = (wb.Random(), None)
    if parts != ["random"]:
        policy = wb.Policy(args.model or tiny_model(max_position_embeddings=16_384), dtype="float32")
    if "window" in parts:
        players["a model that sees 4 turns"] = (policy, wb.agents.Window(4))
    if "policy" in parts:
        players["a model that sees every turn"] = (policy, None)

    missed = []
    with tempfile.TemporaryDirectory() as folder:
        if players:
            print("| Player | Turns | Stage | Short | Long | Ratio |\n|---|---|---|---|---|---|")
        for name, (sampler, agent) in players.items():
            missed += report_turns(name, sampler, agent, args.repeats, Path(folder))
        if "tasks" in parts:
            print(f"\n| Evaluation | Stage | {TASK_COUNT:,} tasks |\n|---|---|---|")
            missed += report_tasks(policy, args.repeats, Path(folder))
    for target in missed:
        print(f"Missed: {target}", file=sys.stderr)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
