"""Do the sampled gradient check's 95% intervals cover the exact values? docs/benchmarks.md holds the results."""

import argparse
from collections.abc import Callable

import numpy as np
import pandas as pd
from tqdm import tqdm

import agentrl_wb as wb
from agentrl_wb.analysis.exact_gradient import Logits
from agentrl_wb.analysis.game_tree import game_tree
from agentrl_wb.analysis.returns import Scorer
from agentrl_wb.sampling.collect import EpisodeSpec

Credit = Callable[[wb.Episode], list[float]]

TASKS = [wb.Task(seed=0), wb.Task(seed=1)]
GAMES = {
    "Key and door": (wb.envs.KeyDoor(keys=2, delay=1), "history"),
    "Slippery lake": (wb.envs.FrozenLake(size=2, holes=1, slip=0.3, max_turns=4), "observation"),
}


def reinforce(episode: wb.Episode) -> list[float]:
    """Unbiased, with other noise than the check's reference has."""
    return [episode.reward - 0.25] * len(episode.turns)


def negated(episode: wb.Episode) -> list[float]:
    return [-advantage for advantage in reinforce(episode)]


def discounted(episode: wb.Episode) -> list[float]:
    return [episode.reward * 0.5**turns_left for turns_left in reversed(range(len(episode.turns)))]


def last_turn_only(episode: wb.Episode) -> list[float]:
    return [0.0] * (len(episode.turns) - 1) + [episode.reward]


CREDITS = [reinforce, negated, discounted, last_turn_only]


def as_estimator(credit: Credit) -> Callable[[wb.Rollouts], list[list[list[float]]]]:
    return lambda rollouts: [[credit(episode) for episode in group.episodes] for group in rollouts]


def exact_values(logits: Logits, credit: Credit) -> dict[str, float]:
    """`credit` reads one episode alone, so its mean gradient is a sum over the leaves, with no sampling error."""
    mean = np.zeros_like(logits.exact)
    for leaves in logits.leaves:
        for leaf, episode in leaves.items():
            mean += leaf.reach * logits.gradient([[leaf]], [[credit(episode)]]) / len(TASKS)
    scale = mean @ logits.exact / (logits.exact @ logits.exact)
    return {"cosine": scale * np.linalg.norm(logits.exact) / np.linalg.norm(mean), "scale": scale}


def summary(rows: pd.DataFrame, exact: dict[str, float]) -> dict[str, str]:
    cells = {}
    for name, value in exact.items():
        low, high = rows[f"{name}_low"], rows[f"{name}_high"]
        covered = (low - 1e-9 <= value) & (value <= high + 1e-9)
        cells[f"Exact {name}"] = f"{value:.3f}"
        cells[f"{name.title()} covered"] = f"{covered.mean():.1%}"
        cells[f"{name.title()} width"] = f"{(high - low).median():.2f}"
    cells["Verdicts"] = ", ".join(f"{count} {verdict}" for verdict, count in rows["verdict"].value_counts().items())
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=300)
    args = parser.parse_args()
    estimators = {credit.__name__: as_estimator(credit) for credit in CREDITS}
    lines = []
    for game, (env, space) in GAMES.items():
        tables = [
            wb.check_estimators(wb.Random(), env, estimators, tasks=TASKS, max_nodes=0, space=space, seed=seed)
            for seed in tqdm(range(args.seeds), desc=game, disable=None)
        ]
        spec = EpisodeSpec(env, None, None)
        logits = Logits([game_tree(wb.Random(), spec, Scorer([]), task, 5000) for task in TASKS], space)
        for credit in CREDITS:
            rows = pd.concat(tables).loc[[credit.__name__]]
            names = {"Game": game, "Space": space, "Estimator": credit.__name__}
            lines.append(names | summary(rows, exact_values(logits, credit)))
    print("| " + " | ".join(lines[0]) + " |")
    print("|---" * len(lines[0]) + "|")
    for line in lines:
        print("| " + " | ".join(line.values()) + " |")


if __name__ == "__main__":
    main()
