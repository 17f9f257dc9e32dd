"""FlexAttention over the tree gives the plain path's log-probs and gradients, or falls back.

On CUDA these tests run the compiled kernels. On a CPU, `reference_kernel` stands in for them, and the tests that are
marked `program` go through torch's compiler.
"""

import random
import shutil

import numpy as np
import pytest
import torch
from flex_reference import reference_kernel, visible_pairs
from helpers import Chat, gradient, offline_tiny, perturbed

import agentrl_wb as wb
from agentrl_wb.models.gpu import flex
from agentrl_wb.models.gpu.block_tables import BLOCK, classify_blocks, padded
from agentrl_wb.models.gpu.flex import TreeMask, tree_attention
from agentrl_wb.models.gpu.training_checks import GRADIENT_TOLERANCE
from agentrl_wb.models.local.depth_first import DepthFirstTree
from agentrl_wb.models.local.forward import dense_masks
from agentrl_wb.models.local.tree import TokenTree
from agentrl_wb.models.start_up import TOLERANCE
from agentrl_wb.models.weights.backends import Placement
from agentrl_wb.models.weights.loading import load_base


@pytest.fixture
def flex_device(device, monkeypatch):
    """The device, made able to train with FlexAttention."""
    if device == "cpu":
        monkeypatch.setattr(flex, "device_obstacle", lambda device: "")
        monkeypatch.setattr(flex, "flex_kernel", reference_kernel)
    elif obstacle := flex.device_obstacle(torch.device(device)):
        pytest.skip(obstacle)
    return device


@pytest.fixture
def new_policy(flex_device, tmp_path):
    """Makes a policy on a base of its own, which has therefore not been checked yet."""

    def make(architecture="llama", dtype="float32", **settings):
        folder = shutil.copytree(offline_tiny(architecture, **settings), tmp_path / "model")
        return wb.Policy(folder, device=flex_device, dtype=dtype, backend="transformers", sampler="local")

    return make


def random_sequences(seed):
    """A few trees. Lengths at the edge of a block, repeats and prefixes of other sequences are all common."""
    generator = random.Random(seed)
    sequences = []
    for _ in range(generator.randint(1, 6)):
        stem = generator.choice([[], *sequences])
        stem = stem[: generator.choice([len(stem), generator.randint(0, len(stem))])]
        length = generator.choice([0 if stem else 1, 1, 40, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 300])
        sequences.append(stem + generator.choices(range(3), k=length))
    return sequences


def ancestry(sequences, window=None):
    """The dense mask, from walking each sequence's path."""
    tree = TokenTree()
    paths = [tree.add(ids) for ids in sorted(sequences)]
    nodes = np.arange(len(tree))
    depths = np.array(tree.depths)
    return torch.from_numpy(tree.ancestry(paths, nodes, nodes) & (depths[:, None] - depths < (window or len(tree))))


def relative_error(actual, expected):
    return ((actual - expected).float().norm() / expected.float().norm()).item()


def long_rollouts(policy):
    """Two groups whose tree spans several blocks."""
    env = Chat(turns=2, answer="Go to the desk and take the key. " * 7)
    return wb.rollout(policy, env, 2, 2, sampling=wb.Sampling(max_new_tokens=3))


def plain_twin(policy):
    return wb.Policy(policy.name, **policy.options | {"device": policy.device, "packing": "rows"})


def flat_logprobs(policy, rollouts):
    calls = [call for episode in rollouts.episodes for call in episode.calls]
    return torch.tensor([logprob for row in policy.call_logprobs(calls) for logprob in row])


def lines_about_flex(caplog):
    return [record.getMessage() for record in caplog.records if "FlexAttention" in record.getMessage()]


@pytest.mark.parametrize("window", [None, 1, 100, BLOCK, 2 * BLOCK, 2 * BLOCK + 1, 400])
def test_the_kernel_visits_exactly_the_ancestors_in_the_window(device, window):
    for seed in range(12):
        sequences = random_sequences(seed + (window or 0))
        mask = TreeMask(DepthFirstTree(sequences), window, torch.device(device))
        real = ancestry(sequences, window)
        expected = torch.block_diag(real, torch.eye(mask.shape[-1] - len(real), dtype=torch.bool))
        assert torch.equal(visible_pairs(mask), expected)
        assert torch.equal(visible_pairs(mask, by_key=True), expected)


