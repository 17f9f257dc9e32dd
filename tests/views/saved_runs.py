"""Run folders that are written without a model, and the words and tables of a view."""

from dataclasses import replace

import agentrl_wb as wb
from agentrl_wb.analysis.evaluation import Evaluation
from agentrl_wb.analysis.metrics import episode_metrics
from agentrl_wb.core.pages.blocks import Columns, Table
from agentrl_wb.core.pages.markup import to_html
from agentrl_wb.run_folder.fingerprint import describe
from agentrl_wb.run_folder.writer import RunWriter
from agentrl_wb.train.recorder import StepRecord

SETTINGS = {
    "policy": {"weights": {"model": "mine"}},
    "env": {"class": "Doors"},
    "credit": describe(wb.credit.GRPO()),
    "transforms": [],
}


def write_run(folder, steps, keep=None, **settings):
    """Start or continue a run. `steps` maps each step to its rollouts by kind, "train" or "eval"."""
    writer = RunWriter(folder, SETTINGS | settings, "continue", episodes=keep)
    with writer.writing():
        for step, episodes in steps.items():
            record = StepRecord(step)
            if "train" in episodes:
                record.add(episode_metrics(episodes["train"]))
            if "eval" in episodes:
                result = Evaluation(episodes["eval"])
                record.add({"eval/n": result.n, "eval/excluded": result.excluded, "eval/reward": result.reward})
            writer.commit(record.row(), episodes, lambda checkpoint: (checkpoint / "adapter").mkdir())
    return folder


def doors(count, failures=(), size=1):
    """`count` tasks of three turns. The episodes with the numbers in `failures` take the wrong door at turn 1."""
    episodes = []
    for number in range(count * size):
        won = number not in failures
        actions = ["walk", "green" if won else "red", "enter"]
        turns = [
            wb.Turn(index, f"Room {index} of house {number // size}.", action=action)
            for index, action in enumerate(actions)
        ]
        turns[-1].rewards = {"env": float(won)}
        episodes.append(wb.Episode(wb.Task(f"house-{number // size}"), turns, success=won))
    return wb.Rollouts(wb.Group(episodes[first : first + size]) for first in range(0, len(episodes), size))


def with_task(rollouts, **changes):
    for episode in rollouts.episodes:
        episode.task = replace(episode.task, **changes)
    return rollouts


def page(view):
    """The live page without its curves, which are slow to draw."""
    return to_html([block for block in view._blocks() if not isinstance(block, Columns)], live=True)


def table(view, first_column):
    (found,) = [block for block in view._blocks() if isinstance(block, Table) and block.head[0] == first_column]
    return [[str(cell) for cell in row.cells] for row in found.rows]
