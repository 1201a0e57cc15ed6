"""The small kernels that run before and after the others. They are not tuned, and always baked."""

from quack_aot.core.archs import ARCHS
from quack_aot.core.problem import DTYPES, EPILOGUES
from quack_aot.core.rows import EXCHANGE_BYTES

from . import fused
from .recipe import Recipe, params
from .signatures import FUSED, OUTPUT

THREADS = 256
ADDERS = 512  # threads of a block that adds up losses
REPACK_PAIRS = 8  # pairs of elements that a thread copies from each operand


def recipes(arch: str) -> dict[str, Recipe]:
    # A block repacks `THREADS >> lanes_log2` rows; `row_blocks` of them cover a row.
    copies = [
        params(
            ptr=f"{x}_from {x}_to",
            i64=f"{x}_row {x}_col {x}_batch",
            i32=f"{x}_rows {x}_cols {x}_all_rows {x}_pitch {x}_lanes_log2 {x}_row_blocks",
        )
        for x in "ab"
    ]
    repack = copies[0] + copies[1] + params(i32="a_blocks")
    # Each of the parts has `units` of four floats: `row_units` for each row of the output.
    sums = params(ptr="partials", i64="per_row_units per_m", i32="parts units row_units")
    # `sum_blocks` blocks cover the weight's gradient, and as many more the bias's.
    columns = params(
        ptr="partials d_weight d_bias",
        i32="n parts sums sums_pitch first_phase phase_step depth_log2 sum_blocks "
        "d_weight_fp32 d_bias_fp32",
    )
    losses = params(ptr="statistics loss", i32="rows mean blocks_log2")
    every = [
        Recipe("sum_losses", arch, "rows.sum_losses", ADDERS, losses, ADDERS, EXCHANGE_BYTES),
        Recipe("clear", arch, "support.clear", THREADS, params(ptr="start", i64="units"), THREADS),
    ]
    for name, size in (("repack", 2), ("repack_bytes", 1))[: 1 + ("scaled" in ARCHS[arch].ops)]:
        copying = "support.repack", (THREADS, REPACK_PAIRS, size), repack, THREADS
        facts = {"thread_elements": 2 * REPACK_PAIRS}
        every.append(Recipe(name, arch, *copying, blocks_per_sm=4, facts=facts))
    for dtype in DTYPES:
        constants = dtype, THREADS
        every.append(
            Recipe(f"reduce_{dtype}", arch, "support.reduce", constants, OUTPUT + sums, THREADS)
        )
        summing = "rows.sum_columns", constants, columns
        every.append(Recipe(f"sum_columns_{dtype}", arch, *summing, THREADS, 4 * THREADS))
        for x in EPILOGUES:
            source = "support.fused_reduce", (*constants, x), FUSED + sums
            every.append(
                Recipe(f"reduce_{x}_{dtype}", arch, *source, THREADS, facts=fused.facts(x))
            )
    return {recipe.name: recipe for recipe in every}
