"""Seeded random tool calls, and a comparison for formats whose values are untyped text."""

import ast
import json

NAMES = ["book", "get_weather", "files.read-all"]
KEYS = ["text", "from", "max_count", "größe", "dry-run"]
PIECES = [
    *("Oban", "東京の天気", "مرحبا", "naïve 🙂", "007", "null", " ", "\n", "\n    ", "\t"),
    *("it's", 'a "b" c', "{x: [1, 2]}", "f(a)", "<b>&amp;</b>", "SELECT * FROM t;", "C:\\new", "\\d+"),
]


def random_value(rng, pieces, depth=0):
    kind = rng.choice(["text", "text", "scalar", "list", "object"] if depth < 3 else ["text", "scalar"])
    if kind == "text":
        return "".join(rng.choices(pieces, k=rng.randrange(5)))
    if kind == "scalar":
        return rng.choice([0, -7, 10**20, 2.5, -1e-07, True, False, None])
    if kind == "list":
        return [random_value(rng, pieces, depth + 1) for _ in range(rng.randrange(3))]
    return {key: random_value(rng, pieces, depth + 1) for key in rng.sample([*KEYS, "two words"], rng.randrange(3))}


def random_calls(rng, count, pieces=PIECES):
    """Pairs of a name and its arguments."""
    return [
        (rng.choice(NAMES), {key: random_value(rng, pieces) for key in rng.sample(KEYS, rng.randrange(4))})
        for _ in range(count)
    ]


def _typed(text, like):
    if isinstance(like, str):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def assert_same_calls(found, written):
    assert [(call.name, call.problem) for call in found] == [(name, "") for name, _ in written]
    for call, (_, arguments) in zip(found, written, strict=True):
        read = call.arguments
        if call.xml:
            read = {key: _typed(text, like=arguments[key]) for key, text in read.items()}
        assert json.dumps(read, sort_keys=True) == json.dumps(arguments, sort_keys=True)
