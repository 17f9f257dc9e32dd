"""Calibrate every probe on the reference arms. It resumes, and exits with status 1 if a probe misses a rule."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from blind_scripts import blind_scores
from reference_arms import dealt_to_others, discounted

import agentrl_wb as wb
from agentrl_wb.probes import PROBES
from agentrl_wb.probes.probe import Probe

SEEDS = 8


def at_rate(factor: float) -> Callable[[Probe], dict[str, Any]]:
    return lambda probe: {"lr": factor * probe.pocket_lr}


def discounted_where_it_matters(probe: Probe) -> dict[str, Any]:
    if probe.name not in ("delay", "patience"):
        raise wb.UsageError("The calibration runs this arm only on delay and patience.")
    return {"credit": discounted}


ARMS = {
    "ceiling": wb.probes.ceiling,
    "dealt": {"credit": dealt_to_others},
    "half": at_rate(0.5),
    "twice": at_rate(2),
    "discounted": discounted_where_it_matters,
}


def missed_rules(name: str, arms: pd.DataFrame, blind: float) -> list[str]:
    """`arms` has the proof's rows for the probe `name`, by arm. `blind` is its best blind script's score."""
    grpo = arms.baseline["dealt"]
    rules = {
        "blind scripts under 0.3": blind < 0.3,
        "GRPO from 0.2 to 0.7": 0.2 <= grpo <= 0.7,
        "ceiling better by 0.2": arms.gain["ceiling"] >= 0.2 and arms.verdict["ceiling"] == "better",
        "dealt advantages worse": arms.verdict["dealt"] == "worse",
        "half and twice the rate no better": max(arms.gain["half"], arms.gain["twice"]) < 0.05,
    }
    if name == "delay":
        rules["discounting better"] = arms.verdict["discounted"] == "better"
    if name == "patience":
        del rules["blind scripts under 0.3"], rules["GRPO from 0.2 to 0.7"], rules["ceiling better by 0.2"]
        rules["GRPO at least 0.4"] = grpo >= 0.4
        rules["discounting worse"] = arms.verdict["discounted"] == "worse"
    if name == "proxy":
        del rules["GRPO from 0.2 to 0.7"], rules["dealt advantages worse"]
    return [rule for rule, holds in rules.items() if not holds]


def row_of(name: str, arms: pd.DataFrame) -> dict[str, Any]:
    blind = pd.DataFrame([blind_scores(wb.probes.make(name, seed=seed)) for seed in range(SEEDS)])
    constant, script = blind.max()
    row = {"probe": name, "constant": constant, "script": script, "GRPO": arms.baseline["dealt"]}
    for arm in arms.dropna(subset="gain").itertuples():
        row[arm.Index] = f"{arm.gain:+.2f} {arm.verdict}"
    return row | {"missed": "; ".join(missed_rules(name, arms, script)) or "none"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/calibration"))
    parser.add_argument("--probes", nargs="+", choices=PROBES, default=list(PROBES))
    arguments = parser.parse_args()
    table = wb.prove(ARMS, probes=arguments.probes, seeds=SEEDS, dir=arguments.dir).table()
    rows = [row_of(name, table[table["probe"] == name].set_index("arm")) for name in arguments.probes]
    calibration = pd.DataFrame(rows, columns=["probe", "constant", "script", "GRPO", *ARMS, "missed"])
    print("Random play scores 0 and the expert 1. After GRPO's score come the gains over it.")
    print(calibration.to_string(index=False, na_rep="", float_format="{:.2f}".format))
    sys.exit(int((calibration["missed"] != "none").any()))


if __name__ == "__main__":
    main()
