"""How often the default call is right, and how often its intervals cover.

python -m benchmarks.defaults [--replicates 400] [regression covariance mixtures coverage]
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import l2ejax as l2
from benchmarks.tables import header, row

DESIGNS = [(21, 4), (30, 4), (50, 10), (100, 5), (200, 10), (1000, 10)]
SCENARIOS = [("shift", 0.1), ("shift", 0.3), ("leverage", 0.3), ("leverage", 0.4)]

R_PEERS = """
suppressMessages(library(robustbase))
size <- as.integer(commandArgs(TRUE)[2:4])
data <- array(readBin(commandArgs(TRUE)[1], "double", prod(size)), size)
for (i in seq_len(size[3])) {
  y <- data[1, , i]; x <- t(data[-1, , i]); set.seed(i)
  for (peer in list(function() lmrob(y ~ x), function() ltsReg(x, y, mcd = FALSE)))
    cat(tryCatch(max(abs(coef(suppressWarnings(peer())) - 1)), error = function(e) Inf), "")
}
"""


def regression_sample(rng, n, p, kind=None, share=0.0):
    """All p coefficients, the intercept too, are 1, and so is the noise's scale."""
    x = rng.standard_normal((n, p - 1))
    y = 1 + x.sum(1) + rng.standard_normal(n)
    bad = rng.permutation(n)[: int(share * n)]
    if kind == "shift":
        y[bad] += 50
    elif kind == "leverage":
        x[bad, 0] += 10
        y[bad] -= 50
    return y, x


def attempt(model, *data, **options):
    """The fit, or None. A failure counts against every rate."""
    try:
        return l2.fit(model, *data, **options)
    except l2.FitError:
        return None


def coefficients(values):
    return np.concatenate([values["intercept"][None], values["coef"]])


def covers(interval, truth):
    return (interval[..., 0] <= truth) & (truth <= interval[..., 1])


def tolerance(n, p):
    return max(0.5, 6 / np.sqrt(n - p))


def dirty_samples(n, p, kind, share, replicates):
    rng = np.random.default_rng([2, n, p, int(100 * share), len(kind)])
    return [regression_sample(rng, n, p, kind, share) for _ in range(replicates)]


def success(samples):
    fits = (attempt(l2.Regression(l2.Normal()), y, x) for y, x in samples)
    errors = [np.abs(coefficients(fit.params) - 1).max() if fit else np.inf for fit in fits]
    n, columns = samples[0][1].shape
    return np.mean(np.array(errors) < tolerance(n, columns + 1))


def peer_success(samples):
    """That of lmrob and of ltsReg on the same samples."""
    if not shutil.which("Rscript"):
        return "not installed"
    data = np.array([np.c_[y, x] for y, x in samples])
    with tempfile.TemporaryDirectory() as folder:
        data.tofile(path := Path(folder, "data"))
        command = ["Rscript", "-e", R_PEERS, path, *map(str, data.shape[::-1])]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    errors = np.array(output.replace("NA", "Inf").split(), float).reshape(-1, 2)
    return " / ".join(f"{rate:.0%}" for rate in (errors < tolerance(*data.shape[1:])).mean(0))


def covariance_rates(d, replicates):
    """The share of clean samples that collapse, and of 20% clusters that are resisted."""
    rng = np.random.default_rng([3, d])
    collapsed, resisted = [], []
    for _ in range(replicates):
        y = rng.standard_normal((20 * d, d))
        fit = attempt(l2.MultivariateNormal(), y)
        collapsed.append(fit is None or np.linalg.eigvalsh(fit.params["cov"])[0] < 0.05)
        y[: 4 * d] += 10
        fit = attempt(l2.MultivariateNormal(), y)
        resisted.append(
            fit is not None
            and np.abs(fit.params["loc"]).max() < 1
            and np.linalg.eigvalsh(fit.params["cov"])[-1] < 5
        )
    return np.mean(collapsed), np.mean(resisted)


