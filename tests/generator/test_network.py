import numpy as np
import pytest
from support import packs

from quack_aot.core.cost import MAX_CORRECTION, SHORTLIST
from quack_aot.generator.ops import gemm
from quack_aot.generator.stages import network
from quack_aot.generator.stages.fit import fit

KERNELS = [f"gemm_bf16_nt_split_64x{n}x64_c1x1_s4_swap" for n in (32, 64)]
OPTIONS = [(kernel, option) for kernel in KERNELS for option in gemm.options(kernel)]
PROBLEMS = gemm.problems(network.MIN_RACES, seed=0)


@pytest.fixture(scope="module")
def estimate():
    return fit(gemm, packs.h100(), KERNELS, [])


@pytest.fixture(scope="module")
def lesson(estimate):
    """Features, and errors that no estimate could follow: a step where the SMs are shared."""
    model = estimate.model(OPTIONS)
    features = np.concatenate([model.features(gemm.pack_problem(x)) for x in PROBLEMS])
    errors = np.where(features[:, 10] > 0, 0.2, -0.1)
    return features, errors, np.ones(len(errors)), np.arange(len(errors)) // len(OPTIONS)


@pytest.fixture(scope="module")
def trained(lesson):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "EPOCHS", 60)
        return network.train(*lesson, [])


def correction(estimate, rows):
    corrected = estimate._replace(network=rows).price(PROBLEMS, OPTIONS)
    return np.log(corrected / estimate.price(PROBLEMS, OPTIONS)).ravel()


def test_the_native_model_applies_what_was_trained(estimate, lesson, trained):
    assert np.abs(correction(estimate, trained) - lesson[1]).mean() < 0.02


def test_refining_starts_from_the_given_network(estimate, lesson, trained, monkeypatch):
    monkeypatch.setattr(network, "EPOCHS", 1)
    monkeypatch.setattr(network, "REFINING_RATE", 1e-9)
    features, *rest = lesson
    refined = network.train(2 * features + 1, *rest, trained)
    assert correction(estimate, refined) == pytest.approx(correction(estimate, trained), abs=2e-3)


def test_too_few_races_train_nothing(lesson):
    assert network.train(*(x[: 100 * len(OPTIONS)] for x in lesson), []) == []


def test_a_correction_is_bounded(estimate, trained):
    wild = [[100 * x for x in row] for row in trained]
    assert np.abs(correction(estimate, wild)).max() == pytest.approx(MAX_CORRECTION)


def test_the_shortlist_holds_the_least_estimates(estimate, trained):
    problem = gemm.pack_problem("gemm_bf16_nt_24x4096x8192")
    estimates = estimate.model(OPTIONS).time_us(problem)
    model = estimate._replace(network=trained).model(OPTIONS)
    listed = model.time_us(problem, SHORTLIST)
    kept = np.isfinite(listed)

    assert kept.sum() == SHORTLIST < len(OPTIONS)
    assert estimates[kept].max() <= estimates[~kept].min()
    assert (listed[kept] == model.time_us(problem)[kept]).all()
