"""Users' own densities, fitted with no start."""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from numpyro.distributions import constraints
from scipy import optimize, stats

import l2ejax as l2
from benchmarks.numpyro_classes import classes, model_of

REAL, POSITIVE = constraints.real, constraints.positive
UNITS = [(1, 0), (1e12, 0), (1e-12, 0), (1, 1e9)]
SIZE = 250


def spoiled(y, shift=60):
    """With a tenth of the rows far away."""
    return y + (np.arange(len(y)) % 10 == 0) * (shift + np.arange(len(y)) % 23)


def normal(params, y):
    """`excess` and `hole` are 0 unless a test fixes them, to break the density."""
    hole = jnp.where(abs(y - params["loc"]) < params["hole"], jnp.nan, 0.0)
    return norm.logpdf(y, params["loc"], params["scale"]) + params["excess"] + hole


def normal_integral(params, alpha):
    return -alpha * jnp.log(params["scale"] * np.sqrt(2 * np.pi)) - jnp.log1p(alpha) / 2


FLAWS = dict.fromkeys(["excess", "hole"], l2.Parameter(REAL, default=0.0))
NORMAL = {"loc": REAL, "scale": POSITIVE, **FLAWS}
Y = spoiled(np.random.default_rng(0).normal(3, 2, SIZE))


@pytest.fixture(scope="module")
def documented():
    """The models of the manual's examples."""
    page = (Path(__file__).parents[1] / "docs" / "own-density.md").read_text()
    head, examples = page.split("## Three examples")
    blocks = re.findall(r"```python\n(.*?)```", examples.split("\n## ")[0], re.S)
    assert len(blocks) == 3 and all(block.count("\n") < 15 for block in blocks)
    names = {}
    exec(re.search(r"```python\n(.*?)```", head, re.S)[1] + "".join(blocks), names)
    return names


@pytest.mark.parametrize("integral", [None, normal_integral])
def test_users_normal_matches_the_built_in_one_in_any_units(integral):
    model, expected = l2.Density(normal, NORMAL, log_integral=integral), l2.fit(l2.Normal(), Y)
    for factor, shift in UNITS:
        fit = l2.fit(model, Y * factor + shift)
        found = (fit.params["loc"] - shift) / factor, fit.params["scale"] / factor
        assert found == pytest.approx(list(expected.params.values()), rel=1e-6)
        assert fit.stderr["loc"] / factor == pytest.approx(expected.stderr["loc"], rel=1e-5)
    if integral is None:
        np.testing.assert_allclose(fit.weights, expected.weights, atol=1e-5)
        assert (fit.outliers() == expected.outliers()).all()
        wild = l2.fit(model, np.append(1e300, Y[1:]))
        assert wild.params == pytest.approx(expected.params, rel=1e-6)
        assert wild.weights[0] == 0


def test_an_explicit_gauss_hermite_rule_is_refined_until_it_holds():
    model = l2.Density(
        lambda p, y: jax.scipy.stats.logistic.logpdf(y, p["loc"], 2.0),
        {"loc": REAL},
        quadrature=l2.GaussHermite(24),
    )
    fit = l2.fit(model, Y, criterion=l2.L2E())
    best = optimize.minimize_scalar(lambda m: -stats.logistic.pdf(Y, m, 2).mean(), bounds=(0, 6))
    assert fit.model.resolution > 0
    assert fit.params["loc"] == pytest.approx(best.x, abs=1e-4)
    assert fit.objective == pytest.approx(1 / 12 + 2 * best.fun, abs=1e-8)


def test_an_equal_density_compiles_nothing(compilations):
    model = l2.Density(normal, NORMAL)
    l2.fit(model, Y)
    compilations.clear()
    l2.fit(pickle.loads(pickle.dumps(model)), Y[5:] * 2)
    assert not compilations


def test_a_density_that_is_not_one_is_refused():
    model = l2.Density(normal, NORMAL)
    with pytest.raises(ValueError, match="NaN at row"):
        l2.fit(model, Y, fixed={"hole": 0.3})
    with pytest.raises(ValueError, match=r"integrates to 2\b"):
        l2.fit(model, Y, fixed={"excess": np.log(2)})


