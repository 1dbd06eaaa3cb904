"""The maps to and from θ, and the quick weighted fits, in NumPy and traced."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import biject_to, constraints
from scipy import optimize, special, stats

import l2ejax as l2
from l2ejax.execution.place import working
from l2ejax.inputs.rows import PREDICTORS, Layout
from l2ejax.models.bijections import Bijection
from l2ejax.models.quick_fits import has_quick_fit, quick_fit
from l2ejax.models.space import Origin, Space

LINE = l2.Regression(l2.Normal())


@pytest.fixture(autouse=True)
def _as_in_a_fit():
    with working(), np.errstate(all="ignore"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_same(found, expected, **tolerance):
    jax.tree.map(lambda a, b: assert_allclose(a, b, **tolerance), found, expected)


def defaults(model, layout, axes=0):
    declared = model.declare(layout).items()
    return {k: np.full((1,) * axes, e.default) for k, e in declared if e.default is not None}


def fitted(model, y, weight, x=None, last=None):
    """The quick fit of a single member."""
    known = defaults(model, Layout(y.shape[1:], None if x is None else x.shape[1]), 3)
    known |= {} if x is None else {PREDICTORS: x[None, None]}
    last = last and {name: value[None] for name, value in last.items()}
    found = quick_fit(model, y[None, None], weight[None], known, last)
    return {name: value[0] for name, value in found.items()}


# θ


@pytest.mark.parametrize(
    "constraint",
    [
        constraints.real_vector,
        constraints.positive,
        constraints.greater_than(2.0),
        constraints.less_than(np.arange(3.0)),
        constraints.unit_interval,
        constraints.independent(constraints.interval(-1.0, 3.0), 1),
        constraints.simplex,
        constraints.positive_definite,
    ],
    ids=str,
)
def test_the_usual_bijections_are_numpyros_and_compile_nothing(constraint, rng, compilations):
    x = np.vstack([rng.normal(size=(4, 3)), [1000, -1000, 0], [-1000, 0, -1000]])
    bijection = Bijection(constraint)
    found = bijection.forward(x)
    assert_allclose(bijection.inverse(found[:4]), x[:4], atol=1e-12)
    assert not compilations
    found[abs(found) < np.finfo(float).tiny] = 0  # as XLA does
    assert_allclose(found, jax.jit(lambda x: biject_to(constraint)(x))(x), rtol=1e-13)


def test_another_bijection_compiles_once(rng, compilations):
    for shape in (3,), (2, 5, 3):
        x = rng.normal(size=shape)
        steps = np.concatenate([x[..., :1], np.exp(x[..., 1:])], -1)
        assert_allclose(Bijection(constraints.ordered_vector).forward(x), steps.cumsum(-1))
    assert len(compilations) == 1


def test_natural_values_of_a_mixture_of_lines(rng, compilations):
    space = Space(l2.Mixture(LINE, 3), Layout((), 2))
    theta, fixed = rng.normal(size=(2, 4, space.size)), {"offset": np.zeros(())}
    origin = Origin(rng.normal(size=(2, 1)), rng.normal(size=(2, 1, 2)))
    found = space.unflatten(space.natural(theta, fixed, origin))
    coef = theta[1, 2, 5:11].reshape(3, 2)
    intercept = theta[1, 2, 2:5] + origin.y[1, 0] - coef @ origin.x[1, 0]
    assert_allclose(found["intercept"][1, 2], np.sort(intercept))
    assert_allclose(found["coef"][1, 2], coef[np.argsort(intercept)])

    moved = space.placed(theta, {"intercept": np.arange(3.0)}, fixed, origin)
    found = space.unflatten(space.natural(moved, fixed, origin))
    assert_allclose(found["intercept"] - np.arange(3), 0, atol=1e-12)
    assert_allclose(moved[..., 5:], theta[..., 5:])
    space.natural_jacobian(theta, fixed, origin)
    assert not compilations


def _plane(params, y, x):
    mean = params["level"] + x @ jnp.exp(params["slopes"])
    return jax.scipy.stats.norm.logpdf(y, mean, params["scale"])


PLANE = l2.Density(
    _plane,
    {
        "level": constraints.real,
        "slopes": (constraints.real, (2,)),
        "scale": constraints.softplus_positive,
    },
)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (l2.Regression(l2.VonMises(), scale_columns=[1]), Layout((), 2)),
        (l2.Regression(l2.MultivariateNormal()), Layout((3,), 2)),
        (l2.Partial(l2.Mixture(l2.MultivariateNormal(), 2)), Layout((2,))),
        (l2.ZeroInflated(l2.Mixture(l2.Binomial(), 3)), Layout()),
        (l2.Mixture(PLANE, 2), Layout((), 2)),
    ],
    ids=str,
)
def test_the_jacobian_in_numpy_is_that_of_autodiff(model, layout, rng):
    space, fixed = Space(model, layout), defaults(model, layout)
    origin = Origin(rng.normal(size=(2, *layout.event)), rng.normal(size=(2, layout.columns or 0)))

    def both(*at):
        return space.natural(*at), space.natural_jacobian(*at)

    at = rng.normal(size=(2, space.size)), fixed, origin
    assert_same(both(*at), jax.jit(both)(*at), rtol=1e-12, atol=1e-14)


# Quick fits


@pytest.mark.parametrize(
    ("family", "reference", "fixed"),
    [
        (l2.Normal(), stats.norm, {}),
        (l2.Laplace(), stats.laplace, {}),
        (l2.Exponential(), stats.expon, {"floc": 0}),
        (l2.Gamma(), stats.gamma, {"floc": 0}),
    ],
)
def test_a_closed_fit_is_scipys_for_the_repeated_rows(family, reference, fixed, rng):
    y, weight = rng.gamma(3, size=40), rng.integers(3, size=(3, 40))
    found = fitted(family, y, weight.astype(float))
    for start, counts in enumerate(weight):
        expected = [each for each in reference.fit(np.repeat(y, counts), **fixed) if each != 0]
        assert_allclose([found[name][start] for name in family.parameters], expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("starts", "rows", "columns", "share"),
    [(2, 50, 3, 0.8), (20, 50, 3, 0.8), (20, 300, 30, 0.8), (300, 1024, 3, 0.05)],
)
def test_a_normal_regression_is_least_squares(starts, rows, columns, share, rng):
    x, y = rng.normal(size=(rows, columns)), rng.normal(size=rows)
    weight = rng.random((starts, rows)) * (rng.random((starts, rows)) < share)
    units = np.logspace(-20, 20, columns)
    found = fitted(LINE, y, weight, x * units)
    for start in 0, -1:
        root = np.sqrt(weight[start])
        beta, squares, *_ = np.linalg.lstsq(np.c_[root, root[:, None] * x], root * y)
        assert_allclose(np.r_[found["intercept"][start], found["coef"][start] * units], beta)
        assert_allclose(found["scale"][start] ** 2, squares / weight[start].sum())


def test_a_start_that_fails_spares_the_others(rng):
    x, y, weight = rng.normal(size=(30, 2)), rng.normal(size=30), np.zeros((10, 30))
    x[0], weight[0, 1:], weight[1], weight[2, 5], weight[3] = 1e200, 1, 1e100, 1, np.nan
    expected = np.linalg.lstsq(np.c_[np.ones(29), x[1:]], y[1:])[0]
    assert_allclose(fitted(LINE, y, weight, x)["coef"][0], expected[1:])
    matrices = np.array([np.eye(2), -np.eye(2)])
    theta = Bijection(constraints.positive_definite).inverse(matrices)
    assert_allclose(theta, [[0] * 3, [np.nan] * 3])


@pytest.mark.parametrize(
    ("link", "inverse"),
    [("logit", special.expit), ("probit", special.ndtr), ("cloglog", stats.gumbel_l.cdf)],
)
def test_refits_reach_the_maximum_likelihood(link, inverse, rng):
    x = rng.normal(size=(200, 1))
    y, found = 1.0 * (rng.random(200) < inverse(x[:, 0] / 2)), None
    for _ in range(8):
        found = fitted(l2.Regression(l2.Binomial(), link), y, np.ones((1, 200)), x, found)
    best = optimize.minimize(
        lambda beta: -stats.bernoulli.logpmf(y, inverse(beta[0] + beta[1] * x[:, 0])).sum(), [0, 0]
    )
    assert_allclose(np.r_[found["intercept"], found["coef"][0]], best.x, atol=1e-5)


def test_a_mixture_finds_separate_clusters_with_one_kernel_for_any_number(rng, compilations):
    for count in 2, 3, 7:
        y = 100 * np.arange(count)[:, None] + rng.normal(size=(count, 30))
        weight = 1.0 * (rng.random((20, y.size)) < 0.9)
        found = fitted(l2.Mixture(l2.Normal(), count), y.ravel(), weight)
        best = found["scale"].max(1).argmin()
        expected = np.average(y, 1, weight[best].reshape(y.shape))
        assert_allclose(np.sort(found["loc"][best]), expected, atol=1e-9)
    assert len(compilations) <= 1


_FAMILIES = [
    l2.Normal(),
    l2.Cauchy(),
    l2.StudentT(),
    l2.Laplace(),
    l2.Logistic(),
    l2.Gumbel(),
    l2.ExponentialPower(),
    l2.VonMises(),
    l2.Gamma(),
    l2.Weibull(),
    l2.LogNormal(),
    l2.Exponential(),
    l2.Beta(),
    l2.Poisson(),
    l2.NegativeBinomial(),
    l2.Geometric(),
    l2.LogSeries(),
    l2.Binomial(),
    l2.MultivariateNormal(),
    l2.MultivariateStudentT(),
    l2.ZeroInflated(l2.Poisson()),
    l2.Truncated(l2.Normal(), low=0),
]


def _two_members(model, columns, rng):
    layout = Layout((2,) * model.multivariate, columns)
    y = rng.beta(2, 3, (2, 1, 60, *layout.event))
    known = defaults(model, layout, 3)
    known |= {PREDICTORS: rng.normal(size=(2, 1, 60, columns))} if columns else {}
    return np.floor(4 * y) if model.discrete else y, 1.0 * rng.integers(3, size=(2, 3, 60)), known


@pytest.mark.parametrize("family", _FAMILIES, ids=repr)
def test_a_family_and_its_regression_compile_nothing_and_trace_alike(family, rng, compilations):
    models = family, l2.Regression(family)
    rows = _two_members(models[0], None, rng), _two_members(models[1], 2, rng)

    def fits(rows):
        return [quick_fit(model, *own) for model, own in zip(models, rows, strict=True)]

    assert all(map(has_quick_fit, models))
    found = fits(rows)
    assert not compilations
    assert_same(found, jax.jit(fits)(rows), rtol=1e-8, equal_nan=False)


@pytest.mark.parametrize(
    ("model", "columns"),
    [(l2.Partial(l2.Mixture(LINE, 2)), 1), (l2.Mixture(l2.Poisson(), 2), None)],
    ids=repr,
)
def test_a_mixture_traces_alike(model, columns, rng):
    rows = _two_members(model, columns, rng)
    traced = jax.jit(quick_fit, static_argnums=0)(model, *rows)
    assert_same(quick_fit(model, *rows), traced, rtol=1e-8, equal_nan=False)


# A user's own start


@dataclass(frozen=True)
class Wider(l2.Normal):
    def start(self, y, weight, known):
        assert y.ndim == 1
        assert all(len(each) == len(y) for each in (weight, *known.values()))
        found = super().start(y, weight, known)
        return found | {"scale": jnp.multiply(2, found["scale"])}


@dataclass(frozen=True)
class Startless(l2.Normal):
    def start(self, y, weight, known):
        return None


@dataclass(frozen=True)
class Bare(l2.Family):
    parameters: ClassVar = {"rate": constraints.positive}

    def log_density(self, params, y):
        return jnp.log(params["rate"]) - params["rate"] * y


def test_a_users_start_compiles_once_for_any_rows(rng, compilations):
    for rows, error in (10, 1e-12), (700, 1e-12), (5000, 0.02):
        y, weight = np.sort(rng.normal(size=rows)), rng.integers(1, 4, (2, rows))
        found = fitted(Wider(), y, 1.0 * weight)
        repeated = np.repeat(y, weight[1])
        expected = repeated.mean(), 2 * repeated.std()
        assert_allclose([found["loc"][1], found["scale"][1]], expected, atol=error)
    assert len(compilations) == 1


def test_a_users_start_works_inside_other_models(rng, compilations):
    for columns in 1, 3:
        x, y = rng.normal(size=(40, columns)), rng.normal(size=40)
        squares = np.linalg.lstsq(np.c_[np.ones(40), x], y)[1]
        found = fitted(l2.Partial(l2.Regression(Wider())), y, np.ones((1, 40)), x)
        assert_allclose(found["scale"], 2 * np.sqrt(squares / 40))
    assert len(compilations) == 1
    model = l2.Mixture(Wider(), 2)
    rows = _two_members(model, None, rng)
    assert_same(quick_fit(model, *rows), jax.jit(quick_fit, static_argnums=0)(model, *rows))


@pytest.mark.parametrize("family", [Startless(), Bare()], ids=repr)
def test_without_a_start_there_is_no_quick_fit(family, rng):
    assert has_quick_fit(l2.Mixture(l2.Regression(Wider()), 2))
    for model, columns in (family, None), (l2.Regression(family), 1), (l2.Mixture(family, 2), None):
        assert not has_quick_fit(model)
        assert quick_fit(model, *_two_members(model, columns, rng)) is None


def crowded_clusters(seed, count=12, rows=15_000):
    """Normals of unequal weights and spreads, of which some nearly merge; and their parameters."""
    rng = np.random.default_rng(seed)
    weights, scale = rng.dirichlet(np.full(count, 5.0)), rng.lognormal(0, 0.4, count)
    loc = np.cumsum(rng.uniform(2.5, 7, count) * np.maximum(scale, np.roll(scale, 1)))
    label = rng.choice(count, rows, p=weights)
    return rng.normal(loc[label], scale[label]), (weights, loc, scale)


def test_a_mixture_of_many_leaves_no_two_clusters_as_one():
    """A maximum of the likelihood is above its value at the truth, and a poor one is far below."""

    def log_likelihood(y, weights, loc, scale):
        return np.log(stats.norm.pdf(y[:, None], loc, scale) @ weights).sum()

    cases = [crowded_clusters(seed) for seed in (3, 4)]
    fits = l2.fit_many(l2.Mixture(l2.Normal(), 12), np.stack([y for y, _ in cases]))
    for at, (y, truth) in enumerate(cases):
        found = (fits.params[name][at] for name in ("weights", "loc", "scale"))
        assert log_likelihood(y, *found) > log_likelihood(y, *truth)


def test_the_quantiles_that_a_mixture_searches_follow_the_weights(rng):
    """Most rows are light ones between the clusters, which an unweighted sample would fit."""
    y = np.concatenate([rng.normal(-8, 1, 100), rng.normal(8, 1, 100), rng.normal(0, 1, 5000)])
    weights = np.repeat([1000.0, 0.01], [200, 5000])
    fit = l2.fit(l2.Mixture(l2.Normal(), 2), y, sample_weight=weights, weight_kind="frequency")
    assert_allclose(fit.params["loc"], [y[:100].mean(), y[100:200].mean()], atol=0.1)
