"""What a model scores on samples of Spider, HotpotQA and MBPP with default settings, beside a script's one answer.

AGENTRL_WB_DATA=FOLDER python benchmarks/data_sets.py [spider hotpotqa mbpp] [--model NAME] [--tasks 20] [--dir runs/x]
"""

import argparse
import os
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import agentrl_wb as wb
from agentrl_wb.envs.datasets.replies import query_in


def count_first_table(messages: list[dict[str, Any]], choices: None) -> str:
    first_table = messages[-1]["content"].splitlines()[1].partition("(")[0]
    return f"SELECT count(*) FROM {first_table}"


def say_yes(messages: list[dict[str, Any]], choices: None) -> str:
    return "yes"


def return_true(messages: list[dict[str, Any]], choices: None) -> str:
    called = re.findall(r"(\w+)\(", messages[1]["content"].partition("It must pass:")[2])
    return "\n".join(f"def {name}(*arguments): return True" for name in called)


def has_no_query(turn: wb.Turn) -> bool:
    return not turn.info.get("tools") and "select" not in query_in(turn.action).lower()


def has_no_code(turn: wb.Turn) -> bool:
    return str(turn.next_observation).startswith(("Your reply has no code", "The code does not run"))


class DataSet(NamedTuple):
    env: Callable[[Path], wb.Env]
    file: str
    script: Callable[..., str]  # it ignores the question
    lacks_answer: Callable[[wb.Turn], bool]


DATA_SETS = {
    "spider": DataSet(wb.envs.TextToSQL, "spider/dev.json", count_first_table, has_no_query),
    "hotpotqa": DataSet(wb.envs.SearchQA, "hotpotqa/hotpot_distractor_sample.json", say_yes, lambda turn: False),
    "mbpp": DataSet(wb.envs.Coding, "mbpp/sanitized-mbpp.json", return_true, has_no_code),
}


def is_format_error(turn: wb.Turn, data_set: DataSet) -> bool:
    """Whether the reply was cut, was empty, held a call that could not be made, or had no query or no code."""
    is_cut = turn.calls[-1].finish_reason == "length"
    return is_cut or bool(turn.info.get("errors")) or data_set.lacks_answer(turn)


def succeeded_uncut(episode: wb.Episode) -> bool:
    return bool(episode.success) and all(call.finish_reason != "length" for call in episode.calls)


def report(name: str, policy: wb.Policy, options: argparse.Namespace) -> None:
    data_set = DATA_SETS[name]
    env = data_set.env(Path(os.environ["AGENTRL_WB_DATA"], data_set.file))
    tasks = random.Random(0).sample(list(env.tasks(options.split)), options.tasks)
    sampling = None
    if options.first_reply:
        env.max_turns = 1
        sampling = wb.Sampling(temperature=0, max_new_tokens=options.first_reply)
    result = wb.evaluate(policy, env, tasks, sampling=sampling)
    result.rollouts.save(options.dir / f"{name}.jsonl")

    episodes = result.rollouts.episodes
    errors = [[is_format_error(turn, data_set) for turn in episode.turns] for episode in episodes]
    used_tools = sum(any(turn.info.get("tools") for turn in episode.turns) for episode in episodes)
    out_of_turns = sum(episode.status == "truncated" for episode in episodes)
    print(f"{name}: {result}")
    print(f"  ended in a format error: {sum(any(turns[-1:]) for turns in errors)}; had one: {sum(map(any, errors))}")
    print(f"  succeeded with no reply cut: {sum(map(succeeded_uncut, episodes))}")
    print(f"  called a tool: {used_tools}; ran out of turns: {out_of_turns}")
    print(f"  {data_set.script.__name__}: {wb.evaluate(wb.Scripted(data_set.script), env, tasks)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(DATA_SETS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--split", default="test")
    parser.add_argument("--first-reply", type=int, metavar="TOKENS", help="a quick lower bound: one reply, so long")
    parser.add_argument("--dir", type=Path, default=Path("runs/data_sets"))
    options = parser.parse_args()

    options.dir.mkdir(parents=True, exist_ok=True)
    policy = wb.Policy(options.model)
    for name in options.names:
        report(name, policy, options)


if __name__ == "__main__":
    main()
