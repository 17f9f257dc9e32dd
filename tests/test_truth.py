"""True credit and the gradient check, against computations that share no code with them."""

import logging
import math
import random
import threading
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from helpers import SMOL, Chat, Guess, flat, perturbed

import agentrl_wb as wb
from agentrl_wb.envs import Courier, FrozenLake, KeyDoor

RANDOM = wb.Random()


class Gamble(wb.Env):
    """Three rounds. A bet wins 2 or loses 1; the task decides how often it wins."""

    max_turns = 3

    def reset(self, task):
        self.odds = 0.2 + 0.3 * (task.seed % 3)
        return wb.Step("Bet?", choices=["bet", "pass", "pass out"])

    def step(self, action):
        if action != "bet":
            return wb.Step("Quiet.", done=action == "pass out", choices=["bet", "pass", "pass out"])
        won = self.toss()
        return wb.Step("Won." if won else "Lost.", 2.0 if won else -1.0, choices=["bet", "pass", "pass out"])

    def toss(self):
        return self.chance({True: self.odds, False: 1 - self.odds})


class PrivateGamble(Gamble):
    """The same game, with a generator of its own."""

    def reset(self, task):
        self.rng = random.Random(task.seed)
        return super().reset(task)

    def toss(self):
        return self.rng.random() < self.odds


def model_odds(policy, temperature=1.0):
    """The probability of each choice after a conversation, from the model's own forward pass."""
    tokenizer = policy.base.tokenizer

    @cache
    def odds(texts, choices):
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        replies = [(*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id) for text in choices]
        found = []
        for reply in replies:
            with torch.no_grad():
                logits = policy.model(input_ids=torch.tensor([prompt + list(reply)])).logits[0, len(prompt) - 1 :]
            share = 1.0
            for place, token in enumerate(reply):
                allowed = sorted({other[place] for other in replies if other[:place] == reply[:place]})
                share *= (logits[place, allowed].double() / temperature).softmax(0)[allowed.index(token)].item()
            found.append(share)
        return found

    return odds


def uniform(texts, choices):
    return [1 / len(choices)] * len(choices)


def gamble_q(odds, win, texts, action, cost=0.0):
    """Q for `Gamble`, counting what is still to come."""
    if action == "pass out":
        return -cost
    outcomes = [(win, 2.0, "Won."), (1 - win, -1.0, "Lost.")] if action == "bet" else [(1.0, 0.0, "Quiet.")]
    return sum(p * (reward - cost + gamble_v(odds, win, (*texts, action, said), cost)) for p, reward, said in outcomes)


def gamble_v(odds, win, texts, cost=0.0):
    if len(texts) == 7:
        return 0.0
    choices = ("bet", "pass", "pass out")
    return sum(p * gamble_q(odds, win, texts, a, cost) for p, a in zip(odds(texts, choices), choices, strict=True))


def brute_force(odds, rollouts, cost=0.0, wins=None):
    """For each turn's own task; or over tasks that win with these probabilities, weighted by Bayes' rule."""
    found = []
    for episode in rollouts.episodes:
        texts = ("Bet?",)
        for turn in episode.turns:
            candidates = wins or [0.2 + 0.3 * (episode.task.seed % 3)]
            weights = [win ** texts.count("Won.") * (1 - win) ** texts.count("Lost.") for win in candidates]
            gaps = [gamble_q(odds, w, texts, turn.action, cost) - gamble_v(odds, w, texts, cost) for w in candidates]
            found.append(np.average(gaps, weights=weights))
            texts += (turn.action, turn.next_observation)
    return found


TASKS = [wb.Task(seed=seed) for seed in range(3)]


@pytest.mark.parametrize(("packing", "temperature"), [("auto", 1.0), ("rows", 2.0)])
def test_exact_credit_equals_brute_force(policy, packing, temperature):
    policy = perturbed(wb.Policy(policy.name, dtype="float32", packing=packing))
    rollouts = wb.rollout(policy, Gamble(), TASKS, 6, sampling=wb.Sampling(temperature))
    odds, cost = model_odds(policy, temperature), 0.25 * wb.rewards.step_cost()
    own = wb.true_credit(policy, Gamble(), rollouts, rewards=[cost])
    assert own.exact and set(flat(own.stderr)) == {0.0}
    assert flat(own.advantages) == pytest.approx(brute_force(odds, rollouts, cost=0.25), abs=1e-4)
    averaged = wb.true_credit(policy, Gamble(), rollouts, over="tasks")
    assert flat(averaged.advantages) == pytest.approx(brute_force(odds, rollouts, wins=[0.2, 0.5, 0.8]), abs=1e-4)


