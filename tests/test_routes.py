"""The quick routes to a Hessian, against JAX's own of the loss as the paper writes it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import multivariate_normal, norm, poisson
from numpy.testing import assert_allclose
from numpyro.distributions import constraints

import l2ejax as l2
from benchmarks.data import separated
from l2ejax.compiling import run_once
from l2ejax.criteria.evaluation import evaluate, row_derivatives
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.designs.sparse import Sparse
from l2ejax.execution.place import working
from l2ejax.inputs.rows import PREDICTORS, Layout, Rows
from l2ejax.models.distributions import Distributions
from l2ejax.models.space import Space

ROWS = 24


def assert_derivatives(space, rows, setting, density, integral, *, traced=False, stretched=False):
    """`density` and `integral` give f and ∫f^(1+α) for every row, from the parameters."""
    theta = np.random.default_rng(1).normal(0, 0.4, space.size)
    alpha, normaliser, weight = setting.alpha, setting.normaliser, rows.weight

    def losses(theta):
        params = setting.fixed | space.constrain(theta)
        total = integral(params)
        data = -(1 + 1 / alpha) * (density(params) / total**normaliser) ** alpha
        return data + total * (normaliser == 0)

    def ours(theta, rows):
        objective = Objective(space, stretched=stretched)
        arguments = objective, theta[None, None], rows.take(None), setting
        return evaluate(*arguments, 3), evaluate(*arguments, 1), row_derivatives(*arguments, 2)

    with working():
        found = (run_once(ours) if traced else ours)(theta, rows)
        sums, first, each = jax.tree.map(np.squeeze, found)
        slope = jax.jacfwd(losses)
        values, slopes, curves = run_once(
            lambda at: (losses(at), slope(at), jax.jacfwd(slope)(at))
        )(theta)
    values, slopes, curves = map(np.asarray, (values, slopes, curves))
    assert_allclose(sums.value, weight @ (values + 1 / alpha), atol=1e-6)
    assert_allclose(first.gradient, weight @ slopes, atol=1e-6)
    assert_allclose(sums.gradient, weight @ slopes, atol=1e-6)
    assert_allclose(sums.hessian, np.tensordot(weight, curves, 1), atol=1e-5)
    assert_allclose(sums.meat, (slopes.T * weight) @ slopes, atol=1e-6)
    assert_allclose(each.slopes[weight > 0], slopes[weight > 0], atol=1e-6)
    assert_allclose(each.curves[weight > 0], curves[weight > 0], atol=1e-5)


def weighted(y, known):
    return Rows(y, known, np.append(np.random.default_rng(2).integers(0, 3, len(y) - 1), 1.0))


@pytest.mark.parametrize(
    ("components", "normaliser", "fixed"),
    [
        (5, 0.0, {}),
        (5, 1 / 1.5, {}),
        (2, 1 / 1.5, {"scale": np.array([1.0, 2.0])}),
        (3, 0.0, {"weights": np.array([0.2, 0.3, 0.5])}),
    ],
)
def test_a_mixture(components, normaliser, fixed):
    space = Space(l2.Mixture(l2.Normal(), components), Layout(), frozenset(fixed))
    y, grid = np.append(np.random.default_rng(0).normal(0, 2, ROWS), 30), np.linspace(-25, 25, 2001)

    def f(params, y=y):
        return norm.pdf(y[:, None], params["loc"], params["scale"]) @ params["weights"]

    def integral(params):
        return jnp.trapezoid(f(params, grid) ** 1.5, grid)

    assert_derivatives(space, weighted(y, {}), Setting(fixed, 0.5, 0.0, normaliser), f, integral)


@pytest.mark.parametrize(
    ("components", "count", "fixed", "traced"),
    [
        (3, ROWS, {}, False),
        (3, ROWS, {}, True),
        (2, 200, {}, False),
        (2, 200, {"scale": np.array([1.0, 0.5])}, False),
    ],
)
def test_a_mixture_of_regressions(components, count, fixed, traced):
    """Two components have their integral interpolated, given enough rows."""
    rng, grid = np.random.default_rng(0), np.linspace(-20, 20, 401)
    model = l2.Mixture(l2.Regression(l2.Normal()), components)
    space = Space(model, Layout(columns=2), frozenset(fixed))
    y, x = rng.normal(0, 2, count), rng.normal(size=(count, 2))

    def f(params, y=y):
        loc = params["intercept"] + x @ params["coef"].T
        return norm.pdf(y[..., None], loc, params["scale"]) @ params["weights"]

    def integral(params):
        return jnp.trapezoid(f(params, grid[:, None]) ** 1.5, grid, axis=0)

    rows, setting = weighted(y, {PREDICTORS: x}), Setting(fixed, 0.5, 0.0, 0.0)
    assert_derivatives(space, rows, setting, f, integral, traced=traced)


@pytest.mark.parametrize("partial", [False, True])
def test_lines_that_a_wild_x_puts_far_apart(partial):
    """Their integrals then add up, whatever the slopes. Cauchy's ∫f² is 1/(2π·scale)."""
    rng, model = np.random.default_rng(0), l2.Mixture(l2.Regression(l2.Cauchy()), 2)
    space = Space(l2.Partial(model) if partial else model, Layout(columns=1))
    rows = weighted(rng.normal(size=4), {PREDICTORS: np.array([[1e9], [-1e9], [1e20], [1e100]])})
    theta = rng.normal(0, 0.4, space.size)

    def loss(theta):
        params = space.constrain(theta)
        masses = params.get("mass", 1.0) * params["weights"]
        return (masses**2 / (2 * np.pi * params["scale"])).sum()

    with working():
        arguments = theta[None, None], rows.take(None), Setting({}, 1.0, 0.0, 0.0)
        each = row_derivatives(Objective(space), *arguments, 2)
        slope, curve = run_once(lambda at: (jax.grad(loss)(at), jax.hessian(loss)(at)))(theta)
    for row in np.flatnonzero(rows.weight):
        assert_allclose(each.slopes[0, 0, row], slope, atol=2e-4)
        assert_allclose(each.curves[0, 0, row], curve, atol=2e-4)


