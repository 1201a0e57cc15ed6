"""`explain` for a layer of experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..core.decode import decode_kernel
from ..core.problem import GemmProblem
from ..dispatch.dispatcher import Choice
from ..planning.experts import decode
from ..planning.tensors import Layout
from ..workloads.experts import ExpertsShape, check_experts
from .arguments import DTYPE_NAMES
from .explanation import check_sizes, dispatcher_for
from .invariance import is_invariant


class ExplainedGemm(NamedTuple):
    problem: GemmProblem
    choice: Choice
    predicted_us: float | None


@dataclass(frozen=True)
class ExpertsExplanation:
    shape: ExpertsShape
    gpu: str
    decode_kernels: list[str]
    """With few tokens, these two are the whole forward pass."""
    gemms: dict[str, ExplainedGemm]
    """The others of a training step, by what they compute."""

    def __str__(self) -> str:
        lines = [f"experts, {self.shape}, on {self.gpu}"]
        if self.decode_kernels:
            lines += ["  forward", f"    {', '.join(self.decode_kernels)} (few tokens)"]
        for name, x in self.gemms.items():
            time = "" if x.predicted_us is None else f", {x.predicted_us:.1f} us"
            lines += [f"  {name}: {x.problem}", f"    {x.choice.config} ({x.choice.reason}){time}"]
        return "\n".join(lines)


def explain_experts(
    tokens: int,
    width: int,
    hidden: int | None,
    experts: int,
    top_k: int | None,
    dtype: torch.dtype,
    gpu: str | None,
) -> ExpertsExplanation:
    """Of a gated layer with contiguous weights. The times are for an even routing."""
    check_sizes(m=tokens, n=width, k=hidden, batch=experts, top_k=top_k)
    assert hidden is not None and top_k is not None
    if dtype not in DTYPE_NAMES:
        raise TypeError(f"dtype is {dtype}; it must be torch.bfloat16 or torch.float16")
    shape = check_experts(ExpertsShape(tokens, hidden, width, experts, top_k, DTYPE_NAMES[dtype]))
    dispatcher, invariant = dispatcher_for(gpu), is_invariant()
    sizes = {"top_k_index": (tokens, top_k), "weight2": (experts, hidden, width)}
    layouts = {name: Layout.dense(x, dtype, torch.device("meta")) for name, x in sizes.items()}
    decodes = not invariant and decode.fits(dispatcher, layouts)
    gemms = {}
    for name, problem in (shape.backward_problems() if decodes else shape.problems()).items():
        choice = dispatcher.choose(problem, invariant=invariant)
        gemms[name] = ExplainedGemm(problem, choice, dispatcher.predict_us(problem, choice))
    kernels = [decode_kernel(x, "nt", shape.dtype) for x in ("up", "down") if decodes]
    return ExpertsExplanation(shape, dispatcher.gpu.name, kernels, gemms)
