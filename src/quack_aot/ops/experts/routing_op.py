"""`RoutingOp`: an op that the routing kernels run, and the checks that such ops share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...planning.experts.call import RoutingCall
from ...planning.heads.layout import Placed
from ...planning.launch import slots_for
from ...planning.tensors import Layout
from ...runtime.chain import Steps
from ...runtime.launch import Prepared, allocators, device_at
from ..rows.run import DefinedOp

FLOATS = torch.bfloat16, torch.float16, torch.float32
INTEGERS = torch.int32, torch.int64


@dataclass(frozen=True, eq=False)
class RoutingOp(DefinedOp):
    """It reads tensors of any strides in place."""

    planner: Callable[..., None]
    """It takes a `RoutingCall` and the options, and adds the launches to the call."""

    def prepare(self, layouts: dict[str, Layout], key: Any, invariant: bool) -> Prepared:
        (options, _), first = key, self.inputs[0]
        place = layouts[first].device
        for name, x in layouts.items():
            if x.device != place:
                raise ValueError(f"{name} is on {x.device}, but {first} is on {place}")
        results = self.results(*map(layouts.get, self.inputs), *options)
        named = zip(self.outputs, results, strict=True)
        allocated = {name: Layout.dense(*y, place) for name, y in named if y}
        prepared = Prepared(allocators=allocators(allocated))
        if (device := device_at(place, first)) is None:
            prepared.definition = functools.partial(self.define, options)
            return prepared
        layouts = layouts | allocated
        slots = slots_for(layouts)
        tensors = {name: Placed(x, slots[name]) for name, x in layouts.items()}
        call = RoutingCall(device.dispatcher.pack.kernels, tensors)
        self.planner(call, *options)
        prepared.bind(device, call.launches, call.scratch_bytes, slots)
        return prepared

    def step(self, steps: Steps, inputs: Sequence[Tensor | None], *options: Any) -> list[Tensor]:
        """As a step of a chain."""
        results = steps.run(self, dict(zip(self.inputs, inputs, strict=True)), (options, None))
        return [results[name] for name in self.outputs]


def check_type(name: str, dtype: Any, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}; it must be {' or '.join(map(str, allowed))}")


def check_tensor(name: str, x: Any, dtypes: Sequence[torch.dtype], *shape: Any) -> None:
    """x may be None or a `Layout`. A string in `shape` names a size that may be any."""
    if x is None:
        return
    check_type(f"the dtype of {name}", x.dtype, dtypes)
    sizes = zip(x.shape, shape, strict=False)
    if len(x.shape) != len(shape) or any(not isinstance(y, str) and y != z for z, y in sizes):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be ({wanted})")
