"""Whatever takes an estimator takes its name."""

import pytest

import agentrl_wb as wb

TAKERS = {
    "ByVariant": wb.credit.ByVariant,
    "AReW": lambda base: wb.credit.AReW(base=base),
    "Replay": lambda credit: wb.losses.Replay(credit=credit),
    "make": wb.credit.make,
    "advantages": lambda estimator: wb.Rollouts.example().advantages(estimator),
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_a_name_stands_for_the_estimator(take):
    assert take("RLOO") == take("rloo") == take(wb.credit.RLOO()) != take("gigpo")
    with pytest.raises(wb.UsageError, match="Did you mean 'grpo'"):
        take("gpro")
    with pytest.raises(wb.UsageError, match=r"such as wb.credit.GRPO\(\), or its name"):
        take(wb.credit.GRPO)
