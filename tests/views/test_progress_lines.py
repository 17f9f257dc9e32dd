"""The line of progress of a long call, and the two lines after its interrupt."""

import io
import logging
import re
import sys
import threading
import time

import pytest

import agentrl_wb as wb
from agentrl_wb import cli
from agentrl_wb.core.util import lines, progress
from agentrl_wb.core.util.stopping import explanation_of
from agentrl_wb.core.util.work import Count

SMALL = {"tasks_per_step": 1, "group_size": 2, "eval_tasks": 0}


class Corridor(wb.Env):
    """Calls `on_turn` in each of its turns."""

    shared = ("on_turn",)
    _unrecorded = ("on_turn",)
    max_turns = 4

    def __init__(self, on_turn=lambda: None):
        self.on_turn = on_turn

    def reset(self, task):
        self.turn = 0
        return wb.Step("走廊", choices=["left", "right"])

    def step(self, action):
        self.on_turn()
        self.turn += 1
        done = self.turn == self.max_turns
        reward = float(action == "left")
        return wb.Step(
            "走廊", reward=reward, done=done, success=bool(reward) if done else None, choices=["left", "right"]
        )


def slow():
    return Corridor(lambda: time.sleep(0.003))


def interrupted_in(turn):
    remaining = iter(range(turn - 1, -(10**6), -1))

    def on_turn():
        if next(remaining) == 0:
            raise KeyboardInterrupt

    return Corridor(on_turn)


def explained(call):
    with pytest.raises(KeyboardInterrupt) as caught:
        call()
    assert caught.type is KeyboardInterrupt
    return explanation_of(caught.value).splitlines()


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)


@pytest.fixture
def shown(monkeypatch):
    """The texts of each line that was opened. Lines are due at once."""
    opened = []

    class Recorded(lines.Line):
        delay = pause = 0.001

        def __init__(self):
            self.texts = []
            opened.append(self.texts)

        def draw(self, work):
            self.texts.append(work.line())

    monkeypatch.setattr(progress, "suitable_line", Recorded)
    return opened


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_line_moves_within_one_batch(shown):
    wb.evaluate(wb.Random(), slow(), 8)
    (texts,) = shown
    before_any_ended = {match[0] for text in texts if (match := re.search(r" 0/8 episodes, \d+ turns", text))}
    assert len(before_any_ended) >= 2
    assert texts[-1].startswith("evaluate: 8/8 episodes, 32 turns (")
    assert not any("left" in text for text in texts)  # one batch gives no fair estimate