@pytest.mark.parametrize(
    ("log_density", "error", "message"),
    [
        (lambda p, y: norm.logpdf(y, p["loc"] * jnp.ones(2)), ValueError, "must return a scalar"),
        (lambda p, y: stats.norm.logpdf(y, p["loc"]), TypeError, "JAX cannot trace"),
        (lambda p, y: norm.logpdf(y, p["mean"]), ValueError, "names 'mean'"),
        (lambda p, y, x: norm.logpdf(y, x[0]), ValueError, "no `X` was given"),
        (
            lambda p, y: jax.pure_callback(
                stats.norm.logpdf, y, y - p["loc"], vmap_method="expand_dims"
            ),
            ValueError,
            "cannot differentiate the density",
        ),
    ],
)
def test_a_function_that_cannot_serve_is_refused(log_density, error, message):
    with pytest.raises(error, match=message):
        l2.fit(l2.Density(log_density, NORMAL), Y)


def test_stochastic_frontier(documented):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(SIZE, 2))
    y = spoiled(1 + X @ [0.6, 0.3] + rng.normal(0, 0.2, SIZE) - abs(rng.normal(0, 0.6, SIZE)), 10)
    params = l2.fit(documented["frontier"], y, X).params
    assert [params["intercept"], *params["coef"]] == pytest.approx([1, 0.6, 0.3], abs=0.1)
    assert (params["noise"], params["shortfall"]) == pytest.approx((0.2, 0.6), abs=0.13)


@pytest.mark.parametrize("rate", [4, 1e5])
def test_zero_inflated_poisson(documented, rate):
    rng = np.random.default_rng(0)
    y = spoiled(rng.poisson(rate, SIZE) * (np.arange(SIZE) >= 0.3 * SIZE), 20 * rate)
    params = l2.fit(documented["inflated"], y).params
    assert params["zeros"] == pytest.approx(0.3, abs=0.05)
    assert params["rate"] == pytest.approx(rate, abs=0.3 * np.sqrt(rate))


def test_autoregression_in_any_units(documented):
    rng = np.random.default_rng(0)
    series = np.full(SIZE, 5.0)
    for t in range(1, SIZE):
        series[t] = 1.5 + 0.7 * series[t - 1] + rng.normal()
    for factor, shift in UNITS:
        y = spoiled(series, 20) * factor + shift
        params = l2.fit(documented["autoregression"], y[1:], y[:-1, None]).params
        assert params["slope"] == pytest.approx(0.7, abs=0.1)
        assert params["scale"] / factor == pytest.approx(1, abs=0.2)
        level = params["intercept"] / (1 - params["slope"])
        assert (level - shift) / factor == pytest.approx(5, abs=0.7)


def test_an_undeclared_kink_is_noticed():
    model = l2.Density(
        lambda p, y: -abs(y - p["loc"]) / p["scale"] - jnp.log(2 * p["scale"]),
        {"loc": REAL, "scale": POSITIVE},
        log_integral=lambda p, alpha: -alpha * jnp.log(2 * p["scale"]) - jnp.log1p(alpha),
    )
    y = spoiled(np.random.default_rng(0).laplace(3, 2, SIZE))

    def objective(scale, loc):
        return (1 / 1.5 - 3 * np.exp(-abs(y - loc) / scale / 2).mean()) / np.sqrt(2 * scale)

    profile = [optimize.minimize_scalar(objective, bounds=(1, 4), args=(loc,)).fun for loc in y]
    fit = l2.fit(model, y, criterion=l2.DPD(0.5))
    assert fit.objective == pytest.approx(min(profile), abs=1e-7)
    assert fit.stderr["loc"] == pytest.approx(2 * 1.125 / np.sqrt(0.9 * SIZE), rel=0.35)
    assert l2.fit(model, y).params == pytest.approx({"loc": 3, "scale": 2}, abs=0.5)


