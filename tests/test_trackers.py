"""Each tracker gets the metrics, as its own package reads them back. None can stop a run."""

import json
import os
import subprocess
import sys
import time

import pandas as pd
import pytest
from helpers import without_time

import agentrl_wb as wb


def column(run, name):
    return pytest.approx(run.metrics.set_index("step")[name].dropna().to_dict(), rel=1e-6)


def test_tensorboard_gets_the_whole_run_once_although_it_joins_late(train):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(eval_tasks=2, eval_every=2).fit(1, progress=False)
    for until in (2, 4):
        run = train(eval_tasks=2, eval_every=2, trackers=["tensorboard"]).fit(until, progress=False)
    events = reader.EventAccumulator(str(run.dir / "tracker-logs/tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(run.metrics) - {"step"} and len(events.Scalars("entropy")) == 4
    for name in ("entropy", "eval/success"):
        assert {event.step: event.value for event in events.Scalars(name)} == column(run, name)


def tracked(policy, tmp_path, tracker, then=""):
    """Two fits in a new process, since these packages start threads and read their settings once."""
    script = f"""
import agentrl_wb as wb
options = {{"tasks_per_step": 1, "eval_tasks": 0, "dir": "run", "trackers": [{tracker}]}}
for until in (1, 3):
    wb.Trainer(wb.Policy({policy.name!r}), wb.envs.Courier(), **options).fit(until)
{then}
"""
    local = {"TRACKIO_DIR": str(tmp_path / "trackio"), "HF_HUB_OFFLINE": "1", "WANDB_ERROR_REPORTING": "false"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | local, capture_output=True)
    assert done.returncode == 0 and b"The tracker" not in done.stderr, done.stderr.decode()
    return wb.Run(tmp_path / "run"), done.stdout.splitlines()[-1:]


@pytest.mark.program
def test_wandb_gets_the_metrics_offline(policy, tmp_path):
    records = pytest.importorskip("wandb.proto.wandb_internal_pb2")
    run, _ = tracked(policy, tmp_path, "wb.trackers.WandB(mode='offline')")
    files, rows = list(run.dir.glob("tracker-logs/wandb/wandb/offline-run-*/*.wandb")), []
    for file in files:
        for record in map(records.Record.FromString, leveldb_records(file.read_bytes())):
            rows.append({"/".join(i.nested_key) or i.key: json.loads(i.value_json) for i in record.history.item})
    assert {row["_step"]: row["entropy"] for row in rows if row} == column(run, "entropy")
    assert len({file.name for file in files}) == 1  # both fits are one run


def leveldb_records(data):
    """W&B's log has a 7-byte header, and then LevelDB's chunks in blocks of 32 KiB."""
    place, record = 7, b""
    while place + 7 <= len(data):
        place += left if (left := -place % 32768) < 7 else 0
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record, place = record + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield record
            record = b""


@pytest.mark.program
def test_trackio_gets_the_metrics(policy, tmp_path):
    pytest.importorskip("trackio")
    read = """
import json
from trackio.sqlite_storage import SQLiteStorage
(name,) = SQLiteStorage.get_runs("agentrl_wb")
print(json.dumps(SQLiteStorage.get_logs("agentrl_wb", name)))
"""
    run, (printed,) = tracked(policy, tmp_path, "'trackio'", read)
    rows = json.loads(printed)
    assert len(rows) == 3 and {row["step"]: row["entropy"] for row in rows} == column(run, "entropy")
    assert {row["step"]: row["seconds"] for row in rows} == column(run, "time")


@pytest.mark.parametrize("where", ["start", "log", "finish"])
@pytest.mark.parametrize("trouble", [lambda: 1 / 0, lambda: time.sleep(60), sys.exit], ids=["raises", "hangs", "exits"])
def test_a_failing_tracker_changes_nothing(where, trouble, train, tmp_path, monkeypatch, caplog):
    class Working(wb.trackers.Tracker):
        def log(self, step, metrics):
            heard.append(step)
            metrics.clear()

    monkeypatch.setattr("agentrl_wb.train.tracking._PATIENCE", 0.5)
    heard, broken = [], type("Broken", (Working,), {"log": lambda *args: None, where: lambda *args: trouble()})
    run = train(trackers=[broken(), Working()]).fit(2, progress=False)
    assert heard == [1, 2] and caplog.text.count("The tracker Broken failed") == 1
    pd.testing.assert_frame_equal(without_time(run), without_time(train(dir=tmp_path / "b").fit(2, progress=False)))


def test_a_wrong_or_missing_tracker_is_refused_at_once(train, monkeypatch):
    with pytest.raises(wb.UsageError, match="Did you mean 'wandb'"):
        train(trackers=["wand"])
    monkeypatch.setitem(sys.modules, "trackio", None)
    with pytest.raises(wb.UsageError, match=r'pip install "\.\[trackio\]"'):
        train(trackers=["trackio"])
