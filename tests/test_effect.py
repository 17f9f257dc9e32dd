"""`wb.effect`: the two gradients, idle parts, and what it leaves behind."""

import math

import pytest
from test_branches import Doors, vine

import agentrl_wb as wb


@pytest.fixture(scope="module")
def policy():
    return wb.pocket()


@pytest.fixture
def effect(policy):
    def measure(env=None, **keywords):
        return wb.effect(policy, env or Doors(), **{"tasks_per_step": 2, "warmup": 1} | keywords)

    return measure


def test_the_gradient_is_the_raw_one_of_the_same_batch(effect):
    def hundredfold(rollouts):
        return [[[100 * value for value in row] for row in table] for table in wb.credit.GRPO()(rollouts)]

    clipped = {"losses": [wb.losses.Clipped()]}
    result = effect(credit=hundredfold, baseline=clipped, lr=1e-3, epochs=2, minibatches=2, **clipped)
    assert (result.change, result.cosine) == pytest.approx((99, 1), rel=1e-4)
    assert "does not depend on lr or epochs or minibatches" in repr(result) and "own batch" not in repr(result)


def test_every_kind_of_idle_part_is_named(effect):
    class Same(wb.Curriculum):
        pass

    def nothing(rollouts):
        return rollouts

    result = effect(
        rewards=[wb.episode_reward(lambda episode: 0.3, name="<b>flat")],
        credit="grpo",
        curriculum=Same(),
        agent=wb.agents.Window(9),
        transforms=[nothing],
        losses=[*wb.losses.defaults(), wb.losses.KL(0.0)],
        stores=[wb.stores.MemoryStore()],
    )
    assert result.idle == ["<b>flat", "GRPO", "Same", "Window", "nothing", "KL", "MemoryStore"]
    assert (result.change, result.cosine) == (0, 1)
    assert "&lt;b&gt;flat" in result._repr_html_()


def test_parts_that_need_a_history_get_one(effect):
    late = wb.Linear(0, 0.3, steps=1) * wb.turn_reward(lambda turn, episode: turn.action == "red", name="late")
    result = effect(rewards=[late], losses=[*wb.losses.defaults(), wb.losses.KL(0.01), wb.losses.Replay()])
    assert result.idle == [] and result.change > 0.01 and "step 2" in repr(result)
    assert effect(rewards=[late], warmup=0).idle == ["late"]


def test_an_agent_gets_its_own_batch_and_each_layer_is_judged(effect):
    result = effect(agent=wb.agents.Window(0) | wb.agents.Skills(wb.stores.SkillStore()))
    assert (result.acted, result.idle) == (["Window"], ["Skills", "SkillStore"])
    assert result.change > 0 and "its own batch" in repr(result)


def test_no_reward_variance_is_not_no_effect(effect):
    class Unpaid(Doors):
        def step(self, action):
            return wb.Step(done=True)

    result = effect(Unpaid(), credit="gigpo")
    assert math.isnan(result.change) and result.idle == [] and "no reward variance" in repr(result)
    paid = effect(Unpaid(), rewards=[wb.turn_reward(lambda turn, episode: turn.action == "red", name="red")])
    assert paid.change > 1 and paid.acted == ["red"]


def test_it_leaves_everything_as_it_was(effect, policy, tmp_path, monkeypatch):
    class Seen(wb.Curriculum):
        def __init__(self):
            self.batches = []

        def observe(self, rollouts):
            self.batches.append(len(rollouts))

    monkeypatch.chdir(tmp_path)
    store, replay, seen = wb.stores.SkillStore("skills.sqlite"), wb.losses.Replay(), Seen()
    parts = {"agent": wb.agents.Skills(store), "transforms": [store.learn], "losses": [replay], "curriculum": seen}
    result = effect(**parts)
    assert {"Skills", "SkillStore.learn", "SkillStore", "Replay"} <= set(result.acted)
    assert (len(store), len(replay.buffer), seen.batches, policy.version) == (0, 0, [], "base")
    assert [path.name for path in tmp_path.iterdir()] == ["skills.sqlite"]


def test_a_vine_goes_through_unchanged(effect):
    result = effect(credit=vine)
    assert result.acted == ["vine"] and result.change > 0 and result.cosine > 0
    table = wb.check_estimators(wb.Random(), Doors(), [vine], tasks=1, group_size=4, batches=40)
    assert table.loc["vine", "cosine"] > 0.9


@pytest.mark.parametrize(
    "keywords, message",
    [({"dir": "runs/a"}, "dir="), ({"credti": "rloo"}, "'credit'"), ({"baseline": "grpo"}, "baseline must be")],
)
def test_bad_keywords_are_refused(effect, keywords, message):
    with pytest.raises(wb.UsageError, match=message):
        effect(**keywords)
