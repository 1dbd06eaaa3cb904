"""Numerical integrals of f^(1+α) against SciPy's quadrature, long sums and formulas."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as jstats
from numpyro.distributions import constraints
from scipy import integrate, special, stats

import l2ejax as l2
from l2ejax.criteria.interpolation import interpolated
from l2ejax.inputs.rows import ENDS, OPEN, PREDICTORS, Layout
from l2ejax.models.distributions import Distributions
from l2ejax.models.numeric import STRETCHED

ALPHAS = np.array([0.0, 0.25, 1.0])
REAL, POSITIVE = constraints.real, constraints.positive


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def log_integrals(model, names, sets):
    """By parameter set and α. The traced rule and the rule in NumPy must agree."""
    params = dict(zip(names, map(np.array, zip(*sets, strict=True)), strict=True))
    params = jax.tree.map(lambda value: value.astype(float), params)
    function = jax.vmap(jax.vmap(model.log_integral, (None, 0)), (0, None))
    traced = np.asarray(jax.jit(function)(params, ALPHAS))
    batch = Distributions(model, {name: value[:, None] for name, value in params.items()}, {}, 2)
    np.testing.assert_allclose(batch.log_integral(ALPHAS[None])[..., 0], traced, rtol=0, atol=5e-9)
    return traced


def by_quadrature(log_f, cuts):
    def total(alpha):
        pieces = itertools.pairwise(cuts)
        power = lambda y: np.exp((1 + alpha) * log_f(y))  # noqa: E731
        return sum(integrate.quad(power, *ends, epsabs=0, epsrel=1e-11)[0] for ends in pieces)

    return np.log([total(alpha) for alpha in ALPHAS])


def located(standard):
    def log_density(p, y):
        return standard((y - p["m"]) / p["s"], p["k"]) - jnp.log(p["s"])

    return l2.Density(log_density, {"m": REAL, "s": POSITIVE, "k": REAL})


# name: (log density of z with shape k, in either array library; shapes)
SHAPES = {
    "cauchy": (lambda xp, sp, z, k: -xp.log(np.pi * (1 + z**2)), [0]),
    "skewed": (
        lambda xp, sp, z, k: xp.log(2 * sp.expit(k * z)) - z**2 / 2 - np.log(2 * np.pi) / 2,
        [-30, 0.5, 8],
    ),
    "bimodal": (
        lambda xp, sp, z, k: (
            xp.logaddexp(np.log(0.75) - z**2 / 2, np.log(0.75) - 4.5 * (z - k) ** 2)
            - np.log(2 * np.pi) / 2
        ),
        [1, 3, -7],
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_on_the_line_in_any_units(name):
    standard, shapes = SHAPES[name]
    model = located(lambda z, k: standard(jnp, jax.scipy.special, z, k))
    units = [(0, 1), (3e12, 1e12), (-5e-12, 1e-12), (1e6, 1)]
    found = log_integrals(model, "msk", [(*unit, k) for k in shapes for unit in units])
    for k, rows in zip(shapes, found.reshape(len(shapes), len(units), -1), strict=True):
        cuts = [-np.inf, *np.arange(-9.0, 10), np.inf]
        exact = by_quadrature(lambda z, k=k: standard(np, special, z, k), cuts)
        expected = exact - ALPHAS * np.log([[scale] for _, scale in units])
        np.testing.assert_allclose(rows, expected, rtol=0, atol=1e-8)


def test_on_a_half_line_and_where_it_diverges():
    model = l2.Density(
        lambda p, y: jstats.gamma.logpdf(y, p["k"], scale=p["s"]),
        {"k": POSITIVE, "s": POSITIVE},
        POSITIVE,
    )
    sets = list(itertools.product([0.3, 0.6, 1, 7, 5000], [1e-12, 1, 1e12]))
    for (k, s), found in zip(sets, log_integrals(model, "ks", sets), strict=True):
        order = k + ALPHAS * (k - 1)
        exact = special.gammaln(order) - (1 + ALPHAS) * special.gammaln(k)
        exact = exact - order * np.log1p(ALPHAS) - ALPHAS * np.log(s)
        np.testing.assert_allclose(found, np.where(order > 0, exact, np.inf), rtol=0, atol=1e-8)


def test_between_ends_that_are_parameters():
    def log_density(p, y):
        width = p["high"] - p["low"]
        return jstats.beta.logpdf((y - p["low"]) / width, p["a"], p["b"]) - jnp.log(width)

    names = {"low": REAL, "high": REAL, "a": POSITIVE, "b": POSITIVE}
    model = l2.Density(log_density, names, lambda p: (p["low"], p["high"]))
    shapes = [(1, 1), (2, 5), (0.8, 3), (900, 300)]
    sets = [(*ends, *shape) for ends in [(0, 1), (-3e8, 5e8)] for shape in shapes]
    for (low, high, a, b), found in zip(sets, log_integrals(model, names, sets), strict=True):
        exact = special.betaln(a + ALPHAS * (a - 1), b + ALPHAS * (b - 1))
        exact -= (1 + ALPHAS) * special.betaln(a, b) + ALPHAS * np.log(high - low)
        np.testing.assert_allclose(found, exact, rtol=0, atol=1e-8)
    slope = jax.jit(jax.grad(model.log_integral))(
        {"low": 1.0, "high": 5.0, "a": 1.0, "b": 2.0}, 0.5
    )
    assert (slope["low"], slope["high"]) == pytest.approx((0.125, -0.125), abs=1e-8)


def test_counts_with_means_from_a_thousandth_to_ten_million():
    def log_density(p, y):
        zero = jnp.where(y == 0, jnp.log(p["z"]), -jnp.inf)
        return jnp.logaddexp(zero, jnp.log1p(-p["z"]) + jstats.poisson.logpmf(y, p["rate"]))

    names = {"z": constraints.unit_interval, "rate": POSITIVE}
    model = l2.Density(log_density, names, constraints.nonnegative_integer)
    sets = list(itertools.product([0, 0.3], np.geomspace(1e-3, 1e7, 31)))
    for (zero, rate), found in zip(sets, log_integrals(model, names, sets), strict=True):
        reach = 9 * np.sqrt(rate) + 30
        k = np.append(0, np.arange(max(1, int(rate - reach)), rate + reach))
        f = stats.poisson.pmf(k, rate)
        f = (1 - zero) * f / f.sum() + zero * (k == 0)
        np.testing.assert_allclose(found, np.log((f[:, None] ** (1 + ALPHAS)).sum(0)), atol=1e-7)


def test_gauss_hermite_nodes_follow_the_parameters():
    model = l2.Density(
        lambda p, y: jstats.norm.logpdf(y, p["m"], p["s"]),
        {"m": REAL, "s": POSITIVE},
        quadrature=l2.GaussHermite(16),
    )
    sets = [(0, 1), (5e12, 1e12), (-1e-9, 1e-12), (1e6, 1)]
    exact = [-ALPHAS * np.log(s * np.sqrt(2 * np.pi)) - np.log1p(ALPHAS) / 2 for _, s in sets]
    np.testing.assert_allclose(log_integrals(model, "ms", sets), exact, rtol=0, atol=1e-8)
    with pytest.raises(ValueError, match="`nodes` must be"):
        l2.GaussHermite(1)


def test_vectors_by_a_product_rule_and_beyond_by_request():
    def log_density(p, y):
        z = (y - p["m"]) / p["s"]
        return jstats.logistic.logpdf(jnp.cumsum(z)).sum() - jnp.log(p["s"]).sum()

    def model(size):
        names = {"m": (REAL, size), "s": (POSITIVE, size)}
        return l2.Density(log_density, names, constraints.real_vector)

    scales = np.array([1e-3, 1.0, 1e6])
    found = log_integrals(model(3), "ms", [([5, -2, 1e7], scales)])
    exact = 3 * special.betaln(1 + ALPHAS, 1 + ALPHAS) - ALPHAS * np.log(scales).sum()
    np.testing.assert_allclose(found[0], exact, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="closed form as `log_integral`"):
        log_integrals(model(5), "ms", [(np.zeros(5), np.ones(5))])


def test_normal_mixture():
    sets = [([0.75, 0.25], [0, 3], [1, 1 / 3]), ([0.5, 0.5], [0, 0.2], [1, 0.02])]
    sets += [([0.99, 0.01], [0, 40], [1, 2])]
    found = log_integrals(l2.Mixture(l2.Normal(), 2), ["weights", "loc", "scale"], sets)
    for (weights, loc, scale), row in zip(sets, found, strict=True):
        w, m, s = map(np.array, (weights, loc, scale))
        cuts = np.sort(np.ravel(m + s * np.array([[-12], [-3], [0], [3], [12]])))
        log_f = lambda y: np.logaddexp(*(np.log(w / s) - ((y - m) / s) ** 2 / 2))  # noqa: E731, B023
        exact = by_quadrature(log_f, cuts) - (1 + ALPHAS) * np.log(2 * np.pi) / 2
        np.testing.assert_allclose(row, exact, rtol=0, atol=1e-7)
        assert row[-1] == pytest.approx(exact[-1], abs=1e-10)


@pytest.mark.parametrize(
    ("family", "law"),
    [(l2.Logistic(), stats.logistic), (l2.Laplace(), stats.laplace), (l2.Gumbel(), stats.gumbel_r)],
)
def test_mixtures_of_other_families_with_light_tails(family, law):
    sets = [([0.75, 0.25], [0, 3], [1, 1 / 3]), ([0.5, 0.5], [0, 0.2], [1, 0.02])]
    sets += [([0.99, 0.01], [0, 40], [1, 2])]
    found = log_integrals(l2.Mixture(family, 2), ["weights", "loc", "scale"], sets)
    for (weights, loc, scale), row in zip(sets, found, strict=True):

        def log_f(y, w=weights, m=loc, s=scale):
            return np.logaddexp(*(np.log(w) + law.logpdf(y, m, s)))

        cuts = np.sort(np.ravel(loc + np.outer([-30, -3, 0, 3, 30], scale)))
        np.testing.assert_allclose(row, by_quadrature(log_f, cuts), rtol=0, atol=1e-8)


def test_multivariate_normal_mixture_in_twelve_dimensions():
    """The components differ in one direction, so the integral factorises."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(12, 12)))[0]
    cov = [turn @ np.diag([s**2, *np.ones(11)]) @ turn.T for s in (1, 0.6)]
    gaps = [1.0, 3.0, 20.0]
    sets = [([0.7, 0.3], np.outer([0, gap], turn[:, 0]), cov) for gap in gaps]
    found = log_integrals(l2.Mixture(l2.MultivariateNormal(), 2), ["weights", "loc", "cov"], sets)
    for gap, row in zip(gaps, found, strict=True):
        y = np.linspace(-10, 30, 4001)
        f = 0.7 * stats.norm.pdf(y) + 0.3 * stats.norm.pdf(y, gap, 0.6)
        line = np.log((f[:, None] ** (1 + ALPHAS)).sum(0) * 0.01)
        exact = line - 11 * (ALPHAS * np.log(2 * np.pi) + np.log1p(ALPHAS)) / 2
        np.testing.assert_allclose(row, exact, rtol=0, atol=3e-3)
        assert row[-1] == pytest.approx(exact[-1], abs=1e-10)


