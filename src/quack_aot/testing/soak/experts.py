"""Random cases of a whole layer of experts, forward and backward, with good routing and bad."""

from ...core.problem import DTYPES
from ...ops.experts.layer_spec import Sizes
from ..experts_case import ExpertsCase
from .draws import Draw


def draw_experts(draw: Draw) -> ExpertsCase:
    tokens, experts = draw.size(16 if draw.chance(0.3) else 1024), draw.size(16)
    sizes = Sizes(tokens, draw.randint(1, 8), experts, draw.size(512, 2), draw.size(256, 2))
    activation = draw.choice(("reglu", "reglu", "reglu", "relu"))
    halves = draw.choice(("interleaved", "concat", "apart")) if activation == "reglu" else None
    optional = ["weight_up"] * (halves == "apart")
    optional += [name for name in ("bias1", "bias2", "plus") if draw.chance(0.3)]
    inputs = ["x", "top_k_weights", "weight1", "weight2", *(x for x in optional if x != "plus")]
    return ExpertsCase(
        dtype=draw.choice(DTYPES),
        sizes=sizes,
        activation=activation,
        concat_layout=halves == "concat",
        recompute=draw.chance(0.2),
        optional=tuple(optional),
        order=draw.choice("nnt"),
        chosen=draw.choice((None, None, range(1), range(-experts, 3 * experts), range(-2, 0))),
        wanted=tuple(x for x in inputs if draw.chance(0.8)) if draw.chance(0.6) else (),
    )
