"""The quick routes to a Hessian, against JAX's own of the loss as the paper writes it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import l2ejax as l2
from benchmarks.data import separated
from l2ejax.criteria.evaluation import evaluate
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.inputs.rows import Layout, Rows
from l2ejax.models.space import Space


@pytest.mark.parametrize(("components", "normaliser"), [(5, 0.0), (5, 1 / 1.5), (2, 1 / 1.5)])
def test_a_mixture(components, normaliser):
    rng, alpha, space = (
        np.random.default_rng(0),
        0.5,
        Space(l2.Mixture(l2.Normal(), components), Layout()),
    )
    theta, grid = rng.normal(0, 0.5, space.size), np.linspace(-25, 25, 2001)
    y, weight = np.append(rng.normal(0, 2, 31), 30), rng.integers(0, 3, 32) * 1.0

    def losses(theta):
        params = space.constrain(theta)

        def f(y):
            return norm.pdf(y[:, None], params["loc"], params["scale"]) @ params["weights"]

        integral = jnp.trapezoid(f(grid) ** (1 + alpha), grid)
        data = -(1 + 1 / alpha) * (f(y) / integral**normaliser) ** alpha
        return data + integral * (normaliser == 0)

    with jax.enable_x64(True):
        arguments = (
            theta[None, None],
            Rows(y, {}, weight).take(None),
            Setting({}, alpha, 0.0, normaliser),
        )
        with np.errstate(all="ignore"):
            found = jax.tree.map(np.squeeze, evaluate(Objective(space), *arguments, 3))
        slopes = np.asarray(jax.jit(jax.jacfwd(losses))(theta))
        hessian = jax.jit(jax.hessian(lambda theta: weight @ losses(theta)))(theta)
    assert_allclose(found.gradient, weight @ slopes, atol=1e-6)
    assert_allclose(found.hessian, hessian, atol=1e-5)
    assert_allclose(found.meat, (slopes.T * weight) @ slopes, atol=1e-6)


def test_twelve_separated_components_are_all_found():
    arrays, truth = separated(2000, 12)
    fit = l2.fit(l2.Mixture(l2.Normal(), 12), arrays["y"])
    assert fit.converged
    assert_allclose(fit.params["loc"], truth, atol=0.35)
    assert_allclose(fit.stderr["loc"], np.sqrt(12 / 2000), rtol=0.35)
