"""Several ops as one plan: one look-up, one scratch allocation, and one native call.

A chain is a Python function that runs ops through a `Steps`. On a GPU it runs only once for each
description of its inputs, on meta tensors, and the ops' plans are joined. So it may take any view
of a tensor, but must leave all arithmetic to the ops.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..planning.launch import MAX_ARGUMENTS, SCRATCH, float_bits, slots_for
from ..planning.scratch import Lifetime, place_buffers
from ..planning.tensors import Layout
from . import launch
from .collectives import expects_collectives
from .launch import Arguments, Launchable, Prepared, allocators, device_at
from .steps import relocated


class Steps:
    """Runs a chain's ops one by one, at once."""

    def __init__(self, place: torch.device, invariant: bool) -> None:
        self.place, self.invariant = place, invariant

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def layout(self, x: Tensor) -> Layout:
        return Layout(tuple(x.shape), x.stride(), x.dtype, self.place, x.data_ptr() % 16)

    def run(
        self, op: Launchable, arguments: Arguments, options: Hashable, into: Arguments | None = None
    ) -> Arguments:
        """As `launch.run`."""
        return launch.run(op, arguments, options, into)


@dataclass(frozen=True, eq=False)
class Chain:
    function: Callable[[Steps, Arguments, Any], dict[str, Tensor]]
    """It takes the inputs and the options. It returns results under new names, each of them the
    whole of a tensor that it or an op allocated. All its other tensors lie in the scratch."""
    scalars: tuple[str, ...] = ()
    """Floats that every call gives, and no plan depends on. The function only passes them on."""

    def prepare(self, layouts: dict[str, Layout], options: Any, invariant: bool) -> Prepared:
        (first, x), *others = layouts.items()
        for name, other in others:
            if other.device != x.device:
                raise ValueError(f"{name} is on {other.device}, but {first} is on {x.device}")
        stepwise = Prepared(
            definition=functools.partial(self.run_stepwise, Steps(x.device, invariant), options)
        )
        if (device := device_at(x.device, first)) is None:
            return stepwise
        recorder = Recorder(x.device, invariant)
        inputs = recorder.stand_ins(layouts) | {name: Scalar(name) for name in self.scalars}
        try:
            results = self.function(recorder, inputs, options)
        except NeedsCopy as needed:
            return Prepared(copies=needed.args)
        if len(layouts) + len(self.scalars) + len(results) > MAX_ARGUMENTS:
            return stepwise
        slots = slots_for((*layouts, *self.scalars, *results))
        steps, scratch_bytes = recorder.joined(results, slots)
        prepared = Prepared(
            allocators=allocators({name: recorder.layout(y) for name, y in results.items()})
        )
        prepared.problems = recorder.problems
        prepared.take_steps(device, device.header + steps, scratch_bytes, slots)
        return prepared

    def run_stepwise(self, steps: Steps, options: Any, arguments: Arguments) -> None:
        """Autograd must not take a result for a view, which could not be changed in place."""
        results = self.function(steps, arguments, options)
        arguments.update({name: x.detach() for name, x in results.items()})


@dataclass(frozen=True)
class Scalar:
    """Stands for one of a chain's `scalars` while it is planned."""

    name: str


class NeedsCopy(Exception):
    """An op cannot read the named input as it lies."""


class Recorder(Steps):
    """Plans a chain's ops. A buffer is known by the storage that its meta tensors share."""

    def __init__(self, place: torch.device, invariant: bool) -> None:
        super().__init__(place, invariant)
        self.inputs: dict[torch.UntypedStorage, tuple[str, Layout]] = {}
        self.calls: list[tuple[bytes, list[Any]]] = []
        """Each op's plan, and what fills its slots from 1."""
        self.problems: list[object] = []

    def stand_ins(self, layouts: dict[str, Layout]) -> Arguments:
        tensors = {name: meta_tensor(x) for name, x in layouts.items()}
        self.inputs = {x.untyped_storage(): (name, layouts[name]) for name, x in tensors.items()}
        return tensors

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def layout(self, x: Tensor) -> Layout:
        _, whole = self.inputs.get(x.untyped_storage(), (None, None))
        address = offset_bytes(x) + (whole.misalignment if whole else 0)
        return Layout(tuple(x.shape), x.stride(), x.dtype, self.place, address % 16)

    def run(
        self, op: Launchable, arguments: Arguments, options: Hashable, into: Arguments | None = None
    ) -> Arguments:
        layouts = {name: self.layout(x) for name, x in arguments.items() if isinstance(x, Tensor)}
        described = tuple(item for name, x in layouts.items() for item in (name, *x))
        any_order, in_group = not self.invariant, expects_collectives()
        prepared = launch.new_plan(op, described, options, any_order, in_group)
        for name in prepared.copies:
            source, whole = self.inputs[arguments[name].untyped_storage()]
            assert whole.misalignment or not whole.is_dense, f"{op} cannot read {name} at all"
            raise NeedsCopy(source)
        for name, _, x in prepared.allocators:
            arguments[name] = into[name] if into and name in into else meta_tensor(x)
        scratch = arguments.pop("scratch", None)
        self.problems += prepared.problems
        self.calls.append((prepared.steps, [scratch, *map(arguments.get, prepared.slot_names)]))
        return arguments

    def joined(self, results: dict[str, Tensor], slots: dict[str, int]) -> tuple[bytes, int]:
        """All the steps, with the chain's own slots; and the size of its scratch."""
        bases = {storage: slots[name] for storage, (name, _) in self.inputs.items()}
        for name, x in results.items():
            assert x.untyped_storage() not in bases and x.nbytes == x.untyped_storage().nbytes()
            bases[x.untyped_storage()] = slots[name]
        lives: dict[torch.UntypedStorage, Lifetime] = {}
        for step, (_, values) in enumerate(self.calls):
            for storage in (x.untyped_storage() for x in values if isinstance(x, Tensor)):
                if storage not in bases:
                    first = lives[storage].first_step if storage in lives else step
                    lives[storage] = Lifetime(storage.nbytes(), first, step)
        offsets, scratch_bytes = place_buffers(list(lives.values()))
        bases |= {storage: SCRATCH + offset for storage, offset in zip(lives, offsets, strict=True)}

        def base(x: Any) -> int:
            if isinstance(x, Tensor):
                return bases[x.untyped_storage()] + offset_bytes(x)
            if isinstance(x, Scalar):
                return slots[x.name]
            return 0 if x is None else float_bits(x)

        steps = (relocated(plan, [0, *map(base, values)]) for plan, values in self.calls)
        return b"".join(steps), scratch_bytes


def meta_tensor(x: Layout) -> Tensor:
    return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta")


def offset_bytes(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize
