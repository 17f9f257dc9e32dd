"""However a program with an endpoint is stopped, its run resumes, and it leaves no thread, process or port."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import client_experiment
import nbclient
import nbformat
import openai
import psutil
import pytest

import agentrl_wb as wb

pytestmark = pytest.mark.program


@contextmanager
def started(*command):
    """A process that takes Ctrl-C, even if pytest was started in the background."""
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_is_closed(url):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((urlsplit(url).hostname, urlsplit(url).port))


@pytest.mark.parametrize("lag", [0, 1])
def test_a_run_resumes_after_kill_9_and_ctrl_c(tmp_path, lag):
    folder = tmp_path / "stopped"
    for number in (signal.SIGKILL, signal.SIGINT):
        with started(sys.executable, client_experiment.__file__, folder, lag) as process:
            for _ in range(2 * 8 + 1):  # until the third batch has begun
                url = json.loads(process.stdout.readline())["url"]
            assert psutil.Process(process.pid).children() == []
            process.send_signal(number)
            if number == signal.SIGINT:  # the process lives on, as a notebook's kernel does
                assert next(json.loads(line) for line in process.stdout if "threads" in line) == {"threads": []}
                assert psutil.Process(process.pid).net_connections() == []
            else:
                process.wait()
            assert_is_closed(url)
    assert 0 < wb.Run(folder).step < client_experiment.STEPS
    resumed = client_experiment.fit(folder, lag)
    unbroken = client_experiment.fit(tmp_path / "unbroken", lag)
    assert resumed.policy().version == unbroken.policy().version and unbroken.metrics["grad_norm"].max() > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_a_run_until_it_is_stopped(tmp_path, number):
    run = wb.Trainer(wb.pocket(), wb.probes.make("rules"), eval_tasks=0, dir=tmp_path).fit(1, progress=False)
    with started(Path(sys.executable).with_name("agentrl-wb"), "serve", tmp_path, "--port", "0") as process:
        url, key = (process.stdout.readline().strip().partition("=")[2] for _ in range(2))
        messages = [{"role": "user", "content": "Repeat: red fox go north"}]
        with openai.OpenAI(base_url=url, api_key=key) as client:
            reply = client.chat.completions.create(model="policy", messages=messages, temperature=0, logprobs=True)
            process.send_signal(number)
            assert process.wait(30) == 0
    (call,) = run.policy().ask([messages], sampling=wb.Sampling(temperature=0))
    assert [token.logprob for token in reply.choices[0].logprobs.content] == pytest.approx(call.logprobs, abs=1e-5)
    assert_is_closed(url)


def test_a_client_agent_trains_and_is_served_in_jupyter(tmp_path):
    sources = [
        """import openai, threading, agentrl_wb as wb
messages = [{"role": "user", "content": "Repeat: red fox"}]
async def solve(task, client):
    reply = await client.chat.completions.create(model="policy", messages=messages, temperature=2, max_tokens=4)
    return len(reply.choices[0].message.content)
def solve_sync(task, client):
    return len(client.chat.completions.create(model="policy", messages=messages).choices[0].message.content)""",
        "run = wb.Trainer(wb.pocket(), wb.ClientEnv(solve), eval_tasks=0, lag=1).fit(2)",
        "assert wb.evaluate(run.policy(), wb.ClientEnv(solve_sync), tasks=2).n == 2",
        """with wb.serve(run.policy()) as server:
    assert await solve(None, openai.AsyncOpenAI(base_url=server.url, api_key=server.api_key)) > 0""",
        'print(run.step, [thread for thread in threading.enumerate() if "agentrl" in thread.name])',
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].outputs[0].text == "2 []\n"
