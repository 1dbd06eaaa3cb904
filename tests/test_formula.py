"""`fit_formula` against statsmodels, and its handling of missing values and of new frames.

Most formulas have three predictors, so that they share one compiled fit.
"""

import math
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import l2ejax as l2
from l2ejax.formulas.design import Encoder
from l2ejax.formulas.terms import parse
from l2ejax.formulas.variables import Frame

N = 60


@pytest.fixture
def data():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(
        {
            "x": rng.uniform(1, 3, N),
            "z": rng.normal(size=N),
            "g": rng.permutation(np.resize(["b", "c", "a"], N)),
            "h": rng.choice(["u", "v"], N),
            "flag": rng.random(N) < 0.5,
            "k": rng.integers(1, 4, N),
            "total": rng.integers(5, 15, N),
        },
        index=rng.integers(0, 20, N),
    )
    frame["y"] = 2 * frame.x + (frame.g == "b") + rng.normal(size=N)
    frame["won"] = rng.binomial(frame.total, frame.x / 4)
    frame["lost"] = frame.total - frame.won
    frame["größe in m"] = frame.z**2
    return frame


def mle(formula, frame, **options):
    return l2.fit_formula(formula, frame, criterion=l2.MLE(), **options)


def coefficients(fit):
    return np.r_[fit.params.get("intercept", []), fit.params["coef"]]


def assert_matches(fit, peer):
    assert list(fit.names)[: len(peer.params)] == list(peer.params.index)
    assert_allclose(coefficients(fit), peer.params, rtol=1e-6)


def assert_same(fit, other):
    assert list(fit.names) == list(other.names)
    assert_allclose(coefficients(fit), coefficients(other), rtol=1e-7)


@pytest.mark.parametrize(
    "right",
    [
        "x * g + z + h",
        "x + g - 1",
        "x:z + x + C(k) + z:h + g:h",
        "bs(x, df=5) * h + I(z**2)",
        "cr(x, df=4) - 1",
        "cr(x, df=3, constraints='center') + standardize(z)",
        "C(g, Treatment('b')) + Q(\"größe in m\")",
        "C(g, Sum) + center(x)",
        "I(x > 2) + flag + I(flag * z) + np.log(k)",
        "(g + h + x) ** 2 - g:x",
        "h / x",
    ],
)
def test_columns_are_those_of_statsmodels(data, right):
    terms, frame = parse(f"y ~ {right}", []), Frame.open(data, "frame")
    encoder = Encoder(terms, {}, "raise")
    encoder.resolve(terms.factors, frame, {})
    X, _ = encoder(data)
    peer = smf.ols(f"y ~ {right}", data)
    assert encoder.names == peer.exog_names[terms.intercept :]
    assert_allclose(X, peer.exog[:, int(terms.intercept) :], atol=1e-10)
    assert_allclose(encoder(data.iloc[[7]])[0], X[[7]], atol=1e-12)


@pytest.mark.parametrize("formula", ["np.log(y + 5) ~ x + g", "y ~ x * flag", "y ~ g - 1", "y ~ 1"])
def test_least_squares_matches_statsmodels(data, formula):
    fit, peer = mle(formula, data), smf.ols(formula, data).fit()
    assert_matches(fit, peer)
    assert_allclose(fit.predict(data.iloc[:5, ::-1]), peer.predict(data.iloc[:5]), rtol=1e-6)


def test_poisson_offsets_match_statsmodels_and_follow_new_frames(data):
    data["exposure"] = np.log(data.total)
    peer = smf.glm("won ~ x + g", data, offset=data.exposure, family=sm.families.Poisson()).fit()
    for formula, options in [
        ("won ~ x + g + offset(np.log(total))", {}),
        ("won ~ x + g", {"offset": "exposure"}),
        ("won ~ x + g", {"fixed": {"offset": "exposure"}}),
    ]:
        fit = mle(formula, data, family=l2.Poisson(), **options)
        assert_matches(fit, peer)
        assert_allclose(fit.predict(data[:4]), peer.fittedvalues[:4], rtol=1e-6)
        with pytest.raises(ValueError, match=r"no column '(total|exposure)'"):
            fit.predict(data[["x", "g"]])
        again = fit.predict(data[["x", "g"]], fixed={"offset": data.exposure})
        assert_allclose(again, peer.fittedvalues, rtol=1e-6)


