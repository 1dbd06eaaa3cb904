"""Densities as a textbook prints them, with no start and no care for overflow.

Draws come from SciPy, NumPy or a stated construction, and never from l2ejax.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from jax.numpy import cos, exp, log, pi, sin, sqrt
from jax.scipy import special
from jax.scipy.special import betaln, erfc, gammainc, gammaln, i0
from jax.scipy.stats import norm
from numpyro.distributions import constraints as C
from scipy import stats

import l2ejax as l2

REAL, POSITIVE, SHARE, ANGLE = C.real, C.positive, C.unit_interval, C.circular
COUNT, FROM_ONE, SQUARE = C.nonnegative_integer, C.positive_integer, C.independent(SHARE, 1)
CORRELATION = C.interval(-1.0, 1.0)


class Entry(NamedTuple):
    kind: str
    model: Any
    draw: Callable
    """(generator, rows, **truth) → y, or (y, X)."""
    truths: tuple[dict, dict]
    """In the two sets of units. An entry that is no parameter describes only the data."""
    outliers: str


CATALOGUE: dict[str, Entry] = {}


def entry(kind, draw, outliers="far", **given):
    """Add a function to the catalogue. A parameter is (constraint, value in each set of units)."""
    values = {name: value for name, value in given.items() if isinstance(value, tuple)}
    options = {name: value for name, value in given.items() if name not in values}
    truths = tuple({name: value[at] for name, value in values.items()} for at in (1, -1))
    parameters = {
        name: (constraint, np.shape(first))
        for name, (constraint, first, *_) in values.items()
        if constraint is not None
    }

    def add(function):
        model = l2.Density(function, parameters, **options)
        CATALOGUE[function.__name__] = Entry(kind, model, draw, truths, outliers)
        return function

    return add


def scipy(frozen):
    return lambda rng, n, **truth: frozen(**truth).rvs(n, random_state=rng)


def regression(draw):
    """x is normal with standard deviation `unit`, and `draw` takes it in place of the rows."""

    def rows(rng, n, unit, **truth):
        x = unit * rng.normal(size=n)
        return draw(rng, x, **truth), x[:, None]

    return rows


def by_rejection(log_f, low, high):
    """Draws from an unnormalised density whose mass lies in a box, which may follow the truth."""

    def draw(rng, n, **truth):
        ends = [np.asarray(end(**truth) if callable(end) else end) for end in (low, high)]
        y = rng.uniform(*ends, (200_000, *ends[0].shape))
        f = np.exp(log_f(y, **truth))
        return y[rng.random(len(y)) * f.max() < f][:n]

    return draw


UNIT = (None, 1.0, 1e3)
LOC, SCALE = (REAL, 2.0, -3e6), (POSITIVE, 1.5, 2e4)
SMALL = (POSITIVE, 2.0, 3e-6)

# Counts


@entry(
    "counts",
    scipy(lambda r, q: stats.nbinom(r, q)),
    support=COUNT,
    r=(POSITIVE, 3.0),
    q=(SHARE, 0.3, 0.001),
)
def negative_binomial(p, y):
    r, q = p["r"], p["q"]
    return gammaln(y + r) - gammaln(r) - gammaln(y + 1) + r * log(q) + y * log(1 - q)


@entry(
    "counts", scipy(lambda rho: stats.yulesimon(rho)), support=FROM_ONE, rho=(POSITIVE, 2.5, 1.3)
)
def yule_simon(p, y):
    return log(p["rho"]) + gammaln(y) + gammaln(p["rho"] + 1) - gammaln(y + p["rho"] + 1)


@entry(
    "counts", scipy(lambda s: stats.zipf(s)), support=FROM_ONE, s=(C.greater_than(1.0), 2.5, 2.0)
)
def zipf(p, y):
    return -p["s"] * log(y) - log(special.zeta(p["s"], 1.0))


@entry(
    "counts",
    scipy(lambda a, b: stats.betanbinom(5, a, b)),
    support=COUNT,
    a=(POSITIVE, 4.0),
    b=(POSITIVE, 3.0, 12.0),
)
def beta_negative_binomial(p, y):
    ways = gammaln(5 + y) - gammaln(5.0) - gammaln(y + 1)
    return ways + betaln(p["a"] + 5, p["b"] + y) - betaln(p["a"], p["b"])


def _branching(rng, n, rate, growth):
    total = generation = rng.poisson(rate, n)
    while generation.any():
        generation = rng.poisson(growth * generation)
        total = total + generation
    return total


@entry("counts", _branching, support=COUNT, rate=(POSITIVE, 3.0, 2000.0), growth=(SHARE, 0.4))
def generalised_poisson(p, y):
    mean = p["rate"] + p["growth"] * y
    return log(p["rate"]) + (y - 1) * log(mean) - mean - gammaln(y + 1)


@entry(
    "counts",
    lambda rng, n, zeros, rate: rng.poisson(rate, n) * (rng.random(n) > zeros),
    support=COUNT,
    zeros=(SHARE, 0.3),
    rate=(POSITIVE, 4.0, 5000.0),
)
def zero_inflated_poisson(p, y):
    count = (1 - p["zeros"]) * exp(y * log(p["rate"]) - p["rate"] - gammaln(y + 1))
    return log(p["zeros"] * (y == 0) + count)


def _zero_inflated(rng, x, a, b, k, zeros):
    return rng.negative_binomial(k, k / (k + np.exp(a + b * x))) * (rng.random(len(x)) > zeros)


@entry(
    "counts",
    regression(_zero_inflated),
    support=COUNT,
    unit=UNIT,
    a=(REAL, 1.5),
    b=(REAL, 0.5, 5e-4),
    k=(POSITIVE, 3.0),
    zeros=(SHARE, 0.3),
)
def zero_inflated_regression(p, y, x):
    mu, k = exp(p["a"] + p["b"] * x[0]), p["k"]
    count = (
        gammaln(y + k)
        - gammaln(k)
        - gammaln(y + 1)
        + k * log(k / (k + mu))
        + y * log(mu / (k + mu))
    )
    return log(p["zeros"] * (y == 0) + (1 - p["zeros"]) * exp(count))


# Skewed and heavy-tailed laws


@entry("skewed", scipy(lambda a, m, s: stats.skewnorm(a, m, s)), a=(REAL, 4.0), m=LOC, s=SCALE)
def skew_normal(p, y):
    z = (y - p["m"]) / p["s"]
    return log(2 / p["s"] * norm.pdf(z) * norm.cdf(p["a"] * z))


@entry("skewed", scipy(lambda df, m, s: stats.t(df, m, s)), df=(POSITIVE, 3.0), m=LOC, s=SCALE)
def student_t(p, y):
    df, z = p["df"], (y - p["m"]) / p["s"]
    constant = gammaln((df + 1) / 2) - gammaln(df / 2) - log(sqrt(df * pi) * p["s"])
    return constant - (df + 1) / 2 * log(1 + z**2 / df)


@entry(
    "skewed",
    scipy(lambda m, s, rate: stats.exponnorm(1 / (s * rate), m, s)),
    m=LOC,
    s=SCALE,
    rate=(POSITIVE, 0.3, 2e-5),
)
def exponentially_modified_normal(p, y):
    m, s, rate = p["m"], p["s"], p["rate"]
    return (
        log(rate / 2)
        + rate / 2 * (2 * m + rate * s**2 - 2 * y)
        + log(erfc((m + rate * s**2 - y) / (sqrt(2) * s)))
    )


@entry(
    "skewed",
    scipy(lambda a, b, m, s: stats.johnsonsu(a, b, m, s)),
    a=(REAL, -1.0),
    b=(POSITIVE, 1.2),
    m=LOC,
    s=SCALE,
)
def johnson_su(p, y):
    z = (y - p["m"]) / p["s"]
    return (
        log(p["b"] / (p["s"] * sqrt(2 * pi * (1 + z**2))))
        - (p["a"] + p["b"] * jnp.arcsinh(z)) ** 2 / 2
    )


@entry(
    "skewed",
    scipy(lambda k, m, s: stats.laplace_asymmetric(k, m, s)),
    k=(POSITIVE, 0.6),
    m=LOC,
    s=SCALE,
)
def asymmetric_laplace(p, y):
    z = (y - p["m"]) / p["s"]
    return -log(p["s"] * (p["k"] + 1 / p["k"])) - jnp.where(z > 0, z * p["k"], -z / p["k"])


@entry(
    "skewed",
    scipy(lambda mean, shape: stats.invgauss(mean / shape, scale=shape)),
    support=POSITIVE,
    mean=SMALL,
    shape=(POSITIVE, 5.0, 1e-5),
)
def inverse_gaussian(p, y):
    return log(sqrt(p["shape"] / (2 * pi * y**3))) - p["shape"] * (y - p["mean"]) ** 2 / (
        2 * p["mean"] ** 2 * y
    )


@entry(
    "skewed",
    scipy(lambda c, k, s: stats.burr12(c, k, scale=s)),
    support=POSITIVE,
    c=(POSITIVE, 3.0),
    k=(POSITIVE, 1.2),
    s=SCALE,
)
def burr(p, y):
    c, k, z = p["c"], p["k"], y / p["s"]
    return log(c * k / p["s"] * z ** (c - 1) / (1 + z**c) ** (k + 1))


@entry(
    "skewed",
    scipy(lambda a, s: stats.fatiguelife(a, scale=s)),
    support=POSITIVE,
    a=(POSITIVE, 0.6),
    s=SMALL,
)
def birnbaum_saunders(p, y):
    root = sqrt(y / p["s"])
    return log((root + 1 / root) / (2 * p["a"] * y)) + norm.logpdf((root - 1 / root) / p["a"])


@entry(
    "skewed",
    scipy(lambda v, s: stats.rice(v / s, scale=s)),
    support=POSITIVE,
    v=(POSITIVE, 4.0, 6e4),
    s=SCALE,
)
def rice(p, y):
    v, s = p["v"], p["s"]
    return log(y / s**2 * exp(-(y**2 + v**2) / (2 * s**2)) * i0(y * v / s**2))


@entry(
    "skewed",
    scipy(lambda m, power: stats.nakagami(m, scale=np.sqrt(power))),
    support=POSITIVE,
    m=(POSITIVE, 2.0),
    power=(POSITIVE, 3.0, 1e-11),
)
def nakagami(p, y):
    m, power = p["m"], p["power"]
    return log(2 * m**m / (special.gamma(m) * power**m) * y ** (2 * m - 1)) - m * y**2 / power


@entry(
    "skewed",
    scipy(lambda c, rate: stats.gompertz(c, scale=1 / rate)),
    support=POSITIVE,
    c=(POSITIVE, 0.1),
    rate=(POSITIVE, 0.8, 1e-5),
)
def gompertz(p, y):
    c, rate = p["c"], p["rate"]
    return log(rate * c) + c + rate * y - c * exp(rate * y)


# Bounded laws


@entry(
    "bounded",
    scipy(lambda a, b: stats.beta(a, b)),
    "rare",
    support=SHARE,
    a=(POSITIVE, 4.0, 3.0),
    b=(POSITIVE, 12.0, 3000.0),
)
def beta(p, y):
    a, b = p["a"], p["b"]
    return gammaln(a + b) - gammaln(a) - gammaln(b) + (a - 1) * log(y) + (b - 1) * log(1 - y)


@entry(
    "bounded",
    lambda rng, n, a, b: rng.beta(1, b, n) ** (1 / a),
    "rare",
    support=SHARE,
    a=(POSITIVE, 2.0),
    b=(POSITIVE, 12.0, 1e5),
)
def kumaraswamy(p, y):
    a, b = p["a"], p["b"]
    return log(a * b * y ** (a - 1) * (1 - y**a) ** (b - 1))


@entry(
    "bounded",
    lambda rng, n, m, s: 100 / (1 + np.exp(-rng.normal(m, s, n))),
    "rare",
    support=C.interval(0.0, 100.0),
    m=(REAL, -1.0, -8.0),
    s=(POSITIVE, 0.5),
)
def logit_normal(p, y):
    return norm.logpdf(log(y / (100 - y)), p["m"], p["s"]) + log(100 / (y * (100 - y)))


@entry(
    "bounded",
    scipy(lambda m, s: stats.truncnorm(-m / s, np.inf, m, s)),
    support=POSITIVE,
    m=(REAL, 1.5, 2e4),
    s=SCALE,
)
def truncated_normal(p, y):
    return norm.logpdf(y, p["m"], p["s"]) - log(1 - norm.cdf(-p["m"] / p["s"]))


def _truncated_gamma(rng, n, k, s):
    law = stats.gamma(k, scale=s)
    return law.ppf(rng.random(n) * law.cdf(10))


@entry(
    "bounded",
    _truncated_gamma,
    support=C.interval(0.0, 10.0),
    k=(POSITIVE, 3.0),
    s=(POSITIVE, 2.0, 2e-4),
)
def truncated_gamma(p, y):
    k, s = p["k"], p["s"]
    return (k - 1) * log(y) - y / s - k * log(s) - gammaln(k) - log(gammainc(k, 10 / s))


@entry(
    "bounded",
    scipy(lambda a, b: stats.betabinom(60, a, b)),
    "rare",
    support=C.integer_interval(0, 60),
    a=(POSITIVE, 4.0, 1.0),
    b=(POSITIVE, 16.0, 20.0),
)
def beta_binomial(p, y):
    ways = gammaln(61.0) - gammaln(y + 1) - gammaln(61 - y)
    return ways + betaln(y + p["a"], 60 - y + p["b"]) - betaln(p["a"], p["b"])


# Angles. The second set of units has its angles in [0, 2π), and its mode near ±π.

ORIGIN, DIRECTION = (None, -np.pi, 0.0), (ANGLE, 1.0, 3.1)


def angles(draw):
    return lambda rng, n, low, **truth: (draw(rng, n, **truth) - low) % (2 * np.pi) + low


@entry(
    "circular",
    angles(lambda rng, n, m, k: rng.vonmises(m, k, n)),
    "rare",
    support=ANGLE,
    low=ORIGIN,
    m=DIRECTION,
    k=(POSITIVE, 6.0, 200.0),
)
def von_mises(p, y):
    return p["k"] * cos(y - p["m"]) - log(2 * pi * i0(p["k"]))


@entry(
    "circular",
    angles(lambda rng, n, m, r: m - np.log(r) * rng.standard_cauchy(n)),
    "rare",
    support=ANGLE,
    low=ORIGIN,
    m=DIRECTION,
    r=(SHARE, 0.9, 0.97),
)
def wrapped_cauchy(p, y):
    return log((1 - p["r"] ** 2) / (2 * pi * (1 + p["r"] ** 2 - 2 * p["r"] * cos(y - p["m"]))))


@entry(
    "circular",
    angles(lambda rng, n, m, s: rng.normal(m, s, n)),
    "rare",
    support=ANGLE,
    low=ORIGIN,
    m=DIRECTION,
    s=(POSITIVE, 0.5, 0.02),
)
def wrapped_normal(p, y):
    return log(norm.pdf(y + 2 * pi * jnp.arange(-3, 4), p["m"], p["s"]).sum())


def _circular_regression(rng, x, m, b, k):
    return rng.vonmises(m + 2 * np.arctan(b * x), k)


@entry(
    "circular",
    regression(_circular_regression),
    "opposite",
    support=ANGLE,
    unit=UNIT,
    m=DIRECTION,
    b=(REAL, 0.5, 5e-4),
    k=(POSITIVE, 8.0),
)
def circular_regression(p, y, x):
    return p["k"] * cos(y - p["m"] - 2 * jnp.arctan(p["b"] * x[0])) - log(2 * pi * i0(p["k"]))


# Extreme values


@entry(
    "extreme", scipy(lambda xi, m, s: stats.genextreme(-xi, m, s)), xi=(REAL, 0.2), m=LOC, s=SCALE
)
def generalised_extreme_value(p, y):
    t = (1 + p["xi"] * (y - p["m"]) / p["s"]) ** (-1 / p["xi"])
    return -log(p["s"]) + (p["xi"] + 1) * log(t) - t


@entry(
    "extreme",
    scipy(lambda xi, s: stats.genpareto(xi, 0, s)),
    support=POSITIVE,
    xi=(REAL, 0.25),
    s=SMALL,
)
def generalised_pareto(p, y):
    return -log(p["s"]) - (1 / p["xi"] + 1) * log(1 + p["xi"] * y / p["s"])


@entry(
    "extreme",
    scipy(lambda a, s: stats.invweibull(a, scale=s)),
    support=POSITIVE,
    a=(POSITIVE, 3.0),
    s=SCALE,
)
def frechet(p, y):
    z = y / p["s"]
    return log(p["a"] / p["s"] * z ** (-1 - p["a"]) * exp(-(z ** -p["a"])))


@entry(
    "extreme",
    scipy(lambda k, m, s: stats.weibull_min(k, m, s)),
    support=lambda p: (p["m"], None),
    k=(POSITIVE, 2.5),
    m=LOC,
    s=SCALE,
)
def shifted_weibull(p, y):
    z = (y - p["m"]) / p["s"]
    return log(p["k"] / p["s"]) + (p["k"] - 1) * log(z) - z ** p["k"]


@entry(
    "extreme",
    regression(lambda rng, x, a, b, s: rng.gumbel(a + b * x, s)),
    unit=UNIT,
    a=LOC,
    b=(REAL, 1.0, 30.0),
    s=SCALE,
)
def gumbel_trend(p, y, x):
    z = (y - p["a"] - p["b"] * x[0]) / p["s"]
    return log(exp(-z - exp(-z)) / p["s"])


# Copulas. They have no units, so the second set has another strength of dependence.


def _clayton(rng, n, t):
    return (1 + rng.exponential(size=(n, 2)) / rng.gamma(1 / t, size=(n, 1))) ** (-1 / t)


@entry("copula", _clayton, "discordant", support=SQUARE, t=(POSITIVE, 2.0, 5.0))
def clayton(p, u):
    t = p["t"]
    return log(1 + t) - (1 + t) * log(u).sum() - (2 + 1 / t) * log((u**-t).sum() - 1)


def _frank(rng, n, t):
    u, w = rng.random((2, n))
    v = -np.log1p(w * np.expm1(-t) / (w + (1 - w) * np.exp(-t * u))) / t
    return np.column_stack([u, v])


@entry("copula", _frank, "discordant", support=SQUARE, t=(REAL, 8.0, 14.0))
def frank(p, u):
    t = p["t"]
    return log(
        t * (1 - exp(-t)) * exp(-t * u.sum()) / (1 - exp(-t) - (1 - exp(-t * u)).prod()) ** 2
    )


def _gumbel_copula(rng, n, t):
    frailty = stats.levy_stable(1 / t, 1, scale=np.cos(np.pi / (2 * t)) ** t).rvs(
        (n, 1), random_state=rng
    )
    return np.exp(-((rng.exponential(size=(n, 2)) / frailty) ** (1 / t)))


@entry("copula", _gumbel_copula, "discordant", support=SQUARE, t=(C.greater_than(1.0), 2.0, 3.5))
def gumbel_copula(p, u):
    t, w = p["t"], -log(u)
    total = (w**t).sum()
    root = total ** (1 / t)
    return log(exp(-root) / u.prod() * w.prod() ** (t - 1) * total ** (1 / t - 2) * (root + t - 1))


def _normal_copula(rng, n, r):
    return stats.norm.cdf(rng.multivariate_normal([0, 0], [[1, r], [r, 1]], n))


@entry("copula", _normal_copula, "discordant", support=SQUARE, r=(CORRELATION, 0.7, 0.9))
def normal_copula(p, u):
    r, z = p["r"], norm.ppf(u)
    return -log(1 - r**2) / 2 - (r**2 * (z**2).sum() - 2 * r * z.prod()) / (2 * (1 - r**2))


# Peaks on backgrounds. Any value inside the window is plausible, so outliers lie beyond it.


def _normal_peak(rng, n, share, at, width, tau):
    background = stats.truncexpon(60 / tau, 100, tau).rvs(n, random_state=rng)
    return np.where(rng.random(n) < share, rng.normal(at, width, n), background)


@entry(
    "peak",
    _normal_peak,
    support=C.interval(100.0, 160.0),
    share=(SHARE, 0.2, 0.1),
    at=(REAL, 125.0, 150.0),
    width=(POSITIVE, 2.0, 0.1),
    tau=(POSITIVE, 30.0),
)
def normal_on_exponential(p, y):
    window = norm.cdf(160, p["at"], p["width"]) - norm.cdf(100, p["at"], p["width"])
    background = exp(-(y - 100) / p["tau"]) / (p["tau"] * (1 - exp(-60 / p["tau"])))
    return log(
        p["share"] * norm.pdf(y, p["at"], p["width"]) / window + (1 - p["share"]) * background
    )


def _resonance(rng, n, share, at, width):
    law = stats.cauchy(at, width)
    peak = law.ppf(rng.uniform(*law.cdf([0, 1000]), n))
    return np.where(rng.random(n) < share, peak, rng.uniform(0, 1000, n))


@entry(
    "peak",
    _resonance,
    support=C.interval(0.0, 1000.0),
    share=(SHARE, 0.3),
    at=(REAL, 770.0, 91.0),
    width=(POSITIVE, 30.0, 0.05),
)
def resonance_on_flat(p, y):
    at, width = p["at"], p["width"]
    window = jnp.arctan((1000 - at) / width) + jnp.arctan(at / width)
    return log(p["share"] * width / ((y - at) ** 2 + width**2) / window + (1 - p["share"]) / 1000)


def _line(rng, n, share, at, width, tau):
    return np.where(
        rng.random(n) < share, rng.lognormal(np.log(at), width, n), rng.exponential(tau, n)
    )


@entry(
    "peak",
    _line,
    support=POSITIVE,
    share=(SHARE, 0.25),
    at=(POSITIVE, 6.0, 6e-6),
    width=(POSITIVE, 0.04),
    tau=(POSITIVE, 4.0, 4e-6),
)
def line_on_continuum(p, y):
    line = norm.pdf(log(y), log(p["at"]), p["width"]) / y
    return log(p["share"] * line + (1 - p["share"]) * exp(-y / p["tau"]) / p["tau"])


# Regressions. A wrong class is plausible unless its x is extreme, so those outliers have leverage.


def _ordinal(rng, x, cuts, b):
    return np.searchsorted(cuts, b * x + rng.logistic(size=len(x)))


@entry(
    "regression",
    regression(_ordinal),
    "leverage",
    support=C.integer_interval(0, 3),
    unit=UNIT,
    cuts=(C.ordered_vector, [-1.0, 0.5, 2.0]),
    b=(REAL, 1.5, 1.5e-3),
)
def ordinal_logit(p, y, x):
    below = jnp.concatenate([jnp.zeros(1), sigmoid(p["cuts"] - p["b"] * x[0]), jnp.ones(1)])
    return log(jnp.diff(below)[y.astype(int)])


def _multinomial(rng, x, a, b):
    utility = np.column_stack([0 * x, a + np.outer(x, b)])
    return (utility + rng.gumbel(size=utility.shape)).argmax(1)


@entry(
    "regression",
    regression(_multinomial),
    "leverage",
    support=C.integer_interval(0, 2),
    unit=UNIT,
    a=(REAL, [0.5, -0.5]),
    b=(REAL, [1.0, 2.0], [1e-3, 2e-3]),
)
def multinomial_logit(p, y, x):
    odds = jnp.append(1.0, exp(p["a"] + p["b"] * x[0]))
    return log(odds[y.astype(int)] / odds.sum())


def _switching(rng, x, share, a, b, s):
    return rng.normal(np.where(rng.random(len(x)) < share, a + b * x, 0), s)


@entry(
    "regression",
    regression(_switching),
    unit=UNIT,
    share=(SHARE, 0.6),
    a=(REAL, 8.0, 4e5),
    b=(REAL, 2.0, 100.0),
    s=(POSITIVE, 1.0, 2e4),
)
def switching_regression(p, y, x):
    moved = norm.pdf(y, p["a"] + p["b"] * x[0], p["s"])
    return log(p["share"] * moved + (1 - p["share"]) * norm.pdf(y, 0, p["s"]))


def _log_logistic(rng, x, a, b, k):
    return np.exp(a + b * x + rng.logistic(size=len(x)) / k)


@entry(
    "regression",
    regression(_log_logistic),
    support=POSITIVE,
    unit=UNIT,
    a=(REAL, 1.0, 14.0),
    b=(REAL, 0.5, 5e-4),
    k=(POSITIVE, 4.0),
)
def log_logistic_regression(p, y, x):
    k, s = p["k"], exp(p["a"] + p["b"] * x[0])
    return log(k / s * (y / s) ** (k - 1) / (1 + (y / s) ** k) ** 2)


# Densities whose constants are left to `normalize`


def _conway_maxwell(rng, n, rate, decay):
    y = np.arange(5000)
    log_f = y * np.log(rate) - decay * np.cumsum(np.log(np.maximum(y, 1)))
    f = np.exp(log_f - log_f.max())
    return rng.choice(y, n, p=f / f.sum())


@entry(
    "unnormalised",
    _conway_maxwell,
    support=COUNT,
    normalize=True,
    rate=(POSITIVE, 3.0, 8.0),
    decay=(POSITIVE, 0.7, 0.5),
)
def conway_maxwell_poisson(p, y):
    return y * log(p["rate"]) - p["decay"] * gammaln(y + 1)


@entry(
    "unnormalised",
    scipy(lambda k, m, s: stats.gennorm(k, m, s)),
    normalize=True,
    k=(POSITIVE, 3.0),
    m=LOC,
    s=SCALE,
)
def subbotin(p, y):
    return -(abs((y - p["m"]) / p["s"]) ** p["k"])


@entry(
    "unnormalised",
    scipy(lambda k, b, s: stats.geninvgauss(k, b, scale=s)),
    support=POSITIVE,
    normalize=True,
    k=(None, 1.0),
    b=(POSITIVE, 1.5),
    s=SMALL,
)
def hyperbola(p, y):
    return -p["b"] * (y / p["s"] + p["s"] / y) / 2


def _skewed_angle(y, m, k, skew):
    return k * np.cos(y - m) + np.log1p(skew * np.sin(y - m))


@entry(
    "unnormalised",
    angles(by_rejection(_skewed_angle, -np.pi, np.pi)),
    "rare",
    support=ANGLE,
    normalize=True,
    low=ORIGIN,
    m=DIRECTION,
    k=(POSITIVE, 4.0),
    skew=(None, 0.8),
)
def sine_skewed_von_mises(p, y):
    return p["k"] * cos(y - p["m"]) + log(1 + 0.8 * sin(y - p["m"]))


def _conditionals(y, s, c):
    return -((y / s) ** 2).sum(-1) / 2 - c * (y / s).prod(-1) ** 2


_BOX = [lambda s, c, side=side: np.full(2, side * s) for side in (-6, 6)]


@entry(
    "unnormalised",
    by_rejection(_conditionals, *_BOX),
    support=C.real_vector,
    normalize=True,
    s=SCALE,
    c=(POSITIVE, 0.3),
)
def normal_conditionals(p, y):
    return -((y / p["s"]) ** 2).sum() / 2 - p["c"] * (y / p["s"]).prod() ** 2
