"""What the stages need to know of each op. Its name starts its kernels' and problems' names."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH
from quack_aot.core.cost import Array
from quack_aot.core.gpu import Gpu

from ..spaces import support
from ..spaces.recipe import Recipe
from . import gemm, grouped, rows, scaled

if TYPE_CHECKING:
    from quack_aot.harness.timer import Trial


class Model(Protocol):
    """Packed options with their coefficients. `problems` are packed: one for all, or one each."""

    def time_us(self, problems: bytes) -> Array:
        """Infinite for an option that is illegal."""

    def features(self, problems: bytes) -> NDArray[np.float32]:
        """The inputs of the network that corrects it, with a row an option."""


class Op(Hashable, Protocol):
    """A kernel is compiled. An option is a kernel with launch arguments, which is what is timed."""

    COEFFICIENTS: Sequence[str]
    """The names of a kernel's coefficients in the cost model."""

    GROUPS: Mapping[str, float]
    """Kernels of one group run the same problems. Each has its share of the baked kernels."""

    MAX_KERNELS: int
    """How many a table may have, unless `select` is told otherwise. It keeps the build short."""

    def group(self, name: str) -> str:
        """The group of a kernel or a problem."""

    def kernels(self, arch: str) -> Iterator[str]:
        """The space, without twins."""

    def twins(self, name: str) -> list[str]:
        """Kernels or problems that take this one's timings."""

    def recipe(self, kernel: str, arch: str) -> Recipe:
        """Raises `Pruned`."""

    def runs_anything(self, kernel: str) -> bool:
        """Whether it takes every problem of its group, with every argument, on any card."""

    def required(self, group: str, arch: str) -> list[str]:
        """Kernels that every table has, whether or not they win."""

    def options(self, kernel: str) -> list[str]: ...

    def kernel_of(self, problem: str, option: str) -> str: ...

    def problems(self, count: int, seed: int) -> list[str]:
        """A sample of what users run."""

    def pin(self, problem: str) -> tuple[str, int, int]:
        """The key, and the range of sizes, for which a win on this problem holds."""

    def prior(self, recipe: Recipe, gpu: Gpu) -> tuple[list[float], list[float]]:
        """An estimate of the coefficients, and features that the fit corrects it by."""

    def pack_option(self, recipe: Recipe, option: str, gpu: Gpu) -> bytes: ...

    def pack_problem(self, problem: str) -> bytes: ...

    def model(self, options: bytes, coefficients: Array, network: list[list[float]]) -> Model:
        """Prices packed options, which have a row of coefficients each, for packed problems."""

    def trial(self, problem: str) -> "Trial":
        """The problem on the GPU, to be checked and timed. Only this and the next load torch."""

    def first_fault(self, kernel: str) -> str | None:
        """Run a kernel on its edge cases, and say which it got wrong."""


OPS = cast(dict[str, Op], {"gemm": gemm, "rows": rows, "grouped": grouped, "scaled": scaled})


def op_of(name: str) -> Op:
    if (op := OPS.get(name.partition("_")[0])) is None:
        raise ValueError(f"{name!r} belongs to no op; there are {', '.join(OPS)}")
    return op


def named_ops(names: Sequence[str] = (), arch: str = DEFAULT_ARCH) -> dict[str, Op]:
    """With no names, all that the architecture has."""
    own = [name for name in OPS if name in ARCHS[arch].ops]
    if unknown := [name for name in names if name not in own]:
        where = f" on {arch}" * (unknown[0] in OPS)
        raise ValueError(f"there is no op {unknown[0]!r}{where}; there are {', '.join(own)}")
    return {name: OPS[name] for name in own if name in names or not names}


def recipes_with_support(kernels: Iterable[str], arch: str) -> list[Recipe]:
    """What a pack of these kernels holds."""
    return [*support.recipes(arch).values(), *(op_of(x).recipe(x, arch) for x in sorted(kernels))]
