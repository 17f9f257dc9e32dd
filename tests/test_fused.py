"""The fused CPU engine and its activation cache give the numbers of transformers and autograd."""

import copy
import gc
import math
import weakref
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from helpers import SMOL, Chat, flat, gradient, mixed_rollouts, perturbed, sampled_logprobs, tiny, tiny_model

import agentrl_wb as wb
from agentrl_wb.core.sampler import Request
from agentrl_wb.models.fused_cpu import backward, blocks, packing, recording
from agentrl_wb.models.fused_cpu.activations import ActivationCache
from agentrl_wb.models.fused_cpu.attention import Attention
from agentrl_wb.models.fused_cpu.cache import FusedCache
from agentrl_wb.models.fused_cpu.sparse_attention import SparseAttention
from agentrl_wb.models.fused_cpu.stack import FusedDecoder, is_fused
from agentrl_wb.models.local.head import Head
from agentrl_wb.models.local.tree_cache import TreeCache
from agentrl_wb.models.weights import adapters
from agentrl_wb.train.learner import Learner

LOSSES = [wb.losses.Clipped(), wb.losses.Entropy(0.1)]


def stock(policy):
    twin = copy.copy(policy)
    twin.support = replace(policy.support, fused=False)
    twin._bind(twin.model)
    return twin


def uneven(architecture, **settings):
    """A folder with a model whose norms and biases are not all ones and zeros."""
    folder = tiny_model(architecture, num_hidden_layers=3, **settings)
    model, noise = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data = weight.data + 0.3 * torch.randn(weight.shape, generator=noise) * (weight.ndim == 1)
    model.save_pretrained(folder)
    return folder


def reusing_gradient(policy, play):
    learner = Learner(policy, LOSSES, 1e-3, 0)
    engine = learner.policy.engine
    activations = engine.new_activations()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learner.policy, "session", lambda: engine.session(activations))
        patch.setattr(learner.policy, "scores", lambda calls: engine.score(calls, activations))
        rollouts = play(learner.policy)
        return rollouts, gradient(policy, rollouts, learner=learner)


def courier(policy, **options):
    return wb.rollout(policy, wb.envs.Courier(), 3, 4, **options)


def assert_autograds(found, policy, rollouts, tolerance=1e-4):
    expected = gradient(stock(policy), rollouts)
    assert expected.norm() > 1e-3 and (found - expected).norm() < tolerance * expected.norm()


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("llama", {"num_key_value_heads": 1, "head_dim": 16}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("share", [0.1, 0.6, 1.0])
def test_every_known_model_gets_autograds_gradient(architecture, settings, share):
    policy = perturbed(wb.Policy(uneven(architecture, **settings), dtype="float32", device="cpu", lora_layers=share))
    assert policy.support.fused
    rollouts, found = reusing_gradient(policy, courier)
    assert_autograds(found, policy, rollouts)
    rollouts = mixed_rollouts(policy)[2]
    assert flat(stock(policy).logprobs(rollouts)) == pytest.approx(sampled_logprobs(rollouts), abs=1e-4)
    assert_autograds(gradient(policy, rollouts), policy, rollouts)


def test_the_real_model_gets_autograds_gradient():
    policy = perturbed(wb.Policy(SMOL, dtype="float32", device="cpu"), size=0.005)
    rollouts, found = reusing_gradient(policy, lambda policy: wb.rollout(policy, wb.envs.Courier(), 1, 3))
    assert policy.support.fused
    assert_autograds(found, policy, rollouts, 1e-3)


def test_bfloat16_is_as_close_to_float32_as_autograd_is():
    exact, narrow = (perturbed(wb.Policy(tiny("qwen3"), dtype=name, device="cpu")) for name in ("float32", "bfloat16"))
    rollouts, found = reusing_gradient(narrow, courier)
    expected = gradient(stock(exact), rollouts)
    assert (
        narrow.support.fused and (found - expected).norm() < 1.5 * (gradient(stock(narrow), rollouts) - expected).norm()
    )


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"target_modules": ["k_proj", "up_proj"], "rank_pattern": {"up_proj": 3}, "use_rslora": True}, True),
        ({"target_modules": ["gate_proj"], "layers_to_transform": [0]}, True),
        ({"target_modules": ["down_proj"], "layers_to_transform": [1]}, True),
        ({"target_modules": ["q_proj"], "use_dora": True}, False),
    ],
    ids=str,
)
def test_other_adapters_get_autograds_gradient(options, fused, tmp_path):
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"))
    peft.get_peft_model(plain, peft.LoraConfig(init_lora_weights=False, **options)).save_pretrained(tmp_path)
    policy = wb.Policy(tiny("llama"), adapter=tmp_path, dtype="float32", device="cpu")
    rollouts, found = reusing_gradient(policy, courier)
    assert is_fused(policy.model) == fused
    assert_autograds(found, policy, rollouts)


