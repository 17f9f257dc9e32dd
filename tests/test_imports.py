"""Rollouts from other tools' logs."""

import gzip
import json
import subprocess
import sys

import pandas as pd
import pytest

import agentrl_wb as wb
from agentrl_wb.core.readers import text_files


def row(task, answer, reward, **more):
    said = [("system", "Be brief."), ("user", f"Question {task}"), ("assistant", "Hmm"), ("user", "Well?")]
    messages = [{"role": role, "content": text} for role, text in [*said, ("assistant", answer)]]
    return {"task_id": task, "messages": messages, "reward": reward, **more}


ROWS = [row(7, "a", 1), row(3, "b", [0.5, 0]), row(7, "c", 0.0), row(3, "d", None)]


@pytest.mark.parametrize("group_by", ["task_id", None])
@pytest.mark.parametrize("form", ["list", "frame", "file"])
def test_logs_become_groups(form, group_by, tmp_path):
    (file := tmp_path / "log.jsonl").write_text("\r\n".join(map(json.dumps, ROWS)), encoding="utf-8-sig")
    rollouts = wb.Rollouts.from_messages(
        {"list": ROWS, "frame": pd.DataFrame(ROWS), "file": file}[form], group_by=group_by
    )
    assert [[episode.actions[1] for episode in group.episodes] for group in rollouts] == [["a", "c"], ["b", "d"]]
    assert [group.task.id for group in rollouts] == ([7, 3] if group_by else [0, 1])
    assert [[turn.reward for turn in e.turns] for e in rollouts.episodes[:3]] == [[0, 1], [0, 0], [0.5, 0]]
    assert rollouts.episodes[3].unscored == ["env"]
    rollouts.save(file)
    assert wb.Rollouts.load(file) == rollouts


LOGGED = [row("x", "é, or; not", 1.0, ok=True), row("y", "b", 0.25, ok=False), row("x", "c", None, ok=None)]
LINES = "".join(json.dumps(logged, ensure_ascii=False) + "\n" for logged in LOGGED)
CELLS = pd.DataFrame([logged | {"messages": json.dumps(logged["messages"])} for logged in LOGGED])
LOG_FILES = {
    "list.json": json.dumps(LOGGED, indent=1).encode(),
    "wrapped.json": json.dumps({"data": LOGGED}).encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "powershell.jsonl": LINES.encode("utf-16"),
    "trainer.log": LINES.encode("utf-8-sig"),
    "nested.parquet": pd.DataFrame(LOGGED).to_parquet(),
    "cells.parquet": CELLS.to_parquet(),
    "cells.csv": CELLS.to_csv(index=False).encode(),
    "excel.csv": CELLS.rename(columns=str.title).to_csv(index=False, sep=";").replace("True", "TRUE").encode(),
    "unicode.txt": CELLS.to_csv(index=False, sep="\t").encode("utf-16"),
    "pandas.csv": pd.DataFrame(LOGGED).to_csv(index=False).encode(),
}


@pytest.mark.parametrize("name", LOG_FILES)
def test_a_log_is_read_from_every_file_that_tasks_are(name, tmp_path):
    (file := tmp_path / name).write_bytes(LOG_FILES[name])
    rollouts = wb.Rollouts.from_messages(file, group_by="task_id", success="ok")
    assert rollouts == wb.Rollouts.from_messages(LOGGED, group_by="task_id", success="ok")
    assert [(e.turns[-1].env_reward, e.success) for e in rollouts.episodes] == [(1, True), (None, None), (0.25, False)]
    assert len(wb.load_tasks(file)) == 3


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("messages", '[{"role": ', "line 3: the cell .* is not valid JSON"),
        ("messages", "[print('run')]", "line 3: the cell .* is not valid JSON"),
        ("messages", "", "line 3, must hold a list of chat messages"),
        ("reward", "0,5", "line 3: '0,5' is ambiguous"),
        ("reward", "[1 -1]", "line 3: the cell .* is not valid JSON"),
        ("ok", "maybe", "line 3, 'ok' must be true, false or missing"),
        ("task_id", "", "line 3, has no value for 'task_id'"),
    ],
)
def test_a_bad_cell_gives_its_line(column, cell, message, tmp_path):
    table = CELLS.astype(object)
    table.loc[1, column] = cell
    table.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Rollouts.from_messages(tmp_path / "log.csv", group_by="task_id", success="ok")


