"""Find the rows that hold a bad value, in one read and with no large temporary."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.execution.threads import overlapped
from l2ejax.inputs.tables import Table

MEND_OR_DROP = 'Mend such rows, or pass missing="drop" to leave them out.'

_PAGE = 2**17
"""How many entries are tested at a time: few enough for the outcome to stay in cache."""
_PAGES = 16  # in one thread's job

Test = Callable[[Any], Any]


def finite(values: Any) -> Any:
    return values.__array_namespace__().isfinite(values)


def whole(values: Any) -> Any:
    return values == values.__array_namespace__().floor(values)


def not_negative(values: Any) -> Any:
    return ~(values < 0)


def failing(values: Any, test: Test) -> np.ndarray | None:
    """Which rows have an entry that fails `test`, or None if none has. Integers pass every test."""
    if values.dtype.kind in "biu" or values.size == 0:
        return None
    if isinstance(values, jax.Array):
        with working():
            return None if _all_pass(test, values) else np.asarray(_rows_fail(test, values))
    step = max(1, _PAGE * len(values) // values.size)

    bad = np.zeros(len(values), dtype=bool)

    def mark(first: int) -> None:
        for start in range(first, min(first + _PAGES * step, len(values)), step):
            if not (passed := test(values[start : start + step])).all():
                bad[start : start + step] = ~passed.reshape(len(passed), -1).all(axis=1)

    list(overlapped([partial(mark, first) for first in range(0, len(values), _PAGES * step)]))
    return bad if bad.any() else None


@partial(jax.jit, static_argnums=0)
def _all_pass(test: Test, values: jax.Array) -> jax.Array:
    return test(values).all()


@partial(jax.jit, static_argnums=0)
def _rows_fail(test: Test, values: jax.Array) -> jax.Array:
    return ~test(values).reshape(len(values), -1).all(axis=1)


def first_fault(table: Table, bad: np.ndarray, test: Test, first_row: int) -> str:
    """The first offending entry and its place, in words."""
    row, count = int(bad.argmax()), int(bad.sum())
    with working():
        entries = np.asarray(table.values[row], dtype=np.float64).reshape(-1)
    column = int(test(entries).argmin())
    value = float(entries[column])
    text = f"{'a missing value (NaN)' if np.isnan(value) else value} at row {first_row + row}"
    label = str(row) if table.index is None else repr(table.index[row : row + 1].tolist()[0])
    if label != str(row):
        text += f" (index {label})"
    if table.names:
        text += f", column {table.names[column]!r}"
    elif len(entries) > 1:
        text += f", column {column}"
    return text if count == 1 else f"{text}, the first of {count} such rows"


def no_rows(subject: str, lacking: Mapping[str, int]) -> InputError:
    """The error for input of which no row is left, from each column's count of missing values."""
    message = f"{subject} has no rows that are complete and have weight."
    if any(lacking.values()):
        worst = max(lacking, key=lacking.__getitem__)
        message += f" Most is missing from {worst}, in {lacking[worst]:,} rows: fill or remove it."
    return InputError(message)
