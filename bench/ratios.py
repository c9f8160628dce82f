"""Ratios with their 95% intervals, and the controls that say whether to believe them."""

from dataclasses import dataclass
from math import comb, inf
from statistics import median
from typing import Sequence


@dataclass(frozen=True)
class Interval:
    """A median, and the range that holds the true one 95 times in 100."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        width = max(self.value - self.low, self.high - self.value)
        if width == inf:
            return f"{self.value:.2f} ±?"
        digits = 3 if width < 0.0095 else 2
        return f"{self.value:.{digits}f} ±{width:.{digits}f}"


def median_interval(values: Sequence[float]) -> Interval:
    """Goes by ranks alone, so it assumes nothing of the noise. Under six values, there is no interval."""
    ordered, count = sorted(values), len(values)
    outside, chance = 0, 0.0
    while (chance := chance + comb(count, outside) / 2**count) <= 0.025:
        outside += 1
    if outside == 0:
        return Interval(median(ordered), -inf, inf)
    return Interval(median(ordered), ordered[outside - 1], ordered[-outside])


def ratio(values: Sequence[float], baseline: Sequence[float]) -> Interval:
    """Compares each value with the baseline's of the same round."""
    return median_interval([value / base for value, base in zip(values, baseline)])


@dataclass(frozen=True)
class Control:
    """A measurement whose true value is known. The tolerance is the least difference that its table speaks of."""

    measured: Interval
    tolerance: float
    expected: float = 1

    def is_sound(self) -> bool:
        return (
            self.expected - self.tolerance <= self.measured.low and self.measured.high <= self.expected + self.tolerance
        )
