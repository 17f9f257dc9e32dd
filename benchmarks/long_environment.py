"""Does the arm that wins on `delay` also win in BabyAI, with SmolLM2-135M-Instruct? It resumes."""

import argparse
from pathlib import Path

import pandas as pd
from real_learning import MODEL, Mission, circle
from reference_arms import discounted

import agentrl_wb as wb
from agentrl_wb.experiments.paired import paired_gain

ARMS = {"grpo": {}, "discounted": {"credit": discounted}}
TEST_TASKS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/long-environment"))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    env = wb.envs.BabyAI("GoToObjS6", max_turns=20)
    policy = wb.Policy(MODEL, dtype="float32")
    study = wb.compare(
        policy,
        env,
        {name: ARMS[name] for name in arguments.arms},
        seeds=[0, 1, 2],
        until=arguments.steps,
        dir=arguments.dir,
        agent=Mission(),
        losses=[wb.losses.Clipped()],
        eval_tasks=TEST_TASKS,
        eval_every=arguments.steps,
        keep_checkpoints=1,
        progress=False,
    )
    runs = study.metrics.groupby(["arm", "seed"])
    results = pd.DataFrame(
        {
            "sampled success, mean of all steps": runs["success"].mean(),
            "sampled success, last 5 steps": runs["success"].apply(lambda shares: shares.tail(5).mean()),
            "greedy test success before": runs["eval/success"].first(),
            "greedy test success after": runs["eval/success"].last(),
            "tokens": runs["tokens"].sum(),
        }
    )
    print(results.round(3).to_string())
    for arm in set(arguments.arms) - {"grpo"}:
        for column in results:
            print(f"{arm} over grpo, {column}:", paired_gain(results[column][arm], results[column]["grpo"]))
    controls = {"random": wb.Random(), "circle left": circle("turn left"), "circle right": circle("turn right")}
    for name, player in controls.items():
        print(f"{name}: {wb.evaluate(player, env, TEST_TASKS, agent=Mission())}")


if __name__ == "__main__":
    main()
