"""Nonlinear means need no start, and their functions have intervals that match R's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.random import default_rng as rng
from numpy.testing import assert_allclose
from numpyro.distributions.constraints import positive, real
from scipy import optimize, stats

import l2ejax as l2
from benchmarks.catalogue import CURVES, hill
from benchmarks.curves import ratios

HILL, PEAK, SATURATING = (CURVES[name] for name in ("Hill", "narrow peak", "Michaelis–Menten"))
MLE = {"criterion": l2.MLE()}
# The treated cells of Treloar (1974), as in R's Puromycin.
SUBSTRATE = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
VELOCITY = np.array([76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200])


def text(fit):
    return " ".join(str(fit.summary()).split())


@pytest.mark.parametrize(
    "name",
    [
        "Hill, with controls",
        "log-logistic, with controls",
        "logistic in log dose",
        "narrow peak",
        "decay, counts",
        "two exponentials, gamma",
        "damped wave",
    ],
)
def test_a_curve_is_found_in_any_units_among_gross_errors(name):
    found = [ratios(CURVES[name].in_units(*each), rng(7), 4, 0.1) for each in [(1, 1), (1e7, 1e-5)]]
    assert np.median(found) < 1.2
    assert np.max(found) < 3


@pytest.mark.parametrize("controls", [False, True])
def test_a_dilution_series_keeps_its_high_doses_and_its_controls(controls):
    dose = np.where((np.arange(30) < 3) & controls, 0.0, HILL.x)
    y = HILL.mean(HILL.truth) + 0.04 * rng(5 if controls else 1).normal(size=30)
    expected, covariance = optimize.curve_fit(lambda *a: hill(np, *a), dose, y, HILL.truth)
    assert l2.fit(HILL.model, y, dose).params["EC"] == pytest.approx(expected[2], rel=0.1)
    fit = l2.fit(HILL.model, y, dose, **MLE)
    assert_allclose([fit.params[name] for name in HILL.names], expected, atol=1e-4)
    observed = np.diag(fit.covariance("model"))[:4] * 30 / 26
    assert_allclose(observed, np.diag(covariance), rtol=0.2)
    assert np.isfinite(fit.predict([0, 1], interval="confidence")).all()


def test_the_likelihood_follows_a_long_curved_valley():
    x = np.linspace(7, 12, 60)
    y = -2500 * (46 + x) ** (-1 / 0.93) + 0.002 * rng(0).normal(size=60)
    model = l2.Regression(
        l2.Normal(),
        function=lambda p, x: p["a"] * (p["b"] + x[0]) ** (-1 / p["c"]),
        parameters=dict.fromkeys("abc", real),
    )
    peer = optimize.least_squares(
        lambda p: y - p[0] * (p[1] + x) ** (-1 / p[2]),
        [-2500, 46, 0.93],
        method="lm",
        max_nfev=9999,
    )
    assert np.sum(l2.fit(model, y, x, **MLE).residuals ** 2) <= 2 * peer.cost * (1 + 1e-6)


def test_a_broken_stick_whose_best_knot_is_at_a_row():
    stick = CURVES["broken stick"]
    y = stick.mean((10, 1.5, -0.3, stick.x[14])) + 0.1 * rng(0).normal(size=40)
    y[14] += 0.6
    fit = l2.fit(stick.model, y, stick.x, **MLE)
    assert fit.params["knot"] == pytest.approx(stick.x[14], abs=1e-4)
    assert 0 < fit.stderr["knot"] < 0.2


def test_rows_far_in_x_lose_if_the_others_contradict_them():
    x = rng(0).uniform(1, 10, (10, 50))
    y = 2 * x**0.8 + rng(1).normal(size=x.shape)
    x[:, :5] += 80
    fits = l2.fit_many(CURVES["power law"].model, y, x[..., None])
    assert_allclose(fits.params["power"], 0.8, atol=0.2)


def test_a_batch_of_curves_equals_its_single_fits():
    y = HILL.sample(rng(0), 3, 0.1)[0]
    y[1, 20:] = np.nan
    fits = l2.fit_many(HILL.model, y, np.tile(HILL.x[:, None], (3, 1, 1)), missing="drop")
    for member, own in enumerate(y):
        alone = l2.fit(HILL.model, own, HILL.x, missing="drop")
        assert fits.params["EC"][member] == pytest.approx(alone.params["EC"], rel=1e-6)


def test_a_row_with_no_derivative_at_the_best_curve_is_named():
    @jax.custom_jvp
    def product(slope, x):
        return slope * x

    @product.defjvp
    def _(values, changes):
        slope, x = values
        return product(slope, x), changes[0] * jnp.where((x == 3) & (slope > 0), jnp.nan, x)

    model = l2.Regression(
        l2.Normal(),
        function=lambda p, x: product(p["slope"] ** 3 - p["slope"], x[0]),
        parameters={"slope": real},
    )
    x = np.arange(1.0, 21)
    with pytest.raises(ValueError, match="finite at row 2, but its derivative"):
        l2.fit(model, 6 * x + rng(0).normal(size=20), x, start={"slope": 2})


def test_a_run_of_rows_that_a_curve_gives_up_is_reported():
    y = PEAK.sample(rng(0), 1, 0.05)[0][0]
    assert "gives up a run" not in text(l2.fit(PEAK.model, y, PEAK.x))
    y += 400 * (abs(PEAK.x - 820) < 2)
    assert "a run of 8 adjacent rows, where 'X[:, 0]' is from 818.1 to 821.6" in text(
        l2.fit(PEAK.model, y, PEAK.x)
    )


# Profiles. The expected values are from `confint` in R 4.


def test_a_profile_matches_that_of_nls():
    fit = l2.fit(SATURATING.model, VELOCITY, SUBSTRATE, **MLE)
    assert_allclose(fit.profile("V"), [197.3021, 229.2901], rtol=1e-4)
    assert_allclose(fit.profile("K"), [0.046925, 0.086160], rtol=2e-4)
    both = fit.profile(lambda p: [jnp.log(p["K"]), -9 * p["K"]])
    assert_allclose(both, [np.log(fit.profile("K")), -9 * fit.profile("K")[::-1]], rtol=1e-5)


def test_a_profile_matches_that_of_glm():
    counts, x = [18, 17, 15, 20, 10, 20, 25, 13, 12], [1, 2, 3] * 3
    fit = l2.fit(l2.Regression(l2.Poisson()), counts, x, **MLE)
    assert_allclose(fit.profile("coef"), [-0.359310, 0.035857], atol=2e-5)
    fit = l2.fit(l2.Regression(l2.Gamma()), VELOCITY, np.log(SUBSTRATE), **MLE)
    assert_allclose(fit.profile("coef"), [0.233866, 0.361977], atol=1e-4)


def test_a_return_level_has_the_profile_of_brute_force():
    y, reduced = stats.gumbel_r.rvs(30, 8, 40, random_state=0), -np.log(-np.log(0.99))
    least = stats.gumbel_r.nnlf(stats.gumbel_r.fit(y), y)
    fit = l2.fit(l2.Gumbel(), y, **MLE)
    for level in fit.profile(lambda p: p["loc"] + reduced * p["scale"], 0.9):
        found = optimize.minimize_scalar(
            lambda scale, at=level: stats.gumbel_r.nnlf((at - reduced * scale, scale), y),
            bounds=(2, 30),
        )
        assert 2 * (found.fun - least) == pytest.approx(stats.chi2.ppf(0.9, 1), rel=1e-4)


def test_an_end_that_the_data_do_not_bound_is_the_parameters_limit():
    """The biochemical oxygen demand of Marske (1967), which Bates and Watts use to show this."""
    model = l2.Regression(
        l2.Normal(),
        function=lambda p, x: p["top"] * (1 - jnp.exp(-p["rate"] * x[0])),
        parameters={"top": real, "rate": positive},
    )
    fit = l2.fit(model, [8.3, 10.3, 19, 16, 15.6, 19.8], [1, 2, 3, 4, 5, 7], **MLE)
    assert_allclose(fit.profile("top", 0.9), [15.06, 29.27], rtol=3e-3)
    assert fit.profile("top", 0.99)[1] == np.inf
    assert_allclose(fit.profile("rate", 0.99), [0, np.inf], atol=1e-9)


@pytest.mark.parametrize("criterion", [None, l2.DPD(0.3)])
@pytest.mark.parametrize("censored", [False, True])
def test_in_a_large_sample_a_robust_profile_is_walds_interval(criterion, censored):
    y = rng(0).standard_t(5, 3000) + 50 * (np.arange(3000) < 100)
    y = l2.Censored.left(np.maximum(y, -0.5), y < -0.5) if censored else y
    fit = l2.fit(l2.Normal(), y, criterion=criterion)
    assert_allclose(fit.profile("loc"), fit.conf_int()["loc"], atol=fit.stderr["loc"] / 10)


def test_a_profile_says_what_it_cannot_do(tmp_path):
    fit = l2.fit(l2.Normal(), VELOCITY)
    with pytest.raises(ValueError, match="must depend on the free parameters"):
        fit.profile(lambda p: 1.0)
    with pytest.raises(ValueError, match="needs a fit by the default"):
        l2.fit(l2.Normal(), VELOCITY, criterion=l2.Trimmed()).profile("loc")
    fit.save(tmp_path / "fit")
    with pytest.raises(ValueError, match="holds no rows"):
        l2.load(tmp_path / "fit").profile("loc")


def test_the_bootstrap_of_a_function_follows_its_replicates():
    found = l2.bootstrap(l2.fit(l2.Normal(), VELOCITY, **MLE), 199)
    scale, squared = found.replicates.params["scale"], found.delta(lambda p: p["scale"] ** 2)
    assert_allclose(squared.replicates, scale**2)
    assert squared.estimate == pytest.approx(np.var(VELOCITY))
    assert_allclose(squared.conf_int(0.9, "percentile"), np.sort(scale**2)[[9, 189]])
    assert_allclose(found.delta("loc").conf_int(), found.conf_int()["loc"])
    assert found.delta(lambda p: [p["loc"], p["scale"]]).conf_int().shape == (2, 2)
    with pytest.raises(ValueError, match="NaN in"):
        found.delta(lambda p: jnp.log(p["loc"] - 135)).conf_int()
