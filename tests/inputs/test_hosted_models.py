"""`wb.Remote`, through the real openai client, against servers that keep the rules of hosted models."""

import hashlib
import json
import random
import re

import pytest
from helpers import Chat, Guess
from mock_server import serving
from openai.types.chat import ChatCompletionMessageParam
from pydantic import TypeAdapter

import agentrl_wb as wb
from agentrl_wb.core.tool_calls import find_calls
from agentrl_wb.sampling.hosted.completions import read_completion
from agentrl_wb.sampling.hosted.history import api_messages
from agentrl_wb.stores.asking import replies

MESSAGES = TypeAdapter(list[ChatCompletionMessageParam])
TWO_TASKS = [wb.Task(seed=0), wb.Task(seed=1)]  # only the second prompt of `Chat` says "Please"


def said(content, finish="stop", **fields):
    return {"choices": [{"message": {"role": "assistant", "content": content, **fields}, "finish_reason": finish}]}


def error(message, status=400):
    return status, {"error": {"message": message, "type": "invalid_request_error"}}


def calling(*functions, content=None, **fields):
    calls = [{"id": "x", "type": "function", "function": {"name": n, "arguments": a}} for n, a in functions]
    return said(content, "tool_calls", tool_calls=calls, **fields)


def check_history(messages):
    """The API's types, OpenAI's pairing of calls and results, vLLM's parsing of arguments and Mistral's ids."""
    MESSAGES.validate_python(messages)
    waiting = set()
    seen = set()
    for message in messages:
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting
        for call in message.get("tool_calls", ()):
            assert re.fullmatch(r"[A-Za-z0-9]{9}", call["id"]) and call["id"] not in seen
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            waiting.add(call["id"])
            seen.add(call["id"])
    assert not waiting


