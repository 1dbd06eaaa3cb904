"""The one rule for remote rows, which the default, trimming and the penalties all follow.

Rows are remote if they lie beyond a gap that a long tail would not leave. They are set aside, and
come back if fitting them too changes the fit of the others by less than its sampling error.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.objective import Setting
from l2ejax.execution.arrays import picked, some
from l2ejax.inputs.rows import Rows
from l2ejax.search.quantiles import reaching, weighted_quantile

_FAR = 4.0
"""Nothing within this many root mean squares of the rows before it is apart."""
_LEAST_RATIO, _TAIL_RATIO = 2.0, 0.7
"""A gap is this many times the distance before it, and more where the tail is already long."""
_FEWEST, _BULK, _TIGHT = 3, 0.75, 1.75
"""A cluster has so many rows, and that share of them within this multiple of its near edge."""
_MOSTLY = 0.75
_STRAGGLERS = 1 / 12
"""The tails of a large cluster and of the bulk meet, so that no gap in a column is empty."""
_SHOULDER, _VALLEY = 2.7, 8
"""A valley begins this many deviations out, and holds so many times fewer rows than lie past it."""
_AGREEING = 0.25, 4.0
"""A bound a·q + b on Σ(Δ log f)², which between two samples is near χ² with q degrees of freedom.
Fits of nearly the same rows differ less."""
STRAYS = 0.06
"""A larger share of rows beyond a gap in X is part of the data, as after a time of growth."""
_LARGEST = 1e100


class Groups(NamedTuple):
    """A value for each kind of group that may lie beyond a gap."""

    loose: Any
    cluster: Any


def edges(
    distance: np.ndarray,
    weight: np.ndarray,
    suspect: Groups,
    fitted: int = 0,
    least: float = 0.0,
    stragglers: float = 0.0,
) -> Groups:
    """The middle of the first gap along the last axis, which keeps a length of 1; or ∞.

    A cluster of m rows needs a gap only 1/√m as wide.

    Args:
        suspect: For each kind of group, which rows may be in one.
        fitted: How many coefficients were fitted to these distances, and so shrank the near ones.
        least: No nearer row is apart.
        stragglers: How many rows may lie in a cluster's gap, for each that lies beyond it.
    """
    shape = distance.shape
    lines = [np.broadcast_to(a, shape).reshape(-1, shape[-1]) for a in (distance, weight, *suspect)]
    far = ((lines[0] > least) & (lines[1] > 0)).any(-1)
    found = some(far, partial(_edges, fitted, least, stragglers), lines, _none(far))
    return Groups(*(each.reshape(*shape[:-1], 1) for each in found))


def _none(lines: Any) -> Groups:
    return Groups(*np.full((2, len(lines)), np.inf))


def _edges(fitted: int, least: float, stragglers: float, lines: list[Any]) -> Groups:
    """Sort each line, and look closer at the few that have a wide step."""
    distance, weight, *suspect = lines
    distance = np.fmin(distance, _LARGEST)
    order = np.argsort(np.where(weight > 0, distance, np.inf))
    distance, weight = picked((distance, weight), order)
    inside, beyond = _either_side(weight)
    gap, last = np.diff(distance), distance[:, :-1]
    with np.errstate(all="ignore"):
        typical = np.sqrt(_either_side(weight * distance**2)[0] / inside)
    shrunk = (inside / np.maximum(inside - fitted, 1e-3)) ** 2
    wide = (inside > beyond) & (beyond > 1e-9)
    likely = (wide & (gap**2 * np.maximum(beyond, 1) > last**2)).any(-1)
    wide &= (typical > 0) & (distance[:, 1:] > np.maximum(_FAR * shrunk * typical, least))
    steps = order, suspect, distance, weight, wide, typical, shrunk
    return some(likely & wide.any(-1), partial(_first_gaps, stragglers), steps, _none(likely))


def _first_gaps(stragglers: float, steps: tuple[Any, ...]) -> Groups:
    order, suspect, distance, weight, wide, typical, shrunk = steps
    through, first, gap = np.cumsum(weight, -1), distance[:, 1:], np.diff(distance)
    inside, beyond = through[:, :-1], through[:, -1:] - through[:, :-1]
    bulk = picked(distance, reaching(through, inside + _BULK * beyond))
    cluster = (bulk < _TIGHT * first) & (beyond >= _FEWEST)
    kinds = [
        kind & (_either_side(weight * allowed)[1] > _MOSTLY * beyond)
        for kind, allowed in zip((wide, wide & cluster), picked(suspect, order), strict=True)
    ]
    widest = np.maximum.accumulate(np.diff(distance, prepend=0.0), 1)
    found = list(_none(order))
    # The first empty gap wins. Failing that, the widest step among the stragglers does.
    for share in sorted({stragglers, 0.0}, reverse=True):
        before = inside - np.floor(share * beyond) * cluster
        last, earlier = picked((distance, widest), reaching(through, before))
        with np.errstate(all="ignore"):
            needed = shrunk * last * np.maximum(_TAIL_RATIO * last / typical, _LEAST_RATIO)
        # Evenly spaced values, such as the doses of an experiment, have gaps that mean nothing.
        needed = np.maximum(needed / np.sqrt(np.where(cluster, beyond, 1)), 2 * earlier)
        for number, kind in enumerate(kinds):
            clear = kind & (first - last > needed)
            middle = picked(distance[:, :-1] + gap / 2, (clear * gap if share else clear).argmax(1))
            found[number] = np.where(clear.any(1), middle, found[number])
    return Groups(*found)


def _either_side(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sums before and after each step along the last axis."""
    through = np.cumsum(values, -1)
    return through[..., :-1], through[..., -1:] - through[..., :-1]


