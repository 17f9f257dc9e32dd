"""One contract for every back end, on the real model. `make test-backends` and `make test-gpu-backends` run it."""

import json
import math
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from statistics import mean

import pytest
import torch
from counting import LIMIT, Uneven, likelihood_gradient, row_tokens
from families import checkpoint
from helpers import SMOL, Chat, Guess, flat, is_checkpointing, perturbed, sampled_logprobs, tiny_model
from machines import CARD_24, H100, T4, pretend
from replaying import recording, replaying
from safetensors.torch import load_file, save_file
from scipy import stats
from vllm_server import OPTIONS, ServerProcess

import agentrl_wb as wb
from agentrl_wb.core.sampler import Request
from agentrl_wb.models.served import probes, vllm_clients
from agentrl_wb.models.served.serving import engine_conflict
from agentrl_wb.models.weights import backends
from agentrl_wb.models.weights.with_unsloth import import_unsloth

SETUPS = {
    "unsloth": ("unsloth", {"backend": "unsloth", "gradient_checkpointing": True}),
    "unsloth_4bit": ("unsloth", {"backend": "unsloth", "load_in_4bit": True}),
    "in_process": ("vllm", {"sampler": "vllm", "engine_kwargs": OPTIONS}),
    "in_process_float32": ("vllm", {"sampler": "vllm", "engine_kwargs": OPTIONS, "dtype": "float32"}),
    "server_raw": ("vllm", {"sampler": "raw_logprobs"}),
    "server_processed": ("vllm", {"sampler": "processed_logprobs"}),
    "cuda_plain": ("gpu", {"backend": "transformers"}),
    "cuda_vllm": ("gpu", {"backend": "transformers", "sampler": "vllm"}),
    "cuda_auto": ("gpu", {}),
    "cuda_4bit": ("gpu", {"load_in_4bit": True}),
}
SHORT = wb.Sampling(max_new_tokens=6)
LONGER = wb.Sampling(max_new_tokens=10)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield (server := ServerProcess(tmp_path_factory.mktemp("vllm") / "log"))
    server.kill()


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=getattr(pytest.mark, SETUPS[name][0])) for name in SETUPS]
)
def real(request, server):
    if request.param.startswith("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    options = dict(SETUPS[request.param][1])
    if request.param.startswith("server"):
        options["sampler"] = server.run(options["sampler"])
    policy = wb.Policy(SMOL, **options)
    assert policy.backend == ("unsloth" if request.param.endswith(("unsloth", "4bit", "auto")) else "transformers")
    assert policy.base.placement.colocated == (request.param in ("cuda_auto", "cuda_4bit"))
    return policy


def tolerance(policy, temperature=1.0):
    """A low temperature magnifies the rounding of logits in bfloat16. The float32 set-up shows that it is no more."""
    return 0.1 / (temperature or 1) if policy.dtype != "float32" else 1e-3


def gap(policy, rollouts):
    """The mean difference between the recorded log-probs and those of `policy`, over the decisions."""
    pairs = list(zip(flat(policy.logprobs(rollouts)), sampled_logprobs(rollouts), strict=True))
    return mean(abs(ours - theirs) for ours, theirs in pairs if ours or theirs)


def served_adapters(policy, server):
    if policy.sampler == "vllm":
        return policy.engine.vllm.client.llm.llm_engine.list_loras()
    return {card["id"] for card in json.loads(server.get("/v1/models"))["data"] if card["parent"]}


def test_replies_end_in_each_way(real):
    (call,) = real.ask(["What is the capital of France? Be brief."], sampling=wb.Sampling(0, 40))
    assert "capital" in call.answer or "Paris" in call.answer
    (short,) = real.ask([call.messages], sampling=wb.Sampling(0, 3))
    assert (short.finish_reason, short.token_ids) == ("length", call.token_ids[:3])
    (cut,) = real.ask([call.messages], sampling=wb.Sampling(0, 12, stop=call.pieces[2]))
    assert (cut.finish_reason, cut.token_ids, cut.text) == ("stop_string", short.token_ids, "".join(call.pieces[:2]))
    history = [{"role": role, "content": text} for role, text in [("user", "Say yes."), ("assistant", "Yes.")] * 3]
    (whole,) = real.ask([history[:-1]], sampling=wb.Sampling(0, 12))
    assert (whole.finish_reason, whole.token_ids[-1]) == ("stop", 2)


@pytest.mark.parametrize("temperature", [1.0, 0.6, 0.0])
def test_log_probs_are_the_trainers(real, temperature):
    sampling = wb.Sampling(temperature, max_new_tokens=6)
    for env in (Chat(turns=2), Guess()):
        assert gap(real, wb.rollout(real, env, 2, 2, sampling=sampling)) < tolerance(real, temperature)


def test_choices_follow_the_trained_distribution(real):
    choices, sampling = ["1", "10", "2", 'a "b"\n'], wb.Sampling(2.0)
    drawn = Counter(call.text for call in real.ask(["Pick a number."] * 160, choices=choices, sampling=sampling))
    with real.listing() as listing:
        (replies,) = listing([Request(wb.Ask("Pick a number.", choices=choices), 0, sampling)])
    assert set(drawn) <= set(choices) and len(drawn) > 2
    assert all(stats.binomtest(drawn[call.text], 160, share).pvalue > 1e-3 for call, share in replies)


def test_a_seed_decides_the_draws_and_nothing_narrows_them(real):
    first, again, other = (
        [call.token_ids for call in real.ask(["Write a word."] * 12, sampling=wb.Sampling(2.0, 1), seed=seed)]
        for seed in (0, 0, 1)
    )
    assert len({ids[0] for ids in first}) > 8 and first != other
    assert sum(a == b for a, b in zip(first, again, strict=True)) >= 10  # rounding in bfloat16 may move a draw


def test_a_new_adapter_does_not_run_on_an_old_ones_cache(real):
    env, old, new = Chat(turns=1), perturbed(real, 1, 0.08), perturbed(real, 2, 0.08)
    env.instructions = " ".join(
        random.Random(0).choices(["key", "desk", "red", "ran", "of", "sea", "if", "dog"], k=300)
    )
    for sampler, other in ((old, new), (new, old)):
        rollouts = wb.rollout(sampler, env, 1, 2, sampling=LONGER)
        assert gap(sampler, rollouts) < tolerance(real) and gap(other, rollouts) > 0.3


def test_each_step_samples_from_the_weights_of_the_last(real, train, server):
    frozen = [weight.clone() for weight in real.base.model.parameters()]
    trainer = train(Chat(turns=2), real, sampling=LONGER, lr=5e-3, tasks_per_step=1, eval_tasks=1, eval_every=1)
    before = real
    for step in (1, 2, 3):
        current = trainer.policy.trainable()
        run = trainer.fit(step, progress=False)
        assert gap(current, run.rollouts(step)) < tolerance(real)
        assert step == 1 or gap(before, run.rollouts(step)) > 0.2
        before = current
    assert run.metrics["logprob_gap"].max() < tolerance(real) and run.metrics["grad_norm"].min() > 0
    assert all(map(torch.equal, frozen, real.base.model.parameters()))
    if real.engine.samples_elsewhere:
        assert run.metrics["importance/mean"].dropna().between(0.9, 1.1).all()
        assert not served_adapters(real, server)
    saved = run.policy()
    assert saved.base is real.base and saved.version == trainer.policy.version
    if not real.base.placement.four_bit:
        plain = run.policy(backend="transformers", sampler="local")
        assert gap(plain, wb.rollout(saved, Chat(turns=1), 1, 2, sampling=SHORT)) < tolerance(real)


@pytest.mark.parametrize("choices", [None, ["north", "go west"]], ids=["free_text", "choices"])
def test_a_step_trains_on_about_one_row_for_each_episode(real, choices):
    assert real.support.tree, real.support.reason
    rollouts = wb.rollout(real, Uneven(choices), 2, 2, sampling=wb.Sampling(max_new_tokens=3))
    _, tokens = likelihood_gradient(real, rollouts)
    assert 0.3 < tokens / row_tokens(rollouts) <= LIMIT


def test_an_adapter_that_loads_and_does_nothing_is_caught(real, monkeypatch):
    if not real.engine.samples_elsewhere:
        pytest.skip("there is no engine")
    save = probes.save_adapter

    def with_other_keys(model, folder):
        save(model, folder)
        weights = load_file(file := folder / "adapter_model.safetensors")
        save_file({name.replace(".layers.", ".language_model.layers."): w for name, w in weights.items()}, file)

    monkeypatch.setattr(probes, "save_adapter", with_other_keys)
    with pytest.raises(wb.WorkbenchError, match="does not apply adapters"):
        real.engine.vllm.probe.check_adapter(real.engine.vllm.client, real.lora)


def test_a_prompt_past_the_engines_context_ends_its_episode_only(real):
    context = real.engine.vllm.client.context if real.engine.samples_elsewhere else real.base.context
    (episode,) = wb.rollout(real, Chat(turns=2, answer="word " * context), 1, 1, sampling=SHORT).episodes
    assert (episode.status, len(episode.turns)) == ("overflow", 1)


def test_an_interrupt_leaves_no_request_behind(real, monkeypatch):
    if real.sampler != "vllm":
        pytest.skip("the engine is not in this process")
    engine = real.engine.vllm.client.llm.llm_engine
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "step", lambda: signal.default_int_handler(signal.SIGINT, None))
        perturbed(real).ask(["Hello"] * 3, sampling=SHORT)
    assert not engine.has_unfinished_requests() and not engine.list_loras()
    assert len(real.ask(["Hello"], sampling=SHORT)) == 1


