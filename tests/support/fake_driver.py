"""A CUDA driver that checks calls against the documented limits, and records launches.

It sits behind `libcuda.c`, so cuda-bindings, `runtime.driver` and the native launcher all run
unchanged. Methods named after the driver's functions take their C arguments.
"""

import ctypes
import math
import struct
import subprocess
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from quack_aot.core.files import digest
from quack_aot.packs.pack import Kernel

INVALID_VALUE, NO_DEVICE, INVALID_DEVICE, INVALID_IMAGE, INVALID_CONTEXT = 1, 100, 101, 200, 201
INVALID_HANDLE, NOT_FOUND, OUT_OF_RESOURCES, INVALID_CLUSTER_SIZE = 400, 500, 701, 912
CAPTURE_UNSUPPORTED = 900
CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION, MAX_DYNAMIC_SHARED_SIZE = 4, 6, 8
SM_SMEM_BYTES, RESERVED_SMEM_BYTES = 228 * 1024, 1024
PRIMARY, GREEN = 0x1000, 0x2000
"""Add a device's ordinal to get the handle of such a context."""

SIGNATURES = {
    "cuInit": "i",
    "cuDriverGetVersion": "p",
    "cuGetErrorString": "ip",
    "cuDeviceGetCount": "p",
    "cuDeviceGetName": "pii",
    "cuDeviceGetAttribute": "pii",
    "cuDevicePrimaryCtxRetain": "pi",
    "cuCtxGetCurrent": "p",
    "cuCtxGetDevice": "p",
    "cuCtxGetLimit": "pi",
    "cuCtxPushCurrent": "p",
    "cuCtxPopCurrent": "p",
    "cuStreamGetCaptureInfo": "pppppp",
    "cuLibraryLoadData": "ppppippi",
    "cuLibraryGetKernel": "ppp",
    "cuKernelSetAttribute": "iipi",
    "cuKernelGetFunction": "pp",
    "cuOccupancyMaxActiveClusters": "ppp",
    "cuTensorMapEncodeTiled": "piipppppiiii",
    "cuLaunchKernelEx": "pppp",
}
_SCALARS = {"ptr": "Q", "i64": "q", "i32": "i", "f32": "f"}
_ENCODED_MAP = "11Q"
LARGE_BIT = 1 << 21
"""Of a map's second word. Some drivers set it for a small tensor too, which Blackwell faults on."""
_ERROR_TEXT = ctypes.create_string_buffer(b"refused by the fake driver")


