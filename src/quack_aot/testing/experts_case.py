"""A pass over a whole layer of experts, on operands for which every result is exact.

Inputs are -1, 0 or 1, and a weight has only a few nonzeros in each row and column. With a ReLU, all
that passes between the steps then fits 16 bits.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.experts.layer_definition import define
from ..ops.experts.layer_passes import CHAIN, run_pass
from ..ops.experts.layer_spec import (
    BACKWARD,
    FORWARD,
    GRADIENT,
    SAVED,
    WEIGHTS,
    ExpertOptions,
    ExpertsPass,
    Sizes,
)
from . import tensors
from .checks import Expected
from .tensors import Fill, TensorSpec
from .untuned.case import OpCall, Result, UntunedCase
from .views import DENSE, View


@dataclass(frozen=True)
class ExpertsCase(UntunedCase):
    dtype: str
    sizes: Sizes
    activation: str = "reglu"
    """Or `relu`."""
    concat_layout: bool = False
    recompute: bool = False
    optional: tuple[str, ...] = ()
    """Any of `weight_up`, `bias1`, `bias2` and `plus`."""
    order: str = "n"
    """That of the weights: `t` is transposed."""
    chosen: range | None = None
    """The indices that are drawn. By default, all that are in range."""
    wanted: tuple[str, ...] = ()
    """If there are any, the case is the backward pass for these inputs."""

    @property
    def work(self) -> int:
        return self.sizes.rows * self.sizes.hidden * self.sizes.width

    @property
    def options(self) -> ExpertOptions:
        return ExpertOptions(self.activation, None, self.concat_layout, self.recompute)

    def signs(self, *shape: int, view: View = DENSE) -> Tensor:
        return TensorSpec(view).make(shape, self.dtype).sign_()

    def weight(self, rows: int, columns: int) -> Tensor:
        """Its nonzeros lie on diagonals that differ from one expert to the next."""
        shape = self.sizes.experts, rows, columns
        expert, row, column = (torch.arange(x, device=tensors.DEVICE) for x in shape)
        diagonal = expert[:, None, None] + row[:, None] + column
        kept = diagonal % math.ceil(max(rows, columns) / 3) == 0
        return self.signs(*shape, view=View(self.order)).mul_(kept)

    def operands(self) -> dict[str, Tensor]:
        sizes, chosen = self.sizes, self.chosen or range(self.sizes.experts)
        choices, rows = (sizes.tokens, sizes.top_k), sizes.width * (1 + self.options.is_gated)
        found = {
            "x": self.signs(sizes.tokens, sizes.hidden),
            "top_k_index": torch.randint(chosen.start, chosen.stop, choices, device=tensors.DEVICE),
            "top_k_weights": TensorSpec(fill=Fill.POWERS_OF_TWO)
            .make(choices, self.dtype)
            .clamp_(1),
            "weight1": self.weight(
                sizes.width if "weight_up" in self.optional else rows, sizes.hidden
            ),
            "weight2": self.weight(sizes.hidden, sizes.width),
        }
        optional = {
            "weight_up": self.weight(sizes.width, sizes.hidden),
            "bias1": self.signs(sizes.experts, rows),
            "bias2": self.signs(sizes.experts, sizes.hidden),
            "plus": self.signs(sizes.tokens, sizes.hidden),
        }
        return found | {name: optional[name] for name in self.optional}

    def call(self) -> OpCall:
        inputs, dtype = self.operands(), tensors.TORCH_DTYPES[self.dtype]
        forward = ExpertsPass(self.options, tuple(inputs), FORWARD, self.wanted)
        leaves = {name: inputs[name].float().requires_grad_() for name in self.wanted}
        out = define(inputs | leaves, self.options)
        if not self.wanted:
            expected = Expected(out + inputs.get("plus", 0))
            return OpCall(CHAIN, inputs, forward, {"out": Result(expected, dtype)}, allocates=True)
        grad = self.signs(*out.shape)
        gradients = torch.autograd.grad(out, list(leaves.values()), grad.float())
        results = {
            GRADIENT + name: Result(
                Expected(x), dtype, View(self.order if name in WEIGHTS else "n")
            )
            for name, x in zip(leaves, gradients, strict=True)
        }
        if forward.saves:
            found = run_pass(forward, inputs)
            inputs |= {name: found[name] for name in SAVED}
        inputs[GRADIENT + "out"] = grad
        backward = forward._replace(names=tuple(inputs), kind=BACKWARD)
        return OpCall(CHAIN, inputs, backward, results, allocates=True)
