"""Opening someone else's run, rollouts, store or adapter executes none of its contents."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import tiny

import agentrl_wb as wb


class Trap:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return open, (str(self.mark), "w")


@pytest.fixture
def run(train):
    store = wb.stores.SkillStore()
    parts = {"agent": wb.agents.Skills(store), "transforms": [store.learn], "losses": [wb.losses.Replay()]}
    return train(wb.envs.Sorting(2, 2, 1), **parts, eval_tasks=2).fit(2, progress=False)


def edit(file, change):
    change(data := json.loads(file.read_text()))
    file.write_text(json.dumps(data))


def test_nothing_is_unpickled(run, tmp_path):
    with wb.stores.SkillStore(tmp_path / "store.sqlite") as store:
        store.load_state_dict(run.store().state_dict())
    script = f"""
import sys, torch, agentrl_wb as wb
def hook(event, args):
    if event == "pickle.find_class":
        print("unpickled", args)
sys.addaudithook(hook)
torch.load = None
run, store = wb.Run({str(run.dir)!r}), wb.stores.SkillStore("store.sqlite")
run.metrics, run.rollouts(), run.report(), run.policy("best"), run.export("merged"), store.history(1)
parts = {{"agent": wb.agents.Skills(store), "transforms": [store.learn], "losses": [wb.losses.Replay()]}}
base = wb.Policy(run.policy().name, dtype="float32")
print(wb.Trainer(base, wb.envs.Sorting(2, 2, 1), **parts, dir=run.dir, if_exists="continue").fit(3).step)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "3\n"


@pytest.mark.parametrize("how", ["plain", "config", "index"])
def test_a_run_cannot_name_a_pickled_model(how, run, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    torch.save(Trap(tmp_path / "mark"), model / "pytorch_model.bin")
    if how == "config":
        edit(model / "config.json", lambda config: config.update(transformers_weights="pytorch_model.bin"))
    else:
        (model / "model.safetensors").unlink()
    if how == "index":
        (model / "model.safetensors.index.json").write_text('{"weight_map": {"w": "pytorch_model.bin"}}')
    edit(run.dir / "run.json", lambda header: header["settings"]["policy"]["weights"].update(model=str(model)))
    for use in (run.policy, lambda: run.export(tmp_path / "out")):
        with pytest.raises(wb.UsageError, match="can hold code"):
            use()
    assert not (tmp_path / "out").exists() and run.policy(model=tiny("llama")).version != "base"


def test_a_run_cannot_choose_a_server_or_remote_code(run):
    options = {"sampler": "http://127.0.0.1:1", "engine_kwargs": {"trust_remote_code": True}, "model": "other"}
    edit(run.dir / "run.json", lambda header: header["settings"]["policy"]["options"].update(options))
    assert (policy := run.policy()).sampler == "local" and not policy.options["engine_kwargs"]


def test_an_adapter_cannot_bring_code(run, policy, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("open('mark', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(run.dir / "adapter", tmp_path / "adapter")
    edit(folder / "adapter_config.json", lambda config: config.update(megatron_config={"a": 1}, megatron_core="trap"))
    with pytest.raises(wb.UsageError, match="not plain LoRA"):
        wb.Policy(policy.name, adapter=folder)
    (folder / "adapter_model.safetensors").unlink()
    torch.save(Trap(tmp_path / "mark"), folder / "adapter_model.bin")
    with pytest.raises(wb.FormatError, match="missing or damaged"):
        wb.Policy(policy.name, adapter=folder)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("opener", [wb.Rollouts.load, wb.stores.MemoryStore])
def test_a_pickle_is_no_file_of_ours(opener, tmp_path):
    (tmp_path / "file").write_bytes(pickle.dumps(Trap(tmp_path / "mark")) * 20)
    with pytest.raises(wb.FormatError):
        opener(tmp_path / "file")
    assert not (tmp_path / "mark").exists()
