"""The set-up that `Policy` chooses for each machine. Run this file as a script to print the manual's table."""

import json
import re
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import Guess, is_checkpointing, tiny
from machines import CARD_24, GIB, GPU_EXTRA, H100, MAC_16, MAC_32, QWEN3, T4, Machine, config_folder, pretend
from typer.testing import CliRunner

import agentrl_wb as wb
from agentrl_wb.cli import app
from agentrl_wb.models import planning
from agentrl_wb.models.fit import Fit
from agentrl_wb.models.local.forward import blocks_of
from agentrl_wb.models.planning import make_plan
from agentrl_wb.models.plans import Plan, Wanted
from agentrl_wb.models.served import serving, vllm_clients
from agentrl_wb.models.weights import backends, estimate, loading, model_config, with_unsloth
from agentrl_wb.models.weights.backends import Placement
from agentrl_wb.run_folder.shipped import POCKET

MACHINES = {
    "T4": T4,
    "24 GB card": CARD_24,
    "H100": H100,
    "Apple silicon, 16 GB": MAC_16,
    "Apple silicon, 32 GB": MAC_32,
}
MANUAL = Path(__file__).parents[1] / "docs/gpu.md"


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    parent = tmp_path_factory.mktemp("configs")
    return {size: config_folder(parent, size) for size in QWEN3}


@pytest.fixture(autouse=True)
def no_earlier_models(monkeypatch):
    monkeypatch.setattr(loading, "_LOADED", weakref.WeakValueDictionary())
    monkeypatch.setattr(serving, "_RUNNING", {})


def described(plan):
    placement = plan.placement
    words = [placement.dtype]
    if placement.backend == "unsloth":
        words.append("unsloth in 4 bits" if placement.four_bit else "unsloth")
    if plan.sampler == "vllm":
        words.append("vLLM")
    if plan.checkpointing:
        words.append("checkpointing")
    return ", ".join(words)


def cell(name):
    try:
        plan = make_plan(Wanted(name))
    except wb.UsageError as error:
        return "refused; it names `load_in_4bit=True`" if "fit with load_in_4bit=True" in str(error) else "refused"
    fit = Fit(Wanted(name), plan)
    return f"{described(plan)}: {fit.need(plan.checkpointing) / 1e9:.1f} GB" + (
        "" if fit.trains() else ", with a warning"
    )


def table(qwen3):
    lines = ["| Machine | Free | Model | Base package | With the `gpu` extra |", "|---|---|---|---|---|"]
    for title, machine in MACHINES.items():
        for size, name in qwen3.items():
            cells = [title, f"{machine.free() / 1e9:.1f} GB", size]
            for packages in ((), GPU_EXTRA):
                with pytest.MonkeyPatch.context() as patch:
                    pretend(patch, machine, packages)
                    cells.append(cell(name))
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def test_the_configurations_have_qwen3s_published_sizes(qwen3):
    sizes = [estimate.Estimate(name, Placement("cpu", "bfloat16")).weights / 2 for name in qwen3.values()]
    assert sizes == [596_049_920, 4_022_468_096, 8_190_735_360]


def test_the_manuals_table_is_what_the_code_chooses(qwen3):
    assert table(qwen3) in MANUAL.read_text(), "Run tests/test_planning.py, and paste its table into docs/gpu.md."


@pytest.mark.parametrize(
    ("machine", "packages", "size"),
    [(T4, GPU_EXTRA, "8B"), (T4, (), "4B"), (H100, GPU_EXTRA, "4B"), (MAC_32, (), "8B")],
)
def test_doctor_agrees_with_the_table(monkeypatch, qwen3, machine, packages, size):
    pretend(monkeypatch, machine, packages)
    monkeypatch.setattr(with_unsloth, "import_unsloth", lambda placement: None)
    monkeypatch.setattr(wb.Policy, "__init__", lambda *args, **options: sys.exit())
    said = CliRunner().invoke(app, ["doctor", "--model", qwen3[size]]).output
    setup, memory = cell(qwen3[size]).split(": ")
    plain, checkpointed = re.search(r"needs about (.+ GB), or (.+ GB) with", said).groups()
    assert memory.startswith(checkpointed if "checkpointing" in setup else plain)
    assert f", {setup.split(',')[0]}, " in said and ("in 4 bits" in said) == ("in 4 bits" in setup)
    assert ("checkpointing is on" in said) == ("checkpointing" in setup)


