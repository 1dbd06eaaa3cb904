"""Faster routes to a mixture's ∫f^(1+α), for the families that offer what each needs.

What takes `Parts` or `Normals` is array code. Derivatives are in each component's log weight and
then its own coordinates, one component after another.
"""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from l2ejax.execution.arrays import Arr, either, library, taken
from l2ejax.execution.kernels import over_groups
from l2ejax.integrals import tables
from l2ejax.integrals.rule import Rule
from l2ejax.models.base import Model, Params
from l2ejax.models.composite.components import (
    Parts,
    Series,
    block_diagonal,
    bordered,
    each,
    log_sum_and_shares,
)
from l2ejax.models.composite.wrapper import innermost, innermost_params
from l2ejax.models.families.elliptical import Elliptical, normal_points
from l2ejax.models.families.multivariate_normal import MultivariateNormal, Normals, after, under
from l2ejax.models.families.normal import Normal

_PANEL_NODES = 8
_TILTED_POINTS = 512
_TABLE_POINTS = 4096


def log_square_integral(family: Normal | MultivariateNormal, params: Params) -> Array:
    """log ∫f² = log Σⱼₖ wⱼwₖ∫fⱼfₖ."""
    overlaps = each(lambda a: each(lambda b: family.log_overlap(a, b), params), params)
    log_weights = jnp.log(params["weights"])
    return logsumexp(overlaps + log_weights[:, None] + log_weights)


def nodes(parts: Parts) -> tuple[Arr, Arr]:
    """As `Distributions.nodes`. Panels lie between the breakpoints of all the components."""
    xp = library(parts.family[1:3])
    if isinstance(innermost(parts.family.model), Elliptical):
        at = parts.by_row()
        y, log_weight = over_groups(_table, at.family.model, at.family.common, at.family.axes)
        y = y.reshape(*y.shape[:-3], -1, y.shape[-1])
        return y, _flat(log_weight + at.log_weights) - at.log_density(y)
    edges = _flat(xp.swapaxes(parts.of_each(_breakpoints), -2, -3))
    edges = xp.sort(edges if xp is np else jax.lax.stop_gradient(edges))[..., None]
    (points, log_weights), widths = _unit_rule(parts.model.resolution), xp.diff(edges, axis=-2)
    return _flat(edges[..., :-1, :] + widths * points), _flat(xp.log(widths) + log_weights)


def _table(family: Model, params: Params) -> tuple[Array, Array]:
    return innermost(family).tilted_points(innermost_params(family, params), 0.0, _TABLE_POINTS)


def _breakpoints(family: Model, params: Params, _: Array) -> Array:
    own = innermost_params(family, params)
    return own["loc"] + own["scale"] * np.array(innermost(family).breaks)


def log_integral(parts: Parts, alpha: Arr) -> Arr:
    """As `Distributions.log_integral`, for components that give the `nodes`."""
    at, alpha = parts.by_row(), alpha[..., None]
    if parts.model.multivariate:
        normals = Normals.of(at.family.common)
        return of_normals(normals, at.log_weights[..., 0], alpha, parts.model.resolution, 0)[0]
    y, log_weight = nodes(parts)
    return Rule(y, log_weight).log_sum((1 + alpha[..., None]) * at.log_density(y))


def tail_probability(parts: Parts, level: Arr) -> Arr:
    """P(log f(Y) ≤ level) for a vector y, from the `nodes`, which the rows of a group share."""
    xp, (points, log_weight) = library(parts.family[1:3]), nodes(parts)
    levels = parts.by_row().log_density(points)
    table = levels, xp.exp(levels + log_weight)
    if not level.ndim:
        return tables.points_below(taken(table, 0), level)
    table = tuple(each.reshape(-1, each.shape[-1]) for each in table)
    return tables.points_below(table, level.reshape(len(table[0]), -1)).reshape(level.shape)


def tilted_count(dimension: int, resolution: int) -> int:
    """How many points each component has."""
    return max(_TILTED_POINTS, 4 << dimension.bit_length()) << resolution


@cache
def _unit_rule(resolution: int) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.polynomial.legendre.leggauss(_PANEL_NODES << resolution)
    return (points + 1) / 2, np.log(weights / 2)


def log_terms(log_density: Callable[[Params, Array], Array], params: Params, y: Array) -> Array:
    """log wₖfₖ(y) for each component k."""
    return each(lambda own: jnp.log(own["weights"]) + log_density(own, y), params)


def log_tilted_integral(family: Elliptical, params: Params, alpha: Array, count: int) -> Array:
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


# Multivariate normal components


