"""The views in real JupyterLab."""

import os
import re
import shutil
import subprocess

import nbformat
import pytest
from jupyter_lab import CHROMIUM, browser, expect, run_notebook, save_notebook, server

import agentrl_wb as wb

pytestmark = [pytest.mark.program, pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium")]
MARKUP = "<img src=x onerror=window.hacked=1><script>window.hacked=1</script><think>$x^2$"
TWO_EPISODES = f"""import agentrl_wb as wb
slow = [{{"action": "wait"}}] * 3 + [{{"action": {MARKUP!r}, "next_observation": "The door opens.", "reward": 1}}]
episodes = [{{"turns": slow}}, {{"turns": [{{"action": "quit"}}]}}]
two = wb.Rollouts.from_dict({{"groups": [{{"task": "doors", "episodes": episodes}}]}})"""
CELLS = {
    "set-up": TWO_EPISODES
    + """
courier = wb.Rollouts.example("courier")
half = wb.group_reward(lambda group: [None if group.task == courier[1].task else 0] * 4 + [0] * 4, name="half")
skills = wb.stores.SkillStore()
agent = wb.agents.Window(0, keep_first=False) | wb.agents.Skills(skills, k=1, per="turn") | wb.agents.Reason()
options = {"transforms": [skills.learn], "losses": [], "keep_episodes": 2, "dir": "skills"}
options |= {"eval_tasks": 2, "eval_every": 5}
sampling = wb.Sampling(max_new_tokens=4)
run = wb.Trainer(wb.pocket(), wb.envs.Sorting(), agent=agent, sampling=sampling, tasks_per_step=2, **options).fit(5)
run.report("report.html")""",
    "run": "wb.views.run(run)",
    "skills": "wb.views.skills(skills, run)",
    "unscored": "wb.views.reward_lab(courier, [half]).set(page=1)",
    "scored": "wb.views.reward_lab(courier.score(0.05 * wb.rewards.step_cost()))",
    "replaced": "wb.views.reward_lab(courier.score(0.05 * wb.rewards.step_cost()), [wb.rewards.length_cost()])",
    "weights": "wb.views.reward_lab(two, [0.1 * wb.rewards.step_cost()])",
    "truth": """plain = wb.rollout(wb.Random(), wb.envs.GuessNumber(), 1, 4)
truth = wb.true_credit(wb.Random(), wb.envs.GuessNumber(), plain)
try:
    wb.views.credit(plain.score(wb.rewards.step_cost()), truth=truth)
except wb.UsageError as error:
    print("Refused:", error)""",
    "credit": "wb.views.credit(two, ['grpo', 'gigpo'])",
    "long": """class Rooms(wb.Env):
    max_turns = 40

    def reset(self, task):
        self.room = 0
        return wb.Step("Room 0.")

    def step(self, action):
        self.room += 1
        if action == "打开门":
            return wb.Step("You are out.", reward=1.0, done=True, success=True)
        return wb.Step("钥匙在抽屉里。" * 140 + f" Mark {self.room}. " + "المفتاح في الدرج. " * 55, success=False)


walker = wb.Scripted(lambda messages, choices: "walk")
long = wb.rollout(walker, Rooms(), 2, 5)
wb.views.episode(long)""",
    "what if": "wb.views.what_if(walker, Rooms(), long, group_size=2)",
    "slow": """import pathlib
import time


def waiting(messages, choices):
    while not pathlib.Path("go").exists():
        time.sleep(0.05)
    return "walk"


wb.views.what_if(wb.Scripted(waiting), Rooms(), long, group_size=2)""",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def outputs(folder):
    """The output of each cell, in a narrow window. The tests use different cells, so their order does not matter."""
    with server(folder) as address, browser(viewport={"width": 900, "height": 1600}) as page:
        yield dict(zip(CELLS, run_notebook(page, address, folder, CELLS.values()), strict=True))
        assert page.evaluate("window.hacked") is None


def live(outputs, name):
    return outputs[name].locator(".wb-live")


def enter(view, control, text):
    box = view.locator(f"[data-control='{control}']:not([type=range])")
    box.fill(text)
    box.press("Enter")
    return box


def drag(view, control, share):
    track = view.locator(f"[type=range][data-control='{control}']")
    track.hover()
    box = track.bounding_box()
    view.page.mouse.down()
    view.page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2, steps=8)
    view.page.mouse.up()


def test_the_run_and_its_report_show_the_prompt_that_the_model_got(outputs, folder):
    report = outputs["run"].page.context.browser.new_page()
    report.goto((folder / "report.html").as_uri())
    for page in (live(outputs, "run"), report.locator("body")):
        for words in ("Advice:", "Think briefly about what to do.", "Not in this prompt: the observation"):
            expect(page).to_contain_text(words)
    report.close()


def test_the_step_box_goes_from_one_saved_step_to_the_next(outputs):
    view = live(outputs, "run")
    view.locator("[data-control=kind]").select_option("held out")
    expect(view).to_contain_text("Step 5, held out")
    view.locator("[type=number][data-control=step]").press("ArrowDown")
    expect(view).to_contain_text("Step 0, held out")
    view.locator("[data-control=kind]").select_option("training")
    expect(view).to_contain_text(", training")


def test_skills_of_a_pruned_run_show_the_rest(outputs):
    view = live(outputs, "skills")
    view.locator("""tr[data-sets='{"id": 1}']""").click()  # it was written in the first step
    expect(view).to_contain_text("Skill 1")
    expect(view).to_contain_text(re.compile(r"The run has pruned \d+ of the \d+ episodes"))


def test_env_alone_keeps_the_episodes_that_a_reward_loses(outputs):
    view = live(outputs, "unscored")
    expect(view).to_contain_text(re.compile(r"[1-9]\d* of 32 episodes change rank"))
    expect(view).to_contain_text("Training loses 4 episodes: 4 not scored by half.")
    panel = view.locator("div", has_text=re.compile("^GRPO, env alone")).locator("> table")
    drawn = [float(cell) for cell in panel.locator("td[data-sets]").all_inner_texts()]
    expected = [value for row in wb.Rollouts.example("courier").advantages(wb.credit.GRPO())[1] for value in row]
    assert any(expected) and drawn == pytest.approx(expected, abs=0.005)


def test_scored_rollouts_show_their_weights(outputs):
    expect(live(outputs, "scored")).to_contain_text("1 env + 0.05 step_cost")
    expect(live(outputs, "replaced")).to_contain_text("scored with 1 env + 0.05 step_cost. The rewards that you passed")


@pytest.mark.parametrize("weight", ["0.005", "0.015", "2"])
def test_a_typed_weight_is_kept(outputs, weight):
    view = live(outputs, "weights")
    box = enter(view, "step_cost", weight)
    expect(view).to_contain_text(f"1 env + {weight} step_cost")
    expect(box).to_have_value(weight)


def test_a_refused_value_is_explained_and_put_back(outputs):
    view = live(outputs, "weights")
    box = enter(view, "env", "")
    expect(view.get_by_role("alert")).to_contain_text("env must be a finite number")
    expect(box).to_have_value("1")


def test_the_truth_of_other_rewards_is_refused(outputs):
    expect(outputs["truth"]).to_contain_text(re.compile("Refused: .*rewards"))


def test_a_turn_opens_by_keyboard_and_the_pdf_holds_what_is_on_screen(outputs):
    view = live(outputs, "credit")
    expect(view).not_to_contain_text("The door opens.")
    cell = view.locator("""td[data-sets='{"episode": 0, "turn": 3}']""").last
    cell.press("Enter")
    for words in ("Group 0, episode 0", "The door opens.", MARKUP):
        expect(view).to_contain_text(words)
    expect(cell).to_be_focused()
    with view.page.expect_download() as download:
        view.get_by_role("button", name="PDF").click()
    if not (shutil.which("pdftotext") or os.environ.get("CI")):
        pytest.skip("needs pdftotext")
    text = subprocess.check_output(["pdftotext", download.value.path(), "-"], text=True)
    for words in ("Group 0", "task doors", "wait", "quit", "GiGPO", "unmatched", "scale", "Turn 3", "The door opens."):
        assert words in text
    cell.press("Escape")
    expect(view).not_to_contain_text("The door opens.")


def test_long_episodes_are_stepped_searched_and_unfolded(outputs):
    view = live(outputs, "long")
    assert view.bounding_box()["height"] < 1400
    view.locator("tr[data-sets]").nth(1).click()
    for key in ["ArrowDown", "Enter", *["ArrowRight"] * 12]:
        view.page.keyboard.press(key)
    selected = view.locator("[data-selected]")
    expect(selected).to_contain_text("Turn 12")
    scroller = view.locator("[data-scrolls]").bounding_box()
    assert 0 <= selected.bounding_box()["y"] - scroller["y"] < scroller["height"] / 2
    expect(view).to_contain_text("Group 0, episode 2")
    expect(selected).not_to_contain_text("Mark 12.")
    selected.get_by_role("button", name="characters").click()
    expect(selected).to_contain_text("Mark 12.")
    enter(view, "search", "mark 33.")
    expect(selected).to_contain_text("Mark 33.")
    view.locator("[data-control=show]").select_option("succeeded")
    expect(view).to_contain_text("0 of 10")


def test_a_typed_action_is_played_beside_the_original(outputs):
    view = live(outputs, "what if")
    view.get_by_text("5", exact=True).last.click()
    expect(view).to_contain_text("What if, at turn 5?")
    view.locator("textarea").fill("打开门")
    view.get_by_role("button", name="Try this action").click()
    expect(view.locator("tr", has_text="forced")).to_contain_text("打开门")
    expect(view).to_contain_text("You are out.")


def test_a_slow_try_shows_its_progress(outputs, folder):
    view = live(outputs, "slow")
    view.get_by_role("button", name="Resample").click()
    try:
        expect(view.locator("[data-progress^='working']")).to_be_visible()
    finally:
        (folder / "go").touch()
    expect(view.locator("tr", has_text="resampled")).to_be_visible()
    expect(view.locator("[data-progress]")).to_have_count(0)


def test_a_reopened_notebook_shows_the_last_state_and_no_widget_error(outputs, tmp_path):
    chromium = outputs["run"].page.context.browser
    page = chromium.new_page(viewport={"width": 1400, "height": 1600})
    with server(tmp_path) as address:
        _, output = run_notebook(page, address, tmp_path, [TWO_EPISODES, CELLS["weights"]])
        view = output.locator(".wb-live")
        expect(output.locator(".wb-copy")).to_be_hidden()
        drag(view, "step_cost", 0.2)
        expect(output.locator(".wb-copy")).to_contain_text(re.compile(r"env \+ -0\.\d+ step_cost"))
        save_notebook(page)
        page.reload()
        drag(view, "step_cost", 1.0)
        expect(output.locator(".wb-copy")).to_contain_text("1 env + 1 step_cost")
        expect(output.locator(".wb-stopped")).to_have_count(0)
        page.get_by_role("button", name="Restart the kernel", exact=True).click()
        page.get_by_role("button", name="Confirm Kernel Restart").click()
        expect(output.locator(".wb-stopped")).to_be_visible()
        save_notebook(page)
    assert "widgets" not in nbformat.read(tmp_path / "views.ipynb", as_version=4).metadata

    for is_trusted in (True, False):
        if not is_trusted:
            shutil.rmtree(tmp_path / ".data")  # the notebook's signature, as on another reader's machine
        with server(tmp_path) as address:  # a new server, so the kernel and its widgets are gone
            page.goto(address.format("views.ipynb"))
            expect(page.get_by_text("1 env + 1 step_cost")).to_be_visible()
            # JupyterLab writes this text once it has given up on the widget, and the copy's style sheet hides it.
            expect(page.get_by_text("Error displaying widget")).to_have_count(int(is_trusted))
            assert "widget" not in page.locator(".jp-Notebook").inner_text()
            assert page.evaluate("window.hacked") is None
    page.close()
