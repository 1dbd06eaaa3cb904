"""Carry many starts to their local minima at once, and judge where they end."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from l2ejax.criteria.evaluation import design_of, evaluate, row_terms
from l2ejax.criteria.objective import Objective, Setting, Sums, log_densities
from l2ejax.execution.arrays import Arr, either, library, repeated, written
from l2ejax.execution.stages import by_starts, tiled
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.search.candidates import Candidates
from l2ejax.search.guards.collapse import has_collapsed
from l2ejax.search.guards.spurious import is_spurious
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.solving import Descents, answer, drift
from l2ejax.solvers import bfgs
from l2ejax.solvers.loop import is_running
from l2ejax.solvers.status import Status

ITERATIONS = 60
FIRST_LEG = 20
"""Newton's iterations after which a caller may give up starts. Most have ended by half as many."""
GAIN = 10.0
"""It is a spike once the typical log f is this far, per dimension, above the start's best."""
ROUGH = 1e-8
"""A tolerance for BFGS that leaves far less than any sample's own error."""
_BFGS_EVALUATIONS, _LBFGS_EVALUATIONS = 8, 16  # in place of one Newton iteration


def in_nats(mean_loss: Arr, alpha: Arr, level: Arr) -> Arr:
    """A mean loss on a scale that is free of the level, and is the mean of −log f at α = 0."""
    xp = library(mean_loss)
    alpha = xp.maximum(alpha, 1e-100)
    return -level - xp.log1p(xp.maximum(-alpha * mean_loss, 1e-12 - 1)) / alpha


def descend(
    problem: Problem,
    objective: Objective,
    samples: Samples,
    theta: np.ndarray,
    alpha: Any,
    *,
    normaliser: Any = 0.0,
    ranked: np.ndarray | None = None,
    weight: np.ndarray | None = None,
    iterations: int = ITERATIONS,
    gain: float = GAIN,
    rough: bool = False,
    hopeless: Callable[[Candidates], np.ndarray] | None = None,
    first_leg: Any = FIRST_LEG,
) -> Candidates:
    """Minimise from each θ, of shape (members, starts, q).

    Args:
        alpha: One value, or an array that broadcasts to (members, starts). So is `normaliser`.
        ranked: Per member and row, whether it counts in the score. By default all do.
        weight: Per member, start and row, weights that replace the rows' own.
        rough: Whether more rows will follow, so that a solver that creeps may stop early.
        hopeless: From where all the starts stand after `first_leg`, those that need not go on.
        first_leg: Iterations, which may differ by start. One with none waits to be needed.
    """
    rows, fixed = design_of(objective.space).compact(samples.rows), problem.fixed
    ranked = np.ones_like(samples.ordinary) if ranked is None else ranked
    length, shape = rows.weight.shape[1], theta.shape[:2]
    weight = np.broadcast_to(rows.weight[:, None], (*shape, length)) if weight is None else weight
    level = by_starts(_levels, objective, fixed, rows, (theta, weight), rows=length)
    tuning: Any = [np.full(shape, each, float) for each in (alpha, level, normaliser)]
    descents = Descents(objective, rows, Setting(fixed, *tuning), weight)
    state: Any
    if problem.newton:
        state, each = descents.begun(theta, gain), 1
    else:
        tolerance = ROUGH if rough else bfgs.TOLERANCE
        descents, state = descents.by_bfgs(
            theta, gain, samples.ordinary, problem.limited, tolerance
        )
        each = _LBFGS_EVALUATIONS if problem.limited else max(_BFGS_EVALUATIONS, theta.shape[-1])

    def judged(state: Any, driver: Callable[..., Any]) -> Candidates:
        members = rows, samples.origin, ranked
        starts = answer(state), state.status, drift(objective.space, state), weight, tuning
        return driver(_judged, objective, fixed, members, starts, rows=length)

    def checked(found: Candidates) -> Candidates:
        spurious = is_spurious(problem, samples, found.theta)
        return found._replace(status=np.where(spurious, Status.SPURIOUS, found.status))

    def carried(state: Any, most: np.ndarray) -> Any:
        state = descents.carried(state, most * each)
        if problem.newton or problem.limited:
            return state
        return either(most > 0, bfgs.concluded(state), state)

    first = np.full(shape, first_leg if hopeless else iterations)
    first = first if problem.newton else iterations * (first > 0)  # BFGS tells little on its way
    state = carried(state, first)
    found = judged(state, by_starts)
    so_far, going = checked(found), is_running(found) & (first < iterations)
    if hopeless and going.any():
        going &= ~hopeless(so_far)
    if not going.any():
        return so_far
    state = carried(state, going * (iterations - first))
    return checked(written(found, going, judged(state, partial(tiled, only=going))))


