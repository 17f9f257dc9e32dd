"""`wb.branch`, the methods that are built on it, and the count of all that a step samples."""

import random
from statistics import fmean

import pytest
from helpers import Guess, flat
from mock_server import serving

import agentrl_wb as wb
from agentrl_wb.analysis.situation import playing
from agentrl_wb.sampling.collect import EpisodeSpec
from agentrl_wb.train.unsaved import UnsavedTrainer

SMALL = {"tasks_per_step": 2, "group_size": 4, "eval_tasks": 0, "lr": 1e-2}


@pytest.fixture(scope="module")
def policy():
    return wb.pocket()


class Doors(wb.Env):
    """Two doors in a row. The second pays if both were green."""

    def reset(self, task):
        self.taken = []
        return wb.Step("Which door?", choices=["red", "green"])

    def step(self, action):
        self.taken.append(action)
        if len(self.taken) == 1:
            return wb.Step("And now?", choices=["red", "green"], hidden_reward=1.0)
        won = self.taken == ["green", "green"]
        return wb.Step(reward=float(won), done=True, success=won)


class Gambling(wb.Env):
    """Draws through `chance`, and from a generator of its own."""

    max_turns = 4

    def reset(self, task):
        self.generator = random.Random(task.seed)
        return wb.Step("Go.", choices=["a", "b"])

    def step(self, action):
        return wb.Step(f"{self.chance({'x': 0.5, 'y': 0.5})} {self.generator.random()}", choices=["a", "b"])


def vine(rollouts):
    return [[vine_advantages(episode) for episode in group.episodes] for group in rollouts]


def vine_advantages(episode):
    run = wb.current()
    groups = wb.branch(run.policy, run.env, episode, range(len(episode.turns) + 1), group_size=4)
    values = [fmean(sum(t.reward for t in e.turns[at:]) for e in group.episodes) for at, group in enumerate(groups)]
    return [turn.reward + values[turn.index + 1] - values[turn.index] for turn in episode.turns]


def tree(rollouts):
    run = wb.current()
    grown = [wb.branch(run.policy, run.env, group.episodes[0], [0, 1], group_size=4) for group in rollouts]
    return wb.Rollouts([*rollouts, *(group for branches in grown for group in branches)])


def first_episode(env, **options):
    return wb.rollout(wb.Random(), env, 1, 1, **options).episodes[0]


def seen(episode):
    return [(turn.action, turn.next_observation) for turn in episode.turns]


def test_branches_share_the_past_and_redraw_the_future():
    episode = first_episode(Gambling())
    groups = wb.branch(wb.Random(), Gambling(), episode, [2, 2, 0, 4], group_size=12)
    for turn, group in zip([2, 2, 0, 4], groups, strict=True):
        for branch in group.episodes:
            assert seen(branch)[:turn] == seen(episode)[:turn]
            assert [call.trainable for call in branch.calls] == [False] * turn + [True] * (4 - turn)
    futures = [branch.turns[2] for branch in groups[:2].episodes]
    assert len({turn.next_observation for turn in futures}) == 24
    assert {turn.action for turn in futures} == {"a", "b"} and {turn.draws[0] for turn in futures} == {0, 1}
    ids = [call.id for branch in [episode, *groups.episodes] for call in branch.calls]
    assert len(set(ids)) == len(ids)
    assert all(call.trainable for call in episode.calls)
    assert wb.branch(wb.Random(), Gambling(), episode, 0, 12) == groups[2:3]


@pytest.mark.parametrize("turn", [0, 1, 2, 3])
def test_a_saved_branch_can_be_branched_again(turn, tmp_path):
    wb.branch(wb.Random(), Gambling(), first_episode(Gambling()), 1, 2).save(tmp_path / "branches.jsonl")
    parent = wb.Rollouts.load(tmp_path / "branches.jsonl").episodes[1]
    child = wb.branch(wb.Random(), Gambling(), parent, turn, 1).episodes[0]
    grandchild = wb.branch(wb.Random(), Gambling(), child, 3, 1).episodes[0]
    assert seen(child)[:turn] == seen(parent)[:turn] and seen(child) != seen(parent)
    assert seen(grandchild)[:3] == seen(child)[:3]


@pytest.mark.parametrize("turn", [-1, 3, 1.5, "1", None, [0, 9]])
def test_a_turn_that_the_episode_lacks_is_refused(turn):
    with pytest.raises(wb.UsageError, match="turn"):
        wb.branch(wb.Random(), Doors(), first_episode(Doors()), turn)


def test_another_agent_than_the_one_that_played_is_refused():
    with pytest.raises(wb.UsageError, match="agent="):
        wb.branch(wb.Random(), Gambling(), first_episode(Gambling(), agent=wb.agents.Window(0)), 3)


def test_reports_follow_the_calls_that_they_name():
    class Naming(wb.Agent):
        def act(self, observation):
            call = yield wb.Ask(observation, choices=self.choices)
            self.report(by=[call.id])
            return call.answer

    episode = first_episode(Doors(), agent=Naming())
    for branch in wb.branch(wb.Random(), Doors(), episode, [1, 2], 2, agent=Naming()).episodes:
        assert [turn.info["agent"]["by"][0] for turn in branch.turns] == [call.id for call in branch.calls]


