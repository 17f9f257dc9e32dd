"""The least time that a step could take: its weight products alone, at the machine's best rate for them."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor
from workloads import LORA_LAYERS

import agentrl_wb as wb
from agentrl_wb.models.fused_cpu.packing import packed, unpacked
from agentrl_wb.models.local.forward import blocks_of
from agentrl_wb.models.local.scores import decisions
from agentrl_wb.models.local.tree import TokenTree

ROWS = 1024


def multiplications(policy: wb.Policy, rollouts: wb.Rollouts) -> int:
    """Each distinct token goes once through all blocks, and once back through the adapted ones.

    Each token of free text also goes through the head, and back. Attention, the adapter and choices count as free.
    """
    tree = TokenTree()
    free_tokens = 0
    for episode in rollouts.episodes:
        for call in episode.calls:
            decided = decisions(call, policy.codec)
            if decided:
                tree.add(call.prompt_ids + call.token_ids[: max(decided)])
            if not call.choices:
                free_tokens += len(decided)

    blocks = blocks_of(policy.base.model)
    in_a_block = sum(weight.numel() for weight in blocks[0].parameters() if weight.ndim == 2)
    block_passes = len(blocks) + math.ceil(LORA_LAYERS * len(blocks))
    in_the_head = policy.base.head.layer.weight.numel()
    return len(tree) * block_passes * in_a_block + 2 * free_tokens * in_the_head


def _seconds(product: Callable[[Tensor], Tensor], x: Tensor) -> float:
    start = time.perf_counter()
    product(x)[0, 0].item()  # a GPU has finished once it gives a number
    return time.perf_counter() - start


def multiplications_per_second(policy: wb.Policy) -> float:
    """The best of ten products with a block's largest matrix, by torch's plain kernel or its packed one."""
    largest = max(blocks_of(policy.base.model)[0].parameters(), key=torch.numel)
    matrix = largest.data.T.clone()
    x = torch.randn(ROWS, len(matrix)).to(matrix)
    products = [unpacked(matrix), packed(matrix)] if matrix.is_cpu else [unpacked(matrix)]
    quickest = min(_seconds(product, x) for product in products for _ in range(10))
    return ROWS * matrix.numel() / quickest
