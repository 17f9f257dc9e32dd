"""The triton kernel of static decoding, against its definition in torch. Without a GPU, triton interprets it."""

import importlib.util
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from agentrl_wb.models.gpu import slot_attention
from agentrl_wb.models.gpu.slot_attention import Pool, SlotTables, attend_in_torch, attend_in_triton

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton")


@needs_triton
@pytest.mark.skipif(not (torch.cuda.is_available() or INTERPRETED), reason="needs CUDA, or TRITON_INTERPRET=1")
@pytest.mark.parametrize(
    ("dtype", "heads", "group", "width", "window"),
    [
        (torch.float32, 2, 2, 8, 2**30),
        (torch.float32, 1, 7, 96, 70),
        (torch.float16, 2, 4, 128, 2**30),
        (torch.float16, 3, 1, 64, 1),
        (torch.bfloat16, 2, 4, 128, 2**30),
    ],
)
def test_the_kernel_attends_and_stores_as_torch_does(device, dtype, heads, group, width, window):
    if dtype == torch.bfloat16 and (INTERPRETED or torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip("needs a GPU with bfloat16")
    torch.manual_seed(0)
    lengths = torch.tensor([150, 0, 1, 65, 66], device=device)
    prompt = torch.randperm(200)
    by_row = [
        torch.cat([prompt[: max(length - 1, 0)], torch.tensor([200 + row])]) for row, length in enumerate(lengths)
    ]
    starts = torch.tensor([0, *map(len, by_row[:-1])], device=device).cumsum(0)
    qkv = torch.randn(len(lengths), heads * (group + 2), width, device=device, dtype=dtype)
    queries, keys, values = qkv.split([heads * group, heads, heads], dim=1)
    before = torch.randn(4, 205, heads, width, device=device, dtype=dtype)
    tables = SlotTables(Pool(layers=2, heads=heads, width=width, like=qkv), starts, lengths)

    results = []
    for attention in (attend_in_torch, attend_in_triton):
        slots = [tensor.clone() for tensor in before]
        with tables.pool.pointing_at(torch.cat(by_row), slots):
            output = attention(queries, keys, values, tables, 1, window)
        assert output.isfinite().all()
        results.append((output[lengths > 0], torch.stack(slots)))

    (expected, expected_slots), (output, slots) = results
    torch.testing.assert_close(output, expected, rtol=0, atol=max(4 * torch.finfo(dtype).eps, 1e-5))
    assert torch.equal(slots, expected_slots) and not torch.equal(slots, before)


@needs_triton
@pytest.mark.program
@pytest.mark.skipif(torch.cuda.is_available() or INTERPRETED, reason="the kernel runs in this process")
def test_the_kernel_passes_in_the_interpreter():
    if Version(version("numpy")) >= Version("2.4"):
        pytest.importorskip("triton", minversion="3.9")  # the interpreter of 3.6 cannot loop with such a numpy
    test = f"{__file__}::test_the_kernel_attends_and_stores_as_torch_does"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment, capture_output=True, text=True)
    if "only 0-dimensional arrays can be converted" in done.stdout:
        pytest.skip("The interpreter of triton 3.6 cannot run a loop with numpy 2.5.")
    assert "4 passed" in done.stdout and done.returncode == 0, done.stdout


@needs_triton
@pytest.mark.program
@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    ("capability", "dtype", "shared_memory"),
    [(75, torch.float16, 64), (75, torch.float32, 64), (89, torch.bfloat16, 99), (90, torch.bfloat16, 227)],
)
def test_the_kernel_compiles_for_each_card_and_fits_its_shared_memory(capability, dtype, shared_memory):
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = slot_attention.jitted_kernel()
    keys = torch.empty(1, 8, 128, dtype=dtype)
    constants = slot_attention.kernel_constants(torch.empty(1, 32, 128), keys, capability // 10)
    pointer = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}[dtype]
    types = [pointer] * 4 + ["i32"] * 3 + ["*i64"] * 3 + ["i32"] * 2 + ["constexpr"] * len(constants)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(10)}
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"] and compiled.metadata.shared <= shared_memory * 1024


def test_slots_of_another_layout_are_refused_before_the_kernel_sees_their_address():
    pool = Pool(layers=1, heads=2, width=8, like=torch.empty(0))
    for slots in (torch.empty(4, 2, 8).half(), torch.empty(4, 2, 16), torch.empty(2, 4, 8).transpose(0, 1)):
        with pytest.raises(ValueError, match="the cache's slots"), pool.pointing_at(torch.arange(4), [slots, slots]):
            pass
