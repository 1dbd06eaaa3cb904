"""Starts for a mixture: clusters around rows drawn as in k-means++, then steps of EM."""

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models import weighted
from l2ejax.models.base import Model, Params
from l2ejax.models.composite.components import split
from l2ejax.models.composite.mixture_integral import log_terms

_STEPS = 3
_COMPONENTS_A_TRIAL = 3
"""Many clusters are rarely all hit by luck, so each seed is the best of several draws."""
_FAR = 100.0
"""Times the median squared distance from a seed."""


def clustered(family: Model, count: int, y: Array, weight: Array, known: Params) -> Params | None:
    """A fit from `count` clusters of the weighted rows. Different rows give different draws."""
    points = jnp.column_stack([y, known[PREDICTORS]] if PREDICTORS in known else [y])
    points = jnp.where(weight[:, None] > 0, points - weighted.average(points, weight), 0.0)
    points /= weighted.positive(weighted.average(jnp.abs(points), weight))
    trials = max(count // _COMPONENTS_A_TRIAL, 1)
    key = jnp.sqrt(jnp.arange(2.0, len(y) + 2)) @ (weight > 0)
    draws = (key * jnp.sqrt(jnp.arange(count * trials) + 1.5) % 1).reshape(count, trials)

    def seed(nearest: Array, draws: Array) -> tuple[Array, Array]:
        chance = jnp.cumsum(weight * (nearest + 1e-30))
        tried = points[jnp.argmax(chance > draws[:, None] * chance[-1], 1)]
        distances = jnp.sum((points - tried[:, None]) ** 2, axis=-1)
        distance = distances[jnp.argmin(jnp.minimum(nearest, distances) @ weight)]
        return jnp.minimum(nearest, distance), distance

    # The cap on the distance keeps a wild row from being a sure choice.
    cap = 4.0 * points.shape[1] / trials**2
    nearest, distances = jax.lax.scan(seed, jnp.full(len(y), cap), draws)
    if trials > 1:  # among many clusters, the one that took the wild rows would be lost
        weight = weight * (distances.min(0) <= _FAR * weighted.median(nearest, weight) + 1e-4 * cap)
    shares = (distances == distances.min(0)).T
    params = _maximised(family, None, shares / shares.sum(1, keepdims=True), y, weight, known)
    if params is None:
        return None
    return jax.lax.fori_loop(0, _STEPS, lambda _, p: em_step(family, p, y, weight, known), params)


def em_step(family: Model, params: Params, y: Array, weight: Array, known: Params) -> Params | None:
    """Share each row among the components by its density under them, and refit each."""
    shares = jax.vmap(lambda y, row: shares_of(family, {**params, **row}, y))(y, known)
    return _maximised(family, params, shares, y, weight, known)


def shares_of(family: Model, params: Params, y: Array) -> Array:
    terms = log_terms(family.log_density, params, y)
    return jax.nn.softmax(jnp.where(terms > -1e300, terms, -1e300))


def _maximised(
    family: Model, params: Params | None, shares: Array, y: Array, weight: Array, known: Params
) -> Params | None:
    stacked, shared = split(known, row_axes=1)
    # A trace of every row keeps a component from closing in on a few, where `_pooled` cannot.
    trace = (1e-30 if family.spread or family.discrete else 0.02) / weight.sum()
    weights = weight[:, None] * (shares + trace)

    def refit(last: Params | None, weight: Array, own: Params) -> Params | None:
        data = y, weight, {**shared, **own}
        found = family.start(*data) if last is None else family.refit(last, *data)
        return found and {name: value for name, value in found.items() if name not in known}

    found = jax.vmap(refit, (0, 1, 1))(params and split(params)[0], weights, stacked)
    if found is None:
        return None
    sizes = weights.sum(0)
    if family.spread in found:
        found[family.spread] = _pooled(found[family.spread], sizes)
    found |= {name: found[name].mean() for name in family.shared & found.keys()}
    return {**found, "weights": (sizes + 0.5) / jnp.sum(sizes + 0.5)}


def _pooled(spreads: Array, sizes: Array) -> Array:
    """Give each component one more row, with the pooled variance, so that none is a spike."""
    variances = spreads**2 if spreads.ndim == 1 else spreads
    counts = sizes.reshape(-1, *[1] * (spreads.ndim - 1))
    blended = (counts * variances + weighted.average(variances, sizes)) / (counts + 1)
    return jnp.sqrt(blended) if spreads.ndim == 1 else blended
