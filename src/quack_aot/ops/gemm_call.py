"""Checking a GEMM's arguments, and putting them in the one form that the planner takes."""

from typing import Any, NamedTuple

import torch

from ..core.config import GemmConfig, SplitKMode
from ..runtime.plan import slot
from ..runtime.tensors import Layout
from . import side_call
from .overlap import overlaps_itself
from .side_call import INDEXES, Groups, Scales

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
MODES = tuple(SplitKMode)
MAX_SIZE = 2**31 - 2**12
"""TMA's coordinates are 32-bit, and a tile may reach past the edge."""

# The launcher's arguments, in the order in which a call passes them.
A, B, OUT, SCRATCH, C, BIAS, ALPHA, BETA, POST, B_UP = (slot(i + 1) for i in range(10))


class Matrix(NamedTuple):
    """A batch of matrices. Strides are in bytes; that of a dimension of one element is 0."""

    address: int
    batch: int
    row: int
    col: int
    fp32: bool = False
    aligned: bool = True

    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.batch, self.col, self.row, self.fp32, self.aligned)


ABSENT = Matrix(0, 0, 0, 0)


class Request(NamedTuple):
    """The caller's say in how a GEMM runs."""

    config: GemmConfig | None = None
    split_k: int | None = None
    split_k_mode: SplitKMode = SplitKMode.SERIAL
    dynamic_scheduler: bool = False
    invariant: bool = False


class Fused(NamedTuple):
    """What a fused epilogue adds to a `Call`, whose `c` is the pre-activation when backward."""

    epilogue: str
    activation: str | None
    limit: float
    post: Matrix
    b_up: Matrix = ABSENT
    """With it, `Call.b` is the gate's weight, and each has half of N."""
    halves: tuple[str, ...] = ()
    """Which of `out`, `c` and `bias` hold [gate; up], not interleaved columns."""


class Call(NamedTuple):
    """out = alpha * a @ b.T + bias + beta * c. Both operands have K as their columns."""

    m: int
    n: int
    k: int
    batch: int
    dtype: str
    a: Matrix
    b: Matrix
    out: Matrix
    c: Matrix = ABSENT
    bias: Matrix = ABSENT
    alpha_on_device: bool = False
    beta_on_device: bool = False
    fused: Fused | None = None
    groups: Groups | None = None
    scales: Scales | None = None
    unit_alpha: bool = False
    """It only stores its sums, and leaves the caller's alpha to a later launch."""

    @property
    def cut(self) -> str | None:
        return self.groups.cut if self.groups else None


def check_types(**arguments: Any) -> None:
    for name, x in arguments.items():
        scale = name in ("alpha", "beta")
        if (x is None and not scale and name not in ("A", "B", "PreAct")) or (
            scale and type(x) is float
        ):
            continue
        if not isinstance(x, torch.Tensor):
            wanted = "a float or a tensor" if scale else "a tensor"
            raise TypeError(f"{name} must be {wanted}, got {type(x).__name__}") from None
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} is not a dense tensor: its layout is {x.layout}") from None


def check_tensor_types(required: dict[str, Any], **optional: Any) -> None:
    for name, x in required.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}") from None
    check_types(**required, **optional)


def check_request(request: Request) -> None:
    config, split_k, mode, _, invariant = request
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config must be a GemmConfig, got {config!r}")
    if split_k is not None and not (type(split_k) is int and 0 < split_k < 2**31):
        raise ValueError(f"split_k must be a positive int or None, got {split_k!r}")
    if mode not in MODES:
        raise ValueError(f"split_k_mode must be a SplitKMode, got {mode!r}")
    if invariant and (split_k or 1) > 1:
        raise ValueError(f"split_k is {split_k}, but K is not split inside batch_invariant()")


