"""Each family against SciPy, over ordinary and extreme parameters."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import l2ejax as l2
from l2ejax.models.quick_fits import has_exact_start
from l2ejax.models.space import limits
from l2ejax.models.special import log_gamma

ALPHAS = np.array([0.0, 0.1, 0.5, 1.0, 2.0])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def exponential_power(loc, scale, power):
    return stats.gennorm(power, loc, scale * 2 ** (1 / power))


def negative_binomial(mean, dispersion):
    return stats.nbinom(1 / dispersion, 1 / (1 + mean * dispersion))


# name: (SciPy's distribution, parameter sets in the order that the family declares them)
CONTINUOUS = {
    "Normal": (stats.norm, [(1, 2), (-3e4, 0.01)]),
    "Laplace": (stats.laplace, [(1, 2), (-5, 0.01)]),
    "Cauchy": (stats.cauchy, [(1, 2), (-5, 0.01)]),
    "Logistic": (stats.logistic, [(1, 2), (-5, 0.01)]),
    "Gumbel": (stats.gumbel_r, [(1, 2), (-5, 0.01)]),
    "StudentT": (lambda m, s, df: stats.t(df, m, s), [(1, 2, 4), (0, 1, 0.8), (0, 3, 2e5)]),
    "ExponentialPower": (exponential_power, [(1, 2, 1.5), (0, 1, 0.7), (0, 3, 6)]),
    "LogNormal": (lambda m, s: stats.lognorm(s, 0, math.exp(m)), [(1, 0.5), (-9, 1.5)]),
    "Exponential": (lambda s: stats.expon(0, s), [(2,), (1e-8,)]),
    "Gamma": (lambda k, s: stats.gamma(k, 0, s), [(3, 2), (0.9, 1e5), (1, 1), (4000, 1e-3)]),
    "Weibull": (lambda k, s: stats.weibull_min(k, 0, s), [(2, 3), (0.9, 1e5), (30, 1)]),
    "Beta": (stats.beta, [(2, 5), (0.9, 3), (0.9, 0.95), (4, 1), (900, 300)]),
    "Uniform": (lambda low, high: stats.uniform(low, high - low), [(-1, 3)]),
}
MEANS = np.geomspace(1e-3, 1e5, 41)
COUNTS = {
    "Poisson": (stats.poisson, [(4.0,), *[(m,) for m in MEANS]]),
    "NegativeBinomial": (
        negative_binomial,
        [(6.0, 0.5), *[(m, d) for m in MEANS[:33:2] for d in (1e-4, 0.01, 0.1, 0.4, 2, 30)]],
    ),
    "Geometric": (lambda p: stats.geom(p, -1), [(0.3,), (0.999,), (1e-4,)]),
    "LogSeries": (stats.logser, [(0.8,), (1e-3,), (0.3,), (0.97,), (0.9999,)]),
    "Binomial": (
        lambda p, n: stats.binom(n, p),
        [(0.3, 12), *[(p, n) for p in (1e-3, 0.1, 0.5, 0.97) for n in (1, 2, 47, 130, 600, 1e5)]],
    ),
}
FAMILIES = {**CONTINUOUS, **COUNTS}


def over_sets(name, function, *arrays):
    """`function(model, params, *one of each array)` for each parameter set, in one program."""
    model = getattr(l2, name)()
    params = dict(zip(model.parameters, np.array(FAMILIES[name][1], float).T, strict=True))
    return jax.tree.map(
        np.asarray, jax.jit(jax.vmap(lambda *a: function(model, *a)))(params, *arrays)
    )


def distributions(name):
    make, sets = FAMILIES[name]
    return [make(*values) for values in sets]


def density_and_integrals(model, params, y):
    log_f = jax.vmap(model.log_density, (None, 0))(params, y)
    return log_f, jax.vmap(model.log_integral, (None, 0))(params, ALPHAS), model.log_peak(params)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_closed_forms(name):
    levels = np.array([1e-4, 0.03, 0.4, 0.8, 0.999])
    points = np.array([exact.ppf(levels) for exact in distributions(name)])

    def everything(model, params, y):
        tails = jax.vmap(model.tail_probability, (None, 0))(params, y)
        return *density_and_integrals(model, params, y), tails, model.mean(params)

    results = over_sets(name, everything, points)
    grid = (np.arange(200_000) + 0.5) / 200_000
    for exact, y, log_f, logs, peak, tails, mean in zip(
        distributions(name), points, *results, strict=True
    ):
        np.testing.assert_allclose(log_f, exact.logpdf(y), rtol=1e-9, atol=1e-9)
        cuts = exact.ppf([0, 1e-4, 0.1, 0.5, 0.9, 1 - 1e-4, 1])
        pieces = integrate.tanhsinh(
            lambda t, a, exact=exact: np.exp((1 + a) * np.maximum(exact.logpdf(t), -700)),
            cuts[:-1, None],
            cuts[1:, None],
            args=(ALPHAS,),
        )
        np.testing.assert_allclose(logs, np.log(pieces.integral.sum(0)), atol=1e-8)
        heights = exact.logpdf(exact.ppf(grid[5::10] if name == "StudentT" else grid))
        below = (heights[:, None] <= exact.logpdf(y) + 1e-12).mean(0)
        np.testing.assert_allclose(tails, below, atol=1e-4)
        with np.errstate(all="ignore"):
            pole = np.isposinf(exact.pdf(cuts[[0, -1]])).any()
        if not pole:
            assert peak == pytest.approx(heights.max(), abs=1e-3)
        assert np.isfinite(peak)
        expected = exact.mean() if np.isfinite(exact.mean()) else exact.median()
        assert mean == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("name", COUNTS)
def test_counts_against_long_sums(name):
    exacts = distributions(name)
    points = np.array([np.round(exact.mean() * np.array([1.0, 1.01, 0.9])) for exact in exacts])
    points = np.maximum(points, exacts[0].support()[0])
    results = over_sets(name, density_and_integrals, points)
    for exact, y, log_f, logs, peak in zip(exacts, points, *results, strict=True):
        np.testing.assert_allclose(log_f, exact.logpmf(y), rtol=1e-9, atol=1e-9)
        reach = exact.mean() + 12 * exact.std() + 40 * exact.var() / exact.mean() + 40
        terms = exact.logpmf(np.arange(max(0, int(exact.mean() - 12 * exact.std())), reach))
        terms = terms[np.isfinite(terms)]
        expected = special.logsumexp((1 + ALPHAS[:, None]) * terms, axis=1)
        np.testing.assert_allclose(logs[:-1], expected[:-1], atol=5e-9, err_msg=str(exact.args))
        assert logs[-1] == pytest.approx(expected[-1], abs=1e-7)
        assert peak == pytest.approx(terms.max(), abs=1e-8)


def test_poisson_sum_has_two_accurate_derivatives():
    def log_sum(t):
        return l2.Poisson().log_integral({"rate": jnp.exp(t)}, 0.5)

    rates = np.geomspace(1e-4, 3e3, 150)
    slope, curve = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(log_sum))))(np.log(rates))
    k = np.arange(4000)[:, None]
    share = special.softmax(1.5 * stats.poisson.logpmf(k, rates), axis=0)
    mean = (share * k).sum(0)
    variance = (share * (k - mean) ** 2).sum(0)
    np.testing.assert_allclose(slope, 1.5 * (mean - rates), atol=2e-8)
    np.testing.assert_allclose(curve, 2.25 * variance - 1.5 * rates, atol=2e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_start_recovers_the_parameters_and_survives_ties(name):
    model, (make, (values, *_)), size = getattr(l2, name)(), FAMILIES[name], 4096
    params = dict(zip(model.parameters, map(float, values), strict=True))
    free = [key for key in params if key not in ("trials", "df", "power")]
    known = {key: np.full(size, value) for key, value in params.items() if key not in free}
    y = make(*values).rvs(size, random_state=0).astype(float)
    weight = np.where(np.arange(size) % 8, 1.0, 0.0)
    start = jax.jit(model.start)
    found = start(np.where(weight > 0, y, -1e300), weight, known)
    best = params | {key: float(found[key]) for key in free}
    assert best == pytest.approx(params, rel=0.12)

    def likelihood(params):
        exact = make(*params.values())
        return weight @ (exact.logpmf(y) if model.discrete else exact.logpdf(y))

    if has_exact_start(model, known) and name != "Uniform":
        for key, factor in itertools.product(free, (1 - 1e-5, 1 + 1e-5)):
            assert likelihood(best | {key: best[key] * factor}) <= likelihood(best) + 1e-9
    tied = start(np.full(size, 0.5 if name == "Beta" else 1.0), weight, known)
    for key in free:
        low, high = limits(model.parameters[key])
        assert low < float(tied[key]) < high, key


def test_log_gamma_and_its_derivatives():
    x = np.geomspace(1e-8, 1e6, 300)
    first = jax.grad(log_gamma)
    found = jax.jit(jax.vmap(lambda x: (log_gamma(x), first(x), jax.grad(first)(x))))(x)
    exact = special.gammaln(x), special.digamma(x), special.polygamma(1, x)
    np.testing.assert_allclose(found, exact, rtol=1e-13, atol=1e-14)


def test_heavy_tails_have_finite_curvature_at_a_wild_row():
    def log_f(theta):
        return l2.Cauchy().log_density({"loc": theta[0], "scale": jnp.exp(theta[1])}, 1e300)

    np.testing.assert_allclose(jax.jit(jax.jacfwd(jax.jacfwd(log_f)))(np.zeros(2)), 0, atol=1e-12)


@pytest.mark.parametrize("name", ["Gamma", "Weibull"])
def test_integral_diverges_at_small_shapes(name):
    def log_integral(shape):
        return getattr(l2, name)().log_integral({"shape": shape, "scale": 2.0}, 0.5)

    value, slope = jax.jit(jax.vmap(jax.value_and_grad(log_integral)))(
        np.array([0.1, 0.333, 0.334])
    )
    assert list(np.isposinf(value)) == [True, True, False]
    assert np.isfinite(slope).all()


@pytest.mark.parametrize(
    ("model", "limit", "params", "name", "y"),
    [
        (l2.StudentT(), l2.Normal(), {"loc": 1.0, "scale": 2.0}, "df", 4.0),
        (l2.NegativeBinomial(), l2.Poisson(), {"mean": 30.0, "rate": 30.0}, "dispersion", 41.0),
        (
            l2.MultivariateStudentT(),
            l2.MultivariateNormal(),
            {"loc": np.ones(2), "cov": np.eye(2) + 1, "scale_matrix": np.eye(2) + 1},
            "df",
            np.array([0.0, 3.0]),
        ),
    ],
)
def test_limits_are_approached_smoothly(model, limit, params, name, y):
    """The gap to the limit is c·ε, so in log ε it equals its own derivatives."""

    def gap(log_epsilon):
        near = {**params, name: jnp.exp(-log_epsilon if name == "df" else log_epsilon)}
        own = model.log_density(near, y) + model.log_integral(near, 0.5)
        return own - limit.log_density(params, y) - limit.log_integral(params, 0.5)

    def scaled(t):
        first = lambda t: jax.jvp(gap, (t,), (1.0,))  # noqa: E731
        (value, slope), (_, curve) = jax.jvp(first, (t,), (1.0,))
        return value, slope / jnp.exp(t), curve / jnp.exp(t)

    value, slope, curve = jax.jit(jax.vmap(scaled))(np.log([1e-6, 1e-10]))
    assert abs(value[1]) < 1e-8
    np.testing.assert_allclose([slope[1], curve[0], curve[1]], slope[0], rtol=2e-3)


def test_multivariate_families_against_scipy():
    rng = np.random.default_rng(0)
    loc, matrix = np.array([1.0, -2.0, 0.5]), np.cov(rng.normal(size=(3, 8)))
    params = {"loc": loc, "cov": matrix, "scale_matrix": matrix, "df": 4.0}
    keys = jax.random.split(jax.random.key(0), 20_000)
    for model, exact in [
        (l2.MultivariateNormal(), stats.multivariate_normal(loc, matrix)),
        (l2.MultivariateStudentT(), stats.multivariate_t(loc, matrix, df=4)),
    ]:

        def draw(key, model=model):
            y = model.sample(params, key)
            return y, model.log_density(params, y), model.tail_probability(params, y)

        y, log_f, tail = jax.jit(jax.vmap(draw))(keys)
        np.testing.assert_allclose(log_f, exact.logpdf(y), rtol=1e-10)
        assert stats.kstest(tail, "uniform").pvalue > 1e-3
        powers = np.exp(0.5 * exact.logpdf(exact.rvs(200_000, random_state=rng)))
        assert jax.jit(model.log_integral)(params, 0.5) == pytest.approx(
            math.log(powers.mean()), abs=5e-3
        )


def uniform_objective(y, weight, alpha, low, high):
    share = weight[(low <= y) & (y <= high)].sum() / weight.sum()
    return (1 - (1 + 1 / alpha) * share) / (high - low) ** alpha if share >= 0.5 else np.inf


@pytest.mark.parametrize("fixed", [{}, {"low": 0.0}, {"high": 30.0}])
def test_uniform_search_matches_brute_force(fixed):
    rng = np.random.default_rng(2)
    for alpha in [0.05, 0.5, 1.0] * 8:
        y = np.round(np.r_[rng.uniform(1, 4, 21), rng.uniform(-20, 40, 4)], 1)
        weight = rng.integers(1, 4, len(y)).astype(float)
        ends = [[fixed[name]] if name in fixed else y for name in ("low", "high")]
        best = min(
            uniform_objective(y, weight, alpha, a, b) for a in ends[0] for b in ends[1] if a < b
        )
        found = l2.Uniform().minimise(y, weight, alpha, fixed)
        assert uniform_objective(y, weight, alpha, **found) == pytest.approx(best, rel=1e-12)


def test_uniform_search_on_many_rows():
    rng = np.random.default_rng(3)
    y = np.r_[rng.uniform(2, 5, 180_000), rng.normal(0, 50, 20_000)]
    found = l2.Uniform().minimise(y, np.ones(len(y)), 0.5, {})
    assert found == pytest.approx({"low": 2, "high": 5}, abs=1e-3)
    assert l2.Uniform().minimise(y, np.ones(len(y)), 0.0, {}) == {"low": y.min(), "high": y.max()}
    with pytest.raises(l2.FitError, match="all equal"):
        l2.Uniform().minimise(np.ones(5), np.ones(5), 0.5, {})
