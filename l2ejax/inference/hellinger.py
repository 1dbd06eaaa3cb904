"""The errors of a minimum Hellinger distance, with its bandwidth held fixed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.inference.covariance import Errors, Spread, errors_of, jacobians, scatter
from l2ejax.inference.expected import Point
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.search.smoothing import Smoothed, over_kernels
from l2ejax.search.tiles import tiled


def hellinger_errors(point: Point, rows: Rows, estimate: Smoothed) -> tuple[Errors, np.ndarray]:
    """The one-step jackknife of a batch, and how far each sorted row moves the estimates.

    Each row is taken out of ĝ exactly, since the root doubles what a linear term gives a lone row.
    """
    space, (y, _, weight) = point.objective.space, rows
    with np.errstate(over="ignore"):
        members = y / estimate.bandwidth[:, None], weight, estimate, point.held
    length = 8 * estimate.nodes.shape[1]
    found = tiled(_moves, space, point.fixed, members, point.theta[:, None], rows=length, width=1)
    moves, linear = (np.where(weight[..., None] > 0, array[:, 0], 0) for array in found)
    total, jacobian = weight.sum(1)[:, None, None], jacobians(point)
    middle = scatter(moves.mT, weight) * (total / np.maximum(total - 1, 1))
    same = np.broadcast_to(np.eye(space.size), middle.shape)
    spread = Spread(jacobian, same, middle, scatter(linear.mT, weight), np.zeros(len(middle)))
    moves = weight[..., None] * (moves - weight[:, None] @ moves / total)
    return errors_of(point, rows, spread, "one-step jackknife"), moves @ jacobian.mT


def _moves(space: Space, fixed: Params, member: Any, lanes: Array) -> tuple[Array, Array]:
    """For each row, the Newton step on leaving out one copy, and the linear part of that step."""
    y, weight, (bandwidth, nodes, widths, density), held = member
    theta, free, root = lanes[0], ~held, jnp.sqrt(density)

    def root_f(theta: Array) -> Array:
        params = fixed | space.constrain(theta)
        return jnp.exp(jax.vmap(space.model.log_density, (None, 0))(params, nodes * bandwidth) / 2)

    def twice(theta: Array) -> tuple[Array, Array]:
        return (jax.jacfwd(root_f)(theta),) * 2

    curves, slopes = jax.jacfwd(twice, has_aux=True)(theta)
    usable = (widths * root > 0) & jnp.isfinite(curves.sum((1, 2)) + slopes.sum(1))
    slopes = jnp.where(usable[:, None] & free, slopes * widths[:, None], 0)
    hessian = -jnp.einsum("n,nab->ab", widths * root, jnp.where(usable[:, None, None], curves, 0))
    hessian = jnp.where(free & free[:, None], hessian, jnp.eye(space.size))
    scale = jax.lax.rsqrt(jnp.diag(hessian))
    inverse = jnp.linalg.inv(hessian * scale * scale[:, None]) * scale * scale[:, None]
    back = slopes @ inverse

    def block(kernels: Array, weight: Array) -> tuple[Array, Array]:
        without = jnp.sqrt(jnp.maximum(density - jnp.minimum(weight, 1)[:, None] * kernels, 0))
        exact = kernels / jnp.maximum(root + without, 1e-150)
        return exact @ back, kernels @ (back / jnp.maximum(2 * root, 1e-150)[:, None])

    exact, linear = over_kernels(block, nodes, y, weight)
    return exact.reshape(1, len(y), -1), linear.reshape(1, len(y), -1)
