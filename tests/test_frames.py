"""pandas, polars and pyarrow input: the same numbers, with their names, never misaligned."""

from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import l2ejax as l2
from l2ejax.inputs.checks import Request, check, new_predictors, new_response
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.inputs.tables import as_numbers

LIBRARIES = {
    "pandas": pd.DataFrame,
    "nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "pandas-arrow": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "batch": pa.record_batch,
    "dict": dict,
}
every_library = pytest.mark.parametrize("frame", LIBRARIES.values(), ids=LIBRARIES)

TYPED = {
    "größe in m": [1.5, None, 2.5, 3.5, 4.5, 5.5],
    "count": [1, 2, None, 4, 5, 6],
    "flag": [True, False, True, None, False, True],
    "price": [Decimal(text) if text else None for text in ("1.25", "2", "3", "4", "", "6.50")],
}
NUMBERS = np.array(list(TYPED.values()), dtype=float).T


@every_library
def test_nullable_boolean_and_decimal_columns(frame):
    table = frame(TYPED)
    np.testing.assert_array_equal(as_numbers(table, "X"), NUMBERS)
    rows, _, labels = check(table["count"], table, Request(missing="drop"))
    np.testing.assert_array_equal(rows.known[PREDICTORS], NUMBERS[[0, 5]])
    assert (rows.y.tolist(), labels.x, labels.dropped) == ([1, 6], tuple(TYPED), 4)
    with pytest.raises(ValueError, match="at row 1, column 'größe in m'"):
        check(range(6), table, Request())


@every_library
def test_integers_beyond_the_precision_of_floats(frame):
    found = as_numbers(frame({"a": [2**60 + 1, 1], "b": [2**60 + 1, None]}), "X")
    np.testing.assert_array_equal(found, [[2.0**60, 2.0**60], [1, np.nan]])


@every_library
def test_floats_with_a_null(frame):
    found = as_numbers(frame({"a": [1.5, None], "b": [0.5, 2.5]}), "X")
    np.testing.assert_array_equal(found, [[1.5, 0.5], [np.nan, 2.5]])


@every_library
@pytest.mark.parametrize("values", [["1", "2"], [date(2020, 1, 1)] * 2, [timedelta(1)] * 2])
def test_text_and_dates_are_refused_by_name(frame, values):
    with pytest.raises(TypeError, match=r"'when'.*not numbers"):
        check([1, 2], frame({"x": [1.0, 2.0], "when": values}), Request())


def test_periods_are_named_as_such():
    X = pd.DataFrame({"x": [1.0, 2.0], "when": pd.period_range("2020-01", periods=2, freq="M")})
    for given, place in [(X, "'when'"), (X.to_numpy(), "column 1")]:
        with pytest.raises(TypeError, match=rf"(?=.*{place}).*holds periods.*days since"):
            as_numbers(given, "X")


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1, 2, 3], dtype="category"),
        pl.Series(["a", "b", "a"], dtype=pl.Categorical),
        pa.array(["a", "b", "a"]).dictionary_encode(),
    ],
)
def test_categories_are_sent_to_the_formula(column):
    with pytest.raises(TypeError, match=r"categorical.*fit_formula"):
        as_numbers(column, "X")


def test_categories_of_0_and_1_are_their_values_not_their_codes():
    column = pd.Series(pd.Categorical([1, 0, None], categories=[1, 0]))
    np.testing.assert_array_equal(as_numbers(column, "y"), [1, 0, np.nan])


def test_lazy_frames_and_repeated_names_are_refused():
    with pytest.raises(TypeError, match="lazy"):
        as_numbers(pl.LazyFrame({"x": [1]}), "X")
    with pytest.raises(ValueError, match="two columns named 'x'"):
        as_numbers(pd.DataFrame([[1, 2]], columns=["x", "x"]), "X")


@pytest.mark.parametrize("index", [[3, 1, 2, 0], ["a", "a", "b", "b"], [(0, 1), (0, 2)] * 2])
def test_a_shared_index_is_kept_and_rows_stay_in_place(index):
    table = pd.DataFrame({"y": [1, 2, 3, 4], "x": [5, 6, 7, 8]}, index=pd.Index(index))
    rows, _, labels = check(table["y"], table[["x"]], Request(sample_weight=table["x"]))
    assert rows.y.tolist() == [1, 2, 3, 4] and rows.weight.tolist() == [5, 6, 7, 8]
    assert labels.index.tolist() == index and (labels.y, labels.x) == (("y",), ("x",))


def test_indexes_that_disagree_are_refused():
    y = pd.Series([1.0, 2.0, 3.0])
    other = y.iloc[[0, 2, 1]]
    for x, request in [
        (other.to_frame(), Request()),
        ({"a": y, "b": other}, Request()),
        (None, Request(sample_weight=other)),
        (None, Request(per_row=lambda _: {"scale": other})),
    ]:
        with pytest.raises(ValueError, match=r"indexes .* disagree, first at row 1 \(1 and 2\)"):
            check(y, x, request)


def test_an_error_gives_the_index_label():
    with pytest.raises(ValueError, match=r"row 1 \(index 'b'\), column 'mass'"):
        check(pd.Series([1, None], ["a", "b"], name="mass"), None, Request())


@every_library
def test_new_frames_are_matched_by_name(frame):
    old = frame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    _, layout, labels = check(old, old, Request(multivariate=True))
    new = frame({"b": [5.0], "note": ["text"], "a": [6.0]})
    assert new_predictors(new, layout, labels).tolist() == [[6, 5]]
    assert new_response(new, layout, labels).tolist() == [[6, 5]]
    assert new_predictors(pd.Series({"b": 5, "a": 6}), layout, labels).tolist() == [[6, 5]]
    assert new_predictors([[5, 6]], layout, labels).tolist() == [[5, 6]]
    with pytest.raises(ValueError, match="no column 'b'"):
        new_predictors(frame({"a": [1.0], "c": [1.0]}), layout, labels)


def test_the_same_table_gives_the_same_fit_in_every_library():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 3))
    y = x @ [1, 2, 3] + rng.normal(size=50)
    model = l2.Regression(l2.Normal())
    expected = l2.fit(model, y, x)
    for frame in LIBRARIES.values():
        fit = l2.fit(model, frame({"y": y})["y"], frame(dict(zip("abc", x.T, strict=True))))
        np.testing.assert_array_equal(fit.params["coef"], expected.params["coef"])
        assert list(fit.names)[1:4] == ["a", "b", "c"]
        backwards = frame(dict(zip("cba", x.T[::-1], strict=True)))
        np.testing.assert_array_equal(fit.predict(backwards), expected.predict(x))
