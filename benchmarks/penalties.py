"""Penalised fits: their error beside the lasso on the good rows, their time, memory and intervals.

python -m benchmarks.penalties [--samples 20] [--lts 1] [accuracy lts counts speed memory coverage]

An error is the sum over the samples of the coefficients' squared errors. `lts` needs R's robustHD,
and `counts` its glmnet.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
from scipy.interpolate import BSpline
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoCV

import l2ejax as l2
from benchmarks.tables import header, row

LINE, TRUE = l2.Regression(l2.Normal()), 8
CASES = {
    "Clean": (None, 0, 0),
    "10% of y moved by 20": ("y", 0.1, 0),
    "10% moved by 5 in all columns": ("all", 0.1, 0),
    "20% moved by 5 in all columns": ("all", 0.2, 0),
    "10% moved by 5 in the true columns": ("true", 0.1, 0),
    "20% moved by 5 in the true columns": ("true", 0.2, 0),
    "Correlated, clean": (None, 0, 0.7),
    "Correlated, 10% of y moved by 20": ("y", 0.1, 0.7),
    "Correlated, 20% moved by 5 in the true columns": ("true", 0.2, 0.7),
    "10% of y moved by 6": ("near", 0.1, 0),
    "10% stretched by 3 in the true columns, y reversed": ("stretched", 0.1, 0),
}


def design(seed, size, correlation=0.0, shape=(200, 500)):
    """Columns with correlation^|i − j|, and a few coefficients of 1 to 2 times `size`."""
    rng = np.random.default_rng([seed, *shape])
    X, coef = rng.normal(size=shape), np.zeros(shape[1])
    for j in range(1, shape[1] if correlation else 0):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    coef[:TRUE] = size * rng.uniform(1, 2, TRUE) * rng.choice([-1, 1], TRUE)
    return rng, X, coef


def normal(seed, kind=None, share=0, correlation=0.0, shape=(200, 500)):
    rng, X, coef = design(seed, 1, correlation, shape)
    y, bad = X @ coef + rng.normal(size=len(X)), np.arange(len(X)) < share * len(X)
    if kind in ("y", "near"):
        y[bad] += 20 if kind == "y" else 6
    elif kind == "stretched":
        X[bad, :TRUE] *= 3
        y[bad] = -X[bad] @ coef
    elif kind:
        X[bad, : TRUE if kind == "true" else None] += 5
        y[bad] = X[bad] @ coef - 30
    return X, y, ~bad, coef


def counted(seed, family, kind):
    """A tenth of the counts are too high, or are 0 at rows that are moved to where y is high."""
    binary = family == "binomial"
    rng, X, coef = design(seed, 0.7 if binary else 0.2)
    y = rng.binomial(1, expit(X @ coef)) if binary else rng.poisson(np.exp(1.5 + X @ coef))
    bad = np.arange(len(y)) < (20 if kind else 0)
    if kind == "y":
        y[bad] += 100
    elif kind:
        X[bad, :TRUE] += 5 * np.sign(coef[:TRUE])
        y[bad] = 0
    return X, y, ~bad, coef


def in_r(package, call, samples):
    """The coefficients that `call` gives for each (X, y), and its seconds; or None without R."""
    with tempfile.TemporaryDirectory() as folder:
        script = [f"suppressMessages(library({package})); set.seed(0)"]
        for number, (X, y) in enumerate(samples):
            np.c_[y, X].T.tofile(path := Path(folder, f"{number}.bin"))
            script += [
                f"d <- matrix(readBin('{path}', 'double', {X.size + len(y)}), {len(y)})",
                f"X <- d[, -1]; y <- d[, 1]; s <- system.time(b <- {call})[[1]]",
                "cat(s, as.numeric(b)[-1], '\\n')",
            ]
        probe = ["Rscript", "-e", f"library({package})"]
        if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
            return None
        output = subprocess.check_output(["Rscript", "-"], input="\n".join(script), text=True)
    found = np.loadtxt(output.splitlines(), ndmin=2)
    return found[:, 1:], found[:, 0].mean()


def ours(X, y, model=LINE):
    return l2.fit(model, y, X, penalty=l2.Lasso()).params["coef"]


def lasso(X, y):
    return LassoCV().fit(X, y).coef_


def error(estimates, samples):
    return ((np.array(estimates) - [coef for *_, coef in samples]) ** 2).sum()


def accuracy(options):
    header("Rows", "l2ejax", "`LassoCV` on all rows")
    for name, case in CASES.items():
        samples = [normal(seed, *case) for seed in range(options.samples)]
        oracle = error([lasso(X[good], y[good]) for X, y, good, _ in samples], samples)
        errors = (error([f(X, y) for X, y, *_ in samples], samples) for f in (ours, lasso))
        row(name, *(f"{each / oracle:.2f}" for each in errors))


def lts(options):
    header("Rows", "l2ejax", "`sparseLTS`", "Its CPU seconds")
    call = "coef(sparseLTS(X, y, c(0.2, 0.1, 0.05, 0.02), mode = 'fraction'))"
    for name, case in list(CASES.items())[:4]:
        samples = [normal(seed, *case) for seed in range(options.lts)]
        if (found := in_r("robustHD", call, [each[:2] for each in samples])) is None:
            return row(name, "", "not installed", "")
        oracle = error([lasso(X[good], y[good]) for X, y, good, _ in samples], samples)
        errors = error([ours(X, y) for X, y, *_ in samples], samples), error(found[0], samples)
        row(name, *(f"{each / oracle:.2f}" for each in errors), f"{found[1]:.0f}")


def counts(options):
    header("Rows", "l2ejax", "`cv.glmnet` on all rows")
    for name, family, kind in [
        ("Logistic, clean", "binomial", None),
        ("Logistic, 10% bad leverage", "binomial", "x"),
        ("Poisson, clean", "poisson", None),
        ("Poisson, 10% of y moved by 100", "poisson", "y"),
        ("Poisson, 10% bad leverage", "poisson", "x"),
    ]:
        samples = [counted(seed, family, kind) for seed in range(options.samples)]
        call = f"coef(cv.glmnet(X, y, family = '{family}'), s = 'lambda.min')"
        if (good := in_r("glmnet", call, [(X[g], y[g]) for X, y, g, _ in samples])) is None:
            return row(name, "", "not installed")
        every = in_r("glmnet", call, [each[:2] for each in samples]) if kind else good
        model = l2.Regression(getattr(l2, family.title())())
        estimates = [ours(X, y, model) for X, y, *_ in samples], every[0]
        row(name, *(f"{error(each, samples) / error(good[0], samples):.2f}" for each in estimates))


def timed(function, X, y):
    start = np.array([time.perf_counter(), time.process_time()])
    function(X, y)
    return [time.perf_counter(), time.process_time()] - start


def speed(options):
    header("Rows", "l2ejax, wall and CPU seconds", "`LassoCV`", "Ratios")
    for shape, repeats in (((200, 500), 9), ((10_000, 1000), 2)):
        for name, case in (("clean", ()), ("10% bad leverage", ("all", 0.1))):
            ours(*normal(repeats, *case, shape=shape)[:2])
            times = []
            for seed in range(repeats):
                X, y, good, _ = normal(seed, *case, shape=shape)
                times.append([timed(ours, X, y), timed(LassoCV().fit, X[good], y[good])])
            own, peer = np.mean(times, axis=0)
            cells = (f"{wall:.2f}, {cpu:.2f}" for wall, cpu in (own, peer, own / peer))
            row(f"{shape[0]:,} × {shape[1]:,}, {name}", *cells)


def memory(options):
    header("Shape", "Peak MB", "Over the size of X")
    for shape in ((200, 5000), (200, 20_000), (200, 80_000), (10_000, 1000)):
        X, y, *_ = normal(0, shape=shape)
        tracemalloc.start()
        ours(X, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        row(f"{shape[0]:,} × {shape[1]:,}", f"{peak / 1e6:.0f}", f"{peak / X.nbytes:.1f}")


def coverage(options):
    header("Design, with 5% of y moved by 20 deviations", "95% intervals that cover")
    for name, p, sparse in (("200 × 20", 20, False), ("200 × 300", 300, False), ("", 300, True)):
        covered = []
        for seed in range(options.samples):
            rng, X, coef = design(seed, 1, 0.5, (200, p))
            coef = coef if sparse else rng.normal(0, 2 / np.sqrt(p), p)
            y = X @ coef + rng.normal(size=200) + 20 * (np.arange(200) < 10)
            low, high = l2.fit(LINE, y, X, penalty=l2.Ridge()).conf_int()["coef"].T
            covered.append((low < coef) & (coef < high))
        rates = f"{np.mean(covered):.1%}"
        if sparse:
            rates += f"; of those {TRUE}, {np.mean(covered, axis=0)[:TRUE].mean():.1%}"
        row(f"{name}, normal coefficients" if name else f"200 × {p}, {TRUE} that are not 0", rates)
    covered, bends = [], np.diff(np.eye(30), 2, axis=0)
    for seed in range(options.samples):
        rng = np.random.default_rng(seed)
        x = rng.uniform(size=200)
        B, curve = BSpline.design_matrix(x, np.arange(-3, 31) / 27, 3).toarray(), np.sin(8 * x)
        y = curve + 0.2 * rng.normal(size=200) + 4 * (np.arange(200) < 10)
        fit = l2.fit(LINE, y, B, penalty=l2.Ridge(matrix=bends.T @ bends))
        _, low, high = fit.predict(B, interval="confidence")
        covered.append((low < curve) & (curve < high))
    row("A sine by 30 B-splines, at its 200 rows", f"{np.mean(covered):.1%}")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (accuracy, lts, counts, speed, memory, coverage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--lts", type=int, default=1, help="samples for sparseLTS, which is slow")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)  # LassoCV's, among bad leverage rows
    for part in arguments.parts or parts:
        parts[part](arguments)
