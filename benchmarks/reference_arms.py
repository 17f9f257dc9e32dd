"""The arms that calibrate the probes. None of them is a published method."""

import random

import agentrl_wb as wb
from agentrl_wb.credit.statistics import Table, normalize, rewards_of, to_go


def dealt_to_others(rollouts: wb.Rollouts) -> list[Table]:
    """GRPO's advantages, each given to a random episode of the batch."""
    advantages = [row[0] for table in rollouts.advantages(wb.credit.GRPO()) for row in table]
    random.Random(wb.current().seed).shuffle(advantages)
    return [[[advantages.pop()] * len(episode.turns) for episode in group.episodes] for group in rollouts]


@wb.estimator
def discounted(group: wb.Group) -> Table:
    """Each turn's return discounted by 0.9, normalised over all turns of the group."""
    returns = [to_go(rewards, gamma=0.9) for rewards in rewards_of(group)]
    normalised = iter(normalize([value for row in returns for value in row], eps=1e-6))
    return [[next(normalised) for _ in row] for row in returns]
