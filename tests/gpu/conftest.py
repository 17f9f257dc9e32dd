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


@pytest.fixture
def fallbacks(device, caplog):
    """A function that gives the engines' warnings so far. A CPU or a T4 is not expected to have FlexAttention."""
    from agentrl_wb.models.gpu.flex import device_obstacle

    obstacle = device_obstacle(torch.device(device))
    harmless = ["No learning signal", "of the replies were cut"]  # the models are random
    if obstacle:
        harmless.append(obstacle)

    def so_far():
        warnings = [record.getMessage() for record in caplog.records if record.name == "agentrl_wb"]
        return [warning for warning in warnings if not any(words in warning for words in harmless)]

    return so_far
