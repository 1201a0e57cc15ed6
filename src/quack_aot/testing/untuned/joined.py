"""The edge cases of the joined GEMM kernels. Their operands are integers, so results are exact."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...core.config import GemmConfig
from ...core.joined import K_TILE, PREFIX
from ...core.problem import Variant, parse_kernel_name
from ...ops.gemm import joined
from ...ops.gemm.joined import Product
from ...runtime.chain import Chain, Steps
from ...runtime.launch import Arguments
from ..checks import Expected
from ..tensors import TensorSpec
from ..views import View
from .case import OpCall, Result, UntunedCase

ACTIVATION = "reglu"
"""It keeps integers exact."""


@dataclass(frozen=True)
class JoinedCase(UntunedCase):
    variant: Variant
    config: GemmConfig | None
    m: int
    widths: tuple[int, ...]
    """Of the weights that lie side by side."""
    depths: tuple[int, ...]
    """The K of those weights, and then of each product that is added."""
    bias: bool = False
    C: bool = False
    fp32: bool = False
    """Of C, and of a sum's result."""

    @property
    def work(self) -> int:
        return (self.m + sum(self.widths)) * sum(self.depths)

    def operands(self) -> dict[str, Tensor]:
        variant, m, n = self.variant, self.m, sum(self.widths)
        weight = functools.partial(TensorSpec(View(variant.layout[1])).make, dtype=variant.dtype)
        dense = functools.partial(TensorSpec().make, dtype=variant.dtype)
        tensors = {f"w{i}": weight((self.depths[0], x)) for i, x in enumerate(self.widths)}
        for i, k in enumerate(self.depths):
            tensors[f"a{i}"] = dense((m, k))
            tensors |= {f"b{i}": weight((k, n))} if i else {}
            tensors |= {f"up{i}": weight((k, n))} if variant.epilogue == "gated" else {}
        if variant.epilogue == "dgated":
            tensors["preact"] = dense((m, 2 * n))
        if self.bias:
            tensors["bias"] = dense((2 * n if variant.epilogue else n,))
        if self.C:
            tensors["C"] = TensorSpec(fp32=self.fp32).make((m, n), variant.dtype)
        return tensors

    def products(self, x: Arguments, first_b: Tensor) -> list[Product]:
        pieces = range(len(self.depths))
        return [Product(x[f"a{i}"], x.get(f"b{i}", first_b), x.get(f"up{i}")) for i in pieces]

    def weights(self, x: Arguments) -> list[Tensor]:
        return [x[f"w{i}"] for i in range(len(self.widths))]

    def expected(self, operands: Arguments) -> dict[str, Tensor]:
        """In float64, under the names that `multiply` gives."""
        x = {name: tensor.double() for name, tensor in operands.items()}
        products = self.products(x, torch.cat(self.weights(x), 1))
        weights = (p.b if p.b_up is None else torch.cat((p.b, p.b_up), 1) for p in products)
        total = torch.cat([p.a for p in products], 1) @ torch.cat(list(weights))
        total = total + x.get("bias", 0) + x.get("C", 0)
        if self.variant.epilogue == "gated":
            gate, up = total.tensor_split(2, 1)
            result = gate.relu() * up
            return {"sums": torch.stack((gate, up), 2).flatten(1), "out": result, "bare": result}
        if self.variant.epilogue == "dgated":
            gate, up = x["preact"][:, ::2], x["preact"][:, 1::2]
            gradient = torch.cat((total * up * (gate > 0), total * gate.relu()), 1)
            return {"gradient": gradient, "out": gate.relu() * up}
        return {"out": total}

    def call(self) -> OpCall:
        operands = self.operands()
        dtype = TensorSpec(fp32=self.fp32).dtype(self.variant.dtype)
        results = {name: Result(Expected(x), dtype) for name, x in self.expected(operands).items()}
        return OpCall(MULTIPLY, operands, self, results, allocates=True)


def multiply(steps: Steps, x: Arguments, case: JoinedCase) -> dict[str, Tensor]:
    products, config, bias, C = case.products(x, x["w0"]), case.config, x.get("bias"), x.get("C")
    if case.variant.epilogue == "gated":
        gated = functools.partial(
            joined.gated, steps, products, ACTIVATION, bias=bias, config=config
        )
        (preact, out), (_, bare) = gated(store_preact=True), gated(store_preact=False)
        assert preact is not None
        return {"sums": preact, "out": out, "bare": bare}
    if case.variant.epilogue == "dgated":
        gradient, out = joined.gated_gradient(
            steps, products, x["preact"], ACTIVATION, config=config
        )
        return {"gradient": gradient, "out": out}
    if len(case.widths) == 1:
        dtype = torch.float32 if case.fp32 else None
        out = joined.summed(steps, products, bias=bias, C=C, out_dtype=dtype, config=config)
    else:
        extra, weights = products[1] if len(products) > 1 else None, case.weights(x)
        out = joined.side_by_side(
            steps, x["a0"], weights, extra=extra, bias=bias, C=C, config=config
        )
    return {"out": out}


MULTIPLY = Chain(multiply)


def edge_cases(kernel: str) -> list[JoinedCase]:
    """The first goes round the pipeline. The last has more tiles than any card has SMs."""
    variant, config = parse_kernel_name(kernel.removeprefix(PREFIX))
    rows, tile = config.span[0], config.tile_n // (1 + variant.fusion.gated_weight)
    past_stages, has_bias = K_TILE * (config.stages or 0) + 8, variant.epilogue != "dgated"
    dynamic, split = replace(config, is_dynamic_persistent=True), replace(config, split_k=3)
    case = functools.partial(JoinedCase, variant)
    cases = [
        case(config, rows + 1, (tile + 8,), (past_stages, 16)),
        case(config, 1, (8,), (8, 8)),
        case(config, 37, (21,), (K_TILE + 3, 4), bias=has_bias),
        # The parts of K start before a piece's edge, on it, and after it.
        case(split, 9, (tile,), (3 * K_TILE, 3 * K_TILE - 8)),
        case(replace(split, split_tail=True), 9, (40,), (2 * K_TILE - 8, 4 * K_TILE)),
        case(dynamic, 24, (2 * tile + 8,), (40, K_TILE + 8)),
    ]
    if not variant.epilogue:
        cases += [
            case(config, 17, (72,), (8, K_TILE, 2 * K_TILE + 8, 24), True, True, fp32=True),
            case(config, 5, (tile, 2 * tile, 24), (K_TILE + 8,)),
            case(config, rows + 8, (tile, tile, tile), (K_TILE, 16), bias=True, C=True),
            case(replace(config, split_k=2), 8, (tile, 3), (3 * K_TILE, 5)),
        ]
    if variant.fusion.gated_weight:
        cases += [case(config, 20, (3 * tile,), (8,)), case(config, 9, (tile,), (72,), bias=True)]
    widths = (24 * tile,) if variant.epilogue else (17 * tile, 4 * tile, 3 * tile)
    return [*cases, case(config, 12 * config.tile_m, widths, (2 * K_TILE, 16))]
