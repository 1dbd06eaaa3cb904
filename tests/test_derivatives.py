"""Functions for which JAX lacks a derivative, or a mode of taking it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy.special import betainc, gammainc
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import optimize, special

import l2ejax as l2
from l2ejax.models.declared.derivatives import Differentiable
from l2ejax.models.declared.rewriting import with_shared_powers


@jax.custom_vjp
def reverse_only(a, b):
    return jnp.sin(a - b)


reverse_only.defvjp(
    lambda a, b: (jnp.sin(a - b), jnp.cos(a - b)), lambda slope, g: (g * slope, -g * slope)
)


def forward_only(a, b):
    """√(ab), by a loop whose length depends on its arguments."""
    return jax.lax.while_loop(
        lambda root: abs(root**2 - a * b) > 1e-14, lambda root: (root + a * b / root) / 2, a * b + 1
    )


@pytest.mark.parametrize(
    ("function", "exact", "shift"),
    [
        (gammainc, special.gammainc, 0),
        (lambda a, b: betainc(a, 2.0, b / 4), lambda a, b: special.betainc(a, 2, b / 4), 0),
        (reverse_only, lambda a, b: np.sin(a - b), 1e6),
        (forward_only, lambda a, b: np.sqrt(a * b), 0),
    ],
)
def test_second_derivatives_in_both_modes(function, exact, shift):
    mended, point = Differentiable(function), np.array([2.5, 1.5])
    steps = 1e-3 * np.eye(2)

    def slopes(of):
        return lambda at: np.array([of(at + step) - of(at - step) for step in steps]) / 2e-3

    expected = slopes(slopes(lambda at: exact(*at)))(point)
    with jax.enable_x64(True):
        for first in (jax.jacfwd, jax.grad):
            hessian = jax.jit(jax.jacfwd(first(lambda at: mended(*at))))(point + shift)
            np.testing.assert_allclose(hessian, expected, atol=1e-5)


def test_a_mended_function_sees_its_dict_in_order():
    mended = Differentiable(lambda p: reverse_only(*p.values()))
    assert mended({"b": 2.0, "a": 0.5}) == pytest.approx(np.sin(1.5))


def concentration(p, x):
    def flow(u, t):
        return jnp.array([-p["ka"] * u[0], p["ka"] * u[0] - p["ke"] * u[1]])

    return odeint(flow, jnp.array([100.0, 0]), jnp.array([0, x[0]]))[1, 1] / p["volume"]


def solved(t, ka, ke, volume):
    return 100 * ka / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t)) / volume


def test_a_solver_gives_up_at_absurd_parameters():
    with jax.enable_x64(True):
        curve = jax.jit(Differentiable(concentration))
        sane, absurd = (curve({"ka": k, "ke": 0.2, "volume": 8.0}, np.ones(1)) for k in (1.0, 1e15))
    assert sane == pytest.approx(solved(1, 1, 0.2, 8), rel=1e-6)
    assert np.isnan(absurd)


def test_a_curve_from_an_adaptive_solver_has_errors():
    t = np.tile([0.5, 1, 2, 3, 4, 6, 8, 12], 4)
    y = solved(t, 1.2, 0.15, 10) + np.random.default_rng(5).normal(0, 0.3, len(t))
    start = {"ka": 1.0, "ke": 0.2, "volume": 8.0}
    parameters = dict.fromkeys(start, constraints.positive)
    model = l2.Regression(l2.Normal(), function=concentration, parameters=parameters)
    fit = l2.fit(model, y, t, criterion=l2.MLE(), start=start | {"scale": 1.0}, restarts=0)
    expected, covariance = optimize.curve_fit(solved, t, y, list(start.values()))
    assert [fit.params[name] for name in start] == pytest.approx(expected, rel=1e-5)
    errors = [fit.stderr[name] for name in start]
    assert errors == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.35)


@pytest.mark.parametrize(
    ("x", "y"), [(2.5, 0.7), (1e-30, -1.5), (0.0, 1.0), (0.0, 2.0), (0.0, 3.5), (-1.5, 3.0)]
)
def test_a_shared_power_has_the_derivatives_of_calculus(x, y):
    with jax.enable_x64(True):
        power = with_shared_powers(lambda x, y: x**y, x, y)
        slope, bend = jax.jacfwd(power), jax.jacfwd(jax.jacfwd(power))
        assert_allclose([power(x, y), slope(x, y)], [x**y, y * x ** (y - 1)], rtol=1e-13)
        if x or y > 1:
            assert_allclose(bend(x, y), y * (y - 1) * x ** (y - 2), rtol=1e-13)
        if x > 0:
            mixed = x ** (y - 1) * (1 + y * np.log(x))
            assert_allclose(jax.jacfwd(slope, 1)(x, y), mixed, rtol=1e-13)
            assert_allclose(jax.hessian(power, 1)(x, y), x**y * np.log(x) ** 2, rtol=1e-13)


def test_operations_that_differ_in_a_last_digit_are_not_merged():
    def gap(x):
        return x * np.array(1 + 1e-12) - x * np.array(1.0) + x[::-1] - x[:]

    with jax.enable_x64(True):
        x = np.array([1e12, 1e12 + 4])
        assert_allclose(with_shared_powers(gap, x)(x), gap(x), rtol=1e-3)
