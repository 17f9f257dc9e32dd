"""A real JupyterLab on this machine's loopback address, and headless Chromium to drive it."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import nbformat
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
expect.set_options(timeout=60_000)


def _settings(folder, theme):
    quiet = {"notification": {"fetchNews": "false", "checkForUpdates": False}, "themes": {"theme": theme}}
    files = {f"apputils-extension/{name}": value for name, value in quiet.items()}
    for name, value in (files | {"notebook-extension/tracker": {"windowingMode": "none"}}).items():
        file = folder / f"@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(value))


@contextmanager
def server(folder, theme="JupyterLab Light"):
    """Serve `folder`, and give the address of a notebook in it as a format string."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex()
    _settings(folder / ".settings", theme)
    homes = {
        "JUPYTERLAB_SETTINGS_DIR": ".settings",
        "JUPYTERLAB_WORKSPACES_DIR": ".spaces",
        "JUPYTER_DATA_DIR": ".data",
    }
    env = os.environ | {name: str(folder / path) for name, path in homes.items()} | {"JUPYTER_TOKEN": token}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--LabApp.extension_manager=readonly",
    ]
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=env) as process:
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for _ in range(600):
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/api"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/doc/tree/{{}}?token={token}"
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()  # the server sometimes hangs as it shuts down; its kernel then exits by itself


@contextmanager
def browser(**options):
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])
        yield chromium.new_page(**{"viewport": {"width": 1400, "height": 2400}} | options)
        chromium.close()


def run_notebook(page, address, folder, sources, minutes=3):
    """Open a new notebook with these cells and run them all. Gives a locator for each cell's output."""
    cells = [nbformat.v4.new_code_cell(source) for source in [*sources, "print('fini' + 'shed')"]]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "views.ipynb")
    page.goto(address.format("views.ipynb"))
    expect(page.get_by_role("button", name="| Idle")).to_be_visible()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
    expect(page.locator(".jp-Cell-outputArea").last).to_contain_text("finished", timeout=60_000 * minutes)
    return [page.locator(".jp-Cell-outputArea").nth(index) for index in range(len(sources))]


def save_notebook(page):
    with page.expect_response(lambda reply: reply.request.method == "PUT" and "views.ipynb" in reply.url):
        page.keyboard.press("Control+s")
