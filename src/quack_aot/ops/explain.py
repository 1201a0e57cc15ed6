"""`explain`: what an op would run, and why."""

from typing import Any, Literal, overload

import torch

from ..core.config import GemmConfig, SplitKMode
from ..core.epilogue import Kind
from ..core.epilogues import EPILOGUES
from ..core.formats import SCALED
from ..core.problem import LAYOUTS, SCALE_BLOCK, GemmProblem
from ..core.rounding import ceil_div
from ..core.rows import KINDS
from ..core.untuned import untuned_family
from ..planning.gemm.normalise import normalise
from ..planning.gemm.plan import GemmPlan, plan_gemm
from ..planning.tensors import Layout, dense_strides
from .explain_experts import ExpertsExplanation, explain_experts
from .explain_rows import explain_rows
from .explain_w4 import after_unpacking, explain_w4, w4_problem
from .explanation import (
    RUNNERS_UP,
    Explanation,
    check_sizes,
    dispatcher_for,
    table_name,
)
from .gemm.checks import check_call, request_of
from .invariance import is_invariant


def arguments_of(problem: GemmProblem, dtype: torch.dtype, fp8: str | None) -> dict[str, Layout]:
    """Dense tensors that make the problem."""

    def tensor(shape: tuple[int, ...], kind: torch.dtype, order: str = "n") -> Layout:
        strides = dense_strides(shape)
        if order == "t":
            strides = (*strides[:-2], 1, shape[-2])
        return Layout(shape, strides, kind, torch.device("meta"), 0)

    m, n, k, batch, variant = problem.m, problem.n, problem.k, problem.batch, problem.variant
    of_a, of_b = (batch,) * (not variant.varlen), (batch,) * (variant.varlen != "k")
    operands = torch.float8_e4m3fn if variant.is_scaled else dtype
    found = {
        "A": tensor((*of_a, m, k), operands, variant.layout[0]),
        "B": tensor((*of_b, k, n), operands, variant.layout[1]),
    }
    for x in variant.fusion.inputs:
        if x.absent is None:
            found[x.name] = tensor(
                x.shape((*of_a, m, n)), dtype if x.kind is Kind.TILE else torch.float32
            )
    if variant.varlen:
        found[f"cu_seqlens_{variant.varlen}"] = tensor((batch + 1,), torch.int32)
    if problem.form_options["gather"]:
        found["A_idx"] = tensor((m if variant.varlen == "m" else k,), torch.int32)
    if variant.is_scaled:
        if variant.fusion.gated_weight:
            n //= 2
            found["B"] = found["B_up"] = tensor((*of_b, k, n), operands, variant.layout[1])
        blocks = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
        depth, width = {"blocks": blocks, "lines": (blocks[0], n)}.get(fp8 or "", (1, n))
        found["scale_a"] = tensor((*of_a, m, depth), torch.float32)
        found["scale_b"] = tensor((*of_b, depth, width), torch.float32)
        found |= {"scale_up": found["scale_b"]} if "B_up" in found else {}
    return found


def without_choice(plan: GemmPlan) -> str:
    is_direct = any(untuned_family(x.kernel) for x in plan.launches)
    return "too thin for the tuned kernels" if is_direct else "nothing to multiply"


def check_unused(given: dict[str, Any], kind: str, *taken: str) -> None:
    """Raise for an argument of `explain` that the one named `kind` leaves no use for."""
    defaults = {"k": None, **(explain.__kwdefaults__ or {})}
    for name, value in given.items():
        if name not in (*taken, kind, "gpu") and value != defaults[name]:
            only = ", ".join(taken)
            raise ValueError(f"{name} is {value!r}, but {given[kind]} takes only {only} and gpu")


