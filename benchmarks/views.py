"""Do the views open quickly and stay small at the size of real episodes? docs/benchmarks.md holds the results."""

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agentrl_wb as wb
from agentrl_wb.run_folder.reader import RunFolder
from agentrl_wb.views.live import LivePage
from agentrl_wb.views.view import View

SENTENCES = (
    "The hotel is a {}-minute walk from the market square. ",
    "酒店距离地铁站步行{}分钟。",
    "يبعد الفندق {} دقائق سيرًا عن الساحة. ",
)
SHELVES = 6


class Archive(wb.Env):
    """Forty turns of tool calls. Each result has 2,000 characters, in the task's language."""

    instructions = "Find the booking in the archive."
    max_turns = 40

    def reset(self, task: wb.Task) -> wb.Step:
        self.random = random.Random(task.seed)
        self.sentence = SENTENCES[task.seed % len(SENTENCES)]
        self.turn = 0
        return wb.Step(self.page(0), state=0)

    def step(self, action: str) -> wb.Step:
        self.turn += 1
        shelf = json.loads(action[action.index("{") :])["arguments"]["shelf"]
        is_over = self.turn == self.max_turns
        has_won = is_over and shelf % 2 == 0
        return wb.Step(self.page(shelf), float(has_won), done=is_over, success=has_won, state=shelf)

    def page(self, shelf: int) -> str:
        numbers = (self.random.randrange(100) for _ in range(200))
        return f"{shelf}: {''.join(map(self.sentence.format, numbers))}"[:2000]


def reader(seed: int) -> wb.Scripted:
    draw = random.Random(seed)

    def reply(messages: list[dict[str, Any]], choices: Any) -> str:
        shelf = draw.randrange(SHELVES)
        if "Rewrite your notes" in messages[-1]["content"]:
            return f"The booking is not on shelf {shelf}. " + "I have read the other pages twice. " * 8
        return "I will read another shelf. " + json.dumps({"name": "read", "arguments": {"shelf": shelf}})

    return wb.Scripted(reply)


