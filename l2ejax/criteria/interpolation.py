"""A dear function of one predictor, from its values at a few points near the rows' own."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from l2ejax.execution.arrays import Arr, in_runs

_POINTS, _MOST_CUTS = 12, 4
"""Chebyshev points in each panel, and the most panels in one unit of the predictor."""
_REACH = 300
_TOLERANCES = np.array([[1e-7], [1e-8]])
"""For a series' last two terms, since a symmetric function has only every other."""
_CALL = 8
"""The fixed cost of the function for one group, in points."""
_ANGLES = np.pi * (np.arange(_POINTS) + 0.5) / _POINTS
_TO_SERIES = np.linalg.inv(np.cos(_ANGLES[:, None] * np.arange(_POINTS)))

_OfGroups = Callable[[np.ndarray, np.ndarray], Arr]
"""From the numbers of some groups, and η by group and row, to values on one more axis."""


def interpolated(
    function: Callable[[Any, Arr], Arr], common: Any, eta: np.ndarray, most: int = 2**16
) -> np.ndarray:
    """`function(common, η)`, which has the axes (member, start, row, value).

    Args:
        common: A tree of what the rows share, with the axes (member, start) in front.
        most: The points that the function may be given at a time.
    """
    groups = np.broadcast_shapes(*(each.shape[:2] for each in jax.tree.leaves((common, eta))))

    def of_some(some: np.ndarray, eta: np.ndarray) -> np.ndarray:
        if eta.size > max(most, 1):
            axis = int(len(some) == 1)
            halves = np.array_split(eta, 2, axis)
            owners = (some, some) if axis else np.array_split(some, 2)
            return np.concatenate(list(map(of_some, owners, halves)), axis)
        index = np.unravel_index(some[None], groups)
        own = jax.tree.map(lambda a: np.broadcast_to(a, groups + a.shape[2:])[index], common)
        return function(own, eta[None])[0]

    flat = np.broadcast_to(eta, (*groups, eta.shape[2])).reshape(math.prod(groups), -1)
    every, count = np.arange(len(flat)), flat.shape[1]
    if count <= 2 * _POINTS:
        return of_some(every, flat).reshape(*groups, count, -1)
    return _by_panels(of_some, every.repeat(count), flat.ravel(), 1).reshape(*groups, count, -1)


def _by_panels(function: _OfGroups, group: np.ndarray, eta: np.ndarray, cuts: int) -> np.ndarray:
    """With so many panels in a unit. One is halved if its series does not die away.

    A panel goes row by row if it has few, and a narrow one needs more, since it is a gamble.
    """
    if cuts > _MOST_CUTS:
        return _at_points(function, group, eta)
    left = np.floor(np.nan_to_num(cuts * eta, nan=_REACH).clip(-_REACH, _REACH))
    lefts = np.arange(left.min(), left.max() + 1)
    panel = (left - lefts[0]).astype(int) + len(lefts) * group
    held = np.bincount(panel, minlength=(group[-1] + 1) * len(lefts)).reshape(-1, len(lefts))
    full = (held > cuts * _POINTS) & (abs(lefts) < _REACH)
    served, owner = full.take(panel), np.nonzero(full)

    points = (lefts[owner[1], None] + (1 + np.cos(_ANGLES)) / 2) / cuts
    owners = np.append(owner[0].repeat(_POINTS), group[~served])
    values = _at_points(function, owners, np.append(points, eta[~served]))
    series = _TO_SERIES @ values[: points.size].reshape(*points.shape, values.shape[1])
    place = (full.cumsum() - 1).take(panel)
    found = np.empty((len(eta), values.shape[1]))

    def summed(panels: np.ndarray, within: np.ndarray) -> np.ndarray:
        return np.polynomial.chebyshev.chebvander(2 * within - 1, _POINTS - 1) @ series[panels]

    if len(series):
        found[served] = _at_points(summed, place[served], (cuts * eta - left)[served])
    found[~served] = values[points.size :]

    settled = (abs(series[:, -2:]) < _TOLERANCES * (1 + abs(series[:, :1]))).all((1, 2))
    if not settled.all():
        again = served & ~settled[place]
        found[again] = _by_panels(function, group[again], eta[again], 2 * cuts)
    return found


def _at_points(function: _OfGroups, group: np.ndarray, eta: np.ndarray) -> np.ndarray:
    """The function at each η, in its own group."""
    at = in_runs(group, _CALL)
    values = function(group[at[:, 0]], eta[at])
    found = np.empty((len(eta), values.shape[-1]))
    found[at] = values
    return found