@pytest.mark.parametrize(
    ("machine", "packages", "asked", "expected"),
    [
        (H100, ["unsloth"], {}, "bfloat16"),
        (H100, ["vllm"], {}, "bfloat16"),
        (H100, ["unsloth"], {"four_bit": True}, "bfloat16, unsloth in 4 bits"),
        (H100, ["unsloth", "vllm"], {"four_bit": True}, "bfloat16, unsloth in 4 bits"),
        (H100, GPU_EXTRA, {"sampler": "local"}, "bfloat16"),
        (H100, GPU_EXTRA, {"sampler": "http://127.0.0.1:8000"}, "bfloat16, unsloth"),
        (H100, GPU_EXTRA, {"device": "cuda:1"}, "bfloat16"),
        (H100, GPU_EXTRA, {"device": "cpu", "dtype": "float32"}, "float32"),
        (H100, GPU_EXTRA, {"dtype": "float32"}, "float32"),
        (H100, GPU_EXTRA, {"dtype": "float32", "backend": "unsloth"}, "float32, unsloth"),
        (T4, GPU_EXTRA, {"dtype": "bfloat16"}, "bfloat16"),
        (Machine(16 * GIB, (6, 0)), GPU_EXTRA, {}, "float16"),
    ],
)
def test_auto_takes_only_what_can_work(monkeypatch, qwen3, machine, packages, asked, expected):
    pretend(monkeypatch, machine, packages)
    assert described(make_plan(Wanted(qwen3["0.6B"], **asked))) == expected


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, "bfloat16"),
        ({"device": "cuda", "dtype": "float16"}, "float16"),
        ({"sampler": "http://127.0.0.1:8000"}, "bfloat16"),
        ({"sampler": "vllm"}, "bfloat16, vLLM"),
        ({"backend": "unsloth"}, "bfloat16, unsloth"),
    ],
)
def test_the_pocket_model_gets_unsloth_or_vllm_only_by_name(monkeypatch, asked, expected):
    pretend(monkeypatch, H100, GPU_EXTRA)
    assert described(make_plan(Wanted(str(POCKET), **asked))) == expected


def test_several_ranks_do_without_unsloth_and_vllm(monkeypatch, qwen3):
    pretend(monkeypatch, H100, GPU_EXTRA)
    monkeypatch.setattr(backends, "launched", lambda: (0, 2))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    assert described(make_plan(Wanted(qwen3["0.6B"]))) == "bfloat16"


@pytest.mark.parametrize(
    ("machine", "config", "expected"),
    [
        (T4, {"model_type": "gemma3_text", "num_attention_heads": 4}, ("float32", "transformers")),
        (T4, {"model_type": "gemma2", "num_attention_heads": 4}, ("float32", "transformers")),
        (H100, {"model_type": "gemma3_text", "num_attention_heads": 4}, ("bfloat16", "unsloth")),
        (H100, {"model_type": "gemma3n", "vision_config": {}}, ("bfloat16", "transformers")),
        (H100, {"model_type": "gpt2", "n_head": 12}, ("bfloat16", "transformers")),
    ],
)
def test_auto_knows_the_families_that_need_care(monkeypatch, machine, config, expected):
    pretend(monkeypatch, machine, GPU_EXTRA)
    placement, _ = backends.choose("auto", "auto", "auto", "auto", False, config)
    assert (placement.dtype, placement.backend) == expected


@pytest.mark.parametrize(
    ("machine", "model_type", "asked", "message"),
    [
        (H100, "qwen3", {"dtype": "float32", "sampler": "vllm"}, 'float32. Use sampler="local"'),
        (T4, "qwen3", {"dtype": "bfloat16", "backend": "unsloth"}, 'Use dtype="float16"'),
        (T4, "qwen3", {"dtype": "bfloat16", "sampler": "vllm"}, 'Use dtype="float16"'),
        (T4, "gemma2", {"dtype": "float16", "sampler": "vllm"}, "does not run gemma2 in float16"),
        (T4, "qwen3_moe", {"load_in_4bit": True}, "a mixture of dtypes"),
        (H100, "qwen3", {"engine_kwargs": {"kv_cache_dtype": "fp8"}}, "would not pass kv_cache_dtype"),
    ],
)
def test_what_a_library_would_change_is_refused_first(monkeypatch, tmp_path, machine, model_type, asked, message):
    pretend(monkeypatch, machine, GPU_EXTRA)
    with pytest.raises(wb.UsageError, match=message):
        wb.Policy(config_folder(tmp_path, "0.6B", model_type=model_type), **asked)


