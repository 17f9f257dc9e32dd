"""Runs that e63f2dc saved with a variety of parts resume. The samples in formats/runs-v1 are never regenerated.

Each was trained for two steps by `trainer` below, on a model in another folder. "two-ranks" was trained under torchrun.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import tiny
from safetensors.torch import load_file

import agentrl_wb as wb

SAMPLES = Path(__file__).parent / "formats/runs-v1"
MIXTURE = wb.envs.Mixture({"easy": wb.envs.Courier(3), "hard": wb.envs.Courier(4)})
PARTS = {
    "ucob": lambda: {
        "env": wb.envs.Sorting(2, 2, 2),
        **wb.recipes.ucob(wb.stores.SkillStore(), wb.stores.ModelWriter(max_new_tokens=4), train_writing_after=1),
    },
    "self-play": lambda: {"env": wb.envs.TwoSidedBargaining(), **wb.recipes.self_play()},
    "slea": lambda: {"env": wb.envs.Sorting(2, 2, 2), **wb.recipes.slea(wb.stores.SkillStore(), warm_up=1)},
    "replay-and-difficulty": lambda: {
        "env": MIXTURE,
        "curriculum": wb.curricula.Difficulty(["easy", "hard"], window=4),
        "losses": [wb.losses.GSPO(), wb.losses.KL(), wb.losses.Replay(size=2, capacity=4)],
        "transforms": [wb.transforms.DynamicSampling(2)],
        "epochs": 2,
    },
    "two-ranks": lambda: {
        "credit": "gigpo",
        "agent": wb.agents.Window(1) | wb.agents.Notes(),
        "rewards": [wb.Linear(0.1, 0.0, 8) * wb.rewards.step_cost()],
    },
}


def trainer(name, model, folder):
    policy = wb.Policy(model, dtype="float32", device="cpu", lora_rank=1, lora_layers=0.5)
    sizes = {"tasks_per_step": 2, "group_size": 2, "eval_tasks": 0, "keep_checkpoints": 1}
    usual = {"env": wb.envs.Courier(3), "sampling": wb.Sampling(max_new_tokens=3), "lr": 3e-3, "dir": folder}
    return wb.Trainer(policy, **usual | sizes | PARTS[name]())


def state_of(checkpoint):
    """A checkpoint's JSON state, with each tensor in its place as a list."""
    tensors = load_file(checkpoint / "state.safetensors")
    text = (checkpoint / "state.json").read_bytes()
    return json.loads(text, object_hook=lambda item: tensors[item["$tensor"]].tolist() if "$tensor" in item else item)


@pytest.mark.parametrize("name", PARTS)
def test_a_run_of_the_release_resumes_from_its_own_state(name, tmp_path):
    saved = wb.Run(SAMPLES / name)
    assert json.loads((saved.dir / "run.json").read_bytes())["version"] == 1
    folder = shutil.copytree(saved.dir, tmp_path / "run")
    resumed = trainer(name, tiny("llama"), folder)
    assert resumed.policy.version == saved.policy(model=tiny("llama")).version

    # Saving what was loaded gives the release's checkpoint again, so every part and optimiser has its state.
    again = tmp_path / "again"
    again.mkdir()
    resumed._recorder._save_checkpoint(again)
    original = saved.dir / "checkpoints/step-000002"
    assert state_of(again) == state_of(original)

    run = resumed.fit(3, progress=False)
    assert run.metrics["step"].tolist() == [1, 2, 3]
    assert set(state_of(folder / "checkpoints/step-000003")["parts"]) == set(state_of(original)["parts"])
    assert run.rollouts(2) == saved.rollouts(2)
