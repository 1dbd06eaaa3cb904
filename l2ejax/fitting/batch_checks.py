"""The checks of a fit's rows, for many short samples at once. They leave the messages to it."""

from typing import Any, NamedTuple

import jax
import numpy as np

from l2ejax.fitting.ranges import are_fittable
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.search.problem import Problem


class CheckedRows(NamedTuple):
    """Every array has a leading member axis."""

    rows: Rows
    """Those to use, moved to the front."""
    used: np.ndarray
    """Where those were."""
    passed: np.ndarray
    """Whether a fit would surely take them, unless it has `doubtful_columns`."""


def checked_rows(problem: Problem, rows: Rows, missing: str) -> CheckedRows:
    """Check padded members, as far as that can be done for all at once."""
    space, weight = problem.space, rows.weight

    def by_row(passed: Any) -> Any:
        return np.reshape(passed, (*weight.shape, -1)).all(-1)

    complete = np.logical_and.reduce([by_row(np.isfinite(a)) for a in jax.tree.leaves(rows)])
    used = (weight != 0) & (complete | (missing == "raise"))
    bad = used & ~complete | (weight < 0)
    if space.model.discrete:
        bad |= used & ~by_row(rows.y == np.floor(rows.y))
    declared = space.model.declare(space.layout)
    for name, values in rows.fixed.items():
        allowed = by_row(np.asarray(declared[name].constraint(np.nan_to_num(values))))
        bad |= ~(allowed & by_row(np.isfinite(values))) & ~by_row(np.isnan(values))
    count = used.sum(1)
    real = np.arange(used.shape[1]) < count[:, None]
    if (used != real).any() or not complete.all():
        order = np.argsort(~used, axis=1, kind="stable")
        rows = rows.take((np.arange(len(used))[:, None], np.where(real, order, order[:, :1])))
        rows = rows._replace(weight=np.where(real, rows.weight, 0))
    enough = np.minimum(count, rows.weight.sum(1)) >= problem.fullness
    return CheckedRows(rows, used, enough & ~bad.any(1) & are_fittable(problem, rows))


def doubtful_columns(rows: Rows) -> np.ndarray:
    """Which members have columns, in X or in y, that are anywhere near dependent."""
    doubtful = np.zeros(len(rows.weight), bool)
    real = (rows.weight > 0)[..., None]
    for columns in (rows.known.get(PREDICTORS), rows.y):
        if columns is None or columns.ndim < 3 or not columns.size:
            continue
        with np.errstate(all="ignore"):
            mean = (columns * real).sum(1, keepdims=True) / real.sum(1, keepdims=True)
            centred = (columns - mean) * real
            norm = np.sqrt((centred**2).sum(1, keepdims=True))
            unit = np.where(norm > 1e-6 * np.abs(mean), centred / norm, 0)
        correlation = np.nan_to_num(unit.swapaxes(1, 2) @ unit, posinf=0, neginf=0)
        doubtful |= np.linalg.eigvalsh(correlation)[:, 0] < 1e-6
    return doubtful
