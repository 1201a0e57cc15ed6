"""A GPU model's dispatch table: `tables/<gpu>/table.json`, which a pack carries unchanged."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.errors import PackError
from ..core.gpu import Gpu
from ..core.ops import AnyVariant, Problem, parse_problem

if TYPE_CHECKING:
    from .pack import Kernel

TABLE_FORMAT = 2
TABLE_FILE = "table.json"


class Timing(NamedTuple):
    """A problem, with the table's choice of kernel, beside PyTorch."""

    speedup: float
    """PyTorch's time over ours."""
    us: float
    """Our time."""


class PinRange(NamedTuple):
    """A candidate that holds for a range of a problem's first size."""

    low: int
    high: int
    candidate: str


@dataclass(frozen=True)
class Provenance:
    """All that `select` made one op's part of a table from. The first fields are its flags."""

    seeds: list[int]
    max_kernels: int | None
    shared: bool
    baked: bool
    estimate: bool
    timings: dict[str, dict[str, str]] = field(default_factory=dict)
    """For this card and its teacher: the name and SHA-256 of each shard."""
    teacher: str | None = None
    """The card whose fit this one starts from."""
    regrets: list[float] = field(default_factory=list)
    """On the held-out timings: of each seed's fit, and last of that with no training."""
    seed: int | None = None
    """That of the least regret, whose fit the table has. None if no training was best."""
    pool: list[str] = field(default_factory=list)
    """The kernels that the folder's tables offered it."""


@dataclass(frozen=True)
class Table:
    gpu: Gpu
    kernels: dict[str, dict[str, float]]
    """The kernels that dispatch chooses from, each with its coefficients in the cost model."""
    pins: dict[str, list[PinRange]] = field(default_factory=dict)
    """For a problem with its M set to 0: where the cost model lost."""
    verified: dict[str, str] = field(default_factory=dict)
    """The short hash of each kernel's cubin that passed its checks on this GPU."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    """The launch arguments, such as `+k2`, that dispatch tries for a kernel besides none."""
    networks: dict[str, list[list[float]]] = field(default_factory=dict)
    """For each op, the weights of the network that corrects its cost model."""
    source: str = "measured"
    """Or `estimated`: nothing was timed on this GPU, and `gpu` has its published figures."""
    estimated: list[str] = field(default_factory=list)
    """Ops that were never timed on this GPU, and such variants of the ops that were."""
    functions: dict[str, dict[str, str]] = field(default_factory=dict)
    """For a tuned function's `module:qualname`, and then each of its keys: the winning config."""
    objective: str = "time"
    """What the tuner minimised: `time`, `energy` or `edp`."""
    speedups: dict[str, Timing] = field(default_factory=dict)
    """Of problems that were timed on this GPU. `patch` takes over only where they show no loss."""
    provenance: dict[str, Provenance] = field(default_factory=dict)
    """For each op whose part is as `select` wrote it."""

    def __post_init__(self) -> None:
        pins = {key: [PinRange(*x) for x in own] for key, own in self.pins.items()}
        object.__setattr__(self, "pins", pins)

    def has_verified(self, kernel: "Kernel") -> bool:
        return self.verified.get(kernel.name) == kernel.short_hash

    def is_estimated(self, variant: AnyVariant) -> bool:
        return variant.op in self.estimated or str(variant) in self.estimated

    def pinned_problems(self, variant: AnyVariant) -> Iterator[Problem]:
        """A variant's problems that have pins, each with its first size as 0."""
        prefix = f"{variant}_"
        for name in self.pins:
            if name.startswith(prefix):
                with contextlib.suppress(ValueError):  # no call of this release has that name
                    yield parse_problem(name)

    def named_kernels(self) -> set[str]:
        """Those of its cost models and of its pins. A pin's problem has its first size as 0."""
        return set(self.kernels) | {
            f"{problem.partition('_0x')[0]}_{x.candidate.partition('+')[0]}"
            for problem, pins in self.pins.items()
            for x in pins
        }

    def without(self, prefixes: tuple[str, ...]) -> "Table":
        """With no cost model, pin or timing for the ops whose names start so."""
        kernels = {name: x for name, x in self.kernels.items() if not name.startswith(prefixes)}
        pins = {name: x for name, x in self.pins.items() if not name.startswith(prefixes)}
        functions = {} if "gemm_" in prefixes else self.functions
        speedups = {name: x for name, x in self.speedups.items() if not name.startswith(prefixes)}
        return replace(self, kernels=kernels, pins=pins, functions=functions, speedups=speedups)

    def to_json(self) -> bytes:
        """One line a kernel, pin, hash or row of weights, so that a retune reads as a diff."""
        fields = {"format": TABLE_FORMAT, **asdict(self)}
        text = ",\n".join(_section(*item) for item in fields.items()).replace("], [", "],\n   [")
        return f"{{\n{text}\n}}\n".encode()

    @classmethod
    def from_json(cls, data: bytes, path: object) -> "Table":
        try:
            fields = json.loads(data)
            check_format(found := fields.pop("format"), TABLE_FORMAT, path)
            if found == 1:
                upgrade_format_1(fields)
            if unknown := sorted(set(fields) - set(cls.__dataclass_fields__)):
                newer = "it is damaged, or from a newer release"
                raise PackError(f"{path} has the unknown field {unknown[0]!r}: {newer}")
            fields["speedups"] = {k: Timing(*x) for k, x in fields.get("speedups", {}).items()}
            for name, timing in fields["speedups"].items():
                if not all(0 < x < math.inf for x in timing):
                    raise ValueError(f"{name} has the timing {list(timing)}")
            records = fields.get("provenance", {}).items()
            fields["provenance"] = {op: Provenance(**x) for op, x in records}
            return cls(**{**fields, "gpu": Gpu.from_json(fields["gpu"])})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise PackError(f"{path} is damaged: {error!r}") from error


def upgrade_format_1(fields: dict[str, Any]) -> None:
    """Make its fields those of format 2, which then price every candidate as they did."""
    fields.pop("retired", None)  # the kernels that the table had lost
    for costs in (x for x in fields["kernels"].values() if "general_tile" in x):
        costs.setdefault("ragged_tile", costs["general_tile"])
    old_inputs, new_inputs = 55, 9  # of a GEMM's network; the new ones get no weight
    for op, rows in fields.get("networks", {}).items():
        if op != "rows":
            rows[old_inputs:old_inputs] = [[0.0] * len(x) for x in rows[:new_inputs]]


def check_format(found: int, known: int, path: object) -> None:
    if found > known:
        raise PackError(
            f"{path} has format {found}, and this release reads up to {known}: upgrade quack_aot"
        )


def _section(name: str, value: Any) -> str:
    if value and isinstance(value, dict):
        lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(value.items()))
        return f' "{name}": {{\n{lines}\n }}'
    return f' "{name}": ' + json.dumps(value, indent=2)
