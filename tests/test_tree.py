"""The token tree gives the numbers of plain rows, which give the model's own."""

import pickle
import random
from functools import cache

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import Chat, flat, gradient, mixed_rollouts, own_logprobs, perturbed, sampled_logprobs, tiny_model
from replaying import recording, replaying

import agentrl_wb as wb
from agentrl_wb.models.fused_cpu.head import FusedHead
from agentrl_wb.models.local.head import Head
from agentrl_wb.models.local.tree import TokenTree, split_tree
from agentrl_wb.models.local.tree_cache import TreeCache
from agentrl_wb.models.weights import adapters

WINDOWED = ["gemma2", "gemma3_text", "mistral", "gpt_oss", "qwen2_moe"]
TREE = ["llama", "qwen3", "gemma", "gpt2", "qwen2", "phi3", "granite", "cohere", "opt", *WINDOWED]
ROWS = ["bloom", "lfm2", "mamba"]
SETTINGS = {
    "granite": {"logits_scaling": 4.0},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen2_moe": {"use_sliding_window": True, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "lfm2": {"full_attn_idxs": [1]},
}


@cache
def folder(architecture):
    return tiny_model(architecture, **SETTINGS.get(architecture, {}))


def load(architecture, **options):
    return wb.Policy(folder(architecture), **{"dtype": "float32"} | options)


@pytest.mark.parametrize("architecture", TREE + ROWS)
def test_sampler_trainer_and_model_agree(architecture, caplog):
    policy = perturbed(load(architecture))
    assert policy.support.tree == (architecture in TREE)
    assert policy.support.fused == (architecture in ("llama", "qwen2", "qwen3"))
    assert ("uses plain rows" in caplog.text) == (architecture in ROWS)
    _, free, both = mixed_rollouts(policy)
    assert flat(policy.logprobs(both)) == pytest.approx(sampled_logprobs(both), abs=1e-4)
    own = [own_logprobs(policy.model, call).tolist() for episode in free.episodes for call in episode.calls]
    assert flat(policy.logprobs(free)) == pytest.approx(flat(own), abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma", "gpt2", "gemma2"])
def test_tree_and_rows_give_the_same_samples_and_gradients(architecture):
    tree, rows = perturbed(load(architecture)), perturbed(load(architecture, packing="rows"))
    assert tree.support.tree and not rows.support.tree
    rollouts = mixed_rollouts(tree)[2]
    with recording(tree) as draws:
        wb.rollout(tree, wb.envs.Courier(), 2, 3)
    with replaying(rows, draws):
        chosen = wb.rollout(rows, wb.envs.Courier(), 2, 3)
    assert [e.actions for e in chosen.episodes] == [e.actions for e in rollouts[:2].episodes]
    assert flat(tree.logprobs(rollouts)) == pytest.approx(flat(rows.logprobs(rollouts)), abs=1e-4)
    expected = gradient(rows, rollouts)
    assert expected.norm() > 1e-3
    assert (gradient(tree, rollouts) - expected).norm() < 1e-4 * expected.norm()


def test_the_gradient_is_that_of_plain_autograd(policy):
    policy = perturbed(policy)
    rollouts = mixed_rollouts(policy)[1]
    found = gradient(policy, rollouts, [wb.losses.Likelihood()])
    calls = [call for episode in rollouts.episodes for call in episode.calls]
    (-torch.cat([own_logprobs(policy.model, call) for call in calls]).mean()).backward()
    expected = torch.cat([p.grad.flatten() for p in policy.model.parameters() if p.requires_grad])
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("architecture", "packing"), [("llama", "auto"), ("gemma", "auto"), ("llama", "rows")])
@pytest.mark.parametrize("pass_tokens", [1, 333, 100_000])
def test_the_gradient_does_not_depend_on_the_split(architecture, packing, pass_tokens):
    policy = load(architecture)
    rollouts = mixed_rollouts(perturbed(policy))[2]
    expected = gradient(perturbed(policy), rollouts)
    found = gradient(perturbed(load(architecture, packing=packing, pass_tokens=pass_tokens)), rollouts)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("variant", [{"use_dora": True}, {"use_rslora": True}, {}], ids=str)
