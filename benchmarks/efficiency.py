"""What the default costs on clean data, and what outliers cost it, against the likelihood.

python -m benchmarks.efficiency [--replicates 400] [regression families leverage spread]
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats
from scipy.special import expit

import l2ejax as l2
from benchmarks.tables import header, row

LINE = l2.Regression(l2.Normal())
DIRTY = {
    "t₃ errors": (0, 0, 0, stats.t(3)),
    **{f"10% shifted by {by}": (0.1, by, 0) for by in (3, 4, 6)},
    **{f"20% shifted by {by}": (0.2, by, 0) for by in (4, 6, 50)},
    **{f"{share:.0%} shifted by 8": (share, 8, 0) for share in (0.3, 0.4)},
    "10% moved 5 in x and 6 in y": (0.1, 6, 5),
}
SPREADS = [
    *((100, 0.2, 3), (100, 0.2, 30), (300, 1 / 3, 10), (1000, 0.02, 3), (1000, 0.02, 30)),
    *((100_000, 0.02, 10), (100, 0, 10), (100_000, 0, 10)),
]
LMROB = """
suppressMessages(library(robustbase))
size <- as.integer(commandArgs(TRUE)[2:4])
data <- array(readBin(commandArgs(TRUE)[1], "double", prod(size)), size)
set.seed(1)
cat(apply(data, 3, function(one) coef(suppressWarnings(lmrob(one[1, ] ~ t(one[-1, ]))))))
"""


def coefficients(values):
    return np.concatenate([values["intercept"][:, None], values["coef"]], 1)


def lines(rng, replicates, n, p, share=0.0, in_y=0.0, in_x=0.0, noise=stats.norm):
    """Regressions whose true coefficients are 0, and how many of their first rows are bad."""
    x, bad = rng.standard_normal((replicates, n, p - 1)), round(share * n)
    y = noise.rvs(size=(replicates, n), random_state=rng)
    y[:, :bad] += in_y
    x[:, :bad, 0] += in_x
    return y, x, bad


def least_squares(y, x, bad):
    """Its mean squared error on the good rows."""
    design = np.insert(x, 0, 1, axis=-1)[:, bad:]
    return np.mean((np.linalg.pinv(design) @ y[:, bad:, None]) ** 2)


def lmrob(y, x):
    if not shutil.which("Rscript"):
        return np.nan
    data = np.concatenate([y[..., None], x], -1)
    with tempfile.TemporaryDirectory() as folder:
        data.tofile(path := Path(folder, "data"))
        command = ["Rscript", "-e", LMROB, path, *map(str, data.shape[::-1])]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return np.nanmean(np.array(output.replace("NA", "nan").split(), float) ** 2)


def clean_regression(n, p, replicates):
    """Squared error over least squares', the median scale, the share under half, and coverage."""
    y, x, _ = lines(np.random.default_rng([1, n, p]), replicates, n, p)
    fits = l2.fit_many(LINE, y, x)
    scale, ends = fits.params["scale"], coefficients(fits.conf_int())
    error = np.mean(coefficients(fits.params) ** 2) / least_squares(y, x, 0)
    return error, np.median(scale), np.mean(~(scale > 0.5)), np.mean(ends.prod(-1) < 0)


def dirty_regression(name, replicates, peer=lmrob):
    """Our squared error and the peer's, over that of least squares on the good rows."""
    rng = np.random.default_rng([2, list(DIRTY).index(name)])
    y, x, bad = lines(
        rng,
        replicates,
        100,
        5,
        *DIRTY[name],
    )
    ours = np.mean(coefficients(l2.fit_many(LINE, y, x).params) ** 2)
    return np.array([ours, peer(y, x)]) / least_squares(y, x, bad)


def _located(law):
    return lambda eta: law(loc=eta)


def _scaled(law, *shapes):
    return lambda eta: law(*shapes, scale=np.exp(eta))


def _beta(centre, precision):
    return lambda eta: stats.beta(precision * expit(centre + eta), precision * expit(-centre - eta))


def _negative_binomial(mean, size):
    return lambda eta: stats.nbinom(size, size / (size + mean * np.exp(eta)))


