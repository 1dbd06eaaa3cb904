"""Carry many starts to their local minima at once, and judge where they end."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from l2ejax.criteria.evaluation import design_of, evaluate, row_terms
from l2ejax.criteria.objective import Objective, Setting, Sums, box_cox, log_densities
from l2ejax.execution.arrays import Arr, either, library, repeated, taken, written
from l2ejax.execution.stages import tiled
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.layers import log_stretch
from l2ejax.models.space import Origin, Space
from l2ejax.search.candidates import Candidates
from l2ejax.search.guards.spurious import is_spurious
from l2ejax.search.metric import Metric
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.solvers import bfgs, newton
from l2ejax.solvers.loop import descended, is_running
from l2ejax.solvers.status import Status

ITERATIONS = 60
_FIRST_LEG = 20
"""Newton's iterations after which a caller may give up starts. Most have ended by half as many."""
GAIN = 10.0
"""It is a spike once the typical log f is this far, per dimension, above the start's best."""
ROUGH = 1e-8
"""A tolerance for BFGS that leaves far less than any sample's own error."""
_BFGS_EVALUATIONS, _LBFGS_EVALUATIONS = 8, 16  # in place of one Newton iteration
_WIDTH, _MOST_SHARED_WORK = 4, 2**17
"""So many compiled starts of a member wait for one another, up to so many rows × q²."""


def as_evaluation(totals: Sums) -> newton.Evaluation:
    means = totals.mean()
    hessian = means.hessian
    if means.slip is not None and hessian is not None:
        hessian = (hessian + hessian.mT) / 2  # steps by a Jacobian's symmetric part reach its root
    return newton.Evaluation(means.value, means.mass, means.gradient, hessian, means.slip)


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
) -> Candidates:
    """Minimise from each θ, of shape (members, starts, q).

    Args:
        alpha: One value, or an array that broadcasts to (members, starts). So is `normaliser`.
        ranked: Per member and row, whether it counts in the score. By default all do.
        weight: Per member, start and row, weights that replace the rows' own.
        rough: Whether more rows will follow, so that a solver that creeps may stop early.
        hopeless: From where all the starts stand after a first leg, those that need not go on.
    """
    rows = design_of(objective.space).compact(samples.rows)
    ranked = np.ones_like(samples.ordinary) if ranked is None else ranked
    # A level of NaN is found from the start.
    tuning = [np.full(theta.shape[:2], each, float) for each in (alpha, np.nan, normaliser)]
    each = 1 if problem.newton else _LBFGS_EVALUATIONS if problem.limited else _BFGS_EVALUATIONS
    static = objective, problem.newton, problem.limited
    members, length = (rows, samples.origin, ranked, samples.ordinary), rows.weight.shape[1]
    width = 1 if problem.dear or length * problem.space.size**2 > _MOST_SHARED_WORK else _WIDTH

    def leg(iterations: int, members: Any, starts: Any) -> tuple[Candidates, Any]:
        shared = problem.fixed, (iterations * each, float(gain), ROUGH if rough else bfgs.TOLERANCE)
        return tiled(_descend, static, shared, members, starts, rows=length, width=width)

    def checked(found: Candidates) -> Candidates:
        spurious = is_spurious(problem, samples, found.theta)
        return found._replace(status=np.where(spurious, Status.SPURIOUS, found.status))

    first = _FIRST_LEG if hopeless and problem.newton else iterations
    region = tuple(map(np.full, (theta.shape[:2], theta.shape), newton.FIRST_REGION))
    found, region = leg(first, members, (theta, weight, tuning, region))
    judged, going = checked(found), is_running(found) & (first < iterations)
    if hopeless and going.any():
        going &= ~hopeless(judged)
    if not going.any():
        return judged
    # A batch keeps all its starts, so that one program serves both legs. A NaN ends at once.
    at = np.ix_(going.any(1), going[0] | (len(going) > 1))
    tuning[1], theta = found.level, np.where(going[..., None], found.theta, np.nan)
    starts = taken((theta, weight, tuning, region), at)
    rest = leg(iterations - first + 1, taken(members, going.any(1)), starts)[0]
    return checked(written(found, at, either(going[at], rest, taken(found, at))))


def sample_means(
    objective: Objective, rows: Rows, setting: Setting, theta: np.ndarray, order: int
) -> Sums:
    """The means over each member's centred rows, at θ of shape (members, starts, q)."""
    members, length = (rows, setting[1:]), rows.weight.shape[1]
    return tiled(_means, (objective, order), setting.fixed, members, theta, rows=length)


def _means(static: tuple[Objective, int], fixed: Params, members: Any, theta: Arr) -> Sums:
    (objective, order), (rows, tuning) = static, members
    return evaluate(objective, theta, rows, Setting(fixed, *tuning), order).mean()


