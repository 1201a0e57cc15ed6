"""What an epilogue is: the work on a GEMM's fp32 sums before they are stored.

An `Epilogue` is the only place that says so. The kernel's code and parameters, the operator's
schema, the checks of a call, its fake, its CPU definition and its test cases all follow from it.
`epilogues.py` has the ones that exist.
"""

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .activations import Functions

Value = Any
"""A torch tensor, or in a kernel a thread's block of a tile. Both have `+` and `*`."""
RUN_COLUMNS = 32
"""A row reduction has a partial sum for each aligned run of so many columns."""


class Kind(enum.Enum):
    """How a tensor lies over the M x N result."""

    TILE = "a value for each element"
    ROW_VECTOR = "a value for each column, as a bias has"
    COLUMN_VECTOR = "a value for each row, in fp32"
    SCALAR = "one value"


@dataclass(frozen=True, kw_only=True)
class Slot:
    name: str
    """The argument by which a caller passes it."""
    kind: Kind
    param: str
    """What the kernel's parameters for it start with, such as `c` for `c_row`."""
    width: float = 1
    """Its columns for each column of the sums."""
    halves: str | None = None
    """The name by which `concat_layout` may say that it holds [gate; up], not interleaved ones."""

    def shape(self, sums: tuple[Any, ...]) -> tuple[Any, ...]:
        """From that of the sums, whose sizes may be symbolic. A batch may share a vector."""
        *batch, m, n = sums
        if self.kind is Kind.COLUMN_VECTOR:
            return (*batch, m)
        columns = n * int(self.width) if self.width >= 1 else n // round(1 / self.width)
        return (*batch, m, columns) if self.kind is Kind.TILE else (*batch, columns)


@dataclass(frozen=True, kw_only=True)
class Input(Slot):
    absent: float | None = None
    """What stands for it when it is left out. With None, it is required."""
    fast: bool = True
    """Whether a kernel's fast path takes it. Each that it does costs registers."""
    on_device: bool = False
    """A scalar may be an fp32 tensor of one element."""


@dataclass(frozen=True, kw_only=True)
class Output(Slot):
    """A tile, or a column vector that is reduced from one.

    That has the sum of each row; or with a `finish`, that function of each row's mean.
    """

    optional: bool = False
    """It is stored only if the caller passes it, or asks for it by the option `flag`."""
    flag: str | None = None
    dtype_option: str | None = None
    """The option that names its dtype. With none, the op allocates it in fp32."""
    dtype_of: str = "A"
    """The input whose dtype it has otherwise."""
    in_place: str | None = None
    """The input that it may overwrite."""
    finish: Callable[..., Value] | None = None
    """It takes the mean, which also has `rsqrt`, and by name the scalars that it needs."""

    @property
    def store_option(self) -> str:
        """How an operator is asked for an optional one, even if the function has no `flag`."""
        return (self.flag or f"store_{self.name}") if self.optional else ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Epilogue:
    name: str | None
    """Part of its kernels' and problems' names."""
    function: Callable[..., Iterator[Value]]
    """It takes the sums, and by name the inputs that it needs and any `activation`. It yields a
    tile for each output in turn, which a kernel stores before it computes the next.

    `activation(x)` is the activation of x. `activation.backward(x, grad)` is a pair: the gradient
    of x, and that activation.
    """
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    layout: str = "nt"
    """The one that is baked, if it is fused. Operands in another are first copied."""
    activations: Functions | None = None
    """Those that one kernel holds. A launch chooses among them."""
    gated_weight: bool = False
    """B's columns are a gate's and up's in turn. The two may be given apart, or as halves."""
    in_groups: bool = True
    """Whether it has kernels for grouped GEMMs too."""
    sums_output: str
    """The output that gets the bare sums when a launch passes no input and names no activation.
    Parts of K that a second kernel adds up are stored through it."""

    @functools.cached_property
    def slots(self) -> tuple[Slot, ...]:
        return (*self.inputs, *self.outputs)

    def slot(self, name: str) -> Slot:
        return next(x for x in self.slots if x.name == name)

    @functools.cached_property
    def reductions(self) -> tuple[Output, ...]:
        return tuple(x for x in self.outputs if x.kind is Kind.COLUMN_VECTOR)

    @functools.cached_property
    def required_tiles(self) -> tuple[Slot, ...]:
        """Those that every call reads or writes."""
        reads = [x for x in self.inputs if x.absent is None]
        writes = [x for x in self.outputs if not x.optional]
        return tuple(x for x in (*reads, *writes) if x.kind is Kind.TILE)

    @property
    def has_plain_store(self) -> bool:
        """Whether a call can read no tile and write only one. Other problems are `_general`."""
        return len(self.required_tiles) == 1

    @property
    def concatenable(self) -> tuple[str, ...]:
        """The names that `concat_layout` takes."""
        return ("B",) * self.gated_weight + tuple(x.halves for x in self.slots if x.halves)


def call_with(function: Callable[..., Any], first: Value, known: dict[str, Value]) -> Any:
    """Call an epilogue's `function` or `finish` with those of the known values that it names."""
    names = function.__code__.co_varnames[1 : function.__code__.co_argcount]
    return function(first, *[known[name] for name in names])
