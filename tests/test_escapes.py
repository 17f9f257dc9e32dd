"""Text from a model reaches a terminal as text, and the records keep it exactly."""

import logging
import pickle
import random
import subprocess
import sys
import traceback
import unicodedata

import pytest

import agentrl_wb as wb
from agentrl_wb.core.util import errors
from agentrl_wb.core.util.terminal import printable

REPLY = "\x1b[2J\x9b1m\x07\rover\u202eride\u2066 naïve\t日本語\nend"
SHOWN = r"\x1b[2J\x9b1m\x07\rover\u202eride\u2066" + " naïve\t日本語\nend"
OVERRIDES = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def controls(text):
    """The characters of `text` that Unicode calls controls, surrogates or overrides, except newline and tab."""
    unsafe = (c for c in text if unicodedata.category(c) in ("Cc", "Cs") or unicodedata.bidirectional(c) in OVERRIDES)
    return set(unsafe) - {"\n", "\t"}


class Quoting:
    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return f"<{self.text}>"


class Raises(wb.Env):
    def reset(self, task):
        return wb.Step("Go.", choices=[REPLY])

    def step(self, action):
        try:
            raise OSError(f"cause {action}")
        except OSError as error:
            raise ValueError(f"bad action {action}") from error


def test_exactly_the_controls_are_escaped():
    characters = "".join(map(chr, range(0x10000)))
    assert {c for c in characters if printable(c) != c} == controls(characters)


def test_escaping_any_text_twice_changes_nothing_more():
    draw = random.Random(0)
    for _ in range(300):
        shown = printable("".join(draw.choices(REPLY + "\r\n\\\ud800", k=12)))
        assert not controls(shown) and printable(shown) == shown


@pytest.mark.parametrize("kind", [errors.WorkbenchError, *errors.WorkbenchError.__subclasses__()])
def test_every_error_is_printable_and_pickles(kind):
    arrived = pickle.loads(pickle.dumps(kind(REPLY)))
    assert type(arrived) is kind and str(arrived) == SHOWN
    assert not controls(repr(arrived))


@pytest.mark.parametrize("run", [lambda env: wb.rollout(wb.Random(), env, 1, 1), wb.check_env, wb.audit])
def test_a_traceback_that_quotes_the_model_is_printable(run):
    with pytest.raises(wb.WorkbenchError) as caught:
        run(Raises())
    printed = "".join(traceback.format_exception(caught.value))
    assert f"bad action {SHOWN}" in printed
    assert not controls(printed)


def test_the_cause_of_our_error_is_printable_too():
    class Uncopyable(Raises):
        def __deepcopy__(self, memo):
            raise TypeError(REPLY) from OSError(REPLY)

    with pytest.raises(wb.UsageError) as caught:
        Uncopyable().fork()
    printed = "".join(traceback.format_exception(caught.value))
    assert f"TypeError: {SHOWN}" in printed and f"OSError: {SHOWN}" in printed
    assert not controls(printed)


def test_the_record_of_a_failure_keeps_the_exact_text(caplog):
    class Sometimes(Raises):
        def reset(self, task):
            self.fails = task.id == "fails"
            return super().reset(task)

        def step(self, action):
            return super().step(action) if self.fails else wb.Step(done=True, state=Quoting(action))

    failed, done = wb.rollout(wb.Random(), Sometimes(), [wb.Task("fails"), wb.Task("works")], 1).episodes
    assert REPLY in failed.error and done.actions == [REPLY]
    assert "1 of 2 episodes failed" in caplog.text and not controls(caplog.text)
    assert f"next_state=<{SHOWN}>" in repr(done.turns[0])


def test_records_are_printable_whatever_they_hold():
    value = Quoting(REPLY)
    for record in (wb.Task(data=value), wb.Step(state=value), wb.Group([wb.Episode(variant=value)])):
        assert SHOWN in repr(record) and not controls(str(record))


def test_log_lines_are_printable(caplog):
    logging.getLogger("agentrl_wb").warning("100%% of %s", REPLY, exc_info=ValueError(REPLY))
    assert caplog.messages == [f"100% of {SHOWN}"]
    assert f"ValueError: {SHOWN}" in caplog.text


def test_the_command_line_prints_a_users_own_traceback_as_text(tmp_path):
    source = f"import agentrl_wb as wb\nclass Bad(wb.Env):\n    def __init__(self): raise RuntimeError({REPLY!a})"
    (tmp_path / "bad.py").write_text(source)
    command = [sys.executable, "-c", "from agentrl_wb.cli import main; main()", "play", "--env"]
    result = subprocess.run([*command, f"{tmp_path / 'bad.py'}:Bad"], capture_output=True)
    printed = result.stderr.decode()
    assert result.returncode == 1 and f"RuntimeError: {SHOWN}" in printed
    assert not controls(printed)
