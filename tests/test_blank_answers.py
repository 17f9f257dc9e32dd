"""A task whose gold answer is blank is left out by every grader, and never graded as wrong."""

import json

import numpy as np
import pandas as pd
import pytest

import agentrl_wb as wb
from agentrl_wb.envs.datasets.data_env import sample
from agentrl_wb.envs.datasets.text_to_sql import _sample_databases

BLANKS = [None, "", " \t\xa0", float("nan"), np.float32("nan"), pd.NA, pd.NaT, [], np.array([]), ["", None]]
every_blank = pytest.mark.parametrize("blank", BLANKS, ids=repr)


def says(reply):
    return wb.Scripted(lambda messages, choices: reply)


def assert_one_right_and_one_left_out(result):
    assert (result.success, result.n, result.excluded) == (1, 1, 1)
    assert not any(episode.failed for episode in result.rollouts.episodes)


def sample_rows(name, **second_row):
    """Two rows of a built-in sample, the second with these fields replaced."""
    first, second = json.loads(sample(name).read_text())[:2]
    return [first, second | second_row]


@every_blank
def test_the_default_grader(blank):
    tasks = wb.load_tasks([{"question": "One?", "answer": "A"}, {"question": "Two?", "answer": blank}])
    assert_one_right_and_one_left_out(wb.evaluate(says("A"), wb.ToolEnv([]), tasks))
    assert repr(tasks[1].data["answer"]) == repr(blank)


@pytest.mark.parametrize("method", ["to_csv", "to_parquet"])
def test_a_gap_in_a_saved_table(method, tmp_path):
    file = tmp_path / f"tasks.{method.removeprefix('to_')}"
    getattr(pd.DataFrame({"question": ["One?", "Two?"], "answer": [1.5, np.nan]}), method)(file)
    assert_one_right_and_one_left_out(wb.evaluate(says("1.5"), wb.ToolEnv([]), wb.load_tasks(file)))


@pytest.mark.parametrize(
    ("gold", "reply", "success"),
    [(0, "0", 1), (False, "false", 1), ("NA", "na", 1), (["A", None], "None", 0), ("Zu\u0308rich", "Zürich", 1)],
)
def test_other_answers_are_graded(gold, reply, success):
    result = wb.evaluate(says(reply), wb.ToolEnv([]), wb.load_tasks([{"question": "?", "answer": gold}]))
    assert (result.success, result.n) == (success, 1)


@every_blank
def test_a_judge_is_not_asked(blank):
    asked = []
    judge = wb.Scripted(lambda messages, choices: asked.append(messages) or "yes")
    tasks = wb.load_tasks([{"question": "?", "Gold": gold, "notes": ""} for gold in ("A", blank)])
    rewards = [wb.rewards.Judge(judge, "Is it {Gold}? {notes}", success_at=1)]
    assert_one_right_and_one_left_out(wb.evaluate(says("A"), wb.ToolEnv([]), tasks, rewards=rewards))
    assert len(asked) == 1


@every_blank
def test_search_questions(blank):
    env = wb.envs.SearchQA(sample_rows("hotpotqa.json", answer=blank, answer_aliases=blank))
    result = wb.evaluate(wb.Expert(), env, env.tasks("all"))
    assert_one_right_and_one_left_out(result)
    shaped = result.rollouts.score(wb.rewards.search_depth(says("A")))
    assert ["search_depth" in episode.unscored for episode in shaped.episodes] == [False, True]


@every_blank
def test_sql_questions(blank):
    env = wb.envs.TextToSQL(sample_rows("spider.json", query=blank), databases=_sample_databases())
    assert_one_right_and_one_left_out(wb.evaluate(wb.Expert(), env, env.tasks("all")))


@every_blank
def test_coding_problems(blank, caplog):
    human_eval = {"task_id": "h", "entry_point": "f", "prompt": "def f():", "canonical_solution": " 1", "test": blank}
    rows = [*sample_rows("mbpp.json", test_list=blank), human_eval]
    env = wb.envs.Coding(rows, allow_unsandboxed=True)
    assert [task.id for task in env.tasks("all")] == [rows[0]["task_id"]]
    assert caplog.text.count("it has no tests") == 2
