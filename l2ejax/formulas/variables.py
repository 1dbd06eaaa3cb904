"""The values that a formula's names stand for, in one form whichever library holds them."""

from collections.abc import Collection, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues
from formulaic.parser.types import Factor
from pandas.api.extensions import ExtensionArray
from pandas.api.types import infer_dtype

from l2ejax.errors import InputError
from l2ejax.inputs import frames
from l2ejax.inputs.arrays import numbers
from l2ejax.inputs.scan import failing, finite, first_fault
from l2ejax.inputs.tables import Table, aligned, listed, outline, pick

_KINDS = {
    "boolean": "boolean",
    "integer": "integer",
    "floating": "number",
    "mixed-integer-float": "number",
    "decimal": "number",
    "string": "text",
    "bytes": "text",
    "mixed": "text",
    "mixed-integer": "text",
    "categorical": "category",
    "date": "date",
    "datetime": "date",
    "datetime64": "date",
    "timedelta": "duration",
    "timedelta64": "duration",
    "period": "period",
}


@dataclass
class Frame:
    """Columns of equal length, by name. Each is converted to pandas when it is first used."""

    argument: str
    columns: dict[str, Any]
    count: int
    index: Any
    _converted: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, value: Any, argument: str) -> "Frame":
        """Open a data frame, a record array or a mapping of names to columns."""
        if isinstance(value, np.ndarray) and value.dtype.names:
            value = {name: value[name] for name in value.dtype.names}
        if isinstance(value, Mapping) and value:
            pick(list(value), None, argument)
            columns = {str(key): _as_column(v) for key, v in value.items()}
            tables = {f"{argument}[{name!r}]": outline(v) for name, v in columns.items()}
            return cls(argument, columns, len(next(iter(columns.values()))), aligned(tables))
        frame = frames.wrap(value, argument)
        if not isinstance(frame, nw.DataFrame):
            raise TypeError(
                f"`{argument}` must be a data frame or a dict of columns, which the formula finds "
                f"by name. It is a {type(value).__name__}."
            )
        pick(frame.columns, None, argument)
        columns = {str(series.name): series.to_native() for series in frame.iter_columns()}
        return cls(argument, columns, len(frame), nw.maybe_get_index(frame))

    def __getitem__(self, name: str) -> Any:
        """A pandas column indexed by position; or, for a matrix, an array or a frame."""
        if name not in self.columns:
            raise InputError(
                f"`{self.argument}` has no column {name!r}. It has {listed(list(self.columns))}."
            )
        if name not in self._converted:
            self._converted[name] = _as_pandas(self.columns[name], name)
        return self._converted[name]

    def has_rows_of(self, value: Any) -> bool:
        """Whether `value` has one entry for each row."""
        if isinstance(value, str | Mapping) or not isinstance(value, Sized):
            return False
        return getattr(value, "ndim", 1) > 0 and len(value) == self.count

    def require_rows(self, name: str, value: Any) -> None:
        """Raise unless the rows of `value` pair up with the frame's."""
        own = Table(np.empty(self.count, dtype=bool), index=self.index)
        aligned({self.argument: own, name: outline(value)})

    def complete(
        self, names: Iterable[str], keep: np.ndarray, remedy: str | None, ends: Collection[str] = ()
    ) -> np.ndarray:
        """Those of the rows `keep` that lack nothing. Given a `remedy`, any other is an error.

        The columns `ends` bound an interval, and may be infinite.
        """
        names = [name for name in names if isinstance(self[name], pd.Series)]
        marks = np.zeros((len(names), self.count))
        for row, name in zip(marks, names, strict=True):
            values = self[name]
            if values.dtype.kind == "f" and name not in ends:
                row[:] = values.to_numpy(np.float64, na_value=np.nan)
            else:
                row[values.isna().to_numpy()] = np.nan
        bad = failing(marks.T, finite)
        if bad is None:
            return keep
        if remedy and (bad & keep).any():
            found = first_fault(Table(marks.T, tuple(names), self.index), bad & keep, finite, 0)
            raise InputError(f"`{self.argument}` has {found}. {remedy}")
        return keep & ~bad

    def rows(self, name: str, keep: np.ndarray) -> Any:
        """The complete rows `keep` of a column, in a plain type."""
        values = renumbered(self[name], keep)
        return plain(values) if isinstance(values, pd.Series) else values


def renumbered(values: Any, rows: np.ndarray) -> Any:
    """Some rows of a column or a matrix, by position or by a mask, numbered from 0."""
    if isinstance(values, np.ndarray):
        return values[rows]
    return values.iloc[rows].reset_index(drop=True)


def bare(value: Any) -> Any:
    """A factor's values without formulaic's wrapper."""
    return value.__wrapped__ if isinstance(value, FactorValues) else value


def is_categorical(value: Any) -> bool:
    marked = isinstance(value, FactorValues)
    return marked and value.__formulaic_metadata__.kind is Factor.Kind.CATEGORICAL


def kind(values: Any) -> str:
    """What a column holds: a value of `_KINDS`, or "other"."""
    return _KINDS.get(infer_dtype(values), "other") if isinstance(values, pd.Series) else "other"


def plain(values: pd.Series) -> pd.Series:
    """A column without nullable or Arrow types."""
    content = kind(values)
    if content == "date":
        return pd.to_datetime(values)
    if content == "duration":
        return pd.to_timedelta(values)
    if content == "text":
        return values.astype(object)
    if content in ("category", "period", "other"):
        return values
    if content == "number" or values.hasnans:
        return pd.Series(values.to_numpy(np.float64, na_value=np.nan))
    if content == "boolean":
        return values.astype(bool)
    return pd.Series(values.tolist()) if values.dtype.kind != "i" else values.astype(np.int64)


def _as_column(value: Any) -> Any:
    if isinstance(value, Mapping):  # from `to_dict()`
        return pd.Series(value)
    return value if np.ndim(value) else [value]


def _as_pandas(value: Any, name: str) -> Any:
    if isinstance(value, pd.Index | ExtensionArray):
        value = pd.Series(value)
    if isinstance(getattr(value, "dtype", None), pd.ArrowDtype):
        value = value.array.__arrow_array__()
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.reset_index(drop=True)
    series = frames.wrap(value, name)
    if isinstance(series, nw.DataFrame):
        return pd.DataFrame(
            {c.name: _as_pandas(c.to_native(), name) for c in series.iter_columns()}
        )
    if not isinstance(series, nw.Series):
        if np.ndim(value) > 1:
            return np.asarray(numbers(value, f"`{name}`"), dtype=np.float64)
        return pd.Series(value if isinstance(value, list | np.ndarray) else np.asarray(value))
    dtype, native = series.dtype, series.to_native()
    if isinstance(dtype, nw.Enum):
        return pd.Series(pd.Categorical(series.to_list(), dtype.categories, ordered=True))
    if frames.is_categorical(series):
        ordered = series.implementation.is_pyarrow() and native.type.ordered
        return native.to_pandas() if ordered else pd.Series(pd.Categorical(series.to_list()))
    if dtype.is_float() or ((dtype.is_integer() or dtype.is_boolean()) and not series.null_count()):
        return pd.Series(series.to_numpy())
    return pd.Series(series.to_list(), dtype=object)
