"""Inputs of the kinds that break fitting tools."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import l2ejax as l2

LINE = l2.Regression(l2.Normal())


@pytest.mark.parametrize("criterion", [None, l2.L2E(), l2.DPD(0.25)])
@pytest.mark.parametrize("outliers", [0, 1, 8])
@pytest.mark.parametrize("unit", [1, 0.1, 1e-9])
def test_rows_on_a_line_are_an_exact_fit(criterion, outliers, unit):
    x = np.arange(20.0)
    y = (2 * x + 1) * unit
    y[20 - outliers :] = unit * (500 + np.arange(outliers) ** 3)
    with pytest.warns(l2.ExactFitWarning, match=f"{20 - outliers} of the 20 rows"):
        fit = l2.fit(LINE, y, x, criterion=criterion)
    assert (fit.status, fit.params["scale"]) == ("exact_fit", 0)
    assert_allclose([fit.params["intercept"], *fit.params["coef"]], [unit, 2 * unit], rtol=1e-9)
    assert_array_equal(fit.outliers(), x >= 20 - outliers)
    assert "exact_fit" in fit.summary()


@pytest.mark.parametrize(("y", "count"), [([2.0] * 7 + [2.4, 3.1, 5.0], 7), ([2.0] * 9, 9)])
def test_a_repeated_value_is_an_exact_fit(y, count):
    with pytest.warns(l2.ExactFitWarning, match=f"{count} of the {len(y)} rows equal 2,"):
        fit = l2.fit(l2.Normal(), y)
    assert fit.params == {"loc": pytest.approx(2.0, abs=1e-14), "scale": 0}


@pytest.mark.parametrize(("step", "origin"), [(1, 0), (0.1, 36.6), (2500, -1e6)])
def test_rounding_is_no_exact_fit(step, origin):
    x = np.linspace(-1.5, 1.5, 30)
    steps = np.round(0.4 * x + np.resize([0.45, -0.1, 0.15, -0.45, 0], 30))
    assert np.mean(steps == 0) > 0.6
    fit = l2.fit(LINE, origin + step * steps, x)
    assert fit.status == "converged"
    assert fit.params["coef"][0] / step == pytest.approx(np.polyfit(x, steps, 1)[0], rel=0.3)


@pytest.mark.parametrize(
    "others", [[9] * 8, [3, 5, 9, 11, 14, 15, 20, 30], [3], [1.1, 2.9, 3, 3, 3, 3.7, 4.45, 0.2]]
)
def test_whole_numbers_can_still_be_an_exact_fit(others):
    with pytest.warns(l2.ExactFitWarning, match="20 of the"):
        l2.fit(l2.Normal(), [2] * 20 + others)


def test_a_spike_on_a_few_rows_is_refused():
    y = np.random.default_rng(0).gamma(0.15, 1e5, 500)  # at the truth, ∫f^1.5 diverges
    with pytest.raises(l2.FitError, match=r"alpha=0\.5 is a spike"):
        l2.fit(l2.Gamma(), y, criterion=l2.DPD(0.5))


def test_a_limit_is_noticed_without_a_hessian():
    y = np.random.default_rng(0).uniform(2, 4, 128)
    fit = l2.fit(l2.ExponentialPower(), y, criterion=l2.MLE())
    assert (fit.status, fit.params["power"]) == ("boundary", np.inf)
    assert fit.params["scale"] == pytest.approx(np.ptp(y) / 2, rel=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_ties_give_no_spike(seed):
    rng = np.random.default_rng(seed)
    rounded = l2.fit(l2.Normal(), np.round(rng.normal(10 + seed / 10, 0.7, 100)))
    assert rounded.status == "converged"
    assert 0.5 < rounded.params["scale"] < 1
    zeros = l2.fit(l2.Normal(), np.r_[np.zeros(35), rng.normal(seed / 3, 1, 65)])
    assert zeros.status == "converged"
    assert 0.4 < zeros.params["scale"] < 2.5


def test_timestamps_as_a_predictor():
    i = np.arange(30)
    y = 3 + 0.5 * i + np.random.default_rng(0).normal(0, 0.01, 30)
    fit, small = l2.fit(LINE, y, 1.8e12 + 1000 * i), l2.fit(LINE, y, i)
    assert_allclose(fit.params["coef"], 5e-4, rtol=2e-3)
    assert_allclose(fit.stderr["coef"], small.stderr["coef"] / 1000)


@pytest.mark.parametrize("sample", range(4))
def test_a_rare_dummy_gives_one_fit_for_every_seed(sample):
    rng = np.random.default_rng(sample)
    X = np.c_[rng.standard_normal((60, 2)), np.arange(60) < 3]
    y = 1 + X @ [1, 1, 4] + rng.standard_normal(60)
    y[-6:] += 30
    found = np.array([l2.fit(LINE, y, X, seed=seed).params["coef"] for seed in range(20)])
    assert_allclose(found, found[[0] * 20], rtol=1e-6)
    assert np.all(np.abs(found[0] - [1, 1, 4]) < [0.5, 0.5, 2.5])


def test_dependent_columns_are_named():
    x = np.random.default_rng(0).standard_normal((30, 3))
    with pytest.raises(ValueError, match="column 3 duplicates column 1"):
        l2.fit(LINE, x[:, 0] ** 2, np.c_[x, x[:, 1]])
    with pytest.raises(ValueError, match="Column 3 of `X` is constant"):
        l2.fit(LINE, x[:, 0] ** 2, np.c_[x, np.ones(30)])
    with pytest.raises(ValueError, match=r"`y`.*column 3 duplicates column 0"):
        l2.fit(l2.MultivariateNormal(), np.c_[x, x[:, 0]])
    with pytest.raises(ValueError, match="Column 0 of `y` is constant"):
        l2.fit(l2.MultivariateNormal(), np.c_[np.ones(30), x])


@pytest.mark.parametrize("criterion", [None, l2.MLE(), l2.L2E()])
@pytest.mark.parametrize("wholly", [True, False])
def test_separated_classes_are_an_error(criterion, wholly):
    rng = np.random.default_rng(0)
    X = np.c_[rng.standard_normal(200), np.arange(200) < 40]
    y = X @ [1, 0.5] > 0.2 if wholly else (rng.random(200) < 0.5) | (X[:, 1] == 1)
    with pytest.raises(l2.FitError, match="separate"):
        l2.fit(l2.Regression(l2.Binomial()), y, X, criterion=criterion)


def test_a_gamma_follows_the_units():
    y = np.random.default_rng(0).gamma(2, 1, 200)
    plain = l2.fit(l2.Gamma(), y)
    for unit in (1e-8, 1e8):
        fit = l2.fit(l2.Gamma(), y * unit)
        for ours, theirs in ((fit.params, plain.params), (fit.stderr, plain.stderr)):
            assert_allclose([ours["shape"], ours["scale"] / unit], [*theirs.values()], rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_a_very_skewed_gamma(seed):
    fit = l2.fit(l2.Gamma(), np.random.default_rng(seed).gamma(0.15, 1e5, 500))
    assert fit.params["shape"] == pytest.approx(0.15, abs=0.03)
    assert 0 < fit.stderr["shape"] < 0.02
    assert 0 < fit.stderr["scale"] < 5e4
    assert np.median(fit.weights) > 0.9


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("array", ["y", "X"])
def test_a_missing_value_is_named_or_dropped(bad, array):
    rng = np.random.default_rng(0)
    data = {"y": rng.standard_normal(30), "X": rng.standard_normal(30)}
    clean = l2.fit(LINE, **{name: np.delete(values, 7) for name, values in data.items()})
    data[array][7] = bad
    with pytest.raises(ValueError, match=f"`{array}` has .* at row 7"):
        l2.fit(LINE, **data)
    fit = l2.fit(LINE, **data, missing="drop")
    assert "1 with missing values" in fit.summary()
    assert_array_equal(fit.weights, np.insert(clean.weights, 7, 0))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "stored",
    [
        np.ndarray.tolist,
        lambda a: a.astype(np.int16),
        lambda a: a.astype(np.float32),
        read_only,
        lambda a: a.repeat(2, 0)[::2],
        np.asfortranarray,
        np.ma.array,
        lambda a: a.reshape(len(a), -1),
    ],
)
def test_storage_does_not_matter(stored):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 50, (30, 3)).astype(float)
    y = X.sum(1) + rng.integers(-20, 20, 30)
    before = y.copy(), X.copy()
    assert_array_equal(
        l2.fit(LINE, stored(y), stored(X)).params["coef"], l2.fit(LINE, y, X).params["coef"]
    )
    assert_array_equal(np.c_[y, X], np.column_stack(before))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: l2.fit(l2.Normal(), []), "at least 2"),
        (lambda: l2.fit(l2.Normal(), [1.0]), "at least 2"),
        (lambda: l2.fit(LINE, np.ones(3), np.eye(3)), "at least 5"),
        (lambda: l2.fit(l2.MultivariateNormal(), np.eye(3)), "at least 4"),
        (lambda: l2.DPD(-0.1), "at least 0"),
        (lambda: l2.fit(l2.Normal(), [1, 2, 4], fixed={"sclae": 1}), "loc, scale.*'scale'"),
        (lambda: l2.fit(l2.Normal(), [1, 2, 4], start={"mean": 1}), "`start`.*loc, scale"),
        (lambda: l2.fit(l2.Normal(), [1, 2, 4], fixed={"scale": -1}), r"scale.*-1"),
        (lambda: l2.fit(l2.Normal(), [1, 2, 4], restarts=10**9), "between 0 and 20,000"),
        (lambda: l2.fit(LINE, [1, 2, 4, 5], [1, 2, 3]), "3 rows but `y` has 4"),
    ],
)
def test_impossible_requests(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_rare_events_that_separate_only_a_sample():
    rng = np.random.default_rng(0)
    X = np.c_[rng.standard_normal(200_000), np.arange(200_000) < 400]
    y = rng.random(200_000) < 1 / (1 + np.exp(5 - X @ [0.5, 0.5]))
    fit = l2.fit(l2.Regression(l2.Binomial()), y, X)
    assert np.all(np.abs(fit.params["coef"] - 0.5) < 4 * fit.stderr["coef"])
    assert np.all(fit.stderr["coef"] < [0.05, 1])