def test_a_loaded_adapter_computes_what_peft_does(variant, tmp_path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder("llama"))
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, **variant)
    (theirs := peft.get_peft_model(plain, config).eval()).save_pretrained(tmp_path)
    ours, ids = load("llama", adapter=tmp_path), torch.tensor([[5, 6, 7]])
    assert adapters.get_weights(ours.model).keys() == peft.get_peft_model_state_dict(theirs).keys()
    for model in (ours.model, pickle.loads(pickle.dumps(ours.model))):
        torch.testing.assert_close(model(input_ids=ids).logits, theirs(input_ids=ids).logits, atol=1e-4, rtol=1e-4)
    with ours.model.disable_adapter():
        assert torch.equal(ours.model(input_ids=ids).logits, ours.base.model(input_ids=ids).logits)


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_rows_that_end_early_or_outgrow_their_room_change_nothing(architecture):
    policy = load(architecture)
    sampling = wb.Sampling(max_new_tokens=70, stop=["th", "ou"])
    rollouts = wb.rollout(policy, Chat(turns=3), 3, 4, sampling=wb.Sampling(max_new_tokens=70))
    rollouts = wb.Rollouts([*rollouts, *wb.rollout(policy, Chat(turns=3), 3, 4, sampling=sampling)])
    lengths = {len(call.token_ids) for episode in rollouts.episodes for call in episode.calls}
    assert len(lengths) > 10 and max(lengths) == 70
    assert flat(policy.logprobs(rollouts)) == pytest.approx(sampled_logprobs(rollouts), abs=1e-4)


def test_eager_attention_obeys_the_mask():
    policy = wb.Policy(tiny_model("gemma"), dtype="float32")  # a base of its own
    policy.model.set_attn_implementation("eager")
    call = (free := mixed_rollouts(policy)[1]).episodes[-1].calls[-1]
    assert policy.logprobs(free)[-1][-1][-1] == pytest.approx(own_logprobs(policy.model, call).tolist(), abs=1e-4)


def test_a_forward_that_drops_the_mask_in_training_is_caught(monkeypatch, caplog):
    from transformers import LlamaModel

    original = LlamaModel.forward

    def forgetful(self, *args, attention_mask=None, **kwargs):
        return original(self, *args, attention_mask=None if self.training else attention_mask, **kwargs)

    monkeypatch.setattr(LlamaModel, "forward", forgetful)
    assert not wb.Policy(tiny_model("llama"), dtype="float32").support.tree
    assert "log-probs are off by" in caplog.text


def test_an_unknown_logit_transform_is_refused(monkeypatch):
    from transformers import LlamaForCausalLM

    original = LlamaForCausalLM.forward

    def doubled(self, *args, **kwargs):
        output = original(self, *args, **kwargs)
        output.logits = output.logits * 2
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", doubled)
    with pytest.raises(wb.UsageError, match="transforms its logits"):
        wb.Policy(tiny_model("llama"), dtype="float32")


def test_sampling_feeds_each_prefix_once(policy):
    fed = []
    with policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel())):
        rollouts = wb.rollout(policy, wb.envs.Courier(), 4, 8)
    tree, calls = TokenTree(), [call for episode in rollouts.episodes for call in episode.calls]
    for call in calls:
        tree.add(call.prompt_ids + call.token_ids)
    assert sum(fed) <= len(tree) < sum(len(call.prompt_ids) for call in calls) / 4


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
@pytest.mark.parametrize(("packing", "limit"), [("auto", 2 * 40), ("rows", 16 * 40)])
def test_long_prompts_respect_the_budget(architecture, packing, limit):
    policy, fed = load(architecture, packing=packing, pass_tokens=40), []
    with policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel())):
        calls = policy.ask([f"{word} " * 300 for word in "abcd"], sampling=wb.Sampling(max_new_tokens=2))
        assert max(fed) <= limit
        fed.clear()
        rollouts = wb.Rollouts([wb.Group([wb.Episode(turns=[wb.Turn(calls=calls)])])])
        assert flat(policy.logprobs(rollouts)) == pytest.approx(sampled_logprobs(rollouts), abs=1e-4)
    assert max(fed) <= limit if policy.support.fused else len(fed) == 4


