"""The memory view, and the differences that it draws."""

import random
import time
from difflib import SequenceMatcher

import pytest
from page_reading import blocks_in, words_in

import agentrl_wb as wb
from agentrl_wb.core.pages.blocks import Bubble, Section
from agentrl_wb.core.pages.folding import folded
from agentrl_wb.views.memories.differences import _aligned, difference, words_of
from agentrl_wb.views.memories.memory_turns import remembered


def episode_with(notes, observation="Nothing new."):
    turns = [
        wb.Turn(t, observation, action="wait", info={"agent": {"memory": {"notes": text}}})
        for t, text in enumerate(notes)
    ]
    turns[-1].next_observation = "The last word."
    return wb.Episode(turns=turns)


def changes(old, new):
    return [piece for piece in difference(old, new) if not piece.is_kept]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Ann lives in Oslo.", "Ann lives in Olso.", ("Oslo", "Olso")),
        ("钥匙在三楼的房间里", "钥匙在五楼的房间里", ("三", "五")),
        ("かぎはへやにあります", "かぎはへやもあります", ("に", "も")),
        ("กุญแจอยู่ที่ห้อง", "กุญแจอยู่ที้ห้อง", ("ที่", "ที้")),
        ("المفتاح في الغرفة الآن", "المفتاح في الغرفِ الآن", ("الغرفة", "الغرفِ")),
        ("चाबी कमरे में रखी है", "चाबी किताब में रखी है", ("कमरे", "किताब")),
        ("one\ntwo", "one\ntwo\nthree", ("", "\nthree")),
    ],
)
def test_a_change_is_one_word_or_one_unspaced_character(old, new, expected):
    assert changes(old, new) == [expected]


def test_the_pieces_spell_both_texts():
    rng = random.Random(0)
    signs = ["a", "b", "key", " ", " ", ". ", "\n", "北", "京", "。", "ที่", "\u0301", "باب", "\ud800", "\r\n", "_", "1"]
    for _ in range(500):
        old = rng.choices(signs, k=rng.randrange(30))
        new = [rng.choice(signs) * rng.randrange(3) if rng.random() < 0.15 else sign for sign in old]
        pieces = difference("".join(old), "".join(new))
        assert "".join(piece.old for piece in pieces) == "".join(old) == "".join(words_of("".join(old)))
        assert "".join(piece.new for piece in pieces) == "".join(new)
        by_difflib = sum(match.size for match in SequenceMatcher(None, old, new).get_matching_blocks())
        assert sum(piece.is_kept for piece in _aligned(old, new)) >= by_difflib


def test_long_and_repetitive_notes_are_compared_quickly():
    rng = random.Random(0)
    lines = [f"Fact {number} is {rng.random()}.\n" for number in range(4000)]
    start = time.process_time()
    edited = ["Fact 0 is wrong.\n", *lines[1:2000], *lines[2001:], "The end."]
    assert len(changes("".join(lines), "".join(edited))) == 3
    assert changes("a b " * 50_000, "b a " * 50_000)
    assert changes("".join(rng.choices("北京", k=4_900)), "".join(rng.choices("北京", k=4_900)))
    assert time.process_time() - start < 5


def test_a_rewritten_note_is_shown_apart_from_the_old_one():
    old, new = "The key is in the hall, by the door.", "Bo wants the red mug on the desk by noon."
    bubbles = blocks_in(wb.views.memory(episode_with([old, new])).set(turn=1, turns="1"), Bubble)
    shown = {bubble.speaker: str(bubble.text) for bubble in bubbles}
    assert (shown["before"], shown["notes"], shown["result"]) == (old, new, "The last word.")


def test_a_folded_note_keeps_its_changes_in_sight():
    lines = [f"Room {number} holds nothing of any use." for number in range(400)]
    edited = [
        line.replace("nothing", f"gem{number}") if number % 40 == 20 else line for number, line in enumerate(lines)
    ]
    view = wb.views.memory(episode_with(["\n".join(lines), "\n".join(edited)])).set(turn=1, turns="1")
    (notes,) = [bubble.text for bubble in blocks_in(view, Bubble) if bubble.speaker == "notes"]
    short = str(folded(notes))
    assert len(short) < len(str(notes)) / 4 and all(f"gem{number}" in short for number in range(20, 400, 40))
    assert "changed in 10 places" in words_in(view)


