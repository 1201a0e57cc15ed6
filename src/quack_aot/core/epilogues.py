"""Every epilogue. `epilogue.py` explains the record, and docs/extending.md how to add one."""

from collections.abc import Iterator
from dataclasses import replace

from . import activations
from .epilogue import Epilogue, Input, Kind, Output, Value

C = Input(name="C", kind=Kind.TILE, param="c", absent=0.0, fast=False)
BIAS = Input(name="bias", kind=Kind.ROW_VECTOR, param="bias", absent=0.0)
ALPHA = Input(name="alpha", kind=Kind.SCALAR, param="alpha", absent=1.0, on_device=True)
BETA = Input(name="beta", kind=Kind.SCALAR, param="beta", absent=0.0, on_device=True)
OUT = Output(name="out", kind=Kind.TILE, param="out", dtype_option="out_dtype", in_place="C")
PREACT_OUT = replace(OUT, name="preact_out", optional=True, flag="store_preact")
POSTACT_OUT = Output(name="postact_out", kind=Kind.TILE, param="post", dtype_option="postact_dtype")


def linear(acc: Value, C: Value, bias: Value, alpha: Value, beta: Value) -> Iterator[Value]:
    """A C that is scaled by 0 is never read, so it may hold NaN."""
    yield alpha * acc + bias + beta * C.where(beta != 0, 0.0)


LINEAR = Epilogue(
    name=None,
    function=linear,
    inputs=(C, BIAS, ALPHA, BETA),
    outputs=(OUT,),
    sums_output="out",
)
"""That of a plain GEMM. Its kernels have stores of their own, and do not trace its function."""


def act(acc: Value, C: Value, bias: Value, alpha: Value, activation: Value) -> Iterator[Value]:
    preact = alpha * acc + bias + C
    yield preact
    yield activation(preact)


ACT = Epilogue(
    name="act",
    function=act,
    inputs=(C, BIAS, ALPHA),
    outputs=(PREACT_OUT, POSTACT_OUT),
    activations=activations.PLAIN,
    sums_output="postact_out",
)
GATED = replace(
    ACT,
    name="gated",
    inputs=(replace(C, halves="C"), replace(BIAS, halves="bias"), ALPHA),
    outputs=(PREACT_OUT, replace(POSTACT_OUT, width=0.5)),
    activations=activations.GATED,
    gated_weight=True,
    sums_output="preact_out",
)


def dact(acc: Value, PreAct: Value, activation: Value) -> Iterator[Value]:
    """The sums are the gradient of the activation's result."""
    yield from activation.backward(PreAct, acc)


PREACT = Input(name="PreAct", kind=Kind.TILE, param="c")
DX_OUT = replace(OUT, name="dx_out", in_place="PreAct")
DACT = Epilogue(
    name="dact",
    function=dact,
    inputs=(PREACT,),
    outputs=(DX_OUT, replace(POSTACT_OUT, dtype_of="PreAct")),
    layout="nn",
    activations=activations.PLAIN,
    sums_output="postact_out",
)
DGATED = replace(
    DACT,
    name="dgated",
    inputs=(replace(PREACT, width=2),),
    outputs=(replace(DX_OUT, width=2, halves="out"), replace(POSTACT_OUT, dtype_of="PreAct")),
    activations=activations.GATED,
)


def colvec_dact(
    acc: Value, PreAct: Value, colvec_scale: Value, activation: Value
) -> Iterator[Value]:
    """As `dact`, for a result whose rows are scaled. The last tile sums to the scales' gradient."""
    dx, postact = activation.backward(PreAct, acc * colvec_scale)
    yield dx
    yield postact * colvec_scale
    yield postact * acc


COLVEC_SCALE = Input(name="colvec_scale", kind=Kind.COLUMN_VECTOR, param="colvec", absent=1.0)
COLVEC_OUT = Output(
    name="colvec_out", kind=Kind.COLUMN_VECTOR, param="sums", optional=True, flag="colvec_reduce"
)
COLVEC_DACT, COLVEC_DGATED = (
    replace(
        x,
        name=f"colvec_{x.name}",
        function=colvec_dact,
        inputs=(*x.inputs, COLVEC_SCALE),
        outputs=(*x.outputs, COLVEC_OUT),
    )
    for x in (DACT, DGATED)
)


def rms(acc: Value, C: Value, norm_weight: Value) -> Iterator[Value]:
    total = acc + C
    yield total
    yield total * norm_weight
    yield total * total


def inverse_root(mean: Value, eps: Value) -> Value:
    return (mean + eps).rsqrt()


RMS = Epilogue(
    name="rms",
    function=rms,
    inputs=(
        replace(C, fast=True),
        Input(name="norm_weight", kind=Kind.ROW_VECTOR, param="bias", absent=1.0),
        Input(name="eps", kind=Kind.SCALAR, param="eps", absent=1e-6),
    ),
    outputs=(
        replace(OUT, name="premult_out", optional=True, dtype_option=None),
        replace(OUT, param="post"),
        Output(name="rstd_out", kind=Kind.COLUMN_VECTOR, param="rstd", finish=inverse_root),
    ),
    in_groups=False,
    sums_output="premult_out",
)


def norm_act(acc: Value, rstd: Value, C: Value, activation: Value) -> Iterator[Value]:
    preact = (acc + C) * rstd
    yield preact
    yield activation(preact)


RSTD = Input(name="rstd", kind=Kind.COLUMN_VECTOR, param="rstd", absent=1.0)
NORM_ACT = replace(ACT, name="norm_act", function=norm_act, inputs=(RSTD, C), in_groups=False)
NORM_GATED = replace(
    GATED,
    name="norm_gated",
    function=norm_act,
    inputs=(RSTD, replace(C, halves="C")),
    in_groups=False,
)

EPILOGUES: dict[str, Epilogue] = {
    str(x.name): x
    for x in (ACT, GATED, DACT, DGATED, RMS, NORM_ACT, NORM_GATED, COLVEC_DACT, COLVEC_DGATED)
}
"""The fused ones, by name."""
GATHER_ONLY = (COLVEC_DACT, COLVEC_DGATED)
"""Only the gather op has kernels for these. Where none serves, a plain GEMM comes first."""
GATHER_LAYOUTS = {
    **dict.fromkeys((ACT, GATED, *GATHER_ONLY), ("nt", "nn")),
    **dict.fromkeys((DACT, DGATED), ("nt",)),
}
"""The gather op's fused kernels: a layer of experts', and each layout that no other op has."""
