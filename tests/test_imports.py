"""Rollouts from other tools' logs."""

import json
import subprocess
import sys

import pandas as pd
import pytest

import agentrl_wb as wb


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