def reasoning_model(out_of_tokens, answer="yes"):
    """Refuses what OpenAI's reasoning models refuse, and needs 900 tokens before it answers."""

    def serve(path, body):
        if "max_tokens" in body:
            return error("Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        if body.get("temperature", 1) != 1:
            return error("Unsupported value: 'temperature' does not support 0 with this model.")
        for name in ("top_p", "stop"):
            if name in body:
                return error(f"Unsupported parameter: '{name}' is not supported with this model.")
        if body["max_completion_tokens"] < 900:
            return out_of_tokens
        return said(json.dumps({"answer": answer}) if "response_format" in body else answer)

    return serve


OUT_OF_TOKENS = {
    "counted": said("", "length") | {"usage": {"completion_tokens_details": {"reasoning_tokens": 128}}},
    "unseen": said(None, "length"),
    "no message": {"choices": [{"finish_reason": "MAX_TOKENS"}]},
    "in the total": said("y", "length") | {"usage": {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 133}},
    "a field": said(None, "length", reasoning="Hmm"),
    "inline": said("<think>Hmm", "length"),
    "an error": error("Could not finish the message because max_tokens or model output limit was reached."),
}


@pytest.mark.parametrize("out_of_tokens", OUT_OF_TOKENS.values(), ids=OUT_OF_TOKENS)
def test_a_reasoning_model_scores_and_judges_with_default_settings(out_of_tokens, tmp_path, caplog):
    tasks = wb.load_tasks([{"question": f"{index} 是奇数吗?", "answer": "yes"} for index in (1, 3, 5, 7, 9)])

    def judged():
        judge = wb.rewards.Judge(wb.Remote(server.url, "judge", cache=tmp_path), "Is it right?")
        return wb.evaluate(wb.Remote(server.url, "o", cache=tmp_path), wb.ToolEnv([]), tasks, rewards=[judge])

    with serving(reasoning_model(out_of_tokens)) as server:
        result = judged()
        requests = len(server.seen)
        assert judged().rollouts == result.rollouts and len(server.seen) == requests
    assert (result.success, result.reward, result.excluded) == (1, 2, 0)
    assert {call.temperature for episode in result.rollouts.episodes for call in episode.calls} == {1}
    assert caplog.text.count("takes no temperature") == 2


def test_reasoning_without_an_allowance_is_an_error_that_names_the_fix():
    with serving(reasoning_model(OUT_OF_TOKENS["counted"])) as server:
        with pytest.raises(wb.WorkbenchError, match="raise reasoning_tokens"):
            wb.evaluate(wb.Remote(server.url, "o", reasoning_tokens=0), Chat(1), 2)
        own_limit = wb.Remote(server.url, "o", extra_body={"max_completion_tokens": 1000})
        assert own_limit.ask(["Well?"])[0].answer == "yes" and server.seen[-1][1]["max_completion_tokens"] == 1000


def test_a_stop_string_ends_the_answer_and_not_the_reasoning():
    def serve(path, body):
        return said(None, reasoning="One") if "stop" in body else said("\n\n4\nNext", reasoning="One\nTwo")

    with serving(serve) as server:
        (call,) = wb.Remote(server.url, "m").ask(["Sum?"], sampling=wb.Sampling(stop="\n"))
    assert (call.answer, call.reasoning, call.finish_reason) == ("4", "One\nTwo", "stop_string")


UNUSABLE = {
    "cut": (said("The answer is", "length"), "max_new_tokens"),
    "cut before the answer": (said("", "length"), "reasoning_tokens"),
    "refusal": (said(None, refusal="No, sorry."), "No, sorry"),
    "refusal as a part": (said([{"type": "refusal", "refusal": "Non."}]), "Non"),
    "filtered": (said("The ans", "content_filter"), "content filter"),
    "Gemini's filter": ({"choices": [{"finish_reason": "content_filter: RECITATION"}]}, "recitation"),
    "native reason": ({"choices": [said("")["choices"][0] | {"native_finish_reason": "SAFETY"}]}, "safety"),
    "Azure": (error("The response was filtered due to the prompt."), "content filter"),
    "OpenRouter": (error("This model requires moderation. Your input was flagged.", 403), "content filter"),
    "abort": (said("The", "abort"), "abort"),
    "provider's error": ({"choices": [said("The", "error")["choices"][0] | {"error": {"message": "down"}}]}, "down"),
    "malformed call": (said(None, "function_call_filter: MALFORMED_FUNCTION_CALL"), "malformed"),
}


@pytest.mark.parametrize(("reply", "cause"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_reply_is_left_out_counted_and_not_cached(reply, cause, tmp_path, caplog):
    with serving(lambda path, body: reply if "Please" in str(body) else said("yes")) as server:
        remote = wb.Remote(server.url, "m", cache=tmp_path)
        result = wb.evaluate(remote, Chat(1), TWO_TASKS)
        assert (result.n, result.excluded, len(list(tmp_path.iterdir()))) == (1, 1, 1)
        assert re.search(f"1 of 2 episodes failed.*{cause}", caplog.text)

        judge = wb.rewards.Judge(remote, "Is it polite?", explain=32)
        played = wb.evaluate(wb.Scripted(lambda *_: "hi"), Chat(1), TWO_TASKS, rewards=[judge]).rollouts
        assert [episode.unscored for episode in played.episodes] == [[], ["judge"]]

        kept, dropped = replies(remote, ["Write.", "Please write."], tokens=64)
        assert kept.answer == "yes" and dropped is None


@pytest.mark.parametrize("old", [said("", "length"), said("Half", "length"), said(None, refusal="No.")])
def test_such_an_entry_from_the_release_is_asked_again_and_a_good_one_is_not(old, tmp_path):
    def write_as_the_release(question, reply):
        body = {"model": "m", "messages": [{"role": "user", "content": question}]}
        body |= {"temperature": 0.0, "top_p": 1.0, "max_tokens": 128}
        key = hashlib.sha256(json.dumps([f"{server.url}/v1", body], sort_keys=True).encode()).hexdigest()
        (tmp_path / f"{key}.json").write_text(json.dumps({"choices": reply["choices"]}))

    with serving(lambda path, body: said("new")) as server:
        write_as_the_release("a", old)
        write_as_the_release("b", said("kept"))
        calls = wb.Remote(server.url, "m", cache=tmp_path).ask(["a", "b"], sampling=wb.Sampling(0))
    assert [(call.answer, call.temperature) for call in calls] == [("new", 0), ("kept", 0)]


def test_a_reply_that_is_short_on_purpose_is_played_and_marked(tmp_path, caplog):
    with serving(lambda path, body: said("One two", "length")) as server:
        remote = wb.Remote(server.url, "m", cache=tmp_path)
        (episode,) = wb.rollout(remote, Chat(1), 1, 1, sampling=wb.Sampling(max_new_tokens=2)).episodes
        assert episode.valid and episode.calls[0].finish_reason == "length" and not caplog.text
        assert [body["max_tokens"] for _, body, _ in server.seen] == [2]
        assert remote.ask(["Go on."])[0].finish_reason == "length" and "cut a reply" in caplog.text
        with pytest.raises(wb.WorkbenchError, match="before the answer"):
            remote.ask(["Pick."], choices=["One two", "One two three"])
    assert not list(tmp_path.iterdir())


def test_a_left_out_episode_keeps_its_cut_call():
    with serving(lambda path, body: said("Half", "length" if "Please" in str(body) else "stop")) as server:
        _, cut = wb.evaluate(wb.Remote(server.url, "m"), Chat(1), TWO_TASKS).rollouts.episodes
    assert not cut.valid and [call.finish_reason for call in cut.calls] == ["length"]


def test_a_limit_that_does_not_fit_the_context_is_no_overflow():
    def small_context(path, body):
        if len(str(body["messages"])) + body.get("max_tokens", 0) > 1000:
            return error("'max_tokens' is too large. This model's maximum context length is 1000 tokens.")
        return said("ok")

    with serving(small_context) as server:
        remote = wb.Remote(server.url, "m")
        (episode,) = wb.rollout(remote, Chat(2, "x" * 2000), 1, 1, sampling=wb.Sampling(1, 4096)).episodes
    assert (episode.actions, episode.status) == (["ok"], "overflow")


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("top_p", error("`temperature` and `top_p` cannot both be specified for this model. Please use only one.")),
        ("seed", error('Invalid JSON payload received. Unknown name "seed": Cannot find field.')),
        ("seed", error("unknown field `seed`, expected one of `temperature`, `top_p`", 422)),
    ],
)
def test_only_the_refused_field_is_given_up(field, refusal):
    with serving(lambda path, body: refusal if field in body else said("ok")) as server:
        calls = wb.Remote(server.url, "m").ask(list("abcdef"), sampling=wb.Sampling(0.5))
    assert {(call.answer, call.temperature) for call in calls} == {("ok", 0.5)}
    assert {"temperature", "top_p", "seed"} - set(server.seen[-1][1]) == {field}


def test_the_users_own_fields_are_recorded_and_never_changed():
    refusal = error("Unsupported value: 'temperature' does not support 0.2 with this model.")
    with serving(lambda path, body: refusal if body.get("temperature") == 0.2 else said("ok")) as server:
        for sent, recorded in ((0.7, 0.7), (None, 1)):
            remote = wb.Remote(server.url, "m", extra_body={"temperature": sent})
            assert remote.ask(["a"], sampling=wb.Sampling(0))[0].temperature == recorded
        with pytest.raises(wb.WorkbenchError, match=r"does not support 0\.2"):
            wb.Remote(server.url, "m", extra_body={"temperature": 0.2}).ask(["a"])


@pytest.mark.parametrize(
    "reply",
    [
        said([{"type": "thinking", "thinking": [{"type": "text", "text": "数える"}]}, {"type": "text", "text": "四"}]),
        said([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "数える"}]}, "四"]),
        said([{"type": "text", "text": ""}, {"type": "output_text", "text": "四"}], "eos", reasoning="数える"),
        said("\n\n四", None, reasoning_content="数える", refusal=None, tool_calls=[]),
        said("数える\n</think>\n\n四", "end_turn"),
        said("四", "COMPLETE", reasoning="数える"),
    ],
)
def test_the_forms_of_content_and_reasoning(reply):
    completion = read_completion(reply)
    assert (completion.content, completion.reasoning, completion.trouble) == ("四", "数える", "")


