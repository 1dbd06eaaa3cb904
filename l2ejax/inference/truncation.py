"""The likelihood of a model whose tails are tapered off, which is consistent in any family.

With u = log(peak/f), a row has weight w = 1 up to a cut in u, and 0 from 3 nats past it. The
estimate solves Σ wᵢ(sᵢ − aᵢ) = 0, where s is the score and a = E[ws]/E[w] under the model. The
terms have mean 0 at the true θ wherever the cut is, and their mean slope is E[w(s − a)(s − a)ᵀ].
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from l2ejax.criteria.evaluation import design_of, scores
from l2ejax.criteria.objective import distributions, on_block
from l2ejax.execution.arrays import Arr, added, library
from l2ejax.inference.nodes import at_nodes, in_parts, model_nodes, normal_points
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.composite.wrapper import is_normal
from l2ejax.models.distributions import Distributions
from l2ejax.models.space import Origin, Space

TAPER = 3.0
_RETURNED = 3
"""Times what a row's leverage takes from K. Once makes K unbiased, and twice is a jackknife.
Intervals need a third in small samples, where K itself is noisy."""
_NODES = 256
"""About the number in a rule for one variable."""
_RADII = np.polynomial.legendre.leggauss(96)


class TaperedSums(NamedTuple):
    """Sums over rows, with a leading member axis. This module is array code."""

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


def fall(at: Distributions, y: Arr) -> Arr:
    """u, which is ∞ where the density is 0 or cannot be computed."""
    below = at.log_peak() - at.log_density(y)
    xp = library(below)
    return xp.where(xp.isfinite(below), below, np.inf)


def falls(space: Space, rows: Rows, theta: Arr, fixed: Params) -> Arr:
    """By member and row, at each member's θ."""
    return fall(distributions(space, theta[:, None], fixed, rows), rows.y[:, None])[:, 0]


def block_weights(
    space: Space, block: Rows, theta: Arr, fixed: Params, origin: Origin, cut: Arr
) -> Arr:
    return taper(fall(*on_block(space, block, theta, fixed, origin)), cut)


class _PerRow(NamedTuple):
    """In each row's own coordinates. Rows that share a distribution share the last three."""

    taper: Arr
    score: Arr
    centre: Arr
    information: Arr
    moments: Arr


def _per_row(space: Space, rows: Rows, theta: Arr, fixed: Params, cut: Arr) -> _PerRow:
    xp, theta, cut = library(rows, theta), theta[:, None], cut[:, None]
    at = distributions(space, theta, fixed, rows)
    scored = partial(scores, space, theta, fixed, rows)
    y, mass, moments = (_normal_nodes if is_normal(space.model) else _nodes)(
        at, space.dimension, cut
    )
    slopes = at_nodes(scored, y).slopes
    usable = xp.isfinite(slopes).all(-1) & (abs(mass) > 1e-30)
    mass, slopes = xp.where(usable, mass, 0)[..., None], xp.where(usable[..., None], slopes, 0)
    centre = (mass * slopes).sum(-2, keepdims=True)
    shared = centre[..., 0, :], (mass * (slopes - centre)).mT @ (slopes - centre), moments

    own, score = taper(fall(at, rows.y[:, None])[:, 0], cut), scored().slopes[:, 0]
    finite = xp.isfinite(score.sum(-1) + shared[0].sum(-1) + moments.sum(-1))
    alive = finite & (own > 0) & (rows.weight > 0)

    def masked(array: Arr) -> Arr:
        return xp.where(alive.reshape(alive.shape + (1,) * (array.ndim - 2)), array, 0)

    return _PerRow(masked(own), masked(score), *(map(masked, shared) if rows.known else shared))


def moves(space: Space, rows: Rows, theta: Arr, fixed: Params, cut: Arr, bread: Arr) -> Arr:
    """By member and row, how far the row, with all its copies, moves the natural parameters."""

    def of_part(rows: Rows) -> Arr:
        each = _per_row(space, rows, theta, fixed, cut)
        pull = (rows.weight * each.taper)[..., None] * (each.score - each.centre)
        return design_of(space).each(rows.x, pull[:, None])[:, 0] @ bread.mT

    return library(rows).concatenate([of_part(part) for part in _parts(space, rows)], 1)


