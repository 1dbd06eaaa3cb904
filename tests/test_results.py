"""A `Fit` as an object: its tables, its rows, pickling, and its hold on the user's data."""

import io
import pickle
from html.parser import HTMLParser

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import l2ejax as l2
from l2ejax.inputs import arrays
from l2ejax.results import record

LINE = l2.Regression(l2.Normal())
NAME = "<b>$x$</b>"


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(60, 3)), rng.integers(20, size=60), [NAME, "b", "c"])
    return table.assign(y=table @ [1, 2, 3] + rng.normal(size=60) + 30 * (np.arange(60) == 9))


def fitted(frame, **options):
    return l2.fit(LINE, frame["y"], frame.iloc[:, :3], **options)


def test_the_frame_and_the_summary_agree_with_the_dicts(frame):
    fit = fitted(frame)
    table = fit.to_frame(0.9)
    assert list(table.index) == fit.names == ["intercept", NAME, "b", "c", "scale"]
    assert_array_equal(table["estimate"], np.hstack(list(fit.params.values())))
    assert_allclose(table["stderr"], np.sqrt(np.diag(fit.covariance())))
    assert_array_equal(table[["low", "high"]], np.vstack(list(fit.conf_int(0.9).values())))
    assert_allclose(table["pvalue"], 2 * stats.t.sf(table["t"].abs(), 55))
    assert np.isnan(table.loc["scale", "t"])
    (line,) = (line for line in fit.summary(0.9).splitlines() if line.startswith("intercept"))
    assert_allclose(np.array(line.split()[1:], float), table.loc["intercept"], atol=0.006)


@pytest.mark.parametrize(("unit", "shift"), [(1e-30, 0), (1e30, 0), (1, 1e12)])
def test_the_summary_shows_the_digits_that_matter(frame, unit, shift):
    fit = fitted(frame.assign(y=frame["y"] * unit + shift))
    (line,) = (line for line in fit.summary().splitlines() if line.startswith("intercept"))
    estimate, error = map(float, line.split()[1:3])
    assert estimate == pytest.approx(fit.params["intercept"], rel=0, abs=0.01 * error)
    assert error == pytest.approx(fit.stderr["intercept"], rel=0.01, abs=0)


def test_names_stay_text_in_html(frame):
    texts, parser = [], HTMLParser()
    parser.handle_data = texts.append
    parser.feed(l2.fit(LINE, frame["y"].rename("<i>y</i>"), frame.iloc[:, :3])._repr_html_())
    assert NAME in texts and " <i>y</i>" in texts


def test_a_column_named_like_a_parameter_keeps_a_label_of_its_own(frame):
    assert fitted(frame.rename(columns={"b": "scale"})).names[2:] == ["coef[scale]", "c", "scale"]


def test_diagnostics_join_back_to_the_input(frame):
    frame.iloc[4, 1] = np.nan
    fit = fitted(frame, missing="drop")
    rows = fit.diagnostics()
    assert rows.index.equals(frame.index)
    expected = fit.params["intercept"] + frame.iloc[:, :3] @ fit.params["coef"]
    assert_allclose(rows["fitted"], expected)
    assert_allclose(fit.predict(), expected)
    assert_allclose(rows["residual"], frame["y"] - expected)
    z = rows["residual"] / fit.params["scale"]
    assert_allclose(rows["tail_probability"], 2 * stats.norm.sf(z.abs()))
    assert_allclose(rows["weight"], np.nan_to_num(np.exp(-fit.criterion.alpha * z**2 / 2)))
    assert_array_equal(rows["outlier"].fillna(False), fit.outliers())
    assert rows["outlier"].iloc[9] and rows["outlier"].isna().iloc[4]
    assert np.isnan(fit.log_density(frame["y"], frame)[4])


@pytest.mark.parametrize("library", [pickle, joblib])
def test_a_fit_survives_pickling(frame, library):
    fit, file = fitted(frame, groups=frame.index), io.BytesIO()
    library.dump(fit, file)
    copy = library.load(io.BytesIO(file.getvalue()))
    assert copy.summary() == fit.summary()
    pd.testing.assert_frame_equal(copy.diagnostics(), fit.diagnostics(), check_exact=True)
    assert_array_equal(*(each.predict(frame, interval="confidence") for each in (copy, fit)))


@pytest.mark.parametrize("name", ["kept", "raw"])
def test_an_untrimmed_fit_says_why_it_has_no(frame, name):
    with pytest.raises(AttributeError, match=f"Trimmed or LeastQuantile has `{name}`"):
        getattr(fitted(frame), name)


def test_overwriting_small_inputs_or_results_changes_nothing(frame):
    y, X = frame["y"].to_numpy().copy(), frame.iloc[:, :3].to_numpy().copy()
    fit, expected = l2.fit(LINE, y, X), fitted(frame)
    for array in (y, X, fit.params["coef"], fit.stderr["coef"], fit.pvalues["coef"]):
        array[:] = 0
    assert_array_equal(fit.weights, expected.weights)
    assert_array_equal(fit.to_frame(), expected.to_frame())


@pytest.mark.parametrize("change", [lambda y, X: X.put(77, 0), lambda y, X: y.sort()])
def test_overwriting_large_inputs_is_detected(frame, monkeypatch, change):
    for module in (arrays, record):
        monkeypatch.setattr(module, "LARGE", 100)
    y, X = frame["y"].to_numpy().copy(), frame.iloc[:, :3].to_numpy().copy()
    fit, expected = l2.fit(LINE, y, X), fitted(frame)
    before = pickle.loads(pickle.dumps(fit))
    change(y, X)
    assert_array_equal(before.weights, expected.weights)
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        for use in (each.outliers, each.predict, each.sample, each.plot):
            with pytest.raises(ValueError, match="changed after the fit"):
                use()
        assert_allclose(each.predict([[1, 2, 3]]), expected.predict([[1, 2, 3]]))
        assert "coef[0]" in each.summary()
