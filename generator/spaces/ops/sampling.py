"""Drawing the sizes of problems."""

import math
import random


def any_size_between(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def size_between(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform. Most sizes are round, as most real ones are."""
    size = math.exp(rng.uniform(math.log(low), math.log(high)))
    octave = 2 ** int(math.log2(size))
    unit = rng.choice((octave, octave, octave // 2, octave // 8, min(octave, 8), 1)) or 1
    return round(size / unit) * unit