@pytest.mark.parametrize(
    ("packages", "size", "asked", "remedy"),
    [
        ((), "8B", {}, "load_in_4bit=True. 4 bits need unsloth"),
        (GPU_EXTRA, "8B", {"load_in_4bit": False}, "load_in_4bit=True. If"),
        (GPU_EXTRA, "8B", {"backend": "transformers"}, 'load_in_4bit=True and backend="unsloth"'),
        ((), "4B", {"dtype": "float32"}, 'dtype="float16"'),
        (GPU_EXTRA, "4B", {"backend": "transformers", "sampler": "vllm"}, 'sampler="local"'),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_a_remedy(monkeypatch, qwen3, packages, size, asked, remedy):
    pretend(monkeypatch, T4, packages)
    with pytest.raises(wb.UsageError, match=f"will not fit on cuda.*It would fit with {remedy}"):
        wb.Policy(qwen3[size], **asked)


def test_only_the_configuration_is_downloaded_for_a_refusal(monkeypatch, qwen3):
    def download(name, file):
        fetched.append(file)
        return f"{qwen3['8B']}/{file}"

    fetched = []
    pretend(monkeypatch, T4)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(estimate, "load_config", lambda name: model_config.load_config(qwen3["8B"]))
    monkeypatch.setattr(loading, "_read_base", lambda *args, **options: fetched.append("weights"))
    with pytest.raises(wb.UsageError, match=r"weights take 16\.4 GB"):
        wb.Policy("nobody/not-cached-8B")
    assert set(fetched) == {"config.json"}


def test_four_bits_are_announced_and_a_wrong_estimate_can_be_passed(monkeypatch, qwen3):
    pretend(monkeypatch, T4, GPU_EXTRA)
    (note,) = make_plan(Wanted(qwen3["8B"])).notes
    assert "is loaded in 4 bits" in note
    monkeypatch.setenv("AGENTRL_WB_SKIP_MEMORY_CHECK", "1")
    assert described(make_plan(Wanted(qwen3["8B"]))) == "float16, unsloth, vLLM, checkpointing"


def test_unsloth_is_imported_before_the_estimate_only_if_it_will_be_used(monkeypatch, qwen3):
    pretend(monkeypatch, T4, ["unsloth"])
    imported = []
    monkeypatch.setattr(planning, "import_unsloth", imported.append)
    assert make_plan(Wanted(qwen3["4B"])).placement.backend == "transformers" and not imported
    assert make_plan(Wanted(qwen3["8B"])).placement.four_bit and imported


def test_what_can_be_loaded_is_not_refused(monkeypatch, qwen3, tmp_path):
    pretend(monkeypatch, T4, taken=6e9)
    (note,) = make_plan(Wanted(qwen3["4B"])).notes
    assert "may run out of memory" in note
    pretend(monkeypatch, T4)
    assert not make_plan(Wanted(config_folder(tmp_path, "8B", quantization_config={"quant_method": "awq"}))).notes
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32e9, available=1e8))
    assert make_plan(Wanted(qwen3["4B"], "cpu", "float32")) == Plan(Placement("cpu", "float32"), "local")


def test_a_small_model_is_not_estimated(monkeypatch):
    name = tiny("llama")
    pretend(monkeypatch, T4)
    estimated = []
    monkeypatch.setattr("agentrl_wb.models.fit.Estimate", lambda *args: estimated.append(args))
    assert [make_plan(Wanted(name, device)).placement.device for device in ("cpu", "cuda")] == ["cpu", "cuda"]
    assert not estimated