def test_an_answer_may_quote_the_closing_tag_if_the_server_splits_off_reasoning():
    completion = read_completion(said("End it with </think> here.", reasoning_content="Hm."))
    assert (completion.reasoning, completion.content) == ("Hm.", "End it with </think> here.")


def test_a_call_that_the_server_repeats_or_loses(tmp_path):
    text = 'Adding.<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    for reply in (calling(("add", '{"a": 1}'), content=text), calling(content=text)):
        with serving(lambda *_, reply=reply: reply) as server:
            (call,) = wb.Remote(server.url, "m").ask(["a"])
        assert call.answer.startswith("Adding.") and len(find_calls(call.answer)) == 1
    with serving(lambda *_: calling(content="Adding.")) as server, pytest.raises(wb.WorkbenchError, match="sent none"):
        wb.Remote(server.url, "m", cache=tmp_path).ask(["a"])
    assert not list(tmp_path.iterdir())


def test_no_json_breaks_the_reader():
    generator = random.Random(0)
    names = ["type", "text", "content", "reasoning", "refusal", "tool_calls", "function", "name", "arguments"]

    def value(depth):
        kind = generator.randrange(3) if depth else 0
        if kind == 1:
            return [value(depth - 1) for _ in range(generator.randrange(3))]
        if kind == 2:
            return {name: value(depth - 1) for name in generator.sample(names, 3)}
        return generator.choice([None, 1, True, "", "text", "thinking", "<think>"])

    completions = [read_completion({"choices": [{"message": value(4)}], "usage": value(2)}) for _ in range(3000)]
    assert {type(completion.content) for completion in completions if completion} == {str}