def block_moves(
    space: Space, block: Rows, theta: Arr, fixed: Params, origin: Origin, cut: Any, bread: Arr
) -> Arr:
    cut = library(cut).reshape(cut, 1)
    return moves(space, origin.centred(block).take(None), theta[None], fixed, cut, bread[None])[0]


def terms(
    space: Space, rows: Rows, theta: Arr, fixed: Params, cut: Arr, inverse: Arr
) -> TaperedSums:
    """The sums at θ. `inverse` is about J⁻¹, and serves only for the leverages."""
    design, xp = design_of(space), library(rows, theta)

    def of_part(rows: Rows) -> TaperedSums:
        own, score, centre, information, moments = _per_row(space, rows, theta, fixed, cut)
        weight, residual = rows.weight * own, (score - centre) * own[..., None]
        pooled = weight if rows.known else weight.sum(1, keepdims=True)
        residual = design.each(rows.x, residual[:, None])[:, 0]
        both = [xp.broadcast_to(np.eye(score.shape[-1]), information.shape), information]
        left, right = (design.each(rows.x, each[:, None])[:, 0] for each in both)
        leverage = ((left @ inverse[:, None]) * right).sum((-2, -1)) / space.dimension
        total = partial(design.total, rows.x)
        return TaperedSums(
            weight.sum(1),
            total(weight, score),
            total(pooled, centre),
            total(pooled, information),
            (residual.mT * rows.weight[:, None]) @ residual,
            total(pooled * xp.clip(_RETURNED * leverage, 0, 1), information),
            (pooled[..., None] * moments).sum(1),
        )

    return added(map(of_part, _parts(space, rows)))


def _parts(space: Space, rows: Rows) -> Iterator[Rows]:
    nodes = (
        len(_sphere(space.dimension)[0]) if is_normal(space.model) else _NODES * space.dimension**2
    )
    return in_parts(rows, (nodes + space.size) * design_of(space).size)


def _nodes(at: Distributions, _: int, cut: Arr) -> tuple[Arr, Arr, Arr]:
    """Points and masses for expectations under w·f, normalised, and the moments of u under f."""
    y, mass, log_f = model_nodes(at)
    xp = library(mass)
    below = xp.where(mass > 0, at.log_peak()[:, 0, :, None] - log_f, 0)
    kept = mass * taper(below, cut[..., None])
    moments = xp.stack([(mass * below**power).sum(-1) for power in (1, 2, 3)], -1)
    return y, kept / kept.sum(-1, keepdims=True), moments


def _normal_nodes(at: Distributions, d: int, cut: Arr) -> tuple[Arr, Arr, Arr]:
    """The same, exactly: a normal score is quadratic in y, so the centre and one sphere suffice."""
    xp, fraction = library(cut), (_RADII[0] + 1) / 2
    square = 2 * (cut + TAPER) * fraction**2
    log_density = np.log(_RADII[1]) + (d - 1) * np.log(fraction) - square / 2
    radial = xp.exp(log_density - log_density.max(-1, keepdims=True)) * taper(square / 2, cut)
    second, fourth = ((radial * square**power).sum(-1) / radial.sum(-1) for power in (1, 2))
    outer, (points, shares) = (second**2 / fourth)[:, None], _sphere(d)
    y = normal_points(at, xp.sqrt(fourth / second)[:, None, None] * points)
    mass = xp.concatenate([1 - outer, outer * shares], 1)
    return y, mass[:, None], np.cumprod(d / 2 + np.arange(3))[None, None]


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


def typical_cut(moments: np.ndarray, level: float) -> np.ndarray:
    """That quantile of u, from its moments on the last axis, by Wilson and Hilferty's cube."""
    first, second, third = np.moveaxis(moments, -1, 0)
    deviation = np.sqrt(np.maximum(second - first**2, 1e-12))
    skew = np.clip((third - 3 * first * second + 2 * first**3) / deviation**3, 0.1, 4)
    return first + deviation * 2 / skew * ((1 - skew**2 / 36 + ndtri(level) * skew / 6) ** 3 - 1)
