"""The edge cases of attention on one new token a sequence. Slots that it must not see hold NaN."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.attention import HEAD_TILES, AttentionOptions
from ...ops.decoding.attention import ATTENTION, mask_arguments
from ...runtime.launch import Arguments
from .. import tensors
from ..checks import Expected
from ..tensors import converted
from ..views import DENSE, View
from .case import PADDED, STRIDED, OpCall, Result, UntunedCase, normal

GAPS = View(spare_lines=3)
"""Between a cache's heads."""


@dataclass(frozen=True)
class AttentionCase(UntunedCase):
    dtype: str
    head_dim: int
    group: int
    position: int
    capacity: int
    batch: int = 1
    kv_heads: int = 1
    length_dtype: torch.dtype | None = None
    """If given, all but 1 of the position is on the device."""
    turned: int = 0
    """The elements of a head that are rotated."""
    half_tables: bool = False
    shared: bool = False
    """The tables and the mask have one row for all sequences."""
    norm: str = ""
    """Over each `head`, or over the whole `row`."""
    fp32: bool = False
    """The tables, the norms' weights and the sinks."""
    sinks: bool = False
    window: int | None = None
    softcap: float | None = None
    clip: float | None = None
    mask: str = ""
    """A dtype's name, or `same`. The second sequence sees nothing."""
    mask_start: int = 0
    mask_columns: int | None = None
    """By default it ends with the new token."""

    @property
    def work(self) -> int:
        """A block's fixed work counts as 64 keys."""
        keys = min(max(0, self.position), self.capacity) + 64
        return 2 * self.batch * self.kv_heads * keys * max(64, self.head_dim)

    @property
    def options(self) -> AttentionOptions:
        scale, over_heads = self.head_dim**-0.5, self.norm == "row"
        return AttentionOptions(
            scale, self.window, self.softcap, 0.1, 0.5, over_heads, self.clip, self.half_tables
        )

    def token(self) -> Arguments:
        heads, rows = self.kv_heads * self.group, 1 if self.shared else self.batch
        width = (heads + 2 * self.kv_heads) * self.head_dim
        found: Arguments = {"qkv": normal((self.batch, width), self.dtype, PADDED)}
        for name in ("cos", "sin") if self.turned else ():
            shape = rows, self.turned // (1 + self.half_tables)
            found[name] = normal(shape, self.dtype, PADDED, self.fp32).sin_()
        for name, count in (("q", heads), ("k", self.kv_heads)) if self.norm else ():
            width = self.head_dim * (count if self.norm == "row" else 1)
            found[f"{name}_weight"] = normal((width,), self.dtype, DENSE, self.fp32).sin_()
        if self.sinks:
            found["sinks"] = normal((heads,), self.dtype, STRIDED, self.fp32).add_(2)
        if self.length_dtype:
            found["length"] = found["qkv"].new_full((), self.position - 1, dtype=self.length_dtype)
        return found | {"position": 1.0 if self.length_dtype else float(self.position)}

    def masked(self, slots: Tensor) -> tuple[Tensor | None, Tensor]:
        """A mask, and what it adds to each sequence's scores of these slots."""
        bias = slots.new_zeros((self.batch, len(slots)), dtype=torch.float64)
        if not self.mask:
            return None, bias
        columns = self.mask_columns or self.position + 1 - self.mask_start
        added = normal((1 if self.shared else self.batch, columns), self.dtype, View(padding=3))
        hidden = torch.rand(added.shape, device=added.device) < 0.3
        hidden[1:2], hidden[2:, : columns // 2] = True, True
        dtype = added.dtype if self.mask == "same" else getattr(torch, self.mask)
        if dtype.is_floating_point:
            mask = converted(added, dtype).masked_fill_(hidden, torch.finfo(dtype).min)
            mask[:, ::2].masked_fill_(hidden[:, ::2], -math.inf)
            mask = mask[:, None, None]
        else:  # only its highest byte is set, and all around it is visible
            assert added._base is not None
            added._base.fill_(1)
            mask = converted(added.zero_(), dtype)
            mask.masked_fill_(~hidden, 1 << 8 * (dtype.itemsize - 1))
        own = slots - self.mask_start
        bias += added.double().masked_fill(hidden, -math.inf)[:, own.clamp(0, columns - 1)]
        return mask, bias.masked_fill((own < 0) | (own >= columns), -math.inf)

    def call(self) -> OpCall:
        inputs, dtype = self.token(), tensors.TORCH_DTYPES[self.dtype]
        slots = torch.arange(self.capacity + 1, device=tensors.DEVICE)
        slots[-1] = self.position
        mask, bias = self.masked(slots)
        before = slots[:-1] < self.position
        in_window = slots[:-1] > self.position - (self.window or 2**62)
        bias[:, :-1].masked_fill_(~(before & in_window), -math.inf)
        hidden = bias.isinf()[:, None, :, None]

        q, *new = (self.heads(inputs, name).to(dtype) for name in "qkv")
        shape, results, seen = (self.batch, self.kv_heads, self.capacity, self.head_dim), {}, []
        for name, view, x in zip(("keys", "values"), (GAPS, DENSE), new, strict=True):
            inputs[name] = normal(shape, self.dtype, view).masked_fill_(hidden[:, :, :-1], math.nan)
            after, slack = inputs[name].double(), None
            seen.append(torch.cat((after, x[:, :, None]), 2).masked_fill(hidden, 0))
            if 0 <= self.position < self.capacity:
                after[:, :, self.position] = x
                slack = after.new_tensor(1e-5) if name == "keys" else None
            results[name] = Result(Expected(after, slack, has_blanks=True), dtype, view, name)
        results["out"] = Result(self.attended(inputs, q, *seen, bias=bias), dtype)
        inputs |= mask_arguments(mask, self.mask_start)
        return OpCall(ATTENTION, inputs, self.options, results, False)

    def heads(self, inputs: Arguments, name: str) -> Tensor:
        counts = self.kv_heads * self.group, self.kv_heads, self.kv_heads
        x = (
            inputs["qkv"]
            .double()
            .unflatten(1, (-1, self.head_dim))
            .split(counts, 1)["qkv".index(name)]
        )
        if name != "v" and self.norm:
            mean = x.square().mean((1, 2) if self.norm == "row" else 2, keepdim=True)
            weight = inputs[f"{name}_weight"].double().view(-1, self.head_dim)
            x = x * (mean + self.options.eps).rsqrt() * (weight + self.options.weight_offset)
        x = x.clamp(-self.clip, self.clip) if self.clip else x
        if name == "v" or not self.turned:
            return x
        pairs = self.turned // 2
        cos, sin = (inputs[y].double()[:, None] for y in ("cos", "sin"))
        first, second, rest = x.tensor_split((pairs, self.turned), -1)
        low = first * cos[..., :pairs] - second * sin[..., :pairs]
        return torch.cat((low, second * cos[..., -pairs:] + first * sin[..., -pairs:], rest), -1)

    def attended(self, inputs: Arguments, q: Tensor, *seen: Tensor, bias: Tensor) -> Expected:
        """The weights are rounded; and an element of q or k may round the other way."""
        (keys, values), eps = seen, torch.finfo(q.dtype).eps
        q = q.double().unflatten(1, (self.kv_heads, self.group))
        scores = self.options.scale * q @ keys.mT
        if self.softcap:
            scores = self.softcap * (scores / self.softcap).tanh()
        weights = (scores + bias[:, None, None]).exp()
        total = weights.sum(-1, keepdim=True)
        if self.sinks:
            total += inputs["sinks"].double().reshape(self.kv_heads, self.group, 1).exp()
        weights /= total.clamp(min=1e-300)
        shift = self.options.scale * (q.abs() * keys.abs().amax(2, keepdim=True)).amax(-1, True)
        slack = eps * (0.6 + shift * bool(self.norm or self.turned)) * (weights @ values.abs())
        return Expected((weights @ values).flatten(1), slack.flatten(1) + 1e-6)


def edge_cases(kernel: str) -> list[AttentionCase]:
    dtype = kernel.rpartition("_")[2]
    if kernel.startswith("attention_merge"):
        return merge_cases(dtype)
    tile = next(x for x in HEAD_TILES if x.kernel(dtype) == kernel)
    width, most = tile.head_dim, tile.queries
    smaller = (x.queries for x in HEAD_TILES if x.head_dim == width and x.queries < most)
    few, narrow = max(smaller, default=0) + 1, 3 * width // 4
    case = functools.partial(AttentionCase, dtype)
    long, integer = torch.int64, torch.int32
    cases = [
        case(width, few + 2, 37, 140, 2, 2, long, width, norm="row", clip=1.5, mask="same"),
        case(width, few, 0, 1, turned=width, norm="head", fp32=True),
        case(narrow, most, 50, 64, 3, turned=32, sinks=True, mask="int64", softcap=2.0),
        case(width // 2 + 8, most - 1, 16, 17, 2, 1, integer, 16, True, True, "head", mask="bool"),
        case(width, few + 1, 300, 380, turned=width, half_tables=True, fp32=True, sinks=True),
        case(width, few + 5, 270, 290, window=145, mask="float32", mask_start=140),
        case(narrow, few, 33, 40, 3, mask="int16", mask_start=-5, mask_columns=30),
        case(narrow, few, 9, 12, window=1, mask="int32", mask_columns=12),
        case(narrow, few, 20, 20, kv_heads=2, length_dtype=long),
        case(narrow, few, 25, 20, window=9, mask="uint8"),
        case(narrow, few, -1, 20, length_dtype=integer),
        case(narrow, few, 2**32 + 3, 20, length_dtype=long),
        case(narrow, few, 3 - 2**32, 20, length_dtype=long),
    ]
    if all(x.head_dim != width or x.queries <= most for x in HEAD_TILES):
        cases.append(case(width, most + 3, 20, 24, kv_heads=2, turned=width, sinks=True))
    return [
        *cases,
        case(width, few + 3, 1100, 1200, 2, 2, long, width, norm="head"),
        case(width, most, 70, 100, 40, 7, turned=width, norm="row", mask="bool"),
    ]


def merge_cases(dtype: str) -> list[AttentionCase]:
    case = functools.partial(AttentionCase, dtype)
    return [
        case(16, 3, 280, 4096, turned=16, sinks=True),
        case(72, 1, 0, 4096, length_dtype=torch.int64),
        case(8, 2, 150, 2048, 2, mask="bool"),
        case(128, 8, 8200, 8300, kv_heads=2, turned=128, norm="head", sinks=True),
        case(256, 4, 5000, 5000, window=4100),
    ]