def test_turns_are_paged_and_unchanged_ones_take_one_line():
    view = wb.views.memory(episode_with([f"It is day {t // 10} here." for t in range(40)], "北" * 2000))
    assert "changed in 4 of 40 turns. This page has turns 0 to 7." in words_in(view)
    (page,) = [section for section in blocks_in(view.set(turn=8), Section) if section.scrolls]
    assert [len(turn.blocks) == 1 for turn in page.blocks] == [False, True, False, True, True, True, True, True]
    assert "The last word." not in words_in(view) and "The last word." in words_in(view.set(turn=39))


def test_episode_counts_through_groups_and_a_turn_opens_its_calls():
    rollouts = wb.rollout(wb.Random(), wb.envs.ChangingFacts(), 2, 3, agent=wb.agents.Notes(lines=1))
    view = wb.views.memory(rollouts).set(episode=4, turn=1)
    assert "Group 1, episode 1" in words_in(view) and "Rewrite your notes" not in view.widget().html
    view._toggled.add("calls")
    assert "Rewrite your notes" in view.widget().html
    assert "0 of 6" in words_in(view.set(search="no such words"))


@pytest.mark.parametrize("name", ["notes", "lesson"])
def test_memory_from_look_back_comes_after_the_last_observation(name):
    class Reflecting(wb.agents.Notes):
        def look_back(self, episode):
            call = yield self.write("What did you learn?", choices=["Listen for moves."])
            self.report(memory={name: call.answer})

    (episode,) = wb.rollout(wb.Random(), wb.envs.ChangingFacts(), 1, 1, agent=Reflecting(lines=1)).episodes
    words = words_in(wb.views.memory(episode).set(turn=len(episode.turns) - 1))
    during, afterwards = words.split("The end")
    assert "Listen for moves." in afterwards and "Listen for moves." not in during
    assert ("notes not recorded" in during) == (name == "notes")


def test_an_agent_that_always_writes_after_acting_has_no_afterword():
    class Diarist(wb.Agent):
        def act(self, observation):
            action = yield from super().act(observation)
            yield wb.Ask([{"role": "user", "content": "Sum up."}], name="memory", choices=["done"])
            self.report(memory={"diary": f"day {len(self.history)}"})
            return action

    for agent in (Diarist(), wb.agents.Notes(lines=1), wb.agents.MemoryEditor(verbatim=True)):
        (episode,) = wb.rollout(wb.Random(), wb.envs.ChangingFacts(), 1, 1, agent=agent).episodes
        assert remembered(episode.turns)[1] is None


def test_each_seat_is_compared_with_its_own_memory():
    class Table(wb.Env):
        def reset(self, task):
            self.turn = 0
            return self.ask()

        def ask(self):
            seat = ("buyer", "seller")[self.turn % 2]
            return wb.Step(
                [{"role": "user", "name": seat, "content": f"You are the {seat}."}], choices=["ok"], done=self.turn == 4
            )

        def step(self, action):
            self.turn += 1
            return self.ask()

    agent = wb.agents.Seats() | wb.agents.Notes(lines=1)
    (episode,) = wb.rollout(wb.Random(), Table(), 1, 1, agent=agent).episodes
    memories, _ = remembered(episode.turns)
    assert [(memory.seat, bool(memory.changed)) for memory in memories] == [
        ("buyer", True),
        ("seller", True),
        ("buyer", False),
        ("seller", False),
    ]


def test_memory_stays_text_and_odd_episodes_are_drawn(tmp_path):
    markup = "<script>alert(1)</script> $x^$ \ud800"
    failed = wb.Episode(status="error", error="ValueError: <oops>")
    plain = wb.Episode(turns=[wb.Turn(info={"agent": {"memory": ["a list"]}})])
    view = wb.views.memory(wb.Group([episode_with([markup, "", None, 7], markup), failed, plain]))
    assert "<script>" not in view.html() and "&lt;script&gt;" in view.html() and "notes emptied" in view.html()
    view.save(tmp_path / "memory.pdf")
    assert "&lt;oops&gt;" in view.set(episode=1).html() and "a list" in view.set(episode=2).html()
