import numpy as np
import pytest
from support import packs
from support.timed_gpu import measurements_of

from quack_aot.dispatch.cost import MAX_CORRECTION, SHORTLIST
from quack_aot.generator.spaces.ops import gemm, op_of
from quack_aot.generator.tuning.stages import network
from quack_aot.generator.tuning.stages.fit import fit

KERNELS = [f"gemm_bf16_nt_split_64x{n}x64_c1x1_s4_swap" for n in (32, 64)]
CANDIDATES = [(kernel, candidate) for kernel in KERNELS for candidate in gemm.candidates(kernel)]
PROBLEMS = gemm.problems(network.MIN_MEASUREMENTS, seed=0)


@pytest.fixture(scope="module")
def estimate():
    return fit(gemm, packs.h100(), KERNELS, [])


@pytest.fixture(scope="module")
def lesson(estimate):
    """Features, and errors that no estimate could follow: a step where the SMs are shared."""
    model = estimate.model(CANDIDATES)
    features = np.concatenate([model.features(gemm.pack_problem(x)) for x in PROBLEMS])
    errors = np.where(features[:, 10] > 0, 0.2, -0.1)
    numbers = np.arange(len(errors)) // len(CANDIDATES)
    return network.TrainingSet(features, errors, np.ones(len(errors)), numbers)


@pytest.fixture(scope="module")
def trained(lesson):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "EPOCHS", 60)
        return network.train(lesson, [])


def correction(estimate, rows):
    corrected = estimate._replace(network=rows).price(PROBLEMS, CANDIDATES)
    return np.log(corrected / estimate.price(PROBLEMS, CANDIDATES)).ravel()


def test_the_native_model_applies_what_was_trained(estimate, lesson, trained):
    assert np.abs(correction(estimate, trained) - lesson.errors).mean() < 0.02


def test_refining_starts_from_the_given_network(estimate, lesson, trained, monkeypatch):
    monkeypatch.setattr(network, "EPOCHS", 1)
    monkeypatch.setattr(network, "REFINING_RATE", 1e-9)
    refined = network.train(lesson._replace(features=2 * lesson.features + 1), trained)
    assert correction(estimate, refined) == pytest.approx(correction(estimate, trained), abs=2e-3)


def test_too_few_measurements_train_nothing(lesson):
    few = network.TrainingSet(*(x[: 100 * len(CANDIDATES)] for x in lesson))
    assert network.train(few, []) == []


def test_the_order_of_its_sums_changes_no_bit_of_the_gradient():
    """A BLAS on another CPU adds in another order, as this does with shuffled rows and units."""
    rng = np.random.RandomState(0)
    x, owners = network.rounded(rng.randn(600, 56), network.VALUE_BITS), np.arange(600)
    parameters, wanted = 0.2 * rng.randn(56 * 64 + 65 * 64 + 65), 0.1 * rng.randn(600)

    def gradient(rows, units):
        first, second, _ = network.layers_of(shuffled := parameters.copy())
        first[:], second[:-1] = first[:, units], second[units]
        scratch = np.empty((3, 600, 64))
        slopes = network.gradient(shuffled, x[rows], wanted[rows], np.ones(600), owners, scratch)
        first, second, _ = network.layers_of(slopes)
        first[:], second[:-1] = first[:, units.argsort()], second[units.argsort()]
        return slopes

    plain = gradient(np.arange(600), np.arange(64))
    assert plain.any() and (plain == gradient(rng.permutation(600), rng.permutation(64))).all()


def test_a_fit_does_not_follow_the_last_bits_of_its_inputs(folders, truth, only_gemms):
    """They stand for those that another CPU's `np.log` or BLAS would change."""
    rng, measurements = np.random.default_rng(0), measurements_of(folders, truth, 200)
    noisy = [{k: us * rng.lognormal(0, 0.05) for k, us in x.us.items()} for x in measurements]

    def coefficients(error):
        changed = [{k: us * (1 + rng.normal(0, error)) for k, us in x.items()} for x in noisy]
        timed = [x._replace(us=us) for x, us in zip(measurements, changed, strict=True)]
        return fit(gemm, packs.h100(), list(truth.rows), timed).coefficients

    assert coefficients(1e-15) == pytest.approx(coefficients(0), rel=1e-13)


def test_a_correction_is_bounded(estimate, trained):
    wild = [[100 * x for x in row] for row in trained]
    assert np.abs(correction(estimate, wild)).max() == pytest.approx(MAX_CORRECTION)


def test_the_shortlist_holds_the_least_estimates(estimate, trained):
    problem = gemm.pack_problem("gemm_bf16_nt_24x4096x8192")
    estimates = estimate.model(CANDIDATES).time_us(problem)
    model = estimate._replace(network=trained).model(CANDIDATES)
    listed = model.time_us(problem, SHORTLIST)
    kept = np.isfinite(listed)

    assert kept.sum() == SHORTLIST < len(CANDIDATES)
    assert estimates[kept].max() <= estimates[~kept].min()
    assert (listed[kept] == model.time_us(problem)[kept]).all()


@pytest.mark.parametrize(
    "problem, feature",
    [
        ("grouped_bf16_tn_2048x1024x4096_l8", "gather"),
        ("grouped_bf16_nt_4096x1024x2048_l8", "gather"),
        ("scaled_bf16_nt_4096x1024x2048", "blocks"),
    ],
)
def test_the_network_sees_a_problems_feature(problem, feature):
    op, gpu = op_of(problem), packs.h100()
    kernel = next(x for x in packs.h100_table().kernels if op.variant(x) == op.variant(problem))
    candidate = op.pack_candidate(op.spec(kernel, gpu.arch), op.candidates(kernel)[0], gpu)
    model = op.model(candidate, np.ones((1, len(op.COEFFICIENTS))), [])
    without, with_it = (
        model.features(op.pack_problem(x)) for x in (problem, f"{problem}_{feature}")
    )
    assert (without != with_it).any()
