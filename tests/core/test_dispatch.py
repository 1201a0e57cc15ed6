import copy
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import packs
from support.packs import COOPERATIVE, PINGPONG

from quack_aot.core.config import GemmConfig
from quack_aot.core.epilogues import EPILOGUES
from quack_aot.core.errors import PackError
from quack_aot.core.problem import DTYPES, LAYOUTS, GemmProblem, Variant
from quack_aot.core.rows import KINDS, RowConfig, RowProblem
from quack_aot.dispatch.cost import MAX_CORRECTION, SHORTLIST, long_part, pack_problem
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.dispatch.estimators import ESTIMATORS

PROBLEM = GemmProblem(100, 4096, 1024)
ROWS = RowProblem.plain("softmax", 100, 4096)
PINNED = replace(PINGPONG, split_k=5)
sizes = st.integers(1, 2**17)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    pins = {str(PROBLEM._replace(m=0)): [(64, 128, str(PINNED))]}
    table = packs.h100_table(pins=pins)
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
    assert choice.kernel.name == Variant(dtype, layout).kernel(choice.config)
    assert choice.config.split_k == split_k and k % choice.kernel.metadata.get("k_multiple", 1) == 0
    fastest = min(time_us for _, time_us in ranking)
    assert dispatcher.predict_us(problem, choice) == pytest.approx(fastest) and fastest > 0


@given(sizes, sizes, sizes, st.sampled_from(DTYPES), st.sampled_from(packs.DENSE_EPILOGUES))
def test_a_fused_problem_gets_a_kernel_with_its_epilogue(dispatcher, m, n, k, dtype, epilogue):
    problem = GemmProblem(m, n, k, 1, dtype, EPILOGUES[epilogue].layout, False, epilogue)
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


def test_a_row_config_is_forced_or_refused():
    choose, config = packs.h100_dispatcher().choose, RowConfig(256, 4, lanes=32, turns=2)
    choice = choose(ROWS, config)
    assert (choice.kernel.name, choice.config) == ("rows_softmax_bf16_aligned_t256_b4", config)
    with pytest.raises(ValueError, match="t96_b1 is not baked for rows_softmax_bf16_aligned"):
        choose(ROWS, RowConfig(96, 1))


@given(st.sampled_from(list(KINDS)), sizes, sizes)
def test_a_row_choice_heads_its_ranking(dispatcher, kind, rows, n):
    problem = RowProblem.plain(kind, rows, n)
    choice, ranking = dispatcher.choose(problem), dispatcher.ranking(problem)
    assume(choice.reason == "cost model")
    assert choice.kernel.name == problem.variant.kernel(choice.config)
    assert ranking[0] == (choice, pytest.approx(dispatcher.predict_us(problem, choice)))
    assert 0 < ranking[0][1] == min(time_us for _, time_us in ranking)


def test_an_invariant_row_choice_ignores_the_number_of_rows(dispatcher):
    problems = [ROWS._replace(rows=x) for x in (0, 1, 100, 2**16)]
    assert len({dispatcher.choose(x).config for x in problems}) > 1
    assert len({dispatcher.choose(x, invariant=True).config for x in problems}) == 1


@pytest.mark.parametrize("problem", [PROBLEM, ROWS], ids=["gemm", "rows"])
def test_the_native_network_is_the_tables(problem):
    table, packed = packs.h100_table(), ESTIMATORS[type(problem.variant)].pack_problem(problem)
    ours, bare = (Dispatcher(packs.shipped(), packs.h100()) for _ in range(2))
    bare.table.networks.clear()
    model, estimator = (x.candidates(problem.variant).model for x in (ours, bare))

    *hidden, last = table.networks[problem.variant.op]
    values = model.features(packed).astype(float)
    for layer in np.split(np.array(hidden), range(values.shape[1] + 1, len(hidden), 65)):
        values = np.maximum(0, values @ layer[:-1] + layer[-1])
    correction = (values @ last[:-1] + last[-1]).clip(-MAX_CORRECTION, MAX_CORRECTION)
    assert correction.std() > 0.01
    expected = estimator.time_us(packed) * np.exp(correction)
    assert model.time_us(packed) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("problem", [PROBLEM, ROWS], ids=["gemm", "rows"])
def test_a_network_of_the_wrong_size_is_refused(problem):
    dispatcher = Dispatcher(packs.shipped(), packs.h100())
    del dispatcher.table.networks[problem.variant.op][0]
    with pytest.raises(ValueError, match="wrong sizes"):
        dispatcher.ranking(problem)


def test_the_shortlist_holds_the_least_estimates(dispatcher):
    """Most candidates are passed over on a lower bound, which must never exceed the estimate."""
    rng = random.Random(0)
    for _ in range(1000):
        sizes = [round(2 ** rng.uniform(0, 17)) for _ in "mnk"]
        batch, is_plain = rng.choice([1, 1, 7, 2000]), rng.random() < 0.5
        problem = GemmProblem(*sizes, batch, "bf16", rng.choice(LAYOUTS), is_plain)
        if problem.layout == "nt":
            problem = problem.formed(rng.random() < 0.3, False, rng.choice([None, None, "blocks"]))
        model = copy.copy(dispatcher.candidates(problem.variant).model)
        model._network = b""
        every, listed = (np.sort(model.time_us(pack_problem(problem), x)) for x in (0, SHORTLIST))
        assert (listed[:SHORTLIST] == every[:SHORTLIST]).all(), problem
        assert (listed[SHORTLIST:] == np.inf).all()


def test_unaligned_widths_share_a_choice_that_heads_each_ones_ranking(pack):
    dispatcher = Dispatcher(pack, replace(packs.h100(), name="a card with no pins"))
    for n in range(241, 281):
        problem = GemmProblem.dense(1, n, 128, 32)
        assert dispatcher.choose(problem) == dispatcher.ranking(problem)[0][0]
        is_exact = pack_problem(problem, rounded=True) == pack_problem(problem)
        assert is_exact == (n <= 256 or n % 8 in (0, 7))
    assert dispatcher.cheapest.cache_info().misses == 16 + 3 * 2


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


def test_a_table_lists_the_pinned_problems_of_one_variant():
    own, rows = PROBLEM._replace(m=0), RowProblem.plain("softmax", 0, 1000)
    names = map(str, (own, rows, own._replace(n=8, epilogue="act"), f"{own}_from_a_later_release"))
    table = packs.h100_table(pins={name: [(1, 2, str(PINNED))] for name in names})
    assert [*table.pinned_problems(own.variant)] == [own]
    assert [*table.pinned_problems(rows.variant)] == [rows]


@pytest.mark.parametrize(
    "name", ["grouped_bf16_nn_16384x4096x28672_l8", "grouped_bf16_tn_28672x4096x16384_l8"]
)
def test_a_long_grouped_gemm_takes_the_tile_of_least_power(name):
    """They are gradients of Mixtral's experts."""
    dispatcher, problem = Dispatcher(packs.shipped(), packs.h100()), GemmProblem.parse(name)
    config = dispatcher.choose(problem).config
    assert (config.tile_m, config.tile_n, config.suits_heavy) == (128, 256, True)
    assert dispatcher.ranking(problem)[0][0].config == config
