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

from l2ejax.inputs.rows import Rows, without_ends
from l2ejax.models.base import Params
from l2ejax.models.within import interval, log_within


class RowTerms(NamedTuple):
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


class Chain(NamedTuple):
    """The derivatives in θ of the rows' coordinates, which are predictors and then parts of θ."""

    features: Any
    """(rows, m), of which each of the first `predictors` coordinates is a combination."""
    predictors: int
    back: Any
    """From θ to the coefficients of all the predictors, and then to the other coordinates."""

    def vector(self, terms: Array) -> Array:
        """Σ over the rows, in θ, of terms with the axes (coordinate, row)."""
        through, rest = terms[: self.predictors], terms[self.predictors :]
        return jnp.append(through @ self.features, rest.sum(1)) @ self.back

    def matrix(self, terms: Array) -> Array:
        """The same with the axes (coordinate, coordinate, row)."""
        k, x = self.predictors, self.features
        square = jnp.einsum("abn,ni,nj->aibj", terms[:k, :k], x, x).reshape((k * x.shape[1],) * 2)
        right, below = (
            (each @ x).reshape(len(terms) - k, len(square))
            for each in (terms[:k, k:].swapaxes(0, 1), terms[k:, :k])
        )
        whole = jnp.block([[square, right.T], [below, terms[k:, k:].sum(-1)]])
        return self.back.T @ whole @ self.back


def row_terms(
    objective: Any, theta: Array, rows: Rows, setting: Any
) -> tuple[Callable[[Array], RowTerms], Array, Chain]:
    """The rows' terms as a function of a shift in their coordinates, a shift of 0, and `Chain`."""
    space, alpha = objective.space, setting.alpha
    linear = space.model.features(space.layout)
    if linear and (linear.log_within is None or linear.parameters & set(rows.known)):
        linear = None
    model: Any = linear or space.model
    within: Any = model.log_within if linear else partial(log_within, model)
    others, features, eta = np.arange(space.size), jnp.zeros((len(rows.y), 0)), None
    slopes = jnp.zeros((0, 0, space.size))
    if linear:

        def coefficients(theta: Array) -> Array:
            return linear.reduce(setting.fixed | space.constrain(theta))[0]

        for name in linear.parameters & space.slots.keys():
            others = np.setdiff1d(others, np.arange(space.size)[space.slots[name].theta])
        features = jax.vmap(lambda y, row: linear.features(setting.fixed | row, y))(*rows[:2])
        slopes, eta = jax.jacfwd(coefficients)(theta), coefficients(theta) @ features.T
    back = jnp.vstack([*slopes, np.eye(space.size)[others]])
    count, zero = len(slopes), jnp.zeros(len(slopes) + len(others))

    def values(shift: Array) -> tuple[Array, Array, Array]:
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

    def terms(shift: Array) -> RowTerms:
        slopes, at = jax.vmap(partial(along, values, shift), out_axes=(0, None))(
            jnp.eye(len(shift))
        )
        return RowTerms(at[0], at[1], slopes[2], slopes[1])

    return terms, zero, Chain(features, count, back)


def along(function: Callable, point: Array, direction: Array) -> tuple[Any, Any]:
    """The slope and the value. Forward mode takes no NaN from the branch that a row leaves."""
    return jax.jvp(function, (point,), (direction,))[::-1]