def check_tensors(tensors: dict[str, Layout], out_dtype: torch.dtype | None) -> Layout:
    """Raise for a wrong call. Returns the output's layout: the given one, or one to allocate."""
    shape = result_shape(tensors)
    if "scale_a" in tensors:
        side_call.scales_of(tensors)
        dtype = narrow_dtype(tensors, out_dtype)
        tensors = tensors | {name: tensors[name]._replace(dtype=dtype) for name in "AB"}
    a, out = tensors["A"], tensors.get("out")
    check_inputs(tensors, shape)
    for name, x in (("C", tensors.get("C")), ("out", out)):
        if x and x.shape != shape:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but A @ B has {shape}")
    return output_layout("out", out, shape, "out_dtype", out_dtype, a)


def narrow_dtype(tensors: dict[str, Layout], out_dtype: torch.dtype | None) -> torch.dtype:
    """The 16-bit type of a call. FP8 operands leave it to the output, and then to the bias."""
    if tensors["A"].dtype in DTYPE_NAMES:
        return tensors["A"].dtype
    if out_dtype not in (None, torch.float32, *DTYPE_NAMES):
        allowed = "torch.bfloat16, torch.float16 or torch.float32"
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be {allowed}")
    out, bias = (tensors[x].dtype if x in tensors else None for x in ("out", "bias"))
    wanted = out or out_dtype or torch.bfloat16
    return next(x for x in (wanted, bias, torch.bfloat16) if x in DTYPE_NAMES)


def check_inputs(tensors: dict[str, Layout], shape: tuple[int, ...]) -> None:
    """Every tensor's type and device, and the bias and scales of a product of this shape."""
    a = tensors["A"]
    if a.dtype not in DTYPE_NAMES:
        hint = ". FP8 goes to gemm_scaled" * (a.dtype in side_call.FP8_NAMES)
        raise TypeError(f"A has dtype {a.dtype}; it must be torch.bfloat16 or torch.float16{hint}")
    batch = (side_call.count_groups(tensors),) if "cu_seqlens_m" in tensors else shape[:-2]
    for name, x in tensors.items():
        if x.dtype != a.dtype and name in ("B", "B_up"):
            raise TypeError(f"{name} has dtype {x.dtype}, but A has {a.dtype}")
        check_storage(name, x, a)
        if name == "bias" and x.shape not in (shape[-1:], (*batch, shape[-1])):
            batched = f" or {(*batch, shape[-1])}" if batch else ""
            raise ValueError(f"bias has shape {tuple(x.shape)}; it must be {shape[-1:]}{batched}")
        if name in ("alpha", "beta") and (x.dtype != torch.float32 or set(x.shape) - {1}):
            raise TypeError(
                f"{name} is a {x.dtype} tensor of shape {tuple(x.shape)}; "
                "it must be a float, or a torch.float32 tensor of one element"
            )


def output_layout(
    name: str,
    out: Layout | None,
    shape: tuple[int, ...],
    option: str,
    out_dtype: torch.dtype | None,
    a: Layout,
) -> Layout:
    """The given output, or one to allocate. `name` and `option` are the arguments' names."""
    if out_dtype not in (None, a.dtype, torch.float32):
        raise TypeError(f"{option} is {out_dtype!r}; it must be {a.dtype} or torch.float32")
    if out is None:
        row = shape[-1] or 1
        strides = ((shape[-2] or 1) * row, row, 1)[-len(shape) :]
        return Layout(torch.Tensor, shape, strides, out_dtype or a.dtype, a.device, 0, False)
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"{name} has dtype {out.dtype}, but {option} is {out_dtype}")
    if overlaps_itself(out):
        raise ValueError(f"{name} overlaps itself: shape {shape}, strides {out.strides}")
    return out


def check_storage(name: str, x: Layout, a: Layout) -> None:
    if x.kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
        raise TypeError(f"{name} is a {x.kind.__name__}; only plain, dense tensors are supported")
    if x.device != a.device:
        raise ValueError(f"{name} is on {x.device}, but A is on {a.device}")
    if x.dtype != a.dtype and x.dtype != torch.float32 and name not in INDEXES:
        allowed = "torch.float32" if name in ("alpha", "beta") else f"{a.dtype} or torch.float32"
        raise TypeError(f"{name} has dtype {x.dtype}; it must be {allowed}")
    if x.negated:
        raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")


