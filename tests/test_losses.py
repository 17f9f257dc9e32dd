"""Loss terms against reference values, and through the trainer."""

import json
import math
import random
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import Chat, Guess, flat, perturbed

import agentrl_wb as wb
from agentrl_wb.train.correction import truncated_weights
from agentrl_wb.train.learner import Learner, learn

SHORT = wb.Sampling(max_new_tokens=3)


def cases(name, **params):
    found = json.loads((Path(__file__).parent / "vectors" / f"{name}.json").read_text())["cases"]
    found = [case for case in found if params.items() <= case["params"].items()]
    return pytest.mark.parametrize("case", found, ids=lambda case: case["id"])


def unmasked(case, values):
    """The trained entries of a key of the input, or of nested expected values."""
    sequences = case["input"]["sequences"]
    rows = (
        [sequence.get(values, [1.0] * len(sequence["mask"])) for sequence in sequences]
        if isinstance(values, str)
        else values
    )
    kept = [
        x
        for sequence, row in zip(sequences, rows, strict=True)
        for x, on in zip(row, sequence["mask"], strict=True)
        if on
    ]
    return torch.tensor(kept, dtype=torch.float64)


def aggregate(term, case, losses):
    sizes = [sum(sequence["mask"]) for sequence in case["input"]["sequences"]]
    shares = torch.tensor(term.shares(range(len(sizes)), sizes), dtype=torch.float64)
    return (losses * shares.repeat_interleave(torch.tensor(sizes))).sum()


def owners(case):
    rows = [[number] * len(sequence["mask"]) for number, sequence in enumerate(case["input"]["sequences"])]
    return unmasked(case, rows).long()


def check(term, case, **inputs):
    tokens = SimpleNamespace(logp=unmasked(case, "logp").requires_grad_(), metrics={}, **inputs)
    tokens.samples, tokens.sample = case["input"]["sequences"], owners(case)
    tokens.summed = partial(wb.losses.Tokens.summed, tokens)
    loss = aggregate(term, case, term.per_token(tokens) * unmasked(case, "is_weights"))
    loss.backward()
    assert loss.item() == pytest.approx(case["expected"]["loss"], abs=1e-6, rel=1e-6)
    torch.testing.assert_close(tokens.logp.grad, unmasked(case, case["expected"]["grad_logp"]), atol=1e-6, rtol=1e-6)
    return tokens


@cases("loss_ppo_clip")
def test_clipped_matches_the_reference(case):
    check_policy_loss(wb.losses.Clipped, case)


@cases("loss_gspo")
def test_gspo_matches_the_reference(case):
    check_policy_loss(wb.losses.GSPO, case)


@cases("loss_cispo")
def test_cispo_matches_the_reference(case):
    check_policy_loss(wb.losses.CISPO, case)


def check_policy_loss(kind, case):
    inputs = {"old_logp": unmasked(case, "old_logp"), "advantages": unmasked(case, "advantages")}
    tokens = check(kind(**case["params"]), case, **inputs)
    assert tokens.metrics["clip_fraction"].double().mean() == pytest.approx(case["expected"]["clip_fraction"], abs=1e-6)


@cases("loss_kl")
def test_kl_matches_the_reference(case):
    check(wb.losses.KL(**case["params"]), case, reference=None, under=lambda _: unmasked(case, "ref_logp"))


@cases("loss_aggregation")
def test_aggregations_match_the_reference(case):
    for name, expected in case["expected"].items():
        term = wb.losses.Loss(aggregation=name, **case["params"])
        assert aggregate(term, case, unmasked(case, "token_loss")).item() == pytest.approx(expected, abs=1e-6)


def update(policy, rollouts, *losses):
    ones = rollouts.advantages(lambda batch: [[1.0] * len(g.episodes) for g in batch], "token")
    return learn(Learner(policy, losses, 1e-3, 0), rollouts, ones, 0)


def test_forced_tokens_are_masked_before_anything_is_computed(policy):
    rollouts = wb.rollout(policy, wb.envs.Courier(), 1, 4)
    expected = update(policy, rollouts, wb.losses.Clipped())
    for call in (call for episode in rollouts.episodes for call in episode.calls):
        call.logprobs = [value or -100.0 for value in call.logprobs]
    assert update(policy, rollouts, wb.losses.Clipped()) == expected
    assert expected["loss"] == pytest.approx(-1, abs=1e-4)  # forced tokens are not in the denominator either


def test_a_small_gap_does_not_silence_a_long_episode(policy):
    rollouts = wb.rollout(policy, Chat(turns=1), 1, 1, sampling=wb.Sampling(max_new_tokens=500))
    (call,) = rollouts.episodes[0].calls
    call.logprobs = [value + 0.01 for value in call.logprobs]
    found = update(policy, rollouts, wb.losses.Clipped())
    assert (found["tokens/trained"], found["clip_fraction"]) == (500, 0)
    assert (found["loss"], found["logprob_gap"]) == pytest.approx((-math.exp(-0.01), 0.01), abs=1e-4)