def test_every_empty_block_is_skipped_and_no_full_block_is_masked():
    full_blocks = 0
    for seed in range(40):
        sequences = random_sequences(seed)
        tree = DepthFirstTree(sequences)
        partial, full = classify_blocks(padded(tree.first_keys(None)), padded(tree.last_descendants))
        visible = np.eye(len(full) * BLOCK, dtype=bool)
        visible[: len(tree.tokens), : len(tree.tokens)] = ancestry(sequences)
        by_block = visible.reshape(len(full), BLOCK, len(full), BLOCK)
        assert np.array_equal(full, by_block.all(axis=(1, 3)))
        assert np.array_equal(partial | full, by_block.any(axis=(1, 3)))
        full_blocks += full.sum()
    assert full_blocks > 40


def test_the_dense_mask_is_built_on_the_device_from_the_same_vector(device):
    model = load_base(offline_tiny("gemma2"), Placement(device, "float32")).model
    for seed in range(10):
        sequences = random_sequences(seed)
        masks = dense_masks(model, DepthFirstTree(sequences))
        assert masks["full_attention"].device.type == device
        assert torch.equal(masks["full_attention"][0, 0].cpu() == 0, ancestry(sequences))
        assert torch.equal(
            masks["sliding_attention"][0, 0].cpu() == 0, ancestry(sequences, model.config.sliding_window)
        )


MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("architecture", "dtype", "settings", "checkpointing"),
    [
        ("llama", "float32", {}, False),
        ("qwen3", "float32", MIXED_WINDOWS, True),
        ("mistral", "float32", {}, False),
        ("qwen3", "bfloat16", {}, True),
        ("qwen3", "float16", {}, True),
    ],
)
def test_a_step_has_the_plain_paths_logprobs_and_gradient(new_policy, architecture, dtype, settings, checkpointing):
    policy = new_policy(architecture, dtype, **settings)
    policy.gradient_checkpointing = checkpointing
    plain = plain_twin(policy)
    assert policy.support.flex and plain.base is policy.base and type(plain.engine).__name__ == "LocalEngine"
    rollouts = long_rollouts(plain)
    fast = perturbed(policy)
    plain = perturbed(plain)

    gap = (flat_logprobs(fast, rollouts) - flat_logprobs(plain, rollouts)).abs().mean()
    assert gap < TOLERANCE[fast.model.dtype]
    error = relative_error(gradient(fast, rollouts), gradient(plain, rollouts))
    assert error < (1e-4 if dtype == "float32" else GRADIENT_TOLERANCE[fast.model.dtype])
    assert not policy.support.flex.failed


def test_only_attention_is_padded_and_a_pass_keeps_to_its_budget(new_policy):
    policy = new_policy()
    rollouts = long_rollouts(policy)
    lengths = []
    embedding = policy.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda module, args: lengths.append(args[0].numel())):
        policy.logprobs(rollouts)
        policy.pass_tokens = lengths[0] - 1
        policy.logprobs(rollouts)
    calls = [call for episode in rollouts.episodes for call in episode.calls]
    nodes = len(DepthFirstTree([call.prompt_ids + call.token_ids[:-1] for call in calls]).tokens)
    assert lengths[0] == nodes > 2 * BLOCK and nodes % BLOCK
    assert len(lengths) > 2 and max(lengths[1:]) < nodes


@pytest.mark.parametrize(
    ("table", "fault"), [("full_kv_num_blocks", "log-probs are off"), ("full_q_num_blocks", "gradient is off")]
)
def test_the_check_rejects_a_path_that_skips_full_blocks(new_policy, monkeypatch, caplog, table, fault):
    right_tables = flex.block_tables

    def wrong_tables(*vectors):
        tables = right_tables(*vectors)
        tables[table][:] = 0
        return tables

    monkeypatch.setattr(flex, "block_tables", wrong_tables)
    policy = new_policy()
    assert policy.support.flex is None and policy.support.tree and policy.support.gpu_head
    (line,) = lines_about_flex(caplog)
    assert "uses a dense mask" in line and fault in line


