"""Calls and reasoning as text, from any model: what is read, what gets feedback, and what stays an answer."""

import json
import random
import time
from datetime import timedelta

import pytest
from call_writers import assert_same_calls, random_calls

import agentrl_wb as wb
from agentrl_wb.core.text import split_reasoning
from agentrl_wb.core.tool_calls import ToolCall, find_calls, text_beside_calls
from agentrl_wb.envs.tools.near_misses import attempted_tool


def deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def gemma(value):
    if isinstance(value, str):
        return f"<escape>{value}<escape>"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    return "[" + ",".join(map(gemma, value)) + "]" if isinstance(value, list) else dumps(value)


def each(form, arguments, write=lambda value: value if isinstance(value, str) else dumps(value), between=""):
    return between.join(form.format(key, write(value)) for key, value in arguments.items())


# What models write, beyond the templates that trl ships: the text before the calls, each call, between two, and after.
WRITERS = {
    "harmony": (
        "",
        lambda n, a: f"<|channel|>commentary to=functions.{n} <|constrain|>json<|message|>{dumps(a)}",
        "\n",
        "",
    ),
    "harmony, analysis": ("", lambda n, a: f"<|channel|>analysis to=functions.{n} code<|message|>{dumps(a)}", "\n", ""),
    "harmony, recipient first": (
        "",
        lambda n, a: f" to=functions.{n}<|channel|>commentary <|constrain|>json<|message|>{dumps(a)}",
        "\n",
        "",
    ),
    "functiongemma": ("", lambda n, a: f"<start_function_call>call:{n}{gemma(a)}<end_function_call>", "", ""),
    "llama 4": ("<|python_start|>[", lambda n, a: f"{n}({each('{}={}', a, repr, ', ')})", ", ", "]<|python_end|>"),
    "lfm": ("<|tool_call_start|>[", lambda n, a: f"{n}({each('{}={}', a, repr, ', ')})", ", ", "]<|tool_call_end|>"),
    "olmo": ("<function_calls>", lambda n, a: f"{n}({each('{}={}', a, json.dumps, ', ')})", "\n", "</function_calls>"),
    "deepseek v3": (
        deepseek("<|tool~calls~begin|>"),
        lambda n, a: (
            deepseek("<|tool~call~begin|>function<|tool~sep|>")
            + f"{n}\n```json\n{dumps(a)}\n```"
            + deepseek("<|tool~call~end|>")
        ),
        "\n",
        deepseek("<|tool~calls~end|>"),
    ),
    "deepseek v3.1": (
        deepseek("<|tool~calls~begin|>"),
        lambda n, a: deepseek(f"<|tool~call~begin|>{n}<|tool~sep|>") + dumps(a) + deepseek("<|tool~call~end|>"),
        "",
        deepseek("<|tool~calls~end|>"),
    ),
    "kimi": (
        "<|tool_calls_section_begin|>",
        lambda n, a: f"<|tool_call_begin|>functions.{n}:0<|tool_call_argument_begin|>{dumps(a)}<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "cohere": (
        "<|START_ACTION|>[\n",
        lambda n, a: dumps({"tool_call_id": "0", "tool_name": n, "parameters": a}),
        ",\n",
        "\n]<|END_ACTION|>",
    ),
    "minimax": (
        "<minimax:tool_call>\n",
        lambda n, a: f'<invoke name="{n}">\n' + each('<parameter name="{}">{}</parameter>\n', a) + "</invoke>",
        "\n",
        "\n</minimax:tool_call>",
    ),
    "seed": (
        "<seed:tool_call>\n",
        lambda n, a: f"<function={n}>\n" + each("<parameter={}>\n{}\n</parameter>\n", a) + "</function>",
        "\n",
        "\n</seed:tool_call>",
    ),
    "nemotron 2": ("<TOOLCALL>[", lambda n, a: dumps({"name": n, "arguments": a}), ", ", "]</TOOLCALL>"),
    "granite": ("<|tool_call|>[", lambda n, a: dumps({"name": n, "arguments": a}), ", ", "]"),
    "mistral nemo": ("[TOOL_CALLS][", lambda n, a: dumps({"name": n, "arguments": a, "id": "a" * 9}), ", ", "]"),
    "llama 3.1": ("", lambda n, a: f"<function={n}>{dumps(a)}</function>", "", ""),
}


