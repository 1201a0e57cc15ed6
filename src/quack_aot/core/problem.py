"""What a GEMM computes, as far as the choice of a kernel depends on it."""

import re
from typing import NamedTuple

from .config import GemmConfig, parse_config

DTYPES = ("bf16", "fp16")
LAYOUTS = ("nt", "nn", "tn", "tt")
"""A's order, then B's: `n` is row-major and `t` a transposed view. `F.linear` is `nt`."""
EPILOGUES = {"act": "nt", "gated": "nt", "dact": "nn", "dgated": "nn"}
"""The fused epilogues, each with the one layout that is baked for it."""
BY_ELEMENT, BY_ROW, BY_HALF = range(3)
"""How a fused epilogue can reach a tensor: in vectors along its rows, or along each half."""

_GROUP = rf"gemm_(?:({'|'.join(EPILOGUES)})_)?(\w+?)_([nt]{{2}})_"


class Group(NamedTuple):
    """The kernels of one group run the same problems. Its name starts theirs."""

    dtype: str
    layout: str
    epilogue: str | None = None

    def __str__(self) -> str:
        return "_".join(filter(None, ("gemm", self.epilogue, self.dtype, self.layout)))

    @classmethod
    def split(cls, name: str) -> tuple["Group", str]:
        """The group of a kernel or a problem, and the rest of its name."""
        if (match := re.match(_GROUP, name)) is None:
            raise ValueError(f"{name!r} does not start with a group, such as gemm_bf16_nt_")
        epilogue, dtype, layout = match.groups()
        return cls(dtype, layout, epilogue), name[match.end() :]

    def kernel(self, config: GemmConfig | str) -> str:
        return f"{self}_{str(config).partition('+')[0]}"


class GemmProblem(NamedTuple):
    m: int
    n: int
    """Of A @ B: a gated epilogue's gate and up both count."""
    k: int
    batch: int = 1
    dtype: str = "bf16"
    layout: str = "nt"
    plain_store: bool = True
    """The epilogue reads no C, and writes one output, which is 16-bit and aligned."""
    epilogue: str | None = None

    @property
    def group(self) -> Group:
        return Group(self.dtype, self.layout, self.epilogue)

    def __str__(self) -> str:
        batch = f"_l{self.batch}" if self.batch > 1 else ""
        store = "" if self.plain_store else "_general"
        return f"{self.group}_{self.m}x{self.n}x{self.k}{batch}{store}"

    @classmethod
    def dense(
        cls, m: int, n: int, k: int, batch: int = 1, dtype: str = "bf16", layout: str = "nt"
    ) -> "GemmProblem":
        """With a contiguous output in the inputs' dtype."""
        return cls(m, n, k, batch, dtype, layout, n % 8 == 0)

    @classmethod
    def parse(cls, text: str) -> "GemmProblem":
        match = re.fullmatch(_GROUP + r"(\d+)x(\d+)x(\d+)(?:_l(\d+))?(_general)?", text)
        if match is None:
            raise ValueError(f"{text!r} is not a problem; one is gemm_bf16_nt_256x4096x1024")
        epilogue, dtype, layout, m, n, k, batch, general = match.groups()
        return cls(int(m), int(n), int(k), int(batch or 1), dtype, layout, not general, epilogue)


def parse_kernel_name(name: str) -> tuple[Group, GemmConfig]:
    group, config = Group.split(name)
    return group, parse_config(config)
