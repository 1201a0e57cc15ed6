"""A mixture of experts as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.experts.layer_checks import check_options
from ..ops.experts.layer_spec import ExpertOptions
from ..ops.experts.router import Routing, check_routing, route
from ..ops.quack_arguments import own_activation
from .experts import experts_func
from .linear import Linear


class MoE(nn.Module):
    """`router`, a `Linear`, chooses `top_k` experts for each token, and `experts_func` runs them.

    Args:
        width: That of an expert's activation. With a gated one, `weight1` has twice the rows.
        bias: The experts have `bias1` and `bias2`.
        scoring: "softmax" over all of a token's logits, or the "sigmoid" of each.
        renormalise: The chosen scores are divided by their sum.

    The other options are those of `MLP`.
    """

    bias1: nn.Parameter | None
    bias2: nn.Parameter | None

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        top_k: int,
        activation: str | None = "swiglu",
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        router_bias: bool = False,
        scoring: str = "softmax",
        renormalise: bool = True,
        fuse_grad_accum: bool = False,
        recompute: bool = False,
        concat_layout: bool = False,
        limit: float | None = None,
    ) -> None:
        super().__init__()
        sizes = {"hidden": hidden, "width": width, "experts": experts, "top_k": top_k}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a positive int, got {size!r}")
        if top_k > experts:
            raise ValueError(f"top_k is {top_k}, but there are only {experts} experts")
        options = ExpertOptions(own_activation(activation), limit, concat_layout)
        check_options(options)
        check_routing(Routing(top_k, scoring, renormalise), experts)
        self.hidden, self.width, self.experts, self.top_k = hidden, width, experts, top_k
        self.activation, self.limit, self.concat_layout = options.activation, limit, concat_layout
        self.scoring, self.renormalise = scoring, renormalise
        self.fuse_grad_accum, self.recompute = fuse_grad_accum, recompute

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(experts, *shape, device=device, dtype=dtype))

        rows = 2 * width if options.is_gated else width
        self.router = Linear(hidden, experts, router_bias, device, dtype, fuse_grad_accum)
        self.weight1, self.weight2 = parameter(rows, hidden), parameter(hidden, width)
        self.register_parameter("bias1", parameter(rows) if bias else None)
        self.register_parameter("bias2", parameter(hidden) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as two `nn.Linear`s do. The router has a method of its own."""
        for weight, bias in ((self.weight1, self.bias1), (self.weight2, self.bias2)):
            bound = weight.shape[-1] ** -0.5
            for x in (weight,) if bias is None else (weight, bias):
                nn.init.uniform_(x, -bound, bound)

    def forward(self, input: Tensor, return_router_logits: bool = False) -> Any:
        """The result; or that and the (..., experts) logits, for an auxiliary loss."""
        logits = self.router(input)
        routing = Routing(self.top_k, self.scoring, self.renormalise)
        weights, index = route(logits.reshape(-1, self.experts), routing, dtype=torch.float32)
        out = experts_func(
            input,
            index,
            weights,
            self.weight("weight1"),
            self.weight("weight2"),
            self.activation,
            self.bias1,
            self.bias2,
            self.fuse_grad_accum,
            recompute=self.recompute,
            concat_layout=self.concat_layout,
            limit=self.limit,
        )
        return (out, logits) if return_router_logits else out

    def weight(self, name: str) -> Any:
        """As `experts_func` takes it."""
        return getattr(self, name)

    def extra_repr(self) -> str:
        names = "hidden", "width", "experts", "top_k", "activation"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
