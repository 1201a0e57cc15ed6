"""The one launch path, below autograd and PyTorch's dispatcher.

A call is checked and planned once for each description of its tensors. A repeat looks its plan up,
allocates its results, and fires all of its launches in one native call. New sizes of a `Traceable`
op are planned by replaying a trace of its planner.
"""

import functools
import math
import operator
import struct
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import torch
from torch import Tensor

from .._launcher import describe, is_set, launch
from ..core.errors import DriverError, UnsupportedDeviceError
from ..core.settings import PRINT_AUTOTUNING, RECORD, print_autotuning, record_file
from ..core.tracing import fixed, opaque
from ..planning.launch import Launch
from ..planning.tensors import Layout
from . import driver, tensors
from .collectives import expects_collectives
from .device import Device, get_device
from .record import counting
from .scopes import Scopes, opened
from .traces import tree_of

MAX_PLANS = 4096
LAYOUT_FIELDS = len(Layout._fields)

Arguments = dict[str, Any]
"""A call's tensors and scalars, by name. One that is absent may be None."""
Allocator = tuple[str, Callable[[], Tensor], Layout]
"""A tensor's name, the function that makes it, and its layout."""

invariant_scopes: Scopes = []
"""An entry for each open `batch_invariant`, on any thread."""
_untraced_scopes: Scopes = []


@dataclass(slots=True)
class Prepared:
    """What a repeated call needs."""

    copies: Sequence[str] = ()
    """If there are any: the inputs to make contiguous, before the call is looked up again."""
    claim: Callable[[Arguments], None] | None = None
    """Checks what depends on addresses, before the caller's own outputs are written. While
    problems are recorded, it also counts the call."""
    problems: Sequence[object] = ()
    """Those that a call runs, as the tuner knows them."""
    allocators: list[Allocator] = field(default_factory=list)
    """Of the results, and of any scratch."""
    definition: Callable[[Arguments], None] | None = None
    """For tensors that are not on a GPU, it fills the results in plain PyTorch."""
    steps: bytes = b""
    stream: Any = None
    slots: Any = None
    """For those that are: the launches, a function that gives the current stream, and one that
    puts the arguments in the launcher's order."""
    slot_names: Sequence[str] = ()
    """That order, after the scratch."""

    def bind(
        self, device: Device, launches: list[Launch], scratch_bytes: int, slots: Iterable[str]
    ) -> None:
        """Load the launches' kernels. `slots` is as `planning.launch.slots_for` took it."""
        self.take_steps(device, device.bind(launches), scratch_bytes, slots)

    def take_steps(
        self, device: Device, steps: bytes, scratch_bytes: int, slots: Iterable[str]
    ) -> None:
        """As `bind`, for launches that are packed already."""
        place, names = place_of(device.ordinal), list(slots)
        if scratch_bytes:
            scratch = Layout((scratch_bytes,), (1,), torch.uint8, place)
            self.allocators += allocators({"scratch": scratch})
        self.steps, self.stream, self.slot_names = steps, tensors.stream_getter(place), names
        # With no scratch, no launch reads the first slot, and any argument can fill it.
        self.slots = operator.itemgetter("scratch" if scratch_bytes else names[0], *names)


fields_of = operator.attrgetter(*[x.name for x in fields(Prepared)])


class Traceable:
    """Marks an op whose `prepare` keeps the rules of `core/tracing.py` for tensors on a GPU.

    Its options are a tuple.
    """


class Launchable(Hashable, Protocol):
    """An op, as the launch path knows it. Plans are kept by its identity."""

    @property
    def scalars(self) -> Sequence[str]:
        """The arguments that may be floats."""

    def prepare(self, layouts: dict[str, Layout], options: Any, invariant: bool) -> Prepared:
        """Check a call and plan it."""


def run(
    op: Launchable,
    arguments: Arguments,
    options: Hashable,
    into: Arguments | None = None,
    prepared: Prepared | None = None,
) -> Arguments:
    """Add the results to `arguments`, and return it.

    `into` stands for the results that would be allocated: contiguous and aligned, and not checked.
    `prepared` is the call's plan, if `look_up` has given it already.
    """
    if prepared is None:
        described = describe(arguments)
        prepared = prepare(op, described, options, not invariant_scopes, expects_collectives())
    if prepared.copies:
        for name in prepared.copies:
            x = arguments[name]
            arguments[name] = x.new_empty(x.shape).copy_(x)
        return run(op, arguments, options, into)
    if prepared.claim:
        prepared.claim(arguments)
    for name, allocate, _ in prepared.allocators:
        arguments[name] = into[name] if into and name in into else allocate()
    if prepared.definition:
        prepared.definition(arguments)
    elif status := launch(prepared.steps, prepared.stream(), prepared.slots(arguments)):
        raise DriverError(f"a kernel's launch failed: {driver.open_driver().describe(status)}")
    return arguments


