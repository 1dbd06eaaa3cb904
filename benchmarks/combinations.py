"""Every model under every criterion: alone, in a batch and streamed.

python -m benchmarks.combinations [row ...] [--criteria NAME ...]

Each cell says whether the fitted density is near the true one and the three routes agree, or why
the fit was refused. A row is named as printed, or by its first word. Nearly all of the time
goes on compiling.
"""

import argparse

import jax
import numpy as np
from jax.scipy import stats
from numpyro import distributions
from numpyro.distributions import constraints

import l2ejax as l2
from benchmarks.tables import header, row

CRITERIA = {
    "DPD": None,
    "Trimmed": l2.Trimmed(),
    "LeastQuantile": l2.LeastQuantile(),
    "Hellinger": l2.Hellinger(),
}
PLACE, PLANE = {"loc": 3.0, "scale": 2.0}, {"intercept": 1.0, "coef": np.array([0.5, -0.3])}
MATRIX = np.array([[2.0, 1.0], [1.0, 3.0]])
TWO = {"weights": np.array([0.4, 0.6]), "loc": np.array([0.0, 6.0]), "scale": np.ones(2)}
LINES = {"weights": TWO["weights"], "intercept": TWO["loc"], "coef": np.eye(2), "scale": np.ones(2)}
ANGLE = {"loc": 3.0, "concentration": 4.0}
TRUTHS = {
    l2.Normal(): PLACE,
    l2.Laplace(): PLACE,
    l2.Cauchy(): PLACE,
    l2.Logistic(): PLACE,
    l2.Gumbel(): PLACE,
    l2.LogNormal(): {"loc": 1.0, "scale": 0.5},
    l2.StudentT(): PLACE | {"df": 4.0},
    l2.ExponentialPower(): PLACE | {"power": 1.5},
    l2.Exponential(): {"scale": 2.0},
    l2.Gamma(): {"shape": 3.0, "scale": 2.0},
    l2.Weibull(): {"shape": 2.0, "scale": 2.0},
    l2.Beta(): {"a": 3.0, "b": 5.0},
    l2.VonMises(): ANGLE,
    l2.Uniform(): {"low": 1.0, "high": 4.0},
    l2.Poisson(): {"rate": 8.0},
    l2.NegativeBinomial(): {"mean": 12.0, "dispersion": 0.3},
    l2.Geometric(): {"prob": 0.15},
    l2.LogSeries(): {"prob": 0.9},
    l2.Binomial(): {"prob": 0.3, "trials": 30.0},
    l2.MultivariateNormal(): {"loc": np.ones(2), "cov": MATRIX},
    l2.MultivariateStudentT(): {"loc": np.ones(2), "scale_matrix": MATRIX, "df": 5.0},
    l2.Regression(l2.Normal()): PLANE | {"scale": 1.0},
    l2.Regression(l2.Poisson()): PLANE,
    l2.Regression(l2.Gamma()): PLANE | {"shape": 3.0},
    l2.Regression(l2.Binomial()): PLANE | {"trials": 1.0},
    l2.Mixture(l2.Normal(), 2): TWO,
    l2.Mixture(l2.Regression(l2.Normal()), 2): LINES,
    l2.Partial(l2.Normal()): PLACE | {"mass": 1.0},
    l2.Truncated(l2.Normal(), 0.0, 8.0): PLACE | {"low": 0.0, "high": 8.0},
    l2.ZeroInflated(l2.Poisson()): {"rate": 8.0, "zero_prob": 0.2},
    l2.ZeroInflated(l2.Gamma()): {"shape": 3.0, "scale": 2.0, "zero_prob": 0.2},
}
LOGISTIC = l2.Density(
    lambda p, y: stats.logistic.logpdf(y, p["loc"], p["scale"]),
    {"loc": constraints.real, "scale": constraints.positive},
)
VON_MISES = l2.Density(
    lambda p, y: stats.vonmises.logpdf(y - p["loc"], p["concentration"]),
    {"loc": constraints.circular, "concentration": constraints.positive},
    constraints.circular,
)
ROWS = {repr(model).replace("()", ""): (model, truth) for model, truth in TRUTHS.items()} | {
    "Censored(Weibull)": (l2.Weibull(), TRUTHS[l2.Weibull()], 2.5),
    "Density(logistic)": (LOGISTIC, PLACE),
    "Density(angle)": (VON_MISES, ANGLE),
    "from_numpyro(Gumbel)": (l2.from_numpyro(distributions.Gumbel), PLACE),
}
"""The arguments of `verdict`, by name."""


def draw(model, truth, count):
    """y, X or None, and the true log density of each row."""
    linked = "coef" in truth
    X = np.random.default_rng(0).standard_normal((count, 2)) if linked else None

    def one(key, x):
        params = truth | ({"X": x} if linked else {})
        y = model.sample(params, key)
        return y, model.log_density(params, y)

    with jax.enable_x64(True):
        y, log_f = jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), count), X)
    return np.array(y), X, np.array(log_f)


def verdict(criterion, model, truth, censored_at=None):
    y, X, log_f = draw(model, truth, 3000)
    options = {"criterion": criterion, "fixed": {k: truth[k] for k in truth.keys() & {"trials"}}}

    def part(start, stop):
        seen = y[start:stop]
        if censored_at:
            seen = l2.Censored.right(np.minimum(seen, censored_at), seen < censored_at)
        return seen, None if X is None else X[start:stop]

    def near(fit, nats):
        """The excess of the true log density over the fitted one, with far rows bounded."""
        return np.mean(np.minimum(log_f - fit.log_density(y, X), 3)) < nats

    def batched():
        ys, Xs = zip(part(0, 250), part(250, 500), strict=True)
        fits = l2.fit_many(model, list(ys), None if X is None else list(Xs), **options)
        alone = l2.fit(model, *part(0, 250), **options).params
        return all(np.allclose(fits.params[k][0], alone[k], 1e-5, 1e-6) for k in fits.stderr)

    chunks = l2.Chunks([part(start, start + 700) for start in range(0, 3000, 700)])
    routes = {
        "alone": lambda: near(l2.fit(model, *part(0, 250), **options), 0.15),
        "batched": batched,
        "streamed": lambda: near(l2.fit(model, chunks, **options), 0.05),
    }
    faults = {}
    for name, route in routes.items():
        try:
            if not route():
                faults.setdefault("WRONG", []).append(name)
        except (l2.InputError, l2.FitError) as error:
            faults.setdefault(str(error), []).append(name)
    return "; ".join(f"{', '.join(names)}: {text}" for text, names in faults.items()) or "yes"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="by default all")
    parser.add_argument("--criteria", nargs="+", choices=CRITERIA, default=CRITERIA)
    options = parser.parse_args()
    names = {name: {name, name.partition("(")[0]} for name in ROWS}
    wanted = set(options.rows or ROWS)
    if unknown := wanted.difference(*names.values()):
        parser.error(f"there is no {min(unknown)}. Choose among {'; '.join(ROWS)}.")
    header("model", *options.criteria)
    for name, arguments in ROWS.items():
        if names[name] & wanted:
            row(name, *(verdict(CRITERIA[each], *arguments) for each in options.criteria))
            jax.clear_caches()


if __name__ == "__main__":
    main()
