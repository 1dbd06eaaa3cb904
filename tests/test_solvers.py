"""Models with too many parameters for Newton's method, and the user's own optimiser."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy.optimize import linprog

import l2ejax as l2
from l2ejax.search import answers as solutions
from l2ejax.search import passes
from l2ejax.solvers import bfgs, newton
from l2ejax.solvers.loop import descended
from l2ejax.solvers.status import Status
from tests.passes import assert_same_fit, chunked, regression

LINE = l2.Regression(l2.Normal())


def network(params, x):
    first, second = params["layers"]
    return jnp.tanh(x @ first["w"] + first["b"]) @ second["w"] + second["b"]


REAL = constraints.real
LAYERS = [{"w": (REAL, (1, 8)), "b": (REAL, 8)}, {"w": (REAL, 8), "b": REAL}]
NETWORK = l2.Regression(l2.Normal(), function=network, parameters={"layers": LAYERS})


ADAM = optax.adam(1e-2)


def wave():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 1000)
    y = np.sin(2 * x) + rng.normal(0, 0.1, 1000)
    y[:200] = rng.normal(5, 1, 200)
    return y, x


@pytest.mark.parametrize("solver", ["lbfgs", ADAM])
def test_a_network_ignores_corrupt_targets_in_any_units(solver):
    y, x = wave()
    fit = l2.fit(NETWORK, y, x, solver=solver)
    grid = np.linspace(-2, 2, 50)
    assert np.sqrt(np.mean((fit.predict(grid) - np.sin(2 * grid)) ** 2)) < 0.05
    assert fit.outliers()[:200].mean() > 0.99
    assert fit.params["layers"][0]["w"].shape == (1, 8)
    assert np.isnan(fit.stderr["scale"])
    assert "none, as the Hessian is not positive definite" in fit.summary()
    assert fit.converged
    for unit, origin in (1e4, 3e5), (1e-3, 0):
        other = l2.fit(NETWORK, unit * y + origin, x, solver=solver)
        gap = (other.predict(x[200:]) - origin) / unit - fit.predict(x[200:])  # the sound rows
        assert np.sqrt(np.mean(gap**2)) < (1e-8 if solver is ADAM else 0.03)  # L-BFGS is chaotic


def test_an_unfinished_network_says_so():
    assert l2.fit(NETWORK, *wave(), solver=l2.Minibatch(ADAM, steps=100)).status == "stopped"


@pytest.mark.parametrize("optimizer", [optax.polyak_sgd(), optax.lbfgs()])
def test_optimisers_that_read_the_loss_descend(optimizer):
    y, x = wave()
    fit = l2.fit(NETWORK, y, x, solver=l2.Minibatch(optimizer, steps=1000))
    assert np.std(fit.predict(x) - np.sin(2 * x)) < 0.2  # a straight line leaves 0.6


def test_an_optimiser_that_needs_more_is_refused_with_its_reason():
    with pytest.raises(TypeError, match=r"cannot be the `solver`.*obj_fn"):
        l2.fit(NETWORK, *wave(), solver=optax.contrib.sophia(1e-2))


def test_l_bfgs_takes_over_past_150_parameters():
    y = np.random.default_rng(0).standard_normal((250, 16))
    y[:25] += 10
    fit = l2.fit(l2.MultivariateNormal(), y)
    assert fit.problem.limited
    assert fit.converged
    assert fit.outliers()[:25].all()
    assert_allclose(fit.params["loc"], np.average(y, 0, fit.weights), atol=1e-8)
    alpha = fit.criterion.alpha
    variance = (1 + alpha**2 / (1 + 2 * alpha)) ** (16 / 2 + 1) / 225  # asymptotic, on clean rows
    assert_allclose(fit.stderr["loc"].mean(), np.sqrt(variance), rtol=0.25)


@pytest.mark.parametrize("solver", ["lbfgs", l2.Minibatch(optax.sgd(0.05), 64, 300)])
def test_newton_finishes_where_it_can(solver):
    y, X = regression(100_003)
    assert_same_fit(l2.fit(LINE, chunked(9999, y, X), solver=solver), l2.fit(LINE, y, X))


def test_past_the_hessian_limit_there_is_a_minimum_but_no_errors(monkeypatch):
    for module in (passes, solutions):
        monkeypatch.setattr(module, "HESSIAN_LIMIT", 3)
    y, X = regression(100_003)
    fit = l2.fit(LINE, y, X, solver="lbfgs")
    assert fit.converged
    assert_allclose(fit.params["coef"], l2.fit(LINE, y, X).params["coef"], atol=1e-6)
    assert np.isnan(fit.stderr["coef"]).all()
    assert "formed up to 3 parameters" in fit.summary()

    start = {"coef": [0.9, 0.9, 0.9]}
    short = l2.fit(LINE, y, X, start=start, solver=l2.Minibatch(optax.sgd(1e-4), 64, 10))
    assert (short.status, short.converged) == ("stopped", False)


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(ValueError, match="limit is 100,000"):
        l2.fit(l2.MultivariateNormal(), np.zeros((3, 1000)))
    with pytest.raises(ValueError, match="`restarts` must be between"):
        l2.fit(l2.MultivariateNormal(), np.zeros((3, 400)), restarts=10_000)
    with pytest.raises(TypeError, match="optax optimiser"):
        l2.fit(l2.Normal(), [1, 2, 4], solver="adam")
    with pytest.raises(ValueError, match="solver of its own"):
        l2.fit(l2.Normal(), [1, 2, 4], solver="lbfgs", criterion=l2.Trimmed())


def correlated(rng, rows, columns):
    mixing = rng.normal(size=(columns, columns)) * np.logspace(0, -2, columns)[:, None]
    return rng.normal(size=(rows, columns)) @ mixing


@pytest.mark.parametrize("model", [LINE, l2.MultivariateNormal(), l2.Regression(l2.Poisson())])
def test_correlated_columns_cost_l_bfgs_few_steps(model, monkeypatch):
    """Their condition number is over 1e6, at which plain L-BFGS needs thousands."""
    rng, steps, step = np.random.default_rng(0), [], bfgs.step
    monkeypatch.setattr(bfgs, "step", lambda *given: steps.append(1) or step(*given))
    X = correlated(rng, 600, 12)
    data = (X,) if model.multivariate else (rng.poisson(np.exp(3 + X[:, 0] / 9)), X)
    found, expected = l2.fit(model, *data, solver="lbfgs"), l2.fit(model, *data)
    assert 0 < len(steps) < 300
    for name, value in expected.params.items():
        assert (abs(found.params[name] - value) < 1e-4 * expected.stderr[name]).all()


@pytest.mark.parametrize("rows", [300, 100_003])
@pytest.mark.parametrize("seed", [3, 7])
def test_a_kink_that_many_rows_share_does_not_halt_the_scale(rows, seed):
    y = np.random.default_rng(seed).laplace(5, 2, rows).round()
    fit = l2.fit(l2.Laplace(), y, criterion=l2.MLE())
    assert fit.params["loc"] == pytest.approx(np.median(y))
    assert fit.params["scale"] == pytest.approx(np.abs(y - np.median(y)).mean(), rel=1e-6)


def test_bfgs_slides_along_a_kink_on_which_it_starts():
    """The minimum of 5|a| + a + (b − 3)² is at (0, 3), and the first direction only goes uphill."""

    def evaluation(state):
        a, b = state.trial
        gradient = np.array([5 * np.sign(a) + 1, 2 * (b - 3)])
        return newton.Evaluation(5 * abs(a) + a + (b - 3) ** 2, np.float64(1), gradient, None)

    with np.errstate(all="ignore"):
        end = descended(bfgs.step, evaluation, bfgs.init(np.array([0.0, 2.9])), 500)
    assert end.status == Status.CONVERGED
    assert_allclose(end.point, [0, 3], atol=1e-6)


@pytest.mark.parametrize("columns", [10, 30])
def test_a_laplace_regression_on_many_columns_is_the_linear_programmes(columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, columns))
    y, A = rng.laplace(X.sum(1)), np.c_[np.ones(400), X]
    least = -linprog(-y, A_eq=A.T, b_eq=np.zeros(1 + columns), bounds=(-1, 1)).fun / 400
    fit = l2.fit(l2.Regression(l2.Laplace()), y, X, criterion=l2.MLE())
    assert_allclose([abs(fit.residuals).mean(), fit.params["scale"]], least, rtol=1e-5)


def test_a_trimmed_laplace_regression_on_ten_columns_has_a_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 10))
    y = rng.laplace(X.sum(1)) + 30 * (rng.random(1000) < 0.05)
    fit = l2.fit(l2.Regression(l2.Laplace()), y, X, criterion=l2.Trimmed())
    assert_allclose([*fit.params["coef"], fit.params["scale"]], 1, atol=0.15)