def gamma_of_log(t, params):
    """The density of log y less the predictor."""
    shape = params["shape"]
    return jnp.exp(shape * (jnp.log(shape) + t - jnp.exp(t)) - gammaln(shape))


def weibull_of_log(t, params):
    return params["shape"] * jnp.exp(params["shape"] * t - jnp.exp(params["shape"] * t))


@pytest.mark.parametrize(
    ("family", "of_log", "stretched"),
    [
        (l2.Gamma(), gamma_of_log, True),
        (l2.Weibull(), weibull_of_log, False),
        (l2.LogNormal(), lambda t, params: norm.pdf(t, 0, params["scale"]), False),
        (l2.Exponential(), lambda t, _: jnp.exp(t - jnp.exp(t)), False),
    ],
)
def test_two_regressions_of_a_positive_y(family, of_log, stretched):
    """Their integral is interpolated in the distance between them in log y."""
    rng, grid = np.random.default_rng(0), np.linspace(-40, 12, 521)
    space = Space(l2.Mixture(l2.Regression(family), 2), Layout(columns=2))
    t, x = rng.normal(size=60), rng.normal(size=(60, 2))

    def f(params, t=t):
        eta = params["intercept"] + x @ params["coef"].T
        density = of_log(t[..., None] - eta, params) @ params["weights"]
        return density if stretched else density * np.exp(-t)

    def integral(params):
        slope = 1 if stretched else np.exp(grid[:, None])
        return jnp.trapezoid(slope * (f(params, grid[:, None]) + 1e-99) ** 1.25, grid, axis=0)

    rows, setting = weighted(np.exp(t), {PREDICTORS: x}), Setting({}, 0.25, 0.0, 0.0)
    assert_derivatives(space, rows, setting, f, integral, stretched=stretched)


@pytest.mark.parametrize("traced", [False, True])
def test_a_mixture_whose_nodes_are_adaptive(traced):
    space, counts = Space(l2.Mixture(l2.Poisson(), 3), Layout()), np.arange(40.0)
    y = np.random.default_rng(0).poisson(2, ROWS) * 1.0

    def f(params, y=y):
        return poisson.pmf(y[:, None], params["rate"]) @ params["weights"]

    def integral(params):
        return (f(params, counts) ** 1.5).sum()

    setting = Setting({}, 0.5, 0.0, 0.0)
    assert_derivatives(space, weighted(y, {}), setting, f, integral, traced=traced)


