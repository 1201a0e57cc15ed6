"""`explain`: what an op would run, and why."""

import torch

from ..core.config import GemmConfig, SplitKMode
from ..core.problem import EPILOGUES, LAYOUTS, SCALE_BLOCK, GemmProblem
from ..core.rounding import ceil_div
from ..core.rows import KINDS
from ..runtime.tensors import Layout, dense_strides
from . import fused_call
from .explain_rows import explain_rows
from .explanation import (
    RUNNERS_UP,
    Explanation,
    check_sizes,
    dispatcher_for,
    table_name,
)
from .gemm_call import Request, check_request, check_tensors, normalise
from .gemm_plan import plan_gemm
from .invariance import scopes

BACKWARD = ("dact", "dgated")


def arguments_of(problem: GemmProblem, dtype: torch.dtype) -> dict[str, Layout]:
    """Dense tensors that make the problem."""

    def tensor(shape: tuple[int, ...], kind: torch.dtype, order: str = "n") -> Layout:
        strides = dense_strides(shape)
        if order == "t":
            strides = (*strides[:-2], 1, shape[-2])
        return Layout(torch.Tensor, shape, strides, kind, torch.device("meta"), 0, False)

    (m, n, k, batch), group = problem[:4], problem.group
    of_a, of_b = (batch,) * (not group.cut), (batch,) * (group.cut != "k")
    operands = torch.float8_e4m3fn if group.is_scaled else dtype
    found = {
        "A": tensor((*of_a, m, k), operands, group.layout[0]),
        "B": tensor((*of_b, k, n), operands, group.layout[1]),
    }
    if group.epilogue in BACKWARD:
        found["PreAct"] = tensor((*of_a, m, 2 * n if group.epilogue == "dgated" else n), dtype)
    if group.cut:
        found[f"cu_seqlens_{group.cut}"] = tensor((batch + 1,), torch.int32)
    if problem.variant == "gather":
        found["A_idx"] = tensor((m if group.cut == "m" else k,), torch.int32)
    if group.is_scaled:
        blocks = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
        depth, width = blocks if problem.variant else (1, n)
        found["scale_a"] = tensor((*of_a, m, depth), torch.float32)
        found["scale_b"] = tensor((*of_b, depth, width), torch.float32)
    return found


def explain(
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
    out_dtype: torch.dtype | None = None,
    dynamic_scheduler: bool = False,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    gpu: str | None = None,
) -> Explanation:
    """What `gemm` runs for dense operands of these sizes. Print the result.

    `layout` is A's order, then B's: `n` is row-major and `t` a transposed view. `gpu` names a card
    with a table, such as "h100", and then no GPU is needed; the default is the current device.

    `epilogue` is "act" or "gated" for `gemm_act` without its pre-activation, and "dact" or "dgated"
    for `gemm_dact`. `n` is always that of A @ B.

    With `grouped`, the batch is groups that share `m`, or in the layout "tn", `k`. `gather` adds an
    `A_idx`. `fp8` is `gemm_scaled`, with scales by "rows" or by "blocks"; `dtype` is its output's.

    With an `op` such as "softmax" or "rmsnorm_backward", it is that op on `m` rows of `n`, which
    takes only `dtype` and `gpu`.
    """
    given = dict(locals())
    if op != "gemm":
        if op not in KINDS:
            raise ValueError(f"op must be one of {('gemm', *KINDS)}, got {op!r}")
        defaults = {"k": None, **(explain.__kwdefaults__ or {})}
        for name, value in given.items():
            if name not in ("m", "n", "op", "dtype", "gpu") and value != defaults[name]:
                raise ValueError(f"{name} is {value!r}, but {op} takes only m, n, dtype and gpu")
        return explain_rows(op, m, n, dtype, gpu)
    check_sizes(m=m, n=n, k=k, batch=batch)
    assert k is not None
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, got {layout!r}")
    if epilogue not in (None, *EPILOGUES):
        raise ValueError(f"epilogue must be one of {tuple(EPILOGUES)} or None, got {epilogue!r}")
    problem = GemmProblem(m, n, k, batch, layout=layout, epilogue=epilogue)
    layouts, backward = (
        arguments_of(problem.formed(grouped, gather, fp8), dtype),
        epilogue in BACKWARD,
    )
    out_dtype = out_dtype or (dtype if fp8 else None)
    request = Request(config, split_k, split_k_mode, dynamic_scheduler, bool(scopes))
    check_request(request)
    dispatcher = dispatcher_for(gpu)
    if epilogue:
        activation = "glu" if epilogue.endswith("gated") else None
        fusion = fused_call.Fusion(backward, activation, None, (), backward, out_dtype)
        call = fused_call.normalise(layouts, fusion, *fused_call.check_tensors(layouts, fusion))
    else:
        call = normalise(layouts, check_tensors(layouts, out_dtype), config)
    plan = plan_gemm(dispatcher, call, request)
    choice = plan.choice
    ranking = dispatcher.ranking(plan.problem, split_k, request.invariant) if choice else []
    others = [(x.config, time_us) for x, time_us in ranking if choice and x.config != choice.config]
    pack = choice.pack if choice else None
    return Explanation(
        plan.problem,
        dispatcher.gpu.name,
        table_name(dispatcher, pack),
        choice.config if choice else None,
        choice.reason if choice else "nothing to multiply",
        dispatcher.predict_us(plan.problem, choice) if choice else None,
        [*others[:RUNNERS_UP]],
        [launch.kernel for launch in plan.launches],
        plan.parts,
        plan.scratch_bytes,
        pack,
        *dispatcher.model_facts(plan.problem.group),
    )
