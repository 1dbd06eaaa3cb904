"""One fit by a density power divergence: its minima, its options and its invariances."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import l2ejax as l2
from tests.passes import assert_same_fit, regression
from tests.reference import CASES, data_of

LINE = l2.Regression(l2.Normal())
STARS = data_of(CASES["stars-l2e"])[:2]
STACK_LOSS = data_of(CASES["stackloss-l2e"])[:2]
NEWCOMB = data_of(CASES["newcomb-l2e"])[0]


def normal_objective(residual, scale, alpha):
    """Scott's equation 9."""
    integral = (2 * np.pi * scale**2) ** (-alpha / 2) / np.sqrt(1 + alpha)
    return integral - (1 + 1 / alpha) * np.mean(stats.norm.pdf(residual, 0, scale) ** alpha)


@pytest.mark.parametrize("name", ["stars-l2e", "stackloss-l2e"])
def test_scotts_fits_for_every_seed(name):
    y, X, _ = data_of(CASES[name])
    for seed in range(20):
        fit = l2.fit(LINE, y, X, criterion=l2.L2E(), seed=seed)
        for key, value in CASES[name]["params"].items():
            assert_allclose(fit.params[key], value, rtol=1e-5, err_msg=f"seed {seed}")


def test_scotts_stack_loss_cases_stand_out():
    fit = l2.fit(LINE, *STACK_LOSS, criterion=l2.L2E())
    assert sorted(np.argsort(fit.weights)[:5] + 1) == [1, 3, 4, 13, 21]


def test_the_contamination_of_example_3_1_is_a_second_minimum():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(0, 1, 100), rng.normal(5, 1, 25)]
    fit = l2.fit(l2.Normal(), y, criterion=l2.L2E(), fixed={"scale": 1})
    for minimum, near in zip(fit.minima, (0, 5), strict=True):
        best = optimize.minimize_scalar(
            lambda loc: normal_objective(y - loc, 1, 1), (near - 1, near, near + 1)
        )
        assert minimum.params["loc"] == pytest.approx(best.x, abs=1e-6)
        assert minimum.objective == pytest.approx(best.fun)
    assert list(fit.stderr) == ["loc"]


def test_small_alpha_runs_into_the_likelihood():
    for alpha in (0, 1e-300, 1e-12, 1e-9):
        fit = l2.fit(l2.Normal(), NEWCOMB, criterion=l2.DPD(alpha))
        assert_allclose(list(fit.params.values()), [NEWCOMB.mean(), NEWCOMB.std()], rtol=1e-7)


@pytest.mark.parametrize("alpha", [0.03, 0.7, 2.0])
def test_any_alpha_matches_scipy(alpha):
    fit = l2.fit(l2.Normal(), NEWCOMB, criterion=l2.DPD(alpha))
    best = optimize.minimize(
        lambda p: normal_objective(NEWCOMB - p[0], p[1], alpha),
        [27, 5],
        method="Nelder-Mead",
        options={"xatol": 1e-9, "fatol": 1e-16},
    )
    assert_allclose(list(fit.params.values()), best.x, rtol=1e-5)


@pytest.mark.parametrize(("unit", "shift"), [(1e12, 0), (1e-12, 0), (1, 1e9), (1e50, 0)])
def test_a_fit_follows_the_units(unit, shift):
    y, x = STARS
    plain, moved = l2.fit(LINE, y, x), l2.fit(LINE, y * unit + shift, x / unit + shift)
    for result in ("params", "stderr"):
        ours, theirs = getattr(moved, result), getattr(plain, result)
        assert_allclose(ours["coef"], theirs["coef"] * unit**2, rtol=1e-5)
        assert_allclose(ours["scale"], theirs["scale"] * unit, rtol=1e-5)
    assert_allclose(moved.weights, plain.weights, atol=1e-5)


@pytest.mark.parametrize("wild", [(1e300, 4.4), (5, -1e300), (1e300, 1e300)])
def test_a_row_at_1e300_has_no_weight(wild):
    y, x = (np.append(column, value) for column, value in zip(STARS, wild, strict=True))
    fit = l2.fit(LINE, y, x)
    far = l2.fit(LINE, np.append(STARS[0], 1e3), np.append(STARS[1], 4.4))
    assert fit.weights[-1] == 0
    assert fit.outliers()[-1]
    assert_same_fit(fit, far)


@pytest.mark.parametrize("criterion", [None, l2.L2E(), l2.MLE()])
def test_a_weight_is_a_number_of_copies(criterion):
    y, x = (column[:30] for column in STARS)
    weight = np.arange(30) % 4
    weighted = l2.fit(LINE, y, x, sample_weight=weight, criterion=criterion)
    copied = l2.fit(LINE, y.repeat(weight), x.repeat(weight, 0), criterion=criterion)
    assert_same_fit(weighted, copied)
    assert weighted.nobs == weight.sum()
    assert len(weighted.weights) == 30


