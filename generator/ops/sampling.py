"""What the ops share in choosing what to time."""

import math
import random

from quack_aot.core.problem import DTYPES

TUNED_DTYPE = "bf16"


def twins(name: str) -> list[str]:
    return [name.replace(TUNED_DTYPE, dtype) for dtype in DTYPES if dtype != TUNED_DTYPE]


def original(name: str) -> str:
    """The kernel or problem whose timings a twin takes, or else itself."""
    for dtype in DTYPES:
        name = name.replace(f"_{dtype}_", f"_{TUNED_DTYPE}_")
    return name


def size_between(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform. Most sizes are round, as most real ones are."""
    size = math.exp(rng.uniform(math.log(low), math.log(high)))
    octave = 2 ** int(math.log2(size))
    unit = rng.choice((octave, octave, octave // 2, octave // 8, min(octave, 8), 1)) or 1
    return round(size / unit) * unit
