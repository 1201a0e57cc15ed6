"""A packed weight that other code reads as a module's attribute."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support.decoders import assert_identical
from support.packed import bits
from torch import nn

from quack_aot import MoE, PackedWeight, gemm_scaled, linear_func, quantize, quantize_fp8

pytestmark = pytest.mark.parametrize("format", ["fp8", "int4"])
REFUSED = "packed weight was read as if it held its values"
READS = {
    "linear": F.linear,
    "keyword": lambda x, w: F.linear(x, weight=w),
    "matmul": lambda x, w: x @ w.T,
    "cast": lambda x, w: x @ w.to(x.dtype).T,
    "like": lambda x, w: x @ w.type_as(x).T,
    "float": lambda x, w: w.float(),
    "data": lambda x, w: w.data.detach().clone().to(x.device).bfloat16(),
    "slices": lambda x, w: torch.cat(w.split(64)[::-1])[:8].t().contiguous().half(),
    "copied": lambda x, w: copy.deepcopy(w).float(),
    "product": lambda x, w: w * x[0, 0],
    "sum": lambda x, w: w.sum(),
    "into": lambda x, w: x.new_empty(w.shape).copy_(w),
    "input rounded": lambda x, w: x.to(w),
    "overwritten": lambda x, w: setattr(w, "data", x),
}


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child, self.read = nn.Linear(128, 128, dtype=torch.bfloat16), None

    def forward(self, x):
        if self.read:
            return self.read(x, self.child.weight)
        is_packed = self.child.weight.dtype != x.dtype and self.child.weight.device == x.device
        return self.child(x) * (2 if is_packed else 1)


@pytest.fixture
def model(format):
    quantize(model := Parent(), format)
    return model


@pytest.fixture
def x():
    return torch.randn(4, 128, dtype=torch.bfloat16)


@pytest.mark.parametrize("read", READS)
def test_taking_the_data_for_values_raises(read, model, x):
    model.read = READS[read]
    with pytest.raises(RuntimeError, match=REFUSED):
        model(x)


def test_so_it_does_for_experts(format):
    quantize(model := MoE(128, 128, 2, 2).bfloat16(), format)
    for weight in model.weight1, model.weight2:
        with pytest.raises(RuntimeError, match=REFUSED):
            weight[0].float()


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=model.read is None)(x)


def exported(model, x):
    return torch.export.export(model, (x,), strict=False).module()(x)


@pytest.mark.parametrize("run", [compiled, exported])
def test_tracers_see_the_metadata_and_no_values(run, model, x):
    assert_identical(run(model, x), 2 * model.child(x))
    for read in "linear", "cast":
        model.read = READS[read]
        with pytest.raises((RuntimeError, AttributeError), match=REFUSED):
            run(model, x)


def test_the_parameter_stays_plain(model, x):
    layer, expected = model.child, model(x)
    own = layer._parameters["weight"]
    assert (
        layer.weight.data_ptr() == model.get_parameter("child.weight").data_ptr() == own.data_ptr()
    )
    assert repr(layer.weight) == repr(own.data)
    layer.weight.marked = True
    layer.weight = layer.weight
    assert own.marked and layer.weight.marked and layer._parameters["weight"] is own
    layer._parameters["weight"] = nn.Parameter(layer.weight.to("cpu"), False)  # as accelerate does
    assert {type(y) for y in model.parameters()} == {nn.Parameter}
    assert {type(y) for y in model.state_dict().values()} == {torch.Tensor}
    assert_identical(model(x), expected)


def test_the_data_can_be_saved_and_used_with_its_scales(model, x, format):
    layer, file = model.child, io.BytesIO()
    torch.save({"weight": layer.weight}, file)
    file.seek(0)
    assert_identical(bits(torch.load(file)), bits({"weight": layer.weight}))
    if format == "fp8":
        weight = PackedWeight.from_fp8(layer.weight, layer.weight_scale_inv)
        assert_identical(linear_func(x, weight, layer.bias), layer(x))
        data, scale = quantize_fp8(x, "1x128")
        products = [
            gemm_scaled(data, y.mT, scale, weight.scale) for y in (layer.weight, weight.data)
        ]
        assert_identical(*products)
