"""The errors of a minimum Hellinger distance, with its bandwidth held fixed."""

import numpy as np

from l2ejax.criteria.evaluation import row_derivatives
from l2ejax.criteria.objective import Objective
from l2ejax.execution.arrays import taken
from l2ejax.inference.covariance import Errors, Spread, errors_of, inverted, jacobians, scatter
from l2ejax.inputs.rows import Rows
from l2ejax.search.members import Point
from l2ejax.search.smoothing import Smoothed, kernels


def hellinger_errors(point: Point, rows: Rows, estimate: Smoothed) -> tuple[Errors, np.ndarray]:
    """The one-step jackknife of a batch, and how far each sorted row moves the estimates.

    Each row is taken out of ĝ exactly, since the root doubles what a linear term gives a lone row.
    """
    space, y, weight = point.objective.space, rows.y, rows.weight
    bandwidth, root = estimate.bandwidth[:, None], estimate.widths * np.sqrt(estimate.density)
    nodes = Rows(estimate.nodes * bandwidth, {}, root)
    objective, setting = Objective(space, affinity=True), point.setting
    terms = taken(row_derivatives(objective, point.theta[:, None], nodes, setting, 2), np.s_[:, 0])
    usable = np.isfinite(terms.curves.sum((2, 3)) + terms.slopes.sum(2))[..., None]
    hessian = np.einsum("mn,mnab->mab", root, np.where(usable[..., None], terms.curves, 0))
    back = -np.where(usable, terms.slopes * estimate.widths[..., None], 0) @ inverted(
        hessian, point.held
    )
    members = zip(back, estimate.density, estimate.nodes, y / bandwidth, weight, strict=True)
    found = np.stack([_moves(*member) for member in members], 1)
    moves, linear = np.where(weight[..., None] > 0, found, 0)
    total, jacobian = weight.sum(1)[:, None, None], jacobians(point)
    middle = scatter(moves.mT, weight) * (total / np.maximum(total - 1, 1))
    same = np.broadcast_to(np.eye(space.size), middle.shape)
    spread = Spread(jacobian, same, middle, scatter(linear.mT, weight), np.zeros(len(middle)))
    moves = weight[..., None] * (moves - weight[:, None] @ moves / total)
    return errors_of(point, rows, spread, "one-step jackknife"), moves @ jacobian.mT


def _moves(back: np.ndarray, density: np.ndarray, *rows: np.ndarray) -> np.ndarray:
    """For each row, the Newton step on leaving out one copy, and the linear part of that step."""
    parts = []
    for near, values, weight in kernels(*rows):
        root = np.sqrt(density[near])
        without = np.sqrt(np.maximum(density[near] - np.minimum(weight, 1)[:, None] * values, 0))
        parts.append(
            [values / np.maximum(root + each, 1e-150) @ back[near] for each in (without, root)]
        )
    return np.concatenate(parts, 1)
