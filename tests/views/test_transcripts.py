"""A transcript shows what the model saw in each call."""

import json
import random

import pytest

import agentrl_wb as wb
from agentrl_wb.core.pages.blocks import Bubble, Fold, Section, Span, Text
from agentrl_wb.core.pages.credit_marks import MOST_BLAME, MOST_CREDIT, credit_marks
from agentrl_wb.core.pages.dropped import out_of_window
from agentrl_wb.core.pages.folding import folded, highlighted
from agentrl_wb.core.pages.transcript import Marks, transcript

WORDS = ["door", "ok", "钥匙在抽屉里", "المفتاح", "<b>", "42", "\n"]


class Corridor(wb.Env):
    """Forty turns of long observations, each of which names its turn."""

    instructions = "Walk on."
    max_turns = 40

    def reset(self, task):
        self.random = random.Random(task.seed)
        self.turn = 0
        return self.look()

    def step(self, action):
        self.turn += 1
        return self.look()

    def look(self):
        return wb.Step(f"Room {self.turn}. " + " ".join(self.random.choices(WORDS, k=400)) + f" Exit {self.turn}.")


def play(agent=None, env=None, reply="go on"):
    return wb.rollout(wb.Scripted(lambda messages, choices: reply), env or Corridor(), 1, 1, agent=agent).episodes[0]


def bubbles(blocks):
    for block in blocks:
        if isinstance(block, Section):
            yield from bubbles(block.blocks)
        elif isinstance(block, Bubble):
            yield block


def advised():
    store = wb.stores.SkillStore()
    store.add("Try the door first. " * 30, when="Room")
    return wb.agents.Skills(store, k=1, per="turn")


AGENTS = {
    "plain": lambda: None,
    "window": lambda: wb.agents.Window(2),
    "reason": lambda: wb.agents.Window(3, keep_first=False) | wb.agents.Reason(),
    "notes": wb.agents.Notes,
    "skills": advised,
    "fold": lambda: wb.agents.Fold(2000),
}


@pytest.mark.parametrize("name", AGENTS)
def test_each_paragraph_of_a_prompt_is_shown_by_the_end_of_its_turn(name):
    episode = play(AGENTS[name]())
    sections, _ = transcript(episode.turns, Marks())
    shown = ""
    for turn, section in zip(episode.turns, sections, strict=True):
        shown += "\n".join(str(bubble.text) for bubble in bubbles([section]))
        paragraphs = {
            paragraph
            for call in turn.calls
            for message in call.messages
            for paragraph in message["content"].split("\n\n")
        }
        assert all(paragraph.strip() in shown for paragraph in paragraphs)
    if name != "fold":  # which writes its whole history into each new message
        assert len(shown) < 2 * sum(len(turn.observation) + 1500 for turn in episode.turns)


@pytest.mark.parametrize("name", AGENTS)
def test_the_selected_turn_offers_each_prompt_whole(name):
    episode = play(AGENTS[name]())
    (section,), _ = transcript(episode.turns, Marks(selected=30), range(30, 31))
    folds = [block for block in section.blocks if isinstance(block, Fold) and "whole prompt" in str(block.summary)]
    drawn = [[(item.speaker, str(item.text)) for item in fold.body() if item.kind != "unseen"] for fold in folds]
    calls = episode.turns[30].calls
    assert drawn == [[(message["role"], message["content"]) for message in call.messages] for call in calls]


@pytest.mark.parametrize("size", [0, 1, 5])
@pytest.mark.parametrize("keep_first", [True, False])
def test_the_turns_out_of_the_window_are_those_that_the_agent_dropped(size, keep_first):
    turns = play(wb.agents.Window(size, keep_first=keep_first)).turns
    for index, turn in enumerate(turns):
        assert out_of_window(turns, index, turn.calls[0]) == list(range(keep_first, index - size))
    sections, _ = transcript(turns, Marks(selected=20))
    marked = [index for index, section in enumerate(sections) if "out of the window" in str(section.blocks[0])]
    assert marked == list(range(keep_first, 20 - size))
    assert [index for index, section in enumerate(sections) if section.faded] == list(range(1, 20 - size))


def test_what_an_agent_adds_stays_in_sight_when_the_message_is_folded():
    live = wb.views.episode(play(advised() | wb.agents.Reason())).set(turn=7, turns=1).widget().html
    for words in ("Walk on.", "Advice:", "Try the door first.", "Room 7.", "Think briefly", "Your thoughts: go on"):
        assert words in live


