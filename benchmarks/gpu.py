"""Decoding and a multi-turn training step at Qwen3-4B's shape, beside transformers' `generate`.

It needs no network and no model files, and ends within 8 minutes. Each arm is a process of its own, so one that fails
or hangs hides no other. Without a GPU, the same code runs on the CPU at a small size.
"""

import argparse
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers
from generate_baseline import Baseline
from random_model import QWEN3_4B, SMALL, random_model, random_policy, write_folder
from workloads import GROUP, LORA_LAYERS, LORA_RANK, LR, TASKS, Writing, tasks_of

import agentrl_wb as wb
from agentrl_wb.core.util.errors import log
from agentrl_wb.models.gpu.devices import GPU_PATHS_ON
from agentrl_wb.models.weights.backends import pick_dtype

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = TASKS * GROUP
MOST_MS_PER_TOKEN = 6  # the two targets are for an H100
LEAST_SPEED_UP = 3
TIMED_STEPS = 2
SHORT_REPLY = 9  # tokens; decoding is timed as the difference between a long reply and this one
# The arms run in this order. Each must end so many seconds after the start, so it inherits what the earlier ones saved.
DEADLINES = {"baseline": 110, "fast": 345, "plain": 430}


@dataclass(frozen=True)
class Size:
    """An episode has `turns` replies of `reply` tokens, after a prompt of `words` words of one token each."""

    model: dict[str, int]
    words: int
    turns: int
    reply: int
    decoded: int  # tokens for each row, when decoding is timed


SIZE = Size(QWEN3_4B, 256, 4, 64, 128) if DEVICE == "cuda" else Size(SMALL, 16, 2, 10, 16)
ENV = Writing(SIZE.words, SIZE.turns)
QUESTIONS = [ENV.reset(wb.Task(seed=seed)).observation for seed in range(BATCH)]


class Report:
    """Prints an arm's figures as they come, and keeps them in a file that outlasts its process."""

    def __init__(self, folder: Path, arm: str) -> None:
        self.arm = arm
        self.file = folder / f"{arm}.json"
        self.figures: dict[str, Any] = json.loads(self.file.read_text()) if self.file.exists() else {}

    def add(self, line: str, **figures: Any) -> None:
        self.figures |= figures
        self.file.write_text(json.dumps(self.figures))
        print(f"{self.arm + ':':10}{line}", flush=True)


class Warnings(logging.Handler):
    """Reports what the workbench warns of, such as a path that falls back in the middle of a run."""

    def __init__(self, report: Report) -> None:
        super().__init__(logging.WARNING)
        self.report = report

    def emit(self, record: logging.LogRecord) -> None:
        warnings = [*self.report.figures.get("warnings", []), record.getMessage()]
        self.report.add(f"WARNING {warnings[-1]}", warnings=warnings)


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_decoding(decode: Callable[[int], object], report: Report) -> None:
    """`decode(tokens)` answers every question with so many tokens. The difference leaves out the prompts' time."""

    def seconds(tokens: int) -> float:
        start = now()
        decode(tokens)
        return now() - start

    seconds(SHORT_REPLY + SIZE.decoded)  # to compile and capture
    short = min(seconds(SHORT_REPLY) for _ in range(2))
    milliseconds = 1000 * (seconds(SHORT_REPLY + SIZE.decoded) - short) / SIZE.decoded
    report.add(f"{milliseconds:.2f} ms for each token of a batch of {BATCH}", ms_per_token=milliseconds)


def time_steps(take_step: Callable[[int], tuple[float, int]], report: Report) -> None:
    """`take_step(step)` gives the time at which its sampling ended, and the length of its episodes in all."""
    times = []
    for step in range(1 + TIMED_STEPS):
        start = now()
        sampled_at, tokens = take_step(step)
        times.append(now() - start)
        line = f"{times[-1]:.2f} s, of which sampling {sampled_at - start:.2f} s, for {tokens:,} tokens of episodes"
        if step == 0:
            report.add(f"warm-up step: {line}", first_step_seconds=times[0], episode_tokens=tokens)
        else:
            report.add(f"step {step}: {line}", step_seconds=mean(times[1:]))


def run_baseline(model: Path, dtype: str, report: Report) -> None:
    base = random_model(model, DEVICE, getattr(torch, dtype))
    baseline = Baseline(base, transformers.AutoTokenizer.from_pretrained(model))

    def take_step(step: int) -> tuple[float, int]:
        rows = baseline.play(ENV, tasks_of(step), SIZE.reply)
        sampled_at = now()
        baseline.update(rows)
        return sampled_at, sum(len(row.ids) for row in rows)

    time_steps(take_step, report)
    prompts = [baseline.prompt_ids([{"role": "user", "content": question}]) for question in QUESTIONS]
    time_decoding(lambda tokens: baseline.generate(prompts, tokens), report)


class SameTasks(wb.Curriculum):
    """Gives the baseline's tasks, and notes when each step's sampling ends."""

    def __init__(self) -> None:
        self.sampled: list[tuple[float, int]] = []

    def propose(self, tasks: Any, count: int, step: int, seed: int) -> list[wb.Task]:
        return tasks_of(step)

    def observe(self, rollouts: wb.Rollouts) -> None:
        last_calls = [episode.calls[-1] for episode in rollouts.episodes]
        self.sampled.append((now(), sum(len(call.prompt_ids + call.token_ids) for call in last_calls)))


