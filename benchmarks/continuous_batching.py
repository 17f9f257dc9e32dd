"""Why static decoding is not built on transformers' continuous batching: the two side by side, without flash-attn.

By default the model has Qwen3-4B's 36 blocks and a tiny width, so the counts are that model's and the times are mostly
those of launching operators. On a CPU, static decoding has no graph and attends row by row, so it is slow there.
An operator is any of torch's that does more than view or allocate a tensor.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import agentrl_wb as wb
from agentrl_wb.core.sampler import Request
from agentrl_wb.models.gpu import decode_blocks
from agentrl_wb.models.gpu.decode_step import Decoder
from agentrl_wb.models.gpu.devices import GPU_PATHS_ON
from agentrl_wb.models.gpu.graphs import unfused
from agentrl_wb.models.tiny import tiny_model
from agentrl_wb.models.weights.adapters import randomise
from agentrl_wb.run_folder.shipped import POCKET

ASK = wb.Ask("The key is on the desk. " * 12)


class Operators(TorchDispatchMode):
    """Counts operators, and the numbers that are gathered from a cache of keys or values."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.gathered = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if not operator.is_view and "empty" not in name and name != "_unsafe_view":
            self.count += 1
        if name in ("index_select", "index") and result.dim() >= 3 and len(result) > 1:
            self.gathered += result.numel()
        return result

    def as_one(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, counted as the one call that it is on a GPU."""

        def call(*args: Any, **kwargs: Any) -> Any:
            count = self.count
            gathered = self.gathered
            result = function(*args, **kwargs)
            self.count = count + 1
            self.gathered = gathered
            return result

        return call


def ours(policy: wb.Policy, rows: int, tokens: int) -> list[wb.Call]:
    """The replies to `rows` requests. The last one has the seed 0."""
    with policy.session() as answer:
        return answer([Request(ASK, seed, wb.Sampling(max_new_tokens=tokens)) for seed in reversed(range(rows))])


def theirs(policy: wb.Policy, rows: int, tokens: int) -> list[Any]:
    names = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    settings = {"num_blocks": 512, "max_batch_tokens": 512, "seed": 0, "return_logprobs": True}
    settings["page_size" if "page_size" in names else "block_size"] = 32
    if "auto_switch_to_flash" in names:
        settings["auto_switch_to_flash"] = False  # or it fetches a kernel from the Hub
    prompt = policy.codec.prompt(ASK.messages, None, False).ids
    sampling = transformers.GenerationConfig(do_sample=True, top_k=0, max_new_tokens=tokens, eos_token_id=-1)
    model = policy.model.get_base_model()
    outputs = model.generate_batch([prompt] * rows, sampling, transformers.ContinuousBatchingConfig(**settings))
    return list(outputs.values())


def fullest_pass(policy: wb.Policy, generate: Callable[[], object]) -> Operators:
    """The operators of the last forward pass of those that gather most. Hooks count them, in whatever thread."""
    passes: list[Operators] = []

    def before(*_: Any) -> None:
        passes.append(Operators().__enter__())

    model = policy.model.get_base_model()
    with (
        model.register_forward_pre_hook(before),
        model.register_forward_hook(lambda *_: passes[-1].__exit__(None, None, None)),
    ):
        generate()
    return max(reversed(passes), key=lambda operators: operators.gathered)


def static_step(policy: wb.Policy, rows: int, compiled: bool) -> Operators:
    """The operators of a whole step, with its draw. A compiled function counts once, though it may be a few kernels."""
    operators = Operators()
    decoder = Decoder(policy.model, policy.engine.head, operators.as_one if compiled else unfused)
    buffers, _ = decoder._graph(rows)
    operators.count = 0
    with patch.object(decode_blocks, "attend", operators.as_one(decode_blocks.attend)), operators:
        decoder._step(buffers)
    return operators


def milliseconds_per_token(generate: Callable[[int], object], tokens: int) -> float:
    """The time of long replies less that of short ones, which leaves out the prompt and the set-up."""
    seconds = []
    for length in (2, 2, 2 + tokens):  # the first run warms up
        start = time.perf_counter()
        generate(length)
        seconds.append(time.perf_counter() - start)
    return 1000 * (seconds[2] - seconds[1]) / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or a folder")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=32, help="how many are timed")
    options = parser.parse_args()
    rows = options.rows

    GPU_PATHS_ON.add("cpu")
    name = options.model or tiny_model("qwen3", tokenizer_of=POCKET, num_hidden_layers=36, layer_types=None)
    policy = wb.Policy(name, backend="transformers", sampler="local", dtype="float32").trainable()
    randomise(policy.model, 0.01)
    print(f"transformers {transformers.__version__}, {rows} replies to one prompt, on {policy.device}")

    alone, beside = (theirs(policy, count, 8)[-1] for count in (1, 3))
    our_alone, our_beside = (ours(policy, count, 8)[-1] for count in (1, 3))
    batched = fullest_pass(policy, lambda: theirs(policy, rows, 12))
    static = static_step(policy, rows, compiled=False)
    table = {
        "": ("continuous batching", "static decoding"),
        "a reply is the same beside others": (
            alone.generated_tokens == beside.generated_tokens,
            our_alone.token_ids == our_beside.token_ids,
        ),
        "gives entropies": (hasattr(alone, "entropies"), bool(our_alone.entropies)),
        "cached numbers copied for a token": (batched.gathered, static.gathered),
        "operators for a token": (batched.count, static.count),
        "  with the short functions compiled": ("", static_step(policy, rows, compiled=True).count),
        "milliseconds for a token": [
            round(milliseconds_per_token(lambda tokens, way=way: way(policy, rows, tokens), options.tokens), 1)
            for way in (theirs, ours)
        ],
    }
    for label, (first, second) in table.items():
        print(f"{label:38}{first!s:>22}{second!s:>18}")

    policy.engine.decoding = None
    plain = fullest_pass(policy, lambda: ours(policy, rows, 4))
    print(f"Without static decoding, the model's forward pass has {plain.count} operators for a token.")


if __name__ == "__main__":
    main()