def test_the_order_of_the_rows_does_not_matter():
    order = np.random.default_rng(0).permutation(47)
    fit, shuffled = l2.fit(LINE, *STARS), l2.fit(LINE, *(column[order] for column in STARS))
    assert_same_fit(shuffled, fit, 1e-8)
    assert_allclose(shuffled.weights, fit.weights[order], atol=1e-9)


def test_the_resolved_criterion_gives_the_same_fit():
    fit = l2.fit(LINE, *STACK_LOSS)
    assert fit.criterion.alpha == 0.5
    assert_array_equal(
        l2.fit(LINE, *STACK_LOSS, criterion=fit.criterion).params["coef"], fit.params["coef"]
    )


def test_a_start_alone_leads_to_its_own_minimum():
    start = {"intercept": 7.0, "coef": [-0.45], "scale": 0.6}
    alone = l2.fit(LINE, *STARS, start=start, restarts=0)
    assert alone.params["coef"][0] < 0
    assert len(alone.minima) == 1
    assert l2.fit(LINE, *STARS, start=start).params["coef"][0] > 2


def test_known_scales_give_weighted_least_squares():
    y, x = STARS
    scale = np.linspace(0.5, 2, 47)
    fit = l2.fit(LINE, y, x, criterion=l2.MLE(), fixed={"scale": scale})
    slope, intercept = np.polyfit(np.ravel(x), y, 1, w=1 / scale)
    assert_allclose([fit.params["coef"][0], fit.params["intercept"]], [slope, intercept])


def test_a_large_fit_is_the_minimum_over_all_rows():
    y, X = regression(100_003)
    fit = l2.fit(LINE, y, X, criterion=l2.DPD(0.5, "ordinary"))
    design, scale = np.c_[np.ones(len(y)), X], fit.params["scale"]
    z = (y - design @ np.r_[fit.params["intercept"], fit.params["coef"]]) / scale
    weight = np.exp(-0.25 * z**2)
    assert_allclose(design.T @ (weight * z) / len(y), 0, atol=1e-9)
    assert_allclose(np.mean(weight * (1 - z**2)), 0.5 / 1.5**1.5, rtol=1e-8)
    assert_allclose(fit.weights, weight, atol=1e-9)
    assert fit.objective == pytest.approx(normal_objective(z * scale, scale, 0.5), rel=1e-9)
    assert_allclose(fit.params["coef"], 1, atol=0.02)

    fit = l2.fit(LINE, y, X)
    alpha, z = fit.criterion.alpha, fit.residuals / fit.params["scale"]
    weight = np.exp(-alpha * z**2 / 2)
    assert_allclose(design.T @ (weight * z) / len(y), 0, atol=1e-9)
    assert_allclose(np.average(z**2, weights=weight), (1 - 4 / len(y)) / (1 + alpha), rtol=1e-8)


@pytest.mark.parametrize("wild", [(1e8, 0), (1e100, 0), (0, 1e7), (1e12, 1e9)])
def test_a_large_likelihood_heeds_one_wild_row(wild):
    y, X = regression(100_003)
    y[9999] += wild[0]
    X[9999, 1] += wild[1]
    fit = l2.fit(LINE, y, X, criterion=l2.MLE())
    coef, squares, *_ = np.linalg.lstsq(np.c_[X, np.ones(len(y))], y)
    assert_allclose(fit.params["coef"], coef[:3], rtol=1e-5)
    assert_allclose(fit.params["scale"], np.sqrt(squares[0] / len(y)), rtol=1e-5)


def test_new_data_alpha_or_instance_compile_nothing(compilations):
    rng = np.random.default_rng(0)

    def run(count, alpha):
        x = rng.standard_normal((count, 3))
        y = x.sum(1) + rng.standard_normal(count)
        l2.fit(l2.Regression(l2.Normal()), y, x, criterion=l2.DPD(alpha)).summary()

    run(30, 0.5), run(100_003, 0.5), run(100_003, None)
    compilations.clear()
    run(30, 0.3), run(25, 0.0), run(100_003, 0.2), run(120_000, None)
    assert compilations == []


def test_importing_starts_no_backend_and_fitting_changes_no_setting():
    program = """
import jax, l2ejax as l2
before = dict(jax.config.values)
l2.fit, l2.Regression(l2.Normal())
assert not jax._src.xla_bridge.backends_are_initialized()
assert before == dict(jax.config.values)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    before = dict(jax.config.values)
    assert type(l2.fit(LINE, *STARS).params["coef"]) is np.ndarray
    assert dict(jax.config.values) == before
    assert jax.numpy.ones(1).dtype == np.float32


def test_a_tracer_is_sent_to_core():
    with pytest.raises(TypeError, match=r"l2ejax\.core"):
        jax.jit(lambda y: l2.fit(l2.Normal(), y).params["loc"])(NEWCOMB)
