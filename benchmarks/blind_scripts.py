"""The exact value on a probe of scripts that ignore the prompt: they are a fixed list of actions, one for each turn."""

from dataclasses import dataclass

import numpy as np

from agentrl_wb.probes.probe import Probe

BEAM = 64  # scripts; that is all of them, for up to three decisions among four doors


@dataclass(frozen=True)
class Script:
    """The `actions` so far, what they `earned`, and the share of episodes `at` each (limit on turns, state)."""

    actions: tuple[str, ...]
    earned: float
    at: np.ndarray


class BlindPlayer:
    """Plays the held-out tasks of `probe`. An action that is not on offer stands for the first one that is."""

    def __init__(self, probe: Probe) -> None:
        tasks = probe.held_out()
        graph = probe.graph(tasks)
        self.actions = list(dict.fromkeys(action for _, action in graph.moves))
        self.limits = np.array(sorted(set(map(probe.turns, tasks))))
        self.start = np.zeros((len(self.limits), len(graph.states)))
        for task in tasks:
            self.start[self.limits == probe.turns(task), graph.numbers[probe.start(task)]] += 1 / len(tasks)
        self.payoffs = {action: np.zeros(len(graph.states)) for action in self.actions}
        self.transitions = {action: np.zeros((len(graph.states),) * 2) for action in self.actions}
        for number, state in enumerate(graph.states):
            choices = probe.choices(state)
            for action in self.actions:
                for outcome, odds in probe.outcomes(state, action if action in choices else choices[0]).items():
                    self.payoffs[action][number] += odds * outcome.objective
                    if outcome.state is not None:
                        self.transitions[action][number, graph.numbers[outcome.state]] += odds
        uniform = 1 / np.bincount(graph.state_of)[graph.state_of]
        self.random_values, _ = graph.solve(uniform, graph.objectives, self.limits[-1])

    def constant(self, action: str) -> float:
        script = Script((), 0.0, self.start)
        for _ in range(self.limits[-1]):
            script = self._then(script, action)
        return script.earned

    def best(self) -> float:
        """The best script that a beam search finds. It is fitted to the hidden rule and to the held-out tasks."""
        scripts = [Script((), 0.0, self.start)]
        for _ in range(self.limits[-1]):
            longer = [self._then(script, action) for script in scripts for action in self.actions]
            scripts = sorted(longer, key=self._promise, reverse=True)[:BEAM]
        return max(scripts[0].earned, *map(self.constant, self.actions))

    def _then(self, script: Script, action: str) -> Script:
        playing = script.at * (self.limits > len(script.actions))[:, None]
        earned = script.earned + float((playing @ self.payoffs[action]).sum())
        return Script((*script.actions, action), earned, playing @ self.transitions[action])

    def _promise(self, script: Script) -> float:
        """The value of `script` if random play takes over from it."""
        turns_left = (self.limits - len(script.actions)).clip(min=0)
        return script.earned + float((script.at * self.random_values[turns_left]).sum())


def blind_scores(probe: Probe) -> tuple[float, float]:
    """The scores of the best constant action and of the best script, where random play is 0 and the expert is 1."""
    player = BlindPlayer(probe)
    low, high = probe.anchors()
    constant = max(map(player.constant, player.actions))
    return (constant - low) / (high - low), (player.best() - low) / (high - low)
