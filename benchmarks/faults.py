"""Kills, a full disk, a second trainer and a long run, with a tiny model. docs/reliability.md holds the results."""

import argparse
import logging
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

import agentrl_wb as wb
from agentrl_wb.models.tiny import tiny_model

STEPS = 8


def trainer(policy: wb.Policy, folder: Path, **options: Any) -> wb.Trainer:
    """Replay, a skill store in a file, and evaluation."""
    store = wb.stores.SkillStore(folder / "skills.sqlite", capacity=20)
    options |= {"agent": wb.agents.Skills(store, k=1, per="turn"), "transforms": [store.learn]}
    options |= {"losses": [*wb.losses.defaults(), wb.losses.Replay(size=4, capacity=64)], "lr": 1e-3}
    options |= {"tasks_per_step": 2, "group_size": 4, "eval_tasks": 4, "eval_every": 2, "dir": folder / "run"}
    return wb.Trainer(policy, wb.envs.Sorting(4, 2, 2), **options)


def result(folder: Path) -> dict[str, Any]:
    """Every byte of the run, its metrics without their timings, and the store's contents."""
    files = (path for path in (folder / "run").rglob("*") if path.is_file() and path.name != "metrics.jsonl")
    found: dict[str, Any] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    found["metrics"] = wb.Run(folder / "run").metrics.drop(columns="time").to_json(double_precision=15)
    return found | {"store": wb.stores.SkillStore(folder / "skills.sqlite").state_dict()}


def child(work: Callable[[], object]) -> Any:
    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    return process


def finished(policy: wb.Policy, folder: Path) -> dict[str, Any]:
    """The result once a new process has trained to the end."""
    child(lambda: trainer(policy, folder).fit(STEPS, progress=False)).join()
    return result(folder)


def kills(policy: wb.Policy, root: Path, count: int) -> bool:
    began = time.perf_counter()
    expected, seconds = finished(policy, root / "unbroken"), time.perf_counter() - began
    rng, same, reached, torn = random.Random(0), 0, Counter[int](), 0
    while reached.total() < count:
        folder = Path(tempfile.mkdtemp(dir=root))
        process = child(lambda folder=folder: trainer(policy, folder).fit(STEPS, progress=False))
        process.join(rng.uniform(0, seconds))
        process.kill()
        process.join()
        if process.exitcode:  # otherwise it had finished, and this was no kill
            reached[wb.Run(folder / "run").step if (folder / "run/run.json").exists() else 0] += 1
            torn += any(folder.rglob(".partial-*")) or any(folder.glob("*-journal"))
            same += finished(policy, folder) == expected
        shutil.rmtree(folder)
    print(f"kills: {same} of {count} resumed to the unbroken result; {torn} left a half-written file or transaction")
    print(f"  kills by the last finished step: {dict(sorted(reached.items()))}")
    return same == count


def full_disk(policy: wb.Policy, root: Path) -> bool:
    """`root` is a small file system. Fill it, leaving each of several amounts free."""
    expected, good, said = finished(policy, root / "unbroken"), 0, Counter[str]()
    for free in (rooms := range(0, 1_200_000, 60_000)):
        (folder := root / "tried").mkdir()
        (training := trainer(policy, folder)).fit(3, progress=False)
        (root / "ballast").write_bytes(bytes(shutil.disk_usage(root).free - free))
        try:
            training.fit(STEPS, progress=False)
            said["there was room"] += 1
        except wb.WorkbenchError as error:
            said["named" if "disk is full" in str(error) else repr(error)] += 1
        intact = wb.Run(folder / "run").policy().version == training.policy.version
        (root / "ballast").unlink()
        good += intact and finished(policy, folder) == expected
        shutil.rmtree(folder)
    print(f"full disk: {good} of {len(rooms)} kept a good checkpoint and resumed to the unbroken result; {dict(said)}")
    return good == len(rooms) and set(said) <= {"named", "there was room"}


def on_small_disk(root: Path) -> bool:
    script = 'mount -t tmpfs -o size=32m none "$1" && exec "$2" "$3" --small-disk "$1"'
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        print("full disk: not run, since it needs Linux's user namespaces")
        return True
    return not subprocess.run(["unshare", "-rm", "sh", "-c", script, "sh", root, sys.executable, __file__]).returncode


def second_trainer(policy: wb.Policy, root: Path) -> bool:
    first = child(lambda: trainer(policy, root).fit(10**6, progress=False))
    while not (root / "run/adapter").exists():
        time.sleep(0.05)
    try:
        refusal = f"not refused: {trainer(policy, root)}"
    except wb.UsageError as error:
        refusal = str(error).replace(str(root), "DIR")
    first.kill()
    first.join()
    until = wb.Run(root / "run").step + 1
    resumed = trainer(policy, root).fit(until, progress=False).step == until
    print(f"second trainer: {refusal}\n  after the first was killed, it resumed: {resumed}")
    return "Another trainer" in refusal and resumed


def long_run(policy: wb.Policy, root: Path, steps: int) -> bool:
    marks, before = [], time.perf_counter()
    for _ in trainer(policy, root, keep_episodes=10).steps(steps, progress=False):
        size = sum(path.stat().st_size for path in (root / "run").rglob("*"))
        marks.append((time.perf_counter() - before, psutil.Process().memory_info().rss / 1e6, size / 1e6))
        before = time.perf_counter()
    print("| Steps | Time a step, with saving | Resident memory | Run folder |\n|---|---|---|---|")
    tenths = [list(map(median, zip(*marks[s : s + steps // 10], strict=True))) for s in range(1, steps, steps // 10)]
    for number, (seconds, memory, disk) in enumerate(tenths):
        span = f"{number * steps // 10 + 1} to {(number + 1) * steps // 10}"
        print(f"| {span} | {1000 * seconds:.0f} ms | {memory:.0f} MB | {disk:.1f} MB |")
    opened: list[str] = []
    sys.addaudithook(lambda event, args: opened.append(str(args[0])) if event == "open" else None)
    began, _ = time.perf_counter(), wb.Run(root / "run").plot()
    read = sum(f"{os.sep}episodes{os.sep}" in path for path in opened)
    print(f"opening and plotting took {time.perf_counter() - began:.2f} s, and read {read} files of episodes")
    return read == 0 and tenths[-1][0] < 1.25 * tenths[1][0] and tenths[-1][1] < 1.05 * tenths[1][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=["kills", "disk", "lock", "long"])
    parser.add_argument("--small-disk", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("agentrl_wb").setLevel(logging.ERROR)
    sys.stdout.reconfigure(line_buffering=True)
    policy = wb.Policy(tiny_model("llama"), dtype="float32", device="cpu")
    if args.small_disk:
        sys.exit(not full_disk(policy, args.small_disk))
    checks: dict[str, Callable[[Path], bool]] = {
        "kills": lambda root: kills(policy, root, args.kills),
        "disk": on_small_disk,
        "lock": lambda root: second_trainer(policy, root),
        "long": lambda root: long_run(policy, root, args.steps),
    }
    failed = []
    for name in args.only or checks:
        with tempfile.TemporaryDirectory() as root:
            failed += [] if checks[name](Path(root)) else [name]
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
