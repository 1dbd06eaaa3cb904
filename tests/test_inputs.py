"""Arrays and lists: what is accepted, what is refused, and what the message says."""

import subprocess
import sys
import tracemalloc
from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from l2ejax.inputs import arrays
from l2ejax.inputs.checks import Request, check, new_predictors, new_response
from l2ejax.inputs.collinearity import dependent_columns
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import PREDICTORS, Layout
from l2ejax.inputs.tables import as_numbers

Y = np.array([1.0, 0.0, 1.0, 1.0, 0.0])
X = np.array([[1.0, 0], [0, 1], [1, 1], [0, 0], [1, 0]])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def changed(array, at, value):
    array = array.copy()
    array[at] = value
    return array


FORMS = {
    "list": lambda a: a.tolist(),
    "tuple": tuple,
    "int8": lambda a: a.astype(np.int8),
    "uint64": lambda a: a.astype(np.uint64),
    "bool": lambda a: a.astype(bool),
    "float16": lambda a: a.astype(np.float16),
    "float32": lambda a: a.astype(np.float32),
    "bfloat16": lambda a: a.astype(jnp.bfloat16),
    "longdouble": lambda a: a.astype(np.longdouble),
    "big-endian": lambda a: a.astype(">f8"),
    "object": lambda a: a.astype(object),
    "read-only": read_only,
    "strided": lambda a: np.repeat(a, 2, axis=0)[::2],
    "column-major": np.asfortranarray,
    "masked": lambda a: np.ma.array(a, mask=False),
    "column": lambda a: a.reshape(len(a), -1),
    "jax": jax.device_put,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_clean_array(form):
    rows, layout, labels = check(form(Y), form(X), Request(sample_weight=form(np.ones(5))))
    for found, expected in [(rows.y, Y), (rows.known[PREDICTORS], X), (rows.weight, np.ones(5))]:
        np.testing.assert_array_equal(found, expected, strict=True)
    assert (layout, labels) == (Layout((), 2), Labels())


def test_small_input_is_copied_and_unit_weights_take_no_room():
    rows, _, _ = check(Y, X, Request())
    assert not np.shares_memory(rows.y, Y) and not np.shares_memory(rows.known[PREDICTORS], X)
    assert rows.weight.tolist() == [1.0] * 5 and rows.weight.strides == (0,)


@pytest.mark.parametrize(
    ("y", "x", "multivariate", "layout"),
    [
        (Y, Y, False, Layout((), 1)),
        (Y, X[:, :0], False, Layout((), 0)),
        (X, None, True, Layout((2,))),
        (Y, None, True, Layout((1,))),
        (X, None, None, Layout((2,))),
        (Y[:, None], None, None, Layout()),
        ([], X[:0], False, Layout((), 2)),
    ],
)
def test_layouts(y, x, multivariate, layout):
    rows, found, _ = check(y, x, Request(multivariate))
    assert found == layout
    assert rows.y.shape == (len(y), *layout.event)


@pytest.mark.parametrize(
    ("y", "x", "options", "message"),
    [
        (changed(Y, 3, np.nan), X, {}, r'`y` has a missing value \(NaN\) at row 3\..*="drop"'),
        (Y, changed(X, (2, 1), -np.inf), {}, "`X` has -inf at row 2, column 1"),
        ([1, None, 2, None], None, {}, "at row 1, the first of 2 such rows"),
        (np.ma.array([1, 2, 3], mask=[0, 0, 1]), None, {}, "missing value .* row 2"),
        (Y, X[:4], {}, "`X` has 4 rows but `y` has 5"),
        (Y, X.T, {}, "Transpose"),
        (X, Y, {}, "`y` comes before `X`"),
        (3.0, None, {}, "`y` is a single value"),
        (Y, X[..., None], {}, r"`X` has shape \(5, 2, 1\)"),
        (X[..., None], None, {"multivariate": True}, r"shape \(rows, variables\)"),
        (Y, [[1, 2], [1, 2], [3]], {}, "`X` is ragged: row 0 has 2 values and row 2 has 1"),
        (Y, X, {"sample_weight": [1, 1, -2, 1, 1]}, "`sample_weight` has -2.0 at row 2"),
        (Y, X, {"sample_weight": [1, np.nan, 1, 1, 1]}, "`sample_weight` has a missing"),
        (Y, X, {"sample_weight": [1, 1]}, "`sample_weight` has 2 rows"),
        ([1, 2, 2.5], None, {"discrete": True}, "2.5 at row 2.*whole numbers"),
        (Y, X, {"missing": "omit"}, '"raise" or "drop"'),
        (Y, X, {"per_row": lambda _: {"scale": [1, 2]}}, r"`fixed\['scale'\]` has 2 rows"),
    ],
)
def test_bad_values_are_named(y, x, options, message):
    with pytest.raises(ValueError, match=message):
        check(y, x, Request(**options))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (["1.5", "2"], "text"),
        (np.array([1.5, "2"], dtype=object), r"text \('2' at row 1\)"),
        (np.array(["2020-01-01"], dtype="datetime64[D]"), "dates"),
        (np.array([1], dtype="timedelta64[s]"), "durations"),
        ([1j], "complex"),
        (iter([1.0]), "list_iterator"),
        (None, "None"),
        (sparse.eye(3).tocsr(), "toarray"),
    ],
)
def test_what_is_not_numbers_is_refused(value, message):
    with pytest.raises(TypeError, match=f"`y`.*{message}"):
        check(value, None, Request())


