"""What a GEMM costs on the CPU."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

from ..ops.gemm import gemm
from ..ops.gemm_run import prepare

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


def first_result_s() -> float:
    """From `import quack_aot` to a result, in a new process where torch and CUDA are up."""
    command = [sys.executable, "-c", FIRST_RESULT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def repeated_call_us() -> tuple[float, float]:
    """Ours, and `torch.mm`'s."""
    a, b = torch.randn(2, 256, 256, dtype=torch.bfloat16, device="cuda")

    def mean_us(product: Callable[..., object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            product(a, b)
        return (time.perf_counter() - start) / CALLS * 1e6

    ours, theirs = zip(*((mean_us(gemm), mean_us(torch.mm)) for _ in range(ROUNDS)), strict=True)
    return statistics.median(ours), statistics.median(theirs)


def new_shape_us() -> float:
    """A whole call with an M that has no plan yet, once its kernel is loaded."""
    x, weight = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    inputs, b = [x[:m] for m in range(1, CALLS)], weight.T
    times: list[float] = []
    for _ in range(2):
        prepare.cache_clear()
        times.clear()
        for a in inputs:
            start = time.perf_counter()
            gemm(a, b)
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
