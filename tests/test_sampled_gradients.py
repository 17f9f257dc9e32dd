"""The sampled gradient check agrees with values that are worked out by hand, and says when it cannot know."""

import logging
import math
import random

import numpy as np
import pytest
from helpers import Chat, flat

import agentrl_wb as wb
from agentrl_wb.analysis.gradient_spaces import AdapterWeights
from agentrl_wb.analysis.gradient_verdicts import Blocks, against_sample

RANDOM = wb.Random()


class Coins(wb.Env):
    """Each turn pays 1 for "heads", and looks like the turn before unless the turns are `numbered`."""

    def __init__(self, turns=2, numbered=False):
        self.max_turns = turns
        self.numbered = numbered

    def reset(self, task):
        self.turn = 0
        return self.shown(0.0)

    def step(self, action):
        self.turn += 1
        return self.shown(float(action == "heads"))

    def shown(self, reward):
        return wb.Step(f"Toss {self.turn}." if self.numbered else "Toss.", reward, choices=["heads", "tails"])


def each_episode(credit):
    return wb.estimator(lambda group: [credit(episode) for episode in group.episodes])


def negated(rollouts):
    return [[[-advantage for advantage in row] for row in table] for table in wb.credit.RLOO()(rollouts)]


reinforce = each_episode(lambda episode: episode.reward - 0.5)
first_turn_only = each_episode(lambda episode: [episode.reward - 1, 0.0])


def covers(row, name, value):
    return row[f"{name}_low"] - 1e-9 <= value <= row[f"{name}_high"] + 1e-9


def test_the_intervals_cover_the_exact_values_at_their_rate():
    """The first history has 2/3 of the true gradient's squared length, since each later one is half as likely."""
    estimators = {"unbiased": reinforce, "biased": first_turn_only, "negated": negated}
    exact = {"unbiased": (1, 1), "biased": (math.sqrt(2 / 3), 2 / 3), "negated": (-1, -1)}
    covered = []
    for seed in range(20):
        table = wb.check_estimators(RANDOM, Coins(), estimators, tasks=1, batches=20, max_nodes=0, seed=seed)
        assert set(table.method) == {"sampled"} and set(table.space) == {"history"}
        assert table.verdict["unbiased"] != "biased" and table.verdict["negated"] == "biased"
        for label, (cosine, scale) in exact.items():
            covered.append((covers(table.loc[label], "cosine", cosine), covers(table.loc[label], "scale", scale)))
    assert np.mean(covered, axis=0).min() >= 0.88


@pytest.mark.parametrize("max_nodes", [0, 5000], ids=["sampled", "exact"])
@pytest.mark.parametrize(("numbered", "cosine"), [(False, 1.0), (True, math.sqrt(0.5))])
def test_both_methods_measure_the_same_in_the_space_of_observations(max_nodes, numbered, cosine):
    options = {"tasks": 1, "batches": 100, "max_nodes": max_nodes, "space": "observation"}
    row = wb.check_estimators(RANDOM, Coins(numbered=numbered), first_turn_only, **options).iloc[0]
    assert row.cosine == pytest.approx(cosine, abs=0.06) and row.scale == pytest.approx(0.5, abs=3 * row.scale_stderr)
    assert row.cosine_low <= row.cosine <= row.cosine_high and row.scale_low < row.scale < row.scale_high
    assert row.verdict == ("biased" if numbered else "rescaled")


def test_a_long_game_falls_back_with_one_warning(caplog):
    options = {"tasks": 2, "batches": 20, "group_size": 4, "max_nodes": 10}
    with caplog.at_level(logging.WARNING):
        table = wb.check_estimators(RANDOM, Coins(16), ["rloo", negated], **options)
    assert [record.getMessage().count("more than max_nodes=10") for record in caplog.records] == [1]
    assert set(table.space) == {"observation"} and table.verdict["RLOO"] != "biased"
    assert table.verdict["negated"] == "biased" and table.scale_high["negated"] < 0


def test_without_a_true_gradient_the_verdict_is_unsure():
    class Lottery(Coins):
        def step(self, action):
            return self.shown(self.chance({0.0: 0.5, 1.0: 0.5}))

    likes_heads = each_episode(lambda episode: [float(action == "heads") for action in episode.actions])
    table = wb.check_estimators(RANDOM, Lottery(), ["rloo", negated, likes_heads], tasks=1, max_nodes=0)
    assert set(table.verdict) == {"unsure"} and table.cosine.isna().all()
    assert set(table.cosine_low) == {-1} and set(table.cosine_high) == {1} and set(table.scale_high) == {math.inf}


def test_noise_in_many_dimensions_does_not_lower_the_cosine():
    generator = np.random.default_rng(0)
    estimator, reference = Blocks(40), Blocks(40)
    for _ in range(40):
        estimator.add(0.2 + generator.normal(size=2000))
        reference.add(0.2 + generator.normal(size=2000))
    row = against_sample(estimator, reference)
    assert row["cosine"] > 0.95 and row["scale"] == pytest.approx(1, abs=0.1) and row["verdict"] == "unbiased"


