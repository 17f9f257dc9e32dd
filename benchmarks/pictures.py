"""Take the pictures of views that the README and docs/views.md show, in real JupyterLab. It needs Chromium."""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from jupyter_lab import browser, run_notebook, server  # noqa: E402

SET_UP = """import agentrl_wb as wb

env = wb.envs.make("courier")
rollouts = wb.Rollouts.example("courier")


@wb.turn_reward
def no_repeat(turn, episode):
    return -float(turn.action in episode.actions[: turn.index])
"""
CREDIT = """policy = wb.Policy("HuggingFaceTB/SmolLM2-135M-Instruct")
truth = wb.true_credit(policy, env, rollouts)
wb.views.credit(rollouts, ["grpo", "gigpo"], truth=truth).set(episode=8, turn=1)"""
EPISODE = """skills = wb.stores.SkillStore()
skills.add("Go to where the object is first, and only then to where it belongs.", when="Put the object on a place")
agent = wb.agents.Window(1) | wb.agents.Skills(skills, k=1, per="turn")
played = wb.rollout(policy, env, tasks=2, group_size=8, agent=agent)
view = wb.views.episode(played, credit="gigpo").set(show="succeeded", turns=3)
longest = max((episode for episode in played.episodes if episode.success), key=lambda episode: len(episode.turns))
view.set(episode=played.episodes.index(longest), turn=len(longest.turns) - 1)"""
REWARD_LAB = "wb.views.reward_lab(rollouts, [0.1 * no_repeat]).set(page=2)"
PICTURES = {
    "JupyterLab Light": {"credit.png": CREDIT, "episode.png": EPISODE},
    "JupyterLab Dark": {"reward_lab.png": REWARD_LAB},
}


def main() -> None:
    window = {"viewport": {"width": 1240, "height": 3000}, "device_scale_factor": 1.5}
    for theme, cells in PICTURES.items():
        with (
            tempfile.TemporaryDirectory() as scratch,
            server(Path(scratch), theme) as address,
            browser(**window) as page,
        ):
            _, *outputs = run_notebook(page, address, Path(scratch), [SET_UP, *cells.values()], minutes=10)
            for name, output in zip(cells, outputs, strict=True):
                output.locator(".wb-live").screenshot(path=ROOT / "docs" / name)


if __name__ == "__main__":
    main()
