"""`SearchQA` and `TextToSQL` with choices in place of free text, so that the pocket model can play them."""

import json
import random
from dataclasses import replace
from itertools import combinations
from typing import Any

import agentrl_wb as wb

OBJECTS = ("mug", "book", "key", "pen", "hat", "ball", "lamp", "coin")
PLACES = ["sofa", "desk", "bed", "shelf"]
SIGNS = ("fox", "owl", "cat", "dog")
COLUMNS = {"red": "title", "blue": "year", "green": "pages", "gold": "id", "black": "author_id"}
PAIRS = [" ".join(pair) for pair in combinations(COLUMNS, 2)]
TASKS = 400


def _tool_call(name: str, query: str) -> str:
    return json.dumps({"name": name, "arguments": {"query": query}})


def _question(number: int) -> dict[str, Any]:
    """A row in HotpotQA's format. The places are drawn afresh, so no answer can be remembered."""
    rng = random.Random(number)
    places = dict(zip(rng.sample(OBJECTS, len(PLACES)), PLACES, strict=True))
    wanted = rng.choice(list(places))
    return {
        "question": f"Where is the {wanted}?",
        "answer": places[wanted],
        "context": [[thing, [f"The {thing} is on the {place}."]] for thing, place in sorted(places.items())],
        "supporting_facts": [[wanted, 0]],
    }


class Library(wb.envs.SearchQA):
    """Where is an object? One of four searches tells, and a guess is right one time in four."""

    def __init__(self) -> None:
        questions = [_question(number) for number in range(TASKS)]
        super().__init__(questions, top_k=1, max_turns=4, split_by="id", remind=False)
        self.instructions = "Search for an object, or name the place."
        self.tools = []

    def reset(self, task: wb.Task) -> wb.Step:
        return self._with_choices(super().reset(task))

    def step(self, action: str) -> wb.Step:
        command, _, query = action.partition(" ")
        return self._with_choices(super().step(_tool_call("search", query) if command == "search" else action))

    def expert(self) -> str:
        ((title, text),) = self._evidence()
        return self.task.data["answers"][0] if (title, text) in self.found else f"search {title}"

    def _with_choices(self, step: wb.Step) -> wb.Step:
        searches = [f"search {title}" for title, _ in self.task.data["passages"]]
        return replace(step, choices=[*searches, *PLACES])


def _select(pair: str) -> str:
    return f"SELECT {', '.join(COLUMNS[name] for name in pair.split())} FROM book"


class Columns(wb.envs.TextToSQL):
    """A hidden rule leads from a sign to two of five columns. The agent may try a query before it answers."""

    def __init__(self) -> None:
        super().__init__(columns=False, max_turns=3)
        self.instructions = "A hidden rule decides two columns for each sign. Try two columns, or name them."
        self.tools = []
        rule = dict(zip(SIGNS, random.Random(0).sample(PAIRS, len(SIGNS)), strict=True))
        rows = [
            {"db_id": "library", "question": f"The sign says {sign}.", "query": _select(pair), "pair": pair}
            for sign, pair in rule.items()
        ]
        self.use(wb.load_tasks(rows * (TASKS // len(rows))), split_by="id")  # as in a probe, the test has the same rule

    def reset(self, task: wb.Task) -> wb.Step:
        super().reset(task)
        return self._with_choices(wb.Step())

    def step(self, action: str) -> wb.Step:
        query = _select(action.removeprefix("try "))
        return self._with_choices(super().step(_tool_call("run_sql", query) if action.startswith("try ") else query))

    def expert(self) -> str:
        return self.task.data["pair"]

    def _with_choices(self, step: wb.Step) -> wb.Step:
        """The rows are not shown, since the pocket model cannot read them."""
        choices = [*PAIRS, *(f"try {pair}" for pair in PAIRS)]
        return replace(step, observation=self.task.data["question"], choices=choices)
