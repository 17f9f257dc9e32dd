"""The tree and the state graph."""

from statistics import fmean

import pytest
from matplotlib.figure import Figure
from page_reading import blocks_in, words_in
from random_rollouts import random_rollouts

import agentrl_wb as wb
from agentrl_wb.core.pages.blocks import Chart, Table
from agentrl_wb.credit.states import state_keys
from agentrl_wb.views.view import pages


def drawn(view):
    (chart,) = blocks_in(view, Chart)
    axes = Figure().add_subplot()
    chart.draw(axes)
    return axes


def group_of(*walks):
    episodes = [{"turns": [{"action": action, "next_observation": "ok"} for action in walk]} for walk in walks]
    return wb.Rollouts.from_dict({"groups": [{"episodes": episodes}]})


@pytest.mark.parametrize("by", ["history", "state"])
@pytest.mark.parametrize("seed", range(6))
def test_values_are_the_mean_returns_of_the_valid_episodes_through_each_node(seed, by):
    rollouts = random_rollouts(seed, groups=3, most_episodes=36 if seed == 0 else 6, most_turns=13)
    view = wb.views.tree(rollouts, by=by)
    for page, (g, rows, turns) in enumerate(pages(rollouts, 32, 10)):
        episodes = rollouts[g].episodes
        paths = {e: state_keys(episode, by, end=True) for e, episode in enumerate(episodes) if episode.valid}
        stretches = [paths[e][turns.start : turns.stop + 1] for e in rows if e in paths]
        nodes = {node for stretch in stretches if len(stretch) > 1 for node in stretch}
        expected = [fmean(episodes[e].reward for e in paths if node in paths[e]) for node in nodes]
        words = words_in(view.set(page=page))
        if nodes:
            assert sorted(drawn(view).collections[0].get_array()) == pytest.approx(sorted(expected))
        else:
            assert "nothing to draw" in words
        assert words.count(": left out") == sum(e not in paths for e in rows)
        assert ("Left out, as in training" in words) == any(e not in paths for e in rows)


def test_short_english_actions_are_on_the_tree():
    rollouts = wb.Rollouts.example("courier")
    labels = {text.get_text() for text in drawn(wb.views.tree(rollouts[1])).texts}
    assert {action for episode in rollouts[1].episodes for action in episode.actions} <= labels
    assert {"mean return   0", "episodes"} <= labels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("by", ["history", "state"])
def test_other_scripts_are_in_the_table_and_not_in_the_picture(by):
    actions = ["打开冰箱", "افتح الباب"]
    turns = [{"state": "厨房", "action": action, "next_state": {"在": action}} for action in actions]
    view = wb.views.tree(
        wb.Rollouts.from_dict({"groups": [{"episodes": [{"turns": [turn]} for turn in turns]}]}), by=by
    )
    labels = [text.get_text() for text in drawn(view).texts]
    assert {"A", "B"} <= set(labels) and all(label.isascii() for label in labels)
    assert all(action in view.widget().html for action in actions)


def test_long_tool_calls_are_told_apart_and_a_click_opens_their_turn():
    call = '<tool_call>{{"name": "search", "arguments": {{"query": "{} {}"}}}}</tool_call>'.format
    same = [call("a long query " * 8, t) for t in range(25)]
    view = wb.views.tree(group_of(same, [*same[:4], call("a long query " * 8, "moon"), *same[5:]]))
    (table,) = blocks_in(view, Table)
    assert [(str(row.cells[1]), str(row.cells[2])) for row in table.rows] == [
        ("0 to 3", "0 1"),
        ("4 to 9", "0"),
        ("4 to 9", "1"),
    ]
    assert 'moon")' in str(table.rows[2].cells[4]) and "Turns from 10 to 24 are on later pages" in words_in(view)
    view.set(**table.rows[2].sets)
    assert (view["episode"], view["turn"]) == (1, 4) and "Group 0, episode 1" in words_in(view)
    assert view.set(turn=12)["page"] == 1 and view.set(page=2)["episode"] is None


def test_labels_stay_inside_the_picture_and_apart():
    walks = [
        [f"{verb} WAREHOUSE {t}" if t >= fork else "wait" for t in range(12)] for fork, verb in enumerate("abcdefgh")
    ]
    figure = wb.views.tree(group_of(*walks, ["wait"] * 3)).figure()
    figure.draw_without_rendering()
    axes = figure.axes[0]
    boxes = [text.get_window_extent() for text in axes.texts]
    assert figure.get_figwidth() < 8 and all(axes.bbox.x0 <= box.x0 and box.x1 <= axes.bbox.x1 for box in boxes)
    assert not any(box.overlaps(other) for place, box in enumerate(boxes) for other in boxes[:place])


def test_branches_that_chance_parted_say_what_followed():
    episodes = [{"turns": [{"action": "掷", "next_observation": face}]} for face in ("正面", "反面")]
    words = words_in(wb.views.tree(wb.Rollouts.from_dict({"groups": [{"episodes": episodes}]})))
    assert "which gave 正面" in words and "which gave 反面" in words


def test_the_truth_of_other_rewards_is_refused():
    rollouts = wb.rollout(wb.Random(), env := wb.envs.GuessNumber(3), 1, 4)
    truth = wb.true_credit(wb.Random(), env, rollouts)
    with pytest.raises(wb.UsageError, match="truth is for"):
        wb.views.tree(rollouts.score(wb.rewards.step_cost()), truth=truth)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("by", ["history", "state"])
def test_actions_and_states_stay_text(by, tmp_path):
    texts = ["$x^$", "<script>", "\ud800\x1b", ""]
    episodes = [{"turns": [{"state": "$y_$", "action": text, "next_state": text}]} for text in texts]
    view = wb.views.tree(wb.Rollouts.from_dict({"groups": [{"episodes": episodes}]}), by=by).set(episode=1)
    assert "<script>" not in view.html() and "&lt;script&gt;" in view.html()
    view.save(tmp_path / "tree.svg")
    assert "<script>" not in (tmp_path / "tree.svg").read_text(encoding="utf-8")
