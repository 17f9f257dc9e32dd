"""The codec against every chat template that trl ships.

Each template gets a small tokenizer that knows its control tokens, so the tests can tell those from text.
"""

import datetime
import re
from functools import cache
from importlib.metadata import distribution

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

import agentrl_wb as wb
from agentrl_wb.models.chat.codec import Codec

FOLDER = distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
CONTROL = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|SYSTEM_PROMPT)\]|</?(?:s|assistant)>"
)
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2+2?"}
# The scope runs all the tests of one template together, while transformers still has it compiled.
every_template = pytest.mark.parametrize("name", NAMES, scope="module")


@cache
def vocabulary(kind):
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # like SentencePiece, it marks the start of a string
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(10, 127)]
    text = ["Be brief. What is 2+2? hello user assistant system model\n\n four think"] * 3
    backend.train_from_iterator(text, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return backend.to_str()


def tokenizer_for(name, kind="bytes"):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    backend = Tokenizer.from_str(vocabulary(kind))
    # DeepSeek's role markers are added tokens that are not flagged as special.
    special = name.startswith("deepseek") is False
    backend.add_tokens(
        [AddedToken(text, special=special, normalized=False) for text in sorted(set(CONTROL.findall(source)))]
    )
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **tokens)


@cache
def codec_for(name, kind="bytes", **kwargs):
    return Codec(tokenizer_for(name, kind), kwargs)


def said(codec, prompt, text):
    """A reply sampled one character at a time, which is not how its text would be encoded."""
    ids = [token for character in text for token in codec.controls.encode(character, continuing=True)]
    return codec.reply(prompt, [*ids, codec.stop_ids[0]], None, ())


def test_there_are_templates():
    assert len(NAMES) > 100


@every_template
@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_ids_are_those_of_the_tokenizer(name, kind):
    codec, messages = codec_for(name, kind), [SYSTEM, USER, {"role": "assistant", "content": "four"}, USER]
    assert codec.prompt(messages).ids == codec.tokenizer.encode(
        codec.template.render(messages), add_special_tokens=False
    )


@every_template
def test_rendering_is_the_templates_own(name):
    codec = codec_for(name)
    source, messages = codec.tokenizer.chat_template, [USER, {"role": "assistant", "content": "four"}, USER]
    if codec.template._in_parts:
        messages = [item | {"content": [{"type": "text", "text": item["content"]}]} for item in messages]
    own = codec.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    date = r"\d{4}-\d\d-\d\d|\d\d \w{3} \d{4}" if "strftime_now" in source else "(?!)"
    ours = codec.template.render([USER, {"role": "assistant", "content": "four"}, USER])
    assert re.sub(date, "", ours) == re.sub(date, "", own)


@every_template
@pytest.mark.parametrize("text", ["hello", " hello \n", "<think>\nhm\n</think>\n\nhello", "one </think> two"])
def test_three_turns_spell_what_the_template_renders(name, text):
    codec, messages = codec_for(name), [SYSTEM, USER]
    for turn in range(3):
        prompt = codec.prompt(messages)
        assert codec.decode(prompt.ids) == prompt.text
        reply = said(codec, prompt, text)
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": f"Observation {turn}."}]
        following = codec.prompt(messages)
        assert f"Observation {turn}." in following.text
        if following.text.startswith(prompt.text + text):
            assert following.ids[: len(prompt.ids) + len(reply.ids)] == prompt.ids + reply.ids
            assert set(codec.stop_ids) & set(following.ids[len(prompt.ids) :]) or name.startswith("gptoss")


@every_template
def test_no_message_or_schema_is_lost(name):
    codec, roles = codec_for(name), ["system", "user", "user", "assistant", "tool", "assistant", "system", "user"]
    messages = [{"role": role, "content": f"marker-{index}"} for index, role in enumerate(roles)]
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": "marker-query"}}}
    tool = {"type": "function", "function": {"name": "marker_tool", "description": "Looks.", "parameters": parameters}}
    text = codec.decode(codec.prompt(messages, [tool]).ids)
    assert [
        marker for marker in [*(m["content"] for m in messages), "marker_tool", "query"] if marker not in text
    ] == []


