"""The `quack_aot::` operators.

They are registered on a `Library`, as `custom_op` imports dynamo, and `register_fake` reads the
source of its callers. Every schema has its tensors first.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import fake, fused_run, gemm_run
from .encoding import decode_names, decode_request
from .fused_grad import DactFunction, record_act
from .gemm_grad import GemmFunction, ScaledFunction
from .routing import autocast_dtype, cast, direct, needs_gradient, no_autocast
from .side import NO_SIDE, Side

LIBRARY = torch.library.Library("quack_aot", "DEF")
OPERANDS, ADDENDS = ("A", "B", "B_up"), ("C", "bias", "PreAct")
Function = Callable[..., Any]
Runs = tuple[Function, Function]


def declare(schema: str) -> Any:
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.quack_aot, schema.partition("(")[0]).default


def composite(schema: str, function: Function) -> Any:
    """An operator that dynamo does not look into, and that later stages take apart."""
    op = declare(schema)
    LIBRARY.impl(op, function, "CompositeImplicitAutograd")
    return op


def primitive(
    schema: str,
    call: Function,
    runs: Runs,
    record: Function | None = None,
    autocasts: bool = True,
) -> Any:
    """An operator that is `call(run, *arguments)`, where `runs` are the real and the fake `run`.

    `record(forward, *arguments)` adds it to autograd's graph. One that writes to an argument has
    none and, as in torch, is not autocast.
    """
    op = declare(schema)
    names = [x.name for x in op._schema.arguments if "Tensor" in str(x.type)]
    real, count = functools.partial(call, runs[0]), len(names)

    def below_autograd(*arguments: Any) -> Any:
        if direct(*arguments[:count]):
            return real(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def autograd(*arguments: Any) -> Any:
        tensors = arguments[:count]
        if forward_ad._current_level >= 0:
            refuse_tangents(tensors)
        if not needs_gradient(*tensors):
            return below_autograd(*arguments)
        if record is None:
            raise ValueError(
                "out= records no gradient, and a tensor requires one: use torch.no_grad()"
            )
        for name, x in zip(names, tensors, strict=True):
            if name.endswith("_tensor") and needs_gradient(x):
                scale = name.removesuffix("_tensor")
                raise ValueError(f"{scale} requires a gradient, which is not computed: detach it")
        return record(below_autograd, *arguments)

    def autocast(*arguments: Any) -> Any:
        tensors = list(arguments[:count])
        if dtype := autocast_dtype(next(x for x in tensors if x is not None)):
            for i, name in enumerate(names):
                if name in OPERANDS + ADDENDS:
                    tensors[i] = cast(tensors[i], dtype, name in ADDENDS)
        with no_autocast():
            return op(*tensors, *arguments[count:])

    LIBRARY.impl(op, real, "CompositeExplicitAutograd")
    LIBRARY.impl(op, functools.partial(call, runs[1]), "Meta")
    LIBRARY.impl(op, autograd, "Autograd")
    for key in ("AutocastCPU", "AutocastCUDA") if record and autocasts else ():
        LIBRARY.impl(op, autocast, key)
    return op


def refuse_tangents(tensors: tuple[Tensor | None, ...]) -> None:
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("quack_aot's ops have no forward-mode derivative")


def call_gemm(run: Function, *arguments: Any, out: Tensor | None = None) -> Tensor:
    A, B, C, bias, alpha_tensor, beta_tensor, alpha, beta, out_dtype, request = arguments
    alpha = alpha if alpha_tensor is None else alpha_tensor
    beta = beta if beta_tensor is None else beta_tensor
    return run(A, B, out, C, bias, alpha, beta, out_dtype, decode_request(*request))


def call_gemm_out(run: Function, out: Tensor, *arguments: Any) -> None:
    call_gemm(run, *arguments, out=out)


def call_gemm_inplace(run: Function, out: Tensor, A: Tensor, B: Tensor, *others: Any) -> None:
    call_gemm(run, A, B, out, *others, out=out)


def call_fused(backward: bool, run: Function, *arguments: Any) -> tuple[Tensor, Tensor]:
    """A result that is not wanted, or that went to the caller's tensor, is returned empty."""
    out, post, A, B, *middle, activation, limit, concat, out_dtype, post_dtype, request = arguments
    if backward:
        middle = [None, *middle, None, None, 1.0, True]
    B_up, C, bias, alpha_tensor, alpha, store = middle
    alpha = alpha if alpha_tensor is None else alpha_tensor
    options = backward, activation, limit, decode_names(concat), store, out_dtype, post_dtype
    first, second = run(A, B, B_up, C, bias, alpha, out, post, options, decode_request(*request))
    return A.new_empty(0) if first is out else first, A.new_empty(0) if second is post else second


