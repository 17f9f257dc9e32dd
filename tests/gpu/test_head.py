"""The GPU head gives the plain head's numbers, with no float32 matrix and no waiting for each chunk."""

import shutil
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from helpers import Chat, gradient, offline_tiny, perturbed
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import agentrl_wb as wb
from agentrl_wb.models.gpu import head as gpu_head
from agentrl_wb.models.gpu.head import GpuHead
from agentrl_wb.models.local.head import Head

VOCABULARY = 1000
WIDTH = 64
POSITIONS = 24
ALLOWED = [None, (3, 5, 9), None, (5, 700), None, None] * 4
TARGETS = [17, 9, 999, 5, 0, 400] * 4
TEMPERATURES = [0.5, 1.0, 1.3] * 8
UNIFORMS = torch.linspace(0.01, 0.99, POSITIONS).tolist()
CAPPED = SimpleNamespace(final_logit_softcapping=3.0, logit_scale=0.7)
GRADIENT_ERROR = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def heads_and_states(device, dtype=torch.float16, config=None, rows_in_a_chunk=5):
    if device == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("This card has no bfloat16.")
    torch.manual_seed(0)
    layer = torch.nn.Linear(WIDTH, VOCABULARY, bias=config is not None).requires_grad_(False).to(device, dtype)
    fast = GpuHead(layer, config)
    fast.chunk_logits = rows_in_a_chunk * VOCABULARY
    hidden = (4 * torch.randn(POSITIONS, WIDTH)).to(device, dtype)
    return fast, Head(layer, config), hidden.float().requires_grad_()


def row_errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("config", [None, CAPPED])
@pytest.mark.parametrize("dtype", GRADIENT_ERROR)
def test_scores_and_both_gradients_are_the_plain_heads(device, dtype, config):
    fast, plain, hidden = heads_and_states(device, dtype, config)
    results = [head.score(hidden, ALLOWED, TEMPERATURES, TARGETS) for head in (fast, plain)]
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        grads = [torch.autograd.grad(scores.sum(), hidden, retain_graph=True)[0] for scores in (actual, expected)]
        assert row_errors(grads[0].flatten()[None], grads[1].flatten()[None]) < GRADIENT_ERROR[dtype]
    assert fast.uses_tensor_cores == (device == "cuda" and dtype != torch.float32)


@pytest.mark.parametrize("loss_scale", [2.0**-24, 1.0, 2.0**24])
def test_float16_gradients_hold_at_any_loss_scale(device, loss_scale):
    fast, plain, hidden = heads_and_states(device)
    teacher = hidden.detach().flip(0)

    def gradients(head):
        logp, entropy = head.score(hidden, [None] * POSITIONS, TEMPERATURES, TARGETS)
        _, student = head.top(teacher, hidden, [None] * POSITIONS, TEMPERATURES, k=4)
        losses = (logp, entropy, student[:, 0])
        return torch.cat([torch.autograd.grad(loss_scale * x.sum(), hidden, retain_graph=True)[0] for x in losses])

    assert row_errors(gradients(fast), gradients(plain)).max() < GRADIENT_ERROR[torch.float16]


def test_top_is_the_plain_heads(device):
    fast, plain, hidden = heads_and_states(device, config=CAPPED)
    arguments = (hidden.detach().flip(0), hidden, ALLOWED, TEMPERATURES, 4)
    for actual, expected in zip(fast.top(*arguments), plain.top(*arguments), strict=True):
        torch.testing.assert_close(actual.exp(), expected.exp(), atol=1e-4, rtol=0)


def test_each_draw_is_where_its_uniform_number_falls(device):
    fast, plain, hidden = heads_and_states(device)
    temperatures = [0.0, 0.0, *TEMPERATURES[2:]]
    for row, (token, logprob, entropy) in enumerate(fast.sample(hidden, ALLOWED, temperatures, UNIFORMS)):
        temperature = torch.tensor([temperatures[row] or 1.0], device=device)
        (logp,), column_ids = plain.distribution(hidden[row, None].detach(), [ALLOWED[row]], temperature)
        column = column_ids.tolist().index(token)
        probs = logp.exp()
        assert (logprob, entropy) == pytest.approx((logp[column].item(), -(probs * logp).sum().item()), abs=1e-4)
        if temperatures[row] == 0:
            assert logp[column] > logp.max() - 1e-4
        else:
            assert probs[:column].sum() - 1e-4 < UNIFORMS[row] < probs[: column + 1].sum() + 1e-4


def test_the_extreme_uniform_numbers_draw_allowed_ids(device):
    fast, _, hidden = heads_and_states(device)
    draws = fast.sample(hidden[:3] / 100, [(5, 6), (5, 6), (4, 7)], [1.0] * 3, uniforms=[0.0, 1 - 1e-12, 0.0])
    assert [token for token, _, _ in draws] == [5, 6, 4]


def test_nan_logits_are_an_error(device):
    fast, _, hidden = heads_and_states(device)
    with pytest.raises(wb.WorkbenchError, match="NaN logits"):
        fast.sample(hidden * torch.nan, ALLOWED, TEMPERATURES, UNIFORMS)


class Operations(TorchDispatchMode):
    """Notes each operation that reads a value from the device, and the size of the largest float32 tensor."""

    READS = ("_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal", "_unique2")

    def __init__(self):
        super().__init__()
        self.waits = []
        self.largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation.overloadpacket.__name__ in self.READS:
            self.waits.append(operation)
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.largest = max(self.largest, result.numel())
        return result