def test_exact_credit_equals_brute_force_for_the_real_model():
    policy = wb.Policy(SMOL, dtype="float32")
    env = Gamble()
    env.max_turns = 1
    rollouts = wb.rollout(policy, env, TASKS[2:], 4)
    value = model_odds(policy)(("Bet?",), ("bet", "pass", "pass out"))[0] * 1.4
    expected = [1.4 * (episode.actions == ["bet"]) - value for episode in rollouts.episodes]
    assert flat(wb.true_credit(policy, env, rollouts).advantages) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("env", [Gamble(), PrivateGamble()], ids=["chance", "own generator"])
def test_branched_intervals_cover_at_their_rate(env):
    rollouts = wb.rollout(RANDOM, env, 40, 2)
    truth = wb.true_credit(RANDOM, env, rollouts, max_nodes=0)
    errors = np.array(flat(truth.advantages)) - brute_force(uniform, rollouts)
    assert not truth.exact and len(errors) > 150
    assert 0.92 <= np.mean(np.abs(errors) <= 1.96 * np.array(flat(truth.stderr))) < 1
    assert abs(errors.mean()) < 0.05


def test_branching_over_tasks_agrees_with_the_tree():
    env, secrets = wb.envs.GuessNumber(3), [wb.Task(seed=seed) for seed in (1, 0, 5)]
    rollouts = wb.rollout(RANDOM, env, secrets[:1], 6)
    exact, rough = (
        wb.true_credit(RANDOM, env, rollouts, over="tasks", tasks=secrets, max_nodes=n, branches=200) for n in (99, 0)
    )
    errors = np.abs(np.subtract(flat(rough.advantages), flat(exact.advantages)))
    assert (errors < 3.5 * np.array(flat(rough.stderr))).all() and max(flat(rough.stderr)) < 0.06


