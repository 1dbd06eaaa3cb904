"""Censored fits: efficiency, coverage and resistance by simulation, and speed against lifelines.

python -m benchmarks.censoring [--replicates 400] [--speed]
"""

import argparse
import resource
import time

import numpy as np
import pandas as pd
from scipy import optimize, stats

import l2ejax as l2

ROWS, CENSORED, BAD = 300, 0.4, 0.1
INTERCEPT, SLOPES = 1.0, np.array([0.5, -0.3])
FAMILIES = {
    "Weibull(1.5)": (l2.Weibull(), 1.5, stats.weibull_min(1.5)),
    "Weibull(0.8)": (l2.Weibull(), 0.8, stats.weibull_min(0.8)),
    "LogNormal(0.7)": (l2.LogNormal(), 0.7, stats.lognorm(0.7)),
}


def lifetimes(rng, law, shape, slopes=SLOPES):
    """Times, predictors, and exponential censoring times that come first in 40% of the rows."""
    X = rng.normal(size=(*shape, len(slopes)))
    times = np.exp(INTERCEPT + X @ slopes) * law.rvs(shape, random_state=rng)
    log_mean = optimize.brentq(lambda m: np.exp(-times / np.exp(m)).mean() - 1 + CENSORED, -9, 9)
    return times, X, rng.exponential(np.exp(log_mean), shape)


def accuracy(replicates):
    """Squared errors over those of maximum likelihood on the good rows, and coverage."""
    good = int((1 - BAD) * ROWS)
    for name, (family, last, law) in FAMILIES.items():
        model, truth = l2.Regression(family), np.r_[INTERCEPT, SLOPES, last]
        for factor, count, kept in [(1, replicates, ROWS)] + [
            (factor, replicates // 4, good) for factor in (1e3, 1e-3)
        ]:
            times, X, limits = lifetimes(np.random.default_rng(0), law, (count, ROWS))
            seen = np.minimum(times, limits) * np.where(np.arange(ROWS) < good, 1, factor)
            y = l2.Censored.right(seen, times <= limits)
            ours = l2.fit_many(model, y, X)
            oracle = l2.fit_many(model, y[:, :kept], X[:, :kept], criterion=l2.MLE())
            mine, best = (((flat(each.params) - truth) ** 2).mean(0) for each in (ours, oracle))
            low, high = np.moveaxis(flat(ours.conf_int(), 1), -1, 0)
            print(
                f"{name}, times × {factor:g}: {ours.converged.sum()} of {count} converged; squared "
                f"error {mine.sum() / best.sum():.2f}, by parameter {(mine / best).round(2)}; "
                f"coverage {((low < truth) & (truth < high)).mean(0).round(3)}",
                flush=True,
            )


def flat(params, ends=0):
    columns = [v.reshape(len(v), -1, *v.shape[v.ndim - ends :]) for v in params.values()]
    return np.concatenate(columns, 1)


def speed():
    from lifelines import WeibullAFTFitter

    slopes = np.linspace(-0.3, 0.3, 10)
    times, X, limits = lifetimes(np.random.default_rng(0), stats.weibull_min(1.5), (10**5,), slopes)
    frame = pd.DataFrame(X).add_prefix("x").assign(t=np.minimum(times, limits), e=times <= limits)

    def ours():
        fit = l2.fit(l2.Regression(l2.Weibull()), l2.Censored.right(frame.t, frame.e), X)
        return fit.params["coef"], fit.stderr

    def theirs():
        fit = WeibullAFTFitter().fit(frame, "t", "e")
        return fit.params_["lambda_"][frame.columns[:10]].to_numpy(), fit.standard_errors_

    l2.fit(l2.Normal(), np.arange(50.0))  # JAX itself is not part of what a fit adds
    for name, run in (("l2ejax", ours), ("lifelines", theirs)):
        before, seconds = peak_megabytes(), []
        for _ in range(4):
            start = time.perf_counter()
            error = np.abs(run()[0] - slopes).max()
            seconds.append(time.perf_counter() - start)
        print(
            f"{name}: cold {seconds[0]:.1f} s, warm {min(seconds[1:]):.2f} s, largest error "
            f"{error:.4f}, peak memory up by {peak_megabytes() - before:.0f} MB"
        )


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    speed() if options.speed else accuracy(options.replicates)