FAMILIES = {
    "Normal": (l2.Normal(), _located(stats.norm)),
    "Laplace": (l2.Laplace(), _located(stats.laplace)),
    "Logistic": (l2.Logistic(), _located(stats.logistic)),
    "Cauchy": (l2.Cauchy(), _located(stats.cauchy)),
    "StudentT, 3": (l2.StudentT(), lambda eta: stats.t(3, eta)),
    "Gumbel": (l2.Gumbel(), _located(stats.gumbel_r)),
    "ExponentialPower, 3": (l2.ExponentialPower(), lambda eta: stats.gennorm(3, eta)),
    "Exponential": (l2.Exponential(), _scaled(stats.expon)),
    "Gamma, 3": (l2.Gamma(), _scaled(stats.gamma, 3)),
    "Gamma, 0.15": (l2.Gamma(), _scaled(stats.gamma, 0.15)),
    "Weibull, 2": (l2.Weibull(), _scaled(stats.weibull_min, 2)),
    "Weibull, 0.4": (l2.Weibull(), _scaled(stats.weibull_min, 0.4)),
    "LogNormal, 0.5": (l2.LogNormal(), _scaled(stats.lognorm, 0.5)),
    "LogNormal, 3": (l2.LogNormal(), _scaled(stats.lognorm, 3)),
    "Beta, mean 0.3": (l2.Beta(), _beta(-0.85, 20)),
    "Beta, mean 0.03": (l2.Beta(), _beta(-3.5, 15)),
    "Poisson, 5": (l2.Poisson(), lambda eta: stats.poisson(5 * np.exp(eta))),
    "Poisson, 0.2": (l2.Poisson(), lambda eta: stats.poisson(0.2 * np.exp(eta))),
    "Binomial, 0.3": (l2.Binomial(), lambda eta: stats.binom(30, expit(eta - 0.85))),
    "Binomial, 0.01": (l2.Binomial(), lambda eta: stats.binom(30, expit(eta - 4.6))),
    "NegativeBinomial, 3": (l2.NegativeBinomial(), _negative_binomial(5, 3)),
    "NegativeBinomial, 0.3": (l2.NegativeBinomial(), _negative_binomial(5, 0.3)),
    "Geometric": (l2.Geometric(), _negative_binomial(4, 1)),
    "LogSeries": (l2.LogSeries(), lambda eta: stats.logser(expit(1.5 + eta))),
}
"""Name → the family, and the law of a row from its linear predictor."""
SLOW = l2.Beta(), l2.NegativeBinomial(), l2.Geometric(), l2.LogSeries(), l2.ExponentialPower()
"""In a regression these get an eighth of the replicates, and the others a half."""


def _flat(fits):
    return np.column_stack([value for name, value in fits.params.items() if name != "trials"])


def _spoilt(family, y, law):
    """A tenth of the rows, put far beyond the one-in-a-million point, or at the support's end."""
    y, bad = y.astype(float), y.shape[1] // 10
    far = 100 * (1 + law.isf(1e-6))
    y[:, :bad] = {l2.Beta(): 1 - 1e-6, l2.Binomial(): 30}.get(family, far)
    return y, bad


def family_rates(name, regression, replicates, n=500):
    """Efficiency and coverage on clean data, and squared error with a tenth of gross errors.

    Each is that of the worst parameter. The truth is the likelihood's mean over the samples.
    """
    (family, law), rng = FAMILIES[name], np.random.default_rng([3, list(FAMILIES).index(name)])
    x = rng.standard_normal((replicates, n, 1)) * regression
    y = law(0.5 * x[..., 0]).rvs(random_state=rng)
    model = l2.Regression(family) if regression else family
    fixed = {"trials": 30} if family == l2.Binomial() else {}

    def fits(y, start=0, criterion=None):
        own = x[:, start:] if regression else None
        return l2.fit_many(model, y[:, start:], own, fixed=fixed, criterion=criterion)

    likelihood = fits(y, 0, l2.MLE())
    truth = _flat(likelihood).mean(0)

    def error(fits):
        return np.mean((_flat(fits) - truth) ** 2, 0)

    clean, (dirty, bad) = fits(y), _spoilt(family, y, law(0.0))
    ends = [end for name, end in clean.conf_int().items() if name != "trials"]
    ends = np.concatenate([end.reshape(replicates, -1, 2) for end in ends], 1)
    covered = np.mean((ends[..., 0] < truth) & (truth < ends[..., 1]), 0)
    cost = error(fits(dirty)) / error(fits(y, bad, l2.MLE()))
    return min(error(likelihood) / error(clean)), covered.mean(), max(cost)


