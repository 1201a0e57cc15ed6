"""The GEMM ops. A call is checked and planned once; a repeat looks its plan up and launches it."""

import functools
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._launcher import launch
from ..core.config import GemmConfig, SplitKMode
from ..core.errors import DriverError, UnsupportedDeviceError
from ..core.settings import print_autotuning
from ..runtime import driver, tensors
from ..runtime.device import get_device
from ..runtime.tensors import Layout, describe
from .gemm_call import Request, check_request, check_tensors, normalise
from .gemm_grad import GemmFunction
from .gemm_plan import plan_gemm
from .overlap import overlap, span_bytes

MAX_PLANS = 4096
EXTRAS = ("out", "C", "bias", "alpha", "beta")
Scale = float | Tensor


def gemm(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Scale = 1.0,
    out_dtype: torch.dtype | None = None,
    *,
    dynamic_scheduler: bool = False,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    **others: Any,
) -> Tensor:
    """alpha * A @ B + bias, accumulated in fp32.

    Args:
        A: (M, K) or (L, M, K), bf16 or fp16, with any strides.
        B: (K, N) or (L, K, N), in A's dtype. A 2-D operand is shared by the batch.
        out: Where to put the result. It must not overlap an input.
        bias: (N,) or (L, N), in A's dtype or fp32.
        alpha: A float, or an fp32 tensor of one element on the same device.
        out_dtype: A's dtype, which is the default, or fp32.
        dynamic_scheduler: Let a persistent kernel's blocks draw tiles from a counter, which is
            faster while another stream holds some of the SMs.
        split_k: Cut K into this many parts. None lets the table choose.
        split_k_mode: How parts are summed when they do not fit one cluster.
        config: Force a baked kernel.
    """
    if others:
        refuse(others)
    request = config, split_k, split_k_mode, dynamic_scheduler
    return run(A, B, out, None, bias, alpha, 0.0, out_dtype, request)


gemm_tuned = gemm


def gemm_add(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Scale = 1.0,
    beta: Scale = 1.0,
    out_dtype: torch.dtype | None = None,
    *,
    dynamic_scheduler: bool = False,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    **others: Any,
) -> Tensor:
    """alpha * A @ B + bias + beta * C; see `gemm`.

    C has the result's shape, in A's dtype or fp32. It may be `out` itself. With a beta of 0 it is
    not read.
    """
    if others:
        refuse(others)
    request = config, split_k, split_k_mode, dynamic_scheduler
    return run(A, B, out, C, bias, alpha, beta, out_dtype, request)


def gemm_add_inplace(
    A: Tensor,
    B: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    alpha: Scale = 1.0,
    beta: Scale = 1.0,
    **options: Any,
) -> Tensor:
    """out = alpha * A @ B + bias + beta * out. It takes the keyword options of `gemm`."""
    if out is None:
        raise TypeError("out must be a tensor, got None")
    return gemm_add(A, B, out, out, bias, alpha, beta, **options)


def refuse(others: dict[str, Any]) -> None:
    """Accept QuACK's arguments that change nothing here, and refuse any other by name."""
    for name, value in others.items():
        unused = value is None and name in (
            "cu_seqlens_m",
            "cu_seqlens_k",
            "A_idx",
            "concat_layout",
        )
        if name != "tuned" and not unused:
            raise TypeError(f"quack_aot's GEMMs do not support the argument {name!r}")


class Prepared(NamedTuple):
    """What a repeated call needs. For tensors that are not on a GPU, `steps` is None."""

    steps: bytes | None
    stream: Callable[[], int]
    new_out: Callable[[], Tensor]
    new_scratch: Callable[[], Tensor] | None
    result: Layout
    spans: list[tuple[str, Layout, int]]
    """With `out=`: the name, layout and extent in bytes of `out`, then of each input."""


def run(
    A: Tensor,
    B: Tensor,
    out: Tensor | None,
    C: Tensor | None,
    bias: Tensor | None,
    alpha: Scale,
    beta: Scale,
    out_dtype: torch.dtype | None,
    request: tuple[Any, ...],
) -> Tensor:
    simple = out is None and C is None and bias is None and type(alpha) is type(beta) is float
    try:
        extras = None
        wants_grad = A.requires_grad or B.requires_grad
        if not simple:
            alpha = float(alpha) if type(alpha) is not float and isinstance(alpha, Real) else alpha
            beta = float(beta) if type(beta) is not float and isinstance(beta, Real) else beta
            if alpha is None or beta is None:  # below, None would pass for a float
                check_types(alpha=alpha, beta=beta)
            given = [out, C, bias, *[None if type(x) is float else x for x in (alpha, beta)]]
            extras = tuple([None if x is None else describe(x) for x in given])  # type: ignore[arg-type]
            wants_grad = wants_grad or any([x is not None and x.requires_grad for x in given])  # type: ignore[union-attr]
        prepared = prepare(describe(A), describe(B), extras, out_dtype, request)
    except (AttributeError, RuntimeError, TypeError):
        check_types(A=A, B=B, out=out, C=C, bias=bias, alpha=alpha, beta=beta)
        check_request(Request(*request))
        raise
    if wants_grad and torch.is_grad_enabled():
        return differentiable(A, B, out, C, bias, alpha, beta, out_dtype, request)

    steps, stream, new_out, new_scratch, result, spans = prepared
    if out is not None:
        check_aliasing(
            spans, {"A": A, "B": B, "out": out, "C": C, "bias": bias, "alpha": alpha, "beta": beta}
        )
    if steps is None:
        value = reference(A, B, C, bias, alpha, beta)
        return value.to(result.dtype).contiguous() if out is None else out.copy_(value)
    if out is None:
        out = new_out()
    else:
        torch.autograd.graph.increment_version(out)
    scratch = new_scratch() if new_scratch else None
    status = launch(
        steps,
        stream(),
        A.data_ptr(),
        B.data_ptr(),
        out.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
        0 if C is None else C.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        alpha if type(alpha) is float else alpha.data_ptr(),  # type: ignore[union-attr]
        beta if type(beta) is float else beta.data_ptr(),  # type: ignore[union-attr]
    )
    if status:
        raise DriverError(f"a GEMM's launch failed: {driver.open_driver().describe(status)}")
    return out


