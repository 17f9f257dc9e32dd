"""One run, two runs, and one task across a run's checkpoints."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from random_rollouts import random_rollouts
from saved_runs import doors, page, table, with_task, write_run

import agentrl_wb as wb
from agentrl_wb import views
from agentrl_wb.core.pages.markup import to_html
from agentrl_wb.run_folder.fingerprint import describe
from agentrl_wb.train.batch import comparable
from agentrl_wb.views.side_by_side import Side, side_by_side

FORMATS = Path(__file__).parent.parent / "formats"


def mean_text(values):
    return f"{fmean(values):.4g}" if values else ""


@pytest.mark.parametrize("seed", range(6))
def test_the_numbers_are_those_of_the_saved_episodes_and_the_metrics(tmp_path, seed):
    estimator = [wb.credit.GRPO(), wb.credit.GiGPO(gamma=0.5), wb.credit.ReinforcePP()][seed % 3]
    runs = []
    for place, name in enumerate("ab"):
        steps = {step: {"train": random_rollouts(100 * seed + 10 * place + step)} for step in (1, 2, 3)}
        runs.append(wb.Run(write_run(tmp_path / name, steps, credit=describe(estimator))))
    rollouts = runs[0].rollouts(2)

    view = views.run(runs[0]).set(step=2)
    listed = [row for first in range(0, len(rollouts.episodes), 8) for row in table(view.set(page=first // 8), "no.")]
    assert [row[4:6] for row in listed] == [
        [f"{episode.reward:.4g}" if episode.valid else "", str(len(episode.turns))] for episode in rollouts.episodes
    ]
    assert f"mean return {runs[0].metrics['reward'][1]:.4g}" in page(view)
    shown = [
        [by_turn for by_turn, episode in zip(values, group.episodes, strict=True) if episode.valid]
        for values, group in zip(view._viewer.credit.by_turn, rollouts, strict=True)
    ]
    assert [group for group in shown if len(group) > 1] == comparable(rollouts).advantages(estimator)

    def valid(run, step, task):
        return [episode for episode in run.rollouts(step).episodes if episode.task.id == task and episode.valid]

    rows = table(views.run(runs).set(step=2), "task")
    assert sorted(row[0] for row in rows) == [group.task.id for group in rollouts]
    for row in rows:
        assert row[2:5:2] == [mean_text([episode.reward for episode in valid(run, 2, row[0])]) for run in runs]

    history = table(views.checkpoints(runs[0], "task-1"), "step")
    for step, row in zip((1, 2, 3), history, strict=True):
        episodes = valid(runs[0], step, "task-1")
        assert row[2] == mean_text([episode.reward for episode in episodes])
        assert row[3] == mean_text([len(episode.turns) for episode in episodes])


@pytest.mark.parametrize("credit", [wb.credit.GiGPO(gamma=0.8), wb.credit.AReW(base=wb.credit.RLOO())])
def test_the_advantages_are_those_that_the_trainer_used(train, monkeypatch, credit):
    trainer = train(
        wb.probes.Noise(), wb.pocket(), credit=credit, rewards=[0.05 * wb.rewards.step_cost()], eval_tasks=2
    )
    used = []
    monkeypatch.setattr(trainer._learners, "update", lambda rollouts, advantages, *rest: used.append(advantages) or {})
    view = views.run(trainer.fit(2, progress=False))
    assert [view.set(step=step)._viewer.credit.by_token for step in (1, 2)] == used
    held_out = page(view.set(kind="held out"))
    assert 'title="logprob' in held_out
    assert "with all rewards" in held_out and "count only the environment" in held_out and "no advantages" in held_out


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"transforms": ["halve, code 0123456789ab"]}, "saved before the run&#39;s transforms"),
        ({"credit": describe(wb.credit.GAE())}, "needs more than its settings"),
        ({"credit": describe(wb.credit.GRPO()) | {"code": "digest 0123456789ab"}}, "needs more than its settings"),
        ({"credit": describe(wb.credit.CWGRPO(judge=lambda turn, episode: 1))}, "needs more than its settings"),
    ],
)
def test_advantages_that_cannot_be_known_are_not_shown(tmp_path, settings, reason):
    html = page(views.run(write_run(tmp_path, {1: {"train": doors(2, [0], size=2)}}, **settings)))
    assert reason in html and "advantage -" not in html


def test_advantages_follow_the_log_of_changes_and_the_metrics(tmp_path):
    write_run(tmp_path, {1: {"train": doors(2, [0], size=2)}})
    write_run(tmp_path, {2: {"train": doors(2, [0], size=2)}}, credit=describe(wb.credit.RLOO()))
    view = views.run(tmp_path)
    assert "RLOO gives every turn the advantage -1.00" in page(view)
    assert "were changed after this step" in page(view.set(step=1))
    metrics = tmp_path / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"step": 2,', '"step": 2, "signal": 1.0,'))
    assert "does not give the metrics" in page(views.run(tmp_path))


def test_released_controls_work_and_what_is_open_stays_open(tmp_path):
    steps = {step: {"train": doors(5, [3, 17], size=4), "eval": doors(9)} for step in (1, 2, 3, 4)}
    view = views.run(write_run(tmp_path, steps, keep=2)).set(step=1, page=1)
    assert "Step 3, training" in page(view) and "episodes of step 1 were not kept" in page(view)
    assert view._controls["step"].stops == [3, 4] and table(view, "no.")[0][0] == "8"
    view.set(episode=17, turn=2)
    for move in ({"colour": "entropy"}, {"step": 4}, {"show": "failed"}, {"step": 3}, {"show": "all"}):
        assert (view.set(**move)["episode"], view["turn"]) == (17, 2)
    assert view["page"] == 2
    assert [row[0] for row in table(view.set(kind="held out", page=2), "no.")] == ["8"] and view["page"] == 1
    assert view.set(show="failed")["episode"] is None and view.set(kind="training")["episode"] == 3
    with pytest.raises(wb.UsageError, match="page"):
        view.set(step=4, page=3)
    assert (view["step"], view["episode"]) == (3, 3)


def test_views_keep_up_with_a_run_in_training(tmp_path):
    first, second = (write_run(tmp_path / name, {}) for name in "ab")
    opened = [views.run(first), views.run([first, second]), views.checkpoints(first)]
    assert all("a has saved no episodes" in page(view) for view in opened)
    for step in (1, 2, 3):
        for folder in (first, second):
            write_run(folder, {step: {"train": doors(2, [step], size=2)}}, keep=2)
        assert f"Step {step}, training" in page(opened[0].set(step=step))
        assert f"Step {step}, training" in page(opened[1].set(step=step))
        assert f"steps {max(step - 1, 1)} and {step}" in page(opened[2].set(after=step))


def test_a_run_with_parts_missing_shows_the_rest(tmp_path):
    steps = {step: {"train": doors(3, [0], size=2)} for step in (1, 2, 3)}
    folder, other = (write_run(tmp_path / name, steps) for name in "ab")
    damaged = folder / "episodes/train-000003.jsonl"
    damaged.write_bytes(damaged.read_bytes()[:-20])
    (folder / "episodes/train-000002.jsonl").write_bytes(b"\xff\x00")
    for view in (views.run(folder), views.run([folder, other]), views.checkpoints(folder, "house-2")):
        assert "train-000003.jsonl, line 4, is damaged" in page(view) and str(tmp_path) not in page(view)
        assert "house-1" in page(view)
    assert "train-000002.jsonl, line 1" in page(views.run(folder).set(step=2))
    assert "train-000002.jsonl, line 1" in page(views.run([folder, other]).set(step=2))
    report = wb.Run(folder).report().read_text()
    assert "line 4, is damaged" in report and "line 1, is damaged" in report and str(tmp_path) not in report

    shutil.rmtree(other / "episodes")
    assert "The episodes of b were not kept" in page(views.run(other))
    (folder / "metrics.jsonl").unlink()
    assert "Curves are left out" in page(views.run(folder)) and "house-0" in page(views.run(folder))
    imitation = write_run(tmp_path / "c", {1: {}}, demonstrations=[])
    for view in (views.run(imitation), views.run([folder, imitation]), views.checkpoints(imitation)):
        assert "c learned by imitation" in page(view)


def test_a_large_step_is_read_as_far_as_it_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl_wb.views.run_pages.browser.QUICK_TURNS", 30)
    monkeypatch.setattr("agentrl_wb.views.run_pages.task_table.QUICK_TURNS", 30)
    folder = write_run(tmp_path / "a", {1: {"train": doors(10, [38], size=4)}})
    assert "only the first 1 of its 10 groups" in page(views.run(folder))
    for move, opened in (({"show": "failed"}, 38), ({"episode": 30}, 30), ({"page": 4}, 32)):
        view = views.run(folder).set(**move)
        assert view["episode"] == opened and "40 episodes: 39 succeeded" in page(view) and "GRPO" in page(view)
    view = views.run([folder, write_run(tmp_path / "b", {1: {"train": doors(10, size=4)}})])
    assert "Only those that are listed have been read" in page(view)
    assert view.set(show="outcome differs")["task"] == "house-9"
    assert table(view, "task") == [["house-9", "3 of 4 succeeded", "0.75", "4 of 4 succeeded", "1", ""]]
    assert "They never part" in page(view) and "They part at turn 1" in page(view.set(episode=2))


def test_other_inputs_are_refused_with_the_way_to_show_them(tmp_path):
    folder = write_run(tmp_path / "a", {1: {"train": doors(1, size=2)}})
    refusals = [
        (doors(1), "wb.views.episode"),
        ([doors(1), doors(1)], "wb.views.episode"),
        (wb.Study(FORMATS / "study-v1"), "gae 0.5"),
        (None, "Expected a wb.Run"),
        ([], "not 0"),
        ([folder] * 3, "not 3"),
        ([folder, wb.Run(folder)], "wb.views.checkpoints"),
        (tmp_path, "holds no run"),
        (folder / "run.json", "holds no run"),
    ]
    for source, advice in refusals:
        with pytest.raises(wb.UsageError, match=advice):
            views.run(source)
    with pytest.raises(wb.UsageError, match="nearest ids are 'house-0'"):
        views.checkpoints(folder, "hose-0")


def test_two_runs_show_where_they_differ(tmp_path):
    env = {"class": "Doors", "code": "digest 000000000001", "size": 3, "token": "hunter2"}
    first = write_run(tmp_path / "slow/run", {1: {"eval": doors(20, [4, 15])}, 2: {}}, env=env, lr=0.1)
    env = env | {"code": "digest 000000000002", "token": "hunter3"}
    second = write_run(tmp_path / "fast/run", {1: {"eval": doors(19, [4, 12])}}, env=env, lr=0.1)
    write_run(second, {2: {"eval": doors(19)}}, env=env, lr=0.5)
    view = views.run([first, second])
    assert table(view, "setting") == [
        ["env.token", "differs (not shown)", "differs (not shown)"],
        ["env", "its code or files differ", "its code or files differ"],
        ["lr", "0.1", "0.5"],
    ]
    assert table(view, "task")[:2] == [
        ["house-12", "success", "1", "failure", "0", "turn 1"],
        ["house-15", "failure", "0", "success", "1", "turn 1"],
    ]
    html = page(view)
    assert "slow/run and fast/run" in html and "After step 1: lr: was 0.1, now 0.5" in html
    assert "19 tasks in common, without 1" in html and "they are level on 17" in html and "They part at turn 1" in html
    assert "hunter" not in html and "digest" not in html and "may not be the same problem" in html
    assert "Steps 1 and 2" in page(view.set(step=2, task="house-4")) and view.set(step=1)["task"] == "house-4"
    assert "&lt;b&gt;旧 and new" in page(views.run({"<b>旧": first, "new": second}))


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({"seed": 9}, {}, "no task in common"),
        ({"data": {"answer": 4}}, {}, "no task in common"),
        ({}, {"env": {"class": "Shop"}}, "different environments, Doors and Shop"),
    ],
)
def test_tasks_that_only_share_an_id_are_not_paired(tmp_path, changes, settings, words):
    first = write_run(tmp_path / "a", {0: {"eval": doors(2)}})
    second = write_run(tmp_path / "b", {0: {"eval": with_task(doors(2), **changes)}}, **settings)
    html = page(views.run([first, second]))
    assert words in html and "Settings that differ" in html and "house-0" not in html


def test_a_task_across_checkpoints(tmp_path):
    failures = {0: [5, 7], 2: [5, 7], 4: [7]}
    steps = {step: {"eval": doors(10, failures[step])} if step in failures else {} for step in range(5)}
    for step in (1, 3):
        steps[step]["train"] = with_task(doors(1, range(3 - step), size=2), id="hut")
    view = views.checkpoints(write_run(tmp_path, steps))
    assert (view["task"], view["before"], view["after"]) == ("house-5", 0, 4)
    assert table(view, "step") == [
        ["0", "failure", "0", "3", ""],
        ["2", "failure", "0", "3", "never"],
        ["4", "success", "1", "3", "turn 1"],
    ]
    assert "They part at turn 1" in page(view) and "They never part" in page(view.set(after=2))
    assert "no episode here at step 1" in page(view.set(before=1, after=4))
    training = views.checkpoints(tmp_path, "hut")
    assert [row[:2] for row in table(training, "step")] == [["1", "0 of 2 succeeded"], ["3", "2 of 2 succeeded"]]


def test_long_episodes_side_by_side_hold_every_turn_once():
    first, second = (
        wb.Episode(turns=[wb.Turn(index, f"room {index}.", action="go") for index in range(count)])
        for count in (170, 60)
    )
    second.error = "ValueError: <oops>"
    html = to_html(side_by_side(Side("a", first), Side("b", second)), budget=10**7)
    assert [html.count(f"room {index}.") for index in range(170)] == [2] * 60 + [1] * 110
    assert "They part at turn 60: only one of them goes on" in html and html.count("&lt;oops&gt;") == 1


def test_curves_can_be_left_out_and_long_ids_are_told_apart(tmp_path):
    rollouts = doors(2, size=2)
    for group, name in zip(rollouts, ("mug", "pen"), strict=True):
        with_task(wb.Rollouts([group]), id=f"valid_unseen/look_at_obj_in_light-{name}")
    view = views.run([write_run(tmp_path / name, {1: {"train": rollouts}}) for name in "ab"])
    assert "<img" in view.html() and "<img" not in view.set(curves="none").html()
    assert [row[0] for row in table(view, "task")] == ["…mug", "…pen"]


def test_runs_of_every_format_open():
    folders = [file.parent for file in sorted(FORMATS.glob("run*/**/run.json"))]
    for folder, other in zip(folders, [*folders[1:], folders[0]], strict=True):
        last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["step"]
        assert f"{last} step" in page(views.run(folder)) and folder.name in page(views.checkpoints(folder))
        assert table(views.run([folder, other]), "setting")
    assert views.run(FORMATS / "run-v1")._viewer.credit.label == "GRPO"
