"""Finish a fit whose density jumps at an end of the support that the parameters move.

The objective then has a cliff wherever that end meets a row. A minimum lies on such a cliff, and
gradients neither see the cliffs nor slide along one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import program
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.search.candidates import Candidates
from l2ejax.search.passes import Descent
from l2ejax.solvers import bfgs
from l2ejax.solvers.loop import descended
from l2ejax.solvers.newton import Evaluation

_ROUNDS, _EVALUATIONS = 12, 200
_STEPS = 2.0 ** -np.arange(1, 44)


def slid(descent: Descent, found: Candidates) -> Candidates:
    """Move each nearest end by values alone, then all that leaves the ends in place, and repeat."""

    theta, value = found.theta, found.value

    def at(theta: np.ndarray) -> tuple[float, np.ndarray]:
        sums = descent.sums(found, theta, 1).mean()
        return float(np.nan_to_num(sums.value, nan=np.inf)), np.asarray(sums.gradient)

    for _ in range(_ROUNDS):
        before = value
        directions = _directions(
            descent.problem.space, theta, descent.setting.fixed, descent.sample.rows
        )
        if directions is None:
            break
        across, along = directions
        for direction in across.T:
            for step in _STEPS:
                for move in (step * direction, -step * direction):
                    while (trial := at(theta + move)[0]) < value:
                        theta, value = theta + move, trial
        if along.size:
            theta, value = _along(at, theta, along)
        if before - value < 1e-10:
            break
    return found._replace(theta=theta, value=value)


def _along(at: Callable, theta: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, float]:
    """The minimum over the moves of θ that the columns of `basis` span, and its value."""

    def evaluation(state: Any) -> Evaluation:
        value, gradient = at(theta + basis @ state.trial)
        return Evaluation(np.float64(value), np.float64(1), gradient @ basis, None)

    first = bfgs.init(np.zeros(basis.shape[1]))
    ended = descended(bfgs.step, evaluation, first, _EVALUATIONS)
    return theta + basis @ ended.point, float(ended.at_point.value)


def _directions(space: Space, theta: np.ndarray, fixed: Params, rows: Rows) -> Any:
    """Moves of θ that open one of the narrowest gaps by a typical gap, and those that open none."""
    from scipy.linalg import null_space

    gaps, slopes, scores = map(np.asarray, _gaps(space, theta, fixed, rows))
    inside = (rows.weight > 0) & np.isfinite(scores).all(1)
    usable = inside[:, None] & np.isfinite(gaps) & (gaps >= 0)
    if not (gaps[usable] > 0).any():
        return None
    gaps, slopes = gaps[usable], slopes[usable] / np.median(gaps[usable & (gaps > 0)])
    size = np.maximum(np.median(abs(scores[inside]), axis=0), abs(slopes).mean(0))
    scale = 1 / np.where(size > 0, size, 1.0)
    nearest = np.zeros((0, space.size))
    for slope in slopes[np.argsort(gaps)] * scale:
        if np.linalg.matrix_rank(grown := np.vstack([nearest, slope]), tol=1e-6) > len(nearest):
            nearest = grown
    return scale[:, None] * np.linalg.pinv(nearest), scale[:, None] * null_space(nearest)


@program(static_argnums=0)
def _gaps(space: Space, theta: Array, fixed: Params, rows: Rows) -> tuple[Array, Array, Array]:
    """Each row's distances from the two ends, their derivatives, and the row's score."""

    def gaps(theta: Array) -> Array:
        def one(y: Array, known: Params) -> Array:
            low, high = space.model.bounds(fixed | space.constrain(theta) | known)
            return jnp.stack([y - low, high - y])

        return jax.vmap(one)(rows.y, rows.known)

    scores = jax.jacfwd(space.log_densities)(theta, fixed, rows)
    return gaps(theta), jax.jacfwd(gaps)(theta), scores
