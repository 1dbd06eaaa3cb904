"""Many samples, held end to end, and the forms in which users give them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inputs.arrays import LARGE
from l2ejax.inputs.censored import unpacked
from l2ejax.inputs.checks import Request, check, shaped
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import ENDS, PRECISION, PREDICTORS, Layout, Rows
from l2ejax.inputs.tables import Table, aligned, outline, read, read_rows
from l2ejax.sources.memory import MemorySource


class Column(NamedTuple):
    """One argument's rows for all samples. Samples that share theirs have the same `start`."""

    values: np.ndarray
    start: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, count: np.ndarray) -> "Column":
        """From rows that are end to end, or shared. Large ones are copied, as small ones were."""
        start = np.cumsum(count) - count if len(values) == count.sum() else np.zeros_like(count)
        return cls(np.array(values, copy=values.nbytes > LARGE or None), start)

    @classmethod
    def stacked(cls, array: np.ndarray) -> "Column":
        """From an array with the leading axes (samples, rows)."""
        members, length, *rest = array.shape
        return cls(array.reshape(members * length, *rest), length * np.arange(members))

    @classmethod
    def shared(cls, values: np.ndarray, members: int) -> "Column":
        return cls(values, np.zeros(members, int))


@dataclass(frozen=True)
class Batch:
    """Samples whose shapes are right, but whose values have not been checked."""

    y: Column
    known: dict[str, Column]
    count: np.ndarray
    weight: Column | None = None
    labels: Labels = field(default_factory=Labels)
    clusters: Column | None = None
    form: Any = np.ndarray
    """The type of the user's `ys`: an array, a list or a dict; or each row's place in a column."""

    @property
    def layout(self) -> Layout:
        x = self.known.get(PREDICTORS)
        columns = None if x is None else x.values.shape[1]
        return Layout(self.y.values.shape[1:], columns, ENDS[0] in self.known)

    def own(self, column: Column, member: int) -> np.ndarray:
        """One sample's part of a column."""
        return column.values[column.start[member] :][: self.count[member]]

    def shaped(self, flat: np.ndarray, keys: np.ndarray) -> Any:
        """A value for each row, sample after sample, in the form of the user's `ys`."""
        if isinstance(self.form, np.ndarray):
            return flat[np.argsort(self.form)]
        if self.form is np.ndarray:
            return flat.reshape(len(self.count), -1)
        pieces = np.split(flat, np.cumsum(self.count)[:-1])
        return pieces if self.form is list else dict(zip(keys.tolist(), pieces, strict=True))

    def gathered(self, column: Column, members: np.ndarray, length: int) -> np.ndarray:
        """These samples' parts of a column as float64, padded with copies of their first value."""
        offsets = np.arange(length) * (np.arange(length) < self.count[members, None])
        values = column.values.take(column.start[members, None] + offsets, axis=0)
        return values.astype(float, copy=False)

    def padded(self, members: np.ndarray, length: int) -> Rows:
        """These samples as float64 rows, padded with weightless copies of their first."""
        real = np.arange(length) < self.count[members, None]
        gathered = partial(self.gathered, members=members, length=length)
        weight = real * 1.0 if self.weight is None else np.where(real, gathered(self.weight), 0)
        return Rows(gathered(self.y), {k: gathered(c) for k, c in self.known.items()}, weight)

    def source(self, member: int, request: Request) -> MemorySource:
        """One sample, checked as `fit` would check it."""
        y, known = self.own(self.y, member), {k: self.own(c, member) for k, c in self.known.items()}
        x = known.pop(PREDICTORS, None)
        weight = self.weight and self.own(self.weight, member)
        request = replace(request, sample_weight=weight, per_row=lambda _: known)
        rows, layout, labels = check(y, x, request)
        index, start = self.labels.index, self.y.start[member]
        index = None if index is None else index[start : start + len(y)]
        labels = replace(labels, y=self.labels.y, x=self.labels.x, index=index)
        if self.labels.weights:
            own = rows.known.get(PRECISION, rows.weight)
            labels = replace(
                labels, weights=(self.labels.weight_kind, own.sum() ** 2 / (own @ own))
            )
        return MemorySource(rows, layout, labels)


def read_batch(
    ys: Any,
    X: Any,
    request: Request,
    per_row: Mapping[str, Any],
    *,
    by: Any = None,
    weight: Any = None,
    groups: Any = None,
) -> tuple[Batch, np.ndarray]:
    """The user's samples, and what names each. `per_row` has the fixed values that vary."""
    ys, ends = unpacked(ys, request.discrete)
    fixed = {**per_row, **ends}
    known = {name: f"fixed[{name!r}]" for name in fixed} | {PREDICTORS: "X"}
    values = dict(zip(known.values(), [*fixed.values(), X], strict=True))
    values |= {"sample_weight": weight, "groups": None if groups is None else _numbered(groups)}
    values = {argument: value for argument, value in values.items() if value is not None}
    keys, count, tables, form = _separate(ys, values) if by is None else _grouped(ys, values, by)
    try:
        y = shaped(tables["ys"], "y", request.multivariate)
        others = {name: shaped(tables[name], name, y.values.ndim > 1) for name in values}
    except InputError:
        shapes = ", ".join(f"`{name}` {table.values.shape[1:]}" for name, table in tables.items())
        raise InputError(
            f"One row of a sample has the shapes: {shapes}. A row of `ys` is one value, or a "
            "vector for a multivariate model; a row of `X` is a vector; a weight is one value."
        ) from None
    columns = {argument: Column.of(table.values, count) for argument, table in others.items()}
    own = {name: columns[argument] for name, argument in known.items() if argument in columns}
    labels = Labels(y.names, None if X is None else tables["X"].names, y.index)
    weight, groups = columns.get("sample_weight"), columns.get("groups")
    return Batch(Column.of(y.values, count), own, count, weight, labels, groups, form), keys


