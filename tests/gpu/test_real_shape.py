"""At Qwen3-4B's shape, every GPU path passes its start-up check and lasts through a training step."""

from pathlib import Path

import pytest
import torch
from helpers import Chat

import agentrl_wb as wb
from agentrl_wb.models.gpu.flex import device_obstacle

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def random_model(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import random_model

    return random_model


def shape_for(device, random_model):
    if device == "cpu":
        return random_model.SMALL
    if torch.cuda.get_device_properties(device).total_memory < 20e9:  # the other test files share the card
        return random_model.QWEN3_4B | {"num_hidden_layers": 12}
    return random_model.QWEN3_4B


def test_no_path_falls_back(device, random_model, fallbacks, tmp_path):
    random_model.write_folder(tmp_path / "model", shape_for(device, random_model))
    policy = random_model.random_policy(tmp_path / "model", device)
    support = policy.support
    assert fallbacks() == []
    assert support.tree and support.gpu_head and support.decoding
    assert support.flex or device_obstacle(torch.device(device))

    options = {"sampling": wb.Sampling(max_new_tokens=20), "losses": [wb.losses.Likelihood()], "eval_tasks": 0}
    run = wb.Trainer(policy, Chat(turns=2), lr=1e-5, dir=tmp_path / "run", **options).fit(2, progress=False)
    gap = run.metrics["logprob_gap"].max()
    print(f"\nIn {policy.dtype}, the sampler and the trainer differ by {gap:.2g} nats.")
    assert fallbacks() == []
    assert gap < 0.1 and (run.metrics["grad_norm"] > 0).all()
