"""Cases of the single layers that `patch` swaps: linear layers, MLPs and norms.

Every activation here is smooth. A ReLU's gradient jumps where a rounding changes a sum's sign.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from .case import PatchedCase

TANH_GELU = functools.partial(nn.GELU, approximate="tanh")
GATES: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "gelu_tanh_approx": TANH_GELU,
    "sigmoid": nn.Sigmoid,
}
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "gelu_tanh_approx": TANH_GELU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
}
"""Those of an MLP with no gate."""


@dataclass(frozen=True, kw_only=True)
class LinearCase(PatchedCase):
    outputs: int
    bias: bool = False

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.shape[:-1], self.outputs

    def module(self) -> nn.Module:
        return nn.Linear(self.shape[-1], self.outputs, self.bias)


class GatedMlp(nn.Module):
    def __init__(self, features: int, width: int, bias: bool, activation: nn.Module) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(features, width, bias), nn.Linear(features, width, bias)
        self.activation, self.down = activation, nn.Linear(width, features, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x))


class UngatedMlp(nn.Module):
    def __init__(self, features: int, width: int, bias: bool, activation: nn.Module) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(features, width, bias), nn.Linear(width, features, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


@dataclass(frozen=True, kw_only=True)
class MlpCase(PatchedCase):
    width: int
    gated: bool = True
    activation: str = "silu"
    bias: bool = False

    def module(self) -> nn.Module:
        kind, activations = (GatedMlp, GATES) if self.gated else (UngatedMlp, ACTIVATIONS)
        return kind(self.shape[-1], self.width, self.bias, activations[self.activation]())


@dataclass(frozen=True, kw_only=True)
class NormCase(PatchedCase):
    centred: bool = False
    """A LayerNorm, and not an RMSNorm."""
    affine: bool = True

    def module(self) -> nn.Module:
        kind = nn.LayerNorm if self.centred else nn.RMSNorm
        return kind(self.shape[-1], eps=1e-5, elementwise_affine=self.affine)
