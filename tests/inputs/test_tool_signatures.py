"""Tools' schemas in every chat template that trl ships, and other libraries' tool objects."""

import enum
import json
from datetime import date
from importlib.metadata import distribution
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field
from transformers.utils.chat_template_utils import render_jinja_template

import agentrl_wb as wb
from agentrl_wb.core.tool_calls import unmarked

TEMPLATES = sorted(distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))


class Cabin(enum.Enum):
    cheap = "@economy@"
    dear = "@business@"


class Traveller(BaseModel):
    surname_of_traveller: str
    companions: list["Traveller"] = []


class Card(BaseModel):
    kind: Literal["card"] = "card"


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"


def fly(
    lead: Traveller | None,
    anything,
    pay: Annotated[Card | Cash, Field(discriminator="kind")] = Card(),  # noqa: B008
    cabin: Cabin | None = None,
    bags: Literal[7001, 7002] = 7001,
    meal: Literal["@soup@"] = "@soup@",
    seat: tuple[int, str] = (1, "A"),
    code: int | str | None = None,
    stops: list[dict[str, date]] | str = "",
    title: str = Field("", description="@Für 乘客@"),
    **extras: int,
):
    """@flies@"""


def rest():
    pass


def plain(text: str):
    """@flies@"""


def rendered(template, functions):
    conversation = [{"role": "user", "content": "Go."}]
    tools = unmarked(wb.ToolEnv(functions).tools)
    texts, _ = render_jinja_template([conversation], tools, chat_template=template, bos_token="", eos_token="")
    return texts[0]


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_that_shows_tools_shows_what_their_arguments_take(path):
    template = path.read_text(encoding="utf-8")
    if "tools" not in template or "@flies@" not in rendered(template, [plain]):
        pytest.skip("this template shows no tools")
    text = rendered(template, [fly, rest])
    wanted = ["surname_of_traveller", "@business@", "7002", "@soup@", "@Für 乘客@"]
    assert [part for part in wanted if part not in text] == []


def results(tool, name, **texts):
    """What the model is told of a call in untyped text, in each of two episodes."""
    body = "".join(f"<parameter={key}>{text}</parameter>" for key, text in texts.items())
    player = wb.Scripted(lambda *_: f"<function={name}>{body}</function>")
    episodes = wb.rollout(player, wb.ToolEnv([tool], "Go.", max_turns=1), 1, 2).episodes
    (result,) = {episode.turns[0].next_observation[0]["content"] for episode in episodes}
    return result


def book(code: str, nights: Annotated[int, Field(ge=1), AfterValidator(lambda n: 2 * n)], cabin: Cabin = Cabin.cheap):
    """Book a room.

    Args:
        code: The hotel.
    """
    if code == "down":
        raise ConnectionError("no network")
    return [code, nights, cabin.name]


async def book_later(code: str):
    """Book later."""
    return [code]


def from_langchain(function, name):
    return pytest.importorskip("langchain_core.tools").tool(name, parse_docstring=function is book)(function)


def from_openai_agents(function, name):
    return pytest.importorskip("agents").function_tool(function, name_override=name)


@pytest.mark.parametrize("make", [from_langchain, from_openai_agents])
def test_another_librarys_tool_works_as_its_function_does(make):
    tool = make(book, "reserve")
    function = wb.ToolEnv([tool]).tools[0]["function"]
    assert (function["name"], function["description"]) == ("reserve", "Book a room.")
    assert function["parameters"]["properties"]["code"] == {"type": "string", "description": "The hotel."}
    assert json.loads(results(tool, "reserve", code="10115", nights="2")) == ["10115", 4, "cheap"]
    assert "nights: Input should be greater" in results(tool, "reserve", code="a", nights="0")
    assert "pets: Extra inputs" in results(tool, "reserve", code="a", nights="1", pets="1")
    assert results(make(book_later, "later"), "later", code="1") == '["1"]'
    with pytest.raises(wb.RolloutError, match="no network"):
        results(tool, "reserve", code="down", nights="1")


def test_a_subclass_of_langchains_tool_works():
    class Count(pytest.importorskip("langchain_core.tools").BaseTool):
        name: str = "count"
        description: str = "Count the words."

        def _run(self, words: list[str], run_manager=None):
            return len(words)

    assert results(Count(), "count", words="['a', 'b']") == "2"


def test_a_tool_that_needs_its_librarys_own_agent_is_refused_with_advice():
    langchain = pytest.importorskip("langchain_core.tools")
    agents = pytest.importorskip("agents")

    def injected(user: Annotated[str, langchain.InjectedToolArg]):
        """Greet."""

    def in_context(context: agents.RunContextWrapper, text: str):
        """Greet."""

    for tool, advice in [
        (langchain.tool(injected), "injects: user"),
        (langchain.Tool("echo", str, "Echo."), "no pydantic model"),
        (agents.function_tool(in_context), "state="),
        (agents.function_tool(book, needs_approval=True), "ClientEnv"),
    ]:
        with pytest.raises(wb.UsageError, match=advice):
            wb.ToolEnv([tool])
