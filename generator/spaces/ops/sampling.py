"""Drawing the sizes of problems."""

import math
import random


def log_uniform(rng: random.Random, low: int, high: int) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def any_size_between(rng: random.Random, low: int, high: int) -> int:
    return round(log_uniform(rng, low, high))


def size_between(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform. Most sizes are round, as most real ones are."""
    size = log_uniform(rng, low, high)
    octave = 2 ** int(math.log2(size))
    unit = rng.choice((octave, octave, octave // 2, octave // 8, min(octave, 8), 1)) or 1
    return round(size / unit) * unit
