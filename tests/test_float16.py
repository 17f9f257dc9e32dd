"""Loss scaling, in every place that computes a gradient. tests/gpu/test_learning.py shows that float16 learns."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import Chat, gradient, offline_tiny, perturbed
from safetensors.torch import load_file, save_file

import agentrl_wb as wb
from agentrl_wb.models.loss_scale import LossScale
from agentrl_wb.run_folder.shipped import POCKET
from agentrl_wb.train.learner import Learner


@pytest.fixture(scope="module")
def half():
    return wb.pocket(dtype="float16")


@pytest.fixture(scope="module")
def rollouts():
    return wb.rollout(wb.pocket(), Chat(2), 2, 2, sampling=wb.Sampling(max_new_tokens=8))


class Huge(wb.losses.Likelihood):
    """At the second step, its gradient is too large for float16."""

    def per_token(self, tokens):
        return super().per_token(tokens) * (1e9 if wb.current().step == 1 else 1)


class Critic(wb.losses.Loss):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.full((64,), 0.1))

    def parameters(self):
        return [self.weights]

    def per_token(self, tokens):
        return (tokens.hidden @ self.weights - tokens.advantages).square()


def error_of(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def saved_state(run):
    return json.loads((run.dir / f"checkpoints/step-{run.step:06d}/state.json").read_text())


def test_a_small_gradient_is_lost_without_scaling_and_kept_with_it(half, rollouts):
    losses = [wb.losses.Likelihood(weight=1e-4)]  # each token then weighs as it would in a far larger batch
    expected = gradient(perturbed(wb.pocket()), rollouts, losses)
    assert error_of(gradient(perturbed(half), rollouts, losses), expected) < 0.02

    unscaled = Learner(perturbed(half), losses, lr=1e-3, seed=0)
    unscaled.loss_scale = LossScale(1.0, found=True)
    assert error_of(gradient(None, rollouts, learner=unscaled), expected) > 0.2


@pytest.mark.parametrize("weight", [1.0, 1e4])
def test_the_first_gradient_is_right_whatever_its_size(half, rollouts, weight):
    losses = [wb.losses.Likelihood(weight=weight)]
    expected = gradient(perturbed(wb.pocket()), rollouts, losses)
    assert error_of(gradient(perturbed(half), rollouts, losses), expected) < 0.02


def test_a_terms_own_parameters_get_the_unscaled_gradient(half, rollouts):
    expected = gradient(wb.pocket(), rollouts, [Critic()])
    assert error_of(gradient(half, rollouts, [Critic()])[-64:], expected[-64:]) < 0.02


@pytest.mark.parametrize("advantage", [1e-6, 1e4])
def test_the_gradient_check_gets_the_unscaled_gradient(half, rollouts, advantage):
    calls = [call for episode in rollouts.episodes for call in episode.calls]
    advantages = [[advantage] * len(call.token_ids) for call in calls]
    expected = perturbed(wb.pocket())._gradient(calls, advantages)
    assert error_of(perturbed(half)._gradient(calls, advantages), expected) < 0.02


def test_an_effect_is_measured_without_the_scale(half):
    baseline = {"losses": [wb.losses.Likelihood()]}
    heavy = [wb.losses.Likelihood(weight=1001.0)]
    effect = wb.effect(half, wb.envs.Courier(2), losses=heavy, baseline=baseline, tasks_per_step=1, warmup=0)
    assert effect.change == pytest.approx(1000, rel=0.02)


def test_each_role_and_minibatch_lowers_its_own_scale_and_resumes(train, half, tmp_path):
    options = {"agent": wb.agents.Seats(), "roles": ["seller"], "losses": [Huge()], "minibatches": 2, "group_size": 2}
    whole = train(wb.envs.TwoSidedBargaining(), half, dir=tmp_path / "whole", **options).fit(3)
    for prefix in ("", "seller/"):
        first, second, third = whole.metrics[f"{prefix}loss_scale"]
        assert whole.metrics[f"{prefix}skipped"].tolist() == [0, 1, 0] and first / 16 == second == third

    train(wb.envs.TwoSidedBargaining(), half, **options).fit(2)
    resumed = train(wb.envs.TwoSidedBargaining(), half, **options).fit(3)
    assert resumed.policy().version == whole.policy().version
    assert saved_state(resumed) == saved_state(whole)


def test_a_loss_that_is_not_finite_leaves_the_scale(train, half, caplog):
    class Broken(wb.losses.Likelihood):
        def per_token(self, tokens):
            return super().per_token(tokens) * (np.nan if wb.current().step == 1 else 1)

    metrics = train(policy=half, losses=[Broken()], tasks_per_step=1).fit(2).metrics
    assert metrics["skipped"].tolist() == [0, 1] and metrics["loss_scale"].nunique() == 1
    assert "Check the losses and rewards" in caplog.text and "overflowed" not in caplog.text


def test_imitation_loses_no_step(half, tmp_path):
    shown = wb.rollout(wb.Expert(), wb.envs.Courier(2), 8, 1)
    metrics = wb.imitate(half, shown, epochs=2, batch_size=4, lr=3e-3, dir=tmp_path, progress=False).metrics
    assert not metrics["skipped"].any() and metrics["loss"].iloc[-1] < metrics["loss"].iloc[0]


def test_only_float16_saves_a_scale_and_a_damaged_one_is_refused(train, half, tmp_path):
    wide = train(policy=wb.pocket(), dir=tmp_path / "wide").fit(1)
    assert list(saved_state(wide)) == ["optimizer", "parameters", "parts"] and "loss_scale" not in wide.metrics

    run = train(policy=half, tasks_per_step=1).fit(1)
    state = saved_state(run)
    state["loss_scale"]["value"] = 0
    (run.dir / "checkpoints/step-000001/state.json").write_text(json.dumps(state))
    with pytest.raises(wb.FormatError, match="no valid 'loss_scale'"):
        train(policy=half, tasks_per_step=1).fit(2)


def test_a_model_that_overflows_is_refused_with_the_fix(rollouts, tmp_path):
    loud = shutil.copytree(POCKET, tmp_path / "loud")
    weights = load_file(loud / "model.safetensors")
    weights["model.layers.0.post_attention_layernorm.weight"] *= 1000
    save_file(weights, loud / "model.safetensors")
    assert wb.Policy(loud, dtype="float32").ask(["Hello."], choices=["yes", "no"])
    with pytest.raises(wb.UsageError, match=r'overflow float16.*dtype="float32"'):
        wb.Policy(loud, dtype="float16")

    diverged = perturbed(wb.Policy(offline_tiny("llama"), dtype="float16"), size=1e4)
    with pytest.raises(wb.UsageError, match="overflow float16"):
        diverged.logprobs(rollouts)
    with pytest.raises(wb.WorkbenchError, match=r'NaN logits.*dtype="float32"'):
        diverged.ask(["Hello."])
