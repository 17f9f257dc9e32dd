"""The best checkpoint, limits on what is kept, a full disk, and exports."""

import errno
import json

import pytest
import torch
import transformers
from helpers import SMOL, Chat, own_logprobs, tiny
from huggingface_hub import ModelCard
from safetensors import SafetensorError

import agentrl_wb as wb
from agentrl_wb.cli import main


class Peaked(Chat):
    """Its held-out return is highest at step 2."""

    def step(self, action):
        bonus = -abs(wb.current().step - 2) if wb.current().evaluating else len(action) % 3
        return wb.Step(reward=bonus, done=True, success=False)


@pytest.fixture
def peaked(train):
    options = {"eval_tasks": 2, "eval_every": 1, "sampling": wb.Sampling(max_new_tokens=3)}
    return lambda **more: train(Peaked(), **options | more)


def kept(run, pattern):
    return sorted(int(path.stem[-6:]) for path in run.dir.glob(pattern))


def test_the_best_checkpoint_outlasts_later_ones(peaked):
    best = peaked().fit(2, progress=False).policy().version
    run = peaked().fit(6, progress=False)
    assert run.best_step == 2 and kept(run, "checkpoints/*") == [2, 5, 6] and len(kept(run, "episodes/train-*")) == 6
    assert run.policy("best").version == run.policy(2).version == best != run.policy().version
    with pytest.raises(wb.UsageError, match=r"no checkpoint for step 3.*\[2, 5, 6\]"):
        run.policy(3)


def test_evaluations_on_other_tasks_are_not_compared(peaked):
    peaked().fit(3, progress=False)
    assert peaked(eval_tasks=3, if_exists="continue").fit(6, progress=False).best_step == 4


def test_limits_hold_until_they_are_changed(peaked, train, tmp_path):
    peaked(keep_checkpoints=3, keep_episodes=2).fit(4, progress=False)
    run = peaked().fit(7, progress=False)
    assert kept(run, "checkpoints/*") == [2, 5, 6, 7] and len(run.metrics) == 8
    assert kept(run, "episodes/train-*") == [6, 7] and kept(run, "episodes/eval-*") == [0, 2, 6, 7]
    assert "Held out, step 0" in run.report().read_text() and "Step 6" in wb.views.run(run).set(step=1).html()
    peaked(keep_checkpoints=1, keep_episodes="all").fit(9, progress=False)
    assert kept(run, "checkpoints/*") == [2, 9] and kept(run, "episodes/train-*") == [6, 7, 8, 9]
    with pytest.raises(wb.UsageError, match="keep_checkpoints"):
        peaked(keep_checkpoints=0)
    with pytest.raises(wb.UsageError, match="no evaluation"):
        train(dir=tmp_path / "b").fit(1, progress=False).policy("best")


def test_leaving_the_loop_of_steps_stops_the_run(train):
    trainer = train()
    for row in trainer.steps(100, progress=False):
        if row["step"] == 2:
            break
    assert trainer.fit(3, progress=False).metrics["step"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("where", ["pathlib.Path.write_bytes", "os.fsync", "shutil.copyfile", "safetensors"])
def test_a_full_disk_is_named_and_the_run_resumes(where, train, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        if where == "safetensors":
            raise SafetensorError("I/O error: No space left on device")
        raise OSError(errno.ENOSPC, "No space left on device")

    (trainer := train()).fit(1, progress=False)
    with monkeypatch.context() as patch, pytest.raises(wb.WorkbenchError, match="The disk is full"):
        steps = trainer.steps(4, progress=False)
        next(steps)
        patch.setattr("agentrl_wb.train.checkpoints.save_file" if where == "safetensors" else where, full)
        next(steps)
    assert wb.Run(tmp_path / "run").policy().version == trainer.policy.version
    runs = trainer.fit(4, progress=False), train(dir=tmp_path / "b").fit(4, progress=False)
    assert runs[0].policy().version == runs[1].policy().version


def test_opening_a_run_and_plotting_it_reads_no_episodes(peaked, monkeypatch):
    folder = peaked().fit(3, progress=False).dir
    for file in folder.glob("episodes/*"):
        file.write_text("unreadable")
    run = wb.Run(folder)
    assert run.plot().axes and len(run.metrics) == 4 and run.best_step == 2 and "step 3" in run._repr_html_()


@pytest.mark.parametrize("model", ["gpt2", "gemma", SMOL])
def test_plain_transformers_loads_the_merged_model(model, peaked, tmp_path):
    policy = wb.Policy(model if model == SMOL else tiny(model), dtype="float32", device="cpu")
    run = peaked(policy=policy, lr=1e-3, tasks_per_step=1).fit(3, progress=False)
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder := run.export(tmp_path / "out", "best"))
    (call,) = run.policy("best").ask(["Hello"], sampling=wb.Sampling(max_new_tokens=6))
    with torch.no_grad():
        assert own_logprobs(merged, call).tolist() == pytest.approx(call.logprobs, abs=1e-3)
    assert policy.call_logprobs([call])[0] != pytest.approx(call.logprobs, abs=1e-2)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == policy.base.tokenizer.chat_template
    card = ModelCard.load(folder / "README.md")
    assert card.data.base_model == (SMOL if model == SMOL else None) and str(tmp_path.parent.parent) not in card.text
    assert "| 2 | 0.0% (0.0% to 65.8%) | 0 | 2 |" in card.text and "optimistic" in card.text
    assert not list(folder.glob("adapter*")) and policy.version == "base"


def test_an_adapter_is_exported_from_the_command_line_and_names_stay_text(peaked, policy, tmp_path):
    name = "x\n```\n<script>alert(1)</script>"
    run = peaked(rewards=[wb.episode_reward(lambda episode: 0.0, name=name)]).fit(3, progress=False)
    with pytest.raises(SystemExit, match="0"):
        main(["export", "--dir", str(run.dir), "--out", str(tmp_path / "out"), "--no-merge"])
    assert wb.Policy(policy.name, adapter=tmp_path / "out").version == run.policy().version
    settings = (tmp_path / "out/README.md").read_text().split("```json\n")[1].split("\n```\n")[0]
    assert json.loads(settings)["rewards"][0]["name"] == name
    with pytest.raises(wb.UsageError, match="is not empty"):
        run.export(tmp_path / "out")