def written(family, calls):
    before, write, between, after = WRITERS[family]
    return before + between.join(write(*call) for call in calls) + after


def gets_feedback(reply):
    def add(a: int) -> int:
        return a

    env = wb.ToolEnv([add])
    env.reset(wb.Task(data={"question": "?", "answer": "3"}))
    step = env.step(reply)
    return not step.done and step.info["errors"] > 0


@pytest.mark.parametrize("family", WRITERS)
def test_random_calls_are_read_back(family):
    rng = random.Random(family)
    for _ in range(30):
        calls = random_calls(rng, rng.randint(1, 3))
        reply = "Voilà.\n" + written(family, calls)
        assert_same_calls(find_calls(reply), calls)
        assert text_beside_calls(reply) == "Voilà."


@pytest.mark.parametrize("family", WRITERS)
def test_a_cut_call_is_whole_or_a_problem(family):
    call = ("add", {"a": [1, {"b": "it's"}], "c": "two\nlines"})
    reply = written(family, [call])
    for end in range(reply.index("add") + len("add"), len(reply)):
        found = find_calls(reply[:end])
        if not found:
            assert attempted_tool(reply[:end], ["add"]), reply[:end]
        elif not found[-1].problem:
            assert_same_calls(found, [call])


@pytest.mark.parametrize("family", WRITERS)
def test_damage_never_raises(family):
    rng = random.Random(family)
    for _ in range(60):
        reply = written(family, random_calls(rng, 2))
        start = rng.randrange(len(reply))
        reply = reply[:start] + rng.choice(["", "\\", "'", "\0", "\ud800", "]"]) + reply[start + rng.randrange(4) :]
        assert all(call.problem or isinstance(call.arguments, dict) for call in find_calls(reply))


@pytest.mark.parametrize(
    "reply",
    [
        "<acme:tool_use>add 1</acme:tool_use>",
        '<|tools_prefix|>[{"add": {"a": 1}}]<|tools_suffix|>',
        "```tool_code\nprint(default_api.add(a=1))\n```",
        '<|act|>add<|with|>{"a": 1}',
        "<|invoke|>add(a=1)<|done|>",
        '>>>add\n{"a": 1}',
        '\u273fFUNCTION\u273f: add\n\u273fARGS\u273f: {"a": 1}',
        "**Action:** add\n**Action Input:** 1",
        "name: add\narguments:\n  a: 1",
        '<tool name="add"><a>1</a></tool>',
        '<function name="add"><param name="a">1</param></function>',
        "<use_mcp_tool>\n<tool_name>add</tool_name>\n</use_mcp_tool>",
        "<add>\n<a>1</a>\n</add>",
        '<add a="1"/>',
        "[CALL]add(1)[/CALL]",
        "Let me see.\n```python\nadd(a=1)\n```",
        "add(\n    a=1,\n)",
        "add(a=1, b",
        "[add(a=1)]",
        "Sure.[add(a=1)]",
        "Sure.call:add{a:1}",
        'analysisHm.assistantcommentary to=functions.add json{"a": 1}',
        'add{"a": 1}',
        '{"name": "ad',
        '<tool_call>{"name": "add", "input": {"a": 1}}</tool_call>',
        '<|channel|>commentary <|constrain|>json<|message|>{"a": 1}',
        "<|channel|>analysis to=python code<|message|>print(1)",
        '<|channel|>analysis to=browser.search<|message|>{"query": "sum"}',
        "<|tool_call_start|>[add(1)]<|tool_call_end|>",
        "<|tool_call_start|>[add(a=1+2)]<|tool_call_end|>",
        "<|tool_call_start|>[add(a='1' b='2')]<|tool_call_end|>",
        "<function_calls>add(a=__import__('os').getpid())</function_calls>",
        "<|tool_call>call:add{a:one}<tool_call|>",
        "<function=add><parameter=a>1</parameter> or 2 </function>",
        "Action 1: Add[1]",
        "Action: add: 1",
        "Action: add Action Input: 1",
        '{"action": "Add", "action_input": 1}',
        "```python\nprint(default_api.add(a=1))\n```",
        pytest.param("<add>\n<a>" + "1" * 3000 + "</a>\n</add>", id="long tags"),
    ],
)
def test_a_foreign_or_damaged_call_gets_feedback(reply):
    assert gets_feedback(reply)


