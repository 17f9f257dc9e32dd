"""Every published method on every probe, against the same run without it.

    python benchmarks/atlas

Each entry is one `wb.prove` in a folder of `--dir`, so the same command goes on after an interruption.
A whole atlas is written into docs/. A part of one is only printed.
"""

import argparse
import re
from pathlib import Path

import pandas as pd

import agentrl_wb as wb

from .entry import Entry, entries_by_family
from .follow_ups import FOLLOW_UPS
from .picture import heat_map
from .results import cells_of, fill, follow_up_table, remarks, verdict_table

DOCS = Path(__file__).resolve().parents[2] / "docs"
SEEDS = 5
SMOKE_BUDGET = 200  # tokens


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dir", type=Path, default=Path("runs/atlas"))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="methods or families")
    parser.add_argument("--designed", action="store_true", help="only the probes that each method was designed for")
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--smoke", action="store_true", help="one seed and a tiny budget, to see that entries start")
    parser.add_argument("--follow-ups", action="store_true", help="only the follow-ups, which a whole atlas ends with")
    parser.add_argument("--draw", action="store_true", help="run nothing, and use the proofs that the folder holds")
    return parser.parse_args()


def _chosen(only: list[str] | None) -> list[tuple[str, Entry]]:
    listed = [(family, entry) for family, entries in entries_by_family().items() for entry in entries]
    known = {name for family, entry in listed for name in (family, entry.name)}
    unknown = set(only or ()) - known
    if unknown:
        raise SystemExit(f"The atlas has no {', '.join(sorted(unknown))}. It has: {', '.join(sorted(known))}.")
    return [(family, entry) for family, entry in listed if not only or family in only or entry.name in only]


def prove(entry: Entry, options: argparse.Namespace) -> wb.Proof:
    folder = options.dir / re.sub(r"\W+", "-", f"{entry.name} {entry.task_name}".strip().lower())
    if options.draw:
        return wb.Proof(folder)
    keywords = {"dir": folder, "seeds": range(options.first_seed, options.first_seed + options.seeds), **entry.options}
    if options.smoke:
        keywords |= {"dir": options.dir / "smoke" / folder.name, "seeds": [100], "budget": SMOKE_BUDGET}
    return wb.prove(
        {entry.name: entry.arm},
        baseline=entry.baseline,
        probes=entry.grounds(options.designed),
        processes=options.processes,
        progress=False,
        **keywords,
    )


def _has_all_trials(entry: Entry, proof: wb.Proof) -> bool:
    trials = proof.trials()
    return len(trials) >= 2 * SEEDS * len(entry.grounds()) and set(range(SEEDS)) <= set(trials["seed"])


def follow_up_cells(options: argparse.Namespace) -> pd.DataFrame:
    tables = []
    for follow_up in FOLLOW_UPS:
        if not options.only or follow_up.method in options.only:
            proof = prove(follow_up.entry(), options)
            print(proof, flush=True)
            tables.append(proof.table().assign(method=follow_up.method, change=follow_up.change))
    return pd.concat(tables, ignore_index=True)


def publish(cells: pd.DataFrame, follow_ups: pd.DataFrame, entries: list[Entry]) -> None:
    """Put the whole atlas into the manual."""
    cells.to_csv(DOCS / "atlas.csv", index=False, float_format="%.4f")
    heat_map(cells).savefig(DOCS / "atlas.png", dpi=110)
    fill(DOCS / "methods.md", "verdicts", verdict_table(cells))
    fill(DOCS / "atlas.md", "follow-ups", follow_up_table(follow_ups, cells))
    fill(DOCS / "atlas.md", "remarks", remarks(entries))


def main() -> None:
    options = _options()
    if options.follow_ups:
        follow_up_cells(options)
        return
    chosen = [(family, entry) for family, entry in _chosen(options.only) if entry.grounds(options.designed)]
    if not chosen:
        raise SystemExit("None of these methods names a probe that it was designed for.")
    tables = []
    is_whole = not (options.only or options.smoke)
    for family, entry in chosen:
        proof = prove(entry, options)
        print(proof, f"A trial took {proof.trials()['seconds'].mean():.1f} s.\n", sep="\n", flush=True)
        tables.append(cells_of(family, entry, proof))
        is_whole = is_whole and _has_all_trials(entry, proof)
    cells = pd.concat(tables, ignore_index=True)
    failed = cells[cells["verdict"] == "failed"]
    if len(failed):
        raise SystemExit(f"Trials failed for {', '.join(failed['method'].unique())}. See the reports in {options.dir}.")
    if is_whole:
        publish(cells, follow_up_cells(options), [entry for _, entry in chosen])
        print(f"The table and the picture are in {DOCS}.")
