"""What a formula makes of a frame, tested below the fit so that nothing is compiled."""

import pickle
import re
import tracemalloc
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import zscore

import l2ejax as l2
from l2ejax.formulas.design import Encoder
from l2ejax.formulas.terms import parse
from l2ejax.formulas.variables import Frame
from l2ejax.inputs.collinearity import dependent_columns

N = 90
LEVELS = ["low", "never", "mid", "high"]


@pytest.fixture
def data():
    rng = np.random.default_rng(5)
    return pd.DataFrame(
        {
            "y": rng.normal(size=N),
            "x": rng.uniform(1, 3, N),
            "z": rng.normal(size=N),
            "k": rng.integers(1, 4, N) * 1000,
            "g": rng.choice(["a", "b", "c"], N),
            "h": rng.choice(["u", "v", "w"], N),
            "o": pd.Categorical(rng.choice(["low", "mid", "high"], N), LEVELS, ordered=True),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 400, N), "D"),
        }
    )


def design(formula, frame, missing="raise", **context):
    """The encoder, and the predictors that it gives the fit."""
    table = Frame.open(frame, "frame")
    terms = parse(formula, list(table.columns))
    encoder, factors = Encoder(terms, {}, missing), [*terms.response, *terms.factors]
    encoder.resolve(factors, table, {"pd": pd, "zscore": zscore, **context})
    keep = table.complete(encoder.columns(factors), np.ones(table.count, bool), None)
    return encoder, encoder.predictors(encoder.learn(factors, table, keep))


# A row and the rows beside it

KEPT = [
    "I(center(x) + center(x)**2)",
    "I(scale(x) * scale(z) - scale(x))",
    "I(x - x.min())",
    "I(z / np.std(z))",
    "I(x > x.median())",
    "I(x - x[0])",
    "I(z / len(z))",
    "np.log1p(x - min(x))",
    "x.clip(upper=x.quantile(0.9))",
    "I(x - x[g == 'a'].mean())",
    "g.map(z.groupby(g).mean())",
    "x.apply(lambda v: max(v, 2))",
    "bs(x, knots=np.quantile(x, [0.3, 0.7]))",
    "bs(center(z), df=4)",
    "cr(x, df=3, constraints='center')",
    "cc(z, df=3)",
    "poly(standardize(x), 2)",
    'center(z * (g != "it\'s"))',
    "scale(`x`)",
    "o.cat.codes",
    "I(o > 'low')",
    "C(o, Poly)",
    "C(k, Sum)",
    "C(k.astype(str))",
    "C(g.str.upper())",
    "C(pd.cut(x, [0, 0.5, 2, 3]))",
    "I((day - day.min()).dt.days)",
    "day.dt.month",
    "hashed(g, levels=16)",
    "h",
]


@pytest.mark.parametrize("seed", range(len(KEPT)))
def test_a_row_is_encoded_alike_in_any_company(data, seed):
    rng = np.random.default_rng(seed)
    others = rng.choice(KEPT, 2, replace=False)
    formula = f"y ~ {KEPT[seed]} + ({others[0]}):({others[1]})"
    encoder, X = design(formula, data)
    encoder = pickle.loads(pickle.dumps(encoder))
    for size in (1, 3, N, 2 * N):
        rows = rng.integers(0, N, size)
        new = data.iloc[rows].astype({"o": str, "k": float} if size < N else {})
        assert_allclose(encoder(new)[0], X[rows], atol=1e-12, err_msg=formula)


def test_summaries_and_codes_are_those_of_the_fit(data):
    encoder, _ = design("y ~ I(center(x) * center(x)) + I(x / x.std()) + o.cat.codes", data)
    expected = [(5 - data.x.mean()) ** 2, 5 / data.x.std(), LEVELS.index("high")]
    assert_allclose(encoder({"x": [5], "o": ["high"]})[0], [expected])


def _winsorised(values):
    return values.clip(upper=values.nlargest(2).min())


@pytest.mark.parametrize(
    "term",
    [
        "lag(x)",
        "x.diff().fillna(0)",
        "x.cumsum()",
        "x.rank()",
        "zscore(x)",
        "winsorised(z)",
        "np.sort(x)",
        "np.arange(len(x))",
        "x.rolling(3, min_periods=1).mean()",
        "x.groupby(g).transform('mean')",
        "g.astype('category').cat.codes",
        "g.duplicated()",
        "pd.get_dummies(g)",
        "C(pd.qcut(x, 3))",
        "pd.cut(x, 3, labels=False)",
    ],
)
def test_a_term_that_reads_other_rows_is_refused(data, term):
    with pytest.raises(ValueError, match="depends on other rows"):
        design(f"y ~ z + I({term})", data, winsorised=_winsorised)


def test_a_response_may_be_ranked_but_not_differenced_over_gaps(data):
    design("y.diff() ~ x", data, "drop")
    data.loc[7, "x"] = np.nan
    design("y.rank() ~ x", data, "drop")
    with pytest.raises(ValueError, match="depends on other rows"):
        design("y.diff() ~ x", data, "drop")


