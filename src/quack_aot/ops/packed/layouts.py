"""How public checkpoints lay out a 4-bit weight. `repacking` reads and writes by these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.nibbles import UNIT
from ...core.rounding import ceil_div
from ..arguments import DTYPE_NAMES
from .formats import BLOCK_MXFP4, GROUPED_INT4, WeightFormat

OUTPUTS, INPUTS = -2, -1
"""The dimensions of a weight."""
Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """`data` to `sizes` are the names of its tensors."""

    format: WeightFormat = GROUPED_INT4
    data: str
    scale: str
    zeros: str | None = None
    """The zero points, in words that run along the outputs."""
    groups: str | None = None
    """The group of each input."""
    sizes: str | None = None
    """The weight's shape."""
    stores_defaults: bool = False
    """Zero points that are all 8, and groups that are in order, are stored all the same."""
    zero_offset: int = 0
    """What a stored zero point falls short by."""
    borrows: bool = False
    """The offset was taken from whole words, so that a zero point of 0 borrowed from the next."""
    word: torch.dtype = torch.int32
    along: int = INPUTS
    """The way that the nibbles of the data's words run."""
    evens_first: bool = False
    """A word's nibbles hold 0, 2, 4, 6, 1, 3, 5, 7."""
    is_transposed: bool = False
    """Every matrix has a column for each output."""
    is_blocked: bool = False
    """Each group's words have a dimension of their own."""

    @property
    def names(self) -> list[str]:
        return [x for x in (self.data, self.scale, self.zeros, self.groups, self.sizes) if x]

    @property
    def per_word(self) -> int:
        return 2 * self.word.itemsize

    def turned(self, x: Tensor) -> Tensor:
        """Between a stored matrix, and one with a row for each output."""
        return x.mT if self.is_transposed else x

    def words_of(self, data: Tensor) -> Tensor:
        return self.turned(data.flatten(-2) if self.is_blocked else data)

    def weight_shape(self, data: Tensor) -> Shape:
        shape = list(self.words_of(data).shape)
        shape[self.along] *= self.per_word
        return tuple(shape)

    def shapes(self, weight: Sequence[int], groups: int) -> dict[str | None, Shape]:
        """Of its tensors, for a weight of this shape with so many groups in a row."""
        experts, outputs, inputs = weight[:OUTPUTS], weight[OUTPUTS], weight[INPUTS]

        def stored(rows: int, columns: int) -> Shape:
            return (*experts, columns, rows) if self.is_transposed else (*experts, rows, columns)

        words = [outputs, inputs]
        words[self.along] = ceil_div(words[self.along], self.per_word)
        blocks = *experts, outputs, inputs // UNIT, UNIT // self.per_word
        return {
            self.data: blocks if self.is_blocked else stored(*words),
            self.scale: stored(outputs, groups),
            self.zeros: stored(ceil_div(outputs, self.per_word), groups),
            self.groups: (*experts, inputs),
            self.sizes: (len(weight),),
        }

    def dtypes(self) -> Mapping[str | None, tuple[torch.dtype, ...]]:
        integers = torch.int32, torch.int64
        scales = (torch.uint8,) if self.format is BLOCK_MXFP4 else (*DTYPE_NAMES, torch.float32)
        words = dict.fromkeys((self.data, self.zeros), (self.word,))
        return words | {self.scale: scales, self.groups: integers, self.sizes: integers}

    def codes(self, words: Tensor, along: int) -> Tensor:
        """The nibbles of a matrix of words, each in a byte."""
        pairs = reinterpreted(words.transpose(along, -1), torch.uint8)
        codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)
        if self.evens_first:
            codes = codes.unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
        return codes.transpose(along, -1)

    def words(self, codes: Tensor, along: int) -> Tensor:
        """The inverse of `codes`. Zeros fill up the last word."""
        rows = codes.transpose(along, -1)
        rows = pad(rows, (0, -rows.shape[-1] % self.per_word))
        if self.evens_first:
            rows = rows.unflatten(-1, (-1, 4, 2)).mT.flatten(-3)
        return reinterpreted(rows[..., ::2] | rows[..., 1::2] << 4, self.word).transpose(along, -1)


def reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`contiguous` would leave the stride of a dimension of size 1, which `view` may refuse."""
    return x.clone(memory_format=torch.contiguous_format).view(dtype)


GPTQ_V2 = Layout(
    data="qweight",
    scale="scales",
    zeros="qzeros",
    groups="g_idx",
    stores_defaults=True,
    is_transposed=True,
)
GPTQ = replace(GPTQ_V2, zero_offset=1)
GPTQ_BY_GPTQMODEL = replace(GPTQ, borrows=True)
AWQ = replace(GPTQ_V2, groups=None, along=OUTPUTS, evens_first=True)
COMPRESSED_INT4 = Layout(
    data="weight_packed",
    scale="weight_scale",
    zeros="weight_zero_point",
    groups="weight_g_idx",
    sizes="weight_shape",
)
COMPRESSED_MXFP4 = Layout(
    format=BLOCK_MXFP4, data="weight_packed", scale="weight_scale", word=torch.uint8
)
GPT_OSS = replace(COMPRESSED_MXFP4, data="blocks", scale="scales", is_blocked=True)
