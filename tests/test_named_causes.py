"""Bad input is an error that gives its cause, or is counted in the summary."""

import numpy as np
import pandas as pd
import pytest

import l2ejax as l2

LUNG = pd.DataFrame(l2.datasets.load("lung"))
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(120, 2)), columns=["y", "x"]).assign(g=np.arange(120) % 12)


def summary(fit):
    return " ".join(fit.summary().split())


def test_censored_rows_that_say_nothing_or_cannot_be_are_counted():
    low = np.array(LUNG.time, float)
    high = np.where(LUNG.died, low, np.inf)
    low[3:8], high[3:8] = -low[3:8], np.inf  # alive after a negative time
    low[10:12], high[10:12] = -np.inf, -1  # dead before one
    fit = l2.fit(l2.Regression(l2.Weibull()), l2.Censored(low, high), LUNG[["age", "female"]])
    assert "5 censored row(s) say nothing" in summary(fit) and "first is row 3." in summary(fit)
    assert "2 row(s) are outside the model's support" in summary(fit)


def test_two_open_ends_are_named():
    with pytest.raises(ValueError, match=r"row 1\. .* two open ends"):
        l2.fit(l2.Weibull(), l2.Censored([1, -np.inf, 2, 3], [1, np.inf, 2, 4]))


def test_a_level_with_no_events_is_named():
    frame = LUNG.assign(ward=np.where((LUNG.died == 0) & (LUNG.female == 1), "east", "west"))
    rows = (frame.ward == "east").sum()
    with pytest.raises(l2.FitError, match=f"no event, in all {rows} rows with ward = 'east'"):
        l2.fit_formula("Surv(time, died) ~ age + ward", frame, family=l2.Weibull())


@pytest.mark.parametrize(("fit", "rare"), [(l2.fit, True), (l2.fit_path, False)])
def test_a_penalty_with_one_event_says_so(fit, rare):
    y = (np.arange(120) == 7) == rare
    with pytest.raises(l2.FitError, match=r"all but 1 row\(s\), such as row 7"):
        fit(l2.Regression(l2.Binomial()), y, FRAME, penalty=l2.Lasso())


def test_a_row_that_was_left_out_has_no_diagnostics():
    frame = FRAME.assign(x=FRAME.x.where(FRAME.index != 1), count=FRAME.index != 2)
    rows = l2.fit_formula("y ~ x", frame, missing="drop", sample_weight="count").diagnostics()
    assert rows.index[rows.outlier.isna()].tolist() == [1, 2]
    assert not {1, 2} & {*rows.query("outlier").index, *rows[~rows.outlier].index}


def test_an_untestable_term_leaves_the_rest_of_the_table():
    fit = l2.fit_formula("y ~ x + C(g)", FRAME, groups="g")
    table = fit.anova()
    assert table.pvalue["x"] == pytest.approx(fit.to_frame().pvalue["x"])
    assert np.isnan(table.pvalue["C(g)"]) and table.df["C(g)"] == 11


def test_the_column_that_leaves_no_rows_is_named():
    frame = FRAME.assign(x=FRAME.x.where(FRAME.index > 0), area=np.nan)
    with pytest.raises(ValueError, match="column 'area', in 120 rows"):
        l2.fit_formula("y ~ x + area", frame, missing="drop")
    with pytest.raises(ValueError, match="column 'area' of `X`, in 120 rows"):
        l2.fit(l2.Regression(l2.Normal()), frame.y, frame[["x", "area"]], missing="drop")


def tied_ratings(seed):
    """Four fifths of y are 0, so a t's likelihood has no limit as its scale falls."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 2))
    return ((2 * X[:, 0] + 1.2 * rng.normal(size=300)) / 6).round(), X


@pytest.mark.parametrize(("criterion", "seed"), [(l2.Adaptive(), 308), (l2.MLE(), 305)])
def test_a_t_that_collapses_on_tied_ratings_is_no_fit(criterion, seed):
    with pytest.raises(l2.FitError, match="collapse"):
        l2.fit(l2.Regression(l2.StudentT()), *tied_ratings(seed), criterion=criterion)


@pytest.mark.parametrize("origin", [0, 3])
def test_a_t_keeps_its_local_maximum_beside_a_collapse_wherever_the_ties_are(origin):
    """These residuals have short tails, so it is the normal's."""
    y, X = tied_ratings(300)
    fit = l2.fit(l2.Regression(l2.StudentT()), y + origin, X, criterion=l2.MLE())
    coef, squares = np.linalg.lstsq(np.column_stack([np.ones(300), X]), y)[:2]
    np.testing.assert_allclose(fit.params["coef"], coef[1:], atol=1e-6)
    assert fit.params["scale"] == pytest.approx(np.sqrt(squares[0] / 300), rel=1e-5)


def test_a_steep_edge_on_tied_ratings_is_no_minimum():
    """A high power makes a narrow box round the zeros, at whose edge a descent stops."""
    y = np.repeat([-2.0, -1, 0, 1, 2], [2, 33, 130, 33, 2])
    with pytest.raises(l2.FitError, match="collapse"):
        l2.fit(l2.ExponentialPower(), y)


def test_a_shape_that_closes_in_on_tied_ratings_is_no_fit():
    y = np.repeat([0.3, 0.4, 0.5, 0.6, 0.7], [1, 18, 162, 18, 1])
    with pytest.raises(l2.FitError, match="collapse"):
        l2.fit(l2.Gamma(), y, criterion=l2.DPD(0.5))


def test_trimming_treats_ties_at_zero_as_any_others():
    y = np.repeat([-1.0, 0, 1], [19, 162, 19])
    at_zero, at_three = (l2.fit(l2.Gumbel(), y + by, criterion=l2.Trimmed()) for by in (0, 3))
    assert at_zero.params["loc"] + 3 == pytest.approx(at_three.params["loc"])
    assert at_zero.params["scale"] == pytest.approx(at_three.params["scale"])


def test_ties_that_the_model_cannot_pass_through_are_no_collapse():
    x, y, likelihood = np.linspace(1, 3, 40), np.full(40, 5.0), {"criterion": l2.MLE()}
    line = l2.fit(l2.Regression(l2.Normal(), intercept=False), y, x, **likelihood)
    assert line.params["coef"][0] == pytest.approx(x @ y / (x @ x))
    held = l2.fit(l2.Normal(), y, fixed={"loc": 1.0}, **likelihood)
    assert held.params["scale"] == pytest.approx(4)