def test_an_opening_is_poor_for_one_secret_and_best_on_average():
    def halving(messages, choices):
        low, high = 1, 7
        for guess, said in zip(messages[2::2], messages[3::2], strict=True):
            number = int(guess["content"])
            low, high = (number + 1, high) if said["content"] == "Higher." else (low, number - 1)
        return str((low + high) // 2 if len(messages) > 2 else random.choice([1, 4]))

    random.seed(0)
    player, secrets = wb.Scripted(halving), [wb.Task(seed=seed) for seed in range(7)]
    fours = wb.rollout(player, Guess(), secrets[:1]).filter(lambda episode: episode.actions[0] == "4")
    options = {"rewards": [0.1 * wb.rewards.step_cost()], "branches": 300}
    own = wb.true_credit(player, Guess(), fours, **options)
    averaged = wb.true_credit(player, Guess(), fours, over="tasks", tasks=secrets, **options)
    assert own.advantages[0][0][0] < 0 < averaged.advantages[0][0][0]


@pytest.mark.parametrize(
    ("env", "options", "reason"),
    [
        (Courier(), {"max_nodes": 50}, "more than max_nodes=50 nodes"),
        (wb.envs.Tomatoes(2), {"max_nodes": 50}, "more than max_nodes=50 nodes"),
        (PrivateGamble(), {}, "draws random numbers without chance()"),
    ],
)
def test_a_fallback_to_branching_is_announced(env, options, reason, caplog):
    with caplog.at_level(logging.WARNING):
        truth = wb.true_credit(RANDOM, env, wb.rollout(RANDOM, env, 2, 2), branches=4, **options)
    assert caplog.text.count("falls back to branching") == 1 and reason in caplog.text and reason in repr(truth)
    assert max(flat(truth.stderr)) > 0


def test_free_text_branches_from_saved_rollouts(policy, tmp_path):
    sampling = wb.Sampling(max_new_tokens=2)
    wb.rollout(policy, Chat(2), 1, 2, sampling=sampling).save(tmp_path / "r.jsonl")
    rollouts = wb.Rollouts.load(tmp_path / "r.jsonl")
    truth = wb.true_credit(policy, Chat(2), rollouts, branches=4)
    assert truth.reasons == ["a turn is free text"]
    for episode, values, advantages in zip(rollouts.episodes, truth.values[0], truth.advantages[0], strict=True):
        assert values[0] + sum(advantages) == pytest.approx(episode.reward)


class Counting:
    def __call__(self, turn, episode):
        return 0.0

    def state_dict(self):
        return {}


def test_what_has_no_true_credit_is_refused(policy):
    rollouts = wb.rollout(policy, Guess(), 1, 2)
    for arguments, options, message in [
        ((perturbed(policy), Guess()), {}, "other weights"),
        ((RANDOM, Guess()), {}, "other weights"),
        ((policy, Guess()), {"sampling": wb.Sampling(0.5)}, "temperature=1.0, not 0.5"),
        ((policy, Guess()), {"rewards": [wb.group_reward(lambda group: [0, 0])]}, "is a group reward"),
        ((policy, Guess()), {"rewards": [wb.turn_reward(Counting())]}, "keeps state"),
        ((policy, Guess()), {"rewards": [wb.episode_reward(lambda episode: None)]}, "is not scored by"),
        ((policy, KeyDoor(2, 0)), {}, "cannot be replayed"),
    ]:
        with pytest.raises(wb.UsageError, match=message):
            wb.true_credit(*arguments, rollouts, **options)


def test_global_randomness_is_never_called_exact():
    class Careless(Gamble):
        def toss(self):
            return random.random() < self.odds

    random.seed(0)
    with pytest.raises(wb.UsageError, match=r"cannot be replayed.*self.chance"):
        wb.true_credit(RANDOM, Careless(), wb.rollout(RANDOM, Careless(), 2, 16))


@pytest.mark.parametrize("max_nodes", [5000, 20, 0])
def test_every_fork_is_closed_once(max_nodes):
    class Tracked(Gamble):
        shared = ("open",)

        def __init__(self):
            self.open = []

        def reset(self, task):
            self.open.append(self)
            return super().reset(task)

        def fork(self):
            self.open.append(twin := super().fork())
            return twin

        def close(self):
            self.open.remove(self)

    env = Tracked()
    wb.true_credit(RANDOM, env, wb.rollout(RANDOM, env, 1, 2), max_nodes=max_nodes, branches=2)
    assert env.open == []


def test_a_failed_episode_gets_no_credit():
    rollouts = wb.rollout(RANDOM, Guess(), 1, 2)
    rollouts[0].episodes[0].status = "error"
    truth = wb.true_credit(RANDOM, Guess(), rollouts)
    assert (
        set(truth.advantages[0][0]) == {0} and all(map(math.isnan, truth.stderr[0][0])) and any(truth.advantages[0][1])
    )


@wb.estimator
def last_turn_only(group):
    mean = np.mean([episode.reward for episode in group.episodes])
    return [[0.0] * (len(episode.turns) - 1) + [episode.reward - mean] for episode in group.episodes]


def test_rloo_is_unbiased_and_wrong_estimators_are_caught(policy):
    def scaled(factor):
        return lambda rollouts: [[[factor * a for a in row] for row in t] for t in wb.credit.RLOO()(rollouts)]

    estimators = {"rloo": "rloo", "drgrpo": "drgrpo", "doubled": scaled(2), "backwards": scaled(-1)}
    estimators |= {"no baseline": lambda rollouts: [[e.reward + 3 for e in group.episodes] for group in rollouts]}
    estimators |= {"last turn": last_turn_only}
    table = wb.check_estimators(policy, Gamble(), estimators, tasks=TASKS[1:], batches=600, sampling=wb.Sampling(2.0))
    assert table["verdict"].tolist() == ["unbiased", "rescaled", "rescaled", "biased", "unbiased", "biased"]
    for name, scale in (("rloo", 1), ("drgrpo", 7 / 8), ("doubled", 2), ("backwards", -1)):
        row = table.loc[name]
        assert abs(row.scale - scale) < 3 * row.scale_stderr and row.cosine == pytest.approx(np.sign(scale), abs=2e-3)
    assert table.variance["doubled"] == pytest.approx(table.variance["rloo"])
    assert table.variance["no baseline"] > 2 * table.variance["rloo"]


def test_the_verdict_on_rloo_does_not_depend_on_the_seed():
    env = FrozenLake(size=2, holes=1, slip=0.3, max_turns=2)
    verdicts = {
        wb.check_estimators(RANDOM, env, "rloo", tasks=2, batches=100, seed=s).verdict.item() for s in range(10)
    }
    assert verdicts == {"unbiased"}


def test_the_variance_is_that_of_a_known_case():
    """Two arms pay 1 and 0. A pair gives the gradient 2g if it differs and 0 if not, so the variance is g^2."""

    class Arms(wb.Env):
        def reset(self, task):
            return wb.Step("Which?", choices=["0", "1"])

        def step(self, action):
            return wb.Step("", float(action), done=True)

    row = wb.check_estimators(RANDOM, Arms(), "rloo", tasks=1, group_size=2, batches=4000).iloc[0]
    assert row.variance == pytest.approx(1, abs=0.1) and row.verdict == "unbiased"


@pytest.mark.parametrize(
    ("env", "estimator", "options", "message"),
    [
        (Gamble(), "grpo", {"sampling": wb.Sampling(0)}, "Greedy sampling has no policy gradient"),
        (Gamble(), "grpo", {"space": "adapter"}, "needs a wb.Policy"),
        (Gamble(), "grpo", {"space": "tokens"}, "observation"),
        (Gamble(), "grpo", {"env_weight": 0}, "true gradient is 0"),
        (Gamble(), wb.estimator(lambda group: [math.nan] * 8), {}, "'<lambda>' gave nan"),
        (Gamble(), [], {}, "at least one estimator"),
    ],
)
def test_an_impossible_check_names_the_cause(env, estimator, options, message):
    with pytest.raises(wb.UsageError, match=message):
        wb.check_estimators(RANDOM, env, estimator, **options)


def test_noise_is_not_called_bias():
    class Noisy(wb.Env):
        def reset(self, task):
            return wb.Step("Which?", choices=["a", "b"])

        def step(self, action):
            return wb.Step("", 0.002 * (action == "a") + self.chance({0: 0.5, 1: 0.5}), done=True)

    estimators = {"rloo": "rloo", "silent": lambda rollouts: [[0.0] * 8 for _ in rollouts]}
    for seed in range(3):
        table = wb.check_estimators(RANDOM, Noisy(), estimators, tasks=1, batches=100, seed=seed)
        assert table.verdict.tolist() == ["too noisy", "biased"]


def test_a_wrapped_generator_is_noticed_and_redrawn():
    class Wrapper(wb.Env):
        max_turns = 3

        def reset(self, task):
            self.parts = {"inner": PrivateGamble()}
            return self.parts["inner"].reset(task)

        def step(self, action):
            return self.parts["inner"].step(action)

    rollouts = wb.rollout(RANDOM, Wrapper(), 1, 4)
    assert wb.true_credit(RANDOM, Wrapper(), rollouts) == wb.true_credit(RANDOM, PrivateGamble(), rollouts)


def test_an_environment_that_cannot_be_copied_is_forked_by_replay(tmp_path):
    class Locked(Gamble):
        def reset(self, task):
            self.lock = threading.Lock()
            return super().reset(task)

        def step(self, action):
            return replace(super().step(action), state=wb.Sampling())  # an object, which is saved as its repr

    wb.rollout(RANDOM, Locked(), 1, 4).save(tmp_path / "r.jsonl")
    rollouts = wb.Rollouts.load(tmp_path / "r.jsonl")
    assert flat(wb.true_credit(RANDOM, Locked(), rollouts).advantages) == pytest.approx(brute_force(uniform, rollouts))
    assert "no fault" in repr(wb.check_env(Locked()))


@pytest.mark.parametrize("max_nodes", [5000, 0])
def test_a_lookahead_is_a_potential_and_changes_no_credit(max_nodes):
    rollouts, options = wb.rollout(RANDOM, env := KeyDoor(2, 1), 1, 4), {"max_nodes": max_nodes, "branches": 4}
    shaped = wb.true_credit(RANDOM, env, rollouts, rewards=[wb.rewards.lookahead(env, branches=1)], **options)
    assert flat(shaped.advantages) == pytest.approx(flat(wb.true_credit(RANDOM, env, rollouts, **options).advantages))


def test_branches_keep_the_recorded_limits_and_other_shaping_is_noted(policy, caplog):
    rollouts = wb.rollout(policy, Chat(1), 1, 2, sampling=wb.Sampling(max_new_tokens=3))
    truth = wb.true_credit(policy, Chat(1), rollouts, rewards=[wb.rewards.length_cost()], env_weight=0, branches=2)
    assert flat(truth.values) == [-3, -3] and "not for the rewards" not in caplog.text
    wb.true_credit(RANDOM, Gamble(), wb.rollout(RANDOM, Gamble(), 1, 8).score(env_weight=10))
    assert "not for the rewards that scored these rollouts" in caplog.text


@pytest.mark.parametrize("max_nodes", [5000, 0])
def test_tasks_with_other_instructions_are_not_averaged(max_nodes):
    class Told(Gamble):
        def reset(self, task):
            self.instructions = f"This is table {task.seed}."
            return super().reset(task)

        def toss(self):
            return self.odds > 0.4

    rollouts = wb.rollout(RANDOM, Told(), TASKS[:2], 2)
    truth = wb.true_credit(RANDOM, Told(), rollouts, over="tasks", max_nodes=max_nodes)
    assert truth.values[0][0][0] < 0 < truth.values[1][0][0]


def test_an_environment_that_raises_is_named_with_the_actions():
    class Brittle(Gamble):
        def toss(self):
            raise KeyError("no coin")

    rollouts = wb.rollout(wb.Random(), Brittle(), TASKS[:1], 8)
    with pytest.raises(wb.UsageError, match=r"(?s)\['bet'\] on task '0' failed.*no coin"):
        wb.true_credit(RANDOM, Brittle(), rollouts)
