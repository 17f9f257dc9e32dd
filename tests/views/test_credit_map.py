"""The credit map at the size of real episodes."""

import json
import random

import pytest
from reading_panels import action_spans, grids, html_cells, press, words

import agentrl_wb as wb
from agentrl_wb.views.heat_maps.action_labels import action_labels, display_width


def rollouts_of(*groups):
    return wb.Rollouts.from_dict({"groups": [{"episodes": episodes} for episodes in groups]})


def played(actions, reward=0, **more):
    return {"turns": [{"action": action} for action in actions], "reward": reward, **more}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


@pytest.fixture
def large():
    episodes = [played([f"move {t}" for t in range(30)], reward=e % 2) for e in range(40)]
    episodes[19]["turns"][27]["action"] = "open the fridge"
    return rollouts_of(episodes, episodes[:2])


def test_long_actions_are_told_apart():
    route = {"origin": "Shanghai Pudong International Airport"}
    actions = [
        "take alarmclock 1 from desk 2",
        "take alarmclock 1 from desk 1",
        *(f"<think>Hm.</think>{call('fly', route=route | {'to': city}, seats=2)}" for city in ("成都", "مراكش")),
        call("look", left=True),
        call("look", right=True),
        *("请把厨房里的苹果拿到客厅的桌子上" * 4 + end for end in "左右"),
    ]
    labels = [span.text for span in action_spans(wb.views.credit(rollouts_of([played(actions)])))]
    assert labels[:3] == ["0: " + actions[0], "1: " + actions[1], "2: fly(…, 成都, …)"]
    assert "مراكش" in labels[3] and labels[-1].endswith("右")
    assert len({label.partition(" ")[2] for label in labels}) == len(actions)


@pytest.mark.parametrize("seed", range(10))
def test_different_actions_get_different_short_labels(seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices(["go-", "冰箱", "باب", "x" * 40], k=rng.randint(1, 6))) for _ in range(60)]
    actions = {*texts, *(call(rng.choice("ab"), q=text, deep={"n": [rng.randrange(2)]}) for text in texts)}
    labels = action_labels(sorted(actions), 48)
    assert len(set(labels.values())) == len(actions)
    assert max(map(display_width, labels.values())) <= 64


def test_small_advantages_are_readable_and_each_panel_has_its_key():
    view = wb.views.credit(rollouts_of([played("a", 0.0024), played("b")]), ["drgrpo", "grpo"])
    assert html_cells(view, "DrGRPO") == [["+0.0012"], ["-0.0012"]]
    assert "scale -0.00120+0.0012" in words(view) and "scale -0.710+0.71" in words(view)


def test_what_training_leaves_out_is_said_and_has_no_number():
    crashed = played("ab", 1, status="error")
    rollouts = rollouts_of([played("a", 1), crashed, played("a"), played("a", None)], [played("a", 1), crashed])
    view = wb.views.credit(rollouts)
    assert html_cells(view, "GRPO") == [["+0.71"], ["\u2013", "\u2013"], ["-0.71"], ["\u2013"]]
    assert "episode 1 (error); episode 3 (not scored by env)" in words(view)
    assert "drops this group" in words(view.set(page=1)) and "scale" not in words(view)
    assert "GRPO: left out" in words(view.set(episode=4)) and "advantage 0" not in words(view)
    assert "drops a group of one episode" in words(wb.views.credit(rollouts_of([played("a", 1)])))


def test_turns_that_are_not_trained_on_are_marked():
    rollouts = rollouts_of([played("ab", 1), played("a")])
    for episode in rollouts.episodes:
        for turn in episode.turns:
            turn.calls = [wb.Call(trainable=turn.action == "a")]
    view = wb.views.credit(rollouts)
    assert html_cells(view, "GRPO") == [["+0.71", "(+0.71)"], ["-0.71"]]
    assert "no call of its turn is trained on" in words(view)