@functools.lru_cache(maxsize=MAX_PLANS)
def prepare(
    a: tuple[Any, ...],
    b: tuple[Any, ...],
    extras: tuple[Any, ...] | None,
    out_dtype: torch.dtype | None,
    options: tuple[Any, ...],
) -> Prepared:
    layouts = {"A": Layout(*a), "B": Layout(*b)}
    if extras:
        layouts.update({name: Layout(*x) for name, x in zip(EXTRAS, extras, strict=True) if x})
    request = Request(*options)
    check_request(request)
    result = check_tensors(layouts, out_dtype)
    spans = []
    if "out" in layouts:
        spans = [(name, x, span_bytes(x)) for name, x in ({"out": result} | layouts).items()]
    place = result.device
    if place.type in ("cpu", "meta"):
        return Prepared(None, int, Tensor, None, result, spans)
    if place.type != "cuda":
        raise UnsupportedDeviceError(f"A is on {place}; quack_aot runs on CUDA GPUs and the CPU")

    device = get_device(place.index)
    plan = plan_gemm(device.dispatcher, normalise(layouts, result, request.config), request)
    if plan.choice and print_autotuning():
        print(
            f"quack_aot: {plan.problem}: {plan.choice.config} ({plan.choice.reason})",
            file=sys.stderr,
        )
    new_out = tensors.allocator(result.shape, result.strides, result.dtype, place)
    new_scratch = None
    if plan.scratch_bytes:
        new_scratch = tensors.allocator((plan.scratch_bytes,), (1,), torch.uint8, place)
    steps, stream = device.bind(plan.launches), tensors.stream_getter(place)
    return Prepared(steps, stream, new_out, new_scratch, result, spans)


def reference(
    A: Tensor, B: Tensor, C: Tensor | None, bias: Tensor | None, alpha: Scale, beta: Scale
) -> Tensor:
    """The GEMM's definition, in fp32. It is what CPU tensors run."""
    alpha, beta = (x.reshape(()) if isinstance(x, Tensor) else x for x in (alpha, beta))
    with torch.autocast("cpu", enabled=False):
        value = alpha * (A.float() @ B.float())
    if bias is not None:
        value = value + bias.float().unsqueeze(-2)
    if C is not None:
        used = torch.as_tensor(beta != 0, device=C.device)
        value = value + beta * torch.where(used, C.float(), 0.0)
    return value


def check_types(**arguments: Any) -> None:
    for name, x in arguments.items():
        scale = name in ("alpha", "beta")
        if (x is None and not scale and name not in ("A", "B")) or (scale and type(x) is float):
            continue
        if not isinstance(x, Tensor):
            wanted = "a float or a tensor" if scale else "a tensor"
            raise TypeError(f"{name} must be {wanted}, got {type(x).__name__}") from None
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} is not a dense tensor: its layout is {x.layout}") from None


def check_aliasing(spans: list[tuple[str, Layout, int]], arguments: dict[str, Any]) -> None:
    (_, out, size), start = spans[0], arguments["out"].data_ptr()
    for name, x, extent in spans[1:]:
        first = arguments[name].data_ptr()
        if not (start and start < first + extent and first < start + size):
            continue
        in_place = name == "C" and first == start and same_elements(x, out)
        if not in_place and overlap(out, start, x, first):
            raise ValueError(f"out overlaps {name} in memory")


def same_elements(x: Layout, y: Layout) -> bool:
    strides = zip(x.shape, x.strides, y.strides, strict=True)
    return x.dtype == y.dtype and all(size == 1 or p == q for size, p, q in strides)


def differentiable(
    A: Tensor,
    B: Tensor,
    out: Tensor | None,
    C: Tensor | None,
    bias: Tensor | None,
    alpha: Scale,
    beta: Scale,
    out_dtype: torch.dtype | None,
    request: tuple[Any, ...],
) -> Tensor:
    if out is not None:
        raise ValueError("out= records no gradient, and a tensor requires one: use torch.no_grad()")
    for name, x in (("alpha", alpha), ("beta", beta)):
        if isinstance(x, Tensor) and x.requires_grad:
            raise ValueError(f"{name} requires a gradient, which is not computed: detach it")

    def forward(A: Tensor, B: Tensor, C: Tensor | None, bias: Tensor | None) -> Tensor:
        return run(A, B, None, C, bias, alpha, beta, out_dtype, request)

    return GemmFunction.apply(forward, gemm, (alpha, beta), A, B, C, bias)
