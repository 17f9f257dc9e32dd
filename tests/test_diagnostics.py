"""Diagnostics against references, and `diagnose` on the real runs of benchmarks/failures.py."""

import itertools
import json
import random
from pathlib import Path

import pandas as pd
import pytest
from helpers import Chat, Guess
from replaying import recording, replaying

import agentrl_wb as wb
from agentrl_wb.analysis.diagnosis import diagnose
from agentrl_wb.analysis.template_collapse import proxies

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "case", json.loads((HERE / "vectors/ragen2_mi.json").read_text())["cases"], ids=lambda c: c["id"]
)
def test_the_information_proxies_match_the_reference(case):
    spreads = {}
    for batch, expected in zip(case["input"]["batches"], case["expected"]["batches"], strict=True):
        columns = ([sample[name] for sample in batch["samples"]] for name in ("prompt", "logp_sum", "n_tokens"))
        found = proxies(batch["prompts"], *columns, spreads)
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6, rel=1e-6)


def test_the_proxies_are_logged_and_change_no_update(policy, train, tmp_path):
    options = {"env": Chat(1), "sampling": wb.Sampling(max_new_tokens=3)}
    with recording(policy) as draws:
        watched = train(**options, transforms=[wb.diagnostics.MutualInformation(every=2)]).fit(3, progress=False)
    with replaying(policy, draws):
        plain = train(**options, dir=tmp_path / "plain").fit(3, progress=False)
    assert watched.metrics["mi/mi_estimate"].notna().tolist() == [True, False, True]
    assert watched.metrics["grad_norm"].tolist() == pytest.approx(plain.metrics["grad_norm"].tolist(), rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_pass_at_is_the_mean_over_all_subsets(seed):
    rollouts = wb.rollout(wb.Random(), Guess(), 3, 6, seed=seed)
    table = wb.diagnostics.pass_at(rollouts, range(1, 7))
    for k, turns in itertools.product(table.index, table.columns):
        subsets = [subset for group in rollouts for subset in itertools.combinations(group.episodes, k)]
        passed = [any(e.success and len(e.turns) <= turns for e in subset) for subset in subsets]
        assert table.loc[k, turns] == pytest.approx(sum(passed) / len(passed))
    with pytest.raises(wb.UsageError, match="k=7 needs"):
        wb.diagnostics.pass_at(rollouts, [7])


def test_a_transfer_matrix_shows_what_training_added(train, policy, tmp_path):
    envs = {"<b>one</b>": wb.envs.Sorting(1, 4, 1, rule=0), "$other$": wb.envs.Sorting(1, 4, 1, rule=1)}
    trained = {
        name: train(env, group_size=16, dir=tmp_path / str(number)).fit(8, progress=False).policy()
        for number, (name, env) in enumerate(envs.items())
    }
    view = wb.views.heat_map(table := wb.diagnostics.transfer(trained, envs, tasks=8))
    assert table.to_numpy().tolist() == [[1, 0], [0, 1]] and "<b>one" not in view.html()
    view.save(tmp_path / "transfer.svg")
    with pytest.raises(wb.UsageError, match="DataFrame of numbers"):
        wb.views.heat_map(pd.DataFrame({"a": ["x"]}))


def rows_of(name):
    return [json.loads(line) for line in (HERE / f"failures/{name}.jsonl").read_text().splitlines()]


FAULTS = ["no_signal", "entropy_collapse", "template_collapse", "sampler_drift", "runaway_length", "reward_hacking"]


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_of_a_real_run_is_named(name):
    assert name.replace("_", " ") in diagnose(rows_of(name))


def test_the_healthy_demo_has_no_fault_at_any_step():
    rows = rows_of("healthy")
    assert len(rows) == 50 and [step for step in range(51) if diagnose(rows[:step])] == []


def test_noise_alone_is_rarely_a_fault():
    rng = random.Random(0)
    runs = [[{"reward": rng.random(), "success": rng.random()} for _ in range(30)] for _ in range(500)]
    assert sum(bool(diagnose(rows)) for rows in runs) <= 2


def test_the_report_shows_the_diagnosis(train):
    class Gamed(Chat):
        def step(self, action):
            return wb.Step(reward=(step := wb.current().step) + len(action) / 100, hidden_reward=-step, done=True)

    run = train(Gamed(), sampling=wb.Sampling(max_new_tokens=2), lr=0).fit(8, progress=False)
    assert list(run.diagnose()) == ["reward hacking"] and "the hidden reward fell" in run.report().read_text()
