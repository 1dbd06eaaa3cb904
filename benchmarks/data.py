"""Seeded data for the workloads. Each function returns the arrays, and the truth to recover."""

import numpy as np

from l2ejax import datasets


def regression(n, p):
    """Standard normal X and noise. In a random 10% of the rows, x₁ += 10 and y −= 50."""
    rng = np.random.default_rng(0)
    X, coef = rng.standard_normal((n, p)), np.linspace(1, 2, p)
    y = X @ coef + rng.standard_normal(n)
    bad = rng.random(n) < 0.1
    X[bad, 0] += 10
    y[bad] -= 50
    return {"y": y, "X": X}, coef


def normal(n):
    """N(0, 1), with 5% of the values moved by 20."""
    rng = np.random.default_rng(0)
    return {"y": rng.standard_normal(n) + 20 * (rng.random(n) < 0.05)}, np.array([0.0, 1.0])


def multivariate(n, d):
    """Correlated normals, with 10% of the rows moved by 10 in every coordinate."""
    rng = np.random.default_rng(0)
    y = rng.standard_normal((n, d)) @ np.linalg.cholesky(0.5 + 0.5 * np.eye(d)).T
    y[rng.random(n) < 0.1] += 10
    return {"y": y}, np.zeros(d)


def mixture(n):
    """Three normal components, and 2% of the values uniform on (20, 60)."""
    rng = np.random.default_rng(0)
    loc = np.array([-5.0, 0.0, 4.0])
    label = rng.choice(3, n, p=[0.3, 0.5, 0.2])
    y = rng.normal(loc[label], np.array([1.0, 1.0, 0.6])[label])
    return {"y": np.where(rng.random(n) < 0.02, rng.uniform(20, 60, n), y)}, loc


def separated(n, components):
    """Standard normals of equal weight, 8 apart, and 2% of the values far beyond the last."""
    rng = np.random.default_rng(0)
    loc = 8.0 * np.arange(components)
    y = rng.normal(rng.choice(loc, n))
    return {"y": np.where(rng.random(n) < 0.02, rng.uniform(3, 30, n) * loc[-1], y)}, loc


def factor(n, levels):
    """The dummies of a factor with standard normal effects, and 50 added to 5% of y."""
    rng = np.random.default_rng(0)
    level, effect = rng.integers(levels, size=n), rng.standard_normal(levels)
    y = effect[level] + rng.standard_normal(n) + 50 * (rng.random(n) < 0.05)
    return {"y": y, "X": 1.0 * (level[:, None] == np.arange(1, levels))}, effect[1:] - effect[0]


def poisson(n, p):
    """A log-linear rate, with 50 added to 5% of the counts."""
    rng = np.random.default_rng(0)
    X, coef = rng.standard_normal((n, p)), np.linspace(-0.3, 0.3, p)
    y = rng.poisson(np.exp(1 + X @ coef)) + 50.0 * (rng.random(n) < 0.05)
    return {"y": y, "X": X}, coef


def stars():
    """The 47 stars. The truth is taken as the least-squares slope of the main sequence alone."""
    table = datasets.load("stars")
    x, y = table["log_Te"], table["log_light"]
    return {"y": y, "X": x[:, None]}, np.polyfit(x[x > 4.1], y[x > 4.1], 1)[:1]


def samples(count, n):
    """Many N(0, 1) samples. Their estimates are averaged."""
    return {"y": np.random.default_rng(0).standard_normal((count, n))}, np.array([0.0, 1.0])


def regressions(count, n, p):
    """Many small copies of `regression`. Their estimates are averaged."""
    arrays, coef = regression(count * n, p)
    return {name: a.reshape(count, n, *a.shape[1:]) for name, a in arrays.items()}, coef
