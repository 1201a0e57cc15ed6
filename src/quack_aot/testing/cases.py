"""Checking a kernel of any op on its edge cases, as `quack-aot verify` does."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.ops import op_named
from ..core.problem import parse_kernel_name
from ..core.rows import RowConfig, RowProblem, RowVariant
from ..core.untuned import untuned_family
from ..planning.rows.plan import UnfitError
from . import edges, w4_case
from .gemm_case import GemmCase
from .gemm_operands import build_gemm
from .row_case import RowCase
from .untuned.case import UntunedCase
from .untuned.edges import untuned_edges

AnyCase = GemmCase | RowCase | UntunedCase


def is_row_kernel(kernel: str) -> bool:
    return op_named(kernel).problem_type is RowProblem


def edge_cases(kernel: str) -> list[AnyCase]:
    if untuned_family(kernel):
        return list(untuned_edges(kernel))
    if is_row_kernel(kernel):
        row_variant, rest = RowVariant.split(kernel)
        rows = edges.row_edges(row_variant, RowConfig.parse(rest))
        return [edges.row_case(row_variant, x, turn) for turn, x in enumerate(rows)]
    variant, config = parse_kernel_name(kernel)
    if variant.has_4bit_weight:
        return list(w4_case.edge_cases(kernel))
    gemms = edges.gemm_edges(variant, config)
    return [edges.gemm_case(variant, x, turn) for turn, x in enumerate(gemms)]


def is_right(case: AnyCase) -> bool | None:
    """Run it on new operands. None if a row kernel cannot take it."""
    if isinstance(case, GemmCase):
        return bool(torch.cat(build_gemm(case).run()).all())
    if isinstance(case, UntunedCase):
        return bool(torch.cat(case.build().run()).all())
    operands = case.operands()
    try:
        return operands.is_right(case.config, operands.expected())
    except UnfitError:
        return None


def first_wrong(cases: Iterable[AnyCase]) -> str | None:
    """GEMMs are judged together at the end, so the host builds a case while the GPU runs one."""
    flags: list[Tensor] = []
    owners: list[tuple[int, AnyCase]] = []
    wrong: list[tuple[int, AnyCase]] = []
    for number, case in enumerate(cases):
        if isinstance(case, GemmCase):
            flags += (own := build_gemm(case).run())
            owners += [(number, case)] * len(own)
        elif is_right(case) is False:
            wrong.append((number, case))
            break
    if flags:
        wrong += [x for x, flag in zip(owners, torch.cat(flags).tolist(), strict=True) if not flag]
    return next((f"wrong on {case} (case {number})" for number, case in wrong), None)


def first_fault(kernel: str) -> str | None:
    """The first edge case that the kernel gets wrong, if any."""
    return first_wrong(edge_cases(kernel))