@pytest.mark.parametrize(
    "reply",
    [
        "add",
        "I used add(1, 2), and it gave 3.",
        'The tool "add" takes {"a": 1}.',
        "The tools are:\n- add(a)\n- count(rows)",
        "Add (carefully) the two (2)",
        "Count: 3",
        "<b>add</b>",
        "SELECT\n  COUNT(*)\nFROM orders",
        "Here:\n```sql\nSELECT\ncount(*)\nFROM orders\n```",
        "def add(a, b):\n    return a + b\n\nadd(1, 2)",
        "```python\nseen = set()\nfor row in rows:\n    count(row)\n```",
        "```js\nconst x = 1;\nadd(x, 2);\n```",
        '{"name": "Ada", "count": 3}',
        "The link is /mail?to=add and it works.",
        "to=5",
        "<tool_call_id>7</tool_call_id>",
        "import functools\nfunctools.reduce(add, [1])",
        "答えは add を使うと 3 です。",
        '{"name": "Python", "year": 1991}',
        "Python [1] was first released in 1991 [2].",
        "The result:\n```python\n{'a': 1}\n```",
        "select city,\n  count(*)\nfrom orders",
        "<answer>\nSELECT city,\n  COUNT(*)\nFROM orders\n</answer>",
    ],
)
def test_an_answer_that_mentions_a_tool_stays_an_answer(reply):
    assert find_calls(reply) == [] and attempted_tool(reply, ["add", "count", "select", "python"]) is None


def test_a_value_may_hold_the_tags_of_its_format_or_lack_its_closing_tag():
    code = "print('</parameter>', '</function>')"
    assert find_calls(f"<function=run><parameter=code>{code}</parameter></function>")[0].arguments == {"code": code}
    reply = "<function=add>\n<parameter=a>\n1\n<parameter=b>\n2\n</function>\n</tool_call>"
    assert find_calls(reply) == [ToolCall("add", {"a": "1", "b": "2"}, xml=True)]


@pytest.mark.parametrize(
    "reply",
    [
        "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value><arg_key>b</arg_key>2</arg_value></tool_call>",
        "<tool_call>add<arg_key>a</arg_key><arg_value>1\nb</arg_key><arg_value>2</arg_value></tool_call>",
        "<tool_call>add<arg_key>a</arg_key><arg_value>1\n<tool_call>now</tool_call>",
        "<tool_call><function=add><parameter=a>1</tool_call><tool_call><function=now></function></tool_call>",
        "<function=add><parameter=a>1</function> Next: <function=add><parameter=b>2</parameter></function>",
        '<invoke name="add"><parameter name="a">1<invoke name="now"></invoke>',
        "<function=add><parameter=a>1</parameter><parameter=a>2</parameter></function>",
        "<|tool_call_start|>[add(a='1')]\n[add(a='2')]<|tool_call_end|>",
    ],
)
def test_a_value_never_swallows_or_replaces_another(reply):
    (call,) = find_calls(reply)
    assert call.problem