def test_pages_keep_their_numbers_and_say_what_they_hold(large):
    view = wb.views.credit(large).set(page=4)
    assert "Group 0  episodes 16 to 31 of 40, turns 12 to 23 of 30" in words(view)
    assert "Group 1  all 2 episodes, turns 0 to 11 of 30" in words(press(view.set(page=8), "Next page"))
    with pytest.raises(wb.UsageError, match="from 0 to 11"):
        view.set(page=12)


def test_the_open_turn_and_the_page_stay_together(large):
    view = wb.views.credit(large, ["grpo", "drgrpo"]).set(page=1)
    view.set(**grids(view)["GRPO"].cells[15][11].sets)
    assert "Turn 23  GRPO: +0.9874DrGRPO: +0.5" in words(view) and grids(view)["DrGRPO"].cells[15][11].selected
    assert press(view, "\u2192 turn")["page"] == 2
    assert press(view, "\u2193 episode")["page"] == 5 and view["turn"] == 24
    assert view.set(page=5)["episode"] == 16
    assert view.set(page=0)["episode"] is None and "Turn" not in words(view)
    assert (view.set(search="fridge")["page"], view["episode"], view["turn"]) == (5, 19, 27)
    assert press(view, "Close the turn")["page"] == 5 and "Turn" not in words(view)


def test_a_refused_move_leaves_the_page(large):
    view = wb.views.credit(large).set(page=7)
    with pytest.raises(wb.UsageError, match="turn must be"):
        view.set(show="left out", episode=3, turn=99)
    assert (view["page"], view["episode"], view["show"]) == (7, None, "all")


class Counting:
    count = 0

    def __call__(self, rollouts):
        self.count += 1
        return [[float(self.count)] * len(group.episodes) for group in rollouts]

    def metrics(self, rollouts):
        self.count += 1
        return {"unmatched": 0.25}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_looking_leaves_an_estimator_as_it_was(large):
    estimator = Counting()
    assert "25% of all turns unmatched" in wb.views.credit(large, estimator).set(episode=0, colour="advantage").html()
    assert wb.views.reward_lab(large, credit=estimator).set(env=2).flipped == []
    assert estimator.count == 0


def test_only_built_in_estimators_are_spared_the_copy():
    class Nosy(wb.credit.GRPO):
        def __call__(self, rollouts):
            return [[episode.turns[0].hidden_reward or 0.0 for episode in group.episodes] for group in rollouts]

    rollouts = rollouts_of([{"turns": [{"hidden_reward": 5.0, "reward": reward}]} for reward in (0, 1)])
    assert rollouts.advantages(Nosy()) == [[[0.0], [0.0]]]
    seen = []
    rollouts.advantages(wb.credit.GiGPO(key=lambda turn: seen.append(turn.hidden_reward)))
    assert seen == [None, None]


def test_the_figure_has_the_numbers_and_says_which_truth():
    env = wb.envs.KeyDoor(2, 1)
    rollouts = wb.rollout(wb.Random(), env, 2, 4)
    truth = wb.true_credit(wb.Random(), env, rollouts, over="tasks")
    figure = wb.views.credit(rollouts, ["rloo"], truth=truth).set(page=1).figure()
    drawn = {axes.get_title(): axes.images[0].get_array().tolist() for axes in figure.axes}
    assert drawn == {"Truth over tasks": truth.advantages[1], "RLOO": rollouts.advantages(wb.credit.RLOO())[1]}


@pytest.mark.filterwarnings("error")
def test_text_stays_text(tmp_path):
    markup = '"><script>x</script>$x^$ {{ 1 }}\ud800'
    turn = {"observation": markup, "action": markup}
    episodes = [{"turns": [turn, {"action": call(markup[:-1], q=markup)}] * 2, "reward": reward} for reward in (0, 1)]
    rollouts = wb.Rollouts.from_dict({"groups": [{"task": markup, "episodes": episodes}]})
    reward = wb.episode_reward(lambda episode: episode.reward or None, name=markup)
    for view in (wb.views.credit(rollouts, {markup: "gigpo"}), wb.views.reward_lab(rollouts, [reward])):
        view.set(episode=1, turn=1).save(tmp_path / "view.svg")
        for page in (view.html(), view.widget().html):
            assert "<script>" not in page and "&lt;script&gt;" in page
