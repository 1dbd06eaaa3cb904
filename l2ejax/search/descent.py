"""Carry many starts to their local minima at once, and judge where they end."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import sums
from l2ejax.criteria.derivatives import evaluate
from l2ejax.criteria.objective import Objective, Setting, Sums, box_cox, log_densities, row_losses
from l2ejax.execution.fusing import xp
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Origin
from l2ejax.search.guards.spurious import is_spurious
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.tiles import tiled
from l2ejax.solvers import bfgs, newton
from l2ejax.solvers.loop import iterated
from l2ejax.solvers.status import Status

ITERATIONS = 60
GAIN = 10.0
"""A lane is a spike once its typical log f is this far, per dimension, above its start's best."""
_BFGS_EVALUATIONS, _LBFGS_EVALUATIONS = 8, 16  # in place of one Newton iteration
_SCALE_ROWS = 1024


class Lanes(NamedTuple):
    """Where starts ended. Every array has leading member and lane axes."""

    theta: Any
    status: Any
    natural: Any
    level: Any
    value: Any
    """The mean loss, at this level."""
    score: Any
    """What minima are ranked by, in nats: see `in_nats`."""
    handicap: Any
    """The part of the score that comes from leaving out the best-fitted rows."""
    share: Any
    """mean f^α / ∫f^(1+α), about the share of the rows that the fit explains."""
    signature: Any
    """A few projections of the rows' log densities. Equal fits have equal signatures."""
    step: Any
    """The step that the solver would take next."""
    undefined: Any
    """Whether some row's log density is NaN."""
    hits: Any = None
    """How many starts the lane stands for. One with none is padding."""


def as_evaluation(totals: Sums) -> newton.Evaluation:
    means = totals.mean()
    hessian, slip = means.hessian, means.slip
    if slip is None:
        slip = np.zeros(len(means.gradient) + 1)
    elif hessian is not None:  # steps by the symmetric part of a Jacobian reach the same root
        hessian = (hessian + hessian.T) / 2
    return newton.Evaluation(means.value, means.mass, means.gradient, hessian, slip)


def in_nats(mean_loss: Any, alpha: Any, level: Any) -> Any:
    """A mean loss on a scale that is free of the level, and is the mean of −log f at α = 0."""
    xp = mean_loss.__array_namespace__()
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
) -> Lanes:
    """Minimise from each θ, of shape (members, lanes, q).

    Args:
        alpha: One value, or an array that broadcasts to (members, lanes). So is `normaliser`.
        ranked: Per member and row, whether it counts in the score. By default all do.
        weight: Per member, lane and row, weights that replace the rows' own.
    """
    rows = samples.rows
    ranked = xp.ones_like(samples.ordinary) if ranked is None else ranked
    if weight is None and problem.space.model.constant != "exact":  # as its starts were compiled
        weight = xp.broadcast_to(rows.weight[:, None], (*theta.shape[:2], rows.weight.shape[1]))
    tuning = [xp.full(theta.shape[:2], each, float) for each in (alpha, normaliser)]
    each = 1 if problem.newton else _LBFGS_EVALUATIONS if problem.limited else _BFGS_EVALUATIONS
    limits = (iterations * each, float(gain))
    length = rows.weight.shape[1]
    lanes = tiled(
        _descend,
        (objective, problem.newton, problem.limited),
        (problem.fixed, limits),
        (rows, samples.origin, ranked),
        (theta, weight, tuning),
        rows=length,
        width=_width(problem, objective, length),
    )
    spurious = is_spurious(problem, samples, lanes.theta)
    status = xp.where(spurious, Status.SPURIOUS, lanes.status)
    return lanes._replace(status=status, hits=xp.ones(status.shape, int))


def _width(problem: Problem, objective: Objective, length: int) -> int:
    """The lanes in a tile. They share the cost of a call, but wait for the slowest."""
    space = problem.space
    if problem.dear and (objective.integral or space.model.constant == "numerical"):
        return 1
    if problem.limited and space.coef:  # a gradient is mostly the reading of X, which they share
        return 4
    work = length * space.size**2
    return 8 if work < 2**17 else 4 if length < 2**11 and work < 2**23 else 1


