"""The op that puts the columns of an unpacked weight in order, if its groups were permuted."""

from typing import Any

import torch
from torch import Tensor

from ...core.nibbles import UNIT
from ...planning.launch import slots_for
from ...planning.tensors import Layout
from ...planning.w4.permute import plan_permute
from ...planning.w4.weights import has_rows
from ...runtime.launch import Arguments, Prepared, device_at


def check_order(order: Any, shape: tuple[int, ...]) -> None:
    """For a weight of this shape."""
    if (order.dtype, tuple(order.shape)) != (torch.int32, wanted := (*shape[:-2], shape[-1])):
        found = f"{tuple(order.shape)} in {order.dtype}"
        raise ValueError(f"a weight's order is {found}; it must be {wanted} in torch.int32")


def in_order(values: Tensor, order: Tensor) -> Tensor:
    """The definition: column j becomes column `order[j]`."""
    return values.gather(-1, order.argsort().unsqueeze(-2).expand(values.shape))


class Permute:
    """Its tensors are `order`, and the 16-bit `out`, which it overwrites."""

    scalars: tuple[str, ...] = ()

    def prepare(self, layouts: dict[str, Layout], options: None, invariant: bool) -> Prepared:
        values, order = layouts["out"], layouts["order"]
        check_order(order, values.shape)
        if values.shape[-1] % UNIT or not has_rows(values, len(values.shape) - 1, 16):
            raise ValueError(f"only aligned rows of a multiple of {UNIT} inputs can be permuted")
        if (device := device_at(values.device, "out")) is None:
            return Prepared(definition=define)
        if not has_rows(order, len(order.shape) - 1, 16):
            return Prepared(copies=["order"])
        slots, prepared = slots_for(layouts), Prepared()
        launches = [] if 0 in values.shape else [plan_permute(device.gpu, layouts, slots)]
        prepared.bind(device, launches, 0, slots)
        return prepared


PERMUTE = Permute()


def define(arguments: Arguments) -> None:
    arguments["out"].copy_(in_order(arguments["out"], arguments["order"]))