def of_normals(
    normals: Normals, log_weights: Arr, alpha: Arr, resolution: int, order: int
) -> Series:
    """log ∫f^(1+α) for their mixture, with the exact derivatives of its approximation."""
    xp, square = library(normals, log_weights, alpha), alpha == 1
    if log_weights.shape[-1] == 1:
        value, slopes = _own_integrals(normals, log_weights, alpha)
        return (value[..., 0], slopes[..., 0, :], np.zeros((1,) * slopes.ndim))[: order + 1]
    if xp is np and square.all():
        return _square_integral(normals, log_weights, order)
    count = tilted_count(normals.loc.shape[-1], resolution)
    found = _tilted_integral(normals, log_weights, alpha, count, order)
    if xp is np and not square.any():
        return found
    return either(square, _square_integral(normals, log_weights, order), found)


def _own_integrals(normals: Normals, log_weights: Arr, alpha: Arr) -> tuple[Arr, Arr]:
    """Each log ∫(wₖfₖ)^(1+α), and its constant slopes in the component's coordinates."""
    xp, alpha = library(normals, alpha), alpha[..., None]
    shrinkage = normals.loc.shape[-1] / 2 * xp.log1p(alpha)
    value = (1 + alpha) * log_weights + alpha * normals.log_peak - shrinkage
    slopes = after(1 + alpha[..., None], -alpha[..., None] * normals.logged)
    return value, slopes + xp.zeros_like(value)[..., None]


def _pairs(normals: Normals) -> tuple[Normals, Normals]:
    """The components k and j, along the two axes of all pairs."""
    xp, axis = library(normals), normals.loc.ndim - 1
    k, j = (Normals(*(xp.expand_dims(each, at) for each in normals)) for at in (axis, axis - 1))
    return k, j


def _square_integral(normals: Normals, log_weights: Arr, order: int) -> Series:
    """∫f² = Σ wₖwⱼ·N(μₖ; μⱼ, Σₖ + Σⱼ). Each pair is differentiated in its j, and counted twice."""
    xp, (k, j), size = library(normals, log_weights), _pairs(normals), normals.loc.shape[-1]
    joint = Normals.of({"loc": j.loc, "cov": j.factor @ j.factor.mT + k.factor @ k.factor.mT})
    apart = joint.at(k.loc[..., None])
    terms = apart.log_f[..., 0] + log_weights[..., None] + log_weights[..., None, :]
    value, share = _total_and_shares(terms)
    if not order:
        return (value,)
    precision, v = joint.inverse.mT @ joint.inverse, joint.inverse.mT @ apart.standard
    factor = after(0.0, j.factor)
    u, pulled = under(1.0, j.factor.mT @ v), precision @ factor
    first, excess = v * u.mT - pulled, v * v.mT - precision
    slopes = after(1.0, j.picked(first) + 0 * terms[..., None])
    gradient = 2 * (share[..., None] * slopes).sum(-3)
    if order == 1:
        return value, _flat(gradient)

    def second(other: Normals, u2: Arr, factor2: Arr, same: Arr) -> Arr:
        left, pulled2 = same - factor.mT @ precision @ factor2, precision @ factor2
        moved = j.paired(other, -precision, u * u2.mT, pulled2, (pulled - v * u.mT).mT)
        return moved + j.paired(other, excess, left, -v * u2.mT, pulled.mT)

    own = second(j, u, factor, np.diag(1.0 * (np.arange(size + 1) > 0))) + j.bent(first)
    cross = second(k, under(-1.0, k.factor.mT @ v), after(0.0, k.factor), 0.0)
    own = bordered(own) + slopes[..., None] * slopes[..., None, :]
    cross = bordered(cross) + slopes[..., None] * xp.swapaxes(slopes, -2, -3)[..., None, :]
    share = share[..., None, None]
    hessian = 2 * block_diagonal((share * own).sum(-4)) + 2 * _from_blocks(share * cross)
    return _of_logarithm(value, _flat(gradient), hessian)


