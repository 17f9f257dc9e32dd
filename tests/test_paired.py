"""Paired gains and Holm's correction, on seeded random scores."""

import math

import numpy as np
import pytest
from scipy.stats import ttest_rel

from agentrl_wb.core.util.errors import UsageError
from agentrl_wb.experiments.paired import Gain, holm, paired_gain


@pytest.mark.parametrize("count", [2, 3, 5, 20])
def test_a_gain_is_the_paired_t_test_whatever_luck_the_arms_share(count):
    a, b, luck = np.random.default_rng(count).normal(size=(3, count))
    found = paired_gain(a + 10 * luck, b + 10 * luck)
    expected = ttest_rel(a, b)
    assert (found.low, found.high, found.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    assert (found.gain, found.n) == (pytest.approx(a.mean() - b.mean()), count)
    swapped = paired_gain(b, a)
    assert (swapped.low, swapped.high, swapped.p) == pytest.approx((-found.high, -found.low, found.p))


def test_the_interval_covers_the_true_gain_at_its_rate_and_agrees_with_p():
    scores = np.random.default_rng(0).normal(size=(400, 2, 4))
    gains = [paired_gain(a + 1, b) for a, b in scores]
    assert 0.92 <= np.mean([found.low <= 1 <= found.high for found in gains]) <= 0.98
    assert all((found.p < 0.05) == (found.low > 0 or found.high < 0) for found in gains)


@pytest.mark.filterwarnings("error")
def test_one_seed_or_equal_differences_claim_no_certainty():
    alone = paired_gain([0.75], [0.5])
    assert (alone.gain, alone.n) == (0.25, 1)
    assert np.isnan([alone.low, alone.high, alone.p]).all()
    assert paired_gain([0.1 + 0.2, 0.5], [0.3, 0.5]) == Gain(0, 0, 0, 1, 2)
    assert paired_gain([0, 0], [0, 0]) == Gain(0, 0, 0, 1, 2)
    constant = paired_gain([0.3, 0.2, 0.8], [0.2, 0.1, 0.7])
    assert (constant.low, constant.high, constant.p) == pytest.approx((0.1, 0.1, 0.25))


@pytest.mark.parametrize("a, b", [([], []), ([1, 2], [1]), ([1, math.nan], [1, 2]), ([[1, 2]], [[1, 2]])])
def test_scores_that_do_not_pair_are_refused(a, b):
    with pytest.raises(UsageError, match="seed"):
        paired_gain(a, b)


@pytest.mark.parametrize("seed", range(5))
def test_holm_rejects_what_the_step_down_procedure_rejects(seed):
    values = np.random.default_rng(seed).random(12) ** 4
    adjusted = np.array(holm(values))
    assert (values <= adjusted).all() and (adjusted <= np.minimum(12 * values, 1)).all()
    for level in (0.01, 0.05, 0.5):
        rejected = set()
        for index in np.argsort(values):
            if values[index] > level / (12 - len(rejected)):
                break
            rejected.add(index)
        assert set(np.flatnonzero(adjusted <= level)) == rejected


def test_holm_holds_the_rate_of_any_false_finding():
    families = np.random.default_rng(0).random((2000, 12))
    assert 0.03 <= np.mean([min(holm(values)) < 0.05 for values in families]) <= 0.065


def test_holm_passes_over_nan_and_refuses_what_is_no_p_value():
    assert holm([math.nan, 0.02, 0.5]) == pytest.approx([math.nan, 0.04, 0.5], nan_ok=True)
    assert holm([]) == []
    with pytest.raises(UsageError, match="between 0 and 1"):
        holm([1.5])