def test_a_value_ends_with_its_call_and_no_sooner():
    reply = '<invoke name="add"><parameter name="a">1</invoke>\n<invoke name="now"></invoke>'
    assert find_calls(reply) == [ToolCall("add", {"a": "1"}, xml=True), ToolCall("now", {}, xml=True)]
    (call,) = find_calls("<function=find><parameter=text><function=add></parameter></function>")
    assert call.arguments == {"text": "<function=add>"}
    (call,) = find_calls("<|tool_call_start|>[run(code='x = [f('a')] * 2')]<|tool_call_end|>")
    assert call.arguments == {"code": "x = [f('a')] * 2"}


@pytest.mark.parametrize("family", [*WRITERS, "glm"])
def test_each_format_gives_a_tool_the_same_values(family):
    received = []

    def install(code: str, version: str, wait: timedelta, tags: list[str], limit: int | None = 1):
        received.append((code, version, wait, tags, limit))

    arguments = {"code": "007", "version": 3.0, "wait": 60, "tags": ["1"], "limit": None}
    glm = "<tool_call>install" + each("<arg_key>{}</arg_key><arg_value>{}</arg_value>", arguments) + "</tool_call>"
    env = wb.ToolEnv([install])
    env.reset(wb.Task(data={"question": "?"}))
    env.step(glm if family == "glm" else written(family, [("install", arguments)]))
    assert received == [("007", "3.0", timedelta(minutes=1), ["1"], None)]


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.add<|message|>{"a": 1}'


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        (THOUGHT + "<|channel|>final<|message|>3<|return|>", "Hm.", "3"),
        ("<|start|>assistant" + THOUGHT + "<|channel|>final <|constrain|>json<|message|>{}", "Hm.", "{}"),
        (THOUGHT + THOUGHT + CALL + "<|call|>", "Hm.\n\nHm.", CALL),
        (THOUGHT + "<|channel|>commentary<|message|>So.<|end|><|start|>assistant" + CALL, "Hm.", f"So.\n{CALL}"),
        ("<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>3", "So.", "3"),
        ("<|channel|>analysis<|message|>Use to=functions.add", "Use to=functions.add", ""),
        (THOUGHT + "<|channel|>fin", "Hm.", ""),
        (" to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>3", "Hm.", "3"),
        ("<|channel>thought\nHm.\n<channel|>3", "Hm.", "3"),
        ("[THINK]Hm.[/THINK]3", "Hm.", "3"),
        ("<seed:think>Hm.</seed:think>3", "Hm.", "3"),
        ("Hm.\n</think>\n\n3", "Hm.", "3"),
        ("<think>Hm. It is 3", "Hm. It is 3", ""),
        ("Write </think> to end.", "", "Write </think> to end."),
    ],
)
def test_reasoning_is_split_off(reply, reasoning, answer):
    assert split_reasoning(reply) == (reasoning, answer)


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [
        ("", '{"name": 1}', '"arguments"'),
        ("", '{"name":', ""),
        ("", "<tool_call>", ""),
        ("", "<|channel|>", ""),
        ("", "add(\t", ")x"),
        ("", "[add(a=", ""),
        ("add(", "x\n", ""),
        ("", "```a\n", "add"),
        ("add", " ", "x"),
        ("add\n", "select a\n", ""),
        ("<tool_call>add", "<arg_key>a</arg_key><arg_value>1", ""),
        ("add", "\n", "x"),
        ("<function=add><parameter=a>", "</parameter> ", ""),
        ("<|tool_call>call:add{a:", "[", ""),
        ("<function_calls>add(a=", "[", ""),
        ("<|tool_call_start|>[add(a=", "' ", ""),
    ],
)
def test_long_text_is_read_in_linear_time(start, repeated, end):
    reply = start + repeated * (60_000 // len(repeated)) + end
    began = time.process_time()
    split_reasoning(reply)
    calls = find_calls(reply)
    attempted_tool(reply, ["add"])
    assert all(call.problem for call in calls) and time.process_time() - began < 1
