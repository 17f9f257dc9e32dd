"""Agents that are functions of an OpenAI client, played and trained through the real endpoint."""

import asyncio
import json
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

import agentrl_wb as wb

pytestmark = pytest.mark.program
SHORT = wb.Sampling(max_new_tokens=6)
ECHO = wb.Scripted(lambda messages, choices: choices[-1] if choices else messages[-1]["content"])
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}


def user(text):
    return {"role": "user", "content": text}


async def say(client, *messages, **options):
    reply = await client.chat.completions.create(model="gpt-4o-mini", messages=list(messages), **options)
    return reply.choices[0].message


async def three_turns(task, client):
    messages = [user(f"Task {task.seed}: héllo 世界")]
    for _ in range(3):
        messages += [await say(client, *messages), user("Go on.")]
    return len(messages[1].content) % 2


def three_turns_sync(task, client):
    messages = [user(f"Task {task.seed}: héllo 世界")]
    for _ in range(3):
        reply = client.chat.completions.create(model="policy", messages=messages)
        messages += [reply.choices[0].message.model_dump(), user("Go on.")]
    return len(messages[1]["content"]) % 2


def play(solve, sampler=ECHO, tasks=1, group_size=1, sampling=SHORT, **options):
    return wb.rollout(sampler, wb.ClientEnv(solve, **options), tasks, group_size, sampling=sampling)


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    deadline = time.monotonic() + 5
    while (left := [thread for thread in threading.enumerate() if "agentrl_wb" in thread.name]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.02)
    assert left == []


@pytest.mark.parametrize("solve", [three_turns, three_turns_sync])
def test_replies_keep_their_ids_and_the_trainers_logprobs(policy, solve):
    rollouts = play(solve, policy, tasks=2, group_size=3)
    for episode in rollouts.episodes:
        assert [turn.observation for turn in episode.turns[1:]] == [[user("Go on.")]] * 2
        for call, later in zip(episode.calls, episode.calls[1:], strict=False):
            sampled = call.prompt_ids + call.token_ids
            assert later.prompt_ids[: len(sampled)] == sampled
    scored = [turn for group in policy.logprobs(rollouts) for episode in group for turn in episode]
    for call, logprobs in zip((call for e in rollouts.episodes for call in e.calls), scored, strict=True):
        assert call.logprobs == pytest.approx(logprobs, abs=1e-4)
    assert len({episode.actions[0] for episode in rollouts.episodes}) == 6


def test_it_works_where_an_event_loop_is_running():
    async def notebook_cell():
        return play(three_turns)

    assert len(asyncio.run(notebook_cell()).episodes[0].turns) == 3


def test_all_live_episodes_are_in_one_batch():
    batches = []

    class Counting(wb.Scripted):
        def session(self):
            return nullcontext(lambda requests: batches.append(len(requests)) or list(map(self.reply, requests)))

    play(three_turns, Counting(lambda *_: "ok"), tasks=2, group_size=8)
    assert sum(batches) == 48 and max(batches) > 4


def test_parallel_requests_get_the_same_replies_in_any_order(policy):
    def solver(order):
        async def solve(task, client):
            async def ask(position, word):
                await asyncio.sleep(0.05 * position)
                return word, (await say(client, user(word))).content

            replies = await asyncio.gather(*(ask(position, word) for position, word in enumerate(order)))
            return wb.Step(reward=1.0, info={"replies": dict(replies)})

        return solve

    first, second = (play(solver(order), policy).episodes[0] for order in ("abc", "cab"))
    assert len(first.turns) == 3 and first.turns[-1].info == second.turns[-1].info


def test_equal_requests_and_n_give_other_samples(policy):
    async def solve(task, client):
        await asyncio.gather(say(client, user("a")), say(client, user("a")))
        reply = await client.chat.completions.create(model="policy", messages=[user("b")], n=3)
        return len({choice.message.content for choice in reply.choices})

    (episode,) = play(solve, policy).episodes
    assert [len(turn.calls) for turn in episode.turns] == [1, 1, 3]
    assert episode.actions[0] != episode.actions[1] and episode.reward == 3


def test_an_enum_is_the_turns_choices(policy):
    class Move(BaseModel):
        door: Literal["north", "south"]

    async def solve(task, client):
        messages = [user("Which door?")]
        for _ in range(2):
            reply = await client.chat.completions.parse(model="policy", messages=messages, response_format=Move)
            messages += [reply.choices[0].message, user("And now?")]
        return wb.Step(reward=1.0, info={"door": messages[-2].parsed.door})

    (episode,) = play(solve, policy).episodes
    first, second = episode.calls
    assert episode.turns[1].choices == ["north", "south"] and episode.turns[1].info["door"] == episode.actions[1]
    assert second.prompt_ids[: len(first.prompt_ids + first.token_ids)] == first.prompt_ids + first.token_ids


