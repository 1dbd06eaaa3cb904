"""Trust-region Newton as a pure step: it takes one evaluation and names the next point to try.

The region is a ball after each coordinate is scaled by its curvature, so the units of a parameter
do not matter. The subproblem is solved in the Hessian's eigenbasis, which also leaves saddle points
along the direction of negative curvature.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.solvers.eigen import eigh
from l2ejax.solvers.status import Status

TOLERANCE = 1e-11
"""On the squared Newton decrement. The last step is still taken, and leaves about this error."""

_NOISE = 1e-10  # changes in the value below this may be rounding or quadrature error
_SINGULAR = 1e-13
_LARGEST_RADIUS = 1e6
_LONGEST_UNITLESS_STEP = 6.0
_UNITLESS_METRIC = 0.3  # keeps steps in a logarithm modest where the objective is flat


class Evaluation(NamedTuple):
    value: Any
    unit: Any
    """A change of this size in the value is large."""
    gradient: Any
    hessian: Any
    slip: Any = None
    """A part of the value, and then of the gradient, of which one is not the other's derivative."""


def fall(old: Evaluation, new: Evaluation, step: Array) -> Array:
    """How far the value fell over a step. The part that slips is integrated along the step."""
    drift = old.slip[0] - new.slip[0] + (old.slip[1:] + new.slip[1:]) @ step / 2
    return old.value - new.value - drift


class State(NamedTuple):
    trial: Any
    """Where to evaluate next. Once converged, the answer."""
    point: Any
    at_point: Evaluation
    metric: Any
    radius: Any
    predicted: Any
    decrement: Any
    log_det: Any
    fading: Any
    """For how many steps in a row the curvature has shrunk near a stationary value."""
    status: Any


def init(theta: Any) -> State:
    """The state before the first evaluation, in the array library of θ."""
    xp = theta.__array_namespace__()
    zero, flat = xp.zeros(()), xp.zeros(len(theta))
    nowhere = Evaluation(
        zero + xp.inf, zero + 1, flat, xp.eye(len(theta)), xp.zeros(len(theta) + 1)
    )
    return State(theta, theta, nowhere, flat, zero + 1, zero, zero, zero + xp.nan, zero, zero)


def step(state: State, new: Evaluation, unitless: Any, floor: Array) -> State:
    """Consume the evaluation at `state.trial`. A state that has ended stays as it is.

    Args:
        unitless: Which coordinates are logarithms or logits.
        floor: A value below which the objective counts as unbounded.
    """
    old = state.at_point
    first = jnp.isinf(old.value)
    finite = jnp.isfinite(new.value + new.gradient.sum() + new.hessian.sum()) & (new.unit > 0)
    ratio = fall(old, new, state.trial - state.point) / old.unit + _NOISE
    ratio /= state.predicted + _NOISE
    accept = finite & (first | (ratio > 0.05))
    length = jnp.linalg.norm((state.trial - state.point) * state.metric)
    radius = jnp.where(ratio > 0.7, jnp.maximum(state.radius, 2 * length), state.radius)
    radius = jnp.where(accept & (ratio > 0.25), radius, 0.3 * length)
    radius = jnp.where(first, state.radius, jnp.minimum(radius, _LARGEST_RADIUS))

    point, here = _select(accept, (state.trial, new), (state.point, old))
    gradient, hessian = here.gradient / here.unit, here.hessian / here.unit
    metric = jnp.maximum(jnp.sqrt(jnp.abs(jnp.diagonal(hessian))), jnp.abs(gradient))
    metric = jnp.maximum(metric, jnp.maximum(0.5 * state.metric, _UNITLESS_METRIC * unitless))
    metric = jnp.where(accept, metric, state.metric)
    scale = 1 / jnp.where(metric > 0, metric, 1.0)

    curvature, basis = eigh(hessian * scale * scale[:, None])
    slope = (basis * (gradient * scale)[:, None]).sum(0)
    move = _constrained_move(slope, curvature, radius)
    change = scale * (basis * move).sum(1)
    # A valley between collinear coefficients may be long, but a logarithm must not leap.
    shrink = jnp.maximum(jnp.max(jnp.abs(change) * unitless) / _LONGEST_UNITLESS_STEP, 1)
    move, trial = move / shrink, point + change / shrink

    convex = curvature.min() > _SINGULAR
    decrement = jnp.sum(slope**2 / curvature)
    # A location near 1e12 cannot be resolved finely, and need not be.
    grain = jnp.sum((jnp.finfo(point.dtype).eps * point * metric) ** 2)
    log_det = jnp.sum(jnp.log(curvature) - 2 * jnp.log(scale))
    change = log_det - state.log_det
    fading = (decrement < 1e-6) & convex & (change < -0.3)
    fading = jnp.where(accept, fading * (state.fading + 1), state.fading)
    steady = convex & (jnp.abs(change) < 0.1)

    status = jnp.where(radius < 1e-9, Status.STALLED, Status.RUNNING)
    status = jnp.where(fading >= 3, Status.DRIFTED, status)
    stationary = decrement < TOLERANCE + jnp.minimum(grain, 1e-6)
    status = jnp.where(steady & stationary, Status.CONVERGED, status)
    status = jnp.where(here.value < floor, Status.UNBOUNDED, status)
    status = jnp.where(first & ~finite, Status.INVALID, status).astype(point.dtype)

    predicted = -jnp.sum(move * (slope + 0.5 * curvature * move))
    after = State(trial, point, here, metric, radius, predicted, decrement, log_det, fading, status)
    return _select(state.status == Status.RUNNING, after, state)


def _select(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.lax.select(condition, a, b), chosen, other)


def _constrained_move(slope: Array, curvature: Array, radius: Array) -> Array:
    """Minimise slope·s + ½ Σ curvature·s² over ‖s‖ ≤ radius, by solving for the multiplier."""
    slope = jnp.where((curvature < 0) & (jnp.abs(slope) < 1e-8), 1e-8, slope)
    multiplier = jnp.maximum(jnp.max(jnp.abs(slope) / radius - curvature), 0)
    for _ in range(3):
        shifted = jnp.maximum(curvature + multiplier, 1e-100)
        move = -slope / shifted
        squared = jnp.sum(move**2)
        excess = jnp.maximum(jnp.sqrt(squared) / radius - 1, 0)
        multiplier += excess * squared / (jnp.sum(move**2 / shifted) + 1e-300)
    return move / (1 + excess)
