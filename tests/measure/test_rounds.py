"""Side-by-side timing, on made-up samples."""

import math

import numpy as np
import pytest

from rlsched.measure.rounds import Effort, side_by_side, without_drift
from rlsched.measure.stalls import Stalled


def test_a_slow_spell_that_starts_within_a_round_does_not_change_the_order():
    # The spell covers four of the first kernel's seven samples and three of the second's, so medians would swap them.
    first, second = without_drift([[1.0] * 3 + [1.5] * 4, [1.1] * 4 + [1.65] * 3])
    assert (first, second) == pytest.approx((1, 1.1))


def test_ratios_are_found_through_drift_and_outliers():
    random, times = np.random.default_rng(0), np.array([1, 1.02, 1.04, 3])
    slowed = random.choice([1, 1.2, 1.5], 48) * np.where(random.random((4, 48)) < 0.15, 2, 1)
    found = np.array(without_drift((times[:, None] * slowed * random.lognormal(0, 0.01, (4, 48))).tolist()))
    np.testing.assert_allclose(found / found[0], times, rtol=0.007)


def test_stalled_samples_count_only_where_there_is_no_other():
    steady, stalled, untimed = without_drift([[Stalled(9), 2, Stalled(8)], [Stalled(7), Stalled(5), Stalled(6)], []])
    assert (steady, stalled, untimed) == (pytest.approx(2), 5, math.inf)
    assert isinstance(stalled, Stalled) and not isinstance(steady, Stalled)
    assert without_drift([[Stalled(3)]]) == [3] and without_drift([]) == []


@pytest.mark.parametrize(
    ("seconds", "deadline", "calls"), [(0, math.inf, "abba"), (60, math.inf, "abbaab"), (60, 0, "a")]
)
def test_rounds_alternate_and_end_by_effort_or_deadline(seconds, deadline, calls):
    made = []
    turns = [lambda name=name: made.append(name) or 1.0 for name in "ab"]
    assert side_by_side(turns, Effort(2, 3, seconds), deadline) == [1, 1 if "b" in calls else math.inf]
    assert "".join(made) == calls
