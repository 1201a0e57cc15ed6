"""A decode step's prologue. `test_untuned_kernels` runs its kernel's edge cases."""

import pytest
import torch
from support import packs

from quack_aot.ops.decoding.prologue import PrologueOptions, begin_step, can_begin_step
from quack_aot.runtime.chain import Steps
from quack_aot.testing import tensors
from quack_aot.testing.cases import edge_cases, first_wrong

if packs.ARCH != "sm_90a":
    pytest.skip("only Hopper has this kernel", allow_module_level=True)


def steps_on(device):
    return Steps(torch.device(device), invariant=False)


def test_the_definition_passes_the_kernels_cases(monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    torch.manual_seed(0)
    assert first_wrong(edge_cases("prologue_bf16")) is None


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_id_out_of_range_gives_nan(make, dtype):
    """The last two are valid in their low bits."""
    limits, embedding = torch.iinfo(dtype), make.normal(5, 16)
    ids = torch.tensor([4, -1, 5, limits.min, limits.max // 2 + 2], dtype=dtype, device=make.device)
    embedding._base.nan_to_num_()
    given = {"ids": ids, "embedding": embedding}
    hidden = begin_step(steps_on(make.device), given, PrologueOptions())["hidden"]
    assert torch.equal(hidden[0], embedding[4]) and hidden[1:].isnan().all()


def test_the_tables_are_transformers_own_but_for_near_ties(make):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(hidden_size=256, num_attention_heads=2)
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).to(make.device)
    rotary.attention_scaling = 1.2
    positions = torch.arange(0, 2**20, 2**14 + 1, device=make.device)
    options = PrologueOptions(scalings=(1.2,), table_dtype=torch.bfloat16)
    given = {"inv_freq": rotary.inv_freq, "position_ids": positions}
    found = begin_step(steps_on(make.device), given, options)
    tables = rotary(make.normal(1), positions[:, None])
    for name, expected in zip(("cos", "sin"), tables, strict=True):
        assert (found[name] != expected[:, 0]).sum() <= 4
        torch.testing.assert_close(found[name], expected[:, 0], rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": None}, "ids and embedding must come together"),
        ({"ids": torch.zeros(2)}, "ids must be int32 or int64"),
        ({"ids": torch.zeros(2, 1, dtype=torch.int64)}, "ids must be 1-D"),
        ({"embedding": torch.zeros(4, 8)}, "embedding must be bfloat16 or float16"),
        ({"inv_freq": torch.zeros(4).half()}, "of one 16-bit dtype"),
        ({"length": torch.zeros(2, dtype=torch.int64)}, "length must be one integer"),
    ],
)
def test_a_wrong_call_is_refused(change, message):
    given = {"ids": torch.tensor([1, 2]), "embedding": torch.zeros(4, 8).bfloat16()}
    assert can_begin_step(steps_on("cpu"), given)
    assert not can_begin_step(steps_on("cpu"), given | change)
    with pytest.raises(ValueError, match=message):
        begin_step(steps_on("cpu"), given | change, PrologueOptions())