def _tilted_integral(
    normals: Normals, log_weights: Arr, alpha: Arr, count: int, order: int
) -> Series:
    """As `log_tilted_integral`, whose points y = Aₖ·ζ̃ move with component k.

    At those, component j has z̃ = Z·ζ̃. Its term is therefore linear in the products of pairs of
    the entries of the fixed ζ̃, and the sums over the points need only those few features.
    """
    xp, (k, j), power = library(normals, log_weights, alpha), _pairs(normals), 1 + alpha
    (number, size), s = normals.loc.shape[-2:], power[..., None, None, None]
    points, features = _features(count, size)
    constant = 1.0 * (np.arange(len(features)) == 0)
    gap = (k.loc - j.loc)[..., None]
    shrunk = after(gap, k.factor / xp.sqrt(s[..., None]))
    z = j.whitener @ shrunk
    height = (log_weights + normals.log_peak)[..., None, :, None]
    terms = (height * constant - _products(z, z).sum(-2) / 2) @ features
    log_f, p = log_sum_and_shares(terms)
    log_powers, u = log_sum_and_shares(s * terms)
    own, own_slopes = _own_integrals(normals, log_weights, alpha)
    value, share = _total_and_shares(own[..., None] + s[..., 0] * log_f - log_powers)
    value = value - np.log(count)
    if not order:
        return (value,)

    # The derivatives of the features' coefficients, with the axes (k, j, coordinate, feature).
    (row, column), eye = normals.entries, np.eye(size + 1)
    scaling = eye * xp.where(np.arange(size + 1) > 0, 1 / xp.sqrt(s[..., None]), 1.0)
    v, z = j.whitener.mT @ z, under(eye[0], z)
    in_j = j.unit[..., None] * _products(v[..., row, :], z[..., column, :])
    in_j = under(constant, in_j - normals.logged[:, None] * constant)
    in_k = under(0.0, -k.unit[..., None] * _products(v[..., row, :], scaling[..., column, :]))
    choice = np.eye(number)[..., None, None]
    jacobian = choice * in_j[..., None, :, :] + choice[:, None] * in_k[..., None, :, :]
    jacobian = xp.moveaxis(jacobian, -1, -3).reshape(*terms.shape[:-2], number * len(features), -1)

    slope, share = s * (p - u), share[..., None, :]
    weighted = share * slope
    totals, mass = weighted @ features.T, share.sum(-1)
    of_ratio = (_flat(totals)[..., None, :] @ jacobian)[..., 0, :]
    of_own = _flat(np.eye(number)[..., None] * own_slopes[..., None, :])
    gradient = (of_ratio + mass * of_own).sum(-2)
    if order == 1:
        return value, gradient

    def outer(left: Arr, right: Arr) -> Arr:
        return left[..., None, :] * right[..., None, :, :]

    of_p, of_u = share * s * p, share * s**2 * u
    curves = outer(weighted, slope) - outer(of_p, p) + outer(of_u, u)
    curves = curves + np.eye(number)[..., None] * (of_p - of_u)[..., None, :]
    between = _from_blocks(_weighted_squares(curves, features))
    hessian = (jacobian.mT @ between @ jacobian).sum(-3)
    hessian = hessian + of_ratio.mT @ of_own + of_own.mT @ (of_ratio + mass * of_own)

    moments = _weighted_squares(weighted, points)
    first, mixed, inverse = v @ moments @ scaling, z @ moments @ scaling, j.inverse
    precision, moving = inverse.mT @ inverse, scaling @ moments @ scaling
    blocks = normals.curvature((z @ moments @ z.mT).sum(-4))
    blocks = blocks - (k.paired(k, precision, moving, 0 * first, inverse) + k.bent(first)).sum(-3)
    cross = _from_blocks(bordered(j.paired(k, precision, mixed, first, inverse)))
    hessian = hessian + block_diagonal(bordered(blocks)) + cross + cross.mT
    return _of_logarithm(value, gradient, hessian)


@cache
def _features(count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The points ζ̃, and the products of pairs of their entries."""
    points, (row, column) = under(1.0, normal_points(count, size).T), np.triu_indices(size + 1)
    return points, points[row] * points[column]


def _products(left: Arr, right: Arr) -> Arr:
    """The coefficients of the features in (left·ζ̃)(right·ζ̃)."""
    row, column = _upper(left.shape[-1])
    return left[..., row] * right[..., column] + left[..., column] * right[..., row] * (
        row < column
    )


_upper = cache(np.triu_indices)


def _weighted_squares(weight: Arr, features: np.ndarray) -> Arr:
    """Σ weight·φφᵀ over the points, by way of the smaller intermediate array."""
    size, count = features.shape
    if weight.size < features.size:
        return (weight[..., None, :] * features) @ features.T
    squares = (features[:, None] * features).reshape(-1, count)
    return (weight.reshape(-1, count) @ squares.T).reshape(*weight.shape[:-1], size, size)


def _total_and_shares(terms: Arr) -> tuple[Arr, Arr]:
    """`log_sum_and_shares` over the last two axes together."""
    total, share = log_sum_and_shares(_flat(terms)[..., None])
    return total[..., 0], share.reshape(terms.shape)


def _of_logarithm(value: Arr, gradient: Arr, second: Arr) -> Series:
    return value, gradient, second - gradient[..., None] * gradient[..., None, :]


def _flat(matrix: Arr) -> Arr:
    return matrix.reshape(*matrix.shape[:-2], -1)


def _from_blocks(blocks: Arr) -> Arr:
    """One matrix, from its blocks with the axes (k, j, row in j, column in k)."""
    size = blocks.shape[-3] * blocks.shape[-1]
    return library(blocks).moveaxis(blocks, -4, -2).reshape(*blocks.shape[:-4], size, size)
