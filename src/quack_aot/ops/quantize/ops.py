"""The ops behind `steps.py`. Each takes its outputs as arguments, and reads any strides."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.activations import GATED
from ...core.quantize import BLOCK
from ...core.rounding import ceil_div
from ...planning.launch import slots_for
from ...planning.quantize.call import NormOptions, QuantizeCall, Strided, TileOptions
from ...planning.quantize.rows import plan_norm
from ...planning.quantize.tiles import plan_dequantize, plan_tiles
from ...planning.tensors import Layout
from ...runtime.launch import Arguments, Prepared, device_at
from ..experts.routing_op import FLOATS, check_tensor, check_type
from ..gemm.definition import Activation
from ..gemm.halves import to_halves, to_interleaved
from ..gemm.scaled_steps import Scaled
from ..rows import norm
from ..rows.checks import check_floats
from .definition import dequantized, quantized
from .records import FP8_DTYPES, PADDING, scale_shape

HALVES = torch.bfloat16, torch.float16
Layouts = dict[str, Layout]


@dataclass(frozen=True, eq=False)
class QuantizeOp:
    check: Callable[[Layouts, Any], None]
    define: Callable[[Any, Arguments], None]
    plan: Callable[[QuantizeCall, Any], None]
    scalars: tuple[str, ...] = ()

    def prepare(self, layouts: Layouts, options: Any, invariant: bool) -> Prepared:
        (first, x), *others = layouts.items()
        for name, other in others:
            if other.device != x.device:
                raise ValueError(f"{name} is on {other.device}, but {first} is on {x.device}")
        self.check(layouts, options)
        if (device := device_at(x.device, first)) is None:
            return Prepared(definition=functools.partial(self.define, options))
        slots, prepared = slots_for(layouts), Prepared()
        tensors = {name: Strided.of(y, slots[name]) for name, y in layouts.items()}
        self.plan(call := QuantizeCall(device.dispatcher, tensors), options)
        prepared.bind(device, call.launches, call.scratch_bytes, slots)
        return prepared


def check_matrices(name: str, x: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, x, dtypes, *("batch", "rows", "columns")[len(x.shape) != 3 :])


def check_copies(layouts: Layouts, name: str, shape: tuple[int, ...], scaling: str) -> None:
    """The tensors of `Copies.arguments(name)`, for a result of this shape."""
    *batch, rows, columns = shape
    check_tensor(f"{name}_values", layouts.get(f"{name}_values"), HALVES, *shape)
    transposed = layouts.get(f"{name}_transposed")
    if transposed and transposed.shape[-1] == PADDING * ceil_div(rows, PADDING):
        rows = transposed.shape[-1]
    for own, whole in (f"{name}_rows", shape), (f"{name}_transposed", (*batch, columns, rows)):
        check_tensor(own, layouts.get(own), FP8_DTYPES, *whole)
        scale = layouts.get(f"{own}_scale")
        check_tensor(f"{own}_scale", scale, [torch.float32], *scale_shape(whole, scaling))


def write_copies(arguments: Arguments, name: str, x: Tensor, scaling: str) -> None:
    if (values := arguments.get(f"{name}_values")) is not None:
        values.copy_(x)
    for form, source in ("rows", x), ("transposed", x.mT):
        if (data := arguments.get(f"{name}_{form}")) is not None:
            padded = pad(source, (0, data.shape[-1] - source.shape[-1]))
            found = quantized(padded, scaling, data.dtype)
            data.copy_(found.data)
            arguments[f"{name}_{form}_scale"].copy_(found.scale)


def check_tiles(layouts: Layouts, options: TileOptions) -> None:
    x = layouts["x"]
    if options.activation is None:
        check_matrices("x", x, FLOATS)
        shape = x.shape
        if index := layouts.get("index"):
            check_tensor("x", x, FLOATS, "rows", "columns")
            check_tensor("index", index, [torch.int32], "rows")
            shape = index.shape[0], x.shape[1]
        check_copies(layouts, "out", shape, options.scaling)
        return
    if options.activation not in GATED:
        raise ValueError(f"activation is {options.activation!r}; it must be one of {list(GATED)}")
    check_tensor("preact", x, HALVES, "rows", x.shape[-1] // 2 * 2)
    half = x.shape[0], x.shape[1] // 2
    check_tensor("grad", layouts.get("grad"), [x.dtype], *half)
    check_copies(layouts, "out", x.shape if "grad" in layouts else half, options.scaling)
    check_copies(layouts, "postact", half, options.scaling_of("postact"))


def define_tiles(options: TileOptions, arguments: Arguments) -> None:
    x, grad = arguments["x"].detach(), arguments.get("grad")
    if (index := arguments.get("index")) is not None:
        x = pad(x, (0, 0, 0, 1))[index.where((index >= 0) & (index < len(x)), len(x))]
    results = {"out": x}
    if options.activation:
        function = Activation(options.activation, options.limit)
        preact = x if options.interleaved else to_interleaved(x, -1)
        if grad is None:
            results = {"out": function(preact.float())}
        else:
            d_preact, postact = function.backward(preact.float(), grad.float())
            results = {"out": to_halves(d_preact, -1), "postact": postact}
    for name, values in results.items():
        write_copies(arguments, name, values.to(x.dtype), options.scaling_of(name))


def check_norm(layouts: Layouts, options: NormOptions) -> None:
    x, weight, residual = layouts["x"], layouts["weight"], layouts.get("residual")
    check_tensor("x", x, FLOATS, "rows", "columns")
    check_type("dtype", options.dtype, HALVES)
    check_floats(x, weight=weight, residual=residual, dtype=options.dtype)
    check_tensor("weight", weight, FLOATS, x.shape[1])
    check_tensor("residual", residual, FLOATS, *x.shape)
    check_copies(layouts, "out", x.shape, options.scaling)


def define_norm(options: NormOptions, arguments: Arguments) -> None:
    inputs = arguments["x"], arguments["weight"], None, arguments["residual"]
    out, *others = norm.forward_definition(*inputs, False, options.eps, options.weight_offset)
    write_copies(arguments, "out", out.to(options.dtype), options.scaling)
    for name, values in zip(("total", "statistics"), others, strict=True):
        if arguments[name] is not None:
            arguments[name].copy_(values)


def check_dequantize(layouts: Layouts, options: Any) -> None:
    data, scale = layouts["data"], layouts["scale"]
    check_matrices("data", data, FP8_DTYPES)
    check_tensor("out", layouts["out"], HALVES, *data.shape)
    check_type("the dtype of scale", scale.dtype, [torch.float32])
    allowed = [{1, size} for size in data.shape[:-2]]
    allowed += [{1, size, ceil_div(size, BLOCK)} for size in data.shape[-2:]]
    if len(scale.shape) != len(allowed) or not all(map(set.__contains__, allowed, scale.shape)):
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}; each of its sizes must be 1, that of the data "
            f"{tuple(data.shape)}, or the number of blocks of {BLOCK}"
        )


def define_dequantize(options: Any, arguments: Arguments) -> None:
    arguments["out"].copy_(dequantized(Scaled(arguments["data"], arguments["scale"])))


TILES = QuantizeOp(check_tiles, define_tiles, plan_tiles)
NORM = QuantizeOp(check_norm, define_norm, plan_norm)
DEQUANTIZE = QuantizeOp(check_dequantize, define_dequantize, plan_dequantize)