@overload
def explain(
    m: int, n: int, k: int, *, op: Literal["experts"], **options: Any
) -> ExpertsExplanation: ...
@overload
def explain(m: int, n: int, k: int | None = None, **options: Any) -> Explanation: ...
def explain(  # type: ignore[misc]
    m: int,
    n: int,
    k: int | None = None,
    *,
    op: str = "gemm",
    batch: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "nt",
    epilogue: str | None = None,
    grouped: bool = False,
    gather: bool = False,
    fp8: str | None = None,
    weights: str | None = None,
    out_dtype: torch.dtype | None = None,
    dynamic_scheduler: bool = False,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    top_k: int | None = None,
    gpu: str | None = None,
) -> Explanation | ExpertsExplanation:
    """What `gemm` runs for dense operands of these sizes. Print the result.

    `layout` is A's order, then B's: `n` is row-major and `t` a transposed view. `gpu` names a card
    with a table, such as "h100", and then no GPU is needed; the default is the current device.

    `epilogue` is "act" or "gated" for `gemm_act` without its pre-activation, "dact" or "dgated" for
    `gemm_dact`, "rms" for `gemm_rms`, and "norm_act" or "norm_gated" for `gemm_norm_act`.
    "colvec_dact" and "colvec_dgated" add `colvec_reduce`. `n` is always that of A @ B.

    With `grouped`, the batch is groups that share `m`, or in the layout "tn", `k`. `gather` adds an
    `A_idx`. `fp8` is `gemm_scaled`, with scales by "rows", by "blocks", by "lines" (1x128 for both
    operands), or "fast" for rows with `use_fast_accum`; `dtype` is its output's.
    With "gated", it is a large layer's gate and up. `weights` is "int4" or "mxfp4", for a 4-bit B;
    that takes only `batch`, `grouped`, `dtype`, `config` and `gpu`.

    With an `op` such as "softmax" or "rmsnorm_backward", it is that op on `m` rows of `n`, which
    takes only `dtype` and `gpu`. With "experts", it is a training step of `experts_func` on `m`
    tokens: `n` is the width, `k` the hidden size, and each token takes `top_k` of `batch` experts.
    """
    given = dict(locals())
    if op != "gemm":
        if op not in (*KINDS, "experts"):
            raise ValueError(f"op must be one of {('gemm', 'experts', *KINDS)}, got {op!r}")
        check_unused(given, "op", "m", "n", *("k", "batch", "top_k") * (op == "experts"), "dtype")
        if op == "experts":
            return explain_experts(m, n, k, batch, top_k, dtype, gpu)
        return explain_rows(op, m, n, dtype, gpu)
    if top_k is not None:
        raise ValueError(f'top_k is {top_k!r}, but only op="experts" takes it')
    check_sizes(m=m, n=n, k=k, batch=batch)
    assert k is not None
    if weights is not None:
        check_unused(given, "weights", "m", "n", "k", "batch", "grouped", "dtype", "config")
        problem = w4_problem(GemmProblem(m, n, k, batch), weights, grouped, dtype)
        kind: Any = {"batch": batch, "grouped": grouped, "dtype": dtype, "gpu": gpu}
        found = explain_w4(problem, config, gpu)
        return found or after_unpacking(problem, explain(m, n, k, **kind), gpu)
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, got {layout!r}")
    if epilogue not in (None, *EPILOGUES):
        raise ValueError(f"epilogue must be one of {tuple(EPILOGUES)} or None, got {epilogue!r}")
    problem = GemmProblem(m, n, k, batch, layout=layout, epilogue=epilogue)
    problem = problem.formed(grouped, gather, fp8)
    fusion = problem.variant.fusion
    options = {
        "activation": next(iter(fusion.activations or ()), None),
        "out_dtype": out_dtype or (dtype if fp8 else None),
        **{x.store_option: True for x in fusion.reductions if x.optional},
        "config": config,
        "split_k": split_k,
        "split_k_mode": split_k_mode,
        "dynamic_scheduler": dynamic_scheduler,
        "use_fast_accum": fp8 == "fast",
    }
    request, dispatcher = request_of(options, is_invariant()), dispatcher_for(gpu)
    form = SCALED if fp8 and not epilogue else problem.variant.operands
    checked = check_call(fusion, form, arguments_of(problem, dtype, fp8), options)
    plan = plan_gemm(dispatcher, normalise(checked, may_transpose=config is None), request)
    choice = plan.choice
    ranking = dispatcher.ranking(plan.problem, split_k, request.invariant) if choice else []
    others = [(x.config, time_us) for x, time_us in ranking if choice and x.config != choice.config]
    pack = choice.pack if choice else None
    return Explanation(
        plan.problem,
        dispatcher.gpu.name,
        table_name(dispatcher, pack),
        choice.config if choice else None,
        choice.reason if choice else without_choice(plan),
        dispatcher.predict_us(plan.problem, choice) if choice else None,
        [*others[:RUNNERS_UP]],
        [launch.kernel for launch in plan.launches],
        plan.parts,
        plan.scratch_bytes,
        pack,
        *dispatcher.model_metadata(plan.problem.variant),
    )
