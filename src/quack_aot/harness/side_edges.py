"""As `edges`, for a kernel that takes groups or FP8."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.config import GemmConfig, SplitKMode
from ..core.problem import SCALE_BLOCK, Group, parse_kernel_name
from ..core.rounding import ceil_div
from ..ops.scaled import gemm_scaled
from ..ops.side import Side, pieces
from . import edges
from .edges import Case, Guarded, integers, operand
from .gemm import TORCH_DTYPES

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TYPES = (E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)
SCALES = (
    ("rows", "rows"),
    ("lines", "blocks"),
    ("one", "one"),
    ("lines", "lines"),
    ("blocks", "lines"),
)
"""Of A and of B. Successive cases take each."""
MARGIN = 3
"""Rows before the first group and after the last. They hold NaN."""


class Cut(NamedTuple):
    case: Case
    """The size that the groups cut is left at 0."""
    sizes: tuple[int, ...] = ()
    gathers: bool = False

    def whole(self, group: Group) -> tuple[int, int, int]:
        """M, N and K, of all the groups together."""
        (m, n, k), total = self.case[:3], sum(self.sizes)
        return total if group.cut == "m" else m, n, total if group.cut == "k" else k


def grouped_cases(group: Group, config: GemmConfig) -> Iterator[Cut]:
    (rows, cols), depth = config.span, (config.tile_k or 1) * (1 + group.is_scaled)
    unit, step = 2 if group.epilogue == "gated" else 1, rows if group.cut == "m" else depth
    around, long = (step - 1, 0, step, 1, step + 1, 0), (2 * (config.stages or 1) + 1) * depth - 8
    for gathers in (False, True)[: 2 - group.is_scaled]:
        yield Cut(Case(rows + 8, cols + 8 * unit, depth + 8, config, bias=True), around, gathers)
        yield Cut(Case(rows - 1, cols - unit, depth - 1, config, add=True), (5, step + 2), gathers)
        laps = (rows + 9,) if group.cut == "m" else (long, 3, long)
        yield Cut(Case(rows, cols, long, config), laps, gathers)
        # More groups than a warp has lanes, and several tiles for each block.
        many = (0, 3, *[0] * 70, *range(0, 3 * step, step // 16))
        dynamic = replace(config, is_dynamic_persistent=gathers, raster_group=2)
        yield Cut(Case(2 * rows + 8, 2 * cols + 8 * unit, depth, dynamic, bias=True), many, gathers)


def scaled_cases(config: GemmConfig) -> Iterator[Cut]:
    """Those of a 16-bit kernel, with K doubled, and with one odd K."""
    yield Cut(Case(*config.span, 2 * SCALE_BLOCK + 1, config))
    for i, case in enumerate(edges.cases(config, 1)):
        if i % 4 == 0 or i >= 27:
            yield Cut(case._replace(k=2 * case.k))


def cases(group: Group, config: GemmConfig) -> Iterator[Cut]:
    return grouped_cases(group, config) if group.cut else scaled_cases(config)


def operands(group: Group, cut: Cut, margin: int) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """A and B in 16 bits, and the arguments that cut and gather them."""
    (m, n, k, _, batch), dtype, side = cut.case[:5], TORCH_DTYPES[group.dtype], {}
    if not group.cut:
        return operand(batch, m, k, "n", dtype), operand(batch, k, n, "t", dtype), {}
    offsets = list(itertools.accumulate(cut.sizes, initial=margin))
    total = offsets[-1] + margin
    side[f"cu_seqlens_{group.cut}"] = torch.tensor(offsets, dtype=torch.int32, device=edges.DEVICE)
    source = operand(1, total, k if group.cut == "m" else m, "n", dtype)[0]
    if group.cut == "m":
        b = operand(len(cut.sizes), k, n, group.layout[1], dtype)
    else:
        b = operand(1, total, n, "n", dtype)[0]
    if cut.gathers:  # a few are out of range
        side["A_idx"] = torch.randint(-2, total + 2, (total,), device=edges.DEVICE)
    for x in [source] * (not cut.gathers) + [b] * (group.cut == "k"):
        x[: offsets[0]] = x[offsets[-1] :] = math.nan
    return source if group.cut == "m" else source.mT, b, side


def product(
    a: Tensor, b: Tensor, side: dict[str, Any], bias: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """alpha * a @ b + bias in float64, with NaN for a row in no group."""
    batch, rows = tuple(max(a.shape[:-2], b.shape[:-2])), a.shape[-2]
    if "cu_seqlens_k" in side:
        batch = (len(side["cu_seqlens_k"]) - 1,)
    elif "A_idx" in side or "cu_seqlens_m" in side:
        batch, rows = (), len(side.get("A_idx", a))
    shape = *batch, rows, b.shape[-1]
    value = torch.full(shape, math.nan, dtype=torch.float64, device=edges.DEVICE)
    for x, (y,), (target,), shift in pieces(Side(**side), a, [b], [value], bias):
        sums = x.double() @ y.double()
        target.copy_(alpha * sums if shift is None else shift.unsqueeze(-2).add(sums, alpha=alpha))
    return value


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """From K-major rows to FP8 ones that TMA can address, with NaN beside them."""
    padded = x.new_full((*x.shape[:-1], x.shape[-1] // 16 * 16 + 16), math.nan)
    padded[..., : x.shape[-1]] = x
    return padded.to(dtype)[..., : x.shape[-1]]


def scale_for(x: Tensor, kind: str) -> Tensor:
    *batch, rows, k = x.shape
    rows, k = ceil_div(rows, SCALE_BLOCK if kind == "blocks" else 1), ceil_div(k, SCALE_BLOCK)
    shape = () if kind == "one" else (*batch, rows, 1 if kind == "rows" else k)
    return integers(shape, torch.float32).clamp(-1, 1).exp2()


def scaled_is_right(case: Case, a: Tensor, b: Tensor, side: dict[str, Any], turn: int) -> bool:
    dtype, types, kinds = a.dtype, TYPES[turn % len(TYPES)], SCALES[turn % len(SCALES)]
    a, b = narrowed(a, types[0]), narrowed(b.mT, types[1]).mT
    scale_b = scale_for(b.mT, kinds[1])
    side |= {"scale_a": scale_for(a, kinds[0]), "scale_b": scale_b.mT if scale_b.dim() else scale_b}
    bias = integers(b.shape[-1:], dtype) if case.bias or case.add else None
    value = product(a, b, side, bias)
    result = Guarded(value.shape, torch.float32 if case.add else dtype)
    options: Any = {"config": case.config, "split_k_mode": SplitKMode(case.mode)}
    gemm_scaled(a, b, out=result.out, bias=bias, **side, **options)
    return result.holds(value)


def cut_is_right(group: Group, cut: Cut, turn: int) -> bool:
    """On operands of its own."""
    a, b, side = operands(group, cut, 0 if group.epilogue else MARGIN)
    if group.is_scaled:
        return scaled_is_right(cut.case, a, b, side, turn)
    return edges.is_right(cut.case, a, b, product(a, b, side), group.epilogue, turn, side)


def spelt(group: Group, cut: Cut) -> str:
    """Its sizes."""
    m, n, k = cut.whole(group)
    if not group.cut:
        return f"{cut.case.batch} of {m} x {n} x {k}"
    return f"{m} x {n} x {k} in {len(cut.sizes)} groups{', gathered' * cut.gathers}"


def first_fault(kernel: str) -> str | None:
    group, config = parse_kernel_name(kernel)
    for turn, cut in enumerate(cases(group, config)):
        if not cut_is_right(group, cut, turn):
            return f"wrong on {spelt(group, cut)}, as {cut.case.config} (case {turn})"
    return None
