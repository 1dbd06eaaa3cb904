"""Whether the model is a density at a solution, and its numerical integrals are accurate there."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from l2ejax.criteria.objective import Objective, by_start, distributions
from l2ejax.errors import FitError, InputError
from l2ejax.execution.arrays import picked
from l2ejax.inputs.rows import without_ends
from l2ejax.models import brute_force, layers
from l2ejax.models.base import Model
from l2ejax.models.layers import has_closed_form, integral_tolerance, refined
from l2ejax.models.space import Space
from l2ejax.search.given import shown
from l2ejax.search.guards.spurious import MOST_EXCESS, PROBES, measured
from l2ejax.search.members import Members, Point
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples

NORMALISE = (
    "Include the normalising constant in `log_density`, or pass normalize=True to Density to have "
    "it found. `support` must be where the density is positive."
)
_PROBES = 32
_MOST_REFINEMENTS = 4
_MASS_TOLERANCE = 1e-3
"""In the log of the mass, by a rule that has not been refined. An integral asks for more."""
_ROUNDED_CONSTANT = 1e-5
"""It allows this much, as a constant from JAX's `betaln`, say, has only six digits."""
_ELSEWHERE = 3.0
"""A step in a logarithm that narrows a peak enough to keep it from leaking out of its support."""
_PLAIN = np.array([[0.0], [0.37]])
"""Values for all of θ at which few formulas are noise. Some divide by the first."""
_MOST_DOUBT = 0.5
"""Brute force with a larger error than this in the log of the mass shows nothing."""
_GUIDES = 128
"""Quantiles of y that guide brute force."""
_RINGS = 0.5 ** np.arange(1, 40)
"""Shares of the range of y at which more guides surround a row, whose density may be narrow."""


def refuse_unnormalised(problem: Problem, samples: Samples, theta: np.ndarray) -> None:
    """Raise if the mass is 1 neither at any θ, of shape (members, starts, q), nor elsewhere.

    This spares a density that lacks its constant the wait for a search.
    """
    space = problem.space
    if _has_unit_mass(problem, samples, theta).any():
        return
    moves = _ELSEWHERE * (np.arange(space.size) == np.flatnonzero(space.unitless)[:, None])
    plain = np.zeros_like(theta[:, :1]) + _PLAIN
    nearby = np.concatenate([plain, theta[:, :1] + np.vstack([moves, -moves])], 1)
    if not _has_unit_mass(problem, samples, nearby).any():
        _refuse_mass(problem, samples.take([0]), theta[0, 0])


def accurate(members: Members, point: Point) -> np.ndarray:
    """Per member, whether it needs no `refinement`."""
    problem, samples, alpha = members.problem, members.samples, point.setting.alpha
    holds = _has_unit_mass(problem, samples, point.theta[:, None])[:, 0]
    if len(holds) and _is_numerical(problem, alpha):
        errors = _integral_errors(problem, point.objective, samples, point.theta, alpha)
        holds &= _within_tolerance(problem.space.model, *errors)
    return holds


def refinement(members: Members, point: Point) -> Space | None:
    """For one member, the space with enough nodes for its integrals, or None if it has them.

    Raises:
        ValueError: The density does not integrate to 1 there.
        FitError: No rule is accurate enough.
    """
    problem, samples, alpha = members.problem, members.samples, float(point.setting.alpha[0])
    theta, space = point.theta[0], problem.space
    if not _has_unit_mass(problem, samples, theta[None, None])[0, 0]:
        _refuse_mass(problem, samples, theta)
    if not _is_numerical(problem, alpha):
        return None
    while True:
        model, objective = space.model, replace(point.objective, space=space)
        errors = _integral_errors(problem, objective, samples, theta[None], alpha)
        log_mass, change = (float(error[0]) for error in errors)
        holds = _within_tolerance(model, log_mass, change)
        if holds and model.constant == "numerical":  # then the rule agrees with itself on the mass
            log_mass = _brute_force(replace(problem, space=space), samples, theta, PROBES[1])
            holds = log_mass == 0
        if holds:
            return None if space is problem.space else space
        steady = change < 1e-3 * abs(log_mass) and model.constant == "declared"
        if steady and model.resolution > 0:
            raise _unnormalised(problem, samples, theta, log_mass)
        if model.resolution >= _MOST_REFINEMENTS:
            raise FitError(
                f"∫f^(1+alpha) could not be computed at alpha={alpha:.3g}: with the finest rule, "
                f"the log of the total mass is {log_mass:.1e} and doubling the nodes changes the "
                f"integral by {change:.1e}. It may diverge; try a smaller alpha, or give "
                "`log_integral`."
            )
        space = replace(space, model=refined(model))


