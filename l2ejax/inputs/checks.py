"""The one place where input is checked and turned into rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.inputs.censored import unpacked
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import ENDS, PREDICTORS, Layout, Rows
from l2ejax.inputs.scan import (
    MEND_OR_DROP,
    Test,
    failing,
    finite,
    first_fault,
    no_rows,
    not_negative,
    whole,
)
from l2ejax.inputs.tables import Table, aligned, read, read_rows

_ONE_COLUMN = (
    " Pass one column; or use a multivariate model, or `fit_many` for many samples. "
    "In a regression, `y` comes before `X`."
)
_KINDS = "frequency", "sampling", "precision"
NOT_WHOLE = (
    'Weights are taken as counts of rows unless you say what they are: pass weight_kind="sampling" '
    'for survey or population weights, "precision" for inverse variances, or "frequency".'
)
_TWO_OPEN_ENDS = "A censored row with two open ends says nothing, and so is missing too. "


def _nothing(layout: Layout) -> Mapping[str, Any]:
    return {}


@dataclass(frozen=True)
class Request:
    """What a fit needs of its input."""

    multivariate: bool | None = False
    """Whether y is a vector, or None if the data decide."""
    discrete: bool = False
    missing: str = "raise"
    sample_weight: Any = None
    per_row: Callable[[Layout], Mapping[str, Any]] = _nothing
    """Gives the user's fixed values that have one entry a row."""
    weight_kind: str | None = "frequency"
    """None if the user has not said, and the weights must then be whole."""

    def __post_init__(self) -> None:
        if self.missing not in ("raise", "drop"):
            raise InputError(f'`missing` must be "raise" or "drop", not {self.missing!r}.')
        if self.weight_kind not in (None, *_KINDS):
            raise InputError(f"`weight_kind` must be one of {_KINDS}, not {self.weight_kind!r}.")


def check(
    y: Any, X: Any, request: Request, *, first_row: int | None = None
) -> tuple[Rows, Layout, Labels]:
    """Check a whole input, or the block of a stream that starts at `first_row`.

    Small arrays come back as float64 copies. Large ones keep their type, strides and device, and
    are copied only if rows must be left out.
    """
    y, ends = unpacked(y, request.discrete)
    tables = {"y": shaped(read_rows(y, "y"), "y", request.multivariate)}
    if ends and tables["y"].values.ndim > 1:
        raise InputError("A censored `y` has one value a row, and needs a model of one variable.")
    if X is not None:
        tables["X"] = shaped(read_rows(X, "X"), "X")
    layout = Layout(
        tables["y"].values.shape[1:], None if X is None else tables["X"].values.shape[1]
    )
    known = {} if X is None else {PREDICTORS: "X"}
    for name, value in {**request.per_row(layout), **ends}.items():
        known[name] = argument = f"fixed[{name!r}]"
        tables[argument] = shaped(read_rows(value, argument), argument, bool(layout.event))
    if request.sample_weight is not None:
        table = shaped(read_rows(request.sample_weight, "sample_weight"), "sample_weight")
        tables["sample_weight"] = table.holding(np.asarray(table.values, dtype=np.float64))
    index = aligned(tables)

    used, dropped = _usable(tables, request, first_row or 0)
    if first_row is None and dropped and not np.any(used):
        raise no_rows("The input", _lacking(tables))
    arrays = {argument: table.values for argument, table in tables.items()}
    if used is not None:
        with working():
            arrays = {argument: values[used] for argument, values in arrays.items()}
    rows = Rows(
        arrays["y"],
        {name: arrays[argument] for name, argument in known.items()},
        arrays.get("sample_weight", np.broadcast_to(1.0, len(arrays["y"]))),
    )
    layout = layout._replace(censored=ENDS[0] in known)
    x_names = None if X is None else tables["X"].names
    return rows, layout, Labels(tables["y"].names, x_names, index, used, dropped)


def new_predictors(X: Any, layout: Layout, labels: Labels) -> np.ndarray:
    """New rows of X, as an (n, p) array. A frame is matched by name if the fit had names."""
    if layout.columns is None:
        raise InputError("This model was fitted without `X`, so it takes none.")
    return _new(X, "X", layout.columns, labels.x, labels)


def new_response(y: Any, layout: Layout, labels: Labels) -> np.ndarray:
    """New rows of y, as an (n,) or (n, d) array, matched as in `new_predictors`."""
    if layout.event:
        return _new(y, "y", layout.event[0], labels.y, labels)
    return _new(y, "y", 1, None, labels)[:, 0]


