"""Vision-language checkpoints, mixtures of experts and other people's adapters, against stock transformers and peft."""

import json
import logging

import peft
import pytest
import torch
import transformers
from families import MIXTURES, PER_LAYER, WINDOWS, WRAPPERS, checkpoint, copy_of, stock
from helpers import Chat, own_logprobs, tiny_model
from safetensors.torch import load_file, save_file

import agentrl_wb as wb
from agentrl_wb.models.weights.adapters import fused_experts
from agentrl_wb.run_folder.shipped import POCKET

SHORT = wb.Sampling(max_new_tokens=3)
WEIGHTS = "adapter_model.safetensors"


def load(folder, adapter=None, **options):
    return wb.Policy(folder, adapter=adapter, **{"dtype": "float32"} | options)


@wb.episode_reward
def first_id(episode):
    """It differs within a group, so that every step has a gradient."""
    return float(episode.calls[0].token_ids[0])


def trainer(policy, folder, **options):
    settings = {"tasks_per_step": 1, "group_size": 3, "eval_tasks": 0, "lr": 0.02, "sampling": SHORT}
    return wb.Trainer(policy, Chat(2), rewards=[first_id], dir=folder, **settings | options)


def gap(policy, model):
    """The largest difference between the log-probs of a stock `model` and the sampler's or the trainer's."""
    calls = [call for episode in wb.rollout(policy, Chat(2), 2, 1, sampling=SHORT).episodes for call in episode.calls]
    differences = []
    for call, scored in zip(calls, policy.call_logprobs(calls), strict=True):
        with torch.no_grad():
            expected = own_logprobs(model.eval(), call)
        differences += [(expected - torch.tensor(ours)).abs().max().item() for ours in (call.logprobs, scored)]
    return max(differences)


def agree(policy, model):
    return gap(policy, model) < 1e-3


