"""What do the endpoint, waiting and lag cost or gain in time? docs/own-agents.md holds the results.

Each figure is the median of the steps after the first, with SmolLM2-135M-Instruct in float32.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from typing import Any

import agentrl_wb as wb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds_per_step(policy: wb.Policy, env: wb.Env, steps: int, **keywords: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trainer = wb.Trainer(policy, env, eval_tasks=0, dir=folder, **keywords)
        ends = [time.perf_counter() for _ in trainer.steps(steps + 2, progress=False)]
    return statistics.median(later - earlier for earlier, later in zip(ends[1:-2], ends[2:-1], strict=True))


async def courier_through_a_client(task: wb.Task, client: Any) -> float:
    env = wb.envs.Courier()
    step = env.reset(task)
    messages = [{"role": "system", "content": env.instructions}]
    for _ in range(env.max_turns):
        messages.append({"role": "user", "content": str(step.observation)})
        enum = {"type": "json_schema", "json_schema": {"name": "action", "schema": {"enum": step.choices}}}
        reply = await client.chat.completions.create(model="policy", messages=messages, response_format=enum)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        step = env.step(json.loads(messages[-1]["content"]))
        if step.done:
            break
    return step.reward or 0.0


def endpoint(policy: wb.Policy, steps: int) -> None:
    """The learning rate is 0, so that both sides play episodes of the same policy throughout."""
    direct = seconds_per_step(policy, wb.envs.Courier(), steps, lr=0.0)
    served = seconds_per_step(policy, wb.ClientEnv(courier_through_a_client), steps, lr=0.0)
    print(f"As an Env {direct:.2f} s, through the endpoint {served:.2f} s: {served / direct:.2f} times.")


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
    """Each step takes `usual` seconds, but one in twenty takes `rare` seconds."""

    usual = 0.0
    rare = 0.0

    async def step(self, action: str) -> wb.Step:  # type: ignore[override]
        await asyncio.sleep(self.rare if random.random() < 0.05 else self.usual)
        return super().step(action)


def long_tail(policy: wb.Policy, steps: int) -> None:
    env = Slow()
    env.usual, env.rare = 0.1, 10.0
    free = seconds_per_step(policy, env, steps, lr=0.0)
    env.lockstep = True
    lockstep = seconds_per_step(policy, env, steps, lr=0.0)
    print(f"In lockstep {lockstep:.1f} s, without {free:.1f} s: {lockstep / free:.2f} times as fast.")


def lag(policy: wb.Policy, steps: int) -> None:
    """An episode of full length waits for as long as a step takes with no waiting."""
    env = Slow()
    working = seconds_per_step(policy, env, steps, lr=0.0, epochs=2)
    env.usual = env.rare = working / env.max_turns
    without, with_lag = (seconds_per_step(policy, env, steps, lr=0.0, epochs=2, lag=lag) for lag in (0, 1))
    print(f"No waiting {working:.1f} s; lag=0 {without:.1f} s; lag=1 {with_lag:.1f} s: {without / with_lag:.2f} times.")


def main() -> None:
    measures = {measure.__name__: measure for measure in (endpoint, many_live, long_tail, lag)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=9)
    options = parser.parse_args()
    policy = wb.Policy(options.model, dtype="float32")
    for name in options.only:
        measures[name](policy, options.steps)


if __name__ == "__main__":
    main()
