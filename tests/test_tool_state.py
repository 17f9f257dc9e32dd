"""Tools with state, users, near misses, MCP servers, and tool calls in messages."""

import copy
import json
import sqlite3
import sys
from contextlib import closing, nullcontext

import psutil
import pytest

import agentrl_wb as wb

TASKS = [wb.Task("t", data={"question": "Cancel my order.", "order": "B2"})]


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def saying(*replies):
    return wb.Scripted(lambda messages, choices: replies[sum(message["role"] == "assistant" for message in messages)])


def test_each_episode_is_graded_on_its_own_database():
    opened = []

    def database(task):
        opened.append(sqlite3.connect(":memory:"))
        opened[-1].execute("CREATE TABLE cancelled (id)")
        return opened[-1]

    def cancel(state, order: str) -> str:
        state.execute("INSERT INTO cancelled VALUES (?)", [order])
        return "ok"

    def grade(answer, task, state):
        return state.execute("SELECT id FROM cancelled").fetchall() == [(task.data["order"],)]

    env = wb.ToolEnv([cancel], state=database, grade=grade)
    assert list(env.tools[0]["function"]["parameters"]["properties"]) == ["order"]
    only_once = iter([call("cancel", order="B2")])
    rollouts = wb.rollout(wb.Scripted(lambda *_: next(only_once, "Done.")), env, TASKS, 4)
    assert [episode.reward for episode in rollouts.episodes] == [1, 0, 0, 0]
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        opened[0].execute("SELECT 1")
    wb.check_env(env, TASKS)


class Shop:
    status = "pending"

    def cancel(self) -> str:
        self.status = "cancelled"
        return "ok"


def graded_on_the_original():
    shop = Shop()
    return wb.ToolEnv([shop.cancel], grade=lambda answer, task: shop.status == "cancelled")


def graded_on_a_shared_dict():
    orders = {"status": "pending"}

    def cancel() -> str:
        orders["status"] = "cancelled"
        return "ok"

    return wb.ToolEnv([cancel], grade=lambda answer, task: orders["status"] == "cancelled")


@pytest.mark.parametrize("make", [graded_on_the_original, graded_on_a_shared_dict])
def test_a_grade_that_reads_other_state_is_refused(make):
    with pytest.raises(wb.UsageError, match="state="):
        wb.check_env(make(), TASKS)
    with pytest.raises(wb.UsageError, match="state="):
        wb.rollout(saying(call("cancel"), "Done."), make(), TASKS, 2)


def test_a_shared_database_is_refused():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table cancelled (id)")

        def cancel() -> str:
            return str(database.execute("insert into cancelled values (1)").rowcount)

        env = wb.ToolEnv([cancel], "Go.", grade=lambda *_: len(database.execute("select * from cancelled").fetchall()))
        with pytest.raises(wb.UsageError, match="all episodes share"):
            wb.rollout(saying(call("cancel"), "Done."), env, 1, 1)


@pytest.mark.parametrize("copier", [lambda orders: orders, dict, copy.deepcopy])
def test_a_state_must_be_a_copy_all_the_way_down(copier):
    orders = {"A1": {"status": "pending"}}
    made = []

    def new_state(task):
        made.append(copier(orders))
        return made[-1]

    def cancel(state) -> str:
        state["A1"]["status"] = "cancelled"
        return "ok"

    env = wb.ToolEnv([cancel], "Go.", state=new_state, grade=lambda answer, task, state: state != orders)
    with nullcontext() if copier is copy.deepcopy else pytest.raises(wb.UsageError, match="deepcopy"):
        assert wb.rollout(saying(call("cancel"), "Done."), env, 1, 1).episodes[0].success


def test_a_database_of_another_thread_is_not_the_agents_fault():
    async def count(state) -> int:
        return state.execute("select 1").fetchone()[0]

    env = wb.ToolEnv([count], "Go.", state=lambda task: sqlite3.connect(":memory:"))
    with pytest.raises(wb.UsageError, match="check_same_thread=False"):
        wb.rollout(saying(call("count"), "Done."), env, 1, 1)


def test_a_tool_and_the_grade_may_share_a_client():
    with wb.serve(wb.Scripted(lambda *_: "1")) as server:
        client = server.client()

        def ask() -> str:
            return client.models.list().data[0].id

        env = wb.ToolEnv([ask], "Go.", grade=lambda answer, task: len(client.models.list().data))
        assert wb.rollout(saying(call("ask"), "Done."), env, 1, 1).episodes[0].success


def test_a_table_that_is_only_read_may_be_shared():
    capitals = {"Peru": "Lima"}

    def capital() -> str:
        return capitals["Peru"]

    env = wb.ToolEnv([capital], grade=lambda answer, task: answer == capitals["Peru"])
    wb.check_env(env, TASKS)
    assert wb.rollout(saying(call("capital"), "Lima"), env, TASKS, 1).episodes[0].success