@pytest.mark.parametrize("term", ["np.log(x)", "center(np.log(x))", "bs(np.log(x), df=4)"])
def test_a_row_whose_term_is_infinite_shapes_no_other(data, term):
    data.loc[3, ["x", "g"]] = 0, "only here"
    formula = f"y ~ {term} + g + scale(z)"
    X, expected = design(formula, data, "drop")[1], design(formula, data.drop(3))[1]
    assert np.isnan(X[3]).all()
    assert_allclose(np.delete(X, 3, axis=0), expected)


# Names

NAMES = [
    *["cost ($)", "cost (%)", "cost____", "a b", "a_b", "a", "a.b", "a.T", " a", "", "."],
    *["0", "1", "2.5", "1st", "class", "lambda", "in", "None", "yield"],
    *["it's", 'say "x"', "a\\", "a)", "{a}", "a ~ b", "a:b", "offset(a)", "bs(a)", "Intercept"],
    *["\u00b5g", "\u03bcg", "m\u00b2", "m2", "e\u0301", "\u00e9", "मूल्य"],
    *["np", "center", "I", "log", "df"],
]


@pytest.fixture
def named():
    rng = np.random.default_rng(1)
    return {name: rng.uniform(1, 2, 20) for name in ["y", *NAMES]}


def test_every_name_in_backticks_means_its_column(named):
    values = np.column_stack([named[name] for name in NAMES])
    for term, expected in [
        ("`{0}`", values),
        ("center(`{0}`)", values - values.mean(0)),
        ("I(np.log(`{0}`) - log(`{0}`.max()))", np.log(values / values.max(0))),
        ("center(Q({0!r}))", values - values.mean(0)),
    ]:
        encoder, X = design("y ~ " + " + ".join(map(term.format, NAMES)), named)
        assert_allclose(X, expected, atol=1e-14)
        assert_allclose(encoder({k: v[:1] for k, v in named.items()})[0], expected[:1], atol=1e-14)


def test_a_name_of_one_word_needs_no_backticks(named):
    words = [name for name in NAMES[15:] + NAMES[5:8] if not re.search(r"[\s'\\(){:]", name)]
    encoder, X = design("y ~ " + " + ".join(f"np.log({word})" for word in words), named)
    assert_allclose(X, np.log([named[word] for word in words]).T)
    assert encoder.names == [f"np.log({word})" for word in words]
    X = design("y ~ a.b.round() + I(in * (0 in [0])) + bs(df, df=3)", named)[1]
    assert_allclose(X[:, :2].T, [named["a.b"].round(), named["in"]])


def test_a_name_is_found_in_another_unicode_form(named):
    X = design("y ~ np.log(\u03bcg)", {"y": named["y"], "\u00b5g": named["a"]})[1]
    assert_allclose(X[:, 0], np.log(named["a"]))


@pytest.mark.parametrize("left", ["y", "scale(y)", "log(y)", "np.log(y)", "Q('y')", "y.abs()"])
def test_the_dot_is_every_column_but_the_response(named, left):
    encoder, X = design(f"{left} ~ .", named)
    assert encoder.names == NAMES
    assert_array_equal(X.T, [named[name] for name in NAMES])
    assert design("y ~ . - `1` - a.b - y", named)[0].names == [
        n for n in NAMES if n not in ("1", "a.b")
    ]


