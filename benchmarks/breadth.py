"""Warm times of every family, feature and interface at two sizes, beside a classical tool.

python -m benchmarks.breadth [--rows 300 300000] [NAME ...]

A twentieth of y are gross errors where the family has room for them. Each fit has its errors.
"""

import argparse
import subprocess
import sys
import time
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpyro.distributions.constraints import positive, real
from scipy import optimize, special, stats
from sklearn import linear_model, mixture

import l2ejax as l2
from benchmarks.curves import ADDITION
from benchmarks.tables import header, row
from l2ejax.sklearn import RobustRegressor

LINE, MEMBERS = l2.Regression(l2.Normal()), 100
OWN = l2.Density(lambda p, y: norm.logpdf(y, p["m"], p["s"]), {"m": real, "s": positive})


class Data(NamedTuple):
    rng: Any
    X: np.ndarray
    eta: np.ndarray
    bad: np.ndarray

    @classmethod
    def of(cls, rows):
        rng = np.random.default_rng(rows)
        X = rng.normal(size=(rows, 4))
        return cls(rng, X, 1 + X @ [0.4, -0.3, 0.2, 0], rng.random(rows) < 0.05)

    def normal(self):
        return self.rng.normal(self.eta) + 20 * self.bad

    def frame(self, y):
        groups = np.arange(len(y)) // 10
        return pd.DataFrame(self.X, columns=list("abcd")).assign(y=y, g=groups)


def least_squares(y, X):
    return sm.OLS(y, sm.add_constant(X)).fit().bse


def glm(family):
    return lambda y, X: sm.GLM(y, sm.add_constant(X), family).fit().bse


def regression(family, draw, peer=least_squares, gross=lambda y: 30 * np.abs(y).max()):
    def case(d):
        y = draw(d.rng, d.eta)
        y = np.where(d.bad, gross(y), y)
        return partial(l2.fit, l2.Regression(family), y, d.X), partial(peer, y, d.X)

    return case


def alone(family, law, **fixed):
    def case(d):
        y = law.rvs(len(d.bad), d.rng)
        y = np.where(d.bad, 30 * y.max(), y)
        return partial(l2.fit, family, y), partial(law.dist.fit, y, **fixed)

    return case


def with_line(call, peer=least_squares):
    """`call(y, X, frame)` for a normal y."""

    def case(d):
        y = d.normal()
        return partial(call, y, d.X, d.frame(y)), partial(peer, y, d.X)

    return case


def after_fit(call, peer):
    def case(d):
        y = d.normal()
        fit, classical = l2.fit(LINE, y, d.X), sm.OLS(y, sm.add_constant(d.X)).fit()
        return partial(call, fit, d.X), partial(peer, classical, d.X)

    return case


def after_counts(call, peer):
    """`peer(y, size, probability)` is at the true negative binomial."""

    def case(d):
        law = 3, 3 / (3 + np.exp(d.eta))
        y = d.rng.negative_binomial(*law)
        fit = l2.fit(l2.Regression(l2.NegativeBinomial()), y, d.X)
        return partial(call, fit, d.X), partial(peer, y, *law)

    return case


def censored(d):
    time, end = np.exp(d.eta) * d.rng.weibull(2, len(d.eta)), d.rng.exponential(6, len(d.eta))
    y, event = np.minimum(time, end) * np.where(d.bad, 1000, 1), time < end
    ours = partial(l2.fit, l2.Regression(l2.Weibull()), l2.Censored.right(y, event), d.X)
    return ours, partial(weibull_regression, y, sm.add_constant(d.X), event)


def weibull_regression(y, X, event):
    """Maximum likelihood by BFGS with exact gradients."""

    def loss(a):
        z = (np.log(y) - X @ a[1:]) * np.exp(a[0])
        pull = np.exp(z) - event
        slopes = np.append(pull @ z - event.sum(), -np.exp(a[0]) * pull @ X)
        return (np.exp(z).sum() - event @ (z + a[0])) / len(y), slopes / len(y)

    return optimize.minimize(loss, np.zeros(1 + X.shape[1]), jac=True)


