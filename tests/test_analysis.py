"""After the fit: comparing, testing by name, labelled results, R² and LaTeX."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.stats.anova import anova_lm

import l2ejax as l2

RELEASED = Path(__file__).parent / "data" / "fits-0.1.0"
LINE = l2.Regression(l2.Normal())
RNG = np.random.default_rng(0)
CLEAN = pd.DataFrame(RNG.normal(size=(60, 3)), columns=["a", "b", "c"]).assign(
    g=np.resize(["p", "q r", "s-t"], 60), h=np.resize(["u", "u", "v", "u", "v"], 60)
)
CLEAN["y"] = CLEAN["a"] + CLEAN["b"] + RNG.normal(0, 0.5, 60)
BAD = np.arange(60) < 5
DIRTY = CLEAN.assign(y=CLEAN["y"] + 40 * BAD, c=CLEAN["c"] + 6 * BAD)


@cache
def fitted(terms, criterion=None, dirty=True):
    """Nearly every formula here has three columns, so that they share compiled code."""
    return l2.fit_formula(f"y ~ {terms}", DIRTY if dirty else CLEAN, criterion=criterion)


# Comparing


def test_under_likelihood_the_scores_are_aic_and_bic():
    formulas = "a + b + c", "a + g"
    table = l2.compare(*(fitted(terms, l2.MLE()) for terms in formulas)).to_frame().sort_index()
    for terms, (_, row) in zip(formulas, table.iterrows(), strict=True):
        ols = smf.ols(f"y ~ {terms}", DIRTY).fit()
        expected = [ols.llf, *(ols.info_criteria(kind, dk_params=1) for kind in ("aic", "bic"))]
        assert_allclose(row[["log_likelihood", "aic", "bic"]].astype(float), expected)
        assert row["score"] == row["bic"] and terms in row["model"]


def test_aic_and_bic_of_counts_with_frequencies():
    counts, frequency = np.arange(8), np.array([3, 9, 14, 12, 8, 4, 2, 1])
    fit = l2.fit(l2.Poisson(), counts, sample_weight=frequency, criterion=l2.MLE())
    expected = smf.poisson("y ~ 1", pd.DataFrame({"y": counts.repeat(frequency)})).fit(disp=0)
    table = l2.compare(fit).to_frame()
    assert_allclose(table[["aic", "bic"]], [[expected.aic, expected.bic]])


def test_outliers_steer_bic_and_not_the_score():
    formulas = "a + b + h", "a + c + h"
    assert l2.compare(*(fitted(terms, l2.MLE()) for terms in formulas)).scores.argmin() == 1
    fits = [fitted(formulas[0]), fitted(formulas[1], l2.L2E()), fitted(formulas[1], l2.MLE())]
    comparison = l2.compare(*fits)
    assert comparison.best is fits[0] and "aic" not in comparison.to_frame()
    assert comparison.to_frame().index[0] == 0
    assert_array_equal(comparison.outliers, BAD)
    log_f = np.array([stats.norm.logpdf(f.residuals[~BAD], 0, f.params["scale"]) for f in fits])
    capped = np.maximum(log_f, log_f.max(0) - np.log(60))
    assert_allclose(comparison.scores, 5 * np.log(55) - 2 * capped.sum(1))


def test_a_small_cluster_is_outliers_and_a_large_one_is_a_component():
    mixture = l2.load(RELEASED / "mixture.joblib", trust=True)
    eruptions = l2.datasets.load("faithful")["eruptions"]
    long = l2.fit(l2.Normal(), eruptions, fixed={"loc": 4.3}, criterion=l2.L2E())
    assert long.outliers()[eruptions < 2.5].all()
    comparison = l2.compare(long, mixture)
    assert comparison.best is mixture and not comparison.outliers.any()
    assert l2.compare(long, mixture, trim=0.45).outliers[eruptions < 2].all()


def test_names_stay_text_in_a_comparison():
    fit = l2.fit(LINE, DIRTY["y"], DIRTY[["a", "b", "c"]].rename(columns={"a": "<b>a"}))
    comparison = l2.compare(fit, fitted("a + b + h"))
    assert "&lt;b&gt;a" in comparison._repr_html_() and "without 5 outlier" in repr(comparison)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (DIRTY[1:], {}, "fit 0 has 60, and fit 1 has 59"),
        (DIRTY[::-1], {}, "other values of y"),
        (DIRTY, {"sample_weight": 1 + BAD}, "sample_weight"),
    ],
)
def test_fits_to_different_rows_are_refused(frame, options, message):
    with pytest.raises(ValueError, match=f"different rows.*{message}"):
        l2.compare(fitted("a + b + h"), l2.fit_formula("y ~ a + b + h", frame, **options))


def test_other_mistakes_in_comparing():
    fit = fitted("a + b + h")
    with pytest.raises(ValueError, match="probabilities of counts"):
        l2.compare(fit, l2.load(RELEASED / "counts.joblib", trust=True))
    with pytest.raises(TypeError, match=r"compare\(\*fits\)"):
        l2.compare([fit, fit])
    with pytest.raises(ValueError, match="`trim`"):
        l2.compare(fit, trim=12)


# Tests by name


@pytest.mark.parametrize(
    ("text", "matrix", "value"),
    [
        ("np.abs(a) = g[T.s-t]", [[0, 0, -1, 1, 0]], 0),
        ("np.abs( a )==g[T.q r]=g[T.s-t]", [[0, -1, 0, 1, 0], [0, 1, -1, 0, 0]], 0),
        (
            "(Intercept + scale) / 2 = -1e-2, np.abs(a)",
            [[0.5, 0, 0, 0, 0.5], [0, 0, 0, 1, 0]],
            [-0.01, 0],
        ),
        ("3 - np.abs(a) * -2 = `g[T.q r]`", [[0, -1, 0, 2, 0]], -3),
        (["g = 1", " np.abs (a)"], np.eye(5)[1:4], [1, 1, 0]),
        ({"g - Intercept": [1, 2]}, [[-1, 1, 0, 0, 0], [-1, 0, 1, 0, 0]], [1, 2]),
    ],
)
def test_a_hypothesis_in_text_gives_the_textbook_test(text, matrix, value):
    fit, matrix = fitted("g + np.abs(a)"), np.array(matrix)
    gap = matrix @ np.hstack(list(fit.params.values())) - value
    statistic = gap @ np.linalg.solve(matrix @ fit.covariance() @ matrix.T, gap)
    test = fit.wald_test(text)
    assert (test.statistic, test.df) == (pytest.approx(statistic), len(matrix))


def test_a_term_is_found_however_it_is_spelt():
    fit = fitted('I(a**2) * C(h, Treatment("v"))')
    for text in ("I(a ** 2):C(h, Treatment('v'))", 'C(h,Treatment( "v" )) : I(a**2)'):
        assert fit.wald_test(text).pvalue == pytest.approx(fit.pvalues["coef"][2])


def test_names_that_look_like_arithmetic_go_in_backticks():
    fit = l2.fit(LINE, DIRTY["y"], DIRTY[["a", "b", "c"]].rename(columns={"c": "a-b"}))
    a, b, c = fit.params["coef"]
    found = [fit.delta(text).estimate for text in ("a-b", "a-b + 1", "`a-b` + a")]
    assert_allclose(found, [c, a - b + 1, c + a])
    assert fit.delta("a + b").stderr == pytest.approx(np.sqrt(fit.covariance()[1:3, 1:3].sum()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a * b = 1", "not a linear hypothesis"),
        ("a = ", "not a linear hypothesis"),
        ("a / 0", "not a linear hypothesis"),
        ("(a = b", "not a linear hypothesis"),
        ("a b", "not a linear hypothesis"),
        ("a = Intercpt", "Did you mean 'Intercept'"),
        ("print(a) = 0", "names 'print'"),
        ("a = a", "does not depend"),
    ],
)
def test_bad_text(text, message):
    with pytest.raises(ValueError, match=message):
        fitted("a + b + h").wald_test(text)


@pytest.mark.parametrize("terms", ["g + a", "h * a", "C(h, Sum) * a"])
@pytest.mark.parametrize("kind", [2, 3])
def test_anova_is_that_of_statsmodels_with_the_same_covariance(terms, kind):
    fit, ols = fitted(terms, l2.MLE(), dirty=False), smf.ols(f"y ~ {terms}", CLEAN).fit()
    ols._results.cov_params_default = fit.covariance()[:-1, :-1]
    table = fit.anova(kind)
    expected = anova_lm(ols, typ=kind).drop(["Intercept", "Residual"], errors="ignore")
    assert list(table.index) == list(expected.index)
    assert_allclose(table[["df", "fvalue"]], expected[["df", "F"]], rtol=1e-6)
    assert_allclose(table["pvalue"], stats.f.sf(table["fvalue"], table["df"], 55))


def test_anova_without_a_formula():
    fit = l2.fit(LINE, DIRTY["y"], DIRTY[["a", "b", "c"]])
    assert_allclose(fit.anova().loc[["a", "b", "c"], "pvalue"], fit.pvalues["coef"])
    with pytest.raises(ValueError, match="estimates none"):
        l2.load(RELEASED / "mixture.joblib", trust=True).anova()


# Labels and the summary


def test_results_by_name():
    fit = fitted("g + np.abs(a)")
    assert fit.estimates["np.abs(a)"] == fit.params["coef"][2]
    assert_array_equal(fit.conf_int(0.9, frame=True).loc["g[T.q r]"], fit.conf_int(0.9)["coef"][0])
    assert fit.covariance(frame=True).loc["Intercept", "np.abs(a)"] == fit.covariance()[0, 3]


def test_r_squared_is_the_ordinary_one_without_the_outliers():
    likelihood, robust = fitted("a + b + h", l2.MLE()), fitted("a + b + h")
    assert likelihood.rsquared == pytest.approx(smf.ols("y ~ a + b + h", DIRTY).fit().rsquared)
    assert robust.rsquared == pytest.approx(
        1 - np.mean(robust.residuals[5:] ** 2) / DIRTY["y"][5:].var(ddof=0)
    )
    assert robust.rsquared == pytest.approx(
        smf.ols("y ~ a + b + h", DIRTY[5:]).fit().rsquared, abs=0.01
    )
    assert f"Robust R²:  {robust.rsquared:.4f}" in robust.summary()


def test_names_stay_text_in_latex():
    names = [r"\input{x} & 5% #1", "[a_b]^$~", "*<c>"]
    fit = l2.fit(LINE, DIRTY["y"].rename("y_1"), DIRTY[["a", "b", "c"]].set_axis(names, axis=1))
    text = fit.summary().to_latex()
    rows = [line.removesuffix(r" \\").split(" & ") for line in text.splitlines()]
    assert [cells[0] for cells in rows if len(cells) == 7][2:5] == [
        r"\textbackslash{}input\{x\} \& 5\% \#1",
        r"{[}a\_b{]}\textasciicircum{}\$\textasciitilde{}",
        r"{*}\textless{}c\textgreater{}",
    ]
    assert ["Response:", r"y\_1"] in rows and text.isascii()
    assert re.findall(r"\\begin{(\w+)}", text)[::-1] == re.findall(r"\\end{(\w+)}", text)
    (scale,) = (cells for cells in rows if cells[0] == "scale")
    assert float(scale[1]) == pytest.approx(fit.params["scale"], abs=1e-3)
