"""Seeded series of calls that differ in one size, and their launches, ready to be compared."""

import functools

import torch

from quack_aot import gemm, gemm_act, gemm_add, layernorm, linear_func, rmsnorm, softmax
from quack_aot.runtime import launch

SIZES = (0, 1, 2, 3, 7, 8, 9, 16, 17, 63, 64, 65, 120, 128, 129, 250, 256, 1000, 1024, 2049)
WIDTHS = (1, 2, 8, 20, 64, 72, 129, 512, 1000, 4096)
LARGEST = 2 * SIZES[-1]


def view(rng, *shape, dtype=torch.bfloat16):
    """An unfilled tensor. Most are contiguous; others are padded, misaligned or transposed."""
    if len(shape) > 1 and rng.random() < 0.25:
        return view(rng, *shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    start, padding = rng.choice([(0, 0)] * 5 + [(0, 8), (0, 3), (1, 7)])
    *rows, n = shape
    return torch.empty(*rows, start + n + padding, dtype=dtype)[..., start : start + n]


def gemm_on_rows(rng):
    n, k = rng.choice(WIDTHS), rng.choice(WIDTHS)
    a, b, bias = view(rng, LARGEST, k), view(rng, k, n), rng.choice([None, view(rng, n)])
    c, split_k = view(rng, LARGEST, n), rng.choice([None, None, 3])
    return rng.choice(
        [
            lambda m: gemm(a[:m], b),
            lambda m: gemm(a[:m], b, bias=bias, alpha=0.5, split_k=split_k),
            lambda m: gemm(a[:m], b, c[:m], bias),
            lambda m: gemm_add(a[:m], b, c[:m], out_dtype=torch.float32),
            lambda m: gemm_act(a[:m], b, bias=bias, activation="relu"),
            lambda m: gemm_act(a[:m], b[:, : n // 2 * 2], activation="swiglu"),
            lambda m: linear_func(a[:m], b.T, bias),
        ]
    )


def batched_gemm_on_columns(rng):
    batch, m, k = rng.choice([2, 8]), rng.choice([1, 16, 200]), rng.choice([20, 128])
    a, b = view(rng, batch, m, k), view(rng, *rng.choice([(), (batch,)]), k, LARGEST)
    return lambda n: gemm(a, b[..., :n])


def op_on_rows(rng):
    n, outer, dtype = rng.choice(WIDTHS), rng.choice([(), (), (3,)]), rng.choice(DTYPES)
    x, residual = (view(rng, *outer, LARGEST, n, dtype=dtype) for _ in range(2))
    weight = view(rng, n, dtype=rng.choice([dtype, torch.float32]))
    return rng.choice(
        [
            lambda rows: softmax(x[..., :rows, :]),
            lambda rows: rmsnorm(x[..., :rows, :], weight),
            lambda rows: rmsnorm(x[..., :rows, :], weight, residual=residual[..., :rows, :]),
            lambda rows: with_gradient(layernorm, x[..., :rows, :], weight),
        ]
    )


def with_gradient(op, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = op(*inputs)
    return torch.autograd.grad(out, inputs, out.detach())


DTYPES = torch.bfloat16, torch.float16, torch.float32
SERIES = gemm_on_rows, batched_gemm_on_columns, op_on_rows


def draw_series(rng, series, length):
    """One call on edge sizes, and on others that lie close enough to share a kernel's grid."""
    call, near = series(rng), rng.randrange(LARGEST - length)
    sizes = [*rng.sample(SIZES, length // 2), *range(near, near + length // 2)]
    rng.shuffle(sizes)
    return [functools.partial(call, size) for size in sizes]


def launch_at_fixed_addresses(monkeypatch):
    """Each argument then gets the address of its slot, and keeps only its misalignment."""
    native = launch.launch

    def placed(i, x):
        return (i + 1 << 40) + x.data_ptr() % 16 if isinstance(x, torch.Tensor) else x

    def fixed(plan, stream, slots):
        return native(plan, stream, tuple(placed(*x) for x in enumerate(slots)))

    monkeypatch.setattr(launch, "launch", fixed)