MIXTURES = {
    "¾N(0, 1) + ¼N(3, 1/9)": ([0.75, 0.25], [0, 3], [1, 1 / 3]),
    "½N(0, 1) + ½N(5, 1)": ([0.5, 0.5], [0, 5], [1, 1]),
    "0.3N(−5, 1) + 0.4N(0, 1) + 0.3N(5, 1)": ([0.3, 0.4, 0.3], [-5, 0, 5], [1, 1, 1]),
}


def mixture_rate(weights, loc, scale, outliers, replicates):
    """Right means each location within one of its scales, and each scale within a factor of 2."""
    rng = np.random.default_rng([4, len(weights), outliers])
    right = []
    for _ in range(replicates):
        label = rng.choice(len(weights), 200, p=weights)
        y = rng.normal(np.take(loc, label), np.take(scale, label))
        y[:outliers] = rng.uniform(20, 60, outliers)
        fit = attempt(l2.Mixture(l2.Normal(), len(weights)), y)
        right.append(
            fit is not None
            and (np.abs(fit.params["loc"] - loc) < scale).all()
            and (np.abs(np.log2(fit.params["scale"] / scale)) < 1).all()
        )
    return np.mean(right)


def _glm(draw):
    def sample(rng):
        x = rng.standard_normal((200, 2))
        return draw(rng, 0.5 + x @ [0.7, -0.4]), x

    return sample, {"intercept": 0.5, "coef": [0.7, -0.4]}


def coverage_cases():
    """Name → model, criterion, sampler, truth."""
    laplace = (lambda rng: (rng.laplace(2, 3, 200),)), {"loc": 2, "scale": 3}
    gamma = (lambda rng: (rng.gamma(2, 3, 200),)), {"shape": 2, "scale": 3}
    poisson = _glm(lambda rng, eta: rng.poisson(np.exp(eta)))
    logistic = _glm(lambda rng, eta: rng.binomial(1, 1 / (1 + np.exp(-eta))))
    return {
        "Laplace, α = 0.25": (l2.Laplace(), l2.DPD(0.25), *laplace),
        "Laplace, α = 0.5": (l2.Laplace(), l2.DPD(0.5), *laplace),
        "Gamma": (l2.Gamma(), None, *gamma),
        "Poisson regression": (l2.Regression(l2.Poisson()), None, *poisson),
        "Logistic regression": (l2.Regression(l2.Binomial()), None, *logistic),
    }


def coverage(model, criterion, sampler, truth, replicates):
    """For each parameter, how often its 95% interval holds the truth."""
    rng = np.random.default_rng(5)
    rates = dict.fromkeys(truth, 0.0)
    for _ in range(replicates):
        if fit := attempt(model, *sampler(rng), criterion=criterion):
            for name, interval in fit.conf_int().items():
                rates[name] += covers(interval, truth[name]).mean() / replicates
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--slow-replicates", type=int, default=20, help="for d = 50")
    options = parser.parse_args()
    replicates = options.replicates
    parts = options.parts or ["regression", "covariance", "mixtures", "coverage"]
    if "regression" in parts:
        header("n, p", *(f"{kind} {share:.0%}" for kind, share in SCENARIOS))
        for n, p in DESIGNS:
            sets = [dirty_samples(n, p, *scenario, replicates) for scenario in SCENARIOS]
            row(f"{n}, {p}", *(f"{success(each):.1%} ({peer_success(each)})" for each in sets))
    if "covariance" in parts:
        header("d", "replicates", "clean samples that collapse", "20% cluster resisted")
        for d in (2, 5, 10, 50):
            count = replicates if d < 50 else options.slow_replicates  # seconds each
            row(d, count, *(f"{rate:.1%}" for rate in covariance_rates(d, count)))
    if "mixtures" in parts:
        header("mixture", "right, clean", "right, 2% far outliers")
        for name, mixture in MIXTURES.items():
            row(name, *(f"{mixture_rate(*mixture, bad, replicates):.1%}" for bad in (0, 4)))
    if "coverage" in parts:
        header("model, n = 200", "coverage")
        for name, case in coverage_cases().items():
            rates = coverage(*case, replicates)
            row(name, ", ".join(f"{parameter} {rate:.1%}" for parameter, rate in rates.items()))


if __name__ == "__main__":
    main()