GLMS = {
    "Poisson": (l2.Poisson(), lambda eta: stats.poisson(np.exp(eta))),
    "Gamma": (l2.Gamma(), _scaled(stats.gamma, 2)),
    "Binary": (l2.Binomial(), lambda eta: stats.bernoulli(expit(eta))),
    "NegativeBinomial": (l2.NegativeBinomial(), _negative_binomial(3, 2)),
    "Normal": (l2.Normal(), _located(stats.norm)),
}


def leverage_costs(name, replicates, n=500):
    """The slope's squared error over the likelihood's on the good rows: moved, then skewed x."""
    (family, law), rng = GLMS[name], np.random.default_rng([4, list(GLMS).index(name)])
    model, costs = l2.Regression(family), []
    for x, slope, bad in (
        (rng.standard_normal((replicates, n)), 0.5, n // 10),
        (rng.lognormal(0, 1, (replicates, n)), 0.1, 0),
    ):
        y = law(slope * x).rvs(random_state=rng)
        good = l2.fit_many(model, y[:, bad:], x[:, bad:, None], criterion=l2.MLE())
        x[:, :bad] += 8
        ours = l2.fit_many(model, y, x[..., None])
        costs.append(np.divide(*(np.mean((f.params["coef"] - slope) ** 2) for f in (ours, good))))
    return costs


def unequal_spread(n, share, ratio, replicates):
    """The squared error and the coverage, clean and dirty, for the column that the noise follows.

    It marks a level with this share of the rows. With no share it is uniform, and the noise linear.
    """
    rng = np.random.default_rng([5, n, ratio])
    y, x, _ = lines(rng, replicates, n, 4)
    x[..., 0] = np.arange(n) % round(1 / share) == 0 if share else rng.random((replicates, n))
    figures = []
    for bad in (0, n // 10):
        own = (y + 10 * (np.arange(n) < bad)) * (1 + (ratio - 1) * x[..., 0])
        fits = l2.fit_many(LINE, own, x)
        classical = np.linalg.pinv(np.insert(x, 0, 1, axis=-1)[:, bad:]) @ own[:, bad:, None]
        figures.append(np.mean(fits.params["coef"][:, 0] ** 2) / np.mean(classical[:, 1] ** 2))
        figures.append(np.mean(fits.conf_int()["coef"][:, 0].prod(-1) < 0))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["regression", "families", "leverage", "spread"]
    )
    parser.add_argument("--replicates", type=int, default=400)
    parts, replicates = vars(parser.parse_args()).values()
    if "regression" in parts:
        header("n, p", "squared error", "median scale", "scale under half", "coverage")
        for n, p in (21, 4), (30, 4), (50, 10), (100, 5), (200, 10), (1000, 10):
            count = replicates * (10 if n < 50 else 1)  # to resolve a rate of 1%
            error, scale, imploded, covered = clean_regression(n, p, count)
            row(f"{n}, {p}", f"{error:.2f}", f"{scale:.3f}", f"{imploded:.1%}", f"{covered:.1%}")
        header("n = 100, p = 5", "l2ejax", "lmrob")
        errors = np.array([dirty_regression(name, replicates) for name in DIRTY])
        for name, both in zip(
            [*DIRTY, "geometric mean"], [*errors, stats.gmean(errors)], strict=True
        ):
            row(name, *(f"{error:.2f}" for error in both))
    if "families" in parts:
        header("alone / in a regression", "efficiency", "coverage", "with gross errors")
        for name, (family, _) in FAMILIES.items():
            counts = replicates, replicates // (8 if family in SLOW else 2)
            rates = np.transpose([family_rates(name, *each) for each in enumerate(counts)])
            forms = zip(rates, (".0%", ".1%", ".2f"), strict=True)
            row(name, *(" / ".join(format(rate, form) for rate in both) for both, form in forms))
    if "leverage" in parts:
        header("regression", "a tenth moved 8 in x", "clean, lognormal x")
        for name, (family, _) in GLMS.items():
            count = replicates // (8 if family in SLOW else 2)
            row(name, *(f"{cost:.2f}" for cost in leverage_costs(name, count)))
    if "spread" in parts:
        header("noise", "squared error", "coverage", "with gross errors", "coverage")
        for n, share, ratio in SPREADS:
            figures = unequal_spread(n, share, ratio, replicates // (2 if n <= 1000 else 8))
            where = f"in {share:.0%}" if share else "along x"
            cells = map(format, figures, (".2f", ".0%") * 2)
            row(f"{ratio} times {where} of {n:,} rows", *cells)


if __name__ == "__main__":
    main()