def sample_means(
    objective: Objective, rows: Rows, setting: Setting, theta: np.ndarray, order: int
) -> Sums:
    """The means over each member's centred rows, at θ of shape (members, lanes, q)."""
    member, length = (rows, setting[1:]), rows.weight.shape[1]
    width = min(theta.shape[1], 8)
    return tiled(_means, (objective, order), setting.fixed, member, theta, rows=length, width=width)


def _means(static: tuple[Objective, int], fixed: Params, member: Any, theta: Array) -> Sums:
    (objective, order), (rows, tuning) = static, member
    setting = Setting(fixed, *tuning)
    return jax.vmap(lambda theta: evaluate(objective, theta, rows, setting, order).mean())(theta)


def _descend(
    static: tuple[Objective, bool, bool], shared: tuple[Params, Any], member: Any, lanes: Any
) -> Lanes:
    objective, use_newton, limited = static
    fixed, (iterations, gain) = shared
    rows, origin, ranked = member
    theta, weight, (alpha, normaliser) = lanes

    def own(weight: Array | None) -> Rows:
        return rows if weight is None else rows._replace(weight=weight)

    def begin(theta: Array, weight: Array | None, tuning: Any) -> Any:
        if use_newton:
            return newton.init(theta)
        scale = gradient_scale(objective, theta, own(weight), Setting(fixed, *tuning))
        return bfgs.init(theta, scale, limited)

    def advance(state: Any, weight: Array | None, tuning: Any) -> Any:
        return _advanced(objective, own(weight), Setting(fixed, *tuning), gain, state)

    level = jax.vmap(lambda t, weight: top_level(objective, t, fixed, own(weight)))(theta, weight)
    each = weight, (alpha, level, normaliser)
    state = iterated(
        lambda state: jax.vmap(advance)(state, *each), jax.vmap(begin)(theta, *each), iterations
    )

    def end(state: Any, weight: Array | None, tuning: Any) -> Lanes:
        setting = Setting(fixed, *tuning)
        return _judge(objective, _answer(state), own(weight), origin, ranked, setting, state)

    return jax.vmap(end)(state, *each)


def newton_descent(
    objective: Objective, theta: Array, rows: Rows, setting: Setting, iterations: int
) -> tuple[Array, Array]:
    """Where one lane ends, and its status. Traceable."""
    advance = partial(_advanced, objective, rows, setting, 4 * GAIN)
    state = iterated(advance, newton.init(theta), iterations)
    return _answer(state), state.status


def _advanced(objective: Objective, rows: Rows, setting: Setting, gain: Any, state: Any) -> Any:
    """One step, of the solver whose state this is."""
    space, second = objective.space, isinstance(state, newton.State)
    floor = -(1 + setting.alpha) * box_cox(jnp.asarray(gain * space.dimension), setting.alpha)
    new = as_evaluation(evaluate(objective, state.trial, rows, setting, 1 + second))
    return (
        newton.step(state, new, space.unitless, floor) if second else bfgs.step(state, new, floor)
    )


def top_level(objective: Objective, theta: Array, fixed: Params, rows: Rows) -> Array:
    """The highest log density of any row."""
    log_f = log_densities(objective, theta, rows, fixed)
    return jnp.max(log_f, where=(rows.weight > 0) & jnp.isfinite(log_f), initial=-jnp.inf)


def _answer(state: Any) -> Array:
    return jnp.where(state.status == Status.CONVERGED, state.trial, state.point)