def one_group(model, x=None, **values):
    common = {name: np.array([value], float) for name, value in values.items()}
    return Distributions.of(model, common, {} if x is None else {PREDICTORS: x[None]}, 1)


def log_logistic(p, y):
    z = p["k"] * jnp.log(y / p["median"])
    return jnp.log(p["k"] / y) + z - 2 * jnp.log1p(jnp.exp(z))


def test_a_density_answers_everything_with_two_programs(compilations):
    model = l2.Density(log_logistic, {"median": POSITIVE, "k": POSITIVE}, POSITIVE)
    found, exact = one_group(model, median=500, k=3), stats.fisk(3, scale=500)
    grid = exact.logpdf(exact.ppf((np.arange(10**5) + 0.5) / 10**5))
    for count in (1, 40, 700):
        levels = (np.arange(count) + 0.3) / count
        y = exact.ppf(levels)
        below = np.searchsorted(np.sort(grid), exact.logpdf(y)) / len(grid)
        np.testing.assert_allclose(found.tail_probability(y[None])[0], below, atol=1e-3)
        np.testing.assert_allclose(found.quantile(levels[None])[0], y, rtol=1e-5)
    assert found.centre().item() == pytest.approx(exact.mean(), rel=1e-7)
    assert found.log_peak().item() == pytest.approx(exact.logpdf(500 * 0.5 ** (1 / 3)), abs=1e-9)
    y, log_weight = found.nodes()
    assert np.sum(np.exp(log_weight) * exact.pdf(y)) == pytest.approx(1, abs=1e-9)
    np.testing.assert_allclose(found.integral_error(np.array([0.5])), 0, atol=1e-9)
    assert [end.item() for end in found.bounds()] == [0, np.inf]
    assert one_group(model, median=500, k=0.8).mean().item() == pytest.approx(500, rel=1e-5)
    assert len(compilations) <= 2


