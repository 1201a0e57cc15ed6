"""One kernel on the edges of its tile, with every kind of epilogue and split."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.activations import GATED, PLAIN, activate, takes_limit
from ..core.config import GemmConfig, SplitKMode
from ..core.problem import parse_kernel_name
from ..ops.fused import gemm_act, gemm_dact
from ..ops.gemm import gemm_add
from .gemm import TORCH_DTYPES

DEVICE = "cuda"
GUARD = 8
UNTOUCHED = 77.0
FUNCTION_ERROR = 4e-6
"""Of an activation in fp32, for each unit of its inputs' sizes."""


class Case(NamedTuple):
    m: int
    n: int
    k: int
    config: GemmConfig
    batch: int = 1
    bias: bool = False
    add: bool = False
    """Add C, and let the output be fp32 unless C is."""
    c_fp32: bool = False
    mode: SplitKMode = SplitKMode.SERIAL
    skew: int = 0
    """Each row of the output starts so many elements further past a multiple of 16 bytes."""
    a_skew: int = 0
    """The same for A."""


def cases(config: GemmConfig, unit: int) -> Iterator[Case]:
    """N is a multiple of `unit`."""
    (rows, cols), depth = config.span, config.tile_k or 1
    for dm, dn, dk in itertools.product((-1, 0, 1), repeat=3):
        yield Case(rows + dm, cols + unit * dn, depth + dk, config)
    for dm, dn in ((-1, -8), (1, 8)):  # aligned, so the quick stores run
        yield Case(rows + dm, cols + unit * dn or 8 * unit, depth, config, bias=True)
    # Enough of K to go twice round the ring, and enough tiles for several a block.
    m, n, k = 2 * rows + 8, 2 * cols + 8 * unit, (2 * (config.stages or 1) + 1) * depth - 8
    yield Case(1, n, k, config, bias=True)
    yield Case(m, n, k, config, batch=2, bias=True, add=True)
    yield Case(m + 1, n, depth, config, add=True, c_fp32=True)
    yield Case(m, n, 3 * depth, config, batch=48, bias=True)
    if config.family != "gemv":
        yield from split_cases(config, m, n, k, unit)
    if config.family in ("persistent", "split"):  # these can read A in classes of 128 rows
        yield Case(256, cols, 2 * depth - 4, config, a_skew=4)
        yield Case(1024, n, k + 3, replace(config, split_k=2), bias=True, add=True, a_skew=3)
        yield Case(512, 8 * unit, 5, config, a_skew=2)
    yield Case(m, n - 3 * unit, depth, config, batch=3, bias=True, skew=1)
    yield Case(rows + 9, cols + 2 * unit, depth, config, skew=3)


def split_cases(config: GemmConfig, m: int, n: int, k: int, unit: int) -> Iterator[Case]:
    (rows, cols), depth = config.span, config.tile_k or 1
    for mode, parts in zip(SplitKMode, (16, 11, 3), strict=True):
        yield Case(m, n, 17 * depth, replace(config, split_k=parts), bias=True, mode=mode)
    yield Case(m, n - unit, k, replace(config, split_k=4), add=True)
    yield Case(
        m, n - 3 * unit, k, replace(config, split_k=6, cluster_k=2, separate_sum=True), batch=2
    )
    if config.is_persistent:
        tail = replace(config, split_k=3, split_tail=True)
        yield Case(m, n, 4 * depth, tail, batch=16)
        yield Case(m, n, 4 * depth, replace(tail, is_dynamic_persistent=True), batch=48)
        for batch, parts in ((80, 2), (56, 3)):  # on about 132 SMs, the last part is short
            batch //= config.cluster_m * config.cluster_n
            yield Case(rows, cols, 24 * depth, replace(tail, split_k=parts), batch=batch)


def operand(
    batch: int, rows: int, cols: int, order: str, dtype: torch.dtype, skew: int = 0
) -> Tensor:
    """With no `skew`, a view that TMA can address at any size. What lies beside it is NaN."""
    outer, inner = (rows, cols) if order == "n" else (cols, rows)
    pitch = inner // 8 * 8 + 8 + skew
    padded = torch.full((batch, outer, pitch), math.nan, dtype=dtype, device=DEVICE)
    view = padded[..., :inner].random_(-2, 3)
    return view if order == "n" else view.mT


