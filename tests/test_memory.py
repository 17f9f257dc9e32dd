"""Running out of memory, and estimating it beforehand."""

import itertools

import pytest
import torch
from helpers import Chat, is_checkpointing, sampled_logprobs, tiny, tiny_model
from replaying import recording, replaying
from typer.testing import CliRunner

import agentrl_wb as wb
from agentrl_wb.cli import app
from agentrl_wb.models import start_up
from agentrl_wb.models.local.budget import Budget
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


TOKEN_LIMITS = [{"tokens": 130, "training": [True]}, {"tokens": 130}]
SHORTAGES = [
    *(("llama", limits) for limits in TOKEN_LIMITS),  # the fused engine has no rows
    *((architecture, limits) for architecture in ("gemma2", "bloom") for limits in [*TOKEN_LIMITS, {"rows": 2}]),
]


@pytest.mark.parametrize(("architecture", "limits"), SHORTAGES, ids=str)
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
    with pytest.raises(wb.WorkbenchError, match=r"even with one sequence.*load_in_4bit=True.*allocate"):
        trainer.fit(1)
    assert policy.pass_tokens == 2048


class NeedsCheckpointing(wb.losses.Likelihood):
    """Runs out of memory in every pass that keeps all its activations."""

    def per_token(self, tokens):
        if not is_checkpointing(wb.current().policy.model):
            torch.empty(2**50)
        return super().per_token(tokens)


@pytest.mark.parametrize("packing", ["auto", "rows"])
def test_checkpointing_is_turned_on_if_smaller_passes_do_not_help(train, tmp_path, caplog, packing):
    policy = wb.pocket(packing=packing, pass_tokens=64)
    with recording(policy) as draws:
        roomy = train(policy=policy, losses=[wb.losses.Likelihood()], dir=tmp_path / "roomy").fit(2)
    trainer = train(policy=policy, losses=[NeedsCheckpointing()])
    blocks_run = []
    block = trainer.policy.model.get_decoder().layers[-1]
    block.mlp.register_forward_pre_hook(lambda module, args: blocks_run.append(torch._C._current_graph_task_id()))
    with replaying(policy, draws):
        tight = trainer.fit(2)
    assert caplog.text.count("Trying again with gradient_checkpointing=True") == 1
    assert max(blocks_run) >= 0  # the block was computed again, inside a backward pass
    assert policy.pass_tokens == 64 and not is_checkpointing(policy.model)
    assert tight.metrics["grad_norm"].tolist() == pytest.approx(roomy.metrics["grad_norm"].tolist(), rel=1e-3)


def test_checkpointing_that_was_refused_stays_off(train):
    trainer = train(policy=wb.pocket(gradient_checkpointing=False, pass_tokens=32), losses=[NeedsCheckpointing()])
    with pytest.raises(wb.WorkbenchError, match=r"even with one sequence.*Try gradient_checkpointing=True"):
        trainer.fit(1)
    assert not is_checkpointing(trainer.policy.model)


def test_a_teacher_shrinks_its_own_passes(train):
    class Taught(wb.losses.Loss):
        def per_token(self, tokens):
            return (tokens.logp - tokens.under(teachers[0])).square()

    teachers = [cramped(tiny_model("gemma"), tokens=130)]
    policy = wb.Policy(tiny("llama"), dtype="float32", pass_tokens=2048)
    run = train(Chat(), policy, sampling=SAMPLING, losses=[Taught()], tasks_per_step=4).fit(1)
    assert run.metrics["skipped"][0] == 0
    assert teachers[0].pass_tokens < 2048 == policy.pass_tokens


def test_another_attempt_keeps_the_samples_that_were_drawn(train):
    class Drawing(wb.losses.Likelihood):
        def samples(self, rollouts, advantages):
            events.append("draw")
            return super().samples(rollouts, advantages)

        def per_token(self, tokens):
            events.append("pass")
            if events.count("pass") == 1:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().per_token(tokens)

    events = []
    train(losses=[Drawing()]).fit(1)
    assert events.count("draw") == 1 < events.count("pass")


def failing_once(monkeypatch, owner, name, at_call=1):
    """Make one call of the function `name` run out of memory."""
    real = getattr(owner, name)
    calls = itertools.count(1)

    def function(*args, **keywords):
        if next(calls) == at_call:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*args, **keywords)

    monkeypatch.setattr(owner, name, function)
    return calls


def test_an_optimiser_that_runs_out_of_memory_loses_no_step(train, tmp_path, monkeypatch):
    expected = train(policy=wb.pocket(), dir=tmp_path / "roomy").fit(1).policy().version

    trainer = train(policy=wb.pocket(), dir=tmp_path / "moments")
    attempts = []

    def fail_among_the_moments(*args):
        if not attempts:
            failing_once(monkeypatch, torch, "zeros_like", at_call=4)
        attempts.append(1)

    trainer._learners.main.optimizer.register_step_pre_hook(fail_among_the_moments)
    assert trainer.fit(1).policy().version == expected and len(attempts) == 2

    trainer = train(policy=wb.pocket(), dir=tmp_path / "halfway")
    failing_once(monkeypatch, torch, "_foreach_sqrt")
    with pytest.raises(wb.WorkbenchError, match=r"middle of the optimiser's step\. Call fit again"):
        trainer.fit(1)
    assert trainer.fit(1).policy().version == expected


@pytest.mark.parametrize("function", ["mixed_precision", "mode"], ids=["the truth", "the tree"])
def test_the_start_up_check_keeps_the_tree_after_running_out_of_memory(monkeypatch, function):
    folder = tiny_model("llama")
    calls = failing_once(monkeypatch, start_up, function)
    assert wb.Policy(folder, dtype="float32").support.tree and next(calls) > 2


@pytest.mark.parametrize(
    "message",
    [
        "Invalid buffer size: 18.55 GB",
        "MPS backend out of memory (MPS allocated: 17.52 GB, other allocations: 562.00 MB, max allowed: 18.13 GB).",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_every_allocator_is_understood_and_the_cache_of_mps_is_emptied(monkeypatch, message):
    def work():
        if budget.tokens > 64:
            raise RuntimeError(message)

    emptied = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append("mps"))
    budget = Budget(128)
    budget.retrying(work)
    assert budget.tokens == 64 and emptied == ["mps"]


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
