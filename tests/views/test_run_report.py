"""The episodes in a run's report, and its filters."""

import os
import re

import pytest
from jupyter_lab import CHROMIUM, browser
from saved_runs import doors, write_run

import agentrl_wb as wb

FAILURES = [3, 50, 51, 120, 199]


@pytest.fixture
def run(tmp_path):
    """Of 200 held-out episodes, five fail. One of those is cut, and one raised."""
    held_out = doors(200, FAILURES)
    held_out.episodes[50].status = "truncated"
    held_out.episodes[51].status = "error"
    held_out.episodes[
        51
    ].error = 'Traceback (most recent call last):\n  File "/home/ada/shop.py", line 7, in step\nOSError: hunter2\n'
    held_out.episodes[9].turns[0].rewards = {"env": 2.0}
    training = doors(2, [0], size=2)
    training.episodes[1].status = "error"
    training.episodes[1].error = held_out.episodes[51].error
    prompt = [{"role": "user", "content": 'Room 0 of house 7.\n\nAdvice: <i style="color:red">敲门</i>'}]
    held_out.episodes[7].turns[0].calls = [wb.Call(messages=prompt, text="walk", answer="walk")]
    return wb.Run(write_run(tmp_path, {1: {"eval": held_out, "train": training}}))


def test_a_report_holds_what_the_model_saw_and_hides_tracebacks(run):
    html = run.report().read_text(encoding="utf-8")
    assert all(f"Room 2 of house {number}." in html for number in range(200)) and "no room" not in html
    assert "Advice: &lt;i style=&#34;color:red&#34;&gt;敲门" in html
    assert "200 episodes: 195 succeeded, 5 failed, 1 cut, 1 left out" in html
    assert "first of the step&#39;s 2 groups" in html and "advantages are by GRPO" in html
    assert html.count("OSError in step (shop.py, line 7)") == 2 and "hunter2" not in html and "/home/ada" not in html
    assert "<script" not in html and not re.findall(r'(?:src|href)="(?!data:)', html)


def test_failures_come_first_when_transcripts_do_not_fit(run, monkeypatch):
    monkeypatch.setattr("agentrl_wb.views.run_pages.report._MEGABYTES", {"held out": 0.02, "training": 0})
    html = run.report().read_text(encoding="utf-8").partition("<h2>Training")[0]
    held = [number for number in range(200) if f"Room 2 of house {number}." in html]
    assert set(FAILURES) < set(held) and len(held) < 50
    assert (
        f"no room for the transcripts of {200 - len(held)} of them" in html and html.count('<details class="row') == 200
    )


@pytest.mark.program
@pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium")
def test_the_filters_work_without_a_script(run):
    with browser(java_script_enabled=False) as page:
        page.goto(run.report().as_uri())
        held_out = page.locator("#held-out")
        rows = held_out.locator(".row > summary > :first-child").filter(visible=True)

        def choose(group, label):
            held_out.locator(f".filters [aria-label={group}] label", has_text=re.compile(rf"^\s*{label}$")).click()
            return [int(number) for number in rows.all_inner_texts()]

        assert choose("show", "failed") == FAILURES
        assert choose("return", "0") == [3, 50, 120, 199]
        assert choose("show", "cut") == [50]
        assert choose("return", "all") == [50] and choose("show", "left out") == [51]
        assert len(choose("show", "succeeded")) == 195 and choose("return", "3") == [9]
        choose("return", "all")
        choose("order", "highest return")
        assert rows.nth(8).inner_text() == "9" and rows.nth(8).bounding_box()["y"] < rows.first.bounding_box()["y"]
        held_out.locator("select").select_option(label="house-7")
        rows.click()
        assert "敲门" in held_out.inner_text() and page.locator("#training .row").first.is_visible()
