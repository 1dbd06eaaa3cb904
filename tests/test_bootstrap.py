"""The bootstrap, against SciPy and against exact intervals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import l2ejax as l2

NORMAL = l2.Normal()
SKEWED = np.random.default_rng(0).lognormal(size=100)


@pytest.fixture(scope="module")
def skewed():
    return l2.bootstrap(l2.fit(NORMAL, SKEWED, criterion=l2.MLE(), restarts=1), 1999)


@pytest.mark.parametrize("kind", ["bca", "percentile"])
def test_intervals_agree_with_scipy(skewed, kind):
    """SciPy makes its intervals from our replicates, so only the rounding of a rank differs."""
    for name, statistic in (("loc", np.mean), ("scale", np.std)):
        earlier = type("Result", (), {"bootstrap_distribution": skewed.replicates.params[name]})
        options = {"n_resamples": 0, "bootstrap_result": earlier, "confidence_level": 0.8}
        expected = stats.bootstrap([SKEWED], statistic, method=kind, **options)
        assert_allclose(skewed.conf_int(0.8, kind)[name], expected.confidence_interval, rtol=3e-3)
    assert skewed.conf_int()["loc"][1] > skewed.conf_int(kind="percentile")["loc"][1]


def test_the_error_of_a_mean_is_the_known_one(skewed):
    assert skewed.stderr["loc"] == pytest.approx(SKEWED.std() / 10, rel=0.04)
    assert abs(skewed.bias["loc"]) < 3 * SKEWED.std() / 10 / 1999**0.5
    table = skewed.to_frame()
    assert table["parameter"].tolist() == ["loc", "scale"] and skewed.failures == 0
    assert_allclose(table[["low", "high"]].iloc[1], skewed.conf_int()["scale"])


def test_replicates_depend_on_the_seed_alone(skewed):
    short = l2.bootstrap(skewed.fit, 9).replicates.params["loc"]
    assert_allclose(short, skewed.replicates.params["loc"][:9], rtol=1e-9)
    assert not np.allclose(short, l2.bootstrap(skewed.fit, 9, seed=1).replicates.params["loc"])
    assert skewed.replicates[8].params["loc"] == pytest.approx(short[8])


def test_the_parametric_basic_interval_is_exact_for_a_normal(skewed):
    drawn = l2.bootstrap(skewed.fit, 1999, method="parametric")
    found, deviation = drawn.conf_int(0.9, "basic"), SKEWED.std(ddof=1)
    assert_allclose(found["loc"], stats.t.interval(0.9, 99, SKEWED.mean(), deviation / 10), 0.02)
    assert_allclose(
        found["scale"], deviation * (99 / stats.chi2.ppf([0.95, 0.05], 99)) ** 0.5, 0.01
    )


def test_frequencies_are_resampled_as_copies():
    rng = np.random.default_rng(0)
    y, weight = rng.normal(size=100), rng.integers(5, 10, 100)
    fit = l2.fit(NORMAL, y, sample_weight=weight, criterion=l2.MLE(), restarts=1)
    expected = np.repeat(y, weight).std() / weight.sum() ** 0.5
    assert l2.bootstrap(fit, 500).stderr["loc"] == pytest.approx(expected, rel=0.1)


def test_clusters_are_resampled_whole():
    rng = np.random.default_rng(0)
    means, groups = rng.normal(size=32), np.repeat(np.arange(32), 4)
    y = means[groups] + rng.normal(0, 0.01, 128)
    fit = l2.fit(NORMAL, y, criterion=l2.MLE(), groups=groups, restarts=1)
    assert l2.bootstrap(fit, 500).stderr["loc"] == pytest.approx(means.std() / 32**0.5, rel=0.1)
    with pytest.raises(ValueError, match="clusters"):
        l2.bootstrap(fit, method="parametric")


@pytest.mark.parametrize("method", ["rows", "parametric"])
def test_a_regression_keeps_its_rows_together(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(32, 3)) * [1, 10, 100]
    fit = l2.fit(l2.Regression(NORMAL), X @ [5, 0, 1] + rng.normal(size=32), X, criterion=l2.MLE())
    design = np.column_stack([np.ones(32), X])
    expected = fit.params["scale"] * np.diag(np.linalg.inv(design.T @ design))[1:] ** 0.5
    found = l2.bootstrap(fit, 60, method=method).stderr["coef"]
    assert_allclose(found, expected, rtol=0.25 if method == "parametric" else 0.5)


def test_uniform_gets_the_exact_interval():
    y = np.random.default_rng(0).uniform(2, 5, 100)
    result = l2.bootstrap(l2.fit(l2.Uniform(), y, criterion=l2.MLE()), 399)
    assert result.method == "parametric"
    # (high − max)/range exceeds t with probability (1 + t)^(1 − n).
    reach = np.ptp(y) * (np.array([0.9, 0.1]) ** (-1 / 99) - 1)
    found = result.conf_int(0.8)
    assert_allclose(found["high"] - y.max(), reach, rtol=0.2, atol=1e-3)
    assert_allclose(y.min() - found["low"][::-1], reach, rtol=0.2, atol=1e-3)
    with pytest.raises(ValueError, match="would not cover"):
        result.conf_int(kind="percentile")
    with pytest.raises(ValueError, match="not valid"):
        l2.bootstrap(result.fit, method="rows")


def test_least_quantile_gets_a_pivotal_interval():
    """Its errors, in units of its scale, have one distribution whatever the true normal is."""
    errors = []
    for seed, (loc, scale) in enumerate([(3, 2), (-500, 0.01)]):
        y = np.random.default_rng(seed).normal(loc, scale, 30)
        fit = l2.fit(NORMAL, y, criterion=l2.LeastQuantile())
        result = l2.bootstrap(fit, 4)
        errors.append((result.conf_int(0.6)["loc"] - fit.params["loc"]) / fit.params["scale"])
    assert result.method == "parametric"
    assert_allclose(*errors, atol=1e-5)
    drawn = result.replicates.params
    pivots = (fit.params["loc"] - drawn["loc"]) / drawn["scale"]
    assert_allclose(errors[1], [pivots.min(), pivots.max()], atol=1e-9)


def test_failed_replicates_are_counted():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(32, 2)), np.arange(32) < 2])
    fit = l2.fit(l2.Regression(NORMAL), rng.normal(size=32), X, criterion=l2.MLE())
    result = l2.bootstrap(fit, 30)
    lost = result.replicates.status == "invalid"
    assert result.failures == lost.sum() > 0
    assert all("constant" in text for text in result.replicates.messages.values())
    assert result.stderr["scale"] == pytest.approx(
        result.replicates.params["scale"][~lost].std(ddof=1)
    )


def test_errors_name_the_fault(skewed):
    with pytest.raises(TypeError, match="`fit` must be"):
        l2.bootstrap(NORMAL)
    with pytest.raises(ValueError, match="`method`"):
        l2.bootstrap(skewed.fit, method="wild")
    with pytest.raises(ValueError, match="`replications`"):
        l2.bootstrap(skewed.fit, 1)
    with pytest.raises(ValueError, match="`kind`"):
        skewed.conf_int(kind="t")