def result_shape(tensors: dict[str, Layout]) -> tuple[int, ...]:
    """Of A @ B."""
    a, b = tensors["A"].shape, tensors["B"].shape
    gathered = side_call.gathered_shapes(tensors) if side_call.has_groups(tensors) else (a, b)
    for name, shape in (("A", a), ("B", b), ("A", gathered[0])):
        if len(shape) not in (2, 3):
            raise ValueError(f"{name} has shape {tuple(shape)}; it must have 2 or 3 dimensions")
        if max(shape) > MAX_SIZE:
            raise ValueError(f"{name} has shape {tuple(shape)}; no size may exceed {MAX_SIZE}")
    if (k := gathered[0][-1]) != b[-2]:
        raise ValueError(f"A has shape {tuple(a)} and B {tuple(b)}: K is {k} and {b[-2]}")
    a, b = gathered
    if len(a) == len(b) == 2:
        return a[0], b[1]
    if len(a) == len(b) and a[0] != b[0]:
        raise ValueError(f"A has shape {tuple(a)} and B {tuple(b)}: their batches differ")
    return a[0] if len(a) == 3 else b[0], a[-2], b[-1]


def matrix(address: int, x: Layout | None) -> Matrix:
    if x is None:
        return ABSENT
    size, shape, strides = x.dtype.itemsize, x.shape, x.strides
    return Matrix(
        address,
        size * strides[0] if len(shape) == 3 and shape[0] > 1 else 0,
        size * strides[-2] if len(shape) > 1 and shape[-2] > 1 else 0,
        size * strides[-1] if shape[-1] > 1 else 0,
        size == 4,
        not x.misalignment,
    )


def bias_matrix(x: Layout | None) -> Matrix:
    bias = matrix(BIAS, x)
    return bias._replace(batch=bias.row, row=0) if bias.row else bias


def stack_rows(batch: int, m: int, tall: list[Matrix]) -> tuple[int, int, list[Matrix]]:
    """A batch that shares B as one matrix, if its strides allow, so that B is read once.

    `tall` is A, then all else that has M rows.
    """
    even = m == 1 or all(x.batch == m * x.row for x in tall)
    if even and tall[0].batch and m * batch <= MAX_SIZE:
        return 1, m * batch, [x._replace(batch=0, row=x.batch // m) for x in tall]
    return batch, m, tall


def normalise(tensors: dict[str, Layout], result: Layout, forced: GemmConfig | None = None) -> Call:
    """The call that `check_tensors` passed, in the cheapest equivalent form."""
    batch, m, n = (1, *result.shape)[-3:]
    a, b = matrix(A, tensors["A"]), matrix(B, tensors["B"]).transposed()
    out, c, bias = (
        matrix(OUT, result),
        matrix(C, tensors.get("C")),
        bias_matrix(tensors.get("bias")),
    )
    k, on_device = tensors["B"].shape[-2], ("alpha" in tensors, "beta" in tensors)
    if not side_call.SLOTS.keys().isdisjoint(tensors):
        groups = side_call.groups_of(tensors, out=None if "out" in tensors else result)
        sizes = m, n, k, side_call.count_groups(tensors) if groups else batch
        dtype, scales = (
            DTYPE_NAMES[narrow_dtype(tensors, result.dtype)],
            side_call.scales_of(tensors),
        )
        return Call(*sizes, dtype, a, b, out, c, bias, *on_device, None, groups, scales)
    if batch > 1 and not (b.batch or bias.batch):
        batch, m, (a, out, c) = stack_rows(batch, m, [a, out, c])
    # A column-major output is the row-major output of the transposed product. That has another
    # layout, for which a caller's config may not be baked.
    if out.row == result.dtype.itemsize and out.col and not (bias.address or forced):
        m, n, a, b, out, c = n, m, b, a, out.transposed(), c.transposed()
    return Call(m, n, k, batch, DTYPE_NAMES[tensors["A"].dtype], a, b, out, c, bias, *on_device)
