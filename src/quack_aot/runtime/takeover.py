"""Where `patch` takes over from PyTorch on one GPU: only where we do not lose.

A layer is judged by that card's timings beside PyTorch. Where there are none near it, it is ours
on a Hopper card with a measured table, and PyTorch's on any other.
"""

import functools
import itertools
import math
import sys
from collections.abc import Iterable

from ..core.archs import ARCHS, STAND_INS, arch_of
from ..core.errors import DriverError, UnsupportedDeviceError
from ..core.settings import record_file
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.layer_problems import ModelLayer, Step, check_layer, is_empty, passes_of
from ..dispatch.speedups import TIE, Speedups
from ..packs.table import Timing
from .device import arch_for, get_device
from .driver import open_driver

__all__ = ["MAX_TOKENS", "ModelLayer", "Takeover", "verdict"]

HOPPER = (9, 0)
MAX_TOKENS = sys.maxsize
"""The end of an unbounded range."""
TRAINING_TOKENS = 256
"""From so many on, a call may be a training step's, so the backward pass counts too."""
JUDGED_TOKENS = frozenset(round(2 ** (i / 2)) for i in range(45))
"""A layer is judged at these, and at those that were timed. Others take the nearest's answer."""

Ranges = tuple[tuple[int, int], ...]


class Takeover:
    """What `patch` does on one GPU. It does not depend on the gradient mode."""

    def __init__(self, by_default: bool, speedups: Speedups, reason: str) -> None:
        """`by_default` says whether a layer is ours where nothing near it was timed."""
        self._by_default, self._speedups = by_default, speedups
        self.always = by_default and not speedups.losses
        """Every call is ours."""
        self.reason = "" if self.always else reason
        """Otherwise, one sentence: the card, why, and what changes it."""
        self._ranges: dict[ModelLayer, Ranges] = {}

    def token_ranges(self, layer: ModelLayer) -> Ranges:
        """The inclusive ranges of the number of rows, from 1 up, on which the layer is ours."""
        if layer not in self._ranges:
            check_layer(layer)
            self._ranges[layer] = self._find_ranges(layer)
        return self._ranges[layer]

    def _find_ranges(self, layer: ModelLayer) -> Ranges:
        if self.always or not self._speedups.timings or is_empty(layer):
            return ((1, MAX_TOKENS),) if self._by_default else ()
        steps = itertools.chain(*passes_of(layer, 1).training)
        judged = sorted(
            JUDGED_TOKENS.union(*(self._speedups.timed_tokens(x.problem) for x in steps))
        )
        ends = [math.isqrt(x * y) for x, y in itertools.pairwise(judged)]
        ranges: list[tuple[int, int]] = []
        for tokens, below, end in zip(judged, [0, *ends], [*ends, MAX_TOKENS], strict=True):
            if self._is_ours(layer, tokens):
                goes_on = ranges and ranges[-1][1] == below
                ranges.append((ranges.pop()[0] if goes_on else below + 1, end))
        return tuple(ranges)

    def _is_ours(self, layer: ModelLayer, tokens: int) -> bool:
        passes = passes_of(layer, tokens)
        inference, training = passes.inference, passes.training
        forward = [x for x in map(self._timing, inference) if x]
        if not forward or (len(forward) < len(inference) and not self._by_default):
            return self._by_default
        if loses(forward):
            return False
        return tokens < TRAINING_TOKENS or not loses(filter(None, map(self._timing, training)))

    def _timing(self, step: Step) -> Timing | None:
        found = [(x, timed) for timed in step if (x := self._speedups.estimate(timed.problem))]
        if not found:
            return None
        estimate, timed = min(found, key=lambda pair: pair[0].distance)
        return Timing(estimate.speedup * timed.pytorch_share, estimate.us * timed.calls)


def loses(steps: Iterable[Timing]) -> bool:
    """Whether they take us longer than PyTorch, all together and beyond the noise."""
    return sum((x.speedup - TIE) * x.us for x in steps) < 0


def is_ours_by_default(dispatcher: Dispatcher) -> bool:
    """Only Hopper's measured tables have been benchmarked as a whole. No user's pack counts."""
    table, is_hopper = dispatcher.table, HOPPER in ARCHS[dispatcher.gpu.arch].capabilities
    return is_hopper and table is not None and table.source == "measured"


@functools.cache
def verdict(ordinal: int) -> Takeover:
    """What `patch` does on a GPU. Only a damaged pack or a wrong setting raises an error.

    While problems are recorded every call is ours, or the tuner would never learn of the rest.
    """
    try:
        dispatcher = get_device(ordinal).dispatcher
        return Takeover(True, Speedups({}), "") if record_file() else verdict_of(dispatcher)
    except UnsupportedDeviceError:
        reason = why_unsupported(ordinal)
    except DriverError as error:
        reason = (
            f"{card_name(ordinal)} is left to PyTorch, because {error}; "
            "a working or newer driver changes that."
        )
    return Takeover(False, Speedups({}), reason)


def verdict_of(dispatcher: Dispatcher) -> Takeover:
    """From the timings of this very model of GPU. Those of an earlier layer go first."""
    tables = reversed(dispatcher.own_tables)
    speedups = Speedups({name: x for table in tables for name, x in table.speedups.items()})
    by_default, card = is_ours_by_default(dispatcher), f"the {dispatcher.gpu.name}"
    if by_default:
        reason = (
            f"On {card}, PyTorch was faster on {speedups.losses} of {len(speedups.timings)} timed "
            "problems, and keeps the sizes near those; `quack-aot tune` may find faster kernels."
        )
    elif speedups.timings:
        reason = (
            f"On {card}, PyTorch keeps the sizes where it was faster, or that are far from all "
            f"{len(speedups.timings)} timed problems; `quack-aot tune` times more."
        )
    else:
        reason = (
            f"On {card}, PyTorch keeps all the work, because our kernels have not been timed "
            "beside it there; `quack-aot tune` times them, and `patch` then takes what they do "
            "not lose."
        )
    return Takeover(by_default, speedups, reason)


def why_unsupported(ordinal: int) -> str:
    capability, card = open_driver().properties(ordinal).capability, card_name(ordinal)
    if arch_of(capability):
        return (
            f"{card} is left to PyTorch, because this build has no kernels for it; "
            f"a build with QUACK_AOT_ARCHS={arch_for(ordinal)} has, and `quack-aot tune` then "
            "finds where they win."
        )
    return (
        f"{card} is left to PyTorch, because no build of this release has kernels for compute "
        "capability {}.{}.".format(*capability)
    )


def card_name(ordinal: int) -> str:
    """To start a sentence. With no driver there is only its number."""
    try:
        return f"The {open_driver().properties(ordinal).name}"
    except DriverError:
        return f"GPU {ordinal}"


@functools.cache
def fuses_whole_layers(ordinal: int) -> bool:
    """Fused decoder layers and losses are for the cards that are ours by default.

    A stand-in is one of those, but has only the kernels of the card that it stands for.
    """
    try:
        dispatcher = get_device(ordinal).dispatcher
    except (UnsupportedDeviceError, DriverError):
        return False
    return is_ours_by_default(dispatcher) and dispatcher.gpu.arch not in STAND_INS
