"""What a censored row gives to the estimating equation: the model's expectation over its interval.

With P the interval's probability and T = ∫f^(1+α) over it, E[f^α] = T/P and E[f^α·score] is that
times ∇log T/(1+α). So the row acts as an exact one whose log density is log(T/P)/α, and whose score
is ∇log T/(1+α). Only at α = 0 is that score a gradient of the row's loss.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.data.rows import Rows, without_ends
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.models.within import interval, log_within


class Terms(NamedTuple):
    """One row's, or with a leading axis every row's. Derivatives are in the row's coordinates."""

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
    objective: Any, theta: Array, rows: Rows, setting: Any, order: int
) -> tuple[Terms, Terms | None, Array | None]:
    """The rows' terms; at order 2 their derivatives; and those of the rows' coordinates in θ.

    A row's coordinates are its linear predictors and the rest of θ. Without those they are θ
    itself, and the last result is None.
    """
    space, alpha = objective.space, setting.alpha
    linear = space.model.linear(space.layout)
    if linear and (linear.log_within is None or linear.parameters & set(rows.known)):
        linear = None
    others = _other_coordinates(space, linear.parameters if linear else frozenset())

    def predictors(theta: Array, y: Array, known: Params) -> Array:
        if linear is None:
            return jnp.zeros(0)
        coefficients = linear.reduce(setting.fixed | space.constrain(theta))[0]
        return coefficients @ linear.features(setting.fixed | known, y)

    def one(y: Array, known: Params) -> tuple[Terms, Terms | None]:
        eta, (low, high) = predictors(theta, y, known), interval(known)
        model: Any = linear or space.model

        def at(shift: Array) -> tuple[Any, ...]:
            params = space.constrain(theta.at[others].add(shift[len(eta) :]))
            params = objective.on_scale(setting.fixed | params | without_ends(known))
            return (eta + shift[: len(eta)], params) if linear else (params,)

        def log_f(shift: Array) -> tuple[Array, Array]:
            # Each kind of row is kept from the other formula, whose derivatives may be NaN.
            held, censored = jax.lax.stop_gradient(shift), low < high
            exact = model.log_density(*at(jnp.where(censored, held, shift)), y)
            exact += objective.log_stretch(y)
            within = linear.log_within if linear else partial(log_within, model)
            ends = jnp.where(censored, low, -jnp.inf), jnp.where(censored, high, jnp.inf)
            share, power = within(*at(jnp.where(censored, shift, held)), *ends, alpha)
            scored, value = power / (1 + alpha), acting(share, power, alpha)
            if not objective.integral:
                scored = value = share
            return jnp.where(censored, scored, exact), jnp.where(censored, value, exact)

        def log_integral(shift: Array) -> Array:
            *first, params = at(shift)
            return objective.log_integral(partial(model.log_integral, *first), params, alpha)

        def terms(shift: Array) -> tuple[Terms, Terms]:
            score, value = jax.grad(log_f, has_aux=True)(shift)
            integral, slope = jax.value_and_grad(log_integral)(shift)
            return (Terms(value, integral, score, slope),) * 2

        zero = jnp.zeros(len(eta) + len(others))
        if order == 1:
            return terms(zero)[0], None
        return jax.jacfwd(terms, has_aux=True)(zero)[::-1]

    def chain(y: Array, known: Params) -> Array:
        return jnp.vstack([jax.jacfwd(predictors)(theta, y, known), np.eye(space.size)[others]])

    return *jax.vmap(one)(rows.y, rows.known), linear and jax.vmap(chain)(rows.y, rows.known)


def _other_coordinates(space: Space, linear: frozenset[str]) -> np.ndarray:
    index = np.arange(space.size)
    return np.hstack(
        [index[:0], *(index[s.theta] for k, s in space.slots.items() if k not in linear)]
    )
