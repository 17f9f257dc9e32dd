"""Schemas and arguments follow a tool's signature, in JSON and in untyped text."""

import enum
import functools
import inspect
import json
import random
import sqlite3
import typing
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Optional, Union, Unpack
from uuid import UUID

import cloudpickle
import numpy as np
import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    Strict,
    StrictBool,
    StrictInt,
    StrictStr,
    create_model,
    validate_call,
)

import agentrl_wb as wb
from agentrl_wb.core.records import Call
from agentrl_wb.core.text_arguments import typed_arguments
from agentrl_wb.core.tool_calls import ToolCall
from agentrl_wb.core.util.waiting import blocking
from agentrl_wb.envs.tools.plain_schemas import plain_schema
from agentrl_wb.envs.tools.schemas import run_tool, schema_of
from agentrl_wb.serving.chats import Chat
from agentrl_wb.serving.replies import reply_message


def told(tool, xml=False, /, **arguments):
    return blocking(run_tool(tool, ToolCall("tool", arguments, xml=xml)))[0]


def parameters(tool):
    return schema_of(tool)["function"]["parameters"]


def properties(tool):
    return parameters(tool)["properties"]


def taking(annotation):
    """A tool of one argument, which returns the `repr` of what it gets."""

    def tool(value: annotation):
        return repr(value)

    return tool


class Floor(enum.StrEnum):
    first = "1"
    second = "2"


class Level(enum.IntEnum):
    low = 1
    high = 2


class Address(BaseModel):
    """Where to send it."""

    title: str
    floor: Floor | None = None


@dataclass
class Parcel:
    to: Address
    tags: list[str] = field(default_factory=list)


class Folder(typing.TypedDict):
    size: int
    inside: NotRequired[list["Folder"]]


class Tree(BaseModel):
    branches: list["Tree"] = []


class Pair(NamedTuple):
    number: int
    word: str


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
LONG = "第一行 «ü»\n  [1, 2]\n" * 5000

# An annotation, the JSON that a model writes, and what the tool gets.
VALUES = [
    (str, "02134", "02134"),
    (str, "null", "null"),
    (str, '"quoted"', '"quoted"'),
    (str, LONG, LONG),
    (Optional[str], "12", "12"),  # noqa: UP045
    (str | None, None, None),
    (Annotated[str | None, Field(max_length=9)], "True", "True"),
    (StrictStr, "5", "5"),
    (StrictInt, 5, 5),
    (StrictBool, False, False),
    (float, 1e-07, 1e-07),
    (int | None, None, None),
    (Union[int, str], 7, 7),  # noqa: UP007
    (int | str, "007", "007"),
    (float | str, "1.10", "1.10"),
    (str | list[str], ["a"], ["a"]),
    (str | list[str], "12", "12"),
    (Literal["3", "4"], "4", "4"),
    (Literal[3, 4] | None, 4, 4),
    (Literal["None", "some"] | None, "None", "None"),
    (Literal["auto", 1, False], False, False),
    (Literal["1"], "1", "1"),
    (Floor, "2", Floor.second),
    (Level, 2, Level.high),
    (Annotated[date, Strict()], "2025-01-31", date(2025, 1, 31)),
    (datetime | None, "2025-01-31T10:00:00", datetime(2025, 1, 31, 10)),
    (timedelta, "PT90S", timedelta(seconds=90)),
    (UUID, "1" * 32, UUID("1" * 32)),
    (Path, "2025", Path("2025")),
    (Decimal, "19.90", Decimal("19.90")),
    (Decimal, "0.12345678901234567890123", Decimal("0.12345678901234567890123")),
    (bytes, "12", b"12"),
    (Annotated[tuple[int, str], Strict()], [1, "a"], (1, "a")),
    (set[int], [1, 2], {1, 2}),
    (Pair, [1, "it's"], Pair(1, "it's")),
    (dict[int, bool | None], {"1": True, "2": None}, {1: True, 2: None}),
    (Json[list[int]], "[1]", [1]),
    (Annotated[list[str], BeforeValidator(lambda text: text.split(","))], "1,2", ["1", "2"]),
    (Parcel | None, {"to": {"title": "Ü", "floor": "1"}}, Parcel(Address(title="Ü", floor=Floor.first))),
    (list[Folder] | None, [{"size": "1", "inside": [{"size": 2}]}], [{"size": 1, "inside": [{"size": 2}]}]),
    (Tree, {"branches": [{}]}, Tree(branches=[Tree()])),
    (Pet, {"kind": "dog"}, Dog(kind="dog")),
    (Any, [1, None], [1, None]),
    (inspect.Parameter.empty, "two words", "two words"),
]


