"""Derivatives of a block's total, for a model whose rows have too many coordinates for a jet."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.criteria.objective import Sums, less_integral, normalised, pulls
from l2ejax.criteria.row_kernel import on_scale
from l2ejax.execution.arrays import added, either, library, taken
from l2ejax.execution.kernels import over_groups
from l2ejax.models.base import Params
from l2ejax.models.space import Space

_SHORT, _LONG = 128, 512
"""The rows in a block."""


def summed_in_blocks(space: Space, order: int, common: Any, rows: Any) -> Sums:
    """The sums over the rows. The arguments are those of `_of_block`, with groups in front."""
    own, y, weight = rows
    xp, count = library(common, rows), weight.shape[2]
    if xp is not np:
        return over_groups(_of_block, (space, order), (common, rows), 2)
    size, order = _SHORT if count <= 2 * _SHORT else _LONG, 3 if order > 1 else 1

    def block(first: int) -> Sums:
        index = np.arange(first, first + size)
        part = jax.tree.map(lambda a: a.take(index, 2, mode="clip"), (own, y, weight))
        return over_groups(
            _of_block, (space, order), (common, (*part[:2], part[2] * (index < count))), 2
        )

    return added(map(block, range(0, count, size)))


def one_row(static: tuple[Space, int], common: Any, row: Any) -> tuple[Array, Array]:
    """The kernel for one row's gradient and Hessian."""
    own, y, weight = taken(row, None)
    found = _of_block(static, (common, (own, y, (weight > 0) * 1.0)))
    return found.gradient, found.hessian


def shared_integral(static: tuple[Space, int], common: Any) -> tuple[Array, ...]:
    """The kernel for the rows' one log integral, with its derivatives up to the order."""
    (space, order), (params, theta, alpha) = static, common

    def log_integral(theta: Array) -> Array:
        return space.model.log_integral(params | space.constrain(theta), alpha)

    if order == 1:
        return jax.value_and_grad(log_integral)(theta)
    first, (_, hessian) = _along_each(jax.value_and_grad(log_integral), theta)
    return *first, hessian


def _along_each(function: Callable[[Array], Any], at: Array) -> tuple[Any, Any]:
    """The function's value, and its derivative in each coordinate."""
    along = jax.vmap(lambda direction: jax.jvp(function, (at,), (direction,)), out_axes=(None, 0))
    return along(jnp.eye(len(at)))


def _of_block(static: tuple[Space, int], values: Any) -> Sums:
    """Reverse mode leaks NaN through `where`, so rows that add nothing are replaced first."""
    (space, order), ((params, theta, tuning, series), (own, y, weight)) = static, values
    model, setting = space.model, tuning.setting

    def log_densities(at: Array, own: Params, y: Array) -> Array:
        moved = params | space.constrain(at)
        return jax.vmap(lambda own, y: on_scale(model, moved | own, y, tuning))(own, y)

    def log_integrals(at: Array, own: Params) -> Array:
        if series is None:
            moved = params | space.constrain(at)
            return jax.vmap(lambda own: model.log_integral(moved | own, tuning.alpha))(own)
        value, gradient, *hessian = series
        step = at - theta
        return value + step @ (gradient + hessian[0] @ step / 2 if hessian else gradient)

    log_f, log_integral = log_densities(theta, own, y), log_integrals(theta, own)
    log_integral = jnp.where(tuning.affinity > 0, -jnp.inf, log_integral)
    found = pulls(log_f, log_integral, setting, discrete=model.discrete)
    loss, mass, pull, push = (jnp.where(weight > 0, each, 0) for each in found)

    def replaced(keep: Array, columns: Any) -> Any:
        return either(keep, columns, taken(columns, jnp.argmax(pull != 0)))

    pulling, pushing = replaced(pull != 0, (own, y)), replaced((pull != 0) | (push != 0), own)

    def total(at: Array) -> tuple[Array, Array]:
        """The change in each row's loss, to second order in the changes of the logarithms."""
        f, g = log_densities(at, *pulling), log_integrals(at, pushing)
        f, g = (each - jax.lax.stop_gradient(each) for each in (f, g))
        f = jnp.where(pull != 0, less_integral(f, g, setting), 0)
        g = jnp.where(push != 0, g, 0)
        change = push * (g + g * g / 2) - pull * (f + setting.alpha * f * f / 2)
        return weight @ change, change

    outside = ~jnp.isfinite(normalised(log_f, log_integral, setting))
    totals = weight.sum(), weight @ loss, weight @ mass, weight @ outside
    idle = ~((pull != 0) | (push != 0)).any()
    if order == 1:
        derivatives: tuple[Any, ...] = (jax.grad(total, has_aux=True)(theta)[0],)
    else:
        (gradient, _), (hessian, slopes) = _along_each(jax.grad(total, has_aux=True), theta)
        derivatives = (gradient, hessian, (slopes * weight) @ slopes.T)[:order]
    return Sums(*totals, *(jnp.where(idle, 0, each) for each in derivatives))
