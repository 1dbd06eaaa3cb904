"""The von Mises family, and angles as parameters and as y."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import i0e
from numpyro.distributions import constraints
from scipy import integrate, stats

import l2ejax as l2

TURN = 2 * np.pi
Y = np.random.default_rng(0).vonmises(3.13, 6.0, 250)


def gap(first, second):
    return np.angle(np.exp(1j * (first - second)))


@pytest.mark.parametrize("concentration", [0.01, 3.0, 900.0, 1100.0, 1e8])
def test_von_mises_against_scipy(concentration):
    model, params = l2.VonMises(), {"loc": 3.0, "concentration": concentration}
    exact, width = stats.vonmises(concentration), min(concentration**-0.5, 1)
    with jax.enable_x64(True):
        log_f = jax.jit(model.log_density)(params, 3 + 2 * width - TURN)
        log_integral = jax.jit(model.log_integral)(params, 0.5)
        tail = jax.jit(model.tail_probability)(params, 3 + 2 * width - TURN)
    end = min(40 * width, np.pi)
    assert log_f == pytest.approx(exact.logpdf(2 * width), abs=1e-7)
    power = integrate.quad(lambda y: exact.pdf(y) ** 1.5, 0, end)[0]
    assert log_integral == pytest.approx(np.log(2 * power), abs=1e-7)
    assert tail == pytest.approx(2 * integrate.quad(exact.pdf, 2 * width, end)[0], rel=1e-6)


def test_a_fit_is_the_same_in_any_turn_and_its_intervals_wrap(tmp_path):
    concentration, loc, _ = stats.vonmises.fit(Y, fscale=1)
    for y in (Y, Y % TURN, Y % TURN - 3 * TURN):
        fit = l2.fit(l2.VonMises(), y, criterion=l2.MLE())
        assert fit.params == pytest.approx({"loc": loc, "concentration": concentration}, rel=1e-7)
    low, high = fit.conf_int()["loc"]
    assert -np.pi < high < -3 and 3 < low < np.pi
    assert gap(high, low) == pytest.approx(2 * 1.96 / np.sqrt(250 * 5.5), rel=0.15)
    np.testing.assert_allclose(fit.residuals, gap(Y, loc), atol=1e-7)
    fit.save(tmp_path / "angles.npz")
    assert list(l2.load(tmp_path / "angles.npz").conf_int()["loc"]) == [low, high]


def test_a_test_goes_the_short_way_round():
    fit = l2.fit(l2.VonMises(), Y, criterion=l2.MLE())
    loc, error = fit.params["loc"], fit.stderr["loc"]
    for null in (np.pi, -np.pi, 3 * np.pi, -3.0, 0.5):
        tests = [
            fit.wald_test("loc", null),
            fit.wald_test(f"2 * loc = {2 * null}"),
            fit.wald_test(lambda p: jnp.degrees(p["loc"]), np.degrees(null)),
        ]
        assert [t.statistic for t in tests] == pytest.approx([(gap(loc, null) / error) ** 2] * 3)
    expected = 2 * stats.t.sf(abs(gap(loc, np.pi)) / error, fit.errors.dof)
    assert fit.delta(f"loc + {np.pi}").pvalue == pytest.approx(expected)
    cosine = fit.wald_test(lambda p: jnp.cos(p["loc"]), 0.0)
    assert cosine.statistic == pytest.approx((error * np.tan(loc)) ** -2)


def test_a_bootstrap_across_the_cut():
    fit = l2.fit(l2.VonMises(), Y, criterion=l2.MLE())
    replicates = l2.bootstrap(fit, 1000)
    assert replicates.stderr["loc"] == pytest.approx(1 / np.sqrt(250 * 5.5), rel=0.25)
    np.testing.assert_allclose(replicates.conf_int()["loc"], fit.conf_int()["loc"], atol=0.03)


def test_a_regression_across_the_cut_resists_outliers():
    x = np.linspace(-2, 2, 250)
    y = (Y + 0.8 * x + np.pi * (np.arange(250) % 10 == 0) + np.pi) % TURN - np.pi
    fit = l2.fit(l2.Regression(l2.VonMises()), y, x)
    assert abs(gap(fit.params["intercept"], 3.13)) < 0.1 and abs(fit.params["intercept"]) <= np.pi
    assert fit.params["coef"][0] == pytest.approx(0.8, abs=0.08)
    assert fit.params["concentration"] == pytest.approx(6, rel=0.25)
    assert abs(fit.predict([[1.0]])[0] - (3.93 - TURN)) < 0.12


def test_the_integral_of_an_angle_splits_no_peak():
    def log_density(p, y):
        return p["k"] * (jnp.cos(y - p["m"]) - 1) - jnp.log(TURN * i0e(p["k"]))

    parameters = {"m": constraints.circular, "k": constraints.positive}
    model = l2.Density(log_density, parameters, constraints.circular)
    m, k = np.array([[0.0, np.pi, -3.14, 3.1], [1.0, 5.0, 1e4, 1e3]])
    with jax.enable_x64(True):
        found = jax.jit(jax.vmap(model.log_integral, (0, None)))({"m": m, "k": k}, 1.0)
    peak = stats.vonmises.logpdf
    np.testing.assert_allclose(found, 2 * peak(0, k) - peak(0, 2 * k), atol=1e-8)
