"""Two real processes on gloo, against one that replays the tokens that they drew."""

import json
import os
import socket
import subprocess
import sys
from contextlib import nullcontext

import pandas as pd
import parallel_script
import pytest
import torch
from helpers import tiny, without_time
from replaying import replaying
from safetensors.torch import load_file

import agentrl_wb as wb

EQUAL = ["batch-wide", "idle-rank", "one-group", "skills", "roles", "imitation"]
REFUSED = {
    "scribbler": "MemoryStore was changed while episodes were played",
    "counting": "Counting keeps state between episodes",
    "unsteady": "chose other samples on another rank",
    "unequal": "other settings than rank 0",
    "crashing": "ZeroDivisionError",
    "bad-reward": "division by zero",
}


def launch(launcher, folder, *cases):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    command = [sys.executable, "-m", *launcher.format(port).split(), parallel_script.__file__, tiny("llama"), folder]
    quiet = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*command, *cases], check=True, timeout=600, env=os.environ | quiet)
    return folder


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    torchrun = "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {}"
    return launch(torchrun, tmp_path_factory.mktemp("two"), *REFUSED, *EQUAL, "float16")


def said(folder):
    return [(folder / f"rank-{rank}.txt").read_text() for rank in (0, 1)]


def draws_by_rank(folder):
    return [json.loads((folder / f"draws-{rank}.json").read_text()) for rank in (0, 1)]


def played(run):
    """The task, seed and tokens of every saved episode, in training and in evaluation."""
    return {
        path.name: [
            (episode.task, episode.seed, episode.status, [call.token_ids for call in episode.calls])
            for episode in wb.Rollouts.load(path).episodes
        ]
        for path in run.dir.glob("episodes/*.jsonl")
    }


def assert_same_updates(policy, two, case, tmp_path):
    leader_draws, follower_draws = draws_by_rank(two / case)
    (tmp_path / case).mkdir()
    with nullcontext() if case == "imitation" else replaying(policy, leader_draws + follower_draws):
        parallel_script.outcome(policy, tmp_path / case, case)
    ours, theirs = (wb.Run(folder / case / "run") for folder in (two, tmp_path))
    assert said(two / case) == [ours.policy().version] * 2
    assert played(ours) == played(theirs)
    if case != "imitation":
        assert leader_draws and follower_draws and len(played(ours)) >= 3
    assert ours.step >= 2 and ours.metrics["grad_norm"].max() > 0.01
    pd.testing.assert_frame_equal(without_time(ours), without_time(theirs), rtol=1e-3, atol=2e-5, check_like=True)
    # Adam's moments are linear in the gradients. The weights are not, where a gradient is nearly 0.
    first, second = (load_file(r.dir / f"checkpoints/step-{r.step:06d}/state.safetensors") for r in (ours, theirs))
    torch.testing.assert_close(first, second, rtol=1e-3, atol=2e-5)
    first, second = (load_file(run.dir / "adapter/adapter_model.safetensors") for run in (ours, theirs))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", EQUAL)
def test_two_ranks_make_the_updates_of_one(policy, two, case, tmp_path):
    assert_same_updates(policy, two, case, tmp_path)
    if case == "idle-rank":
        assert wb.Run(two / case / "run").metrics["excluded"].min() >= 4
    if case == "skills":
        ours, theirs = (wb.stores.SkillStore(folder / case / "skills.sqlite") for folder in (two, tmp_path))
        assert ours.entries() == theirs.entries() and len(ours) > 1
        assert [len(ours.history(skill.id)) for skill in ours] == [len(theirs.history(skill.id)) for skill in theirs]


def test_an_overflow_on_one_rank_makes_both_skip(two):
    run = wb.Run(two / "float16" / "run")
    first, second, third = run.metrics["loss_scale"]
    assert run.metrics["skipped"].tolist() == [0, 1, 0] and first / 4 == second == third
    assert said(two / "float16") == [run.policy().version] * 2


@pytest.mark.parametrize("case", REFUSED)
def test_every_rank_hears_why_a_run_cannot_go_on(two, case):
    assert all(REFUSED[case] in text for text in said(two / case))


@pytest.mark.program
def test_accelerate_launches_the_same_script(policy, tmp_path):
    launcher = "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {}"
    assert_same_updates(policy, launch(launcher, tmp_path / "two", "idle-rank"), "idle-rank", tmp_path)
