"""How often does GRPO get a verdict against itself on other seeds? Proofs are resampled from one pool of runs."""

import argparse
import random
from pathlib import Path

import pandas as pd

import agentrl_wb as wb
from agentrl_wb.proving.verdicts import verdicts

POOL = 20  # seeds
SEEDS = 5  # on each side of a proof, as in wb.prove


def has_false_verdict(scores: pd.DataFrame, rng: random.Random) -> bool:
    """`scores` has a row for each seed and a column for each probe."""
    seeds = rng.sample(list(scores.index), 2 * SEEDS)
    arm = scores.loc[seeds[:SEEDS]].to_dict("list")
    baseline = scores.loc[seeds[SEEDS:]].to_dict("list")
    return any(found.verdict in ("better", "worse") for found in verdicts(arm, baseline).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/false-verdicts"))
    arguments = parser.parse_args()
    trials = wb.prove({"again": {}}, seeds=POOL, dir=arguments.dir).trials()
    scores = trials[trials["arm"] == "grpo"].pivot(index="seed", columns="probe", values="score")
    print(scores.agg(["mean", "std"]).round(2).to_string())
    rng = random.Random(0)
    outcomes = [has_false_verdict(scores, rng) for _ in range(2000)]
    print(f"Proofs with any verdict of better or worse: {sum(outcomes[:40])} of the first 40,", end=" ")
    print(f"and {sum(outcomes)} of all {len(outcomes)}.")


if __name__ == "__main__":
    main()
