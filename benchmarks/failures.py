"""Real runs that are made to fail, and what `diagnose` says of each. tests/failures/ holds their metrics."""

import argparse
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import agentrl_wb as wb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Stale(wb.Policy):
    """Samples as an engine does that ignores the adapter."""

    def session(self) -> AbstractContextManager[Any]:
        return wb.Policy(MODEL).session()


class Terse(wb.envs.Sorting):
    def __init__(self) -> None:
        super().__init__(items=1, choices=False)
        self.instructions += " Answer in one word."


@wb.episode_reward
def thorough(episode: wb.Episode) -> float:
    return len(episode.actions[0]) / 100


@wb.episode_reward
def original(episode: wb.Episode) -> float:
    """A careless guard against copying, which is best met by ignoring the question."""
    asked, said = (set(re.findall(r"\w{3,}", text)) for text in (str(episode.turns[0].observation), episode.actions[0]))
    return -float(len(asked & said - {"the"}))


costly = 2 * wb.rewards.step_cost()  # a mistake ends the episode, and so saves the cost


def set_ups() -> dict[str, tuple[int, dict[str, Any]]]:
    """The steps and the keywords of each run."""
    text = {"env": Terse(), "env_weight": 0, "lr": 5e-4, "group_size": 4}
    watched = {"transforms": [wb.diagnostics.MutualInformation(every=2)], "sampling": wb.Sampling(max_new_tokens=12)}
    chores = wb.envs.Sorting(kinds=2, places=2, items=2)
    return {
        "no signal": (5, {"env": wb.envs.Courier(choices=False), "sampling": wb.Sampling(max_new_tokens=4)}),
        "entropy collapse": (15, {"lr": 1e-2, "losses": [wb.losses.Clipped()]}),
        "template collapse": (21, text | watched | {"rewards": [original], "lr": 1e-3}),
        "sampler drift": (8, {"policy": Stale(MODEL), "lr": 1e-3}),
        "runaway length": (15, text | {"rewards": [thorough], "sampling": wb.Sampling(max_new_tokens=48)}),
        "reward hacking": (50, {"env": chores, "rewards": [costly], "tasks_per_step": 8, "lr": 5e-5}),
        "healthy": (50, {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default="runs/failures")
    parser.add_argument("--only", nargs="+")
    args = parser.parse_args()
    for name, (steps, options) in set_ups().items():
        if name in (args.only or [name]):
            usual = {"policy": wb.Policy(MODEL), "env": wb.envs.Courier(), "eval_tasks": 0}
            run = wb.Trainer(**usual | options, dir=args.dir / name.replace(" ", "_")).fit(steps, progress=False)
            print(f"# {name}\n{run.diagnose()}\n", flush=True)


if __name__ == "__main__":
    main()
