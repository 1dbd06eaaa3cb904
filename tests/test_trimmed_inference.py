"""The reweighted estimate: consistency, coverage, batches, and rows too many to sort."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import l2ejax as l2
from benchmarks.trimming import clean_fits
from l2ejax.inference import reweighting
from l2ejax.search.trimming import passes
from tests.passes import assert_same_fit, chunked, regression
from tests.reference import CASES, data_of, model_of

LINE = l2.Regression(l2.Normal())
TRIMMED = l2.Trimmed()


def quantiles(distribution, n):
    """A sample without sampling error."""
    return distribution.ppf((np.arange(n) + 0.5) / n)


@pytest.mark.parametrize(
    ("model", "distribution", "truth", "n"),
    [
        (l2.Normal(), stats.norm(2, 3), [2, 3], 100),
        (l2.Gamma(), stats.gamma(2, scale=3), [2, 3], 200),
        (l2.Gamma(), stats.gamma(0.6, scale=3), [0.6, 3], 200),
        (l2.Poisson(), stats.poisson(4), [4], 100),
        (l2.Poisson(), stats.poisson(0.7), [0.7], 100),
    ],
)
@pytest.mark.parametrize("outliers", [0, 25])
def test_consistent_where_the_optimum_is_not(model, distribution, truth, n, outliers):
    y = np.append(quantiles(distribution, n), 300 + np.arange(outliers))
    fit = l2.fit(model, y, criterion=TRIMMED)
    assert_allclose(list(fit.params.values()), truth, rtol=0.02)
    assert not np.allclose(list(fit.raw.params.values()), truth, rtol=0.02)
    assert not fit.weights[n:].any() and fit.weights[:n].mean() > 0.98


@pytest.mark.parametrize(
    ("name", "outliers"),
    [
        ("stackloss-trim13", [0, 2, 3, 20]),
        ("hbk-trim40", range(10)),
        ("hbk-mvn-trim39", range(14)),
        ("stars-lq24", [10, 19, 29, 33]),
    ],
)
def test_reweighting_drops_the_published_outliers_only(name, outliers):
    y, X, _ = data_of(CASES[name])
    criterion = l2.LeastQuantile() if "lq" in name else TRIMMED
    fit = l2.fit(model_of(CASES[name]), y, X, criterion=criterion)
    assert_array_equal(np.flatnonzero(fit.weights < 0.5), outliers)


def test_errors_match_the_spread_of_the_estimates():
    fits, truth = clean_fits("Gamma", 200, 150, restarts=8)
    for name, value in truth.items():
        low, high = fits.conf_int()[name].T
        assert 0.9 < np.mean((low < value) & (value < high)) < 0.99
        assert fits.stderr[name].mean() == pytest.approx(fits.params[name].std(), rel=0.15)


def test_a_batch_equals_single_fits():
    rng = np.random.default_rng(0)
    X = [rng.standard_normal((n, 3)) for n in (28, 28, 28, 28, 25, 25)]
    y = [x.sum(1) + rng.standard_t(2, len(x)) for x in X]
    y[2][:20], y[3][4] = X[2][:20, 0], np.nan
    fits = l2.fit_many(LINE, y, X, criterion=TRIMMED)
    assert list(fits.converged) == [True, True, False, False, True, True]
    assert fits.status[2] == "exact_fit"
    for member in (0, 1, 4, 5):
        fit = l2.fit(LINE, y[member], X[member], criterion=TRIMMED)
        for name, value in fit.params.items():
            assert_allclose(fits.params[name][member], value, rtol=1e-6)
            assert_allclose(fits.stderr[name][member], fit.stderr[name], rtol=1e-6)


def test_clusters_of_copies_have_the_errors_of_one_copy():
    y, X = regression(15)
    y[0], X[0] = 1, 0
    twice = l2.fit(LINE, y.repeat(2), X.repeat(2, 0), criterion=l2.Trimmed(26))
    errors = twice.clustered(np.arange(15).repeat(2)).covariance("sandwich")
    assert_allclose(errors, 2 * twice.covariance("sandwich"), rtol=1e-5)


def assert_optimum(fit, y, X, within):
    """The kept rows are the best fitted, and refitting them gains at most `within` nats in all."""
    kept, loss = fit.kept, -fit.raw.log_density(y, X)
    assert len(kept) == fit.criterion.keep
    assert loss[kept].max() <= np.delete(loss, kept).min() + 1e-6
    assert fit.objective == pytest.approx(loss[kept].mean(), abs=1e-9)
    squares = np.linalg.lstsq(np.c_[np.ones(len(kept)), X[kept]], y[kept])[1][0]
    assert len(kept) * (fit.objective - np.log(2 * np.pi * np.e * squares / len(kept)) / 2) < within


@pytest.mark.parametrize(("n", "within"), [(9_001, 1e-6), (140_003, 0.1)])
def test_many_rows(n, within):
    y, X = regression(n)
    fit = l2.fit(LINE, y, X, criterion=TRIMMED)
    assert_optimum(fit, y, X, within)
    # The clean rows' least squares, whose errors are a few percent smaller.
    clean = np.c_[np.ones(n), X][n // 10 :]
    beta, squares = np.linalg.lstsq(clean, y[n // 10 :])[:2]
    error = len(clean) ** -0.5
    assert_allclose(fit.params["coef"], beta[1:], atol=0.5 * error)
    assert fit.params["scale"] == pytest.approx(np.sqrt(squares[0] / len(clean)), abs=error)
    assert_allclose(fit.stderr["coef"], 1.02 * error, rtol=0.04)


def test_streams_and_devices_agree_with_memory():
    y, X = regression(140_003)
    expected = l2.fit(LINE, y, X, criterion=TRIMMED)
    streamed = l2.fit(LINE, chunked(30_001, y, X), criterion=TRIMMED)
    passes = streamed.source.passes
    assert passes < 30 and f"made {passes} passes" in streamed.summary()
    assert_same_fit(streamed, expected, within=0.25, errors=0.01)
    assert_optimum(streamed, y, X, 0.1)
    # Another order of the rows gives other samples, as other processes would.
    assert_same_fit(l2.fit(LINE, y[::-1], X[::-1], criterion=TRIMMED), expected, 0.05, 0.05)
    sharded = l2.fit(LINE, y, X, criterion=TRIMMED, devices=jax.devices("cpu"))
    assert_same_fit(sharded, expected, within=0.25, errors=0.01)


def test_many_rows_with_rank_weights_and_a_rare_level():
    y, X = regression(140_003)
    y -= X[:, 2]
    X[:, 2] = np.arange(len(y)) >= len(y) - 100
    fit = l2.fit(LINE, y + 20 * X[:, 2], X, criterion=l2.Trimmed(0.6, lambda rank: 1e5 - rank))
    loss = np.sort(-fit.raw.log_density(y + 20 * X[:, 2], X))[: fit.criterion.keep]
    weights = 1e5 - np.arange(1, len(loss) + 1)
    assert fit.objective == pytest.approx(np.average(loss, weights=weights), abs=1e-5)  # binned
    assert fit.params["coef"][2] == pytest.approx(
        20 + y[-100:].mean() - 1 - X[-100:, :2].sum(1).mean(), abs=0.05
    )
    assert fit.stderr["coef"][2] == pytest.approx(0.1, rel=0.2)


def test_small_counts_at_extreme_predictors_bend_the_optimum_alone():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 120))
    y = rng.poisson(np.exp(2 + 0.5 * x))
    x[:, :24], y[:, :24] = rng.normal(10, 0.5, (3, 24)), rng.poisson(0.3, (3, 24))
    fits = l2.fit_many(l2.Regression(l2.Poisson()), y, x, criterion=TRIMMED)
    assert all(fit.raw.params["coef"] < 0 for fit in fits)
    assert_allclose(fits.params["coef"], 0.5, atol=0.12)
    assert not fits.weights[:, :24].any()


def test_expectations_over_a_pass_agree_with_those_over_a_sample(monkeypatch):
    rng = np.random.default_rng(0)
    x = np.tile([-1.0, 0.0, 1.0, 2.0], 2**15)
    y, model = rng.poisson(np.exp(0.5 + 0.5 * x)), l2.Regression(l2.Poisson())
    sampled = l2.fit(model, y, x, criterion=TRIMMED)
    monkeypatch.setattr(reweighting, "MOST_SORTED", 0)
    thinned = l2.fit(model, y, x, criterion=TRIMMED)
    assert thinned.source.passes == sampled.source.passes + 1
    assert_same_fit(thinned, sampled, within=0.3, errors=0.01)
    assert abs(thinned.params["coef"] - 0.5) < 3 * thinned.stderr["coef"]


def test_a_histogram_without_a_scatter():
    rng = np.random.default_rng(0)
    at, values = np.append(rng.integers(0, 1026, 498), [0, 1025]), rng.normal(size=(500, 2))
    with jax.enable_x64(True):
        found = jax.jit(passes._multiplied)(at, values)
    assert_allclose(found.T, [np.bincount(at, column) for column in values.T], atol=1e-12)


def test_reweighting_does_not_take_back_a_near_cluster():
    Y = np.random.default_rng(0).normal(size=(24, 200, 6))
    Y[:, :40, 0] += 5
    flagged = l2.fit_many(l2.MultivariateNormal(), Y, criterion=l2.Trimmed()).outliers(0.975)
    # The true model flags 96% of the cluster, and robustbase's covMcd about 90%.
    assert flagged[:, :40].mean() > 0.85 and flagged[:, 40:].mean() < 0.06


def test_a_dispersion_that_trimming_drives_to_zero_comes_back():
    """The likeliest half of these counts vary no more than a Poisson's would."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    y = rng.poisson(10 * np.exp(1 + X @ [0.4, -0.3]) * rng.gamma(5, 0.2, 3000))
    y = np.where(rng.random(3000) < 0.05, 30 * y.max(), y)
    fit = l2.fit(l2.Regression(l2.NegativeBinomial()), y, X, criterion=l2.Trimmed())
    assert fit.raw.params["dispersion"] < 0.01
    truth = np.array([1 + np.log(10), 0.4, -0.3, 0.2])
    assert (
        abs(np.hstack(list(fit.params.values())) - truth) < 4 * fit.covariance().diagonal() ** 0.5
    ).all()
