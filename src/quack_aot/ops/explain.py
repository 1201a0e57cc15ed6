"""`explain`: what an op would run, and why."""

from typing import Any, Literal, overload

import torch

from ..core.config import GemmConfig, SplitKMode
from ..core.epilogues import EPILOGUES
from ..core.formats import SCALED
from ..core.problem import LAYOUTS, GemmProblem
from ..core.rows import KINDS
from ..core.untuned import untuned_family
from ..planning.gemm.normalise import normalise
from ..planning.gemm.plan import GemmPlan, plan_gemm
from .explain_experts import ExpertsExplanation, explain_experts
from .explain_operands import arguments_of
from .explain_packed import (
    after_quantizing,
    after_unpacking,
    checked_format,
    explain_few_rows,
    explain_w4,
    packed_problem,
)
from .explain_rows import explain_rows
from .explanation import (
    RUNNERS_UP,
    Explanation,
    check_sizes,
    dispatcher_for,
    table_name,
)
from .gemm.checks import check_call, request_of
from .invariance import is_invariant
from .packed.formats import BLOCK_FP8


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
    With "gated", it is a large layer's gate and up. `weights` is "fp8", "int4" or "mxfp4", for
    `linear_func` on a packed B; that takes only `batch`, `grouped`, `dtype`, `config` and `gpu`.

    With an `op` such as "softmax" or "rmsnorm_backward", it is that op on `m` rows of `n`, which
    takes only `dtype` and `gpu`. With "experts", it is a training step of `experts_func` on `m`
    tokens: `n` is the width, `k` the hidden size, and each token takes `top_k` of `batch` experts.
    With `weights`, those are packed and frozen.
    """
    given = dict(locals())
    if op != "gemm":
        if op not in (*KINDS, "experts"):
            raise ValueError(f"op must be one of {('gemm', 'experts', *KINDS)}, got {op!r}")
        own = ("k", "batch", "top_k", "weights") if op == "experts" else ()
        check_unused(given, "op", "m", "n", *own, "dtype")
        if op == "experts":
            return explain_experts(m, n, k, batch, top_k, dtype, weights, gpu)
        return explain_rows(op, m, n, dtype, gpu)
    if top_k is not None:
        raise ValueError(f'top_k is {top_k!r}, but only op="experts" takes it')
    check_sizes(m=m, n=n, k=k, batch=batch)
    assert k is not None
    if weights is not None:
        check_unused(given, "weights", "m", "n", "k", "batch", "grouped", "dtype", "config")
        packed = checked_format(weights, dtype, k)
        problem = packed_problem(GemmProblem(m, n, k, batch), packed, grouped, dtype)
        if not (grouped or config) and (found := explain_few_rows(problem, packed, dtype, gpu)):
            return found
        kind: Any = {"batch": batch, "grouped": grouped, "dtype": dtype, "gpu": gpu}
        if packed is BLOCK_FP8:
            return after_quantizing(explain(m, n, k, fp8="blocks", config=config, **kind), problem)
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
