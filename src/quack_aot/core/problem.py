"""What a GEMM computes, as far as the choice of a kernel depends on it."""

import itertools
import re
from typing import Any, NamedTuple

from . import formats
from .config import GemmConfig, parse_config
from .epilogue import Epilogue
from .epilogues import EPILOGUES, GATED, GATHER_LAYOUTS, GATHER_ONLY, LINEAR
from .formats import FORMS, Form
from .messages import MAX_NAME_CHARS, quoted

DTYPES = tuple(formats.HALF.types)
LAYOUTS = formats.DENSE.layouts
BY_ELEMENT, BY_ROW, BY_HALF = range(3)
"""How a fused epilogue can reach a tensor: in vectors along its rows, or along each half."""

FP8_SCALES = ("rows", "blocks", "fast", "lines")
"""One for each row and column, which stands for one a tensor too; 1x128 and 128x128; as the first,
with `use_fast_accum`; and 1x128 for both operands."""
SCALE_BLOCK = formats.FP8.scale_block or 0


class Variant(NamedTuple):
    """The kernels of one variant run the same problems. Its name starts theirs."""

    dtype: str
    layout: str
    epilogue: str | None = None
    """A key of `EPILOGUES`; `fusion` is the record."""
    form: str = "gemm"
    """A key of `FORMS`; `operands` is the record."""

    def __str__(self) -> str:
        return "_".join(filter(None, (self.form, self.epilogue, self.dtype, self.layout)))

    @property
    def fusion(self) -> Epilogue:
        return EPILOGUES[self.epilogue] if self.epilogue else LINEAR

    @property
    def operands(self) -> Form:
        return FORMS[self.form]

    @property
    def op(self) -> str:
        return self.operands.op

    @property
    def is_scaled(self) -> bool:
        return self.operands.is_scaled

    @property
    def varlen(self) -> str | None:
        """The dimension that offsets cut into groups, if any: `m` or `k`."""
        return ("k" if self.layout == "tn" else "m") if self.operands.grouped else None

    @property
    def has_kernels(self) -> bool:
        """Operands in another layout are first copied into one that has."""
        if self.epilogue is None:
            return self.layout in self.operands.layouts
        if self.operands is formats.GATHER:
            return self.layout in GATHER_LAYOUTS.get(self.fusion, ())
        if self.is_special_fp8:
            is_gated = self.fusion is GATED and self.layout == GATED.layout
            return is_gated and self.operands is not formats.FP8_LINES
        is_fused = self.operands.fuses and (self.fusion.in_groups or not self.operands.grouped)
        return is_fused and self.layout == self.fusion.layout and self.fusion not in GATHER_ONLY

    @property
    def always_gathers(self) -> bool:
        return self.op == formats.GATHER.op

    @property
    def is_special_fp8(self) -> bool:
        """Whether it is of the fp8 op, whose kernels are each made for one kind of scale."""
        return self.op == formats.FP8_FAST.op

    @property
    def has_4bit_weight(self) -> bool:
        return self.operands in formats.W4_FORMS

    @property
    def takes_halves(self) -> bool:
        """Whether its kernels read a gated weight whose gate and up are not interleaved."""
        return self.fusion.gated_weight and not (self.always_gathers and self.layout == "nn")

    @classmethod
    def split(cls, name: str) -> tuple["Variant", str]:
        """The variant of a kernel or a problem, and the rest of its name."""
        if (match := _VARIANT.match(name)) is None:
            raise ValueError(f"{quoted(name)} does not start with a variant, such as gemm_bf16_nt_")
        return variant_named(match[1]), name[match.end() :]

    def kernel(self, config: GemmConfig | str) -> str:
        return f"{self}_{str(config).partition('+')[0]}"


_NAMED = {
    str(Variant(*fields)): Variant(*fields)
    for fields in itertools.product(DTYPES, LAYOUTS, (None, *EPILOGUES), FORMS)
}
"""A name means only what this list says."""
_VARIANT = re.compile(rf"(\w{{1,{MAX_NAME_CHARS}}}?_(?:{'|'.join(LAYOUTS)}))_")
GEMM_VARIANTS = tuple(x for x in _NAMED.values() if x.has_kernels)


