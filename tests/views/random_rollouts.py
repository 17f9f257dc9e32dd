"""Seeded random rollouts, with all that training has to leave out, and rewards and estimators to try on them."""

import random

import agentrl_wb as wb

ACTIONS = ["north", "south", "take alarmclock 1 from desk 2", "打开冰箱", "افتح الباب", "<b>wait</b>"]


def _turn(rng, index, state, messages):
    observation, action = f"Room {state}.", rng.choice(ACTIONS)
    messages.append({"role": "user", "content": observation})
    calls = []
    for name in rng.choice([["act"], ["act"], ["plan", "act"]]):
        text = action if name == "act" else "Let me think."
        pieces = [text[:2], text[2:]]
        tokens = {"token_ids": [1, 2], "pieces": pieces, "logprobs": [-rng.random(), 0.0], "entropies": [0.5, 0.0]}
        calls.append(wb.Call(name=name, messages=list(messages), text=text, answer=text, prompt_ids=[0], **tokens))
    if rng.random() < 0.1:
        for call in calls:
            call.trainable = False
    messages.append({"role": "assistant", "content": action})
    reward = rng.choice([0.0, 0.0, 0.0, 1.0, -0.3, 0.001])
    return wb.Turn(index, observation, state, action=action, env_reward=reward, calls=calls)


def _episode(rng, task, most_turns):
    count = rng.choice([0, 1, *(rng.randint(1, most_turns) for _ in range(8))])
    states = [0, *(rng.randrange(4) for _ in range(count))]
    messages = []
    turns = [_turn(rng, index, states[index], messages) for index in range(count)]
    for turn, state in zip(turns, states[1:], strict=True):
        turn.next_state = state
        turn.next_observation = f"Room {state}."
    if turns and rng.random() < 0.15:
        rng.choice(turns).env_reward = None
    status = rng.choice(["done"] * 9 + ["truncated", "overflow", "error", "timeout"])
    error = "ValueError: <oops>" if status in ("error", "timeout") else None
    return wb.Episode(task, turns, rng.choice([True, False, None]), status=status, error=error)


def random_rollouts(seed, groups=4, most_episodes=6, most_turns=5):
    """Scored rollouts with failed, unscored and empty episodes, groups of one, and turns that are not trained on."""
    rng = random.Random(seed)
    made = []
    for index in range(groups):
        size = rng.choice([1, 2, most_episodes, rng.randint(1, most_episodes)])
        task = wb.Task(f"task-{index}", seed=index)
        made.append(wb.Group([_episode(rng, task, most_turns) for _ in range(size)]))
    return wb.Rollouts(made).score()


@wb.call_reward
def wordy(call, turn, episode):
    return -len(call.text) / 7


@wb.turn_reward
def repeats(turn, episode):
    return -float(turn.action in episode.actions[: turn.index])


@wb.episode_reward
def judge(episode):
    """It leaves some episodes unscored."""
    return None if episode.actions[:1] == ["south"] else len(set(episode.actions)) / 3


@wb.group_reward
def best(group):
    """It reads the rewards before it, so its values depend on their weights."""
    top = max(episode.reward for episode in group.episodes)
    return [float(episode.reward == top) for episode in group.episodes]


def against_the_batch(rollouts):
    """A user's estimator of the whole batch, which gives each episode one number, and edits what it is given."""
    mean = sum(episode.reward for episode in rollouts.episodes) / len(rollouts.episodes)
    advantages = [[episode.reward - mean for episode in group.episodes] for group in rollouts]
    for episode in rollouts.episodes:
        for turn in episode.turns:
            turn.rewards.clear()
    return advantages


REWARDS = [wordy, repeats, judge, best]
ESTIMATORS = [wb.credit.GRPO(), wb.credit.RLOO(), wb.credit.GiGPO(), wb.credit.ReinforcePP(), against_the_batch]
