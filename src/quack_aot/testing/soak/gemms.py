"""Random cases of the GEMMs, in every form and with every epilogue."""

from dataclasses import replace
from typing import Any

import torch

from ...core.activations import takes_limit
from ...core.config import GemmConfig, SplitKMode
from ...core.epilogue import Input, Kind
from ...core.epilogues import EPILOGUES, GATHER_ONLY
from ...core.formats import DENSE
from ...core.problem import Variant, parse_kernel_name
from ..gemm_case import (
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
from ..tensors import Fill, TensorSpec
from ..views import View
from .draws import Draw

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


def draw_gemm(draw: Draw, kernel: str) -> GemmCase:
    """A case that this kernel can run, though only some of its calls ask for it."""
    variant, config = parse_kernel_name(kernel)
    if variant.fusion in GATHER_ONLY and draw.chance(0.25):  # other kernels serve a dense call
        return draw_call(draw, variant._replace(form=DENSE.name), None)
    # Along K, a second launch applies an epilogue.
    if variant.varlen == "k" and variant.operands.fuses and draw.chance(0.25):
        fused = [variant._replace(epilogue=name, layout=x.layout) for name, x in EPILOGUES.items()]
        names = [x.epilogue for x in fused if x.has_kernels]
        variant = variant._replace(epilogue=draw.choice(names))
    return draw_call(draw, variant, config)


def draw_call(draw: Draw, variant: Variant, config: GemmConfig | None) -> GemmCase:
    (most,) = draw.choices(list(SHAPES), list(SHAPES.values()))
    m, n, k = (draw.size(x, min(x // 2, draw.largest) if most[0] > 1024 else 1) for x in most)
    if not variant.varlen and not variant.is_scaled and draw.chance(0.01):
        no_columns = () if variant.fusion.reductions else ((m, 0, k),)  # such a row has no mean
        m, n, k = draw.choice(((0, n, k), *no_columns, (m, n, 0)))
    n += n % 2 * variant.fusion.gated_weight
    case = GemmCase(variant=variant, m=m, n=n, k=k, inputs={}, outputs={})
    case = in_groups(draw, case) if variant.varlen else in_a_batch(draw, case)
    case = with_activation(draw, with_tensors(draw, with_formats(draw, case)))
    # A single row or column has no one layout, and a kernel is baked for one.
    has_layout = min(m, n, k, *case.a_shape[-2:]) > 1 and n > 2 * variant.always_gathers
    return replace(case, options=draw_options(draw, variant, config if has_layout else None))


def draw_options(draw: Draw, variant: Variant, config: GemmConfig | None) -> dict[str, Any]:
    options = {
        "split_k_mode": draw.choice(list(SplitKMode)),
        "dynamic_scheduler": draw.chance(0.3),
    }
    if config is None or draw.chance(0.15):
        return options | {"split_k": None if variant.varlen else draw.choice((1, 4))}
    if config.family != "gemv":
        parts = 1 if variant.varlen else draw.choice((1, 1, 2, 3, 4, 8, 16, draw.randint(1, 24)))
        tail = config.is_persistent and parts > 1 and draw.chance(0.3)
        config = replace(config, split_k=parts, split_tail=tail)
    return options | {"config": config}


def with_operands(draw: Draw, case: GemmCase, shared: str) -> GemmCase:
    """A and B lie in the variant's layout; or sometimes in any, if the op would copy them into it.

    `shared` names the one that has no batch, if any.
    """
    variant, specs = case.variant, {}
    for name, order in zip("AB", variant.layout, strict=True):
        is_copied = variant.epilogue or variant.is_scaled or (variant.varlen == "m" and name == "A")
        orders = "ntb" if is_copied and draw.chance(0.15) else order.replace("n", "nnnb")
        specs[name] = TensorSpec(draw.view(orders), shared=name == shared)
    return replace(case, a=specs["A"], b=specs["B"])


def in_a_batch(draw: Draw, case: GemmCase) -> GemmCase:
    is_small = max(case.m * case.n, case.m * case.k, case.n * case.k) < LARGE // 16
    batch = (draw.size(12),) if is_small and draw.chance(0.3) else ()
    return with_operands(draw, replace(case, batch=batch), draw.choice(("", "", "A", "B")))


def in_groups(draw: Draw, case: GemmCase) -> GemmCase:
    """Some groups are empty, and some rows may be in none."""

    def indices() -> IndexSpec:
        return IndexSpec(draw.choice((torch.int32, torch.int64)), draw.choice((1, 1, 1, 2)))

    variant = case.variant
    total, other = (case.m, case.k) if variant.varlen == "m" else (case.k, case.m)
    count = draw.size(max(2, min(40 if draw.chance(0.1) else 8, LARGE // (other * case.n))))
    offsets = [0, *sorted(draw.choices(range(total + 1), k=count - 1)), total]
    if count > 2 and draw.chance(0.5):
        offsets[1] = offsets[draw.choice((0, 2))]
    if not variant.epilogue and total > 4 and draw.chance(0.3):
        offsets = [min(max(x, 1), total - 3) for x in offsets]
    groups = GroupSpec(tuple(offsets), indices())
    if not variant.is_scaled and draw.chance(0.4):
        groups = groups._replace(gather=indices(), source_rows=draw.size(total + 8))
    return with_operands(draw, replace(case, groups=groups), "B" if draw.chance(0.1) else "")


def with_formats(draw: Draw, case: GemmCase) -> GemmCase:
    form, dtypes = case.variant.operands, (*[torch.float32] * 6, *NARROW_SCALES)
    scale_a, scale_b = (
        ScaleSpec(draw.choice(kinds), draw.view(), draw.choice(dtypes)) if x.scale_block else None
        for x, kinds in zip((form.a, form.b), scale_kinds(case.variant), strict=True)
    )
    types = draw.choice(form.type_pairs) if form.type_pairs else None
    return replace(case, types=types, scale_a=scale_a, scale_b=scale_b)


def draw_scalar(draw: Draw, variant: Variant, slot: Input) -> ScalarSpec:
    values = (1.0, -3.0, 0.0) if slot.absent == 0 else (1.0, 1.0, 2.0, -0.5)
    # Small sums keep an activation off its flat tails, and a reduction may take a root.
    value = 0.125 if variant.epilogue else draw.choice(values)
    return ScalarSpec(value, draw.view() if slot.on_device and draw.chance(0.3) else None)


def with_tensors(draw: Draw, case: GemmCase) -> GemmCase:
    """The epilogue's inputs and outputs."""
    variant, epilogue = case.variant, case.variant.fusion
    is_fast = variant.epilogue and draw.chance(0.4)  # a fast path takes 16-bit, aligned tiles

    def tile() -> TensorSpec:
        if is_fast:
            return TensorSpec(View(pitch_multiple=16))
        view = draw.view()
        if output_order(variant) == "t":
            view = view._replace(order="t", step=1)
        return TensorSpec(view, draw.fp32())

    adds, slots = draw.chance(0.25 if variant.epilogue else 0.4), inputs_of(variant)
    scalars = {
        x.name: draw_scalar(draw, variant, x)
        for x in slots
        if x.kind is Kind.SCALAR and (adds or x.absent != 0)
    }
    fill = Fill.ONE_ROW if draw.chance(0.1) else Fill.INTEGERS
    if any(x.value == 0 for x in scalars.values()):  # a tile that is scaled by 0 is never read
        fill = Fill.NAN
    inputs: dict[str, TensorSpec] = {}
    for slot in slots:
        is_required = slot.absent is None
        if slot.kind is Kind.TILE and (adds or is_required):
            inputs[slot.name] = tile()._replace(fill=Fill.WIDE_NORMAL if is_required else fill)
        elif slot.kind not in (Kind.TILE, Kind.SCALAR) and (is_required or draw.chance(0.4)):
            is_wide = slot.kind is Kind.COLUMN_VECTOR or draw.fp32()
            inputs[slot.name] = TensorSpec(draw.view(), is_wide, shared=draw.chance(0.5))

    outputs: dict[str, TensorSpec] = {}
    wide_options: dict[str | None, bool] = {None: False}
    for output in epilogue.outputs:
        if output.kind is Kind.COLUMN_VECTOR:
            outputs[output.name] = TensorSpec(fp32=True)
        elif not output.optional or draw.chance(0.6):
            spec = tile()
            is_wide = wide_options.setdefault(output.dtype_option, spec.fp32)
            outputs[output.name] = spec._replace(fp32=is_wide)

    in_place = None
    sources = {x.name: str(x.in_place) for x in epilogue.outputs if x.in_place in inputs}
    if (names := [x for x in sources if x in outputs]) and not case.has_blanks and draw.chance(0.3):
        source = sources[in_place := draw.choice(names)]
        inputs[source] = inputs[source]._replace(fp32=outputs[in_place].fp32)
    return replace(case, inputs={**inputs, **scalars}, outputs=outputs, in_place=in_place)


def with_activation(draw: Draw, case: GemmCase) -> GemmCase:
    """An activation, and for a gated one, how the tensors hold gate and up."""
    epilogue = case.variant.fusion
    if not epilogue.activations:
        return case
    activation = draw.choice(list(epilogue.activations))
    limit = draw.choice((3.0, None)) if takes_limit(activation) else None
    slots = map(epilogue.slot, () if case.in_place else (*case.inputs, *case.outputs))
    halves = tuple(x.halves for x in slots if x.halves and draw.chance(0.4))
    case = replace(case, activation=activation, limit=limit, concat_layout=halves)
    if case.variant.is_scaled:
        return replace(case, b_up="apart")
    if not (case.variant.takes_halves and draw.chance(0.6)):
        return case
    case = replace(case, b=case.b._replace(view=draw.view(case.variant.layout[1])))
    if draw.chance(0.5):
        return replace(case, b_up="apart")
    return replace(case, concat_layout=("B", *halves))
