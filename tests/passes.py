"""Kernels, data and checks that the tests of every kind of source share."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import l2ejax as l2
from l2ejax.inputs.checks import Request
from l2ejax.sources.opening import open_source


def opened(y, X=None, devices=None, **options):
    return open_source(y, X, Request(**options), devices=devices)


def moments(static, block, slope):
    x, weight = block.known["X"], block.weight
    return {"weight": weight.sum(), "xr": (weight * (block.y - x @ slope)) @ x}


def residuals(static, block, slope):
    return block.y - block.known["X"] @ slope


def assert_reads(source, y, X, weight=None):
    """`sum` and `map` give what NumPy does."""
    y, X = np.asarray(y, float), np.asarray(X, float)
    weight = np.ones(len(y)) if weight is None else weight
    slope = np.linspace(1, 2, X.shape[1])
    assert source.count == len(y)
    assert_allclose(source.total, weight.sum())
    total = source.sum(moments, None, slope)
    assert_allclose(total["weight"], weight.sum(), rtol=1e-12)
    assert_allclose(total["xr"], (weight * (y - X @ slope)) @ X, rtol=1e-10)
    found = np.concatenate(list(source.map(residuals, None, slope)))
    assert_allclose(found, y - X @ slope, atol=1e-10)


def assert_identical(a, b):
    jax.tree.map(assert_array_equal, a, b)


def regression(count, columns=3, seed=0):
    """y = 1 + Σx + noise, sorted so that the first tenth of the rows are bad leverage points."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((count, columns))
    y = 1 + X.sum(axis=1) + rng.standard_normal(count)
    X[: count // 10, 0] += 10
    y[: count // 10] -= 50
    return y, X


def chunked(size, *arrays):
    starts = range(0, len(arrays[0]), size)
    return l2.Chunks(lambda: (tuple(array[at : at + size] for array in arrays) for at in starts))


def assert_same_fit(fit, expected, within=1e-4, errors=1e-5):
    """Estimates agree `within` a share of a standard error, and errors to a relative `errors`."""
    assert fit.converged
    for name, error in expected.stderr.items():
        assert np.all(np.abs(fit.params[name] - expected.params[name]) <= within * error), name
        assert_allclose(fit.stderr[name], error, rtol=errors)
