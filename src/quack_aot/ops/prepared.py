"""From a checked call to the steps that the launcher fires."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from ..core.errors import DriverError, UnsupportedDeviceError
from ..core.settings import print_autotuning, record_file
from ..runtime import driver, tensors
from ..runtime.device import Device, get_device
from ..runtime.plan import Launch
from ..runtime.record import record_problem
from .gemm_call import Call, Request
from .gemm_outputs import output_values
from .gemm_plan import orient_all, plan_gemm, problem_of

MAX_PLANS = 4096

Bound = tuple[bytes, Callable[[], int], Callable[[], Tensor] | None]
"""The steps, a function that gives the stream, and one that allocates the scratch, if any."""


def device_at(place: torch.device, name: str) -> Device | None:
    """None on the CPU and the meta device, which run the op's definition."""
    if (kind := place.type) in ("cpu", "meta"):
        return None
    if kind != "cuda":
        runs = "quack_aot runs on CUDA GPUs and the CPU"
        raise UnsupportedDeviceError(f"{name} is on {place}; {runs}")
    return get_device(place.index)


def bind(place: torch.device, call: Call, request: Request) -> Bound | None:
    """Plan a GEMM."""
    if (device := device_at(place, "A")) is None:
        if (file := record_file()) and all(call[:4]):
            operands = orient_all(None, call, request)
            record_problem(file, problem_of(call, operands, output_values(call)))
        return None
    plan = plan_gemm(device.dispatcher, call, request)
    if plan.choice and (file := record_file()):
        record_problem(file, plan.problem)
    if plan.choice and print_autotuning():
        announce(plan.problem, f"{plan.choice.config} ({plan.choice.reason})")
    return bind_launches(device, place, plan.launches, plan.scratch_bytes)


def announce(problem: object, choice: object) -> None:
    print(f"quack_aot: {problem}: {choice}", file=sys.stderr)


def bind_launches(
    device: Device, place: torch.device, launches: list[Launch], scratch_bytes: int
) -> Bound:
    new_scratch = None
    if scratch_bytes:
        new_scratch = tensors.allocator((scratch_bytes,), (1,), torch.uint8, place)
    return device.bind(launches), tensors.stream_getter(place), new_scratch


def launch_failed(status: int) -> DriverError:
    return DriverError(f"a kernel's launch failed: {driver.open_driver().describe(status)}")
