"""Default agents, what `wb.current()` knows of a run, the oracle, and the trainer with no folder."""

import pytest
from helpers import Guess, flat

import agentrl_wb as wb
from agentrl_wb.analysis.situation import playing
from agentrl_wb.sampling.collect import EpisodeSpec
from agentrl_wb.train.resuming import _as_recorded
from agentrl_wb.train.unsaved import UnsavedTrainer

SMALL = {"tasks_per_step": 2, "group_size": 4, "eval_tasks": 0, "lr": 1e-2}


@pytest.fixture(scope="module")
def policy():
    return wb.pocket()


class Forgetful(Guess):
    def default_agent(self):
        return wb.agents.Window(0, keep_first=False)


class Knowing(Forgetful):
    max_turns = 1

    def exact_credit(self, policy, rollouts, sampling):
        return [[[7.0] * len(episode.turns) for episode in group.episodes] for group in rollouts]


def longest_prompt(env, **options):
    rollouts = wb.rollout(wb.Random(), env, 2, 4, **options)
    return max(len(call.messages) for episode in rollouts.episodes for call in episode.calls)


def test_the_default_agent_plays_unless_another_is_given():
    for env in (Forgetful(), wb.envs.RulePack(Forgetful()), wb.envs.Mixture({"a": Forgetful(), "b": Forgetful()})):
        assert longest_prompt(env) == 2 < longest_prompt(env, agent=wb.Agent())
    assert isinstance(_as_recorded("agent", None, {"env": Forgetful()}), wb.agents.Window)


def test_a_mixture_of_different_default_agents_needs_an_agent():
    env = wb.envs.Mixture({"a": Forgetful(), "b": Guess()})
    with pytest.raises(wb.UsageError, match="agent="):
        longest_prompt(env)
    assert longest_prompt(env, agent=wb.Agent()) > 2


def oracle_of(env, agent=None, **options):
    rollouts = wb.rollout(wb.Random(), env, 1, 4, agent=agent)
    with playing(wb.Random(), EpisodeSpec(env, agent, None), **options):
        return flat(rollouts.advantages(wb.credit.Oracle()))


def test_the_oracle_trusts_the_environment_only_with_its_own_reward_and_agent():
    assert oracle_of(Knowing(), env_weight=0.5) == [3.5] * 4
    assert oracle_of(Knowing(), Knowing().default_agent()) == [7.0] * 4
    assert max(oracle_of(Knowing(), wb.Agent())) < 1
    assert max(oracle_of(Knowing(), rewards=[wb.episode_reward(lambda episode: 1.0, name="one")])) < 1


def test_the_oracle_reads_schedules_at_the_present_step(policy):
    env, seen = wb.envs.GuessNumber(high=3), []
    win = wb.episode_reward(lambda episode: float(episode.success), name="win")

    def compare(rollouts):
        run = wb.current()
        plain = flat(wb.true_credit(run.policy, run.env, rollouts).advantages)
        assert flat(run.true_credit(rollouts)) == pytest.approx([(1 + run.step) * value for value in plain])
        seen.append(run.step)
        return rollouts

    rewards = [win * wb.Linear(0, 2, steps=2)]
    list(UnsavedTrainer(policy, env, rewards=rewards, transforms=[compare], **SMALL).steps(2))
    assert seen == [0, 1]


class Relay(wb.Env):
    """Each seat picks a letter, and both are paid if the letters match."""

    def default_agent(self):
        return wb.agents.Seats()

    def reset(self, task):
        self.first = None
        return self.turn_of("scout")

    def turn_of(self, seat):
        return wb.Step([{"role": "user", "name": seat, "content": "Pick."}], choices=["a", "b"])

    def step(self, action):
        if self.first is None:
            self.first = action
            return self.turn_of("walker")
        return wb.Step(reward=float(action == self.first), done=True)


def test_the_oracle_trains_with_roles(policy):
    rows = list(UnsavedTrainer(policy, Relay(), credit="oracle", roles=["walker"], **SMALL).steps(2))
    assert rows[2]["signal"] == 1 and rows[2]["walker/grad_norm"] > 0


def test_an_unsaved_trainer_has_the_rows_of_a_saved_one_and_writes_nothing(policy, train, tmp_path, monkeypatch):
    options = {"losses": [wb.losses.Clipped(), wb.losses.Replay()], "eval_tasks": 2, "eval_every": 2}
    saved = [row | {"time": 0} for row in train(**options).steps(3, progress=False)]

    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    options["losses"] = [wb.losses.Clipped(), wb.losses.Replay()]
    trainer = UnsavedTrainer(policy, wb.envs.Courier(), **SMALL | options)
    assert [row | {"time": 0} for until in (1, 3) for row in trainer.steps(until)] == saved
    assert not list((tmp_path / "empty").iterdir())


def test_an_unsaved_trainer_refuses_a_folder_and_a_step_after_a_failure(policy):
    with pytest.raises(wb.UsageError, match="dir="):
        UnsavedTrainer(policy, Guess(), dir="runs/a")
    trainer = UnsavedTrainer(policy, Guess(), transforms=[lambda rollouts: 1 / 0], **SMALL)
    with pytest.raises(ZeroDivisionError):
        list(trainer.steps(1))
    with pytest.raises(wb.UsageError, match="Step 1 failed"):
        list(trainer.steps(1))
