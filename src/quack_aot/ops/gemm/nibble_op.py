"""`W4Gemm`: one launch of a kernel that decodes 4-bit weights in its registers."""

import torch
from torch import Tensor

from ...core.activations import GATED
from ...core.settings import print_autotuning
from ...dispatch.unpacking import should_unpack
from ...planning.launch import slots_for
from ...planning.tensors import Layout
from ...planning.w4.gemm import W4Call, W4Options, plan_w4
from ...planning.w4.weights import has_rows
from ...runtime.chain import Steps
from ...runtime.launch import Arguments, Prepared, announce, device_at
from ..arguments import DTYPE_NAMES


class W4Gemm:
    """`W4Call` names its tensors. It runs only on a GPU; the steps define it on the CPU."""

    scalars: tuple[str, ...] = ()

    def suits(self, steps: Steps, arguments: Arguments, options: W4Options) -> bool:
        """Whether a kernel takes the call, and beats unpacking. Raises for a bad call."""
        layouts = {name: steps.layout(x) for name, x in arguments.items() if isinstance(x, Tensor)}
        call = W4Call(layouts, options)
        check(call)
        if (device := device_at(steps.place, "x")) is None or not is_uniform(call):
            return False
        return not should_unpack(device.dispatcher, call.problem, steps.invariant)

    def prepare(self, layouts: dict[str, Layout], options: W4Options, invariant: bool) -> Prepared:
        call, device = W4Call(layouts, options), device_at(layouts["x"].device, "x")
        check(call)
        assert device and is_uniform(call), "`suits` has seen to that"
        if call.problem.variant.varlen and "offsets" not in layouts:
            raise ValueError("the weights are those of experts, but there are no offsets")
        copies = [f"{name}{i}" for i, x in enumerate(call.weights) for name in x.unreadable()]
        if copies := copies + ["x"] * (not has_rows(layouts["x"], 1, 16)):
            return Prepared(copies=copies)
        choice = device.dispatcher.choose(call.problem, options.config, invariant=invariant)
        if print_autotuning():
            announce(call.problem, f"{choice.config} ({choice.reason})")
        slots, prepared = slots_for(layouts), Prepared(problems=(call.problem,))
        prepared.bind(device, [plan_w4(device.gpu, choice, call, slots)], 0, slots)
        return prepared


W4_GEMM = W4Gemm()


def check(call: W4Call) -> None:
    layouts, x = call.layouts, call.layouts["x"]
    if x.dtype not in DTYPE_NAMES or len(x.shape) != 2:
        raise TypeError(f"x is {tuple(x.shape)} in {x.dtype}; it must be a matrix in bf16 or fp16")
    experts = call.weights[0].shape[:-2]
    if "offsets" in layouts:
        experts = (layouts["offsets"].shape[0] - 1,)
    for i, weight in enumerate(call.weights):
        weight.check()
        rows = call.weights[0 if call.options.activation in GATED else i].shape[-2]
        if weight.shape != (shape := (*experts, rows, x.shape[1])):
            raise ValueError(f"a weight has shape {weight.shape}; it must be {shape}")
        for name, own in ("bias", experts), ("c", x.shape[:1]), ("out", x.shape[:1]):
            if (y := layouts.get(f"{name}{i}")) is None:
                continue
            if tuple(y.shape) != (*own, rows):
                raise ValueError(f"{name} has shape {tuple(y.shape)}; it must be {(*own, rows)}")
            if y.dtype not in (x.dtype, torch.float32):
                raise TypeError(f"{name} has dtype {y.dtype}; it must be {x.dtype} or fp32")


def is_uniform(call: W4Call) -> bool:
    """Whether one launch can read all the weights, and the offsets."""
    offsets, weights = call.layouts.get("offsets"), call.weights
    if offsets and not (offsets.dtype == torch.int32 and offsets.is_dense):
        return False
    return len({(x.format, x.groups) for x in weights}) == 1 and all(x.shape[-2] for x in weights)