def _numbered(labels: Any) -> Any:
    """Labels of any type as numbers, in the same containers. A missing one is NaN."""
    import pandas as pd

    if isinstance(labels, Mapping):
        return {key: _numbered(each) for key, each in labels.items()}
    if _is_list(labels) and len(labels) and np.ndim(next(iter(labels))):
        return [_numbered(each) for each in labels]
    codes = pd.factorize(np.ravel(labels))[0].reshape(np.shape(labels))
    numbers = np.where(codes < 0, np.nan, codes)
    return pd.Series(numbers, labels.index) if isinstance(labels, pd.Series) else numbers


_Read = tuple[np.ndarray, np.ndarray, dict[str, Table], Any]
"""The samples' keys and counts of rows, each argument's rows, and `Batch.form`."""


def _grouped(ys: Any, values: Mapping[str, Any], by: Any) -> _Read:
    """Long columns, which `by` divides into samples in the order of its sorted labels."""
    import pandas as pd

    if np.ndim(by) != 1 or not len(by):
        raise InputError(
            "`by` must be a column with one label for each row, such as frame['shop']."
        )
    codes, keys = pd.factorize(pd.Series(by), sort=True)
    if (codes < 0).any():
        raise InputError(f"`by` has no label at row {codes.argmin()}. Label or remove such rows.")
    tables = {name: read_rows(value, name) for name, value in {"ys": ys, **values}.items()}
    index, order = aligned(tables | {"by": outline(by)}), np.argsort(codes, kind="stable")
    index = None if index is None else index[order]
    for name, table in tables.items():
        tables[name] = Table(np.asarray(table.values)[order], table.names, index)
    return np.asarray(keys), np.bincount(codes), tables, order


def _separate(ys: Any, values: Mapping[str, Any]) -> _Read:
    """Samples as the rows of an array, or as the entries of a list or a dict."""
    keys = None
    form: type = dict if isinstance(ys, Mapping) else list
    if isinstance(ys, Mapping):
        keys = np.fromiter(ys, object)
        values = {
            argument: [value[key] for key in ys]
            if isinstance(value, Mapping) and value.keys() == ys.keys()
            else value
            for argument, value in values.items()
        }
        ys = list(ys.values())
    if _is_list(ys) and len(ys) and np.ndim(next(iter(ys))):
        table, count = _joined(list(ys), "ys")
    else:
        table = read(ys, "ys")
        if table.values.ndim < 2 or not len(table.values):
            raise InputError(
                f"`ys` has shape {table.values.shape}. Give one or more samples: as an array of "
                "shape (samples, rows), as a list, or as one long column with labels in `by`."
            )
        keys = None if table.index is None else np.asarray(table.index)
        count = np.full(len(table.values), table.values.shape[1])
        table, form = Table(Column.stacked(np.asarray(table.values)).values), np.ndarray
    tables = {argument: _beside(value, argument, count, ys) for argument, value in values.items()}
    return np.arange(len(count)) if keys is None else keys, count, {"ys": table, **tables}, form


def _beside(value: Any, argument: str, count: np.ndarray, ys: Any) -> Table:
    """An argument that has rows of its own for each sample, or the same rows for all."""
    members, equal = len(count), (count == count[0]).all()
    constant = argument.startswith("fixed")
    if _is_list(value) and len(value) == members and (not equal or np.ndim(next(iter(value)))):
        table, own = _joined(list(value), argument, list(ys) if _is_list(ys) else None)
        if (own == count).all():
            return table
        if not equal or (own != own[0]).any():
            at = int((own != count).argmax())
            raise InputError(
                f"`{argument}[{at}]` has {own[at]} rows but `ys[{at}]` has {count[at]}. "
                "Give one for each row."
            )
    table = read_rows(value, argument)
    array = np.asarray(table.values)
    if constant and array.shape[:2] == (members, 1):
        return Table(np.repeat(array[:, 0], count, axis=0))
    if equal and array.shape[:2] == (members, count[0]):
        return Table(Column.stacked(array).values)
    if equal and len(array) == count[0]:
        return table
    forms = f"a list of {members} arrays, one for each sample"
    if equal:
        forms = f"{count[0]} rows for all samples to share, or shape ({members}, {count[0]}, ...)"
    if constant:
        forms += f"; or shape ({members}, 1) for one value a sample"
    raise InputError(f"`{argument}` has shape {array.shape}. Give it {forms}.")


def _joined(pieces: list[Any], argument: str, ys: Any = None) -> tuple[Table, np.ndarray]:
    """Samples end to end, and their lengths. Frames are matched to the first by column name."""
    first = read_rows(pieces[0], f"{argument}[0]")
    names, arrays = first.names if first.values.ndim > 1 else None, []
    for at, piece in enumerate(pieces):
        table = read_rows(piece, f"{argument}[{at}]", names)
        if table.values.shape[1:] != first.values.shape[1:]:
            raise InputError(
                f"`{argument}[{at}]` has shape {table.values.shape} but `{argument}[0]` has "
                f"{first.values.shape}. Samples may differ only in their number of rows."
            )
        if table.index is not None and ys is not None:
            aligned({f"ys[{at}]": read(ys[at], "ys"), f"{argument}[{at}]": table})
        arrays.append(table.values)
    return Table(np.concatenate(arrays), names), np.array([len(array) for array in arrays])


def _is_list(value: Any) -> bool:
    """Whether its entries may be arrays of different lengths."""
    of_objects = getattr(value, "dtype", None) == np.dtype(object) and np.ndim(value) == 1
    return isinstance(value, list | tuple) or of_objects
