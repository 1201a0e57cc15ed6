"""The edge cases of a kernel: the edges of its tiles or rows, with each input and each split."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..core.activations import takes_limit
from ..core.config import MAX_CLUSTER_BLOCKS, GemmConfig, SplitKMode
from ..core.epilogue import Kind
from ..core.problem import Variant
from ..core.rows import UNIT, RowConfig, RowVariant
from .gemm_case import (
    NARROW_SCALES,
    GemmCase,
    GroupSpec,
    IndexSpec,
    ScalarSpec,
    ScaleSpec,
    inputs_of,
    output_order,
    scale_kinds,
)
from .row_case import ROW_TENSORS, WEIGHTS, RowCase
from .tensors import Fill, TensorSpec
from .views import View

SCALES = (
    ("rows", "rows"),
    ("lines", "blocks"),
    ("one", "one"),
    ("lines", "lines"),
    ("blocks", "lines"),
)
"""Of A and of B. Successive cases take each."""
NARROW_TURN, NARROW_PERIOD = 3, 7
"""This case, of every so many, has scales that are not fp32."""
MARGIN = 3
"""Rows before the first group and after the last."""
STYLES = {
    "aligned": ("plain", "wide weights"),
    "odd": ("plain", "wide weights", "shifted weights"),
    "general": ("wide", "strided", "shifted", "nested"),
}
"""For each form of row kernel, the ways in which its operands lie. A wide tensor is fp32."""


class GemmEdge(NamedTuple):
    """A GEMM's edge case in short, for any epilogue. `gemm_case` spells it out."""

    m: int
    n: int
    k: int
    config: GemmConfig
    batch: int = 1
    bias: bool = False
    """Pass the epilogue's vectors and scalars."""
    add: bool = False
    """Pass its optional tiles, and let the outputs be fp32 unless the input tiles are."""
    c_fp32: bool = False
    mode: SplitKMode = SplitKMode.SERIAL
    skew: int = 0
    """Each row of an output starts so many elements further past a multiple of 16 bytes."""
    a_skew: int = 0
    """The same for A."""
    group_sizes: tuple[int, ...] = ()
    """Their sum takes the place of the varlen dimension's size."""
    gathers: bool = False


class RowEdge(NamedTuple):
    rows: int
    n: int
    config: RowConfig


def dense_edges(config: GemmConfig, unit: int) -> Iterator[GemmEdge]:
    """N is a multiple of `unit`."""
    (rows, cols), depth = config.span, config.tile_k or 1
    for dm, dn, dk in itertools.product((-1, 0, 1), repeat=3):
        yield GemmEdge(rows + dm, cols + unit * dn, depth + dk, config)
    for dm, dn in ((-1, -8), (1, 8)):  # aligned, so the fast stores run
        yield GemmEdge(rows + dm, cols + unit * dn or 8 * unit, depth, config, bias=True)
    # Enough of K to go twice round the pipeline, and enough tiles for several a block.
    m, n, k = 2 * rows + 8, 2 * cols + 8 * unit, (2 * (config.stages or 1) + 1) * depth - 8
    yield GemmEdge(1, n, k, config, bias=True)
    yield GemmEdge(m, n, k, config, batch=2, bias=True, add=True)
    yield GemmEdge(m + 1, n, depth, config, add=True, c_fp32=True)
    yield GemmEdge(m, n, 3 * depth, config, batch=48, bias=True)
    if config.family != "gemv":
        yield from split_edges(config, m, n, k, unit)
    if config.family in ("persistent", "split"):  # these can read A in classes of 128 rows
        yield GemmEdge(256, cols, 2 * depth - 4, config, a_skew=4)
        yield GemmEdge(1024, n, k + 3, replace(config, split_k=2), bias=True, add=True, a_skew=3)
        yield GemmEdge(512, 8 * unit, 5, config, a_skew=2)
    yield GemmEdge(m, n - 3 * unit, depth, config, batch=3, bias=True, skew=1)
    yield GemmEdge(rows + 9, cols + 2 * unit, depth, config, skew=3)


def split_edges(config: GemmConfig, m: int, n: int, k: int, unit: int) -> Iterator[GemmEdge]:
    (rows, cols), depth = config.span, config.tile_k or 1
    for mode, parts in zip(SplitKMode, (16, 11, 3), strict=True):
        yield GemmEdge(m, n, 17 * depth, replace(config, split_k=parts), bias=True, mode=mode)
    yield GemmEdge(m, n - unit, k, replace(config, split_k=4), add=True)
    pairs = replace(config, split_k=6, cluster_k=2, separate_sum=True)
    yield GemmEdge(m, n - 3 * unit, k, pairs, batch=2)
    if config.is_persistent:
        tail = replace(config, split_k=3, split_tail=True)
        yield GemmEdge(m, n, 4 * depth, tail, batch=16)
        yield GemmEdge(m, n, 4 * depth, replace(tail, is_dynamic_persistent=True), batch=48)
        for batch, parts in ((80, 2), (56, 3)):  # on about 132 SMs, the last part is short
            batch //= config.cluster_m * config.cluster_n
            yield GemmEdge(rows, cols, 24 * depth, replace(tail, split_k=parts), batch=batch)


