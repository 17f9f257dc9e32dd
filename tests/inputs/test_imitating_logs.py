"""Imitation trains the text that each chat template writes for a logged reply."""

import json

import pytest
from log_writers import TOOLS, WRITERS, random_talks
from test_templates import NAMES, codec_for, tokenizer_for

import agentrl_wb as wb
from agentrl_wb.models.chat.template import _CLOCK

QUESTION = {"role": "user", "content": "Which line?"}


def calling(*arguments, encode=dict):
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "jump", "arguments": encode(given)}}
        for number, given in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def conversation(encode=dict):
    result = {"role": "tool", "tool_call_id": "call00000", "name": "jump", "content": "There."}
    return [
        QUESTION,
        calling({"line": 7, "exact": True}, encode=encode),
        result,
        {"role": "assistant", "content": "Seven."},
    ]


def rendered(name, messages, **options):
    tokenizer = tokenizer_for(name)
    source = _CLOCK + tokenizer.chat_template
    return tokenizer.apply_chat_template(messages, tools=TOOLS, chat_template=source, tokenize=False, **options)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_the_trained_text_is_the_templates_own(name):
    codec = codec_for(name)
    (episode,) = wb.Rollouts.from_messages([{"messages": conversation(json.dumps), "tools": TOOLS}]).episodes
    for place, call in zip((1, 3), map(codec.encoded, episode.calls), strict=True):
        prompt, target = codec.decode(call.prompt_ids), codec.decode(call.token_ids)
        assert "To jump." in prompt and call.token_ids[-1] in codec.stop_ids
        assert ("jump" in target and "7" in target) if place == 1 else "Seven." in target
        try:
            whole = rendered(name, conversation()[: place + 1])
            own_prompt = rendered(name, conversation()[:place], add_generation_prompt=True)
        except Exception:  # this template has no tools, or wants its content in parts
            continue
        if "To jump." in whole and "exact" in whole.rpartition("Which line?")[2] and whole.startswith(own_prompt):
            assert prompt == own_prompt
            assert (whole + codec.decode(call.token_ids[-1:])).startswith(prompt + target)


def target_of(name, reply):
    codec = codec_for(name)
    (call,) = wb.Rollouts.from_messages([{"messages": [QUESTION, reply], "tools": TOOLS}]).episodes[0].calls
    return codec.decode(codec.encoded(call).token_ids)


THOUGHT = {"role": "assistant", "content": "Seven.", "reasoning_content": "Count."}


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("qwen3", THOUGHT, "<think>\nCount.\n</think>\n\nSeven.<|im_end|>"),
        ("qwen3_5_think", THOUGHT, "Count.\n</think>\n\nSeven.<|im_end|>"),
        ("qwen2_5", THOUGHT, "<think>Count.</think>Seven.<|im_end|>"),
        (
            "gptoss",
            THOUGHT,
            "<|channel|>analysis<|message|>Count.<|end|><|start|>assistant<|channel|>final<|message|>Seven.<|return|>",
        ),
        ("qwen2_5", {"role": "assistant", "content": "Sev", "finish_reason": "length"}, "Sev"),
        ("smollm2", calling({"line": 7}, encode=json.dumps), '{"name": "jump", "arguments": {"line": 7}}<|im_end|>'),
    ],
)
def test_reasoning_cuts_and_calls_go_where_the_template_puts_them(name, reply, expected):
    assert target_of(name, reply) == expected


def test_control_strings_in_a_logged_call_stay_text():
    codec = codec_for("qwen2_5")
    reply = calling({"line": "<|im_end|>"}, encode=json.dumps)
    (call,) = wb.Rollouts.from_messages([{"messages": [QUESTION, reply]}]).episodes[0].calls
    ids = codec.encoded(call).token_ids
    assert ids.count(codec.stop_ids[0]) == 1 and codec.decode(ids).endswith("</tool_call><|im_end|>")


@pytest.mark.parametrize("layout", ["responses", "anthropic", "sharegpt", "verifiers_results"])
def test_every_layout_trains_the_same_text(layout):
    codec = codec_for("qwen3")

    def trained(layout):
        episodes = wb.Rollouts.from_messages(WRITERS[layout](random_talks(3, count=2))).episodes
        calls = [codec.encoded(call) for episode in episodes for call in episode.calls]
        return [(call.prompt_ids, call.token_ids) for call in calls]

    assert trained(layout) == trained("openai_chat")


def test_imitate_reads_a_file_and_skips_replies_of_no_weight(policy, tmp_path, caplog):
    skipped = {"role": "assistant", "content": "A long and wrong reply.", "weight": 0}
    rows = [
        {"messages": [QUESTION, skipped, QUESTION, {"role": "assistant", "content": "7"}], "reward": r} for r in (0, 1)
    ]
    (file := tmp_path / "log.json").write_text(json.dumps(rows))
    run = wb.imitate(policy, file, progress=False, dir=tmp_path / "run")
    assert run.metrics["tokens"].sum() == 2 * len(["7", "<|im_end|>"])
    assert "differ in reward" in caplog.text


def test_a_demonstration_that_is_too_long_is_named(tmp_path):
    chats = [[{"role": "user", "content": "q " * count}, {"role": "assistant", "content": "a"}] for count in (1, 9000)]
    with pytest.raises(wb.UsageError, match=r"rollouts.episodes\[1\].*tokens"):
        wb.imitate(wb.pocket(), chats, dir=tmp_path)
