"""However a run is stopped, it goes on to the result of an unbroken one."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import experiment
import pandas as pd
import pytest
import torch
from helpers import tiny, without_time

import agentrl_wb as wb

STEPS = 6


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return experiment.trainer(tiny("llama"), tmp_path_factory.mktemp("unbroken")).fit(STEPS)


def files(run):
    """Everything in a run but its timings, byte for byte."""
    found = (path for path in run.dir.rglob("*") if path.is_file() and path.name not in ("metrics.jsonl", ".lock"))
    return {str(path.relative_to(run.dir)): path.read_bytes() for path in found}


def assert_same(run, expected):
    pd.testing.assert_frame_equal(without_time(run), without_time(expected), check_exact=True)
    assert len((run.dir / "metrics.jsonl").read_text().splitlines()) == STEPS + 1
    ours, theirs = files(run), files(expected)
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []


def test_three_steps_a_new_process_and_three_more(unbroken, tmp_path):
    experiment.trainer(tiny("llama"), tmp_path).fit(3)
    subprocess.run([sys.executable, experiment.__file__, tiny("llama"), tmp_path, str(STEPS)], check=True)
    assert_same(wb.Run(tmp_path), unbroken)


def test_resume_is_exact_in_bfloat16(tmp_path):
    experiment.trainer(tiny("llama"), tmp_path / "a", "bfloat16").fit(3)
    assert_same(*(experiment.trainer(tiny("llama"), tmp_path / name, "bfloat16").fit(STEPS) for name in "ab"))


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


def test_kill_9_before_every_file_operation(unbroken, tmp_path):
    """Die at the first rename, flush or deletion; then, in a new folder, at the second; and so on through a step."""
    import shutil

    experiment.trainer(tiny("llama"), tmp_path / "start").fit(3)
    for fatal in range(100):
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(fatal))
        trainer = experiment.trainer(tiny("llama"), folder)

        def die(trainer=trainer, fatal=fatal):
            count = iter(range(10**6))

            def deadly(original):
                return lambda *a, **k: (
                    os.kill(os.getpid(), signal.SIGKILL) if next(count) == fatal else original(*a, **k)
                )

            os.replace, os.rename, os.rmdir = deadly(os.replace), deadly(os.rename), deadly(os.rmdir)
            unlink, deadly_unlink = Path.unlink, deadly(Path.unlink)
            Path.unlink = lambda path, **k: (deadly_unlink if path.exists() else unlink)(path, **k)
            Path.touch = deadly(Path.touch)
            trainer.fit(4, progress=False)

        (child := in_child(die)).join()
        assert wb.Run(folder).metrics["step"].tolist() in ([0, 1, 2, 3], [0, 1, 2, 3, 4])
        assert_same(trainer.fit(STEPS, progress=False), unbroken)
        if child.exitcode != -signal.SIGKILL:
            break
    assert child.exitcode == 0 and fatal >= 10


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_signals_at_random_moments(unbroken, tmp_path, number):
    rng, stopped, pace = random.Random(0), 0, unbroken.metrics["time"].mean()
    trainer = experiment.trainer(tiny("llama"), tmp_path)
    while wb.Run(tmp_path).step < STEPS:
        child = in_child(lambda: trainer.fit(STEPS, progress=False))
        time.sleep(rng.uniform(0, pace * (2 + stopped / 4)))
        os.kill(child.pid, number)
        child.join()
        stopped += 1
        assert stopped < 200
    assert_same(trainer.fit(STEPS, progress=False), unbroken)


@pytest.mark.parametrize(
    "where",
    [
        "agentrl_wb.models.local.head.Head.sample",
        "agentrl_wb.envs.Courier.step",
        "torch.Tensor.backward",
        "torch.optim.AdamW.step",
        "agentrl_wb.train.checkpoints.save_file",
    ],
)
def test_ctrl_c_leaves_the_same_trainer_usable(unbroken, tmp_path, monkeypatch, where):
    from pkgutil import resolve_name

    trainer, original, open_envs = experiment.trainer(tiny("llama"), tmp_path), resolve_name(where), []
    trainer.fit(2)

    def interrupted(*args, **kwargs):
        original(*args, **kwargs)
        raise KeyboardInterrupt

    reset = wb.envs.Courier.reset
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(where, interrupted)
        patch.setattr(wb.envs.Courier, "reset", lambda self, task: open_envs.append(self) or reset(self, task))
        patch.setattr(wb.envs.Courier, "close", lambda self: open_envs.remove(self))
        trainer.fit(STEPS)
    assert open_envs == [] and torch.is_grad_enabled()
    assert trainer.policy.version == wb.Run(tmp_path).policy().version
    assert all(parameter.grad is None for parameter in trainer.policy.model.parameters())
    assert_same(trainer.fit(STEPS), unbroken)


def test_half_a_metric_row_is_dropped(unbroken, tmp_path):
    trainer = experiment.trainer(tiny("llama"), tmp_path)
    trainer.fit(3)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    assert wb.Run(tmp_path).metrics["step"].tolist() == [0, 1, 2, 3]
    assert_same(trainer.fit(STEPS), unbroken)


def test_a_damaged_checkpoint_says_how_to_go_on(unbroken, tmp_path):
    import shutil

    trainer = experiment.trainer(tiny("llama"), tmp_path)
    trainer.fit(3)
    (tmp_path / "checkpoints/step-000003/state.safetensors").write_bytes(b"")
    with pytest.raises(wb.FormatError, match=r"step-000003 is damaged.*Delete it"):
        trainer.fit(STEPS)
    shutil.rmtree(tmp_path / "checkpoints/step-000003")
    third_row = (tmp_path / "metrics.jsonl").read_text().splitlines(keepends=True)[-1]
    run = trainer.fit(STEPS)
    kept = tmp_path / "set-aside/1-from-step-3"
    assert (kept / "metrics.jsonl").read_text() == third_row
    assert wb.Rollouts.load(kept / "episodes/train-000003.jsonl") == unbroken.rollouts(3)
    shutil.rmtree(tmp_path / "set-aside")
    assert_same(run, unbroken)


def test_a_stale_trainer_catches_up(unbroken, tmp_path):
    stale, fresh = (experiment.trainer(tiny("llama"), tmp_path) for _ in range(2))
    stale.fit(1)
    fresh.fit(4)
    assert_same(stale.fit(STEPS), unbroken)


def test_imitation_resumes(policy, tmp_path):
    shown = wb.rollout(wb.Expert(), wb.envs.Courier(), 10, 1)
    wb.imitate(policy, shown, epochs=1, batch_size=4, dir=tmp_path / "a")
    first, second = (wb.imitate(policy, shown, epochs=2, batch_size=4, dir=tmp_path / name) for name in "ab")
    assert first.policy().version == second.policy().version
    assert first.metrics["tokens"].sum() == 2 * sum(
        len(policy.encode(c).token_ids) for e in shown.episodes for c in e.calls
    )
    with pytest.raises(wb.UsageError, match="demonstrations"):
        wb.imitate(policy, shown[1:], epochs=2, batch_size=4, dir=tmp_path / "a")
