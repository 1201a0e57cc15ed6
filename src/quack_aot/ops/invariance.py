"""`batch_invariant`: a mode in which a row's result depends on that row alone."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

scopes: list[None] = []
"""An entry for each open `batch_invariant`, on any thread."""


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Inside, a row's result has the same bits whatever the other rows, and however many.

    K is then never split, and every kernel sums it in the same order. The mode holds for the whole
    process, as autograd runs backward passes on threads of its own. A CUDA graph keeps the mode in
    which it was captured.
    """
    scopes.append(None)
    try:
        yield
    finally:
        scopes.pop()


def float_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in fp32, on the CPU, whose BLAS also sums in an order that depends on the rows."""
    a, b = a.float(), b.float()
    with torch.autocast("cpu", enabled=False):
        if not scopes or a.is_meta or not a.numel():
            return a @ b
        if a.dim() == b.dim() == 2:
            rows = (row.clone(memory_format=torch.contiguous_format) for row in a)
            return torch.stack([row @ b for row in rows])
    batch = len(a if a.dim() == 3 else b)
    pairs = zip(a.expand(batch, -1, -1), b.expand(batch, -1, -1), strict=True)
    return torch.stack([float_product(*pair) for pair in pairs]) if batch else a @ b
