"""`explain` for the ops on rows."""

import torch

from ..core.row_dispatch import RowDispatcher, rounded
from ..core.rows import KINDS, MAX_SIZE
from ..runtime.tensors import Layout, dense_strides
from .explanation import (
    RUNNERS_UP,
    Explanation,
    check_sizes,
    dispatcher_for,
    table_name,
)
from .invariance import scopes
from .rows.checks import check_floats
from .rows.plan import Call, as_asked, plan_rows


def explain_rows(op: str, m: int, n: int, dtype: torch.dtype, gpu: str | None) -> Explanation:
    """On contiguous rows. A norm has a weight, LayerNorm a bias too, and a loss is reduced."""
    check_sizes(m=m, n=n)
    if max(m, n) > MAX_SIZE:
        raise ValueError(f"m is {m} and n is {n}; the rows and their width end at {MAX_SIZE}")
    kind, shapes = KINDS[op], dict[str, tuple[int, ...]]()
    shapes |= dict.fromkeys((*("x", "dy")[: kind.inputs], *("out",)[: kind.outputs]), (m, n))
    shapes |= dict.fromkeys(("d_weight", "d_bias")[: kind.column_sums], (n,))
    shapes |= {"loss": ()} if op == "cross_entropy" else {}
    layouts = {
        name: Layout(torch.Tensor, x, dense_strides(x), dtype, torch.device("meta"), 0, False)
        for name, x in shapes.items()
    }
    check_floats(layouts["x"])
    dispatcher = RowDispatcher(shared := dispatcher_for(gpu))
    plan = plan_rows(dispatcher, Call(op, layouts, {}, None, bool(scopes)))
    asked = as_asked(plan.problem, bool(scopes))
    _, reason, pack = dispatcher.choice(asked)
    priced = asked._replace(rows=rounded(asked.rows)[1])
    others = [x for x in dispatcher.ranking(priced, RUNNERS_UP + 1) if x[0] != plan.config]
    return Explanation(
        plan.problem,
        shared.gpu.name,
        table_name(shared, pack),
        plan.config,
        reason,
        dispatcher.predict_us(priced, plan.config),
        [*others[:RUNNERS_UP]],
        [launch.kernel for launch in plan.launches],
        1,
        plan.scratch_bytes,
        pack,
        *shared.model_facts(plan.problem.group),
    )
