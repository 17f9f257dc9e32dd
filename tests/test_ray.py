"""A real Ray cluster of two nodes on loopback."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pandas as pd
import pytest
from experiment import Novelty
from helpers import Guess, defined, perturbed, without_time

import agentrl_wb as wb
from agentrl_wb.experiments import node_dtypes
from agentrl_wb.experiments.uploads import reduce_for_ray
from agentrl_wb.sampling.workers.packing import pack

pytestmark = pytest.mark.program

SMALL = {"tasks_per_step": 2, "group_size": 4, "eval_tasks": 2, "eval_every": 2, "lr": 1e-2, "progress": False}


@pytest.fixture(scope="module")
def cluster():
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "num_gpus": 1, "include_dashboard": False})
    nodes.add_node(num_cpus=1)
    assert nodes.address.startswith("127.0.0.1:")
    yield nodes
    ray.shutdown()
    nodes.shutdown()


NOTEBOOK_ENV = """
import os, pathlib, signal

class thing(Guess):
    "Notes the process that plays it. While the file `kill` exists, the first process to see it at step 2 dies."

    def __init__(self, folder):
        self.folder = folder

    def reset(self, task):
        folder = pathlib.Path(self.folder)
        if node := os.environ.get("RAY_RAYLET_PID"):
            (folder / f"node-{node}").touch()
            if wb.current().step == 2:
                try:
                    os.remove(folder / "kill")
                    os.kill(os.getpid(), signal.SIGKILL)
                except FileNotFoundError:
                    pass
        return super().reset(task)
"""


def arms(policy):
    store = wb.stores.SkillStore()
    store.add("Answer 4.", when="Your guess?")
    repeats = defined(
        "thing = wb.turn_reward(lambda turn, e: -float(turn.action in e.actions[: turn.index]), name='r')"
    )
    skills = {
        "agent": wb.agents.Skills(store),
        "transforms": [store.learn],
        "credit": wb.credit.ATOD(perturbed(policy)),
    }
    replay = {"rewards": [repeats, wb.episode_reward(Novelty())], "losses": [wb.losses.Clipped(), wb.losses.Replay()]}
    return {"skills": skills, "replay": replay}


def assert_same(study, expected):
    assert study.runs.keys() == expected.runs.keys()
    for key, run in study.runs.items():
        pd.testing.assert_frame_equal(without_time(run), without_time(other := expected.runs[key]), check_exact=True)
        ours, theirs = (
            {
                p.relative_to(r.dir): p.read_bytes()
                for p in r.dir.rglob("*.*")
                if p.is_file() and "metrics" not in p.name
            }
            for r in (run, other)
        )
        assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []


def test_a_study_equals_the_local_one_although_a_worker_is_killed(cluster, policy, tmp_path, caplog):
    env, options = defined(NOTEBOOK_ENV)(str(tmp_path)), {"seeds": [0, 1], "until": 4, **SMALL}
    (tmp_path / "kill").touch()
    study = wb.compare(policy, env, arms(policy), dir=tmp_path / "ray", executor=wb.Ray(cluster.address), **options)
    assert not (tmp_path / "kill").exists() and caplog.text.count("goes on from its last checkpoint") == 1
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert_same(study, wb.compare(policy, env, arms(policy), dir=tmp_path / "local", **options))


def test_environments_and_a_grid_equal_the_local_study(cluster, policy, tmp_path):
    envs = {"guess": Guess(), "courier": wb.envs.Courier(2)}
    options = {"grid": {"epochs": [2]}, "seeds": [0], "until": 1, **SMALL}
    study = wb.compare(policy, envs, {"a": {}}, dir=tmp_path / "ray", executor=wb.Ray(cluster.address), **options)
    assert list(study.runs) == [("guess", 2, "a", 0), ("courier", 2, "a", 0)]
    assert_same(study, wb.compare(policy, envs, {"a": {}}, dir=tmp_path / "local", **options))


def test_a_local_study_goes_on_in_a_cluster_that_loses_a_node(cluster, policy, tmp_path, caplog):
    def compare(name, until, **options):
        options |= {"seeds": [0, 1], "until": until, "dir": tmp_path / name, "keep_episodes": 2}
        return wb.compare(policy, Guess(), {"grpo": {}}, **SMALL | options)

    def unplug():
        while min(run.step for run in study.runs.values()) < 4:
            time.sleep(0.02)
        (node,) = cluster.worker_nodes
        cluster.remove_node(node, allow_graceful=False)

    study = compare("ray", 2)
    threading.Thread(target=unplug, daemon=True).start()
    compare("ray", 60, executor=wb.Ray(cluster.address))
    cluster.add_node(num_cpus=1)
    assert "lost its worker" in caplog.text
    assert_same(study, compare("local", 60))


def test_a_failing_run_stops_the_study_with_its_cause(cluster, policy, tmp_path):
    def compare(reward, **options):
        arm = {"rewards": [wb.episode_reward(reward, name="mine")]}
        executor = wb.Ray(cluster.address, **options)
        wb.compare(policy, Guess(), {"a": arm}, seeds=[0], until=2, dir=tmp_path, executor=executor, **SMALL)

    with pytest.raises(wb.WorkbenchError, match=r"(?s)a-seed-0 failed on Ray.*division by zero"):
        compare(lambda episode: 1 / 0)
    with pytest.raises(wb.WorkbenchError, match="died 1 times in one step"):
        compare(lambda episode: os.kill(os.getpid(), signal.SIGKILL), retries=0)
    lock = threading.Lock()
    with pytest.raises(wb.UsageError, match="cannot be sent to Ray"):
        compare(lambda episode: lock.locked())


def test_a_gpu_node_decides_a_dtype_that_was_left_open(cluster, policy, tmp_path, monkeypatch):
    """The cluster's GPU exists only in Ray's accounts, so the node is told what to answer."""
    monkeypatch.setattr(node_dtypes, "auto_dtype", lambda config: "float16")
    on_gpus = wb.Ray(cluster.address, gpus=1)
    left_open = wb.Policy(policy.name, device="cpu")
    own_dtype = left_open.dtype

    def recorded_dtype(folder, until, executor):
        arms = {"a": {"credit": wb.credit.ATOD(left_open)}}
        options = {"seeds": [0], "until": until, "dir": tmp_path / folder, "executor": executor, **SMALL}
        (run,) = wb.compare(left_open, Guess(), arms, **options).runs.values()
        assert run.step == until and left_open.dtype == own_dtype
        return run.policy().dtype

    assert recorded_dtype("new", 1, on_gpus) == recorded_dtype("new", 2, on_gpus) == "float16"
    assert recorded_dtype("begun", 1, "local") == recorded_dtype("begun", 2, on_gpus) == own_dtype


def test_a_node_begins_to_load_its_policy_before_peft_or_transformers_is_imported(policy):
    script = """
