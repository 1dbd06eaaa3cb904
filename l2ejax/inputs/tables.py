"""Whatever a user passes as numbers, read as an array with its column names and row index."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import numpy as np

from l2ejax.errors import InputError
from l2ejax.inputs.arrays import numbers, repeated_column, stacked

_PLAIN = (np.ndarray, np.generic, jax.Array, list, tuple, range, str, bytes, Real)


@dataclass(frozen=True)
class Table:
    """Numbers, with NaN where one is missing."""

    values: Any
    """A float64 copy; or, if large, the user's own NumPy or JAX array of any real type."""
    names: tuple[str, ...] | None = None
    index: Any = None
    """The pandas index, if there was one."""

    def holding(self, values: Any) -> "Table":
        """The same labels on other values."""
        return Table(values, self.names, self.index)


def read(value: Any, argument: str, columns: tuple[str, ...] | None = None) -> Table:
    """Read an array, list, series or frame. `columns` picks those of a frame, in that order."""
    if value is None:
        raise TypeError(f"`{argument}` is None. Pass numbers.")
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    if isinstance(value, Mapping):
        return _from_mapping(value, argument, columns)
    table = None if isinstance(value, _PLAIN) else _from_frame(value, argument, columns)
    return table or Table(numbers(value, f"`{argument}`"))


def read_rows(value: Any, argument: str, columns: tuple[str, ...] | None = None) -> Table:
    """The same, for an argument that has a value for each row."""
    table = read(value, argument, columns)
    if not table.values.ndim:
        raise InputError(f"`{argument}` is a single value. Give one for each row.")
    return table


def outline(value: Any) -> Table:
    """A table with only the length and the pandas index of `value`, for `aligned` to compare."""
    return Table(np.empty(len(value), bool), index=value.index if hasattr(value, "iloc") else None)


def as_numbers(value: Any, argument: str) -> np.ndarray:
    """`value` as a float64 array of its own shape, with NaN where an entry is missing."""
    return np.asarray(read(value, argument).values, dtype=np.float64)


def pick(have: list[Any], wanted: tuple[str, ...] | None, argument: str) -> dict[str, int]:
    """The position among the column names `have` of each one that is wanted (None for all)."""
    names = [str(name) for name in have]
    position = {name: at for at, name in enumerate(names)}
    for name in names if wanted is None else wanted:
        if name not in position:
            raise InputError(
                f"`{argument}` has no column {name!r}, which the fit used. It has {listed(names)}. "
                "Rename the columns, or pass a plain array to match them by position."
            )
        if len(position) < len(names) and names.count(name) > 1:
            raise repeated_column(argument, name)
    return position if wanted is None else {name: position[name] for name in wanted}


def listed(items: Any, limit: int = 12) -> str:
    """A few of `items`, quoted, for a message."""
    shown = ", ".join(repr(item) for item in items[:limit]) or "none"
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def aligned(tables: Mapping[str, Table]) -> Any:
    """The index that the tables share, if any has one. Raises unless their rows pair up."""
    (first, reference), *others = tables.items()
    for argument, table in others:
        if len(table.values) != len(reference.values):
            transposed = table.values.shape[1:] == (len(reference.values),)
            raise InputError(
                f"`{argument}` has {len(table.values)} rows but `{first}` has "
                f"{len(reference.values)}. "
                + ("Transpose it: rows come first." if transposed else "Give one for each row.")
            )
    indexes = {name: table.index for name, table in tables.items() if table.index is not None}
    if not indexes:
        return None
    first, index = next(iter(indexes.items()))
    for argument, other in indexes.items():
        if index.equals(other):
            continue
        # Equal labels may still differ in type, as those of a nullable index do.
        for row, (a, b) in enumerate(zip(index.tolist(), other.tolist(), strict=True)):
            if repr(a) != repr(b):
                raise InputError(
                    f"The indexes of `{first}` and `{argument}` disagree, first at row {row} "
                    f"({a!r} and {b!r}). Pair the rows by label with `.loc`, "
                    f"or by position with `{argument}.to_numpy()`."
                )
    return index


def _from_frame(value: Any, argument: str, wanted: tuple[str, ...] | None) -> Table | None:
    """A frame's columns or a series. None if `value` is neither."""
    import narwhals as nw

    from l2ejax.inputs import frames

    native = frames.wrap(value, argument)
    if native is None:
        return None
    index = nw.maybe_get_index(native)
    if isinstance(native, nw.DataFrame):
        chosen = pick(native.columns, wanted, argument)
        return Table(frames.matrix(native, chosen, argument), tuple(chosen), index)
    if wanted and len(wanted) > 1 and index is not None and index.dtype.kind == "O":
        return _from_frame(value.to_frame().T, argument, wanted)  # one row of a frame
    names = None if native.name in (None, "") else (str(native.name),)
    subject = f"`{argument}`" + (f" (column {names[0]!r})" if names else "")
    return Table(frames.column(native, subject), names, index)


def _from_mapping(value: Mapping[Any, Any], argument: str, wanted: tuple[str, ...] | None) -> Table:
    keys = list(value)
    tables = {}
    chosen = pick(keys, wanted, argument)
    for name, at in chosen.items():
        label = f"{argument}[{name!r}]"
        table = read(value[keys[at]], label)
        if table.values.ndim > 1:
            raise InputError(f"`{label}` has shape {table.values.shape}. Give it one value a row.")
        tables[label] = table.holding(table.values.reshape(-1))
    if not tables:
        raise InputError(f"`{argument}` has no columns. Give it at least one.")
    index = aligned(tables)
    columns = [table.values for table in tables.values()]
    return Table(stacked(columns, len(columns[0])), tuple(chosen), index)
