"""A fused GEMM problem's operands on the GPU, and the same work in eager PyTorch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.config import parse_config
from ..core.problem import GemmProblem
from ..ops.fused import gemm_act, gemm_dact
from .gemm import GemmTrial, small_integers
from .timer import BENCHMARK, Call, Effort

aten = torch.ops.aten


class FusedTrial(GemmTrial):
    """It times SwiGLU or the tanh GELU, and checks ReGLU or ReLU, whose results are exact.

    A gated weight, and a gated gradient, hold [gate; up], which is what suits PyTorch best.
    Forward, a problem whose store is general keeps its pre-activation.
    """

    def __init__(self, problem: GemmProblem, effort: Effort = BENCHMARK) -> None:
        super().__init__(problem, effort)
        if problem.epilogue == "gated" and problem.n % 2:
            raise ValueError(f"N is {problem.n}; a gated epilogue needs an even number")
        self.gated = problem.epilogue in ("gated", "dgated")
        self.backward = problem.epilogue in ("dact", "dgated")

    def matrices(self) -> list[tuple[int, int, str, torch.dtype]]:
        """A, B, the post-activation, then the pre-activation and its gradient as needed."""
        m, n, _, _, _, _, plain_store, epilogue, *_ = self.problem
        post, pre = {"gated": (n // 2, n), "dgated": (n, 2 * n)}.get(epilogue or "", (n, n))
        count = 2 if epilogue in ("dact", "dgated") else 0 if plain_store else 1
        return super().matrices()[:2] + [(m, x, "n", self.dtype) for x in (post, *[pre] * count)]

    def run(self, activation: str, a: Tensor, b: Tensor, *rest: Tensor, **options: Any) -> None:
        (post, pre, dx), options = (*rest, None, None)[:3], options | self.side
        if self.gated:
            options["concat_layout"] = ("out" if self.backward else "B",)
        if self.backward and pre is not None:
            gemm_dact(a, b, pre, activation, dx, post, **options)
        else:
            gemm_act(a, b, None, None, activation, 1.0, pre, post, store_preact=False, **options)

    @functools.cached_property
    def exact(self) -> tuple[Any, ...]:
        """The operands, and what each output must become."""
        operands = a, b, post, *rest = self._operands(1, small_integers)[0]
        sums = self.product(a, b, post, torch.float32)
        if self.backward:
            pre, dx = rest
            gate, up = (pre[..., ::2], pre[..., 1::2]) if self.gated else (pre, 1.0)
            grads = [sums * up * (gate > 0), sums * gate.relu()][: 1 + self.gated]
            results = [(dx, torch.cat(grads, -1))]
        else:
            gate, up = sums.chunk(2, -1) if self.gated else (sums, 1.0)
            results = [
                (x, torch.stack(sums.chunk(1 + self.gated, -1), -1).flatten(-2)) for x in rest
            ]
        results.append((post, gate.relu() * up))
        return operands, [(x, y.to(self.dtype)) for x, y in results]

    def is_right(self, option: str | None, **options: Any) -> bool:
        operands, results = self.exact
        for out, _ in results:
            out.fill_(math.nan)
        config = parse_config(option) if option else None
        self.run("reglu" if self.gated else "relu", *operands, config=config, **options)
        return all(torch.equal(*pair) for pair in results)

    def ours(self, option: str | None, **options: Any) -> Call:
        sets, config = self.sets, parse_config(option) if option else None
        activation = "swiglu" if self.gated else "gelu_tanh_approx"
        return lambda i: self.run(activation, *sets[i % len(sets)], config=config, **options)

    def definition(self) -> Callable[..., Any]:
        if self.backward:
            return self.eager_backward
        activation, product = swiglu if self.gated else gelu, self.routing.product
        return lambda a, b, *_: activation(product(a, b))

    def baseline(self) -> Call:
        return self.defined()

    def other_baselines(self) -> dict[str, Call]:
        if self.problem.epilogue != "gated" or self.side:
            return {}
        sets = [(a, *b.chunk(2, -1)) for a, b, *_ in self.sets]
        return {"two GEMMs": lambda i: swiglu_apart(*sets[i % len(sets)])}

    def eager_backward(self, a: Tensor, b: Tensor, post: Tensor, pre: Tensor, _: Tensor) -> object:
        """Autograd has kept the activation's result, for which `post` stands."""
        grad = self.routing.product(a, b).view(a.dtype)
        if not self.gated:
            return aten.gelu_backward(grad, pre, approximate="tanh")
        gate, up = pre.view(2, *post.shape)
        return aten.silu_backward(grad * up, gate), grad * post


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def swiglu_apart(a: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """Its activation runs on contiguous tensors, which PyTorch does faster."""
    return F.silu(a @ gate) * (a @ up)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up