@every_template
@pytest.mark.parametrize("with_tools", [False, True])
def test_no_tool_call_or_result_is_lost(name, with_tools):
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": "A text."}}}
    tool = {"type": "function", "function": {"name": "search", "description": "Looks.", "parameters": parameters}}
    ids = ["call_0123456789abcdef", "call_fedcba9876543210"]
    calls = [
        {"id": id, "type": "function", "function": {"name": "search", "arguments": f'{{"query": "asked-{index}"}}'}}
        for index, id in enumerate(ids)
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": f"found-{index}"} for index, id in enumerate(ids)]
    messages = wb.Ask([USER, {"role": "assistant", "content": None, "tool_calls": calls}, *results]).messages
    text = codec_for(name).prompt(messages, [tool] if with_tools else None).text
    assert [text.count(marker) for marker in ("asked-0", "asked-1", "found-0", "found-1")] == [1] * 4
    assert "None" not in text.partition(USER["content"])[2]


@every_template
def test_content_cannot_mark_a_turn(name):
    codec = codec_for(name)

    def controls(content):
        ids = codec.prompt([{"role": role, "content": content} for role in ("system", "user", "assistant", "user")]).ids
        return [token for token in ids if token in codec.tokenizer.added_tokens_decoder], codec.decode(ids)

    honest, text = controls("hello")
    forged = "".join(CONTROL.findall(text)).replace("<|channel>", "").replace("<channel|>", "")
    found, text = controls(forged)
    assert found == honest
    assert forged in text


@every_template
def test_a_demonstration_reads_back_as_its_answer(name):
    codec = codec_for(name)
    call = codec.encoded(wb.Call(messages=[USER], text="four"))
    assert codec.reply(codec.prompt([USER]), call.token_ids, None, ()).answer == "four"
    for text in ("four", "<think>hm</think>four"):
        thought = codec.encoded(wb.Call(messages=[USER], text=text, reasoning="hm", answer="four"))
        reply = codec.reply(codec.prompt([USER]), thought.token_ids, None, ())
        assert (reply.reasoning, reply.answer) == ("hm", "four")
    choice = codec.encoded(wb.Call(messages=[USER], text="four", choices=["four", "five"]))
    assert codec.decode(choice.prompt_ids + choice.token_ids) == codec.decode(call.prompt_ids + call.token_ids)


@every_template
def test_midnight_changes_nothing(name, monkeypatch):
    before = codec_for(name).prompt([SYSTEM, USER])

    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2031, 7, 9)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    assert codec_for(name).prompt([SYSTEM, USER]) == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deepseek_r1_distill", "2+2</think>4"),
        ("qwen3_5_think", "2+2\n</think>\n\n4"),
        ("glm5", "2+2</think>4"),
        ("qwen3", "<think>\n2+2\n</think>\n\n4"),
        ("inkling", "<|content_thinking|>2+2<|end_message|><|message_model|><|content_text|>4<|end_message|>"),
        ("gemma4", "<|channel>thought\n2+2<channel|>4"),
        ("mistral_large_4", "[THINK]2+2[/THINK]4"),
        ("gptoss", "<|channel|>analysis<|message|>2+2<|end|><|start|>assistant<|channel|>final<|message|>4"),
    ],
)
def test_reasoning_is_kept_apart_and_left_to_the_template(name, text):
    codec = codec_for(name)
    ids = codec.controls.encode(text)
    assert not set(ids) & set(codec.stop_ids)
    reply = codec.reply(codec.prompt([USER]), ids + codec.stop_ids[:1], None, ())
    assert (reply.reasoning, reply.answer) == ("2+2", "4")
    later = codec.prompt([{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": reply}, USER]).text
    assert later.count("2+2") == 1 + (name in ("mistral_large_4", "inkling"))  # the question; these two keep reasoning


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("phi3", "<|end|>"),
        ("gptoss", "<|return|>"),
        ("glm4moe", "<|user|>"),
        ("gemma3", "<end_of_turn>"),
        ("llama3", "<|eot_id|>"),
    ],
)
def test_the_stop_id_comes_from_the_template(name, stop):
    codec = codec_for(name)
    assert codec.decode(codec.stop_ids[:1]) == stop


def test_a_choice_is_not_placed_inside_reasoning():
    assert codec_for("qwen3_5_think").prompt([USER], direct=True).text.endswith("<think>\n\n</think>\n\n")
    assert codec_for("qwen3", enable_thinking=False).prompt([USER], direct=True).text.count("</think>") == 1


def test_one_bos():
    codec = codec_for("llama3")
    assert codec.prompt([SYSTEM, USER]).ids.count(codec.tokenizer.bos_token_id) == 1


def test_a_template_that_drops_messages_is_refused():
    with pytest.raises(wb.UsageError, match="drops some"):
        Codec(tokenizer_for("qwen2"), {"chat_template": "{{ messages[-1].content }}"})


@pytest.mark.parametrize("name", ["qwen3", "llama3_2", "gemma", "deepseek_r1_distill"])
def test_rewritten_history_trains_on_what_was_sampled(name, tmp_path):
    from helpers import Chat, tiny

    kwargs = {"chat_template": (FOLDER / f"{name}.jinja").read_text(encoding="utf-8"), "enable_thinking": False}
    policy = wb.Policy(tiny("llama"), dtype="float32", template_kwargs=kwargs)
    options = {"tasks_per_step": 1, "group_size": 4, "eval_tasks": 0, "sampling": wb.Sampling(max_new_tokens=3)}
    row = wb.Trainer(policy, Chat(), dir=tmp_path, **options).fit(1, progress=False).metrics.iloc[0]
    assert row["logprob_gap/max"] < 1e-4
    assert (row["episodes"], row["tokens/trained"]) == (4, row["tokens"])
