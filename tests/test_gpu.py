"""A GPU's answers against the CPU's."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions.constraints import real

import l2ejax as l2
from benchmarks import data
from benchmarks.breadth import FITS, Data
from l2ejax.execution import stages
from tests.passes import assert_same_fit, chunked
from tests.test_stages import CASES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("jax.default_backend() != 'gpu'", reason="JAX has no GPU"),
]

LINE = l2.Regression(l2.Normal())


def on_cpu(function, *arguments, **options):
    with jax.default_device(jax.devices("cpu")[0]):
        return function(*arguments, **options)


@pytest.mark.parametrize(
    ("model", "make"),
    [
        (LINE, data.stars),
        (LINE, lambda: data.regression(1_000_003, 20)),
        (l2.Regression(l2.Poisson()), lambda: data.poisson(100_003, 5)),
        (l2.MultivariateNormal(), lambda: data.multivariate(100_003, 5)),
        (l2.Mixture(l2.Normal(), 3), lambda: data.mixture(100_003)),
    ],
)
def test_one_fit(model, make):
    arrays, _ = make()
    assert_same_fit(l2.fit(model, **arrays), on_cpu(l2.fit, model, **arrays))


@pytest.mark.parametrize(
    "name",
    ["Normal", "Poisson", "Gamma", "censoring", "mixture", "vector mixture", "Density", "curve"],
)
def test_long_data(name):
    call = FITS[name](Data.of(1_000_003))[0]
    fit = call()
    assert fit.source.runner.sharding.device_set == {jax.devices()[0]}
    assert_same_fit(fit, on_cpu(call))


def test_resident_streamed_and_trimmed_rows():
    y, X = data.regression(1_000_003, 10)[0].values()
    expected = on_cpu(l2.fit, LINE, y, X)
    with jax.enable_x64(True):
        resident = jax.device_put((y, X))
    fit = l2.fit(LINE, *resident)
    assert_same_fit(fit, expected)
    assert_allclose(fit.weights, expected.weights, atol=1e-6)
    assert_array_equal(fit.outliers(), expected.outliers())
    assert_same_fit(l2.fit(LINE, chunked(99_999, y, X)), expected)
    trimmed = on_cpu(l2.fit, LINE, y, X, criterion=l2.Trimmed())
    assert_same_fit(l2.fit(LINE, y, X, criterion=l2.Trimmed()), trimmed, 0.25, 1e-2)


def test_a_density_may_hold_arrays_of_the_device():
    scale, y = jax.numpy.full(1, 2.0), np.random.default_rng(0).normal(3, 2, 200)
    model = l2.Density(
        lambda p, y: jax.scipy.stats.norm.logpdf(y, p["loc"], scale.sum()), {"loc": real}
    )
    assert_allclose(l2.fit(model, y, criterion=l2.MLE()).params["loc"], y.mean())


def test_a_batch():
    ys = np.random.default_rng(0).standard_normal((5000, 100))
    fits, expected = l2.fit_many(l2.Normal(), ys), on_cpu(l2.fit_many, l2.Normal(), ys)
    for name, values in expected.params.items():
        assert_allclose(fits.params[name], values, atol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_batch(monkeypatch, case):
    model, arrays, options = CASES[case]
    expected = l2.fit_many(model, *arrays, **options)
    monkeypatch.setattr(stages, "_LARGE_BATCH", 1)
    fits = l2.fit_many(model, *arrays, **options)
    assert fits.messages == expected.messages
    tolerance = 1e-7 if model.smooth else 1e-3
    for field in ("natural", "stderr"):
        found, wanted = (getattr(each.outcomes, field) for each in (fits, expected))
        assert_allclose(found, wanted, tolerance, tolerance)
