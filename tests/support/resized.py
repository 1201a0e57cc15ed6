"""Seeded series of calls that differ in their sizes, for comparing their plans."""

import functools

import torch

import quack_aot
from quack_aot import gemm, gemm_act, gemm_add, layernorm, linear_func, rmsnorm, softmax
from quack_aot.ops.invariance import is_invariant
from quack_aot.runtime import launch, tensors

EDGES = (0, 1, 2, 3, 7, 8, 9, 16, 17, 63, 64, 65, 120, 128, 129, 250, 256, 1000, 1024, 2049, 16384)
WIDTHS = (1, 2, 8, 20, 64, 72, 129, 512, 1000, 4096)
LARGEST = 2 * EDGES[-1]
DTYPES = torch.bfloat16, torch.float16, torch.float32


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
    c, offsets = view(rng, LARGEST, n), torch.empty(5, dtype=torch.int32)
    return rng.choice(
        [
            lambda m: gemm(a[:m], b),
            lambda m: gemm(a[:m], b, bias=bias, alpha=0.5, dynamic_scheduler=True),
            lambda m: gemm(a[:m], b, c[:m], bias),
            lambda m: gemm_add(a[:m], b, c[:m], out_dtype=torch.float32),
            lambda m: gemm_act(a[:m], b, bias=bias, activation="relu"),
            lambda m: gemm_act(a[:m], b[:, : n // 2 * 2], activation="swiglu"),
            lambda m: linear_func(a[:m], b.T, bias),
            lambda m: gemm(a[:m], b.expand(4, k, n), cu_seqlens_m=offsets),
        ]
    )


def gemm_on_depth(rng):
    """A long K is split, and the parts take scratch."""
    m, n = rng.choice(WIDTHS), rng.choice(WIDTHS)
    a, b = view(rng, m, LARGEST), view(rng, LARGEST, n)
    split_k, mode = rng.choice([None, None, 3, 64]), rng.choice(list(quack_aot.SplitKMode))
    if is_invariant():
        split_k = None
    return lambda k: gemm(a[:, :k], b[:k], split_k=split_k, split_k_mode=mode)


def batched_gemm_on_columns(rng):
    batch, m, k = rng.choice([2, 32]), rng.choice([1, 16, 200]), rng.choice([20, 128])
    a, b = view(rng, batch, m, k), view(rng, *rng.choice([(), (batch,)]), k, LARGEST)
    return lambda n: gemm(a, b[..., :n])


def gemm_on_all_sizes(rng):
    """Each operand is a tensor of its own, so its strides change too."""
    seed, offsets = rng.random(), [rng.choice([0, 1, 8, 100, 4096]) for _ in range(3)]

    def call(size):
        same = type(rng)(seed)
        m, n, k = (x + size // same.choice([1, 1, 8]) for x in offsets)
        return gemm(view(same, m, k), view(same, k, n))

    return call


def op_on_rows(rng):
    n, outer, dtype = rng.choice(WIDTHS), rng.choice([(), (), (3,)]), rng.choice(DTYPES)
    x, residual = (view(rng, *outer, LARGEST, n, dtype=dtype) for _ in range(2))
    weight = view(rng, n, dtype=rng.choice([dtype, torch.float32]))
    target, smoothing = torch.empty(*outer, LARGEST, dtype=torch.int64), rng.choice([0.0, 0.1])
    loss = functools.partial(quack_aot.cross_entropy, label_smoothing=smoothing)
    return rng.choice(
        [
            lambda rows: softmax(x[..., :rows, :]),
            lambda rows: rmsnorm(x[..., :rows, :], weight),
            lambda rows: rmsnorm(x[..., :rows, :], weight, residual=residual[..., :rows, :]),
            lambda rows: with_gradient(layernorm, x[..., :rows, :], weight),
            lambda rows: with_gradient(lambda x: loss(x, target[..., :rows]), x[..., :rows, :]),
        ]
    )


def op_on_columns(rng):
    x, weight = view(rng, rng.choice([1, 5, 300]), LARGEST), view(rng, LARGEST)
    return rng.choice(
        [
            lambda n: with_gradient(softmax, x[:, :n]),
            lambda n: with_gradient(layernorm, x[:, :n], weight[:n], weight[:n]),
        ]
    )


def with_gradient(op, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = op(*inputs)
    return torch.autograd.grad(out, inputs, out.detach())


SERIES = (
    *(gemm_on_rows, gemm_on_depth, batched_gemm_on_columns, gemm_on_all_sizes),
    *(op_on_rows, op_on_columns),
)


def draw_series(rng, series, length):
    """One call on the edges of tiles, on a run of neighbours, and on sizes from anywhere."""
    call, count = series(rng), length // 4
    near = rng.choice(EDGES[count:]) - count
    anywhere = [int(EDGES[-1] ** rng.random()) for _ in range(count)]
    sizes = [*rng.sample(EDGES, count), *range(near, near + 2 * count), *anywhere]
    rng.shuffle(sizes)
    return [functools.partial(call, size) for size in sizes]


def altered(rng, described):
    """A call's description with one number changed: in one place, or in every shape and stride."""
    places = [
        (i, j) for i, x in enumerate(described) if isinstance(x, tuple) for j in range(len(x))
    ]
    i, j = rng.choice(places)
    old = described[i][j]
    new = rng.choice([old + 1, old + 8, old + 16, 16 * old, rng.choice([*EDGES, 2**20, 2**31])])
    changed = [(i, j)]
    if rng.random() < 0.7:
        changed = [(i, j) for i, j in places if described[i][j] == old]
    items = list(described)
    for i, j in changed:
        items[i] = type(items[i])((*items[i][:j], new, *items[i][j + 1 :]))  # a type is guarded
    return tuple(items)


def plan_without_memory(monkeypatch):
    """Nothing is then launched, and no result is written to, so large calls cost little."""

    def allocator(shape, strides, dtype, place):
        return lambda: torch.empty_strided(shape, strides, dtype=dtype)

    monkeypatch.setattr(tensors, "allocator", allocator)
    monkeypatch.setattr(launch, "launch", lambda *_: 0)