def gradient_scale(objective: Objective, theta: Array, rows: Rows, setting: Setting) -> Array:
    """For each coordinate, a change that moves a typical row's log density by about 1."""
    space = objective.space
    rows = rows.take(slice(None, None, max(len(rows.weight) // _SCALE_ROWS, 1)))
    one = jax.grad(lambda t, row: space.log_densities(t, setting.fixed, row.take(None))[0])
    scores = jax.vmap(one, (None, 0))(theta, rows)
    pull = rows.weight * jnp.exp(
        0.5 * (log_densities(objective, theta, rows, setting.fixed) - setting.level)
    )
    pull = jnp.where(jnp.isfinite(scores).all(1) & (pull > 0), pull, 0)[:, None]
    information = jnp.where(pull > 0, pull * scores**2, 0).sum(0) / pull.sum()
    information = jnp.maximum(information, 0.1 * space.unitless)
    return jnp.where(information > 0, jax.lax.rsqrt(information), 1.0)


def _judge(
    objective: Objective,
    theta: Array,
    rows: Rows,
    origin: Origin,
    ranked: Array,
    setting: Setting,
    state: Any,
) -> Lanes:
    space, weight = objective.space, rows.weight
    alpha, level = setting.alpha, setting.level
    loss, raw_log_f = row_losses(objective, theta, rows, setting)
    log_f = jnp.where(jnp.isfinite(raw_log_f) & (weight > 0), raw_log_f, -jnp.inf)
    loss = jnp.where(weight > 0, loss, 0)

    # A spike owes its low objective to the few rows that it passes through.
    counted = weight * ranked
    spared = jnp.minimum(space.size // (2 * space.dimension), counted.sum() // 2)

    def lower(carry: Any) -> Any:
        cut, remaining, _ = carry
        cut = jnp.max(jnp.where((counted > 0) & (log_f < cut), log_f, -jnp.inf))
        tied = jnp.where(log_f == cut, counted, 0).sum()
        return cut, jnp.where(cut > -jnp.inf, remaining - tied, 0), tied

    cut, remaining, tied = jax.lax.while_loop(lambda c: c[1] > 0, lower, (jnp.inf, spared, 1.0))
    left = counted * jnp.where(log_f == cut, -remaining / tied, log_f < cut)
    power = jnp.where(log_f > -jnp.inf, weight * jnp.exp(alpha * (log_f - level)), 0)
    jump = jnp.zeros_like(power)
    if not space.model.discrete:
        # Rounding error in y halts a collapsing scale at what looks like a minimum.
        nudge = 16 * jnp.finfo(float).eps * (jnp.abs(rows.y) + jnp.abs(origin.y))
        nudged = log_densities(objective, theta, rows._replace(y=rows.y + nudge), setting.fixed)
        exact = jnp.equal(*rows.ends) if space.layout.censored else True
        jump = jnp.where((power > 0) & exact, power * jnp.fmin(jnp.abs(nudged - log_f), 1), 0)
    undefined = jnp.where(jnp.isnan(raw_log_f), weight, 0)
    *losses, kept, mass, jump, undefined = sums(
        [left * loss, counted * loss, weight * loss, left, power, jump, undefined]
    )
    means = jnp.stack(losses) / jnp.stack([kept, counted.sum(), weight.sum()])
    value, (score, plain, nats) = means[2], in_nats(means, alpha, setting.base)
    status = jnp.where(jump > 0.2 * mass, Status.UNBOUNDED, state.status)
    mass /= weight.sum()
    integral = value + 1 + (1 + alpha) * (mass - 1) / jnp.maximum(alpha, 1e-6)
    share = jnp.where((alpha > 1e-6) & (setting.normaliser == 0), mass / integral, 1)

    directions = np.random.default_rng(0).standard_normal((len(weight), 4)).T
    squashed = jnp.sqrt(weight) * jnp.tanh((log_f + nats) / 4)
    projected = jnp.stack(sums([direction * squashed for direction in directions]))
    return Lanes(
        theta,
        status,
        space.natural(theta, setting.fixed, origin),
        level,
        value,
        score,
        score - plain,
        share,
        jnp.append(projected / jnp.sqrt(weight.sum()), nats),
        state.trial - state.point,
        undefined > 0,
    )
