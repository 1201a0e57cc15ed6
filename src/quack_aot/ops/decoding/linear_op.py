"""One launch of a decode layer's GEMM, and its definition. `linear.py` has the formula."""

import functools

import torch
from torch import Tensor

from ...core.activations import GATED
from ...planning.decoding import linear as planner
from ...planning.decoding.linear import BIASES, SCALES, WEIGHTS, LinearOptions, LinearPlan
from ...planning.launch import slots_for
from ...planning.tensors import Layout
from ...runtime.launch import Arguments, Prepared, allocators, device_at
from ..gemm.definition import Activation, interleaved
from ..quantize.definition import weight_values
from ..rows.norm import forward_definition


class Linear:
    scalars: tuple[str, ...] = ()

    def prepare(
        self, layouts: dict[str, Layout], options: LinearOptions, invariant: bool
    ) -> Prepared:
        x, results = layouts["x"], results_of(layouts, options)
        prepared = Prepared(allocators=allocators(results))
        if (device := device_at(x.device, "x")) is None:
            prepared.definition = functools.partial(define, options)
            return prepared
        is_served = planner.has_kernels(device.dispatcher) and planner.can_read(layouts)
        if not is_served or not (plan := LinearPlan(device.gpu, layouts, options, invariant)).fits:
            found = ", ".join(f"{name} of {y.shape} in {y.dtype}" for name, y in layouts.items())
            raise ValueError(f"{device.gpu.name} has no decode kernel for {found}")
        slots = slots_for(layouts | results)
        prepared.bind(device, [plan.launch(results, slots)], 0, slots)
        return prepared


LINEAR = Linear()


def results_of(layouts: dict[str, Layout], options: LinearOptions) -> dict[str, Layout]:
    x, results = layouts["x"], {}
    if rows := [layouts[name].shape[0] for name in WEIGHTS if name in layouts]:
        shape = x.shape[0], rows[0] if options.activation else sum(rows)
        results["out"] = Layout.dense(
            shape, torch.float32 if options.out_fp32 else x.dtype, x.device
        )
    for name, is_wanted in ("hidden", "branch" in layouts), ("normed", options.store_normed):
        if is_wanted:
            results[name] = Layout.dense(x.shape, x.dtype, x.device)
    return results


def define(options: LinearOptions, arguments: Arguments) -> None:
    """A token at a time, so that its bits do not depend on the others."""
    if arguments["x"].is_meta:
        return
    if "advance" in arguments:
        arguments["advance"].add_(1)
    x = normalised_rows(options, arguments)
    if "out" not in arguments:
        return
    products = []
    for weight, scale, bias in zip(WEIGHTS, SCALES, BIASES, strict=True):
        if weight in arguments:
            matrix = weight_values(arguments[weight], arguments.get(scale))
            sums = torch.stack([matrix @ row.float() for row in x])
            products.append(sums + arguments.get(bias, 0))
    if options.activation in GATED:
        out = Activation(options.activation, options.limit)(interleaved(products, False))
    else:
        out = torch.cat(products, 1)
    arguments["out"].copy_(out + arguments.get("residual", 0))


def normalised_rows(options: LinearOptions, arguments: Arguments) -> Tensor:
    def rmsnorm(rows: Tensor, weight: str, eps: float, offset: float) -> Tensor:
        return forward_definition(rows, arguments[weight], None, None, False, eps, offset)[0]

    x = arguments["x"]
    if "branch" in arguments:
        formula = options.branch_eps, options.branch_weight_offset
        x = arguments["hidden"].copy_(x + rmsnorm(arguments["branch"], "branch_weight", *formula))
    if "norm_weight" in arguments:
        x = rmsnorm(x, "norm_weight", options.eps, options.weight_offset).to(x.dtype)
    if "normed" in arguments:
        arguments["normed"].copy_(x)
    return x