class Guarded:
    """An output of NaN inside a larger buffer."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, skew: int = 0) -> None:
        *batch, m, n = shape
        outer = *batch, m + 2, n // 8 * 8 + 3 * GUARD + skew
        self.buffer = torch.full(outer, UNTOUCHED, dtype=dtype, device=DEVICE)
        self.out = self.buffer[..., 1 : m + 1, GUARD : GUARD + n].fill_(math.nan)

    def holds(self, expected: Tensor, slack: Tensor | None = None) -> bool:
        """It `agrees`, and nothing around is touched."""
        right = agrees(self.out, expected, slack)
        self.out.fill_(UNTOUCHED)
        return bool(right.all() & (self.buffer == UNTOUCHED).all())


def agrees(found: Tensor, expected: Tensor, slack: Tensor | None = None) -> Tensor:
    """Which elements are rounded exactly, or to within a last bit and `slack`.

    NaN is expected where nothing may be written.
    """
    right = found == expected.to(found.dtype)  # which in fp16 may be infinite
    right |= found.isnan() & expected.isnan()
    if slack is not None:
        limit = torch.finfo(found.dtype).eps * expected.abs() + slack
        right |= (found - expected).abs() <= limit
    return right


class Expected(NamedTuple):
    value: Tensor
    slack: Tensor | None = None


def fused_results(
    pre: Tensor, activation: str | None, limit: float | None, grad: Tensor | None, halves: bool
) -> tuple[Expected, Expected]:
    """Of `gemm_act`; or with a `grad`, of `gemm_dact`, whose first may lie in `halves`."""
    count = 1 + (activation in GATED)
    inputs = [pre[..., i::count].detach().requires_grad_(grad is not None) for i in range(count)]
    post = activate(activation, inputs, limit or math.inf)
    slack = FUNCTION_ERROR * (1 + torch.stack(inputs).detach().abs()).prod(0)
    if grad is None:
        return Expected(pre), Expected(post, slack)
    join = torch.cat if halves else lambda parts, dim: torch.stack(parts, dim).flatten(-2)
    dx = join(torch.autograd.grad(post, inputs, grad), -1)
    wider = join((slack * (1 + grad.abs()),) * count, -1)
    return Expected(dx, wider), Expected(post.detach(), slack)


def with_extras(
    case: Case, value: Tensor, dtype: torch.dtype, alpha: float, beta: float
) -> tuple[Tensor, dict[str, Any]]:
    """The result with the case's bias and C, and those as arguments."""
    extras: dict[str, Any] = {"C": None, "config": case.config, "split_k_mode": case.mode}
    if case.bias:
        extras.update(bias=integers(value.shape[-1:], dtype), alpha=alpha)
        value = alpha * value + extras["bias"]
    if case.add:
        extras.update(C=integers(value.shape, torch.float32 if case.c_fp32 else dtype))
        value = value + beta * extras["C"]
    return value, extras


def integers(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE).random_(-2, 3)


def is_right(
    case: Case, a: Tensor, b: Tensor, grad: Tensor, epilogue: str | None, turn: int, side: Any
) -> bool:
    """`grad` is the exact product, and `side` has the arguments that cut it into groups.

    Successive turns take each activation, and each way to hold gate and up.
    """
    out_dtype = torch.float32 if case.add and not case.c_fp32 else a.dtype
    if epilogue is None:
        value, terms = with_extras(case, grad, a.dtype, 2.0, -3.0)
        result = Guarded(value.shape, out_dtype, case.skew)
        gemm_add(a, b, out=result.out, beta=-3.0, **terms, **side)
        return result.holds(value)

    names = list(GATED if epilogue.endswith("gated") else PLAIN)
    activation, count = names[turn % len(names)], 1 + epilogue.endswith("gated")
    limit = 3.0 if takes_limit(activation) else None
    extras: dict[str, Any]
    if backward := epilogue.startswith("d"):
        shape, dtype = (*grad.shape[:-1], count * case.n), torch.float32 if case.c_fp32 else a.dtype
        given = 2 * torch.randn(shape, dtype=dtype, device=DEVICE)
        pre, extras = given.double(), {"config": case.config, "split_k_mode": case.mode}
    else:
        pre, extras = with_extras(case, grad, a.dtype, 0.125, 1.0)
    halves = count == 2 and turn % 2 == 0
    expected = fused_results(pre, activation, limit, grad if backward else None, halves)
    first, second = (Guarded(x.value.shape, out_dtype, case.skew) for x in expected)
    extras.update(activation=activation, limit=limit, postact_out=second.out, **side)
    if backward:
        extras["concat_layout"] = ("out",) if halves else None
        gemm_dact(a, b, given, dx_out=first.out, **extras)
    else:
        if count == 2 and turn % 3 == 0:
            b, extras["B_up"] = b[..., ::2], b[..., 1::2]
        gemm_act(a, b, preact_out=first.out, **extras)
    return first.holds(*expected[0]) and second.holds(*expected[1])


def first_fault(kernel: str) -> str | None:
    """The first case that a GEMM kernel gets wrong, if any."""
    (name, layout, epilogue, _), config = parse_kernel_name(kernel)
    for turn, case in enumerate(cases(config, 2 if epilogue == "gated" else 1)):
        if not case_is_right(case, name, layout, epilogue, turn):
            m, n, k, _, batch = case[:5]
            return f"wrong on {batch} of {m} x {n} x {k}, as {case.config} (case {turn})"
    return None


def case_is_right(case: Case, dtype: str, layout: str, epilogue: str | None, turn: int) -> bool:
    """On operands of its own."""
    (m, n, k, _, batch), kind = case[:5], TORCH_DTYPES[dtype]
    a = operand(batch, m, k, layout[0], kind, case.a_skew)
    b = operand(batch, k, n, layout[1], kind)
    return is_right(case, a, b, a.double() @ b.double(), epilogue, turn, {})
