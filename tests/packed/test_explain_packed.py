"""`explain` on packed weights, beside the launches of the calls that it describes."""

import contextlib
import re

import pytest
import torch
from support import packs

from quack_aot import (
    PackedWeight,
    batch_invariant,
    experts_func,
    explain,
    linear_func,
    trace_kernel,
)
from quack_aot.ops.experts import layer_unpacking
from quack_aot.ops.packed.formats import FORMATS
from quack_aot.ops.packed.weight import pack_weight

pytestmark = [packs.on_hopper, pytest.mark.parametrize("format", FORMATS)]
MODES = [contextlib.nullcontext, batch_invariant]


def blank(format, *shape, dtype=torch.bfloat16):
    """As `pack_weight` would make it. Nothing computes, so it needs no values."""
    one = pack_weight(torch.empty(1, shape[-1], dtype=dtype, device="meta"), format)
    rows = -(-shape[-2] // 128) if format == "fp8" else shape[-2]
    data = torch.empty(*shape[:-1], one.data.shape[-1], dtype=one.data.dtype)
    scale = torch.empty(*shape[:-2], rows, one.scale.shape[-1], dtype=one.scale.dtype)
    return PackedWeight(data, scale)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (384, 256), (14336, 1024)])
def test_a_linear_layer(n, k, dtype, mode, format, request):
    weight = blank(format, n, k, dtype=dtype)
    request.getfixturevalue("stand_in")
    for rows in 1, 4, 9, 16, 17, 600:
        with mode(), trace_kernel("call") as launches:
            linear_func(torch.empty(rows, k, dtype=dtype), weight)
            found = explain(rows, n, k, weights=format, dtype=dtype, gpu="h100")
        assert found.launches == [x.kernel for x in launches]
        assert ("decode kernel" in str(found)) == launches[0].kernel.startswith("linear_")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "portions"),
    [
        (4, 256, 128, 1),
        (300, 256, 128, 1),
        (300, 512, 256, 2),
        (16384, 512, 1024, 1),
        (64, 128, 96, 1),
    ],
)
def test_a_layer_of_experts(tokens, hidden, width, portions, mode, format, request, monkeypatch):
    monkeypatch.setattr(layer_unpacking, "MOST_VALUES", 16 * hidden * width // portions)
    weights = blank(format, 8, 2 * width, hidden), blank(format, 8, hidden, width)
    request.getfixturevalue("stand_in")
    x = torch.empty(tokens, hidden, dtype=torch.bfloat16, requires_grad=True)
    index, scales = torch.zeros(tokens, 2).long(), torch.ones(tokens, 2, requires_grad=True)
    options = {"op": "experts", "batch": 8, "top_k": 2, "weights": format, "gpu": "h100"}
    with mode(), trace_kernel("step") as launches:
        experts_func(x, index, scales, *weights, concat_layout=True).backward(x.detach())
        found = explain(tokens, width, hidden, **options)
    gemms = [y.choice.kernel.name for y in found.gemms.values() for _ in range(y.portions or 1)]
    ran = [y.kernel for y in launches if re.search("^decode_|_(nt|nn|tn)_", y.kernel)]
    assert [*found.decode_kernels, *gemms] == ran
    assert f"unpacking the weight, {8 // portions} experts at a time" in str(found)
