"""The free parameters of a model as one unconstrained vector, θ."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.kernels import over_groups
from l2ejax.inputs.rows import ENDS, PREDICTORS, Layout, Rows
from l2ejax.models.array_code import translated
from l2ejax.models.base import Model, Parameter, Params
from l2ejax.models.bijections import Bijection, is_angle
from l2ejax.models.layers import curve_of, mixture_of
from l2ejax.models.support import wrapped

_COMPLEX_STEP = 2.0**-70
"""So small that its square is lost in rounding. No difference is taken, so nothing cancels."""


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
    bijection: Bijection


@dataclass(frozen=True)
class Space:
    """A model, the layout of its rows, and the names that the user fixed. Hashable.

    The maps to and from θ are array code, and θ may have any leading axes.
    """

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

    @cached_property
    def intercept(self) -> Slot | None:
        """That of a linear predictor, if it is free. A `Density`'s is known by its name."""
        return None if curve_of(self.model) else self.slots.get("intercept")

    @cached_property
    def coef(self) -> Slot | None:
        """Its coefficients, if they are free and there are columns for them."""
        return self.slots.get("coef") if self.layout.columns and not curve_of(self.model) else None

    @cached_property
    def reads(self) -> dict[str, np.ndarray]:
        """For each predictor's free coefficients, the columns of X that they multiply."""
        every = np.arange(self.layout.columns or 0)
        found = {"coef": every} if self.coef else {}
        for each in self.model.predicted.predictors if len(every) and self.model.predicted else ():
            if each.coef in self.slots and not each.curve:
                found[each.coef] = every if each.columns is None else every[list(each.columns)]
        return found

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
        turns = {name: (params[name].real + np.pi) // (2 * np.pi) for name in self._angles}
        return params | {name: params[name] - 2 * np.pi * turns[name] for name in turns}

    def nearest(self, flat: np.ndarray, to: np.ndarray) -> np.ndarray:
        """Flat natural values, with each angle on the turn that is nearest to its like in `to`."""
        with np.errstate(invalid="ignore"):
            return np.where(self.angles & np.isfinite(to), wrapped(flat, to - np.pi), flat)

    def constrain(self, theta: Arr | tuple[Arr, ...]) -> Params:
        """The free parameters, from θ as an array or as a tuple of scalars."""
        params = {}
        for name, slot in self.slots.items():
            if isinstance(theta, tuple):
                piece = library(theta[slot.theta]).asarray(theta[slot.theta])
            else:
                piece = theta[..., slot.theta]
            params[name] = slot.bijection.forward(
                piece.reshape(piece.shape[:-1] + slot.theta_shape)
            )
        return self._wrapped(params)

    def unconstrain(self, params: Params) -> Arr:
        """θ. The values' leading axes broadcast."""
        xp, pieces = library(params), []
        for name, slot in self.slots.items():
            value, shape = xp.asarray(params[name], float), slot.parameter.shape
            if value.shape[value.ndim - len(shape) :] != shape:
                value = xp.broadcast_to(value, np.broadcast_shapes(value.shape, shape))
            pieces.append(_flattened(slot.bijection.inverse(value), slot.theta_shape))
        return _joined(pieces)

    def natural(self, theta: Arr, fixed: Params, origin: Origin) -> Arr:
        """The free parameters as the user sees them, flattened.

        `fixed` has no leading axes. Those of `origin` are as many as θ's, and broadcast.
        """
        params = self._wrapped(translated(self.model, self._every(theta, fixed), *origin))
        if not self.fixed & self.distinguishing:
            params = relabelled(self.model, params, theta.ndim - 1)
        slots = self.slots.items()
        return _joined([_flattened(params[name], slot.parameter.shape) for name, slot in slots])

    def natural_jacobian(self, theta: Arr, fixed: Params, origin: Origin) -> Arr:
        """The derivatives of `natural`, with the axes (..., flat, q)."""
        axes = theta.ndim - 1
        if library(theta, fixed, origin) is jnp:
            return over_groups(_jacobian, self, (theta, _leading(fixed, axes), origin), axes)
        stepped = theta[..., None, :] + 1j * _COMPLEX_STEP * np.eye(self.size)
        origin = Origin(*(np.expand_dims(shift, axes) for shift in origin))
        return self.natural(stepped, fixed, origin).imag.mT / _COMPLEX_STEP

    def placed(self, theta: Arr, given: Params, fixed: Params, origin: Origin) -> Arr:
        """θ with the free parameters in `given` overwritten. Those are in the data's own units."""
        xp = library(theta, given)
        given = {
            name: xp.broadcast_to(xp.asarray(given[name], float), slot.parameter.shape)
            for name, slot in self.slots.items()
            if name in given
        }
        centred = self._every(theta, fixed)
        natural = translated(self.model, centred, *origin) | _leading(given, theta.ndim - 1)
        moved = translated(self.model, natural, -origin.y, -origin.x)
        found = self.unconstrain(centred | {name: moved[name] for name in given})
        return xp.broadcast_to(found, np.broadcast_shapes(found.shape, theta.shape)).copy()

    def _every(self, theta: Arr, fixed: Params) -> Params:
        return _leading(fixed, theta.ndim - 1) | self.constrain(theta)

    @cached_property
    def distinguishing(self) -> frozenset[str]:
        """Parameters with an axis. Fixing one ties the labels of mixture components down."""
        declared = self.model.declare(self.layout)
        return frozenset(name for name, parameter in declared.items() if parameter.shape)

    def positions(self, names: Iterable[str]) -> np.ndarray:
        """Where these free parameters are in θ."""
        return np.r_[:0, *(self.slots[name].theta for name in names)]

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


def _leading(values: Params, axes: int) -> Params:
    """The values with so many leading axes of length 1."""
    asarray = library(values).asarray
    return {name: asarray(value)[(None,) * axes] for name, value in values.items()}


def _flattened(value: Arr, shape: tuple[int, ...]) -> Arr:
    """With one last axis in place of those of this shape."""
    return value.reshape(*value.shape[: value.ndim - len(shape)], math.prod(shape))


def _joined(pieces: list[Arr]) -> Arr:
    """Concatenate the last axes, and broadcast the others."""
    xp, shapes = library(pieces), {piece.shape[:-1] for piece in pieces}
    if len(shapes) > 1:
        leading = np.broadcast_shapes(*shapes)
        pieces = [xp.broadcast_to(piece, leading + piece.shape[-1:]) for piece in pieces]
    return xp.concatenate(pieces, -1)


def _jacobian(space: Space, values: tuple[Arr, Params, Origin]) -> Arr:
    return jax.jacfwd(space.natural)(*values)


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
        bijection = Bijection(parameter.constraint)
        shape = tuple(bijection.transform.inverse_shape(parameter.shape))
        theta = slice(in_theta, in_theta := in_theta + math.prod(shape))
        flat = slice(in_flat, in_flat := in_flat + math.prod(parameter.shape))
        slots[name] = Slot(parameter, theta, shape, flat, bijection)
    return slots


def relabelled(model: Model, params: Params, axes: int) -> Params:
    """The one labelling to report among those that give the same density. This is array code."""
    mixture = mixture_of(model)
    linked = mixture and mixture.location and mixture.location not in params
    return mixture.canonical(params, axes) if mixture and not linked else params
