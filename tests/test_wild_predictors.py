"""A code for a missing x, in models whose integral or spread follows it."""

import numpy as np
import pytest

import l2ejax as l2

SIZE = 200
LINE = l2.Regression(l2.Normal())


def assert_ignored(model, y, x, code):
    """The fit with the code in one row is about that without the row. It may rejoin if harmless."""
    without, coded = l2.fit(model, y[1:], x[1:]), x.copy()
    coded[0, 0] = code
    fit, errors = l2.fit(model, y, coded), without.to_frame().stderr
    assert fit.status == "converged"
    assert (abs(fit.estimates - without.estimates) < errors / 2).all()
    if fit.weights[0] < 0.01:
        np.testing.assert_allclose(fit.to_frame().stderr, errors, rtol=0.1)
    return fit


def two_lines():
    """x, y, and the slopes of each line by least squares on its own rows."""
    rng = np.random.default_rng(0)
    x, second = rng.normal(size=(SIZE, 2)), rng.random(SIZE) < 0.4
    y = rng.normal(np.where(second, 3 - 0.5 * x[:, 0], x @ [0.4, -0.3]), 0.4)
    design = np.column_stack([np.ones(SIZE), x])
    return x, y, [np.linalg.lstsq(design[own], y[own])[0][1:] for own in (~second, second)]


@pytest.mark.parametrize("code", [100, -300, 999, -999, 1e9, -1e30])
@pytest.mark.parametrize("loc", [True, [1]])
def test_a_spread_still_follows_the_column(code, loc):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(SIZE, 2)), rng.normal(size=SIZE)
    model = l2.Regression(l2.Normal(), columns={"loc": loc, "scale": [0]})
    fit = assert_ignored(model, x[:, 1] + np.exp(0.5 * x[:, 0]) * noise, x, code)
    assert fit.params["scale_coef"] == pytest.approx([0.5], abs=0.15)


def test_a_row_that_could_be_a_spike_alone():
    """The line passes through it, and the code gives it a scale of its own."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(SIZE, 2))
    y = x[:, 1] + np.exp(0.5 * x[:, 0]) * np.append(0, rng.normal(size=SIZE - 1))
    assert_ignored(l2.Regression(l2.Normal(), columns={"loc": [1], "scale": [0]}), y, x, 1e9)


def test_a_code_in_many_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(SIZE, 2))
    y, x[:30, 0] = rng.normal(x[:, 1], np.exp(0.5 * x[:, 0])), 999
    model = l2.Regression(l2.Normal(), columns={"loc": [1], "scale": [0]})
    fit, good = l2.fit(model, y, x), l2.fit(model, y[30:], x[30:], criterion=l2.MLE())
    assert (abs(fit.estimates - good.estimates) < good.to_frame().stderr).all()


def test_remote_rows_that_a_coefficient_rests_on():
    rng, remote = np.random.default_rng(0), np.arange(SIZE) < 10
    x = np.column_stack([rng.normal(size=SIZE) + 50 * remote, remote, rng.normal(size=SIZE)])
    y = rng.normal(x @ [1, 5, 0], np.exp(0.5 * x[:, 2]))
    model = l2.Regression(l2.Normal(), scale_columns=[2])
    fit, classical = l2.fit(model, y, x), l2.fit(model, y, x, criterion=l2.MLE())
    assert (abs(fit.estimates - classical.estimates) < classical.to_frame().stderr).all()


@pytest.mark.parametrize(
    ("model", "code"),
    [
        (l2.Mixture(LINE, 2), 999_999_999),
        (l2.Mixture(LINE, 2), 1e200),
        (l2.Mixture(l2.Regression(l2.Normal(), scale_columns=[1]), 2), 1e100),
    ],
)
def test_two_lines(model, code):
    x, y, slopes = two_lines()
    fit = assert_ignored(model, y, x, code)
    assert (abs(fit.params["coef"] - slopes) < 2 * fit.stderr["coef"]).all()


def test_two_lines_in_log_y():
    x, y, slopes = two_lines()
    model = l2.Mixture(l2.Regression(l2.LogNormal()), 2)
    fit = assert_ignored(model, np.exp(y), x, 1e200)
    assert (abs(fit.params["coef"] - slopes) < 2 * fit.stderr["coef"]).all()
