"""Random cases of the GEMMs on 4-bit weights."""

from dataclasses import replace

from ...core.activations import GATED
from ...core.config import MAX_CLUSTER_BLOCKS
from ...core.nibbles import GROUP_SIZES, MAX_WEIGHTS, UNIT
from ...core.problem import DTYPES, parse_kernel_name
from ..w4_case import W4Case, quantization_of
from .draws import Draw


def draw_w4(draw: Draw, kernel: str) -> W4Case:
    """Half of the cases force this kernel."""
    variant, config = parse_kernel_name(kernel)
    config = replace(config, split_k=draw.randint(1, MAX_CLUSTER_BLOCKS))
    m, activation = draw.size(600), draw.choice(list(GATED)) if draw.chance(0.3) else None
    outputs = [draw.size(2048) for _ in range(draw.randint(1, MAX_WEIGHTS))]
    cuts = draw.randint(2, 9) if variant.varlen else 0
    quantization = quantization_of(variant)._replace(
        group_size=draw.choice((*GROUP_SIZES, 0)),
        zero_points=draw.chance(0.5),
        scale_dtype=draw.choice(DTYPES),
        padded=draw.chance(0.3),
    )
    return W4Case(
        variant,
        config if draw.chance(0.5) else None,
        m,
        (outputs[0],) * 2 if activation else tuple(outputs),
        UNIT * draw.size(min(256, draw.largest // UNIT + 1)),
        quantization,
        offsets=tuple(sorted(draw.randint(0, m) for _ in range(cuts))),
        addends=tuple(x for x in ("bias", "c") if draw.chance(0.4)),
        fp32=tuple(x for x in ("bias", "c", "out") if draw.fp32()),
        view=draw.view("nnnt"),
        activation=activation,
        stores_sums=not activation or draw.chance(0.5),
    )
