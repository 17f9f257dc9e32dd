"""Functions as tools, in each model's own format."""

import asyncio
import functools
import json
import time
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pytest
from test_templates import NAMES, codec_for

import agentrl_wb as wb
from agentrl_wb.core.tool_calls import ANY_FORMAT, TEXT_PROTOCOL, find_calls, unmarked

TASK = wb.Task(data={"question": "What is 1 + 2?", "answer": "3"})


def add(a: int, b: int = 2) -> int:
    """Add two numbers."""
    return a + b


def call(name="add", **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def play(env, *replies, **options):
    script = iter(replies)
    return wb.rollout(wb.Scripted(lambda *_: next(script)), env, [TASK], 1, **options).episodes[0]


def results(functions, reply):
    return [message["content"] for message in play(wb.ToolEnv(functions), reply, "3").turns[0].next_observation]


@pytest.mark.parametrize("name", NAMES)
def test_a_model_is_told_a_format_that_the_environment_reads(name):
    codec, tools = codec_for(name), wb.ToolEnv([add]).tools
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "@asked@"}]
    answered = [*asked, {"role": "assistant", "content": call(a=1)}, {"role": "tool", "content": "@result@"}]
    text = codec.template.render(answered, tools)
    assert all(part in text for part in ("Add two numbers.", "@result@")) and ANY_FORMAT not in text
    assert (TEXT_PROTOCOL in text) != codec.template.calls_are_readable
    if codec.template.calls_are_readable:
        native = {"id": "a" * 9, "type": "function", "function": {"name": "add", "arguments": {"a": 40, "b": 2}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [native]}
        written = codec.template._apply([*asked, reply], unmarked(tools), prompt=False).partition("@asked@")[2]
        assert results([add], written) == ["42"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2"])
def test_qwen_and_llama_use_their_own_format(name):
    assert codec_for(name).template.calls_are_readable


def test_other_environments_schemas_come_with_no_protocol(policy):
    messages, tools = [{"role": "user", "content": "Hi"}], wb.ToolEnv([add]).tools
    assert [TEXT_PROTOCOL in policy.codec.prompt(messages, t).text for t in (tools, unmarked(tools))] == [True, False]


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        (call("sub", a=1), "no tool 'sub'. Choose from: add"),
        (call(b=1), "a: Field required"),
        (call(a="one"), "a: Input should be a valid integer"),
        (call(a=1, c=1), "c: Extra inputs"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1', "not valid JSON"),
        ("{'name': 'add', 'arguments': {}}", "not valid JSON"),
        ("<tool_call>add(1)</tool_call>", "not valid JSON"),
        ('<tool_call>{"arguments": {}}</tool_call>', 'no "name"'),
        ("<tool_call>[]</tool_call>", 'no "name"'),
        ('{"name": "add", "arguments": [1]}', "not a JSON object"),
        ("<function=add><parameter=a>1", "</function> is missing"),
        ("<tool_call>" + "[" * 10**5, "not valid JSON"),
        (call(a=1) * 17, "may make 16 calls"),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_call_gets_feedback_and_counts(reply, feedback):
    episode = play(wb.ToolEnv([add]), reply, "3")
    assert feedback in episode.turns[0].next_observation[-1]["content"] and episode.turns[0].info["errors"] == 1
    assert episode.valid and episode.success


def test_a_call_in_the_reasoning_is_not_made():
    (turn,) = play(wb.ToolEnv([add]), f"<think>I could say {call(a=1)}</think>3").turns
    assert (turn.action, turn.reward) == ("3", 1) and "add" in turn.reasoning


def test_several_calls_are_answered_in_order():
    assert results([add], "".join(f"<tool_call>\n{call(a=n)}\n</tool_call>\n" for n in (1, 5))) == ["3", "7"]


def test_a_call_inside_an_argument_is_only_text():
    assert [found.name for found in find_calls(call("echo", text=f"<tool_call>{call()}</tool_call>"))] == ["echo"]


@dataclass
class Point:
    x: int
    y: int


def test_arguments_arrive_with_their_types():
    def draw(points: list[Point], title: str, schema: Literal["a", "b"] = "a", scale: float | None = None):
        return [points[0].x, title, schema, scale]

    values = {"points": '[{"x": 1, "y": 2}]', "title": "007", "scale": "2"}
    xml = "<function=draw>" + "".join(f"<parameter={k}>\n{v}\n</parameter>" for k, v in values.items()) + "</function>"
    assert results([draw], xml) == ['[1, "007", "a", 2.0]']
    assert list(wb.ToolEnv([draw]).tools[0]["function"]["parameters"]["properties"]) == [
        "points",
        "title",
        "schema",
        "scale",
    ]


def test_a_partials_own_arguments_are_hidden_and_fixed():
    tool = functools.partial(add, b=10)
    assert results([tool], call(a=1)) == ["11"] and "Extra inputs" in results([tool], call(a=1, b=0))[0]


def test_async_tools_work_inside_a_running_loop_and_stop_at_the_timeout():
    async def nap(seconds: float):
        loops.add(asyncio.get_running_loop())
        try:
            await asyncio.sleep(seconds)
        finally:
            woke.append(seconds)

    async def notebook():
        return results([nap], call("nap", seconds=0) * 2)

    loops, woke, env = set(), [], wb.ToolEnv([nap])
    assert asyncio.run(notebook()) == ["null", "null"] and len(loops) == 1
    env.timeout = 0.2
    with pytest.raises(wb.RolloutError, match=r"no answer within 0\.2"):
        play(env, call("nap", seconds=100))
    time.sleep(0.2)
    assert woke[-1] == 100


@pytest.mark.parametrize(("text", "feedback"), [("sqrt(4)", "NameError"), ("__import__('sys').exit()", "SystemExit")])
def test_what_a_tool_evaluates_is_the_agents_doing(text, feedback):
    def calculate(text: str):
        return eval(text, {})

    assert feedback in results([calculate], call("calculate", text=text))[0]


def test_gold_answers_from_pandas_are_understood():
    frame = pd.DataFrame({"question": "?", "answer": pd.Series([np.array(["3", "4"]), 4.0, 4.5, None, np.nan])})
    played = wb.rollout(wb.Scripted(lambda *_: "4"), wb.ToolEnv([add]), wb.load_tasks(frame), 1)
    assert [episode.turns[0].env_reward for episode in played.episodes] == [1, 1, 0, None, None]


def test_an_outage_is_not_the_agents_failure():
    def fetch():
        raise ConnectionError("down")

    with pytest.raises(wb.RolloutError, match="down"):
        play(wb.ToolEnv([fetch]), call("fetch"))


def test_each_episode_has_its_own_copy_of_a_tools_object():
    class Tally:
        count = 0

        def bump(self):
            self.count += 1
            return self.count

    played = wb.rollout(wb.Scripted(lambda *_: call("bump")), wb.ToolEnv([Tally().bump], max_turns=2), [TASK], 3)
    assert {episode.turns[-1].next_observation[0]["content"] for episode in played.episodes} == {"2"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wb.ToolEnv([lambda x: x]), "a name in plain letters"),
        (lambda: wb.ToolEnv([add, add]), "same name"),
        (lambda: wb.ToolEnv([min]), "no signature"),
        (lambda: play(wb.ToolEnv([add], "{query}")), "no field 'query'. It has \\['question', 'answer'\\]"),
    ],
)
def test_a_mistake_in_setting_up_is_named(make, message):
    with pytest.raises(wb.UsageError, match=message):
        make()


def test_malformed_replies_are_trained_on_and_an_edited_tool_is_noticed(train, monkeypatch):
    options = {"tasks": [TASK], "sampling": wb.Sampling(max_new_tokens=4)}
    run = train(wb.ToolEnv([add], grade=lambda answer, task: len(answer) % 3), **options).fit(1)
    assert run.metrics["grad_norm"][0] > 0 and run.metrics["excluded"][0] == 0
    monkeypatch.setattr(add, "__defaults__", (3,))
    with pytest.raises(wb.UsageError, match="other settings"):
        train(wb.ToolEnv([add], grade=lambda answer, task: len(answer) % 3), **options)


def test_a_default_that_is_a_local_variable_is_that_very_object():
    notes = []

    def note(text: str, notes=notes):
        notes.append(text)

    env = wb.ToolEnv([note])
    env.reset(wb.Task(data={"question": "?"}))
    env.step('{"name": "note", "arguments": {"text": "kept"}}')
    assert notes == ["kept"]


def test_a_number_too_long_to_write_is_feedback():
    def power(exponent: int):
        return 10**exponent

    env = wb.ToolEnv([power])
    env.reset(wb.Task(data={"question": "?"}))
    (result,) = env.step('{"name": "power", "arguments": {"exponent": 5000}}').observation
    assert result["content"].startswith("Error: ValueError")
