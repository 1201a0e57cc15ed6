"""Offsets, and what a call with groups must give, from a plain loop in float64."""

import itertools

import torch


def offsets_of(make, sizes, start=0, dtype=torch.int32):
    return torch.tensor(list(itertools.accumulate(sizes, initial=start)), dtype=dtype).to(
        make.device
    )


def random_index(make, count, source_rows, dtype=torch.int32):
    index = torch.empty(count, dtype=dtype, device=make.device)
    return index.random_(0, source_rows, generator=make.generator)


def rows_at(x, index):
    if index is None:
        return x
    zeros = x.new_zeros(x.shape[1])
    return torch.stack([x[i] if 0 <= i < len(x) else zeros for i in index.tolist()])


def looped(a, b, bias=None, cu_seqlens_m=None, cu_seqlens_k=None, A_idx=None):
    """It is differentiable. Rows in no group are zeros."""
    a, b = a.double(), b.double()

    def shift(group):
        return 0 if bias is None else (bias if bias.dim() == 1 else bias[group]).double()

    if cu_seqlens_k is not None:
        a, spans = rows_at(a.T, A_idx).T, enumerate(itertools.pairwise(cu_seqlens_k.tolist()))
        return torch.stack([a[:, x:y] @ b[x:y] + shift(i) for i, (x, y) in spans])
    a = rows_at(a, A_idx)
    offsets = [0, len(a)] if cu_seqlens_m is None else cu_seqlens_m.tolist()
    spans = enumerate(itertools.pairwise(offsets))
    parts = [a[x:y] @ (b if b.dim() == 2 else b[i]) + shift(i) for i, (x, y) in spans]
    before, after = (a.new_zeros(x, b.shape[-1]) for x in (offsets[0], len(a) - offsets[-1]))
    return torch.cat([before, *parts, after])
