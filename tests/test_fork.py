"""A fork holds a run's history up to a checkpoint, and goes on from there."""

import json
import shutil

import pytest
from helpers import tiny, without_time
from test_release_runs import SAMPLES, state_of, trainer

import agentrl_wb as wb


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def changes(run):
    return json.loads((run.dir / "run.json").read_text())["changes"]


@pytest.fixture(scope="module")
def train_in(policy):
    def make(folder, **options):
        small = {"tasks_per_step": 1, "group_size": 4, "eval_tasks": 2, "eval_every": 1, "lr": 1e-2, "credit": "gae"}
        sampling = wb.Sampling(stop=["private"])
        return wb.Trainer(policy, wb.envs.Courier(2), sampling=sampling, dir=folder, **small | options)

    return make


@pytest.fixture(scope="module")
def original(train_in, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("original"), keep_checkpoints="all").fit(3, progress=False)


def test_the_same_settings_go_on_to_the_same_numbers(original, train_in, tmp_path):
    before = contents(original.dir)
    fork = original.fork(tmp_path, step=1)
    assert fork.metrics.equals(original.metrics[:2].dropna(axis=1, how="all"))
    assert fork.rollouts() == original.rollouts(1) and fork.policy().version == original.policy(1).version
    assert (fork.dir / "run-private.json").stat().st_mode & 0o777 == 0o600

    train_in(fork.dir).fit(3, progress=False)
    assert without_time(fork).equals(without_time(original))
    assert fork.policy().version == original.policy().version
    assert changes(fork) == [] and not (fork.dir / "set-aside").exists()
    assert contents(original.dir) == before


def test_only_a_fresh_fork_takes_other_settings_unasked(original, train_in, tmp_path, caplog):
    fork = original.fork(tmp_path / "fork", step=2)
    train_in(fork.dir, lr=0.5).fit(3, progress=False)
    assert fork.metrics["lr"].dropna().tolist() == [0.01, 0.01, 0.5]
    assert changes(fork) == [{"after_step": 2, "changed": ["lr: was 0.01, now 0.5"]}]
    assert "goes on with other settings: lr" in caplog.text
    with pytest.raises(wb.UsageError, match="other settings"):
        train_in(fork.dir, lr=0.25)

    earlier = fork.fork(tmp_path / "earlier", step=1)
    assert "changed after step 1" in caplog.text and changes(earlier)[0]["after_step"] == 1
    train_in(earlier.dir).fit(2, progress=False)
    assert earlier.policy().version == original.policy(2).version


def test_the_step_is_the_last_or_the_best(original, tmp_path):
    assert original.fork(tmp_path / "last").step == 3
    assert original.fork(tmp_path / "best", "best").step == original.best_step
    assert original.fork(tmp_path / "start", 0).metrics["step"].tolist() == [0]


@pytest.mark.parametrize("name", ["slea", "self-play"])
def test_a_run_of_the_release_forks_with_its_stores_and_roles(name, tmp_path):
    saved = wb.Run(SAMPLES / name)
    fork = saved.fork(tmp_path / "fork")
    resumed = trainer(name, tiny("llama"), fork.dir)
    (tmp_path / "loaded").mkdir()
    resumed._recorder._save_checkpoint(tmp_path / "loaded")
    assert state_of(tmp_path / "loaded") == state_of(saved.dir / "checkpoints/step-000002")
    assert resumed.fit(3, progress=False).metrics["step"].tolist() == [1, 2, 3]


def test_a_refused_fork_leaves_nothing(original, tmp_path):
    run = wb.Run(shutil.copytree(original.dir, tmp_path / "run"))
    shutil.rmtree(run.dir / "checkpoints/step-000001")
    (run.dir / "checkpoints/step-000002/state.json").unlink()
    (tmp_path / "link").symlink_to(run.dir)
    before = contents(tmp_path)
    for target, step, message in [
        (tmp_path, 3, "not empty"),
        (run.dir, 3, "inside the run"),
        (tmp_path / "link/inner", 3, "inside the run"),
        (tmp_path / "new", 1, r"\[0, 2, 3\].*keep_checkpoints"),
        (tmp_path / "new", 2, r"lacks state\.json"),
        (tmp_path / "new", "last", "whole number"),
    ]:
        with pytest.raises((wb.UsageError, wb.FormatError), match=message):
            run.fork(target, step)
    assert contents(tmp_path) == before


def test_an_interrupted_fork_leaves_nothing(original, tmp_path, monkeypatch):
    copy_file = shutil.copyfile

    def copy_until_the_episodes(source, target):
        assert not (tmp_path / "fork").exists()  # so a killed process would leave no fork either
        if source.suffix == ".jsonl":
            raise KeyboardInterrupt
        copy_file(source, target)

    monkeypatch.setattr(shutil, "copyfile", copy_until_the_episodes)
    with pytest.raises(KeyboardInterrupt):
        original.fork(tmp_path / "fork")
    assert list(tmp_path.iterdir()) == []
