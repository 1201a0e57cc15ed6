from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import packs
from support.packs import COOPERATIVE, PINGPONG

from quack_aot.core.config import GemmConfig
from quack_aot.core.cost import long_part
from quack_aot.core.dispatch import Dispatcher
from quack_aot.core.errors import PackError
from quack_aot.core.problem import DTYPES, EPILOGUES, LAYOUTS, GemmProblem, Group

PROBLEM = GemmProblem(100, 4096, 1024)
PINNED = replace(PINGPONG, split_k=5)
sizes = st.integers(1, 2**17)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    pins = {str(PROBLEM._replace(m=0)): [(64, 128, str(PINNED))]}
    retired = [Group("bf16", "nt").kernel("persistent_64x24x64_c1x1_s4")]
    table = packs.h100_table(pins=pins, retired=retired)
    return packs.pack_with(tmp_path_factory.mktemp("pack"), table)


@pytest.fixture(scope="module", params=packs.shipped().gpus)
def dispatcher(request):
    return Dispatcher(packs.shipped(), packs.shipped().gpus[request.param])


def test_every_shipped_pin_is_chosen_and_can_run(dispatcher):
    assert dispatcher.own_table and dispatcher.table.pins
    for key, pins in dispatcher.table.pins.items():
        for _, high, _ in pins if key.startswith("gemm_") else ():
            problem = GemmProblem.parse(key)._replace(m=high)
            choice = dispatcher.choose(problem)
            assert choice.reason.startswith("pinned") and dispatcher.predict_us(problem, choice) > 0


@given(sizes, sizes, sizes, st.sampled_from(DTYPES), st.sampled_from(LAYOUTS), st.integers(1, 40))
def test_the_choice_is_the_fastest_kernel_that_can_run(dispatcher, m, n, k, dtype, layout, split_k):
    problem = GemmProblem.dense(m, n, k, 1, dtype, layout)
    choice, ranking = (
        dispatcher.choose(problem, None, split_k),
        dispatcher.ranking(problem, split_k),
    )
    assert choice.kernel.name == Group(dtype, layout).kernel(choice.config)
    assert choice.config.split_k == split_k and k % choice.kernel.facts.get("k_multiple", 1) == 0
    fastest = min(time_us for _, time_us in ranking)
    assert dispatcher.predict_us(problem, choice) == pytest.approx(fastest) and fastest > 0


@given(sizes, sizes, sizes, st.sampled_from(DTYPES), st.sampled_from(list(EPILOGUES)))
def test_a_fused_problem_gets_a_kernel_with_its_epilogue(dispatcher, m, n, k, dtype, epilogue):
    problem = GemmProblem(m, n, k, 1, dtype, EPILOGUES[epilogue], False, epilogue)
    for config in (None, PINGPONG):
        assert dispatcher.choose(problem, config).kernel.name.startswith(f"gemm_{epilogue}_{dtype}")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_configs_are_always_baked(dtype, layout):
    problem = PROBLEM._replace(dtype=dtype, layout=layout)
    for config, name in ((COOPERATIVE, "persistent_128x256x64_c2x1"), (PINGPONG, str(PINGPONG))):
        choice = packs.h100_dispatcher().choose(problem, config)
        assert choice.kernel.name.startswith(f"gemm_{dtype}_{layout}_{name}")


def test_split_k_overrides_the_configs():
    choose = packs.h100_dispatcher().choose
    assert choose(PROBLEM, PINNED).config.split_k == 5
    assert choose(PROBLEM, PINNED, 2).config.split_k == 2


def test_a_pin_holds_over_its_range_of_m(pack):
    choose = Dispatcher(pack, packs.h100()).choose
    pinned = [m for m in range(60, 133) if choose(PROBLEM._replace(m=m)).config == PINNED]
    assert pinned == list(range(64, 129))
    for other in ({"n": 4104}, {"dtype": "fp16"}, {"batch": 2}, {"plain_store": False}):
        assert choose(PROBLEM._replace(**other)).reason == "cost model"


def test_the_caller_overrides_a_pin(pack):
    choose = Dispatcher(pack, packs.h100()).choose
    assert choose(PROBLEM, split_k=2).config.split_k == 2
    assert choose(PROBLEM, COOPERATIVE).config.tile_n == 256


def test_a_borrowed_tables_pins_are_not_used(pack):
    for other in ({"name": "NVIDIA Other"}, {"sms": 60}):
        dispatcher = Dispatcher(pack, replace(packs.h100(), **other))
        assert dispatcher.choose(PROBLEM).reason == "cost model"


def test_cards_of_one_model_choose_alike(pack):
    fused = replace(packs.h100(), clusters=((132, 66, *[1] * 6),) * 4)
    ours, theirs = (Dispatcher(pack, gpu).ranking(PROBLEM) for gpu in (packs.h100(), fused))
    assert ours == theirs


def test_a_retired_config_warns_and_runs_the_tables_choice(pack):
    choose, retired = Dispatcher(pack, packs.h100()).choose, GemmConfig(tile_m=64, tile_n=24)
    with pytest.warns(UserWarning, match="64x24.* no longer baked"):
        assert choose(PROBLEM, retired) == choose(PROBLEM)
    with pytest.raises(ValueError, match="not baked for gemm_fp16_nt"):
        choose(PROBLEM._replace(dtype="fp16"), retired)


def test_a_config_that_is_not_baked_lists_those_that_are():
    with pytest.raises(ValueError, match="not baked for gemm_bf16_nt") as error:
        packs.h100_dispatcher().choose(PROBLEM, GemmConfig(tile_m=8, tile_n=24))
    listed = [GemmConfig.parse(line.strip()) for line in str(error.value).splitlines()[1:]]
    assert listed == packs.baked()


def test_a_pack_with_no_table_runs_only_forced_configs(tmp_path):
    dispatcher = Dispatcher(packs.pack_with(tmp_path), packs.h100())
    assert dispatcher.choose(PROBLEM, PINGPONG).config == PINGPONG
    with pytest.raises(PackError, match="no table for gemm_bf16_nt"):
        dispatcher.choose(PROBLEM)


@pytest.mark.parametrize(
    ("steps", "parts", "tiles", "long"),
    [(224, 2, 58, 206), (256, 3, 28, 113), (64, 2, 58, 64), (224, 2, 33, 0), (224, 4, 28, 0)],
)
def test_the_helpers_end_a_tail_with_the_long_parts(steps, parts, tiles, long):
    assert long_part(steps, parts, tiles, lanes=66) == long