def _descend(
    static: tuple[Objective, bool, bool], shared: tuple[Params, Any], members: Any, starts: Any
) -> tuple[Candidates, Any]:
    """Where the starts end, and the trust regions there."""
    (objective, by_newton, limited), (fixed, limits) = static, shared
    rows, origin, ranked, ordinary = members
    theta, weight, (alpha, level, normaliser), region = starts
    xp, highest = library(theta), top_level(objective, theta, fixed, rows, weight)
    setting = Setting(fixed, alpha, xp.where(xp.isnan(level), highest, level), normaliser)
    state = minimised_from(
        objective, theta, rows, setting, weight, limits, by_newton, limited, ordinary, region
    )
    weight = rows.weight[:, None] if weight is None else weight
    found = _judged(objective, state, rows, weight, origin, ranked, setting)
    return found, newton.region_of(state) if by_newton else region


def minimised_from(
    objective: Objective,
    theta: Arr,
    rows: Rows,
    setting: Setting,
    weight: Arr,
    limits: tuple[Any, ...],
    by_newton: bool = True,
    limited: bool = False,
    ordinary: Arr = True,
    region: tuple[Arr, Arr] = newton.FIRST_REGION,
) -> Any:
    """The state in which a solver ends, with the axes (member, start). This is array code.

    Args:
        limits: The most evaluations, the `GAIN` at which it is a spike, and any tolerance for BFGS.
    """
    space, (most, gain, *tolerance), fixed = objective.space, limits, setting.fixed
    floor = -(1 + setting.alpha) * box_cox(gain * space.dimension, setting.alpha)
    data, length, slips = (weight, setting[1:4]), rows.weight.shape[1], space.layout.censored

    def evaluation(state: Any, rows: Rows, starts: Any) -> newton.Evaluation:
        weight, now = starts[0], Setting(fixed, *starts[1])
        return as_evaluation(evaluate(objective, state.trial, rows, now, 1 + by_newton, weight))

    if by_newton:
        step, first = (
            partial(newton.step, unitless=space.unitless),
            newton.init(theta, floor, region, slips=slips),
        )
        return descended(step, evaluation, first, most, (rows, data), length)

    def with_guess(state: Any, members: Any, starts: Any) -> tuple[newton.Evaluation, bfgs.Times]:
        guess = partial(Metric(members[1], starts[1]).times, space, state.trial)
        return evaluation(state, members[0], starts[0]), guess

    metric = Metric.of(space, theta, fixed, rows, weight, ordinary)
    begun = bfgs.init(
        theta, partial(metric.times, space, theta), floor, limited=limited, slips=slips
    )
    both = (rows, metric.of_x), (data, metric.scale)
    return descended(
        lambda state, new: bfgs.step(state, *new, *tolerance), with_guess, begun, most, both, length
    )


def answer(state: Any) -> Arr:
    """The θ at which a solver ended."""
    return either(state.status == Status.CONVERGED.value, state.trial, state.point)


def drift(space: Space, state: Any) -> Arr:
    """The sign in which each constrained coordinate is running to its limit, or 0."""
    xp, step = library(state.trial), state.trial - state.point
    running = xp.asarray(state.status == Status.DRIFTED.value)[..., None] & (abs(step) > 0.2)
    return xp.where(running & space.unitless, xp.sign(step), 0.0)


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


def _judged(
    objective: Objective,
    state: Any,
    rows: Rows,
    weight: Arr,
    origin: Origin,
    ranked: Arr,
    setting: Setting,
) -> Candidates:
    space, theta, (alpha, level) = objective.space, answer(state), setting[1:3]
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
    mass, status = power.sum(-1), state.status
    if not space.model.discrete:
        # Rounding error in y halts a collapsing scale at what looks like a minimum.
        nudge = 16 * np.finfo(float).eps * (abs(rows.y) + abs(origin.y[:, None]))
        nudged = log_densities(space, theta, setting.fixed, rows._replace(y=rows.y + nudge))
        if objective.stretched:
            nudged = nudged + log_stretch(space.model, rows.y)[:, None]
        jump = xp.fmin(abs(nudged - terms.log_density), 1)
        exact = xp.equal(*rows.ends)[:, None] if space.layout.censored else True
        jump = xp.where((power > 0) & exact, power * jump, 0).sum(-1)
        status = xp.where(jump > 0.2 * mass, Status.UNBOUNDED.value, status)

    mass = mass / total
    integral = value + 1 + (1 + alpha) * (mass - 1) / xp.maximum(alpha, 1e-6)
    share = xp.where((alpha > 1e-6) & (setting.normaliser == 0), mass / integral, 1)
    squashed = xp.sqrt(weight / total[..., None]) * xp.tanh((log_f + nats[..., None]) / 4)
    every = xp.ones(status.shape, int)
    return Candidates(
        theta=theta,
        status=status,
        drift=drift(space, state),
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
