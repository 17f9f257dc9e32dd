"""Estimators, losses and filters that later methods build on."""

from typing import Any

import agentrl_wb as wb
from agentrl_wb.recipes.pivot_rl import _turn_tasks

from ..entry import Entry, Keywords
from .hierarchy import QUEST, Quest

REUSE = {"epochs": 2, "minibatches": 2}  # with one update on each batch, no ratio ever leaves 1
FOUR_UPDATES = "Both arms make four updates on each batch, since with one they would be the same."
NO_LIMIT = 1e9
UNCLIPPED = wb.losses.Clipped(clip_low=1.0, clip_high=NO_LIMIT, dual_clip=NO_LIMIT)
LONGEST_EPISODE = 32  # decisions, on any probe
DEMONSTRATIONS = 32
ENV_RL_STEPS = 30  # about as many as a probe's budget pays for


def dr_grpo() -> Keywords:
    return {"credit": "drgrpo", "losses": [wb.losses.Clipped(aggregation="constant", max_tokens=LONGEST_EPISODE)]}


def _demonstrations(probe: Any) -> wb.Rollouts:
    return wb.rollout(wb.Expert(), probe, DEMONSTRATIONS, 1, seed=probe.seed)


def pivot_rl(probe: Any) -> Keywords:
    recipe = wb.recipes.pivot_rl(wb.pocket(), probe, _demonstrations(probe))
    return {"env": recipe["env"], "tasks": recipe["tasks"]}


def every_demonstrated_turn(probe: Any) -> Keywords:
    return {**pivot_rl(probe), "tasks": _turn_tasks(_demonstrations(probe))}


ENTRIES = [
    Entry("Dr.GRPO", dr_grpo(), designed_for=("mixed",)),
    Entry("RLOO", {"credit": "rloo"}),
    Entry("REINFORCE++", {"credit": "reinforcepp"}),
    Entry("GAE", {"credit": "gae"}, designed_for=("delay", "noise", "novel")),
    Entry("PPO's clip", REUSE, baseline={"losses": [UNCLIPPED], **REUSE}, against="no clip", note=FOUR_UPDATES),
    Entry("GSPO", {"losses": [wb.losses.GSPO()], **REUSE}, baseline=REUSE, against="PPO's clip", note=FOUR_UPDATES),
    Entry("CISPO", {"losses": [wb.losses.CISPO()], **REUSE}, baseline=REUSE, against="PPO's clip", note=FOUR_UPDATES),
    Entry("KL penalty", {"losses": [wb.losses.Clipped(), wb.losses.KL()]}, designed_for=("proxy",)),
    Entry("DAPO", wb.recipes.dapo(), baseline={"epochs": 2}, against="GRPO, two epochs", designed_for=("mixed",)),
    Entry(
        "RAGEN-2's filter",
        {"transforms": [wb.transforms.VarianceFilter()], "losses": wb.losses.defaults()},
        baseline={"losses": wb.losses.defaults()},
        against="GRPO with an entropy bonus",
        designed_for=("mixed",),
        note="The filter is meant to keep a regulariser from drowning the reward, so both arms have the entropy bonus.",
    ),
    Entry(
        "PivotRL",
        pivot_rl,
        baseline=every_demonstrated_turn,
        against="training on every demonstrated turn",
        designed_for=("patience", "recall"),
        note=(
            f"Both arms have the same {DEMONSTRATIONS} demonstrations. The tries that find the pivots are not counted. "
            "Only `patience` and `recall` have turns that the untrained model always gets right."
        ),
    ),
    Entry(
        "EnvRL",
        wb.recipes.env_rl(ENV_RL_STEPS),
        baseline={"losses": wb.losses.defaults()},
        against="GRPO with an entropy bonus",
        designed_for=("needle",),
        note="In most probes the next observation says little about the action, which leaves it little to learn.",
    ),
    Entry(
        "EnvRL",
        wb.recipes.env_rl(ENV_RL_STEPS),
        baseline={"losses": wb.losses.defaults()},
        against="GRPO with an entropy bonus",
        own_task=Quest,
        task_name="quest",
        note=QUEST,
    ),
]
