"""Checking a fused GEMM's arguments, and putting them in the form that the planner takes."""

import math
from numbers import Real
from typing import NamedTuple

import torch

from ..core.activations import GATED, PLAIN, takes_limit
from ..runtime.tensors import Layout
from . import gemm_call as gemm
from . import side_call
from .gemm_call import ABSENT, Call, Fused, Matrix, matrix


class Fusion(NamedTuple):
    """The arguments of `gemm_act` or `gemm_dact` that are no tensors."""

    backward: bool
    activation: str | None
    limit: float | None = None
    concat_layout: tuple[str, ...] = ()
    store_preact: bool = True
    out_dtype: torch.dtype | None = None
    postact_dtype: torch.dtype | None = None

    @property
    def epilogue(self) -> str:
        return ("d" if self.backward else "") + ("gated" if self.activation in GATED else "act")

    @property
    def names(self) -> tuple[str, str]:
        """What the caller calls the input that has M rows, and the first output."""
        return ("PreAct", "dx_out") if self.backward else ("C", "preact_out")


CONCATENABLE = {"gated": ("B", "bias", "C"), "dgated": ("out",)}


def check_fusion(fusion: Fusion) -> None:
    activation, limit = fusion.activation, fusion.limit
    if activation not in (*PLAIN, *GATED):
        known = ", ".join(map(str, (*PLAIN, *GATED)))
        raise ValueError(f"activation is {activation!r}; it must be one of {known}")
    if limit is not None and not takes_limit(activation):
        raise ValueError(f"limit is {limit!r}, but {activation} has no clamp")
    if limit is not None and not (isinstance(limit, Real) and float(limit) > 0):
        raise ValueError(f"limit must be a positive number or None, got {limit!r}")
    allowed = CONCATENABLE.get(fusion.epilogue, ())
    for name in fusion.concat_layout:
        if name not in allowed:
            takes = ", ".join(allowed) or "nothing"
            raise ValueError(f"concat_layout names {name!r}; with {activation} it takes {takes}")


def result_shapes(
    product: tuple[int, ...], fusion: Fusion, has_up: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the pre-activation and the post-activation, from that of A @ B."""
    *rows, n = product
    if has_up and (fusion.epilogue != "gated" or "B" in fusion.concat_layout):
        raise ValueError("B_up needs a gated activation, and a B that is the gate's weight alone")
    if fusion.epilogue == "dgated" or has_up:
        return (*rows, 2 * n), product
    if fusion.epilogue != "gated":
        return product, product
    if n % 2:
        raise ValueError(f"B has {n} columns; {fusion.activation} needs an even number")
    return product, (*rows, n // 2)


def check_tensors(tensors: dict[str, Layout], fusion: Fusion) -> tuple[Layout | None, Layout]:
    """Raise for a wrong call. Returns the layouts of both outputs; the first may not be wanted."""
    a, b, (source, first) = tensors["A"], tensors["B"], fusion.names
    pre, post = result_shapes(gemm.result_shape(tensors), fusion, "B_up" in tensors)
    if pre[-1] > gemm.MAX_SIZE:
        raise ValueError(f"gate and up have {pre[-1]} columns; no size may exceed {gemm.MAX_SIZE}")
    gemm.check_inputs(tensors, pre)
    for name, shape in (("B_up", b.shape), (source, pre), (first, pre), ("postact_out", post)):
        if name in tensors and (found := tensors[name].shape) != shape:
            raise ValueError(f"{name} has shape {tuple(found)}; it must be {tuple(shape)}")
    out = gemm.output_layout(first, tensors.get(first), pre, "out_dtype", fusion.out_dtype, a)
    given, dtype = tensors.get("postact_out"), fusion.postact_dtype
    if fusion.backward and not given:
        dtype = dtype or tensors[source].dtype
    result = gemm.output_layout("postact_out", given, post, "postact_dtype", dtype, a)
    return out if fusion.store_preact or first in tensors else None, result


def normalise(tensors: dict[str, Layout], fusion: Fusion, out: Layout | None, post: Layout) -> Call:
    """The call that `check_tensors` passed."""
    (batch, m, n), concat = (1, *post.shape)[-3:], fusion.concat_layout
    a, b, up = matrix(gemm.A, tensors["A"]), matrix(gemm.B, tensors["B"]).transposed(), ABSENT
    if "B_up" in tensors:
        up = matrix(gemm.B_UP, tensors["B_up"]).transposed()
    elif fusion.epilogue == "gated":
        b, up = gate_and_up(b, n, "B" in concat)
    c, bias = matrix(gemm.C, tensors.get(fusion.names[0])), gemm.bias_matrix(tensors.get("bias"))
    tall = [a, matrix(gemm.OUT, out), c, matrix(gemm.POST, post)]
    results = {"out": (fusion.names[1], out), "post": ("postact_out", post)}
    groups = side_call.groups_of(
        tensors, **{x: y for x, (name, y) in results.items() if name not in tensors}
    )
    if groups:
        batch = side_call.count_groups(tensors)
    elif batch > 1 and not (b.batch or up.batch or bias.batch):
        batch, m, tall = gemm.stack_rows(batch, m, tall)
    halves = tuple(name.lower() for name in concat if name != "B")
    fused = Fused(fusion.epilogue, fusion.activation, fusion.limit or math.inf, tall[3], up, halves)
    sizes = m, 2 * n if up.address else n, tensors["B"].shape[-2], batch
    dtype = gemm.DTYPE_NAMES[tensors["A"].dtype]
    matrices = tall[0], b, tall[1], tall[2], bias
    return Call(*sizes, dtype, *matrices, "alpha" in tensors, False, fused, groups)


def gate_and_up(b: Matrix, rows: int, concatenated: bool) -> tuple[Matrix, Matrix]:
    """One weight as two, of `rows` rows each."""
    offset, pitch = (rows * b.row, b.row) if concatenated else (b.row, 2 * b.row)
    gate = b._replace(row=pitch if rows > 1 else 0)
    return gate, gate._replace(address=b.address + offset, aligned=b.aligned and offset % 16 == 0)
