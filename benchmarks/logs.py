"""The time and the peak memory of reading a log of 10,000 and of 100,000 episodes, each in a fresh process.

python benchmarks/logs.py [--episodes 10000 100000] [--format jsonl|jsonl.gz|json] [--repeats 3]
"""

import argparse
import gzip
import json
import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import agentrl_wb as wb

TURNS = 10
GROUP_SIZE = 8
WORDS = ["order", "refund", "flight", "seat", "baggage", "Zürich", "予約", "cancel", "today", "please", "the", "your"]
SHAPE = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Find a booking.", "parameters": SHAPE}}]


def episode_row(number: int) -> dict[str, Any]:
    """Ten turns in OpenAI's format, of which every other one calls a tool."""
    rng = random.Random(number)

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words))

    messages: list[dict[str, Any]] = [{"role": "user", "content": f"Task {number // GROUP_SIZE}"}]
    for turn in range(TURNS // 2):
        function = {"name": "search", "arguments": json.dumps({"query": text(3)})}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text(30)})
        messages.append({"role": "assistant", "content": text(20)})
        messages.append({"role": "user", "content": text(10)})
    return {"messages": messages, "tools": TOOLS, "reward": rng.random()}


def write_log(path: Path, episodes: int) -> None:
    is_list = path.suffix == ".json"
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt", encoding="utf-8") as file:
        file.write("[" if is_list else "")
        for number in range(episodes):
            file.write("," if is_list and number else "")
            file.write(json.dumps(episode_row(number), ensure_ascii=False) + "\n")
        file.write("]" if is_list else "")


def read_log(path: Path, episodes: int) -> tuple[float, float]:
    """The seconds that reading takes, and the peak memory of this process in GB."""
    start = time.perf_counter()
    rollouts = wb.Rollouts.from_messages(path)
    seconds = time.perf_counter() - start
    assert sum(len(episode.turns) for episode in rollouts.episodes) == TURNS * episodes
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--format", choices=["jsonl", "jsonl.gz", "json"], default="jsonl")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    medians = []
    for episodes in options.episodes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"log.{options.format}")
            write_log(path, episodes)
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                results = [pool.apply(read_log, (path, episodes)) for _ in range(options.repeats)]
            megabytes = path.stat().st_size / 1e6
        medians.append(statistics.median(seconds for seconds, _ in results))
        peak = max(gigabytes for _, gigabytes in results)
        ratio = medians[-1] / medians[0]
        print(f"{episodes:,} episodes, {megabytes:.0f} MB: {medians[-1]:.1f} s ({ratio:.1f} times), {peak:.2f} GB")


if __name__ == "__main__":
    main()
