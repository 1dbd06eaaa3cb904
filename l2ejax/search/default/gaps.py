"""Rows that stand apart from the rest: beyond a gap that a long tail would not leave."""

from typing import Any, NamedTuple

import numpy as np

from l2ejax.data.rows import PREDICTORS, Rows
from l2ejax.search.samples import picked, weighted_quantile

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
    found = np.full((2, *distance.shape[:-1], 1), np.inf)
    lines = np.array(((distance > least) & (weight > 0)).any(-1))
    if not lines.any():
        return Groups(*found)
    shape, weight = distance.shape, np.broadcast_to(weight, distance.shape)[lines]
    distance = np.fmin(distance[lines], _LARGEST)
    order = np.argsort(np.where(weight > 0, distance, np.inf))
    distance, weight = picked((distance, weight), order)
    inside, beyond = _either_side(weight)
    gap, last = np.diff(distance), distance[:, :-1]
    with np.errstate(all="ignore"):
        typical = np.sqrt(_either_side(weight * distance**2)[0] / inside)
    shrunk = (inside / np.maximum(inside - fitted, 1e-3)) ** 2
    wide = (inside > beyond) & (beyond > 1e-9)
    some = (wide & (gap**2 * np.maximum(beyond, 1) > last**2)).any(-1)
    wide &= (typical > 0) & (distance[:, 1:] > np.maximum(_FAR * shrunk * typical, least))
    lines[lines] = some = some & wide.any(-1)  # most have no gap
    if not some.any():
        return Groups(*found)
    order, distance, weight, inside, beyond, middle, wide, typical, shrunk = (
        each[some]
        for each in (order, distance, weight, inside, beyond, last + gap / 2, wide, typical, shrunk)
    )

    through, first = np.cumsum(weight, -1), distance[..., 1:]
    bulk = _at_weight(distance, through, inside + _BULK * beyond)
    cluster = (bulk < _TIGHT * first) & (beyond >= _FEWEST)
    kinds = [
        kind
        & (
            _either_side(weight * picked(np.broadcast_to(allowed, shape)[lines], order))[1]
            > _MOSTLY * beyond
        )
        for kind, allowed in zip((wide, wide & cluster), suspect, strict=True)
    ]
    widest = np.maximum.accumulate(np.diff(distance, prepend=0.0), -1)
    # The first empty gap wins. Failing that, the widest step among the stragglers does.
    for share in sorted({stragglers, 0.0}, reverse=True):
        before = inside - np.floor(share * beyond) * cluster
        last, earlier = (_at_weight(each, through, before) for each in (distance, widest))
        with np.errstate(all="ignore"):
            needed = shrunk * last * np.maximum(_TAIL_RATIO * last / typical, _LEAST_RATIO)
        # Evenly spaced values, such as the doses of an experiment, have gaps that mean nothing.
        needed = np.maximum(needed / np.sqrt(np.where(cluster, beyond, 1)), 2 * earlier)
        for edge, kind in zip(found, kinds, strict=True):
            clear = kind & (first - last > needed)
            at = np.argmax(clear * np.diff(distance) if share else clear, -1, keepdims=True)
            chosen = np.take_along_axis(middle, at, -1)
            edge[lines] = np.where(clear.any(-1, keepdims=True), chosen, edge[lines])
    return Groups(*found)


def _either_side(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sums before and after each step along the last axis."""
    through = np.cumsum(values, -1)
    return through[..., :-1], through[..., -1:] - through[..., :-1]


def past_valley(z: np.ndarray, weight: np.ndarray, far: float) -> np.ndarray:
    """The rows beyond `far` deviations, if few lie on the way. Large groups leave no empty gap."""
    beyond, outside = np.vecdot(weight, z > far), np.vecdot(weight, z > _SHOULDER)
    return (z > far) & (_VALLEY * (outside - beyond + 2) < beyond)[..., None]


def _at_weight(values: np.ndarray, through: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Along the last axis, the first value at which the running weight reaches each `wanted`."""
    offset = np.arange(through[..., 0].size).reshape(*through.shape[:-1], 1) * (through.max() + 1)
    wanted = np.maximum(wanted - 1e-6, 0) + offset
    return values.ravel()[np.searchsorted((through + offset).ravel(), wanted)]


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
    columns = np.concatenate([rows.y[:, None], rows.known[PREDICTORS].mT], 1)
    weight = rows.weight[:, None]
    middle = weighted_quantile(columns, weight, weight.sum(-1) / 2)
    distance = np.abs(columns / 2 - middle[..., None] / 2)
    suspect = Groups(
        np.repeat(rejected[:, None], columns.shape[1], 1), np.ones(columns.shape, bool)
    )
    suspect.loose[:, 0] &= error < 4 * distance[:, 0]
    suspect.cluster[:, 0] = error > distance[:, 0]
    weight = weight * (distance > 0)  # or a column of mostly zeros would have no spread
    unit = weighted_quantile(distance, weight, weight.sum(-1) / 2)[..., None]
    with np.errstate(over="ignore", invalid="ignore"):
        found = edges(distance / unit, weight, suspect, stragglers=_STRAGGLERS)
        reach = (2 * unit * np.minimum(*found))[..., 0]
    reach[:, 1 + np.array(bases, int)] = np.inf
    return middle - reach, middle + reach
