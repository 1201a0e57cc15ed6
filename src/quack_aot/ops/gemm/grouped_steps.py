"""The grouped GEMMs of a layer of experts, as steps of a chain.

`offsets` share R rows out among E experts. A `weight` is (E, K, N), as `gemm` takes its B, in
either order. With an `index`, row r of the first operand is its row `index[r]`.

Rows in no group cost nothing: they reach no result, and are never written, so they hold garbage.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.formats import GATHER
from ...runtime.chain import Steps
from ...runtime.launch import Arguments
from .activated import ACT, COLVEC_DACT
from .checks import epilogue_for
from .op import run_step
from .plain import GEMM

GATHERING_GEMM, GATHERING_ACT, GATHERING_DACT = (
    x.op.in_form(GATHER) for x in (GEMM, ACT, COLVEC_DACT)
)


class ActivationSpec(NamedTuple):
    name: str | None
    """One that the kernels hold, which `quick_gelu` is not."""
    limit: float | None = None
    halves: tuple[str, ...] = ()
    """As `concat_layout`: forward, of "B" and "bias"; backward, "out" for the gradient."""

    @property
    def options(self) -> dict[str, object]:
        return {"activation": self.name, "limit": self.limit, "concat_layout": self.halves}


class Activated(NamedTuple):
    preact: Tensor | None
    """Interleaved, whatever the weight's order."""
    postact: Tensor


class ActivationGradients(NamedTuple):
    d_preact: Tensor
    scaled_postact: Tensor
    """The activation's result, times each row's scale."""
    d_scales: Tensor | None
    """fp32, (R,)."""


def product(
    steps: Steps,
    a: Tensor,
    weight: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    C: Tensor | None = None,
    alpha: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """alpha * a @ weight + bias + C, as (R, N). The bias is (E, N), and C may be `out`."""
    if out is None:
        out = steps.empty((a.shape[0], weight.shape[-1]), a.dtype)
    operands = {"A": a, "B": weight, "cu_seqlens_m": offsets, "out": out}
    run_step(steps, GEMM.op, operands | {"bias": bias, "C": C, "alpha": alpha, "beta": 1.0})
    return out


def activated(
    steps: Steps,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    index: Tensor,
    activation: ActivationSpec,
    *,
    weight_up: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    store_preact: bool,
    into: Activated | None = None,
) -> Activated:
    """`gemm_act` on x[index]. The result's bits do not depend on `store_preact`.

    `into` is the result of a call on other groups, whose rows stay.
    """
    if into is None and is_cheaper_apart(weight, weight_up, activation, len(index)):
        weights = [weight] if weight_up is None else [weight, weight_up]
        rows = {"A": x, "cu_seqlens_m": offsets, "A_idx": index, "alpha": alpha, "beta": 1.0}
        return activated_apart(steps, rows, weights, bias, activation, store_preact)
    if into is None:
        sums = index.shape[0], weight.shape[-1] * (1 if weight_up is None else 2)
        result = epilogue_for(GATHERING_ACT.epilogues, activation.options).slot("postact_out")
        preact = steps.empty(sums, x.dtype) if store_preact else None
        into = Activated(preact, steps.empty(result.shape(sums), x.dtype))
    operands = {"A": x, "B": weight, "B_up": weight_up, "cu_seqlens_m": offsets, "A_idx": index}
    others = {"bias": bias, "alpha": alpha, "preact_out": into.preact, "postact_out": into.postact}
    run_step(steps, GATHERING_ACT, operands | others, **activation.options)
    return into


def is_cheaper_apart(
    weight: Tensor, weight_up: Tensor | None, activation: ActivationSpec, rows: int
) -> bool:
    """A gated kernel reads a row-major weight only if gate and up alternate, or from a copy.

    Storing the sums instead moves less, unless the rows far outnumber those of the weights.
    """
    experts, k, _ = weight.shape
    in_halves = weight_up is not None or "B" in activation.halves
    return in_halves and weight.stride(2) == 1 < weight.stride(1) and 2 * rows <= experts * k


def activated_apart(
    steps: Steps,
    rows: Arguments,
    weights: list[Tensor],
    bias: Tensor | None,
    activation: ActivationSpec,
    store_preact: bool,
) -> Activated:
    """With the same bits, as the sums stay in fp32. The weights and the bias hold [gate; up]."""
    x, width = rows["A"], weights[0].shape[-1]
    sums = steps.empty((len(rows["A_idx"]), len(weights) * width), torch.float32)
    for i, weight in enumerate(weights):
        columns = slice(i * width, (i + 1) * width)
        own = {"B": weight, "bias": None if bias is None else bias[:, columns]}
        run_step(steps, GEMM.op, rows | own | {"out": sums[:, columns]})

    # A GEMM with no K only runs its epilogue.
    a, b = (steps.empty(shape, x.dtype) for shape in ((len(sums), 0), (0, sums.shape[1])))
    options = activation._replace(halves=("C",)).options | {"store_preact": store_preact}
    results = run_step(steps, ACT.op, {"A": a, "B": b, "C": sums, "alpha": 1.0}, **options)
    return Activated(results.get("preact_out"), results["postact_out"])


def activation_gradients(
    steps: Steps,
    dout: Tensor,
    weight: Tensor,
    offsets: Tensor,
    index: Tensor,
    activation: ActivationSpec,
    *,
    preact: Tensor,
    scales: Tensor,
    needs_d_scales: bool = True,
    out: Tensor | None = None,
    into: ActivationGradients | None = None,
) -> ActivationGradients:
    """Backward through `scales * activation(preact)`, whose gradient is dout[index] @ weight.

    `scales` is fp32, (R,). `out` takes the pre-activation's gradient; if that is interleaved, it
    may be `preact`. `into` is as for `activated`.
    """
    into = into or ActivationGradients(
        steps.empty(preact.shape, dout.dtype) if out is None else out,
        steps.empty((index.shape[0], weight.shape[-1]), dout.dtype),
        steps.empty(index.shape, torch.float32) if needs_d_scales else None,
    )
    operands = {"A": dout, "B": weight, "cu_seqlens_m": offsets, "A_idx": index}
    inputs = {"PreAct": preact, "colvec_scale": scales}
    outputs = {
        "dx_out": into.d_preact,
        "postact_out": into.scaled_postact,
        "colvec_out": into.d_scales,
    }
    run_step(steps, GATHERING_DACT, operands | inputs | outputs, **activation.options)
    return into


def weight_gradient(
    steps: Steps,
    x: Tensor,
    y: Tensor,
    offsets: Tensor,
    index: Tensor,
    *,
    out: Tensor,
    alpha: float = 1.0,
    accumulate: bool = False,
) -> Tensor:
    """alpha * x[index].T @ y over each group's rows; an empty group's is zeros.

    `out` is (E, x's columns, y's columns), in either order, 16-bit or fp32. So for
    y.T @ x[index], pass its `mT`. With `accumulate`, the product is added to it.
    """
    operands = {"A": x.mT, "B": y, "cu_seqlens_k": offsets, "A_idx": index, "out": out}
    addend = {"C": out if accumulate else None, "alpha": alpha, "beta": 1.0}
    run_step(steps, GATHERING_GEMM, operands | addend)
    return out
