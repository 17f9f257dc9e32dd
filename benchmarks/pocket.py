"""What the pocket model can read, on pairs of words that its corpus never joins. Each figure has a control."""

import argparse
import random
import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import agentrl_wb as wb
from agentrl_wb.core.sampler import Request
from agentrl_wb.probes import PROBES

sys.path.insert(0, str(Path(__file__).parents[1] / "data" / "pretraining"))
from corpus import is_held_out
from words import ACTIONS, ANIMALS, CONTENT, PLACES, THINGS


class Question(NamedTuple):
    """`clue` holds the answer, and the control leaves it out."""

    clue: str
    text: str
    answer: str
    choices: list[str] | None


def unseen_pairs(rng: random.Random, firsts: list[str], seconds: list[str], count: int) -> dict[str, str]:
    pairs: dict[str, str] = {}
    while len(pairs) < count:
        first, second = rng.choice(firsts), rng.choice(seconds)
        if is_held_out(first, second) and second not in pairs.values():
            pairs[first] = second
    return pairs


def advice(rng: random.Random) -> Question:
    pairs = unseen_pairs(rng, ANIMALS, ACTIONS, 4)
    sign = rng.choice(list(pairs))
    return Question(f"Advice: choose {pairs[sign]}.", f"The sign says {sign}.", pairs[sign], list(pairs.values()))


def lookup(rng: random.Random) -> Question:
    pairs = unseen_pairs(rng, THINGS, PLACES, 4)
    facts = " ".join(f"The {thing} is on the {place}." for thing, place in pairs.items())
    thing = rng.choice(list(pairs))
    return Question(facts, f"Where is the {thing}?", pairs[thing], list(pairs.values()))


def rules(rng: random.Random) -> Question:
    pairs = unseen_pairs(rng, ANIMALS, ACTIONS, 4)
    lines = "\n".join(f"If the sign says {sign}, choose {action}." for sign, action in pairs.items())
    sign = rng.choice(list(pairs))
    return Question(f"Advice:\n{lines}\n", f"\nThe sign says {sign}.", pairs[sign], list(pairs.values()))


def copying(rng: random.Random) -> Question:
    span = " ".join(rng.sample(CONTENT, 4))
    return Question(f"Repeat: {span}", "", span, None)


def accuracy(policy: wb.Policy, questions: list[Question], with_clue: bool = True) -> float:
    """The share of right answers, sampled at temperature 1."""
    sampling = wb.Sampling(max_new_tokens=8)
    requests = []
    for seed, question in enumerate(questions):
        prompt = f"{question.clue if with_clue else ''} {question.text}".strip().replace("\n \n", "\n\n")
        requests.append(Request(wb.Ask(prompt or "Repeat:", choices=question.choices), seed, sampling))
    with policy.session() as answer:
        calls = answer(requests)
    return fmean(call.text == question.answer for call, question in zip(calls, questions, strict=True))


def largest_lean(policy: wb.Policy, name: str) -> float:
    """How far any choice in a probe's first states is from even odds."""
    probe = wb.probes.make(name)
    asks = [ask for task in probe.held_out() for ask in probe.asks(probe.start(task))]
    if name == "recall":  # its only decision is the last
        asks = [probe.asks(probe.start(task)._replace(room=probe.rooms))[0] for task in probe.held_out()]
    with policy.listing() as listing:
        listed = listing([Request(ask, 0, wb.Sampling()) for ask in asks])
    return max(abs(share - 1 / len(replies)) for replies in listed for _, share in replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder from data/pretraining/pretrain.py; the default is wb.pocket()")
    parser.add_argument("--questions", type=int, default=1000)
    arguments = parser.parse_args()
    policy = wb.Policy(arguments.model, dtype="float32") if arguments.model else wb.pocket()
    print(f"{policy.model.num_parameters():,} parameters")
    rng = random.Random(0)
    for skill in (advice, lookup, rules, copying):
        questions = [skill(rng) for _ in range(arguments.questions)]
        control = accuracy(policy, questions, with_clue=False)
        print(f"{skill.__name__}: {accuracy(policy, questions):.1%}; without the clue {control:.1%}")
    print("largest distance from even odds:", {name: round(largest_lean(policy, name), 3) for name in PROBES})


if __name__ == "__main__":
    main()