def test_as_numbers_takes_any_python_number():
    found = as_numbers([[Decimal("1.5"), Fraction(1, 4)], [None, 10**30]], "start")
    np.testing.assert_array_equal(found, [[1.5, 0.25], [np.nan, 1e30]], strict=True)
    assert as_numbers(True, "start").shape == ()


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: [y[0], y[1]]])
def test_tracers_are_sent_to_the_core(wrap):
    with pytest.raises(TypeError, match=r"l2ejax\.core"):
        jax.eval_shape(lambda y: check(wrap(y), None, Request()), Y)


def test_a_block_counts_rows_from_the_start_of_its_stream():
    with pytest.raises(ValueError, match="row 1003"):
        check(changed(Y, 3, np.inf), X, Request(), first_row=1000)


@pytest.mark.parametrize("seed", range(5))
def test_dropping_keeps_exactly_the_complete_rows_that_have_weight(seed):
    rng = np.random.default_rng(seed)
    data = np.c_[rng.normal(size=(60, 4)), rng.integers(0, 4, 60)]
    data[rng.random(data.shape) < 0.05] = np.nan
    data[7, 1] = np.inf
    before = data.copy()
    request = Request(
        missing="drop", sample_weight=data[:, 4], per_row=lambda _: {"offset": data[:, [3]]}
    )
    rows, _, labels = check(data[:, 0], data[:, 1:3], request)
    complete, weighted = np.isfinite(data).all(axis=1), data[:, 4] != 0
    found = np.c_[rows.y, rows.known[PREDICTORS], rows.known["offset"], rows.weight]
    np.testing.assert_array_equal(found, data[complete & weighted])
    np.testing.assert_array_equal(labels.used, complete & weighted)
    assert labels.dropped == (weighted & ~complete).sum()
    np.testing.assert_array_equal(data, before)


def test_a_weightless_row_may_hold_anything():
    rows, _, labels = check([1, np.nan, 0.5, 2], None, Request(False, True, "raise", [1, 0, 0, 3]))
    assert (rows.y.tolist(), rows.weight.tolist(), labels.dropped) == ([1, 2], [1, 3], 0)


def test_a_large_array_is_checked_where_it_lies(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (300_000, 20))
    x[:] = 1e300
    y = np.zeros(len(x))
    tracemalloc.start()
    rows, _, _ = check(y, x[:, ::-1], Request())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(rows.known[PREDICTORS], x)
    assert peak < y.nbytes + x.nbytes / 20
    x[299_998, 17] = np.nan
    with pytest.raises(ValueError, match="row 299998, column 17"):
        check(y, x, Request())


def test_large_arrays_keep_their_type_and_device(monkeypatch):
    monkeypatch.setattr(arrays, "LARGE", 0)
    with jax.enable_x64(True):
        far, broken = jax.device_put((X * 1e300, changed(X, (3, 1), np.nan)))
    rows, _, _ = check(Y.astype(np.int8), far, Request(discrete=True))
    assert rows.y.dtype == np.int8 and rows.known[PREDICTORS] is far
    with pytest.raises(ValueError, match="row 3, column 1"):
        check(Y, broken, Request())
    rows, _, _ = check(Y, broken, Request(missing="drop"))
    np.testing.assert_array_equal(rows.known[PREDICTORS], X[[0, 1, 2, 4]], strict=True)


