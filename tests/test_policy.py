"""What a policy samples, and what it saves."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import SMOL, Chat, Guess, flat, is_checkpointing, own_logprobs, perturbed, sampled_logprobs, tiny
from replaying import recording, replaying
from safetensors.torch import load_file, save_file
from scipy import stats

import agentrl_wb as wb

SHORT = wb.Sampling(max_new_tokens=4)


def test_the_models_generation_defaults_are_ignored(tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    settings = {"do_sample": True, "top_k": 20, "top_p": 0.8, "repetition_penalty": 2.0, "temperature": 0.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    policy = wb.Policy(tmp_path, dtype="float32")
    calls = policy.ask(["Hello"] * 600, sampling=wb.Sampling(0.5, max_new_tokens=1))
    probs = (policy.model(torch.tensor([calls[0].prompt_ids])).logits[0, -1].double() / 0.5).softmax(-1)
    assert [call.logprobs[0] for call in calls] == pytest.approx(
        [probs[c.token_ids[0]].log().item() for c in calls], abs=1e-4
    )
    # With ids ordered by probability, the mass above a true sample is uniform.
    above = [(probs[probs > probs[c.token_ids[0]]].sum() + probs[c.token_ids[0]] / 2).item() for c in calls]
    assert stats.kstest(above, "uniform").pvalue > 0.001


def test_choices_are_drawn_with_their_recorded_probabilities(policy):
    choices = ["1", "10", "100", "2", "go on", ""]
    calls = policy.ask(["Pick."] * 1000, choices=choices, sampling=wb.Sampling(temperature=2.0))
    chance, counts = {call.text: math.exp(sum(call.logprobs)) for call in calls}, Counter(c.text for c in calls)
    assert sum(chance.values()) == pytest.approx(1, abs=1e-5)
    expected = [1000 * chance[choice] / sum(chance.values()) for choice in choices]
    assert stats.chisquare([counts[choice] for choice in choices], expected).pvalue > 0.001


def test_a_single_choice_needs_no_model_and_trains_nothing(train):
    class Corridor(wb.Env):
        def reset(self, task):
            return wb.Step("Go on.", choices=["walk on"])

        def step(self, action):
            return wb.Step(done=True)

    run = train(Corridor()).fit(1)
    assert run.metrics[["tokens/trained", "skipped"]].values.tolist() == [[0, 1]]
    assert set(sampled_logprobs(run.rollouts())) == {0.0}


def test_temperature_reaches_sampler_policy_and_reference(train):
    losses = [wb.losses.Clipped(), wb.losses.KL(1.0, estimator="k1")]
    row = train(Chat(), sampling=wb.Sampling(np.float64(0.5), max_new_tokens=3), losses=losses).fit(1).metrics.iloc[0]
    assert row["logprob_gap/max"] < 1e-4 and abs(row["loss/kl"]) < 1e-5


def test_greedy_is_for_evaluation_only(policy, train):
    with pytest.raises(wb.UsageError, match="temperature"):
        train(sampling=wb.Sampling(temperature=0))
    call = wb.evaluate(policy, Chat(1), 1, sampling=wb.Sampling(0, 5)).rollouts.episodes[0].calls[0]
    logits = policy.model(torch.tensor([call.prompt_ids + call.token_ids])).logits[0, len(call.prompt_ids) - 1 : -1]
    assert len(call.token_ids) == 5
    torch.testing.assert_close(logits[range(5), call.token_ids], logits.max(-1).values)  # rounding decides a tie
    with pytest.raises(TypeError, match="top_p"):
        wb.Sampling(top_p=0.8)


def test_members_share_a_task_and_differ_in_their_draws(policy):
    rollouts = wb.rollout(policy, Chat(1), 1, 8, seed=3, sampling=SHORT)
    assert len({e.task.seed for e in rollouts.episodes}) == 1
    assert len({e.actions[0] for e in rollouts.episodes}) == 8
    assert rollouts == wb.rollout(policy, Chat(1), 1, 8, seed=3, sampling=SHORT)
    assert rollouts != wb.rollout(policy, Chat(1), [rollouts[0].task], 8, seed=4, sampling=SHORT)


def test_dropout_is_off(train, tmp_path):
    perturbed(wb.Policy(tiny("gpt2"))).save(tmp_path / "adapter")
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_dropout": 0.1}))
    policy = wb.Policy(tiny("gpt2"), adapter=tmp_path / "adapter", dtype="float32")
    row = train(Chat(), policy, sampling=SHORT).fit(1).metrics.iloc[0]
    assert row["logprob_gap/max"] < 1e-4 and row["clip_fraction"] == 0


def test_gradient_checkpointing_changes_nothing(train, tmp_path):
    plain, saving = (wb.Policy(tiny("llama"), dtype="float32", gradient_checkpointing=on) for on in (False, True))
    twin = perturbed(saving)
    twin.model.train()
    assert is_checkpointing(twin.model) and not is_checkpointing(plain.model)
    assert twin.ask(["Hi"], sampling=wb.Sampling(0, 20)) == perturbed(plain).ask(["Hi"], sampling=wb.Sampling(0, 20))
    assert twin.model.training
    with recording(plain) as draws:
        expected = train(policy=plain, dir=tmp_path / "plain").fit(2).metrics["grad_norm"].tolist()
    with replaying(saving, draws):
        assert train(policy=saving).fit(2).metrics["grad_norm"].tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_saved_adapter_loads_in_plain_peft(train, tmp_path, architecture):
    policy = wb.Policy(tiny(architecture), dtype="float32")
    run = train(Chat(), policy, sampling=SHORT).fit(2)
    run.policy().save(tmp_path / "saved")
    rollouts = run.rollouts()
    ours = flat(run.policy().logprobs(rollouts))
    assert ours != pytest.approx(flat(policy.logprobs(rollouts)), abs=1e-2)
    for folder in (tmp_path / "saved", run.dir / "adapter"):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        theirs = [own_logprobs(model, call).tolist() for episode in rollouts.episodes for call in episode.calls]
        assert flat(theirs) == pytest.approx(ours, abs=1e-4)


def test_training_leaves_the_policy_and_its_base_alone(policy, train, tmp_path):
    start = perturbed(policy)
    version, weights = start.version, {name: w.clone() for name, w in policy.model.state_dict().items()}
    rollouts = wb.rollout(start, Guess(), 2, 2)
    trainers = [train(Guess(), start, dir=tmp_path / name) for name in "ab"]  # as if the cell ran twice
    assert trainers[0].fit(2).policy().version == trainers[1].fit(2).policy().version != version
    assert start.version == version and wb.rollout(start, Guess(), 2, 2) == rollouts
    assert all(torch.equal(w, weights[name]) for name, w in policy.model.state_dict().items())


def test_an_adapter_that_would_do_nothing_is_refused(policy, tmp_path):
    policy.save(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): w.clone() for name, w in load_file(file).items()}, file)
    with pytest.raises(wb.UsageError, match="does not fit"):
        wb.Policy(policy.name, adapter=tmp_path)
    file.write_bytes(b"junk")
    with pytest.raises(wb.FormatError, match="damaged"):
        wb.Policy(policy.name, adapter=tmp_path)
    with pytest.raises(wb.UsageError, match="is an adapter, not a model"):
        wb.Policy(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float8"}, "Unknown dtype"),
        ({"device": "tpu"}, "Unknown device"),
        ({"lora_rank": 0}, "lora_rank"),
        ({"lora_layers": 12}, "share of the blocks"),
        ({"adapter": "nowhere"}, "holds no adapter_config"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(wb.UsageError, match=message):
        wb.Policy(tiny("llama"), **options)


@pytest.mark.parametrize("name", ["not a model", "./no/such/folder", ""])
def test_an_unknown_model(name):
    with pytest.raises(wb.UsageError, match=r"Cannot load the model .* Give a hub name"):
        wb.Policy(name)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_the_real_model_takes_a_step(train, dtype):
    policy = wb.Policy(SMOL, dtype=dtype)
    assert policy.support.tree
    assert "Paris" in policy.ask(["What is the capital of France?"], sampling=wb.Sampling(0, 12))[0].answer
    run = train(wb.envs.Courier(places=3), policy, lr=1e-3, tasks_per_step=1).fit(1)
    row = run.metrics.iloc[0]
    assert row["logprob_gap"] < (1e-4 if policy.dtype == "float32" else 0.15) and row["grad_norm"] > 0
    if dtype == "float32":
        rollouts = wb.rollout(trained := run.policy(), Chat(1), 1, 1, sampling=SHORT)
        base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        theirs = own_logprobs(peft.PeftModel.from_pretrained(base, run.dir / "adapter"), rollouts.episodes[0].calls[0])
        assert flat(trained.logprobs(rollouts)) == pytest.approx(theirs.tolist(), abs=1e-4)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_accelerator_gives_the_cpus_numbers(policy, train, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")
    moved = wb.Policy(policy.name, dtype="float32", device=device)
    run = train(Chat(), moved, sampling=wb.Sampling(max_new_tokens=16)).fit(2)
    assert flat(policy.logprobs(run.rollouts(1))) == pytest.approx(sampled_logprobs(run.rollouts(1)), abs=1e-3)
    assert run.metrics["logprob_gap"].max() < 1e-3


@pytest.mark.parametrize(
    ("name", "value"),
    [("dtype", "bfloat16"), ("lora_rank", 4), ("template_kwargs", {"enable_thinking": False}), ("temperature", 0.5)],
)
def test_a_setting_that_would_be_ignored_cannot_be_assigned(policy, name, value):
    with pytest.raises(wb.UsageError, match=f"{name}=..."):
        setattr(policy.trainable(), name, value)
