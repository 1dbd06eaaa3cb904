"""A dear function of one predictor, from its values at a few points near the rows' own."""

from collections.abc import Callable

import numpy as np

from l2ejax.execution.arrays import Arr, picked

_POINTS = 12
"""Chebyshev points in each unit of the predictor that holds a row."""
_REACH, _TOLERANCE = 300, 1e-8
_ANGLES = np.pi * (np.arange(_POINTS) + 0.5) / _POINTS
_TO_SERIES = np.linalg.inv(np.cos(_ANGLES[:, None] * np.arange(_POINTS)))


def interpolated(function: Callable[[np.ndarray, np.ndarray], Arr], eta: np.ndarray) -> np.ndarray:
    """`function(groups, η)` at every η, with the axes (group, row, value).

    A group whose rows are too spread out, or whose series do not die away, is computed row by row.
    """
    count, every = eta.shape[1], np.arange(len(eta))
    panel = np.floor(np.nan_to_num(eta).clip(-_REACH, _REACH)).astype(int)
    lowest = panel.min()
    present = np.zeros((len(eta), panel.max() - lowest + 1), bool)
    present[every[:, None], panel - lowest] = True
    served = (np.abs(eta) < _REACH).all(1) & (_POINTS * (present.sum(1) + 1) < count)
    if not len(at := np.flatnonzero(served)):
        return function(every, eta)

    present, panel = present[at], panel[at]
    needed = present.sum(1, keepdims=True)
    lefts = np.argsort(~present, 1, stable=True)
    lefts = lowest + picked(lefts, np.minimum(np.arange(needed.max()), needed - 1))
    points = lefts[..., None] + (1 + np.cos(_ANGLES)) / 2
    series = _TO_SERIES @ function(at, points.reshape(len(at), -1)).reshape(*points.shape, -1)
    served[at] = (abs(series[..., -1, :]) < _TOLERANCE * (1 + abs(series[..., 0, :]))).all((1, 2))

    place = (
        picked(present.cumsum(1) - 1, panel - lowest) + lefts.shape[1] * np.arange(len(at))[:, None]
    )
    basis = np.polynomial.chebyshev.chebvander(2 * (eta[at] - panel) - 1, _POINTS - 1)
    found = np.empty((len(eta), count, series.shape[-1]))
    found[at] = (basis[..., None, :] @ series.reshape(-1, *series.shape[2:]).take(place, 0))[
        ..., 0, :
    ]
    if not served.all():
        found[~served] = function(every[~served], eta[~served])
    return found