def test_a_required_tool_call_keeps_its_ids(policy):
    async def solve(task, client):
        tools = [ADD, {"type": "function", "function": {"name": "subtract"}}]
        message = await say(client, user("2+2?"), tools=tools, tool_choice="required")
        (call,) = message.tool_calls
        await say(client, user("2+2?"), message, {"role": "tool", "tool_call_id": call.id, "content": "4"}, tools=tools)
        return wb.Step(reward=1.0, info={"name": call.function.name})

    (episode,) = play(solve, policy).episodes
    which, call, last = episode.calls
    assert which.text == episode.turns[-1].info["name"] and call.text.startswith(
        f'{{"name": "{which.text}", "arguments":'
    )
    assert last.prompt_ids[: len(call.prompt_ids + call.token_ids)] == call.prompt_ids + call.token_ids
    assert policy.call_logprobs([call])[0] == pytest.approx(call.logprobs, abs=1e-4)


async def raises(task, client):
    await say(client, user("a"))
    raise KeyError("door")


async def hangs(task, client):
    await say(client, user("a"))
    await asyncio.sleep(1000)


def hangs_sync(task, client):
    time.sleep(3)


async def returns_nothing(task, client):
    await say(client, user("a"))


async def returns_text(task, client):
    return (await say(client, user("a"))).content


async def exits(task, client):
    sys.exit(3)


@pytest.mark.parametrize(
    ("fault", "status"),
    [(raises, "error"), (hangs, "timeout"), (returns_nothing, "done"), (returns_text, "error"), (exits, "error")],
)
def test_a_function_that_fails_is_left_out(fault, status):
    async def solve(task, client):
        return await (fault if task.seed == 0 else three_turns)(task, client)

    bad, good = play(solve, tasks=[wb.Task(seed=0), wb.Task(seed=1)], timeout=2).episodes
    assert (bad.status, bad.valid, good.valid) == (status, False, True)


def test_a_plain_function_that_hangs_is_left_out():
    with pytest.raises(wb.RolloutError, match=r"no answer within 0\.3 seconds"):
        play(hangs_sync, timeout=0.3)


@pytest.mark.parametrize("solve", [three_turns, three_turns_sync])
def test_running_out_of_turns_is_a_failure_that_counts(solve):
    (episode,) = play(solve, max_turns=2).episodes
    assert (episode.status, episode.success, episode.valid, len(episode.turns)) == ("truncated", False, True, 2)


def test_a_function_that_asks_nothing_keeps_its_reward(caplog):
    def idle(task, client):
        return 0.5

    (episode,) = play(idle).episodes
    assert (episode.reward, episode.calls) == (0.5, []) and "idle returned without a request" in caplog.text


def test_a_prompt_past_the_context_is_openais_error(policy):
    async def solve(task, client):
        try:
            await say(client, user("word " * 500))
        except openai.BadRequestError as error:
            assert error.code == "context_length_exceeded"
            if task.seed == 0:
                raise
        await say(client, user("word"))
        return 1.0

    tasks = [wb.Task(seed=0), wb.Task(seed=1)]
    gave_up, trimmed = play(solve, policy, tasks, sampling=wb.Sampling(max_new_tokens=2, max_context=200)).episodes
    assert (gave_up.status, gave_up.valid, gave_up.reward) == ("overflow", True, 0)
    assert trimmed.success and len(trimmed.calls) == 1


def test_a_key_dies_with_its_episode_and_the_port_with_the_rollout():
    keys = {}
    first_has_ended = threading.Event()

    def solve(task, client):
        keys[task.seed] = (client.base_url, client.api_key)
        client.chat.completions.create(model="policy", messages=[user("a")])
        if task.seed == 0:
            first_has_ended.set()
            return 1.0
        first_has_ended.wait()
        for _ in range(100):
            try:
                client.with_options(api_key=keys[0][1]).models.list()
            except openai.AuthenticationError:
                return 1.0
            time.sleep(0.05)
        return 0.0

    assert [episode.reward for episode in play(solve, tasks=[wb.Task(seed=0), wb.Task(seed=1)]).episodes] == [1, 1]
    url = keys[0][0]
    assert url.host == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((url.host, url.port))


def test_the_address_and_the_key_are_enough_for_a_subprocess():
    program = """
import json, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "0.25"}]}).encode()
request = urllib.request.Request(sys.argv[1] + "chat/completions", body, {"Authorization": "Bearer " + sys.argv[2]})
print(json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))["choices"][0]["message"]["content"])
"""

    def solve(task, client):
        return float(subprocess.check_output([sys.executable, "-c", program, str(client.base_url), client.api_key]))

    assert play(solve).episodes[0].reward == 0.25


