"""The small kernels that run before and after the others. They are not tuned, and always baked."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quack_aot.core.archs import ARCHS
from quack_aot.core.epilogue import Epilogue
from quack_aot.core.epilogues import EPILOGUES
from quack_aot.core.formats import FORMS
from quack_aot.core.problem import DTYPES
from quack_aot.core.rows import EXCHANGE_BYTES

from . import (
    attention,
    decode,
    direct,
    extreme_rows,
    fused,
    heads,
    joined,
    linear,
    loss,
    permute,
    quantize,
    routing,
    unpack,
)
from .args import Params
from .gemm_args import (
    ClearArgs,
    FinishArgs,
    FinishSumArgs,
    ReduceArgs,
    RepackArgs,
    RepackOperandArgs,
    WidenScalesArgs,
)
from .row_args import MaskedAddArgs, MatrixArgs, SumColumnsArgs, SumLossesArgs
from .spec import KernelSpec

THREADS = 256
ADDERS = 512  # threads of a block that adds up losses
REPACK_PAIRS = 8  # pairs of elements that a thread copies from each operand
REPACKS = {16: "repack", 8: "repack_bytes"}
"""By the bits of an element."""
UNTUNED_SPACES = (
    *(attention, decode, direct, extreme_rows, heads, joined),
    *(linear, loss, permute, quantize, routing, unpack),
)


@dataclass(frozen=True)
class SupportGeometry:
    threads: int = THREADS
    dtype: str = ""
    element_bytes: int = 2
    epilogue: Epilogue | None = None
    reduction: int = 0
    """A place in the epilogue's `reductions`."""


def specs(arch: str) -> dict[str, KernelSpec]:
    return {x.name: x for x in every_spec(arch)}


def every_spec(arch: str) -> Iterator[KernelSpec]:
    def spec(name: str, module: str, g: SupportGeometry, params: Params, **more: Any) -> KernelSpec:
        return KernelSpec(name, arch, module, g, params, g.threads, **more)

    g, params = SupportGeometry(ADDERS), SumLossesArgs.params()
    yield spec("sum_losses", "rows.sum_losses", g, params, smem_bytes=EXCHANGE_BYTES)
    yield spec("clear", "support.clear", SupportGeometry(), ClearArgs.params())

    for space in UNTUNED_SPACES:
        yield from space.specs(arch)

    forms = [x for x in FORMS.values() if x.op in ARCHS[arch].ops]
    params = RepackOperandArgs.params("a") + RepackOperandArgs.params("b") + RepackArgs.params()
    for bits in dict.fromkeys(x.a.bits for x in forms):
        g, copied = SupportGeometry(element_bytes=bits // 8), {"thread_elements": 2 * REPACK_PAIRS}
        yield spec(REPACKS[bits], "support.repack", g, params, blocks_per_sm=4, metadata=copied)
    if any(x.is_scaled for x in forms):
        params = WidenScalesArgs.params()
        yield spec("widen_scales", "support.widen_scales", SupportGeometry(), params)

    for dtype in DTYPES:
        g, params = SupportGeometry(dtype=dtype), fused.signature(None) + ReduceArgs.params()
        yield spec(f"reduce_{dtype}", "support.reduce", g, params)
        params = SumColumnsArgs.params()
        yield spec(f"sum_columns_{dtype}", "rows.sum_columns", g, params, smem_bytes=4 * THREADS)
        matrices = (x for name in ("x", "mask", "addend", "out") for x in MatrixArgs.params(name))
        params = (*matrices, *MaskedAddArgs.params())
        yield spec(f"masked_add_{dtype}", "support.masked_add", g, params, blocks_per_sm=6)
        for name, epilogue in EPILOGUES.items():
            g, metadata = SupportGeometry(dtype=dtype, epilogue=epilogue), fused.metadata(name)
            params = fused.signature(epilogue) + ReduceArgs.params()
            yield spec(
                f"reduce_{name}_{dtype}", "support.fused_reduce", g, params, metadata=metadata
            )

    yield spec("finish_sum", "support.finish_sum", SupportGeometry(), FinishSumArgs.params())
    for name, epilogue in EPILOGUES.items():
        for place, slot in (x for x in enumerate(epilogue.reductions) if x[1].finish):
            g, rows = SupportGeometry(epilogue=epilogue, reduction=place), THREADS // 32
            scalars = tuple((x.param, "f32") for x in fused.finish_inputs(epilogue, slot))
            params, shape = FinishArgs.params() + scalars, {"rows_per_block": rows}
            yield spec(f"finish_{name}_{slot.param}", "support.finish", g, params, metadata=shape)
