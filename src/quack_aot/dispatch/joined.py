"""Choosing a kernel for a GEMM whose operands lie in several tensors, or else separate GEMMs.

A joined kernel is priced as the ordinary kernel of its config, on the whole problem.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.config import GemmConfig
from ..core.joined import PREFIX, WIDE_GATED
from ..core.problem import GemmProblem
from .cost import pack_problem
from .dispatcher import Choice, Dispatcher, is_heavy

PARTIAL_BYTES = 6
"""For each element of the result: what an fp32 partial sum moves, beyond a 16-bit store."""
MARGIN = 1.03
"""Separate GEMMs must win by this much. A smaller gap is within the model's error, and each further
launch takes time on the host, which it leaves out."""
WIDE_MARGIN = 1.08
"""The model prices `WIDE_GATED` with the ordinary kernel's slower epilogue, and on a cool card."""


class Extent(NamedTuple):
    """A piece's place in the whole problem."""

    first_column: int
    columns: int
    first_k: int
    k: int


@functools.lru_cache(maxsize=64)
def choose_joined(
    dispatcher: Dispatcher, whole: GemmProblem, extents: tuple[Extent, ...], invariant: bool
) -> Choice | None:
    """None if no joined kernel fits, or separate GEMMs are quicker.

    The shipped table says which, as only it is sure to price every joined kernel. A user's table
    can still choose among those.
    """
    if len(extents) == 1 and not is_heavy(whole):
        return None
    if whole.epilogue:  # the bits must not depend on which outputs are stored
        whole = whole._replace(plain_store=False)
    shipped = dispatcher.last_layer if len(dispatcher.layers) > 1 else dispatcher
    if (priced := shipped.joined(whole.variant, invariant)) is None:
        return None
    times = priced.model.time_us(pack_problem(whole, rounded=True))
    usable = {
        x.config: (x, time_us)
        for x, time_us in zip(priced.choices, times, strict=True)
        if time_us < np.inf and starts_on_tiles(x.config, extents)
    }
    if is_heavy(whole):
        usable = {x: y for x, y in usable.items() if x.suits_heavy} or usable
    if not usable:
        return None
    ordinary = dispatcher.choose(whole, invariant=invariant)
    fastest, time_us = min(usable.values(), key=lambda pair: pair[1])
    choice = ordinary if ordinary.config in usable else fastest
    # No cost model has timed the wide kernel, so only a user's pin goes before it.
    is_users_pin = ordinary.is_pinned and ordinary.pack != shipped.pack.folder
    if not is_users_pin and (wide := wide_gated(shipped, whole, usable.values(), invariant)):
        choice = wide
    elif len(extents) == 1 or MARGIN * separate_us(shipped, whole, extents, invariant) < time_us:
        return None
    return choice._replace(kernel=dispatcher.pack.kernels[PREFIX + choice.kernel.name])


def wide_gated(
    shipped: Dispatcher, whole: GemmProblem, priced: Iterable[tuple[Choice, float]], invariant: bool
) -> Choice | None:
    """The kernel that stores by TMA, for a heavy gated GEMM that its tiles fit well enough."""
    if not (whole.variant.fusion.gated_weight and is_heavy(whole)):
        return None
    wide = [(x, time_us) for x, time_us in priced if str(x.config.compiled()) == WIDE_GATED]
    choice, time_us = min(wide, key=lambda pair: pair[1], default=(None, np.inf))
    return choice if time_us < WIDE_MARGIN * shipped.least_us(whole, invariant) else None


def force_joined(
    dispatcher: Dispatcher, whole: GemmProblem, extents: Sequence[Extent], config: GemmConfig
) -> Choice:
    choice = dispatcher.choose(whole, config)
    if (kernel := dispatcher.pack.kernels.get(PREFIX + choice.kernel.name)) is None:
        raise ValueError(f"config {config} has no joined kernel for {whole.variant}")
    if not starts_on_tiles(choice.config, extents):
        starts = ", ".join(str(x.first_column) for x in extents if x.first_column)
        raise ValueError(f"weights start at the columns {starts}, off the tiles of config {config}")
    return choice._replace(kernel=kernel)


def starts_on_tiles(config: GemmConfig, extents: Sequence[Extent]) -> bool:
    return not any(x.first_column % config.tile_n for x in extents)


def separate_us(
    dispatcher: Dispatcher, whole: GemmProblem, extents: Sequence[Extent], invariant: bool
) -> float:
    """The time of a GEMM for each piece. It is infinite where those must not be chosen.

    Partial sums round otherwise than one sum over K does, so under `invariant` the number of rows
    may not decide between them. And an epilogue that takes no C cannot add a partial sum at all.
    """
    added = [x for x in extents if x.first_k]
    takes_c = any(x.name == "C" for x in whole.variant.fusion.inputs)
    if added and (invariant or not takes_c):
        return np.inf
    last = whole._replace(plain_store=whole.plain_store and not added)
    problems = [last._replace(n=x.columns, k=x.k) for x in extents if not x.first_k]
    weights = 1 + whole.variant.fusion.gated_weight
    partial = whole._replace(n=whole.n // weights, epilogue=None, plain_store=False)
    problems += [partial._replace(k=x.k) for x in added] * weights
    traffic_us = len(added) * PARTIAL_BYTES * whole.m * whole.n / (1e3 * dispatcher.gpu.memory_gbps)
    return traffic_us + sum(dispatcher.least_us(x, invariant) for x in problems)
