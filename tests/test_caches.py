"""What makes the loop fast never gives a stale or a shared result, and changes no number."""

import copy
import gc

import pytest
import torch
from safetensors.torch import save_file as save_with_torch
from test_templates import tokenizer_for, vocabulary
from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import PreTrainedTokenizerFast

import agentrl_wb as wb
from agentrl_wb.core.copies import deep_copy
from agentrl_wb.models.chat.codec import Codec
from agentrl_wb.models.chat.control_tokens import Controls
from agentrl_wb.models.local.forward import mode
from agentrl_wb.models.local.tree import TokenTree
from agentrl_wb.models.weights.adapters import get_weights, save_file

TOOL = {"type": "function", "function": {"name": "search", "description": "Find.", "parameters": {}}}


@pytest.fixture
def codec():
    return Codec(tokenizer_for("qwen3"))


@pytest.fixture(scope="module")
def pocket():
    return wb.pocket()


def question(text="What is 2+2?"):
    return [{"role": "user", "content": text}]


def test_an_edited_message_gets_a_new_prompt(codec):
    messages = question()
    codec.prompt(messages)
    messages[0]["content"] = "hello"
    assert "hello" in codec.decode(codec.prompt(messages).ids)
    assert "hello" not in codec.decode(codec.prompt(question()).ids)


def test_tools_and_templates_are_not_mixed_up(codec):
    plain = codec.prompt(question())
    assert "search" in codec.prompt(question(), [TOOL]).text
    assert codec.prompt(question()) == plain
    codec.tokenizer.chat_template = "Now: {{ messages[0].content }}"
    assert codec.prompt(question()).text == "Now: What is 2+2?"


def test_equal_values_of_other_types_are_not_mixed_up():
    codec = Codec(tokenizer_for("qwen3"), {"chat_template": "{% for m in messages %}{{m.content}}{{m.n}}{% endfor %}"})
    texts = [codec.prompt([{"role": "user", "content": "", "n": value}]).text for value in (1, True, 1.0)]
    assert texts == ["1", "True", "1.0"]


def test_a_sampled_reply_keeps_its_ids_after_the_same_text_was_cached():
    codec = Codec(tokenizer_for("qwen2_5"))
    first = codec.prompt(question())
    letters = [token for letter in "hello" for token in codec.controls.encode(letter)]
    reply = codec.reply(first, [*letters, codec.stop_ids[0]], None, ())
    typed, sampled, typed_again = (
        codec.prompt([*question(), {"role": "assistant", "content": text}, *question()]).ids
        for text in ("hello", reply, "hello")
    )
    assert sampled[len(first.ids) :][:5] == letters
    assert typed == typed_again != sampled


def test_editing_a_result_changes_no_later_one(pocket):
    (first,) = pocket.ask(["Which door?"], choices=["north", "south"])
    expected = copy.deepcopy(first)
    for items in (first.prompt_ids, first.token_ids, first.pieces, pocket.codec.prompt(first.messages, None, True).ids):
        items.clear()
    first.messages[0]["content"] = "Edited."
    assert pocket.ask(["Which door?"], choices=["north", "south"]) == [expected]


def test_the_caches_are_bounded(codec):
    codec.prompt(question("long " * 1000))
    assert codec._cached_prompt.cache_info().currsize == 0
    for number in range(600):
        codec.prompt(question(str(number)))
    assert codec._cached_prompt.cache_info().currsize == codec.controls._cached_ids.cache_info().currsize == 512


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("habit", ["lstrip", "rstrip", "normalized"])
def test_stretches_give_the_ids_of_the_whole_text(kind, habit):
    backend = Tokenizer.from_str(vocabulary(kind))
    backend.normalizer = normalizers.Strip()
    odd = AddedToken("<a>", special=True, **{"normalized": False, habit: True})
    backend.add_special_tokens([odd, AddedToken("<b>", special=True, normalized=False)])
    controls = Controls(PreTrainedTokenizerFast(tokenizer_object=backend), "")
    for text in ("<a>", "four <a> four<b> \n<a><a> <b>four", " <b> <a> think ", "<b>hello<a>  "):
        assert controls.encode(text) == backend.encode(text).ids
        assert controls.encode(text, continuing=True) == backend.encode(f"<b>{text}").ids[1:]


def test_a_tree_matches_more_as_it_grows_and_guards_the_paths_that_it_keeps():
    tree = TokenTree()
    tree.add([5, 6])
    assert tree.match([5, 6, 7]).tolist() == [0, 1]
    tree.add([5, 6, 7])
    assert tree.match([5, 6, 7]).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="read-only"):
        tree.match([5, 6, 7])[0] = 9


@pytest.mark.parametrize(("turns", "keep_first"), [(0, False), (0, True), (2, False)])
def test_a_window_plays_as_the_layer_does(turns, keep_first):
    class AsLayer(wb.agents.Window):
        pass

    env = wb.envs.FrozenLake()
    windows = (kind(turns, keep_first=keep_first) for kind in (wb.agents.Window, AsLayer))
    joined, layered = (wb.rollout(wb.Random(), env, tasks=2, group_size=4, agent=window) for window in windows)
    assert joined == layered
    first, second, *_ = max(joined.episodes, key=lambda episode: len(episode.turns)).calls
    assert first.messages[0] is not second.messages[0]


def test_a_copied_task_shares_nothing_that_can_change():
    task = wb.Task("a", data={"answers": ["1"]})
    twin = deep_copy(task)
    assert twin == task
    twin.data["answers"].append("2")
    assert task.data == {"answers": ["1"]}


def test_free_text_in_bfloat16_can_be_trained_after_it_was_sampled():
    policy = wb.pocket(dtype="bfloat16").trainable()
    calls = policy.ask(["Repeat: red fox"], sampling=wb.Sampling(max_new_tokens=2))
    with mode(policy.model, training=True):
        assert all(module.training for module in policy.model.modules())
        (scores,) = policy.scores(calls)
        scores.logp.sum().backward()
    assert not any(module.training for module in policy.model.modules())
    assert any(weight.grad.any() for weight in policy.model.parameters() if weight.grad is not None)


def test_weights_are_named_as_peft_and_saved_as_safetensors_would(pocket, tmp_path):
    from peft import get_peft_model_state_dict

    model = pocket.trainable().model
    weights = get_weights(model)
    assert list(weights) == list(get_peft_model_state_dict(model))
    for tensors in (weights | {"step": torch.tensor(3.0)}, {"half": torch.ones(2, dtype=torch.bfloat16)}, {}):
        save_file(tensors, tmp_path / "ours", {"format": "pt"})
        save_with_torch(tensors, tmp_path / "theirs", {"format": "pt"})
        assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_the_collector_is_as_it_was_between_steps(pocket, tmp_path):
    usual = gc.get_threshold()
    trainer = wb.Trainer(pocket, wb.envs.Courier(3), tasks_per_step=1, group_size=2, eval_tasks=0, dir=tmp_path)
    assert {gc.get_threshold() for _ in trainer.steps(1, progress=False)} == {usual}