def test_the_integral_of_narrow_lines_that_are_far_apart():
    family = l2.Density(
        lambda p, y: -((y - p["loc"]) ** 4), {"loc": constraints.real}, normalize=True
    )
    x = np.linspace(0, 4, 20)
    params = {"weights": [0.6, 0.4], "intercept": [-4, 1], "coef": [[-1], [2]], "offset": 0}
    params = {name: np.array([value], float) for name, value in params.items()}
    model = l2.Mixture(l2.Regression(family), 2)
    with working():
        at = Distributions.of(model, params, {PREDICTORS: x[None, :, None]}, 1)
        found = at.log_integral(np.array([0.5]))
    # The components do not overlap, and ∫exp(−s·y⁴) = 2Γ(5/4)/s^¼.
    own = (2 * math.gamma(1.25)) ** -0.5 / 1.5**0.25
    assert_allclose(found, np.log((0.6**1.5 + 0.4**1.5) * own), atol=1e-7)


def test_a_mixture_whose_components_lack_their_constant():
    family = l2.Density(
        lambda p, y: -(((y - p["loc"]) / p["scale"]) ** 2) / 2,
        {"loc": constraints.real, "scale": constraints.positive},
        normalize=True,
    )
    space, grid = Space(l2.Mixture(family, 2), Layout()), np.linspace(-20, 20, 2001)
    y = np.random.default_rng(0).normal(size=ROWS)

    def f(params, y=y):
        return norm.pdf(y[:, None], params["loc"], params["scale"]) @ params["weights"]

    def integral(params):
        return (f(params, grid) ** 1.5).sum() * (grid[1] - grid[0])

    assert_derivatives(space, weighted(y, {}), Setting({}, 0.5, 0.0, 0.0), f, integral)


@pytest.mark.parametrize("fixed", [{}, {"loc": np.arange(3.0) / 4}])
def test_a_multivariate_normal(fixed):
    space = Space(l2.MultivariateNormal(), Layout((3,)), frozenset(fixed))
    y = np.random.default_rng(0).normal(size=(ROWS, 3))

    def f(params):
        return multivariate_normal.pdf(y, params["loc"], params["cov"])

    def integral(params):
        return jnp.linalg.det(2 * np.pi * params["cov"]) ** -0.25 * 1.5**-1.5

    assert_derivatives(space, weighted(y, {}), Setting(fixed, 0.5, 0.0, 1 / 1.5), f, integral)


@pytest.mark.parametrize(
    ("alpha", "normaliser", "traced"), [(0.3, 1 / 1.3, False), (1.0, 0.0, False), (0.5, 0.0, True)]
)
def test_a_mixture_of_multivariate_normals(alpha, normaliser, traced):
    """The integral is quasi-random unless α is 1, and its derivatives are those of that sum."""
    model, y = (
        l2.Mixture(l2.MultivariateNormal(), 3),
        np.random.default_rng(0).normal(size=(ROWS, 2)),
    )

    def f(params):
        each = jax.vmap(multivariate_normal.pdf, (None, 0, 0))(y, params["loc"], params["cov"])
        return params["weights"] @ each

    def integral(params):
        return jnp.exp(model.log_integral(params, jnp.asarray(alpha)))

    space, setting = Space(model, Layout((2,))), Setting({}, alpha, 0.0, normaliser)
    assert_derivatives(space, weighted(y, {}), setting, f, integral, traced=traced)


@pytest.mark.parametrize(
    ("family", "columns"), [(l2.Normal(), 0), (l2.Gamma(), 0), (l2.Regression(l2.Normal()), 1)]
)
def test_another_number_of_components_compiles_nothing(family, columns, compilations):
    rng = np.random.default_rng(0)

    def summarised(components, rows, columns, **options):
        x = rng.normal(size=(rows, columns))
        y = 10 * rng.integers(1, components + 1, rows) + x.sum(1) + rng.normal(size=rows)
        model = l2.Mixture(family, components)
        return str(l2.fit(model, y, x if columns else None, **options).summary())

    summarised(2, 80, columns)
    compilations.clear()
    summarised(3, 120, 2 * columns, criterion=l2.DPD(0.5))
    summarised(4, 300, columns, criterion=l2.MLE())
    summarised(3, 200, columns, criterion=l2.Trimmed(0.9))
    assert not compilations