import pickle, sys
from agentrl_wb.experiments import uploads

def planning(wanted):
    sys.exit(str(sorted({"peft", "transformers"} & set(sys.modules))))

sys.modules[uploads.Policy.__module__].make_plan = planning
pickle.loads(sys.stdin.buffer.read())
"""
    packed = pack({"policy": perturbed(policy)}, "The experiment", partial(reduce_for_ray, device="cpu"))
    assert subprocess.run([sys.executable, "-c", script], input=packed, capture_output=True).stderr.endswith(b"[]\n")


class Risky(Guess):
    timeout = 3

    def reset(self, task):
        if task.seed == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000 * (task.seed == 2))
        return super().reset(task)


def test_environments_run_in_actors(cluster, train, tmp_path):
    actors, env = wb.Ray(cluster.address).workers(2), defined(NOTEBOOK_ENV)(str(tmp_path))
    away, here = (train(env, workers=w, dir=tmp_path / str(bool(w))).fit(2, progress=False) for w in (actors, 0))
    assert away.rollouts() == here.rollouts() and len(list(tmp_path.glob("node-*"))) == 2
    played = wb.rollout(wb.Random(), Risky(), [wb.Task(seed=seed) for seed in (0, 1, 2, 3)], 1, workers=actors)
    assert [episode.status in ("error", "timeout") and episode.status for episode in played.episodes] == [
        *(False, "error", "timeout", False)
    ]


def test_with_no_address_a_local_cluster_starts(policy, tmp_path):
    pytest.importorskip("ray")
    script = f"""
import pytest, agentrl_wb as wb
options = {{"seeds": [0], "until": 2, "dir": {str(tmp_path)!r}, "trackers": ["tensorboard"], **{SMALL}}}
arguments = wb.Policy({policy.name!r}), wb.envs.Courier(2), {{"a": {{}}}}
with pytest.raises(wb.UsageError, match="room for 0 of 1"):
    wb.compare(*arguments, executor=wb.Ray(cpus=1000), **options)
wb.compare(*arguments, executor="ray", **options)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
    (run,) = wb.Study(tmp_path).runs.values()
    assert run.step == 2 and len(list(run.dir.glob("tracker-logs/tensorboard/events.*"))) == 1
