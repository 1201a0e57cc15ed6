"""Random cases of the GEMMs: plain, fused, in groups and in FP8."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.activations import GATED, PLAIN, takes_limit
from ...core.config import GemmConfig, SplitKMode
from ...core.problem import EPILOGUES, Group, parse_kernel_name
from ...ops.fused import gemm_act, gemm_dact
from ...ops.gemm import gemm, gemm_add
from ...ops.scaled import gemm_scaled
from .. import edges, side_edges
from ..edges import Expected
from ..gemm import TORCH_DTYPES
from ..views import View
from .case import ALLOCATING, Case, Output
from .draws import Draw, spelt

SHAPES = {
    (300, 300, 600): 62,
    (16, 4096, 4096): 10,
    (64, 256, 8192): 10,
    (1024, 1024, 1024): 17,
    (2560, 2560, 2048): 1,
}
"""The most that M, N and K may be, with the percent of cases: small, decode, deep, mid, large."""
LARGE = 2**21
"""The elements of a result from which it takes no batch, and few groups along K."""
OPTIONED = (1, 3)
"""The calls that force a kernel or a split. The others leave that to the table."""
OUTPUT_TYPES = {"postact_out": "postact_dtype"}
Arguments = dict[str, Any]


class Product(NamedTuple):
    """A and B, and the tensors that cut and gather them."""

    a: Tensor
    b: Tensor
    side: Arguments
    entries: tuple[int, ...]
    """The leading size of a bias that is not shared."""
    has_blanks: bool = False


def draw_product(draw: Draw, kernel: str) -> Case:
    """A case that this kernel can run, though only some of its calls ask for it."""
    group, config = parse_kernel_name(kernel)
    if group.cut == "k" and draw.chance(0.25):  # a second launch activates the sums
        group = group._replace(epilogue=draw.choice(list(EPILOGUES)))
    (most,) = draw.choices(list(SHAPES), list(SHAPES.values()))
    m, n, k = (draw.size(x, min(x // 2, draw.largest) if most[0] > 1024 else 1) for x in most)
    if not group.cut and not group.is_scaled and draw.chance(0.01):
        m, n, k = draw.choice(((0, n, k), (m, 0, k), (m, n, 0)))
    n += n % 2 * (group.epilogue == "gated")
    product = (in_groups if group.cut else in_a_batch)(draw, group, m, n, k)
    # A single row or column has no one layout, and a kernel is baked for one.
    options = draw_options(draw, group, config if min(m, n, k, *product.a.shape[-2:]) > 1 else None)
    kind = scaled if group.is_scaled else fused if group.epilogue else plain
    function, arguments, outputs = kind(draw, group, product)
    for output in outputs:
        output.has_blanks = product.has_blanks
    op = "fused" if group.epilogue and group.op == "gemm" else group.op
    return case_of(op, function, arguments | product.side, outputs, options)


def case_of(
    op: str, function: Callable[..., Any], shared: Arguments, outputs: list[Output], own: Arguments
) -> Case:
    """If there is a `shared["in_place"]`, each call that is given its output reads it as that."""
    in_place = shared.pop("in_place", None)
    if in_place:
        outputs[0].all.copy_(shared[in_place])

    def arguments(turn: int) -> Arguments:
        if turn == ALLOCATING:
            return shared | {OUTPUT_TYPES.get(x.name, "out_dtype"): x.all.dtype for x in outputs}
        given = {x.name: x.each[turn] for x in outputs}
        given |= {in_place: outputs[0].each[turn]} if in_place else {}
        return shared | given | (own if turn in OPTIONED else {})

    def call(turn: int) -> list[Tensor]:
        results = function(**arguments(turn))
        return [results] if isinstance(results, Tensor) else [x for x in results if x is not None]

    return Case(op, call, lambda turn: f"{function.__name__}({spelt(arguments(turn))})", outputs)


def draw_options(draw: Draw, group: Group, config: GemmConfig | None) -> Arguments:
    options = {
        "split_k_mode": draw.choice(list(SplitKMode)),
        "dynamic_scheduler": draw.chance(0.3),
    }
    if config is None or draw.chance(0.15):
        return options | {"split_k": None if group.cut else draw.choice((1, 4))}
    if config.family != "gemv":
        parts = 1 if group.cut else draw.choice((1, 1, 2, 3, 4, 8, 16, draw.randint(1, 24)))
        tail = config.is_persistent and parts > 1 and draw.chance(0.3)
        config = replace(config, split_k=parts, split_tail=tail)
    return options | {"config": config}


def operand(draw: Draw, group: Group, shape: tuple[int, ...], which: int) -> Tensor:
    """In the group's layout; or where the op would copy another into that, sometimes in any."""
    order = group.layout[which].replace("n", "nnnb")
    is_fixed = group.epilogue or group.is_scaled or (group.cut == "m" and which == 0)
    view = draw.view("ntb" if is_fixed and draw.chance(0.15) else order)
    return draw.integers(shape, TORCH_DTYPES[group.dtype], view)


