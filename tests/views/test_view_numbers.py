"""For random rollouts, the numbers in the views are those of `score` and `advantages`."""

import copy
import random

import pytest
from random_rollouts import ESTIMATORS, REWARDS, best, random_rollouts
from reading_panels import blocks_of, grids, html_cells, words

import agentrl_wb as wb
from agentrl_wb.core.pages.blocks import Text
from agentrl_wb.core.pages.colours import signed

SEEDS = range(20)
WEIGHTS = [0, 0, 0.005, 0.015, 1, 2, -300]


def has_advantages(group, episode):
    return episode.valid and (len(group.episodes) == 1 or sum(other.valid for other in group.episodes) >= 2)


def sample(seed):
    """Rollouts, an estimator and some rewards. Every fifth seed has groups that take several pages."""
    rng = random.Random(seed)
    rollouts = random_rollouts(seed, 2, 18, 14) if seed % 5 == 4 else random_rollouts(seed)
    return rng, rollouts, ESTIMATORS[seed // 2 % len(ESTIMATORS)], rng.sample(REWARDS, rng.randint(1, 3))


def assert_panel(view, place, scored, estimator, tolerance=0.0):
    """Every turn of `scored` is in one page of the panel at `place`, with its advantage or with none."""
    advantages = scored.advantages(estimator)
    places = [(g, e) for g, group in enumerate(scored) for e in range(len(group.episodes))]
    seen = []
    for page in range(view._page.count):
        grid = list(grids(view.set(page=page)).values())[place]
        for cell in (cell for row in grid.cells for cell in row):
            g, e = places[cell.sets["episode"]]
            t = cell.sets["turn"]
            seen.append((g, e, t))
            episode = scored[g].episodes[e]
            if not has_advantages(scored[g], episode):
                assert (cell.text, cell.value) == ("\u2013", None)
            elif cell.value is None:
                assert not any(call.trainable for call in episode.turns[t].calls)
                assert tolerance or cell.text == f"({signed(advantages[g][e][t])})"
            else:
                assert abs(cell.value - advantages[g][e][t]) <= tolerance
                assert cell.text == signed(cell.value)
    assert sorted(seen) == [(g, e, t) for g, e in places for t in range(len(scored[g].episodes[e].turns))]
    assert html_cells(view, grid.title) == [[cell.text for cell in row] for row in grid.cells]


def ranks(scored):
    found = {}
    for g, group in enumerate(scored):
        returns = {e: episode.reward for e, episode in enumerate(group.episodes) if has_advantages(group, episode)}
        found |= {(g, e): 1 + sum(other > own + 1e-10 for other in returns.values()) for e, own in returns.items()}
    return found


def signs(scored, estimator):
    return {
        (g, e, t): 0 if abs(value) <= 1e-9 else value > 0 or -1
        for g, table in enumerate(scored.advantages(estimator))
        for e, row in enumerate(table)
        for t, value in enumerate(row)
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_the_credit_map_has_the_advantages(seed):
    rng, rollouts, estimator, rewards = sample(seed)
    scored = rollouts.score(*(rng.choice(WEIGHTS) * reward for reward in rewards))
    view = wb.views.credit(scored, {"one": estimator, "other": "drgrpo"})
    assert_panel(view, -2, scored, estimator)
    assert_panel(view, -1, scored, wb.credit.DrGRPO())


@pytest.mark.parametrize("seed", SEEDS)
def test_the_lab_has_the_numbers_of_scoring_afresh(seed):
    rng, rollouts, estimator, rewards = sample(seed)
    untouched = copy.deepcopy(rollouts)
    lab = wb.views.reward_lab(rollouts, [0.1 * reward for reward in rewards], credit=estimator)
    for _ in range(3):
        weights = {name: rng.choice(WEIGHTS) for name in ("env", *(reward.name for reward in rewards))}
        scored = rollouts.score(*(weights[reward.name] * reward for reward in rewards), env_weight=weights["env"])
        assert_panel(lab.set(**weights), -1, scored, estimator)

        old_ranks, new_ranks = ranks(rollouts), ranks(scored)
        old_signs, new_signs = signs(rollouts, estimator), signs(scored, estimator)
        assert lab.reranked == sorted(at for at in old_ranks | new_ranks if old_ranks.get(at) != new_ranks.get(at))
        assert lab.flipped == [at for at in old_signs if old_signs[at] != new_signs[at]]
        assert f"{len(lab.reranked)} of {len(rollouts.episodes)} episodes change rank" in words(lab)
        assert f"{len(lab.flipped)} of {len(old_signs)} turns change sign" in words(lab)
        lost = len(old_ranks.keys() - new_ranks.keys())
        assert f"Training loses {lost} episode" in words(lab) if lost else "loses" not in words(lab)
    assert_panel(lab, -2, rollouts.score(), estimator)
    assert rollouts == untouched


@pytest.mark.parametrize("seed", SEEDS)
def test_the_lab_reweights_the_rewards_that_rollouts_hold(seed):
    rng, rollouts, estimator, rewards = sample(seed)
    rewards = [reward for reward in rewards if reward is not best]
    recorded = rollouts.score(*(0.05 * reward for reward in rewards), env_weight=rng.choice([0, 1, 0.3]))
    lab = wb.views.reward_lab(recorded, credit=estimator)
    assert_panel(lab, -1, recorded, estimator)
    assert_panel(lab, -2, rollouts, estimator)

    weights = {name: rng.choice(WEIGHTS) for name in ("env", *(reward.name for reward in rewards))}
    scored = rollouts.score(*(weights[reward.name] * reward for reward in rewards), env_weight=weights["env"])
    assert_panel(lab.set(**weights), -1, scored, estimator, tolerance=1e-6)


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_an_open_episode_has_its_rewards_and_advantages(seed):
    _, rollouts, estimator, rewards = sample(seed)
    scored = rollouts.score(*(0.015 * reward for reward in rewards))
    rows = [row for table in scored.advantages(estimator) for row in table]
    groups = [group for group in scored for _ in group.episodes]
    views = [
        wb.views.episode(scored, credit=estimator),
        wb.views.credit(scored, estimator).set(turns="all"),
        wb.views.reward_lab(rollouts, rewards, credit=estimator).set(turns="all", **{r.name: 0.015 for r in rewards}),
    ]
    for view in views:
        for number, episode in list(enumerate(scored.episodes))[:: 1 + len(rows) // 12]:
            expected = []
            for turn, advantage in zip(episode.turns, rows[number], strict=True):
                is_compared = len(groups[number].episodes) > 1
                expected += (
                    [("advantage", advantage)] if is_compared and has_advantages(groups[number], episode) else []
                )
                expected += [(name, value) for name, value in turn.rewards.items() if value]
            texts = blocks_of(view.set(episode=number), Text)
            titles = [text for text in texts if str(text).startswith("Turn ") and text.spans[0].sets]
            chips = [span for title in titles for span in title.spans if span.style == "chip"]
            assert [(chip.text.split()[-2], float(chip.title)) for chip in chips] == expected
        assert all(chip.text in view.html() for chip in chips)
