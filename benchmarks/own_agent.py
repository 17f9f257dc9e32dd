"""Does an agent that calls an OpenAI client learn? docs/own-agents.md holds the results.

The agent is that of the tutorial. A warm start shows the form of a call, with a tool picked at random. Which tool
answers which question is left to GRPO. The test questions are about things that neither stage saw.
"""

import argparse
import json
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import agentrl_wb as wb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLOURS = ["red", "blue", "green", "black", "white", "pink", "grey", "gold", "brown", "orange"]
THINGS = {
    "train": ["mug", "pen", "hat", "bag", "cup", "box", "fan", "jar", "lamp", "rope"],
    "validation": ["sock", "bell", "comb"],
    "test": ["fork", "kite", "vase", "drum", "belt"],
}
QUESTIONS = {"shelf": "Where is the {}?", "price": "What does the {} cost?", "weight": "How heavy is the {}?"}
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in QUESTIONS]
SAMPLING = wb.Sampling(max_new_tokens=24)

ITEMS = [f"{colour} {thing}" for things in THINGS.values() for thing in things for colour in COLOURS]
STOCK = {item: dict(zip(QUESTIONS, random.Random(item).sample(range(10, 100), 3), strict=True)) for item in ITEMS}


def look_up(call: Any) -> str:
    item = json.loads(call.function.arguments).get("item")
    return str(STOCK[item][call.function.name]) if item in ITEMS else "No such item."


def shop_assistant(question: str, client: Any) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    while True:
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": look_up(call)})


def solve(task: wb.Task, client: Any) -> float:
    answer = shop_assistant(task.data["question"], client)
    return float(re.findall(r"\d+", answer) == [str(task.data["answer"])])


def tasks_of(split: str) -> list[wb.Task]:
    items = [item for item in ITEMS if item.split()[1] in THINGS[split]]
    rows = [
        {"id": f"{tool} of the {item}", "question": question.format(item), "answer": STOCK[item][tool]}
        for item in items
        for tool, question in QUESTIONS.items()
    ]
    return list(wb.load_tasks(rows))


def guessing_clerk(seed: int) -> wb.Scripted:
    """It reads the item, and ignores what is asked about it."""

    def reply(messages: list[Any], choices: object) -> str:
        last = messages[-1]
        if last["role"] == "tool":
            return last["content"]
        item = next(item for item in ITEMS if item in last["content"])
        tool = random.Random(f"{seed} {last['content']}").choice(list(QUESTIONS))
        return json.dumps({"name": tool, "arguments": {"item": item}})

    return wb.Scripted(reply)


def largest_logprob_gap(policy: wb.Policy, rollouts: wb.Rollouts) -> float:
    recorded = [logprob for episode in rollouts.episodes for call in episode.calls for logprob in call.logprobs]
    scored = [value for group in policy.logprobs(rollouts) for episode in group for turn in episode for value in turn]
    return max(abs(first - second) for first, second in zip(recorded, scored, strict=True))


def measure(policy: wb.Policy, seed: int, steps: int, split: str, folder: Path) -> None:
    began = time.perf_counter()
    env = wb.ClientEnv(solve, max_turns=3)
    train = tasks_of("train")
    clerk = guessing_clerk(seed)
    shown = wb.rollout(clerk, env, random.Random(seed).sample(train, 60), group_size=1)
    warm = wb.imitate(policy, shown, batch_size=4, seed=seed, dir=folder / "warm", progress=False).policy()
    options: dict[str, Any] = {"tasks_per_step": 12, "group_size": 4, "eval_tasks": 0, "sampling": SAMPLING}
    trainer = wb.Trainer(warm, env, tasks=train, seed=seed, dir=folder / "grpo", **options)
    trained = trainer.fit(until=steps).policy()
    print(f"Seed {seed} trained in {time.perf_counter() - began:.0f} s.")

    greedy = wb.Sampling(temperature=0, max_new_tokens=SAMPLING.max_new_tokens)
    for name, player in {"guessing clerk": clerk, "warm start": warm, "trained": trained}.items():
        print(f"  {name:<16}{wb.evaluate(player, env, tasks_of(split), sampling=greedy)}", flush=True)
    for name, player in {"warm start": warm, "trained": trained}.items():
        rollouts = wb.rollout(player, env, train[:4], group_size=8, sampling=SAMPLING, seed=seed)
        print(f"  {name}: recorded log-probs are within {largest_logprob_gap(player, rollouts):.1e} of the trainer's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    options = parser.parse_args()
    policy = wb.Policy(MODEL, dtype="float32")
    greedy = wb.Sampling(temperature=0, max_new_tokens=SAMPLING.max_new_tokens)
    print("Untrained:", wb.evaluate(policy, wb.ClientEnv(solve, max_turns=3), tasks_of(options.split), sampling=greedy))
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            measure(policy, seed, options.steps, options.split, Path(folder))


if __name__ == "__main__":
    main()
