"""Async environments and tools, and sampling during the update."""

import asyncio
import json
import random
import threading

import pytest

import agentrl_wb as wb


class AsyncLake(wb.envs.FrozenLake):
    delay = 0.0

    async def reset(self, task):
        await asyncio.sleep(0)
        return super().reset(task)

    async def step(self, action):
        await asyncio.sleep(random.SystemRandom().choice([0, self.delay]))
        return super().step(action)

    async def close(self):
        await asyncio.sleep(0)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_async_environment_plays_the_same_episodes(workers):
    plain = wb.rollout(wb.Random(), wb.envs.FrozenLake(slip=0.3), 2, 4)
    assert wb.rollout(wb.Random(), AsyncLake(slip=0.3), 2, 4, workers=workers) == plain


@pytest.mark.filterwarnings("error:coroutine")
def test_checks_and_true_credit_work_on_it():
    env, plain = AsyncLake(slip=0.2, max_turns=2), wb.envs.FrozenLake(slip=0.2, max_turns=2)
    wb.check_env(env, 2)
    rollouts = wb.rollout(wb.Random(), env, 1, 4)
    assert (
        wb.true_credit(wb.Random(), env, rollouts).advantages == wb.true_credit(wb.Random(), plain, rollouts).advantages
    )


def test_the_check_of_a_rewinding_agent_closes_its_fork(policy, tmp_path):
    closed = []

    class Closing(AsyncLake):
        async def close(self):
            closed.append(self)

    def closes_with(agent, name):
        closed.clear()
        wb.Trainer(policy, Closing(), agent=agent, dir=tmp_path / name)
        return len(closed)

    rewinding = wb.agents.Rewind(lambda action, step: None)
    assert closes_with(rewinding, "rewinding") == closes_with(None, "plain") + 2  # its copy, and the fork of that


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: wb.envs.Mixture({"only": env})])
def test_an_episode_goes_on_while_another_waits(wrap):
    """The first episode's tool returns only after the second episode's third call, which lockstep never reaches."""
    released = asyncio.Event()

    async def wait(call: int) -> str:
        if call == 0:
            await released.wait()
        if call == 3:
            released.set()
        return str(call)

    def script(messages, choices):
        made = sum(message["role"] == "tool" for message in messages)
        calls = json.loads(messages[1]["content"])
        return json.dumps({"name": "wait", "arguments": {"call": calls[made]}}) if made < len(calls) else "done"

    env = wb.ToolEnv([wait], grade=lambda answer, task: 1.0)
    env.timeout = 20
    name = "" if wrap(env) is env else "only:"
    tasks = [wb.Task(f"{name}{calls}", data={"question": calls}) for calls in ("[0]", "[1, 2, 3]")]
    assert [episode.success for episode in wb.rollout(wb.Scripted(script), wrap(env), tasks, 1).episodes] == [True] * 2


def test_a_step_that_hangs_is_cancelled_and_left_out():
    cancelled = []

    class Hangs(wb.envs.Courier):
        timeout = 0.5

        def reset(self, task):
            self.hangs = task.seed == 0
            return super().reset(task)

        async def step(self, action):
            try:
                await asyncio.sleep(1000 * self.hangs)
            except asyncio.CancelledError:
                cancelled.append(action)
                raise
            return super().step(action)

    hung, other = wb.rollout(wb.Expert(), Hangs(), [wb.Task(seed=0), wb.Task(seed=1)], 1).episodes
    assert (hung.status, other.success, len(cancelled)) == ("timeout", True, 1)
    assert not [thread for thread in threading.enumerate() if "agentrl_wb" in thread.name]


def test_with_lag_each_batch_is_one_update_old_and_is_corrected(train):
    trainer = train(lag=1, eval_tasks=2, eval_every=2)
    versions = [trainer.policy.version for _ in trainer.steps(4, progress=False)]
    run = trainer.fit(4, progress=False)
    sampled_by = [
        {call.version for episode in run.rollouts(step).episodes for call in episode.calls} for step in (1, 2, 3, 4)
    ]
    assert sampled_by == [{versions[0]}, {versions[0]}, {versions[1]}, {versions[2]}]
    assert (run.metrics["importance/mean"].dropna() != 1).any()


def test_a_lagging_run_resumes_exactly(train, tmp_path):
    unbroken = train(lag=1, dir=tmp_path / "unbroken").fit(5, progress=False)
    for row in train(lag=1).steps(5, progress=False):
        if row["step"] == 2:
            break
    assert train(lag=1).fit(5, progress=False).policy().version == unbroken.policy().version


def test_a_run_that_gains_lag_never_samples_from_older_weights(train):
    trained = train().fit(3, progress=False).policy().version
    run = train(lag=1, if_exists="continue").fit(4, progress=False)
    assert run.rollouts(4).episodes[0].calls[0].version == trained


@pytest.mark.parametrize(
    ("options", "message"), [({"lag": 2}, "0 or 1"), ({"lag": 1, "stores": [wb.stores.SkillStore()]}, "SkillStore")]
)
def test_what_cannot_lag_is_refused(train, options, message):
    with pytest.raises(wb.UsageError, match=message):
        train(**options)


def test_weights_are_those_of_lockstep_whatever_the_delays(train, tmp_path):
    bonus = wb.episode_reward(lambda episode: float(episode.actions[0] == "left"))
    slow = AsyncLake(slip=0.2, max_turns=3)
    slow.delay = 0.2
    plain = wb.envs.FrozenLake(slip=0.2, max_turns=3)
    options = {"rewards": [bonus], "sampling": wb.Sampling(batch_size=6)}
    first, second = (
        train(env, **options, dir=tmp_path / type(env).__name__).fit(3, progress=False) for env in (slow, plain)
    )
    assert first.policy().version == second.policy().version and first.metrics["grad_norm"].max() > 0
    assert list(first.metrics["tokens"]) == list(second.metrics["tokens"])
