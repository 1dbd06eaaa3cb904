"""Minimum Hellinger distance, against direct integration and Scott's first study."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import l2ejax as l2

RNG = np.random.default_rng(0)
CONTAMINATED = np.r_[RNG.normal(size=100), RNG.normal(8, 1, 25)]
SCOTT = l2.Hellinger(0.445)


def brute_force(density, start, y, bandwidth, grid):
    estimate = stats.norm.pdf(grid[:, None], y, bandwidth).mean(1)

    def distance(params):
        return 2 - 2 * np.trapezoid(np.sqrt(estimate * density(grid, *params)), grid)

    options = {"xatol": 1e-8, "fatol": 1e-14}
    return optimize.minimize(distance, start, method="Nelder-Mead", options=options)


def test_the_normal_fit_is_the_minimum_and_ignores_far_rows():
    fit = l2.fit(l2.Normal(), CONTAMINATED, criterion=SCOTT)
    best = brute_force(stats.norm.pdf, [0, 1], CONTAMINATED, 0.445, np.linspace(-9, 17, 2001))
    assert_allclose(list(fit.params.values()), best.x, atol=1e-5)
    assert fit.objective == pytest.approx(best.fun, abs=1e-6)
    assert fit.converged and fit.outliers()[100:].all()
    wild = l2.fit(l2.Normal(), np.append(CONTAMINATED, [1e300, -1e9]), criterion=SCOTT)
    assert_allclose(wild.to_frame().iloc[:, :2], fit.to_frame().iloc[:, :2], rtol=1e-3)


def test_the_edge_of_a_support_is_integrated():
    y = np.random.default_rng(1).exponential(2, 100)
    fit = l2.fit(l2.Exponential(), y, criterion=l2.Hellinger(0.3))
    density = lambda t, scale: stats.expon.pdf(t, 0, scale)  # noqa: E731
    best = brute_force(density, [2], y, 0.3, np.linspace(0, 20, 20001))
    assert fit.params["scale"] == pytest.approx(best.x[0], rel=1e-5)


def test_a_kink_is_fitted_and_has_a_reason_for_no_errors():
    y = np.random.default_rng(1).laplace(size=100)
    fit = l2.fit(l2.Laplace(), y, criterion=SCOTT)
    best = brute_force(stats.laplace.pdf, [0, 1], y, 0.445, np.linspace(-12, 12, 8001))
    assert_allclose(list(fit.params.values()), best.x, atol=0.006)
    assert np.isnan(fit.stderr["loc"]) and "kink" in fit.summary()


def test_the_errors_are_near_those_of_refitting_without_each_row():
    y = CONTAMINATED[:100]
    refits = l2.fit_many(l2.Normal(), [np.delete(y, row) for row in range(100)], criterion=SCOTT)
    fit = l2.fit(l2.Normal(), y, criterion=SCOTT)
    for name, values in refits.params.items():
        assert fit.stderr[name] == pytest.approx(values.std() * np.sqrt(99), rel=0.03)
    assert_allclose(fit.clustered(np.arange(100)).covariance(), fit.covariance(), rtol=0.02)


@pytest.mark.parametrize(("bandwidth", "scale"), [(0.445, 1.079), (None, 1.0)])
def test_scotts_first_study(bandwidth, scale):
    samples, criterion = np.random.default_rng(2).normal(size=(400, 100)), l2.Hellinger(bandwidth)
    fits = l2.fit_many(l2.Normal(), samples, criterion=criterion)
    assert fits.params["scale"].mean() == pytest.approx(scale, abs=0.01 if bandwidth else 0.025)
    low, high = fits.conf_int()["loc"].T
    assert 0.92 <= np.mean((low < 0) & (high > 0)) <= 0.98
    alone = l2.fit(l2.Normal(), samples[7], criterion=criterion)
    for name in alone.params:
        assert_allclose(fits.params[name][7], alone.params[name], atol=1e-7)
        assert_allclose(fits.stderr[name][7], alone.stderr[name], rtol=1e-6)


@pytest.mark.parametrize(("unit", "shift"), [(1e-50, 0), (1e50, 0), (1, 1e9)])
def test_the_default_bandwidth_follows_the_units(unit, shift):
    plain, moved = (
        l2.fit(l2.Normal(), y, criterion=l2.Hellinger())
        for y in (CONTAMINATED, CONTAMINATED * unit + shift)
    )
    assert_allclose(moved.params["scale"], plain.params["scale"] * unit, rtol=1e-5)
    assert_allclose(moved.stderr["loc"], plain.stderr["loc"] * unit, rtol=1e-5)
    again = l2.fit(l2.Normal(), CONTAMINATED, criterion=plain.criterion)
    assert again.params == plain.params


def test_rounded_data_give_no_spike_and_a_weight_is_a_number_of_copies():
    y = np.random.default_rng(3).normal(0, 1.5, 120).round()
    values, counts = np.unique(y, return_counts=True)
    fit = l2.fit(l2.Normal(), y, criterion=l2.Hellinger())
    assert fit.params["scale"] == pytest.approx(np.hypot(y.std(), 0.5), rel=0.05)
    tiled = {"y": np.tile(values, 10), "sample_weight": np.tile(counts, 10) / 10}
    weighted = l2.fit(l2.Normal(), **tiled, weight_kind="frequency", criterion=l2.Hellinger())
    assert_allclose(weighted.params["scale"], fit.params["scale"], rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (l2.Poisson(), (np.arange(20),), "single continuous value"),
        (l2.MultivariateNormal(), (CONTAMINATED[:40].reshape(20, 2),), "single continuous value"),
        (l2.Regression(l2.Normal()), (CONTAMINATED, np.arange(125)), "different densities"),
        (l2.Uniform(), (CONTAMINATED,), "support moves"),
        (l2.Partial(l2.Normal()), (CONTAMINATED,), "mass is free"),
        (l2.Normal(), (np.arange(100_001),), "at most 100,000"),
        (l2.Normal(), (np.ones(20),), "one value"),
    ],
)
def test_what_it_does_not_suit(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        l2.fit(model, *arguments, criterion=l2.Hellinger())


@pytest.mark.parametrize("bandwidth", [0, -1, np.inf, np.nan, "wide", [1, 2]])
def test_bad_bandwidths(bandwidth):
    with pytest.raises((ValueError, TypeError), match="`bandwidth`"):
        l2.Hellinger(bandwidth)


def test_a_batch_of_vectors_is_refused_too():
    ys = CONTAMINATED[:120].reshape(2, 30, 2)
    with pytest.raises(l2.InputError, match="single continuous value"):
        l2.fit_many(l2.MultivariateNormal(), ys, criterion=l2.Hellinger())
