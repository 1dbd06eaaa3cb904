"""Fit the model to many weightings of the same rows: the step behind starts and concentration."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.criteria.objective import Objective
from l2ejax.execution.fusing import picked, xp
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.search.descent import descend
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import Samples
from l2ejax.search.tiles import tiled
from l2ejax.solvers.status import Status

_ROUGH_ITERATIONS = 15
_SAME = 1e-8


def weighted_fits(
    problem: Problem, samples: Samples, weight: np.ndarray, theta: np.ndarray, *, first: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Rough likelihood fits to (members, lanes, rows) weights, and their rows' log densities.

    Args:
        theta: Each lane's last fit, or for the `first` fit its pilot.
    """
    space = problem.space
    if not has_start(problem, samples):
        weight = weight * xp.isfinite(log_densities(problem, samples, theta))
        objective = Objective.likelihood(space.uncensored)
        lanes = descend(
            problem, objective, samples, theta, 0.0, weight=weight, iterations=_ROUGH_ITERATIONS
        )
        theta = xp.where(lanes.status[..., None] == Status.SPURIOUS, theta, lanes.theta)
        return theta, log_densities(problem, samples, theta)
    first = first or not space.model.refits
    return _over_lanes(_fit, (space, first), problem, samples, (theta, weight))


def best_fitted(loss: np.ndarray, weight: np.ndarray, keep: Any) -> tuple[np.ndarray, np.ndarray]:
    """The weights for a concentration step: of the `keep` rows of least loss, and any that tie.

    Also the highest loss among them.
    """
    cut = weighted_quantile(loss, weight, keep)[..., None]
    return weight * (loss <= cut), cut


def best_distinct(value: Any, hits: Any, number: int) -> tuple[Any, Any]:
    """The lanes of least value, and their hits. Repeats come last, and give theirs to the first."""
    order = xp.argsort(value, 1, stable=True)
    value, hits = picked((value, hits), order)
    with np.errstate(invalid="ignore"):
        repeat = xp.diff(value, prepend=-np.inf) < _SAME
    total = hits.sum(1, keepdims=True)
    chosen = xp.argsort(repeat, 1, stable=True)
    before = picked(xp.where(repeat, total, hits.cumsum(1) - hits), chosen)
    return picked(order, chosen[:, :number]), xp.diff(before, append=total)[:, :number]


def log_densities(problem: Problem, samples: Samples, theta: np.ndarray) -> np.ndarray:
    """Log f by member, lane and row, with −inf wherever it is not finite."""
    return _over_lanes(_log_densities, problem.space, problem, samples, theta)


def has_start(problem: Problem, samples: Samples) -> bool:
    """Whether the model offers a quick weighted fit."""
    shapes = tuple((name, value.shape[2:]) for name, value in samples.rows.known.items())
    shapes += tuple((name, np.shape(value)) for name, value in problem.fixed.items())
    return _has_start(problem.space, shapes, samples.rows.weight.shape[1])


@cache
def _has_start(space: Space, known: tuple, length: int) -> bool:
    def column(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((length, *shape), float)

    columns = {name: column(shape) for name, shape in known}
    start = jax.eval_shape(space.model.start, column(space.layout.event), column(()), columns)
    return start is not None


def _over_lanes(kernel: Any, static: Any, problem: Problem, samples: Samples, lanes: Any) -> Any:
    length = samples.rows.weight.shape[1]
    width = 32 if length * problem.subset_size < 2**13 else 8 if length <= 2**13 else 1
    return tiled(kernel, static, problem.fixed, samples.rows, lanes, rows=length, width=width)


def _log_densities(space: Space, fixed: Params, rows: Rows, theta: Array) -> Array:
    log_f = jax.vmap(space.log_densities, (0, None, None))(theta, fixed, rows)
    return jnp.where(jnp.isfinite(log_f), log_f, -jnp.inf)


def _fit(static: tuple[Space, bool], fixed: Params, rows: Rows, lanes: Any) -> tuple[Array, Array]:
    space, first = static
    model, length = space.model, len(rows.weight)
    known = {name: jnp.broadcast_to(value, (length, *value.shape)) for name, value in fixed.items()}
    known |= rows.known
    possible = _possible(space, fixed, rows)

    def one(theta: Array, weight: Array) -> Array:
        data = rows.y, weight * possible, known
        fitted = model.start(*data) if first else model.refit(fixed | space.constrain(theta), *data)
        assert fitted is not None
        return space.unconstrain(fitted)

    theta = jax.vmap(one)(*lanes)
    return theta, _log_densities(space, fixed, rows, theta)


def _possible(space: Space, fixed: Params, rows: Rows) -> Any:
    """False for rows that are outside the support whatever the free parameters are."""
    if space.layout.event:
        return True

    def one(y: Array, known: Params) -> Array:
        if PREDICTORS in known:
            known = {**known, PREDICTORS: jnp.ones_like(known[PREDICTORS])}
        (low, high), (other_low, other_high) = (
            space.model.bounds(fixed | known | space.constrain(jnp.full(space.size, value)))
            for value in (0.0, 1.0)
        )
        slack = 0.5 * space.model.discrete
        below = (y + slack <= low) & (low == other_low)
        return ~(below | ((y - slack >= high) & (high == other_high)))

    return jax.vmap(one)(rows.y, rows.known)
