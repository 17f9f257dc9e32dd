"""Counts the tokens that go through a model, and scores calls with nothing but the model's own forward pass."""

from contextlib import contextmanager

import torch
from helpers import own_logprobs

import agentrl_wb as wb
from agentrl_wb.train.learner import Learner

LIMIT = 1.15  # times the tokens of one row for each episode


class Uneven(wb.Env):
    """Episodes of two to four turns, whose observations differ in length. Tasks share no more than the template."""

    max_turns = 4

    def __init__(self, choices=None, words=12):
        self.choices = choices
        self.words = words

    def reset(self, task):
        self.number = task.seed % 1000
        self.turns_left = 2 + self.number % 3
        return wb.Step(f"{self.number}" + " word" * self.words, choices=self.choices)

    def step(self, action):
        self.turns_left -= 1
        observation = "Go on." + " More." * ((self.number + len(action)) % 5)
        return wb.Step(observation, reward=len(action) % 3, done=not self.turns_left, choices=self.choices)


def row_tokens(rollouts):
    """The tokens of one row for each episode, with no padding."""
    last_calls = [episode.calls[-1] for episode in rollouts.episodes]
    return sum(len(call.prompt_ids) + len(call.token_ids) for call in last_calls)


@contextmanager
def counting(model):
    """Gives a list, which gets the size of each batch of ids that `model` embeds, padding included."""
    sizes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel())):
        yield sizes


def _gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def likelihood_gradient(policy, rollouts):
    """The trainer's gradient of the mean log-prob, and the number of tokens that it took."""
    learner = Learner(policy, [wb.losses.Likelihood()], 1e-3, 0)
    ones = rollouts.advantages(lambda batch: [[1.0] * len(group.episodes) for group in batch], per="token")
    with counting(learner.policy.model) as sizes:
        learner.backward(rollouts, ones, 0)
    return _gradient(learner.policy.model), sum(sizes)


def one_call_at_a_time(model, rollouts):
    """The log-probs of free-text `rollouts`, and the gradient of minus their mean."""
    model.zero_grad()
    logprobs = torch.cat([own_logprobs(model, call) for episode in rollouts.episodes for call in episode.calls])
    (-logprobs.mean()).backward()
    return logprobs.tolist(), _gradient(model)
