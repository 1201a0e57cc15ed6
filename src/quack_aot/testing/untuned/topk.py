"""The edge cases of the kernels that choose each token's experts, and of their gradient."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.routing import MAX_EXPERTS, NARROW_WIDTHS, Routing
from ...ops.experts.router import BACKWARD, FORWARD, best, ranked
from ...ops.experts.routing_op import RoutingOp
from ..checks import Expected
from ..tensors import Fill
from .case import PADDED, SHIFTED, STRIDED
from .routing import RoutingCase

ERROR = 4e-6
"""What approximate exponentials and fp32 sums may lose, as a share of the largest term."""


@dataclass(frozen=True)
class TopKCase(RoutingCase):
    tokens: int
    experts: int
    routing: Routing
    index_dtype: torch.dtype = torch.int64
    backward: bool = False

    @property
    def work(self) -> int:
        return self.tokens * (self.experts + 64 * self.routing.top_k)

    def logits(self) -> Tensor:
        """Many tie, and some are -inf.

        Sigmoids are ranked after rounding, so they must tie exactly or lie well apart. Here they
        have five values, no two pairs of which have nearly the same sum. A bias of 0 or -1
        leaves the best groups two unbiased values each.
        """
        if self.routing.scoring == "sigmoid":
            x = self.floats("logits", self.tokens, self.experts)
            is_least = torch.rand(x.shape, device=x.device) > 8 * self.routing.groups / self.experts
            return x.masked_fill_(is_least, -2).mul_(0.5).add_(1.125)
        x = self.floats("logits", self.tokens, self.experts, fill=Fill.WIDE_NORMAL)
        x[1::2].round_()
        x[2::3, 1:].masked_fill_(x[2::3, 1:] < 3, -math.inf)
        return x

    def operands(self) -> tuple[RoutingOp, list[Any], tuple[Any, ...]]:
        logits, routing, out = self.logits(), self.routing, self.type_of("out")
        has_bias = routing.scoring == "sigmoid"
        bias = self.floats("bias", self.experts).clamp_(-1, 0) if has_bias else None
        if not self.backward:
            return FORWARD, [logits, bias], (out, self.index_dtype, *routing)
        index = best(ranked(logits, bias, routing), routing.top_k).to(self.index_dtype)
        inputs = [self.floats("d_weights", *index.shape), self.laid_out(index), logits]
        options = out, self.experts, routing.scoring, routing.renormalise, routing.scale
        return BACKWARD, inputs, options

    def expected(self, name: str, value: Tensor) -> Expected:
        if name == "index" or self.routing.scoring == "none":
            return Expected(value)
        return Expected(value, torch.full_like(value, ERROR * self.routing.scale))


def edge_cases(form: str) -> list[TopKCase]:
    """`form` is the most columns of a narrow kernel, `any` or `backward`."""
    case = functools.partial(TopKCase, backward=form == "backward")
    most = int(form) if form.isdigit() else 1056
    least = 1 if form == "backward" else 1 + max(x for x in (0, *NARROW_WIDTHS) if x < most)
    cases = [
        case(9, most, Routing(8, "sigmoid", True, 8, 3, 2.5), view=PADDED, fp32=("bias",)),
        case(1, least, Routing(1, "none"), torch.int32, absent=("logits",) * (form == "backward")),
        case(7, most - 3, Routing(70, "none"), torch.int32, view=STRIDED, fp32=("logits", "out")),
        case(6, most - 1, Routing(8), view=SHIFTED, dtype="fp16"),
        case(5, least + 7, Routing(2, renormalise=True), fp32=("out",)),
        case(5, most, Routing(33, renormalise=True, scale=2.0), fp32=("logits", "out")),
        case(3, least + 40, Routing(37), fp32=("out", "d_weights")),
        case(5, most // 6 * 6, Routing(6, "sigmoid", False, 3, 1), view=STRIDED, dtype="fp16"),
        case(3, most, Routing(most // 32 + 1, "sigmoid", True, 32, 1), absent=("bias",)),
        case(2, least + 4, Routing(least + 4, "none")),
        case(1030, most, Routing(8, renormalise=True)),
    ]
    if not form.isdigit():
        cases += [case(3, MAX_EXPERTS, Routing(5)), case(5, 4099, Routing(128, "none"))]
    return cases