def test_an_observation_that_reached_no_prompt_is_marked():
    episode = play(wb.agents.Perceive(lambda text: "A room."))
    first = list(bubbles(transcript(episode.turns, Marks(), range(1))[0]))
    assert [bubble.kind for bubble in first if "Room 0." in str(bubble.text)] == ["unseen"]
    assert any(str(bubble.text) == "A room." for bubble in first)


def test_tools_and_their_calls_are_drawn_alike_when_played_and_when_logged():
    def look(city: str, days: list[int]) -> str:
        """The weather."""
        return "晴"

    call = {"name": "look", "arguments": {"city": "上海", "days": [1, 2]}}
    env = wb.ToolEnv([look], prompt="Weather?", max_turns=2)
    played = play(env=env, reply=f"<tool_call>{json.dumps(call)}</tool_call>")
    reply = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": call}]}
    row = {"messages": [{"role": "user", "content": "Weather?"}, reply], "reward": 0}
    for episode in (played, wb.Rollouts.from_messages([row]).episodes[0]):
        calls = [
            str(bubble.text) for bubble in bubbles(transcript(episode.turns, Marks())[0]) if bubble.speaker == "calls"
        ]
        assert set(calls) == {'look(city="上海", days=[1, 2])'}
    assert "Offered 1 tool: look" in played._repr_html_() and "The weather." in played._repr_html_()


@pytest.mark.parametrize("seed", range(30))
def test_folding_keeps_both_ends_and_the_first_match_in_their_order(seed):
    draw = random.Random(seed)
    pieces = [draw.choice(WORDS) + " " * draw.randrange(2) for _ in range(draw.randrange(1, 900))]
    place = draw.randrange(len(pieces))
    pieces[place:place] = ["nee", "dle"]
    whole = Text(highlighted([Span(piece) for piece in pieces], "NEEDLE"), key="text")
    assert str(whole) == "".join(pieces)
    short = folded(whole) or whole
    parts = str(short).split(" […] ")
    assert "needle" in str(short) and len(str(short)) < 900
    assert str(whole).startswith(parts[0]) and str(whole).endswith(parts[-1])
    position = 0
    for part in parts:
        position = str(whole).index(part, position) + len(part)


@pytest.mark.parametrize("seed", range(30))
def test_no_unmarked_turn_has_more_credit_than_a_marked_one(seed):
    draw = random.Random(seed)
    values = [draw.choice([0.5, 0.5, draw.gauss(0, 1)]) for _ in range(draw.randrange(1, 41))]
    marks = credit_marks(values)
    for mark, sign in ((MOST_CREDIT, 1), (MOST_BLAME, -1)):
        marked = [sign * value for value, found in zip(values, marks, strict=True) if found == mark]
        others = [sign * value for value, found in zip(values, marks, strict=True) if found != mark]
        assert all(value > max(0, *others) for value in marked)
    if len(values) > 1 and max(values) > 0 and values.count(max(values)) == 1:
        assert marks[values.index(max(values))] == MOST_CREDIT


def test_rollouts_show_themselves_in_little_space_and_say_what_they_leave_out():
    html = wb.Rollouts([wb.Group([play()] * 40)])._repr_html_()
    assert len(html.encode()) < 500_000
    assert "not in this page" in html and "and 24 more" in html


def test_a_client_s_examples_system_message_and_tools_are_shown_as_it_sent_them():
    tools = [{"type": "function", "function": {"name": "look", "description": "Looks around."}}]
    opening = [("user", "Is ice cold?"), ("assistant", "yes"), ("user", "Is fire cold?")]

    def solve(task, client):
        messages = [{"role": role, "content": content} for role, content in [("system", "Be brief."), *opening]]
        client.chat.completions.create(model="policy", messages=messages, tools=tools)
        messages[0] = {"role": "system", "content": "Be thorough."}
        messages += [{"role": "assistant", "content": "no"}, {"role": "user", "content": "Why?"}]
        client.chat.completions.create(model="policy", messages=messages)
        return 1.0

    view = wb.views.episode(play(env=wb.ClientEnv(solve), reply="no")).set(turn=1)
    html = view.html()
    assert "Be thorough." in html and "The tools are no longer offered." in html
    assert not any(words in html for words in ("in no prompt", "Not in this prompt", "out of the window"))
    assert "Looks around" in view.set(search="looks around").widget().html
