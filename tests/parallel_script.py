"""An ordinary script, which knows nothing of ranks: `python parallel_script.py MODEL DIR CASE...`."""

import json
import os
import random
import sys
from pathlib import Path

import torch
from experiment import Novelty
from helpers import Chat
from replaying import recording

import agentrl_wb as wb

SHORT = wb.Sampling(max_new_tokens=3)


class Halved(Chat):
    """Tasks with odd seeds always fail, so the rank that plays them has nothing to train on."""

    def step(self, action):
        if self.broken:
            raise OSError("down")
        return super().step(action)

    def reset(self, task):
        self.broken = task.seed % 2
        return super().reset(task)


class InOrder(wb.Curriculum):
    def propose(self, tasks, count, step, seed):
        return [wb.Task(seed=count * step + number) for number in range(count)]


class Head(wb.losses.Loss):
    """Parameters of its own, and samples from the global generator."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.full((3,), 0.5))

    def parameters(self):
        return [self.weights]

    def samples(self, rollouts, advantages):
        return random.sample(super().samples(rollouts, advantages), 3)

    def per_token(self, tokens):
        return (tokens.hidden[:, :3] @ self.weights - tokens.advantages).square()


class Scribbler(wb.Agent):
    def __init__(self, store):
        self.store = store

    def act(self, observation):
        self.store.add(observation)
        return (yield from super().act(observation))


class Counting(wb.envs.Courier):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Unsteady(wb.losses.Clipped):
    def samples(self, rollouts, advantages):
        return super().samples(rollouts, advantages)[int(os.environ["RANK"]) :]


class Crashing(wb.losses.Clipped):
    def per_token(self, tokens):
        return super().per_token(tokens) * (1 / (1 - int(os.environ["RANK"])))


class Reading(wb.losses.Clipped):
    """Its loss depends on what a transform wrote in this very step."""

    def __init__(self, store):
        super().__init__()
        self.store = store

    def per_token(self, tokens):
        return super().per_token(tokens) * len(self.store)


class Overflowing(wb.losses.Likelihood):
    """At the second step, and on rank 1 only, its gradient is too large for float16."""

    def per_token(self, tokens):
        is_huge = wb.current().step == 1 and os.environ["RANK"] == "1"
        return super().per_token(tokens) * (1e9 if is_huge else 1)


def with_skills(folder):
    store = wb.stores.SkillStore(folder / "skills.sqlite")
    store.add("Put it on the desk.", when="Where does the mug go?")
    parts = {
        "agent": wb.agents.Skills(store, per="turn"),
        "transforms": [wb.transforms.DynamicSampling(3), store.learn],
    }
    return parts | {
        "env": wb.envs.Sorting(2, 2, 2),
        "losses": [*wb.losses.defaults(), wb.losses.Replay(size=4), Reading(store)],
    }


def with_branches(rollouts):
    run = wb.current()
    return wb.Rollouts([*rollouts, *wb.branch(run.policy, run.env, rollouts.episodes[0], turn=1, group_size=4)])


CASES = {
    "batch-wide": lambda folder: {
        "env": Chat(2),
        "credit": wb.credit.ReinforcePP(),
        "rewards": [wb.episode_reward(Novelty())],
        "losses": [wb.losses.Clipped(), wb.losses.KL(aggregation="seq-mean-token-mean"), wb.losses.NextState(), Head()],
        "minibatches": 2,
    },
    "idle-rank": lambda folder: {"env": Halved(2), "curriculum": InOrder(), "eval_tasks": 0},
    "one-group": lambda folder: {"env": Chat(2), "tasks_per_step": 1, "workers": 1, "transforms": [with_branches]},
    "skills": with_skills,
    "roles": lambda folder: {"env": wb.envs.TwoSidedBargaining(), **wb.recipes.self_play()},
    "float16": lambda folder: {"losses": [Overflowing()], "eval_tasks": 0},
    "scribbler": lambda folder: {"agent": Scribbler(wb.stores.MemoryStore())},
    "counting": lambda folder: {"env": Counting()},
    "unsteady": lambda folder: {"losses": [Unsteady()]},
    "unequal": lambda folder: {"seed": int(os.environ["RANK"])},
    "crashing": lambda folder: {"losses": [Crashing()]},
    "bad-reward": lambda folder: {"rewards": [wb.episode_reward(lambda episode: 1 / 0, name="bad")]},
}


def outcome(policy, folder, case):
    if case == "imitation":
        shown = wb.rollout(wb.Expert(), wb.envs.Courier(), 8, 1)
        return wb.imitate(policy, shown, batch_size=4, dir=folder / "run", progress=False).policy().version
    if case == "float16":
        policy = wb.pocket(dtype="float16")
    usual = {"env": wb.envs.Courier(2), "tasks_per_step": 3, "group_size": 4, "eval_tasks": 3, "eval_every": 1}
    options = usual | {"lr": 1e-3, "sampling": SHORT, "dir": folder / "run"}
    wb.Trainer(policy, **options | CASES[case](folder)).fit(1, progress=False)
    trainer = wb.Trainer(policy, **options | CASES[case](folder))
    trainer.fit(3, progress=False)
    return trainer.policy.version


def main(model, root, *cases):
    """For each case, write this rank's outcome or error, and the tokens that it drew."""
    policy = wb.Policy(model, dtype="float32", device="cpu")
    rank = os.environ["RANK"]
    for case in cases:
        folder = Path(root) / case
        folder.mkdir(parents=True, exist_ok=True)
        with recording(policy) as draws:
            try:
                result = outcome(policy, folder, case)
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
        (folder / f"rank-{rank}.txt").write_text(result)
        (folder / f"draws-{rank}.json").write_text(json.dumps(draws))


if __name__ == "__main__":
    main(*sys.argv[1:])
