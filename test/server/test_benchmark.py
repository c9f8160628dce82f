"""The benchmark's statistics, and its refusal to publish noise."""

import random
import sys

from harness import ROOT

sys.path.append(str(ROOT))

from bench.ratios import Control, median_interval, ratio  # noqa: E402


def test_interval_holds_the_true_median_95_times_in_100():
    rng = random.Random(0)
    intervals = [median_interval([rng.lognormvariate(0, 1) for _ in range(40)]) for _ in range(2000)]
    assert 0.95 <= sum(interval.low <= 1 <= interval.high for interval in intervals) / 2000 <= 0.975


def test_control_must_be_both_near_and_narrow():
    base = [1.0] * 20
    assert Control(ratio([0.99, 1.01] * 10, base), 0.03).is_sound()
    assert not Control(ratio([1.04] * 20, base), 0.03).is_sound()
    assert not Control(ratio([0.9, 1.1] * 10, base), 0.03).is_sound()
    assert not Control(ratio([1.0] * 5, base), 0.03).is_sound()
