from unittest import mock

import pytest
from support import packs

from quack_aot.generator.ops import OPS
from quack_aot.generator.stages.folders import Folders
from quack_aot.generator.stages.space import enumerate_space


@pytest.fixture(scope="session")
def space(tmp_path_factory):
    """Each kernel's name, with why it was pruned or None."""
    folders = Folders(tmp_path_factory.mktemp("build"), tmp_path_factory.mktemp("tables"))
    enumerate_space(folders, "sm_90a")
    return folders.load("space")


@pytest.fixture
def folders(tmp_path, space):
    """As `quack-aot space` leaves them, for an H100 with no timings."""
    folders = Folders(tmp_path / "build", tmp_path / "tables")
    folders.save("space", space)
    folders.save_gpu(packs.h100())
    return folders


@pytest.fixture
def only_gemms(space):
    """The stages see no other op. `monkeypatch.delitem` would put them back in reverse."""
    with mock.patch.dict(OPS, {"gemm": OPS["gemm"]}, clear=True):
        yield


@pytest.fixture
def compiler():
    pytest.importorskip("elftools", reason="needs the tune extra")
