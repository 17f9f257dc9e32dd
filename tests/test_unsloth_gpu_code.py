"""unsloth's GPU code, run on the CPU: its loader, hand-written forward passes, fused LoRA and Triton kernels.

The kernels run in Triton's interpreter, which is slow. Only code that asks the device about itself, or allocates memory
on it, is replaced. unsloth chooses its back end when it is imported, so `make test-backends` gives this file a process.
"""

import functools
import importlib.util
import inspect
import os
import sys
from collections import Counter
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch
from counting import LIMIT, Uneven, counting, likelihood_gradient, one_call_at_a_time, row_tokens
from helpers import flat, is_checkpointing, perturbed, sampled_logprobs, tiny_model
from machines import CARD_24, H100, T4

import agentrl_wb as wb
from agentrl_wb.models.local.forward import blocks_of, mode, row_states
from agentrl_wb.models.local.hand_written import is_hand_written
from agentrl_wb.models.local.tree_cache import TreeCache
from agentrl_wb.models.weights import backends, with_unsloth
from agentrl_wb.models.weights.adapters import enable_checkpointing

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


def test_checkpointing_spares_frozen_blocks_and_outlives_another_policy(tmp_path, monkeypatch):
    from unsloth.models import _utils
    from unsloth_zoo import training_utils

    monkeypatch.chdir(tmp_path)
    switched_off = []
    for module in (_utils, training_utils):
        monkeypatch.setattr(module, "unpatch_unsloth_smart_gradient_checkpointing", lambda: switched_off.append(True))
    name = tiny_model("llama", num_hidden_layers=3)
    options = {"device": "cpu", "dtype": "float32", "backend": "unsloth", "packing": "rows", "lora_layers": 0.6}
    policy = perturbed(wb.Policy(name, **options))
    assert not switched_off and not is_checkpointing(policy.model)

    def backward():
        """How often each block's first norm ran with gradients flowing in, and the adapter's gradient."""
        counts.clear()
        policy.model.zero_grad()
        with mode(policy.model, training=True):
            row_states(policy.model, [[5, 6, 7]], [(0, 2)])[0, 0].backward()
        return dict(counts), [weight.grad for weight in policy.model.parameters() if weight.requires_grad]

    counts = Counter()
    for number, block in enumerate(blocks_of(policy.model)):
        block.mlp.register_forward_hook(
            lambda mlp, inputs, output, n=number: counts.update([(n, output.requires_grad)])
        )
    plain_counts, plain = backward()
    enable_checkpointing(policy.base, policy.model)
    checkpointed_counts, checkpointed = backward()
    assert plain_counts == {(0, False): 1, (1, True): 1, (2, True): 1}
    assert checkpointed_counts == plain_counts | {(1, False): 1, (2, False): 1}
    torch.testing.assert_close(checkpointed, plain)


def test_our_lists_of_model_types_are_unsloths():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from unsloth.models.loader import FORCE_FLOAT32
    from unsloth.models.vision import VLLM_SUPPORTED_VLM

    def is_forced(model_type):
        return any(entry == model_type.replace("_", "") or entry in f"{model_type}," for entry in FORCE_FLOAT32)

    assert all(backends.refuses_float16("unsloth", entry.rstrip(",")) for entry in FORCE_FLOAT32)
    assert all(is_forced(name) for name in CONFIG_MAPPING_NAMES if backends.refuses_float16("unsloth", name))
    assert set(backends.SHARED_VISION_MODELS) == {name for name in VLLM_SUPPORTED_VLM if not name.endswith("_text")}


class Started(BaseException):
    """Ends a load at the point where vLLM would start."""


def engine_arguments(dtype, max_model_len, gpu_memory_utilization, enable_sleep_mode, cpu_offload_gb):
    """A few of vLLM's. unsloth passes on only those that it finds in this signature."""