def clusters(dimension):
    def case(d):
        y = d.X[:, :dimension] + 5 * d.rng.integers(3, size=(len(d.X), 1)) + 50 * d.bad[:, None]
        family = l2.Normal() if dimension == 1 else l2.MultivariateNormal()
        peer = mixture.GaussianMixture(3, n_init=10, random_state=0)
        return partial(l2.fit, l2.Mixture(family, 3), y), partial(peer.fit, y)

    return case


def two_lines(d):
    y = np.where(d.rng.random(len(d.X)) < 0.4, 6 - d.eta, d.eta) + (d.normal() - d.eta) / 2
    return partial(l2.fit, l2.Mixture(LINE, 2), y, d.X), partial(least_squares, y, d.X)


def decay(d):
    def mean(p, x):
        return p["top"] * np.e ** (-p["rate"] * x[0])

    x = np.abs(d.X[:, 0])
    y = 5 * np.exp(-x) + 0.2 * (d.normal() - d.eta)
    model = l2.Regression(l2.Normal(), function=mean, parameters={"top": real, "rate": positive})
    peer = partial(optimize.curve_fit, lambda x, top, rate: top * np.exp(-rate * x), x, y)
    return partial(l2.fit, model, y, x), peer


def counts(rng, eta):
    return rng.poisson(np.exp(eta))


def formula(text, **options):
    return with_line(lambda y, X, frame: l2.fit_formula(text, frame, **options))


