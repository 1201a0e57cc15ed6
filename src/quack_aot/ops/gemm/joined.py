"""GEMMs whose operands lie in several tensors, as steps of a chain.

All matrices are 2-D and 16-bit, and each B is (K, N), as `gemm` takes it. On Hopper each function
is one kernel, which reads every piece where it lies. Elsewhere, and where the cost model prefers
it, each piece gets an ordinary GEMM, and partial sums pass between those in fp32.

A `config` forces a joined kernel, for a call on a GPU that has no empty piece. Only `gated` ever
takes one for a single piece.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.config import GemmConfig
from ...core.rounding import ceil_div
from ...runtime.chain import Steps
from ...runtime.launch import Arguments
from .activated import ACT, DACT
from .joined_op import JoinedOp, piece_name
from .op import run_step
from .plain import GEMM

JOINED_GEMM, JOINED_ACT, JOINED_DACT = (JoinedOp(x.op) for x in (GEMM, ACT, DACT))
UNSCALED = {"alpha": 1.0, "beta": 1.0}


class Product(NamedTuple):
    """a @ b. Under a gated activation, b is the gate's weight."""

    a: Tensor
    b: Tensor
    b_up: Tensor | None = None


def side_by_side(
    steps: Steps,
    a: Tensor,
    weights: Sequence[Tensor],
    *,
    extra: Product | None = None,
    bias: Tensor | None = None,
    C: Tensor | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """a @ cat(weights, 1) + extra.a @ extra.b + bias + C, rounded once, for 1 to 3 weights."""
    check_count("weights", weights, 3)
    extras = [extra] if extra else []
    if len(weights) == 1:
        return summed(steps, [Product(a, weights[0]), *extras], bias=bias, C=C, config=config)
    products = [Product(a, x) for x in weights]
    for product in products:
        check_products([product])
    edges = [0, *itertools.accumulate(x.shape[1] for x in weights)]
    shape = a.shape[0], edges[-1]
    check_products(extras, shape, a.dtype)
    check_shape("bias", bias, shape[1:])
    check_shape("C", C, shape)
    arguments = operands([*products, *extras]) | UNSCALED | {"bias": bias, "C": C}
    for piece in range(1, len(weights)):
        del arguments[piece_name("A", piece)]
    if results := JOINED_GEMM.try_run(steps, arguments, config=config):
        return results["out"]

    if extra:
        C = multiply(steps, extra, C=C, out_dtype=torch.float32)
    out = steps.empty(shape, a.dtype)
    for product, (start, end) in zip(products, itertools.pairwise(edges), strict=True):
        own_bias, own_c = (x if x is None else x[..., start:end] for x in (bias, C))
        multiply(steps, product, bias=own_bias, C=own_c, out=out[:, start:end])
    return out


def summed(
    steps: Steps,
    products: Sequence[Product],
    *,
    bias: Tensor | None = None,
    C: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """The sum of 1 to 4 products, the bias and C, rounded once."""
    check_count("products", products, 4)
    check_products(products)
    first, *others = products
    arguments = operands(products) | UNSCALED | {"bias": bias, "C": C}
    options = {"out_dtype": out_dtype, "config": config}
    if others and (results := JOINED_GEMM.try_run(steps, arguments, **options)):
        return results["out"]

    partial = None
    for product in others:
        C = partial = multiply(steps, product, C=C, out=partial, out_dtype=torch.float32)
    return multiply(steps, first, bias=bias, C=C, out_dtype=out_dtype)


def gated(
    steps: Steps,
    products: Sequence[Product],
    activation: str,
    *,
    bias: Tensor | None = None,
    store_preact: bool,
    config: GemmConfig | None = None,
) -> tuple[Tensor | None, Tensor]:
    """`gemm_act` on the sum of 1 or 2 products: the interleaved pre-activation, and the result.

    The bias holds [gate; up]. The result's bits do not depend on `store_preact`.
    """
    check_count("products", products, 2)
    m, n = check_products(products, has_up=True)
    first, *others = products
    addends = {"bias": bias, "alpha": 1.0}
    halves = "bias", "C"
    options = {"activation": activation, "store_preact": store_preact, "concat_layout": halves}
    arguments = operands(products) | addends
    if results := JOINED_ACT.try_run(steps, arguments, **options, config=config):
        return results.get("preact_out"), results["postact_out"]

    arguments = operands([first]) | addends
    for product in others:
        assert product.b_up is not None
        arguments["C"] = partial = steps.empty((m, 2 * n), torch.float32)
        multiply(steps, Product(product.a, product.b), out=partial[:, :n])
        multiply(steps, Product(product.a, product.b_up), out=partial[:, n:])
    results = run_step(steps, ACT.op, arguments, **options)
    return results.get("preact_out"), results["postact_out"]


def gated_gradient(
    steps: Steps,
    products: Sequence[Product],
    preact: Tensor,
    activation: str,
    *,
    config: GemmConfig | None = None,
) -> tuple[Tensor, Tensor]:
    """`gemm_dact` on the sum of 1 or 2 products: the gradient as [gate; up], and the result."""
    check_count("products", products, 2)
    check_products(products)
    options = {"activation": activation, "concat_layout": ("out",)}
    if len(products) > 1:
        arguments = operands(products) | {"PreAct": preact}
        if results := JOINED_DACT.try_run(steps, arguments, **options, config=config):
            return results["dx_out"], results["postact_out"]
        products = [concatenated(steps, products)]
    results = run_step(steps, DACT.op, operands(products) | {"PreAct": preact}, **options)
    return results["dx_out"], results["postact_out"]


def operands(products: Sequence[Product]) -> Arguments:
    """As a `JoinedOp` takes them; those of one product, as a `GemmOp` does."""
    return {
        piece_name(name, piece): x
        for piece, product in enumerate(products)
        for name, x in (("A", product.a), ("B", product.b), ("B_up", product.b_up))
        if x is not None
    }


def multiply(
    steps: Steps,
    product: Product,
    *,
    bias: Tensor | None = None,
    C: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """An ordinary `gemm_add`."""
    arguments = operands([product]) | UNSCALED | {"C": C, "bias": bias, "out": out}
    return run_step(steps, GEMM.op, arguments, out_dtype=out_dtype)["out"]


def concatenated(steps: Steps, products: Sequence[Product]) -> Product:
    """One product that equals their sum. A GEMM with no K copies its C."""
    edges = [0, *itertools.accumulate(x.a.shape[1] for x in products)]
    first, k = products[0], edges[-1]
    a = steps.empty((first.a.shape[0], 8 * ceil_div(k, 8)), first.a.dtype)[:, :k]
    b = steps.empty((k, first.b.shape[1]), first.b.dtype)
    for product, (start, end) in zip(products, itertools.pairwise(edges), strict=True):
        for source, target in ((product.a, a[:, start:end]), (product.b, b[start:end])):
            multiply(steps, Product(source[:, :0], source[:0]), C=source, out=target)
    return Product(a, b)


def check_count(name: str, items: Sequence[Any], most: int) -> None:
    if not 1 <= len(items) <= most:
        raise ValueError(f"there are {len(items)} {name}; a joined GEMM takes 1 to {most}")


def check_shape(name: str, x: Tensor | None, shape: tuple[int, ...]) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be {shape}")


def check_products(
    products: Sequence[Product],
    shape: tuple[int, ...] = (),
    dtype: torch.dtype | None = None,
    has_up: bool = False,
) -> tuple[int, ...]:
    """Raise unless all have one dtype and one shape, which is returned."""
    for product in products:
        a, b, dtype = product.a, product.b, dtype or product.a.dtype
        if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
            shapes = f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}"
            raise ValueError(f"{shapes}; they must be (M, K) and (K, N)")
        if (product.b_up is not None) != has_up:
            raise ValueError("a product has b_up under a gated activation, and only there")
        check_shape("b_up", product.b_up, tuple(b.shape))
        own = a.shape[0], b.shape[1]
        if own != (shape := shape or own):
            raise ValueError(f"a product has shape {own}, but the sum has {shape}")
        for name, x in product._asdict().items():
            if x is not None and x.dtype != dtype:
                raise TypeError(f"{name} has dtype {x.dtype}, but the first a has {dtype}")
    return shape
