"""The sums over rows that `order_by_expert` laid out. All are in fp32, in a fixed order.

A row or a token that is out of range, such as -1, is never read, and adds nothing.
"""

from typing import Any

import torch
from torch import Tensor

from ...planning.experts.sums import plan_choice_gradients, plan_group_sums, plan_sum_choices
from ...runtime.chain import Steps
from ..rows.run import Result
from .routing_op import FLOATS, INTEGERS, RoutingOp, check_tensor, check_type

INT32 = (torch.int32,)


def sum_choices(
    steps: Steps,
    y: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    plus: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """out[t] = the sum of weights[t, j] * y[rows[t, j]] in order of j, and then of plus[t]."""
    return SUM_CHOICES.step(steps, (y, rows, weights, plus), dtype)[0]


def choice_gradients(
    steps: Steps,
    row_sums: Tensor,
    rows: Tensor,
    dtype: torch.dtype,
    dout: Tensor | None = None,
    bias2: Tensor | None = None,
    top_k_index: Tensor | None = None,
) -> Tensor:
    """out[t, j] = row_sums[rows[t, j]] + dout[t] . bias2[top_k_index[t, j]], or 0 with no row.

    That is the gradient of the router's weights. Without `bias2` there is no second term.
    """
    biased = (None, None, None) if bias2 is None else (dout, bias2, top_k_index)
    return CHOICE_GRADIENTS.step(steps, (row_sums, rows, *biased), dtype)[0]


def group_sums(
    steps: Steps,
    y: Tensor,
    offsets: Tensor | None,
    tokens: Tensor | None,
    scales: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """out[e] = the sum of scales[r] * y[tokens[r]], for r from offsets[e] up to offsets[e + 1].

    That is the gradient of a bias. Without `tokens`, it sums the rows y[r]. Without `offsets`, all
    of them are one group, and the result is a vector.
    """
    return GROUP_SUMS.step(steps, (y, offsets, tokens, scales), dtype)[0]


def is_inside(index: Tensor, x: Tensor) -> Tensor:
    return (index >= 0) & (index < x.shape[0])


def gathered(x: Tensor, index: Tensor) -> Tensor:
    """x[index] in fp32, with zeros for an index that is out of range."""
    padded = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
    return padded[index.long().where(is_inside(index, x), x.shape[0])].float()


def sum_results(y: Any, rows: Any, weights: Any, plus: Any, dtype: torch.dtype) -> list[Result]:
    check_tensor("y", y, FLOATS, "rows", "hidden")
    check_tensor("rows", rows, INT32, "tokens", "k")
    check_tensor("weights", weights, FLOATS, *rows.shape)
    check_tensor("plus", plus, FLOATS, rows.shape[0], y.shape[1])
    check_type("dtype", dtype, FLOATS)
    return [((rows.shape[0], y.shape[1]), dtype)]


def sum_definition(y: Tensor, rows: Tensor, weights: Any, plus: Any, _: Any) -> list[Tensor]:
    total = y.new_zeros(rows.shape[0], y.shape[1], dtype=torch.float32)
    for j, row in enumerate(rows.unbind(1)):
        weight = 1 if weights is None else weights[:, j].where(is_inside(row, y), 0)[:, None]
        total += weight * gathered(y, row)
    return [total if plus is None else total + plus]


def gradient_results(
    row_sums: Any, rows: Any, dout: Any, bias2: Any, index: Any, dtype: torch.dtype
) -> list[Result]:
    check_tensor("row_sums", row_sums, FLOATS, "rows")
    check_tensor("rows", rows, INT32, "tokens", "k")
    if bias2 is not None:
        if dout is None or index is None:
            raise ValueError("bias2 needs dout and top_k_index")
        check_tensor("bias2", bias2, FLOATS, "experts", "hidden")
        check_tensor("dout", dout, FLOATS, rows.shape[0], bias2.shape[1])
        check_tensor("top_k_index", index, INTEGERS, *rows.shape)
    check_type("dtype", dtype, FLOATS)
    return [(rows.shape, dtype)]


def gradient_definition(
    row_sums: Tensor, rows: Tensor, dout: Any, bias2: Any, index: Any, _: Any
) -> list[Tensor]:
    total = gathered(row_sums, rows)
    if bias2 is not None:
        total += (dout[:, None] * gathered(bias2, index)).sum(2).where(is_inside(index, bias2), 0)
    return [total.where(is_inside(rows, row_sums), 0)]


def group_results(
    y: Any, offsets: Any, tokens: Any, scales: Any, dtype: torch.dtype
) -> list[Result]:
    check_tensor("y", y, FLOATS, "rows", "columns")
    check_tensor("offsets", offsets, INT32, "experts + 1")
    check_tensor("tokens", tokens, INT32, "rows")
    check_tensor("scales", scales, FLOATS, (y if tokens is None else tokens).shape[0])
    check_type("dtype", dtype, FLOATS)
    if offsets is None:
        return [((y.shape[1],), dtype)]
    if not offsets.shape[0]:
        raise ValueError("offsets is empty; it must have an element more than there are experts")
    return [((offsets.shape[0] - 1, y.shape[1]), dtype)]


def group_definition(y: Tensor, offsets: Any, tokens: Any, scales: Any, _: Any) -> list[Tensor]:
    """The rows before the first group and after the last go to two more, which are dropped."""
    rows = torch.arange((y if tokens is None else tokens).shape[0], device=y.device)
    tokens = rows if tokens is None else tokens
    terms = gathered(y, tokens)
    if scales is not None:
        terms *= scales.where(is_inside(tokens, y), 0)[:, None]
    if offsets is None:
        return [terms.sum(0)]
    groups = torch.searchsorted(offsets.long().contiguous(), rows, right=True)
    return [terms.new_zeros(offsets.shape[0] + 1, y.shape[1]).index_add_(0, groups, terms)[1:-1]]


SUM_CHOICES = RoutingOp(
    ("y", "rows", "weights", "plus"), ("out",), sum_results, sum_definition, plan_sum_choices
)
CHOICE_GRADIENTS = RoutingOp(
    ("row_sums", "rows", "dout", "bias", "index"),
    ("out",),
    gradient_results,
    gradient_definition,
    plan_choice_gradients,
)
GROUP_SUMS = RoutingOp(
    ("y", "offsets", "tokens", "scales"), ("out",), group_results, group_definition, plan_group_sums
)