def now() -> str:
    """The time."""
    return "noon"


def echo(text: str) -> str:
    """Say it back."""
    return text


def play_tools(script, rule=lambda messages: None):
    """The episode in which the server gives the replies of `script`, and the last messages that it was sent."""

    def serve(path, body):
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        return rule(body["messages"]) or script[turn]

    tasks = wb.load_tasks([{"question": "When?", "answer": "noon"}])
    with serving(serve) as server:
        (episode,) = wb.rollout(wb.Remote(server.url, "m"), wb.ToolEnv([now, echo]), tasks, 1).episodes
    for _, body, _ in server.seen:
        check_history(body["messages"])
    return episode, server.seen[-1][1]["messages"][2:]


def test_tool_history_goes_back_as_calls_and_results():
    parallel = calling(("now", ""), ("echo", '{"text": "مرحبا </tool_call>"}'), content="Both.", reasoning="Hmm.")
    script = [parallel, calling(("now", None), ("echo", {"text": "b"})), calling(("echo", '{"text": ')), said("noon")]
    episode, sent = play_tools(script)
    assert episode.success and [turn.info["errors"] for turn in episode.turns[:3]] == [0, 0, 1]
    assert [message["role"] for message in sent] == [*["assistant", "tool", "tool"] * 2, "assistant", "user"]
    assert [message["content"] for message in sent[:3]] == ["Both.", "noon", "مرحبا </tool_call>"]
    assert "not valid JSON" in sent[-1]["content"]


@pytest.mark.parametrize(
    ("mark", "complaint", "last_role"),
    [
        ("thought_signature", "Function call is missing a thought_signature in functionCall parts.", "tool"),
        ("Hmm.", "The `reasoning_content` in the thinking mode must be passed back to the API.", "tool"),
        ("<tool_response>", "Conversation roles must alternate user/assistant.", "user"),
    ],
)
def test_a_server_gets_the_history_in_the_form_that_it_asks_for(mark, complaint, last_role):
    def rule(messages):
        return error(complaint) if len(messages) > 2 and mark not in str(messages) else None

    episode, sent = play_tools([calling(("now", "{}"), reasoning_content="Hmm."), said("noon")], rule)
    assert episode.success and sent[-1]["role"] == last_role


def test_any_stretch_of_a_history_keeps_the_apis_rules_and_its_results():
    generator = random.Random(0)
    arguments = ["{}", "", '{"text": "é\\n"}', "{broken", "[1]"]
    for _ in range(200):
        history = []
        for turn in range(4):
            functions = [(generator.choice(["echo", "no such"]), generator.choice(arguments)) for _ in range(turn)]
            text = "\n".join(["So.", *read_completion(calling(*functions)).tool_calls])
            history.append({"role": "assistant", "content": text})
            history += [{"role": "tool", "content": f"{turn}-{index}"} for index, _ in enumerate(find_calls(text))]
        start, end = sorted(generator.sample(range(len(history) + 1), 2))
        sent = api_messages(history[start:end], has_tools=True, quirks=frozenset())
        check_history(sent)
        for given, message in zip(history[start:end], sent, strict=True):
            assert given["role"] != "tool" or given["content"] in message["content"]


def test_a_logged_conversation_keeps_its_ids():
    calls = [{"id": name, "function": {"name": "echo", "arguments": {"text": name}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    reply, *sent = api_messages(
        [{"role": "assistant", "content": "", "tool_calls": calls}, *results], True, frozenset()
    )
    assert [call["id"] for call in reply["tool_calls"]] == ["a", "b"] and sent == results


def test_our_own_endpoint_takes_what_remote_sends():
    def model(messages, choices):
        if choices:
            return choices[0]
        if messages[-1]["role"] == "tool":
            return messages[-2]["content"]
        return '{"name": "now", "arguments": {}}\n{"name": "echo", "arguments": {"text": "ü"}}'

    tasks = wb.load_tasks([{"question": "When?", "answer": "noon"}])
    with wb.serve(wb.Scripted(model)) as server:
        remote = wb.Remote(server.url, "policy", api_key=server.api_key)
        assert wb.evaluate(remote, wb.ToolEnv([now, echo]), tasks).success == 1
        assert wb.evaluate(remote, Guess(), 2).excluded == 0