@pytest.fixture
def colocate(monkeypatch, tmp_path):
    """Loads through unsloth on a pretend card, and gives what reached `load_vllm` and what that would give vLLM."""
    from unsloth.models import llama, loader
    from unsloth_zoo import vllm_utils

    monkeypatch.chdir(tmp_path)
    name = tiny_model("qwen3")
    load_vllm = vllm_utils.load_vllm
    find_spec = importlib.util.find_spec

    def up_to_the_engine(**arguments):
        raise Started(arguments, load_vllm(**arguments, return_args=True))

    up_to_the_engine.__signature__ = inspect.signature(load_vllm)
    monkeypatch.setenv("UNSLOTH_VLLM_STANDBY", "1")
    monkeypatch.setitem(sys.modules, "vllm", MagicMock(EngineArgs=engine_arguments))
    monkeypatch.setitem(sys.modules, "vllm.config", MagicMock())
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *args: name == "vllm" or find_spec(name, *args))
    monkeypatch.setattr(vllm_utils, "load_vllm", up_to_the_engine)
    monkeypatch.setattr(vllm_utils, "vllm_version", "0.33.0", raising=False)
    for patcher in ("patch_vllm_compute_dtype", "unpatch_vllm_compute_dtype"):  # these edit vLLM itself
        monkeypatch.setattr(vllm_utils, patcher, lambda setting: None)
    monkeypatch.setattr(loader, "fast_inference_setup", lambda name, config: (True, name))
    monkeypatch.setattr(llama, "is_vLLM_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "pretend")

    def load(machine, dtype, **options):
        monkeypatch.setenv("UNSLOTH_VLLM_STANDBY_UTIL_OVERRIDE", str(int("gpu_memory_utilization" in options)))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: machine.capability)
        monkeypatch.setattr(vllm_utils, "get_mem_info", lambda: (machine.free(), machine.memory))
        monkeypatch.setattr(llama, "is_bfloat16_supported", lambda: machine.capability >= (8, 0))  # fixed at import
        with pytest.raises(Started) as started:
            with_unsloth.load_with_unsloth(
                name, backends.Placement("cuda", dtype, "unsloth", colocated=True), 512, options
            )
        return started.value.args

    return load


@pytest.mark.parametrize("machine", [T4, CARD_24, H100])
def test_vllm_is_started_with_the_dtype_and_the_share_that_we_plan_for(colocate, monkeypatch, machine):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: machine.capability)
    dtype = backends.pick_dtype("auto", "cuda")
    _, engine = colocate(machine, dtype)
    assert engine["dtype"] == getattr(torch, dtype) and engine["enable_sleep_mode"]
    granted = engine["gpu_memory_utilization"] * machine.memory / machine.free()
    assert granted == pytest.approx(with_unsloth.standby_share(machine.memory), abs=0.01)


def test_the_dtypes_that_we_refuse_are_refused_or_changed_by_unsloth(colocate):
    with pytest.raises(wb.UsageError, match=r"NotImplementedError: .* dtype = torch\.float32"):
        colocate(H100, "float32")
    _, engine = colocate(T4, "bfloat16")
    assert engine["dtype"] == torch.float16


def test_the_engine_options_that_we_allow_reach_vllm_and_others_would_not(colocate):
    options = {"compilation_config": 0, "conservativeness": 0.5, "disable_log_stats": False, "enforce_eager": True}
    options |= {"enable_prefix_caching": False, "float8_kv_cache": True, "gpu_memory_utilization": 0.4}
    options |= {
        "max_logprobs": 3,
        "max_lora_rank": 32,
        "max_loras": 2,
        "max_num_batched_tokens": 640,
        "max_num_seqs": 7,
    }
    assert {*options, "max_model_len"} == set(with_unsloth.ENGINE_OPTIONS)
    reached, engine = colocate(H100, "bfloat16", cpu_offload_gb=1, **options)
    assert reached.items() >= options.items() and engine["max_model_len"] == 512
    assert "cpu_offload_gb" not in reached | engine
