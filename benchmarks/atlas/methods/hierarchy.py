"""STEP-HRL and MiRA, which split a long task into parts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import agentrl_wb as wb
from agentrl_wb.probes.maze import MAZE, Maze
from agentrl_wb.probes.solving import Outcome

from ..entry import PROBES, Entry, Keywords, on_probe

FINDS = ("key", "map", "rope")
QUEST = "In `quest`, the next observation tells whether a door was right, and only the exit pays."


class Stage(NamedTuple):
    room: int
    sign: str
    just_arrived: bool = False


class Quest(Maze):
    """Like a short task of `delay`, but the walker is told of each stage that it completes. Only the exit pays."""

    name = "quest"
    hard_because = "only the last of several visible stages pays"
    instructions = f"{MAZE} Reach the exit before your turns end."
    pocket_rooms = len(FINDS) + 1
    pocket_budget = 18_000
    pocket_lr = 2e-3

    def __init__(self, seed: int = 0) -> None:
        super().__init__(seed)
        self.max_turns = self.rooms + 3

    def start(self, task: wb.Task) -> Stage:
        (sign,) = self.signs_of(task, 1)
        return Stage(0, sign)

    def show(self, state: Stage) -> str:
        news = f"You find the {FINDS[state.room - 1]}. " if state.just_arrived else ""
        return f"{news}The sign says {state.sign}."

    def outcomes(self, state: Stage, action: str) -> Mapping[Outcome, float]:
        right = action == self.best(state)
        room = state.room + right
        if room == self.rooms:
            return {Outcome(None, reward=1.0, success=True, last_words="You reach the exit."): 1.0}
        return {Outcome(Stage(room, sign, right)): 1 / len(self.rule) for sign in self.rule}


def step_hrl(probe: Any) -> Keywords:
    return on_probe(probe, wb.recipes.step_hrl(["walk"], notes=["good", "bad"]))


def roles_alone(probe: Any) -> Keywords:
    return {**step_hrl(probe), "credit": "grpo"}


def mira(probe: Any) -> Keywords:
    return on_probe(probe, wb.recipes.mira())


_STEP_HRL: dict[str, Any] = {
    "name": "STEP-HRL",
    "arm": step_hrl,
    "baseline": roles_alone,
    "against": "the same roles with GRPO",
    "note": (
        "This is the online recipe. The pocket model cannot write plans or notes, so it has one subtask and two notes "
        "to choose from. A turn takes up to four calls, so both arms have groups of 4."
    ),
    "options": {"group_size": 4},
}
_MIRA: dict[str, Any] = {
    "name": "MiRA",
    "arm": mira,
    "baseline": {"credit": wb.credit.GAE(lam=0.5)},
    "against": "its value critic alone",
    "note": "Its default subgoals are read from the observations, and `delay` does not say when a room is passed.",
}

ENTRIES = [
    Entry(
        **_STEP_HRL,
        designed_for=("delay",),
        probes=tuple(name for name in PROBES if name not in ("patience", "recall", "rules")),
        left_out="An episode of `patience`, `recall` or `rules` has one decision, which cannot be split.",
    ),
    Entry(**_STEP_HRL, own_task=Quest, task_name="quest"),
    Entry(**_MIRA, designed_for=("delay",)),
    Entry(**_MIRA, own_task=Quest, task_name="quest"),
]