@pytest.mark.parametrize(("name", "family"), [("offset", l2.Poisson()), ("trials", l2.Binomial())])
def test_values_given_for_each_row_are_asked_for_again(data, name, family):
    fixed, X = {name: data.total}, np.c_[data.g == "b", data.g == "c", data.x]
    plain = l2.fit(l2.Regression(family), data.won, X, fixed=fixed, criterion=l2.MLE())
    for fit, new in [(mle("won ~ x + g", data, family=family, **fixed), data), (plain, X)]:
        with pytest.raises(ValueError, match=f"one `{name}` a row"):
            fit.predict(new)
        assert_allclose(fit.predict(new, fixed=fixed), plain.predict(), rtol=1e-6)


def test_a_zero_exposure_is_dropped_with_its_level(data):
    peer = smf.glm(
        "won ~ x + g", data[1:], offset=np.log(data.total[1:]), family=sm.families.Poisson()
    )
    data["total"], data["g"] = np.r_[0, data.total[1:]], ["only here", *data.g[1:]]
    exposure = np.r_[-np.inf, np.log(data.total[1:])]
    for right, offset in [("x + g + offset(np.log(total))", None), ("x + g", exposure)]:
        fit = mle(f"won ~ {right}", data, family=l2.Poisson(), offset=offset, missing="drop")
        assert_matches(fit, peer.fit())
        assert fit.labels.dropped == 1
        with pytest.raises(ValueError, match="-inf at row 0"):
            mle(f"won ~ {right}", data, family=l2.Poisson(), offset=offset)


@pytest.mark.parametrize(
    ("family", "counts", "right", "message"),
    [
        ("Poisson", "won * (g != 'a')", "x + g", "is 0 in all 20 rows with g = 'a'"),
        ("Poisson", "won * (g != 'c')", "x + C(g, Sum)", r"with C\(g, Sum\) = 'c'"),
        ("Poisson", "won * (flag | (h == 'v'))", "flag * h", "with flag = False and h = 'u'"),
        ("Poisson", "-1 - won", "x + g", "must lie at or above 0. 60 of 60 rows"),
        ("Binomial", "total + won", "x + g", r"between 0 and \d+ .*`trials`"),
        ("Binomial", "total * (x > 2)", "x + g", r"column 'x' is below 2\.0"),
        ("Binomial", "total * (x + z > 2)", "x + z + h", "columns 'x', 'z' do so together"),
    ],
)
def test_a_failure_names_its_evidence(data, family, counts, right, message):
    data["count"] = data.eval(counts, engine="python")
    options = {"trials": "total"} if family == "Binomial" else {}
    with pytest.raises((l2.FitError, ValueError), match=message) as caught:
        mle(f"count ~ {right}", data, family=getattr(l2, family)(), **options)
    assert "alpha" not in str(caught.value)


def test_an_empty_cell_is_left_out_and_named(data):
    data["flag"] &= data.h == "u"
    fit = mle("y ~ flag * h + x", data)
    assert_allclose(fit.predict(data), smf.ols("y ~ flag + h + x", data).fit().fittedvalues)
    text = " ".join(fit.summary().split())
    assert "Empty cells: flag = True and h = 'v'. Left out: 'flag[T.True]:h[T.v]'." in text
    with pytest.raises(ValueError, match="Row 1 is in an empty cell"):
        fit.predict({"flag": [True, True], "h": ["u", "v"], "x": [1, 2]})