def test_a_gradient_that_is_not_finite_never_reaches_the_optimiser(train, caplog):
    class Broken(wb.losses.Loss):
        def per_token(self, tokens):
            return (tokens.logp * 0).sqrt()

    trainer = train(losses=[Broken()])
    before = trainer.policy.version
    run = trainer.fit(2)
    assert run.policy().version == before and run.metrics["skipped"].tolist() == [1, 1]
    assert "not finite" in caplog.text


def test_excluded_episodes_leave_the_denominator(train, caplog, tmp_path):
    def finished(rollouts):
        return rollouts.filter(lambda episode: episode.status == "done")

    run = train(
        Guess(), transforms=[finished], group_size=16, credit=lambda b: [[1.0] * len(g.episodes) for g in b]
    ).fit(1)
    kept = [e for group in finished(run.rollouts()) if len(group.episodes) > 1 for e in group.episodes]
    assert 0 < len(kept) < 32
    assert run.metrics["tokens/trained"][0] == sum(len(episode.turns) for episode in kept)
    assert run.metrics["loss/clipped"][0] == pytest.approx(-1, abs=1e-4)

    run = train(Chat(), transforms=[finished], sampling=SHORT, dir=tmp_path / "none").fit(1)
    assert run.metrics["skipped"].tolist() == [1] and "Step 1 is skipped" in caplog.text


def test_ratio_losses_refuse_calls_without_logprobs(policy):
    with pytest.raises(wb.UsageError, match="Expert was not sampled with ids and log-probs"):
        update(policy, wb.rollout(wb.Expert(), wb.envs.Courier(), 1, 2), wb.losses.Clipped())


def test_entropy_rises_under_its_bonus_without_any_reward(train):
    entropy = (
        train(Guess(), env_weight=0, losses=[wb.losses.Clipped(), wb.losses.Entropy(1.0)], lr=1e-3).fit(12).metrics
    )
    assert entropy["entropy"].iloc[-1] > entropy["entropy"].iloc[0] + 0.1 and set(entropy["signal"]) == {0}


def test_kl_is_measured_from_the_policy_that_was_passed_in(policy, train):
    losses = [wb.losses.Clipped(), wb.losses.KL(0.1)]
    kl = train(Chat(), perturbed(policy), losses=losses, sampling=SHORT).fit(3).metrics["loss/kl"]
    assert kl[0] < 1e-8 and kl[2] > 1e-3


def test_a_term_can_rescore_under_another_prompt(policy):
    hint = {"role": "user", "content": "The answer is 3."}
    rollouts = wb.rollout(policy, Guess(), 1, 2)

    class Hinted(wb.losses.Loss):
        def per_token(self, tokens):
            return tokens.under(tokens.reference, lambda messages: [*messages, hint]) + 0 * tokens.logp

    found = update(policy, rollouts, Hinted())
    for turn in (turn for episode in rollouts.episodes for turn in episode.turns):
        turn.calls = [replace(call, messages=[*call.messages, hint], token_ids=[]) for call in turn.calls]
    assert found["loss"] == pytest.approx(sum(flat(policy.logprobs(rollouts))) / found["tokens/trained"], abs=1e-4)


def test_a_term_can_bring_parameters_and_samples(policy, train):
    class Value(wb.losses.Loss):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Parameter(torch.zeros(32))

        def parameters(self):
            return [self.head]

        def per_token(self, tokens):
            return (tokens.hidden @ self.head - 1).square()

    @dataclass
    class Recite(wb.losses.Likelihood):
        def samples(self, rollouts, advantages):
            return [wb.losses.Sample(wb.Call(messages=[{"role": "user", "content": "Say hi."}], text="hi"))]

    first, second = Value(), Value()
    train = partial(train, policy=wb.Policy(policy.name, dtype="bfloat16"))
    metrics = train(Guess(), losses=[first, Recite()]).fit(4).metrics
    assert metrics["loss/value"][3] < metrics["loss/value"][0] and metrics["loss/recite"][3] < metrics["loss/recite"][0]
    train(Guess(), losses=[second, Recite()]).fit(4)
    assert torch.equal(first.head, second.head) and second.head.any()


def test_a_wrong_shape_names_the_term(train):
    class Mean(wb.losses.Loss):
        def per_token(self, tokens):
            return tokens.logp.mean()

    with pytest.raises(wb.UsageError, match=r"Mean\.per_token gave \(\)"):
        train(losses=[Mean()]).fit(1)


@cases("truncated_is")
def test_truncated_weights_match_the_reference(case):
    gaps, params = unmasked(case, "old_logp") - unmasked(case, "sampler_logp"), case["params"]
    calls = owners(case) if params["level"] == "sequence" else None
    found = truncated_weights(gaps, params["cap"], calls, params["normalize"])
    torch.testing.assert_close(found, unmasked(case, case["expected"]["weights"]), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_the_shares_of_a_mean_add_up_to_one(seed):
    rng = random.Random(seed)
    episodes = [rng.randrange(4) for _ in range(8)]
    sizes = [1] + [rng.randrange(4) for _ in range(7)]  # some samples have no decision
    for aggregation in ("token-mean", "seq-mean-token-mean"):
        shares = wb.losses.Loss(aggregation=aggregation).shares(episodes, sizes)
        assert sum(share * size for share, size in zip(shares, sizes, strict=True)) == pytest.approx(1)
