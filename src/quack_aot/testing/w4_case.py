"""The cases of the w4 op's kernels. Their operands are integers, so the sums are exact."""

import itertools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.activations import GATED, activate, takes_limit
from ..core.config import GemmConfig
from ..core.nibbles import UNIT
from ..core.problem import Variant, parse_kernel_name
from ..ops.gemm.nibble_definition import dequantized
from ..ops.gemm.nibble_op import W4_GEMM
from ..planning.w4.gemm import W4Options
from . import tensors
from .checks import Expected
from .tensors import TORCH_DTYPES, TensorSpec
from .untuned.case import PADDED, SHIFTED, STRIDED, OpCall, Result, UntunedCase
from .views import DENSE, View
from .w4_weights import Quantization

LIMIT = 7.0
ACTIVATION_ERROR = 1e-5
"""Of the product of a gate and its up."""


@dataclass(frozen=True)
class W4Case(UntunedCase):
    variant: Variant
    config: GemmConfig | None
    m: int
    outputs: tuple[int, ...]
    """Of each weight."""
    k: int
    quantization: Quantization
    offsets: tuple[int, ...] = ()
    """In groups."""
    addends: tuple[str, ...] = ()
    """Of `bias` and `c`."""
    fp32: tuple[str, ...] = ()
    """Of those, and `out`."""
    view: View = DENSE
    """Of those three."""
    activation: str | None = None
    stores_sums: bool = True
    in_place: bool = False
    picks: bool = False
    """Each row of x picks one of K, and the scales are of any size. So the sums are the weights."""

    @property
    def work(self) -> int:
        return (max(len(self.offsets) - 1, 1) * sum(self.outputs) + self.m) * self.k

    def spec(self, name: str) -> TensorSpec:
        return TensorSpec(self.view, name in self.fp32)

    def call(self) -> OpCall:
        dtype, experts = self.variant.dtype, (len(self.offsets) - 1,) * bool(self.offsets)
        x_view = PADDED if self.quantization.padded else DENSE
        inputs, results, sums = {"x": TensorSpec(x_view).make((self.m, self.k), dtype)}, {}, []
        if self.picks:
            places = torch.randint(self.k, (self.m, 1), device=tensors.DEVICE)
            inputs["x"].zero_().scatter_(1, places, 1)
        if self.offsets:
            inputs["offsets"] = torch.tensor(self.offsets, dtype=torch.int32, device=tensors.DEVICE)
        for i, n in enumerate(self.outputs):
            weight = self.quantization.weight((*experts, n, self.k))
            if self.picks:
                self.quantization.vary_scales(weight)
            inputs |= {f"data{i}": weight.data, f"scale{i}": weight.scale}
            for name in self.addends:
                shape = (self.m, n) if name == "c" else (*experts, n)
                inputs[f"{name}{i}"] = self.spec(name).make(shape, dtype)
            values = dequantized(weight).to(TORCH_DTYPES[dtype]).float()
            total = self.product(inputs["x"], values, inputs.get(f"bias{i}"))
            sums.append(total + inputs.get(f"c{i}", 0))
            if self.stores_sums:
                place = self.spec("out").dtype(dtype), self.view, f"c{i}" * self.in_place
                results[f"out{i}"] = Result(Expected(sums[i], None, bool(experts)), *place)
        limit = LIMIT if takes_limit(self.activation) else None
        if self.activation:
            slack = ACTIVATION_ERROR * (sums[0].abs() + 1) * (sums[1].abs() + 1)
            value = activate(self.activation, sums, limit or math.inf)
            results["post"] = Result(Expected(value, slack, bool(experts)), TORCH_DTYPES[dtype])
        options = W4Options(self.activation, limit, self.config)
        return OpCall(W4_GEMM, inputs, options, results, allocates=False)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """NaN in the rows of no group."""
        bias = weight.new_zeros(weight.shape[:-1]) if bias is None else bias
        if not self.offsets:
            return (x.double() @ weight.double().T).float() + bias
        total = weight.new_full((self.m, weight.shape[1]), math.nan)
        for e, (start, end) in enumerate(itertools.pairwise(self.offsets)):
            if start < end:
                total[start:end] = (x[start:end].double() @ weight[e].double().T).float() + bias[e]
        return total


def quantization_of(variant: Variant) -> Quantization:
    """In groups of 128, with scales in the activations' dtype."""
    return Quantization(next(iter(variant.operands.b.types)), scale_dtype=variant.dtype)


def edge_cases(kernel: str) -> list[W4Case]:
    """The first is small, and reaches all the kernel's barriers."""
    variant, config = parse_kernel_name(kernel)
    rows, tokens, depth, stages = (
        config.tile_m,
        config.tile_n,
        config.tile_k or 0,
        config.stages or 0,
    )
    plain, both = quantization_of(variant), ("bias", "c")
    fine = plain._replace(group_size=32, zero_points=True, scale_dtype="fp16", padded=True)
    medium = plain._replace(group_size=64, scale_dtype="bf16")
    by_row = plain._replace(group_size=0, zero_points=True, scale_dtype="bf16")

    def case(parts: int, m: int, *sizes: object, **options: object) -> W4Case:
        own = W4Case(variant, replace(config, split_k=parts), m, *sizes, **options)  # type: ignore[arg-type]
        return replace(own, offsets=own.offsets or (0, m // 3, m)) if variant.varlen else own

    cases = [
        case(2, 5, (24,), depth + UNIT, fine, addends=both, view=PADDED),
        case(1, 1, (1,), UNIT, plain),
        case(1, tokens + 1, (rows + 1,), (2 * stages + 1) * depth, plain),
        case(3, tokens, (rows - 1, 8, rows // 2 + 1), 2880, medium, addends=both, fp32=both),
        case(8, 2 * tokens - 1, (9,), 9 * depth, by_row, addends=both, view=STRIDED, fp32=("out",)),
        case(4, 7, (rows, 3), 4 * depth - UNIT, fine, addends=("c",), view=SHIFTED, in_place=True),
        case(5, 3 * tokens + 2, (1000, 512), 4096, plain._replace(zero_points=True)),
    ]
    for own in plain, plain._replace(zero_points=True), by_row._replace(zero_points=False):
        own_type = own._replace(scale_dtype=variant.dtype)
        cases.append(case(1, 8, (40,), 672, own_type, fp32=("out",), picks=True))
    for i, name in enumerate(GATED):
        gated = {"activation": name, "stores_sums": i % 2 == 0, "addends": both[: i % 3]}
        width = (rows // 2 + 3, 5)[min(i, 1)]
        cases.append(case(1 + i % 2, 6 + i, (width, width), 2 * depth, medium, **gated))
    if variant.varlen:  # empty groups, rows in none, and a second scan
        offsets = (2, 2, 3, *[tokens + 4] * 31, tokens + 6, 2 * tokens + 6, 2 * tokens + 6)
        cases.append(case(1, 2 * tokens + 9, (16,), 96, plain, offsets=offsets, addends=("bias",)))
    return cases