LOG = sm.families.links.Log()
FITS = {
    "Normal": regression(l2.Normal(), lambda r, eta: r.normal(eta)),
    "Laplace": regression(
        l2.Laplace(),
        lambda r, eta: r.laplace(eta),
        lambda y, X: sm.QuantReg(y, sm.add_constant(X)).fit(),
    ),
    "Logistic": regression(l2.Logistic(), lambda r, eta: r.logistic(eta)),
    "Cauchy": regression(l2.Cauchy(), lambda r, eta: eta + r.standard_cauchy(len(eta))),
    "StudentT": regression(l2.StudentT(), lambda r, eta: eta + r.standard_t(4, len(eta))),
    "Gumbel": alone(l2.Gumbel(), stats.gumbel_r(3)),
    "ExponentialPower": alone(l2.ExponentialPower(), stats.gennorm(3)),
    "LogNormal": regression(l2.LogNormal(), lambda r, eta: r.lognormal(eta, 0.5)),
    "Exponential": regression(
        l2.Exponential(), lambda r, eta: r.exponential(np.exp(eta)), glm(sm.families.Gamma(LOG))
    ),
    "Gamma": regression(
        l2.Gamma(), lambda r, eta: r.gamma(3, np.exp(eta) / 3), glm(sm.families.Gamma(LOG))
    ),
    "Weibull": alone(l2.Weibull(), stats.weibull_min(2), floc=0),
    "Beta": regression(
        l2.Beta(),
        lambda r, eta: r.beta(20 * special.expit(eta), 20 * special.expit(-eta)),
        glm(sm.families.Binomial()),
        lambda y: 1e-4,
    ),
    "VonMises": regression(l2.VonMises(), lambda r, eta: r.vonmises(eta, 20), gross=lambda y: -2),
    "Poisson": regression(l2.Poisson(), counts, glm(sm.families.Poisson())),
    "Binomial": regression(
        l2.Binomial(),
        lambda r, eta: r.binomial(1, special.expit(eta)),
        glm(sm.families.Binomial()),
        lambda y: y,
    ),
    "NegativeBinomial": regression(
        l2.NegativeBinomial(),
        lambda r, eta: r.negative_binomial(3, 3 / (3 + np.exp(eta))),
        lambda y, X: sm.NegativeBinomial(y, sm.add_constant(X)).fit(disp=0).bse,
    ),
    "Geometric": regression(
        l2.Geometric(),
        lambda r, eta: r.geometric(special.expit(-eta)) - 1,
        glm(sm.families.NegativeBinomial(alpha=1)),
    ),
    "zeros": regression(
        l2.ZeroInflated(l2.Poisson()),
        lambda r, eta: counts(r, eta) * (r.random(len(eta)) > 0.3),
        lambda y, X: sm.ZeroInflatedPoisson(y, sm.add_constant(X)).fit(disp=0).bse,
    ),
    "never zero": regression(
        l2.Truncated(l2.Poisson(), low=1),
        lambda r, eta: stats.poisson(np.exp(eta)).ppf(r.uniform(np.exp(-np.exp(eta)), 1)),
        lambda y, X: sm.TruncatedLFPoisson(y, sm.add_constant(X)).fit(disp=0).bse,
    ),
    "truncated": regression(
        l2.Truncated(l2.Normal(), low=0),
        lambda r, eta: stats.truncnorm(-eta, np.inf, eta).rvs(random_state=r),
    ),
    "censoring": censored,
    "mixture": clusters(1),
    "vector mixture": clusters(4),
    "two lines": two_lines,
    "Density": alone(OWN, stats.norm(3)),
    "curve": decay,
    "lasso": with_line(
        lambda y, X, _: l2.fit(LINE, y, X, penalty=l2.Lasso()),
        lambda y, X: linear_model.LassoCV().fit(X, y),
    ),
    "Trimmed": with_line(lambda y, X, _: l2.fit(LINE, y, X, criterion=l2.Trimmed())),
    "absorbed": formula("y ~ a + b + c + d | g"),
    "random": formula("y ~ a + b + c + d + (1 | g)"),
    "smooth": formula("y ~ s(a) + b + c + d"),
    "predictors": formula("y ~ a + b + c + d", predictors={"scale": "a"}),
    "fit_formula": formula("y ~ a + b + c + d"),
    "Chunks": with_line(lambda y, X, _: l2.fit(LINE, l2.Chunks(lambda: [(y, X)]))),
    "scikit-learn": with_line(lambda y, X, _: RobustRegressor().fit(X, y)),
    "summary": after_fit(
        lambda fit, X: fit.clustered(X[:, 0] // 0.1).summary(), lambda fit, X: fit.summary()
    ),
    "predict": after_fit(
        lambda fit, X: fit.predict(X, interval="confidence"),
        lambda fit, X: fit.get_prediction(sm.add_constant(X)).conf_int(),
    ),
    "outliers of counts": after_counts(lambda fit, X: fit.outliers(), stats.nbinom.sf),
    "quantiles of counts": after_counts(
        lambda fit, X: fit.quantile(0.9, X), lambda _, *law: stats.nbinom.ppf(0.9, *law)
    ),
}
BY_MEMBER = {
    "fit_many": with_line(lambda y, X, _: l2.fit_many(LINE, np.tile(y, (MEMBERS, 1)), X)),
    "bootstrap": after_fit(
        lambda fit, X: l2.bootstrap(fit, MEMBERS),
        lambda fit, X: least_squares(fit.model.endog, X),
    ),
}


def warm(call):
    """The quicker of two calls after the first, or of one if it is slow."""
    times = []
    while len(times) < 2 or (len(times) < 3 and times[-1] < 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def cell(name, rows):
    ours, theirs = (FITS | BY_MEMBER)[name](Data.of(rows))
    if name in BY_MEMBER and rows > 10**4:
        return ""
    own = warm(ours) / (MEMBERS if name in BY_MEMBER else 1)
    return f"{own:.3f} / {warm(theirs):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*FITS, *BY_MEMBER])
    parser.add_argument("--rows", nargs="*", type=int, default=[300, 300_000])
    given = parser.parse_args()
    warnings.simplefilter("ignore")  # the classical tools often fail to converge on such data
    addition = warm(partial(subprocess.run, [sys.executable, "-c", ADDITION], check=True))
    print(f"A new process compiles one addition in {addition:.2f} s.")
    header("seconds, ours / classical", *(f"{rows:,} rows" for rows in given.rows))
    for name in given.names:
        row(name, *(cell(name, rows) for rows in given.rows))


if __name__ == "__main__":
    main()