def grouped_edges(variant: Variant, config: GemmConfig, unit: int) -> Iterator[GemmEdge]:
    (rows, cols), depth = config.span, k_tile(variant, config)
    step = rows if variant.varlen == "m" else depth
    around, long = (step - 1, 0, step, 1, step + 1, 0), (2 * (config.stages or 1) + 1) * depth - 8
    deep = (rows + 9,) if variant.varlen == "m" else (long, 3, long)
    # More groups than a warp has lanes, and several tiles for each block.
    many = (0, 3, *[0] * 70, *range(0, 3 * step, step // 16))
    for gathers in (False,) if variant.is_scaled else (False, True):
        dynamic = replace(config, is_dynamic_persistent=gathers, raster_group=2)
        for edge, sizes in (
            (GemmEdge(rows + 8, cols + 8 * unit, depth + 8, config, bias=True), around),
            (GemmEdge(rows - 1, cols - unit, depth - 1, config, add=True), (5, step + 2)),
            (GemmEdge(rows, cols, long, config), deep),
            (GemmEdge(2 * rows + 8, 2 * cols + 8 * unit, depth, dynamic, bias=True), many),
        ):
            yield edge._replace(group_sizes=sizes, gathers=gathers)
    if variant.is_special_fp8:  # with no bias, whole warps store a gated result by TMA
        yield GemmEdge(0, cols + 16, 3 * depth, config, group_sizes=(*around, 16, 40))


def scaled_edges(variant: Variant, config: GemmConfig, unit: int) -> Iterator[GemmEdge]:
    """One odd K, then most of a 16-bit kernel's cases, with as many bytes of K."""
    form, (rows, cols) = variant.operands, config.span
    yield GemmEdge(rows, cols, 2 * (form.a.scale_block or form.b.scale_block or 0) + 1, config)
    for i, edge in enumerate(dense_edges(config, unit)):
        if i % 4 == 0 or i >= 27:  # a quarter of the 27 that differ by one element
            yield edge._replace(k=form.a.per_word * edge.k)


def k_tile(variant: Variant, config: GemmConfig) -> int:
    """In elements. A config counts it in 16-bit words."""
    return (config.tile_k or 1) * variant.operands.a.per_word


def gemm_edges(variant: Variant, config: GemmConfig) -> list[GemmEdge]:
    unit = 2 if variant.fusion.gated_weight else 1
    if variant.varlen:
        return list(grouped_edges(variant, config, unit))
    return list(
        scaled_edges(variant, config, unit) if variant.is_scaled else dense_edges(config, unit)
    )


def epilogue_inputs(variant: Variant, edge: GemmEdge) -> dict[str, TensorSpec | ScalarSpec]:
    found: dict[str, TensorSpec | ScalarSpec] = {}
    for slot in inputs_of(variant):
        is_required = slot.absent is None
        if slot.kind is Kind.TILE:
            if edge.add or is_required:
                fill = Fill.WIDE_NORMAL if is_required else Fill.INTEGERS
                found[slot.name] = TensorSpec(View(output_order(variant)), edge.c_fp32, fill)
        elif slot.kind is Kind.SCALAR and slot.absent == 0:  # the factor of an optional term
            found[slot.name] = ScalarSpec(-3.0)
        elif edge.bias or is_required or (edge.add and variant.is_scaled):
            # Small sums keep an activation off its flat tails.
            scalar = ScalarSpec(0.125 if variant.fusion.activations else 2.0)
            vector = TensorSpec(fp32=slot.kind is Kind.COLUMN_VECTOR, shared=True)
            found[slot.name] = scalar if slot.kind is Kind.SCALAR else vector
    return found


def gemm_case(variant: Variant, edge: GemmEdge, turn: int) -> GemmCase:
    """Successive turns take each activation, type and scale, and each way to hold gate and up."""
    epilogue, form = variant.fusion, variant.operands
    varied: dict[str, Any] = {"m": edge.m, "k": edge.k, "batch": (edge.batch,)}
    if variant.varlen:
        margin = 0 if variant.epilogue and not variant.always_gathers else MARGIN
        offsets = tuple(itertools.accumulate(edge.group_sizes, initial=margin))
        index = IndexSpec(torch.int32 if variant.always_gathers and turn % 2 else torch.int64)
        total, gather = offsets[-1] + margin, index if edge.gathers else None
        groups = GroupSpec(offsets, gather=gather, source_rows=total)
        varied |= {variant.varlen: total, "batch": (), "groups": groups}
    if form.type_pairs:
        varied["types"] = form.type_pairs[turn % len(form.type_pairs)]
    kinds = (reversed(x) for x in scale_kinds(variant))
    pairs = list(itertools.product(*kinds)) if variant.is_special_fp8 else SCALES
    kind_a, kind_b = pairs[turn % len(pairs)]
    # The fp8 op copies several scales at once where those of neighbouring rows are adjacent.
    is_adjacent = variant.is_special_fp8 and turn // len(pairs) % 2 == 0
    order_a, order_b = map(View, "tn" if is_adjacent else "nt")
    lap, place = divmod(turn, NARROW_PERIOD)
    narrow = NARROW_SCALES[lap % len(NARROW_SCALES)] if place == NARROW_TURN else torch.float32
    b_up: Any = "sliced" if variant.takes_halves and turn % 3 == 0 else None
    if epilogue.activations:
        activation = list(epilogue.activations)[turn % len(epilogue.activations)]
        varied |= {"activation": activation, "limit": 3.0 if takes_limit(activation) else None}

    if variant.is_scaled:  # its cases take only the shapes of the skewed ones
        edge = edge._replace(skew=0, a_skew=0)
    # Rows start at multiples of 16 bytes at any size, so that TMA can address them.
    a = View(variant.layout[0], pitch_multiple=8 * form.a.per_word, padding=1, skew=edge.a_skew)
    b = View(variant.layout[1], pitch_multiple=8 * form.b.per_word, padding=1)
    out = View(pitch_multiple=8, offset=8 + edge.skew, padding=17, skew=edge.skew, spare_lines=2)
    out = out._replace(order=output_order(variant))
    is_wide = edge.add and (variant.is_scaled or not edge.c_fp32)
    outputs = {x.name: TensorSpec(out, is_wide and bool(x.dtype_option)) for x in epilogue.outputs}
    return GemmCase(
        variant=variant,
        n=edge.n,
        a=TensorSpec(a),
        b=TensorSpec(b),
        scale_a=ScaleSpec(kind_a, order_a, narrow) if form.a.scale_block else None,
        scale_b=ScaleSpec(kind_b, order_b, narrow) if form.b.scale_block else None,
        inputs=epilogue_inputs(variant, edge),
        outputs=outputs | {x.name: TensorSpec(fp32=True) for x in epilogue.reductions},
        concat_layout=tuple(x.halves for x in epilogue.outputs if x.halves and turn % 2 == 0),
        b_up="apart" if variant.takes_halves and variant.is_scaled else b_up,
        options={"config": edge.config, "split_k_mode": edge.mode},
        **varied,
    )


def row_edges(variant: RowVariant, config: RowConfig) -> Iterator[RowEdge]:
    """Widths are whole units in the aligned form, and otherwise never."""
    unit = UNIT if variant.form == "aligned" else 1
    threads, widest = config.threads, MAX_CLUSTER_BLOCKS * config.threads
    for lanes, rows, more in (
        (4, threads // 2 + 2, 1),
        (32, 70, -1),
        (64, 38, 1),
        (threads, 4, -1),
    ):
        yield RowEdge(rows, 2 * UNIT * lanes + more * unit, config._replace(lanes=lanes, turns=2))
    yield RowEdge(6, 3 * unit, config._replace(lanes=32))
    # More units than a thread holds the weights of.
    yield RowEdge(18, 9 * UNIT * 16 - 2 * unit, config._replace(lanes=16, turns=2))
    two, one = (0, 0) if config.fits else (2, 1)
    yield RowEdge(18, 5 * UNIT * 32 + 2 * unit, config._replace(lanes=32, turns=3, kept=two))
    yield RowEdge(10, UNIT * threads + 4 * unit, config._replace(lanes=2 * threads, turns=4))
    yield RowEdge(4, UNIT * widest + 4 * unit, config._replace(lanes=widest, turns=2, kept=one))
    if not config.fits:  # too long for shared memory, and so are a norm's column sums
        yield RowEdge(4, 2**17 + 4 * unit, config._replace(turns=2))
    # So many blocks that several threads share each column of a weight's gradient.
    yield RowEdge(20, 4 * UNIT + unit, config._replace(lanes=threads, turns=1))


def row_case(variant: RowVariant, edge: RowEdge, turn: int) -> RowCase:
    """Successive turns take each of the form's `STYLES`."""
    style = STYLES[variant.form][turn % len(STYLES[variant.form])]
    views = {"strided": View(step=2), "shifted": View(offset=3), "nested": View(spare_lines=UNIT)}
    specs = {
        name: TensorSpec(views.get(style, View()), style == "wide" and name != "dy", Fill.NORMAL)
        for name in ROW_TENSORS
    }
    is_shifted = style == "shifted weights"
    for name in WEIGHTS:
        is_wide = style in ("wide", "wide weights") or (is_shifted and name == "bias")
        specs[name] = TensorSpec(View(offset=3 * is_shifted), is_wide, Fill.NORMAL)
    return RowCase(
        variant=variant,
        shape=(2, edge.rows // 2, edge.n),
        specs=specs,
        residual=variant.form == "general",
        extreme_rows=True,
        config=edge.config,
        style=style,
    )