async def function_user(messages, task):
    return f"It is {task.data['order']}." if len(messages) == 2 else None


MODEL_USER = wb.Scripted(
    lambda messages, _: messages[0]["content"][:9] if "Which" in messages[-1]["content"] else "[DONE]"
)


@pytest.mark.parametrize(
    "options",
    [{"user": ["It is {order}."]}, {"user": function_user}, {"user": MODEL_USER, "persona": "It is {order}."}],
)
def test_a_user_answers_until_it_is_done(options):
    env = wb.ToolEnv(
        [Shop.cancel], state=lambda task: Shop(), grade=lambda *given: given[2].status != "pending", **options
    )
    (episode,) = wb.rollout(saying("Which one?", call("cancel"), "Done."), env, TASKS, 1).episodes
    assert episode.turns[0].next_observation == "It is B2." and len(episode.turns) == 3 and episode.success


def add(a: int, b: int) -> int:
    return a + b


@pytest.mark.parametrize(
    ("reply", "is_answer"),
    [
        ("add(a=1, b=2)", False),
        ("```python\nadd(1, 2)\n```", False),
        ("Action: add\nAction Input: 1, 2", False),
        ('{"tool": "add", "args": {"a": 1}}', False),
        ('{"add": {"a": 1, "b": 2}}', False),
        ('{"name": "add"}', False),
        ("3", True),
        ("add", True),
        ("I called add(1, 2), and got 3.", True),
        ('{"name": "Ada"}', True),
    ],
)
def test_a_near_miss_gets_feedback(reply, is_answer):
    env = wb.ToolEnv([add])
    env.reset(TASKS[0])
    step = env.step(reply)
    assert step.done == is_answer and (is_answer or "A call holds" in step.observation[0]["content"])


COUNTER = '''
from mcp.server.fastmcp import FastMCP

server = FastMCP("counter", log_level="ERROR")
counts = []

@server.tool()
def count(by: int) -> int:
    """Add to the counter."""
    counts.append(by)
    return sum(counts)

server.run()
'''


@pytest.mark.program
@pytest.mark.parametrize(("per_episode", "results"), [(False, {"1", "2"}), (True, {"1"})])
def test_tools_from_an_mcp_server(tmp_path, train, per_episode, results):
    (tmp_path / "counter.py").write_text(COUNTER)
    children = psutil.Process().children()
    tools = wb.envs.mcp_tools(
        [sys.executable, tmp_path / "counter.py"], variables={"KEY": "s3cret"}, per_episode=per_episode
    )
    env = wb.ToolEnv(tools, grade=lambda answer, task: len(answer) % 2)
    assert env.tools[0]["function"]["description"] == "Add to the counter."
    episodes = wb.rollout(saying(call("count", by=1), call("count", by="x"), "Done."), env, TASKS, 2).episodes
    assert {episode.turns[0].next_observation[0]["content"] for episode in episodes} == results
    assert episodes[0].turns[1].next_observation[0]["content"].startswith("Error")
    wb.check_env(env, TASKS)
    run = train(env, tasks=TASKS, sampling=wb.Sampling(max_new_tokens=4)).fit(1, progress=False)
    assert run.metrics["grad_norm"].iloc[-1] > 0 and "s3cret" not in (tmp_path / "run" / "run.json").read_text()
    assert psutil.Process().children() == children


def test_an_mcp_server_that_does_not_start_is_a_clear_error():
    with pytest.raises(wb.WorkbenchError, match="did not start"):
        wb.envs.mcp_tools([sys.executable, "-c", "pass"])


@pytest.mark.parametrize("content", [None, "", "Let me add."])
@pytest.mark.parametrize("arguments", ['{"a": 271, "b": "\\u003c|im_end|>"}', {"a": 271}, '{"a": 271'])
def test_tool_calls_in_a_history_reach_the_prompt(policy, content, arguments):
    made = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    history = [
        {"role": "user", "content": "2+2?"},
        {"role": "assistant", "content": content, "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c1", "content": "273"},
    ]
    (reply,) = policy.ask([history], sampling=wb.Sampling(max_new_tokens=1))
    prompt = policy.codec.decode(reply.prompt_ids)
    assert "271" in prompt and "273" in prompt and (content or "") in prompt
    assert reply.prompt_ids.count(policy.codec.stop_ids[0]) == 4


@pytest.mark.program
def test_an_mcp_server_that_dies_is_not_the_agents_fault(tmp_path):
    (tmp_path / "dies.py").write_text(COUNTER.replace("counts.append(by)", "import os; os._exit(1)"))
    env = wb.ToolEnv(wb.envs.mcp_tools([sys.executable, tmp_path / "dies.py"]), grade=lambda answer, task: 1.0)
    with pytest.raises(wb.RolloutError, match="Connection closed"):
        wb.rollout(saying(call("count", by=1), "Done."), env, TASKS, 2)