def test_grouped_binomial_matches_statsmodels(data):
    peer = smf.glm("won + lost ~ x + g", data, family=sm.families.Binomial()).fit()
    for left, trials in [("won + lost", None), ("cbind(won, lost)", None), ("won", "total")]:
        fit = mle(f"{left} ~ x + g", data, family=l2.Binomial(), trials=trials)
        assert_matches(fit, peer)
        assert_allclose(fit.predict(data), peer.fittedvalues * data.total, rtol=1e-6)
        assert_allclose(fit.predict(data[["x", "g"]]), peer.fittedvalues, rtol=1e-6)


def test_weights_and_groups_by_name(data):
    assert_matches(
        mle("y ~ x + g", data, sample_weight="k"), smf.wls("y ~ x + g", data, weights=data.k).fit()
    )
    data["site"] = [f"site {row // 4}" for row in range(N)]
    named = mle("y ~ .", data[["y", "x", "g", "site"]], groups="site")
    X = np.c_[data.g == "b", data.g == "c", data.x]
    model = l2.Regression(l2.Normal())
    plain = l2.fit(model, data.y.to_numpy(), X, criterion=l2.MLE(), groups=np.arange(N) // 4)
    assert_allclose(named.stderr["coef"], plain.stderr["coef"], rtol=1e-8)
    assert not np.allclose(named.stderr["coef"], mle("y ~ x + g", data).stderr["coef"])


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype({"g": "category", "k": "uint8", "flag": object}),
        lambda d: d.assign(y=[Decimal(value) for value in d.y]),
        lambda d: d.to_dict("list"),
        lambda d: pl.from_pandas(d).cast({"g": pl.Categorical, "y": pl.Decimal(20, 12)}),
        lambda d: pa.table(d.astype({"g": "category"})),
    ],
)
@pytest.mark.parametrize("formula", ["y ~ g + I(k**7)", "y ~ C(k) + flag"])
def test_every_library_and_column_type_gives_the_same_fit(data, convert, formula):
    expected, fit = mle(formula, data), mle(formula, convert(data))
    assert_same(fit, expected)
    assert_allclose(fit.predict(data), expected.predict(convert(data)))


def test_declared_levels_keep_their_order_and_unused_ones_go(data):
    levels = ["c", "never", "a", "b"]
    for frame in [
        data.astype({"g": pd.CategoricalDtype(levels)}),
        pl.from_pandas(data).cast({"g": pl.Enum(levels)}),
        pa.table(data.astype({"g": pd.CategoricalDtype(levels, ordered=True)})),
    ]:
        assert list(mle("y ~ g + x", frame).names)[1:3] == ["g[T.a]", "g[T.b]"]


def test_awkward_names_and_large_integers(data):
    data = data.assign(**{"<b>$x$</b>": data.x, "C": data.total * 10**7})
    fit = mle("y ~ `<b>$x$</b>` + np.sqrt(`größe in m`) + I(C**3)", data)
    assert list(fit.names)[1:3] == ["<b>$x$</b>", "np.sqrt(`größe in m`)"]
    X = np.c_[np.ones(N), data.x, data.z.abs(), data.total**3]
    assert_allclose(fit.predict(data), X @ np.linalg.lstsq(X, data.y)[0], rtol=1e-6)


def test_attributes_and_columns_named_like_transforms(data):
    dated = data.assign(day=pd.date_range("2020-01-20", periods=N), C=data.x)
    fit = mle("y ~ C(h) + C + day.dt.month", dated)
    expected = mle("y ~ h + x + month", data.assign(month=dated.day.dt.month))
    assert_allclose(
        fit.predict(pl.from_pandas(dated)), expected.predict(data.assign(month=dated.day.dt.month))
    )


def test_the_callers_variables_are_used_and_survive_pickling(data):
    power, extra = 2, data.z.to_numpy()
    formula = "y ~ I(x**power) + I(math.pi * k) + extra"
    fit = l2.fit_formula(formula, data, criterion=l2.MLE())
    X = np.c_[np.ones(N), data.x**power, math.pi * data.k, extra]
    assert_allclose(coefficients(fit), np.linalg.lstsq(X, data.y)[0], rtol=1e-6)
    copy = pickle.loads(pickle.dumps(fit))
    assert_allclose(copy.predict(data.assign(extra=extra)), X @ coefficients(fit))
    with pytest.raises(ValueError, match="no column 'extra'"):
        copy.predict(data)
    with pytest.raises(ValueError, match="indexes of `frame` and `extra` disagree"):
        mle("y ~ extra", data, context={"extra": data.z[::-1]})


