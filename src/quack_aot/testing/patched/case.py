"""What all cases of patched modules have in common: the weights, the pass, and how it is judged.

A layer rounds between its steps, so no reference has its bits. A case first runs alone, and that
result must lie near the unpatched module's in float64. Each later call must repeat it bit for bit.
"""

import abc
import functools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...patching.packed.quantize import PART_OF_A_MODEL, quantize
from ...patching.patch import patch
from .. import tensors
from ..checks import BuiltCase, Expected, GuardedOutput
from ..dequantized import dequantized
from ..untuned.case import normal
from ..views import DENSE

Tensors = dict[str, Tensor]

TOLERANCES = {"bf16": 2**-4, "fp16": 2**-7, "fp8": 2**-1}
"""By the narrowest type of the activations: the error's norm that is allowed, over the result's.

A decoder layer's worst result typically takes an eighth of it, and on one token rarely half.
"""
STRAY = 2
"""One element may be off by so many times that share of the largest."""
NARROWEST = 64
"""The fewest features. An error is judged against its whole tensor, and fewer may all cancel."""


@dataclass(frozen=True)
class Packing:
    """The arguments of `quantize`."""

    format: str
    group_size: int | None = None
    zero_points: bool = False


@dataclass(frozen=True, kw_only=True)
class PatchedCase(abc.ABC):
    dtype: str
    shape: tuple[int, ...]
    """Of the input, `x`, and of the result unless a subclass says otherwise."""
    autocast: bool = False
    """The input and the parameters are then in fp32."""
    frozen: tuple[str, ...] = ()
    """A parameter needs no gradient if its name has one of these. `input` stands for x."""
    checkpointing: str | None = None
    """`reentrant` or `non-reentrant`."""
    packing: Packing | None = None
    fp8: bool = False

    @abc.abstractmethod
    def module(self) -> nn.Module:
        """Unpatched. It is built on the meta device, and its parameters are then replaced."""

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def tolerance(self) -> float:
        in_fp8 = self.fp8 or self.packing == Packing("fp8")
        return TOLERANCES["fp8" if in_fp8 else self.dtype]

    def random(self, *shape: int) -> Tensor:
        return normal(shape, self.dtype, fp32=self.autocast)

    def parameter(self, name: str, shape: torch.Size) -> Tensor:
        """It keeps the size of what it multiplies, so no branch or column hides behind another."""
        values = self.random(*shape)
        return values.mul_(shape[1] ** -0.5) if len(shape) == 2 else values.uniform_(0.5, 1)

    def inputs(self) -> Tensors:
        return {"x": self.random(*self.shape), "d_out": self.random(*self.result_shape)}

    def forward(self, module: nn.Module, x: Tensor, inputs: Tensors) -> Any:
        return module(x)

    def run(self, module: nn.Module, inputs: Tensors) -> Tensors:
        """The result and every gradient. The leaves are new, as calls run side by side."""
        module, x = replica(module), inputs["x"].detach().requires_grad_("input" not in self.frozen)
        forward = functools.partial(self.forward, module, inputs=inputs)
        if self.checkpointing:
            # The generator's state cannot be read while a graph is captured.
            is_reentrant = self.checkpointing == "reentrant"
            forward = functools.partial(
                checkpoint, forward, use_reentrant=is_reentrant, preserve_rng_state=False
            )
        dtype = tensors.TORCH_DTYPES[self.dtype]
        with torch.autocast(x.device.type, dtype, enabled=self.autocast, cache_enabled=False):
            out = forward(x)
        if out.requires_grad:
            out.backward(inputs["d_out"])
        leaves: dict[str, Any] = {"x": x, **dict(module.named_parameters())}
        gradients = {f"d_{name}": y.grad for name, y in leaves.items() if y.requires_grad}
        return {"out": out.detach(), **gradients}

    def modules(self) -> tuple[nn.Module, nn.Module]:
        """The patched one, and an unpatched one that has its values in float64."""
        with torch.device("meta"):
            module = self.module()
        for name, x in list(module.named_parameters()):
            owner, _, own = name.rpartition(".")
            trains = not any(word in name for word in self.frozen)
            values = nn.Parameter(self.parameter(name, x.shape), trains)
            module.get_submodule(owner).register_parameter(own, values)
        reference = replica(module, Tensor.double)
        if self.packing is None:
            patch(module, fp8=self.fp8)
            return module, reference
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", re.escape(PART_OF_A_MODEL))  # it is never saved
            quantize(module, **vars(self.packing))
        return module, dequantized(module, reference)

    def reference_results(self, reference: nn.Module, inputs: Tensors) -> Tensors:
        plain = replace(self, autocast=False, checkpointing=None)
        return plain.run(reference, {name: x.double() for name, x in inputs.items()})

    def build(self, copies: int = 1) -> BuiltCase:
        (module, reference), inputs = self.modules(), self.inputs()
        alone, outputs = self.run(module, inputs), []
        for name, exact in self.reference_results(reference, inputs).items():
            # Where the first run is wrong, a call that repeats it is compared with the reference.
            value = torch.where(is_near(alone[name], exact, self.tolerance), alone[name], exact)
            outputs.append(GuardedOutput(name, Expected(value), alone[name].dtype, DENSE, copies))

        def call(**arguments: Tensor) -> list[Tensor]:
            for name, result in self.run(module, inputs).items():
                arguments[name].copy_(result)
            return []

        return BuiltCase(name=str(self), function=call, inputs={}, outputs=outputs, returned=[])


def is_near(found: Tensor, exact: Tensor, tolerance: float) -> Tensor:
    """Which elements are right. If none strays far but the error's norm is too large, none is."""
    error = (found - exact).abs_()
    near = error <= STRAY * tolerance * exact.abs().max()
    return near ^ (near.all() & (error.norm() > tolerance * exact.norm()))


def replica(module: Any, convert: Callable[[Tensor], Tensor] = Tensor.detach) -> Any:
    """New modules and parameters that share all else. `copy.deepcopy` takes longer than a pass."""
    parameters = {
        name: x if x is None else nn.Parameter(convert(x.detach()), x.requires_grad)
        for name, x in module._parameters.items()
    }
    children = {name: replica(x, convert) for name, x in module._modules.items()}
    new = object.__new__(type(module))
    vars(new).update(vars(module), _parameters=parameters, _modules=children)
    return new
