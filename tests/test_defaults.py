"""Small seeded versions of the studies in benchmarks/defaults.py and efficiency.py.

Each bound is the benchmark's target, less about three Monte Carlo errors at this size.
"""

import numpy as np
import pytest
from sklearn.datasets import load_iris

import l2ejax as l2
from benchmarks import defaults, efficiency
from tests.reference import CASES, data_of


def test_clean_regressions_of_few_rows():
    squared_error, scale, imploded, covered = efficiency.clean_regression(21, 4, 300)
    assert squared_error < 1.25
    assert scale == pytest.approx(1, abs=0.05)
    assert imploded <= 0.03
    assert 0.92 <= covered < 0.99


@pytest.mark.parametrize(
    ("n", "p", "kind", "share", "least"),
    [
        (21, 4, "shift", 0.3, 0.89),
        (30, 4, "leverage", 0.3, 0.79),
        (100, 5, "shift", 0.3, 0.89),
        (100, 5, "leverage", 0.4, 0.76),
    ],
)
def test_dirty_regressions(n, p, kind, share, least):
    assert defaults.success(defaults.dirty_samples(n, p, kind, share, 40)) >= least


def test_covariances():
    collapsed, resisted = defaults.covariance_rates(2, 30)
    assert collapsed == 0
    assert resisted >= 0.83


@pytest.mark.parametrize("outliers", [0, 4])
def test_mixtures(outliers):
    assert defaults.mixture_rate([0.75, 0.25], [0, 3], [1, 1 / 3], outliers, 20) >= 0.8


def test_a_mixture_keeps_its_smaller_component():
    """Both components can settle on the larger group, and leave the smaller standing apart."""
    rng = np.random.default_rng(0)
    ys = rng.normal(2.5 * (rng.random((20, 200)) > 0.3), 0.3)
    found = np.array([l2.fit(l2.Mixture(l2.Normal(), 2), y).params["loc"] for y in ys])
    assert (abs(found - [0, 2.5]) < 0.2).all()


@pytest.mark.parametrize("name", defaults.coverage_cases())
def test_coverage(name):
    rates = defaults.coverage(*defaults.coverage_cases()[name], 50)
    assert min(rates.values()) >= 0.84


@pytest.mark.parametrize(
    ("case", "outliers", "sound"),
    [
        ("stars-l2e", [11, 20, 30, 34], [1, 2, 3, 4, 5, 6]),
        ("stackloss-l2e", [1, 3, 4, 21], [5, 6, 7, 8, 9, 10]),
        ("coleman-a0.25", [3, 18], [1, 2, 4, 5, 6]),
        ("hbk-l2e", range(1, 11), range(11, 15)),
    ],
)
def test_known_outliers_are_flagged(case, outliers, sound):
    y, X, _ = data_of(CASES[case])
    for seed in range(5):
        fit = l2.fit(l2.Regression(l2.Normal()), y, X, seed=seed)
        flagged = set(np.flatnonzero(fit.outliers()) + 1)
        assert flagged >= set(outliers)
        assert not flagged & set(sound)


def test_a_mixture_finds_the_species_of_iris():
    iris = load_iris()
    fit = l2.fit(l2.Mixture(l2.MultivariateNormal(), 3), iris.data)
    rank = np.argsort(np.argsort(fit.params["loc"][:, 2]))  # the species, by petal length
    assert (rank[fit.membership().argmax(1)] == iris.target).sum() >= 140  # the likelihood has 145


@pytest.mark.parametrize("columns", [0, 1])
def test_a_mixture_of_lognormals_is_that_of_normals_for_the_logarithms(columns):
    """So a component of large values, whose density is low, counts as much as any other."""
    rng = np.random.default_rng(0)
    X = [rng.normal(size=(60, 1))] * columns
    log_y = rng.normal(5.0 * (rng.random(60) < 0.4), 0.5) + sum(x[:, 0] / 2 for x in X)
    log_y[:2] += 15
    family = l2.Regression if columns else lambda each: each
    found = l2.fit(l2.Mixture(family(l2.LogNormal()), 2), np.exp(log_y), *X)
    expected = l2.fit(l2.Mixture(family(l2.Normal()), 2), log_y, *X)
    for name, value in expected.params.items():
        np.testing.assert_allclose(found.params[name], value, atol=1e-5)
        np.testing.assert_allclose(found.stderr[name], expected.stderr[name], rtol=1e-3)
