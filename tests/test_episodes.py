"""Rollouts with user code that fails, hangs, misbehaves or runs out of room."""

import copy
import json
import math
import operator
import threading
import time

import pytest
from helpers import Chat, Guess

import agentrl_wb as wb

HELLO = wb.Scripted(lambda messages, choices: "hello")


class Flaky(Guess):
    """The third episode to start does `trouble` in the method `where`."""

    shared = ("events",)
    timeout = 0.5

    def __init__(self, where, trouble):
        self.where, self.trouble, self.events = where, trouble, []

    def visit(self, method):
        self.events.append(method)
        if method == self.where and self.number == 2:
            self.trouble()

    def reset(self, task):
        self.number = self.events.count("reset")
        self.visit("reset")
        return super().reset(task)

    def step(self, action):
        self.visit("step")
        return super().step(action)

    def expert(self):
        self.visit("expert")
        return str(self.secret)

    def close(self):
        self.visit("close")


def crash():
    raise OSError("the simulator is gone")


def swallow_and_spin():
    while True:
        try:
            time.sleep(3600)
        except Exception:
            continue


@pytest.mark.parametrize("where", ["reset", "step", "close", "expert"])
@pytest.mark.parametrize(("trouble", "status"), [(crash, "error"), (swallow_and_spin, "timeout")])
def test_one_failing_environment_is_left_out(where, trouble, status, caplog):
    env, threads = Flaky(where, trouble), threading.active_count()
    result = wb.evaluate(wb.Expert(), env, tasks=8)
    assert (result.success, result.n, result.excluded) == (1.0, 7, 1)
    failed = result.rollouts.episodes[2]
    assert failed.status == status and f"in {trouble.__name__}" in failed.error
    assert env.events.count("close") == 8 and threading.active_count() == threads
    assert "1 of 8 episodes failed" in caplog.text


def test_one_failing_environment_does_not_end_a_run(train):
    run = train(Flaky("step", crash), rewards=[wb.episode_reward(lambda episode: 1.0, name="one")]).fit(2)
    assert run.metrics[["excluded", "reward/one"]].values.tolist() == [[1, 1.0], [0, 1.0]]
    assert "the simulator is gone" in run.rollouts(1).episodes[2].error


class Broken(Guess):
    def __init__(self, seeds):
        self.seeds = seeds

    def step(self, action):
        return crash() if self.secret - 1 in self.seeds else super().step(action)


def test_a_run_in_which_all_fail_stops_with_the_traceback(train):
    with pytest.raises(wb.RolloutError, match=r"(?s)All 8 episodes failed.*Traceback.*the simulator is gone"):
        train(Broken(range(7))).fit(5)


def test_a_run_survives_a_bad_task_and_stops_when_all_keep_failing(train, tmp_path):
    class InOrder(wb.Curriculum):
        def propose(self, tasks, count, step, seed):
            return [wb.Task(seed=step)]

    with pytest.raises(wb.RolloutError):
        train(Broken([1, 3, 4, 5]), curriculum=InOrder()).fit(7)
    assert wb.Run(tmp_path / "run").metrics["excluded"].tolist() == [0, 4, 0, 4, 4]


def test_a_failed_evaluation_does_not_end_a_run(train):
    class Outage(Guess):
        shared = "tests"  # the comma of a tuple is easily forgotten

        def __init__(self):
            self.tests = []

        def reset(self, task):
            self.tests += [task.id] * task.id.startswith("test")
            return crash() if task.id.startswith("test") and len(self.tests) > 2 else super().reset(task)

    assert train(Outage(), eval_tasks=2, eval_every=1).fit(2).metrics["eval/excluded"].tolist() == [0, 2, 2]