def test_tail_probabilities_of_a_regression_on_counts(compilations):
    rng, model = np.random.default_rng(0), l2.Regression(l2.NegativeBinomial())
    for rows, columns in [(300, 1), (7, 3)]:
        x, coef = rng.normal(size=(rows, columns)).round(1), np.full(columns, 0.3)
        exact = stats.nbinom(4, 4 / (4 + np.exp(1 + x @ coef)))
        y, f = exact.rvs(random_state=rng), exact.pmf(np.arange(400)[:, None])
        found = one_group(model, x, intercept=1, coef=coef, dispersion=0.25, offset=0)
        expected = (f * (f <= exact.pmf(y))).sum(0)
        np.testing.assert_allclose(found.tail_probability(y[None] * 1.0)[0], expected, atol=1e-9)
        np.testing.assert_allclose(found.mean()[0], exact.mean())
    assert len(compilations) <= 2


def test_a_censored_row_is_as_unusual_as_the_likeliest_value_that_it_may_have():
    model = located(lambda z, _: jstats.norm.logpdf(z))
    low, high = np.array([[1.0, 2.0, -OPEN, -3.0]]), np.array([[1.0, OPEN, -1.5, 3.0]])
    found = one_group(model, m=0, s=1, k=0)._replace(own=dict(zip(ENDS, (low, high), strict=True)))
    expected = [*2 * stats.norm.sf([1, 2, 1.5]), 1 - 2 * stats.norm.sf(3)]
    y = np.array([[1.0, 2.0, -1.5, 0.0]])
    np.testing.assert_allclose(found.tail_probability(y)[0], expected, atol=1e-4)


