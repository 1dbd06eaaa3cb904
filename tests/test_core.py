"""The traceable level."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import l2ejax as l2
from l2ejax import core
from l2ejax.execution.stalls import may_stall, unstalled
from tests.reference import CASES, data_of

LINE = l2.Regression(l2.Normal())


@pytest.fixture(autouse=True)
def strict_float64():
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        yield


@jax.jit
def everything(y, X, alpha):
    params, converged = core.solve(LINE, y, X, alpha=alpha)
    value = core.objective(LINE, params, y, X, alpha=alpha)
    return params, converged, value, core.covariance(LINE, params, y, X, alpha=alpha)


@pytest.mark.parametrize("name", ["stackloss-mle", "stackloss-a0.1", "stackloss-a0.5"])
def test_reference_cases_inside_jit(name):
    case = CASES[name]
    params, converged, value, covariance = everything(*data_of(case)[:2], float(case["alpha"]))
    assert converged
    for key, expected in case["params"].items():
        assert_allclose(params[key], expected, rtol=1e-5)
    assert_allclose(value, case["objective"], rtol=1e-7)
    errors = np.hstack(list(case["sandwich_se"].values()))
    assert_allclose(np.sqrt(np.diag(covariance)), errors, rtol=1e-4)


def test_gradients_of_a_batch_match_differences_of_fit():
    ys = np.random.default_rng(0).normal(3, 2, (3, 50))
    ys[:, 0] = 1e6

    def scale(y):
        solution = core.solve(l2.Normal(), y, alpha=0.5)
        return solution.params["scale"], solution.converged

    slopes, converged = jax.jit(jax.vmap(jax.grad(scale, has_aux=True)))(ys)
    assert converged.all()
    assert (slopes[:, 0] == 0).all()
    nudge = 1e-4 * np.random.default_rng(1).standard_normal(50)
    for y, slope in zip(ys, slopes, strict=True):
        up, down = (l2.fit(l2.Normal(), y + s * nudge, criterion=l2.DPD(0.5)) for s in (1, -1))
        assert_allclose(slope @ nudge, (up.params["scale"] - down.params["scale"]) / 2, rtol=1e-5)


def test_a_vmap_never_makes_a_batch_of_matrices_that_could_hang():
    def total(y):
        params = core.solve(l2.MultivariateNormal(), y, alpha=0.3).params
        errors = core.covariance(l2.MultivariateNormal(), params, y, alpha=0.3)
        return core.objective(l2.MultivariateNormal(), params, y, alpha=0.3) + errors.sum()

    nested = jax.vmap(jax.vmap(jax.grad(total)))
    assert not may_stall(jax.make_jaxpr(nested)(np.zeros((90, 90, 20, 2))))


def test_a_guarded_function_keeps_its_values_and_derivatives():
    def plain(matrix):
        return jax.numpy.linalg.slogdet(matrix)[1] ** 2

    matrices = 3 * np.eye(6) + np.random.default_rng(0).uniform(size=(1000, 6, 6))
    assert may_stall(jax.make_jaxpr(jax.vmap(plain))(matrices))
    for derivative in (jax.jacfwd, jax.hessian):
        batched = jax.jit(jax.vmap(derivative(unstalled(plain))))
        assert not may_stall(batched.trace(matrices).jaxpr)
        assert_allclose(batched(matrices)[7], derivative(plain)(matrices[7]), atol=1e-12)


def test_float32_is_refused():
    with jax.enable_x64(False), pytest.raises(TypeError, match="enable_x64"):
        core.solve(l2.Normal(), [1.0, 2.0], alpha=0.5)
