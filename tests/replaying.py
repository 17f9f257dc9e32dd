"""Record the tokens that a policy draws, and make a second run take the same ones.

Two ways to compute the same logits differ by rounding, and a draw that falls near the border between two tokens may
then pick either. Which draws do so depends on the CPU. So a test that compares two ways samples only once.
"""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

import agentrl_wb as wb


def place_of(uniform):
    """A name for one decision in any order of batching, since its uniform draw comes from the seed of its call."""
    return f"step {wb.current().step}, evaluating {wb.current().evaluating}, draw {uniform!r}"


def draw_with(monkeypatch, policy, sample):
    """Draw every token on the base of `policy` with `sample(head, hidden, allowed, temperatures, uniforms)`.

    Each engine has a head of its own, and all of them draw through `add_tokens`. Static decoding does not, so it is
    left out, and the plain path finishes its replies.
    """
    from agentrl_wb.models.gpu import decoding
    from agentrl_wb.models.local import generation

    add_tokens = generation.add_tokens

    def add_our_tokens(drafts, hidden, head):
        if head.layer is policy.base.head.layer:
            head = SimpleNamespace(layer=None, sample=partial(sample, head))
        add_tokens(drafts, hidden, head)

    monkeypatch.setattr(generation, "add_tokens", add_our_tokens)
    monkeypatch.setattr(decoding, "add_tokens", add_our_tokens)
    monkeypatch.setattr(decoding.StaticDecoding, "_try_to_decode", lambda *args: None)


@contextmanager
def recording(policy):
    """Gives a list that fills with `(place, token, log-prob)`, for `policy` and all adapters on its base."""
    draws = []

    def sample_and_record(head, hidden, allowed, temperatures, uniforms):
        picks = head.sample(hidden, allowed, temperatures, uniforms)
        for uniform, (token, logprob, _) in zip(uniforms, picks, strict=True):
            draws.append((place_of(uniform), token, logprob))
        return picks

    with pytest.MonkeyPatch.context() as patch:
        draw_with(patch, policy, sample_and_record)
        yield draws


@contextmanager
def replaying(policy, draws):
    """`policy` takes the tokens in `draws`, also when it is greedy, and computes its own log-probs for them.

    The block fails unless it uses exactly the recorded seeds, and gives each token its recorded log-prob.
    """
    assert draws, "No draws were recorded."
    recorded = {place: (token, logprob) for place, token, logprob in draws}
    assert len(recorded) == len(draws), "The recorded run made a call twice."
    used = set()

    def take_recorded(head, hidden, allowed, temperatures, uniforms):
        places = [place_of(uniform) for uniform in uniforms]
        assert set(places) <= recorded.keys(), "A call has a seed that the recorded run did not use."
        used.update(places)
        tokens, expected = zip(*(recorded[place] for place in places), strict=True)
        logprobs, entropies = head.score(hidden, allowed, [value or 1.0 for value in temperatures], tokens)
        assert logprobs.tolist() == pytest.approx(expected, abs=1e-4), "The two runs have other log-probs."
        return list(zip(tokens, logprobs.tolist(), entropies.tolist(), strict=True))

    with pytest.MonkeyPatch.context() as patch:
        draw_with(patch, policy, take_recorded)
        yield
    assert used == recorded.keys(), "The recorded run made calls that this one did not."