def test_a_density_with_an_atom(compilations):
    def tobit(p, y):
        return jnp.where(y == 0, jstats.norm.logcdf(-p["m"]), jstats.norm.logpdf(y, p["m"]))

    found = one_group(l2.Density(tobit, {"m": REAL}, POSITIVE, atoms=[0]), m=1)
    zero, square = stats.norm.sf(1), stats.norm.cdf(2**0.5) / np.sqrt(4 * np.pi)
    assert found.mean().item() == pytest.approx(1 - zero + stats.norm.pdf(1))
    assert found.log_integral(np.ones(1)).item() == pytest.approx(np.log(zero**2 + square))
    tails = found.tail_probability(np.array([[0.0, 3.0]]))
    np.testing.assert_allclose(tails[0], [zero, stats.norm.sf(2)], atol=1e-4)
    assert len(compilations) <= 2


def jets(model, params, y, alpha):
    """log f and log ∫f^(1+α), and their slopes in `scale`."""

    def both(scale):
        moved = params | {"scale": scale}
        return jnp.stack([model.log_density(moved, y), model.log_integral(moved, alpha)])

    assert " sort[" not in str(jax.make_jaxpr(both)(params["scale"])), "It places nodes."
    return jnp.stack(jax.jvp(both, (params["scale"],), (1.0,)))


