"""Trust-region Newton as a pure step: it takes one evaluation and names the next point to try.

The region is a ball after each coordinate is scaled by its curvature, so the units of a parameter
do not matter. The subproblem is solved in the Hessian's eigenbasis, which also leaves saddle points
along the direction of negative curvature.
"""

from typing import Any, NamedTuple

import numpy as np

from l2ejax.execution.arrays import Arr, either, library
from l2ejax.solvers.eigen import eigh
from l2ejax.solvers.status import Status, first_of

TOLERANCE = 1e-11
"""On the squared Newton decrement. The last step is still taken, and leaves about this error."""

_REMEMBERED = 0.5  # of the metric, from one step to the next
_NOISE = 1e-10  # changes in the value below this may be rounding or quadrature error
_SINGULAR = 1e-13
_EPSILON = np.finfo(float).eps
_LARGEST_RADIUS = 1e6
_LONGEST_UNITLESS_STEP = 6.0
_UNITLESS_METRIC = 0.3  # keeps steps in a logarithm modest where the objective is flat


class Evaluation(NamedTuple):
    """Like a solver's state, it may have any leading axes, and be in either array library."""

    value: Any
    unit: Any
    """A change of this size in the value is large."""
    gradient: Any
    hessian: Any
    slip: Any = None
    """A part of the value, and then of the gradient, of which one is not the other's derivative."""


def fall(old: Evaluation, new: Evaluation, step: Arr) -> Arr:
    """How far the value fell over a step. The part that slips is integrated along the step."""
    if new.slip is None:
        return old.value - new.value
    along = ((old.slip[..., 1:] + new.slip[..., 1:]) * step).sum(-1) / 2
    return old.value - new.value - (old.slip[..., 0] - new.slip[..., 0] + along)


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
    floor: Any
    """A value below which the objective counts as unbounded."""
    status: Any


def nowhere(theta: Arr, *, slips: bool) -> Evaluation:
    """What a solver holds before its first evaluation."""
    xp = library(theta)
    zero = xp.zeros(theta.shape[:-1])
    slip = xp.zeros((*zero.shape, theta.shape[-1] + 1)) if slips else None
    return Evaluation(zero + np.inf, zero + 1, xp.zeros_like(theta), None, slip)


def init(theta: Arr, floor: Arr, *, slips: bool = False) -> State:
    """The state before the first evaluation."""
    before = nowhere(theta, slips=slips)
    zero, flat = 0 * before.unit, before.gradient
    before = before._replace(hessian=flat[..., None] + np.eye(theta.shape[-1]))
    return State(
        theta, theta, before, flat, zero + 1, zero, zero, zero + np.nan, zero, zero + floor, zero
    )


def step(state: State, new: Evaluation, unitless: np.ndarray) -> State:
    """Consume the evaluation at `state.trial`.

    Args:
        unitless: Which coordinates are logarithms or logits.
    """
    xp, old, taken = library(state.trial), state.at_point, state.trial - state.point
    first = xp.isinf(old.value)
    finite = xp.isfinite(new.value + new.gradient.sum(-1) + new.hessian.sum((-2, -1)))
    finite &= new.unit > 0
    ratio = (fall(old, new, taken) / old.unit + _NOISE) / (state.predicted + _NOISE)
    accept = finite & (first | (ratio > 0.05))

    length = xp.sqrt(((taken * state.metric) ** 2).sum(-1))
    radius = xp.where(ratio > 0.7, xp.maximum(state.radius, 2 * length), state.radius)
    radius = xp.where(accept & (ratio > 0.25), radius, 0.3 * length)
    radius = xp.where(first, state.radius, xp.minimum(radius, _LARGEST_RADIUS))

    point, here = either(accept, (state.trial, new), (state.point, old))
    gradient = here.gradient / here.unit[..., None]
    hessian = here.hessian / here.unit[..., None, None]
    metric = xp.maximum(xp.sqrt(abs(hessian.diagonal(0, -2, -1))), abs(gradient))
    metric = xp.maximum(metric, xp.maximum(_REMEMBERED * state.metric, _UNITLESS_METRIC * unitless))
    metric = either(accept, metric, state.metric)
    scale = 1 / xp.where(metric > 0, metric, 1.0)

    curvature, basis = eigh(hessian * scale[..., None] * scale[..., None, :])
    slope = (basis * (gradient * scale)[..., None]).sum(-2)
    move = _constrained_move(slope, curvature, radius[..., None])
    change = scale * (basis * move[..., None, :]).sum(-1)
    # A valley between collinear coefficients may be long, but a logarithm must not leap.
    shrink = xp.maximum((abs(change) * unitless).max(-1, keepdims=True) / _LONGEST_UNITLESS_STEP, 1)
    move, trial = move / shrink, point + change / shrink

    convex = curvature.min(-1) > _SINGULAR
    decrement = (slope**2 / curvature).sum(-1)
    # A location near 1e12 cannot be resolved finely, and need not be.
    grain = ((_EPSILON * point * metric) ** 2).sum(-1)
    log_det = (xp.log(curvature) - 2 * xp.log(scale)).sum(-1)
    change = log_det - state.log_det
    fading = (decrement < 1e-6) & convex & (change < -0.3)
    fading = xp.where(accept, fading * (state.fading + 1), state.fading)
    # The curvature also fades on the way to a minimum that lies close to a limit.
    before, after = ((abs(each) * unitless).max(-1) for each in (taken, trial - point))
    slowing = (before > 0.1) & (after < 0.8 * before)
    steady = convex & (abs(change) < 0.1)

    stationary = decrement < TOLERANCE + xp.minimum(grain, 1e-6)
    status = first_of(
        (first & ~finite, Status.INVALID),
        (here.value < state.floor, Status.UNBOUNDED),
        (steady & stationary, Status.CONVERGED),
        ((fading >= 3) & ~slowing, Status.DRIFTED),
        (radius < 1e-9, Status.STALLED),
    )
    predicted = -(move * (slope + 0.5 * curvature * move)).sum(-1)
    return State(
        trial,
        point,
        here,
        metric,
        radius,
        predicted,
        decrement,
        log_det,
        fading,
        state.floor,
        status,
    )


def _constrained_move(slope: Arr, curvature: Arr, radius: Arr) -> Arr:
    """Minimise slope·s + ½ Σ curvature·s² over ‖s‖ ≤ radius, by solving for the multiplier."""
    xp = library(slope)
    slope = xp.where((curvature < 0) & (abs(slope) < 1e-8), 1e-8, slope)
    multiplier = xp.maximum((abs(slope) / radius - curvature).max(-1, keepdims=True), 0)
    for _ in range(3):
        shifted = xp.maximum(curvature + multiplier, 1e-100)
        move = -slope / shifted
        squared = (move**2).sum(-1, keepdims=True)
        excess = xp.maximum(xp.sqrt(squared) / radius - 1, 0)
        if xp is np and not excess.any():
            break
        multiplier += excess * squared / ((move**2 / shifted).sum(-1, keepdims=True) + 1e-300)
    return move / (1 + excess)
