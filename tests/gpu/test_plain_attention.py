"""Plain forward passes on a GPU stay out of cuDNN's attention, and out of the kernel that keeps all its scores."""

import pytest
import torch
from helpers import Chat, gradient, offline_tiny, perturbed

import agentrl_wb as wb
from agentrl_wb.models.gpu import plain_attention


@pytest.fixture
def plain_step(device, monkeypatch):
    """Takes a gradient on one row, with checkpointing. It also gives the state at each call of torch's attention."""
    torch.backends.cuda.enable_cudnn_sdp(True)
    options = {"packing": "rows", "gradient_checkpointing": True, "backend": "transformers", "sampler": "local"}
    policy = perturbed(wb.Policy(offline_tiny("llama"), device=device, dtype="float32", **options))
    rollouts = wb.rollout(policy, Chat(turns=1), 1, 1, sampling=wb.Sampling(max_new_tokens=1))
    attention = torch.nn.functional.scaled_dot_product_attention

    def step():
        calls = []

        def watched_attention(query, key, value, **keywords):
            calls.append({"cudnn": torch.backends.cuda.cudnn_sdp_enabled(), "key_heads": key.shape[1]})
            return attention(query, key, value, **keywords)

        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched_attention)
        return gradient(policy, rollouts), calls

    return step


def test_cudnn_attention_is_off_in_recomputation_too(plain_step):
    _, calls = plain_step()
    assert [call["cudnn"] for call in calls] == [False] * 4  # two blocks, twice each


def test_key_heads_are_repeated_where_there_is_no_flash_kernel(plain_step, monkeypatch):
    monkeypatch.setattr(plain_attention, "_has_flash_kernel", lambda query: True)
    shared_gradient, shared_calls = plain_step()
    monkeypatch.setattr(plain_attention, "_has_flash_kernel", lambda query: False)
    repeated_gradient, repeated_calls = plain_step()

    assert [call["key_heads"] for call in shared_calls + repeated_calls] == [2] * 4 + [4] * 4
    assert (repeated_gradient - shared_gradient).norm() < 1e-4 * shared_gradient.norm()
