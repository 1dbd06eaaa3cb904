"""What is compiled, by counting JAX's programs. An eager operation counts as one."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax.scipy.stats import gamma
from numpyro.distributions import constraints

import l2ejax as l2

DRAWS = {
    l2.Normal(): lambda rng, eta: rng.normal(eta),
    l2.Poisson(): lambda rng, eta: rng.poisson(np.exp(eta)),
    l2.Gamma(): lambda rng, eta: rng.gamma(3, np.exp(eta)),
}
CRITERIA = [l2.MLE(), l2.L2E(), l2.DPD(0.3), l2.Trimmed(), l2.Adaptive()]


def regression(family, rows, columns, **options):
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(rows, columns))
    y = DRAWS[family](rng, 1 + 0.3 * X[:, 0])
    y[: rows // 20] += 200
    return str(l2.fit(l2.Regression(family), y, X, **options).summary())


@pytest.mark.parametrize("family", DRAWS, ids=repr)
def test_other_rows_columns_criteria_and_penalties(family, compilations):
    regression(family, 150, 2)
    compilations.clear()
    regression(family, 31, 1)
    regression(family, 400, 7)
    regression(family, 100_000, 3)
    for criterion in CRITERIA:
        regression(family, 120, 4, criterion=criterion)
    for penalty in (l2.Lasso(), l2.Ridge()):
        regression(family, 90, 12, penalty=penalty)
    assert compilations == []


def test_another_curve_compiles_only_itself_and_its_derivatives(compilations):
    x = np.linspace(0.2, 4, 40)
    y = 3 * x / (1 + x) + np.random.default_rng(0).normal(0, 0.05, 40)

    def fitted(curve, *names):
        declared = dict.fromkeys(names, constraints.positive)
        return str(
            l2.fit(l2.Regression(l2.Normal(), function=curve, parameters=declared), y, x).summary()
        )

    fitted(lambda p, x: p["top"] * x[0] / (p["half"] + x[0]), "top", "half")
    compilations.clear()
    fitted(lambda p, x: p["a"] - p["b"] * jax.numpy.exp(-p["c"] * x[0]), "a", "b", "c")
    assert len(compilations) == 2


def test_other_numbers_of_components(compilations):
    def clusters(components):
        y = np.random.default_rng(0).normal(8 * np.arange(components), size=(60, components))
        return str(l2.fit(l2.Mixture(l2.Normal(), components), y.ravel()).summary())

    clusters(2)
    compilations.clear()
    clusters(3)
    clusters(5)
    assert compilations == []


def test_small_batches_compile_no_search(compilations):
    rng, model = np.random.default_rng(0), l2.Regression(l2.Normal())
    X = rng.normal(size=(40, 60, 2))
    ys = X[..., 0] + rng.normal(size=(40, 60))
    fit = l2.fit(model, ys[0], X[0])
    str(fit.summary())
    compilations.clear()
    l2.fit_many(model, ys, X)
    l2.fit_many(model, ys, X, criterion=l2.Trimmed())
    l2.bootstrap(fit, 50)
    assert compilations == []


def test_a_users_copy_of_a_family_compiles_only_its_integral_besides(compilations):
    def programs(model, y):
        jax.clear_caches()
        compilations.clear()
        str(l2.fit(model, y).summary())
        first = len(compilations)
        str(l2.fit(model, y[:77], criterion=l2.L2E()).summary())
        assert len(compilations) == first
        return first

    @dataclass(frozen=True)
    class Original(l2.Gamma):
        """A class of its own, for which nothing has been compiled yet."""

    copy = l2.Density(
        lambda p, y: gamma.logpdf(y, p["shape"], scale=p["scale"]),
        {"shape": constraints.positive, "scale": constraints.positive},
        support=constraints.positive,
    )
    y = np.random.default_rng(0).gamma(3, size=200)
    assert 0 < programs(Original(), y) <= 3
    assert 0 < programs(copy, y) <= 4