def call_scaled(run: Function, *arguments: Any, out: Tensor | None = None) -> Tensor:
    A, B, scale_a, scale_b, bias, offsets, out_dtype, request = arguments
    side = Side(offsets, None, None, scale_a, scale_b)
    return run(A, B, out, None, bias, 1.0, 0.0, out_dtype, decode_request(*request), side=side)


def call_scaled_out(run: Function, out: Tensor, *arguments: Any) -> None:
    call_scaled(run, *arguments, out=out)


def dense(schema: str, call: Function, runs: Runs, record: Function | None = None) -> Any:
    """A `primitive` whose `record` takes a side after `forward`."""
    return primitive(schema, call, runs, record and (lambda f, *x: record(f, NO_SIDE, *x)))


def grouped(schema: str, call: Function, runs: Runs, record: Function | None = None) -> Any:
    """As `dense`, with `grouped_` before its name and the groups before its arguments."""

    def call_grouped(run: Function, *arguments: Any) -> Any:
        return call(functools.partial(run, side=Side(*arguments[:3])), *arguments[3:])

    def record_grouped(forward: Function, *arguments: Any) -> Any:
        assert record is not None
        grouping = arguments[:3]
        return record(functools.partial(forward, *grouping), Side(*grouping), *arguments[3:])

    first = "(Tensor? cu_seqlens_m, Tensor? cu_seqlens_k, Tensor? A_idx, "
    schema = f"grouped_{schema.replace('(', first, 1)}"
    return primitive(schema, call_grouped, runs, record and record_grouped)


def fused_pair(make: Function, name: str, inputs: str, first: str, record: Function) -> Any:
    """The operator that allocates both results, and the one that takes either from its caller."""
    call_out = functools.partial(call_fused, name == "gemm_dact")
    runs = fused_run.run, fake.fused
    rest = (
        f"Tensor A, Tensor B, {inputs}, str? activation, float? limit, str concat_layout, "
        "ScalarType? out_dtype, ScalarType? postact_dtype, int[] request) -> (Tensor, Tensor)"
    )
    outputs = f"Tensor(a!)? {first}, Tensor(b!)? postact_out"
    return (
        make(f"{name}({rest}", lambda run, *x: call_out(run, None, None, *x), runs, record),
        make(f"{name}_out({outputs}, {rest}", call_out, runs),
    )


class Gemms(NamedTuple):
    gemm: Any
    gemm_out: Any
    gemm_add_inplace: Any
    gemm_act: Any
    gemm_act_out: Any
    gemm_dact: Any
    gemm_dact_out: Any


def gemms(make: Function) -> Gemms:
    operands, out = "Tensor A, Tensor B", "Tensor(a!) out"
    terms = (
        "Tensor? bias, Tensor? alpha_tensor, Tensor? beta_tensor, float alpha, float beta, "
        "ScalarType? out_dtype, int[] request"
    )
    act = (
        "Tensor? B_up, Tensor? C, Tensor? bias, Tensor? alpha_tensor, float alpha, "
        "bool store_preact"
    )
    return Gemms(
        make(
            f"gemm({operands}, Tensor? C, {terms}) -> Tensor", call_gemm, RUNS, GemmFunction.apply
        ),
        make(f"gemm_out({out}, {operands}, Tensor? C, {terms}) -> ()", call_gemm_out, RUNS),
        make(f"gemm_add_inplace({out}, {operands}, {terms}) -> ()", call_gemm_inplace, RUNS),
        *fused_pair(make, "gemm_act", act, "preact_out", record_act),
        *fused_pair(make, "gemm_dact", "Tensor PreAct", "dx_out", DactFunction.apply),
    )


RUNS = gemm_run.run, fake.gemm
DENSE, GROUPED = gemms(dense), gemms(grouped)
SCALED = (
    "Tensor A, Tensor B, Tensor scale_a, Tensor scale_b, Tensor? bias, Tensor? cu_seqlens_m, "
    "ScalarType? out_dtype, int[] request"
)
gemm_scaled = primitive(
    f"gemm_scaled({SCALED}) -> Tensor", call_scaled, RUNS, ScaledFunction.apply, autocasts=False
)
gemm_scaled_out = primitive(
    f"gemm_scaled_out(Tensor(a!) out, {SCALED}) -> ()", call_scaled_out, RUNS
)