def test_the_time_left_follows_the_pace_of_this_call(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    count = Count(50, "trials", done=20)
    monkeypatch.setattr(time, "monotonic", lambda: 130.0)
    assert count.seconds_left() is None
    count.done = 30
    assert count.seconds_left() == pytest.approx(60)


def judged():
    judge = wb.Scripted(lambda messages, choices: time.sleep(0.01) or "yes")
    wb.Rollouts.example()[:1].score(wb.rewards.Judge(judge, "Is it polite?"))


LONG_CALLS = {
    r"rollout: 8/8 episodes, 32 turns": lambda: wb.rollout(wb.Random(), slow(), 2, 4),
    r"score: (\d+)/\1 ": judged,
    r"ask: 2/2 replies": lambda: wb.Scripted(lambda *_: time.sleep(0.02) or "ok").ask(["a", "b"]),
    r"audit: 1/1 tasks searched, [\d,]+ turns": lambda: wb.audit(slow(), tasks=[wb.Task()], episodes=4),
    r"check_env: 2/2 tasks": lambda: wb.check_env(slow(), 2),
    r"check_estimators: 20/20 batches": lambda: wb.check_estimators(wb.Random(), slow(), "grpo", tasks=1, batches=20),
    r"check_estimators: 21/21 batches, 168 turns": lambda: wb.check_estimators(
        wb.Random(), slow(), "grpo", tasks=1, group_size=2, batches=21, max_nodes=0
    ),
    r"transfer: 2/2 evaluations": lambda: wb.diagnostics.transfer({"p": wb.Random()}, {"a": slow(), "b": slow()}, 2),
    r"effect: \d/4 steps at most, \d+ turns": lambda: wb.effect(wb.pocket(), slow(), credit="rloo", group_size=2),
}


@pytest.mark.parametrize("last_text", LONG_CALLS)
def test_a_long_call_has_one_line(last_text, shown):
    LONG_CALLS[last_text]()
    (texts,) = filter(None, shown)
    assert re.match(last_text, texts[-1]) and "left" not in texts[-1]


def test_branches_are_counted(shown):
    (episode,) = wb.rollout(wb.Random(), Corridor(), 1, 1, progress=False).episodes
    wb.branch(wb.Random(), slow(), episode, 1, 4)
    assert ": 4/4 episodes" in shown[0][-1]


def test_a_quick_call_writes_nothing_and_leaves_no_thread(capsys):
    wb.evaluate(wb.Random(), Corridor(), 2)
    assert capsys.readouterr() == ("", "")
    assert "agentrl_wb progress" not in [thread.name for thread in threading.enumerate()]


def test_each_way_to_be_quiet(shown, monkeypatch, caplog):
    def evaluate(**options):
        wb.evaluate(wb.Random(), Corridor(), 2, **options)

    evaluate(progress=False)
    wb.rollout(wb.Random(), Corridor(), progress=False)
    with monkeypatch.context() as patch:
        patch.setenv("TQDM_DISABLE", "1")
        evaluate()
    with monkeypatch.context() as patch:
        for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
            patch.setenv(name, value)
        evaluate()
    with caplog.at_level(logging.ERROR, "agentrl_wb"):
        evaluate()
    thread = threading.Thread(target=evaluate)
    thread.start()
    thread.join()
    assert shown == []
    evaluate()
    assert len(shown) == 1


def test_no_line_inside_training(shown, tmp_path):
    trainer = wb.Trainer(wb.pocket(), Corridor(), dir=tmp_path, **SMALL | {"eval_tasks": 2})
    shown.clear()
    trainer.fit(1, progress=False)
    for _ in trainer.steps(2):
        wb.evaluate(wb.Random(), Corridor(), 2)
    assert shown == []


def test_a_terminal_has_one_bar_that_makes_way_for_a_warning(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(lines.TerminalLine, "delay", 0.001)
    log = logging.getLogger("agentrl_wb")
    monkeypatch.setattr(log, "handlers", [logging.StreamHandler(sys.stderr)])

    def warn_once_drawn():
        while "rollout" not in sys.stderr.getvalue():
            time.sleep(0.001)
        time.sleep(0.01)
        if "Careful" not in sys.stderr.getvalue():
            log.warning("Careful")

    wb.rollout(wb.Random(), Corridor(warn_once_drawn), 1, 1)
    warning, bar, rest = (row.split("\r")[-1] for row in sys.stderr.getvalue().split("\n"))
    assert warning == "Careful" and rest == ""
    assert re.fullmatch(r"rollout: 1/1 episodes, 4 turns \(\S+\) \|[#█]{20}\|", bar)


def test_a_log_file_gets_whole_lines(monkeypatch, capsys):
    monkeypatch.setattr(lines.LogLine, "delay", 0.001)
    wb.rollout(wb.Random(), slow(), 2, 4)
    _, last, rest = capsys.readouterr().err.split("\n")
    assert last.startswith("rollout: 8/8 episodes") and rest == ""


def test_evaluate_says_that_it_does_not_resume():
    assert explained(lambda: wb.evaluate(wb.Random(), interrupted_in(8), 2)) == [
        "KeyboardInterrupt: evaluate stopped at 1/2 episodes, 7 turns.",
        "It does not resume: running the same command again starts it over.",
    ]


def test_training_says_where_it_is_saved(tmp_path, capsys):
    trainer = wb.Trainer(wb.pocket(), interrupted_in(20), dir=tmp_path, **SMALL)
    assert explained(lambda: trainer.fit(5)) == [
        f"KeyboardInterrupt: Training stopped after step 2 of 5, which is saved in {tmp_path}.",
        "Run the same command again to resume.",
    ]
    last_bar = capsys.readouterr().err.split("\r")[-1]
    assert "stopped after" in last_bar and "left" not in last_bar


def test_the_advice_is_safe_when_running_again_would_not_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, advice = explained(lambda: wb.Trainer(wb.pocket(), interrupted_in(20), **SMALL).fit(5, progress=False))
    (folder,) = (tmp_path / "runs").iterdir()
    assert advice == f"To resume, run the same command again with dir={str(folder)!r}."

    trainer = wb.Trainer(wb.pocket(), interrupted_in(2), dir=folder, if_exists="overwrite", **SMALL)
    where, advice = explained(lambda: trainer.fit(5, progress=False))
    assert "before the end of step 1 of 5" in where and 'without "overwrite"' in advice


def interrupt(*args, **options):
    raise KeyboardInterrupt


def test_imitate_compare_and_prove_speak_for_the_whole_call(tmp_path, monkeypatch):
    policy = wb.pocket()
    arms = {"a": {}, "b": {"credit": interrupt}}
    where, advice = explained(
        lambda: wb.compare(policy, Corridor(), arms, seeds=[0], until=1, dir=tmp_path / "study", **SMALL)
    )
    assert "compare stopped with 1 of 2 runs at step 1" in where and advice == "Run the same command again to resume."

    monkeypatch.setattr("torch.optim.AdamW.step", interrupt)
    monkeypatch.chdir(tmp_path)
    where, advice = explained(lambda: wb.prove({"a": {"credit": "rloo"}}, probes=["noise"], seeds=2, processes=1))
    (folder,) = (tmp_path / "runs").iterdir()
    assert "prove stopped" in where and f"dir={str(folder)!r}" in advice

    demonstrations = wb.rollout(wb.Random(), Corridor(), 2, 1)
    where, advice = explained(lambda: wb.imitate(policy, demonstrations, dir=tmp_path / "imitation"))
    assert "step 1 of 1" in where and advice == "Run the same command again to resume."


def test_the_command_line_prints_the_two_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wb.envs.Courier, "step", interrupt)
    with pytest.raises(SystemExit) as ending:
        cli.main(["train", "--model", wb.pocket().name, "--dir", str(tmp_path), "--eval-tasks", "0"])
    *_, where, advice = capsys.readouterr().err.splitlines()
    assert ending.value.code == 130
    assert str(tmp_path) in where and advice == "Run the same command again to resume."
