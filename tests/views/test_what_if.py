"""`wb.views.what_if`: its values, its refusals and its page."""

import math
import random

import pytest

import agentrl_wb as wb
from agentrl_wb.core.records import remember_weights
from agentrl_wb.views.what_ifs.tries import Try, difference


class Doors(wb.Env):
    """Three doors in a row. It pays if all were green. A trapdoor crashes."""

    def reset(self, task):
        self.taken = []
        return wb.Step("Which door?", choices=["red", "green", "trapdoor"])

    def step(self, action):
        if action == "trapdoor":
            raise ConnectionError("the floor gave way")
        self.taken.append(action)
        if len(self.taken) < 3:
            return wb.Step(f"Room {len(self.taken)}.", choices=["red", "green", "trapdoor"])
        won = set(self.taken) == {"green"}
        return wb.Step("Out.", reward=float(won), done=True, success=won)


def always(action):
    return wb.Scripted(lambda messages, choices: action)


def press(page, **request):
    page._answer(page, request, [])
    return page.html


def assert_true_values(policy, env, episode, other, **keywords):
    """At each turn, the values of the original action, of `other` and of resampling are the exact ones."""
    view = wb.views.what_if(policy, env, episode, group_size=100, **keywords)
    truth = wb.true_credit(policy, env, wb.Rollouts([wb.Group([episode])]), **keywords)
    assert truth.exact
    for turn in range(min(len(episode.turns), 2)):
        view.set(turn=turn).play().play(other(episode.turns[turn]))
        original, resampled, forced = view.tries.itertuples()
        value = truth.values[0][0][turn]
        advantage = truth.advantages[0][0][turn]
        assert abs(original.value - (value + advantage)) <= 4 * original.stderr + 1e-6
        assert abs(resampled.value - value) <= 4 * resampled.stderr
        assert abs(resampled.difference + advantage) <= 4 * resampled.difference_stderr
        exact = exact_value(policy, env, view.branches[2].episodes[0], turn, keywords)
        assert abs(forced.value - exact) <= 4 * forced.stderr + 1e-6
        assert forced.stderr < 0.07


def exact_value(policy, env, branch, turn, keywords):
    """True credit refuses episodes with no sampled call, so it is also given one that was sampled."""
    sampled = wb.rollout(policy, env, [branch.task], 1)
    sampled = sampled.score(*keywords.get("rewards", ()), env_weight=keywords.get("env_weight", 1.0))
    truth = wb.true_credit(policy, env, wb.Rollouts([wb.Group([branch, *sampled.episodes])]), **keywords)
    return truth.values[0][0][turn] + truth.advantages[0][0][turn]


def another_choice(turn):
    return next(choice for choice in turn.choices if choice != turn.action)


class Slippery(wb.Env):
    """Reach 2 in three steps. A leap goes further, and may fall back."""

    max_turns = 3

    def reset(self, task):
        self.place = 0
        return wb.Step("At 0.", choices=["walk", "leap"])

    def step(self, action):
        self.place += self.chance({1: 0.6, 0: 0.4} if action == "walk" else {2: 0.3, -1: 0.7})
        won = self.place >= 2
        return wb.Step(f"At {self.place}.", reward=float(won), done=won, success=won, choices=["walk", "leap"])


def test_values_are_those_of_true_credit_with_chance_and_shaping():
    rewards = [0.05 * wb.rewards.step_cost()]
    played = wb.rollout(wb.Random(), Slippery(), 1, 8).score(*rewards, env_weight=0.5)
    episode = played.filter(lambda episode: len(episode.turns) == 3).episodes[0]
    assert_true_values(wb.Random(), Slippery(), episode, another_choice, rewards=rewards, env_weight=0.5)


def test_values_are_those_of_true_credit_with_the_pocket_model():
    policy = wb.pocket()
    env = wb.envs.GuessNumber(high=3)
    episode = wb.rollout(policy, env, 1, 16).filter(lambda episode: len(episode.turns) == 2).episodes[0]
    assert_true_values(policy, env, episode, another_choice)


def returning(values):
    episodes = [wb.Episode(turns=[wb.Turn(rewards={"env": float(value or 0)})]) for value in values]
    for episode, value in zip(episodes, values, strict=True):
        episode.unscored = ["env"] if value is None else []
    return Try("go", episodes)