def test_a_compiler_that_fails_at_the_start_costs_one_line(new_policy, monkeypatch, caplog):
    def no_compiler(*arguments):
        raise RuntimeError("Failed to find C compiler.\nA page of advice follows.")

    monkeypatch.setattr(flex, "flex_kernel", no_compiler)
    assert new_policy().support.flex is None
    (line,) = lines_about_flex(caplog)
    assert line.endswith("not FlexAttention: it raised RuntimeError: Failed to find C compiler.")


def test_a_model_with_attention_sinks_keeps_the_dense_tree(new_policy, caplog):
    policy = new_policy("gpt_oss", num_local_experts=2, num_experts_per_tok=2)
    assert policy.support.tree and policy.support.flex is None
    (line,) = lines_about_flex(caplog)
    assert "eager attention" in line


def test_a_t4_does_not_try_to_compile(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "8.0 or more" in flex.device_obstacle(torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    assert flex.device_obstacle(torch.device("cuda")) == ""


@pytest.mark.parametrize(
    ("error", "falls_back"), [(RuntimeError("No valid triton configs"), True), (torch.OutOfMemoryError(), False)]
)
def test_a_later_failure_loses_no_step(new_policy, monkeypatch, caplog, error, falls_back):
    policy = new_policy()
    rollouts = long_rollouts(policy)
    expected = gradient(perturbed(policy), rollouts)
    working_kernel = flex.flex_kernel
    calls = []

    def fails_in_the_second_layer(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise error
        return working_kernel(*arguments)

    monkeypatch.setattr(flex, "flex_kernel", fails_in_the_second_layer)
    for _ in range(2):
        assert relative_error(gradient(perturbed(policy), rollouts), expected) < 1e-4
    assert (len(calls) == 2) == falls_back
    assert len(lines_about_flex(caplog)) == int(falls_back)


def compare_with_dense_attention(device, seed, window, with_gradients):
    sequences = random_sequences(seed)
    visible = ancestry(sequences, window).to(device)
    noise = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(1, len(visible), heads, 16, generator=noise).transpose(1, 2) for heads in (4, 2, 2)]
    inputs = [tensor.to(device).requires_grad_(with_gradients) for tensor in inputs]

    actual = tree_attention(*inputs, TreeMask(DepthFirstTree(sequences), window, torch.device(device)), scale=0.25)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, visible, scale=0.25, enable_gqa=True)
    expected = expected.transpose(1, 2)
    assert relative_error(actual, expected) < 1e-4
    if with_gradients:
        grads = [torch.autograd.grad(result.square().sum(), inputs) for result in (actual, expected)]
        assert max(map(relative_error, *grads)) < 1e-4
    return len(visible)


@pytest.fixture
def compiled_graphs(device):
    """A function that counts the graphs that have been compiled during this test."""
    if device == "cuda" and (obstacle := flex.device_obstacle(torch.device(device))):
        pytest.skip(obstacle)
    statistics = torch._dynamo.utils.counters["stats"]
    before = statistics["unique_graphs"]
    return lambda: statistics["unique_graphs"] - before


SEEDS_AND_WINDOWS = [(0, None), (1, None), (2, 100), (3, None), (5, 300), (6, None), (7, 2), (9, None)]


@pytest.mark.program
def test_one_compiled_forward_kernel_serves_every_tree(device, compiled_graphs):
    sizes = [compare_with_dense_attention(device, seed, window, False) for seed, window in SEEDS_AND_WINDOWS]
    assert min(sizes) < BLOCK and len({size // BLOCK for size in sizes}) > 3
    assert compiled_graphs() <= 1


@pytest.mark.program
def test_one_compiled_backward_serves_every_tree(device, compiled_graphs, monkeypatch):
    if device == "cpu":  # the same graph, with torch's reference implementation of the operator and its derivative
        monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *tensors: None)
        compiled = torch.compile(flex._flex, backend="aot_eager", fullgraph=True, dynamic=False)
        monkeypatch.setattr(flex, "_compiled_flex", lambda: compiled)
    for seed, window in SEEDS_AND_WINDOWS:
        compare_with_dense_attention(device, seed, window, with_gradients=True)
    assert compiled_graphs() <= 1


def test_uncompiled_flex_attention_is_never_used(device):
    with torch.compiler.set_stance("force_eager"), pytest.raises(wb.WorkbenchError, match="switched off"):
        compare_with_dense_attention(device, 0, None, with_gradients=False)
