"""Bring back the levels of a factor that a fit has placed away from most of their rows.

Each level has a location of its own, and so a local minimum at any cluster of its outliers. No
random subset is clean in every level at once, but given the rest of the fit the levels can be
retried one by one. Nothing here depends on the criterion.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from scipy.special import gammaincinv

from l2ejax.criteria.objective import as_member, distributions
from l2ejax.execution.arrays import Arr, library, taken
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Origin, Space
from l2ejax.search.guards.factors import coding_columns, factors
from l2ejax.search.problem import HESSIAN_LIMIT, Problem
from l2ejax.search.samples import Samples, is_telling
from l2ejax.sources.source import Source

Found = TypeVar("Found", bound=Any)

_NEAR = 0.999
"""A row is near the fit if it is inside this region, as the deviance of a normal measures it."""
_SURE = 3.0
"""A sample vouches for a level whose near rows are a majority by this many standard errors."""
_BINS, _BINS_A_UNIT = 96, 5.0
"""Of asinh(residual/typical residual), on each side of 0. They reach 10⁸ typical residuals."""
_MOST_MOVES = 3
"""A far bin is wide, so that one move to its mean may not reach the median."""
_MOST_ROUNDS = 4
"""Lost levels inflate the scale, which can hide others until the next descent."""


def retried(
    problem: Problem,
    source: Source,
    samples: Samples,
    found: Found,
    descend: Callable[[Found, np.ndarray], Found | None],
) -> Found:
    """`found`, or a fit without lost levels. `descend(found, θ)` fits again from θ, or fails."""
    for _ in range(_MOST_ROUNDS):
        theta = recentred(problem, source, samples, np.ravel(found.theta))
        again = None if theta is None else descend(found, theta)
        if again is None:
            break
        found = again
    return found


def recentred(
    problem: Problem, source: Source, samples: Samples, theta: np.ndarray
) -> np.ndarray | None:
    """θ with levels moved, or None if none should be.

    A level that is far from half of its rows goes to their median, if that brings more rows near.
    """
    whole = samples.count[0] == source.count
    doubts = _doubts(problem, samples, theta[None, None], 0.0 if whole else _SURE).get(0)
    if doubts is None:
        return None
    space, (levels, factor, typical) = problem.space, doubts
    rest = problem.fixed, samples.take(0).origin, levels

    def moved(theta: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        theta, change = theta.copy(), levels @ shifts
        for slot, part in ((space.intercept, change[0]), (space.coef, change[1:])):
            if slot:
                theta[slot.theta] += part.ravel()
        return theta

    first, (near, total) = theta, source.sum(_near_weights, space, theta, *rest)
    for one in np.unique(factor):  # one at a time, as two factors share their rows
        lost, shifts = (factor == one) & (2 * near <= total), np.zeros((len(near), space.dimension))
        pending, after = lost, near
        for _ in range(_MOST_MOVES):
            if not pending.any():
                break
            step = _medians(source.sum(_histograms, space, moved(theta, shifts), *rest, typical))
            shifts += step * pending[:, None]
            after = source.sum(_near_weights, space, moved(theta, shifts), *rest)[0]
            pending = pending & (2 * after <= total) & (np.abs(step) > 10 * typical).any(1)
        if (gained := lost & (after > near)).any():
            theta, near = moved(theta, shifts * gained[:, None]), np.where(lost, near, after)
    return None if theta is first else theta


def has_lost_levels(problem: Problem, samples: Samples, theta: np.ndarray) -> np.ndarray:
    """Per member of a batch that is searched whole, whether `recentred` doubts any of its θ."""
    return np.isin(np.arange(len(theta)), list(_doubts(problem, samples, theta, 0.0)))


def _doubts(problem: Problem, samples: Samples, theta: np.ndarray, margin: float) -> dict[int, Any]:
    """The members with a doubtful level: their levels, each one's factor, a typical residual."""
    space, rows = problem.space, samples.rows
    coef, shape = space.coef, (space.layout.columns, *space.layout.event)
    if (
        coef is None
        or coef.parameter.shape != shape
        or space.size > HESSIAN_LIMIT
        or not space.model.predicted
    ):
        return {}
    x, real = rows.known[PREDICTORS], rows.weight > 0
    coded = {
        member: found
        for member in np.flatnonzero(coding_columns(x, real).any(1)).tolist()
        if (found := factors(x[member, real[member]], bool(space.intercept)))
    }
    if not coded:
        return {}
    residual, near, weight = _residuals(space, theta, problem.fixed, rows)
    doubts = {}
    for member, found in coded.items():
        levels, own = np.hstack(found), weight[member]
        inside = _members(x[member], levels)
        lead = (2 * near[member] - own) @ inside
        if own.any() and (lead <= margin * np.sqrt(own**2 @ inside)).any():
            factor = np.repeat(np.arange(len(found)), [each.shape[1] for each in found])
            typical = np.median(np.abs(residual[member, 0, own[0] > 0]), axis=0) + 1e-300
            doubts[member] = levels, factor, typical
    return doubts


def _members(x: Any, levels: Any) -> Any:
    """Whether each row is in each level."""
    return abs(levels[0] + x @ levels[1:] - 1) < 0.01


def _residuals(space: Space, theta: Arr, fixed: Params, rows: Rows) -> tuple[Arr, Arr, Arr]:
    """By member, start and row: the predictor's residual, the weight if near, and any weight."""
    at, y = distributions(space, theta, fixed, rows), rows.y[:, None]
    xp, best = library(y), at.fitting(y)
    fall = best.log_density(y) - at.log_density(y)
    residual = (best.predictor - at.predictor).reshape(*fall.shape, -1)
    telling = (rows.weight * is_telling(space, rows))[:, None]
    usable = xp.isfinite(residual).all(-1) & ~xp.isnan(fall)
    weight, near = telling * usable, fall < gammaincinv(space.dimension / 2, _NEAR)
    return xp.where(usable[..., None], residual, 0), weight * near, weight


def _near_weights(
    space: Space, block: Rows, theta: Arr, fixed: Params, origin: Origin, levels: Arr
) -> Arr:
    theta, rows = as_member(block, theta, origin)
    weights = library(block).concatenate(_residuals(space, theta, fixed, rows)[1:])[:, 0]
    return weights @ _members(rows.x[0], levels)


def _histograms(
    space: Space,
    block: Rows,
    theta: Arr,
    fixed: Params,
    origin: Origin,
    levels: Arr,
    typical: Arr,
) -> Arr:
    """The far rows' weights and the sums of their residuals: (2, levels, values of y, bins)."""
    xp, (theta, rows) = library(block), as_member(block, theta, origin)
    residual, near, weight = taken(_residuals(space, theta, fixed, rows), (0, 0))
    at = xp.clip(xp.round(_BINS_A_UNIT * xp.arcsinh(residual / typical)), -_BINS, _BINS)
    binned = (weight - near)[:, None, None] * (at[..., None] == xp.arange(-_BINS, _BINS + 1))
    both = xp.stack([binned, binned * residual[..., None]])
    return xp.tensordot(_members(rows.x[0], levels) * 1.0, both, (0, 1)).swapaxes(0, 1)


def _medians(histograms: np.ndarray) -> np.ndarray:
    """The mean of the bin that holds the median."""
    below = np.cumsum(histograms[0], -1)
    middle = (below >= below[..., -1:] / 2).argmax(-1)
    weight, total = np.take_along_axis(histograms, middle[None, ..., None], -1)[..., 0]
    return total / np.maximum(weight, 1e-300)
