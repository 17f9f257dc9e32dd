"""Agents in the usual style of three libraries, each with two tools, and with no change but the client."""

import json

import pytest

import agentrl_wb as wb

pytestmark = pytest.mark.real
TASKS = [
    wb.Task(seed=seed, data={"question": f"What is ({seed} + 2) * 3?", "answer": (seed + 2) * 3}) for seed in (1, 2)
]


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def reward(answer, task):
    """Its second term lets a random model's episodes differ."""
    return float(answer == str(task.data["answer"])) + len(answer) / 1000


def with_openai(task, client):
    numbers = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    functions = {"add": add, "multiply": multiply}
    tools = [{"type": "function", "function": {"name": name, "parameters": numbers}} for name in functions]
    messages = [{"role": "user", "content": task.data["question"]}]
    while True:
        message = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=tools).choices[0].message
        if not message.tool_calls:
            return reward(message.content, task)
        messages.append(message)
        for call in message.tool_calls:
            result = functions[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


async def with_openai_agents(task, client):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool

    model = OpenAIChatCompletionsModel(model="gpt-4o-mini", openai_client=client)
    agent = Agent(
        "Sums", instructions="Use the tools.", tools=[function_tool(add), function_tool(multiply)], model=model
    )
    result = await Runner.run(agent, task.data["question"])
    return reward(result.final_output, task)


async def with_langgraph(task, client):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = ChatOpenAI(model="gpt-4o-mini", base_url=str(client.base_url), api_key=client.api_key)
    model = model.bind_tools([add, multiply])

    async def assistant(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState)
    graph.add_node("assistant", assistant)
    graph.add_node("tools", ToolNode([add, multiply]))
    graph.add_edge(START, "assistant")
    graph.add_conditional_edges("assistant", tools_condition)
    graph.add_edge("tools", "assistant")
    state = await graph.compile().ainvoke({"messages": [("user", task.data["question"])]}, {"recursion_limit": 10})
    return reward(state["messages"][-1].content, task)


def expert(messages, choices):
    results = [int(message["content"]) for message in messages if message["role"] == "tool"]
    if len(results) == 2:
        return str(results[1])
    first = int(messages[-1]["content"].partition("(")[2][0]) if not results else results[0]
    return json.dumps({"name": "multiply" if results else "add", "arguments": {"a": first, "b": 3 if results else 2}})


AGENTS = [with_openai, with_openai_agents, with_langgraph]


@pytest.mark.parametrize("solve", AGENTS)
def test_its_tools_are_called(solve):
    for episode in wb.rollout(wb.Scripted(expert), wb.ClientEnv(solve), TASKS, 2).episodes:
        assert episode.success and len(episode.turns) == 3


@pytest.mark.parametrize("solve", AGENTS)
def test_it_takes_training_steps(solve, train):
    run = train(wb.ClientEnv(solve), tasks=TASKS, sampling=wb.Sampling(max_new_tokens=6)).fit(2, progress=False)
    assert (run.metrics["grad_norm"] > 0).all() and (run.metrics["excluded"] == 0).all()


@pytest.mark.parametrize("solve", AGENTS)
def test_an_agent_that_loops_has_failed(solve):
    loops = wb.Scripted(lambda messages, choices: json.dumps({"name": "add", "arguments": {"a": 1, "b": 2}}))
    (episode,) = wb.rollout(loops, wb.ClientEnv(solve, max_turns=12), TASKS[:1], 1).episodes
    assert episode.valid and episode.success is False


@pytest.mark.parametrize("name", ["chain_sum", "leg_counting", "countdown"])
def test_reasoning_gym_passes_the_check_and_takes_a_step(name, train):
    env = wb.envs.ReasoningGym(name)
    assert all(episode.success for episode in wb.check_env(env, 4).expert)
    run = train(env, sampling=wb.Sampling(max_new_tokens=4)).fit(1, progress=False)
    assert run.metrics["tokens/trained"].iloc[-1] > 0