def report_paths(policy: wb.Policy, seconds: float, report: Report) -> None:
    support = policy.support
    paths = {
        "token tree": support.tree,
        "FlexAttention": support.flex is not None,
        "GPU head": support.gpu_head is not None,
        "static decoding": support.decoding is not None,
    }
    outcomes = ", ".join(f"{name} {'passed' if passed else 'FELL BACK'}" for name, passed in paths.items())
    report.add(f"started in {seconds:.0f} s: {outcomes}", start_seconds=seconds, paths=paths)


def run_ours(model: Path, dtype: str, packing: str, report: Report) -> None:
    GPU_PATHS_ON.add(DEVICE)
    log.addHandler(Warnings(report))
    start = now()
    policy = random_policy(model, DEVICE, dtype=dtype, packing=packing, lora_rank=LORA_RANK, lora_layers=LORA_LAYERS)
    if packing == "auto":
        report_paths(policy, now() - start, report)

    curriculum = SameTasks()
    trainer = wb.Trainer(
        policy,
        ENV,
        sampling=wb.Sampling(max_new_tokens=SIZE.reply),
        curriculum=curriculum,
        tasks_per_step=TASKS,
        group_size=GROUP,
        lr=LR,
        eval_tasks=0,
        dir=model.parent / f"run-{packing}",
    )
    time_decoding(lambda tokens: trainer.policy.ask(QUESTIONS, sampling=wb.Sampling(max_new_tokens=tokens)), report)

    rows = trainer.steps(1 + TIMED_STEPS, progress=False)
    next(rows)  # step 0 only saves the starting point

    def take_step(step: int) -> tuple[float, int]:
        row = next(rows)
        assert row["episodes"] == BATCH and not row["excluded"] and not row["skipped"], row
        return curriculum.sampled[-1]

    time_steps(take_step, report)
    rows.close()


def run_arm(arm: str, folder: Path, dtype: str) -> None:
    report = Report(folder, arm)
    if arm == "baseline":
        run_baseline(folder / "model", dtype, report)
    else:
        run_ours(folder / "model", dtype, "auto" if arm == "fast" else "rows", report)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gigabytes = (torch.cuda.max_memory_allocated() if DEVICE == "cuda" else resident) / 1e9
    report.add(f"peak memory {gigabytes:.2f} GB", peak_gigabytes=gigabytes)


def figures_of(arm: str, folder: Path, dtype: str, seconds: float) -> dict[str, Any]:
    """Run `arm` in a new process, for at most `seconds`. If it does not finish, its figures have an "error"."""
    command = [sys.executable, __file__, "--dtype", dtype, "--arm", arm, "--folder", str(folder)]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        error = f"it ended with status {process.returncode}" if process.wait(seconds) else ""
    except subprocess.TimeoutExpired:
        error = f"it was stopped after {seconds:.0f} s"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with its compilers
            process.wait()
    report = Report(folder, arm)
    if error:
        report.add(f"FAILED: {error}", error=error)
    return report.figures


def beside_target(target: str, met: bool) -> str:
    return f" (the target on an H100 is {target}: {'met' if met else 'MISSED'})" if DEVICE == "cuda" else ""


def summarise(arms: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Print the figures that have targets, and return the baseline's time over that of each of our arms."""
    milliseconds = arms["fast"].get("ms_per_token")
    if milliseconds is not None:
        target = beside_target(f"at most {MOST_MS_PER_TOKEN}", milliseconds <= MOST_MS_PER_TOKEN)
        print(f"Decoding takes {milliseconds:.2f} ms for each token of a batch of {BATCH}{target}.")
    speed_ups = {}
    for arm in ("fast", "plain"):
        if "step_seconds" in arms[arm] and "step_seconds" in arms["baseline"]:
            speed_ups[arm] = arms["baseline"]["step_seconds"] / arms[arm]["step_seconds"]
            target = beside_target(f"{LEAST_SPEED_UP}", speed_ups[arm] >= LEAST_SPEED_UP) if arm == "fast" else ""
            print(f"A step on the {arm} path is {speed_ups[arm]:.2f} times as fast as the baseline's{target}.")
    return speed_ups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float16", "float32"])
    parser.add_argument("--json", action="store_true", help="end with every figure, on one line")
    parser.add_argument("--arm", choices=list(DEADLINES), help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    dtype = pick_dtype(args.dtype, DEVICE)
    if args.arm:
        run_arm(args.arm, args.folder, dtype)
        return

    start = time.monotonic()
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else None
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    if card:
        print(f"{card}, with random weights at Qwen3-4B's shape.")
    else:
        print("There is no GPU, so the same code runs on the CPU at a small size. The times say nothing about a GPU.")
    print(f"{dtype}, torch {versions['torch']}, transformers {versions['transformers']}.")
    print(
        f"A step has {TASKS} x {GROUP} episodes: {SIZE.words} words, then {SIZE.turns} replies of {SIZE.reply} tokens."
    )
    sys.stdout.flush()

    arms = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_folder(Path(scratch) / "model", SIZE.model, " ".join(QUESTIONS).split())
        for arm, deadline in DEADLINES.items():
            arms[arm] = figures_of(arm, Path(scratch), dtype, start + deadline - time.monotonic())
    speed_ups = summarise(arms)
    if args.json:
        print(json.dumps({"card": card, "dtype": dtype, **versions, "arms": arms, "speed_ups": speed_ups}))
    sys.exit(any("error" in figures for figures in arms.values()))


if __name__ == "__main__":
    main()
