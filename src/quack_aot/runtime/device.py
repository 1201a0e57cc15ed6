"""One GPU in this process: its packs, its dispatcher, and the kernels loaded so far."""

import functools
import threading
import warnings
from pathlib import Path

from ..core.archs import ARCHS, RESERVED_SMEM_BYTES, STAND_IN_SUFFIX, STAND_INS, arch_of
from ..core.config import MAX_CLUSTER_BLOCKS
from ..core.errors import UnsupportedDeviceError
from ..core.gpu import MAX_BLOCKS_PER_SM, Gpu
from ..core.settings import pack_folders, stand_in
from ..core.tracing import opaque
from ..dispatch.dispatcher import Dispatcher
from ..packs.layers import open_packs
from ..packs.pack import Pack, shipped_packs
from ..planning.launch import Launch
from . import driver
from .steps import HEADER, Loaded, pack_step
from .traces import tree_of

PROBE_KERNEL = "clear"
BLACKWELL_MAJORS = (10, 12)

_devices: dict[int, "Device"] = {}
_lock = threading.RLock()


def arch_for(ordinal: int) -> str | None:
    """The architecture of the pack that a GPU runs."""
    arch, other = arch_of(driver.open_driver().properties(ordinal).capability), stand_in()
    if other and other + STAND_IN_SUFFIX not in STAND_INS:
        known = " or ".join(x.removesuffix(STAND_IN_SUFFIX) for x in STAND_INS)
        raise ValueError(f"QUACK_AOT_STAND_IN is {other!r}; it takes {known}")
    return other + STAND_IN_SUFFIX if other and arch == "sm_90a" else arch


class Device:
    def __init__(self, ordinal: int, folder: Path | None = None) -> None:
        self.ordinal = ordinal
        self.driver = driver.open_driver()
        self.properties = self.driver.properties(ordinal)
        arch = arch_for(ordinal)
        alone, folder = folder is not None, folder or shipped_packs().get(arch or "")
        if folder is None or (pack := Pack(folder)).arch != arch:
            raise UnsupportedDeviceError(
                "GPU {}, {}, has compute capability {}.{}; the baked kernels are for {}{}".format(
                    ordinal,
                    self.properties.name,
                    *self.properties.capability,
                    pack.arch if folder else ", ".join(shipped_packs()) or "no architecture",
                    f". Build with QUACK_AOT_ARCHS={arch}" if arch and not alone else "",
                )
            )
        self.pack = pack
        """The shipped pack, or the one given to `use_pack`."""
        ahead = [] if alone else self._packs_ahead()
        self._joined = pack.joined(ahead)
        self.context = self.driver.primary_context(ordinal)
        overlaps = ARCHS[pack.arch].has_clusters
        overlaps_in_graphs = self.driver.version >= driver.GRAPH_OVERLAP_DRIVER
        mends_maps = self.properties.capability[0] in BLACKWELL_MAJORS
        quirks = overlaps, overlaps_in_graphs, mends_maps
        self.header = HEADER.pack(*self.driver.entry_points(), self.context, ordinal, *quirks)
        self._handles: dict[tuple[str, int], int] = {}
        self.load = functools.cache(self._load)
        self.gpu = self._describe()
        self.dispatcher = Dispatcher(pack, self.gpu, ahead)
        tuned = {f"{gpu.name} with {gpu.sms} SMs" for x in ahead for gpu in x.gpus.values()}
        if tuned and not any(layer.own for layer in self.dispatcher.layers[:-1]):
            warnings.warn(
                f"QUACK_AOT_PACKS has no table for GPU {ordinal}, {self.gpu.name} with "
                f"{self.gpu.sms} SMs; only for {', '.join(sorted(tuned))}",
                stacklevel=2,
            )

    def _packs_ahead(self) -> list[Pack]:
        if not (folders := pack_folders()):
            return []
        cards = map(self.driver.properties, range(self.driver.device_count()))
        return open_packs(folders, self.pack.arch, {x.capability for x in cards})

    def _load(self, name: str, smem_bytes: int = 0) -> Loaded:
        kernel = self._joined.kernels[name]
        limit = smem_bytes or min(kernel.smem_bytes, self.gpu.block_smem_bytes)
        with _lock:  # or threads that race would each load a kernel, and none is ever unloaded
            if (name, limit) not in self._handles:
                code = self._joined.fatbin(name), kernel.entry
                self._handles[name, limit] = self.driver.load(
                    *code, self.ordinal, self.context, limit
                )
        return Loaded(kernel, self._handles[name, limit])

    def _describe(self) -> Gpu:
        card, name = self.properties, self.properties.name
        if (arch := self.pack.arch) in STAND_INS:
            name += f" as {arch.removesuffix(STAND_IN_SUFFIX)}"
        counts = self._count_clusters() if ARCHS[arch].has_clusters else [(0,)] * MAX_BLOCKS_PER_SM
        # Lone blocks fit every SM, even where the driver counts no clusters.
        clusters = tuple((row[0] or card.sms * b, *row[1:]) for b, row in enumerate(counts, 1))
        return Gpu(
            name, arch, card.sms, card.l2_bytes, card.memory_gbps, clusters, card.sm_smem_bytes
        )

    def _count_clusters(self) -> tuple[tuple[int, ...], ...]:
        """Ask the driver how many fit, with a kernel sized to each share of an SM."""
        sm_smem_bytes = self.properties.sm_smem_bytes
        probe = self.load(PROBE_KERNEL, sm_smem_bytes - RESERVED_SMEM_BYTES)
        shares = (sm_smem_bytes // (b + 1) - RESERVED_SMEM_BYTES for b in range(MAX_BLOCKS_PER_SM))
        return tuple(
            tuple(
                self.driver.resident_clusters(
                    probe.handle, self.context, probe.kernel.threads, share, blocks + 1
                )
                for blocks in range(MAX_CLUSTER_BLOCKS)
            )
            for share in shares
        )

    def bind(self, launches: list[Launch]) -> bytes:
        """The launches as the native launcher takes them. Loads their kernels."""
        steps = [pack_step(opaque(self.load, x.kernel), x) for x in launches]
        return opaque(b"".join, (self.header, *steps))

    def load_all(self) -> int:
        """Load every kernel, and return how many there are."""
        for name in self._joined.kernels:
            self.load(name)
        return len(self._joined.kernels)


def get_device(ordinal: int) -> Device:
    if ordinal not in _devices:
        with _lock:
            if ordinal not in _devices:
                _devices[ordinal] = Device(ordinal)
    return _devices[ordinal]


def function_winners(ordinal: int, function: str) -> dict[str, str]:
    """For a tuned function's `module:qualname`: each key's config on this GPU. Do not change it."""
    return get_device(ordinal).dispatcher.winners(function)


def use_pack(ordinal: int, folder: Path) -> Device:
    """Run only this pack, such as the tuner's candidates, in place of all the layers.

    Call it before any op has run on the device: plans that are already made keep their kernels.
    """
    _devices[ordinal] = Device(ordinal, folder)
    tree_of.cache_clear()
    return _devices[ordinal]
