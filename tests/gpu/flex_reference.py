"""What stands in for FlexAttention's kernels on a CPU, where torch has no backward kernel.

torch's uncompiled operator would not do, since it ignores the block tables. This one reads them as the kernels do.
"""

import torch

from agentrl_wb.models.gpu.block_tables import BLOCK


def listed_pairs(counts, columns):
    """The pairs of nodes in the blocks that two tables list."""
    blocks = torch.zeros(columns.shape[2:], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0].tolist()):
        blocks[row, columns[0, 0, row, :count].cpu()] = True
    return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


def visible_pairs(mask, by_key=False):
    """The `[queries, keys]` that a kernel visits: all of a full block, and of a partial one what the mask allows."""
    nodes = torch.arange(mask.shape[-1], device=mask.kv_indices.device)
    allowed = mask.mask_mod(0, 0, nodes[:, None], nodes).cpu()
    if by_key:
        partial = listed_pairs(mask.q_num_blocks, mask.q_indices).T
        full = listed_pairs(mask.full_q_num_blocks, mask.full_q_indices).T
    else:
        partial = listed_pairs(mask.kv_num_blocks, mask.kv_indices)
        full = listed_pairs(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (partial & full).any(), "A kernel would count a block twice."
    return full | (partial & allowed)


class _Attention(torch.autograd.Function):
    """Inputs are `[1, heads, nodes, width]`. The gradients of keys and values follow the tables that go key by key."""

    @staticmethod
    def forward(ctx, query, key, value, mask, scale):
        scores = scale * query @ key.mT
        normaliser = scores.masked_fill(~visible_pairs(mask), -torch.inf).logsumexp(-1, keepdim=True)
        attended = torch.where(visible_pairs(mask), (scores - normaliser).exp(), 0) @ value
        ctx.save_for_backward(query, key, value, attended, normaliser)
        ctx.mask = mask
        ctx.scale = scale
        return attended

    @staticmethod
    def backward(ctx, grad):
        query, key, value, attended, normaliser = ctx.saved_tensors
        weights = (ctx.scale * query @ key.mT - normaliser).exp()
        grad_weights = ctx.scale * (grad @ value.mT - (grad * attended).sum(-1, keepdim=True))
        by_query = torch.where(visible_pairs(ctx.mask), weights, 0)
        by_key = torch.where(visible_pairs(ctx.mask, by_key=True), weights, 0)
        return (by_query * grad_weights) @ key, (by_key * grad_weights).mT @ query, by_key.mT @ grad, None, None


def reference_kernel(query, key, value, mask, scale):
    """As `flex_kernel`."""
    heads = query.shape[1]
    inputs = [x.repeat_interleave(heads // x.shape[1], 1).float() for x in (query, key, value)]
    attended = _Attention.apply(*inputs, mask, scale or query.shape[-1] ** -0.5)
    return attended.to(query.dtype)
