"""Densities written as a textbook prints them: noise, missing constants and the catalogue."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from numpyro.distributions import constraints
from scipy import optimize, special, stats

import l2ejax as l2
from benchmarks.densities import MOST_ERRORS, data, distance
from benchmarks.textbook import CATALOGUE
from l2ejax.models.layers import refined

REAL, POSITIVE = constraints.real, constraints.positive
OF_EACH_KIND = [
    *("negative_binomial", "zipf", "skew_normal", "inverse_gaussian", "kumaraswamy"),
    *("truncated_normal", "von_mises", "wrapped_cauchy", "generalised_extreme_value", "frechet"),
    *("frank", "resonance_on_flat", "ordinal_logit", "multinomial_logit", "conway_maxwell_poisson"),
]


@pytest.mark.parametrize(
    "name",
    [
        "generalised_extreme_value",
        "clayton",
        "zero_inflated_regression",
        "normal_on_exponential",
    ],
)
def test_the_likelihood_is_not_lost_in_rounding_noise(name):
    for units in (0, 1):
        y, x, truth = data(name, units, spoilt=0)
        fit = l2.fit(CATALOGUE[name].model, y, x, criterion=l2.MLE())
        assert fit.status == "converged" and distance(fit, truth) < MOST_ERRORS


@pytest.mark.parametrize("name", OF_EACH_KIND)
def test_the_default_resists_outliers(name):
    for units in (0, 1):
        y, x, truth = data(name, units, spoilt=1)
        assert distance(l2.fit(CATALOGUE[name].model, y, x), truth) < MOST_ERRORS


def test_a_start_in_noise_is_no_minimum_and_with_no_restarts_is_the_only_one():
    y, _, truth = data("generalised_extreme_value", 0, spoilt=0)
    model, start = CATALOGUE["generalised_extreme_value"].model, truth | {"xi": 1e-20}
    with pytest.raises(l2.FitError, match=r"starts, 1 ended where .* rounding noise .* at xi="):
        l2.fit(model, y, criterion=l2.MLE(), start=start, restarts=0)
    assert distance(l2.fit(model, y, criterion=l2.MLE(), start=start), truth) < MOST_ERRORS


def test_a_faint_narrow_peak_is_found():
    rng = np.random.default_rng(1)
    background = stats.truncexpon(2, 100, 30).rvs(500, random_state=rng)
    y = np.where(np.arange(500) < 15, rng.normal(141, 0.01, 500), background)
    fit = l2.fit(CATALOGUE["normal_on_exponential"].model, y, criterion=l2.MLE())
    assert fit.params["at"] == pytest.approx(141, abs=0.01)


def quartic(p, y):
    return -(((y - p["m"]) / p["s"]) ** 4)


@pytest.mark.parametrize("criterion", [None, l2.MLE(), l2.Trimmed(), l2.Hellinger()])
def test_a_missing_constant_is_refused_before_the_search(criterion, compilations):
    model = l2.Density(quartic, {"m": REAL, "s": POSITIVE})
    with pytest.raises(ValueError, match=r"integrates to .* normalize=True"):
        l2.fit(model, np.random.default_rng(0).normal(size=250), criterion=criterion)
    assert len(compilations) < 5


def test_a_constant_that_is_found_gives_the_right_fit_and_errors():
    y = stats.gennorm(4, 3, 2).rvs(1500, random_state=0)
    model = l2.Density(quartic, {"m": REAL, "s": POSITIVE}, normalize=True)
    fit = l2.fit(model, y, criterion=l2.MLE())
    m = optimize.brentq(lambda m: np.sum((y - m) ** 3), 0, 6)
    s = (4 * np.mean((y - m) ** 4)) ** 0.25
    assert fit.params == pytest.approx({"m": m, "s": s}, rel=1e-6)
    information = {"m": 12 * special.gamma(0.75) / special.gamma(0.25), "s": 4}
    expected = {name: s / np.sqrt(len(y) * each) for name, each in information.items()}
    assert fit.stderr == pytest.approx(expected, rel=0.08)


def test_constants_of_counts_regressions_mixtures_and_vectors():
    counts = l2.Density(
        lambda p, y: y * jnp.log(p["rate"]) - gammaln(y + 1),
        {"rate": POSITIVE},
        constraints.nonnegative_integer,
        normalize=True,
    )
    line = {"weights": [0.3, 0.7], "intercept": [0.0, 2.0], "coef": [[1.0], [0.5]], "X": [2.0]}
    bell = l2.Density(
        lambda p, y: -(y**2).sum() / p["v"] / 2,
        {"v": POSITIVE},
        constraints.real_vector,
        dimension=4,
        normalize=True,
    )
    with jax.enable_x64(True):
        mixture = l2.Mixture(l2.Regression(counts), 2)
        found = jax.jit(mixture.log_integral)({k: np.array(v) for k, v in line.items()}, 1.0)
        height = jax.jit(bell.log_density)({"v": 9.0}, np.ones(4))
    f = stats.poisson.pmf(np.arange(99)[:, None], np.exp([2, 3])) @ line["weights"]
    assert found == pytest.approx(np.log(f @ f), abs=1e-7)
    assert height == pytest.approx(4 * stats.norm.logpdf(1, 0, 3), abs=1e-4)
    with pytest.raises(ValueError, match="in up to 4 dimensions"):
        five = l2.Density(quartic, {"m": (REAL, 5)}, constraints.real_vector, normalize=True)
        l2.fit(five, np.random.default_rng(0).normal(size=(50, 5)))


@pytest.mark.parametrize(
    ("family", "restarts"),
    [(l2.Normal(), None), (l2.Density(quartic, {"m": REAL, "s": POSITIVE}, normalize=True), 4)],
    ids=repr,
)
def test_the_default_finds_a_mixture_of_regressions(family, restarts):
    rng = np.random.default_rng(0)
    x, upper = rng.uniform(0, 4, 400), np.arange(400) % 5 < 2
    y = np.where(upper, 1 + 2 * x, -4 - x) + stats.gennorm(4).rvs(400, random_state=rng)
    y[:20] += 60
    fit = l2.fit(l2.Mixture(l2.Regression(family), 2), y, x, restarts=restarts)
    for name, truth in {"weights": [0.6, 0.4], "intercept": [-4, 1], "coef": [[-1], [2]]}.items():
        assert (abs(fit.params[name] - truth) < 3 * fit.stderr[name]).all()
        assert (fit.stderr[name] < 0.15).all()


def test_a_refined_rule_finds_a_mode_that_no_parameter_marks():
    def log_density(p, y):
        return jnp.logaddexp(norm.logpdf(y), norm.logpdf(y, jnp.exp(p["a"]))) - np.log(2)

    with jax.enable_x64(True):
        found = jax.jit(refined(l2.Density(log_density, {"a": REAL})).log_integral)({"a": 5.5}, 1.0)
    assert found == pytest.approx(-np.log(4 * np.sqrt(np.pi)), abs=1e-7)


def test_a_row_without_a_derivative_is_named():
    model = l2.Density(
        lambda p, y: -jnp.sqrt(y / p["s"]) - jnp.log(2 * p["s"]),
        {"s": POSITIVE},
        constraints.nonnegative,
    )
    y = np.random.default_rng(0).gamma(2, size=100) ** 2 * (np.arange(100) != 4)
    with pytest.raises(ValueError, match="finite at row 4, but its derivative"):
        l2.fit(model, y, criterion=l2.MLE())
