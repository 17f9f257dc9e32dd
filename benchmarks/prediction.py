"""Does a gain with the pocket model have the sign of the gain with SmolLM2-135M-Instruct? It resumes."""

import argparse
from pathlib import Path

import numpy as np
from reference_arms import discounted

import agentrl_wb as wb
from agentrl_wb.proving.verdicts import SMALLEST_GAIN

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBES = ["delay", "noise", "patience"]
ARMS = {"oracle": {"credit": wb.credit.Oracle()}, "gigpo": {"credit": "gigpo"}, "discounted": {"credit": discounted}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/prediction"))
    folder = parser.parse_args().dir
    small = wb.prove(ARMS, probes=PROBES, dir=folder / "pocket").table()
    print(small.drop(columns="note").round(3).to_string(index=False), flush=True)
    policy = wb.Policy(MODEL, dtype="float32")
    real = wb.prove(ARMS, probes=PROBES, seeds=3, policy=policy, lr=5e-4, dir=folder / "real").table()
    print(real.drop(columns="note").round(3).to_string(index=False))
    agrees = np.sign(small["gain"]) == np.sign(real["gain"])
    is_clear = small["gain"].abs() >= SMALLEST_GAIN
    print(f"The sign agrees for {agrees.sum()} of {len(agrees)} gains,", end=" ")
    print(f"and for {agrees[is_clear].sum()} of the {is_clear.sum()} that reach {SMALLEST_GAIN} with the pocket model.")
    print(f"Saying that every arm helps would get {(real['gain'] > 0).sum()} of {len(real)} right.")


if __name__ == "__main__":
    main()
