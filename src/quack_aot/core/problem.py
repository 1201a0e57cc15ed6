"""What a GEMM computes, as far as the choice of a kernel depends on it."""

import re
from typing import NamedTuple

from .config import GemmConfig, parse_config

DTYPES = ("bf16", "fp16")
LAYOUTS = ("nt", "nn", "tn", "tt")
"""A's order, then B's: `n` is row-major and `t` a transposed view. `F.linear` is `nt`."""


class GemmProblem(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bf16"
    layout: str = "nt"
    plain_store: bool = True
    """The output is 16-bit and aligned, and there is no C, so TMA can store it."""

    def __str__(self) -> str:
        batch = f"_l{self.batch}" if self.batch > 1 else ""
        store = "" if self.plain_store else "_general"
        return f"gemm_{self.dtype}_{self.layout}_{self.m}x{self.n}x{self.k}{batch}{store}"

    @classmethod
    def dense(
        cls, m: int, n: int, k: int, batch: int = 1, dtype: str = "bf16", layout: str = "nt"
    ) -> "GemmProblem":
        """With a contiguous output in the inputs' dtype."""
        return cls(m, n, k, batch, dtype, layout, n % 8 == 0)

    @classmethod
    def parse(cls, text: str) -> "GemmProblem":
        match = re.fullmatch(
            r"gemm_(\w+?)_([nt]{2})_(\d+)x(\d+)x(\d+)(?:_l(\d+))?(_general)?", text
        )
        if match is None:
            raise ValueError(f"{text!r} is not a problem; one is gemm_bf16_nt_256x4096x1024")
        dtype, layout, m, n, k, batch, general = match.groups()
        return cls(int(m), int(n), int(k), int(batch or 1), dtype, layout, not general)


def kernel_name(dtype: str, layout: str, config: GemmConfig | str) -> str:
    return f"gemm_{dtype}_{layout}_{str(config).partition('+')[0]}"


def parse_kernel_name(name: str) -> tuple[str, str, GemmConfig]:
    _, dtype, layout, config = name.split("_", 3)
    return dtype, layout, parse_config(config)
