"""No credential leaves in a run's settings, messages, report, card or trackers; nor does task data in the last two."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import Guess, tiny

import agentrl_wb as wb

ANSWER = 918273


class Leaky(Guess):
    motto = "SECRET in the class"

    def __init__(self, suffix=""):
        self.t = f"SECRET{suffix}"
        self.place = Path(f"/SECRET{suffix}")
        self.raw = f"SECRET{suffix}".encode()
        self.headers = {"Authorization": f"Bearer SECRET{suffix}"}
        self.users = {f"SECRET{suffix}": 1, "class": "SECRET"}
        self.judges = {f"SECRET{suffix}": wb.Remote("http://localhost:1/SECRET", "SECRET", api_key="SECRET")}
        self.pattern = re.compile(f"SECRET{suffix}")
        self.answers = [ANSWER]
        self.size = 5 + len(suffix)

    def reset(self, task):
        if task.id == "0":
            raise ConnectionError(f"postgres://me:{self.t}@db\nSECRET")
        return super().reset(task)


class Listener(wb.trackers.Tracker):
    def start(self, dir, id, settings):
        self.settings = settings

    def log(self, step, metrics):
        pass


def assert_clean(run, tracker, tmp_path):
    card = (run.export(tmp_path / "out", merge=False) / "README.md").read_text()
    report = re.sub(r"base64,[^\"]*", "", run.report().read_text())
    for text in (card, json.dumps(tracker.settings), report):
        assert "SECRET" not in text and b"SECRET".hex() not in text and "digest" not in text
        assert str(tmp_path) not in text and tiny("llama") not in text
    assert str(ANSWER) not in card + json.dumps(tracker.settings)
    return card, report


def test_a_run_keeps_its_secrets(train, tmp_path, caplog):
    policy = wb.Policy(tiny("llama"), dtype="float32", template_kwargs={"key": "SECRET", "thinking": False})
    tasks = [wb.Task(str(n), n, {"answer": ANSWER + n, "text": "SECRET"}) for n in range(3)]
    options = {"policy": policy, "tasks": tasks[2:], "eval_tasks": tasks[:2]}
    options |= {"sampling": wb.Sampling(stop="SECRET"), "trackers": [tracker := Listener()]}
    train(Leaky(), **options).fit(1)
    with pytest.raises(wb.UsageError, match=r"(?s)env\.t: .*env\.headers: .*env\.size: was 5, now 6") as refusal:
        train(Leaky("2"), **options)
    caplog.clear()
    trainer = train(env := Leaky("2"), if_exists="continue", **options)
    env.t = "SECRET3"
    trainer.fit(1)
    assert "env.t: was" in caplog.text and "SECRET" not in caplog.text + str(refusal.value)

    run = trainer.fit(2)
    recorded = (run.dir / "run.json").read_text()
    assert "SECRET" not in recorded and b"SECRET".hex() not in recorded
    card, report = assert_clean(run, tracker, tmp_path)
    assert "env.size: was 5, now 6" in card and tracker.settings["env"]["size"] == 6
    assert "ConnectionError in reset (test_privacy.py" in report
    assert run.policy().template_kwargs == policy.template_kwargs
    assert (run.dir / "run-private.json").stat().st_mode & 0o077 == 0

    (run.dir / "run-private.json").unlink()
    with pytest.raises(wb.UsageError, match=r"run-private\.json"):
        run.policy()
    assert run.policy(template_kwargs={}).version == trainer.policy.version


@pytest.fixture
def leaked(tmp_path):
    """A run of format version 1, as that version recorded secrets."""
    folder = shutil.copytree(Path(__file__).parent / "formats/run-v1", tmp_path / "run")
    header = json.loads((folder / "run.json").read_text())
    settings = header["settings"]
    settings["policy"]["weights"]["model"] = tiny("llama")
    settings["policy"]["options"]["template_kwargs"] = {"key": "SECRET"}
    settings["env"] |= {"t": "SECRET", "users": {"SECRET": 1}, "raw": {"$bytes": b"SECRET".hex()}, "answers": [ANSWER]}
    settings["eval_tasks"][0]["data"] = {"answer": ANSWER, "class": "SECRET"}
    lines = ["env.users.SECRET: was 1, now 2", "env.t: was 'SECRET', now 'b'", f"tasks.0.data.a: was 1, now {ANSWER}"]
    header["changes"] = [{"after_step": 0, "changed": lines}]
    (folder / "run.json").write_text(json.dumps(header))
    return folder


def test_a_version_1_run_passes_no_secret_on(leaked, tmp_path):
    from agentrl_wb.run_folder.reader import RunFolder
    from agentrl_wb.train.tracking import tracking

    with tracking([tracker := Listener()], RunFolder(leaked), []):
        assert_clean(wb.Run(leaked), tracker, tmp_path)
    assert wb.Run(leaked).policy().template_kwargs == {"key": "SECRET"}


def test_a_version_1_run_is_refused_and_continued_without_its_secrets(leaked):
    policy = wb.Policy(tiny("llama"), dtype="float32", lora_rank=1, lora_layers=0.5)
    env = wb.envs.Courier(2)
    env.t, env.users = "SECRET2", {"SECRET2": 1}
    options = {"tasks_per_step": 1, "group_size": 4, "eval_tasks": 2, "lr": 0.01, "dir": leaked}
    with pytest.raises(wb.UsageError, match=r"env\.t: was") as refusal:
        wb.Trainer(policy, env, **options)
    assert "SECRET" not in str(refusal.value)
    wb.Trainer(policy, env, if_exists="continue", **options)
    assert "SECRET" not in (leaked / "run.json").read_text()
    assert wb.Trainer(policy, env, **options).fit(2).step == 2
