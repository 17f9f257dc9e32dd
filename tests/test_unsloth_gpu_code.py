"""unsloth's GPU code, run on the CPU: its loader, hand-written forward passes, fused LoRA and Triton kernels.

The kernels run in Triton's interpreter, which is slow. Only code that asks the device about itself, or allocates memory
on it, is replaced. unsloth chooses its back end when it is imported, so `make test-backends` gives this file a process.
"""

import functools
import os
import sys
from contextlib import nullcontext

import pytest
import torch
from counting import LIMIT, Uneven, counting, likelihood_gradient, one_call_at_a_time, row_tokens
from helpers import flat, perturbed, sampled_logprobs, tiny_model

import agentrl_wb as wb
from agentrl_wb.models.local.hand_written import is_hand_written
from agentrl_wb.models.local.tree_cache import TreeCache

pytestmark = pytest.mark.unsloth
CONTEXT = 72  # tokens: more than an episode, and fewer than the tree of a batch


def build_rotary_tables(rope, device_index):
    """unsloth keeps these tables for each GPU, by its index."""
    tables = rope.multi_gpu_cos_cached[0]
    if tables is None or len(tables) < rope.current_rope_size:
        rope._set_cos_sin_cache(rope.current_rope_size, torch.device("cpu", 0), rope._rope_cache_dtype)
    return 0


@pytest.fixture(scope="module", autouse=True)
def gpu_code():
    assert "unsloth" not in sys.modules, "Run this file in a process of its own."
    os.environ |= {"UNSLOTH_ALLOW_CPU": "1", "TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
    from unsloth import FastLanguageModel
    from unsloth.models import _utils, llama

    torch.cuda.get_device_capability = lambda device=None: (8, 0)
    torch.cuda.current_device = lambda: 0
    for name, module in list(sys.modules.items()):
        if name.startswith("unsloth.") and "torch_gpu_device" in vars(module):
            module.torch_gpu_device = lambda device: nullcontext()
    llama.get_device_stats = lambda: ("CPU. ", "", 0)
    llama.get_current_device = lambda: "cpu"
    llama.DEVICE_COUNT = 1
    llama._PerDeviceRopeCache._ensure_rope_cache = build_rotary_tables
    _utils.patch_unsloth_smart_gradient_checkpointing = lambda dtype: None  # it offloads to pinned memory
    FastLanguageModel.from_pretrained = functools.partial(FastLanguageModel.from_pretrained, device_map="cpu")


# unsloth fuses LoRA only in half precision. Mistral has a window of 16 tokens.
@pytest.mark.parametrize(
    ("family", "dtype", "packing", "tolerance"),
    [("qwen3", "float16", "auto", 0.02), ("mistral", "float32", "auto", 1e-4), ("llama", "float32", "rows", 1e-4)],
)
def test_it_samples_with_a_cache_and_trains_on_few_tokens(family, dtype, packing, tolerance, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = tiny_model(family, max_position_embeddings=CONTEXT)
    options = {"backend": "unsloth", "dtype": dtype, "packing": packing, "gradient_checkpointing": True}
    policy = perturbed(wb.Policy(name, device="cpu", lora_layers=0.5, **options))
    assert is_hand_written(policy.base.model)
    assert policy.support.tree == (packing == "auto"), policy.support.reason
    assert (policy.support.cache is TreeCache) == (packing == "auto")

    env = Uneven(words=2)
    env.max_turns = 2
    with counting(policy.model) as sizes:
        rollouts = wb.rollout(policy, env, 2, 2, sampling=wb.Sampling(max_new_tokens=8, stop="e"))
    assert sum(sizes) < 2 * row_tokens(rollouts)  # with no cache, every token would run its whole prompt
    found, tokens = likelihood_gradient(policy, rollouts)
    assert CONTEXT < tokens <= LIMIT * row_tokens(rollouts)

    policy.save(tmp_path / "adapter")
    plain = wb.Policy(name, adapter=tmp_path / "adapter", backend="transformers", dtype="float32", packing="rows")
    assert not is_hand_written(plain.base.model)
    logprobs, expected = one_call_at_a_time(plain.trainable().model, rollouts)
    assert sampled_logprobs(rollouts) == pytest.approx(logprobs, abs=tolerance)
    assert flat(policy.logprobs(rollouts)) == pytest.approx(logprobs, abs=tolerance)
    assert (found - expected).norm() < tolerance * expected.norm()
