"""What a trainer logs and refuses, and how it treats its folder."""

import inspect
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from experiment import Novelty
from helpers import Chat, Guess, defined, tiny

import agentrl_wb as wb


def test_every_step_is_logged(train):
    cost = wb.turn_reward(lambda turn, episode: -1.0, name="cost")
    run = train(Guess(), rewards=[0.1 * cost], eval_tasks=7, eval_every=2).fit(3)
    metrics = run.metrics.set_index("step")
    logged = ["reward/env", "reward/cost", "success", "entropy", "grad_norm", "signal", "tokens", "time"]
    assert metrics.loc[1:, logged].notna().all().all()
    assert metrics["logprob_gap"].dropna().index.tolist() == [1]  # later steps reuse the sampler's activations
    assert metrics["eval/success"].dropna().index.tolist() == [0, 2]
    assert metrics.loc[1:, "reward/cost"].tolist() == pytest.approx((-0.1 * metrics.loc[1:, "turns"]).tolist())
    varied = [len({round(e.reward, 9) for e in group.episodes}) > 1 for group in run.rollouts(3)]
    assert metrics.loc[3, "signal"] == sum(varied) / 2
    assert run.versions["torch"] and run.settings["group_size"] == 4


@pytest.mark.parametrize("steps", [2, 7])
def test_a_run_with_no_signal_says_so_once(train, caplog, steps):
    run = train(wb.envs.Courier(choices=False), sampling=wb.Sampling(max_new_tokens=1)).fit(steps)
    assert caplog.text.count("No learning signal") == 1 and "wb.imitate" in caplog.text
    assert set(run.metrics["signal"]) == set(run.metrics["grad_norm"]) == {0}
    assert "No learning signal" in run.report().read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 1}, "group size of 1.*Use 2 or more"),
        ({"credit": "gpro"}, "Unknown estimator 'gpro'. Did you mean 'grpo'"),
        ({"credit": wb.credit.GRPO}, r"GRPO\(\)"),
        ({"rewards": [len]}, "is not a reward"),
        ({"losses": ["ppo"]}, "list of terms"),
        ({"lr": "fast"}, "lr must be"),
        ({"tasks": []}, "at least one wb.Task"),
        ({"tasks_per_step": 0}, "tasks_per_step"),
        ({"if_exists": "append"}, "Unknown if_exists"),
        ({"policy": wb.Random()}, "Only a wb.Policy"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(train, tmp_path, options, message):
    with pytest.raises(wb.UsageError, match=message):
        train(**options)
    assert not (tmp_path / "run").exists()


def test_one_long_prompt_among_the_users_tasks_is_found_at_once(train):
    class Reader(Chat):
        def reset(self, task):
            return wb.Step(task.data)

    tasks = [wb.Task(index, data="word " * (2000 if index == 37 else 3)) for index in range(50)]
    with pytest.raises(wb.UsageError, match="task 37 is too long"):
        train(Reader(), tasks=tasks)


def test_a_long_prompt_is_found_among_many_tasks_whose_other_fields_are_longer(train):
    rows = [{"question": "Why?", "solution": "because " * 2000}] * 20_000
    rows[-1] = {"question": "word " * 2000, "solution": ""}
    with pytest.raises(wb.UsageError, match="task '19999' is too long"):
        train(wb.ToolEnv([], prompt="{question}"), tasks=wb.load_tasks([row | {"answer": "1"} for row in rows]))


REWARD = (
    "SIZE = {}\ndef helper(): return {}\n@wb.episode_reward\ndef thing(episode):{}\n    return SIZE * helper() + {}"
)


@pytest.mark.parametrize("edit", [(2, 1, "", 0), (1, 2, "", 0), (1, 1, "", 0.5)])
def test_other_reward_code_is_refused(train, edit):
    train(rewards=[defined(REWARD.format(1, 1, "", 0))]).fit(1)
    assert train(rewards=[defined(REWARD.format(1, 1, "  # a comment\n", 0))]).fit(2).step == 2
    with pytest.raises(wb.UsageError, match=r"rewards\.0\.function: was 'thing, code"):
        train(rewards=[defined(REWARD.format(*edit))])


def test_other_environment_code_is_refused_and_play_is_not(train):
    source = "class thing(Guess):\n    def step(self, action):\n        return wb.Step('{}', done=True)"
    train(defined(source.format("a"))()).fit(1)
    played = defined(source.format("a"))()
    played.reset(wb.Task())
    assert train(played).fit(2).step == 2
    with pytest.raises(wb.UsageError, match=r"env\.code"):
        train(defined(source.format("b"))())
    played.max_turns = 9
    with pytest.raises(wb.UsageError, match="max_turns: was 3, now 9"):
        train(played)


def test_a_mistake_found_in_the_first_step_can_be_fixed_in_place(train):
    with pytest.raises(wb.UsageError, match="must give a number"):
        train(rewards=[wb.episode_reward(lambda episode: "1")]).fit(1)
    assert train(rewards=[wb.episode_reward(lambda episode: 1)]).fit(1).step == 1


def test_if_exists(train, tmp_path):
    first = train(lr=0.01)
    first.fit(2)
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(wb.UsageError, match=r"lr: was 0.01, now 0.02\n.*overwrite"):
        train(lr=0.02)
    assert train(lr=0.02, if_exists="continue").fit(3).metrics["lr"].tolist() == [0.01, 0.01, 0.02]
    assert json.loads((tmp_path / "run/run.json").read_text())["changes"][0]["after_step"] == 2
    with pytest.raises(wb.UsageError, match="other settings"):
        first.fit(4)
    with pytest.raises(wb.UsageError, match="other weights"):
        train(policy=wb.Policy(tiny("llama"), lora_rank=2), if_exists="continue")
    assert train(lr=0.03, if_exists="overwrite").fit(1).metrics["lr"].tolist() == [0.03]
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


def test_a_folder_that_is_not_a_run_is_never_cleared(train, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(wb.UsageError, match="is not a run"):
        train(dir=tmp_path, if_exists="overwrite")
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoints"]
    with pytest.raises(wb.UsageError, match="holds no run"):
        wb.Run(tmp_path)


def test_a_run_without_checkpoints_is_read_and_never_cleared(train):
    run = train().fit(2)
    version = run.policy().version
    shutil.rmtree(run.dir / "checkpoints")
    with pytest.raises(wb.UsageError, match="lost its checkpoints"):
        train()
    assert (run.metrics["step"].tolist(), run.policy().version) == ([1, 2], version)


def test_an_edit_between_fits_is_reported_and_recorded(train, caplog):
    trainer = train(env := Guess())
    trainer.fit(1)
    env.max_turns = 1
    assert trainer.fit(2).settings["env"]["max_turns"] == 1 and "max_turns: was 3, now 1" in caplog.text
    assert train(env).policy.version == trainer.policy.version


def test_assigning_any_setting_is_refused_and_changes_nothing(train, policy, caplog):
    trainer = train(lr=0.01)
    for name in inspect.signature(wb.Trainer).parameters:
        with pytest.raises(wb.UsageError, match=f'{name}= and if_exists="continue"'):
            setattr(trainer, name, object())
    with pytest.raises(wb.UsageError, match="policy is fixed"):
        trainer.policy = policy
    trainer.learning_rate = 0.5
    assert "no setting 'learning_rate'" in caplog.text
    assert trainer.fit(1).metrics["lr"].tolist() == [0.01]


def test_a_subclass_may_keep_its_arguments_and_attributes(policy, tmp_path, caplog):
    class Mine(wb.Trainer):
        def __init__(self, env, lr):
            self.group_size = 2
            super().__init__(policy, env, lr=lr, group_size=self.group_size, eval_tasks=0, dir=tmp_path)
            self.env, self.lr, self.note = env, lr, "mine"

    assert Mine(Guess(), 0.01).fit(1).step == 1 and "no setting" not in caplog.text


def test_a_fit_with_nothing_to_do_says_so(train, policy, tmp_path, caplog):
    trainer = train()
    trainer.fit(2)
    assert "already" not in caplog.text
    assert trainer.fit(2).step == 2 and "already at step 2, so there is nothing left" in caplog.text
    assert list(trainer.steps(1)) == [] and "already at step 2, past until=1" in caplog.text
    shown = wb.rollout(wb.Expert(), wb.envs.Courier(), 2, 1)
    for _ in range(2):
        wb.imitate(policy, shown, dir=tmp_path / "warm")
    assert caplog.text.count("warm is already at step 1") == 1


@pytest.mark.parametrize(
    ("keyword", "base", "name", "hook"),
    [
        ("credit", wb.credit.GRPO, "for_polcy", "for_policy"),
        ("credit", wb.credit.GRPO, "metric", "metrics"),
        ("curriculum", wb.Curriculum, "observes", "observe"),
        ("agent", wb.Agent, "lookback", "look_back"),
        ("env", Guess, "check_set_up", "check_setup"),
        ("losses", wb.losses.Clipped, "parameter", "parameters"),
        ("losses", wb.losses.Clipped, "statedict", "state_dict"),
    ],
)
def test_a_misspelled_hook_is_named(train, caplog, keyword, base, name, hook):
    part = type("Mine", (base,), {name: lambda self: None, "helper": lambda self: None})()
    train(**{keyword: part})
    assert caplog.messages == [f"The trainer never calls Mine.{name}(). Did you mean {hook}()?"]


def test_a_transform_cannot_change_the_record(train):
    def zero(rollouts):
        for turn in (turn for episode in rollouts.episodes for turn in episode.turns):
            turn.rewards.clear()
        return rollouts

    run = train(Guess(), transforms=[zero], rewards=[wb.episode_reward(lambda e: 5, name="five")]).fit(1)
    assert run.metrics["reward/five"][0] == run.rollouts().episodes[0].turns[-1].rewards["five"] == 5


def test_a_reward_with_no_score_is_named_and_cannot_hide_failures(train, caplog):
    @wb.episode_reward
    def forgetful(episode):
        if episode.success:
            return 1

    row = train(Guess(), rewards=[forgetful], eval_tasks=7).fit(1).metrics.iloc[0]
    assert row["eval/n"] == 7 and row["eval/success"] < 1 and "'forgetful' gave no number" in caplog.text


def test_task_data_can_be_arrays_and_pandas_rows(train):
    tasks = [wb.Task(data=pd.Series({"answer": "007", "grid": np.arange(size)})) for size in (2, 3)]
    data = train(Guess(), tasks=tasks[:1], eval_tasks=tasks[1:]).fit(1).rollouts()[0].task.data
    assert (data["answer"], data["grid"].tolist()) == ("007", [0, 1])


def test_a_second_trainer_is_refused(train):
    def intrude(rollouts):
        with pytest.raises(wb.UsageError, match="Another trainer"):
            train(if_exists="overwrite")
        return rollouts

    assert train(transforms=[intrude]).fit(1).step == 1


def test_a_later_stage_starts_from_the_runs_policy(train, tmp_path):
    trained = train().fit(2).policy()
    assert (
        train(policy=trained, dir=tmp_path / "next").fit(1).rollouts().episodes[0].calls[0].version == trained.version
    )


def test_evaluation_is_scored_but_leaves_no_trace_in_a_reward(train):
    novelty = Novelty()
    run = train(Guess(), rewards=[wb.episode_reward(novelty)], env_weight=0, eval_tasks=5, eval_every=1).fit(1)
    assert sum(novelty.seen.values()) == 8 and (run.metrics["eval/reward"] > 0).all()


def test_overlap_of_training_and_evaluation_is_reported(train, caplog):
    tasks = [wb.Task(seed=seed) for seed in range(4)]
    train(tasks=tasks, eval_tasks=tasks[:3])
    assert "3 of the 3 evaluation tasks are training tasks" in caplog.text


def test_model_text_stays_text_in_the_report(train):
    markup = "<script>alert(1)</script><think>"
    named = wb.episode_reward(lambda episode: 1, name=f"{markup}$x^$")
    page = (
        train(Chat(answer=markup), rewards=[named], sampling=wb.Sampling(max_new_tokens=1)).fit(1).report().read_text()
    )
    assert "<script" not in page and "&lt;script&gt;alert(1)&lt;/script&gt;&lt;think&gt;" in page


def test_a_run_is_read_without_torch(train):
    code = (
        "import sys, agentrl_wb as wb, agentrl_wb.cli\n"
        "run = wb.Run(sys.argv[1]); run.metrics; run.report(); run.rollouts().advantages(wb.credit.GRPO())\n"
        "print({'torch', 'transformers', 'peft', 'trl'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, train().fit(1).dir], text=True) == "set()\n"
