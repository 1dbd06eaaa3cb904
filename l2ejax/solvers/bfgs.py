"""BFGS with a weak Wolfe line search, as a pure step like Newton's.

With a dense inverse Hessian it serves objectives with kinks, into which it converges though the
gradient never vanishes (Lewis and Overton 2013). With optax's limited memory it serves those with
too many parameters for a Hessian. It cannot tell a minimum from a dead end, so its answer is
checked afterwards.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.solvers.newton import Evaluation, fall
from l2ejax.solvers.status import Status

_LONGEST_SEARCH = 40
_PAIRS = 20


class _Dense(NamedTuple):
    inverse: Any

    def updated(self, state: "BFGSState", new: Evaluation, curved: Array) -> tuple["_Dense", Array]:
        """The memory after a step, and the next direction. `curved` is false for a useless step."""
        s, y = state.trial - state.point, new.gradient - state.at_point.gradient
        first = jnp.isinf(state.at_point.value)
        inverse = jnp.where(first, self.inverse / new.unit, self.inverse)
        rho = jnp.where(~first & curved & (s @ y > 0), 1 / (s @ y), 0.0)
        bent = inverse @ y
        half = jnp.outer(rho * s, 0.5 * (1 + rho * (y @ bent)) * s - bent)
        inverse = inverse + half + half.T
        return _Dense(inverse), -inverse @ new.gradient


class _Limited(NamedTuple):
    scale: Any
    pairs: Any

    def updated(
        self, state: "BFGSState", new: Evaluation, curved: Array
    ) -> tuple["_Limited", Array]:
        gradient, point = new.gradient * self.scale, state.trial / self.scale
        ascent, pairs = _lbfgs().update(gradient, self.pairs, point)
        return _Limited(self.scale, pairs), -ascent * self.scale


def _lbfgs() -> Any:
    import optax

    return optax.scale_by_lbfgs(_PAIRS)


class BFGSState(NamedTuple):
    trial: Any
    point: Any
    at_point: Evaluation
    memory: _Dense | _Limited
    direction: Any
    length: Any
    low: Any
    high: Any
    tries: Any
    status: Any


def init(theta: Array, scale: Array, limited: bool = False) -> BFGSState:
    """Start at θ. A change of `scale` in a coordinate is large."""
    zero = jnp.zeros(())
    nowhere = Evaluation(
        zero + jnp.inf, zero + 1, jnp.zeros_like(theta), None, jnp.zeros(len(theta) + 1)
    )
    memory = _Limited(scale, _lbfgs().init(theta)) if limited else _Dense(jnp.diag(scale**2))
    return BFGSState(
        theta, theta, nowhere, memory, 0 * theta, zero + 1, zero, zero + jnp.inf, zero, zero
    )


def step(state: BFGSState, new: Evaluation, floor: Array) -> BFGSState:
    """Consume the value and gradient at `state.trial`. A state that has ended stays as it is."""
    old = state.at_point
    first = jnp.isinf(old.value)
    finite = jnp.isfinite(new.value + new.gradient.sum()) & (new.unit > 0)
    slope = old.gradient @ state.direction
    fallen = fall(old, new, state.trial - state.point)
    lower = finite & (fallen >= -1e-4 * state.length * slope)
    flatter = new.gradient @ state.direction > 0.9 * slope
    # Against the edge of the support the slope never flattens: take the last point before it.
    last = (state.tries == _LONGEST_SEARCH) | (new.value < floor)
    accept = finite & (first | (lower & (flatter | last)))

    memory, direction = state.memory.updated(state, new, flatter)
    # Against a cliff, steps too short to cross it would creep on for ever.
    crept = ~first & ~flatter & (fallen < 1e-7 * new.unit)
    decrement = jnp.where(crept, 0, -(direction @ new.gradient) / new.unit)
    length = jnp.minimum(1, jax.lax.rsqrt(decrement))
    status = jnp.where(decrement > 1e-15, Status.RUNNING, Status.CONVERGED)
    moved = BFGSState(
        state.trial + jnp.where(decrement > 0, length * direction, 0),
        state.trial,
        new,
        memory,
        direction,
        length,
        jnp.zeros(()),
        jnp.full((), jnp.inf),
        jnp.zeros(()),
        jnp.where(new.value < floor, Status.UNBOUNDED, status).astype(length.dtype),
    )

    low = jnp.where(lower, state.length, state.low)
    high = jnp.where(lower, state.high, state.length)
    length = jnp.where(jnp.isinf(high), 2 * low, 0.5 * (low + high))
    length = jnp.where(state.tries + 1 == _LONGEST_SEARCH, low, length)
    spent = (-slope * length < 1e-15 * old.unit) | (state.tries == _LONGEST_SEARCH)
    status = jnp.where(first, Status.INVALID, jnp.where(spent, Status.CONVERGED, Status.RUNNING))
    searching = state._replace(
        trial=state.point + jnp.where(spent, 0, length) * state.direction,
        length=length,
        low=low,
        high=high,
        tries=state.tries + 1,
        status=status.astype(length.dtype),
    )
    running = state.status == Status.RUNNING
    return jax.tree.map(
        lambda a, b, c: jnp.where(running, jnp.where(accept, a, b), c), moved, searching, state
    )
