"""What a call costs on the CPU."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from .. import gemm, linear_func, rmsnorm
from ..testing.caches import bounded_caches
from .gemm_bench import compile_now

FIRST_RESULT = """
import time, torch
a = torch.randn(1024, 1024, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
import quack_aot
quack_aot.gemm(a, a.T)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""
ROUNDS = 15
CALLS = 500
"""Too few to fill the launch queue, so the host never waits for the GPU."""
WIDTH = 4096
HEADS, HEAD_SIZE, FIRST_KEYS = 32, 128, 512

Function = Callable[..., object]


def first_result_s() -> float:
    """From `import quack_aot` to a result, in a new process where torch and CUDA are up."""
    command = [sys.executable, "-c", FIRST_RESULT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def take_turns(functions: Sequence[Function], *inputs: object) -> list[float]:
    """Each function's microseconds a call."""

    def mean_us(function: Function) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            function(*inputs)
        return (time.perf_counter() - start) / CALLS * 1e6

    rounds = [[mean_us(function) for function in functions] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def repeated_call_us() -> list[float]:
    """Ours, and `torch.mm`'s."""
    return take_turns((gemm, torch.mm), *torch.randn(2, 256, 256, dtype=torch.bfloat16).cuda())


@torch.no_grad()
def linear_us(shape: tuple[int, ...], bias: bool, compiled: bool) -> list[float]:
    """`linear_func`'s and `F.linear`'s; then the compiled one's, and its first result."""
    layer = torch.nn.Linear(shape[-1], 256, bias, "cuda", torch.bfloat16)
    inputs = layer.weight.new_ones(shape), layer.weight, layer.bias
    if not compiled:
        return take_turns((linear_func, F.linear), *inputs)
    function, first_s = compile_now(lambda *x: F.linear(*x), *inputs)  # noqa: PLW0108
    return [*take_turns((linear_func, F.linear, function), *inputs), first_s]


def on_new_sizes(ours: Function, theirs: Function, calls: Sequence[tuple]) -> list[float]:
    """Each one's median microseconds for a whole call on sizes that it has not met.

    Ours first loads its kernels, and then forgets its plans and choices. PyTorch cannot forget
    cuBLAS's, so it makes each call only once.
    """

    def median_us(function: Function) -> float:
        torch.cuda.synchronize()
        times = []
        for inputs in calls:
            start = time.perf_counter()
            function(*inputs)
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6

    median_us(ours)
    for cache in bounded_caches():
        cache.cache_clear()
    return [median_us(ours), median_us(theirs)]


def new_m_us(step: int) -> list[float]:
    """`gemm`'s and `torch.mm`'s. With a `step` of 8, no two sizes of M share a choice of kernel."""
    x, weight = normal(CALLS, WIDTH), normal(WIDTH, WIDTH)
    return on_new_sizes(gemm, torch.mm, [(x[:m], weight.T) for m in range(1, CALLS, step)])


def growing_n_us() -> list[float]:
    """`gemm`'s and `torch.bmm`'s, on one token's attention scores. Each call has one more key."""
    queries, keys = normal(HEADS, 1, HEAD_SIZE), normal(HEADS, FIRST_KEYS + CALLS, HEAD_SIZE)
    calls = [(queries, keys[:, : FIRST_KEYS + i].mT) for i in range(CALLS)]
    return on_new_sizes(gemm, torch.bmm, calls)


def new_rows_us() -> list[float]:
    """`rmsnorm`'s and `F.rms_norm`'s."""
    x, weight = normal(CALLS, WIDTH), normal(WIDTH)
    calls = [(x[:rows], weight) for rows in range(1, CALLS)]
    return on_new_sizes(rmsnorm, lambda x, weight: F.rms_norm(x, (WIDTH,), weight), calls)


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")