@pytest.mark.unsloth
def test_unsloth_turns_checkpointing_on_when_memory_runs_out(train, tmp_path):
    class Hungry(wb.losses.Likelihood):
        def per_token(self, tokens):
            if not is_checkpointing(wb.current().policy.model):
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().per_token(tokens)

    policy = wb.pocket(backend="unsloth", pass_tokens=32)
    with recording(policy) as draws:
        roomy = train(policy=policy, losses=[wb.losses.Likelihood()], dir=tmp_path / "roomy").fit(1)
    trainer = train(policy=policy, losses=[Hungry()])
    with replaying(policy, draws):
        tight = trainer.fit(1)
    assert is_checkpointing(trainer.policy.model)
    assert tight.metrics["grad_norm"][0] == pytest.approx(roomy.metrics["grad_norm"][0], rel=1e-3)


@pytest.mark.unsloth
def test_unsloth_is_imported_first_and_leaves_the_generators_alone(tmp_path):
    script = f"""import random, sys, agentrl_wb as wb
order = []
sys.addaudithook(lambda event, args: order.append(args[0].partition(".")[0]) if event == "import" else None)
wb.Trainer, wb.compare, wb.imitate
policy = wb.Policy({SMOL!r}, backend="unsloth")
assert order.index("unsloth") < min(order.index("transformers"), order.index("peft"))
state = random.getstate()
assert policy.trainable(1).version == policy.trainable(1).version != policy.trainable(2).version
assert random.getstate() == state"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


@pytest.mark.unsloth
def test_a_dtype_that_unsloth_changes_is_refused():
    with pytest.raises(wb.UsageError, match=r"unsloth loaded .* in torch\.(bfloat16|float32), not float16"):
        wb.Policy(tiny_model("llama"), backend="unsloth", device="cpu", dtype="float16")


@pytest.mark.vllm
def test_vllm_refuses_float16_for_the_models_that_we_expect():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from vllm.config.model import _is_valid_dtype

    for model_type in CONFIG_MAPPING_NAMES:
        assert backends.refuses_float16("vllm", model_type) != _is_valid_dtype(model_type, torch.float16), model_type


@pytest.mark.vllm
@pytest.mark.parametrize("machine", [T4, CARD_24, H100])
def test_vllm_takes_the_dtype_that_each_card_gets(machine, monkeypatch):
    for compiled in ("_C_stable_libtorch", "_qutlass_C"):  # the CPU build has no CUDA kernels
        monkeypatch.setitem(sys.modules, f"vllm.{compiled}", sys)
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Card(NonNvmlCudaPlatform):
        @classmethod
        def has_device_capability(cls, capability, device_id=0):
            return machine.capability >= divmod(capability, 10)

    pretend(monkeypatch, machine)
    assert getattr(torch, backends.pick_dtype("auto", "cuda")) == Card().supported_dtypes[0]


@pytest.mark.vllm
def test_memory_left_in_vllms_allocator_rules_out_a_colocated_engine(monkeypatch):
    from vllm.device_allocator.cumem import AllocationData, CuMemAllocator

    colocated = backends.Placement("cuda", "bfloat16", "unsloth", colocated=True)
    monkeypatch.setattr(CuMemAllocator, "instance", CuMemAllocator())
    assert not engine_conflict("any", colocated)
    CuMemAllocator.instance.pointer_to_data[1] = AllocationData((0, 4096, 1, 1), "weights")
    assert "still holds memory" in engine_conflict("any", colocated)


@pytest.mark.vllm
def test_an_engine_option_that_training_fixes_is_refused():
    with pytest.raises(wb.UsageError, match="logprobs_mode to be 'processed_logprobs'"):
        vllm_clients.start_llm(SMOL, "bfloat16", {"logprobs_mode": "raw_logprobs"})


@pytest.mark.vllm
def test_a_server_with_another_model_is_refused(server):
    with pytest.raises(wb.WorkbenchError, match=f"which runs '{SMOL}', does not compute"):
        wb.Policy(tiny_model("llama"), sampler=server.run("processed_logprobs"))


@pytest.mark.vllm
def test_remote_plays_on_a_real_server(server, tmp_path):
    remote = wb.Remote(server.run("processed_logprobs"), "base", cache=tmp_path, extra_body={"repetition_penalty": 1})
    assert "Paris" in remote.ask(["What is the capital of France?"], sampling=wb.Sampling(0, 12))[0].answer
    result = wb.evaluate(remote, Guess(), tasks=2)
    assert result.excluded == 0 and all(t.action in t.choices for e in result.rollouts.episodes for t in e.turns)
    (episode,) = wb.rollout(remote, Chat(turns=2, answer="word " * 600), 1, 1, sampling=SHORT).episodes
    assert episode.status == "overflow"
    with pytest.raises(wb.WorkbenchError, match=r"status 404.*nobody"):
        wb.Remote(server.url, "nobody").ask(["Hello"])


@pytest.mark.vllm
def test_a_run_outlives_its_server(server, train, monkeypatch):
    class Saboteur(Chat):
        def step(self, action):
            while plans:
                plans.pop()()
            return super().step(action)

    def trainer():
        policy = wb.Policy(SMOL, sampler=server.run("processed_logprobs"))
        return train(Saboteur(turns=2), policy, sampling=SHORT, lr=2e-3, tasks_per_step=1, if_exists="continue")

    plans = []
    monkeypatch.setattr(vllm_clients.VllmServer, "patience", 5.0)
    (first := trainer()).fit(1, progress=False)
    for plan, message in ((lambda: server.signal(signal.SIGSTOP), "did not answer"), (server.kill, "Is it running")):
        plans.append(plan)
        began = time.monotonic()
        with pytest.raises(wb.WorkbenchError, match=message):
            first.fit(2, progress=False)
        assert time.monotonic() - began < 60
        if server.mode:
            server.signal(signal.SIGCONT)
    restored = first.policy.trainable()
    run = trainer().fit(2, progress=False)
    assert run.metrics["step"].tolist() == [1, 2] and gap(restored, run.rollouts(2)) < tolerance(restored)
    assert math.isfinite(first.fit(3, progress=False).metrics["loss"].iloc[-1])  # the old trainer reconnects too


@pytest.mark.unsloth
@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3"])
def test_unsloth_adapts_neither_experts_nor_a_tower(kind, tmp_path):
    import_unsloth(backends.Placement("cpu", "float32"))
    policy = perturbed(wb.Policy(checkpoint(kind), backend="unsloth", dtype="float32", lora_layers=1.0))
    policy.save(tmp_path)
    names = load_file(tmp_path / "adapter_model.safetensors")
    adapted = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in names}
    assert adapted == set(policy.lora.target_modules)
    rollouts = wb.rollout(policy, Chat(2), 2, 1, sampling=SHORT)
    plain = wb.Policy(policy.name, adapter=tmp_path, backend="transformers", dtype="float32")
    assert flat(plain.logprobs(rollouts)) == pytest.approx(sampled_logprobs(rollouts), abs=1e-3)
