"""Random conversations, and each written as another tool would log it."""

import json
import random
from dataclasses import dataclass

WORDS = ["tide", "Größe", "潮汐", "مد", "🌊", '"so"', "a\\b", "{x}", "[1]", "1,5", "two\nlines", "null", "<b>", "it's"]
PROPERTIES = {
    "show": {"paths": {"type": "array", "items": {"type": "string"}}},
    "jump": {"line": {"type": "integer"}, "exact": {"type": "boolean"}},
    "say": {"text": {"type": "string"}},
}
FUNCTIONS = [
    {"name": name, "description": f"To {name}.", "parameters": {"type": "object", "properties": properties}}
    for name, properties in PROPERTIES.items()
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


@dataclass
class Said:
    """One reply, and the results of its calls or else what the user says next."""

    reasoning: str
    text: str
    calls: list  # of (id, name, arguments)
    heard: list


@dataclass
class Talk:
    task: int
    system: str
    question: str
    turns: list
    reward: float


def random_talks(seed, count=6, most_turns=5):
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 5))) + "."

    def call():
        name = rng.choice(list(PROPERTIES))
        values = {"paths": [text(), text()], "line": rng.randint(0, 99), "exact": rng.random() < 0.5, "text": text()}
        return f"c{rng.randrange(10**8):08d}", name, {key: values[key] for key in PROPERTIES[name]}

    def said():
        calls = [call() for _ in range(rng.choice([0, 1, 1, 3]))]
        words = text() if not calls or rng.random() < 0.5 else ""
        return Said(rng.choice(["", text()]), words, calls, [text() for _ in calls or [1]])

    def talk(task):
        turns = [said() for _ in range(rng.randrange(most_turns))]
        return Talk(
            task, "Be brief.", f"Question {task}?", [*turns, Said("", text(), [], [])], rng.choice([0.0, 0.5, 1.0])
        )

    return [talk(number // 2) for number in range(count)]


def openai_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def chat_messages(talk, write_call=openai_call):
    messages = [{"role": "system", "content": talk.system}, {"role": "user", "content": talk.question}]
    for turn in talk.turns:
        reply = {"role": "assistant", "content": turn.text or None}
        if turn.reasoning:
            reply["reasoning_content"] = turn.reasoning
        if turn.calls:
            reply["tool_calls"] = [write_call(*call) for call in turn.calls]
            results = zip(turn.calls, turn.heard, strict=True)
            messages += [reply, *({"role": "tool", "tool_call_id": call[0], "content": text} for call, text in results)]
        else:
            messages += [reply, *({"role": "user", "content": text} for text in turn.heard)]
    return messages


def openai_chat(talk):
    return {"messages": chat_messages(talk), "tools": TOOLS, "reward": talk.reward}


def openai_request(talk):
    *messages, reply = chat_messages(talk)
    response = {"object": "chat.completion", "choices": [{"index": 0, "message": reply, "finish_reason": "stop"}]}
    return {
        "request": {"model": "m", "messages": messages, "tools": TOOLS},
        "response": response,
        "reward": talk.reward,
    }


def transformers_chat(talk):
    def write_call(id, name, arguments):
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    return {"messages": chat_messages(talk, write_call), "tools": TOOLS, "reward": talk.reward}


def responses(talk):
    def message(role, kind, text):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    items = [message("user", "input_text", talk.question)]
    for turn in talk.turns:
        if turn.reasoning:
            items.append(
                {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": turn.reasoning}]}
            )
        if turn.text:
            items.append(message("assistant", "output_text", turn.text))
        for id, name, arguments in turn.calls:
            items.append(
                {"type": "function_call", "id": "fc", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
            )
        if turn.calls:
            results = list(zip(turn.calls, turn.heard, strict=True))
            items += [
                {"type": "function_call_output", "call_id": call[0], "output": text} for call, text in results[::-1]
            ]
        else:
            items += [message("user", "input_text", text) for text in turn.heard]
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    return {
        "instructions": talk.system,
        "input": items[:-1],
        "output": items[-1:],
        "tools": tools,
        "reward": talk.reward,
    }


def anthropic(talk):
    messages = [{"role": "user", "content": [{"type": "text", "text": talk.question}]}]
    for turn in talk.turns:
        blocks = [{"type": "thinking", "thinking": turn.reasoning, "signature": "Eu"}] if turn.reasoning else []
        blocks += [{"type": "text", "text": turn.text}] if turn.text else []
        blocks += [
            {"type": "tool_use", "id": id, "name": name, "input": arguments} for id, name, arguments in turn.calls
        ]
        messages.append({"role": "assistant", "content": blocks})
        if turn.calls:
            results = zip(turn.calls, turn.heard, strict=True)
            heard = [{"type": "tool_result", "tool_use_id": call[0], "content": text} for call, text in results]
        else:
            heard = [{"type": "text", "text": text} for text in turn.heard]
        messages += [{"role": "user", "content": heard}] if heard else []
    tools = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS]
    return {
        "system": [{"type": "text", "text": talk.system}],
        "messages": messages,
        "tools": tools,
        "reward": talk.reward,
    }


def sharegpt(talk):
    said = [("human", talk.question)]
    for turn in talk.turns:
        thought = f"<think>{turn.reasoning}</think>" if turn.reasoning else ""
        calls = [{"name": name, "arguments": arguments} for _, name, arguments in turn.calls]
        if turn.text:
            said.append(("gpt", thought + turn.text))
        if calls:
            said.append(
                ("function_call", ("" if turn.text else thought) + json.dumps(calls[0] if len(calls) == 1 else calls))
            )
        said += [("observation" if calls else "human", text) for text in turn.heard]
    conversations = [{"from": who, "value": text} for who, text in said]
    return {
        "conversations": conversations,
        "system": talk.system,
        "tools": json.dumps(FUNCTIONS),
        "reward": talk.reward,
    }


def tau_bench(talk):
    return {
        "task_id": talk.task,
        "reward": talk.reward,
        "info": {"source": "user"},
        "traj": chat_messages(talk),
        "trial": 0,
    }


def flat_call(id, name, arguments):
    return {"id": id, "name": name, "arguments": json.dumps(arguments)}


def verifiers_results(talk):
    messages = chat_messages(talk, lambda *call: json.dumps(flat_call(*call)))
    facts = {"example_id": talk.task, "task": "default", "error": None, "is_truncated": False, "tool_defs": FUNCTIONS}
    return {"prompt": messages[:2], "completion": messages[2:], "reward": talk.reward} | facts


def trl(talk):
    messages = transformers_chat(talk)["messages"]
    rewards = {"correct": talk.reward - 0.25, "brief": 0.25}
    return {"step": 3, "prompt": messages[:2], "completion": messages[2:], **rewards, "advantage": talk.reward}


def verl(talk):
    output = ""
    for turn in talk.turns:
        output += f"<think>{turn.reasoning}</think>" if turn.reasoning else ""
        calls = [json.dumps({"name": name, "arguments": arguments}) for _, name, arguments in turn.calls]
        output += turn.text + "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        output += "".join(f"\nuser\n{text}" for text in turn.heard) + ("\nassistant\n" if turn.heard else "")
    prompt = f"system\n{talk.system}\nuser\n{talk.question}\nassistant\n"
    return {"input": prompt, "output": output, "gts": "42", "score": talk.reward, "step": 3}


def tau2_bench(talks):
    def simulation(talk):
        messages = chat_messages(talk, lambda id, name, arguments: {"id": id, "name": name, "arguments": arguments})
        own_call = {"role": "user", "content": None, "tool_calls": [{"id": "u", "name": "restart", "arguments": {}}]}
        hidden = [own_call, {"role": "tool", "id": "u", "content": "Restarted.", "requestor": "user"}]
        messages = [{"role": "assistant", "content": "Hi!", "tool_calls": None}, *hidden, *messages[1:]]
        ending = {"termination_reason": "user_stop", "reward_info": {"reward": talk.reward}}
        return {"task_id": str(talk.task), "messages": messages} | ending

    info = {"environment_info": {"policy": talks[0].system}}
    return [{"info": info, "tasks": [{"id": "0"}], "simulations": list(map(simulation, talks))}]


def verifiers_traces(talk):
    nodes = [
        {"message": message, "sampled": message["role"] == "assistant"} | ({"parent": place - 1} if place else {})
        for place, message in enumerate(chat_messages(talk, flat_call))
    ]
    rewards = {"correct": {"score": 2 * talk.reward, "weight": 0.5}}
    trace = {"task": {"key": str(talk.task)}, "tools": FUNCTIONS, "nodes": nodes, "rewards": rewards, "ok": True}
    return {"ok": True, "traces": [trace]}


ROW_WRITERS = [
    *(openai_chat, openai_request, transformers_chat, responses, anthropic, sharegpt),
    *(tau_bench, verifiers_results, verifiers_traces, trl, verl),
]
WRITERS = {write.__name__: lambda talks, write=write: list(map(write, talks)) for write in ROW_WRITERS}
WRITERS["tau2_bench"] = tau2_bench
