"""The PTX of the gather op's kernels, interpreted on their edge cases."""

import pytest
import torch
from support import cards, interpreted, packs
from support.gemm_cases import fault_in
from support.groups import looped, offsets_of
from support.operands import Operands, assert_exact
from support.ptx import Fault, Program

from quack_aot import gemm
from quack_aot.generator.spaces.ops.gather import TMEM, required
from quack_aot.runtime.device import use_pack
from quack_aot.testing import tensors

AROUND, ODD, LAPS, MANY, GATHERED = 0, 1, 2, 3, 4
"""Places in `edges.grouped_edges`. Add the last for the same with an index."""
SAMPLE = {
    "gather_bf16_tn": [GATHERED + LAPS],
    "gather_transposed_fp16_tn": [GATHERED + AROUND, ODD],
    "gather_gated_bf16_nn": [GATHERED + AROUND],
    "gather_colvec_dgated_bf16_nn": [GATHERED + AROUND, ODD],
    "gather_colvec_dact_fp16_nt": [LAPS],
}


@pytest.fixture(autouse=True)
def small_card(emulated, driver, monkeypatch):
    driver.cards[:] = [x._replace(gpcs=(8,)) for x in driver.cards]
    monkeypatch.setattr(tensors, "DEVICE", "cpu")


@pytest.mark.parametrize("variant", SAMPLE)
def test_a_sample(variant):
    assert fault_in(required(variant)[0], SAMPLE[variant]) is None


@pytest.mark.parametrize(
    "variant",
    [
        "gather_colvec_dgated_bf16_nn",
        pytest.param("gather_gated_bf16_nn", marks=pytest.mark.slow),
        pytest.param("gather_transposed_bf16_tn", marks=pytest.mark.slow),
    ],
)
def test_on_tcgen05(driver, tmp_path, variant):
    pytest.importorskip("elftools", reason="needs the tune extra")
    pack = cards.compiled_pack(tmp_path, "sm_100f", [name := f"{variant}_{TMEM}"])
    driver.cards[0] = cards.CARDS["b200"]._replace(gpcs=(8,))
    driver.know(pack.kernels.values())
    use_pack(0, pack.folder)
    assert fault_in(name, [ODD, GATHERED + ODD]) is None


def test_an_index_that_is_out_of_range_only_in_its_high_word_reads_zeros():
    make = Operands("cpu")
    x, y, out = make.ints(4, 16), make.ints(6, 8), make.ints(2, 8, 16).mT
    index = torch.tensor([2**32 + 1, 3, -(2**32), -1, 0, 2**31])
    grouping = {"cu_seqlens_k": offsets_of(make, (4, 2)), "A_idx": index}
    with interpreted.gemms():
        assert_exact(gemm(x.T, y, out, **grouping), looped(x.T, y, **grouping))


@packs.on_hopper
@pytest.mark.parametrize(
    ("removed", "message"),
    [("fence.proxy.async::generic", "no fence.proxy.async"), ("cp.async.mbarrier", "deadlock")],
)
def test_a_missing_instruction_is_noticed(monkeypatch, removed, message):
    def program(own, cubin):
        lines = interpreted.ptx_of(own, cubin).splitlines()
        return Program("\n".join(x for x in lines if removed not in x))

    monkeypatch.setattr(interpreted, "program", program)
    with pytest.raises(Fault, match=message):
        fault_in(required("gather_dact_bf16_nt")[0], [GATHERED + ODD])
