"""Studies of arms by seeds."""

import json

import numpy as np
import pytest
import torch
from helpers import without_time

import agentrl_wb as wb

SMALL = {"tasks_per_step": 1, "group_size": 4, "eval_tasks": 2, "eval_every": 1, "lr": 1e-2, "progress": False}
ARMS = {"grpo": {}, "../$mine^$": {"credit": "gae"}}


@pytest.fixture
def compare(policy, tmp_path):
    def run(arms=ARMS, env=None, **options):
        defaults = SMALL | {"seeds": [0, 1], "until": 2, "dir": tmp_path / "study"}
        return wb.compare(policy, wb.envs.Courier(2) if env is None else env, arms, **defaults | options)

    return run


def test_a_study_resumes_to_the_runs_of_plain_trainers(compare, train, tmp_path):
    compare(seeds=[0], until=1)
    study = compare()
    alone = train(wb.envs.Courier(2), credit="gae", seed=1, tasks_per_step=1, eval_tasks=2, eval_every=1).fit(2)
    assert without_time(study.runs["../$mine^$", 1]).equals(without_time(alone))
    assert {run.dir.parent for run in study.runs.values()} == {tmp_path / "study"} and "4 of 4" in repr(study)
    first, second = (study.runs[arm, 0].rollouts(1) for arm in ARMS)
    assert first == second
    plan = {"format": "agentrl_wb.study", "version": 1, "arms": list(ARMS), "seeds": [0, 1], "until": 2}
    assert json.loads((study.dir / "study.json").read_text()) == plan

    again = wb.Study(study.dir)
    rewards = again.metrics.query("step == 2").groupby("arm", sort=False)["reward"]
    assert again.summary("reward")["mean"].tolist() == rewards.mean().tolist()
    for x in ("step", "tokens", "time"):
        (figure := again.plot("eval/success", x)).savefig(tmp_path / "figure.png")
        assert len(figure.axes[0].collections) == 2
    with pytest.raises(wb.UsageError, match="Did you mean 'eval/success'"):
        again.plot("eval/sucess")
    assert compare(until=1).metrics["step"].max() == 1


def test_environments_and_a_grid_resume_to_the_runs_of_plain_trainers(policy, train, tmp_path, caplog):
    envs = {"near": wb.envs.Courier(2), "../" + "遠" * 40: wb.envs.Courier(3)}
    far = list(envs)[1]
    options = {name: value for name, value in SMALL.items() if name != "lr"} | {"seeds": [1], "dir": tmp_path / "study"}
    credit = [wb.credit.GAE(lam=0.5)]
    wb.compare(policy, {far: envs[far]}, {"a": {}}, grid={"credit": credit, "lr": [0.02]}, until=1, **options)
    grid = {"lr": np.array([0.01, 0.02]), "credit": credit}
    study = wb.compare(policy, envs, {"a": {}}, grid=grid, until=2, **options)
    assert "out of the study" not in caplog.text and "4 of 4" in repr(wb.Study(study.dir))

    alone = train(envs[far], credit=credit[0], lr=0.02, seed=1, tasks_per_step=1, eval_tasks=2, eval_every=1).fit(2)
    assert without_time(study.runs[far, 0.02, "GAE(lam=0.5)", "a", 1]).equals(without_time(alone))
    assert {run.dir.parents[3] for run in study.runs.values()} == {study.dir}
    last = study.metrics.query("step == 2")
    assert list(last.columns[:6]) == ["env", "lr", "credit", "arm", "seed", "step"]
    assert last["lr"].tolist() == last["metric/lr"].tolist() == [0.01, 0.02, 0.01, 0.02]

    wb.compare(policy, {far: envs[far]}, {"a": {}}, grid=grid, until=2, **options)
    assert "leaves env=near/credit=GAE%28lam%3D0.5%29/lr=0.01/a-seed-1, " in caplog.text


def test_arms_with_other_group_sizes_are_compared_at_equal_tokens(compare, caplog):
    study = compare({"small": {}, "large": {"group_size": 16}}, seeds=[0])
    assert "from 4 to 16 episodes" in caplog.text
    spent = study.metrics.groupby("arm")["tokens"].sum()
    assert study.summary(x="tokens")["tokens"].tolist() == [spent.min()] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": ["epochs"]}, "must map keywords to values"),
        ({"grid": {"epoch": [1]}}, "Did you mean 'epochs'"),
        ({"grid": {"seed": [1]}}, "Unknown Trainer keyword"),
        ({"grid": {"epochs": 2}}, "must be a list of values"),
        ({"grid": {"epochs": []}}, "has no values"),
        ({"grid": {"epochs": [1, 0]}}, "epochs must be"),
        ({"grid": {"env_weight": [1, 1.0]}}, "cannot be told apart"),
        ({"grid": {"transforms": [[lambda batch: batch], [lambda batch: batch[:1]]]}}, "name them"),
        ({"grid": {"credit": ["rloo"]}}, "also set for the arm"),
        ({"grid": {"lr": [0.1]}}, "also set for the arm"),
        ({"env": {}}, "is empty"),
        ({"env": [wb.envs.Courier()]}, "as a dict"),
        ({"env": {"a": wb.envs.Courier(), "A": wb.envs.Courier()}}, "letter case"),
        ({"env": {"a": wb.envs.Courier(), "b": "courier"}}, "wb.Env"),
    ],
)
def test_a_bad_grid_or_environment_is_refused_before_any_training(compare, tmp_path, options, message):
    with pytest.raises(wb.UsageError, match=message):
        compare(**options)
    assert not list(tmp_path.rglob("checkpoints/*"))


def test_no_state_passes_from_one_run_to_the_next(compare):
    class Counting:
        count = 0

        def __call__(self, episode):
            self.count += 1
            return self.count

        def state_dict(self):
            return self.count

        def load_state_dict(self, state):
            self.count = state

    class Head(wb.losses.Loss):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.ones(()))

        def parameters(self):
            return [self.bias]

        def per_token(self, tokens):
            return self.bias.expand_as(tokens.logp)

    metrics = compare({"a": {}, "b": {}}, until=1, rewards=[wb.episode_reward(Counting())], losses=[Head()]).metrics
    assert (
        metrics.query("step == 1")[["reward/Counting", "loss/head"]].to_numpy().tolist()
        == [[2.5, pytest.approx(1)]] * 4
    )


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ({"a": {}, "b": {"eval_tasks": 3}}, "all arms must share"),
        ({"a": {}, "b": {"credits": "rloo"}}, "Did you mean 'credit'"),
        ({"a": {}, "b": {"credit": "rlo"}}, "Did you mean 'rloo'"),
        ({"a": {}, "A": {}}, "more than letter case"),
        (["grpo"], "must map names to keywords"),
    ],
)
def test_a_bad_arm_is_refused_before_any_training(compare, tmp_path, arms, message):
    with pytest.raises(wb.UsageError, match=message):
        compare(arms)
    assert not list(tmp_path.rglob("checkpoints/*"))
