"""Ctrl-C comes out as Ctrl-C, whatever a library or the user's code makes of it."""

import shutil
import signal
import threading
from contextlib import suppress

import pytest
from helpers import Guess, tiny

import agentrl_wb as wb
from agentrl_wb.core.util.interrupts import interruptible


@pytest.fixture(autouse=True)
def default_handler():
    """A process that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def swallow_ctrl_c():
    with suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def disguise_ctrl_c(*args, **kwargs):
    """What torch does while it builds a tensor from a file."""
    swallow_ctrl_c()
    raise ValueError("could not determine the shape of object type 'torch.storage.UntypedStorage'")


def wrap_ctrl_c(*args, **kwargs):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt as interrupt:
        raise OSError("the read failed") from interrupt


@pytest.fixture(scope="module")
def run(policy, tmp_path_factory):
    return trainer(policy, tmp_path_factory.mktemp("run")).fit(1, progress=False)


def trainer(policy, folder, **options):
    return wb.Trainer(policy, Guess(), tasks_per_step=1, group_size=2, eval_tasks=0, dir=folder, **options)


def read_parquet(run, policy, folder):
    (folder / "tasks.parquet").write_bytes(b"PAR1")
    wb.load_tasks(folder / "tasks.parquet")


READERS = {
    "checkpoint": ("agentrl_wb.train.checkpoints.load_file", lambda run, policy, folder: trainer(policy, run.dir)),
    "adapter": ("agentrl_wb.models.weights.adapters.load_file", lambda run, policy, folder: run.policy()),
    "adapter's config": ("peft.PeftConfig.from_pretrained", lambda run, policy, folder: run.policy()),
    "export": (
        "agentrl_wb.models.weights.adapters.load_file",
        lambda run, policy, folder: run.export(folder / "out", merge=False),
    ),
    "model": (
        "transformers.AutoModelForCausalLM.from_pretrained",
        lambda run, policy, folder: wb.Policy(shutil.copytree(tiny("llama"), folder / "model")),
    ),
    "chat template": (
        "transformers.PreTrainedTokenizerBase.apply_chat_template",
        lambda run, policy, folder: wb.rollout(policy, wb.envs.Courier(7), 1, 1, seed=99),
    ),
    "rollouts": ("agentrl_wb.core.storage.parse_group", lambda run, policy, folder: run.rollouts()),
    "store": ("sqlite3.connect", lambda run, policy, folder: wb.stores.MemoryStore(folder / "notes.sqlite")),
    "parquet": ("pyarrow.parquet.ParquetFile", read_parquet),
}


@pytest.mark.parametrize("library", [disguise_ctrl_c, wrap_ctrl_c])
@pytest.mark.parametrize("name", READERS)
def test_no_reader_reports_ctrl_c_as_an_error(name, library, run, policy, tmp_path, monkeypatch):
    target, read = READERS[name]
    if name == "parquet":
        pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(target, library)
    with pytest.raises(KeyboardInterrupt):
        read(run, policy, tmp_path)


def test_ctrl_c_in_an_environment_or_a_tool_is_no_failed_episode():
    class Reading(Guess):
        step = disguise_ctrl_c

    def look_up(word: str) -> str:
        """Look up a word."""
        disguise_ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        wb.rollout(wb.Random(), Reading(), 1, 1)
    calls_tool = wb.Scripted(lambda *_: '<tool_call>{"name": "look_up", "arguments": {"word": "a"}}</tool_call>')
    with pytest.raises(KeyboardInterrupt):
        wb.rollout(
            calls_tool, wb.ToolEnv([look_up], prompt="{question}"), [wb.Task(data={"question": "?", "answer": "a"})], 1
        )


def test_a_step_that_swallowed_ctrl_c_is_not_committed(policy, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        trainer(policy, tmp_path, transforms=[lambda batch: swallow_ctrl_c() or batch]).fit(2, progress=False)
    assert wb.Run(tmp_path).step == 0


def test_ctrl_c_in_a_tracker_stops_the_run_and_is_no_failure(policy, tmp_path, caplog):
    class Interrupted(wb.trackers.Tracker):
        log = disguise_ctrl_c

    with pytest.raises(KeyboardInterrupt):
        trainer(policy, tmp_path, trackers=[Interrupted()]).fit(3, progress=False)
    assert wb.Run(tmp_path).step == 1 and "failed" not in caplog.text


def test_a_real_error_after_an_earlier_ctrl_c_is_still_reported():
    with pytest.raises(ValueError, match="damaged"):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            with interruptible():
                raise ValueError("damaged")  # noqa: B904


def test_the_programs_own_handler_still_decides():
    pressed = []
    signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    with interruptible():
        signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert pressed == [True]


def test_reading_works_off_the_main_thread(run):
    loaded = []
    thread = threading.Thread(target=lambda: loaded.append(run.rollouts()))
    thread.start()
    thread.join()
    assert loaded == [run.rollouts()]