def test_a_disabled_adapter_is_not_used(policy):
    rollouts, adapted = courier(policy), perturbed(policy)
    with adapted.model.disable_adapter():
        assert flat(adapted.logprobs(rollouts)) == pytest.approx(sampled_logprobs(rollouts), abs=1e-4)


def test_a_wrong_block_is_caught_at_start_up(monkeypatch):
    monkeypatch.setattr(blocks, "silu", torch.relu)
    support = wb.Policy(tiny_model("llama"), dtype="float32", device="cpu").support
    assert support.tree and not support.fused


@pytest.mark.parametrize(("limit", "again"), [(2**29, set()), (2**14, {"top"}), (0, {"top"})])
def test_the_activation_cache_saves_work(policy, limit, again, monkeypatch):
    def play(policy):
        rollouts = courier(policy)
        for name in ("trunk", "top"):
            method = getattr(FusedDecoder, name)
            monkeypatch.setattr(
                FusedDecoder, name, lambda *args, name=name, method=method: ran.add(name) or method(*args)
            )
        return rollouts

    monkeypatch.setattr(ActivationCache, "limit", limit)
    policy, ran = perturbed(wb.Policy(tiny("llama"), dtype="float32", device="cpu", lora_layers=0.5)), set()
    rollouts, found = reusing_gradient(policy, play)
    assert ran == again
    assert_autograds(found, policy, rollouts)


@pytest.mark.parametrize(
    "play",
    [
        lambda policy: wb.Rollouts([*mixed_rollouts(policy)[1], *mixed_rollouts(perturbed(policy, 1))[1]]),
        lambda policy: wb.Rollouts([*courier(policy), *courier(policy, seed=1)]),
        lambda policy: courier(policy, sampling=wb.Sampling(batch_size=4))[1:2],
        lambda policy: wb.rollout(policy, Chat(), 2, 1, sampling=wb.Sampling(max_new_tokens=1)),
    ],
    ids=["rows and another's calls", "two rollouts", "a part", "one token"],
)
@pytest.mark.parametrize(("slack", "piece"), [(4096, 512), (4096, 7), (0, 512)])
def test_whatever_is_cached_the_gradient_is_the_same(play, slack, piece, monkeypatch):
    monkeypatch.setattr(TreeCache, "slack", slack)
    monkeypatch.setattr(backward, "_MLP_ROWS", piece)
    monkeypatch.setattr(backward, "_STRETCH", piece)
    policy = perturbed(wb.Policy(tiny("llama"), dtype="float32", device="cpu", lora_layers=0.5, pass_tokens=64))
    rollouts, found = reusing_gradient(policy, play)
    assert_autograds(found, policy, rollouts)


def chat(policy, temperature=1.0):
    return wb.rollout(policy, Chat(), 2, 4, sampling=wb.Sampling(max_new_tokens=6, temperature=temperature))


@pytest.mark.parametrize("share_of_nodes", [0, 0.6, 1])
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_the_gradient_is_the_same_however_many_nodes_keep_their_products(architecture, share_of_nodes, monkeypatch):
    policy = perturbed(wb.Policy(uneven(architecture), dtype="float32", device="cpu", lora_layers=1.0))
    rollouts = courier(policy)
    calls = [call for episode in rollouts.episodes for call in episode.calls]
    nodes = len({tuple(call.prompt_ids[: end + 1]) for call in calls for end in range(len(call.prompt_ids))})
    bytes_per_node = 4 * (3 * 64 + 2 * 128 + 2 * 32)
    monkeypatch.setattr(recording.Recording, "optional_bytes", int(share_of_nodes * nodes * bytes_per_node))
    rollouts, found = reusing_gradient(policy, courier)
    assert_autograds(found, policy, rollouts)