def test_an_end_of_the_support_that_moves():
    model = l2.Density(
        lambda p, y: -(y - p["low"]) / p["scale"] - jnp.log(p["scale"]),
        {"low": REAL, "scale": POSITIVE},
        support=lambda p: (p["low"], None),
        log_integral=lambda p, alpha: -alpha * jnp.log(p["scale"]) - jnp.log1p(alpha),
    )
    y = spoiled(3 + np.random.default_rng(0).exponential(2, SIZE))
    y[1] = -5

    def objective(scale, low):
        powers = np.exp(-(y[y >= low] - low) / scale / 2)
        return -powers.sum() * scale ** ((0.5 + 1 / SIZE) / 3 - 0.5)  # the default, at α = 0.5

    fits = {low: optimize.minimize_scalar(objective, bounds=(1, 9), args=(low,)) for low in y[1:]}
    low = min(fits, key=lambda low: fits[low].fun)
    for factor, shift in UNITS:
        fit = l2.fit(model, y * factor + shift)
        found = (fit.params["low"] - shift) / factor, fit.params["scale"] / factor
        assert found == pytest.approx((low, fits[low].x), rel=1e-4)
    assert np.isnan(fit.stderr["low"])


def test_numpyro_distribution_against_scipy():
    y = np.random.default_rng(0).gumbel(3e8, 2e7, SIZE)
    fit = l2.fit(l2.from_numpyro(dist.Gumbel), y, criterion=l2.MLE())
    assert list(fit.params.values()) == pytest.approx(stats.gumbel_r.fit(y), rel=1e-6)


@pytest.mark.parametrize(
    ("model", "params", "exact"),
    [
        (l2.from_numpyro(dist.Poisson), {"rate": 3.0}, stats.poisson(3)),
        (l2.from_numpyro(dist.Binomial, total_count=9), {"probs": 0.3}, stats.binom(9, 0.3)),
        (l2.from_numpyro(dist.Pareto), {"scale": 2.0, "alpha": 3.0}, stats.pareto(3, 0, 2)),
        (l2.from_numpyro(dist.HalfNormal), {"scale": 2.0}, stats.halfnorm(0, 2)),
        (l2.from_numpyro(dist.LogNormal), {"loc": 0.0, "scale": 2.0}, stats.lognorm(2)),
        (
            l2.from_numpyro(dist.Categorical, dimension=2),
            {"probs": np.array([0.7, 0.3])},
            stats.bernoulli(0.3),
        ),
    ],
)
def test_numpyro_names_and_supports(model, params, exact):
    y = np.array([-1.0, 0, 1, 2, 3, 12])
    assert model.discrete == hasattr(exact, "pmf")
    with jax.enable_x64(True):
        found = jax.jit(jax.vmap(model.log_density, (None, 0)))(params, y)
    np.testing.assert_allclose(found, exact.logpmf(y) if model.discrete else exact.logpdf(y))


def test_every_numpyro_class_is_a_model_or_is_refused_with_a_remedy():
    refused = {}
    for name in classes():
        try:
            model_of(name)
        except ValueError as refusal:
            refused[name] = str(refusal)
    assert {"Wishart", "FoldedDistribution", "Multinomial", "CirculantNormal"} <= refused.keys()
    assert "Delta" in refused
    assert refused.keys().isdisjoint({"Dirichlet", "Levy", "OrderedLogistic", "TruncatedNormal"})
    assert all(re.search(r"\. (Pass|Write|Use|Fit) ", text) for text in refused.values())


def test_numpyro_misuse():
    def model(y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)

    with pytest.raises(ValueError, match=r"numpyro model.*'mean'.*Pass a function"):
        l2.from_numpyro(model)
    with pytest.raises(TypeError, match="not an instance"):
        l2.from_numpyro(dist.Normal())
    with pytest.raises(l2.InputError, match=r"tell them apart. Pass n=... or concentration1="):
        l2.from_numpyro(dist.BetaNegativeBinomial, concentration0=4)
    with pytest.raises(l2.InputError, match="Pass high="):
        l2.from_numpyro(dist.DoublyTruncatedPowerLaw)
    with pytest.raises(ValueError, match="pass total_count="):
        l2.from_numpyro(
            dist.BinomialProbs, parameters={"total_count": constraints.integer_interval(1, 9)}
        )