def test_arrays_load_no_frame_library():
    code = (
        "import sys; from l2ejax.inputs.checks import Request, check\n"
        "check([1, 2], [[1], [None]], Request(missing='drop'))\n"
        "assert not {'narwhals', 'pandas'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_new_rows_take_the_shape_of_the_fit():
    assert new_predictors([1, 2], Layout((), 2), Labels()).shape == (1, 2)
    assert new_predictors([1, 2], Layout((), 1), Labels()).shape == (2, 1)
    assert new_response(3, Layout(), Labels()).shape == (1,)
    assert new_response([1, 2], Layout((2,)), Labels()).shape == (1, 2)
    with pytest.raises(ValueError, match=r"shape \(rows, 3\)"):
        new_predictors(X, Layout((), 3), Labels())
    with pytest.raises(ValueError, match="without `X`"):
        new_predictors(X, Layout(), Labels())


def test_new_rows_may_be_incomplete_only_if_those_of_the_fit_were():
    with pytest.raises(ValueError, match="row 0, column 1"):
        new_predictors([[1, None]], Layout((), 2), Labels())
    found = new_predictors([[1, None], [1, 2]], Layout((), 2), Labels(dropped=1))
    np.testing.assert_array_equal(found, [[np.nan, np.nan], [1, 2]])


def verdict(*columns, constant=True):
    try:
        dependent_columns(np.column_stack(columns), "abcdefghijkl", constant=constant, argument="X")
    except ValueError as error:
        return str(error)
    return "sound"


@pytest.mark.parametrize("far", [1.0, 1e300])
@pytest.mark.parametrize("seed", range(6))
def test_dependence_is_found_in_any_units_and_beside_a_far_row(seed, far):
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, 47))
    a[5], b[5] = far, 2 * far
    s, t, u = 10.0 ** rng.integers(-100, 100 if far == 1 else 1, 3)
    rare = np.arange(47) == 9
    assert verdict(a * s, b * t, c * u, rare) == "sound"
    assert "'c' duplicates column 'a'" in verdict(a * s, b * t, a * s)
    assert "'d' is a linear function of columns 'a' and 'b'." in verdict(
        a * s, b * t, c, (a - 3 * b) * u
    )
    assert "'c' is a linear function of column 'b'." in verdict(a * s, rare * t, rare * u * 3)


def test_constant_columns():
    x, ones = np.arange(30.0), np.ones(30)
    assert "Column 'b' of `X` is constant (3 in every row)" in verdict(x, 3 * ones)
    assert "is constant" in verdict(x, np.where(x < 9, 0.3, 0.1 + 0.2))
    assert verdict(x, ones, constant=False) == "sound"
    assert "is constant (0" in verdict(x, 0 * ones, constant=False)
    assert "'c' is a linear function of column 'b'" in verdict(x, ones, 2 * ones, constant=False)
    dummies = [x % 3 == level for level in range(3)]
    assert "columns 'a' and 'b' and the constant term" in verdict(*dummies)
    assert verdict(*dummies, constant=False) == "sound"


def test_a_far_origin_neither_makes_nor_hides_dependence():
    time, noise = 1.8e12 + 1000 * np.arange(30), np.random.default_rng(0).normal(size=30)
    assert verdict(time, noise) == "sound"
    assert verdict(time, np.ones(30), constant=False) == "sound"
    assert "'b' is a linear function of column 'a'" in verdict(time, time / 86_400_000)
    assert "'c' is a linear function" in verdict(time, noise, time + 100 * noise)


@pytest.mark.parametrize(("low", "high", "degree"), [(0, 1, 10), (1950, 2020, 3), (10, 20, 6)])
def test_polynomials_are_accepted(low, high, degree):
    powers = np.linspace(low, high, 200)[:, None] ** np.arange(1, degree + 1)
    assert 1e4 < np.linalg.cond((powers - powers.mean(0)) / powers.std(0)) < 2e7
    assert verdict(*powers.T) == "sound"
