"""Faster routes to a mixture's ∫f^(1+α), for the families that offer what each needs."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from l2ejax.models.base import Params
from l2ejax.models.composite.components import each

_PANEL_NODES = 8


@runtime_checkable
class Overlapping(Protocol):
    def log_overlap(self, first: Params, second: Params) -> Array:
        """log ∫f₁f₂."""


@runtime_checkable
class Panelled(Protocol):
    def breakpoints(self, params: Params) -> Array:
        """Values of y that enclose all the mass, between which the density is a low polynomial."""


@runtime_checkable
class Tiltable(Protocol):
    def tilted_points(self, params: Params, alpha: Any, count: int) -> tuple[Array, Array]:
        """Quasi-random points and log weights for expectations under f^(1+α), normalised."""

    def log_density(self, params: Params, y: Array) -> Array: ...

    def log_integral(self, params: Params, alpha: Array) -> Array: ...


def log_square_integral(family: Overlapping, params: Params) -> Array:
    """log ∫f² = log Σⱼₖ wⱼwₖ∫fⱼfₖ."""
    overlaps = each(lambda a: each(lambda b: family.log_overlap(a, b), params), params)
    log_weights = jnp.log(params["weights"])
    return logsumexp(overlaps + log_weights[:, None] + log_weights)


def panel_nodes(family: Panelled, params: Params, resolution: int) -> tuple[Array, Array]:
    """Gauss–Legendre nodes between the breakpoints of all the components together."""
    edges = jnp.sort(jax.lax.stop_gradient(each(family.breakpoints, params)).ravel())
    points, log_weights = _unit_rule(resolution)
    widths = jnp.diff(edges)[:, None]
    return (edges[:-1, None] + widths * points).ravel(), (jnp.log(widths) + log_weights).ravel()


@cache
def _unit_rule(resolution: int) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.polynomial.legendre.leggauss(_PANEL_NODES << resolution)
    return (points + 1) / 2, np.log(weights / 2)


def log_terms(log_density: Callable[[Params, Array], Array], params: Params, y: Array) -> Array:
    """log wₖfₖ(y) for each component k."""
    return each(lambda own: jnp.log(own["weights"]) + log_density(own, y), params)


def log_tilted_integral(family: Tiltable, params: Params, alpha: Array, count: int) -> Array:
    """Write f^s as Σₖ (wₖfₖ)^s·r, with s = 1 + α and r = f^s/Σⱼ(wⱼfⱼ)^s; average r for each k.

    r lies between 1 and K^α, and is 1 wherever one component dominates, so few points suffice in
    any dimension.
    """
    power = 1 + alpha

    def log_ratio(y: Array) -> Array:
        terms = log_terms(family.log_density, params, y)
        terms -= jax.lax.stop_gradient(terms.max())
        return power * jnp.log(jnp.exp(terms).sum()) - jnp.log(jnp.exp(power * terms).sum())

    def component(own: Params) -> Array:
        y, log_weight = family.tilted_points(own, alpha, count)
        average = jnp.exp(log_weight + jax.vmap(log_ratio)(y)).sum()
        return power * jnp.log(own["weights"]) + family.log_integral(own, alpha) + jnp.log(average)

    return logsumexp(each(component, params))
