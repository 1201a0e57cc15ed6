"""What dispatch knows about a GPU."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ARCHS = {(9, 0): "sm_90a"}
"""The architecture whose kernels run on each compute capability."""

DEFAULT_ARCH = "sm_90a"
MAX_BLOCKS_PER_SM = 4
BLOCK_SMEM_BYTES = 232_448
SM_SMEM_BYTES = 233_472
RESERVED_SMEM_BYTES = 1024  # the driver's share of each block


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    sms: int
    l2_bytes: int
    memory_gbps: int
    clusters: tuple[tuple[int, ...], ...]
    """`clusters[b - 1][c - 1]` clusters of c blocks are resident at once, at b blocks an SM."""

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Gpu":
        return cls(**{**record, "clusters": tuple(map(tuple, record["clusters"]))})

    @property
    def slug(self) -> str:
        """The name of its folder in `tables/`, such as `h100-80gb-hbm3`."""
        return re.sub(r"[^a-z0-9]+", "-", self.name.lower().removeprefix("nvidia ")).strip("-")

    def is_named(self, name: str) -> bool:
        """By its full name, its slug, or the slug's first word, such as `h100`."""
        return name.lower() in (self.name.lower(), self.slug, self.slug.split("-")[0])

    def resident(self, blocks_per_sm: int, cluster: int) -> int:
        return max(1, self.clusters[min(blocks_per_sm, MAX_BLOCKS_PER_SM) - 1][cluster - 1])

    def distance(self, other: "Gpu") -> float:
        """How unlike two cards are in what decides a winner: SMs, and bandwidth for each."""
        sms = math.log(self.sms / other.sms)
        return abs(sms) + abs(math.log(max(1, self.memory_gbps) / other.memory_gbps) - sms)
