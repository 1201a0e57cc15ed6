"""A GPU model's dispatch table: `tables/<gpu>/table.json`, which a pack carries unchanged."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from .errors import PackError
from .gpu import Gpu

if TYPE_CHECKING:
    from .pack import Kernel

TABLE_FORMAT = 1
TABLE_FILE = "table.json"


@dataclass(frozen=True)
class Table:
    gpu: Gpu
    kernels: dict[str, dict[str, float]]
    """The kernels that dispatch chooses from, each with its coefficients in the cost model."""
    pins: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)
    """For a problem with its M set to 0: (lowest M, highest M, config) where the model lost."""
    verified: dict[str, str] = field(default_factory=dict)
    """The short hash of each kernel's cubin that passed its checks on this GPU."""
    retired: list[str] = field(default_factory=list)
    """Kernels that an earlier table had. A `config=` that names one warns, and still runs."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    """The launch arguments, such as `+k2`, that dispatch tries for a kernel besides none."""
    networks: dict[str, list[list[float]]] = field(default_factory=dict)
    """For each op, the weights of the network that corrects its cost model."""
    source: str = "measured"
    """Or `estimated`: nothing was timed on this GPU, and `gpu` has its published figures."""
    estimated: list[str] = field(default_factory=list)
    """Ops that were never timed on this GPU: their coefficients come from other cards."""
    functions: dict[str, dict[str, str]] = field(default_factory=dict)
    """For a tuned function's `module:qualname`, and then each of its keys: the winning config."""
    objective: str = "time"
    """What the tuner minimised: `time`, `energy` or `edp`."""

    def has_verified(self, kernel: "Kernel") -> bool:
        return self.verified.get(kernel.name) == kernel.short_hash

    def named_kernels(self) -> set[str]:
        """Those of its cost models and of its pins. A pin's problem has its first size as 0."""
        return set(self.kernels) | {
            f"{problem.partition('_0x')[0]}_{option.partition('+')[0]}"
            for problem, pins in self.pins.items()
            for _, _, option in pins
        }

    def without(self, prefixes: tuple[str, ...]) -> "Table":
        """With no cost model and no pin for the ops whose names start so."""
        kernels = {name: x for name, x in self.kernels.items() if not name.startswith(prefixes)}
        pins = {name: x for name, x in self.pins.items() if not name.startswith(prefixes)}
        functions = {} if "gemm_" in prefixes else self.functions
        return replace(self, kernels=kernels, pins=pins, functions=functions)

    def to_json(self) -> bytes:
        """One line a kernel, pin, hash or row of weights, so that a retune reads as a diff."""
        fields = {"format": TABLE_FORMAT, **asdict(self)}
        text = ",\n".join(_section(*item) for item in fields.items()).replace("], [", "],\n   [")
        return f"{{\n{text}\n}}\n".encode()

    @classmethod
    def from_json(cls, data: bytes, path: object) -> "Table":
        try:
            fields = json.loads(data)
            check_format(fields.pop("format"), TABLE_FORMAT, path)
            if unknown := sorted(set(fields) - set(cls.__dataclass_fields__)):
                newer = "it is damaged, or from a newer release"
                raise PackError(f"{path} has the unknown field {unknown[0]!r}: {newer}")
            for costs in (x for x in fields["kernels"].values() if "general_tile" in x):
                costs.setdefault("ragged_tile", costs["general_tile"])
            return cls(**{**fields, "gpu": Gpu.from_json(fields["gpu"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise PackError(f"{path} is damaged: {error!r}") from error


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
