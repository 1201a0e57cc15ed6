"""An FP8 problem's operands on the GPU, and `torch._scaled_mm` on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.problem import SCALE_BLOCK, GemmProblem
from ..core.rounding import ceil_div
from ..ops.scaled import gemm_scaled
from .gemm import GemmTrial
from .timer import BENCHMARK, Effort


def powers_of_two(*shape: int) -> Tensor:
    """Scales that keep sums of small integers exact."""
    return torch.empty(shape, device="cuda").random_(-1, 2).exp2_()


class ScaledTrial(GemmTrial):
    """In e4m3. PyTorch takes scales by row and column, whatever ours are, and writes bf16."""

    def __init__(self, problem: GemmProblem, effort: Effort = BENCHMARK) -> None:
        super().__init__(problem, effort)
        (m, n, k), (a_entries, b_entries, _) = problem[:3], problem.entries
        self.by_row = powers_of_two(a_entries, m, 1), powers_of_two(b_entries, 1, n)
        scales = self.by_row
        if problem.variant == "blocks":  # laid out as `torch._scaled_mm` would want them
            depth, width = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
            scales = (
                powers_of_two(a_entries, depth, m).mT,
                powers_of_two(b_entries, width, depth).mT,
            )
        self.side |= {"scale_a": scales[0].squeeze(0), "scale_b": scales[1].squeeze(0)}

    def matrices(self) -> list[tuple[int, int, str, torch.dtype]]:
        *operands, out = super().matrices()
        return [*((*x[:3], torch.float8_e4m3fn) for x in operands), out]

    def multiply(self, a: Tensor, b: Tensor, out: Tensor, **options: Any) -> Tensor:
        return gemm_scaled(a, b, out=out, **self.side, **options)

    def definition(self) -> Callable[..., Any]:
        (rows, cols), routing = self.by_row, self.routing
        wanted: Any = {"out_dtype": torch.bfloat16}

        def product(a: Tensor, b: Tensor, _: Tensor) -> Any:
            a, b = (x if x.dim() == 3 else x[None] for x in (a, b))
            if routing.cut:
                scales = rows[0, :, 0], cols[:, 0]
                return torch._scaled_grouped_mm(a[0], b, *scales, routing.ends, **wanted)
            return [torch._scaled_mm(*x, **wanted) for x in zip(a, b, rows, cols, strict=True)]

        return product
