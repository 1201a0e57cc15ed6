"""The op that writes a 4-bit weight's values in 16 bits."""

from ...planning.launch import slots_for
from ...planning.tensors import Layout
from ...planning.w4.unpack import plan_unpack
from ...planning.w4.weights import NibbleWeight, has_rows
from ...runtime.launch import Arguments, Prepared, device_at
from ..arguments import DTYPE_NAMES
from .nibble_definition import dequantized
from .scaled_steps import Scaled


class Unpack:
    """Its tensors are `data`, `scale` and `out`."""

    scalars: tuple[str, ...] = ()

    def prepare(self, layouts: dict[str, Layout], options: None, invariant: bool) -> Prepared:
        weight, out = NibbleWeight(layouts["data"], layouts["scale"]), layouts["out"]
        weight.check()
        if out.dtype not in DTYPE_NAMES:
            raise TypeError(f"out has dtype {out.dtype}; it must be bf16 or fp16")
        if tuple(out.shape) != weight.shape or not has_rows(out, len(out.shape) - 1, 16):
            raise ValueError(f"out must be {weight.shape}, with contiguous and aligned rows")
        if (device := device_at(out.device, "out")) is None:
            return Prepared(definition=define)
        if copies := weight.unreadable():
            return Prepared(copies=copies)
        slots, prepared = slots_for(layouts), Prepared()
        launches = [] if 0 in out.shape else [plan_unpack(device.dispatcher.pack, layouts, slots)]
        prepared.bind(device, launches, 0, slots)
        return prepared


UNPACK_NIBBLES = Unpack()


def define(arguments: Arguments) -> None:
    if not arguments["out"].is_meta:
        arguments["out"].copy_(dequantized(Scaled(arguments["data"], arguments["scale"])))
