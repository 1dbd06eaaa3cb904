"""A spread that follows X is no contamination, and a long tail of counts is part of their total."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng as rng
from numpy.testing import assert_allclose
from numpyro.distributions import constraints

import l2ejax as l2

LINE = l2.Regression(l2.Normal())
TRUTH = np.array([1, 5])


def noisy_level(shape, share, ratio, seed=0):
    """y, X and each row's standard deviation. The second column marks the level."""
    random = rng(seed)
    X = random.normal(size=(*shape, 2))
    X[..., 1] = np.arange(shape[-1]) < share * shape[-1]
    deviation = np.where(X[..., 1], ratio, 1.0)
    return 1 + X @ TRUTH + deviation * random.normal(size=shape), X, deviation


def least_squares(y, X):
    return np.linalg.lstsq(np.c_[np.ones(len(y)), X], y)[0]


def follows_x(fit):
    return "The spread follows" in str(fit.summary())


@pytest.mark.parametrize(("count", "share", "ratio"), [(100, 0.2, 30), (300, 0.3, 3)])
def test_a_noisy_level_is_estimated_as_well_as_by_its_mean(count, share, ratio):
    y, X, _ = noisy_level((30, count), share, ratio)
    fits = l2.fit_many(LINE, y, X)
    classical = np.array([least_squares(*each)[1:] for each in zip(y, X, strict=True)])
    errors = [((each - TRUTH) ** 2).mean(0) for each in (fits.params["coef"], classical)]
    assert (errors[0] < 1.3 * errors[1]).all()
    expected = np.sqrt((ratio**2 / share + 1 / (1 - share)) / count)
    assert np.median(fits.stderr["coef"][:, 1]) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_small_noisy_level_among_many_rows_and_gross_errors(streamed):
    y, X, deviation = noisy_level((12_000,), 0.02, 10, seed=5)
    bad = np.arange(len(y)) % 10 == 0
    y += 10 * deviation * bad  # the quiet level's outliers lie among the noisy one's good rows
    chunks = l2.Chunks(lambda: zip(np.split(y, 3), np.split(X, 3), strict=True))
    fit = l2.fit(LINE, chunks) if streamed else l2.fit(LINE, y, X)
    error = 10 / np.sqrt(216)
    assert fit.params["coef"][1] == pytest.approx(least_squares(y[~bad], X[~bad])[2], abs=error / 2)
    assert fit.stderr["coef"][1] == pytest.approx(error, rel=0.2)
    assert fit.params["scale"] == pytest.approx(np.sqrt((deviation**2).mean()), rel=0.15)
    assert fit.outliers()[bad].all()
    assert fit.outliers()[~bad & (deviation > 1)].mean() < 0.05
    assert fit.weights[~bad & (deviation > 1)].mean() > 0.8
    assert "The spread follows 'X[:, 1]'" in str(fit.summary())


def test_noise_that_grows_along_a_curve():
    x = np.linspace(0, 1, 300)
    y = 50 * np.exp(x) + (1 + 9 * x) * rng(1).normal(size=300)
    curve = l2.Regression(
        l2.Normal(),
        function=lambda p, x: p["height"] * jnp.exp(p["rate"] * x[0]),
        parameters={"height": constraints.real, "rate": constraints.real},
    )
    fit = l2.fit(curve, y, x)
    assert follows_x(fit)
    assert fit.outliers().mean() < 0.04
    assert fit.params["rate"] == pytest.approx(1, abs=3 * fit.stderr["rate"])


def test_a_lognormal_is_the_normal_of_the_logarithms():
    y, X, _ = noisy_level((200,), 0.2, 6)
    plain, logged = l2.fit(LINE, y / 4, X), l2.fit(l2.Regression(l2.LogNormal()), np.exp(y / 4), X)
    assert follows_x(logged)
    for name in ("params", "stderr"):
        assert_allclose(getattr(logged, name)["coef"], getattr(plain, name)["coef"], rtol=1e-3)


def test_copies_units_and_batches_change_nothing():
    y, X, _ = noisy_level((2, 120), 0.25, np.array([[8], [1]]))
    weight = rng(0).integers(1, 3, 120)
    copies = np.repeat(np.arange(120), weight)
    weighted = l2.fit(LINE, y[0], X[0], sample_weight=weight)
    moved = l2.fit(LINE, 1e6 * y[0, copies] + 7, X[0, copies] * [1e-3, 1] + 40)
    assert follows_x(weighted)
    assert_allclose(moved.params["coef"] * [1e-9, 1e-6], weighted.params["coef"], rtol=1e-4)

    fits = l2.fit_many(LINE, y, X)
    for member, unequal in enumerate([True, False]):
        alone = l2.fit(LINE, y[member], X[member])
        assert follows_x(alone) == follows_x(fits[member]) == unequal
        assert_allclose(fits.stderr["coef"][member], alone.stderr["coef"], rtol=1e-6)
        assert_allclose(fits.weights[member], alone.weights, atol=1e-6)
        assert (fits.outliers()[member] == alone.outliers()).all()