def in_a_batch(draw: Draw, group: Group, m: int, n: int, k: int) -> Product:
    is_small = max(m * n, m * k, n * k) < LARGE // 16
    batch = (draw.size(12),) if is_small and draw.chance(0.3) else ()
    of_a, of_b = draw.choice(((batch, batch), (batch, batch), (batch, ()), ((), batch)))
    a, b = operand(draw, group, (*of_a, m, k), 0), operand(draw, group, (*of_b, k, n), 1)
    return Product(a, b, {}, batch)


def in_groups(draw: Draw, group: Group, m: int, n: int, k: int) -> Product:
    """Some are empty. Rows in none hold NaN, and a few indices are out of range."""
    total, each = (m, n * k) if group.cut == "m" else (k, m * n)
    count = draw.size(max(2, min(40 if draw.chance(0.1) else 8, LARGE // each)))
    offsets = [0, *sorted(draw.choices(range(total + 1), k=count - 1)), total]
    if count > 2 and draw.chance(0.5):
        offsets[1] = offsets[draw.choice((0, 2))]
    if has_margins := not group.epilogue and total > 4 and draw.chance(0.3):
        offsets = [min(max(x, 1), total - 3) for x in offsets]
    side, rows = {f"cu_seqlens_{group.cut}": draw.indices(offsets)}, total
    if gathers := not group.is_scaled and draw.chance(0.4):
        rows = draw.size(total + 8)
        side["A_idx"] = draw.indices(draw.choices(range(-1, rows + 1), k=total))
    if group.cut == "m":
        a = operand(draw, group, (rows, k), 0)
        b = operand(draw, group, (k, n) if draw.chance(0.1) else (count, k, n), 1)
        cut = [] if gathers else [a]
    else:
        a, b = operand(draw, group, (m, rows), 0), operand(draw, group, (k, n), 1)
        cut = [b] if gathers else [a.T, b]
    for x, rest in itertools.product(cut if has_margins else (), (slice(1), slice(-3, None))):
        x[rest] = math.nan
    return Product(a, b, side, (count,), has_margins and group.cut == "m")


def draw_bias(draw: Draw, product: Product, dtype: torch.dtype) -> Tensor | None:
    shape = *draw.choice(((), product.entries)), product.b.shape[-1]
    return draw.integers(shape, draw.dtype(dtype)) if draw.chance(0.4) else None


def output(
    draw: Draw, name: str, expected: Expected, dtype: torch.dtype, view: View | None = None
) -> Output:
    agrees = functools.partial(edges.agrees, slack=expected.slack)
    return Output(name, expected.value, dtype, view or draw.view(), agrees)


Drawn = tuple[Callable[..., Any], Arguments, list[Output]]


def plain(draw: Draw, group: Group, product: Product) -> Drawn:
    (a, b, side), alpha = product[:3], draw.choice((1.0, 1.0, 2.0, -0.5))
    bias, dtype = draw_bias(draw, product, a.dtype), draw.dtype(a.dtype)
    value = side_edges.product(a, b, side, bias, alpha)
    arguments: Arguments = {"A": a, "B": b, "bias": bias, "alpha": draw.scalar(alpha)}
    if draw.chance(0.6):
        return gemm, arguments, [output(draw, "out", Expected(value), dtype)]
    beta, in_place = draw.choice((1.0, -3.0, 0.0)), not product.has_blanks and draw.chance(0.3)
    make = draw.integers if beta else draw.room
    c = make(value.shape, dtype if in_place else draw.dtype(a.dtype))
    if value.numel() and draw.chance(0.1):
        c = c[..., :1, :].expand_as(c)
    arguments |= {"C": c, "beta": draw.scalar(beta), "in_place": "C" * in_place}
    expected = Expected(value.add(c, alpha=beta) if beta else value)
    return gemm_add, arguments, [output(draw, "out", expected, dtype)]


def fused(draw: Draw, group: Group, product: Product) -> Drawn:
    (a, b, side), is_gated = product[:3], group.epilogue in ("gated", "dgated")
    activation = draw.choice(list(GATED if is_gated else PLAIN))
    limit = draw.choice((3.0, None)) if takes_limit(activation) else None
    arguments: Arguments = {"A": a, "B": b, "activation": activation, "limit": limit}
    # The epilogue has a quicker form for 16-bit, aligned tensors.
    view = View(pitch_multiple=16) if draw.chance(0.4) else None
    first, second, source = (a.dtype if view else draw.dtype(a.dtype) for _ in range(3))

    if group.epilogue in ("dact", "dgated"):
        grad, halves = side_edges.product(a, b, side), is_gated and draw.chance(0.4)
        shape, in_place = (*grad.shape[:-1], b.shape[-1] * (1 + is_gated)), draw.chance(0.2)
        pre = draw.room(shape, first if in_place else source, view).normal_(0, 2)
        arguments |= {"PreAct": pre, "concat_layout": ("out",) if halves else None}
        arguments["in_place"] = "PreAct" * (in_place and not halves)
        dx, post = edges.fused_results(pre.double(), activation, limit, grad, halves)
        outputs = [output(draw, "dx_out", dx, first, view)]
        return gemm_dact, arguments, [*outputs, output(draw, "postact_out", post, second, view)]

    bias, stores = draw_bias(draw, product, a.dtype), draw.chance(0.6)
    sums = side_edges.product(a, b, side, bias, 0.125)
    arguments |= {"bias": bias, "alpha": draw.scalar(0.125), "store_preact": stores}
    if draw.chance(0.25):
        arguments["C"] = draw.integers(sums.shape, source)
        sums += arguments["C"]
    if is_gated and draw.chance(0.6):
        halved, lies = (b[..., ::2], b[..., 1::2]), draw.view("t" if group.layout == "nt" else "n")
        if draw.chance(0.5):
            arguments["B"], arguments["B_up"] = (draw.placed(x, lies) for x in halved)
        else:
            arguments |= {"B": draw.placed(torch.cat(halved, -1), lies), "concat_layout": ("B",)}
    kept, post = edges.fused_results(sums, activation, limit, None, False)
    outputs = [output(draw, "preact_out", kept, first, view)] if stores else []
    return gemm_act, arguments, [*outputs, output(draw, "postact_out", post, second, view)]


def scaled(draw: Draw, group: Group, product: Product) -> Drawn:
    def narrowed(x: Any, dtype: torch.dtype) -> Tensor:
        """With all that lies around it."""
        return x._base.to(dtype).as_strided(x.shape, x.stride(), x.storage_offset())

    (a, b, side), kinds = product[:3], draw.choices(("one", "rows", "lines", "blocks"), k=2)
    scale_a, scale_b = map(side_edges.scale_for, (a, b.mT), kinds)
    scale_b = scale_b.mT if scale_b.dim() else scale_b
    scales = {"scale_a": draw.placed(scale_a), "scale_b": draw.placed(scale_b)}
    bias = draw_bias(draw, product, a.dtype)
    expected = Expected(side_edges.product(a, b, side | scales, bias))
    arguments = dict(zip("AB", map(narrowed, (a, b), draw.choice(side_edges.TYPES)), strict=True))
    out = output(draw, "out", expected, draw.dtype(a.dtype))
    return gemm_scaled, arguments | scales | {"bias": bias}, [out]