@pytest.mark.parametrize(
    ("first", "second", "shared", "lost"), [(0.5, 0.5, 0, 0), (0.1, 0.1, 0, 0), (0.6, 0.3, 1, 0), (0.7, 0.2, 0.5, 0.2)]
)
def test_two_standard_errors_cover_the_true_difference(first, second, shared, lost):
    generator = random.Random(0)

    def outcomes(share, lucks):
        own = [luck if generator.random() < shared else generator.random() for luck in lucks]
        return returning([None if generator.random() < lost else luck < share for luck in own])

    covered = 0
    for _ in range(400):
        lucks = [generator.random() for _ in range(16)]
        gain = difference(outcomes(first, lucks[:8]), outcomes(second, lucks[: generator.choice([8, 16])]), [0, 1])
        covered += abs(gain.mean - (first - second)) <= 2 * gain.stderr
    assert covered / 400 > 0.92


def test_a_lucky_record_does_not_make_its_action_good():
    lucky = wb.rollout(wb.Random(), Slippery(), 1, 16).filter(lambda episode: episode.success).episodes[0]
    view = wb.views.what_if(wb.Random(), Slippery(), lucky).play(another_choice(lucky.turns[0]))
    assert view.tries["value"][0] < lucky.reward == 1
    assert "the recorded return is 1" in view.html()
    assert "  within noise" in view.html()


def test_tries_stay_and_the_original_keeps_up_with_them():
    played = wb.rollout(always("green"), Doors(), 1, 2)
    view = wb.views.what_if(always("green"), Doors(), played, group_size=4).set(episode=1, turn=1)
    view.play("red").play().play("red")
    assert view.tries[["kind", "value", "n"]].values.tolist() == [
        ["original", 1, 8],
        ["forced", 0, 8],
        ["resampled", 1, 4],
    ]
    assert len({branch.seed for branch in view.branches[1].episodes}) == 8
    assert (
        view.branches[1].episodes[:4]
        == wb.branch(always("green"), Doors(), played.episodes[1], 1, 4, action="red").episodes
    )
    assert "worse" in view.html() and "They part at turn 1: the actions differ." in view.html()

    assert view.set(turn=2).tries.empty and "episode no. 1, turn 1" in view.html()
    assert len(view.set(turn=1).tries) == 3
    assert view.play("green").tries["n"].tolist() == [12, 8, 4]


def test_branches_that_fail_are_left_out_and_counted():
    view = wb.views.what_if(wb.Random(), Doors(), wb.rollout(always("green"), Doors(), 1, 1), group_size=30)
    original, crashed = view.play("trapdoor").tries.itertuples()
    valid = [branch for branch in view.branches[0].episodes if branch.valid]
    assert 0 < original.n == len(valid) == 30 - original.left_out < 30
    assert original.value == pytest.approx(sum(branch.reward for branch in valid) / len(valid))
    assert (crashed.n, crashed.left_out) == (0, 30) and math.isnan(crashed.value)
    assert "ConnectionError: the floor gave way" in view.html()
    assert "played by Random. The episode was played by Scripted" in view.html()


def test_the_turn_at_which_an_episode_failed_can_be_tried():
    failed = wb.rollout(wb.Random(), Doors(), 1, 16).filter(lambda episode: episode.actions == ["green", "trapdoor"])
    view = wb.views.what_if(always("green"), Doors(), failed).set(turn=1).play("green")
    assert view.tries["n"].tolist() == [0, 8] and view.tries["value"][1] == 1
    assert "recorded: error, left out" in view.html()


def test_the_buttons_play_and_a_refusal_loses_nothing():
    view = wb.views.what_if(always("green"), Doors(), wb.rollout(always("green"), Doors(), 1, 1))
    page = view.widget()
    assert '<option value="trapdoor"' in page.html
    press(page, sets={"action": "red"})
    assert "Branch 0, forced at turn 0" in press(page, command="force")
    assert "Branch 0, resampled" in press(page, command="resample") and "1 distinct in 8 draws" in page.html
    assert "Branch 3, forced" in press(page, sets={"tried": 1, "branch": 3})

    press(page, sets={"action": "blue"})
    assert "is not among the choices of turn 0" in press(page, command="force")
    assert len(view.tries) == 3 and view["action"] == "blue"
    assert "not among" not in press(page, sets={"action": "red"})


