"""The free parameters of a model as one unconstrained vector, θ."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from l2ejax.inputs.rows import ENDS, PREDICTORS, Layout, Rows
from l2ejax.models.base import Model, Parameter, Params
from l2ejax.models.support import wrapped
from l2ejax.models.within import log_likelihood


class Origin(NamedTuple):
    """What the fit subtracts from y and from x. θ describes the centred rows."""

    y: Any
    x: Any

    def centred(self, rows: Rows) -> Rows:
        known = dict(rows.known)
        if PREDICTORS in known:
            known[PREDICTORS] = known[PREDICTORS] - self.x
        known |= {name: known[name] - self.y for name in ENDS if name in known}
        return Rows(rows.y - self.y, known, rows.weight)


class Slot(NamedTuple):
    """Where a free parameter sits in θ, and in the flat vector of natural values."""

    parameter: Parameter
    theta: slice
    theta_shape: tuple[int, ...]
    flat: slice


@dataclass(frozen=True)
class Space:
    """A model, the layout of its rows, and the names that the user fixed. Hashable."""

    model: Model
    layout: Layout
    fixed: frozenset[str] = frozenset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Space, (self.model, self.layout, self.fixed)

    @property
    def uncensored(self) -> "Space":
        """The same, taking each row to equal the value that stands for its interval."""
        return Space(self.model, self.layout._replace(censored=False), self.fixed)

    @cached_property
    def slots(self) -> dict[str, Slot]:
        return _slots(self)

    @cached_property
    def size(self) -> int:
        """q, the length of θ."""
        return max((slot.theta.stop for slot in self.slots.values()), default=0)

    @property
    def intercept(self) -> Slot | None:
        """The first of the model's `coefficients`, if it is free."""
        return self.slots.get(self.model.coefficients[0] or "")

    @property
    def coef(self) -> Slot | None:
        """The second, if it is free and there are columns for it."""
        return self.slots.get(self.model.coefficients[1] or "") if self.layout.columns else None

    @property
    def dimension(self) -> int:
        """d, the number of values in one y."""
        return math.prod(self.layout.event)

    @cached_property
    def unitless(self) -> np.ndarray:
        """Which coordinates of θ are logarithms or logits, and so the same in any units."""
        mask = np.zeros(self.size, bool)
        for slot in self.slots.values():
            mask[slot.theta] = np.isfinite(limits(slot.parameter.constraint)).any()
        return mask

    @cached_property
    def angles(self) -> np.ndarray:
        """Which of the flat natural values are angles."""
        sizes = [slot.flat.stop - slot.flat.start for slot in self.slots.values()]
        return np.repeat([name in self._angles for name in self.slots], sizes)

    @cached_property
    def _angles(self) -> list[str]:
        return [name for name, slot in self.slots.items() if is_angle(slot.parameter.constraint)]

    def _wrapped(self, params: Params) -> Params:
        return params | {name: wrapped(params[name]) for name in self._angles}

    def nearest(self, flat: np.ndarray, to: np.ndarray) -> np.ndarray:
        """Flat natural values, with each angle on the turn that is nearest to its like in `to`."""
        with np.errstate(invalid="ignore"):
            return np.where(self.angles & np.isfinite(to), wrapped(flat, to - np.pi), flat)

    def constrain(self, theta: Any) -> Params:
        """The free parameters, from θ as an array or as a tuple of scalars."""
        params = {
            name: _bijection(slot.parameter.constraint)(
                jnp.asarray(theta[slot.theta]).reshape(slot.theta_shape)
            )
            for name, slot in self.slots.items()
        }
        return self._wrapped(params)

    def unconstrain(self, params: Params) -> Array:
        pieces = [
            _bijection(parameter.constraint).inv(
                jnp.broadcast_to(jnp.asarray(params[name], float), parameter.shape)
            )
            for name, (parameter, *_) in self.slots.items()
        ]
        return jnp.concatenate([piece.ravel() for piece in pieces])

    def natural(self, theta: Array, fixed: Params, origin: Origin) -> Array:
        """The free parameters as the user sees them, flattened."""
        params = self._wrapped(self.model.translate({**fixed, **self.constrain(theta)}, *origin))
        params = params if self.fixed & self.distinguishing else self.model.canonical(params)
        return jnp.concatenate([jnp.ravel(params[name]) for name in self.slots])

    @property
    def distinguishing(self) -> frozenset[str]:
        """Parameters with an axis. Fixing one ties the labels of mixture components down."""
        declared = self.model.declare(self.layout)
        return frozenset(name for name, parameter in declared.items() if parameter.shape)

    def unflatten(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """Split the last axis of natural values into named parameters."""
        return {
            name: flat[..., slot.flat].reshape(flat.shape[:-1] + slot.parameter.shape)[()]
            for name, slot in self.slots.items()
        }

    def log_densities(self, theta: Any, fixed: Params, rows: Rows) -> Array:
        params = {**fixed, **self.constrain(theta)}
        one = lambda y, known: self.model.log_density({**params, **known}, y)  # noqa: E731
        return jax.vmap(one)(rows.y, rows.known)

    def log_likelihoods(self, theta: Any, fixed: Params, rows: Rows) -> Array:
        """`log_densities`, except that a censored row has the log probability of its interval."""
        params = fixed | self.constrain(theta)
        return jax.vmap(lambda y, row: log_likelihood(self.model, params | row, y))(*rows[:2])


def is_angle(constraint: constraints.Constraint) -> bool:
    """Whether a parameter is on the circle. It is fitted on the line, so that it can pass ±π."""
    return getattr(constraint, "base_constraint", constraint) is constraints.circular


def _bijection(constraint: constraints.Constraint) -> Any:
    return biject_to(constraints.real if is_angle(constraint) else constraint)


def limits(constraint: constraints.Constraint) -> tuple[Any, Any]:
    """The range of each entry of a parameter."""
    if is_angle(constraint):
        constraint = constraints.real
    constraint = getattr(constraint, "base_constraint", constraint)
    if constraint is constraints.simplex:
        return 0.0, 1.0
    low = getattr(constraint, "lower_bound", -np.inf)
    low, high = np.broadcast_arrays(low, getattr(constraint, "upper_bound", np.inf))
    return low, high


@lru_cache(maxsize=256)
def _slots(space: Space) -> dict[str, Slot]:
    slots, in_theta, in_flat = {}, 0, 0
    for name, parameter in space.model.declare(space.layout).items():
        if name in space.fixed or parameter.default is not None:
            continue
        shape = tuple(_bijection(parameter.constraint).inverse_shape(parameter.shape))
        theta = slice(in_theta, in_theta := in_theta + math.prod(shape))
        flat = slice(in_flat, in_flat := in_flat + math.prod(parameter.shape))
        slots[name] = Slot(parameter, theta, shape, flat)
    return slots
