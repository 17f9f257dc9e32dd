"""Methods in which the model, or a scorer that learns beside it, judges the model's own steps."""

from functools import partial
from typing import Any

import agentrl_wb as wb
from agentrl_wb.agents.layers import Asking
from agentrl_wb.recipes.re_pro import Progress
from agentrl_wb.recipes.ref_grpo import FirstTwoThirds
from agentrl_wb.recipes.self_guide import trapezoid
from atlas.entry import PROBES, Entry, Keywords, on_probe
from atlas.methods.hierarchy import QUEST, Quest

SHORT_REPLIES = {"sampling": wb.Sampling(max_new_tokens=8)}


def steps_in_budget(probe: Any, recipe: Keywords) -> int:
    """About how many steps a trial takes, judged by one batch of the untrained model."""
    agent = on_probe(probe, recipe)["agent"]
    batch = wb.rollout(wb.pocket(), probe, probe.tasks_per_step, probe.group_size, agent=agent)
    tokens = sum(len(call.token_ids) for episode in batch.episodes for call in episode.calls)
    return max(round(probe.budget / tokens), 1)


def trapezoid_over(steps: int, step: int) -> float:
    """Self-Guide's schedule, for a run of `steps` in place of 100."""
    return trapezoid(round(100 * step / steps))


def self_guide(probe: Any) -> Keywords:
    steps = steps_in_budget(probe, wb.recipes.self_guide())
    return on_probe(probe, wb.recipes.self_guide(partial(trapezoid_over, steps)))


def ref_grpo(probe: Any) -> Keywords:
    steps = steps_in_budget(probe, wb.recipes.ref_grpo())
    return on_probe(probe, wb.recipes.ref_grpo(FirstTwoThirds(0.1, steps)))


def unpaid_verdicts(probe: Any) -> Keywords:
    return on_probe(probe, {"agent": wb.recipes.ref_grpo()["agent"]})


class ProgressInTraining(Progress):
    """Leaves out the review in evaluation, where it takes most of the time and cannot change the score."""

    def look_back(self, episode: wb.Episode) -> Asking:
        if not wb.current().evaluating:
            yield from super().look_back(episode)


def re_pro(probe: Any) -> Keywords:
    recipe = wb.recipes.re_pro()
    layer = recipe["agent"]
    return on_probe(probe, recipe | {"agent": ProgressInTraining(layer.request), "credit": layer.default_credit})


def reason_if_unsure(probe: Any) -> Keywords:
    return on_probe(probe, {"agent": wb.agents.ReasonIfUnsure()})


def always_reason(probe: Any) -> Keywords:
    return on_probe(probe, {"agent": wb.agents.Reason()})


def objects_to_setbacks(action: str, step: wb.Step) -> str | None:
    """A critic that sees only what the step shows."""
    return "It went badly." if step.success is False or (step.reward or 0.0) < 0 else None


def proceed_rl(probe: Any) -> Keywords:
    return on_probe(probe, wb.recipes.proceed_rl(objects_to_setbacks))


ENTRIES = [
    Entry(
        "Self-Guide",
        self_guide,
        designed_for=("delay", "needle"),
        note="Its schedule is fitted to the length of a trial.",
    ),
    Entry(
        "RefGRPO",
        ref_grpo,
        baseline=unpaid_verdicts,
        against="the same verdicts, with no bonus",
        designed_for=("proxy",),
        note="Its schedule is fitted to the length of a trial. The score is the task's, and not that of the verdicts.",
    ),
    Entry(
        "RePro",
        re_pro,
        baseline={"credit": "gigpo"},
        against="GiGPO",
        designed_for=("delay",),
        probes=tuple(name for name in PROBES if name != "team"),
        left_out="Its review of an episode would mix the private text of two seats.",
        note="It hardly learns here, so its gain on `patience` only means that it escapes GiGPO's trap.",
    ),
    Entry("ARCO", lambda probe: wb.recipes.arco(), designed_for=("delay", "noise")),
    Entry("ARCO", lambda env: wb.recipes.arco(), own_task=Quest, task_name="quest", note=QUEST),
    Entry(
        "HiRO-Nav",
        reason_if_unsure,
        baseline=always_reason,
        against="reasoning before every action",
        designed_for=("rules", "mixed"),
        note="The pocket model's thoughts are random words, and neither arm learns much. So the row says little.",
        options=SHORT_REPLIES,
    ),
    Entry(
        "ProCeedRL",
        proceed_rl,
        baseline=lambda probe: {"losses": wb.losses.defaults()},
        against="GRPO with the default entropy bonus",
        designed_for=("needle",),
        note="The pocket model cannot judge a step, so the critic is a rule: it objects to a failure or a loss.",
    ),
]