@pytest.mark.parametrize("column", ["y", "x", "g", "k", "h"])
def test_no_row_is_dropped_unless_asked(data, column):
    data.iloc[4, data.columns.get_loc("g")] = "only here"
    data[column] = data[column].mask(np.arange(N) == 4)
    data["unused"] = np.nan
    before = data.copy()
    formula, options = "y ~ center(x) + g", {"sample_weight": "k", "groups": "h"}
    with pytest.raises(ValueError, match=f"missing value .* at row 4.* column '{column}'"):
        mle(formula, data, **options)
    fit = mle(formula, data, missing="drop", **options)
    assert_same(fit, mle(formula, data[np.arange(N) != 4], **options))
    assert fit.labels.dropped == 1 and len(fit.weights) == N
    assert fit.labels.index.equals(data.index)
    pd.testing.assert_frame_equal(data, before)


def test_incomplete_rows_predict_nan_after_a_fit_that_dropped_some(data):
    data["g"] = data.g.mask(np.arange(N) == 2)
    fit = mle("y ~ x + g", data, missing="drop")
    assert_array_equal(np.isnan(fit.predict(data)), np.arange(N) == 2)
    assert np.isnan(fit.predict(data.iloc[[2]])).all()


@pytest.mark.parametrize(
    ("new", "error", "message"),
    [
        ({"x": [1, 2], "g": ["a", "d"]}, ValueError, "`g` at row 1 .* unseen .*'d'.*'a', 'b', 'c'"),
        ({"x": [1, 2], "g": ["a", None]}, ValueError, "missing value .* row 1, column 'g'"),
        ({"x": 1.0, "g": 3}, ValueError, "unseen"),
        ({"x": "1", "g": "a"}, TypeError, "'x' held numbers"),
        ({"g": "a"}, ValueError, "no column 'x'"),
        (np.ones((2, 3)), TypeError, "data frame"),
    ],
)
def test_bad_new_frames(data, new, error, message):
    with pytest.raises(error, match=message):
        mle("y ~ x + g", data).predict(new)


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        ("y ~ x + nope", ValueError, "no column 'nope'. It has 'x', 'z'"),
        ("y ~ np.log(nope)", ValueError, "'nope' is not defined.*'x', 'z'"),
        ("y ~ np.log(g)", TypeError, "'g' holds text"),
        ("y ~ x + day", TypeError, "`day` holds dates"),
        ("y ~ numerals", TypeError, r"`numerals` holds text.*C\(numerals\)"),
        ("g ~ x", TypeError, "`g`.* holds text"),
        ("h ~ x", TypeError, r"I\(h == '.'\)"),
        ("y ~ np.log(k - 1)", ValueError, r"-inf at row \d+.*'np.log\(k - 1\)'"),
        ("y ~ C(g, levels=['a', 'b'])", ValueError, "'c'.* not among `levels`"),
        ("y ~ g.map({'a': 'A', 'b': 'B'})", ValueError, r"at row \d+ is missing"),
        ("y ~ x + z + I(x - z)", ValueError, r"'I\(x - z\)' is a linear function of"),
        ("y ~ x + I(x > 0)", ValueError, "True in every row"),
        ("y ~ x.mean()", ValueError, "one value for each"),
        ("y ~ x:offset(z)", ValueError, "cannot be a response or an offset"),
        ("y ~ x +", ValueError, "cannot be parsed"),
        ("y | g ~ x", ValueError, "response ~ predictors"),
        ("x + z", ValueError, "response ~ predictors"),
    ],
)
def test_bad_formulas(data, formula, error, message):
    data["day"] = pd.date_range("2020-01-01", periods=N)
    data["numerals"] = data.x.astype(str)
    with pytest.raises(error, match=message):
        mle(formula, data)
