"""Does training the memory calls help on a task that needs memory? docs/memory.md holds the results."""

import argparse
import tempfile

import agentrl_wb as wb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARMS = ("memory", "no memory", "untrained memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    env, policy = wb.envs.ChangingFacts(people=1, values=2, stable=3, announce=True), wb.Policy(MODEL)

    def notes(**options: object) -> wb.Agent:
        return wb.agents.Notes(lines=1, request="Which will you need later?", **options)

    def show(name: str, player: wb.Policy, agent: wb.Agent) -> None:
        print(f"{name}: {wb.evaluate(player, env, 200, split=args.split, agent=agent)}", flush=True)

    agents = dict(zip(ARMS, (notes(), wb.agents.Window(0, keep_first=False), notes(model=policy)), strict=True))
    for arm in args.arms:
        with tempfile.TemporaryDirectory() as folder:
            trainer = wb.Trainer(policy, env, agent=agents[arm], eval_tasks=0, seed=args.seed, dir=folder)
            trained = trainer.fit(args.steps).policy()
        show(arm, trained, agents[arm])
        if arm == "memory":
            show("memory, blanked", trained, notes(blank=True))
            show("memory, before training", policy, notes())


if __name__ == "__main__":
    main()