def test_a_shaping_reward_that_reads_later_turns_is_part_of_the_reference():
    early_pay = wb.turn_reward(lambda turn, episode: turn.index == 0 and episode.actions[-1] == "heads")
    options = {"tasks": 1, "rewards": [early_pay], "env_weight": 0, "max_nodes": 0}
    assert wb.check_estimators(RANDOM, Coins(), reinforce, **options).verdict.item() == "unbiased"


def test_each_call_of_a_turn_takes_its_own_advantage():
    class Planner(wb.Agent):
        def act(self, observation):
            plan = yield wb.Ask("Plan.", name="plan", choices=["heads", "tails"])
            check = yield wb.Ask("Keep it?", name="check", choices=["yes", "no"])
            yield wb.Ask("Thanks.", choices=["a", "b"], model=RANDOM)
            return plan.answer if check.answer == "yes" else "tails"

    plan_only = each_episode(lambda episode: [[episode.reward - 0.25, 0.0, 9.0]])
    table = wb.check_estimators(RANDOM, Coins(1), {"rloo": "rloo", "plan": plan_only}, tasks=2, agent=Planner())
    assert table.verdict.tolist() == ["unbiased", "biased"] and set(table.method) == {"sampled"}
    assert table.cosine["plan"] == pytest.approx(math.sqrt(0.5), abs=0.1)


def test_a_sampler_without_probabilities_is_asked_twice():
    class Spoken(Coins):
        def shown(self, reward):
            return wb.Step("Toss.", reward)

    generator = random.Random(0)
    script = wb.Scripted(lambda messages, choices: generator.choice(["heads", "tails", "tails"]))
    offset = each_episode(lambda episode: episode.reward + 0.5)
    table = wb.check_estimators(script, Spoken(1), [offset, negated], tasks=4, batches=80)
    assert table.verdict.tolist() == ["unbiased", "biased"]


def test_the_adapters_gradient_is_that_of_the_weighted_logprobs(policy):
    rollouts = wb.rollout(policy, Chat(turns=2), tasks=1, group_size=2, sampling=wb.Sampling(max_new_tokens=3))
    generator = np.random.default_rng(0)
    advantages = [
        [
            [[generator.normal(size=len(turn.calls[0].token_ids)).tolist()] for turn in episode.turns]
            for episode in group
        ]
        for group in [rollouts.episodes]
    ]
    space = AdapterWeights(policy)
    gradient = space.gradients(rollouts, seed=0)(advantages)

    def objective_after(step):
        start = 0
        for weight in (weight for weight in space.policy.model.parameters() if weight.requires_grad):
            weight.data += weight.new_tensor(step[start : start + weight.numel()]).view_as(weight)
            start += weight.numel()
        return np.dot(flat(space.policy.logprobs(rollouts)), flat(advantages)) / 2

    step = 0.002 * gradient / np.linalg.norm(gradient)
    assert objective_after(step) - objective_after(-2 * step) == pytest.approx(2 * step @ gradient, rel=0.05)


def test_a_policy_is_checked_in_its_adapter_on_free_text_or_on_request():
    pocket = wb.pocket()
    options = {"tasks": 1, "batches": 20, "sampling": wb.Sampling(max_new_tokens=2)}
    assert wb.check_estimators(pocket, Chat(turns=1), "rloo", group_size=2, **options).space.item() == "adapter"
    table = wb.check_estimators(pocket, Coins(1), ["drgrpo", negated], space="adapter", **options)
    assert table.verdict.tolist() == ["rescaled", "biased"]
    assert table.scale.tolist() == pytest.approx([7 / 8, -1], abs=1e-3)


@pytest.mark.parametrize("max_nodes", [0, 5000], ids=["sampled", "exact"])
def test_each_batch_has_its_own_step_and_seed(max_nodes):
    env, seen = Coins(), []

    class Watcher:
        def __call__(self, rollouts):
            seen.append(wb.current())
            assert len({episode.seed for episode in rollouts.episodes}) == 8
            return wb.credit.RLOO()(rollouts)

        def learn(self, rollouts):
            assert wb.current() == seen[-1]

    wb.check_estimators(RANDOM, env, Watcher(), tasks=1, batches=20, max_nodes=max_nodes)
    assert [context.step for context in seen] == list(range(20)) and len({context.seed for context in seen}) == 20
    assert all(context.policy is RANDOM and context.env is env for context in seen)
    assert wb.current().policy is None


@pytest.mark.parametrize("max_nodes", [0, 5000], ids=["sampled", "exact"])
def test_estimators_that_play_on_are_checked_unchanged(max_nodes):
    class Slippery(Coins):
        def step(self, action):
            return super().step(self.chance({action: 0.9, "tails" if action == "heads" else "heads": 0.1}))

    def vine(episode):
        run = wb.current()
        groups = wb.branch(run.policy, run.env, episode, turn=range(len(episode.turns) + 1), group_size=2)
        return np.diff([np.mean([branch.reward for branch in group.episodes]) for group in groups])

    options = {"tasks": 1, "group_size": 4, "batches": 20, "max_nodes": max_nodes}
    table = wb.check_estimators(RANDOM, Slippery(), [wb.credit.Oracle(), each_episode(vine)], **options)
    assert "biased" not in set(table.verdict) and table.cosine.min() > 0.9
    assert (abs(table.scale - 1) < 3 * table.scale_stderr).all() and table.scale_stderr.max() < 0.3
