"""Milliseconds for one token of 32 replies on a CPU: the fused engine beside transformers under torch.compile.

The compiled model has every advantage: no adapter, a static cache, frozen and packed weights, and no draw.
It needs a C++ compiler, and takes some minutes.
"""

import random
import time
from collections.abc import Callable
from statistics import median

import torch
import transformers

import agentrl_wb as wb
from agentrl_wb.models.fused_cpu.cache import FusedCache
from agentrl_wb.models.fused_cpu.head import FusedHead
from agentrl_wb.models.fused_cpu.stack import FusedDecoder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 32
CONTEXT = 80
TOKENS = 24


def stock_step(prompts: list[list[int]], dtype: str, compiled: bool) -> Callable[[], object]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    cache = transformers.StaticCache(model.config, max_cache_len=CONTEXT + TOKENS)
    model(torch.tensor(prompts), past_key_values=cache, logits_to_keep=1)
    forward = torch.compile(model.forward, options={"freezing": True}) if compiled else model.forward
    ids = torch.ones(ROWS, 1, dtype=torch.long)
    return lambda: forward(ids, past_key_values=cache)


def fused_step(prompts: list[list[int]], dtype: str) -> Callable[[], object]:
    policy = wb.Policy(MODEL, dtype=dtype, device="cpu").trainable()
    cache = FusedCache(FusedDecoder(policy.model), policy.pass_tokens)
    head = FusedHead(policy.base.head)
    sequences = [list(ids) for ids in prompts]
    cache.last_states(sequences)

    def step() -> None:
        for ids in sequences:
            ids.append(1)
        head.sample(cache.last_states(sequences), [None] * ROWS, [1.0] * ROWS, [0.5] * ROWS)

    return step


@torch.no_grad()
def main() -> None:
    dtype = wb.Policy(MODEL, device="cpu").dtype
    draws = random.Random(0)
    prompts = [draws.choices(range(100, 10_000), k=CONTEXT) for _ in range(ROWS)]
    steps = {
        "transformers": stock_step(prompts, dtype, compiled=False),
        "transformers, compiled": stock_step(prompts, dtype, compiled=True),
        "the fused engine": fused_step(prompts, dtype),
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(TOKENS):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"{name}: {1000 * median(times):.0f} ms in {dtype}; the first token took {times[0]:.1f} s")


if __name__ == "__main__":
    main()