class Card(NamedTuple):
    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple[int, int] = (9, 0)
    gpcs: tuple[int, ...] = (18, 18, 16, 16, 16, 16, 16, 16)
    """The SMs in each group that a cluster must stay within."""
    sm_smem_bytes: int = SM_SMEM_BYTES
    memory_gbps: int = 3352
    refused_clusters: tuple[int, ...] = ()
    """Sizes that it answers with an error."""
    absent_clusters: tuple[int, ...] = ()
    """Sizes of which it says that none fit, whatever its groups."""

    def resident(self, cluster: int, smem_bytes: int) -> int:
        blocks = self.sm_smem_bytes // (smem_bytes + RESERVED_SMEM_BYTES)
        counts = (sms * blocks // cluster for sms in self.gpcs)
        return 0 if cluster in self.absent_clusters else sum(counts)


class TensorMap(NamedTuple):
    address: int
    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int


class Record(NamedTuple):
    kernel: Kernel
    blocks: int
    cluster: int
    smem_bytes: int
    stream: int
    context: int
    overlaps_previous: bool
    params: dict[str, Any]
    """Read from the launch in the manifest's order. A map that was never encoded is None."""


class Refusal(Exception):
    """Its arguments are a CUresult and the reason."""


def require(condition: Any, reason: str, status: int = INVALID_VALUE) -> None:
    if not condition:
        raise Refusal(status, reason)


def read(address: int, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def write(address: int, layout: str, *values: Any) -> None:
    data = struct.pack(layout, *values)
    ctypes.memmove(address, data, len(data))


class FakeDriver:
    def __init__(self, kernels: list[Kernel], cards: list[Card]) -> None:
        self.cards, self.version = cards, 12_090
        self.stack_bytes = 1024
        self.launches: list[Record] = []
        self.loaded: list[Kernel] = []
        self.retained: list[int] = []
        self.on_launch: Callable[[Record], None] = self.launches.append
        self.refusals: list[str] = []
        self.captures: dict[int, int] = {}
        """The number of each stream's capture, if it has one."""
        self.last_node = c_uint64(0)
        self._images: dict[str, Kernel] = {}
        self._handles: dict[int, Kernel] = {}
        self._smem_limits: dict[tuple[int, int], int] = {}
        self._thread, self._lock = threading.local(), threading.Lock()
        self.know(kernels)

    def know(self, kernels) -> None:
        self._images.update({kernel.fatbin_sha256: kernel for kernel in kernels})

    @property
    def contexts(self) -> list[int]:
        """The calling thread's stack."""
        return vars(self._thread).setdefault("contexts", [])

    def call(self, name: str, args: tuple[Any, ...]) -> int:
        try:
            getattr(self, name)(*args)
        except Exception as error:  # it cannot cross C, so it becomes a status
            self.refusals.append(f"{name}: {error!r}")
            print(self.refusals[-1])
            return error.args[0] if isinstance(error, Refusal) else INVALID_VALUE
        return 0

    def _card(self, ordinal: int) -> Card:
        require(0 <= ordinal < len(self.cards), f"device {ordinal}", INVALID_DEVICE)
        return self.cards[ordinal]

    def _ordinal(self) -> int:
        require(self.contexts, "no context is current", INVALID_CONTEXT)
        return self.contexts[-1] % PRIMARY

    def cuInit(self, flags):
        require(self.cards, "no device", NO_DEVICE)

    def cuDriverGetVersion(self, result):
        write(result, "i", self.version)

    def cuGetErrorString(self, status, result):
        write(result, "P", ctypes.addressof(_ERROR_TEXT))

    def cuDeviceGetCount(self, result):
        write(result, "i", len(self.cards))

    def cuDeviceGetName(self, result, length, ordinal):
        write(result, f"{length}s", self._card(ordinal).name.encode())

    def cuDeviceGetAttribute(self, result, attribute, ordinal):
        _, (major, minor), gpcs, smem_bytes, gbps, *_ = self._card(ordinal)
        memory = {36: 1000 * gbps, 37: 4000, 38: 50 * 2**20, 81: smem_bytes}
        write(result, "i", {16: sum(gpcs), 75: major, 76: minor, **memory}[attribute])

    def cuDevicePrimaryCtxRetain(self, result, ordinal):
        self._card(ordinal)
        self.retained.append(ordinal)
        write(result, "P", PRIMARY + ordinal)

    def cuCtxGetCurrent(self, result):
        write(result, "P", self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self, result):
        write(result, "i", self._ordinal())

    def cuCtxGetLimit(self, result, limit):
        self._ordinal()
        write(result, "N", {0: self.stack_bytes}[limit])

    def cuCtxPushCurrent(self, context):
        require(context - PRIMARY in self.retained, "not a retained context", INVALID_CONTEXT)
        self.contexts.append(context)

    def cuCtxPopCurrent(self, result):
        self._ordinal()
        write(result, "P", self.contexts.pop())

    def cuStreamGetCaptureInfo(self, stream, status, number, graph, nodes, count):
        write(status, "i", stream in self.captures)
        write(number, "Q", self.captures.get(stream, 0))
        write(nodes, "P", ctypes.addressof(self.last_node))
        write(count, "N", 1)

    def cuLibraryLoadData(self, result, image, *options):
        magic, _, header_bytes, body_bytes = read(image, "IHHQ")
        require(magic == 0xBA55ED50, "not a fatbin", INVALID_IMAGE)
        kernel = self._images[digest(ctypes.string_at(image, header_bytes + body_bytes))]
        with self._lock:
            self.loaded.append(kernel)
            handle = 0x10_0000 + len(self.loaded)
        self._handles[handle] = kernel
        write(result, "P", handle)

    def cuLibraryGetKernel(self, result, library, name):
        require(ctypes.string_at(name).decode() == self._handles[library].entry, "name", NOT_FOUND)
        write(result, "P", library)

    def cuKernelSetAttribute(self, attribute, value, kernel, ordinal):
        require(attribute == MAX_DYNAMIC_SHARED_SIZE, f"attribute {attribute}")
        most = self._card(ordinal).sm_smem_bytes - RESERVED_SMEM_BYTES
        require(0 <= value <= most, f"{value} bytes")
        self._smem_limits[kernel, ordinal] = value

    def cuKernelGetFunction(self, result, kernel):
        self._ordinal()
        write(result, "P", kernel)

    def _configure(self, config, function):
        """Check a CUlaunchConfig. Returns blocks, cluster, shared memory, stream, attributes."""
        *dims, smem_bytes, stream, first, count = read(config, "7IPPI")
        entries = (read(first + 72 * i, "2I3I") for i in range(count))
        attributes = {entry[0]: entry[2:] for entry in entries}
        is_older = self._card(self._ordinal()).capability < (9, 0)
        require(not (is_older and attributes), f"launch attributes {list(attributes)}")
        cluster = attributes.get(CLUSTER_DIMENSION, (1, 1, 1))
        require(function in self._handles, "not a kernel", INVALID_HANDLE)
        require(0 < dims[0] < 2**31 and dims[1:3] == [1, 1], f"grid {dims[:3]}")
        require(dims[3:] == [self._handles[function].threads, 1, 1], f"block {dims[3:]}")
        fits = 0 < cluster[0] <= 8 and cluster[1:] == (1, 1) and dims[0] % cluster[0] == 0
        require(fits, f"grid {dims[0]} in clusters of {cluster}", INVALID_CLUSTER_SIZE)
        refused = self._card(self._ordinal()).refused_clusters * (CLUSTER_DIMENSION in attributes)
        require(cluster[0] not in refused, f"clusters of {cluster[0]}", INVALID_CLUSTER_SIZE)
        limit = self._smem_limits.get((function, self._ordinal()))
        require(limit is not None, "the kernel was set up for another device", INVALID_HANDLE)
        require(smem_bytes <= limit, f"{smem_bytes} bytes of shared memory, over {limit}")
        return dims[0], cluster[0], smem_bytes, stream, attributes

    def cuOccupancyMaxActiveClusters(self, result, function, config):
        _, cluster, smem_bytes, _, _ = self._configure(config, function)
        write(result, "i", self._card(self._ordinal()).resident(cluster, smem_bytes))

    def cuTensorMapEncodeTiled(self, result, kind, rank, address, *arrays_and_modes):
        sizes, strides, box, steps, interleave, swizzle, promotion, fill = arrays_and_modes
        require(self._card(self._ordinal()).capability >= (9, 0), "the card has no TMA")
        require((kind, interleave, fill) == (1, 0, 0), "not a map of 16-bit elements")
        sizes, strides, box = read(sizes, "3Q"), read(strides, "2Q"), read(box, "3I")
        require(result % 64 == 0, "the map is not 64-byte aligned")
        require(address and address % 16 == 0, f"address {address:#x}")
        require(rank in (2, 3) and all(0 < x <= 2**32 for x in sizes[:rank]), f"sizes {sizes}")
        require(all(x % 16 == 0 and x < 2**40 for x in strides), f"strides {strides}")
        require(strides[0] >= 2 * sizes[0], f"rows of {sizes[0]} are {strides[0]} bytes apart")
        require(all(0 < x <= 256 for x in box) and 2 * box[0] % 16 == 0, f"box {box}")
        require(2 * math.prod(box) <= SM_SMEM_BYTES, f"box {box}")
        require(read(steps, "3I") == (1, 1, 1) and 0 <= promotion <= 3, "steps or promotion")
        within = swizzle == 0 or (swizzle <= 3 and 2 * box[0] <= 16 << swizzle)
        require(within, f"box {box} with swizzle {swizzle}")
        swizzle_bytes = swizzle and 16 << swizzle
        write(
            result, _ENCODED_MAP, 0, LARGE_BIT, address, *sizes, *strides, *box[:2], swizzle_bytes
        )

    def _decode(self, at):
        _, flags, *x = read(at, _ENCODED_MAP)
        if not any(x):
            return None
        found = TensorMap(x[0], tuple(x[1:4]), tuple(x[4:6]), tuple(x[6:8]), x[8])
        extent = 2 * x[1] + (x[2] - 1) * x[4] + (x[3] - 1) * x[5] * (x[4] != x[5])
        is_small = extent < 128 * 1024 and self._card(self._ordinal()).capability >= (10, 0)
        require(flags == (0 if is_small else LARGE_BIT), f"bit 85 of a map of {extent} bytes")
        return found

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        blocks, cluster, smem_bytes, stream, attributes = self._configure(config, function)
        fits = cluster == 1 or self._card(self._ordinal()).resident(cluster, smem_bytes)
        require(fits, f"no cluster of {cluster} fits", INVALID_CLUSTER_SIZE)
        kernel, params = self._handles[function], {}
        sized = smem_bytes == kernel.smem_bytes or "sized_at_launch" in kernel.metadata
        require(sized, f"{smem_bytes} bytes of shared memory")
        declared = [param.split(":") for param in kernel.params.split()]
        for (name, kind), at in zip(declared, read(pointers, f"{len(declared)}P"), strict=True):
            if kind == "map":
                params[name] = self._decode(at)
            else:
                (params[name],) = read(at, _SCALARS[kind])
        early = attributes.get(PROGRAMMATIC_SERIALIZATION, (0,))[0] == 1
        is_too_old = stream in self.captures and self.version < 12_030
        asks = PROGRAMMATIC_SERIALIZATION in attributes
        require(not (is_too_old and asks), "dependent launch in a capture", CAPTURE_UNSUPPORTED)
        self.last_node.value += 1
        place = stream, self.contexts[-1]
        self.on_launch(Record(kernel, blocks, cluster, smem_bytes, *place, early, params))


class Library:
    """The fake libcuda.so.1, loaded into this process for good. `driver` answers its calls."""

    def __init__(self, folder: Path) -> None:
        path, source = folder / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
        flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
        subprocess.run(["cc", *flags, source, "-o", path], check=True)
        self.driver = FakeDriver([], [])
        self._library = ctypes.CDLL(str(path))
        self._functions = {name.encode(): self._export(name) for name in SIGNATURES}
        self._functions[b"cuGetProcAddress"] = self._library.cuGetProcAddress_v2
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._functions.get(name), c_void_p).value
        )
        hook = c_void_p.in_dll(self._library, "find_entry_point")
        hook.value = ctypes.cast(self._find, c_void_p).value
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # C keeps pointers to the callbacks

    def _export(self, name: str) -> Any:
        kinds = [c_uint64 if kind == "p" else c_int for kind in SIGNATURES[name]]
        return ctypes.CFUNCTYPE(c_uint32, *kinds)(lambda *args: self.driver.call(name, args))


def has_real_driver() -> bool:
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "find_entry_point")
    except OSError:
        return False
