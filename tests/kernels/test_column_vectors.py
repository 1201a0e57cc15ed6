"""Epilogues with a row scale or a row reduction, in each family, against their definition."""

import math
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from support.fused_launches import Bench, launch_gemm, launch_reduce, program_of, slot_values

from quack_aot.core.config import parse_config
from quack_aot.core.epilogue import Kind
from quack_aot.core.epilogues import EPILOGUES, GATHER_ONLY
from quack_aot.core.problem import Variant
from quack_aot.generator.spaces import sm90, sm100, support, warp_mma
from quack_aot.generator.spaces.spec import Pruned
from quack_aot.ops.gemm.definition import Activation, evaluate

pytest.importorskip("elftools", reason="needs the tune extra")
HOPPER = "sm_90a"
REDUCING = [name for name, x in EPILOGUES.items() if any(y.finish for y in x.reductions)]
NAMES = [
    name
    for name, x in EPILOGUES.items()
    if any(slot.kind is Kind.COLUMN_VECTOR for slot in (*x.inputs, *x.outputs))
    and x not in GATHER_ONLY
]
CONFIGS = {
    "persistent_128x64x64_c1x1_s3_pingpong": (HOPPER, sm90),
    "split_64x96x64_c1x1_s3": (HOPPER, sm90),
    "split_64x48x64_c1x1_s3_swap": (HOPPER, sm90),
    "warp_64x8x64_c1x1_s3_swap": ("sm_120f", warp_mma),
    "warpcp_64x32x64_c1x1_s3": ("sm_80", warp_mma),
    "tmem_128x64x64_c1x1_s3": ("sm_100f", sm100),
}
"""A thread of the split ones holds one to four rows, and in some a warp spans rows unevenly."""


class Shape(NamedTuple):
    m: int
    n: int
    batch: int = 1
    fp32: bool = False
    """The inputs and outputs are, which takes the general path."""
    inputs: str = "all"
    """Or only those that the packed path takes, or only the required ones."""
    cluster_k: int = 1
    groups: int = 1
    separate: bool = False


SHAPES = {
    "packed": Shape(75, 112, batch=2, inputs="fast"),
    "packed, with nothing optional": Shape(21, 48, inputs="required"),
    "ragged": Shape(67, 102, batch=2),
    "ragged, with nothing optional": Shape(3, 34, inputs="required"),
    "fp32": Shape(13, 40, fp32=True),
    "in a cluster": Shape(37, 80, inputs="fast", cluster_k=2),
    "in a cluster, ragged": Shape(5, 38, cluster_k=2),
    "in scratch": Shape(37, 80, batch=2, inputs="fast", groups=2),
    "separate": Shape(11, 70, batch=2, groups=2, separate=True),
}


def gemm_spec(name, config):
    (arch, space), variant = CONFIGS[config], Variant("bf16", EPILOGUES[name].layout, name)
    return space.spec(variant.kernel(config), arch, variant, parse_config(config))


def support_spec(name, arch):
    return support.specs(arch)[name]


def make_inputs(bench, epilogue, shape):
    dtype, given = torch.float32 if shape.fp32 else torch.bfloat16, {}
    for slot in epilogue.inputs:
        wanted = {"all": True, "fast": slot.fast, "required": slot.absent is None}[shape.inputs]
        columns = int(shape.n * slot.width)
        if slot.kind is Kind.SCALAR:
            given[slot.name] = 0.5
        elif wanted and slot.kind is Kind.COLUMN_VECTOR:
            given[slot.name] = bench.input(torch.rand(shape.batch, shape.m, 1) + 0.5)[..., 0]
        elif wanted:
            sizes = (shape.m, columns) if slot.kind is Kind.TILE else (columns,)
            given[slot.name] = bench.input(torch.randn(shape.batch, *sizes).to(dtype))
    return given


def make_outputs(bench, epilogue, shape):
    """A reduction's is its partials."""
    dtype, made = torch.float32 if shape.fp32 else torch.bfloat16, {}
    for slot in epilogue.outputs:
        if slot.optional and shape.inputs == "required":
            continue
        if slot in epilogue.reductions:
            made[slot.name] = bench.contiguous(shape.batch * shape.m * math.ceil(shape.n / 32))
        else:
            made[slot.name] = bench.output((shape.batch, shape.m, int(shape.n * slot.width)), dtype)
    return made


def epilogue_values(epilogue, shape, tensors, activation):
    values = {"m": shape.m, "n": shape.n, "alpha": 1.0, "activation": activation}
    for name, x in tensors.items():
        if (slot := epilogue.slot(name)) in epilogue.reductions:
            values[f"{slot.param}_partials"] = x.data_ptr()
            values[f"{slot.param}_pitch"] = math.ceil(shape.n / 32)
        else:
            values |= slot_values(slot, x)
    is_fast = all(x.fast or x.name not in tensors for x in epilogue.inputs)
    is_16bit = not (shape.fp32 or shape.separate)
    return values | {"packed": is_fast and is_16bit and shape.n % 16 == 0}


