"""Name the columns that a fit cannot tell apart."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from l2ejax.errors import InputError

_EPSILON = float(np.finfo(np.float64).eps)
_TOLERANCE = 4e-8
"""Unit columns this near to dependence give a Hessian that is singular in float64."""
_NAMED = 3
"""How many faults a message lists, and how many columns of each: a factor may have hundreds."""


def dependent_columns(
    matrix: np.ndarray, names: Sequence[str] | None, *, constant: bool, argument: str
) -> None:
    """Raise a ValueError that names any duplicated, constant or collinear columns.

    `constant` says whether the model has a constant term of its own. With fewer rows than terms
    there is no verdict: the fault is then the number of rows.
    """
    columns = np.array(np.transpose(matrix), dtype=np.float64, order="C")
    width, count = columns.shape
    if width == 0 or count < width + constant:
        return
    labels = [str(at) for at in range(width)] if names is None else [repr(name) for name in names]

    low, high = columns.min(axis=1), columns.max(axis=1)
    flat = high / 2 - low / 2 <= 2 * _EPSILON * np.abs(high)
    useless = flat if constant else flat & (high == 0)
    if useless.any():
        at = np.flatnonzero(useless)
        verb, them = ("is", "it") if len(at) == 1 else ("are", "them")
        remedy = f"Drop {them}"
        if constant and argument == "X":
            remedy += ": the model has its own intercept, unless `intercept=False`"
        raise InputError(
            f"{_subject([labels[j] for j in at])} of `{argument}` {verb} constant "
            f"({high[at[0]]:g} in every row). {remedy}."
        )

    # The constant term, the model's or a column's, comes first and lets the rest be centred.
    terms = np.argsort(~flat, kind="stable")
    if constant:
        terms, columns = np.append(-1, terms), np.vstack([np.ones(count), columns])
    else:
        columns = columns[terms]
    centred = np.zeros(len(terms), dtype=bool)
    if constant or flat.any():
        centred[max(1, flat.sum()) :] = True
    unit, tolerance = _equilibrated(columns, centred)
    if plainly_independent(unit, 2 * tolerance**2 + 1e-10) or _smallest(unit, tolerance) > 1:
        return

    faults = []
    for group in _dependent_groups(unit, tolerance):
        *earlier, last = sorted(int(terms[j]) for j in group if terms[j] >= 0)
        if not earlier:
            faults.append(f"column {labels[last]} is all but constant")
        elif len(earlier) == 1 and np.array_equal(matrix[:, last], matrix[:, earlier[0]]):
            faults.append(f"column {labels[last]} duplicates column {labels[earlier[0]]}")
        else:
            others = _subject([labels[j] for j in earlier]).replace("C", "c", 1)
            shifted = centred.any() and _smallest(*_raw(columns[group], terms[group])) > 1
            others += " and the constant term" if shifted else ""
            faults.append(f"column {labels[last]} is a linear function of {others}")
    raise InputError(
        f"`{argument}` has collinear columns, which a fit cannot tell apart: {'; '.join(faults)}. "
        "Drop one column of each such set or, if they are powers of one variable, centre it first."
    )


def _subject(labels: list[str]) -> str:
    if len(labels) > _NAMED + 1:
        labels = [*labels[:_NAMED], f"{len(labels) - _NAMED} others"]
    *head, last = labels
    return f"Columns {', '.join(head)} and {last}" if head else f"Column {last}"


def _equilibrated(columns: np.ndarray, centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unit columns of the same rank in which no unit, origin or far row dominates.

    Also each one's tolerance, which allows for the rounding of values far from 0.
    """
    width, count = columns.shape
    columns = columns / 2  # so that no difference overflows
    centre = np.sort(columns, axis=1)[:, count // 2] * centred
    rounding = _EPSILON * np.abs(centre)
    columns -= centre[:, None]
    columns[np.abs(columns) <= 2 * rounding[:, None]] = 0
    sizes = np.sort(np.abs(columns), axis=1)
    # The median of the sizes that are not 0 suits a rare dummy as well as a measurement.
    scale = sizes[np.arange(width), count - 1 - (sizes > 0).sum(axis=1) // 2]
    scale[scale == 0] = 1
    with np.errstate(over="ignore", under="ignore"):
        columns /= scale[:, None]
        columns[:, np.isinf(columns).any(axis=0)] = 0
        columns /= np.maximum(np.abs(columns).max(axis=0), 1)
        columns /= np.maximum(np.abs(columns).max(axis=1, keepdims=True), 1e-308)
        columns /= np.maximum(np.sqrt((columns * columns).sum(axis=1, keepdims=True)), 1e-308)
        return columns, _TOLERANCE + np.minimum(rounding / scale, 1e-3)


def _raw(columns: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The user's own columns, equilibrated without centring."""
    return _equilibrated(columns[terms >= 0], np.zeros((terms >= 0).sum(), dtype=bool))


def plainly_independent(columns: np.ndarray, floor: Any) -> bool:
    """Whether each (..., columns, rows) matrix's Gram matrix exceeds a diagonal of `floor`.

    The products are too small to wake BLAS's threads, which would then hog the cores.
    """
    runs = np.array_split(columns, -(-columns.shape[-1] // 32), axis=-1)
    try:
        np.linalg.cholesky(sum(run @ run.mT for run in runs) - floor * np.eye(columns.shape[-2]))
    except np.linalg.LinAlgError:
        return False
    return True


def _smallest(unit: np.ndarray, tolerance: np.ndarray) -> float:
    """The distance from dependence, in tolerances."""
    return float(np.linalg.svd(unit.T / tolerance, compute_uv=False)[-1])


def _dependent_groups(unit: np.ndarray, tolerance: np.ndarray) -> list[list[int]]:
    """The first few columns that depend on earlier ones, each with those it depends on."""
    triangle = np.linalg.qr(unit.T / tolerance).R
    columns = list(range(len(unit)))

    def dependent(last: int) -> bool:
        return np.linalg.svd(triangle[:, columns[: last + 1]], compute_uv=False)[-1] <= 1

    groups: list[list[int]] = []
    while len(groups) < _NAMED and dependent(len(columns)):
        last = bisect_left(range(len(columns)), True, key=dependent)
        trial = columns[: last + 1]
        _, singular, right = np.linalg.svd(triangle[:, trial], full_matrices=False)
        share = np.abs(right[-1]) / tolerance[trial]
        floor = max(1e-6, 10 * singular[-1] * tolerance[trial].max()) * share.max()
        groups.append([j for j, part in zip(trial, share, strict=True) if part > floor])
        del columns[last]
    return groups