def look_up(op: Launchable, arguments: Arguments, options: Hashable) -> Prepared:
    return prepare(op, describe(arguments), options, not invariant_scopes, expects_collectives())


@functools.lru_cache(maxsize=MAX_PLANS)
def prepare(
    op: Launchable, described: tuple[Any, ...], options: Hashable, any_order: bool, in_group: bool
) -> Prepared:
    """`in_group` only keeps plans apart: a GEMM asks `expects_collectives` as it is planned."""
    prepared = new_plan(op, described, options, any_order, in_group)
    if prepared.problems and is_set(RECORD) and (file := record_file()):
        on_gpu = prepared.definition is None
        prepared.claim = counting(file, prepared.problems, on_gpu, prepared.claim)
    return prepared


def new_plan(
    op: Launchable, described: tuple[Any, ...], options: Hashable, any_order: bool, in_group: bool
) -> Prepared:
    """From a trace, if one holds for these sizes. A trace would not announce its choice."""
    announces = is_set(PRINT_AUTOTUNING) and print_autotuning()
    try:
        if announces or _untraced_scopes or not isinstance(op, Traceable):
            return run_planner(op, described, options, any_order)
        tree = tree_of(op, any_order, in_group, *options)  # type: ignore[misc]
        found = tree.replay(described)
        if type(found) is tuple:
            return Prepared(*found)
        prepared = run_planner(op, described, options, any_order)
    except struct.error as error:
        raise too_large(read_description(described)[0]) from error
    if prepared.steps:
        tree.note_miss(found, functools.partial(plan_symbols, op, options, any_order), described)
    return prepared


def too_large(layouts: dict[str, Layout]) -> ValueError:
    """For a call whose numbers overflow a launch's fields. It names the tensor that spans most."""

    def span_bytes(x: Layout) -> int:
        steps = (size * stride for size, stride in zip(x.shape, x.strides, strict=True))
        return int(max(math.prod(x.shape), *steps, 0) * x.dtype.itemsize)

    name, x = max(layouts.items(), key=lambda item: span_bytes(item[1]))
    return ValueError(
        f"{name} has shape {tuple(x.shape)} and strides {x.strides}, which are "
        "too large for a kernel's parameters: a stride or an offset must be under 2^63 bytes"
    )


def plan_symbols(
    op: Launchable, options: Hashable, any_order: bool, symbol: Any
) -> tuple[Any, ...]:
    """A plan's fields. `symbol` stands for a description, of which only sizes and strides vary."""
    described = tuple(tuple(x) if isinstance(x, tuple) else fixed(x) for x in symbol)
    return fields_of(run_planner(op, described, options, any_order))


def run_planner(
    op: Launchable, described: tuple[Any, ...], options: Hashable, any_order: bool
) -> Prepared:
    layouts, floats = read_description(described)
    for name in floats:
        if name not in op.scalars:
            raise TypeError(f"{name} must be a tensor, got float")
    return op.prepare(layouts, options, not any_order)


def forget_plans() -> None:
    prepare.cache_clear()
    tree_of.cache_clear()


def without_traces() -> AbstractContextManager[None]:
    """Inside, on every thread, the planner itself makes each new plan."""
    return opened(_untraced_scopes)


def read_description(described: tuple[Any, ...]) -> tuple[dict[str, Layout], list[str]]:
    """The tensors' layouts, and the floats' names. See `describe` in `csrc/launcher.c`."""
    layouts, floats, at, end = {}, [], 0, len(described)
    while at < end:
        name, at = described[at], at + 1
        if at == end or type(described[at]) is str:
            floats.append(name)
        else:
            layouts[name] = Layout(*described[at : at + LAYOUT_FIELDS])
            at += LAYOUT_FIELDS
    return layouts, floats


@functools.cache
def place_of(ordinal: int) -> torch.device:
    return torch.device("cuda", ordinal)


def device_at(place: torch.device, name: str) -> Device | None:
    """None on the CPU and the meta device, which run the op's definition."""
    if (kind := place.type) in ("cpu", "meta"):
        return None
    if kind != "cuda":
        runs = "quack_aot runs on CUDA GPUs and the CPU"
        raise UnsupportedDeviceError(f"{name} is on {place}; {runs}")
    return get_device(place.index)


def allocators(results: Mapping[str, Layout]) -> list[Allocator]:
    return [
        (name, opaque(tensors.allocator, x.shape, x.strides, x.dtype, x.device), x)
        for name, x in results.items()
    ]


def announce(problem: object, choice: object) -> None:
    print(f"quack_aot: {problem}: {choice}", file=sys.stderr)