def laplace(p, y):
    return -abs(y - p["loc"]) / p["scale"]


def triangle(p, y):
    return jnp.log(2 * y / p["scale"] ** 2)


SCALE = {"scale": POSITIVE}
X = np.array([[-1.0], [0.5], [2.0]])
READY = {
    "moving end": (
        l2.Density(triangle, SCALE, lambda p: (0, p["scale"])),
        {},
        lambda scale, _: stats.triang(1, 0, scale),
    ),
    "missing constant, shifted by row": (
        l2.Regression(l2.Density(laplace, {"loc": REAL} | SCALE, normalize=True)),
        {"x": X, "intercept": 1, "coef": [2], "offset": 0},
        lambda scale, x: stats.laplace(1 + 2 * x, scale),
    ),
    "truncated by row": (
        l2.Regression(l2.Truncated(l2.Cauchy(), 0, 9)),
        {"x": X, "intercept": 1, "coef": [2], "offset": 0, "low": 0, "high": 9},
        lambda scale, x: stats.truncate(
            stats.make_distribution(stats.t)(df=1) * scale + (1 + 2 * x), 0, 9
        ),
    ),
}


@pytest.mark.parametrize("name", READY)
def test_ready_made_nodes_give_values_and_slopes(name):
    model, values, make = READY[name]

    def exact(scale, x):
        distribution = make(scale, x)
        low, high = distribution.support()
        cuts = [low, np.clip(1 + 2 * x, low, high), high]
        return np.array([distribution.logpdf(1.5), by_quadrature(distribution.logpdf, cuts)[1]])

    given, alpha, y = one_group(model, scale=2, **values), ALPHAS[1:2], np.full((1, 3), 1.5)
    found = given.with_nodes(alpha).apply(jets, y, alpha)[0]
    for row, x in zip(found, X[:, 0], strict=True):
        slope = (exact(2.0001, x) - exact(1.9999, x)) / 2e-4
        np.testing.assert_allclose(row, [exact(2, x), slope], atol=1e-7)
    np.testing.assert_allclose(given.log_density(y)[0], found[:, 0, 0], atol=1e-9)


def stretched_integral(model, params, y, alpha):
    return model.log_integral(params | {STRETCHED: 1.0}, alpha)


def test_an_integral_over_log_y_has_no_units():
    model = l2.Density(log_logistic, {"median": POSITIVE, "k": POSITIVE}, POSITIVE)
    given, alpha = one_group(model, median=1e9, k=0.4), np.array([0.5])
    expected = 0.5 * np.log(0.4) + special.betaln(1.5, 1.5)
    assert given.log_integral(alpha, True).item() == pytest.approx(expected, abs=1e-8)
    ready = given.with_nodes(alpha, True).apply(stretched_integral, np.ones((1, 1)), alpha)
    assert ready.item() == pytest.approx(expected, abs=1e-8)


def test_a_location_is_noticed():
    def location(log_density):
        return l2.Density(log_density, {"s": POSITIVE, "m": REAL}).location

    assert location(lambda p, y: jstats.norm.logpdf(y, p["m"], p["s"])) == "m"
    assert location(lambda p, y: jstats.norm.logpdf(y, 2 * p["m"], p["s"])) is None
    assert location(lambda p, y: jstats.norm.logpdf(y, p["m"], p["s"] + p["m"] ** 2)) is None