def test_powers(data):
    X = design("y ~ exp10(x) + C(k) + I(k**7)", data)[1]
    assert_allclose(X[:, 2:].T, [10**data.x, data.k.astype(float) ** 7])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x**2", "write `I(x**2)`"),
        ("y ~ np.log(x)^3", "write `I(np.log(x)**3)`"),
        ("y ~ g * (x*x)", "write `I(x**2)`"),
        ("y ~ I(x^2)", "written `**`"),
        ("y - x ~ z", "`I(y - x) ~"),
        ("y**2 ~ z", "`I(y**2) ~"),
        ("y ~ . - X", "none has `X`"),
        ("y ~ x - z", "write `I(a - b)`"),
        ("y ~ sqrt(x)", "`np.sqrt(x)`"),
        ("y ~ I(x * 1j)", "real numbers"),
        ("y ~ np.log(`x z`)", "name '`x z`' is not defined"),
        ("y ~ x + 2020", "goes in backticks"),
        ("y ~ day.dt.to_period('M')", "holds periods"),
        ("y ~ np.log(day)", "'day' holds dates"),
    ],
)
def test_a_formula_that_would_mean_something_else(data, formula, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        design(formula, data)


def test_names_that_collide_are_refused():
    with pytest.raises(ValueError, match="two columns named '0'"):
        design("y ~ .", {"y": [1, 2], 0: [1, 2], "0": [3, 5]})
    with pytest.raises(ValueError, match="both a column and a term"):
        design("y ~ . + log(x)", {"y": [1, 2], "x": [1, 2], "log(x)": [3, 5]})


# Levels


@pytest.mark.parametrize("other", ["s\u00e3o p", "S\u00e3o P ", "S\u00e3oP", "Sa\u0303o\u00a0P"])
@pytest.mark.parametrize("dtype", [str, "category"])
def test_one_level_spelt_two_ways(other, dtype):
    frame = pd.DataFrame({"y": 0.0, "a town": pd.Series(["S\u00e3o P", other, "Rio"], dtype=dtype)})
    with pytest.raises(ValueError, match=re.escape(f"'S\u00e3o P' and {other!r}")) as caught:
        design("y ~ .", frame)
    advice = re.search(r"write `(C\(.*\))`", str(caught.value))[1]
    assert design(f"y ~ {advice}", frame)[1].shape == (3, 2)


@pytest.mark.parametrize(("level", "message"), [(1, "both '1' and 1"), ("__x", "underscores")])
def test_no_level_loses_its_column(level, message):
    with pytest.raises(ValueError, match=message):
        design("y ~ C(g)", {"y": [1, 2, 3], "g": ["1", level, "2"]})


def _in_two_chunks(column):
    return pa.chunked_array([pa.array(column[:40]), pa.array(column[40:])])


@pytest.mark.parametrize(
    "convert",
    [
        lambda o: o.array,
        pd.CategoricalIndex,
        pa.array,
        _in_two_chunks,
        lambda o: pd.Series(pd.arrays.ArrowExtensionArray(_in_two_chunks(o))),
        lambda o: pl.Series(o.tolist(), dtype=pl.Enum(LEVELS)),
    ],
)
def test_ordered_categories_keep_their_order(data, convert):
    encoder, X = design("y ~ o + I(o > 'low')", {"y": data.y, "o": convert(data.o)})
    assert encoder.names[:2] == ["o[T.mid]", "o[T.high]"]
    assert_array_equal(X.T, [data.o == "mid", data.o == "high", data.o != "low"])


def test_other_forms_of_a_column_of_levels(data):
    assert_array_equal(design("y ~ g", data.to_dict())[1], design("y ~ g", data)[1])
    raw = data.assign(g=data.g.map(str.encode))
    assert_array_equal(design("y ~ g", raw)[1], design("y ~ g", data)[1])


def test_arrow_backed_categories(data):
    arrow = pd.arrays.ArrowExtensionArray(pa.array(data.g).dictionary_encode())
    assert_array_equal(design("y ~ g", data.assign(g=arrow))[1], design("y ~ g", data)[1])


# Empty cells


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "right",
    ["g * h", "g:h - 1", "g / h + x", "C(g, Sum) * h", "g * h * x", "g:h:bs(x, df=3)", "g * t * h"],
)
def test_empty_cells_lose_just_the_columns_that_they_must(right, seed):
    rng = np.random.default_rng(seed)
    grid = pd.DataFrame(product("abc", "uvw", [0, 1]), columns=["g", "h", "t"])
    cells = rng.choice(9, 2, replace=False)
    empty = np.isin(np.arange(18) // 2, cells)
    frame = pd.concat([grid[~empty]] * 4, ignore_index=True)
    frame["x"], frame["y"] = rng.normal(size=(2, len(frame)))
    encoder, X = design(f"y ~ {right}", frame)
    X = np.c_[np.ones((len(X), int(encoder.terms.intercept))), X]
    assert np.linalg.matrix_rank(X) == X.shape[1]
    whole = smf.ols(f"y ~ {right}", frame).exog
    assert np.linalg.matrix_rank(whole) == np.linalg.matrix_rank(np.c_[whole, X]) == X.shape[1]
    assert np.isfinite(encoder(grid[~empty].assign(x=0.5))[0]).all()
    for _, row in grid[empty].iterrows():
        assert f" = {row.g!r} and h = {row.h!r}" in encoder.notes[0]
        with pytest.raises(ValueError, match=f"Row 0 is in an empty cell.* = {row.g!r}"):
            encoder({**row, "x": 0.3})


def test_collinear_columns_of_the_users_making_stay_an_error(data):
    data = data.query("g != 'a' or h != 'u'").assign(same=lambda d: d.g)
    for right in ("g * h + same", "g * h + g:h:x + g:h:I(2 * x)"):
        encoder, X = design(f"y ~ {right}", data)
        with pytest.raises(ValueError, match="collinear"):
            dependent_columns(X, encoder.names, constant=True, argument="X")
    towns = np.arange(900) % 300
    encoder, X = design("y ~ C(town) + C(state)", {"y": towns, "town": towns, "state": towns // 30})
    with pytest.raises(ValueError, match=r"'C\(state\)\[T.1\]' is a linear function") as caught:
        dependent_columns(X, encoder.names, constant=True, argument="X")
    assert len(str(caught.value)) < 600


# Size


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("x + shop", "`shop` has 5,000 levels"),
        ("C(a):C(b)", r"`C\(a\)` has 40 levels and `C\(b\)`"),
    ],
)
def test_a_huge_design_is_refused_before_it_is_built(right, message):
    row = np.arange(200_000)
    frame = {"y": row, "x": row, "shop": [f"s{at}" for at in range(5000)] * 40}
    frame |= {"a": row % 40, "b": row % 41}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            l2.fit_formula(f"y ~ {right}", frame)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
