"""Kernels that apply a fitted model to rows: its own, or new ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import program
from l2ejax.criteria.objective import Objective, Setting, log_densities, log_integrals
from l2ejax.data.rows import Rows, bucket
from l2ejax.execution.place import working
from l2ejax.models.base import Model, Params
from l2ejax.models.space import Origin, Space
from l2ejax.models.support import wrapped
from l2ejax.search.default.views import surprise

RowFunction = Callable[..., Any]
"""(model, the row's params, y, *args) → anything."""

_BLOCK = 2**16


def log_density(model: Model, params: Params, y: Array) -> Array:
    log_f = model.log_density(params, y)
    return jnp.where(jnp.isnan(log_f), -jnp.inf, log_f)


def weight(model: Model, params: Params, y: Array, alpha: Array) -> Array:
    """(f/peak)^α, the factor on the row's score in the estimating equation."""
    log_f = model.log_density(params, y)
    relative = jnp.minimum(log_f - model.log_peak(params), 0)
    return jnp.where(jnp.isfinite(log_f), jnp.exp(alpha * relative), 0)


def weights(
    objective: Objective, block: Rows, theta: Array, fixed: Params, origin: Origin, tuning: Any
) -> Array:
    """The kernel for the weights of the fitted rows, on the objective's scale."""
    space, rows, setting = objective.space, origin.centred(block), Setting(fixed, *tuning)
    if not objective.stretched:
        own = on_fitted_rows((space, weight), block, theta, fixed, origin, setting.alpha)
        return own * setting.admits(rows)
    log_f = log_densities(objective, theta, rows, fixed)
    log_integral = log_integrals(objective, theta, rows.known, setting)
    below = surprise(space, log_f, log_integral, setting.alpha)
    return jnp.exp(-setting.alpha * below) * setting.admits(rows)


def tail_probability(model: Model, params: Params, y: Array) -> Array:
    possible = jnp.isfinite(model.log_density(params, y))
    return jnp.where(possible, model.tail_probability(params, y), 0)


def mean(model: Model, params: Params, y: Array) -> Array:
    return model.mean(params)


def centre(model: Model, params: Params, y: Array) -> Array:
    return model.centre(params)


def residual(model: Model, params: Params, y: Array) -> Array:
    difference = y - model.mean(params)
    return wrapped(difference) if model.circular else difference


def mean_and_slopes(model: Model, params: Params, y: Array, zeros: Params) -> tuple[Any, ...]:
    """The mean, its derivatives in the parameters that `zeros` names, and the support's ends."""

    def moved(shift: Params) -> Array:
        return model.mean(params | {name: params[name] + shift[name] for name in shift})

    return model.mean(params), jax.jacfwd(moved)(zeros), jnp.array(model.bounds(params), float)


def quantiles(model: Model, params: Params, y: Array, probabilities: Array) -> Array:
    return jax.vmap(lambda probability: model.quantile(params, probability))(probabilities)


def draw(model: Model, params: Params, index: Array, seed: Array) -> Array:
    return model.sample(params, jax.random.fold_in(jax.random.key(seed), index.astype(jnp.uint32)))


def on_fitted_rows(
    static: tuple[Space, RowFunction],
    block: Rows,
    theta: Array,
    fixed: Params,
    origin: Origin,
    *args: Any,
) -> Any:
    """The kernel for `Source.map`. It works on centred rows, as the fit did."""
    space, function = static
    rows = origin.centred(block)
    return _apply(space.model, function, fixed | space.constrain(theta), rows.y, rows.known, args)


def _apply(
    model: Model, function: RowFunction, params: Params, y: Array, known: Params, args: tuple
) -> Any:
    return jax.vmap(lambda y, row: function(model, params | row, y, *args))(y, known)


_on_block = program(_apply, static_argnums=(0, 1))


def on_new_rows(
    model: Model, function: RowFunction, params: Params, y: np.ndarray, known: Params, *args: Any
) -> Any:
    """Apply a row function to NumPy rows, with natural parameters."""
    rows, parts = Rows(y, known, np.ones(len(y))), []
    if not len(y):
        raise ValueError("There are no rows to apply the fit to.")
    size = min(bucket(len(y)), _BLOCK)
    with working():
        for start in range(0, len(y), size):
            block = rows.take(slice(start, start + size)).padded(size)
            parts.append(_on_block(model, function, params, block.y, block.known, args))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(y)], *parts)