def published(model, folder, **options):
    """`model` with a peft adapter that is not zero, which is also saved in `folder`."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4} | options))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted


def rename_weights(folder, *replacements):
    weights = {name: weight.clone() for name, weight in load_file(folder / WEIGHTS).items()}
    for old, new in replacements:
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    save_file(weights, folder / WEIGHTS)


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_vision_model_trains_on_text_and_exchanges_adapters(kind, tmp_path):
    folder = checkpoint(kind)
    run = trainer(load(folder), tmp_path / "run").fit(1, progress=False)
    trained = run.policy()
    assert run.metrics["logprob_gap/max"].max() < 1e-3
    assert all("language_model" in name or "text_model" in name for name in load_file(run.dir / "adapter" / WEIGHTS))
    assert not agree(trained, stock(folder))
    assert agree(trained, peft.PeftModel.from_pretrained(stock(folder), run.dir / "adapter"))

    merged = stock(run.export(tmp_path / "merged"))
    assert agree(trained, merged) and merged.state_dict().keys() == stock(folder).state_dict().keys()

    targets = ["q_proj", "v_proj", "qkv"] if kind != "gemma4" else ["q_proj.linear", "per_layer_projection"]
    theirs = published(stock(folder), tmp_path / "theirs", target_modules=targets)
    assert agree(load(folder, tmp_path / "theirs"), theirs)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "llama4"])
def test_an_adapter_from_the_text_only_class_loads(kind, tmp_path):
    folder = checkpoint(kind)
    text_only = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"target_modules": ["q_proj", "v_proj"], "target_parameters": fused_experts(text_only) or None}
    options |= {"rank_pattern": {"^model.layers.1.self_attn.q_proj": 2}, "alpha_pattern": {"^model.layers.1.*": 20}}
    theirs = published(text_only, tmp_path / "theirs", **options)
    policy = load(folder, tmp_path / "theirs")
    assert agree(policy, theirs) and agree(policy.trainable(), theirs)
    policy.save(tmp_path / "ours")
    assert agree(policy, peft.PeftModel.from_pretrained(stock(folder), tmp_path / "ours"))


def test_peft_refuses_our_adapter_on_the_text_only_class(tmp_path):
    """It would otherwise load an adapter that does nothing."""
    folder = checkpoint("llama4", num_hidden_layers=3)
    load(folder, lora_layers=1.0).save(tmp_path)
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path)


def test_an_adapter_with_vision_weights_keeps_them(tmp_path):
    folder = checkpoint("llava")
    published(stock(folder), tmp_path / "theirs", target_modules="all-linear")
    run = trainer(load(folder, tmp_path / "theirs"), tmp_path / "run").fit(1, progress=False)
    before, after = (load_file(path / WEIGHTS) for path in (tmp_path / "theirs", run.dir / "adapter"))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if "language_model" not in name} != set()

    with pytest.raises(wb.UsageError, match=r"does not fit this model, at \S+multi_modal_projector"):
        load(checkpoint("llama"), tmp_path / "theirs")


def test_an_adapter_with_the_paths_of_transformers_4_loads(tmp_path):
    folder = checkpoint("gemma3")
    published(stock(folder), tmp_path, target_modules=["q_proj"])
    version = load(folder, tmp_path).version
    rename_weights(
        tmp_path,
        (".vision_model.", "."),
        ("model.language_model.", "language_model.model."),
        ("model.vision_tower.", "vision_tower.vision_model."),
    )
    assert load(folder, tmp_path).version == version


def test_a_run_on_the_text_only_class_opens_resumes_and_merges(tmp_path, monkeypatch):
    """The first release trained Qwen3.5 on that class."""
    folder = copy_of("qwen3_5", tmp_path / "model")
    whole = trainer(load(checkpoint("qwen3_5")), tmp_path / "whole").fit(2, progress=False)
    with monkeypatch.context() as patch:
        patch.setattr("agentrl_wb.models.weights.vision_wrappers.is_wrapper", lambda config: False)
        run = trainer(load(folder), tmp_path / "run").fit(1, progress=False)
    assert not any("language_model" in name for name in load_file(run.dir / "adapter" / WEIGHTS))

    (folder / "README.md").touch()  # a folder that has changed is loaded again
    assert agree(run.policy(), stock(run.export(tmp_path / "merged")))
    assert trainer(load(folder), run.dir).fit(2, progress=False).policy().version == whole.policy().version


def test_the_processors_template_is_used_and_its_files_are_exported(tmp_path):
    folder = copy_of("llava", tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    content = "{{ m.content[0].text if m.role == 'user' else m.content }}"
    template = "{% for m in messages %}{{ m.role }}: " + content + "{{ eos_token }}{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "CLIPImageProcessor"}')
    policy = load(folder)
    chat = [{"role": "system", "content": "简短。"}, {"role": "user", "content": "Où ?"}]
    end = policy.base.tokenizer.eos_token
    assert policy.codec.prompt(chat).text == f"system: 简短。{end}user: Où ?{end}assistant: "

    merged = trainer(policy, tmp_path / "run").fit(1, progress=False).export(tmp_path / "merged")
    assert (merged / "preprocessor_config.json").read_text() == (folder / "preprocessor_config.json").read_text()
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template == template

    (folder / "chat_template.json").write_text("{")
    with pytest.raises(wb.FormatError, match=r"chat_template\.json is damaged"):
        load(folder)


def test_gemma_3n_trains_the_network_that_samples(tmp_path):
    """Its tower needs timm, so this is its language model."""
    folder = tiny_model("gemma3n_text", tokenizer_of=POCKET, num_kv_shared_layers=0, **WINDOWS | PER_LAYER)
    run = trainer(load(folder), tmp_path / "run", lr=0.1).fit(2, progress=False)
    assert run.metrics["logprob_gap/max"].max() < 1e-3
    assert agree(run.policy(), peft.PeftModel.from_pretrained(stock(folder), run.dir / "adapter"))


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_mixture_says_that_its_experts_are_frozen_and_trains_an_adapter_on_them(kind, tmp_path, caplog):
    folder = checkpoint(kind)
    with caplog.at_level(logging.WARNING, "agentrl_wb"):
        run = trainer(load(folder), tmp_path / "default").fit(1, progress=False)
    experts = fused_experts(stock(folder))
    assert len(experts) == 2 and caplog.text.count(f"target_parameters={experts}") == 1
    assert agree(run.policy(), peft.PeftModel.from_pretrained(stock(folder), run.dir / "adapter"))

    theirs = published(stock(folder), tmp_path / "theirs", target_modules=["o_proj"], target_parameters=experts)
    policy = load(folder, tmp_path / "theirs")
    losses = [wb.losses.Clipped(), wb.losses.KL(0.1)]
    run = trainer(policy, tmp_path / "run", losses=losses).fit(1, progress=False)
    before, after = (load_file(path / WEIGHTS) for path in (tmp_path / "theirs", run.dir / "adapter"))
    assert not any(torch.equal(before[name], after[name]) for name in before)
    assert run.metrics["logprob_gap/max"].max() < 1e-3 and abs(run.metrics["loss/kl"].iloc[0]) < 1e-5
    assert agree(policy, theirs)
    trained = run.policy()
    assert agree(trained, peft.PeftModel.from_pretrained(stock(folder), run.dir / "adapter"))
    assert agree(trained, stock(run.export(tmp_path / "merged")))


@pytest.mark.parametrize(("loading", "training"), [({}, {"lag": 1}), ({"gradient_checkpointing": True}, {})])
def test_an_adapter_on_the_experts_alone_resumes(loading, training, tmp_path):
    folder = checkpoint("qwen3_moe")
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]
    published(stock(folder), tmp_path / "theirs", target_modules=[], target_parameters=parameters)
    edit_config(tmp_path / "theirs", target_modules=None)
    policy = load(folder, tmp_path / "theirs", **loading)
    whole = trainer(policy, tmp_path / "whole", **training).fit(3, progress=False)
    trainer(policy, tmp_path / "run", **training).fit(2, progress=False)
    resumed = trainer(load(folder, tmp_path / "theirs", **loading), tmp_path / "run", **training).fit(3, progress=False)
    assert resumed.policy().version == whole.policy().version != policy.version


def test_adapters_on_the_experts_leave_each_other_and_the_base_alone(tmp_path):
    folder = checkpoint("mixtral")
    base = load(folder)
    edits = [weight._version for weight in base.model.parameters()]
    targets = {"up": ["mlp.experts.gate_up_proj"], "down": ["mlp.experts.down_proj"]}
    theirs = {name: published(stock(folder), tmp_path / name, target_parameters=targets[name]) for name in targets}
    ours = {name: load(folder, tmp_path / name) for name in targets}
    assert all(policy.base is base.base and agree(policy, theirs[name]) for name, policy in ours.items())
    assert agree(base, stock(folder)) and edits == [weight._version for weight in base.model.parameters()]


def test_a_role_trains_its_own_copy_of_an_adapter_on_the_experts(tmp_path):
    folder = checkpoint("olmoe")
    published(stock(folder), tmp_path / "theirs", target_modules=[], target_parameters=["mlp.experts.down_proj"])
    policy = load(folder, tmp_path / "theirs")
    role = wb.rollout(policy, Chat(1), 1, 1, sampling=SHORT).episodes[0].calls[0].name
    run = trainer(policy, tmp_path / "run", roles=[role]).fit(1, progress=False)
    assert run.role(role).version != run.policy().version == policy.version


def test_an_adapter_on_every_dense_layer_does_not_gain_the_experts(tmp_path):
    folder = checkpoint("deepseek_v3", num_hidden_layers=3)
    run = trainer(load(folder, lora_layers=1.0), tmp_path / "run").fit(1, progress=False)
    assert run.policy().trainable().version == run.policy().version
    served = peft.PeftModel.from_pretrained(stock(folder), run.dir / "adapter")
    assert not served.targeted_parameter_names and agree(run.policy(), served)


def test_an_adapter_on_single_experts_is_fused(tmp_path):
    """The checkpoint's file has a matrix for each expert, so the adapter can be added to it by hand."""
    folder = checkpoint("qwen3_moe")
    merged = copy_of("qwen3_moe", tmp_path / "merged")
    matrices = {name: weight.clone() for name, weight in load_file(merged / "model.safetensors").items()}
    kinds = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    weights = {}
    for name, matrix in matrices.items():
        layer = name.removesuffix(".weight")
        if layer.endswith(tuple(kinds)):
            down = weights[f"base_model.model.{layer}.lora_A.weight"] = 0.1 * torch.randn(2, matrix.shape[1])
            up = weights[f"base_model.model.{layer}.lora_B.weight"] = 0.1 * torch.randn(matrix.shape[0], 2)
            matrix += 3 * up @ down
    save_file(matrices, merged / "model.safetensors", {"format": "pt"})
    adapter = tmp_path / "adapter"
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=kinds).save_pretrained(adapter)
    save_file(weights, adapter / WEIGHTS)

    policy = load(folder, adapter)
    assert agree(policy, stock(merged))
    run = trainer(policy, tmp_path / "run").fit(1, progress=False)
    assert agree(run.policy(), peft.PeftModel.from_pretrained(stock(folder), run.dir / "adapter"))
    edit_config(adapter, use_rslora=True)
    with pytest.raises(wb.UsageError, match="use_rslora on single experts"):
        load(folder, adapter)


