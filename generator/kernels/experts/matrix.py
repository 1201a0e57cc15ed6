"""Loads and stores of a tensor whose strides and type are known only at launch.

They move units of one element, or of 8 aligned ones. Loads come in batches, and are converted by a
later call, so that all of a batch are on their way at once.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from quack_aot.core.routing import ELEMENT_TYPES

from ...spaces.args import Args
from ...spaces.routing import TypedArgs
from ..common import ptx
from ..common.flow import either, select, when
from ..rows import units

Words = list[Int32]
"""A unit as it was loaded."""


class Place(NamedTuple):
    row: Any
    col: Any
    wanted: Any = True
    """If not, nothing is read or written there."""


def is_below(x: Int32, count: Int32) -> Boolean:
    return (x >= 0) & (x < count)


class Matrix:
    def __init__(self, args: Args, name: str) -> None:
        self.args = TypedArgs.of(args, name)
        self.is_present = self.args.address != 0

    def holds(self, name: str) -> Boolean:
        return self.args.type == ELEMENT_TYPES.index(name)

    def address(self, x: Place) -> Int64:
        return self.args.address + Int64(x.row) * self.args.row + Int64(x.col) * self.args.col

    def load(self, places: Sequence[Place], unit: int = 1) -> list[Words]:
        """Floats. Those that are not wanted are zeros."""
        if unit > 1:
            second = [x._replace(wanted=x.wanted & self.holds("fp32")) for x in places]
            halves = zip(self.load_vectors(places), self.load_vectors(second, 16), strict=True)
            return [low + high for low, high in halves]

        def of_size(size: int) -> Words:
            opcode = units.WORD_LOADS[size]
            return [ptx.load(opcode, self.address(x), Int32, when=x.wanted)[0] for x in places]

        kinds = [Int32] * len(places)
        return [
            [x] for x in either(self.holds("fp32"), lambda: of_size(4), lambda: of_size(2), kinds)
        ]

    def load_vectors(
        self, places: Sequence[Place], skip: int = 0, once: bool = False
    ) -> list[Words]:
        """16 bytes at each place, which is a whole unit of a 16-bit type.

        What is read only `once` is the first to leave the L2. That spares what a GEMM left there.
        """
        opcode = "ld.global.cs.b32" if once else "ld.global.b32"
        return [ptx.load(opcode, self.address(x) + skip, Int32, 4, x.wanted) for x in places]

    def use(
        self,
        held: Sequence[Words],
        function: Callable[[Iterator[list[Float32]]], Any],
        kinds: Sequence[Any] = (),
    ) -> list[Any]:
        """Calls `function` on the floats of each unit. It returns values of these `kinds`."""

        def as_type(dtype: str) -> Any:
            g: Any = SimpleNamespace(dtype=dtype)
            if dtype == "fp32":
                return function([x.bitcast(Float32) for x in words] for words in held)
            return function(units.floats_of(g, words[:4])[:unit] for words in held)

        def as_16_bits() -> Any:
            return either(
                self.holds("bf16"), lambda: as_type("bf16"), lambda: as_type("fp16"), kinds
            )

        unit = 1 if len(held[0]) == 1 else 8
        is_fp32 = len(held[0]) == unit and self.holds("fp32")
        return either(is_fp32, lambda: as_type("fp32"), as_16_bits, kinds)

    def floats(self, held: Sequence[Words]) -> list[Float32]:
        """Of all the units that `load` gave, one after another."""
        kinds = [Float32] * sum(map(len, held))
        return self.use(held, lambda each: list(itertools.chain(*each)), kinds)

    def read(self, place: Place) -> Float32:
        return self.floats(self.load([place]))[0]

    def read_integers(self, places: Sequence[Place], may_be_int64: bool = False) -> list[Int32]:
        """-1 stands for one that is not wanted. One that does not fit 32 bits becomes negative."""

        def words(skip: int, exist: Any) -> Words:
            loads = ((self.address(x) + skip, x.wanted & exist) for x in places)
            return [ptx.load("ld.global.b32", at, Int32, when=wanted)[0] for at, wanted in loads]

        lows = words(0, True)
        highs = words(4, self.holds("torch.int64")) if may_be_int64 else [0] * len(places)
        found = zip(places, lows, highs, strict=True)
        return [select(x.wanted & (high == 0), low, -1) for x, low, high in found]

    def write(self, place: Place, values: list[Float32]) -> None:
        """One unit."""

        def as_type(dtype: str) -> None:
            g: Any = SimpleNamespace(dtype=dtype)
            units.store(g, self.address(place), True, values, 4 if dtype == "fp32" else 2)

        def as_16_bits() -> None:
            either(self.holds("bf16"), lambda: as_type("bf16"), lambda: as_type("fp16"))

        with when(place.wanted):
            either(self.holds("fp32"), lambda: as_type("fp32"), as_16_bits)

    def write_word(self, place: Place, value: Int32) -> None:
        """An element of 4 bytes."""
        ptx.store("st.global.b32", self.address(place), [value], place.wanted)

    def write_index(self, place: Place, value: Int32) -> None:
        """An int32 or int64 that is not negative."""
        self.write_word(place, value)
        has_high_word = place.wanted & self.holds("torch.int64")
        ptx.store("st.global.b32", self.address(place) + 4, [Int32(0)], has_high_word)
