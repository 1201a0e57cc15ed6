"""FP8 operands of small integers, with scales that are powers of two."""

import torch

from .operands import View

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SPANS = {"tensor": (0, 0), "rows": (1, 0), "lines": (1, 128), "blocks": (128, 128)}
"""The rows and the elements of K that share a scale. 0 is all."""


def fp8(make, *shape, dtype=E4M3, view=View()):  # noqa: B008
    x = make.ints(*shape, view=view)
    return x._base.to(dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def operand(make, *shape, kind="rows", **options):
    """With K last: the FP8 values, their scales, and what the two stand for."""
    x, spans = (
        fp8(make, *shape, **options),
        [y or max(1, z) for y, z in zip(SPANS[kind], shape[-2:], strict=True)],
    )
    counts = [
        -(-size // span) if kept else 1
        for size, span, kept in zip(shape[-2:], spans, SPANS[kind], strict=True)
    ]
    scale = make.ints(*shape[:-2], *counts, dtype=torch.float32).exp2()
    rows, cols = (
        torch.arange(size, device=make.device) // span
        for size, span in zip(shape[-2:], spans, strict=True)
    )
    return x, scale, x.double() * scale[..., rows, :][..., cols]
