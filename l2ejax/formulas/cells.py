"""The empty cells of interactions, and the columns that they leave undetermined."""

import math
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from scipy.linalg import solve_triangular

from l2ejax.errors import InputError
from l2ejax.formulas.matrix import Values, built, names_in
from l2ejax.formulas.scope import mapped, parts
from l2ejax.formulas.variables import is_categorical, renumbered

_SHOWN = 12
_ROUNDING = 1e-9
"""Sums of squares of codes and standard normal numbers are this accurate, with room to spare."""


class Gaps(NamedTuple):
    """Columns that, in every cell with rows, are a combination of the others."""

    columns: np.ndarray
    relations: np.ndarray
    """For each of them, a vector to which every row that can be predicted is orthogonal."""
    factors: list[str]
    """Those that make up the cells."""
    cells: str
    """The empty cells, in words."""

    def require_filled(self, matrix: np.ndarray, values: Values, rows: np.ndarray) -> None:
        """Raise for a new row whose prediction would rest on a column that was left out."""
        with np.errstate(all="ignore"):
            sizes = np.abs(matrix) @ np.abs(self.relations)
            bad = (np.abs(matrix @ self.relations) > math.sqrt(_ROUNDING) * sizes).any(axis=1)
        if bad.any():
            at = int(bad.argmax())
            levels = [parts(values[name])[0].tolist()[at] for name in self.factors]
            raise InputError(
                f"Row {rows[at]} is in an empty cell: no row of the fit had "
                f"{cell(self.factors, levels)}. Leave it out, or fit without the interaction."
            )


def cell(names: Any, levels: Any) -> str:
    return " and ".join(f"{name} = {level!r}" for name, level in zip(names, levels, strict=True))


def joined(cells: list[str], total: int) -> str:
    """The first few of `total` cells."""
    return "; ".join(cells[:_SHOWN]) + (f"; and {total - _SHOWN:,} more" if total > _SHOWN else "")


def discrete(values: Values) -> pd.DataFrame:
    """The factors that divide rows into cells: categories, and numbers with two values."""
    columns = {name: parts(value) for name, value in values.items()}
    return pd.DataFrame(
        {
            name: column[0]
            for name, column in columns.items()
            if is_categorical(values[name]) or (len(column) == 1 and len(pd.unique(column[0])) == 2)
        }
    )


def find_gaps(spec: ModelSpec, values: Values) -> Gaps | None:
    """The columns of interactions with empty cells that earlier columns determine, as in R's lm."""
    terms = {term: names_in(term) for term in spec.term_indices}
    if max(map(len, terms.values()), default=0) < 2:
        return None
    table = discrete(values).dropna()
    crossed = {term: [name for name in names if name in table] for term, names in terms.items()}
    empty = {term: _empty(table[names]) for term, names in crossed.items() if len(names) > 1}
    empty = {term: found for term, found in empty.items() if found[0]}
    if not empty:
        return None

    # Random numbers stand in for measurements, so that only the cells can cause a dependence.
    measured = {term: frozenset(terms[term]).difference(crossed[term]) for term in terms}
    width = max(math.prod(len(parts(values[name])) for name in measured[term]) for term in empty)
    copies = width + 3 if any(measured[term] for term in empty) else 1
    rows, rng = np.repeat(table.drop_duplicates().index, copies), np.random.default_rng(0)
    stand_ins = {
        name: mapped(value, lambda x: renumbered(x, rows))
        if name in table
        else mapped(value, lambda x: rng.normal(size=len(rows)))
        for name, value in values.items()
    }
    matrix, _ = built(spec, stand_ins, len(rows))

    relations: dict[int, np.ndarray] = {}
    for group in {measured[term] for term in empty}:
        columns = [
            at for term in terms if measured[term] == group for at in spec.term_indices[term]
        ]
        relations |= _relations(matrix, np.array(columns))
    lost = {term: [at for at in spec.term_indices[term] if at in relations] for term in empty}
    lost = {term: columns for term, columns in lost.items() if columns}
    if not lost:
        return None
    columns = sorted(at for each in lost.values() for at in each)
    tables = {frozenset(crossed[term]): empty[term] for term in lost}.values()
    return Gaps(
        np.array(columns),
        np.column_stack([relations[at] for at in columns]),
        list(dict.fromkeys(name for term in lost for name in crossed[term])),
        joined([words for _, some in tables for words in some], sum(count for count, _ in tables)),
    )


def _empty(table: pd.DataFrame) -> tuple[int, list[str]]:
    """How many combinations of the columns' values no row has, and the first few."""
    levels = [table[name].drop_duplicates().tolist() for name in table]
    seen = set(table.drop_duplicates().itertuples(index=False, name=None))
    some = islice((each for each in product(*levels) if each not in seen), _SHOWN)
    return math.prod(map(len, levels)) - len(seen), [cell(table, each) for each in some]


def _relations(matrix: np.ndarray, columns: np.ndarray) -> dict[int, np.ndarray]:
    """For each of `columns` that depends on those before it, the null vector that shows it."""
    chosen = matrix[:, columns]
    gram = chosen.T @ chosen
    factor, left = np.zeros((len(gram), min(chosen.shape))), gram.diagonal().copy()
    basis: list[int] = []
    for at in range(len(gram)):  # Cholesky's method, passing over the dependent columns
        if left[at] > _ROUNDING * max(gram[at, at], 1):
            rank = len(basis)
            column = gram[at:, at] - factor[at:, :rank] @ factor[at, :rank]
            factor[at:, rank] = column / math.sqrt(left[at])
            left[at:] -= factor[at:, rank] ** 2
            basis.append(at)
    rest, factor = np.setdiff1d(range(len(gram)), basis), factor[:, : len(basis)]
    weights = solve_triangular(factor[basis].T, factor[rest].T)
    null = np.zeros((matrix.shape[1], len(rest)))
    null[columns[basis]] = np.where(np.abs(weights) > _ROUNDING, -weights, 0)
    null[columns[rest], range(len(rest))] = 1
    return dict(zip(columns[rest].tolist(), null.T, strict=True))
