"""Whether a GEMM decodes its 4-bit weights in registers, or first unpacks them into scratch."""

from ..core.archs import ARCHS
from ..core.formats import DENSE, GROUPED
from ..core.problem import GemmProblem
from .dispatcher import Dispatcher

LEAST_ROWS = 256
"""For each weight. With fewer, the unpacking alone takes about as long as the whole product."""
MOVED_BYTES, MEMORY_SHARE, LAUNCH_US = 2.5, 0.85, 1.5
"""What unpacking moves for each value, at which share of the bandwidth, and what else it costs."""
MARGIN = 0.95
"""On the price of unpacking. Under sustained load the w4 op loses that much more than a 16-bit GEMM
does, which the tuner's short measurements do not show."""


def in_16_bits(problem: GemmProblem) -> GemmProblem:
    form = GROUPED if problem.variant.varlen else DENSE
    return problem._replace(form=form.name, plain_store=problem.n % 8 == 0)


def moving_us(dispatcher: Dispatcher, size_bytes: float) -> float:
    return LAUNCH_US + size_bytes / (1e3 * MEMORY_SHARE * max(1, dispatcher.gpu.memory_gbps))


def unpacking_us(dispatcher: Dispatcher, problem: GemmProblem) -> float:
    return moving_us(dispatcher, MOVED_BYTES * problem.batch * problem.n * problem.k)


def should_unpack(dispatcher: Dispatcher, problem: GemmProblem, invariant: bool) -> bool:
    """Inside `batch_invariant()` the rows have no say."""
    if problem.variant.op not in ARCHS[dispatcher.gpu.arch].ops:
        return True
    if not (problem.m and problem.n and problem.k and problem.batch):
        return True
    if not dispatcher.baked(problem.variant):  # the pack is of an older release
        return True
    if invariant or problem.m < LEAST_ROWS * problem.batch:
        return False
    total_us = unpacking_us(dispatcher, problem) + dispatcher.least_us(in_16_bits(problem), False)
    own_us = dispatcher.least_us(problem, False)
    if problem.variant.varlen:  # of a layer's two GEMMs, one needs a gathered copy of its rows
        own_us += moving_us(dispatcher, 4 * problem.m * problem.k) / 2
    return MARGIN * total_us < own_us