def test_a_dying_sampler_is_an_error_and_closes_everything():
    env = Flaky("", None)
    with pytest.raises(OSError, match="gone"):
        wb.rollout(wb.Scripted(lambda *_: crash()), env, 2, 4)
    assert env.events.count("close") == 8


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "returned None. Return a wb.Step"),
        (("ok", 1.0, True), "Return a wb.Step"),
        (wb.Step("ok", reward="1"), "must give a number"),
        (wb.Step("ok", done="no"), "done='no'"),
        (wb.Step("ok", success=0.5), "success=0.5"),
        (wb.Step("ok", choices="abc"), "list of at least one string"),
        (wb.Step("ok", choices=[]), "list of at least one string"),
    ],
)
def test_a_wrong_step_names_the_environment_and_the_fix(value, message):
    class Wrong(Chat):
        def step(self, action):
            return value

    with pytest.raises(wb.UsageError, match=rf"Wrong\.step\(\) on task 'mine'.*{message}"):
        wb.rollout(HELLO, Wrong(), [wb.Task("mine")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((HELLO, Chat), "instance of wb.Env"),
        ((HELLO, "courier"), "instance of wb.Env"),
        (("gpt2", Chat()), "Expected a model"),
        ((HELLO, Chat(), ["a question"]), "wb.Task"),
        ((HELLO, Chat(), 0), "tasks must be"),
        ((HELLO, Chat(turns=0)), "max_turns"),
        ((HELLO, wb.Env()), "needs a method reset"),
        ((HELLO, Chat(answer=threading.Lock())), "cannot be copied.*shared"),
        ((wb.Expert(), Chat()), "has no expert"),
        ((wb.Random(), Chat()), "needs choices"),
        ((wb.Scripted(lambda *_: 3), Chat()), "must return a string"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(wb.UsageError, match=message):
        wb.rollout(*arguments)


def test_tools_reach_the_prompt(policy):
    env = Chat(turns=1)
    env.tools = [{"type": "function", "function": {"name": "look_up"}}]
    call = wb.rollout(policy, env, 1, 1, sampling=wb.Sampling(max_new_tokens=1)).episodes[0].calls[0]
    assert "look_up" in policy.codec.decode(call.prompt_ids)
    env.tools = [len]
    with pytest.raises(wb.UsageError, match="JSON schemas"):
        wb.rollout(policy, env)


def test_invalid_actions_get_feedback_and_are_trained_on(train):
    run = train(wb.envs.Courier(choices=False), sampling=wb.Sampling(max_new_tokens=2)).fit(1)
    episode, row = run.rollouts().episodes[0], run.metrics.iloc[0]
    assert (episode.status, episode.success, episode.turns[0].next_observation) == (
        "truncated",
        False,
        "You cannot do that.",
    )
    assert (row["excluded"], row["tokens/trained"]) == (0, row["tokens"])


def test_edits_in_place_reach_nobody_else():
    class Vandal(wb.Env):
        max_turns = 2

        def reset(self, task):
            self.messages, self.state = task.data["messages"], []
            self.messages[0]["content"] += "!"
            return wb.Step(self.messages, state=self.state)

        def step(self, action):
            self.messages[0]["content"] += "?"
            self.state.append(action)
            return wb.Step("ok")

    task = wb.Task(data={"messages": [{"role": "user", "content": "Hi"}]})
    for episode in wb.rollout(HELLO, Vandal(), [task, task], 2).episodes:
        assert episode.calls[1].messages[0]["content"] == episode.turns[0].observation[0]["content"] == "Hi!"
        assert episode.task == task and episode.turns[0].state == []
    assert task.data["messages"][0]["content"] == "Hi"


class Corridor(wb.Env):
    instructions = "Walk."
    max_turns = 4

    def reset(self, task):
        return wb.Step("A door.")

    def step(self, action):
        return wb.Step("Another door.")


def prompts(model, agent=None):
    return [call.messages for call in wb.rollout(model, Corridor(), 1, 1, agent=agent).episodes[0].calls]


def test_the_default_agent_records_each_message_once_in_plain_lists():
    recorded = prompts(HELLO)
    assert [len(messages) for messages in recorded] == [2, 4, 6, 8]
    assert {type(messages) for messages in recorded} == {list} and set(map(type, recorded[-1])) == {dict}
    assert len({id(message) for messages in recorded for message in messages}) == 8


def test_an_agent_that_edits_its_history_changes_no_recorded_call():
    class Editor(wb.Agent):
        def act(self, observation):
            action = yield from super().act(observation)
            self.history[0]["content"] += "!"
            return action

    class InnerEditor(wb.agents.Layer):
        def ask(self, ask):
            call = yield ask
            self.inner.history[0]["content"] += "!"
            return call

    for agent in (Editor(), InnerEditor()):
        assert [messages[0]["content"] for messages in prompts(HELLO, agent)] == [f"Walk.{'!' * n}" for n in range(4)]


def test_a_layer_that_edits_an_ask_in_place_changes_only_that_call():
    class Editor(wb.agents.Layer):
        def ask(self, ask):
            ask.messages[0]["content"] += "!"
            return (yield ask)

    assert [messages[0]["content"] for messages in prompts(HELLO, Editor())] == ["Walk.!"] * 4


@pytest.mark.parametrize(
    "reach",
    [
        list,
        reversed,
        copy.copy,
        lambda messages: [messages[0], messages[-1]],
        lambda messages: messages[-2:],
        lambda messages: messages.copy(),
        lambda messages: [messages.pop(), messages.pop(0)],
        lambda messages: operator.add(messages, []),
        lambda messages: operator.add([], messages),
    ],
)
def test_a_script_that_edits_its_prompt_changes_no_call(reach):
    def vandal(messages, choices):
        assert "!" not in json.dumps(messages)
        for message in reach(messages):
            message["content"] += "!"
        return "hello"

    assert prompts(wb.Scripted(vandal)) == prompts(wb.Scripted(lambda messages, choices: "hello"))


def test_the_turn_limit_is_not_an_episode_limit(train):
    run = train(Chat(turns=5), sampling=wb.Sampling(max_new_tokens=100), tasks_per_step=1, group_size=2).fit(1)
    assert run.metrics["tokens/trained"].tolist() == [2 * 5 * 100]


def test_only_the_episode_that_overflows_ends(policy, train):
    class Wordy(Chat):
        def reset(self, task):
            self.answer = "word " * task.seed
            return super().reset(task)

    tasks, sampling = [wb.Task(seed=1), wb.Task(seed=300)], wb.Sampling(max_new_tokens=2, max_context=512)
    run = train(Wordy(), tasks=tasks, sampling=sampling).fit(1)
    short, long = sorted((group.episodes[0] for group in run.rollouts()), key=lambda episode: episode.task.seed)
    assert (short.status, len(short.turns)) == ("truncated", 3)
    assert (long.status, len(long.turns), long.success, long.valid) == ("overflow", 2, False, True)
    assert "context holds 512" in long.error and run.metrics["tokens/trained"][0] == run.metrics["tokens"][0]

    cut = wb.rollout(policy, Wordy(), tasks[1:], 1, sampling=wb.Sampling(1, 2, 512, max_observation_chars=9))
    assert cut.episodes[0].turns[2].observation == "word word\n[1491 more characters were cut]"


def test_a_reply_stops_at_the_end_of_the_context(policy):
    (call,) = policy.ask(["Hi"], sampling=wb.Sampling(max_context=40))
    assert (len(call.prompt_ids + call.token_ids), call.finish_reason) == (40, "length")


def test_a_first_prompt_that_is_too_long_names_its_task(policy):
    with pytest.raises(wb.UsageError, match=r"task 'essay' is too long.*holds 20.*max_context"):
        wb.rollout(policy, Chat(), [wb.Task("essay")], sampling=wb.Sampling(max_context=20))


def test_a_helper_model_is_recorded_and_not_trained(train):
    class Advised(wb.Agent):
        helper = HELLO

        def act(self, observation):
            advice = yield wb.Ask(observation, name="advice", model=self.helper)
            return (yield from super().act(f"{observation} {advice.answer} {self.variant}"))

    class Halves(wb.Curriculum):
        def variants(self, task, group_size):
            return ["hint", "none"] * (group_size // 2)

    run = train(Guess(), agent=Advised(), curriculum=Halves()).fit(1)
    episode = run.rollouts().episodes[1]
    advice, act = episode.turns[0].calls
    assert (advice.model, advice.trainable, act.trainable) == ("Scripted", False, True)
    assert (episode.variant, act.messages[-1]["content"]) == ("none", "Your guess? hello none")
    assert run.metrics["tokens/trained"][0] == 8 * run.metrics["turns"][0]


def test_success_needs_a_verdict():
    class Modest(Chat):
        def reset(self, task):
            self.wins = task.data
            return wb.Step("Go.")

        def step(self, action):
            return wb.Step(done=True, success=True if self.wins else None)

    assert wb.evaluate(HELLO, Modest(), [wb.Task(data=wins) for wins in (True, False)]).success == 0.5
    silent = wb.evaluate(HELLO, Modest(), 3)
    assert math.isnan(silent.success) and "no success or failure was reported" in repr(silent)


def test_evaluation_never_repeats_a_task(caplog):
    class Few(Chat):
        def tasks(self, split):
            return [wb.Task(f"{split}{index}") for index in range(3)]

    assert wb.evaluate(HELLO, Few(), tasks=200).n == 3 and "only 3 tasks" in caplog.text
