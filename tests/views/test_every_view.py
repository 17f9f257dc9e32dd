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
    heat.set(episode=0)
    lab.set(episode=0)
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


def test_the_tree_is_coloured_by_value():
    rollouts = wb.rollout(wb.Random(), env := wb.envs.GuessNumber(3), 1, 8)
    mean = sum(episode.reward for episode in rollouts.episodes) / 8
    for truth, expected in ((None, mean), (wb.true_credit(wb.Random(), env, rollouts), 5 / 9)):
        dots = views.tree(rollouts, truth=truth).figure().axes[0].collections[0]
        assert dots.get_array()[dots.get_offsets()[:, 0].argmin()] == pytest.approx(expected)


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "agentrl_wb.views.live", raising=False)
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(wb.UsageError, match=r"need anywidget. Run: pip install \"agentrl_wb\[lab\]"):
        views.credit(wb.Rollouts.example()).widget()


def test_the_pieces_of_a_reply_spell_it_even_where_a_character_spans_tokens(policy):
    ids = policy.base.tokenizer.encode(text := "naïve 🦜 日本語", add_special_tokens=False)
    assert "".join(pieces := policy.codec.pieces(ids)) == text and len(pieces) == len(ids) and "" in pieces