def test_a_separate_vllm_gets_room_for_its_weights_and_leaves_room_to_train(monkeypatch, qwen3):
    pretend(monkeypatch, CARD_24, GPU_EXTRA)
    wanted = Wanted(qwen3["4B"], backend="transformers", sampler="vllm")
    plan = make_plan(wanted)
    model = Fit(wanted, plan).estimate
    granted = plan.vllm_share * CARD_24.memory
    assert granted > model.weights + 8192 * model.cached
    assert granted + sum(model.parts(4096, plan.checkpointing).values()) < CARD_24.free()


class Held:
    """Stands for a base that this process has loaded."""

    def __init__(self, name, placement):
        self.name = name
        self.placement = placement
        loading._LOADED[(*loading._identified(name), placement)] = self


@pytest.fixture
def engine_on_4b(monkeypatch, qwen3):
    """A 24 GB card after `wb.Policy("Qwen3-4B")`. Its engine is asleep, and has lent 10 GB."""
    pretend(monkeypatch, CARD_24, GPU_EXTRA, taken=9.5e9)
    base = Held(qwen3["4B"], Placement("cuda", "bfloat16", "unsloth", colocated=True))
    serving._RUNNING[base] = (SimpleNamespace(lent=10e9), {})
    return base


@pytest.mark.parametrize(("sampler", "expected"), [("auto", "vllm"), ("vllm", "vllm"), ("local", "local")])
def test_a_second_policy_shares_the_engines_weights(engine_on_4b, sampler, expected):
    plan = make_plan(Wanted(engine_on_4b.name, sampler=sampler))
    assert (plan.placement, plan.sampler, plan.notes) == (engine_on_4b.placement, expected, ())


def test_a_second_model_samples_locally_or_is_refused_with_the_reason(engine_on_4b, qwen3):
    plan = make_plan(Wanted(qwen3["0.6B"]))
    assert (plan.placement.backend, plan.sampler) == ("transformers", "local") and "already runs" in plan.notes[0]
    assert make_plan(Wanted(qwen3["4B"], four_bit=True)).sampler == "local"
    with pytest.raises(wb.UsageError, match=r"vLLM already runs .*Qwen3-4B in this process\. Restart Python"):
        make_plan(Wanted(qwen3["0.6B"], sampler="vllm"))
    with pytest.raises(
        wb.UsageError, match=r"will not fit.*still holds .*Qwen3-4B"
    ):  # it would, until the engine wakes
        make_plan(Wanted(qwen3["4B"], backend="transformers"))


def test_a_loaded_model_is_never_refused(monkeypatch, qwen3):
    pretend(monkeypatch, T4, taken=T4.free())
    base = Held(qwen3["4B"], Placement("cuda", "float16"))
    assert make_plan(Wanted(base.name)).placement == base.placement


class SleepingLlm:
    """Sleeps as vLLM does, and wakes before each batch as unsloth makes it."""

    def __init__(self):
        config = SimpleNamespace(model_config=SimpleNamespace(max_model_len=100, enable_sleep_mode=True))
        self.asleep = False
        self.wakings = 0
        self.has_room = True
        self.llm_engine = SimpleNamespace(vllm_config=config, is_sleeping=lambda: self.asleep)
        self.llm_engine.output_processor = SimpleNamespace(request_states={})

    def sleep(self, level):
        self.asleep = True

    def wake_up(self, tags=None):
        if not self.has_room:
            raise RuntimeError("CUDA Error: out of memory")
        self.wakings += 1
        self.asleep = False

    def generate(self, *args, **options):
        self.wake_up()
        return []


def test_an_engine_is_woken_once_for_a_rollout_and_says_why_it_cannot_be(monkeypatch):
    llm = SleepingLlm()
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(SamplingParams=dict))
    monkeypatch.setitem(sys.modules, "vllm.lora.request", SimpleNamespace(LoRARequest=None))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (12e9 if llm.asleep else 2e9, 24e9))
    client = vllm_clients.VllmInProcess(llm)
    for wakings in (0, 1):
        with client.serving(None) as complete:
            complete([])
            complete([])
            assert (llm.wakings, client.lent) == (wakings, 0)
        assert client.lent == 10e9
    llm.has_room = False
    with pytest.raises(wb.WorkbenchError, match=r"could not take back the 10\.0 GB"), client.serving(None) as complete:
        complete([])