def test_twelve_separated_components_are_all_found():
    arrays, truth = separated(2000, 12)
    fit = l2.fit(l2.Mixture(l2.Normal(), 12), arrays["y"])
    assert fit.converged
    assert_allclose(fit.params["loc"], truth, atol=0.35)
    assert_allclose(fit.stderr["loc"], np.sqrt(12 / 2000), rtol=0.35)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("fixed", [{}, {"b": np.array([0.3, -0.2])}])
def test_a_nonlinear_mean_beside_a_linear_scale(traced, fixed):
    def curve(p, x):
        return p["top"] * jnp.tanh(x @ p["b"]) + p["coef"]

    declared = {"top": constraints.positive, "b": (constraints.real, 2), "coef": constraints.real}
    model = l2.Regression(l2.Normal(), function=curve, parameters=declared, scale_columns=[1])
    rng = np.random.default_rng(0)
    y, x = rng.normal(size=ROWS), rng.normal(size=(ROWS, 2))

    def scale(params):
        return jnp.exp(params["scale_intercept"] + x[:, 1:] @ params["scale_coef"])

    def f(params):
        return norm.pdf(y, curve(params, x), scale(params))

    def integral(params):
        return (2 * np.pi * scale(params) ** 2) ** -0.25 / 1.5**0.5

    space, rows = Space(model, Layout(columns=2), frozenset(fixed)), weighted(y, {PREDICTORS: x})
    assert_derivatives(space, rows, Setting(fixed, 0.5, 0.0, 1 / 1.5), f, integral, traced=traced)


def test_a_negative_binomials_sum_from_the_row_kernel():
    rng, counts = np.random.default_rng(0), np.arange(600.0)[:, None]
    y, x = rng.poisson(3, ROWS) * 1.0, 2 * rng.normal(size=(ROWS, 1))

    def f(params, y=y, power=1):
        size, mean = 1 / params["dispersion"], jnp.exp(params["intercept"] + x @ params["coef"])
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return jnp.exp(power * (ways - size * jnp.log1p(mean / size) - y * jnp.log1p(size / mean)))

    def integral(params):
        return f(params, counts, 1.5).sum(0)

    space = Space(l2.Regression(l2.NegativeBinomial()), Layout(columns=1))
    rows = weighted(y, {PREDICTORS: x})
    assert_derivatives(space, rows, Setting({}, 0.5, 0.0, 0.0), f, integral)


@pytest.mark.parametrize("traced", [False, True])
def test_a_sparse_x_gives_the_products_of_the_dense_one(traced):
    rng = np.random.default_rng(0)
    x = 1.0 * (rng.integers(41, size=(2, 90, 1)) == np.arange(40))
    x[..., 7] = rng.normal(size=(2, 90))
    weight, coef = rng.normal(size=(2, 3, 90)), rng.normal(size=(2, 3, 40))

    def products(x):
        return coef @ x.mT, weight @ x, x.cross_products(weight), x.dense()

    with working():
        found = (jax.jit(products) if traced else products)(Sparse.of(x))
    gram = np.einsum("msn,mna,mnb->msab", weight, x, x).reshape(2, 3, -1)
    for ours, dense in zip(found, (coef @ x.mT, weight @ x, gram, x), strict=True):
        assert_allclose(ours, dense, atol=1e-12)


def test_a_factor_of_many_levels_has_its_group_means():
    rng, level = np.random.default_rng(0), np.arange(400) % 40
    y, dummies = rng.normal(level / 10), level[:, None] == np.arange(40)
    fit = l2.fit(l2.Regression(l2.Normal(), intercept=False), y, dummies, criterion=l2.MLE())
    assert_allclose(fit.params["coef"], np.bincount(level, y) / 10, atol=1e-9)