@pytest.mark.parametrize("bad", [np.s_[:120], np.s_[-100:]], ids=["in a level", "at one end"])
def test_outliers_in_one_place_are_no_spread(bad):
    y, X, _ = noisy_level((1000,), 0.3, 1)
    X[:, 0].sort()
    y = 1 + X @ TRUTH + rng(1).normal(size=1000)
    y[bad] += 9
    fit = l2.fit(LINE, y, X)
    assert not follows_x(fit)
    assert_allclose(fit.params["coef"], TRUTH, atol=0.25)


def test_a_fence_in_y_does_not_cut_through_a_level():
    y, X, _ = noisy_level((1000,), 0.03, 1)
    y += 3 * X[:, 1]
    y[-100:] += 10
    expected = least_squares(y[:-100], X[:-100])[2]
    fit = l2.fit(LINE, y, X)
    assert fit.params["coef"][1] == pytest.approx(expected, abs=0.1)
    assert fit.weights[:30].min() > 0.3


def test_overdispersed_counts_keep_their_total():
    frame = pd.read_csv(Path(__file__).parent / "data" / "epilepsy.csv")
    fit = l2.fit_formula("Ysum ~ Age10 + Trt", frame[frame["Ysum"] < 300], family=l2.Poisson())
    assert fit.predict().sum() == pytest.approx(frame["Ysum"].sum() - 302, rel=0.05)

    X = rng(0).normal(size=(2000, 2))
    y = rng(1).negative_binomial(0.5, 0.5 / (0.5 + np.exp(X @ [0.4, 0.2] - 1)))
    fit = l2.fit(l2.Regression(l2.Poisson()), y, X)
    assert fit.predict().sum() == pytest.approx(y.sum(), rel=0.05)


@pytest.mark.parametrize("family", [l2.Poisson(), l2.NegativeBinomial()])
def test_gross_counts_with_no_gap_are_no_long_tail(family):
    random = rng(0)
    X, factor = random.normal(size=(1000, 2)), np.ones(1000)
    factor[:100] = random.uniform(2, 20, 100)
    mean = np.exp(1.5 + X @ [0.4, -0.2]) * factor
    y = random.poisson(mean if family == l2.Poisson() else mean * random.gamma(3, 1 / 3, 1000))
    fit = l2.fit(l2.Regression(family), y, X)
    assert fit.params["intercept"] == pytest.approx(1.5, abs=0.12)  # the likelihood's is 2.2
    assert "of the total of y" in " ".join(str(fit.summary()).split())


@pytest.mark.parametrize("factor", [10, 30])
def test_gross_multiples_of_overdispersed_counts_are_no_long_tail(factor):
    random = rng(0)
    x = random.normal(size=(12, 200, 1))
    y = random.negative_binomial(5, 5 / (5 + 10 * np.exp(1.5 * x[..., 0])))
    y[:, :10] = factor * (y[:, :10] + 1)
    fits = l2.fit_many(l2.Regression(l2.Poisson()), y, x)
    assert_allclose(fits.params["intercept"], np.log(10), atol=0.25)
    assert_allclose(fits.params["coef"], 1.5, atol=0.25)


def test_exponential_means_of_many_magnitudes_lose_little_precision():
    random = rng(0)
    x = random.normal(size=(40, 300, 1))
    fits = l2.fit_many(
        l2.Regression(l2.Exponential()), random.exponential(np.exp(4 * x[..., 0])), x
    )
    # The likelihood's standard error is 1/√n.
    assert np.quantile(fits.stderr["coef"], 0.9) < 1.5 / np.sqrt(300)
    assert np.sqrt(np.mean((fits.params["coef"] - 4) ** 2)) < 1.3 / np.sqrt(300)


@pytest.mark.parametrize("count", [10, 30])
def test_false_zeros_at_the_largest_means_do_not_flatten_a_slope(count):
    random = rng(0)
    x = random.normal(size=(12, 200, 1))
    x[:, :count] = random.uniform(3.2, 3.8, (12, count, 1))
    y = random.poisson(np.exp(2.5 + x[..., 0] / 2)) * (np.arange(200) >= count)
    fits = l2.fit_many(l2.Regression(l2.Poisson()), y, x)
    assert_allclose(fits.params["coef"], 0.5, atol=0.08)  # the likelihood's is under 0.2
