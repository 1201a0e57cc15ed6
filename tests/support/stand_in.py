"""CPU tensors that the ops take for CUDA tensors, so that their calls reach the fake driver."""

import torch

from quack_aot._launcher import describe
from quack_aot.nn.decoding.calls import Call
from quack_aot.patching import cards
from quack_aot.runtime import device, driver, launch, takeover, tensors

from .interpreted import extent, memory


def forget_devices() -> None:
    """As in a process that has made no call yet."""
    launch.forget_plans()
    device._devices.clear()
    takeover.verdict.cache_clear()
    takeover.fuses_whole_layers.cache_clear()
    cards.told.clear()
    driver.open_driver.cache_clear()


def is_cpu(x) -> bool:
    return isinstance(x, torch.device) and x.type == "cpu"


def is_mask_origin(name, x) -> bool:
    """Attention takes a mask as its first element, so that no plan depends on its length."""
    return "mask" in name and isinstance(x, torch.Tensor) and x.dim() == 0


def whole_storage(x) -> tuple[int, int]:
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class StandIn:
    def __init__(self, monkeypatch) -> None:
        self.ordinal = 0
        """The GPU on which every CPU tensor appears to be."""
        self.streams = {0: 0, 1: 0}
        """Each GPU's current stream."""
        monkeypatch.setattr(launch, "describe", self._describe)
        monkeypatch.setattr(Call, "run", self._noting(Call.run))
        monkeypatch.setattr(cards, "gpu_of", lambda x: self.ordinal if x.is_cpu else None)
        monkeypatch.setattr(tensors, "allocator", self._allocator)
        monkeypatch.setattr(tensors, "stream_getter", lambda x: lambda: self.streams[x.index])

    def _noting(self, run):
        """A decode step describes all its calls before it runs the first."""

        def noted(call, into=None, **alike):
            memory.forget()
            memory.results += map(extent, (into or {}).values())
            self._describe(call.arguments | alike)
            return run(call, into, **alike)

        return noted

    def _describe(self, arguments):
        if "A" not in arguments or memory.errors is not None:  # the interpreter will run it
            if memory.launched:
                memory.forget()
            memory.inputs += [extent(x) for x in arguments.values() if isinstance(x, torch.Tensor)]
            memory.inputs += [
                whole_storage(x) for name, x in arguments.items() if is_mask_origin(name, x)
            ]
        place = torch.device("cuda", self.ordinal)
        return tuple(place if is_cpu(x) else x for x in describe(arguments))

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