def test_a_tool_call_is_edited_in_a_box_and_stays_text():
    def look_up(word: str) -> str:
        """Look a word up."""
        return f"No entry for {word}."

    call = '<tool_call>{"name": "look_up", "arguments": {"word": "moon"}}</tool_call>'
    policy = wb.Scripted(lambda messages, choices: "Done." if messages[-1]["role"] == "tool" else call)
    env = wb.ToolEnv([look_up], "{question}", grade=lambda answer, task: 1.0)
    played = wb.rollout(policy, env, [wb.Task(data={"question": "?"})], 1)
    view = wb.views.what_if(policy, env, played, group_size=2)
    assert view["action"] == call and "<textarea" in view.widget().html

    view.play(call.replace("moon", "月<script>"))
    assert "No entry for 月&lt;script&gt;." in view.html() and "<script" not in view.html() + view.widget().html
    assert "so no error can be estimated" in view.html()
    assert view.set(turn=1)["action"] == "Done."


@pytest.mark.parametrize(
    "keywords",
    [{}, {"rewards": [wb.rewards.step_cost()]}, {"rewards": [0.05 * wb.rewards.step_cost()], "env_weight": 2}],
)
@pytest.mark.parametrize("knows_weights", [True, False])
def test_other_rewards_than_those_of_the_episodes_are_refused(keywords, knows_weights):
    played = wb.Rollouts([*wb.rollout(always("red"), Doors(), 30, 1), *wb.rollout(always("green"), Doors(), 1, 1)])
    scored = played.score(0.05 * wb.rewards.step_cost())
    if not knows_weights:
        for episode in scored.episodes:
            remember_weights(episode, {})
    with pytest.raises(wb.UsageError, match=r"other rewards.*rewards= and env_weight="):
        wb.views.what_if(wb.Random(), Doors(), scored, **keywords)


def test_a_reward_that_has_not_paid_yet_must_be_passed_too():
    bonus = wb.episode_reward(lambda episode: float(episode.success), name="bonus")
    with pytest.raises(wb.UsageError, match=r"1 env \+ 2 bonus, where a branch would get 1 env\."):
        wb.views.what_if(wb.Random(), Doors(), wb.rollout(always("red"), Doors(), 1, 1, rewards=[2 * bonus]))


def test_what_cannot_be_branched_is_refused():
    played = wb.rollout(always("green"), Doors(), 1, 1)
    rank = wb.group_reward(lambda group: [0.0] * len(group.episodes), name="rank")
    with pytest.raises(wb.UsageError, match="group reward"):
        wb.views.what_if(wb.Random(), Doors(), played.score(rank), rewards=[rank])
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    with pytest.raises(wb.UsageError, match="imported"):
        wb.views.what_if(wb.Random(), Doors(), wb.Rollouts.from_messages([{"messages": chat, "reward": 1}]))
    with pytest.raises(wb.UsageError, match="No turn is chosen"):
        wb.views.what_if(wb.Random(), Doors(), played).set(episode=None).play()


class Broken(Doors):
    def reset(self, task):
        return task.data["level"]


@pytest.mark.parametrize("other", [{"env": Slippery()}, {"env": Broken()}, {"agent": wb.agents.Window(0)}])
def test_another_environment_or_agent_is_refused_even_at_turn_0(other):
    played = wb.rollout(always("green"), Doors(), 1, 1)
    view = wb.views.what_if(wb.Random(), source=played, **{"env": Doors()} | other)
    with pytest.raises(wb.UsageError, match=r"cannot be replayed.*env="):
        view.play()
    assert view.tries.empty


def test_another_limit_of_turns_is_refused():
    short = Doors()
    short.max_turns = 2
    with pytest.raises(wb.UsageError, match="the end of the episode differs"):
        wb.views.what_if(wb.Random(), Doors(), wb.rollout(always("green"), short, 1, 1)).play()


def test_tries_of_other_weights_are_not_mixed():
    policy = always("green")
    view = wb.views.what_if(policy, Doors(), wb.rollout(policy, Doors(), 1, 1)).play()
    policy.version = "trained"
    with pytest.raises(wb.UsageError, match="weights have changed"):
        view.play("red")


def test_a_store_stays_unchanged():
    store = wb.stores.SkillStore()
    store.add("Take the green door.")

    class Writing(wb.Agent):
        def look_back(self, episode):
            store.add(f"I took {episode.actions}.")

    played = wb.rollout(always("green"), Doors(), 1, 1)
    wb.views.what_if(always("green"), Doors(), played, agent=Writing()).play("red").play()
    assert len(store.entries()) == 1


def test_it_goes_on_from_where_another_view_is():
    played = wb.rollout(always("green"), Doors(), 2, 2)
    reading = wb.views.episode(played).set(episode=3, turn=2)
    view = wb.views.what_if(always("green"), Doors(), reading).play("red")
    assert (view["episode"], view["turn"]) == (3, 2)
    assert view.tries[["value", "stderr"]].values.tolist() == [[1, 0], [0, 0]]
