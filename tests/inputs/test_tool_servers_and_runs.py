"""Untyped arguments for an MCP server, and runs that began with the first edition's schemas."""

import json
import sys
from typing import Literal

import pytest

import agentrl_wb as wb

SERVER = """
from enum import Enum
from mcp.server.fastmcp import FastMCP
from pydantic import StrictInt

server = FastMCP("hotel", log_level="ERROR")

class Floor(Enum):
    first = "1"

@server.tool()
def book(code: str, floor: Floor, nights: StrictInt, guests: list[str], note: str | None = "x") -> str:
    return repr([code, floor.name, nights, guests, note])

server.run()
"""


def test_an_mcp_tool_is_shown_plainly_and_gets_typed_values(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    env = wb.ToolEnv(wb.envs.mcp_tools([sys.executable, tmp_path / "server.py"]), "Book.", max_turns=1)
    assert env.tools[0]["function"]["parameters"]["properties"]["floor"] == {"type": "string", "enum": ["1"]}
    texts = {"code": "10115", "floor": "1", "nights": "2", "guests": "['Zoë']", "note": "None"}
    body = "".join(f"<parameter={name}>{text}</parameter>" for name, text in texts.items())
    (episode,) = wb.rollout(wb.Scripted(lambda *_: f"<function=book>{body}</function>"), env, 1, 1).episodes
    assert episode.turns[0].next_observation[0]["content"] == "['10115', 'first', 2, ['Zoë'], None]"


def wait(state, unit: Literal["s", "h"] | None = None):
    """Wait."""


# What the release wrote for `wait`.
FORMER = json.loads("""{"type": "object", "properties": {"unit": {
    "anyOf": [{"enum": ["s", "h"], "type": "string"}, {"type": "null"}], "default": null}}}""")


def test_a_run_goes_on_with_the_schemas_that_it_began_with(train, monkeypatch):
    def trainer(env):
        return train(env, tasks=[wb.Task(data={})], sampling=wb.Sampling(max_new_tokens=2))

    def waiting():
        return wb.ToolEnv([wait], "Wait.", state=vars, grade=lambda answer, task, state: len(answer) % 3, max_turns=1)

    first = waiting()
    first.tools[0]["function"]["parameters"] = FORMER
    trainer(first).fit(1)
    run = trainer(waiting()).fit(2)
    assert run.rollouts(2).episodes[0].calls[0].tools[0]["function"]["parameters"] == FORMER
    monkeypatch.setitem(wait.__annotations__, "unit", Literal["s", "d"] | None)
    with pytest.raises(wb.UsageError, match="other settings"):
        trainer(waiting())