def _new(
    value: Any, argument: str, width: int, names: tuple[str, ...] | None, labels: Labels
) -> np.ndarray:
    """A fit that left out incomplete rows accepts them here too, as rows of NaN."""
    if value is None:
        raise InputError(f"`{argument}` is needed, with {width} column(s) as in the fit.")
    table = read(value, argument, names)
    values = np.asarray(table.values, dtype=np.float64)
    if values.ndim < 2 and (width == 1 or values.size == width):
        values = values.reshape(-1, width)
    if values.shape[1:] != (width,):
        raise InputError(
            f"`{argument}` has shape {values.shape}, but the fit had {width} column(s). "
            f"Give it shape (rows, {width})."
        )
    bad = failing(values, finite)
    if bad is None:
        return values
    if labels.dropped:
        return np.where(bad[:, None], np.nan, values)
    found = first_fault(table.holding(values), bad, finite, 0)
    raise InputError(f"`{argument}` has {found}. Fill in or remove such rows.")


def shaped(table: Table, argument: str, multivariate: bool | None = False) -> Table:
    """An argument's rows in the shape that a model takes: a lone column gains or loses an axis.

    X is a matrix, as is a y that is `multivariate`. A weight, or any other y, is a vector.
    """
    shape = table.values.shape
    lone = shape[1:] in ((), (1,))
    if argument.startswith("fixed"):
        return _reshaped(table) if lone and not multivariate else table
    if argument == "X":
        if len(shape) > 2:
            raise InputError(f"`X` has shape {shape}. Give it shape (rows, predictors).")
        return _reshaped(table, 1) if lone else table
    if argument == "y" and (multivariate or (multivariate is None and not lone)):
        if len(shape) > 2 or shape[1:] == (0,):
            raise InputError(f"`y` has shape {shape}. Give it shape (rows, variables).")
        return _reshaped(table, 1) if lone else table
    if not lone:
        remedy = _ONE_COLUMN if argument == "y" else ""
        raise InputError(f"`{argument}` has shape {shape}, but takes one value a row.{remedy}")
    return _reshaped(table)


def _reshaped(table: Table, *row: int) -> Table:
    if table.values.shape[1:] == row:
        return table
    with working():
        return table.holding(table.values.reshape(len(table.values), *row))


def _lacking(tables: dict[str, Table]) -> dict[str, int]:
    """How many values each column of each argument is missing."""
    lacking = {}
    for argument, table in tables.items():
        counts = np.atleast_1d((~np.isfinite(table.values)).sum(axis=0)).ravel()
        for name, count in zip(table.names or range(len(counts)), counts, strict=False):
            lacking[f"column {name!r} of " * (table.values.ndim > 1) + f"`{argument}`"] = count
    return lacking


def _usable(
    tables: dict[str, Table], request: Request, first_row: int
) -> tuple[np.ndarray | None, int]:
    """Which rows to fit (None for all), and how many are left out for being incomplete."""
    used = np.ones(len(tables["y"].values), dtype=bool)

    def offenders(argument: str, test: Test) -> np.ndarray | None:
        bad = failing(tables[argument].values, test)
        return bad & used if bad is not None and (bad & used).any() else None

    def refuse(argument: str, test: Test, remedy: str) -> None:
        if (bad := offenders(argument, test)) is not None:
            found = first_fault(tables[argument], bad, test, first_row)
            raise InputError(f"`{argument}` has {found}. {remedy}")

    if "sample_weight" in tables:
        refuse("sample_weight", not_negative, "No weight may be negative.")
        used &= tables["sample_weight"].values != 0
    dropped, hint = 0, _TWO_OPEN_ENDS * (f"fixed[{ENDS[0]!r}]" in tables)
    for argument in tables:
        if request.missing == "raise":
            refuse(argument, finite, hint * (argument == "y") + MEND_OR_DROP)
        elif (bad := offenders(argument, finite)) is not None:
            used &= ~bad
            dropped += int(bad.sum())
    if "sample_weight" in tables and request.weight_kind is None:
        refuse("sample_weight", whole, NOT_WHOLE)
    if request.discrete:
        remedy = "This model is for counts: give whole numbers, or use a continuous family."
        refuse("y", whole, remedy)
    return None if used.all() else used, dropped
