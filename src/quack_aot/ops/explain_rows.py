"""`explain` for the ops on rows."""

import torch

from ..core.rows import KINDS, MAX_SIZE
from ..dispatch.row_cost import as_asked
from ..planning.rows.plan import RowCall, plan_rows
from ..planning.tensors import Layout
from .explanation import (
    RUNNERS_UP,
    Explanation,
    check_sizes,
    dispatcher_for,
    table_name,
)
from .invariance import is_invariant
from .rows.checks import check_floats


def explain_rows(op: str, m: int, n: int, dtype: torch.dtype, gpu: str | None) -> Explanation:
    """On contiguous rows. A norm has a weight, LayerNorm a bias too, and a loss is reduced."""
    check_sizes(m=m, n=n)
    if max(m, n) > MAX_SIZE:
        raise ValueError(f"m is {m} and n is {n}; the rows and their width end at {MAX_SIZE}")
    kind, shapes = KINDS[op], dict[str, tuple[int, ...]]()
    shapes |= dict.fromkeys((*("x", "dy")[: kind.inputs], *("out",)[: kind.outputs]), (m, n))
    shapes |= dict.fromkeys(("d_weight", "d_bias")[: kind.column_sums], (n,))
    shapes |= {"loss": ()} if op == "cross_entropy" else {}
    layouts = {name: Layout.dense(x, dtype, torch.device("meta")) for name, x in shapes.items()}
    check_floats(layouts["x"])
    dispatcher = dispatcher_for(gpu)
    plan = plan_rows(dispatcher, RowCall(op, layouts, {}, None, is_invariant()))
    launches = [launch.kernel for launch in plan.launches]
    if plan.config is None:
        return Explanation(
            plan.problem,
            dispatcher.gpu.name,
            table_name(dispatcher, None),
            config=None,
            reason="too short for the tuned kernels",
            predicted_us=None,
            runners_up=[],
            launches=launches,
            split_k=1,
            scratch_bytes=0,
        )
    asked = as_asked(plan.problem, is_invariant())
    choice = dispatcher.choose(asked)
    others = [(x.config, us) for x, us in dispatcher.ranking(asked) if x.config != plan.config]
    return Explanation(
        plan.problem,
        dispatcher.gpu.name,
        table_name(dispatcher, choice.pack),
        plan.config,
        choice.reason,
        dispatcher.predict_us(asked, choice._replace(config=plan.config)),
        [*others[:RUNNERS_UP]],
        launches,
        1,
        plan.scratch_bytes,
        choice.pack,
        *dispatcher.model_metadata(plan.problem.variant),
    )