@pytest.mark.parametrize("lockstep", [False, True])
def test_free_text_is_reproducible_whatever_the_delays(train, tmp_path, lockstep):
    async def solve(task, client):
        await asyncio.sleep(0.3 * (task.seed % 2) + random.SystemRandom().uniform(0, 0.2))
        return await three_turns(task, client)

    env = wb.ClientEnv(solve)
    env.lockstep = lockstep
    options = {"env": env, "sampling": SHORT, "tasks": [wb.Task(seed=0), wb.Task(seed=1)]}
    unbroken = train(**options, dir=tmp_path / "a").fit(2, progress=False)
    train(**options).fit(1, progress=False)
    resumed = train(**options).fit(2, progress=False)
    assert resumed.policy().version == unbroken.policy().version
    assert unbroken.metrics["grad_norm"].max() > 0


async def guess(task, client):
    schema = {"type": "json_schema", "json_schema": {"name": "door", "schema": {"enum": ["north", "south"]}}}
    doors = [json.loads((await say(client, user(f"Room {n}"), response_format=schema)).content) for n in range(2)]
    return float(doors == ["south", "north"])


def test_checks_audits_estimators_and_views_work(tmp_path):
    env = wb.ClientEnv(guess)
    wb.check_env(env, 2)
    pays_for_north = wb.turn_reward(lambda turn, episode: 2.0 * (turn.action == "north"))
    assert wb.audit(env, rewards=[pays_for_north], tasks=1).findings
    rollouts = wb.rollout(wb.Random(), wb.envs.Mixture({"doors": env}), 1, 16)
    assert any(any(turns) for turns in rollouts.advantages(wb.credit.GiGPO())[0])
    assert "Room 1" in rollouts._repr_html_()
    rollouts.save(tmp_path / "r.jsonl")
    assert wb.Rollouts.load(tmp_path / "r.jsonl") == rollouts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": wb.agents.Window(1)}, "Leave out agent="),
        ({"sampling": wb.Sampling(max_observation_chars=9)}, "max_observation_chars"),
        ({"workers": 1}, "workers=0"),
    ],
)
def test_what_could_not_act_is_refused(options, message):
    def solve(task, client):
        client.chat.completions.create(model="policy", messages=[{"role": "user", "content": "a"}])

    with pytest.raises(wb.UsageError, match=message):
        wb.rollout(ECHO, wb.ClientEnv(solve), 1, 1, **options)


def test_no_draw_depends_on_its_batch(policy):
    """The usual draw would change about one token in a hundred of this model, whose vocabulary is nearly even."""

    def replies(batch_size):
        rollouts = play(three_turns, policy, 2, 8, wb.Sampling(max_new_tokens=16, batch_size=batch_size))
        return [call.token_ids for episode in rollouts.episodes for call in episode.calls]

    assert replies(batch_size=16) == replies(batch_size=3)


@pytest.mark.parametrize("temperature", [0, 1e-40])
def test_a_greedy_request_is_not_trained_and_the_others_are(train, temperature):
    async def solve(task, client):
        await say(client, user("Which desk?"), temperature=temperature)
        return len((await say(client, user("Go on."))).content)

    run = train(wb.ClientEnv(solve), sampling=SHORT).fit(1, progress=False)
    assert {tuple(call.trainable for call in episode.calls) for episode in run.rollouts().episodes} == {(False, True)}
    assert run.metrics["grad_norm"].iloc[-1] > 0


def test_an_agent_that_is_always_greedy_is_warned_of(train, caplog):
    async def solve(task, client):
        return len((await say(client, user("Go on."), temperature=0)).content)

    train(wb.ClientEnv(solve), sampling=SHORT).fit(3, progress=False)
    assert "Leave temperature out" in caplog.text


def test_a_client_in_a_global_is_refused():
    default = {}

    async def solve(task, client):
        default["client"] = client
        await asyncio.sleep(0.5)
        await say(default["client"], user("a"))
        return 1.0

    with pytest.raises(wb.UsageError, match="another's client"):
        play(solve, group_size=3)


def test_the_observation_is_what_followed_the_reply_even_under_another_system_prompt():
    async def solve(task, client):
        reply = await say(client, {"role": "system", "content": "Sort."}, user("a"))
        await say(client, {"role": "system", "content": "Refund."}, user("a"), reply, user("b"))
        return 1.0

    assert play(solve).episodes[0].turns[1].observation == [user("b")]
