"""Running out of memory, and estimating it beforehand."""

import pytest
import torch
from helpers import Chat, sampled_logprobs, tiny, tiny_model
from replaying import recording, replaying
from typer.testing import CliRunner

import agentrl_wb as wb
from agentrl_wb.cli import app
from agentrl_wb.models.local.tree_cache import TreeCache
from agentrl_wb.models.weights import estimate

SAMPLING = wb.Sampling(0.15, max_new_tokens=4)


def cramped(folder, tokens=10**6, rows=10**6, training=(False, True)):
    """A policy whose allocator really fails on a pass of more than `tokens` tokens or `rows` rows."""

    def allocate(module, args):
        if module.training in training and (args[0].numel() > tokens or len(args[0]) > rows):
            torch.empty(2**50)

    policy = wb.Policy(folder, dtype="float32", device="cpu", pass_tokens=2048)
    policy.model.get_input_embeddings().register_forward_pre_hook(allocate)
    return policy


@pytest.mark.parametrize("architecture", ["llama", "gemma", "gemma2"])
@pytest.mark.parametrize("limits", [{"tokens": 130, "training": [True]}, {"tokens": 130}, {"rows": 2}], ids=str)
def test_a_run_that_runs_out_of_memory_gets_the_same_result(train, tmp_path, caplog, architecture, limits):
    folder, options = tiny_model(architecture), {"sampling": SAMPLING, "losses": [wb.losses.Clipped(), wb.losses.KL()]}
    roomy = wb.Policy(folder, dtype="float32")
    with recording(roomy) as draws:
        free = train(Chat(), roomy, dir=tmp_path / "free", **options).fit(1)
    policy = cramped(folder, **limits)
    with replaying(policy, draws):
        tight = train(Chat(), policy, **options).fit(1)
    assert "Out of memory. Trying again" in caplog.text and (policy.pass_tokens < 2048 or "rows" in limits)
    assert policy.budget.replies > 1000  # the next rollout starts in full
    assert sampled_logprobs(tight.rollouts()) == pytest.approx(sampled_logprobs(free.rollouts()), abs=1e-4)
    assert tight.metrics["grad_norm"][0] == pytest.approx(free.metrics["grad_norm"][0], rel=1e-4)


def test_a_half_finished_backward_pass_is_not_counted_twice(train, tmp_path):
    class Greedy(wb.losses.Clipped):
        def per_token(self, tokens):
            passes.append(1)
            if len(passes) == 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().per_token(tokens)

    passes, policy = [], wb.Policy(tiny("llama"), dtype="float32", pass_tokens=64)
    with recording(policy) as draws:
        retried = train(Chat(), policy, sampling=SAMPLING, losses=[Greedy()], dir=tmp_path / "retried").fit(1)
    with replaying(policy, draws):
        plain = train(Chat(), policy, sampling=SAMPLING, losses=[Greedy()]).fit(1)
    assert retried.metrics["grad_norm"][0] == pytest.approx(plain.metrics["grad_norm"][0], rel=1e-4)


def test_one_sequence_that_cannot_fit_is_explained(train):
    trainer = train(Chat(), policy := cramped(tiny_model("llama"), tokens=20, training=[True]), sampling=SAMPLING)
    with pytest.raises(wb.WorkbenchError, match=r"even with one sequence.*gradient_checkpointing=True"):
        trainer.fit(1)
    assert policy.pass_tokens == 2048


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_replies_to_one_long_prompt_do_not_copy_it(architecture, monkeypatch):
    copied, gather = [], TreeCache.gather
    monkeypatch.setattr(
        TreeCache, "gather", lambda *args, **more: copied.append(args[1].numel()) or gather(*args, **more)
    )
    wb.Policy(tiny(architecture), pass_tokens=64).ask(["word " * 800] * 32, sampling=SAMPLING)
    assert all(count < 1000 for count in copied)


def test_other_errors_are_not_retried(policy):
    before = policy.pass_tokens
    with pytest.raises(RuntimeError, match="shapes"):
        policy.budget.retrying(lambda: torch.ones(2, 3) @ torch.ones(2, 3))
    assert policy.pass_tokens == before


@pytest.mark.parametrize(("free", "verdict"), [(1e11, "1,000 fits:"), (1e8, "1,000 does not fit")])
def test_doctor_says_whether_a_context_fits(monkeypatch, free, verdict):
    monkeypatch.setattr(estimate, "free_memory", lambda device: free)
    result = CliRunner().invoke(app, ["doctor", "--model", tiny("llama"), "--context", "1000"])
    assert verdict in result.output and ("Ready" in result.output) == (free > 1e9) == (result.exit_code == 0)