def past_valley(z: np.ndarray, weight: np.ndarray, far: float) -> np.ndarray:
    """The rows beyond `far` deviations, if few lie on the way. Large groups leave no empty gap."""
    beyond, outside = np.vecdot(weight, z > far), np.vecdot(weight, z > _SHOULDER)
    return (z > far) & (_VALLEY * (outside - beyond + 2) < beyond)[..., None]


def fences(
    rows: Rows, rejected: np.ndarray, error: np.ndarray, bases: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Per member, the lowest and highest y and x before a gap.

    Beyond it lie rows that the fit rejects; or a cluster, unless it is in y and X explains it.

    Args:
        error: Each row's distance from the fit. A y that the fit misses by much more than the
            median does is the fit's fault.
        bases: Columns of X that are no raw predictors, such as a spline's, and have no fence.
    """
    columns = np.concatenate([rows.y[:, None], rows.x.mT], 1)
    weight = rows.weight[:, None]
    middle = weighted_quantile(columns, weight, weight.sum(-1) / 2)
    distance = np.abs(columns / 2 - middle[..., None] / 2)
    weight = weight * (distance > 0)  # or a column of mostly zeros would have no spread
    unit = weighted_quantile(distance, weight, weight.sum(-1) / 2)[..., None]
    # A fit that a cluster has drawn away from most rows is near it, but explains nothing.
    astray = 2 * np.vecdot(rows.weight, error > 4 * unit[:, 0]) > rows.weight.sum(-1)
    of_x, error = np.arange(columns.shape[1])[:, None] > 0, error[:, None]
    unexplained = (error > distance) | astray[:, None, None]
    suspect = Groups(rejected[:, None] & (of_x | (error < 4 * distance)), of_x | unexplained)
    with np.errstate(over="ignore", invalid="ignore"):
        found = edges(distance / unit, weight, suspect, stragglers=_STRAGGLERS)
        reach = (2 * unit * np.minimum(*found))[..., 0]
    reach = np.where(np.array([at - 1 in bases for at in range(len(of_x))]), np.inf, reach)
    return middle - reach, middle + reach


def fences_of_x(rows: Rows, bases: tuple[int, ...], most: float) -> tuple[np.ndarray, np.ndarray]:
    """The `fences` at every gap in X, whatever the fit, if they cut off less than this share."""
    low, high = fences(rows, rows.weight > 0, np.zeros(rows.weight.shape), bases)
    low[:, 0], high[:, 0] = -np.inf, np.inf
    few = np.vecdot(rows.weight, ~inside(rows, (low, high))) < most * rows.weight.sum(1)
    return np.where(few[:, None], low, -np.inf), np.where(few[:, None], high, np.inf)


def inside(rows: Rows, fences: Any) -> np.ndarray:
    """The real rows that are within each member's fences, or None for any."""
    return (rows.weight > 0) & Setting({}, 0, 0, fences=fences).admits(rows)


def has_majority(rows: Rows, inner: np.ndarray) -> np.ndarray:
    """Whether the `inner` rows are enough for the others to be set aside."""
    return 2 * np.vecdot(rows.weight, inner) > rows.weight.sum(-1)


def beyond_gap(distance: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The remote rows by one measure of distance, where a column's own fences would miss them."""
    found = edges(distance[None], weight[None], Groups(True, True), stragglers=_STRAGGLERS)
    return distance > np.min(found)


def may_return(believed: np.ndarray, change: np.ndarray, freedom: float) -> np.ndarray:
    """Whether remote rows come back, given the `change` that they make in the others' log f.

    Args:
        believed: The weights of those others.
        freedom: The number of parameters, or its like under a penalty.
    """
    return np.vecdot(believed, change**2) < _AGREEING[0] * freedom + _AGREEING[1]
