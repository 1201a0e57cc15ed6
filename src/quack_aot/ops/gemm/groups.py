"""Offsets and gathers in plain PyTorch."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ...core.epilogue import Epilogue, Kind
from ...runtime.launch import Arguments

SPARE_ROWS = 1024
"""They take the rows whose index is out of range. A GPU adds the rows of one place one by one."""


def within_groups(offsets: Tensor, rows: Tensor, others: Tensor | float) -> Tensor:
    """`rows` where they lie in some group, and `others` elsewhere."""
    number = torch.arange(rows.shape[0], device=rows.device)
    number = number[:, None] if rows.dim() == 2 else number
    return torch.where((number >= offsets[0]) & (number < offsets[-1]), rows, others)


def gathered(x: Tensor, index: Tensor | None) -> Tensor:
    """x[index], with zeros for an index that is out of range."""
    if index is None:
        return x
    if not x.shape[0]:
        return x.new_zeros(index.shape[0], x.shape[1])
    inside = (index >= 0) & (index < x.shape[0])
    return torch.where(inside[:, None], x.index_select(0, index * inside), 0)


def scattered(rows: Tensor, index: Tensor | None, count: int) -> Tensor:
    """The gradient of `gathered`, for a source of `count` rows. It sums in a fixed order."""
    if index is None:
        return rows
    spare = count + torch.arange(index.shape[0], device=index.device) % SPARE_ROWS
    places = torch.where((index >= 0) & (index < count), index, spare)
    total = rows.new_zeros(count + SPARE_ROWS, rows.shape[1])
    # Each of these adds atomically on the other kind of device.
    if rows.is_cuda:
        return total.index_put((places,), rows, accumulate=True)[:count]
    return total.index_add(0, places, rows)[:count]


def each_group(epilogue: Epilogue, arguments: Arguments) -> Iterator[Arguments]:
    """The arguments of each plain GEMM that a call is made of, as views of the call's own."""
    along_k, index = arguments.get("cu_seqlens_k") is not None, arguments.get("A_idx")
    offsets = arguments.get("cu_seqlens_k" if along_k else "cu_seqlens_m")
    A = gathered(arguments["A"].mT, index).mT if along_k else gathered(arguments["A"], index)
    if offsets is None:
        yield {**arguments, "A": A}
        return
    kinds = {x.name: x.kind for x in epilogue.slots}
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    bounds = [] if A.is_meta else offsets.clamp(0, A.shape[along_k]).tolist()
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        own = slice(start, end)
        views = {"A": A[:, own] if along_k else A[own]}
        for name, x in tensors.items():
            if name in ("B", "B_up"):
                views[name] = x[own] if along_k else x[group] if x.dim() == 3 else x
            elif kinds.get(name) is Kind.TILE:
                views[name] = x[group if along_k else own]
            elif kinds.get(name) is Kind.COLUMN_VECTOR and not along_k:
                views[name] = x[own]
            elif kinds.get(name) in (Kind.ROW_VECTOR, Kind.COLUMN_VECTOR) and x.dim() == 2:
                views[name] = x[group]
        yield {**arguments, **views}