def _within_tolerance(model: Model, log_mass: Any, change: Any) -> Any:
    most = integral_tolerance(model)
    # A fixed rule may be poor for f and good for its power, so there the mass tests the rule.
    slack = most if getattr(model, "hermite", None) else max(most, _ROUNDED_CONSTANT)
    return (abs(log_mass) <= slack) & (change <= most)


def _is_numerical(problem: Problem, alpha: Any) -> bool:
    model = problem.space.model
    return model.constant == "numerical" or (bool(np.any(alpha)) and not has_closed_form(model))


def _has_unit_mass(problem: Problem, samples: Samples, theta: np.ndarray) -> Any:
    if problem.space.model.constant != "declared":
        return np.ones(theta.shape[:2], bool)
    return (abs(measured(problem, samples, theta).log_mass) <= _MASS_TOLERANCE).all(-1)


def _refuse_mass(problem: Problem, samples: Samples, theta: np.ndarray) -> None:
    """Raise, unless the rule has only missed some of the mass, as it can that of a far mode."""
    masses = measured(problem, samples, theta[None, None]).log_mass[0, 0]
    worst = np.abs(masses).argmax()
    log_mass = float(masses[worst])
    if log_mass < MOST_EXCESS:
        log_mass = _brute_force(problem, samples, theta, PROBES[worst])
    if log_mass:
        raise _unnormalised(problem, samples, theta, log_mass)


def _unnormalised(problem: Problem, samples: Samples, theta: Any, log_mass: float) -> InputError:
    mass = math.exp(log_mass) if log_mass < 700 else math.inf
    where = shown(problem, samples, theta)
    return InputError(f"The density integrates to {mass:.7g}, not 1, at {where}. {NORMALISE}")


def _brute_force(problem: Problem, samples: Samples, theta: np.ndarray, probe: int) -> float:
    """The log of the mass at a typical row's x, or 0 unless it clearly differs from 0."""
    model, row = problem.space.model, samples.typical.take((0, probe))
    params = problem.fixed | problem.space.constrain(theta) | row.known
    y = samples.rows.y[0, samples.rows.weight[0] > 0]
    if y.ndim == 1:
        rings = np.outer([-1, 1], np.ptp(y) * _RINGS * (not model.discrete))
        y = np.append(y[:: -(-len(y) // _GUIDES)], row.y + rings)
    with np.errstate(all="ignore"):
        y = y[np.isfinite(brute_force.log_densities(model, params, y))]
        if len(np.unique(y, axis=0)) <= problem.space.dimension - model.discrete:
            return 0.0
        grid = brute_force.grid(model, params, y)
        if brute_force.undefined(grid, y).any():  # that has an error of its own, naming the row
            return 0.0
        found, doubt = grid.defined().integral(1.0)
    excess = found - float(layers.log_mass(model, params))
    return excess if doubt < _MOST_DOUBT and abs(excess) > _MASS_TOLERANCE + doubt else 0.0


def _integral_errors(
    problem: Problem, objective: Objective, samples: Samples, theta: np.ndarray, alpha: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Per member, the worst log of the total mass and the worst change on refining the rule.

    They are taken at the known values of ordinary rows, spread over the range of y.
    """
    members = len(theta)
    rank = np.cumsum(samples.ordinary & (samples.rows.weight > 0), axis=1)
    wanted = np.linspace(1, rank[:, -1], _PROBES, axis=1).round()
    index = (rank[:, None] < wanted[..., None]).sum(-1)
    rows = picked(samples.rows, index)
    rows = rows._replace(known=without_ends(rows.known))
    at = distributions(objective.space, theta[:, None], problem.fixed, rows)
    mass, change = (
        each[:, 0]
        for each in at.integral_error(np.full((members, 1), by_start(alpha)), objective.stretched)
    )
    worst = np.take_along_axis(mass, np.abs(np.nan_to_num(mass, nan=np.inf)).argmax(1)[:, None], 1)
    return worst[:, 0], np.abs(change).max(1)
