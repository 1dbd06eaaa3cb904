"""Values without labels as arrays of numbers, and the errors for those that are none."""

import math
from decimal import Decimal
from numbers import Real
from typing import Any

import jax
import numpy as np

from l2ejax.errors import InputError

MOST_NUMBERS = 250_000_000
"""Of an X that is made dense. They take 2 GB, and about three times that while it is built."""
LARGE = 32 * 2**20
"""Arrays of more bytes than this are used where they lie. Smaller ones are copied."""

_KINDS = {"U": "text", "S": "text", "T": "text", "M": "dates", "m": "durations"}
_DATED = {"date": "dates", "datetime": "dates", "Timestamp": "dates", "Period": "periods"}


def numbers(value: Any, subject: str) -> Any:
    """The `Table.values` of something that has no labels. `subject` names it in an error."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, numbers(value.filled(0), subject))
    array = value if is_placed(value) and value.nbytes > LARGE else _array(value, subject)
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


def is_placed(value: Any) -> bool:
    """Whether `value` is an array of rows on some device."""
    concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return concrete and value.ndim > 0


def not_numbers(subject: str, content: str, example: str = "") -> TypeError:
    """The error for something that holds `content` where numbers belong."""
    if content in ("dates", "durations", "periods"):
        remedy = "Convert them to a number first, such as days since the start."
    else:
        remedy = "Convert it to numbers or, for categories, use `fit_formula`."
    return TypeError(f"{subject} holds {content}{example}, not numbers. {remedy}")


def repeated_column(argument: str, name: str) -> InputError:
    return InputError(f"`{argument}` has two columns named {name!r}. Rename or drop one.")


def stacked(columns: list[np.ndarray], count: int) -> np.ndarray:
    """Columns side by side. A large result is column-major, which is the quickest to fill."""
    order: Any = "F" if 8 * count * len(columns) > LARGE else "C"
    matrix = np.empty((count, len(columns)), order=order)
    for at, column in enumerate(columns):
        matrix[:, at] = column
    return matrix


def _array(value: Any, subject: str) -> np.ndarray:
    if hasattr(value, "toarray"):
        if subject != "`X`":
            raise TypeError(f"{subject} is sparse. Pass a dense array, from its `toarray()`.")
        if math.prod(value.shape) > MOST_NUMBERS:
            raise InputError(
                f"{subject} is sparse, with shape {value.shape}, and the limit is {MOST_NUMBERS:,} "
                "numbers, zeros included. To fit a factor of any size, absorb it: `y ~ x | firm`."
            )
        return value.toarray()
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
