import gc
import os
import random
import sys
import uuid

import numpy as np
import pytest
import torch
from helpers import tiny

import agentrl_wb as wb

torch.set_num_threads(1)  # tiny models gain nothing from more, and exact resume is promised for a fixed count
# Ray reads these when it is first imported, by whichever test. They keep its clusters on the loopback address.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture(scope="module", autouse=True)
def leave_ray():
    """A process can join one cluster only, so no file leaves one to the next."""
    yield
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()


@pytest.fixture(scope="module", autouse=True)
def freeze_earlier_objects():
    """Keeps the cycle collector from scanning torch, transformers and the caches of earlier files again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seed_global_generators():
    """A test draws the same numbers in every run, whichever tests came before it."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """No test reads the user's cached baselines, or another test's. The folder is made only if it is used."""
    monkeypatch.setenv("AGENTRL_WB_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex))


@pytest.fixture(scope="session")
def policy():
    return wb.Policy(tiny("llama"), dtype="float32", device="cpu")


@pytest.fixture
def train(policy, tmp_path):
    """Makes a small, quiet trainer on one folder."""

    def make(env=None, policy=policy, **options):
        defaults = {"tasks_per_step": 2, "group_size": 4, "eval_tasks": 0, "lr": 1e-2, "dir": tmp_path / "run"}
        return wb.Trainer(policy, env or wb.envs.Courier(), **defaults | options)

    return make
