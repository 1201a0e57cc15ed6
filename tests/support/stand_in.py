"""CPU tensors that the ops take for CUDA tensors, so that their calls reach the fake driver."""

import torch

from quack_aot.nn import launch
from quack_aot.ops import fused_run, gemm_run
from quack_aot.ops.rows import run as rows_run
from quack_aot.runtime import device, driver, tensors

from .interpreted import extent, memory


def forget_devices() -> None:
    """As in a process that has made no call yet."""
    gemm_run.prepare.cache_clear()
    fused_run.prepare.cache_clear()
    rows_run.prepare.cache_clear()
    launch.prepare_linear.cache_clear()
    launch.prepare_act.cache_clear()
    device._devices.clear()
    driver.open_driver.cache_clear()


class StandIn:
    def __init__(self, monkeypatch) -> None:
        self.ordinal = 0
        """The GPU on which every CPU tensor appears to be."""
        self.streams = {0: 0, 1: 0}
        """Each GPU's current stream."""
        for module in (gemm_run, fused_run, launch):
            monkeypatch.setattr(module, "describe", self._describe_operand)
        monkeypatch.setattr(rows_run, "describe", self._describe_input)
        monkeypatch.setattr(tensors, "allocator", self._allocator)
        monkeypatch.setattr(tensors, "stream_getter", lambda x: lambda: self.streams[x.index])

    def _describe(self, x):
        layout = tensors.Layout(*tensors.describe(x))
        if x.is_cpu:
            layout = layout._replace(device=torch.device("cuda", self.ordinal))
        return tuple(layout)

    def _describe_operand(self, x):
        return self._describe(x) if memory.errors is None else self._describe_input(x)

    def _describe_input(self, x):
        if memory.launched:
            memory.forget()
        memory.inputs.append(extent(x))
        return self._describe(x)

    @staticmethod
    def _allocator(shape, strides, dtype, place):
        def allocate():
            # Torch's quick CUDA allocation refuses subclasses of tuple, such as torch.Size.
            assert type(shape) is type(strides) is tuple
            poison = torch.nan if dtype.is_floating_point else 0xFF
            result = torch.empty_strided(shape, strides, dtype=dtype).fill_(poison)
            if memory.inputs and not memory.launched:
                memory.results.append(extent(result))
            return result

        return allocate
