"""Progress and interrupts in a real Jupyter kernel, and in a script."""

import signal
import subprocess
import sys

import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.program

SET_UP = """
import time
import agentrl_wb as wb

class Slow(wb.envs.Courier):
    def step(self, action):
        time.sleep(0.05)
        return super().step(action)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    manager, client = start_new_kernel(cwd=tmp_path_factory.mktemp("kernel"))
    try:
        client.execute_interactive(SET_UP, timeout=120)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run_cell(kernel, code, interrupt_at=None):
    """The messages with a cell's output. The cell is interrupted once it displays the text `interrupt_at`."""
    manager, client = kernel
    messages = []

    def receive(message):
        nonlocal interrupt_at
        if message["msg_type"] in ("display_data", "update_display_data", "stream", "error"):
            messages.append(message)
        if interrupt_at and interrupt_at in message["content"].get("data", {}).get("text/plain", ""):
            interrupt_at = None
            manager.interrupt_kernel()

    client.execute_interactive(code, output_hook=receive, timeout=300)
    return messages


def contents(messages, *kinds):
    return [message["content"] for message in messages if message["msg_type"] in kinds]


def texts_of_the_one_display(messages):
    assert len(contents(messages, "display_data")) == 1
    displays = contents(messages, "display_data", "update_display_data")
    assert not any("widget" in kind for display in displays for kind in display["data"])
    return [display["data"]["text/plain"] for display in displays]


def test_training_stops_with_two_lines_and_the_cell_resumes(kernel):
    run_cell(kernel, "policy = wb.pocket()\nuntil = 1000")
    cell = "run = wb.Trainer(policy, Slow(), tasks_per_step=1, group_size=2, eval_tasks=0, dir='run').fit(until)"
    messages = run_cell(kernel, cell, interrupt_at=" left")
    (error,) = contents(messages, "error")
    where, advice = error["traceback"]
    assert error["ename"] == "KeyboardInterrupt" and advice == "Run the cell again to resume."
    caption = texts_of_the_one_display(messages)[-1]
    assert "stopped after" in caption and "left" not in caption
    step = int(caption.split()[1])
    assert f"after step {step} of 1000" in where

    run_cell(kernel, f"until = {step + 1}")
    texts = texts_of_the_one_display(run_cell(kernel, cell))
    assert texts[0].startswith(f"Step {step} of") and texts[-1].startswith(f"Step {step + 1} of")


def test_evaluate_updates_one_line_and_stops_with_two(kernel):
    messages = run_cell(kernel, "wb.evaluate(wb.Random(), Slow(), 200)", interrupt_at="turns")
    assert "stopped after" in texts_of_the_one_display(messages)[-1]
    (error,) = contents(messages, "error")
    where, advice = error["traceback"]
    assert "evaluate stopped at" in where and "does not resume" in advice
    assert run_cell(kernel, "_ = wb.evaluate(wb.Random(), wb.envs.Courier(), 2)") == []


def test_an_interrupt_stops_the_cells_that_wait(kernel):
    manager, client = kernel
    client.execute("wb.rollout(wb.Random(), Slow(), 200)")
    waiting = client.execute("print('too far')")
    while client.get_iopub_msg(timeout=120)["msg_type"] != "display_data":
        pass
    manager.interrupt_kernel()
    replies = [client.get_shell_msg(timeout=120) for _ in range(2)]
    assert [reply["content"]["status"] for reply in replies] == ["error", "aborted"]
    assert replies[1]["parent_header"]["msg_id"] == waiting


def test_the_bars_of_loading_are_text(kernel):
    cell = """
from unittest.mock import patch
from huggingface_hub.utils import tqdm
from agentrl_wb.models import policy as module

def slow_plan(wanted, make_plan=module.make_plan):
    with tqdm(desc="model.safetensors", total=4000, unit="B", unit_scale=True) as bar:
        time.sleep(3)
        bar.update(4000)
    return make_plan(wanted)

with patch.object(module, "make_plan", slow_plan):
    policy = wb.pocket()
"""
    assert "model.safetensors 4.00k/4.00kB" in texts_of_the_one_display(run_cell(kernel, cell))[-1]
    (own_bar,) = contents(run_cell(kernel, "tqdm(total=1).close()"), "display_data")
    assert any("widget" in kind for kind in own_bar["data"])  # the user's own bars are as before


@pytest.mark.parametrize("options", [[], ["-X", "dev"]])
def test_a_script_ends_by_the_signal_with_two_lines(options):
    script = """
import signal
import agentrl_wb as wb
signal.signal(signal.SIGINT, signal.default_int_handler)
wb.rollout(wb.Scripted(lambda *_: signal.raise_signal(signal.SIGINT)), wb.envs.Courier())
"""
    process = subprocess.run([sys.executable, *options, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == -signal.SIGINT
    if options:
        assert "Traceback" in process.stderr
    else:
        assert process.stderr.splitlines() == [
            "KeyboardInterrupt: rollout stopped at 0/32 episodes.",
            "It does not resume: running the same command again starts it over.",
        ]
