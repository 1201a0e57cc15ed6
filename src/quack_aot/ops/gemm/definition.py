"""A GEMM in plain PyTorch: what CPU tensors run, and what autograd differentiates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.activations import GATED, Functions, activate
from ...core.epilogue import Epilogue, Kind, call_with
from ...core.formats import OperandFormat
from ...planning.gemm.normalise import CheckedGemm
from ...runtime.launch import Arguments, invariant_scopes
from ..routing import AUTOCAST_KEYS
from .groups import each_group
from .halves import to_halves, to_interleaved

PYTORCH_FORMS: Functions = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh_approx": lambda x: F.gelu(x, approximate="tanh"),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
}
"""For autograd on a GPU. Through our definitions, the gradient times x may overflow fp32."""


@dataclass(frozen=True)
class Activation:
    """What an epilogue's function gets as `activation`. A gated one takes interleaved columns."""

    name: str | None
    limit: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        inputs = [x[..., ::2], x[..., 1::2]] if self.name in GATED else [x]
        if x.is_cpu:
            # Nothing overflows in float64. Also, the CPU's vector and scalar code differ in the
            # last bit, which fp32 then rounds away.
            inputs = [part.double() for part in inputs]
        elif x.requires_grad and self.name in PYTORCH_FORMS:
            return PYTORCH_FORMS[self.name](*inputs)
        # The kernels pass a gradient at the limit itself, where the newest PyTorch passes none.
        limit = math.nextafter(self.limit or math.inf, math.inf)
        return activate(self.name, inputs, limit).to(x.dtype)

    def backward(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of x, and the activation of x. If x is in a graph, so are they."""
        if torch.is_grad_enabled() and x.requires_grad:
            result = self(x)
            return torch.autograd.grad(result, x, grad, create_graph=True)[0], result
        # Inside an operator, autograd's dispatch keys are switched off.
        excluded = AUTOCAST_KEYS
        keys = torch._C._dispatch_tls_local_include_set(), excluded
        with (
            torch.inference_mode(False),
            torch._C._ForceDispatchKeyGuard(*keys),
            torch.enable_grad(),
        ):
            leaf = x.detach().clone().requires_grad_()
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
                result = self(leaf)
            return torch.autograd.grad(result, leaf, grad.clone())[0], result.detach()


def evaluate(
    epilogue: Epilogue,
    sums: Tensor,
    given: Mapping[str, Any],
    activation: Activation,
    concat_layout: Sequence[str] = (),
) -> list[Tensor]:
    """Every output, in the dtype of the sums, in which gate and up are interleaved.

    `given` has inputs by name: tensors, floats for scalars, and None or nothing for absent ones.
    """
    values: dict[str, Any] = {"activation": activation}
    for slot in epilogue.inputs:
        x: Any = given.get(slot.name)
        if not isinstance(x, Tensor):
            x = sums.new_ones(()) * ((slot.absent or 0.0) if x is None else x)  # it may overflow
        elif slot.kind is Kind.SCALAR:
            x = x.reshape(())
        else:
            x = to_interleaved(x, -1) if slot.halves in concat_layout else x
            if slot.kind is not Kind.TILE:
                x = x.unsqueeze(-2 if slot.kind is Kind.ROW_VECTOR else -1)
        values[slot.name] = x.to(sums.dtype)
    results = []
    for output, tile in zip(
        epilogue.outputs, call_with(epilogue.function, sums, values), strict=True
    ):
        if output.finish:
            results.append(call_with(output.finish, tile.mean(-1), values))
        elif output.kind is Kind.COLUMN_VECTOR:
            results.append(tile.sum(-1))
        else:
            results.append(to_halves(tile, -1) if output.halves in concat_layout else tile)
    return results


def define(checked: CheckedGemm, arguments: Arguments) -> None:
    """Fill a call's outputs, computing in fp32."""
    signature = checked.signature
    epilogue, form, concat = signature.epilogue, signature.form, signature.concat_layout
    for name in checked.allocated if form.grouped else ():
        arguments[name].zero_()  # for the rows in no group
    operands = {
        "A": decoded(form.a, arguments["A"], arguments.get("scale_a"), -1),
        "B": decoded(form.b, arguments["B"], arguments.get("scale_b"), -2),
    }
    if "scale_up" in checked.given:
        operands["B_up"] = decoded(form.b, arguments["B_up"], arguments["scale_up"], -2)
    for own in each_group(epilogue, arguments | operands):
        weights = [own[name] for name in ("B", "B_up") if name in checked.given]
        sums = float_product(own["A"], interleaved(weights, "B" in concat))
        values = evaluate(
            epilogue, sums, own, Activation(signature.activation, signature.limit), concat
        )
        for output, value in zip(epilogue.outputs, values, strict=True):
            if own.get(output.name) is not None:
                own[output.name].copy_(value)


def interleaved(parts: Sequence[Tensor], concatenated: bool) -> Tensor:
    """One tensor with a gate's columns and up's in turn, from two, or from one of two halves."""
    if len(parts) == 2:
        return torch.stack(tuple(parts), -1).flatten(-2)
    return to_interleaved(parts[0], -1) if concatenated else parts[0]


def decoded(stored: OperandFormat, x: Tensor, scale: Tensor | None, k_dim: int) -> Tensor:
    """An operand in fp32."""
    scale = None if scale is None else scale.float()
    if scale is not None and scale.numel() == 1:
        scale = scale.reshape(())
    elif scale is not None:
        scale = scale if scale.dim() == x.dim() else scale.unsqueeze(k_dim)
        for dim in (-2, -1):
            if scale.shape[dim] not in (1, x.shape[dim]):
                blocks = scale.repeat_interleave(stored.scale_block or 1, dim)
                scale = blocks.narrow(dim, 0, x.shape[dim])
    return stored.decode(x, scale)


def float_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in fp32, on the CPU, whose BLAS also sums in an order that depends on the rows."""
    a, b = a.float(), b.float()
    with torch.autocast("cpu", enabled=False):
        if not invariant_scopes or a.is_meta or not a.numel():
            return a @ b
        if a.dim() == b.dim() == 2:
            rows = (row.clone(memory_format=torch.contiguous_format) for row in a)
            return torch.stack([row @ b for row in rows])
    batch = len(a if a.dim() == 3 else b)
    pairs = zip(a.expand(batch, -1, -1), b.expand(batch, -1, -1), strict=True)
    return torch.stack([float_product(*pair) for pair in pairs]) if batch else a @ b
