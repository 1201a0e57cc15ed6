"""The kernels of the gather op, which differ from a family's grouped kernels in a few places."""

from dataclasses import replace

from quack_aot.core.formats import GATHER_TRANSPOSED
from quack_aot.core.problem import Variant

from .spec import KernelSpec, Pruned
from .tiled import STORE_COLUMNS

ROOMY_PRODUCERS = 224, 56
"""(consumer, producer) registers, with which more copies can be on their way at once."""
MOST_ROOMY_ACCUMULATORS = 128


def adapted(grouped: KernelSpec, variant: Variant) -> KernelSpec:
    """From the spec that the config's family gives any grouped variant."""
    g, metadata = grouped.geometry, dict(grouped.metadata)
    if not g.b.k_major:  # gate and up alternate along a row, so one tensor map reads both
        g = replace(g, b=replace(g.b, halves=False))
        metadata["b_box"] = g.held.box
    if g.config.family == "tmem":
        module = "gemm.sm100.gather" if variant.epilogue else grouped.module
        return replace(grouped, module=module, geometry=g, metadata=metadata)

    if g.consumers != 2 or g.a.rows > 128:
        raise Pruned("gather: two warps copy up to 128 rows, for two consumers")
    if g.accumulators <= MOST_ROOMY_ACCUMULATORS:
        g = replace(g, registers=ROOMY_PRODUCERS)
    metadata["always_gathers"] = True
    function = "fused_kernel" if variant.epilogue else "plain_kernel"
    if variant.operands is GATHER_TRANSPOSED:
        function, edge = "transposing_kernel", g.b.rows % STORE_COLUMNS
        boxes = {"d_box": (64, STORE_COLUMNS), "d_edge_box": (64, edge), "d_edge_swizzle": 128}
        metadata |= {"transposes": True, **boxes}
    module = "gemm.sm90.gather"
    return replace(grouped, module=module, function=function, geometry=g, metadata=metadata)