ACCEPTED = {
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 32}},
    "lora_bias": {"lora_bias": True},
    "some_blocks": {"layers_to_transform": [0], "exclude_modules": ["up_proj"]},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "dense_parameter": {"target_parameters": ["self_attn.v_proj.weight"]},
    "block_diagonal": {"use_bdlora": peft.BdLoraConfig(["q_proj"], ["up_proj"], nblocks=2)},
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("option", ACCEPTED)
def test_an_accepted_option_acts_as_in_peft(option, tmp_path):
    folder = checkpoint("llama", attention_bias=True, mlp_bias=True)
    theirs = published(stock(folder), tmp_path / "theirs", target_modules=["q_proj", "up_proj"], **ACCEPTED[option])
    policy = load(folder, tmp_path / "theirs")
    assert agree(policy, theirs)
    run = trainer(policy, tmp_path / "run").fit(1, progress=False)
    assert run.metrics["logprob_gap/max"].max() < 1e-3
    assert agree(run.policy(), peft.PeftModel.from_pretrained(stock(folder), run.dir / "adapter"))
    assert agree(run.policy(), stock(run.export(tmp_path / "merged")))


@pytest.mark.filterwarnings("ignore")
def test_merging_into_tied_embeddings_leaves_the_output_layer_alone(tmp_path):
    folder = checkpoint("llama", tie_word_embeddings=True)
    theirs = published(stock(folder), tmp_path / "theirs", target_modules=["embed_tokens"])
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    run = trainer(load(folder, tmp_path / "theirs"), tmp_path / "run").fit(1, progress=False)
    assert agree(run.policy(), stock(run.export(tmp_path / "merged")))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3, 4]}, "trainable_token_indices"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
def test_another_option_is_refused_by_name(options, named, tmp_path):
    folder = checkpoint("llama", attention_bias=True, mlp_bias=True)
    published(stock(folder), tmp_path, **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(wb.UsageError, match=f"not plain LoRA.*{named}"):
        load(folder, tmp_path)


def test_an_adapter_on_llama_4s_router_is_refused_by_name(tmp_path):
    folder = checkpoint("llama4")
    published(stock(folder), tmp_path, target_modules=["q_proj", "router"])
    with pytest.raises(wb.UsageError, match=r"the router .*feed_forward\.router among"):
        load(folder, tmp_path)
