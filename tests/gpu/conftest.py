"""The tests of the GPU paths. They need no network, and only the packages that a bare CUDA machine has."""

import pytest
import torch


@pytest.fixture(scope="module")
def device():
    """CUDA if there is a GPU. Otherwise the CPU, which takes the GPU paths until the end of the test file."""
    if torch.cuda.is_available():
        yield "cuda"
        return
    from agentrl_wb.models.gpu.devices import GPU_PATHS_ON

    GPU_PATHS_ON.add("cpu")
    yield "cpu"
    GPU_PATHS_ON.discard("cpu")
