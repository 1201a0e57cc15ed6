"""The end of a decoder layer that has experts: the router's choice, and then the experts.

The second half gives the residual stream and its norm. It may also run the router's GEMM, and a
shared expert as its MLP. The experts' last kernel then adds the stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...nn.linear import shaped_like
from ..recipe import RECIPE, still_holds
from ..wrappers import only_runs_forward
from .families import Sparse
from .observers import ROUTER_LOGITS, only_captures
from .parts import Parts

UNFUSED, HALVES, BLOCK, ROUTER = range(4)
"""How much of a layer is fused. Each level also takes in what the last one calls as a module."""


@dataclass(frozen=True)
class SparseBlock:
    layout: Sparse
    kind: type

    def can_open(self, block: Any, device: torch.device) -> bool:
        """Whether calling it would only run its router and its experts."""
        noise = self.layout.noise
        is_noisy = noise is not None and block.training and getattr(block, noise) > 0
        return not is_noisy and only_runs_forward(block, device)

    def add_router(self, second: Parts, block: Any) -> bool:
        """If it gives False, it has added nothing."""
        router, h = block._modules[self.layout.router], second.tensors["h"]
        recipe = router.__dict__.get(RECIPE)
        if recipe is None or recipe.kind != "router" or not still_holds(router, recipe):
            return False
        if not (only_runs_forward(router, h.device) or only_captures(router, ROUTER_LOGITS)):
            return False
        types = recipe.whole.read(router, h)
        if types is None or types.operands != second.dtype:
            return False
        for name in "weight", "bias":
            if (x := router._parameters.get(name)) is not None:
                second.tensors[f"router.{name}"] = x
        second.logits_dtype = types.logits
        return True

    def finish(self, block: Any, level: int, h: Tensor, outputs: Sequence[Tensor]) -> Tensor:
        """The layer's result, from the second half's. `h` is the layer's input."""
        stream, x = outputs[:2]
        if level == HALVES:
            branch = block(x.view(h.shape).to(h.dtype))
            return stream.view(h.shape) + (branch[0] if self.layout.returns_pair else branch)

        router, experts = block._modules[self.layout.router], block._modules["experts"]
        if level == ROUTER:
            ours = router.__dict__[RECIPE].whole
            chosen = ours.outputs(router, outputs[2], ours.read(router, h))
            for hook in router._forward_hooks.values():
                hook(router, (x,), chosen)
        else:
            chosen = router(x.to(h.dtype))
        _, weights, index = chosen

        recipe, out = experts.__dict__.get(RECIPE), None
        if recipe is not None and only_runs_forward(experts, h.device):
            out = recipe.whole.run(experts, (x, index, weights), {}, plus=stream, layer_input=h)
        if out is None:
            out = stream + experts(x.to(h.dtype), index, weights)
        return shaped_like(h, out)
