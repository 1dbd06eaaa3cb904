"""BFGS with a weak Wolfe line search, as a pure step like Newton's.

With a dense inverse Hessian it serves objectives with kinks, into which it converges though the
gradient never vanishes (Lewis and Overton 2013). With a limited memory it serves those with
too many parameters for a Hessian. It cannot tell a minimum from a dead end, so its answer is
checked afterwards.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from l2ejax.execution.arrays import Arr, either, library
from l2ejax.solvers.newton import Evaluation, fall, nowhere
from l2ejax.solvers.status import Status, first_of

TOLERANCE = 1e-15
"""On the decrease that a step promises, in an evaluation's `unit`."""
_NOTHING = 1e-7
"""The same, once the evaluations are spent."""
_LONGEST_SEARCH, _HALVINGS = 40, 8
_PAIRS = 20

Times = Callable[[Arr], Arr]
"""Multiplies the columns of a matrix by a guess at the inverse Hessian."""


class _Dense(NamedTuple):
    inverse: Arr

    def updated(
        self, s: Arr, y: Arr, new: Evaluation, first: Arr, curved: Arr, _: Times
    ) -> tuple["_Dense", Arr]:
        """After a step s that changed the gradient by y: the memory, and the next direction."""
        xp = library(s)
        inverse = self.inverse / xp.where(first, new.unit, 1)[..., None, None]
        rho = xp.where(~first & curved & (_dot(s, y) > 0), 1 / _dot(s, y), 0.0)[..., None]
        bent = _dot(inverse, y[..., None, :])
        other = 0.5 * (1 + rho * _dot(y, bent)[..., None]) * s - bent
        half = (rho * s)[..., None] * other[..., None, :]
        inverse = inverse + half + half.mT
        return _Dense(inverse), -_dot(inverse, new.gradient[..., None, :])


class _Limited(NamedTuple):
    steps: Arr
    changes: Arr
    """The last few s and y, newest first."""

    def updated(
        self, s: Arr, y: Arr, new: Evaluation, first: Arr, curved: Arr, guess: Times
    ) -> tuple["_Limited", Arr]:
        """The two loops of Nocedal (1980)."""
        xp, ascent = library(s), new.gradient
        steps, changes = (
            xp.concatenate([last[..., None, :], past[..., :-1, :]], -2)
            for last, past in ((s, self.steps), (y, self.changes))
        )
        bends = _dot(steps, changes)
        rho = xp.where(bends != 0, 1 / bends, 0)
        shares = []
        for at in range(_PAIRS):
            shares.append(rho[..., at] * _dot(steps[..., at, :], ascent))
            ascent = ascent - shares[at][..., None] * changes[..., at, :]
        bent, ascent = xp.moveaxis(guess(xp.stack([y, ascent], -1)), -1, 0)
        size = xp.where(_dot(y, bent) > 0, bends[..., 0] / _dot(y, bent), 1)
        size = xp.where(first, xp.minimum(_dot(new.gradient, ascent) ** -0.5, 1), size)
        ascent = ascent * size[..., None]
        for at in reversed(range(_PAIRS)):
            share = shares[at] - rho[..., at] * _dot(changes[..., at, :], ascent)
            ascent = ascent + share[..., None] * steps[..., at, :]
        return _Limited(steps, changes), -ascent


def _unchanged(columns: Arr) -> Arr:
    return columns


def _dot(first: Arr, second: Arr) -> Arr:
    return (first * second).sum(-1)


class BFGSState(NamedTuple):
    trial: Arr
    point: Arr
    at_point: Evaluation
    memory: _Dense | _Limited
    direction: Arr
    length: Arr
    low: Arr
    high: Arr
    tries: Arr
    floor: Arr
    status: Arr


def init(
    theta: Arr,
    guess: Times = _unchanged,
    floor: Arr = -np.inf,
    *,
    limited: bool = False,
    slips: bool = False,
) -> BFGSState:
    """Start at θ. Only a dense memory takes its `guess` here. `floor` is as in `newton`."""
    xp, before = library(theta), nowhere(theta, slips=slips)
    zero, size = 0 * before.unit, theta.shape[-1]
    memory: _Dense | _Limited
    if limited:
        memory = _Limited(*xp.zeros((2, *zero.shape, _PAIRS, size)))
    else:
        memory = _Dense(guess(before.gradient[..., None] + np.eye(size)))
    search = before.gradient, zero + 1, zero, zero + np.inf, zero
    return BFGSState(theta, theta, before, memory, *search, zero + floor, zero)


def concluded(state: BFGSState) -> BFGSState:
    """Out of evaluations. Among many kinks it creeps on long after nothing is left to gain."""
    promised = -_dot(state.direction, state.at_point.gradient) / state.at_point.unit
    done = (state.status == Status.RUNNING.value) & (promised < _NOTHING)
    ended = state._replace(trial=state.point, status=0 * state.status + Status.CONVERGED.value)
    return either(done, ended, state)


def step(
    state: BFGSState, new: Evaluation, guess: Times = _unchanged, tolerance: Arr = TOLERANCE
) -> BFGSState:
    """Consume the value and gradient at `state.trial`. A limited memory takes its `guess` there."""
    xp, old, taken = library(state.trial), state.at_point, state.trial - state.point
    first, floor = xp.isinf(old.value), state.floor
    finite = xp.isfinite(new.value + new.gradient.sum(-1)) & (new.unit > 0)
    slope, fallen = _dot(old.gradient, state.direction), fall(old, new, taken)
    lower = finite & (fallen >= -1e-4 * state.length * slope)
    flatter = _dot(new.gradient, state.direction) > 0.9 * slope
    # Against the edge of the support the slope never flattens: take the last point before it.
    last = (state.tries == _LONGEST_SEARCH) | (new.value < floor)
    accept = finite & (first | (lower & (flatter | last)))

    # On a kink that many rows share, every step may go uphill. Then learn from one, and stay.
    turned = _dot(new.gradient, state.direction) > 0
    blocked = finite & ~accept & turned & (state.low == 0) & (state.tries >= _HALVINGS)
    point, here = either(~blocked, (state.trial, new), (state.point, old))
    memory, direction = state.memory.updated(
        taken, new.gradient - old.gradient, here, first, flatter, guess
    )
    # Against a cliff, steps too short to cross it would creep on for ever.
    crept = ~first & ~flatter & (fallen < 1e-7 * new.unit)
    decrement = xp.where(crept, 0, -_dot(direction, here.gradient) / here.unit)
    length, zero = xp.minimum(1, decrement**-0.5), xp.zeros_like(decrement)
    trial = point + xp.where((decrement > 0)[..., None], length[..., None] * direction, 0)
    status = first_of(
        (new.value < floor, Status.UNBOUNDED), (~(decrement > tolerance), Status.CONVERGED)
    )
    search = direction, length, zero, zero + np.inf, zero
    moved = BFGSState(trial, point, here, memory, *search, floor, status)

    low = xp.where(lower, state.length, state.low)
    high = xp.where(lower, state.high, state.length)
    length = xp.where(xp.isinf(high), 2 * low, 0.5 * (low + high))
    length = xp.where(state.tries + 1 == _LONGEST_SEARCH, low, length)
    spent = (-slope * length < tolerance * old.unit) | (state.tries == _LONGEST_SEARCH)
    searching = state._replace(
        trial=state.point + xp.where(spent, 0, length)[..., None] * state.direction,
        length=length,
        low=low,
        high=high,
        tries=state.tries + 1,
        status=first_of((first, Status.INVALID), (spent, Status.CONVERGED)),
    )
    return either(accept | blocked, moved, searching)
