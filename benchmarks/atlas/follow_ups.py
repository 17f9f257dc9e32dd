"""Where a method did not help, a change that tests a guess at the cause. docs/atlas.md draws the conclusions."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import agentrl_wb as wb
from agentrl_wb.agents.layers import Asking
from agentrl_wb.agents.prompts import followed_by, with_text
from agentrl_wb.core.text import sentences_of
from agentrl_wb.credit.rubrics import three_questions

from .entry import Arm, Entry, Keywords, entries_by_family, on_probe
from .methods.baselines import ENV_RL_STEPS, REUSE
from .methods.self_reward import re_pro, steps_in_budget, trapezoid_over
from .methods.skills import arm

BUDGETS = 5  # about what the extra calls of a memory or an assessment cost
MORE_TOKENS = "five times the budget"
LINE_FIRST = f"its line before the observation, {MORE_TOKENS}, and against the same calls unpaid"


@dataclass(frozen=True)
class FollowUp:
    method: str
    place: str  # a probe, or the name of the method's own task
    change: str
    arm: Arm | None = None  # None keeps the entry's, as it does for the baseline
    options: Keywords = field(default_factory=dict)  # for both arms
    baseline: Arm | None = None

    def entry(self) -> Entry:
        """The method's entry on that place alone, with this change. Its seeds stay."""
        entries = [entry for family in entries_by_family().values() for entry in family if entry.name == self.method]
        (entry,) = (entry for entry in entries if self.place in ([entry.task_name] if entry.own_task else entry.probes))
        return replace(
            entry,
            name=f"{self.method}, {self.place}, {self.change}",
            arm=self.arm or entry.arm,
            baseline=self.baseline or entry.baseline,
            probes=(self.place,),
            options={**entry.options, **self.options},
        )


class LineFirst(wb.agents.Layer):
    """Goes around a layer that adds a line after the observation, and moves that line before the observation."""

    def ask(self, ask: wb.Ask) -> Asking:
        if not ask.is_action or len(ask.choices or ()) == 1:
            return (yield ask)
        *earlier, last = ask.messages
        observation, _, line = last["content"].rpartition("\n\n")
        return (yield replace(ask, messages=with_text([*earlier, last | {"content": observation}], line)))


class FixedLine(wb.agents.Layer):
    """Adds what an assessment would, and makes no call for it."""

    def ask(self, ask: wb.Ask) -> Asking:
        return (yield replace(ask, messages=followed_by(ask.messages, "How it is going: positive")))


def fixed_line_after(probe: Any) -> Keywords:
    return on_probe(probe, {"agent": FixedLine()})


def fixed_line_before(probe: Any) -> Keywords:
    return on_probe(probe, {"agent": FixedLine() | LineFirst()})


def self_guide_first(probe: Any) -> Keywords:
    steps = BUDGETS * steps_in_budget(probe, wb.recipes.self_guide())
    recipe = on_probe(probe, wb.recipes.self_guide(partial(trapezoid_over, steps)))
    return recipe | {"agent": recipe["agent"] | LineFirst()}


def re_pro_first(probe: Any) -> Keywords:
    recipe = re_pro(probe)
    return {**recipe, "agent": recipe["agent"] | LineFirst()}


def unpaid(paid: Any, probe: Any) -> Keywords:
    return {**paid(probe), "rewards": []}


def no_list_of_actions(probe: Any) -> Keywords:
    return on_probe(probe, {"agent": wb.agents.Perceive("choose", show_choices=False)})


def first_sentence(observation: str) -> str:
    return sentences_of(observation)[0]


def only_the_sign(probe: Any) -> Keywords:
    return on_probe(probe, {"agent": wb.agents.Perceive(first_sentence, show_choices=False)})


def rubric_without_result(turn: wb.Turn, episode: wb.Episode) -> list[str]:
    situation, task, _ = three_questions(turn, episode)
    return [situation, task]


def more_tokens(probe: str) -> Keywords:
    return {"budget": BUDGETS * wb.probes.make(probe).budget}


FOLLOW_UPS = [
    FollowUp("GAE", "delay", "`gamma=0.9`", {"credit": wb.credit.GAE(gamma=0.9)}),
    FollowUp("GAE", "novel", "`gamma=0.9`", {"credit": wb.credit.GAE(gamma=0.9)}),
    FollowUp("GSPO", "noise", "clipped at 0.2", {"losses": [wb.losses.GSPO(clip_low=0.2, clip_high=0.2)], **REUSE}),
    FollowUp("T-STAR", "delay", "no pairwise loss", {"credit": "tstar"}),
    FollowUp("T-STAR", "novel", "no pairwise loss", {"credit": "tstar"}),
    FollowUp("SCPO", "needle", "`bonus=0.5`", {"credit": wb.credit.SCPO(bonus=0.5)}),
    FollowUp("AReW", "trail", "`weight=2`", {"credit": wb.credit.AReW(weight=2.0)}),
    FollowUp("self-play", "two-sided bargaining", "one adapter", wb.recipes.self_play() | {"roles": []}),
    FollowUp("self-play", "two-sided bargaining", "four times the budget", wb.recipes.self_play(), {"budget": 16_000}),
    FollowUp("Self-Guide", "needle", "only a fixed line, after the observation", fixed_line_after),
    FollowUp("Self-Guide", "needle", "only a fixed line, before the observation", fixed_line_before),
    FollowUp(
        "Self-Guide", "needle", LINE_FIRST, self_guide_first, more_tokens("needle"), partial(unpaid, self_guide_first)
    ),
    FollowUp("RePro", "delay", LINE_FIRST, re_pro_first, more_tokens("delay"), partial(unpaid, re_pro_first)),
    FollowUp("AgentSpec", "novel", f"no list of actions, and {MORE_TOKENS}", no_list_of_actions, more_tokens("novel")),
    FollowUp("AgentSpec", "novel", "no list of actions, and a rule that keeps the sign", only_the_sign),
    FollowUp("Supersede", "recall", MORE_TOKENS, options=more_tokens("recall")),
    FollowUp("MemFactory", "recall", MORE_TOKENS, options=more_tokens("recall")),
    FollowUp("ContextBudget", "recall", MORE_TOKENS, options=more_tokens("recall")),
    FollowUp("SWE-MeM", "recall", MORE_TOKENS, options=more_tokens("recall")),
    FollowUp("ARCO", "delay", "the scorer sees no result", wb.recipes.arco(writer=rubric_without_result)),
    FollowUp("EnvRL", "quest", "`weight=0.02`", wb.recipes.env_rl(ENV_RL_STEPS, weight=0.02)),
    FollowUp("difference rewards", "team", "groups of 2", options={"group_size": 2}),
    FollowUp("DeltaMem", "moved", MORE_TOKENS, options={"budget": BUDGETS * 20_000}),
    FollowUp("ATOD", "delay", MORE_TOKENS, options=more_tokens("delay")),
    FollowUp("Skill-SD", "rules", "`weight=0.2`", arm(partial(wb.recipes.skill_sd, weight=0.2))),
    FollowUp("Complementary RL", "rules", MORE_TOKENS, options=more_tokens("rules")),
    FollowUp("Connect the Dots", "packs", MORE_TOKENS, options={"budget": BUDGETS * 20_000}),
    FollowUp("Connect the Dots", "packs", "the trainer's entropy bonus", options={"losses": wb.losses.defaults()}),
]
