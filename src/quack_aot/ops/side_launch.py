"""The parameters `GROUPS` and `SCALES` of `generator/spaces/signatures.py`."""

from typing import Any

from ..core.dispatch import Choice
from ..core.problem import FP8_PAIRS, SCALE_BLOCK
from ..core.rounding import ceil_div
from ..runtime.plan import tensor_map
from .gemm_call import Call
from .gemm_operands import Operand


def group_values(choice: Choice, call: Call, a: Operand, b: Operand, loads: dict[str, Any]) -> Any:
    """`loads` has the operands' maps as a plain GEMM takes them."""
    groups = call.groups
    assert groups is not None
    values: dict[str, Any] = {
        "group_count": call.batch,
        "total": call.m if groups.cut == "m" else call.k,
        "source": a.address,
        "source_row": a.pitch_bytes,
        "source_rows": groups.source_rows,
        "source_cols": a.inner,
    }
    for name, (address, step_bytes, wide) in (
        ("offsets", groups.offsets),
        ("index", groups.gather),
    ):
        values |= {name: address, f"{name}_step": step_bytes, f"{name}_wide": wide}
    values |= {f"{name}_blank": 0 for name in ("out", "post")}
    values |= {f"{name}_blank": row_bytes for name, row_bytes in groups.blanks}
    for name, x in (("a", a), ("b", b)) if groups.cut == "k" else ():
        box, strides = choice.kernel.facts[f"{name}_box"], (x.pitch_bytes,) * 2
        values[name] = tensor_map(x.address, (x.inner, x.outer, x.outer), strides, box, 2 * box[0])
        values[f"{name}_batched"] = True
    if groups.gather.address and (box := choice.kernel.facts.get("gather_box")):
        values["a"] = tensor_map(a.address, (a.inner, a.outer, 0), (a.pitch_bytes, 0), box, 128)
    elif groups.gather.address:  # the map is fetched, though never used
        values["a"] = (loads | values)["b"]
    return values


def scale_values(call: Call, swap_ab: bool) -> dict[str, Any]:
    """`call.k` counts pairs."""
    assert call.scales is not None
    a, b, types = call.scales
    order = slice(None, None, -1 if swap_ab else 1)
    values: dict[str, Any] = {
        "types": FP8_PAIRS.index(".".join(types[order])),
        "by_blocks": bool(a.k or b.k),
        "last_block": ceil_div(2 * call.k, SCALE_BLOCK) - 1,
    }
    for name, x, rows in zip(["a_scale", "b_scale"][order], (a, b), call[:2], strict=True):
        values |= {name: x.address, f"{name}_last": rows - 1}
        values |= {f"{name}_{field}": getattr(x, field) for field in ("batch", "row", "k", "shift")}
    return values
