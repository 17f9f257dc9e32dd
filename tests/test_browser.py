"""The views in real JupyterLab."""

import os

import nbformat
import pytest
from jupyter_lab import CHROMIUM, browser, expect, run_notebook, server

pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium")
MARKUP = "<img src=x onerror=window.hacked=1><script>window.hacked=1</script><think>$x^2$"
SOURCES = [
    f"""import agentrl_wb as wb
slow = [{{"action": "wait"}}] * 3 + [{{"action": {MARKUP!r}, "next_observation": "The door opens.", "reward": 1}}]
episodes = [{{"turns": slow}}, {{"turns": [{{"action": "quit"}}]}}]
two = wb.Rollouts.from_dict({{"groups": [{{"episodes": episodes}}]}})""",
    "wb.views.reward_lab(two, [0.1 * wb.rewards.step_cost()])",
    "wb.views.credit(two, ['grpo', 'gigpo'])",
]


@pytest.mark.program
def test_a_slider_moves_a_turn_opens_and_the_saved_notebook_keeps_both(tmp_path):
    with server(tmp_path) as address, browser() as page:
        _, lab, heat = run_notebook(page, address, tmp_path, SOURCES)
        expect(lab.locator(".wb-live")).to_contain_text("0 of 2 episodes change rank")
        expect(lab.locator("[class^=wb-static]")).to_be_hidden()
        slider = lab.locator(".widget-slider", has_text="step_cost")
        track = slider.locator(".noUi-base").bounding_box()
        slider.locator(".noUi-handle").hover()
        page.mouse.down()
        page.mouse.move(track["x"] + 0.9 * track["width"], track["y"], steps=4)
        page.mouse.up()
        expect(lab.locator(".wb-live")).to_contain_text("2 of 2 episodes change rank, and 5 of 5 turns change sign")

        expect(heat.locator(".wb-live")).not_to_contain_text("The door opens.")
        heat.locator(".wb-live [data-pick='0 0 3']").last.click()
        for text in ("Episode 0, turn 3", "The door opens.", MARKUP):
            expect(heat.locator(".wb-live")).to_contain_text(text)
        expect(heat.locator("[class^=wb-static]")).to_contain_text("Episode 0, turn 3")
        assert page.evaluate("window.hacked") is None

        with page.expect_response(lambda reply: reply.request.method == "PUT" and "views.ipynb" in reply.url):
            page.keyboard.press("Control+s")

    assert "widgets" not in nbformat.read(tmp_path / "views.ipynb", as_version=4).metadata
    with server(tmp_path) as address, browser() as page:  # a new server, so the kernel and its widgets are gone
        page.goto(address.format("views.ipynb"))
        expect(page.get_by_text("2 of 2 episodes change rank")).to_be_visible()
        expect(page.get_by_text("Episode 0, turn 3")).to_be_visible()
        assert page.evaluate("window.hacked") is None