class BlockingUploads(TorchFunctionMode):
    """Notes the calls that would copy a list to a GPU and wait. On a CPU, they dispatch no operation."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        indexes = function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
        if function in (torch.tensor, torch.Tensor.new_tensor) or (indexes and isinstance(args[1], list)):
            self.waits.append(function)
        return function(*args, **kwargs or {})


@contextmanager
def watching():
    """Gives the `Operations` of the block. On CUDA, any synchronisation but that of `tolist` raises an error."""
    operations = Operations()
    tolist = torch.Tensor.tolist

    def forbid_waiting(forbidden):
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("error" if forbidden else "default")

    def counted_tolist(tensor):
        operations.waits.append("tolist")
        forbid_waiting(False)
        with torch._C.DisableTorchFunction():  # or a mode would call this function again
            values = tolist(tensor)
        forbid_waiting(True)
        return values

    forbid_waiting(True)
    try:
        with patch.object(torch.Tensor, "tolist", counted_tolist), BlockingUploads(operations.waits), operations:
            yield operations
    finally:
        forbid_waiting(False)


@pytest.mark.parametrize("rows_in_a_chunk", [1, 8])
def test_a_call_waits_at_most_once_and_makes_no_float32_matrix(device, rows_in_a_chunk):
    fast, _, hidden = heads_and_states(device, config=CAPPED, rows_in_a_chunk=rows_in_a_chunk)
    with watching() as scoring:
        logp, entropy = fast.score(hidden, ALLOWED, TEMPERATURES, TARGETS)
    with watching() as backward:
        (logp + entropy).sum().backward()
    with watching() as distilling:
        fast.top(hidden.detach(), hidden, ALLOWED, TEMPERATURES, k=4)[1].sum().backward()
    with watching() as sampling:
        fast.sample(hidden, ALLOWED, TEMPERATURES, UNIFORMS)

    watched = (scoring, backward, distilling, sampling)
    assert [operations.waits for operations in watched] == [[], ["tolist"], [], ["tolist"]]
    assert max(operations.largest for operations in watched) <= VOCABULARY * WIDTH / 8


def test_the_watch_notices_each_kind_of_wait():
    values = torch.zeros(3)
    with watching() as operations:
        bool(values.any())
        values.sum().item()
        values[[0, 1]].tolist()
        torch.tensor([1])
    assert len(operations.waits) == 5


def test_logits_are_made_again_only_where_the_entropy_has_a_gradient(device):
    fast, _, hidden = heads_and_states(device, rows_in_a_chunk=POSITIONS)
    logp, entropy = fast.score(hidden, ALLOWED, TEMPERATURES, TARGETS)
    is_choice = torch.tensor([ids is not None for ids in ALLOWED], device=device)
    with patch.object(fast, "logits", wraps=fast.logits) as logits:
        (logp + entropy * is_choice).sum().backward()
    assert [call.args[1] for call in logits.call_args_list] == [[ids for ids in ALLOWED if ids]]


def test_a_product_that_fails_is_made_in_float32_with_one_line(device, monkeypatch, caplog):
    def older_torch(left, right):
        raise TypeError("mm() got an unexpected keyword argument 'out_dtype'")

    monkeypatch.setattr(gpu_head, "_on_tensor_cores", older_torch)
    fast, plain, hidden = heads_and_states(device)
    fast.uses_tensor_cores = True
    arguments = (hidden, ALLOWED, TEMPERATURES, TARGETS)
    torch.testing.assert_close(fast.score(*arguments), plain.score(*arguments), atol=1e-4, rtol=0)
    (record,) = caplog.records
    assert "multiplies in float32" in record.getMessage() and "out_dtype" in record.getMessage()


def new_policy(architecture, device, folder, **options):
    shutil.copytree(offline_tiny(architecture), folder / "model")
    return wb.Policy(folder / "model", device=device, backend="transformers", sampler="local", **options)


def test_a_model_in_plain_rows_samples_trains_and_distils_with_it(device, tmp_path):
    policy = perturbed(new_policy("bloom", device, tmp_path, dtype="float32"))
    assert not policy.support.tree and isinstance(policy.engine.head, GpuHead)

    class Distilled(wb.losses.Likelihood):
        def per_token(self, tokens):
            teacher, student = tokens.top(tokens.reference, k=4)
            return super().per_token(tokens) - (teacher.exp() * student).sum(-1)

    with patch.object(Head, "logits", side_effect=AssertionError("The plain head was used.")):
        rollouts = wb.rollout(policy, Chat(turns=1), 1, 2, sampling=wb.Sampling(max_new_tokens=3))
        assert gradient(policy, rollouts, [Distilled()]).norm() > 0


@pytest.mark.parametrize("fault", ["gradient is off", "draws the wrong tokens"])
def test_the_check_rejects_a_wrong_head(device, tmp_path, monkeypatch, caplog, fault):
    draw = gpu_head._draw
    if fault == "gradient is off":
        monkeypatch.setattr(gpu_head, "_entropy_gradient", lambda head, chunk, states, grad: torch.zeros_like(states))
    else:
        monkeypatch.setattr(
            gpu_head, "_draw", lambda logp, ids, uniforms, greedy: draw(logp, ids, uniforms / 2, greedy)
        )
    policy = new_policy("llama", device, tmp_path, dtype="float32")
    assert policy.engine.head is policy.base.head
    (line,) = [record.getMessage() for record in caplog.records if "GPU head" in record.getMessage()]
    assert fault in line
