"""Runs unsloth's GPU code on the CPU: its loader, hand-written forward passes, fused LoRA and Triton kernels.

Call `start` before anything imports unsloth, transformers or triton. The kernels run in Triton's interpreter. Only what
asks the device about itself, or allocates memory on it, is replaced.
"""

import functools
import os
import sys
from contextlib import nullcontext

import torch


def start():
    os.environ |= {"UNSLOTH_ALLOW_CPU": "1", "TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
    from unsloth import FastLanguageModel
    from unsloth.models import _utils, llama

    torch.cuda.get_device_capability = lambda device=None: (8, 0)
    for name, module in list(sys.modules.items()):
        if name.startswith("unsloth.") and "torch_gpu_device" in vars(module):
            module.torch_gpu_device = lambda device: nullcontext()
    llama.get_device_stats = lambda: ("CPU. ", "", 0)
    llama.get_current_device = lambda: "cpu"
    llama.DEVICE_COUNT = 1
    torch.cuda.current_device = lambda: 0
    _utils.patch_unsloth_smart_gradient_checkpointing = lambda dtype: None  # it offloads to pinned memory
    FastLanguageModel.from_pretrained = functools.partial(FastLanguageModel.from_pretrained, device_map="cpu")

    def build_tables(rope, device_index):
        """unsloth keeps rotary tables for each GPU, by its index."""
        if rope.multi_gpu_cos_cached[0] is None or len(rope.multi_gpu_cos_cached[0]) < rope.current_rope_size:
            rope._set_cos_sin_cache(rope.current_rope_size, torch.device("cpu", 0), rope._rope_cache_dtype)
        return 0

    llama._PerDeviceRopeCache._ensure_rope_cache = build_tables
