"""The edge cases of the kernels that are in no table, as `quack-aot verify` runs them."""

import ctypes

import pytest
import torch
from support import interpreted, packs, workers
from support.emulator import emulate

from quack_aot.core.untuned import UNTUNED_FAMILIES, untuned_family
from quack_aot.generator.spaces import support
from quack_aot.generator.tuning.runner import gpu_work
from quack_aot.generator.tuning.stages import verify
from quack_aot.runtime.device import get_device
from quack_aot.testing import tensors
from quack_aot.testing.cases import edge_cases, first_fault, first_wrong, is_right
from quack_aot.testing.soak.run import UNTUNED, kernels_by_op

KERNELS = [x for x in support.specs(packs.ARCH) if untuned_family(x)]
FIRST_OF_FAMILY = list({untuned_family(x): x for x in reversed(KERNELS)}.values())
JOINED = [x for x in KERNELS if untuned_family(x) == "joined"]
"""`test_joined_kernels.py` interprets these."""
INTERPRETED = [x for x in KERNELS if x not in JOINED]
SMALL = 100_000
"""The most work of a case that is quick in the interpreter."""


def slow_in_fp16(names):
    return [pytest.param(x, marks=[pytest.mark.slow] * ("fp16" in x)) for x in names]


@pytest.fixture
def on_cpu(emulated, monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    interpreted.let_cases_write(monkeypatch)
    torch.manual_seed(0)


def small_cases(name):
    return [x for x in edge_cases(name) if x.work <= SMALL]


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_on_a_gpu(name):
    assert first_fault(name) is None


@pytest.mark.parametrize("name", slow_in_fp16(INTERPRETED))
def test_the_small_cases_in_the_interpreter(on_cpu, name):
    with interpreted.gemms():
        assert first_wrong(small_cases(name)) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in INTERPRETED if "fp16" not in x])
def test_the_large_cases_in_the_interpreter(on_cpu, name):
    with interpreted.gemms():
        assert first_wrong(x for x in edge_cases(name) if x.work > SMALL) is None


@pytest.mark.parametrize("name", INTERPRETED + slow_in_fp16(JOINED))
@pytest.mark.parametrize("large", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_case_launches_its_kernel_and_fails_if_that_writes_nothing(
    on_cpu, driver, name, large
):
    launched = []
    driver.on_launch = lambda x: launched.append(x.kernel.name)
    for case in (x for x in edge_cases(name) if (x.work > SMALL) == large):
        launched.clear()
        assert is_right(case) is False and name in launched, case


def spread(x, dim):
    """A copy whose last entry along `dim` lies past 2^32 bytes. Little of its memory is touched."""
    if not torch.is_tensor(x) or x.dim() < max(2, dim + 1) or x.shape[dim] == 1:
        return x
    strides = list(x.contiguous().stride())
    strides[dim] = (2**32 // x.itemsize // (x.shape[dim] - 1) + x.numel() + 256) & -256
    return torch.empty_strided(x.shape, strides, dtype=x.dtype).copy_(x)


@pytest.mark.parametrize("name", [x for x in INTERPRETED if "fp16" not in x])
def test_offsets_of_over_32_bits(on_cpu, name):
    case = edge_cases(name)[2 if name.startswith("loss") else 0]
    call = case.call()
    dims = max(x.dim() for x in call.inputs.values() if torch.is_tensor(x))
    # Some kernels take no stride between columns, and attention's only those between sequences.
    is_packed = any(x in name for x in ("fp8", "int4", "mxfp4"))
    dims -= "wide" in name or is_packed or name.startswith(("linear", "prologue", "permute"))
    for dim in range(1 if name.startswith("attention") else dims):
        built = case.build()
        given = built.arguments(0)
        moved = {
            x: spread(y, dim)
            for x, y in given.items()
            if x in call.inputs or not (call.allocates or name.startswith("attention"))
        }
        with interpreted.gemms():
            built.call(given | moved)
        for output in (x for x in built.outputs if x.name in moved):
            output.copies[0].copy_(moved[output.name])
        assert all(flags.all() for x in built.outputs for flags in x.verdicts()), dim


@pytest.mark.parametrize("name", FIRST_OF_FAMILY)
def test_a_write_before_the_result_is_found(on_cpu, driver, name):
    def underrun(launch):
        emulate(launch)
        for address in filter(
            None, map(launch.params.get, ("out", "q_out", "out_rows", "loss", "scales"))
        ):
            ctypes.memset(address - 2, 0, 2)

    assert is_right(edge_cases(name)[1])
    driver.on_launch = underrun
    assert not is_right(edge_cases(name)[1])


@pytest.mark.parametrize("name", FIRST_OF_FAMILY)
def test_verifys_worker_runs_them(on_cpu, driver, monkeypatch, name):
    monkeypatch.setattr(gpu_work, "open_device", lambda pack: None)
    driver.on_launch = lambda launch: None
    problem, candidates = gpu_work.check_of(name)
    request = gpu_work.GpuRequest(None, problem, dict.fromkeys(candidates, "hash"), gpu_work.CHECK)
    (result,) = gpu_work.run_request(request, print).results.values()
    assert result == f"wrong on {edge_cases(name)[0]} (case 0)"


def test_verify_asks_for_each(monkeypatch):
    monkeypatch.setenv("FAULTS", " ".join(f"{x}=wrong" for x in KERNELS))
    monkeypatch.setattr(verify, "runnable", lambda *_: list(support.specs(packs.ARCH)))
    found = verify.verify(packs.shipped(), packs.h100(), workers.fake_check)
    assert found == dict.fromkeys(KERNELS, "wrong")


def test_a_card_with_no_clusters_gets_only_the_kernels_that_it_can_run(on_cpu, driver):
    driver.cards[0] = driver.cards[0]._replace(refused_clusters=tuple(range(1, 9)))
    driver.on_launch, device = lambda launch: None, get_device(0)
    fitting = {x for x in KERNELS if x not in JOINED or "_c1x1_" in x}
    assert set(KERNELS) & set(verify.runnable(device.pack, device.gpu)) == fitting
    assert set(kernels_by_op(device)[UNTUNED]) == fitting
    for name in fitting:
        edge_cases(name)[0].build().run()
    assert fitting <= {x.name for x in driver.loaded}


def test_every_other_support_kernel_only_helps_a_tuned_one():
    """`verify` runs no case for those, so a new family must be listed as untuned."""
    helpers = "clear", "repack", "reduce_", "finish_", "sum_", "widen_scales"
    assert all(x.startswith(helpers + UNTUNED_FAMILIES) for x in support.specs(packs.ARCH))