@pytest.mark.parametrize("temperature", [0, 0.5, 1])
@pytest.mark.parametrize("sparse_cost", [0, 1000])
def test_free_text_is_trained_without_making_its_logits_again(temperature, sparse_cost, monkeypatch):
    monkeypatch.setattr(FusedCache, "sparse_cost", sparse_cost)
    policy = perturbed(wb.Policy(uneven("qwen3"), dtype="float32", device="cpu", pass_tokens=1024))
    activations = policy.engine.new_activations()
    rollouts = chat(policy._reusing(activations), temperature)
    calls = [call for episode in rollouts.episodes for call in episode.calls]
    weights = [weight for weight in policy.model.parameters() if weight.requires_grad]

    def results(passes):
        (scores,) = passes
        gradients = torch.autograd.grad(scores.logp.sum(), weights)
        by_call = [row for _, rows in sorted(scores.spans.items()) for row in rows]
        return scores.logp[by_call], scores.entropy[by_call], torch.cat([part.ravel() for part in gradients])

    expected = results(stock(policy).scores(calls))
    monkeypatch.setattr(Head, "score", lambda *args, **kwargs: pytest.fail("The logits were made again."))
    found = results(policy.engine.score(calls, activations))
    torch.testing.assert_close(found[:2], expected[:2], atol=1e-4, rtol=0)
    assert (found[2] - expected[2]).norm() < 1e-4 * expected[2].norm()


def test_the_entropy_of_remembered_decisions_has_its_gradient():
    policy = perturbed(wb.Policy(tiny("llama"), dtype="float32", device="cpu"))
    rollouts, found = reusing_gradient(policy, chat)
    assert_autograds(found, policy, rollouts)


def test_a_gradient_of_zero_goes_through_no_block(policy, monkeypatch):
    policy = perturbed(policy)
    (scores,) = policy.scores(courier(policy).episodes[0].calls)
    monkeypatch.setattr(blocks.Half, "backward", lambda *args: pytest.fail("A block went backward."))
    weights = [weight for weight in policy.model.parameters() if weight.requires_grad]
    assert not any(part.any() for part in torch.autograd.grad(0 * scores.logp.sum(), weights))


def test_wrong_sparse_attention_is_caught_at_start_up(monkeypatch):
    monkeypatch.setattr(SparseAttention, "forward", lambda self, queries, keys, values: queries)
    support = wb.Policy(tiny_model("llama"), dtype="float32", device="cpu").support
    assert support.tree and not support.fused


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("published_in", [torch.float32, torch.bfloat16])
def test_packed_weights_give_the_plain_product(dtype, published_in):
    draws = torch.Generator().manual_seed(0)
    weights = (0.02 * torch.randn(577, 300, generator=draws)).to(published_in).to(dtype)
    for rows in (1, 7, 32, 100):
        x = torch.randn(rows, 577, generator=draws).to(dtype)
        expected = x.double() @ weights.double()
        error = (packing.packed(weights)(x) - expected).norm() / expected.norm()
        assert error < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("kernel", [lambda *args: torch.ops.quantized.no_such_kernel(), lambda _, x: x[:, :300]])
def test_a_kernel_that_is_missing_or_wrong_gives_way_to_the_plain_product(kernel, monkeypatch):
    monkeypatch.setattr(packing, "_fbgemm_product", kernel)
    weights = torch.ones(577, 300)
    assert packing.packed(weights)(torch.ones(2, 577)).unique().tolist() == [577]


def test_a_model_that_fills_much_of_the_machine_gets_no_packed_copy(monkeypatch):
    monkeypatch.setattr(packing, "_machine_bytes", lambda: 1000)
    monkeypatch.setattr(packing, "_SMALLEST_MATRIX", 0)
    monkeypatch.setattr(packing, "_pack", lambda matrix: pytest.fail("A matrix was packed."))
    policy = perturbed(wb.Policy(tiny_model("llama"), dtype="float32", device="cpu"))
    rollouts, found = reusing_gradient(policy, chat)
    assert policy.support.fused
    assert_autograds(found, policy, rollouts)


def test_frozen_weights_that_a_user_edits_are_packed_again(monkeypatch):
    monkeypatch.setattr(packing, "_SMALLEST_MATRIX", 0)
    policy = wb.Policy(tiny_model("llama"), dtype="float32", device="cpu")
    chat(policy)
    policy.model.model.layers[0].mlp.down_proj.weight.data[3] = 0
    policy.model.lm_head.weight.data *= 0.5
    rollouts = chat(policy)
    assert flat(stock(policy).logprobs(rollouts)) == pytest.approx(sampled_logprobs(rollouts), abs=1e-4)


