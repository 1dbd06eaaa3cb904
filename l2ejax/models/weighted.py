"""Weighted summaries for starts. A row without weight may hold any value, even NaN."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve

_MOST_PRODUCTS = 2**17
"""So many products of columns stay in cache, and give all starts their equations in one step."""


def average(values: Any, weight: Array) -> Array:
    """The weighted mean over the first axis, or 0 if no row has weight."""
    share = weight / jnp.maximum(weight.sum(), 1e-300)
    share = share.reshape(-1, *[1] * (jnp.ndim(values) - 1))
    return jnp.sum(jnp.where(share > 0, share * values, 0.0), axis=0)


def median(values: Array, weight: Array) -> Array:
    """The weighted median, halfway between two values that tie for it."""
    order = jnp.argsort(values)
    below = jnp.cumsum(weight[order])
    half = below[-1] / 2
    middle = order[jnp.stack([jnp.argmax(below >= half), jnp.argmax(below > half)])]
    return jnp.sum(values[middle] / 2)


def positive(value: Array) -> Array:
    """A scale that is positive and whose square is finite, whatever the rows were."""
    return jnp.clip(value, 1e-140, 1e140)


def root_mean_square(values: Array, weight: Array) -> Array:
    return jnp.sqrt(jnp.clip(average(values**2, weight), 1e-280, 1e280))


def precision(deviation: Any, weight: Array) -> Array:
    """`weight`/`deviation`², up to a factor that keeps it in range."""
    least = jnp.min(jnp.where(weight > 0, deviation, jnp.inf))
    return jnp.where(weight > 0, weight * (least / deviation) ** 2, 0.0)


def mean_count(y: Array, weight: Array) -> Array:
    """The mean of the counts. If all are 0 it allows half a count, so as to be positive."""
    weight = weight * (y >= 0)
    mean = average(y, weight)
    return jnp.where(mean > 0, mean, 0.5 / jnp.maximum(jnp.sum(weight > 0), 1))


def least_squares(design: Array, target: Array, weight: Array) -> Array:
    """Weighted least squares. A column that the weighted rows leave empty gets 0."""
    rows, columns = design.shape
    if rows * columns**2 <= _MOST_PRODUCTS:
        gram = jnp.tensordot(
            weight, jnp.clip(design[:, :, None] * design[:, None], -1e300, 1e300), 1
        )
    else:
        gram = (design.T * weight) @ design
    ridge = jnp.diag(1e-14 * jnp.diag(gram) + 1e-290)
    return cho_solve(cho_factor(gram + ridge, lower=True), design.T @ (target.T * weight).T)
