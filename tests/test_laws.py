"""Closed-form distribution functions, quantiles and tails of many rows, against SciPy and sums."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax

import l2ejax as l2
from l2ejax.execution.arrays import taken
from l2ejax.execution.place import working
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models.distributions import Distributions

ROWS = 60
RNG = np.random.default_rng(0)
MEAN, SHARE = np.geomspace(0.01, 900, ROWS), RNG.uniform(0.001, 0.999, ROWS)
SHAPE, TRIALS = RNG.lognormal(0, 1.5, ROWS), RNG.integers(0, 400, ROWS) * 1.0
LEVELS = RNG.uniform(size=ROWS) ** RNG.integers(1, 9, ROWS)
DISPERSION = RNG.uniform(0.01, 2, ROWS)

COUNTS = {
    "Poisson": (l2.Poisson(), {"rate": MEAN}, stats.poisson(MEAN)),
    "whole rates, where two modes tie": (
        l2.Poisson(),
        {"rate": np.ceil(MEAN)},
        stats.poisson(np.ceil(MEAN)),
    ),
    "negative binomial": (
        l2.NegativeBinomial(),
        {"mean": MEAN / 3, "dispersion": DISPERSION},
        stats.nbinom(1 / DISPERSION, 1 / (1 + MEAN / 3 * DISPERSION)),
    ),
    "its Poisson limit": (
        l2.NegativeBinomial(),
        {"mean": MEAN, "dispersion": np.full(ROWS, 1e-17)},
        stats.poisson(MEAN),
    ),
    "binomial": (l2.Binomial(), {"prob": SHARE, "trials": TRIALS}, stats.binom(TRIALS, SHARE)),
}
CONTINUOUS = {
    "normal": (l2.Normal(), {"loc": MEAN, "scale": SHAPE}, stats.norm(MEAN, SHAPE)),
    "gamma": (l2.Gamma(), {"shape": SHAPE, "scale": MEAN}, stats.gamma(SHAPE, scale=MEAN)),
    "beta": (l2.Beta(), {"a": SHAPE, "b": 1 + MEAN}, stats.beta(SHAPE, 1 + MEAN)),
    "t": (
        l2.StudentT(),
        {"loc": MEAN, "scale": SHARE, "df": 1 + SHAPE},
        stats.t(1 + SHAPE, MEAN, SHARE),
    ),
}


@pytest.fixture(autouse=True)
def _working():
    with working():
        yield


@pytest.mark.parametrize("zeros", [0.0, 0.3])
@pytest.mark.parametrize("name", COUNTS)
def test_counts_agree_with_sums_over_every_term(name, zeros):
    family, own, law = COUNTS[name]
    if zeros:
        family, own = l2.ZeroInflated(family), own | {"zero_prob": np.full(ROWS, zeros)}
    at, k = Distributions(family, {}, own, 0), np.arange(30_000.0)[:, None]
    terms = (1 - zeros) * law.pmf(k) + zeros * (k == 0)
    through = terms.cumsum(0)
    assert_array_equal(at.quantile(LEVELS), (through < LEVELS).sum(0))
    for y in (0 * MEAN, law.ppf(LEVELS), law.isf(np.maximum(LEVELS, 1e-9)), law.ppf(0.5)):
        here = y.astype(int), np.arange(ROWS)
        assert_allclose(at.cdf(y + 0.5), through[here], rtol=1e-9, atol=1e-250)
        rarer = (terms * (terms <= terms[here] * (1 + 1e-10))).sum(0)
        assert_allclose(at.tail_probability(y), rarer, rtol=1e-8, atol=1e-250)
    assert_array_equal(at.cdf(np.array([-1.0])), 0)
    assert_array_equal(at.cdf(np.array([np.inf])), 1)
    assert_array_equal(at.tail_probability(np.array([1e15])), 0)


@pytest.mark.parametrize("name", COUNTS)
def test_a_counts_quantile_undoes_its_cdf(name):
    family, own, law = COUNTS[name]
    at, y = Distributions(family, {}, own, 0), law.ppf(SHARE)
    assert_array_equal(at.quantile(at.cdf(y))[law.cdf(y) < 1], y[law.cdf(y) < 1])


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_families_agree_with_scipy(name):
    family, own, law = CONTINUOUS[name]
    at, y = Distributions(family, {}, own, 0), law.ppf(LEVELS)
    assert_allclose(at.quantile(LEVELS), y, rtol=1e-8, atol=1e-300)
    assert_allclose(at.cdf(y), law.cdf(y), rtol=1e-9)
    assert_allclose(at.cdf(np.array([-np.inf])), 0)


@pytest.mark.parametrize("components", [2, 3])
@pytest.mark.parametrize("name", ["normal", "gamma"])
def test_a_mixture_that_differs_by_row_agrees_with_a_fine_grid(name, components):
    rng, shape = np.random.default_rng(components), (ROWS, components)
    weights, spread = rng.dirichlet(np.ones(components), ROWS), rng.lognormal(0, 0.7, shape)
    if name == "normal":
        family, own = l2.Normal(), {"loc": 3 * rng.normal(size=shape), "scale": spread}
        law = stats.norm(*own.values())
    else:
        family, own = l2.Gamma(), {"shape": rng.uniform(0.5, 20, shape), "scale": spread}
        law = stats.gamma(own["shape"], scale=spread)
    at = Distributions(l2.Mixture(family, components), {}, own | {"weights": weights}, 0)

    def mixed(function, y):
        return (weights * function(y[..., None])).sum(-1)

    y = at.quantile(SHARE)
    assert_allclose(mixed(law.cdf, y), SHARE, rtol=1e-9)
    assert_allclose(at.cdf(y), SHARE, rtol=1e-9)
    grid = law.ppf((np.arange(4000)[:, None, None] + 0.5) / 4000)
    rarer = mixed(law.pdf, grid.swapaxes(1, 2)) <= mixed(law.pdf, y)
    assert_allclose(at.tail_probability(y), (rarer.mean(0).T * weights).sum(1), atol=1e-3)


def test_a_mixtures_far_tail_keeps_its_digits():
    """Equal components are one normal, whatever their weights."""
    common = {"loc": np.zeros(2), "scale": np.ones(2)}
    at = Distributions(l2.Mixture(l2.Normal(), 2), common, {"weights": np.c_[SHARE, 1 - SHARE]}, 0)
    y = np.linspace(-6, 6, ROWS)
    assert_allclose(at.tail_probability(y), 2 * stats.norm.sf(abs(y)), rtol=1e-6)


def test_a_subclass_with_another_density_does_not_get_its_parents_law():
    @dataclass(frozen=True)
    class Doubled(l2.Poisson):
        def log_density(self, params, y):
            return super().log_density({"rate": 2 * params["rate"]}, y)

    at = Distributions(Doubled(), {}, {"rate": MEAN / 100}, 0)
    assert_array_equal(at.quantile(SHARE), stats.poisson(MEAN / 50).ppf(SHARE))


def test_angles_on_a_line_have_the_quantiles_and_draws_of_their_own_direction():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 2000)
    fit = l2.fit(l2.Regression(l2.VonMises()), rng.vonmises(2 + x, 8), x, criterion=l2.MLE())
    loc, law = fit.predict(x), stats.vonmises(fit.params["concentration"])
    assert_allclose(np.sin(fit.quantile(0.9, x) - loc), np.sin(law.ppf(0.9)), atol=1e-4)
    draws = fit.sample(X=x)
    assert abs(draws).max() <= np.pi
    assert stats.kstest(np.angle(np.exp(1j * (draws - loc))), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("family", [l2.Normal(), l2.StudentT(), l2.Laplace()], ids=repr)
def test_an_exact_fit_has_a_step_for_its_cdf(family):
    with pytest.warns(l2.ExactFitWarning):
        fit = l2.fit(family, [3.0] * 20 + [1.0, 7.0])
    assert_array_equal(fit.cdf([2.9, 3.0, 3.1]), [0, 1, 1])
    assert_array_equal(fit.quantile([0.1, 0.9]), 3)


@pytest.mark.parametrize("ends", [(1, np.inf), (0.5, np.inf), (3, np.inf), (0, 6), (2, 40)])
@pytest.mark.parametrize("name", ["Poisson", "negative binomial"])
def test_truncated_counts_agree_with_sums_over_every_term(name, ends):
    family, own, law = COUNTS[name]
    common, k = {"low": np.array(ends[0] * 1.0), "high": np.array(ends[1] * 1.0)}, np.arange(3e4)
    log_terms = np.where((k >= ends[0]) & (k <= ends[1]), law.logpmf(k[:, None]).T, -np.inf)
    terms = softmax(log_terms, 1)
    for rows in (np.s_[:25], np.s_[:]):  # the first have all their mass in a few terms
        at, f = Distributions(l2.Truncated(family), common, taken(own, rows), 0), terms[rows]
        assert_allclose(np.exp(at.log_density(np.array([4.0]))), f[:, 4], rtol=1e-8)
        assert_allclose(at.mean(), f @ k, rtol=1e-6)
        assert_allclose(at.log_peak(), np.log(f.max(1)), atol=1e-8)
    at, f = at._replace(own=taken(own, np.s_[:25])), terms[:25]
    assert_allclose(at.tail_probability(np.array([4.0])), (f * (f <= f[:, 4:5])).sum(1), atol=1e-9)


def test_a_count_that_is_never_zero_keeps_its_digits_at_a_tiny_rate():
    rate, ends = np.geomspace(1e-200, 1, 50), {"low": np.array(1.0), "high": np.array(np.inf)}
    at = Distributions(l2.Truncated(l2.Poisson()), ends, {"rate": rate}, 0)
    assert_allclose(at.log_density(np.ones(1)), np.log(rate / np.expm1(rate)), atol=1e-12)
    assert_allclose(at.mean(), rate / -np.expm1(-rate), rtol=1e-11)


@pytest.mark.parametrize("ends", [(0, np.inf), (-np.inf, 1), (-1, 2.5)])
def test_a_truncated_normal_agrees_with_scipy(ends):
    loc, low, high = np.linspace(-30, 30, ROWS), *np.array(ends, float)
    common = {"scale": np.array(2.0), "low": np.array(low), "high": np.array(high)}
    at = Distributions(l2.Truncated(l2.Normal()), common, {"loc": loc}, 0)
    law = stats.truncnorm((low - loc) / 2, (high - loc) / 2, loc, 2)
    assert_allclose(at.mean(), law.mean(), atol=1e-9)
    assert_allclose(at.log_peak(), law.logpdf(loc.clip(low, high)), atol=1e-9)
    y, grid = law.ppf(SHARE), law.ppf((np.arange(500)[:, None] + 0.5) / 500)
    assert_allclose(at.tail_probability(y), (law.pdf(grid) <= law.pdf(y)).mean(0), atol=3e-3)


def test_a_truncated_exponential_forgets_its_lower_end():
    ends = {"low": np.array(2.0), "high": np.array(np.inf)}
    at = Distributions(l2.Truncated(l2.Exponential()), ends, {"scale": MEAN}, 0)
    assert_allclose(at.mean(), 2 + MEAN)


def test_amounts_among_zeros_have_their_own_familys_tails():
    own = {"scale": MEAN, "zero_prob": SHARE}
    at = Distributions(l2.ZeroInflated(l2.Exponential()), {}, own, 0)
    assert_allclose(at.tail_probability(3 * MEAN), (1 - SHARE) * np.exp(-3))
    assert_allclose(at.tail_probability(np.zeros(1)), SHARE)


@pytest.mark.parametrize("shape", [0.7, 3.0, 1e5])
def test_the_nodes_of_a_gamma_regression_have_each_rows_moments(shape):
    """Crowded rows share their nodes, which cannot serve those that are remote or narrow."""
    common = {"intercept": np.array(2.0), "coef": np.ones(1), "shape": np.array(shape)}
    x, model = np.append(np.random.default_rng(0).normal(size=300), 30), l2.Regression(l2.Gamma())
    at = Distributions.of(model, common, {PREDICTORS: x[:, None]}, 0)
    (y, log_weight), mean = at.nodes(), np.exp(2 + x)
    mass, square = np.exp(log_weight + at.log_density_at(y)), mean**2 * (1 + 1 / shape)
    assert_allclose([(mass * y**power).sum(1) for power in (1, 2)], [mean, square], 1e-4)


def test_the_outliers_of_long_counts_compile_no_pass(compilations):
    rng = np.random.default_rng(0)
    x = rng.normal(size=100_003)
    y = rng.poisson(np.exp(1 + x / 2))
    fit = l2.fit(l2.Regression(l2.Poisson()), y, x, criterion=l2.MLE())
    compilations.clear()
    found, f = fit.outliers(), stats.poisson(fit.predict(x)).pmf(np.arange(90)[:, None])
    assert_array_equal(found, (f * (f <= f[y, np.arange(len(y))])).sum(0) < 0.01)
    assert "jit(sweep)" not in compilations


def test_a_truncated_mean_holds_however_far_off_its_family_is():
    far, ends = np.geomspace(100, 1e12, 40), {"low": np.array(0.0), "high": np.array(np.inf)}
    at = Distributions(l2.Truncated(l2.Normal()), ends | {"scale": np.array(1.0)}, {"loc": -far}, 0)
    assert_allclose(at.mean(), 1 / far - 2 / far**3, rtol=1e-4)
    at = Distributions(
        l2.Truncated(l2.Poisson()), ends | {"high": np.array(6.0)}, {"rate": 9 * far}, 0
    )
    assert_allclose(at.mean(), 6 - 6 / (9 * far), atol=1e-4)


@pytest.mark.parametrize("name", ["Poisson", "its Poisson limit"])
def test_a_small_count_is_an_outlier_under_any_huge_mean(name):
    family, own, _ = COUNTS[name]
    huge = np.geomspace(1e4, 1e140, ROWS)
    own = {key: huge if key != "dispersion" else value for key, value in own.items()}
    at = Distributions(family, {}, own, 0)
    assert_array_equal(at.tail_probability(np.array([3.0])), 0)
    assert_allclose(
        at._replace(own=taken(own, np.s_[::20])).quantile(np.array([0.5])), huge[::20], 1e-3
    )
