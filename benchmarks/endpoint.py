"""What do the endpoint, waiting and lag cost or gain in time? docs/own-agents.md holds the results.

A figure is the mean of some training steps on courier, after one that warms up. The learning rate is 0, so that both
sides of a comparison play the same policy throughout.
"""

import argparse
import asyncio
import json
import tempfile
import time
from typing import Any

import agentrl_wb as wb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = 1


def seconds_per_step(policy: wb.Policy, env: wb.Env, steps: int, **keywords: Any) -> float:
    """The run has one step more than is timed, since with lag its last step samples nothing."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = wb.Trainer(policy, env, lr=0.0, eval_tasks=0, dir=folder, **keywords)
        ends = {row["step"]: time.perf_counter() for row in trainer.steps(WARM_UP + steps + 1, progress=False)}
        tokens = wb.Run(folder).metrics["tokens"].iloc[WARM_UP + 1 : -1].mean()
    seconds = (ends[WARM_UP + steps] - ends[WARM_UP]) / steps
    print(f"  {seconds:.2f} s and {tokens:.0f} tokens a step", flush=True)
    return seconds


def through_a_client(prototype: wb.envs.Courier) -> wb.ClientEnv:
    """The model gets the same prompts and choices as from `prototype` itself."""

    async def solve(task: wb.Task, client: Any) -> float:
        env = prototype.fork()
        step = env.reset(task)
        messages = [{"role": "system", "content": env.instructions}]
        for _ in range(env.max_turns):
            messages.append({"role": "user", "content": str(step.observation)})
            enum = {"type": "json_schema", "json_schema": {"name": "action", "schema": {"enum": step.choices}}}
            options = {"response_format": enum} if step.choices else {}
            reply = await client.chat.completions.create(model="policy", messages=messages, **options)
            content = reply.choices[0].message.content
            messages.append({"role": "assistant", "content": content})
            step = env.step(json.loads(content) if step.choices else content)
            if step.done:
                break
        return step.reward or 0.0

    return wb.ClientEnv(solve)


@wb.episode_reward
def length(episode: wb.Episode) -> float:
    """In free text the untrained model never succeeds. This gives its steps something to train on."""
    return len("".join(episode.actions)) / 1000


def endpoint(policy: wb.Policy, steps: int) -> None:
    free_text = {"rewards": [length], "sampling": wb.Sampling(max_new_tokens=8)}
    for name, keywords in {"choices": {}, "free text": free_text}.items():
        env = wb.envs.Courier(choices=not keywords)
        direct = seconds_per_step(policy, env, steps, **keywords)
        served = seconds_per_step(policy, through_a_client(env), steps, **keywords)
        print(f"With {name}, a step through the endpoint costs {served / direct:.2f} times that of the Env.")


def many_live(policy: wb.Policy, steps: int) -> None:
    """No episode makes its second request until all have had their first reply."""
    everyone = asyncio.Barrier(256)

    async def solve(task: wb.Task, client: Any) -> float:
        request = {"model": "policy", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
        await client.chat.completions.create(**request)
        await everyone.wait()
        await client.chat.completions.create(**request)
        return 1.0

    began = time.perf_counter()
    rollouts = wb.rollout(policy, wb.ClientEnv(solve, timeout=120), 32, 8, sampling=wb.Sampling(batch_size=256))
    succeeded = sum(bool(episode.success) for episode in rollouts.episodes)
    print(f"{succeeded} of 256 episodes were live at once, and ended in {time.perf_counter() - began:.1f} s.")


class Slow(wb.envs.Courier):
    """`odds` has the chance of each delay. An episode draws the same delays whenever it is played."""

    def __init__(self, odds: dict[float, float]) -> None:
        super().__init__()
        self.odds = odds

    async def step(self, action: str) -> wb.Step:  # type: ignore[override]
        await asyncio.sleep(self.chance(self.odds))
        return super().step(action)


def long_tail(policy: wb.Policy, steps: int) -> None:
    env = Slow({0.1: 0.95, 10.0: 0.05})
    free = seconds_per_step(policy, env, steps)
    env.lockstep = True
    lockstep = seconds_per_step(policy, env, steps)
    print(f"With a long tail, a step is {lockstep / free:.2f} times as fast as in lockstep.")


def seconds_of_sampling(policy: wb.Policy, steps: int) -> float:
    began = time.perf_counter()
    for seed in range(steps):
        wb.rollout(policy, wb.envs.Courier(), tasks=4, group_size=8, seed=seed)
    return (time.perf_counter() - began) / steps


def lag(policy: wb.Policy, steps: int) -> None:
    """An episode of full length waits for as long as the update takes, which is a step less its sampling."""
    sampling = seconds_of_sampling(policy, steps)
    for epochs in (1, 4):
        update = seconds_per_step(policy, wb.envs.Courier(), steps, epochs=epochs) - sampling
        env = Slow({update / wb.envs.Courier.max_turns: 1.0})
        without, with_lag = (seconds_per_step(policy, env, steps, epochs=epochs, lag=lag) for lag in (0, 1))
        print(
            f"{epochs=}: sampling {sampling:.2f} s, update {update:.2f} s; lag=1 gives {without / with_lag:.2f} times."
        )


def main() -> None:
    measures = {measure.__name__: measure for measure in (endpoint, many_live, long_tail, lag)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    policy = wb.Policy(MODEL, dtype="float32")
    for name in options.only:
        measures[name](policy, options.steps)


if __name__ == "__main__":
    main()