def test_longrope_is_limited_to_the_context_where_positions_are_fixed():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    policy = wb.Policy(tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=64), dtype="float32")
    rollouts = wb.rollout(policy, Chat(turns=1), 2, 1)
    assert {len(call.prompt_ids + call.token_ids) for e in rollouts.episodes for call in e.calls} == {64}
    assert flat(policy.logprobs(rollouts)) == pytest.approx(sampled_logprobs(rollouts), abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_dropping_old_nodes_changes_nothing(architecture, monkeypatch):
    policy = load(architecture)
    monkeypatch.setattr(TreeCache, "slack", 0)
    rollouts = wb.rollout(policy, wb.envs.Courier(), 6, 3, sampling=wb.Sampling(batch_size=4))
    assert flat(policy.logprobs(rollouts)) == pytest.approx(sampled_logprobs(rollouts), abs=1e-4)


@pytest.mark.parametrize(("packing", "head"), [("auto", FusedHead), ("rows", Head)])
def test_logits_come_in_bounded_chunks(packing, head, monkeypatch):
    policy = perturbed(wb.Policy(tiny_model("llama"), dtype="float32", device="cpu", packing=packing))
    rollouts, sizes, original = mixed_rollouts(policy)[1], [], head.logits
    expected = gradient(policy, rollouts)
    monkeypatch.setattr(Head, "chunk_logits", 5 * 49152)
    monkeypatch.setattr(
        head, "logits", lambda self, h, *args, **kwargs: sizes.append(len(h)) or original(self, h, *args, **kwargs)
    )
    made = []
    with policy.model.get_output_embeddings().register_forward_hook(lambda _, args, out: made.append(out.numel())):
        policy.logprobs(rollouts)
    sizes.clear()
    assert (gradient(policy, rollouts) - expected).norm() < 1e-4 * expected.norm()
    assert max(sizes) == 5 and not any(made)
    assert sum(sizes) == 2 * len(sampled_logprobs(rollouts))  # once forward and once backward


@pytest.mark.parametrize("seed", range(20))
def test_random_trees(seed):
    rng, tree = random.Random(seed), TokenTree()
    sequences = [[rng.randrange(2) for _ in range(rng.randint(1, 12))] for _ in range(rng.randint(1, 30))]
    paths = [tree.add(ids) for ids in sequences]
    assert all(np.array_equal(tree.match(ids), path) for ids, path in zip(sequences, paths, strict=True))
    prefix = {
        node: ids[: depth + 1] for ids, path in zip(sequences, paths, strict=True) for depth, node in enumerate(path)
    }
    assert len(tree) == len({tuple(ids) for ids in prefix.values()})
    nodes = np.arange(len(tree))
    expected = [[prefix[a][: len(prefix[b])] == prefix[b] for b in nodes] for a in nodes]
    assert tree.ancestry(paths, nodes, nodes).tolist() == expected

    batches = split_tree(sequences, budget := rng.randint(1, 60))
    assert sorted(flat(batches)) == list(range(len(sequences)))
    for batch in batches:
        size = len({node for index in batch for node in paths[index]})
        assert size <= max(budget, 2 * max(len(sequences[index]) for index in batch))


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_that_grows_by_turns_numbers_each_prefix_in_order(seed):
    rng = random.Random(seed)
    tree = TokenTree()
    node_of = {}
    sequences = [[]]
    for _ in range(60):
        earlier = rng.choice(sequences)
        kept = earlier if rng.random() < 0.7 else earlier[: rng.randint(0, len(earlier))]
        ids = kept + [rng.randrange(3) for _ in range(rng.randint(0, 6))]
        prefixes = [tuple(ids[: depth + 1]) for depth in range(len(ids))]
        assert tree.match(ids).tolist() == [node_of[prefix] for prefix in prefixes if prefix in node_of]
        assert tree.add(ids).tolist() == [node_of.setdefault(prefix, len(node_of)) for prefix in prefixes]
        sequences.append(ids)
    assert tree.tokens == [prefix[-1] for prefix in node_of]
    assert tree.depths == [len(prefix) - 1 for prefix in node_of]