def test_in_a_run_branches_use_its_parts_and_leave_no_trace():
    class Noting(wb.Agent):
        def act(self, observation):
            call = yield wb.Ask(f"{observation} I have {len(store)} notes.", choices=self.choices)
            store.add("A note.")
            return call.answer

    class Counting:
        count = 0

        def __call__(self, episode):
            self.count += 1
            return 10.0

        def state_dict(self):
            return self.count

        def load_state_dict(self, state):
            self.count = state

    store, counting, spec = wb.stores.MemoryStore(), Counting(), EpisodeSpec(Doors(), Noting(), wb.Sampling(0.5))
    episode = first_episode(spec.env, agent=spec.agent)
    with playing(wb.Random(), spec, [wb.episode_reward(counting, name="ten")], env_weight=0):
        branches = wb.branch(wb.Random(), Doors(), episode, 1).episodes
    assert {(branch.reward, branch.calls[1].temperature) for branch in branches} == {(10, 0.5)}
    assert (len(store), counting.count, branches[0].turns[0].hidden_reward) == (2, 0, None)


def test_each_step_has_branches_of_its_own(policy):
    episode, seeds = wb.rollout(policy, Doors(), 1, 1).episodes[0], []

    def look(rollouts):
        seeds.extend(branch.seed for branch in wb.branch(policy, wb.current().env, episode, [0, 1], 2).episodes)
        return rollouts

    list(UnsavedTrainer(policy, Doors(), transforms=[look], **SMALL).steps(2))
    assert len(set(seeds)) == 8


@pytest.mark.parametrize("method", [{"credit": vine}, {"transforms": [tree]}], ids=["vine", "tree"])
def test_methods_that_branch_learn(policy, method):
    rows = list(UnsavedTrainer(policy, Doors(), **SMALL | method).steps(5))[1:]
    assert rows[0]["success"] < 0.7 < fmean(row["success"] for row in rows[-2:])
    assert all(row["tokens/extra"] > 0 for row in rows)


def tokens_in(rollouts):
    return sum(len(call.token_ids) for episode in rollouts.episodes for call in episode.calls if call.trainable)


def first_row(policy, env=None, **options):
    return list(UnsavedTrainer(policy, env or Doors(), **SMALL | options).steps(1))[1]


def test_branches_rollouts_and_asks_are_extra_and_evaluation_is_not(policy):
    sampled = []

    def spending(rollouts):
        run = wb.current()
        sampled.append(tokens_in(wb.branch(run.policy, run.env, rollouts.episodes[0], [1, 2])))
        sampled.append(tokens_in(wb.rollout(run.policy, Guess(), 1, 2)))
        sampled.append(len(run.policy.ask(["Hi."], sampling=wb.Sampling(max_new_tokens=5))[0].token_ids))
        wb.Scripted(lambda *_: "two words").ask(["Hi."])
        run.policy.logprobs(rollouts)
        assert flat(run.true_credit(rollouts))  # it is exact, so it samples nothing
        return rollouts

    plain = first_row(policy)
    row = first_row(policy, transforms=[spending], eval_tasks=4, eval_every=1)
    assert "tokens/extra" not in plain and "eval/success" in row
    assert row["tokens/extra"] == sum(sampled) + 3 == row["tokens"] - plain["tokens"]


def test_more_groups_are_counted_once(policy, train, tmp_path):
    run = train(Doors(), transforms=[lambda rollouts: wb.current().play()]).fit(1, progress=False)
    played = wb.Rollouts.load(next((tmp_path / "run" / "episodes").iterdir()))
    assert len(played) == 4 and run.metrics["tokens"].sum() == tokens_in(played)
    assert "tokens/extra" not in run.metrics


def test_a_judge_costs_the_same_whether_or_not_it_remembers(policy):
    asked = []
    judge = wb.rewards.Judge(wb.Scripted(lambda messages, choices: asked.append(1) or choices[0]), "Good?")
    first, again = first_row(policy, rewards=[judge]), first_row(policy, rewards=[judge])
    assert first["tokens/extra"] == again["tokens/extra"] == 2 * len(asked) > 0


@pytest.mark.parametrize("usage, cost", [({"completion_tokens": 2}, 2), (None, 4), ({"completion_tokens": "x"}, 4)])
def test_a_remote_reply_costs_its_usage(policy, usage, cost, tmp_path):
    def asking(rollouts):
        remote.ask(["Hi."])
        return rollouts

    with serving(lambda *_: {"choices": [{"message": {"content": "one two three"}}], "usage": usage}) as server:
        remote = wb.Remote(server.url, "mock", cache=tmp_path)
        assert [first_row(policy, transforms=[asking])["tokens/extra"] for _ in range(2)] == [cost, cost]
        assert len(server.seen) == 1
