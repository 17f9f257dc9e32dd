"""Do skills from the agent's own episodes help on held-out tasks? docs/memory.md holds the results."""

import argparse
import random
import tempfile

import agentrl_wb as wb


def agent_with(store: wb.stores.SkillStore, shuffled: bool = False) -> wb.Agent:
    return wb.agents.Window(0, keep_first=False) | wb.agents.Skills(store, k=1, per="turn", shuffled=shuffled)


def mismatched(store: wb.stores.SkillStore, seed: int) -> wb.stores.SkillStore:
    """The same situations and the same pieces of advice, paired at random."""
    skills, mixed = store.entries(), wb.stores.SkillStore(duplicate=None)
    for skill, other in zip(skills, random.Random(seed).sample(skills, len(skills)), strict=True):
        mixed.add(other.text, when=skill.when, utility=skill.utility)
    return mixed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--temperature", type=float, default=2.0)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    env, policy, sampling = wb.envs.Sorting(), wb.Policy(args.model), wb.Sampling(args.temperature)

    def show(name: str, agent: wb.Agent) -> None:
        print(f"{name}: {wb.evaluate(policy, env, 200, split=args.split, agent=agent)}", flush=True)

    show("no skills", agent_with(wb.stores.SkillStore()))
    for seed in args.seeds:
        store = wb.stores.SkillStore()
        with tempfile.TemporaryDirectory() as folder:
            parts = {"agent": agent_with(store), "transforms": [store.learn], "losses": [], "sampling": sampling}
            wb.Trainer(policy, env, **parts, eval_tasks=0, seed=seed, dir=folder).fit(args.steps, progress=False)
        show(f"seed {seed}, {len(store)} skills", agent_with(store))
        show(f"seed {seed}, retrieved at random", agent_with(store, shuffled=True))
        show(f"seed {seed}, advice shuffled", agent_with(mismatched(store, seed)))


if __name__ == "__main__":
    main()