def run_sums(tile):
    """The balanced tree over each run of 32 columns, which fixes the bits."""
    sums = torch.nn.functional.pad(tile, (0, -tile.shape[-1] % 32))
    for _ in range(5):
        sums = sums[..., ::2] + sums[..., 1::2]
    return sums.flatten()


def cases():
    for config in CONFIGS:
        for title, shape in SHAPES.items():
            if shape.cluster_k == 1 or parse_config(config).sums_in_cluster:
                yield pytest.param(config, shape, id=f"{config}: {title}")


@pytest.mark.parametrize(("config", "shape"), list(cases()))
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_follows_the_definition(name, config, shape):
    torch.manual_seed(0)
    epilogue, bench, kernel = EPILOGUES[name], Bench(), program_of(gemm_spec, name, config)
    a, b = (torch.randint(-1, 2, (shape.batch, x, 120)).bfloat16() for x in (shape.m, shape.n))
    a, b = bench.input(a), bench.input(b)
    given, found = make_inputs(bench, epilogue, shape), make_outputs(bench, epilogue, shape)
    activations = list(epilogue.activations or [None])
    number = len(activations) // 2 if epilogue.activations else -1
    values = epilogue_values(epilogue, shape, given | found, number)

    if shape.separate:
        sizes = shape.groups, shape.batch, shape.m, math.ceil(shape.n / 32) * 32
        parts = bench.contiguous(math.prod(sizes)).view(sizes)
        bare = {epilogue.sums_output: parts.flatten(0, 1)[..., : shape.n]}
        bare = epilogue_values(epilogue, shape, bare, -1) | {"part_batches": shape.batch}
        launch_gemm(bench, kernel, a, b, bare, groups=shape.groups)
        reduce = program_of(support_spec, f"reduce_{name}_bf16", CONFIGS[config][0])
        launch_reduce(bench, reduce, parts, values)
    else:
        launch_gemm(bench, kernel, a, b, values, shape.cluster_k, shape.groups)

    as_tiles = (replace(x, kind=Kind.TILE, finish=None) for x in epilogue.outputs)
    unreduced = replace(epilogue, outputs=tuple(as_tiles))
    tiles = evaluate(unreduced, a.float() @ b.float().mT, given, Activation(activations[number]))
    for slot, tile in zip(epilogue.outputs, tiles, strict=True):
        if slot.name in found and slot in epilogue.reductions:
            assert torch.equal(found[slot.name], run_sums(tile))
        elif slot.name in found:
            rounding = 1e-5 if shape.fp32 else 2**-8
            torch.testing.assert_close(found[slot.name].float(), tile, rtol=rounding, atol=1e-4)


@pytest.mark.parametrize(("rows", "n"), [(1, 1), (9, 1000), (3, 9000), (2, 0)])
@pytest.mark.parametrize("arch", [HOPPER, "sm_80"])
@pytest.mark.parametrize("name", REDUCING)
def test_a_reduction_is_finished(name, arch, rows, n):
    torch.manual_seed(0)
    epilogue, bench, tile = EPILOGUES[name], Bench(), torch.rand(rows, n)
    for slot in epilogue.reductions:
        kernel = program_of(support_spec, f"finish_{name}_{slot.param}", arch)
        partials, out = run_sums(tile), bench.output((rows,), torch.float32)
        bench.inputs.append(partials)
        scalars = {x.name: 0.25 for x in epilogue.inputs if x.kind is Kind.SCALAR}
        values = {epilogue.slot(x).param: value for x, value in scalars.items()}
        values |= {"partials": partials.data_ptr(), "out": out.data_ptr(), "rows": rows}
        values |= {"pitch": math.ceil(n / 32), "per_n": 1 / max(n, 1)}
        bench.launch(kernel, math.ceil(rows / kernel[0].metadata["rows_per_block"]), 1, values)

        alone = replace(epilogue, function=lambda x: iter([x]), outputs=(slot,))
        summed = tile if n else torch.zeros(rows, 1)
        torch.testing.assert_close(out, *evaluate(alone, summed, scalars, Activation(None)))


@pytest.mark.parametrize("name", REDUCING)
def test_a_tile_that_would_cut_a_run_is_pruned(name):
    variant = Variant("bf16", EPILOGUES[name].layout, name)
    with pytest.raises(Pruned, match="multiple of 32"):
        sm90.spec(name, HOPPER, variant, parse_config("split_64x80x64_c1x1_s3"))
