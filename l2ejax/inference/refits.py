"""True refits for the few rows or clusters whose move in a jackknife is far from linear."""

from functools import partial
from typing import Any

import numpy as np

from l2ejax.criteria.objective import Objective, Setting, by_start
from l2ejax.execution.arrays import Arr, either, picked, some, written
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Origin
from l2ejax.search.descent import GAIN, answer, minimised_from
from l2ejax.search.members import Point
from l2ejax.solvers.status import Status

_ITERATIONS = 20
_DOUBTFUL = 0.002
"""The squared excess of a row's move over its gradient, as a share of all the squared moves."""


def refitted(
    point: Point, rows: Rows, codes: Arr, moves: Arr, gradients: Arr, whiten: Arr
) -> np.ndarray:
    """`moves`, with those of refits where they are doubtful. One that fails keeps its step.

    Args:
        rows: Centred, and with any fences in their weights.
        codes: Each row's cluster; or None, to leave out one copy of a row at a time.
        moves: A column for each, as are the `gradients`. θ moves by the transpose of `whiten`
            times that.
    """
    copies = rows.weight if codes is None else np.ones_like(moves[:, 0])
    size, excess = (np.vecdot(each.mT, each.mT) for each in (moves, moves - gradients))
    doubt = np.minimum(copies, 1) * excess / np.vecdot(copies, size)[:, None]
    wanted = (doubt > _DOUBTFUL) & ~point.held.any(1, keepdims=True)
    inputs = point[2:], rows, codes, moves.mT, whiten, wanted
    return some(wanted.any(1), partial(_refit, *point[:2]), inputs, moves.mT).mT


def _refit(objective: Objective, fixed: Params, inputs: tuple[Any, ...]) -> np.ndarray:
    own, rows, codes, moves, whiten, wanted = inputs
    point, worst = Point(objective, fixed, *own), np.argsort(~wanted)[:, : wanted.sum(1).max()]
    wanted, theta, weight = picked(wanted, worst), point.theta[:, None], rows.weight[:, None]
    if codes is None:
        weight = weight - np.minimum(weight, 1) * (worst[..., None] == np.arange(weight.shape[2]))
    else:
        weight = weight * (worst[..., None] != codes[:, None])
    setting = Setting(fixed, *(by_start(each) + 0 * worst for each in point.tuning[:3]))
    steps = picked(moves, worst)
    first = np.where(wanted[..., None], theta + steps @ whiten, np.nan)  # which ends at once
    ended = minimised_from(objective, first, rows, setting, weight, (_ITERATIONS, GAIN))
    found = np.linalg.solve(whiten.mT, _linearised(point, answer(ended)).mT).mT
    sound = (ended.status == Status.CONVERGED) & np.isfinite(found).all(-1)
    return written(moves, (np.arange(len(worst))[:, None], worst), either(sound, found, steps))


def _linearised(point: Point, moved: np.ndarray) -> np.ndarray:
    """The changes of θ that, to first order, change the natural parameters as going there does."""
    space, theta = point.objective.space, point.theta[:, None]
    moved = np.where(np.isfinite(moved), moved, theta)
    nowhere = Origin(*(0 * each[:, None] for each in point.origin))
    before, after = (space.natural(each, point.fixed, nowhere) for each in (theta, moved))
    jacobian = space.natural_jacobian(theta, point.fixed, nowhere)[:, 0]
    unit = np.abs(jacobian).max(-1, keepdims=True) + 1e-300
    change = (space.nearest(after, before) - before).mT / unit
    return (np.linalg.pinv(np.nan_to_num(jacobian / unit)) @ change).mT
