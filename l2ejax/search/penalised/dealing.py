"""Deal the rows into folds, whatever their order and their units."""

from typing import NamedTuple

import numpy as np

from l2ejax.inputs.rows import Rows
from l2ejax.search.penalised.columns import ScaledColumns

_FOLDS, _FEWER_FOLDS, _MANY_ROWS = 10, 5, 1000
"""Of many rows, a fold can spare a fifth."""
_TABLE = 0.75
"""Weighted rows with under so many distinct x for each are a table of counts."""
_SAMPLED, _INFORMATIVE = 8192, 200
"""A sample has so many rows at least; and so many for each column, and off each one's median."""


class Deal(NamedTuple):
    """Pieces of rows, each in one fold. The first are the rows themselves, in order."""

    row: np.ndarray
    weight: np.ndarray
    fold: np.ndarray
    sampled: np.ndarray
    """Whether it is in a sample that is large enough for a first, rough fit."""


def dealt(rows: Rows, columns: ScaledColumns, seed: int) -> Deal:
    """Every run of rows in the order of y goes out at random, so a rare class reaches all folds.

    A row stays whole, or a wide fit would be tested on copies of what it had seen. A table's counts
    are shared out, or a cell's successes would be predicted from its failures.
    """
    count, random = len(rows.y), np.random.default_rng(seed)
    folds = min(_FOLDS if count <= _MANY_ROWS else _FEWER_FOLDS, count)
    pattern = np.einsum("j,jn->n", random.normal(size=len(columns.z)), columns.z)
    rank = np.argsort(np.lexsort((pattern, rows.y.reshape(count, -1)[:, 0])))
    runs = np.tile(np.arange(folds), (-(-count // folds), 1))
    fold = random.permuted(runs, axis=1).ravel()[rank]
    if rows.weight.max() < 2 or len(np.unique(pattern)) > _TABLE * count:
        sampled = rank // folds % _thinning(rows, columns) == 0
        return Deal(np.arange(count), rows.weight, fold, sampled)
    spare = np.maximum(rows.weight - 1, 0).astype(np.int64)[np.argsort(rank)]
    shares = random.multinomial(spare, np.full(folds, 1 / folds))[rank]
    row, other = np.nonzero(shares)
    weight = np.r_[rows.weight - shares.sum(1), shares[row, other]]
    return Deal(np.r_[:count, row], weight, np.r_[fold, other], np.ones(len(weight), bool))


def _thinning(rows: Rows, columns: ScaledColumns) -> int:
    """One row in so many will do. A rare level or event, or unequal weights, call for more."""
    weight, y = rows.weight, rows.y.reshape(len(rows.y), -1)
    varied = np.append(np.count_nonzero(columns.z, 1), np.count_nonzero(y != np.median(y, 0), 0))
    rarest = varied.min(where=varied > 0, initial=len(y) // len(columns.z))
    effective = weight.sum() ** 2 / (weight @ weight) / len(y)
    return max(int(effective * min(len(y) / _SAMPLED, rarest / _INFORMATIVE)), 1)
