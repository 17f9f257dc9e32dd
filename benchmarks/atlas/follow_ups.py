"""Where a method did not help, one change that tests a guess at the cause. docs/atlas.md draws the conclusions."""

from dataclasses import dataclass, field, replace

import agentrl_wb as wb

from .entry import Arm, Entry, Keywords, entries_by_family
from .methods.baselines import REUSE


@dataclass(frozen=True)
class FollowUp:
    method: str
    place: str  # a probe, or the name of the method's own task
    change: str
    arm: Arm
    options: Keywords = field(default_factory=dict)  # for both arms

    def entry(self) -> Entry:
        """The method's entry on that place alone, with this arm. Its baseline and its seeds stay."""
        entries = [entry for family in entries_by_family().values() for entry in family if entry.name == self.method]
        (entry,) = (entry for entry in entries if self.place in ([entry.task_name] if entry.own_task else entry.probes))
        name = f"{self.method}, {self.place}, {self.change}"
        return replace(entry, name=name, arm=self.arm, probes=(self.place,), options={**entry.options, **self.options})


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
]
