"""The row kernels (norms, softmax, cross-entropy): what they compute, and what is tuned."""

import functools
import re
from typing import NamedTuple

UNIT = 8
"""The neighbouring elements that a thread handles at once."""
LOOSE_LANES = 16
"""A team of so many threads has one for each element that is in no unit of a row."""
EXCHANGE_BYTES = 640
"""The start of a block's shared memory, through which its warps add up their sums."""
MAX_SIZE = 10**9
"""Of the rows, and of their width: twice as many must fit 32 bits."""
CLASSES_STATISTICS, NORM_STATISTICS = 4, 2
"""The floats that the forward pass saves for each row."""


class Kind(NamedTuple):
    """What a kernel of the `odd` or the `aligned` form does to each row."""

    inputs: int
    outputs: int
    passes: int
    """Each but the last of a kernel with an output ends in a sum over the row."""
    column_sums: int = 0
    weights: int = 0


KINDS = {
    "rmsnorm": Kind(1, 1, 2, weights=1),
    "layernorm": Kind(1, 1, 2, weights=2),
    "softmax": Kind(1, 1, 2),
    "cross_entropy": Kind(1, 0, 1),
    "rmsnorm_backward": Kind(2, 1, 2, 1, weights=1),
    "layernorm_backward": Kind(2, 1, 2, 2, weights=1),
    "softmax_backward": Kind(2, 1, 2),
    "cross_entropy_backward": Kind(1, 1, 1),
}
INPUTS, OUTPUTS = ("x", "dy", "addend"), ("out", "second")
"""The kernels' names for the tensors that have a row for each row."""

_ODD = {
    **{f"{x}_fp32": 0 for x in INPUTS + OUTPUTS},
    **{f"{x}_wide": 1 for x in (*INPUTS, "out")},
    **dict.fromkeys(("nested", "addend", "second", "x_plane"), 0),
}
FORMS = {
    "aligned": _ODD | dict.fromkeys(("ragged", "first_phase", "phase_step", "period_log2"), 0),
    "odd": _ODD,
    "general": {},
}
"""The values of parameters that a kernel has compiled in. A call gets the first form that fits.

aligned   As `odd`, and every row and weight is whole, aligned 16-byte units.
odd       16-bit rows, contiguous, evenly spaced, and all misaligned alike. No residual; in
          RMSNorm no bias, and in LayerNorm no offset to the weight.
general   Nothing.
"""


@functools.cache
def assumptions(kind: str, form: str) -> dict[str, int]:
    """The form's, and those that follow from the kind."""
    absent = () if "rmsnorm" in kind else ("addend", "second")
    rare = {"rmsnorm": ("bias",), "rmsnorm_backward": ("d_bias",), "layernorm": ("weight_offset",)}
    return FORMS[form] | dict.fromkeys(
        absent + (() if form == "general" else rare.get(kind, ())), 0
    )


_GROUP = rf"rows_({'|'.join(KINDS)})_(bf16|fp16)_({'|'.join(FORMS)})_"


class RowGroup(NamedTuple):
    """The kernels of one group run the same problems. Its name starts theirs."""

    kind: str
    dtype: str
    """That of the 16-bit tensors. In the general form, any tensor may be fp32 instead."""
    form: str

    def __str__(self) -> str:
        return "_".join(("rows", *self))

    @classmethod
    def split(cls, name: str) -> tuple["RowGroup", str]:
        """The group of a kernel or a problem, and the rest of its name."""
        if (match := re.match(_GROUP, name)) is None:
            raise ValueError(
                f"{name!r} does not start with a group, such as rows_softmax_bf16_odd_"
            )
        return cls(*match.groups()), name[match.end() :]

    def kernel(self, config: "RowConfig | str") -> str:
        return f"{self}_{str(config).partition('+')[0]}"


class RowProblem(NamedTuple):
    rows: int
    n: int
    group: RowGroup
    read_bytes: int
    """Of each element, over all the inputs."""
    written_bytes: int
    column_sums: int
    """0, or 1 for the weight's gradient, or 2 for the bias's too."""

    @classmethod
    def plain(cls, kind: str, rows: int, n: int, dtype: str = "bf16") -> "RowProblem":
        """On contiguous 16-bit tensors."""
        group = RowGroup(kind, dtype, "odd" if n % UNIT else "aligned")
        inputs, outputs, _, sums, _ = KINDS[kind]
        return cls(rows, n, group, 2 * inputs, 2 * outputs, sums)

    @classmethod
    def general(cls, kind: str, rows: int, n: int, dtype: str = "bf16") -> "RowProblem":
        """The general form's commonest work: RMSNorm with a residual, and the others in fp32."""
        _, _, group, read, written, sums = cls.plain(kind, rows, n, dtype)
        traffic = (6, 2) if kind == "rmsnorm_backward" else (2 * read, 2 * written)
        return cls(rows, n, group._replace(form="general"), *traffic, sums)

    def __str__(self) -> str:
        sizes = f"{self.rows}x{self.n}_r{self.read_bytes}_w{self.written_bytes}"
        return f"{self.group}_{sizes}_s{self.column_sums}"

    @classmethod
    def parse(cls, text: str) -> "RowProblem":
        group, rest = RowGroup.split(text)
        if (match := re.fullmatch(r"(\d+)x(\d+)_r(\d+)_w(\d+)_s(\d)", rest)) is None:
            raise ValueError(f"{text!r} is not a problem; one is {cls.plain('softmax', 8, 4096)}")
        rows, n, *others = map(int, match.groups())
        return cls(rows, n, group, *others)


class RowConfig(NamedTuple):
    """One way to run a row kernel. The first two fields, and the last, are compiled in."""

    threads: int
    blocks_per_sm: int
    """How many blocks the compiler leaves registers for."""
    lanes: int = 0
    """The threads that share a row: a power of two, or 0 for a block. More are a cluster."""
    turns: int = 0
    """The rows that they take one after another. With 0, as many as fill the GPU just once."""
    kept: int = 0
    """The most units of a row that a thread keeps in shared memory. With 0, as many as fit."""
    fits: bool = False
    """It takes only rows that fit shared memory, and but for column sums only one turn."""

    def __str__(self) -> str:
        arguments = (f"+{letter}{x}" for letter, x in zip("lrk", self[2:5], strict=True) if x)
        return f"t{self.threads}_b{self.blocks_per_sm}{'_fits' * self.fits}{''.join(arguments)}"

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(text: str) -> "RowConfig":
        match = re.fullmatch(r"t(\d+)_b(\d+)(_fits)?(?:\+l(\d+))?(?:\+r(\d+))?(?:\+k(\d+))?", text)
        if match is None:
            raise ValueError(f"{text!r} is not a config; one is t256_b4+l32+r2")
        threads, blocks, fits, lanes, turns, kept = match.groups("0")
        return RowConfig(int(threads), int(blocks), int(lanes), int(turns), int(kept), fits != "0")
