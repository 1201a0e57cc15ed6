import numpy as np
import pytest
import torch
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
    times = np.log(estimate.price(PROBLEMS, CANDIDATES)).ravel() + errors
    numbers = np.arange(len(errors)) // len(CANDIDATES)
    return network.TrainingSet(features, errors, times, np.ones(len(errors)), numbers)


@pytest.fixture(scope="module", params=[2, 3], ids="{} layers".format)
def trained(lesson, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "DEEP_MEASUREMENTS", len(PROBLEMS) + (request.param == 2))
        patch.setattr(network, "EPOCHS", 60)
        rows = network.train(lesson, [])
    assert len(rows) == 65 * request.param + 1
    return rows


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


def random_batch(rng, measurements):
    features = network.rounded(rng.randn(len(measurements), 64), network.VALUE_BITS)
    errors, times = 0.1 * rng.randn(2, len(measurements))
    return network.TrainingSet(features, errors, times, np.ones(len(errors)), measurements)


def test_the_order_of_its_sums_changes_no_bit_of_the_gradient():
    """A BLAS on another CPU adds in another order, as this does with shuffled rows and units."""
    rng = np.random.RandomState(0)
    batch, parameters = random_batch(rng, np.arange(600)), 0.2 * rng.randn(3 * 65 * 64 + 65)

    def reorder(values, units):
        (first, second, _), _ = network.layers_of(values, 64)
        first[:], second[:-1] = first[:, units], second[units]
        return values

    def gradient(rows, units):
        shuffled = batch._replace(features=batch.features[rows], errors=batch.errors[rows])
        scratch = np.empty((4, 600, 64))
        slopes = network.gradient(reorder(parameters.copy(), units), shuffled, scratch)
        return reorder(slopes, units.argsort())

    plain = gradient(np.arange(600), np.arange(64))
    assert plain.any() and (plain == gradient(rng.permutation(600), rng.permutation(64))).all()


def test_the_gradient_is_that_of_the_loss():
    """With a true exponential for the chances, which training only approximates."""
    rng = np.random.RandomState(0)
    batch, parameters = random_batch(rng, np.arange(600) // 10), 0.1 * rng.randn(3 * 65 * 64 + 65)
    tracked = torch.tensor(parameters, requires_grad=True)
    values, last = torch.tensor(batch.features), tracked[-65:]
    for layer in tracked[:-65].view(3, 65, 64):
        values = (values @ layer[:-1] + layer[-1]).relu()
    errors = (values @ last[:-1] + last[-1] - torch.tensor(batch.errors)).view(60, 10)
    own = errors - network.SHARED_ERROR * errors.mean(1, keepdim=True)
    scores = -torch.tensor(batch.times).view(60, 10) / network.NEAR
    order = torch.nn.functional.cross_entropy(scores - errors / network.NEAR, scores.softmax(1))
    loss = (own**2 + network.SMOOTHING**2).sqrt().mean()
    (loss + network.ORDER_WEIGHT * network.NEAR * order / 10).backward()

    slopes = network.gradient(parameters, batch, np.empty((4, 600, 64)))
    assert np.linalg.norm(slopes - tracked.grad.numpy()) < 0.1 * np.linalg.norm(slopes)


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


@pytest.mark.parametrize("correction, is_longer", [(0.0, False), (0.4, True)])
def test_the_shortlist_goes_on_while_an_estimate_beats_every_corrected_time(
    estimate, trained, correction, is_longer
):
    problem = gemm.pack_problem("gemm_bf16_nt_24x4096x8192")
    estimates = estimate.model(CANDIDATES).time_us(problem)
    model = estimate._replace(network=[*trained[:-1], [0] * 64 + [correction]]).model(CANDIDATES)
    listed = model.time_us(problem, SHORTLIST)
    kept = np.isfinite(listed)

    assert kept.sum() == max(SHORTLIST, (estimates < listed.min()).sum()) < len(CANDIDATES)
    assert (kept.sum() > SHORTLIST) == is_longer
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
