"""The likelihood of a model whose tails are tapered off, which is consistent in any family.

With u = log(peak/f), a row has weight w = 1 up to a cut in u, and 0 from 3 nats past it. The
estimate solves Σ wᵢ(sᵢ − aᵢ) = 0, where s is the score and a = E[ws]/E[w] under the model. The
terms have mean 0 at the true θ wherever the cut is, and their mean slope is E[w(s − a)(s − a)ᵀ].
"""

import math
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.fusing import xp
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Model, Params
from l2ejax.models.space import Origin, Space
from l2ejax.sources.pages import fitting

TAPER = 3.0
_RETURNED = 3
"""Times what a row's leverage takes from K. Once makes K unbiased, and twice is a jackknife.
Intervals need a third in small samples, where K itself is noisy."""
_BLOCK_NUMBERS = 2**18
_RADII = np.polynomial.legendre.leggauss(96)


class TaperedSums(NamedTuple):
    """Sums over rows."""

    weight: Any
    score: Any
    """Σ ws."""
    centre: Any
    """Σ wa."""
    information: Any
    """J, the expected slope."""
    meat: Any
    """K = Σ w²(s − a)(s − a)ᵀ."""
    absorbed: Any
    """What K lacks because each row pulls the fit towards itself: Σ min(3·leverageᵢ, 1)·Jᵢ."""
    moments: Any
    """The weighted sums of E[u], E[u²] and E[u³] under the model."""


def taper(fall: Any, cut: Any) -> Any:
    x = ((cut + TAPER - fall) / TAPER).clip(0, 1)
    return x**3 * (10 + x * (6 * x - 15))


def fall(model: Model, params: Params, y: Array) -> Array:
    """u, which is ∞ where the density is 0 or cannot be computed."""
    below = model.log_peak(params) - model.log_density(params, y)
    return jnp.where(jnp.isfinite(below), below, jnp.inf)


def falls(space: Space, rows: Rows, theta: Array, fixed: Params) -> Array:
    params = fixed | space.constrain(theta)
    return jax.vmap(lambda y, known: fall(space.model, params | known, y))(rows.y, rows.known)


def block_weights(
    space: Space, block: Rows, theta: Array, fixed: Params, origin: Origin, cut: Array
) -> Array:
    return taper(falls(space, origin.centred(block), theta, fixed), cut)


class _PerRow(NamedTuple):
    """The last four have a single row where all rows share one distribution."""

    taper: Array
    score: Array
    centre: Array
    spread: Array
    """s − a at each of the model's nodes."""
    mass: Array
    moments: Array


def _per_row(space: Space, rows: Rows, theta: Array, fixed: Params, cut: Array) -> _PerRow:
    model, params = space.model, fixed | space.constrain(theta)

    def score(y: Array, known: Params) -> Array:
        return jax.grad(lambda t: model.log_density(fixed | space.constrain(t) | known, y))(theta)

    def expected(known: Params) -> tuple[Array, Array, Array, Array]:
        rule = _normal_nodes if model.normal else _nodes
        y, mass, moments = rule(space, params | known, cut)
        scores = jax.vmap(score, (0, None))(y, known)
        usable = jnp.isfinite(scores).all(1) & (abs(mass) > 1e-30)
        mass, scores = jnp.where(usable, mass, 0), jnp.where(usable[:, None], scores, 0)
        return mass @ scores, scores - mass @ scores, mass, moments

    shared = jax.vmap(expected, axis_size=len(rows.weight) if rows.known else 1)(rows.known)
    own, scores = taper(falls(space, rows, theta, fixed), cut), jax.vmap(score)(rows.y, rows.known)
    finite = jnp.isfinite(scores.sum(1) + shared[0].sum(1) + shared[3].sum(1))
    alive = finite & (own > 0) & (rows.weight > 0)

    def masked(array: Array) -> Array:
        return jnp.where(alive.reshape(-1, *[1] * (array.ndim - 1)), array, 0)

    return _PerRow(masked(own), masked(scores), *(map(masked, shared) if rows.known else shared))


def block_moves(
    space: Space, block: Rows, theta: Array, fixed: Params, origin: Origin, cut: Array, bread: Array
) -> Array:
    """How far each row, with all its copies, moves the natural parameters."""
    each = _per_row(space, origin.centred(block), theta, fixed, cut)
    return (block.weight * each.taper)[:, None] * (each.score - each.centre) @ bread.T