def test_a_pass_that_failed_is_not_trained_on(policy, monkeypatch):
    def play(policy):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(FusedDecoder, "top", lambda *args: 1 / 0)
            courier(policy)
        return courier(policy)

    rollouts, found = reusing_gradient(policy := perturbed(policy), play)
    assert_autograds(found, policy, rollouts)


def test_a_recording_lasts_as_long_as_its_graph(policy, monkeypatch):
    policy, made, start = perturbed(policy), [], recording.Recording.__init__
    calls = courier(policy).episodes[0].calls
    monkeypatch.setattr(
        recording.Recording, "__init__", lambda r, *args: made.append(weakref.ref(r)) or start(r, *args)
    )
    weights = [weight for weight in policy.model.parameters() if weight.requires_grad]
    gc.disable()
    try:
        (scores,) = policy.scores(calls)
        first, second = (torch.autograd.grad(scores.logp.sum(), weights, retain_graph=keep) for keep in (True, False))
        assert [reference() for reference in made] == [None]
    finally:
        gc.enable()
    assert all(map(torch.equal, first, second))


def test_the_first_step_checks_the_sampler_without_cached_activations(train, monkeypatch):
    forward = Attention.forward
    trainer = train()
    monkeypatch.setattr(Attention, "forward", lambda *args: forward(*args) * trainer.policy.model.training)
    first, second = trainer.fit(2).metrics["logprob_gap"]
    assert first > 0.1 and math.isnan(second)


def sampled_into_a_cache(policy):
    activations = policy.engine.new_activations()
    with policy.engine.session(activations) as answer:
        calls = answer([Request(wb.Ask("Which?", choices=["this", "that"]), 0, wb.Sampling())])
    return calls, activations


@pytest.mark.parametrize("change", ["nothing", "discarded", "other weights", "another copy"])
def test_only_live_activations_of_the_same_model_and_weights_are_reused(change):
    policy = perturbed(wb.Policy(tiny("llama"), dtype="float32", device="cpu"))
    calls, activations = sampled_into_a_cache(policy)
    if change == "discarded":
        activations.discard()
    elif change == "other weights":
        adapters.randomise(policy.model, 0.3)
    elif change == "another copy":
        policy = policy.trainable()
    (scores,) = policy.engine.score(calls, activations)
    (expected,) = stock(policy).scores(calls)
    assert scores.reused == (change == "nothing")
    assert scores.logp.tolist() == pytest.approx(expected.logp.tolist(), abs=1e-4)


def test_a_discarded_cache_stays_empty():
    policy = wb.Policy(tiny("llama"), dtype="float32", device="cpu").trainable()
    activations = policy.engine.new_activations()
    with policy.engine.session(activations) as answer:
        activations.discard()
        answer([Request(wb.Ask("Hello"), 0, wb.Sampling(max_new_tokens=2))])
    assert not activations.trunks and activations.recording is None


@pytest.mark.parametrize("options", [{"packing": "rows"}, {"gradient_checkpointing": True}], ids=str)
def test_an_engine_that_cannot_reuse_activations_offers_no_cache(options):
    assert wb.Policy(tiny("llama"), dtype="float32", **options).trainable().engine.new_activations() is None


@pytest.mark.parametrize("method", ["session", "scores", "draft"])
def test_a_trainer_calls_the_methods_that_a_subclass_overrides(train, method):
    used = []

    def override(self, *args):
        used.append(method)
        return getattr(wb.Policy, method)(self, *args)

    subclass = type("Custom", (wb.Policy,), {method: override})
    trainer = train(Chat(), subclass(tiny("llama"), dtype="float32"), sampling=wb.Sampling(max_new_tokens=2))
    trainer.fit(1)
    used.clear()
    trainer.fit(2)  # the first step that may reuse activations
    assert used


def test_a_loss_that_scores_again_reuses_the_activations_of_sampling(train):
    """The learner must give its losses `policy._reusing(activations)`, or ucob and t_star round differently."""

    class Rescoring(wb.losses.Clipped):
        def prepare(self, rollouts):
            reused.append([scores.reused for scores in wb.current().policy.scores(rollouts.episodes[0].calls)])

    reused = []
    train(losses=[Rescoring()], if_exists="continue").fit(2)
    assert reused == [[False], [True]]
