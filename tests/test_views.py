"""What the views show, without a browser."""

import re
import sys
from html.parser import HTMLParser

import pytest

import agentrl_wb as wb
from agentrl_wb import views

MARKUP = '"><script>x</script><think>$x^$ {{ 1 }}\ud800'


def tags(html):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *(name for name, _ in attributes)])
    parser.feed(html)
    return found


def every_view(rollouts, reward):
    heat, lab = views.credit(rollouts, {MARKUP: "gigpo"}), views.reward_lab(rollouts, [reward])
    heat._picked = lab._picked = (0, 0, 0)
    conversations = [views.episode(rollouts, colour=colour) for colour in ("logprob", "advantage")]
    return [heat, lab, views.tree(rollouts), views.tree(rollouts, by="state"), *conversations]


@pytest.mark.filterwarnings("error")
def test_text_stays_text_in_pages_and_figures(tmp_path):
    turn = dict.fromkeys(("state", "observation", "action", "reasoning", "next_observation"), MARKUP)
    episodes = [{"turns": [turn, {"action": "<think>", "reward": reward}]} for reward in (0, 1)]
    reward = wb.turn_reward(lambda turn, episode: 1, name=MARKUP)
    rollouts = wb.Rollouts.from_dict({"groups": [{"task": MARKUP, "episodes": episodes}]}).score(reward)
    found = every_view(rollouts, reward)
    for view in found:
        view.save(file := tmp_path / "view.html")
        assert not {"script", "think"} & tags(page := file.read_text(encoding="utf-8")) and "&lt;script&gt;" in page
    for view, ending in zip(found, ("pdf", "svg", "png", "svg"), strict=False):
        view.save(file := tmp_path / f"view.{ending}")
        assert file.stat().st_size > 1000 and b"<script>" not in re.sub(rb"<!--.*?-->", b"", file.read_bytes())


def test_left_out_and_empty_episodes_are_drawn():
    rollouts = wb.rollout(wb.Random(), wb.envs.Courier(), 2, 3)
    rollouts[0].episodes[1] = wb.Episode(status="error", error="ValueError: <oops>")
    for episode in rollouts[1].episodes:
        episode.unscored = ["env"]
    heat, *others = every_view(rollouts, wb.rewards.step_cost())
    assert "left out" in heat.html() and "&lt;oops&gt;" in others[-1].set(episode=1).html()
    assert all("Group 1" in view.set(page=1).html() for view in (heat, *others[:3]))


def test_large_inputs_are_paged():
    episode = {"turns": [{"state": t, "action": f"move {t}"} for t in range(30)]}
    rollouts = wb.Rollouts.from_dict({"groups": [{"episodes": [episode] * 40}] * 3})
    view, seen = views.credit(rollouts), set()
    for page in range(3 * 3 * 3):
        seen |= (cells := set(re.findall(r'data-pick="(.*?)"', view.set(page=page).html())))
        assert len(cells) <= 16 * 12
    assert len(seen) == 3 * 40 * 30
    with pytest.raises(wb.UsageError, match="page must be a finite number from 0 to 26"):
        view.set(page=27)
    assert "episodes 32 to 39, turns\n20 to 29" in views.tree(rollouts).set(page=5).html()


def test_the_heat_map_shows_the_numbers_and_which_truth():
    rollouts = wb.rollout(wb.Random(), env := wb.envs.KeyDoor(2, 1), 2, 4)
    truth = wb.true_credit(wb.Random(), env, rollouts, over="tasks")
    view = views.credit(rollouts, ["rloo"], truth=truth).set(page=1)
    drawn = {axes.get_title(): axes.images[0].get_array().tolist() for axes in view.figure().axes}
    assert drawn == {"Truth over tasks": truth.advantages[1], "RLOO": rollouts.advantages(wb.credit.RLOO())[1]}
    with pytest.raises(wb.UsageError, match="these same rollouts"):
        views.credit(rollouts[:1], truth=truth)


def test_the_tree_is_coloured_by_value():
    rollouts = wb.rollout(wb.Random(), env := wb.envs.GuessNumber(3), 1, 8)
    mean = sum(episode.reward for episode in rollouts.episodes) / 8
    for truth, expected in ((None, mean), (wb.true_credit(wb.Random(), env, rollouts), 5 / 9)):
        dots = views.tree(rollouts, truth=truth).figure().axes[0].collections[0]
        assert dots.get_array()[dots.get_offsets()[:, 0].argmin()] == pytest.approx(expected)


def test_the_lab_agrees_with_scoring_afresh_and_scores_once():
    rollouts, calls = wb.Rollouts.example(), []
    cost = wb.turn_reward(lambda turn, episode: calls.append(1) or -1, name="cost")
    lab = views.reward_lab(rollouts, [0.01 * cost], credit="gigpo")
    box, count = lab.widget(), len(calls)
    next(slider for slider in box.children[0].children if slider.description == "cost").value = -0.1
    assert lab["cost"] == -0.1 and "-0.1 cost" in box.children[1].html and len(calls) == count
    old, new = (found.advantages(wb.credit.GiGPO()) for found in (rollouts, rollouts.score(-0.1 * cost)))
    places = [(g, e, t) for g, table in enumerate(old) for e, row in enumerate(table) for t in range(len(row))]
    assert lab.flipped == [(g, e, t) for g, e, t in places if old[g][e][t] * new[g][e][t] <= 0 and new[g][e][t]]
    lab.set(cost=5)
    assert box.children[0].children[1].value == 5


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "agentrl_wb.views.live", raising=False)
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(wb.UsageError, match=r"need anywidget. Run: pip install \"agentrl_wb\[lab\]"):
        views.credit(wb.Rollouts.example()).widget()


def test_the_pieces_of_a_reply_spell_it_even_where_a_character_spans_tokens(policy):
    ids = policy.base.tokenizer.encode(text := "naïve 🦜 日本語", add_special_tokens=False)
    assert "".join(pieces := policy.codec.pieces(ids)) == text and len(pieces) == len(ids) and "" in pieces
