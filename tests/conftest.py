import functools
import os
import shutil
import signal

import pytest
import torch
from hypothesis import settings
from support import packs
from support.emulator import emulate
from support.fake_driver import Card, FakeDriver, Library, has_real_driver
from support.operands import Operands
from support.pretend import pretend_gpu
from support.stand_in import StandIn, forget_devices

from quack_aot.cli import main
from quack_aot.core.archs import arch_of

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")
os.environ["QUACK_AOT_SHARED_GPU"] = "1"  # pytest's workers share one, and no test is timed
torch.set_num_threads(1)  # the CPU's share of each test is too small to divide
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored


@functools.cache
def has_supported_gpu() -> bool:
    return torch.cuda.is_available() and arch_of(torch.cuda.get_device_capability()) is not None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_supported_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a supported GPU"))


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Workers share one GPU, so none may keep what a large test left in PyTorch's cache."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    if torch.cuda.is_available() or has_real_driver():
        pytest.skip("the fake driver cannot be loaded beside a real one")
    if not shutil.which("cc"):
        pytest.skip("the fake driver needs a C compiler")
    return Library(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def driver(libcuda):
    """A fake driver with two H100s, in a process that has made no call yet."""
    forget_devices()
    idle = libcuda.driver
    libcuda.driver = FakeDriver(list(packs.shipped().kernels.values()), [Card(), Card()])
    yield libcuda.driver
    libcuda.driver = idle
    forget_devices()


@pytest.fixture
def stand_in(driver, monkeypatch):
    """Calls on CPU tensors go to the fake driver, which records them and computes nothing."""
    return StandIn(monkeypatch)


@pytest.fixture
def emulated(driver, stand_in):
    """Calls on CPU tensors go to the fake driver, which computes what their launches say."""
    driver.on_launch = emulate


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def make(request):
    """Operands for the CPU's reference, for emulated launches, and for the kernels."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return Operands("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `quack-aot` and returns its output, or if it fails, its message."""

    def command(line, *more):
        monkeypatch.setattr("sys.argv", ["quack-aot", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code or capsys.readouterr().out

    return command


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture
def pretended(emulated, monkeypatch):
    """The harness runs on the emulator, and its races give made-up times."""
    pretend_gpu(monkeypatch)