def play(episodes: int, agent: wb.Agent | None = None) -> wb.Rollouts:
    """A script has no tokens, so its replies are cut into pieces with random log-probs, which the views then colour."""
    rollouts = wb.rollout(reader(0), Archive(), episodes // 8, 8, agent=agent, progress=False)
    draw = random.Random(0)
    for call in (call for episode in rollouts.episodes for call in episode.calls):
        call.pieces = [*re.findall(r".{1,4}", call.text), ""]
        call.token_ids = [0] * len(call.pieces)
        call.logprobs = [-draw.expovariate(2) for _ in call.pieces]
    return rollouts


def run_with(rollouts: wb.Rollouts, folder: Path, credit: str) -> wb.Run:
    """A short run of the pocket model, in which `rollouts` take the place of the first and the last episodes."""
    options: dict[str, Any] = {"tasks_per_step": 2, "eval_tasks": 4, "eval_every": 2, "credit": credit, "dir": folder}
    run = wb.Trainer(wb.pocket(), wb.probes.make("noise"), **options).fit(2)
    single = wb.Rollouts(wb.Group([episode]) for episode in rollouts.episodes)
    for number, group in enumerate(single):  # an evaluation plays each task once
        group.episodes[0] = wb.Episode(wb.Task(number), group.episodes[0].turns, group.episodes[0].success)
    rollouts.save(RunFolder(folder).episodes("train", 2))
    for step in (0, 2):
        single.save(RunFolder(folder).episodes("eval", step))
    return run


def skill_store() -> wb.stores.SkillStore:
    store = wb.stores.SkillStore()
    for number in range(1000):
        store.add(f"Read shelf {number} before the others. " * 5, when=f"The page names booking {number}.")
    return store


def opening(make: Callable[[], View]) -> tuple[float, int]:
    """The seconds from the call to a cell's two outputs, and the bytes that those add to the notebook's file."""
    began = time.perf_counter()
    page = LivePage(make(), copy_id="wb-benchmark")
    return time.perf_counter() - began, len(json.dumps(page.copy, ensure_ascii=False).encode())


def moving(view: View, control: str, values: list[Any]) -> float:
    """The median seconds from the browser's request to the reply that carries the new page."""
    page = LivePage(view, copy_id="wb-benchmark")
    replies: list[float] = []
    page.send = lambda content, buffers: replies.append(time.perf_counter())
    times = []
    for value in values:
        began = time.perf_counter()
        page._answer(page, {"sets": {control: value}}, [])
        assert view[control] == value
        times.append(replies[-1] - began)
    return statistics.median(times)


def measure_opening(scratch: Path, repeats: int = 3) -> None:
    rollouts = play(1000)
    with_notes = play(1000, wb.agents.Notes())
    runs = [run_with(rollouts, scratch / credit, credit) for credit in ("grpo", "gigpo")]
    store = skill_store()
    cost = 0.01 * wb.rewards.step_cost()
    views: dict[str, Callable[[], View]] = {
        "`episode`": lambda: wb.views.episode(rollouts),
        "`credit`, GRPO and GiGPO": lambda: wb.views.credit(rollouts, ["grpo", "gigpo"]),
        "`reward_lab`, GRPO": lambda: wb.views.reward_lab(rollouts, [cost]),
        "`reward_lab`, GiGPO": lambda: wb.views.reward_lab(rollouts, [cost], credit="gigpo"),
        "`tree`": lambda: wb.views.tree(rollouts),
        "`memory`": lambda: wb.views.memory(with_notes),
        "`skills`, with 1,000 entries": lambda: wb.views.skills(store, rollouts),
        "`what_if`": lambda: wb.views.what_if(reader(1), Archive(), rollouts),
        "`run`": lambda: wb.views.run(runs[0]),
        "`run`, two runs": lambda: wb.views.run(runs),
        "`checkpoints`": lambda: wb.views.checkpoints(runs[0]),
    }
    print("| View | Opens in | Adds to the notebook |\n|---|---|---|")
    for name, make in views.items():
        seconds, sizes = zip(*(opening(make) for _ in range(repeats)), strict=True)
        print(f"| {name} | {statistics.median(seconds):.2f} s | {max(sizes) / 1e6:.2f} MB |", flush=True)


def measure_sliders(scratch: Path) -> None:
    rollouts = play(256)
    cost = 0.01 * wb.rewards.step_cost()
    weights = [0.02 + place / 100 for place in range(9)]
    pages = list(range(1, 10))
    run = run_with(rollouts, scratch / "sliders", "grpo")
    moves = {
        "`reward_lab`, a weight, GRPO": (wb.views.reward_lab(rollouts, [cost]), "step_cost", weights),
        "`reward_lab`, a weight, GiGPO": (wb.views.reward_lab(rollouts, [cost], credit="gigpo"), "step_cost", weights),
        "`credit`, the page": (wb.views.credit(rollouts, ["grpo", "gigpo"]), "page", pages),
        "`episode`, the episode": (wb.views.episode(rollouts), "episode", pages),
        "`run`, the episode": (wb.views.run(run), "episode", pages),
        "`tree`, the page": (wb.views.tree(rollouts), "page", pages),
    }
    print("\n| Control | Answers in |\n|---|---|")
    for name, move in moves.items():
        print(f"| {name} | {moving(*move):.3f} s |", flush=True)


_TIME_A_MOVE = """(view, value) => new Promise((done) => {
  const slider = view.querySelector("[type=range][data-control=step_cost]");
  const began = performance.now();
  new MutationObserver((_, observer) => {
    if (view.getAttribute("aria-busy") === "true") return;
    observer.disconnect();
    view.offsetHeight;
    done((performance.now() - began) / 1000);
  }).observe(view, { attributeFilter: ["aria-busy"] });
  slider.value = value;
  slider.dispatchEvent(new Event("input", { bubbles: true }));
})"""


def measure_in_browser(scratch: Path) -> None:
    """From a slider's event to the new layout, in JupyterLab."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from jupyter_lab import browser, run_notebook, server

    play(256).save(scratch / "rollouts.jsonl")
    labs = [
        f"wb.views.reward_lab(rollouts, [0.01 * wb.rewards.step_cost()], credit={name!r})" for name in ("grpo", "gigpo")
    ]
    cells = ["import agentrl_wb as wb\nrollouts = wb.Rollouts.load('rollouts.jsonl')", *labs]
    with server(scratch) as address, browser() as page:
        _, *outputs = run_notebook(page, address, scratch, cells)
        for name, output in zip(("GRPO", "GiGPO"), outputs, strict=True):
            times = []
            for place in range(9):
                page.wait_for_timeout(500)
                times.append(output.locator(".wb-live").evaluate(_TIME_A_MOVE, 0.02 + place / 200))
            print(f"| `reward_lab`, a weight, {name}, in JupyterLab | {statistics.median(times):.3f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--browser", action="store_true", help="also move a slider in JupyterLab; needs Chromium")
    in_browser = parser.parse_args().browser
    with tempfile.TemporaryDirectory() as scratch:
        measure_opening(Path(scratch))
        measure_sliders(Path(scratch))
        if in_browser:
            measure_in_browser(Path(scratch))


if __name__ == "__main__":
    main()
