"""Judging second races, in which the old choice and the new one each run twice."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MIN_NOISE = 0.005
SPREADS = 2
"""A gain counts if it is this many standard deviations."""

Pair = Sequence[float]
"""One contestant's two scores. Less is better."""


class Verdict(NamedTuple):
    gain: float
    """The log of the old score over the new."""
    noise: float

    @property
    def wins(self) -> bool:
        return self.gain > self.noise

    @property
    def loses(self) -> bool:
        return self.gain < -self.noise


def scatter(pair: Pair) -> float:
    return abs(math.log(pair[0] / pair[1]))


def usual_noise(pairs: Iterable[Pair]) -> float:
    """From all of a run's races, as one contestant's two scores may agree by chance."""
    typical = statistics.median([*map(scatter, pairs)] or [0])
    return max(MIN_NOISE, SPREADS * 1.05 * typical)  # a gain's deviation is 1.05 such medians


def judge(old: Pair, new: Pair, usual: float = MIN_NOISE) -> Verdict:
    gain = math.log(statistics.geometric_mean(old) / statistics.geometric_mean(new))
    return Verdict(gain, max(usual, scatter(old), scatter(new)))


def overall(verdicts: Sequence[Verdict]) -> Verdict:
    """Of a cost model, from a sample of problems. Which were drawn is part of the noise."""
    if len(verdicts) < 2:
        return Verdict(0, math.inf)
    gains = [x.gain for x in verdicts]
    timing = math.hypot(*(x.noise for x in verdicts)) / len(gains)
    sampling = SPREADS * statistics.stdev(gains) / math.sqrt(len(gains))
    return Verdict(statistics.fmean(gains), max(timing, sampling))
