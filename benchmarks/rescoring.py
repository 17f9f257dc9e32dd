"""Is trying a reward on stored rollouts interactive, and does it scale? docs/benchmarks.md holds the results."""

import random
import statistics
import time
from collections.abc import Callable

import agentrl_wb as wb
from agentrl_wb.core.pages.markup import to_html


@wb.turn_reward
def no_repeat(turn: wb.Turn, episode: wb.Episode) -> float:
    return -float(turn.action in episode.actions[: turn.index])


class Wander(wb.Env):
    """Always ten turns, on a ring of twelve rooms."""

    max_turns = 10

    def reset(self, task: wb.Task) -> wb.Step:
        self.room, self.treasure = 0, random.Random(task.seed).randrange(12)
        return self.step("stay")

    def step(self, action: str) -> wb.Step:
        self.room = (self.room + {"back": -1, "stay": 0, "on": 1, "jump": 3}[action]) % 12
        choices = ["back", "stay", "on", "jump"]
        return wb.Step(f"Room {self.room}.", float(self.room == self.treasure), choices=choices, state=self.room)


def median_seconds(work: Callable[[], object], repeats: int = 9) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def one_move(rollouts: wb.Rollouts, credit: str) -> float:
    """The time from a new weight to the page that the widget sends."""
    lab = wb.views.reward_lab(rollouts, [0.1 * no_repeat], credit=credit)
    return median_seconds(lambda: to_html(lab.set(no_repeat=lab["no_repeat"] + 0.01)._blocks(), live=True))


def measure(episodes: int) -> dict[str, float]:
    rollouts = wb.rollout(wb.Random(), Wander(), tasks=episodes // 8, group_size=8)
    return {
        "score, then GiGPO": median_seconds(lambda: rollouts.score(0.1 * no_repeat).advantages(wb.credit.GiGPO())),
        "one move of a slider, GRPO": one_move(rollouts, "grpo"),
        "one move of a slider, GiGPO": one_move(rollouts, "gigpo"),
    }


def main() -> None:
    small, large = measure(1000), measure(10_000)
    print("| Work | 1,000 episodes | 10,000 episodes | Ratio |\n|---|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]:.2f} s | {large[name]:.2f} s | {large[name] / small[name]:.1f} |")


if __name__ == "__main__":
    main()