def test_a_log_is_not_held_to_the_limits_of_task_files(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(text_files, "MAX_BYTES", 100)
    deep = json.loads("[" * 70 + "]" * 70)
    line = json.dumps(row(1, "a", 0, data=[{"kept": deep}]))
    (file := tmp_path / "log.jsonl").write_text(line.removesuffix("}") + ', "reward": 1}')
    (episode,) = wb.Rollouts.from_messages(file).episodes
    assert (episode.reward, episode.turns[-1].info["data"]) == (1, [{"kept": deep}])
    assert "line 1: the key 'reward' appears twice" in caplog.text


@pytest.mark.parametrize("read", [wb.Rollouts.from_messages, wb.Rollouts.load, wb.load_tasks])
def test_a_missing_file_is_both_kinds_of_error(read, tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no file") as raised:
        read(tmp_path / "none.jsonl")
    assert isinstance(raised.value, wb.UsageError)


@pytest.mark.parametrize("resave", [gzip.compress, lambda saved: saved.decode().replace("\n", "\r\n").encode("utf-16")])
def test_saved_rollouts_open_when_packed_or_saved_again(resave, tmp_path):
    rollouts = wb.Rollouts.from_messages(LOGGED)
    rollouts.save(file := tmp_path / "rollouts.jsonl")
    file.write_bytes(resave(file.read_bytes()))
    assert wb.Rollouts.load(file) == rollouts


def test_tool_calls_and_content_parts_are_kept():
    call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": '{"q": "é"}'}}
    messages = [
        {"role": " Human", "content": [{"type": "text", "text": "Look it up."}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "I should search."},
        {"role": "tool", "content": "Found."},
    ]
    (episode,) = wb.Rollouts.from_messages([{"messages": messages, "reward": 1, "ok": 1}], success="ok").episodes
    (turn,) = episode.turns
    assert (turn.observation, turn.reasoning, episode.success) == ("Look it up.", "I should search.", True)
    assert json.loads(turn.action) == call["function"] and turn.next_observation == messages[2:]


def test_a_model_can_score_imported_logs(policy):
    assert all(turn and max(turn) < 0 for turn in policy.logprobs(wb.Rollouts.from_messages(ROWS))[0][0])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"messages": [', "line 3: it is not valid JSON"),
        ("[1, 2]", "line 3, must be a dict"),
        (json.dumps(ROWS[0]).replace("assistant", "asistant"), r"line 3\) 'asistant'. Did you mean 'assistant'"),
        (json.dumps({"message": [], "reward": 1}), r"line 3\) 'messages'. Did you mean 'message'"),
        (json.dumps(row(1, "a", "good")), "line 3, 'reward' gave 'good'"),
        (json.dumps(row(1, "a", [1])), "line 3, .* a list of 2, one for each turn"),
        (json.dumps({"messages": [{"role": "user", "content": "Hi"}], "reward": 1}), "line 3, has no assistant"),
    ],
)
def test_a_damaged_log_gives_its_line(tmp_path, second, message):
    (file := tmp_path / "log.jsonl").write_text(f"{json.dumps(ROWS[0])}\n\n{second}\n")
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Rollouts.from_messages(file)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "data must be a dict whose 'groups'"),
        ({"groups": [{"episodes": []}]}, r"data\['groups'\]\[0\] must be a dict whose 'episodes'"),
        ({"groups": [{"episodes": [{"turns": ["go"]}]}]}, r"\['turns'\]\[0\] must be a dict"),
        ({"groups": [{"episodes": [{"turns": [{}], "success": "no"}]}]}, "must be true, false or missing"),
    ],
)
def test_bad_nested_data_gives_its_place(data, message):
    with pytest.raises(wb.UsageError, match=message):
        wb.Rollouts.from_dict(data)


def test_the_lab_opens_without_torch():
    script = """import sys, agentrl_wb as wb
rollouts = wb.Rollouts.example()
views = [wb.views.credit(rollouts, "gigpo"), wb.views.reward_lab(rollouts), wb.views.tree(rollouts)]
assert all(view.html() for view in views) and not {"torch", "transformers"} & set(sys.modules)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("name", ["courier", "key_door", "frozen_lake"])
def test_the_examples_are_episodes_of_todays_environments(name):
    rollouts = wb.Rollouts.example(name)
    for call in (call for episode in rollouts.episodes for call in episode.calls):
        assert "".join(call.pieces) == call.text + "<|im_end|>"
    assert rollouts.score(wb.rewards.lookahead(wb.envs.make(name), branches=1)).episodes[0].valid  # it replays them


def test_logs_that_do_not_say_how_they_ended_keep_wins_and_losses_apart():
    rows = [row(1, "right", 1), row(1, "wrong", 0)]
    forwards, backwards = (
        wb.Rollouts.from_messages(r).advantages(wb.credit.RewardFlow())[0] for r in (rows, rows[::-1])
    )
    assert forwards == backwards[::-1] and forwards[0][1] > forwards[0][0]
