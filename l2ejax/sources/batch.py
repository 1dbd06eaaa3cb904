"""Many samples, held end to end, and the forms in which users give them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inputs.arrays import LARGE
from l2ejax.inputs.censored import unpacked
from l2ejax.inputs.checks import Request, check
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import ENDS, PREDICTORS, Layout, Rows
from l2ejax.inputs.tables import Table, aligned, read
from l2ejax.sources.memory import MemorySource


class Column(NamedTuple):
    """One argument's rows for all samples. Samples that share theirs have the same `start`."""

    values: np.ndarray
    start: np.ndarray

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
    per_row = {**per_row, **ends}
    known = {f"fixed[{name!r}]": name for name in per_row} | {"X": PREDICTORS}
    values = dict(zip(known, [*per_row.values(), X], strict=True))
    values |= {"sample_weight": weight, "groups": None if groups is None else _numbered(groups)}
    values = {argument: value for argument, value in values.items() if value is not None}
    keys, count, tables, starts, form = (
        _separate(ys, values) if by is None else _grouped(ys, values, by)
    )

    def shaped(argument: str, *shape: int) -> Column:
        values = tables[argument].values  # small ones are copies already
        array = np.array(values, copy=values.nbytes > LARGE or None)
        return Column(array.reshape(len(array), *shape), starts[argument])

    # The checks of a single fit settle the shape of a row.
    empty = {argument: np.empty((0, *table.values.shape[1:])) for argument, table in tables.items()}
    fixed = {name: empty[argument] for argument, name in known.items() if name != PREDICTORS}
    request = replace(request, sample_weight=empty.get("sample_weight"), per_row=lambda _: fixed)
    try:
        like = check(empty["ys"], empty.get("X"), request)[0]
    except ValueError:
        shapes = ", ".join(f"`{argument}` {array.shape[1:]}" for argument, array in empty.items())
        raise InputError(
            f"One row of a sample has the shapes: {shapes}. A row of `ys` is one value, or a "
            "vector for a multivariate model; a row of `X` is a vector; a weight is one value."
        ) from None
    columns = {
        name: shaped(argument, *like.known[name].shape[1:])
        for argument, name in known.items()
        if argument in tables
    }
    y = shaped("ys", *like.y.shape[1:])
    weights = None if weight is None else shaped("sample_weight")
    labels = Labels(
        tables["ys"].names, None if X is None else tables["X"].names, tables["ys"].index
    )
    clusters = None if groups is None else shaped("groups")
    return Batch(y, columns, count, weights, labels, clusters, form), keys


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


_Read = tuple[np.ndarray, np.ndarray, dict[str, Table], dict[str, np.ndarray], Any]


def _grouped(ys: Any, values: Mapping[str, Any], by: Any) -> _Read:
    """Long columns, which `by` divides into samples in the order of its sorted labels."""
    import pandas as pd

    if np.ndim(by) != 1 or not len(by):
        raise InputError(
            "`by` must be a column with one label for each row, such as frame['shop']."
        )
    codes, keys = pd.factorize(by if isinstance(by, pd.Series) else pd.Series(by), sort=True)
    if (codes < 0).any():
        raise InputError(f"`by` has no label at row {codes.argmin()}. Label or remove such rows.")
    tables = {argument: _rows(value, argument) for argument, value in {"ys": ys, **values}.items()}
    index = aligned(
        tables | {"by": Table(codes, None, by.index if isinstance(by, pd.Series) else None)}
    )
    order, count = np.argsort(codes, kind="stable"), np.bincount(codes)
    index = None if index is None else index[order]
    tables = {
        name: Table(np.asarray(t.values)[order], t.names, index) for name, t in tables.items()
    }
    return np.asarray(keys), count, tables, dict.fromkeys(tables, np.cumsum(count) - count), order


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
        start = np.cumsum(count) - count
    else:
        table = read(ys, "ys")
        if table.values.ndim < 2 or not len(table.values):
            raise InputError(
                f"`ys` has shape {table.values.shape}. Give one or more samples: as an array of "
                "shape (samples, rows), as a list, or as one long column with labels in `by`."
            )
        keys = None if table.index is None else np.asarray(table.index)
        count = np.full(len(table.values), table.values.shape[1])
        flat, start = Column.stacked(np.asarray(table.values))
        table, form = Table(flat), np.ndarray
    tables, starts = {"ys": table}, {"ys": start}
    for argument, value in values.items():
        tables[argument], starts[argument] = _beside(value, argument, count, ys)
    return np.arange(len(count)) if keys is None else keys, count, tables, starts, form


def _beside(value: Any, argument: str, count: np.ndarray, ys: Any) -> tuple[Table, np.ndarray]:
    """An argument that has rows of its own for each sample, or the same rows for all."""
    members, equal = len(count), (count == count[0]).all()
    constant = argument.startswith("fixed")
    if _is_list(value) and len(value) == members and (not equal or np.ndim(next(iter(value)))):
        table, own = _joined(list(value), argument, list(ys) if _is_list(ys) else None)
        if (own == count).all():
            return table, np.cumsum(count) - count
        if not equal or (own != own[0]).any():
            at = int((own != count).argmax())
            raise InputError(
                f"`{argument}[{at}]` has {own[at]} rows but `ys[{at}]` has {count[at]}. "
                "Give one for each row."
            )
    table = _rows(value, argument)
    array = np.asarray(table.values)
    if constant and array.shape[:2] == (members, 1):
        return Table(np.repeat(array[:, 0], count, axis=0)), np.cumsum(count) - count
    if equal and array.shape[:2] == (members, count[0]):
        flat, start = Column.stacked(array)
        return Table(flat), start
    if equal and len(array) == count[0]:
        return table, np.zeros(members, int)
    forms = f"a list of {members} arrays, one for each sample"
    if equal:
        forms = f"{count[0]} rows for all samples to share, or shape ({members}, {count[0]}, ...)"
    if constant:
        forms += f"; or shape ({members}, 1) for one value a sample"
    raise InputError(f"`{argument}` has shape {array.shape}. Give it {forms}.")


def _joined(pieces: list[Any], argument: str, ys: Any = None) -> tuple[Table, np.ndarray]:
    """Samples end to end, and their lengths. Frames are matched to the first by column name."""
    first = _rows(pieces[0], f"{argument}[0]")
    names, arrays = first.names if first.values.ndim > 1 else None, []
    for at, piece in enumerate(pieces):
        table = _rows(piece, f"{argument}[{at}]", names)
        if table.values.shape[1:] != first.values.shape[1:]:
            raise InputError(
                f"`{argument}[{at}]` has shape {table.values.shape} but `{argument}[0]` has "
                f"{first.values.shape}. Samples may differ only in their number of rows."
            )
        if table.index is not None and ys is not None:
            aligned({f"ys[{at}]": read(ys[at], "ys"), f"{argument}[{at}]": table})
        arrays.append(table.values)
    return Table(np.concatenate(arrays), names), np.array([len(array) for array in arrays])


def _rows(value: Any, argument: str, names: tuple[str, ...] | None = None) -> Table:
    table = read(value, argument, names)
    if not table.values.ndim:
        raise InputError(f"`{argument}` is a single value. Give one for each row.")
    return table


def _is_list(value: Any) -> bool:
    """Whether its entries may be arrays of different lengths."""
    of_objects = getattr(value, "dtype", None) == np.dtype(object) and np.ndim(value) == 1
    return isinstance(value, list | tuple) or of_objects
