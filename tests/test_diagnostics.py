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


class Infinite(wb.losses.Loss):
    def per_token(self, tokens):
        return tokens.logp * (float("inf") if wb.current().step >= 1 else 1.0)


class NotANumber(wb.losses.Loss):
    def per_token(self, tokens):
        return tokens.logp * float("nan")


SMALL = {"env": wb.envs.Courier(2), "tasks_per_step": 1, "group_size": 2}


@pytest.mark.parametrize(
    ("options", "steps", "advice"),
    [
        ({"losses": [NotANumber()]}, 1, "Every update was skipped, because the gradient was not finite"),
        ({"losses": [Infinite()]}, 6, "Each of the last 5 updates was skipped, because the gradient was not finite"),
        ({"transforms": [lambda batch: wb.Rollouts()]}, 2, "Every update was skipped, because nothing was left"),
        ({"losses": [Infinite()]}, 2, None),
        ({"losses": []}, 2, None),
    ],
)
def test_skipped_updates_are_named_with_their_cause(train, options, steps, advice):
    faults = train(**SMALL, **options).fit(steps, progress=False).diagnose()
    assert faults["skipped updates"].startswith(advice) if advice else "skipped updates" not in faults


def test_skipped_updates_of_a_role_are_named_and_an_idle_main_adapter_is_not(train, tmp_path):
    name = wb.rollout(wb.Random(), SMALL["env"], 1, 1).episodes[0].calls[0].name
    healthy = train(**SMALL, roles=[name], dir=tmp_path / "healthy").fit(1, progress=False)
    assert healthy.metrics["skipped"].tolist() == [1] and "skipped updates" not in healthy.diagnose()
    broken = train(**SMALL, roles=[name], losses=[NotANumber()]).fit(1, progress=False)
    assert broken.diagnose()["skipped updates"].startswith(f"Every update of the role {name!r} was skipped")


def test_skipped_updates_of_imitation_are_named(policy, tmp_path, monkeypatch):
    monkeypatch.setattr(wb.losses.Likelihood, "per_token", NotANumber.per_token)
    run = wb.imitate(policy, wb.rollout(wb.Expert(), SMALL["env"], 2, 1), dir=tmp_path, progress=False)
    assert list(run.diagnose()) == ["skipped updates"]


def test_a_filter_that_drops_solved_groups_is_no_fault():
    trained = {"success": 0.9, "skipped": 0, "tokens/trained": 9}
    dropped = {"success": 1.0, "skipped": 1, "tokens/trained": 0}
    assert not diagnose([trained, *[dropped] * 5])


def test_a_schedule_that_ran_out_and_a_loss_of_no_weight_are_named(train):
    parts = {"lr": wb.Linear(1e-2, 0, 1), "losses": [wb.losses.Clipped(weight=0)]}
    signal = wb.episode_reward(lambda episode: random.random(), name="noise")
    run = train(Chat(1), sampling=wb.Sampling(max_new_tokens=1), rewards=[signal], **parts).fit(6, progress=False)
    assert list(run.diagnose()) == ["zero gradient", "zero learning rate"]


def test_a_gap_that_is_logged_on_few_steps_is_diagnosed_and_drawn():
    from agentrl_wb.views.curves import curves

    def sparse(name):
        return [{k: v for k, v in row.items() if "gap" not in k or row["step"] % 20 == 1} for row in rows_of(name)]

    assert not diagnose(sparse("healthy"))
    rows = [{"step": step} for step in range(1, 46)]
    rows[20]["logprob_gap"] = 0.4
    rows[40]["logprob_gap"] = 0.01
    assert "sampler drift" in diagnose(rows[:40]) and not diagnose(rows)
    assert curves(rows).axes[0].lines[0].get_xydata().tolist() == [[21, 0.4], [41, 0.01]]
