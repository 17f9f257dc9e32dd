"""The pocket model learns on the GPU paths, and a float16 run survives an overflow."""

import json

import pandas as pd
import pytest
import torch
from helpers import without_time
from safetensors.torch import load_file

import agentrl_wb as wb

PROBE = wb.probes.make("rules")
STEPS = 30


def pocket_on(device, dtype):
    if device == "cuda" and dtype == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("This card has no bfloat16.")
    return wb.pocket(device=device, dtype=dtype, backend="transformers", sampler="local")


def trainer_of(policy, folder, **options):
    defaults = {"agent": PROBE.default_agent(), "lr": PROBE.pocket_lr, "eval_tasks": 0, "keep_checkpoints": "all"}
    return wb.Trainer(policy, PROBE, dir=folder, **defaults | options)


def checkpoint(run, step):
    return run.dir / "checkpoints" / f"step-{step:06d}"


class Spiking(wb.losses.Likelihood):
    """At the second step, its gradient is too large for float16."""

    def per_token(self, tokens):
        return super().per_token(tokens) * (1e9 if wb.current().step == 1 else 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_pocket_model_learns(device, dtype, fallbacks, tmp_path):
    policy = pocket_on(device, dtype)
    run = trainer_of(policy, tmp_path).fit(STEPS, progress=False)
    random_play, expert = PROBE.anchors()
    untrained = (PROBE.exact_value(policy) - random_play) / (expert - random_play)
    trained = (PROBE.exact_value(run.policy(device=device)) - random_play) / (expert - random_play)
    print(f"\nIn {dtype}, the probe's score rose from {untrained:.2f} to {trained:.2f}.")
    assert untrained < 0.1 and trained > 0.3
    assert not run.metrics["skipped"].any() and run.metrics["logprob_gap"].max() < 0.1
    assert fallbacks() == []


def test_an_overflowed_step_is_skipped_and_the_run_resumes(device, tmp_path, caplog):
    policy = pocket_on(device, "float16")
    options = {"losses": [Spiking()], "tasks_per_step": 2}
    whole = trainer_of(policy, tmp_path / "whole", **options).fit(3, progress=False)
    first, second, third = whole.metrics["loss_scale"]
    assert whole.metrics["skipped"].tolist() == [0, 1, 0] and first / 4 == second == third
    assert [message for message in caplog.messages if "skip" in message] == [
        f"Step 2 skips an update: its gradient overflowed float16. The loss scale is now {second:g}."
    ]
    for file in ("state.safetensors", "adapter/adapter_model.safetensors"):  # the optimiser, and the weights
        before, after = (load_file(checkpoint(whole, step) / file) for step in (1, 2))
        torch.testing.assert_close(after, before, rtol=0, atol=0)

    trainer_of(policy, tmp_path / "resumed", **options).fit(2, progress=False)
    resumed = trainer_of(policy, tmp_path / "resumed", **options).fit(3, progress=False)
    ours, theirs = (json.loads((checkpoint(run, 3) / "state.json").read_text()) for run in (resumed, whole))
    assert ours["loss_scale"] == theirs["loss_scale"] == {"value": second, "found": True, "streak": 1}
    if device == "cpu":  # a GPU adds up some gradients in an order that changes from run to run
        pd.testing.assert_frame_equal(without_time(resumed), without_time(whole), check_exact=True)
        assert resumed.policy().version == whole.policy().version
