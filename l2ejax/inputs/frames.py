"""Data frames and series of pandas, polars and pyarrow, through narwhals."""

from typing import Any

import narwhals as nw
import numpy as np
from narwhals import dependencies

from l2ejax.inputs.arrays import not_numbers, numbers, repeated_column, stacked


def wrap(value: Any, argument: str) -> Any:
    """`value` as a narwhals frame or series, or None."""
    arrow = dependencies.get_pyarrow()
    if arrow and isinstance(value, arrow.RecordBatch):
        value = arrow.table(value)
    elif arrow and isinstance(value, arrow.Array):
        value = arrow.chunked_array([value])
    try:
        native = nw.from_native(value, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        names = list(map(str, getattr(value, "column_names", value.columns)))
        raise repeated_column(argument, max(names, key=names.count)) from None
    if isinstance(native, nw.LazyFrame):
        raise TypeError(
            f"`{argument}` is a lazy frame. Collect it first, or stream it as `Chunks`."
        )
    return native if isinstance(native, nw.DataFrame | nw.Series) else None


def is_categorical(series: nw.Series[Any]) -> bool:
    """Whether the column's type declares it to hold categories."""
    return series.dtype in (nw.Categorical, nw.Enum)


def matrix(frame: nw.DataFrame[Any], chosen: dict[str, int], argument: str) -> np.ndarray:
    """The columns with these names and positions as numbers."""
    whole = list(chosen.values()) == list(range(frame.shape[1]))
    if whole and set(frame.schema.dtypes()) == {nw.Float64()}:
        return numbers(frame.to_numpy(), f"`{argument}`")  # often a view
    series = list(frame.iter_columns())
    found = [column(series[at], f"Column {name!r} of `{argument}`") for name, at in chosen.items()]
    return stacked(found, len(frame))


def column(series: nw.Series[Any], subject: str) -> np.ndarray:
    """One column as numbers, with NaN for null."""
    dtype = series.dtype
    if dtype.is_temporal():
        raise not_numbers(subject, "durations" if dtype == nw.Duration else "dates")
    if dtype == nw.String and series.null_count() < len(series):
        raise not_numbers(subject, "text")
    if is_categorical(series):
        # Codes such as 1, 2, 3 could be amounts or labels. Only 0 and 1 mean the same as both.
        if not set(series.drop_nulls().unique().to_list()) <= {0, 1}:
            raise TypeError(
                f"{subject} is categorical. Use `fit_formula` to encode its categories, "
                "or cast it to a number if its values are amounts."
            )
        return numbers(series.to_list(), subject)
    if (dtype.is_numeric() or dtype.is_boolean()) and dtype not in (nw.Int64, nw.UInt64):
        # Arrow refuses to round 64-bit integers in a cast, so NumPy converts those.
        series = series.cast(nw.Float64)
    return numbers(series.to_numpy(), subject)
