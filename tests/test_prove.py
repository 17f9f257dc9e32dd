"""wb.prove: verdicts, bad arms, resuming, the pool, and what a proof shows."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

import agentrl_wb as wb
from agentrl_wb.cli import app
from agentrl_wb.proving import executors
from agentrl_wb.proving.scores import Result, mean_value
from agentrl_wb.proving.verdicts import verdicts

SAMPLE = Path(__file__).parent / "formats" / "proof-v1"


class Doors(wb.Env):
    def reset(self, task):
        return wb.Step("Which door?", choices=["north", "south", "east", "west"])

    def step(self, action):
        return wb.Step(reward=float(action == "east"), done=True)

    def expert(self):
        return "east"

    def tasks(self, split):
        return super().tasks(split)[:4]


@dataclass
class Signed:
    sign: float

    def __call__(self, rollouts):
        return [[[self.sign * turn for turn in row] for row in group] for group in wb.credit.GRPO()(rollouts)]


@pytest.fixture
def prove(tmp_path, monkeypatch):
    """A proof of a few steps, in this process."""
    monkeypatch.setattr("agentrl_wb.proving.trial.HELD_OUT_EPISODES", 16)
    monkeypatch.setattr("agentrl_wb.proving.trial.EVALUATIONS", 3)

    def call(arms, **options):
        sizes = {"probes": {"doors": Doors()}, "seeds": 1, "budget": 30, "tasks_per_step": 1}
        return wb.prove(arms, **sizes | {"dir": tmp_path / "proof", "processes": 1, "progress": False} | options)

    return call


@pytest.fixture
def trials_run(monkeypatch):
    """The trials that this process has run."""
    trials = []
    run_trial = executors.run_trial
    monkeypatch.setattr(executors, "run_trial", lambda policy, trial: trials.append(trial) or run_trial(policy, trial))
    return trials


def by_arm(proof):
    return proof.table().set_index("arm")


def simulated(generator, gain, spread, seeds=5, probes=12):
    baseline = {f"probe {index}": generator.normal(0.4, 0.2, seeds) for index in range(probes)}
    arm = {probe: scores + generator.normal(gain, spread, seeds) for probe, scores in baseline.items()}
    return list(verdicts(arm, baseline).values())


def test_an_arm_with_no_effect_rarely_gets_a_verdict():
    generator = np.random.default_rng(0)
    proofs = [simulated(generator, gain=0, spread=0.15, probes=6) for _ in range(100)]
    false_alarms = sum(any(found.verdict in ("better", "worse") for found in proof) for proof in proofs)
    assert false_alarms <= 9  # 5 are expected, and 26 without the correction


@pytest.mark.parametrize(
    ("gain", "spread", "seeds", "expected"),
    [(0.3, 0.02, 5, "better"), (-0.3, 0.02, 5, "worse"), (0.03, 0.001, 5, "same"), (0.5, 0.0001, 2, "unsure")],
)
def test_verdicts_follow_the_gain(gain, spread, seeds, expected):
    assert {found.verdict for found in simulated(np.random.default_rng(0), gain, spread, seeds)} == {expected}


def test_unfinished_probes_count_in_the_correction():
    scores = ({"a": [0.2, 0.3, 0.4, 0.5]}, {"a": [0.0] * 4})
    assert verdicts(*scores)["a"].verdict == "better"
    assert verdicts(*scores, unfinished=11)["a"].verdict == "unsure"


def test_a_step_earns_nothing_until_it_is_paid_for():
    assert mean_value(Result("done", [0, 90, 400], [(0, 0.0), (1, 0.5), (2, 1.0)]), 100) == pytest.approx(0.05)


def test_a_broken_estimator_loses_and_a_copy_is_the_same(prove):
    table = by_arm(prove({"upside down": {"credit": Signed(-1.0)}, "copy": {"credit": "grpo"}}, seeds=3, budget=80))
    assert table["gain"]["upside down"] < 0
    assert (table["verdict"]["copy"], table["gain"]["copy"]) == ("same", 0)


def test_a_budget_that_pays_for_no_step_gives_no_verdict(prove):
    row = by_arm(prove({"upside down": {"credit": Signed(-1.0)}}, seeds=3, budget=5)).loc["upside down"]
    assert row["verdict"] == "unsure" and "Raise budget" in row["note"]


def test_an_agent_that_drops_the_probes_window_is_pointed_out(prove):
    arms = {
        "bare": {"agent": wb.agents.Layer()},
        "on top": lambda probe: {"agent": probe.default_agent() | wb.agents.Layer()},
    }
    notes = by_arm(prove(arms, probes=["rules"], budget=10))["note"]
    assert "may see more" in notes["bare"] and "may see more" not in notes["on top"]


def test_an_arm_that_cannot_be_tested_gets_the_reason(prove):
    def picky(env):
        raise wb.UsageError("This method needs tools.")

    arms = {
        "idle": {"transforms": [lambda rollouts: rollouts]},
        "silent role": {"roles": ["critic"]},
        "picky": picky,
        "refused": {"minibatches": 5},
        "unsuited": {"credit": wb.credit.PathRouter()},
        "crash": {"credit": lambda rollouts: 1 / 0},
        "exit": {"credit": lambda rollouts: sys.exit(3)},
        "malformed": {"credit": lambda rollouts: [1.0]},
        "nan": {"credit": Signed(float("nan"))},
        "bad function": lambda env: env.nothing,
    }
    table = by_arm(prove(arms))
    reasons = {"idle": "None of its parts", "picky": "needs tools", "refused": "minibatch", "unsuited": "info['f1']"}
    reasons["silent role"] = "None of its parts"
    for arm, reason in reasons.items():
        assert table["verdict"][arm] == "not applicable" and reason in table["note"][arm]
    errors = {"crash": "ZeroDivision", "exit": "SystemExit", "malformed": "UsageError", "nan": "UsageError"}
    for arm, error in (errors | {"bad function": "AttributeError"}).items():
        assert table["verdict"][arm] == "failed" and error in table["note"][arm]
        assert table.loc[arm, ["score", "gain", "final"]].isna().all()


def test_a_probe_is_scored_exactly_unless_the_agent_is_replaced(prove):
    arms = {"oracle": wb.probes.ceiling, "window": {"agent": wb.Agent() | wb.agents.Window(2)}}
    proof = prove(arms, probes=["delay"], group_size=2, seeds=[7])
    probe = wb.probes.make("delay", seed=7)
    low, high = probe.anchors()
    at_first = proof.curves().query("tokens == 0").set_index("arm")["value"]
    assert at_first["grpo"] == pytest.approx((probe.exact_value(wb.pocket()) - low) / (high - low), abs=1e-4)
    assert at_first["window"] != at_first["grpo"]
    table = by_arm(proof)
    assert "secrets" in table["note"]["oracle"] and "Replaces the agent" in table["note"]["window"]
    assert set(table["verdict"]) <= {"unsure", "not applicable"}
    assert list(proof.table())[:7] == ["probe", "arm", "score", "gain", "low", "high", "verdict"]


def test_arms_stop_at_equal_spending(prove):
    trials = prove({"wide": {"group_size": 16}}, budget=120).trials().set_index("arm")
    assert trials["steps"]["wide"] < trials["steps"]["grpo"]
    assert (trials["tokens"] >= 120).all() and (trials["tokens"] < 120 + 2 * trials["tokens"] / trials["steps"]).all()


def test_a_failed_baseline_is_named(prove):
    row = prove({"mine": {}}, baseline={"credit": lambda rollouts: 1 / 0}).table().iloc[0]
    assert row["verdict"] == "failed" and row["note"].startswith("The baseline: ZeroDivisionError")


def test_an_agent_that_never_samples_fails(prove):
    class Mute(wb.Agent):
        def act(self, observation):
            return "east"
            yield

    assert "sampled no token" in prove({"mute": {"agent": Mute()}}).table()["note"][0]


def test_episodes_without_a_score_are_reported_and_not_printed(prove, caplog):
    def reward(unscored_seeds):
        return wb.episode_reward(lambda episode: None if episode.seed % 2 in unscored_seeds else 0.5, name="judge")

    proof = prove({"some": {"rewards": [reward([0])]}, "all": {"rewards": [reward([0, 1])]}})
    table = by_arm(proof)
    assert "training episodes failed or had no score" in table["note"]["some"] and table["verdict"]["all"] == "failed"
    assert "gave no number" in proof.report().read_text() and "gave no number" not in caplog.text


def test_only_missing_and_changed_trials_run(prove, trials_run, tmp_path, caplog):
    def count(arms, **options):
        trials_run.clear()
        prove(arms, **options)
        return len(trials_run)

    first = {"mine": {"credit": Signed(-1.0)}}
    assert count(first) == 2
    assert count(first) == 0
    assert count({"mine": {"credit": Signed(-2.0)}}) == 1 and "settings of mine have changed" in caplog.text
    assert count(first) == 0
    assert count(first, dir=tmp_path / "another") == 1  # the baseline is in the user's cache
    assert count(first, seeds=2) == 2
    assert "seeds were changed" in repr(wb.Proof(tmp_path / "proof"))
    broken = {"mine": {"credit": lambda rollouts: 1 / 0}}
    assert [count(broken), count(broken)] == [1, 1]


def test_stores_start_afresh_and_count_in_the_key(prove, trials_run):
    notes = wb.stores.MemoryStore()

    def write(rollouts):
        if wb.current().step == 0:
            assert not any("Learned" in entry.text for entry in notes)
        notes.add(f"Learned in step {wb.current().step}.")
        return rollouts

    arms = {"writer": {"transforms": [write], "stores": [notes]}}
    assert set(prove(arms, seeds=2).trials()["status"]) == {"done"} and len(notes) == 0
    prove(arms, seeds=2)
    assert len(trials_run) == 4
    notes.add("A hint.")
    prove(arms, seeds=2)
    assert len(trials_run) == 6


def test_an_interrupted_trial_of_a_larger_model_resumes(prove, policy, tmp_path, monkeypatch):
    steps = []
    train_step = wb.Trainer._train_step

    def interrupt_once(trainer, step, record):
        steps.append(step)
        if steps == [1, 2]:
            raise KeyboardInterrupt
        train_step(trainer, step, record)

    options = {"policy": policy, "baseline": {"lr": 1e-2}, "budget": 60}
    arms = {"copy": {"lr": 1e-2}}
    monkeypatch.setattr(wb.Trainer, "_train_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        prove(arms, **options)
    assert "Only 0 of 1 seeds" in wb.Proof(tmp_path / "proof").table()["note"][0]
    resumed = prove(arms, **options)
    assert steps[:3] == [1, 2, 2]

    monkeypatch.setenv("AGENTRL_WB_CACHE", str(tmp_path / "empty cache"))
    assert resumed.curves().equals(prove(arms, **options, dir=tmp_path / "unbroken").curves())


def test_the_grid_is_chosen_on_other_seeds(prove, trials_run):
    grid = {"credit": {"backwards": Signed(-1.0), "forwards": Signed(1.0)}}
    row = prove({"copy": {}}, grid=grid, lr=1e-2, budget=100).table().iloc[0]
    assert row["choice"] == row["baseline_choice"] == "credit=forwards"
    assert [trial.seed == 0 for trial in trials_run] == [False] * 6 + [True]


def test_an_environment_without_an_expert_is_unscaled(prove):
    class Unguided(Doors):
        expert = wb.Env.expert

    assert "Unscaled reward" in prove({"copy": {}}, probes={"doors": Unguided()}).report().read_text()


@pytest.mark.parametrize(
    ("arms", "options", "message"),
    [
        ({}, {}, "arms must map"),
        ({"credit": "gigpo"}, {}, "arms must map"),
        ({"a": {"seed": 1}}, {}, "'a' cannot set seed"),
        ({"a": lambda env: {"eval_tasks": 1}}, {}, "'a' cannot set eval_tasks"),
        ({"a": lambda env: None}, {}, "must give a dict"),
        ({"a": {"credit": "gigop"}}, {}, "Did you mean 'gigpo'"),
        ({"a": {"rewards": iter([])}}, {}, "iterator"),
        ({"a": {}}, {"untill": 3}, "Unknown Trainer keyword"),
        ({"a": {}}, {"probes": ["dealy"]}, "Did you mean 'delay'"),
        ({"a": {}}, {"probes": {"mine": Doors}}, "instance of wb.Env"),
        ({"a": {}}, {"size": "large"}, "only to probes that are given by name"),
        ({"a": {}}, {"seeds": [1, 1]}, "different numbers"),
        ({"a": {}}, {"seeds": 0}, "seeds must be"),
        ({"a": {}}, {"budget": 0}, "budget must be"),
        ({"a": {}}, {"baseline": "b"}, "Unknown baseline"),
        ({"a": {}}, {"policy": "gpt2"}, "must be a wb.Policy"),
        ({"a": {}}, {"executor": "threads"}, "Unknown executor"),
        ({"a": {"lr": 1.0}}, {"grid": {"lr": [0.1]}}, "which the grid chooses"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(prove, tmp_path, arms, options, message):
    with pytest.raises(wb.UsageError, match=message):
        prove(arms, **options)
    assert not (tmp_path / "proof").exists()


def test_names_stay_text(prove):
    name = "<script>$\\frac{$\x1b[2J/../"

    def crash(rollouts):
        raise ValueError("<b>\ud800")

    proof = prove({name: {"credit": crash}}, probes={name: Doors()})
    for html in (proof.report().read_text(), proof._repr_html_()):
        assert "<script>" not in html and "&lt;script&gt;" in html and "&lt;b&gt;\\ud800" in html
    assert "\x1b" not in repr(proof)
    assert proof.plot()._repr_png_().startswith(b"\x89PNG")
    assert proof.table()["arm"].tolist() == [name]


def test_a_saved_proof_opens_without_torch():
    code = "import sys, agentrl_wb as wb; print(wb.Proof(sys.argv[1]).table().to_json())"
    code += "; assert 'torch' not in sys.modules"
    table = json.loads(subprocess.run([sys.executable, "-c", code, SAMPLE], check=True, capture_output=True).stdout)
    assert list(table["verdict"].values()) == ["worse", "failed"]
    assert table["gain"]["0"] == pytest.approx(-0.513, abs=1e-3)


def test_damaged_files_are_named(prove):
    proof = prove({"copy": {}})
    (file,) = (proof.dir / "trials").iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"curve": []}))
    with pytest.raises(wb.FormatError, match=file.name):
        proof.table()


def test_the_command_fails_if_an_arm_does(tmp_path):
    file = tmp_path / "ideas.py"
    file.write_text("def broken(rollouts):\n    return 1 / 0\n")
    command = [
        "prove",
        "--probe",
        "delay",
        "--seeds",
        "1",
        "--budget",
        "10",
        "--processes",
        "1",
        "--dir",
        str(tmp_path),
    ]
    passed = CliRunner().invoke(app, [*command, "--credit", "rloo"], catch_exceptions=False)
    assert passed.exit_code == 0 and str(tmp_path / "report.html") in passed.output
    failed = CliRunner().invoke(app, [*command, "--credit", f"{file}:broken"], catch_exceptions=False)
    assert failed.exit_code == 1 and "ZeroDivisionError" in failed.output


ELSEWHERE = {"probes": ["noise"], "seeds": 2, "budget": 300, "group_size": 4, "progress": False}


@pytest.mark.program
@pytest.mark.parametrize("executor", ["pool", "ray"])
def test_other_processes_give_the_same_numbers_and_survive_a_death(executor, tmp_path, monkeypatch):
    if executor == "ray":
        pytest.importorskip("ray")
    options = {"processes": 2} if executor == "pool" else {"executor": wb.Ray(retries=0)}
    mine = {"mine": {"credit": Signed(-1.0)}}
    fatal = {"fatal": {"credit": lambda rollouts: os._exit(9)}}
    there = wb.prove(fatal | mine, dir=tmp_path / "there", **ELSEWHERE, **options)
    assert by_arm(there)["verdict"].to_dict() == {"fatal": "failed", "mine": "unsure"}

    monkeypatch.setenv("AGENTRL_WB_CACHE", str(tmp_path / "empty cache"))
    assert there.curves().equals(wb.prove(mine, dir=tmp_path / "here", processes=1, **ELSEWHERE).curves())


@pytest.mark.program
def test_ctrl_c_stops_the_workers_of_a_script_without_a_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import signal, time, agentrl_wb as wb\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "arms = {'slow': {'credit': lambda rollouts: time.sleep(600)}}\n"
        f"wb.prove(arms, dir={str(tmp_path)!r}, processes=2, **{ELSEWHERE})\n"
    )
    process = subprocess.Popen([sys.executable, script], stderr=subprocess.PIPE, text=True)
    try:
        deadline = time.monotonic() + 240
        while len(list(tmp_path.glob("trials/[!.]*"))) < 2:
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.2)
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert "KeyboardInterrupt" in errors
    assert len(workers) >= 2 and not any(worker.is_running() for worker in workers)
    assert wb.Proof(tmp_path).trials()["arm"].tolist() == ["grpo", "grpo"]
