"""Opening a GPU: which table it gets, and the errors for a wrong card, driver or install."""

import subprocess
import sys

import pytest
import torch
from support import packs
from support.fake_driver import Card, has_real_driver

from quack_aot import DriverError, PackError, UnsupportedDeviceError, gemm
from quack_aot.runtime.device import get_device, use_pack


def call():
    a = torch.empty(256, 256, dtype=torch.bfloat16)
    return gemm(a, a.T, config=packs.COOPERATIVE)


def test_the_gpu_is_described_from_the_driver(driver):
    driver.cards[1] = Card("NVIDIA H800", gpcs=(16, 16, 14))
    gpu = get_device(1).gpu
    assert (gpu.name, gpu.arch, gpu.sms, gpu.memory_gbps) == ("NVIDIA H800", "sm_90a", 46, 3352)
    assert [gpu.resident(blocks, 1) for blocks in (1, 2, 3, 4)] == [46, 92, 138, 184]
    assert [gpu.resident(1, cluster) for cluster in (2, 4, 8)] == [23, 11, 5]


def test_a_card_with_no_table_borrows_one_and_fills_its_own_sms(driver, stand_in):
    driver.cards[0] = Card("NVIDIA H20", gpcs=(10,) * 7 + (8,))
    a = torch.empty(4096, 64, dtype=torch.bfloat16)
    gemm(a, a.T)
    gemm(a, a.T, config=packs.COOPERATIVE)
    dispatcher = get_device(0).dispatcher
    assert dispatcher.table is not None and not dispatcher.own_table
    assert driver.launches[-1].blocks == 78


@pytest.mark.parametrize(("major", "minor"), [(7, 5), (11, 0)])
def test_another_architecture_is_refused_by_name(driver, stand_in, major, minor):
    driver.cards[0] = Card("NVIDIA Other", (major, minor))
    with pytest.raises(UnsupportedDeviceError, match=f"NVIDIA Other.*{major}.{minor}.*sm_90a"):
        call()
    assert not driver.loaded
    stand_in.ordinal = 1
    call()
    assert len(driver.launches) == 1


def test_an_old_driver_is_refused_with_the_version_needed(driver, stand_in):
    driver.version = 11_080
    with pytest.raises(DriverError, match=r"CUDA 11\.8.*525"):
        call()


def test_a_driver_with_no_device_says_so(driver, stand_in):
    driver.cards.clear()
    with pytest.raises(DriverError, match="CUDA_ERROR_NO_DEVICE"):
        call()


def test_no_driver_is_an_error_with_the_version_needed():
    if has_real_driver():
        pytest.skip("a driver is installed")
    script = "from quack_aot.runtime.device import get_device; get_device(0)"
    child = subprocess.run(
        [sys.executable, "-c", script], check=False, capture_output=True, text=True
    )
    message = child.stderr.rpartition("errors.DriverError: ")[2]
    assert message.startswith("no NVIDIA driver") and "525" in message


@pytest.mark.parametrize("damage", ["truncate", "remove"])
def test_a_bad_fatbin_is_named_and_never_reaches_the_driver(driver, stand_in, tmp_path, damage):
    folder = packs.copy_pack(tmp_path)
    for path in folder.glob("kernels/gemm_*"):
        path.write_bytes(path.read_bytes()[:-1]) if damage == "truncate" else path.unlink()
    use_pack(0, folder)
    with pytest.raises(PackError, match=r"gemm_bf16_nt_persistent_128x256x64_c2x1\w*\.fatbin"):
        call()
    assert not driver.refusals and not driver.launches


@pytest.mark.parametrize("name", ["manifest.json", f"tables/{packs.h100().slug}.json"])
def test_a_truncated_manifest_or_table_is_named(driver, tmp_path, name):
    path = packs.copy_pack(tmp_path) / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(PackError, match=f"{name} is damaged"):
        use_pack(0, tmp_path / "pack")
