"""Whatever a user passes as numbers, read as an array with its column names and row index."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import jax
import numpy as np

from l2ejax.errors import InputError

LARGE = 32 * 2**20
"""Arrays of more bytes than this are used where they lie. Smaller ones are copied."""

_KINDS = {"U": "text", "S": "text", "T": "text", "M": "dates", "m": "durations"}
_DATED = {"date": "dates", "datetime": "dates", "Timestamp": "dates", "Period": "periods"}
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
    if not isinstance(value, _PLAIN):
        from l2ejax.data import frames

        table = frames.read(value, argument, columns)
        if table is not None:
            return table
    return Table(numbers(value, f"`{argument}`"))


def as_numbers(value: Any, argument: str) -> np.ndarray:
    """`value` as a float64 array of its own shape, with NaN where an entry is missing."""
    return np.asarray(read(value, argument).values, dtype=np.float64)


def numbers(value: Any, subject: str) -> Any:
    """The `Table.values` of something that has no labels. `subject` names it in an error."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, numbers(value.filled(0), subject))
    on_device = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    array = value if on_device and value.nbytes > LARGE else _array(value, subject)
    kind = array.dtype.kind
    if kind == "O":
        return _from_objects(array, subject)
    if kind == "c":
        raise TypeError(f"{subject} holds complex numbers. Pass its real part or its modulus.")
    if kind == "f" and array.dtype.itemsize > 8:
        with np.errstate(over="ignore"):
            return array.astype(np.float64)
    if not np.can_cast(array.dtype, np.float64):
        raise not_numbers(subject, _KINDS.get(kind, f"values of type {array.dtype}"))
    return array if array.nbytes > LARGE else np.array(array, dtype=np.float64, order="C")


def not_numbers(subject: str, content: str, example: str = "") -> TypeError:
    """The error for something that holds `content` where numbers belong."""
    if content in ("dates", "durations", "periods"):
        remedy = "Convert them to a number first, such as days since the start."
    else:
        remedy = "Convert it to numbers or, for categories, use `fit_formula`."
    return TypeError(f"{subject} holds {content}{example}, not numbers. {remedy}")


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
            raise InputError(f"`{argument}` has two columns named {name!r}. Rename or drop one.")
    return position if wanted is None else {name: position[name] for name in wanted}


def listed(items: Any, limit: int = 12) -> str:
    """A few of `items`, quoted, for a message."""
    shown = ", ".join(repr(item) for item in items[:limit]) or "none"
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def stacked(columns: list[np.ndarray], count: int) -> np.ndarray:
    """Columns side by side. A large result is column-major, which is the quickest to fill."""
    order: Any = "F" if 8 * count * len(columns) > LARGE else "C"
    matrix = np.empty((count, len(columns)), order=order)
    for at, column in enumerate(columns):
        matrix[:, at] = column
    return matrix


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


def _array(value: Any, subject: str) -> np.ndarray:
    if hasattr(value, "toarray"):
        raise TypeError(f"{subject} is sparse. Pass a dense array, from its `toarray()`.")
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            f"{subject} is being traced by JAX, and this function needs its values. "
            "Inside `jit`, `vmap` or `grad`, use the pure functions of `l2ejax.core`."
        ) from None
    except ValueError as error:
        lengths = [np.size(row) for row in value] if isinstance(value, list | tuple) else []
        row = next((at for at, length in enumerate(lengths) if length != lengths[0]), None)
        if row is None:
            raise InputError(f"{subject} cannot be read as an array: {error}") from None
        raise InputError(
            f"{subject} is ragged: row 0 has {lengths[0]} values and row {row} has {lengths[row]}. "
            "Give every row the same length."
        ) from None


def _from_objects(array: np.ndarray, subject: str) -> np.ndarray:
    """Python numbers of any type. Text is refused even where it spells a number."""
    values = np.empty(array.size)
    for at, item in enumerate(array.flat):
        if isinstance(item, Real | Decimal | np.bool_):
            values[at] = item
        elif item is None or item is np.ma.masked or type(item).__name__ == "NAType":
            values[at] = np.nan
        elif array.ndim == 0:
            raise TypeError(
                f"{subject} is a {type(item).__name__}. Pass an array, a list or a data frame."
            )
        else:
            content = "text" if isinstance(item, str | bytes) else f"a {type(item).__name__}"
            row, *column = np.unravel_index(at, array.shape)
            place = f"row {row}" + "".join(f", column {j}" for j in column)
            dated = _DATED.get(type(item).__name__)
            raise not_numbers(subject, dated or content, f" ({item!r:.40} at {place})")
    return values.reshape(array.shape)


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
