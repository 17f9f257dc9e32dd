"""How close is each estimator's gradient to the true one, for the real model? docs/credit.md holds the results."""

import argparse
import sys

import agentrl_wb as wb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVS = {
    "Courier": wb.envs.Courier(),
    "Key and door": wb.envs.KeyDoor(),
    "Slippery lake": wb.envs.FrozenLake(slip=0.2, max_turns=3),
}
MARKS = {"unbiased": "u", "rescaled": "r", "biased": "b", "too noisy": "?"}


def went_somewhere_new(turn: wb.Turn, episode: wb.Episode) -> bool:
    """Stands in for CW-GRPO's language-model judge."""
    return all(turn.next_state != earlier.state for earlier in episode.turns[: turn.index + 1])


ESTIMATORS = {
    **{name: name for name in ("GRPO", "DrGRPO", "RLOO", "ReinforcePP", "GAE")},
    "GAE, lam=0.5": wb.credit.GAE(lam=0.5),
    "GiGPO": "GiGPO",
    "GiGPO, by observation": wb.credit.GiGPO(key="observation"),
    **{name: name for name in ("BiPACE", "RewardFlow", "ECHO")},
    "CWGRPO": wb.credit.CWGRPO(judge=went_somewhere_new),
    **{name: name for name in ("SPO", "SCPO", "TStar", "AReW")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--batches", type=int, default=1000)
    args = parser.parse_args()
    policy = wb.Policy(args.model, dtype="float32")
    tables = []
    for name, env in ENVS.items():
        tables.append(wb.check_estimators(policy, env, ESTIMATORS, tasks=8, batches=args.batches))
        print(name, tables[-1].round(3), sep="\n", file=sys.stderr)
    print(f"| Estimator | {' | '.join(f'{name}: cosine | scale | variance' for name in ENVS)} |")
    print("|---" * (1 + 3 * len(ENVS)) + "|")
    for name in ESTIMATORS:
        rows = [table.loc[name] for table in tables]
        cells = [f"{row.cosine:.3f} {MARKS[row.verdict]} | {row.scale:.2f} | {row.variance:.2f}" for row in rows]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
