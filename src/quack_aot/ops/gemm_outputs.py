"""The parameters of a GEMM's epilogue: `OUTPUT` and `FUSED` in `generator/spaces/signatures.py`."""

from typing import Any

from ..core.pack import Kernel
from ..core.problem import BY_HALF, BY_ROW
from ..runtime.plan import float_bits
from .gemm_call import ABSENT, ALPHA, BETA, Call, Matrix
from .gemm_operands import MAX_TMA_STRIDE

ONE = float_bits(1.0)
RAW = -1
"""In place of an activation's number: the post-activation is the sum itself."""


def is_wide(x: Matrix, n: int) -> bool:
    """Whether its rows are contiguous, and whole, aligned 16-byte units."""
    size, strides = 4 if x.fp32 else 2, x.row | x.batch
    whole_units = (size * n | strides) % 16 == 0
    return x.aligned and x.col == size and whole_units and strides < MAX_TMA_STRIDE


def output_values(call: Call) -> dict[str, Any]:
    out, c, bias = call.out, call.c, call.bias
    values = {
        "m": call.m,
        "n": call.n,
        "out": out.address,
        "out_row": out.row,
        "out_col": out.col,
        "out_batch": out.batch,
        "out_fp32": out.fp32,
        "out_wide": is_wide(out, call.n) and (not c.address or is_wide(c, call.n)),
        "c": c.address,
        "c_row": c.row,
        "c_col": c.col,
        "c_batch": c.batch,
        "c_fp32": c.fp32,
        "bias": bias.address,
        "bias_col": bias.col,
        "bias_batch": bias.batch,
        "bias_fp32": bias.fp32,
        "alpha": ONE if call.unit_alpha else 0 if call.alpha_on_device else ALPHA,
        "alpha_at": ALPHA if call.alpha_on_device else 0,
        "beta": BETA if c.address and not call.beta_on_device else 0,
        "beta_at": BETA if c.address and call.beta_on_device else 0,
    }
    return values | fused_values(call) if call.fused else values


def fused_values(call: Call) -> dict[str, Any]:
    """All but the activation's number, which is the kernel's own."""
    assert call.fused is not None
    epilogue, _, limit, post, _, halves = call.fused
    pre_cols = 2 * call.n if epilogue == "dgated" else call.n
    post_cols = call.n // 2 if epilogue == "gated" else call.n
    values = {"limit": float_bits(limit), "activation": RAW}
    packed = post.address and bool(call.c.address) == epilogue.startswith("d")
    for name, x in (("out", call.out), ("c", call.c), ("bias", call.bias), ("post", post)):
        cols = post_cols if name == "post" else pre_cols
        if name in halves:
            col, pair, reach = x.col * (cols // 2), x.col, BY_HALF * is_wide(x, cols // 2)
        else:
            # A thread's columns must all be in range, or none.
            col, pair, reach = x.col, 2 * x.col, BY_ROW * (is_wide(x, cols) and call.n % 4 == 0)
        wide = reach == BY_ROW or (reach == BY_HALF and name == "out")
        packed = packed and (not x.address or (wide and not x.fp32 and x.row < 2**31))
        fields = {"row": x.row, "col": col, "pair": pair, "batch": x.batch, "fp32": x.fp32}
        values |= {name: x.address, f"{name}_wide": reach}
        values |= {f"{name}_{field}": value for field, value in fields.items()}
    return values | {"packed": bool(packed)}


def with_activation(values: dict[str, Any], call: Call, kernel: Kernel) -> dict[str, Any]:
    if call.fused is None:
        return values
    return values | {"activation": kernel.facts["activations"].index(call.fused.activation)}


def has_plain_store(call: Call, values: dict[str, Any]) -> bool:
    if call.fused:
        alone = not (call.out.address or call.c.address)
        return alone and values["post_wide"] == BY_ROW and not call.fused.post.fp32
    return values["out_wide"] and not (call.out.fp32 or call.c.address)


def raw_values(call: Call, sums: Matrix) -> dict[str, Any]:
    """For a launch that only stores its sums, in whichever output is as wide as they are."""
    out, fused = sums, call.fused
    if fused and fused.epilogue == "gated":
        fused = fused._replace(post=ABSENT, halves=())
    elif fused:
        out, fused = ABSENT, fused._replace(post=sums, halves=())
    return output_values(Call(*call[:7], out, fused=fused, unit_alpha=True))