def normal(y, mean, scale):
    return -(((y - mean) / scale) ** 2 + np.log(2 * np.pi)) / 2 - jnp.log(scale)


@pytest.mark.parametrize(
    ("log_density", "shared", "centred"),
    [
        (lambda p, y, x: jstats.norm.logpdf(y, p["a"] + x @ p["b"], p["s"]), True, True),
        (lambda p, y, x: normal(y - p["a"], p["b"][0] * (x[1] - p["a"]), p["s"]), True, True),
        (lambda p, y, x: sum(normal(y, p["a"] + x[0], p["s"]) for _ in "ab") / 2, True, True),
        (lambda p, y, x: normal(y, p["a"] + jnp.sin(x @ p["b"]), p["s"]), True, False),
        (lambda p, y, x: normal(y, p["a"] + (x[0] > 5), p["s"]), True, False),
        (lambda p, y, x: normal(y, p["a"] * x[0], p["s"]), True, False),
        (lambda p, y, x: normal(y, p["a"] + x[0], p["s"] + p["a"] ** 2), True, False),
        (lambda p, y, x: normal(y, p["a"], jnp.where(x[0] > 5, p["s"], 1.0)), False, False),
        (lambda p, y, x: normal(y**3, p["a"] + x[0], p["s"]), False, False),
        (lambda p, y, x: normal(y, x[0], p["s"]) + normal(y, x[1], p["s"]), False, False),
        (lambda p, y, x: normal(y, x[0], p["s"]) + y, False, False),
    ],
)
def test_rows_share_an_integral_only_when_x_merely_moves_the_density(log_density, shared, centred):
    model = l2.Density(log_density, {"a": REAL, "b": (REAL, 2), "s": POSITIVE})
    params = {"a": 0.3, "b": np.array([0.5, -2.0]), "s": 2.0, "X": np.array([1.0, 7.0])}
    assert ("X" not in model.unshifted(params)) == shared
    assert model.movable((), Layout((), 2)) == (centred, centred)
    if centred:
        shift = np.array([30.0, -4.0])
        moved = model.translate(params, 100.0, shift) | {"X": params["X"] + shift}
        assert model.log_density(moved, 101.0) == pytest.approx(model.log_density(params, 1.0))


@pytest.mark.parametrize("seed", range(5))
def test_interpolation_has_every_value_from_few_points(seed):
    """The second value has a kink, and some rows are remote or not finite."""
    rng, asked = np.random.default_rng(seed), []
    eta = rng.normal(0, rng.uniform(0.1, 3, (6, 1)), (6, 2000))
    eta[rng.integers(6, size=5), rng.integers(2000, size=5)] = [40, -299.5, 1e9, np.inf, np.nan]

    eta, shift = eta.reshape(2, 3, -1), rng.normal(size=(2, 1))

    def function(shift, eta):
        asked.append(eta.size)
        return np.stack([np.tanh(eta / 3) + shift[..., None], np.arctan(abs(eta - 4.5))], -1)

    with np.errstate(all="ignore"):
        found = interpolated(function, shift, eta, most=30)
    assert max(asked) <= 30
    assert sum(asked) < eta.size / 5
    np.testing.assert_allclose(found, function(shift, eta), atol=1e-8)


def test_interpolation_follows_a_sharp_bend_from_few_points():
    eta, asked = np.random.default_rng(0).normal(size=(1, 1, 20_000)), []

    def function(_, eta):
        asked.append(eta.size)
        return np.tanh(3 * eta)[..., None]

    found = interpolated(function, np.zeros((1, 1)), eta, most=1000)
    assert sum(asked) < eta.size / 20
    np.testing.assert_allclose(found[..., 0], np.tanh(3 * eta), atol=1e-8)
