"""The default grade with the real math-verify, and its warnings before training."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentrl_wb as wb
from agentrl_wb.tasks import maths


def reward(gold, reply, **options):
    env = wb.ToolEnv([], "Go.", **options)
    env.reset(wb.Task(data={"answer": gold}))
    return env.step(reply).reward


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (r"\frac{1}{2}", ["0.5", "1/2", r"So $\boxed{\dfrac12}$."], ["2", r"\frac12, \frac13", "0.5 or 0.25", "1} {2"]),
        (r"It is $\boxed{2\sqrt{3}}$.", [r"\sqrt{12}", r"Answer: $2\sqrt3$"], [r"\boxed{3} \boxed{2\sqrt{3}}"]),
        (r"Thus \boxed{2x+1}", ["1 + 2x"], ["2y+1", "It may be 3 or 2x+1"]),
        (r"\left( 3, \frac{\pi}{2} \right)", [r"(3, \pi/2)"], [r"(\pi/2, 3)"]),
        (r"\boxed{0.25}", [r"\frac{1}{4}"], ["0.26", "$0.5$ $0.25$"]),
        ("1/2", [r"0.5 \text{ cm}"], ["1/2} 1/3 {1/4", r"1/2 \text{ or 1/3}", r"\pm\frac12"]),
        (r"90^\circ", ["90"], ["45"]),
        (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", [r"\begin{pmatrix}0.5\\2\end{pmatrix}"], ["2"]),
    ],
)
def test_formulas_are_compared_by_meaning(gold, right, wrong):
    assert [reply for reply in right if reward(gold, reply) != 1] == []
    assert [reply for reply in wrong if reward(gold, reply) != 0] == []


@pytest.mark.parametrize("layout", [{"problem": "?"}, {"ability": "math"}, {}])
def test_the_answer_to_a_maths_problem_needs_no_box(layout):
    env = wb.ToolEnv([], "Go.")
    for gold, reply in [("2k+2", "2 + 2k"), ("x=5", "5"), ("3.5", r"\frac72")]:
        env.reset(wb.Task(data={"answer": gold, **layout}))
        assert env.step(rf"\boxed{{{reply}}}").reward == bool(layout)


def test_whole_numbers_are_maths_only_on_request():
    for gold, reply in [("025", "25"), ("5", r"\boxed{\frac{10}{2}}"), (5, "x = 5")]:
        assert (reward(gold, reply), reward(gold, reply, grade="math")) == (0, 1)


def test_a_reply_is_not_run_as_python(tmp_path):
    assert reward(r"\frac{1}{2}", f"open('{tmp_path}/made', 'w').write('1')/2") == 0
    assert not list(tmp_path.iterdir())


def test_another_thread_grades_alike_and_outlasts_an_endless_formula():
    replies = ["0.5", "9^{9^{9^{9}}}", "1/2", "1/3"]
    try:
        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(lambda reply: reward(r"\frac{1}{2}", reply), replies)) == [1, 0, 1, 0]
    finally:
        maths._CHILD.close()


def test_a_worker_grades_alike():
    tasks = wb.load_tasks([{"problem": "Half?", "solution": r"\boxed{\frac{1}{2}}"}])
    assert wb.evaluate(wb.Scripted(lambda messages, choices: "0.5"), wb.ToolEnv([]), tasks, workers=1).success == 1


def test_a_missing_extra_is_never_silent(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    tasks = wb.load_tasks([{"question": "Half?", "answer": r"\frac{1}{2}"}] * 2)
    assert wb.evaluate(wb.Scripted(lambda messages, choices: r"\frac{1}{2}"), wb.ToolEnv([]), tasks).success == 1
    assert caplog.text.count('pip install ".[math]"') == 1
    with pytest.raises(wb.UsageError, match=r"\[math\]"):
        wb.ToolEnv([], grade="math")


def trainer(fields, folder, env=None, **options):
    tasks = wb.load_tasks([{"question": "How many?"} | fields] * 2)
    sizes = {"tasks_per_step": 1, "group_size": 2, "sampling": wb.Sampling(max_new_tokens=4)}
    return wb.Trainer(wb.pocket(), env or wb.ToolEnv([], max_turns=1), tasks=tasks, dir=folder, **sizes | options)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"result": "42"}, "no other reward"),
        ({"answer": None}, "is blank"),
        ({"answer": {"jars": 42}}, "is an object"),
        ({"answer": "Six crates hold seven jars each.\nThat makes 42 jars."}, "worked solution"),
        ({"answer": "one two three four five six seven"}, "max_new_tokens=4"),
    ],
)
def test_a_trainer_says_once_that_nothing_can_be_earned(fields, cause, tmp_path, caplog):
    built = trainer(fields, tmp_path)
    assert cause in caplog.text and "2 of the 2 tasks" in caplog.text
    if fields != {"answer": None}:
        built.fit(1, progress=False)
    assert caplog.text.count("grade=") == 1


def test_a_trainer_is_quiet_if_something_can_be_earned(tmp_path, caplog):
    trainer({"answer": "Six crates hold seven jars each. That makes 42.\n#### 42"}, tmp_path / "marked")
    trainer({}, tmp_path / "reward", rewards=[wb.rewards.step_cost()])
    trainer({"answer": {"jars": 42}}, tmp_path / "unused", rewards=[wb.rewards.step_cost()], env_weight=0)
    trainer({"answer": {"jars": 42}}, tmp_path / "grade", env=wb.ToolEnv([], grade=lambda answer, task: 1))
    assert "grade=" not in caplog.text