def sample_means(
    objective: Objective, rows: Rows, setting: Setting, theta: np.ndarray, order: int
) -> Sums:
    """The means over each member's centred rows, at θ of shape (members, starts, q)."""
    members, length = (rows, setting[1:]), rows.weight.shape[1]
    return tiled(_means, (objective, order), setting.fixed, members, theta, rows=length)


def _means(static: tuple[Objective, int], fixed: Params, members: Any, theta: Arr) -> Sums:
    (objective, order), (rows, tuning) = static, members
    return evaluate(objective, theta, rows, Setting(fixed, *tuning), order).mean()


def top_level(
    objective: Objective, theta: Arr, fixed: Params, rows: Rows, weight: Arr = None
) -> Arr:
    """For each start, the highest log density of any row."""
    if objective.stretched:
        alone = replace(objective, affinity=True)
        log_f = row_terms(alone, theta, rows, Setting(fixed, 0.0, 0.0), 0).log_density
    else:
        log_f = log_densities(objective.space, theta, fixed, rows)
    xp, weight = library(log_f), rows.weight[:, None] if weight is None else weight
    return xp.where((weight > 0) & xp.isfinite(log_f), log_f, -np.inf).max(-1)


def _levels(objective: Objective, fixed: Params, rows: Rows, starts: tuple[Arr, Arr]) -> Arr:
    return top_level(objective, starts[0], fixed, rows, starts[1])


def _judged(objective: Objective, fixed: Params, members: Any, starts: Any) -> Candidates:
    (rows, origin, ranked), (theta, status, drifts, weight, tuning) = members, starts
    space, setting, (alpha, level, _) = objective.space, Setting(fixed, *tuning), tuning
    terms = row_terms(objective, theta, rows, setting, 0, weight)
    xp, total = library(terms), weight.sum(-1)
    log_f = xp.where(xp.isfinite(terms.log_f) & (weight > 0), terms.log_f, -np.inf)

    # A spike owes its low objective to the few rows that it passes through.
    counted = weight * ranked[:, None]
    left = _without_best(log_f, counted, space.size // (2 * space.dimension))
    score, plain, value = (
        (each * terms.loss).sum(-1) / each.sum(-1) for each in (left, counted, weight)
    )
    score, plain, nats = (in_nats(each, alpha, setting.base) for each in (score, plain, value))

    power = xp.where(
        log_f > -np.inf, weight * xp.exp(alpha[..., None] * (log_f - level[..., None])), 0
    )
    mass = power.sum(-1)
    if not space.model.discrete:
        collapsed = has_collapsed(objective, theta, fixed, rows, origin, terms, power)
        status = xp.where(collapsed, Status.UNBOUNDED.value, status)

    mass = mass / total
    integral = value + 1 + (1 + alpha) * (mass - 1) / xp.maximum(alpha, 1e-6)
    share = xp.where((alpha > 1e-6) & (setting.normaliser == 0), mass / integral, 1)
    squashed = xp.sqrt(weight / total[..., None]) * xp.tanh((log_f + nats[..., None]) / 4)
    every = xp.ones(status.shape, int)
    return Candidates(
        theta=theta,
        status=status,
        drift=drifts,
        level=level,
        value=value,
        nats=nats,
        score=score,
        handicap=score - plain,
        share=share,
        signature=squashed @ _directions(weight.shape[-1]),
        undefined=(xp.isnan(terms.log_f) & (weight > 0)).any(-1),
        hits=every,
        rows=every * (rows.weight > 0).sum(1, keepdims=True),
    )


def _without_best(log_f: Arr, weight: Arr, number: int) -> Arr:
    """The weights, less so many of the best-fitted rows or half of all. Ties go in equal parts."""
    xp = library(log_f)

    def lower(state: tuple[Arr, Arr]) -> tuple[Arr, Arr]:
        left, owed = state
        top = xp.where(left > 0, log_f, -np.inf).max(-1, keepdims=True)
        tied = xp.where((log_f == top) & (top > -np.inf), left, 0)
        held = tied.sum(-1, keepdims=True)
        paid = xp.minimum(owed, held)
        return left - tied * xp.where(held > 0, paid / held, 0), xp.where(held > 0, owed - paid, 0)

    weight = xp.broadcast_to(weight, log_f.shape)
    owed = xp.minimum(number, weight.sum(-1, keepdims=True) // 2)
    return repeated(lower, (weight, owed), log_f.shape[-1], lambda state: state[1] > 0)[0]


@lru_cache(maxsize=16)
def _directions(length: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((length, 4))
