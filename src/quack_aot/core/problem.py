"""What a GEMM computes, as far as the choice of a kernel depends on it."""

import re
from typing import Any, NamedTuple

from .config import GemmConfig, parse_config

DTYPES = ("bf16", "fp16")
LAYOUTS = ("nt", "nn", "tn", "tt")
"""A's order, then B's: `n` is row-major and `t` a transposed view. `F.linear` is `nt`."""
EPILOGUES = {"act": "nt", "gated": "nt", "dact": "nn", "dgated": "nn"}
"""The fused epilogues, each with the one layout that is baked for it."""
BY_ELEMENT, BY_ROW, BY_HALF = range(3)
"""How a fused epilogue can reach a tensor: in vectors along its rows, or along each half."""

FORMS = ("gemm", "grouped", "scaled_grouped", "scaled")
"""`grouped` cuts the operands at offsets: along K in the layout `tn`, else along M. `scaled` has
FP8 operands, and its dtype is the output's. A form's first word is its op."""
FP8_SCALES = ("rows", "blocks")
"""One for each row and column, which stands for one a tensor too; 1x128 and 128x128."""
FP8_PAIRS = ("e4m3.e4m3", "e4m3.e5m2", "e5m2.e4m3")
"""The types that the two operands may have. A kernel takes a place in this list."""
SCALE_BLOCK = 128
"""The elements of K, or the rows, that share a block's scale."""

_GROUP = rf"({'|'.join(FORMS)})_(?:({'|'.join(EPILOGUES)})_)?(\w+?)_([nt]{{2}})_"


class Group(NamedTuple):
    """The kernels of one group run the same problems. Its name starts theirs."""

    dtype: str
    layout: str
    epilogue: str | None = None
    form: str = "gemm"

    def __str__(self) -> str:
        return "_".join(filter(None, (self.form, self.epilogue, self.dtype, self.layout)))

    @property
    def op(self) -> str:
        return self.form.partition("_")[0]

    @property
    def is_scaled(self) -> bool:
        return self.op == "scaled"

    @property
    def cut(self) -> str | None:
        """The dimension that offsets cut into groups, if any: `m` or `k`."""
        return ("k" if self.layout == "tn" else "m") if self.form.endswith("grouped") else None

    @classmethod
    def split(cls, name: str) -> tuple["Group", str]:
        """The group of a kernel or a problem, and the rest of its name."""
        if (match := re.match(_GROUP, name)) is None:
            raise ValueError(f"{name!r} does not start with a group, such as gemm_bf16_nt_")
        form, epilogue, dtype, layout = match.groups()
        return cls(dtype, layout, epilogue, form), name[match.end() :]

    def kernel(self, config: GemmConfig | str) -> str:
        return f"{self}_{str(config).partition('+')[0]}"


class GemmProblem(NamedTuple):
    m: int
    n: int
    """Of A @ B: a gated epilogue's gate and up both count."""
    k: int
    batch: int = 1
    """Or the number of groups. The size that they cut is that of them all."""
    dtype: str = "bf16"
    layout: str = "nt"
    plain_store: bool = True
    """The epilogue reads no C, and writes one output, which is 16-bit and aligned."""
    epilogue: str | None = None
    form: str = "gemm"
    variant: str | None = None
    """What the same kernels do at another speed: `gather` A, or take scales by `blocks`."""

    @property
    def group(self) -> Group:
        return Group(self.dtype, self.layout, self.epilogue, self.form)

    @property
    def entries(self) -> tuple[int, int, int]:
        """The matrices in A, in B, and in the result."""
        batch = self.batch
        return {None: (batch, batch, batch), "m": (1, batch, 1), "k": (1, 1, batch)}[self.group.cut]

    @property
    def narrow_flops(self) -> float:
        """As many 16-bit operations as take as long."""
        entries = 1 if self.group.cut else self.batch
        return 2 * entries * self.m * self.n * self.k / (1 + self.group.is_scaled)

    @property
    def form_options(self) -> dict[str, Any]:
        """The inverse of `formed`."""
        fp8 = FP8_SCALES[self.variant == "blocks"] if self.group.is_scaled else None
        return {"grouped": bool(self.group.cut), "gather": self.variant == "gather", "fp8": fp8}

    def formed(self, grouped: bool, gather: bool, fp8: str | None) -> "GemmProblem":
        """With its batch as groups, A gathered, or FP8 operands with one of `FP8_SCALES`."""
        if fp8 not in (None, *FP8_SCALES):
            raise ValueError(f"fp8 must be one of {FP8_SCALES} or None, got {fp8!r}")
        if gather and (fp8 or (self.batch > 1 and not grouped)):
            raise ValueError("a gather takes neither FP8 nor a batch that is not grouped")
        if fp8 and (self.layout != "nt" or self.epilogue):
            raise ValueError("FP8 has the layout nt, and no epilogue")
        layouts = [EPILOGUES[self.epilogue]] if self.epilogue else LAYOUTS[:3]
        if (grouped or gather) and self.layout not in layouts:
            raise ValueError(f"the layout is {self.layout}; in groups it is {' or '.join(layouts)}")
        form = "_".join(["scaled"] * bool(fp8) + ["grouped"] * (grouped or gather)) or "gemm"
        return self._replace(
            form=form, variant="gather" if gather else fp8 if fp8 == "blocks" else None
        )

    def __str__(self) -> str:
        batch = f"_l{self.batch}" if self.batch > 1 else ""
        store = "" if self.plain_store else "_general"
        variant = f"_{self.variant}" if self.variant else ""
        return f"{self.group}_{self.m}x{self.n}x{self.k}{batch}{store}{variant}"

    @classmethod
    def dense(
        cls, m: int, n: int, k: int, batch: int = 1, dtype: str = "bf16", layout: str = "nt"
    ) -> "GemmProblem":
        """With a contiguous output in the inputs' dtype."""
        return cls(m, n, k, batch, dtype, layout, n % 8 == 0)

    @classmethod
    def parse(cls, text: str) -> "GemmProblem":
        rest = r"(\d+)x(\d+)x(\d+)(?:_l(\d+))?(_general)?(?:_(gather|blocks))?"
        if (match := re.fullmatch(_GROUP + rest, text)) is None:
            raise ValueError(f"{text!r} is not a problem; one is gemm_bf16_nt_256x4096x1024")
        form, epilogue, dtype, layout, m, n, k, batch, general, variant = match.groups()
        sizes = int(m), int(n), int(k), int(batch or 1)
        return cls(*sizes, dtype, layout, not general, epilogue, form, variant)


def parse_kernel_name(name: str) -> tuple[Group, GemmConfig]:
    group, config = Group.split(name)
    return group, parse_config(config)
