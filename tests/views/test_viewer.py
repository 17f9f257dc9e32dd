"""The filters, steps and files of the episode viewer."""

import pytest

import agentrl_wb as wb


@pytest.fixture
def rollouts():
    """200 episodes in 25 groups. Five fail, one of them by running out of turns; one more has a cut reply."""
    groups = []
    for g in range(25):
        episodes = []
        for e in range(8):
            turns = [wb.Turn(t, f"room {t}", action="walk", next_observation=f"room {t + 1}") for t in range(3)]
            turns[-1].rewards = {"env": e / 10}
            episodes.append(wb.Episode(wb.Task(g), turns, success=True))
        groups.append(wb.Group(episodes))
    found = wb.Rollouts(groups)
    for number in (3, 50, 51, 120, 199):
        found.episodes[number].success = False
    found.episodes[50].status = "truncated"
    found.episodes[70].turns[1].calls = [wb.Call(text="Straße 钥匙", finish_reason="length")]
    found.episodes[80].unscored = ["judge"]
    return found


@pytest.mark.parametrize(
    ("filters", "numbers"),
    [
        ({"show": "failed"}, [3, 50, 51, 120, 199]),
        ({"show": "cut"}, [50, 70]),
        ({"show": "left out"}, [80]),
        ({"task": 1}, list(range(8, 16))),
        ({"task": "10", "max_return": 0.2}, [81, 82]),
        ({"show": "failed", "min_return": 0.3, "order": "highest return"}, [199, 3, 51]),
        ({"search": "straße 钥"}, [70]),
        ({"search": "(.*"}, []),
    ],
)
def test_filters(rollouts, filters, numbers):
    view = wb.views.episode(rollouts).set(**filters)
    assert view._viewer.matches == numbers
    assert view["episode"] == next(iter(numbers), None)
    assert f"{len(numbers)} of 200" in view.html()


def test_a_search_opens_the_turn_of_its_first_match(rollouts):
    assert wb.views.episode(rollouts).set(search="钥匙")["turn"] == 1


def test_the_list_follows_the_open_episode_and_the_colour_closes_nothing(rollouts):
    html = wb.views.episode(rollouts).set(episode=123, turn=2).set(colour="advantage").html()
    assert "Page 16 of 25" in html and "Group 15, episode 3" in html


def test_a_refused_value_moves_no_control(rollouts):
    view = wb.views.episode(rollouts).set(episode=9, turn=2)
    with pytest.raises(wb.UsageError, match="turn must be"):
        view.set(show="failed", turn=3)
    assert (view["show"], view["episode"], view["turn"]) == ("all", 9, 2)


def test_a_saved_page_holds_the_text_that_a_notebook_has_no_room_for(tmp_path):
    turns = [{"observation": "月" * 5000 + f"middle {t}" + "月" * 5000, "action": "go"} for t in range(40)]
    view = wb.views.episode(wb.Rollouts.from_dict({"groups": [{"episodes": [{"turns": turns}]}]}))
    assert "middle 39" not in view.html() and "not in this page" in view.html()
    view.save(tmp_path / "episode.html")
    assert "middle 39" in (tmp_path / "episode.html").read_text(encoding="utf-8")


def test_looking_leaves_an_estimator_as_it_was(rollouts):
    class Counting:
        calls = 0

        def __call__(self, batch):
            self.calls += 1
            return [[float(self.calls)] * len(group.episodes) for group in batch]

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    estimator = Counting()
    assert "the advantage +1.00" in wb.views.episode(rollouts, credit=estimator, colour="advantage").html()
    assert estimator.calls == 0


def test_an_episode_alone_has_no_advantage_and_a_hidden_list_keeps_it(rollouts):
    alone = wb.views.episode(rollouts.episodes[7]).html()
    assert "alone in its group" in alone and "advantage" not in alone
    html = wb.views.episode(rollouts).set(episode=7, list="hidden").html()
    assert f"the advantage {rollouts.advantages('grpo')[0][7][0]:+.2f}" in html and "200 episodes" not in html


def test_what_if_keeps_the_rewards_that_the_lab_had_when_it_was_opened():
    env = wb.envs.Courier()
    cost = 0.05 * wb.rewards.step_cost()
    lab = wb.views.reward_lab(wb.rollout(wb.Random(), env, 1, 4).score(cost)).set(episode=0)
    view = wb.views.what_if(wb.Random(), env, lab, rewards=[cost]).play()
    before = view.html()
    lab.set(step_cost=1)
    assert view.html() == before