def test_a_policy_follows_its_plan(monkeypatch, caplog):
    def start_llm(name, dtype, options):
        raise wb.UsageError(f"started with {options['gpu_memory_utilization']}")

    cpu = Placement("cpu", "float32")
    monkeypatch.setattr("agentrl_wb.models.policy.make_plan", lambda wanted: plan)
    plan = Plan(cpu, "local", checkpointing=True, notes=("A note.",))
    assert wb.Policy(tiny("llama")).gradient_checkpointing and "A note." in caplog.text
    assert not wb.Policy(tiny("llama"), gradient_checkpointing=False).gradient_checkpointing

    monkeypatch.setattr(serving, "start_llm", start_llm)
    plan = Plan(cpu, "vllm", vllm_share=0.45)
    for options, share in (({}, 0.45), ({"gpu_memory_utilization": 0.2}, 0.2)):
        with pytest.raises(wb.UsageError, match=f"started with {share}"):
            wb.Policy(tiny("llama"), engine_kwargs=options)


def test_engine_kwargs_without_an_engine_are_not_dropped_in_silence(caplog):
    wb.Policy(tiny("llama"), device="cpu", engine_kwargs={"max_model_len": 64})
    assert "engine_kwargs are not used" in caplog.text


def test_a_run_from_when_auto_meant_float32_keeps_it(train, monkeypatch, tmp_path, caplog):
    train(Guess(), wb.Policy(tiny("llama"), device="cpu", dtype="float32")).fit(1, progress=False)
    header = json.loads((tmp_path / "run/run.json").read_text())
    header["defaults"]["Policy"]["defaults"]["load_in_4bit"] = False  # as that release recorded it
    (tmp_path / "run/run.json").write_text(json.dumps(header))
    monkeypatch.setattr(backends, "pick_dtype", lambda dtype, device: "float16" if dtype == "auto" else dtype)
    trainer = train(Guess(), wb.Policy(tiny("llama"), device="cpu"))
    assert trainer.policy.dtype == "float32" and "dtype='float32' for Policy" in caplog.text
    assert trainer.fit(2, progress=False).metrics["step"].tolist() == [1, 2]


def test_checkpointing_sends_only_the_adapted_blocks_backward():
    policy = wb.Policy(tiny("llama", num_hidden_layers=5), device="cpu", gradient_checkpointing=True).trainable()
    in_graph = []
    for block in blocks_of(policy.model):
        block.register_forward_hook(lambda block, inputs, output: in_graph.append(output.requires_grad))
    policy.model.train()(input_ids=torch.tensor([[1, 2, 3]]), use_cache=False)
    assert in_graph == [False, False, True, True, True] and is_checkpointing(policy.model)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
@pytest.mark.parametrize("attention", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_no_kernel_is_fetched_for_a_model(monkeypatch, tmp_path, key, attention):
    from transformers.integrations import hub_kernels

    from agentrl_wb.models.weights.merging import save_merged

    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, *args, **options: fetched.append(name))
    folder = shutil.copytree(tiny("mixtral"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: attention, "experts_implementation": "sonicmoe"}))
    estimate.Estimate(str(folder), Placement("cpu", "float32"))
    model = loading.load_base(str(folder)).model
    assert not model.use_kernels and model.config._attn_implementation == "sdpa"
    assert model.config._experts_implementation != "sonicmoe"
    if attention == "flash_attention_2":
        wb.Policy(folder, device="cpu", dtype="float32").save(tmp_path / "adapter")
        save_merged(str(folder), tmp_path / "adapter", tmp_path / "merged", "float32")
    assert not fetched


def test_an_embedder_uses_no_hub_kernels():
    pytest.importorskip("sentence_transformers")
    from agentrl_wb.stores import vectors

    assert not vectors._model(vectors.DEFAULT_EMBEDDER)[0].auto_model.use_kernels


def test_weights_that_need_hub_kernels_are_loaded_only_on_request(monkeypatch, tmp_path):
    pretend(monkeypatch, H100)
    monkeypatch.setattr(model_config, "find_spec", lambda name: True)
    name = config_folder(tmp_path, "0.6B", quantization_config={"quant_method": "fp8"})
    with pytest.raises(wb.UsageError, match=r"would download kernels.*USE_HUB_KERNELS=1"):
        wb.Policy(name)
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    assert make_plan(Wanted(name)).placement.device == "cuda"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(table({size: config_folder(Path(scratch), size) for size in QWEN3}))