def variant_named(name: str) -> Variant:
    if name not in _NAMED:
        raise ValueError(
            f"{quoted(name)} is no variant: the dtypes are {', '.join(DTYPES)}, and the epilogues "
            f"{', '.join(EPILOGUES)}"
        )
    return _NAMED[name]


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
    feature: str | None = None
    """What the same kernels do at another speed: `gather` A, or take scales by `blocks`."""

    @property
    def variant(self) -> Variant:
        return Variant(self.dtype, self.layout, self.epilogue, self.form)

    @property
    def entries(self) -> tuple[int, int, int]:
        """The matrices in A, in B, and in the result."""
        batch = self.batch
        by_varlen = {None: (batch, batch, batch), "m": (1, batch, 1), "k": (1, 1, batch)}
        return by_varlen[self.variant.varlen]

    @property
    def flops_in_16_bits(self) -> float:
        """As many 16-bit operations as take as long."""
        entries = 1 if self.variant.varlen else self.batch
        return 2 * entries * self.m * self.n * self.k / self.variant.operands.a.per_word

    @property
    def form_options(self) -> dict[str, Any]:
        """The inverse of `formed`."""
        fp8 = FP8_SCALES[self.feature == "blocks"] if self.variant.is_scaled else None
        if self.variant.is_special_fp8:
            fp8 = self.form.split("_")[1]
        return {
            "grouped": bool(self.variant.varlen),
            "gather": self.feature == "gather" or self.variant.always_gathers,
            "fp8": fp8,
        }

    def formed(self, grouped: bool, gather: bool, fp8: str | None) -> "GemmProblem":
        """With its batch as groups, A gathered, or FP8 operands with one of `FP8_SCALES`."""
        if fp8 not in (None, *FP8_SCALES):
            raise ValueError(f"fp8 must be one of {FP8_SCALES} or None, got {fp8!r}")
        if gather and (fp8 or (self.batch > 1 and not grouped)):
            raise ValueError("a gather takes neither FP8 nor a batch that is not grouped")
        operand = formats.FP8 if fp8 else formats.HALF
        form = formats.form_of(operand, operand, grouped or gather)
        feature = "gather" if gather else "blocks" if fp8 in ("blocks", "lines") else None
        if fp8 in ("fast", "lines") and not grouped:
            form, feature = FORMS[f"fp8_{fp8}"], None
        elif fp8 == "blocks" and self.epilogue:
            form, feature = formats.FP8_BLOCKS_GROUPED if grouped else formats.FP8_BLOCKS, None
        problem = self._replace(form=form.name, feature=feature)
        if fp8 and not problem.variant.has_kernels:
            fused = "gated, with blocks, or with fast and no groups"
            raise ValueError(f"FP8 has the layout nt, and no epilogue but {fused}")
        if form.grouped and not self.variant.fusion.in_groups:
            raise ValueError(f"the epilogue {self.epilogue} takes neither groups nor a gather")
        if form.grouped and not problem.variant.has_kernels:
            gathering = problem._replace(form=formats.GATHER.name, feature=None)
            if gathering.variant.has_kernels:
                return gathering
            layouts = "nt or nn" if self.epilogue else " or ".join(form.layouts)
            raise ValueError(f"the layout is {self.layout}; in groups it is {layouts}")
        return problem

    def __str__(self) -> str:
        batch = f"_l{self.batch}" if self.batch > 1 else ""
        store = "" if self.plain_store else "_general"
        feature = f"_{self.feature}" if self.feature else ""
        return f"{self.variant}_{self.m}x{self.n}x{self.k}{batch}{store}{feature}"

    @classmethod
    def dense(
        cls, m: int, n: int, k: int, batch: int = 1, dtype: str = "bf16", layout: str = "nt"
    ) -> "GemmProblem":
        """With a contiguous output in the inputs' dtype."""
        return cls(m, n, k, batch, dtype, layout, n % 8 == 0)

    @classmethod
    def parse(cls, text: str) -> "GemmProblem":
        sizes = r"(\d+)x(\d+)x(\d+)(?:_l(\d+))?(_general)?(?:_(gather|blocks))?"
        match = re.fullmatch(_VARIANT.pattern + sizes, text[: MAX_NAME_CHARS + 1])
        if len(text) > MAX_NAME_CHARS or match is None:
            raise ValueError(f"{quoted(text)} is not a problem; one is gemm_bf16_nt_256x4096x1024")
        name, m, n, k, batch, general, feature = match.groups()
        kind = {**variant_named(name)._asdict(), "plain_store": not general, "feature": feature}
        return cls(int(m), int(n), int(k), int(batch or 1), **kind)


def parse_kernel_name(name: str) -> tuple[Variant, GemmConfig]:
    variant, config = Variant.split(name)
    return variant, parse_config(config)
