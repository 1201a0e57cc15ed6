"""Running a GEMM kernel's edge cases in the interpreter."""

import re

import pytest
import torch

from quack_aot.core.problem import parse_kernel_name
from quack_aot.harness import edges

from . import interpreted, packs

RAGGED, ALIGNED, ONE_ROW, ADDED, ADDED_FP32, MANY = 0, 28, 29, 30, 31, 32
SERIAL, PARALLEL, SEPARATE, SPLIT_ADDED, PAIRS, TAIL, DYNAMIC = range(33, 40)
TWO_CLASSES, EIGHT_CLASSES, SHORT_CLASSES, SKEWED, SKEWED_EDGE = range(-5, 0)
"""Places in `edges.cases`."""


def smallest(pattern):
    """Of the kernels that match, the one with the least work in a case."""

    def work(name):
        config = parse_kernel_name(name)[1]
        return config.span[0] * config.span[1] * config.tile_k * config.stages

    return min((x for x in packs.gemm_kernels() if re.fullmatch(pattern, x)), key=work)


def fault_in(kernel_name, cases=None):
    """As `edges.first_fault`, in the interpreter, which may also raise a `Fault`.

    Each of `cases` is an `edges.Case` or a place in `edges.cases`. By default all of those run.
    """
    (_, _, epilogue, _), config = parse_kernel_name(kernel_name)
    every = list(edges.cases(config, 2 if epilogue == "gated" else 1))
    chosen = [every[x] if isinstance(x, int) else x for x in cases or every]
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch, interpreted.gemms():
        patch.setattr(edges, "cases", lambda *_: chosen)
        return edges.first_fault(kernel_name)


def laps(name, rows=1):
    """`rows` tiles, each of which goes round the ring more than once."""
    config = parse_kernel_name(name)[1]
    (m, n), depth = config.span, config.tile_k * (config.stages + 2)
    return edges.Case(rows * m, n, depth, config)
