"""From a checked call to the steps that the launcher fires, for the plain and the fused GEMMs."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from ..core.errors import DriverError, UnsupportedDeviceError
from ..core.settings import print_autotuning
from ..runtime import driver, tensors
from ..runtime.device import get_device
from .gemm_call import Call, Request
from .gemm_plan import plan_gemm

MAX_PLANS = 4096

Bound = tuple[bytes, Callable[[], int], Callable[[], Tensor] | None]
"""The steps, a function that gives the stream, and one that allocates the scratch, if any."""


def bind(place: torch.device, call: Call, request: Request) -> Bound | None:
    """None on the CPU and the meta device, which run the op's definition."""
    if (kind := place.type) in ("cpu", "meta"):
        return None
    if kind != "cuda":
        raise UnsupportedDeviceError(f"A is on {place}; quack_aot runs on CUDA GPUs and the CPU")
    device = get_device(place.index)
    plan = plan_gemm(device.dispatcher, call, request)
    if plan.choice and print_autotuning():
        choice = f"{plan.choice.config} ({plan.choice.reason})"
        print(f"quack_aot: {plan.problem}: {choice}", file=sys.stderr)
    new_scratch = None
    if plan.scratch_bytes:
        new_scratch = tensors.allocator((plan.scratch_bytes,), (1,), torch.uint8, place)
    return device.bind(plan.launches), tensors.stream_getter(place), new_scratch


def launch_failed(status: int) -> DriverError:
    return DriverError(f"a GEMM's launch failed: {driver.open_driver().describe(status)}")
