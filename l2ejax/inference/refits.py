"""True refits for the few rows or clusters whose move in a jackknife is far from linear."""

import numpy as np

from l2ejax.criteria.objective import Setting, by_start
from l2ejax.execution.arrays import Arr, either, in_runs, taken, written
from l2ejax.inputs.rows import Rows
from l2ejax.models.space import Origin
from l2ejax.search.descent import GAIN
from l2ejax.search.members import Point
from l2ejax.search.solving import Descents, answer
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
    if not wanted.any():
        return moves
    member, column = np.nonzero(wanted)
    runs = in_runs(member, 1)
    member, worst = member[runs[:, 0]], column[runs]
    steps = moves.mT[member[:, None], worst]
    found = _refit(point.take(member), *taken((rows, codes, whiten), member), worst, steps)
    return written(moves.mT, (member[:, None], worst), found).mT


def _refit(point: Point, rows: Rows, codes: Arr, whiten: Arr, worst: Arr, steps: Arr) -> Arr:
    """The moves without each of the `worst`. They begin at their `steps`."""
    (objective, fixed), weight = point[:2], rows.weight[:, None]
    if codes is None:
        weight = weight - np.minimum(weight, 1) * (worst[..., None] == np.arange(weight.shape[2]))
    else:
        weight = weight * (worst[..., None] != codes[:, None])
    setting = Setting(fixed, *(by_start(each) + 0 * worst for each in point.tuning[:3]))
    descents = Descents(objective, rows, setting, weight)
    begun = descents.begun(point.theta[:, None] + steps @ whiten, GAIN)
    ended = descents.carried(begun, _ITERATIONS)
    found = np.linalg.solve(whiten.mT, _linearised(point, answer(ended)).mT).mT
    return either((ended.status == Status.CONVERGED) & np.isfinite(found).all(-1), found, steps)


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