def terms(
    space: Space, rows: Rows, theta: Array, fixed: Params, cut: Array, inverse: Array
) -> TaperedSums:
    """The sums at θ. `inverse` is about J⁻¹, and serves only for the leverages."""

    def block(rows: Rows) -> TaperedSums:
        own, scores, centre, spread, mass, moments = _per_row(space, rows, theta, fixed, cut)
        weight, residual = rows.weight * own, (scores - centre) * own[:, None]
        pooled = weight if rows.known else weight.sum()[None]
        leverage = (((spread @ inverse) * spread).sum(-1) * mass).sum(-1) / space.dimension

        def information(weight: Array) -> Array:
            return jnp.einsum("rna,rnb->ab", spread * (weight[:, None] * mass)[..., None], spread)

        return TaperedSums(
            weight.sum(),
            weight @ scores,
            pooled @ centre,
            information(pooled),
            (residual.T * rows.weight) @ residual,
            information(pooled * jnp.clip(_RETURNED * leverage, 0, 1)),
            pooled @ moments,
        )

    nodes = 4096 if space.layout.event else 128
    nodes = len(_sphere(space.dimension)[0]) if space.model.normal else nodes
    size = fitting(_BLOCK_NUMBERS, nodes * space.size, 1, len(rows.weight))
    if not rows.known or size == len(rows.weight):
        return block(rows)
    size = math.gcd(size, len(rows.weight))
    blocks = jax.tree.map(lambda column: column.reshape(-1, size, *column.shape[1:]), rows)
    return jax.tree.map(lambda each: each.sum(0), jax.lax.map(block, blocks))


def _nodes(space: Space, params: Params, cut: Array) -> tuple[Array, Array, Array]:
    """Points and masses for expectations under w·f, normalised, and the moments of u under f."""
    model = space.model
    y, log_weight = model.nodes(params)
    log_f = jax.vmap(model.log_density, (None, 0))(params, y)
    usable = jnp.isfinite(log_f + log_weight)
    mass = jax.nn.softmax(jnp.where(usable, log_f + log_weight, -jnp.inf))
    below = jnp.where(usable, model.log_peak(params) - log_f, 0)
    kept = mass * taper(below, cut)
    return y, kept / kept.sum(), mass @ jnp.stack([below, below**2, below**3], 1)


def _normal_nodes(space: Space, params: Params, cut: Array) -> tuple[Array, Array, Array]:
    """The same, exactly: a normal score is quadratic in y, so the centre and one sphere suffice."""
    model, d = space.model, space.dimension
    fraction = (_RADII[0] + 1) / 2
    square = 2 * (cut + TAPER) * fraction**2
    log_density = np.log(_RADII[1]) + (d - 1) * np.log(fraction) - square / 2
    radial = jax.nn.softmax(log_density) * taper(square / 2, cut)
    second, fourth = radial @ square / radial.sum(), radial @ square**2 / radial.sum()
    outer, (points, shares) = second**2 / fourth, _sphere(d)
    z, spread = jnp.sqrt(fourth / second) * points, model.spread_of(params)
    offsets = z @ jnp.linalg.cholesky(spread).T if space.layout.event else z[:, 0] * spread
    mass = jnp.append(1 - outer, outer * shares)
    return model.centre(params) + offsets, mass, jnp.asarray(np.cumprod(d / 2 + np.arange(3)))


@cache
def _sphere(d: int) -> tuple[np.ndarray, np.ndarray]:
    """The origin, then points of the unit sphere whose shares average quartics exactly."""
    axes = np.eye(d)
    pairs = [
        (axes[i] + sign * axes[j]) / 2**0.5
        for i, j in combinations(range(d), 2)
        for sign in (1, -1)
    ]
    half = np.array([*axes, *pairs])
    shares = np.repeat([(4 - d) / 2, 1], [d, len(pairs)]) / (d * (d + 2))
    return np.concatenate([np.zeros((1, d)), half, -half]), np.tile(shares, 2)


def typical_cut(moments: np.ndarray) -> np.ndarray:
    """The 99% point of u, from its moments on the last axis, by Wilson and Hilferty's cube."""
    first, second, third = xp.moveaxis(moments, -1, 0)
    deviation = xp.sqrt(xp.maximum(second - first**2, 1e-12))
    skew = xp.clip((third - 3 * first * second + 2 * first**3) / deviation**3, 0.1, 4)
    return first + deviation * 2 / skew * ((1 - skew**2 / 36 + 2.3263 * skew / 6) ** 3 - 1)