@pytest.mark.parametrize(("annotation", "written", "wanted"), VALUES, ids=range(len(VALUES)))
def test_a_value_arrives_alike_from_json_and_from_either_spelling_in_text(annotation, written, wanted):
    tool = taking(annotation)
    assert told(tool, value=written) == repr(wanted)
    for spell in (json.dumps, str):
        assert told(tool, True, value=written if isinstance(written, str) else spell(written)) == repr(wanted)


@pytest.mark.parametrize(
    ("annotation", "text", "feedback"),
    [
        (int, "5.5", "value: Input should be a valid integer"),
        (int, "None", "value: Input should be a valid integer"),
        (int, "0x10", "value: Input should be a valid integer"),
        (Annotated[int, Field(ge=1)], "0", "greater than or equal to 1"),
        (list[str], "Al", "valid array"),
        (list[int], "[print(1)]", "valid array"),
        (list, "[" * 10**5, "valid array"),
        (list, "[" + "-" * 50_000 + "1]", "valid array"),
        (list, "[" * 300 + "]" * 300, "recursion limit"),
        (Floor, "3", "'1' or '2'"),
        (Folder, "{'size': 1, 'colour': 2}", "value.colour: Extra inputs"),
        (Annotated[str, AfterValidator({}.__getitem__)], "key", "KeyError"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_value_gets_feedback(annotation, text, feedback):
    assert feedback in told(taking(annotation), True, value=text)


def random_value(rng, depth=0):
    """A schema, and a value that fits it."""
    kind = rng.choice(["string", "integer", "number", "boolean", "enum"] + ["array", "object"] * (depth < 3))
    word = rng.choice(["1", "true", "1e3", "[]", "{'a': 1}", '"', "it's", "\\", "", " é\n", "东京", "😀", "NaN"])
    if kind == "enum":
        return {"enum": [word, "other"]}, word
    if kind in ("array", "object"):
        items = [random_value(rng, depth + 1)[1] for _ in range(rng.randrange(3))] + [None]
        return {"type": kind}, items if kind == "array" else {f"{word}{n}": item for n, item in enumerate(items)}
    values = {"string": word, "integer": rng.randrange(-(10**20), 10**20), "number": rng.gauss(0, 1e-5)}
    return {"type": kind}, values.get(kind, rng.random() < 0.5)


def test_what_a_template_writes_is_read_back_under_any_spelling_of_the_schema():
    rng = random.Random(0)
    for _ in range(1000):
        definition, value = random_value(rng)
        reference = {"$ref": "#/$defs/a~1b"}
        required = [definition, reference, {"allOf": [reference]}]
        optional = [definition | {"nullable": True}, {rng.choice(["anyOf", "oneOf"]): [reference, {"type": "null"}]}]
        schema = rng.choice(required + optional)
        if schema in optional and rng.random() < 0.3:
            value = None
        text = value if isinstance(value, str) else rng.choice([str, json.dumps])(value)
        whole = {"properties": {"x": schema}, "$defs": {"a/b": definition}}
        for form in (whole, plain_schema(whole)):
            assert repr(typed_arguments(ToolCall("f", {"x": text}, xml=True), form)) == repr({"x": value})


@pytest.mark.parametrize(
    "schema",
    [None, {"properties": []}, {"properties": {"x": True}}, {"$ref": "#"}, {"properties": {"x": {"type": [{}]}}}],
)
def test_a_schema_that_says_nothing_takes_what_the_text_spells(schema):
    assert typed_arguments(ToolCall("f", {"x": "[1]", "y": "1e999"}, xml=True), schema) == {"x": [1], "y": "1e999"}


def test_the_endpoint_types_values_by_the_clients_schema():
    class Order(BaseModel):
        code: str | None
        floor: Floor
        late: bool
        guests: list[str]
        note: str | None

    tools = [{"type": "function", "function": {"name": "order", "parameters": Order.model_json_schema()}}]
    chat = Chat.of({"messages": [{"role": "user", "content": "Go."}], "tools": tools})
    texts = {"code": "10115", "floor": "2", "late": "True", "guests": "['Zoë']", "note": "None"}
    body = "".join(f"<parameter={name}>\n{text}\n</parameter>" for name, text in texts.items())
    (call,) = reply_message(chat, [Call(answer=f"<function=order>{body}</function>")], seed=0)["tool_calls"]
    wanted = {"code": "10115", "floor": "2", "late": True, "guests": ["Zoë"], "note": None}
    assert json.loads(call["function"]["arguments"]) == wanted


def test_a_field_gives_the_default_the_limits_the_alias_and_the_description():
    def search(
        query: Annotated[str, "Was gesucht wird."],
        pages: Annotated[int, Field(default=4, description="From the field.")],
        origin: str = Field(alias="from"),
        limit: int = Field(5, ge=1, description="How many."),
        tags: list[str] = Field(default_factory=lambda: ["new"]),  # noqa: B008
        near: Annotated[str, "A place."] | None = Field(None, validation_alias=AliasChoices("near", "at")),
    ):
        """Search.

        Args:
            pages: From the docstring.
            origin: 出发地。
            limit: From the docstring.
        """
        return [query, pages, origin, limit, tags, near]

    assert parameters(search)["required"] == ["query", "from"]
    assert properties(search) == {
        "query": {"type": "string", "description": "Was gesucht wird."},
        "pages": {"type": "integer", "description": "From the field.", "default": 4},
        "from": {"type": "string", "description": "出发地。"},
        "limit": {"type": "integer", "description": "How many.", "default": 5, "minimum": 1},
        "tags": {"type": "array", "items": {"type": "string"}},
        "near": {"type": "string", "description": "A place.", "default": None, "nullable": True},
    }
    assert told(search, True, query="1", at="here", **{"from": "2"}) == '["1", 4, "2", 5, ["new"], "here"]'
    assert "from: Field required; limit: Input should be greater" in told(search, query="a", limit=0)


def test_any_name_can_be_a_parameter():
    def tool(title: str, type: str, schema: int, model_config: int, _id: int, self: int, properties: int, größe: int):
        return [title, type, schema, model_config, _id, self, properties, größe]

    names = list(inspect.signature(tool).parameters)
    assert list(properties(tool)) == names
    assert told(tool, True, **dict.fromkeys(names, "1")) == '["1", "1", 1, 1, 1, 1, 1, 1]'


def test_every_kind_of_parameter_is_given_by_name():
    def tool(a: int, b: int = 2, /, c: int = 3, *rest: float, d: int = Field(4, alias="D"), e=5, **more: date):
        return [a, b, c, rest, d, more]

    assert list(properties(tool)) == ["a", "b", "c", "rest", "D", "e"]
    assert told(tool, True, a="1", rest="(7, 8)", due="2025-01-31") == '[1, 2, 3, [7.0, 8.0], 4, {"due": "2025-01-31"}]'
    assert "due: Input should be a valid date" in told(tool, a=1, due="soon")
    assert "d: Extra inputs" in told(tool, a=1, d="2025-01-31")
    assert "e: Extra inputs" in told(functools.partial(tool, e=6), a=1, e="2025-01-31")


def test_unpacked_keywords_are_parameters():
    def tool(name: str, **options: Unpack[Folder]):
        return options

    assert parameters(tool)["required"] == ["name", "size"]
    assert told(tool, True, name="a", size="3") == '{"size": 3}'
    assert "colour: Extra inputs" in told(tool, name="a", size=3, colour=1)
    assert told(functools.partial(tool, size=4), name="a") == '{"size": 4}'


def test_with_no_annotation_a_default_that_is_text_asks_for_text():
    def tool(count, code="00000"):
        return [count, code]

    assert told(tool, True, count="3", code="10115") == '[3, "10115"]'


def test_none_asks_for_the_default_that_an_annotation_forgot_to_allow():
    def tool(note: str = None, count: int = None):  # noqa: RUF013
        return [note, count]

    assert told(tool, True, note="None", count="null") == "[null, null]"


def test_a_partial_that_was_given_its_functions_name_still_hides_its_arguments():
    def query(database: sqlite3.Connection, table: str, limit: int):
        return [database, table, limit]

    tool = functools.update_wrapper(functools.partial(query, "db", limit=3), query)
    assert told(tool, table="t") == '["db", "t", 3]'


@pytest.mark.parametrize(
    ("sections", "remark"),
    [
        ("Args:\n    sql: A query.\n\nOnly SELECT\nis allowed.", "Only SELECT\nis allowed."),
        ("Args:\n    sql: A query.\n\nNote:\n    Be quick.\n\nReturns:\n    Rows.", "Note:\n    Be quick."),
        ("Parameters\n----------\nsql : str\n    A query.\n\nNotes\n-----\nBe quick.", "Be quick."),
    ],
)
def test_a_remark_after_the_arguments_is_part_of_the_description(sections, remark):
    tool = taking(str)
    tool.__doc__ = f"Run SQL.\n\n{sections}"
    assert schema_of(tool)["function"]["description"] == f"Run SQL.\n\n{remark}"


def test_a_mutable_default_is_that_very_object_and_a_factory_gives_a_new_one():
    def make(store):
        def note(text: str, seen: list[str] = Field(default_factory=list), log: list[str] = store):  # noqa: B008
            seen.append(text)
            log.append(text)
            return seen

        return note

    stores = [[]]
    note = make(stores[0])
    assert [told(note, text="a"), told(note, text="b")] == ['["a"]', '["b"]']
    assert stores == [["a", "b"]]


POSTPONED = """
from __future__ import annotations
import functools
from dataclasses import dataclass

def build(use):
    from typing import Literal, TypedDict

    class Size(TypedDict):
        unit: Literal["m", "ft"]

    @dataclass
    class Point:
        x: int

    @dataclass
    class Line:
        start: Point

    class Board:
        Colour = Literal["red"]

        def draw(self: Board, line: Line, size: Size, colour: Colour, pen: Unknown = None) -> Unknown:
            return f"{line.start.x + 1} {size['unit']} {colour}"

    tool = functools.partial(Board().draw, pen=1)
    use(tool)
    return tool
"""


def test_postponed_annotations_find_local_names_and_take_them_to_other_processes():
    module = {"__name__": "__main__"}
    exec(POSTPONED, module)
    tool = module["build"](schema_of)
    for copy in (tool, cloudpickle.loads(cloudpickle.dumps(tool))):
        assert told(copy, line={"start": {"x": "1"}}, size={"unit": "m"}, colour="red") == "2 m red"
    with pytest.raises(wb.UsageError, match="parameter line, whose annotation needs the name 'Line'"):
        schema_of(module["build"](lambda tool: None))


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


Doubled = Annotated[int, AfterValidator(lambda number: 2 * number)]


@pytest.mark.parametrize(
    "wrap",
    [logged, functools.cache, validate_call, lambda f: logged(validate_call(f, config=ConfigDict(strict=True)))],
)
def test_a_wrapped_function_has_its_arguments_converted_once(wrap):
    @wrap
    def tool(day: date, /, count: Doubled, spare: Doubled = 1, origin: str = Field("Lima", alias="from")):
        """Book."""
        return [day.day, count, spare, origin]

    assert list(properties(tool)) == ["day", "count", "spare", "from"]
    assert told(tool, True, day="2025-01-31", count="3") == '[31, 6, 1, "Lima"]'
    assert told(tool, day="2025-01-31", count=3, **{"from": "Ica"}) == '[31, 6, 1, "Ica"]'


def test_a_callable_object_is_named_and_described_by_its_class():
    @dataclass
    class Scale:
        """Scale a number."""

        factor: int

        async def __call__(self, number: int):
            return self.factor * number

    @dataclass
    class Named(Scale):
        name: str = "triple"

    function = schema_of(Scale(2))["function"]
    assert (function["name"], function["description"]) == ("Scale", "Scale a number.")
    assert schema_of(Named(3))["function"]["name"] == "triple"
    assert [told(Scale(2), number="4"), told(Named(3), number="4")] == ["8", "12"]


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    x (int): Größe: 高度\n    *rest: More.\n\nReturns:\n    Nothing.",
        "Parameters\n----------\ny, x : int\n    Größe: 高度\n*rest\n    More.\n\nReturns\n-------\nNone",
        ":param int x: Größe: 高度\n:param rest: More.\n:returns: Nothing.",
    ],
)
def test_each_style_of_docstring_describes_the_arguments(section):
    def tool(x: int, *rest: int): ...

    tool.__doc__ = f"Mißt etwas.\n\nZweiter Absatz.\n\n{section}"
    assert schema_of(tool)["function"]["description"] == "Mißt etwas.\n\nZweiter Absatz."
    assert [schema["description"] for schema in properties(tool).values()] == ["Größe: 高度", "More."]


def test_definitions_are_written_out_and_only_recursion_keeps_them():
    floor = {"type": "string", "enum": ["1", "2"], "nullable": True}
    address = properties(taking(Parcel | None))["value"]["properties"]["to"]
    assert address["properties"] == {"title": {"type": "string"}, "floor": floor}
    assert "$" not in json.dumps(parameters(taking(tuple[Parcel, Pet, Pair])))
    assert properties(taking(str | list[str] | None))["value"]["type"] == ["string", "array"]
    tree = parameters(taking(Tree))
    assert tree["properties"]["value"]["properties"]["branches"]["items"] == {"$ref": "#/$defs/Tree", "type": "object"}
    assert list(tree["$defs"]) == ["Tree"]


def test_a_default_is_data_even_if_it_looks_like_a_schema():
    def tool(style: dict = {"title": "A"}, limit: float = float("inf"), rng=random.Random()):  # noqa: B006, B008
        return limit

    assert properties(tool)["style"]["default"] == {"title": "A"}
    json.dumps(schema_of(tool), allow_nan=False)
    assert told(tool) == "Infinity"


def test_references_that_double_at_each_level_stay_small():
    model = Cat
    for level in range(12):
        model = create_model(f"Level{level}", left=(model, ...), right=(model, ...))
    assert len(json.dumps(plain_schema(model.model_json_schema()))) < 40_000


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (Parcel(Address(title="Zoë", floor=Floor.first)), '{"to": {"title": "Zoë", "floor": "1"}, "tags": []}'),
        ({"n": np.int64(3), "v": np.ones(2), "p": Decimal("1.50")}, '{"n": 3, "v": [1.0, 1.0], "p": "1.50"}'),
        ({"b", "c", "a"}, '["a", "b", "c"]'),
        ({"a": 1}.keys(), '["a"]'),
        (map(str, [1]), '["1"]'),
        (date(2025, 1, 31), "2025-01-31"),
        (Floor.first, "1"),
        ({(1, 2): 3}, "{(1, 2): 3}"),
    ],
)
def test_a_result_is_shown_as_json_where_it_can_be(result, text):
    def tool():
        return result

    assert told(tool) == text


def test_a_generator_is_run_and_an_endless_one_is_cut():
    def shares(whole: int):
        while True:
            yield 1 // whole

    assert "ZeroDivisionError" in told(shares, whole=0)
    assert told(shares, whole=1).endswith('1, "[more items were cut]"]')


def hidden(*args, **keywords): ...


async def stream():
    yield 1


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (taking(sqlite3.Connection), r"parameter value: .*sqlite3\.Connection.*functools\.partial"),
        (taking(typing.Callable[[int], int]), "JSON cannot express, on the parameter value"),
        (taking("a number"), "on the parameter value"),
        (taking(list["Missing"]), "needs the name 'Missing'"),  # noqa: F821
        (hidden, "functools.wraps"),
        (stream, "async generator"),
        ("search", "must be a function"),
    ],
)
def test_a_tool_that_no_model_could_call_is_refused_with_advice(tool, message):
    with pytest.raises(wb.UsageError, match=message):
        wb.ToolEnv([tool])
