"""What a numpyro constraint says about y, and constraints as hashable values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import biject_to, constraints


class Kind(NamedTuple):
    """The part of a support that no parameter changes."""

    is_discrete: bool
    event_dim: int
    is_circular: bool = False


def as_constraint(support: Any) -> constraints.Constraint:
    """A constraint as it is, and a pair of ends as an interval. None is an infinite end."""
    if isinstance(support, constraints.Constraint):
        return support
    if not isinstance(support, tuple | list) or len(support) != 2:
        raise TypeError("A `support` function must return (low, high) or a numpyro constraint.")
    low, high = support
    return constraints.interval(-np.inf if low is None else low, np.inf if high is None else high)


def ends(support: constraints.Constraint) -> tuple[Any, Any]:
    """The ends of a scalar support, as Python floats unless they are traced."""
    if isinstance(support, type(constraints.boolean)):
        return 0.0, 1.0
    pair = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    low, high = (end if isinstance(end, jax.core.Tracer) else float(end) for end in pair)
    return low, high


def closed(support: constraints.Constraint) -> constraints.Constraint:
    """A scalar support with its finite ends inside it. Any other is returned as it is."""
    if support is constraints.positive:
        return constraints.nonnegative
    if type(support) is constraints.greater_than:
        return constraints.greater_than_eq(support.lower_bound)
    if type(support) is constraints.less_than:
        return constraints.less_than_eq(support.upper_bound)
    if type(support) is constraints.open_interval:
        return constraints.interval(support.lower_bound, support.upper_bound)
    return support


def wrapped(angle: Any, low: Any = -np.pi) -> Any:
    """The same angle in the turn that begins at `low`. One that is there keeps all its digits."""
    return angle - 2 * np.pi * ((angle - low) // (2 * np.pi))


def contains(support: constraints.Constraint, y: Array) -> Array:
    """Whether y is in the support. Every angle is."""
    return jnp.isfinite(y) if support is constraints.circular else jnp.all(support(y))


def interior(support: constraints.Constraint, y: Array) -> Array:
    """A point of the support with the shape of y, at which a log density is safe to evaluate."""
    if support.event_dim:
        onto = biject_to(support)
        return lax.stop_gradient(onto(jnp.zeros(onto.inverse_shape(y.shape))))
    low, high = ends(support)
    has_low, has_high = abs(low) < np.inf, abs(high) < np.inf
    xp = jnp if isinstance(has_low & has_high, Array) else np
    low, high = xp.where(has_low, low, 0.0), xp.where(has_high, high, 0.0)
    end = low + high
    step = (
        xp.where(end == 0, 1.0, abs(end) * 1e-9) * xp.where(has_low, 1, -1) * (has_low | has_high)
    )
    point = xp.where(has_low & has_high, end / 2, end + step)
    return lax.stop_gradient(xp.ceil(point) if support.is_discrete else point)


def frozen(value: Any) -> Any:
    """A hashable stand-in that is equal for equal constraints, arrays, and containers of them."""
    if isinstance(value, constraints.Constraint):
        return type(value), frozen(value.tree_flatten())
    if isinstance(value, dict):
        return tuple((name, frozen(entry)) for name, entry in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(frozen, value))
    if isinstance(value, np.ndarray | Array):
        return frozen(value.tolist())
    try:
        hash(value)
    except TypeError:  # a callable object that holds arrays
        return id(value)
    return value
