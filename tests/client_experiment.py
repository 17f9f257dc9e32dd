"""A run of a client agent with random delays. As a program, it reports its endpoint, and outlives Ctrl-C."""

import asyncio
import json
import random
import sys
import threading

import torch

import agentrl_wb as wb

STEPS = 6


async def solve(task, client):
    print(json.dumps({"url": str(client.base_url)}), flush=True)
    messages = [{"role": "user", "content": f"Repeat: fox {task.seed % 9}"}]
    for _ in range(2):
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.2))
        reply = await client.chat.completions.create(model="policy", messages=messages, temperature=2, max_tokens=4)
        messages += [reply.choices[0].message, {"role": "user", "content": "Again."}]
    return len(messages[1].content) / 10


def fit(folder, lag):
    env = wb.ClientEnv(solve)
    trainer = wb.Trainer(wb.pocket(), env, lag=lag, tasks_per_step=2, group_size=4, eval_tasks=0, dir=folder)
    return trainer.fit(STEPS, progress=False)


if __name__ == "__main__":
    import client_experiment  # so that `solve` has the name under which the test knows it

    torch.set_num_threads(1)
    try:
        client_experiment.fit(sys.argv[1], int(sys.argv[2]))
    except KeyboardInterrupt:
        threads = [thread.name for thread in threading.enumerate() if "agentrl_wb" in thread.name]
        print(json.dumps({"threads": threads}), flush=True)
        input()
