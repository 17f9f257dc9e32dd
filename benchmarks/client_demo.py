"""Does the demo's courier learn through an OpenAI client too? docs/own-agents.md holds the results.

The settings are the demo's, and there is no warm start.
"""

import argparse
import tempfile

from endpoint import MODEL, through_a_client
from learning import check_unseen
from own_agent import largest_logprob_gap

import agentrl_wb as wb
from agentrl_wb.cli.demo import Misinformed, best_blind_script

TEST_TASKS = 200


def measure(policy: wb.Policy, seed: int, folder: str) -> None:
    env = through_a_client(wb.envs.ExpressCourier())
    trainer = wb.Trainer(policy, env, eval_tasks=TEST_TASKS, eval_every=100, seed=seed, dir=folder)
    run = trainer.fit(until=100, progress=False)
    before, after = run.metrics["eval/success"].dropna()
    trained = run.policy()
    shuffled = wb.evaluate(trained, through_a_client(Misinformed(true_order=False)), TEST_TASKS).success
    gap = largest_logprob_gap(trained, wb.rollout(trained, env, tasks=16, group_size=2, seed=seed))
    print(f"Seed {seed}: {before:.1%} to {after:.1%}; with all places shuffled {shuffled:.1%}; log-prob gap {gap:.1e}.")
    check_unseen(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    print("The best script that ignores the prompt:", best_blind_script(TEST_TASKS))
    policy = wb.Policy(MODEL, dtype="float32")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            measure(policy, seed, folder)


if __name__ == "__main__":
    main()
