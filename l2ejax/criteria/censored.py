"""What a censored row gives to the estimating equation: the model's expectation over its interval.

With P the interval's probability and T = ∫f^(1+α) over it, E[f^α] = T/P and E[f^α·score] is that
times ∇log T/(1+α). So the row acts as an exact one whose log density is log(T/P)/α, and whose score
is ∇log T/(1+α). Only at α = 0 is that score a gradient of the row's loss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.data.rows import Rows, without_ends
from l2ejax.models.base import Params
from l2ejax.models.within import interval, log_within


class Terms(NamedTuple):
    """One value a row. The two derivatives have a leading axis of the rows' coordinates."""

    log_f: Any
    """Its log density or, if it is censored, the one that it acts as."""
    log_integral: Any
    score: Any
    integral_slope: Any


def acting(probability: Array, power: Array, alpha: Any) -> Array:
    """The log density that a censored row acts as, from its `log_within`."""
    value = jnp.where(
        alpha > 0, (power - probability) / jnp.where(alpha > 0, alpha, 1), probability
    )
    return jnp.where(jnp.isfinite(value), value, -jnp.inf)


def acting_log_densities(objective: Any, theta: Any, rows: Rows, setting: Any) -> Array:
    """`acting` at every row's interval, on the objective's scale."""
    space = objective.space
    params = objective.on_scale(setting.fixed | space.constrain(theta))

    def one(known: Params) -> Array:
        own = params | without_ends(known)
        share, power = log_within(space.model, own, *interval(known), setting.alpha)
        return acting(share, power, setting.alpha) if objective.integral else share

    return jax.vmap(one)(rows.known)


def row_terms(
    objective: Any, theta: Array, rows: Rows, setting: Any
) -> tuple[Callable[[Array], Terms], Array | None]:
    """The rows' terms as a function of a shift in their coordinates, and ∂coordinates/∂θ.

    A row's coordinates are its linear predictors, if it has any, and the rest of θ. The second
    result has the axes (coordinate, θ, row), or is None if the coordinates are θ itself.
    """
    space, alpha = objective.space, setting.alpha
    linear = space.model.linear(space.layout)
    if linear and (linear.log_within is None or linear.parameters & set(rows.known)):
        linear = None
    model: Any = linear or space.model
    within = model.log_within if linear else partial(log_within, model)
    chain, others, eta = None, np.arange(space.size), None
    if linear:

        def predictors(theta: Array) -> Array:
            features = jax.vmap(lambda y, row: linear.features(setting.fixed | row, y))(*rows[:2])
            return linear.reduce(setting.fixed | space.constrain(theta))[0] @ features.T

        for name in linear.parameters & space.slots.keys():
            others = np.setdiff1d(others, np.arange(space.size)[space.slots[name].theta])
        basis = jnp.eye(space.size)
        slopes, eta = jax.vmap(partial(along, predictors, theta), out_axes=(1, None))(basis)
        chain = jnp.vstack([slopes, jnp.repeat(basis[others, :, None], len(rows.y), 2)])

    def values(shift: Array) -> tuple[Array, Array, Array]:
        count = len(shift) - len(others)
        params = space.constrain(theta.at[others].add(shift[count:]))
        params = objective.on_scale(setting.fixed | params)

        def one(eta: Array | None, y: Array, known: Params) -> tuple[Array, Array, Array]:
            first = () if eta is None else (eta + shift[:count],)
            own, (low, high) = params | without_ends(known), interval(known)
            exact = model.log_density(*first, own, y) + objective.log_stretch(y)
            share, power = within(*first, own, low, high, alpha)
            parts = acting(share, power, alpha), power / (1 + alpha)
            parts = parts if objective.integral else (share, share)
            log_f, scored = (jnp.where(low < high, each, exact) for each in parts)
            integral = objective.log_integral(partial(model.log_integral, *first), own, alpha)
            return log_f, integral, scored

        return jax.vmap(one, (-1, 0, 0))(eta, rows.y, rows.known)

    def terms(shift: Array) -> Terms:
        slopes, at = jax.vmap(partial(along, values, shift), out_axes=(0, None))(np.eye(len(shift)))
        return Terms(at[0], at[1], slopes[2], slopes[1])

    return terms, chain


def along(function: Callable, point: Array, direction: Array) -> tuple[Any, Any]:
    """The slope and the value. Forward mode takes no NaN from the branch that a row leaves."""
    return jax.jvp(function, (point,), (direction,))[::-1]
