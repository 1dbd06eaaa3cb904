"""Fit the model to many weightings of the same rows: the step behind starts and concentration."""

import numpy as np

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.objective import Objective, distributions, log_densities, row_parameters
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import PREDICTORS, Rows, without_ends
from l2ejax.models.base import Params
from l2ejax.models.layers import has_closed_form
from l2ejax.models.quick_fits import has_quick_fit, quick_fit
from l2ejax.models.space import Space
from l2ejax.search.descent import descend
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.solvers.status import Status

_ROUGH_ITERATIONS = 15


def weighted_fits(
    problem: Problem, samples: Samples, weight: Arr, theta: Arr, *, first: bool
) -> tuple[Arr, Arr]:
    """Rough likelihood fits to (members, starts, rows) weights, and their rows' log densities.

    For a model that `has_quick_fit` this is array code.

    Args:
        theta: Each candidate's last fit, or for the `first` fit its pilot.
    """
    space, rows = problem.space, samples.rows
    if not has_quick_fit(space.model):
        weight = weight * np.isfinite(finite_log_densities(problem, samples, theta))
        # At α = 0 the default's objective is the likelihood, and it is compiled already.
        shared = has_closed_form(space.model) and not space.layout.censored
        objective = (Adaptive().objective if shared else Objective.likelihood)(space.uncensored)
        exact = samples._replace(rows=rows._replace(known=without_ends(rows.known)))
        candidates = descend(
            problem, objective, exact, theta, 0.0, weight=weight, iterations=_ROUGH_ITERATIONS
        )
        theta = np.where(candidates.status[..., None] == Status.SPURIOUS, theta, candidates.theta)
    else:
        theta = _quick_theta(space, problem.fixed, rows, weight, None if first else theta)
    return theta, finite_log_densities(problem, samples, theta)


def _quick_theta(space: Space, fixed: Params, rows: Rows, weight: Arr, last: Arr = None) -> Arr:
    """The model's own quick fit to each weighting of the rows, which may go on from the `last`."""
    before = None if last is None else row_parameters(space, last, fixed, rows)[0]
    weight = weight * _possible(space, fixed, rows)
    params = quick_fit(space.model, rows.y[:, None], weight, known_values(fixed, rows), before)
    assert params is not None
    return space.unconstrain(params)


def known_values(fixed: Params, rows: Rows) -> Params:
    """With the axes that a `quick_fit` takes."""
    known = {name: library(v).asarray(v)[None, None, None] for name, v in fixed.items()}
    return known | {name: value[:, None] for name, value in rows.known.items()}


def finite_log_densities(problem: Problem, samples: Samples, theta: Arr) -> Arr:
    """Log f by member, start and row, with −inf wherever it is not finite."""
    log_f = log_densities(problem.space, theta, problem.fixed, samples.rows)
    xp = library(log_f)
    return xp.where(xp.isfinite(log_f), log_f, -np.inf)


def _possible(space: Space, fixed: Params, rows: Rows) -> Arr:
    """False for rows that are outside the support whatever the free parameters are."""
    if space.layout.event:
        return True
    low, high = fixed_ends(space, fixed, rows)
    slack = 0.5 * space.model.discrete
    return ((low < rows.y + slack) & (rows.y - slack < high))[:, None]


def fixed_ends(space: Space, fixed: Params, rows: Rows) -> tuple[Arr, Arr]:
    """By member and row, the ends of the support. One that a free parameter moves is infinite."""
    xp = library(rows)
    if PREDICTORS in rows.known:
        rows = rows._replace(known=rows.known | {PREDICTORS: xp.ones_like(rows.x)})
    theta = xp.ones((1, 2, space.size)) * np.array([[0.1], [0.7]])
    ends = distributions(space, theta, fixed, rows).bounds()
    low, high = (
        xp.where(end[:, 0] == end[:, -1], end[:, 0], far)
        for end, far in zip(ends, (-np.inf, np.inf), strict=True)
    )
    return low, high
