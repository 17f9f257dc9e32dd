"""Task files load as they were meant, or fail with the place and the cause."""

import csv
import gzip
import io
import json
import random

import datasets
import pandas as pd
import pytest

import agentrl_wb as wb
from agentrl_wb.core.readers import text_files

ROWS = [
    {"id": "007", "question": 'Say "né", twice; or\nnot', "gold_answer": "NA"},
    {"id": "8", "question": "=1+1", "gold_answer": " null "},
    {"id": "9", "question": "Half of 3", "gold_answer": "1,5"},
]
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)


def table(delimiter=",", header=None, data=ROWS, **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(
        [header or data[0], *map(dict.values, data)]
    )
    return text.getvalue()


def load(tmp_path, name, content, **options):
    (file := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return wb.load_tasks(file, **options)


SAVED = {
    "plain.csv": table(lineterminator="\n"),
    "bom.csv": table().encode("utf-8-sig"),
    "semicolons.csv": table(";"),
    "hint.csv": "sep=;\r\n" + table(";"),
    "UNICODE.TXT": table("\t").encode("utf-16"),
    "no_mark.txt": table("\t").encode("utf-16-le"),
    "wide.csv": table().encode("utf-32"),
    "comma_in_title.csv": "My tasks, May\n" + table(";"),
    "lines.log": LINES,
    "fenced.jsonl": f"```json\n{LINES}```\n",
    "fenced.csv": f"```csv\r\n{table()}```",
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "old_mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "blanks.csv": "\n" + table(lineterminator="\r\n,,\r\n\r\n"),
    "title.csv": "My tasks\nExported today\n\n" + table(),
    "padded_title.csv": "My tasks;;\n;;\n" + table(";"),
    "header.csv": table(header=[" ID", "Question ", "Gold  Answer"]),
    "trailing.csv": table(lineterminator=",,\n"),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "versioned.json": json.dumps({"version": "1", "data": ROWS}),
    "lines.json": LINES,
    "list.jsonl": json.dumps(ROWS),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "table.parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_loads_like_the_clean_one(name, tmp_path):
    assert load(tmp_path, name, SAVED[name]) == [wb.Task(row["id"], seed, row) for seed, row in enumerate(ROWS)]


def test_other_sources_give_the_same_tasks():
    dataset = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=dataset.select([0]), test=dataset)
    assert wb.load_tasks(ROWS) == wb.load_tasks(pd.DataFrame(ROWS)) == wb.load_tasks(dataset)
    assert wb.load_tasks(splits, split="test") == wb.load_tasks(iter(ROWS)) != wb.load_tasks(splits)


def test_a_data_set_is_loaded_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/test.jsonl").write_text(LINES)
    assert wb.load_tasks(f"hf://{tmp_path / 'set'}", split="test") == wb.load_tasks(ROWS)


@pytest.mark.parametrize("seed", range(40))
def test_random_tables_come_back_as_written(seed, tmp_path):
    rng = random.Random(seed)
    names = ["a", "b", "c"][: rng.randint(2, 3)]
    data = [
        {n: "x" + "".join(rng.choices('0 ,;|\t"\né', k=rng.randint(0, 5))) for n in names}
        for _ in range(rng.randint(1, 6))
    ]
    assert [task.data for task in load(tmp_path, "t.csv", table(rng.choice(",;\t"), data=data))] == data


@pytest.mark.parametrize(
    "values", [["a", "b"], ["a; b", "c; d", "e; f"], ["x|y"], ["a; b", "c; d", "e"], ["a, b", "c, d"]]
)
def test_one_column_stays_one_column(values, tmp_path):
    data = [{"question": value} for value in values]
    options = {"delimiter": ","} if values[-1] == "e; f" else {}  # that one looks like a table under a title
    assert [task.data for task in load(tmp_path, "t.csv", table(data=data), **options)] == data


def test_repeated_ids_give_way_to_places():
    assert [task.id for task in wb.load_tasks([{"id": 1}, {"id": "1"}])] == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "a,b\n1,2\n3,4,5\n", "t.csv, line 3: the value '5' has no column name"),
        ("t.csv", 'a,b\n"1\n1",2\n3\n', "t.csv, line 4: it has only 1 values"),
        ("t.csv", 'a,b\n1,2\n"3,4\n5,6\n', "t.csv, line 3: a quote"),
        ("t.csv", "a, A\n1,2\n", "line 1: two columns are called 'a'"),
        ("t.csv", "a,b\n", "t.csv holds no tasks"),
        ("t.csv", "", "t.csv holds no tasks"),
        ("t.csv", "a,b\n1,é\n".encode("cp1252"), "t.csv, line 2: it is not utf-8 text"),
        ("t.csv", "名,b\n1,2\n".encode("utf-16-le"), "many zero bytes, so it is not utf-8 text"),
        ("t.jsonl", LINES + '{"a": \n', "t.jsonl, line 4: it is not valid JSON"),
        ("t.jsonl", '{"a": 1\n' + LINES, "t.jsonl, line 1: it is not valid JSON"),
        ("t.jsonl", (LINES + "{a}").replace("\n", "\r"), "t.jsonl, line 4: it is not valid JSON"),
        ("t.csv", "a,b\n1,é\n2,".encode("utf-8-sig") + b"\xe9", "t.csv, line 3: it is not utf-8 text"),
        ("t.csv", "a,b\n1,2\n".encode("utf-16")[:-1], "t.csv, line 2: it is not utf-16-le text"),
        ("t.jsonl", LINES + "[1]\n", "t.jsonl, line 4: a task must be an object"),
        ("t.jsonl", LINES + '{"a": 1, "a": 2}\n', "line 4: .* the key 'a' appears twice"),
        ("t.json", '[{"a": 1}, "b"]', "t.json, item 2: a task must be an object"),
        ("t.json", '{"a": "[[["}\n' + "[" * 10**6, "line 2: values are nested over 64 deep"),
        ("t.json", pd.DataFrame(ROWS).to_json(), "a table by columns"),
        ("t.parquet", "a,b", "not a Parquet file"),
        ("t.json.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "damaged gzip"),
        ("t.xlsx", "PK", "Save it as"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_explained(name, content, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        load(tmp_path, name, content)


def test_a_stray_quote_that_joins_lines_is_pointed_out(tmp_path, caplog):
    load(tmp_path, "t.tsv", 'question\tanswer\n"Let it be\tyes\nIs it 12"\tno\n')
    assert "t.tsv, line 2: a quote joins several lines" in caplog.text


@pytest.mark.parametrize("seed", range(60))
def test_a_stray_delimiter_is_refused_with_its_line(seed, tmp_path):
    rng = random.Random(seed)
    delimiter, inner = rng.sample(",;\t|", 2)
    choices = inner.join("abcdef"[: rng.randint(2, 6)])
    rows = [[f"Question {number}?", choices, "a"] for number in range(rng.choice([2, 5, 20, 300]))]
    lines = [delimiter.join(cells) for cells in [["question", "choices", "answer"], *rows]]
    name = rng.choice(["t.csv", "t.txt"])
    assert [list(task.data.values()) for task in load(tmp_path, name, "\n".join(lines))] == rows

    place = rng.randrange(1, len(lines))
    lines[place] = f"Well{delimiter} {lines[place]}"
    with pytest.raises(wb.FormatError, match=f"line {place + 1}: "):
        load(tmp_path, name, "\n".join(lines))


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("t.csv", "item;price, EUR\ntea;1,50\n", "';' also gives even rows"),
        ("t.csv", "Title\na;b\n1;2\n3;4\n5;6\nThe end\n", "only some rows hold ';'"),
        ("t.json", '{"question": "Why?", "examples": [{"a": 1}]}', "['question'] is left out"),
    ],
)
def test_a_doubtful_reading_is_pointed_out(name, content, warning, tmp_path, caplog):
    load(tmp_path, name, content)
    assert warning in caplog.text


def test_another_encoding_can_be_named(tmp_path):
    assert load(tmp_path, "t.csv", table().encode("cp1252"), encoding="cp1252") == wb.load_tasks(ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "a\n" * 2**20),
        ("t.csv.gz", gzip.compress(b"a\n" * 2**20)),
        ("t.parquet", pd.DataFrame({"a": ["x" * 1000] * 2000}).to_parquet()),
    ],
    ids=["plain", "gzip", "parquet"],
)
def test_a_file_past_the_limit_is_refused(name, content, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BYTES", 2**20)
    with pytest.raises(wb.FormatError, match="holds over 1 MB"):
        load(tmp_path, name, content)


def test_a_split_is_disjoint_and_seeded():
    tasks = wb.load_tasks({"n": n} for n in range(50))
    (train, test), other = tasks.split(test=0.2), tasks.split(test=10, seed=1)[1]
    assert sorted(task.seed for task in train + test) == list(range(50)) and len(test) == len(other) == 10
    assert test == tasks.split(test=0.2)[1] != other
    with pytest.raises(wb.UsageError, match="both sides"):
        tasks.split(test=1.0)
