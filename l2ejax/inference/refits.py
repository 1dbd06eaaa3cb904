"""True refits for the few rows whose move in a jackknife is too far from linear for one step."""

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

_MOST_ROWS, _ITERATIONS = 8, 20
_DOUBTFUL = 0.002
"""The squared excess of a row's move over its gradient, as a share of all the squared moves."""


def refitted(point: Point, rows: Rows, moves: Arr, gradients: Arr, whiten: Arr) -> np.ndarray:
    """`moves`, with those of refits where they are doubtful. One that fails keeps its step.

    Args:
        moves: A column for each row, as are the `gradients`. θ moves by the transpose of `whiten`
            times that.
    """
    size, excess = (np.vecdot(each.mT, each.mT) for each in (moves, moves - gradients))
    doubt = rows.weight * excess / np.vecdot(rows.weight, size)[:, None]
    worst = np.argsort(-doubt)[:, :_MOST_ROWS]
    wanted = (picked(doubt, worst) > _DOUBTFUL) & ~point.held.any(1, keepdims=True)
    inputs = point[2:], rows, moves.mT, whiten, worst, wanted
    return some(wanted.any(1), partial(_refit, *point[:2]), inputs, moves.mT).mT


def _refit(objective: Objective, fixed: Params, inputs: tuple[Any, ...]) -> np.ndarray:
    own, rows, moves, whiten, worst, wanted = inputs
    point, count = Point(objective, fixed, *own), wanted.sum(1).max()
    worst, wanted, theta = worst[:, :count], wanted[:, :count], point.theta[:, None]
    left_out = worst[..., None] == np.arange(rows.weight.shape[1])
    weight = rows.weight[:, None] - left_out * np.minimum(rows.weight, 1)[:, None]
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
