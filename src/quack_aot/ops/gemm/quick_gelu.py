"""`quick_gelu`, x * sigmoid(1.702 x), on the kernels of SiLU: it is silu(1.702 x) / 1.702.

The first factor goes into the GEMM's alpha. An MLP puts the second into its next GEMM, so it costs
nothing there. A GEMM alone stores its results in fp32, and scales and rounds them afterwards.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.launch import Arguments
from ..arguments import as_float
from ..routing import autocast_dtype, autocasting, cast, needs_gradient
from .checks import Options, is_wanted
from .fake import run_fake
from .groups import within_groups
from .operators import GemmOperators

NAME = "quick_gelu"
SCALE = 1.702


def scaled(x: Any, dtype: torch.dtype) -> Any:
    """An addend of a GEMM in `dtype`, in fp32. A wrong one is left for the GEMM to refuse."""
    return x.float() * SCALE if isinstance(x, Tensor) and x.dtype in (dtype, torch.float32) else x


def check_options(limit: float | None, concat_layout: Sequence[str]) -> None:
    if limit is not None:
        raise ValueError(f"limit is {limit!r}, but {NAME} has no clamp")
    if concat_layout:
        raise ValueError(f"concat_layout names {concat_layout[0]!r}; with {NAME} it takes nothing")


def forward(act: GemmOperators, arguments: Arguments, options: Options) -> Arguments:
    """As `act.call`."""
    if not isinstance(alpha := arguments["alpha"], Tensor):
        arguments["alpha"] = alpha = as_float("alpha", alpha, "a float or a tensor")
    return through_silu(act, arguments, options, ("C", "bias"), {"alpha": alpha * SCALE})


def backward(dact: GemmOperators, arguments: Arguments, options: Options) -> Arguments:
    """As `dact.call`. The two factors cancel in the gradient."""
    return through_silu(dact, arguments, options, ("PreAct",), {})


def through_silu(
    operators: GemmOperators,
    arguments: Arguments,
    options: Options,
    addends: tuple[str, ...],
    scalars: Arguments,
) -> Arguments:
    op, options = operators.op, {**options, "activation": "silu"}
    check_options(options["limit"], options["concat_layout"])
    op.check_types(arguments, options)
    own = {x.name: arguments[x.name] for x in op.outputs}
    if any([x is not None for x in own.values()]):
        if needs_gradient(*[x for x in arguments.values() if isinstance(x, Tensor)]):
            raise ValueError(
                "out= records no gradient, and a tensor requires one: use torch.no_grad()"
            )
        run_fake(op, dict(arguments), options)  # for its checks: a copy would broadcast
    elif autocasting() and (dtype := autocast_dtype(arguments["A"])):
        for name in ("A", "B", *addends):
            arguments[name] = cast(arguments[name], dtype, name in addends)

    dtype = arguments["A"].dtype
    inputs = {**arguments, **scalars, **dict.fromkeys(own)}
    inputs.update({name: scaled(arguments[name], dtype) for name in addends})
    dtypes, wide = {}, dict(options)
    for x in op.outputs:
        option, given = x.dtype_option, own[x.name]
        if x.optional:
            wide[x.store_option] = is_wanted(x, options) or given is not None
        if option is None:
            dtypes[x.name] = torch.float32
            continue
        if options[option] not in (None, dtype, torch.float32):
            raise TypeError(f"{option} is {options[option]!r}; it must be {dtype} or torch.float32")
        dtypes[x.name] = options[option] or arguments[x.dtype_of].dtype
        dtypes[x.name] = dtypes[x.name] if given is None else given.dtype
        wide[option] = dtypes[x.name] if x.name == "dx_out" else torch.float32

    results, offsets = operators.call(inputs, wide), arguments.get("cu_seqlens_m")
    for name, given in own.items():
        if (result := results[name]) is not None and name != "dx_out":
            result = (result / SCALE).to(dtypes[name])
        if given is not None:  # rows in no group are left alone
            result = given.copy_(
                result if offsets is None else within_groups(offsets, result, given)
            )
        arguments[name] = result
    return arguments
