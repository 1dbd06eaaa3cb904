"""Kernels that apply a fitted model to rows: its own, or new ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import program
from l2ejax.criteria.objective import Objective, Setting, acting_log_densities
from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.inference.expected import Point
from l2ejax.inference.truncation import block_weights
from l2ejax.inputs.rows import ENDS, Rows, bucket
from l2ejax.models import within
from l2ejax.models.base import Model, Params
from l2ejax.models.space import Origin, Space
from l2ejax.models.support import wrapped
from l2ejax.search.default.views import surprises
from l2ejax.search.tiles import tiled

RowFunction = Callable[..., Any]
"""(model, the row's params, y, *args) → anything."""

_BLOCK = 2**16


def log_density(model: Model, params: Params, y: Array) -> Array:
    log_f = within.log_likelihood(model, params, y)
    return jnp.where(jnp.isnan(log_f), -jnp.inf, log_f)


def _log_peak(model: Model, params: Params, y: Array) -> Array:
    return model.log_peak(params)


def weights(
    objective: Objective, block: Rows, theta: Array, fixed: Params, origin: Origin, tuning: Any
) -> Array:
    """The kernel for (f/peak)^α on the objective's scale, the factor on each fitted row's score."""
    space, rows, setting = objective.space, origin.centred(block), Setting(fixed, *tuning)
    if objective.stretched:
        below = surprises(objective, theta, rows, setting)
        return jnp.exp(-setting.alpha * below) * setting.admits(rows)
    log_f = acting_log_densities(objective, theta, rows, setting)
    below = jnp.maximum(on_fitted_rows((space, _log_peak), block, theta, fixed, origin) - log_f, 0)
    return jnp.where(jnp.isfinite(log_f), jnp.exp(-setting.alpha * below), 0) * setting.admits(rows)


tail_probability = within.tail_probability


def cdf(model: Model, params: Params, y: Array) -> Array:
    log_share = within.log_within(model, params, -jnp.inf, y)[0] - model.log_mass(params)
    return jnp.exp(jnp.minimum(log_share, 0))


def quantile(model: Model, params: Params, probability: Array) -> Array:
    low, high = model.bounds(params)
    inner = model.quantile(params, probability)
    return jnp.where(probability == 0, low, jnp.where(probability == 1, high, inner))


def mean(model: Model, params: Params, y: Array) -> Array:
    return model.mean(params)


def centre(model: Model, params: Params, y: Array) -> Array:
    return model.centre(params)


def residual(model: Model, params: Params, y: Array) -> Array:
    if ENDS[0] in params:
        y = jnp.where(jnp.less(*within.interval(params)), jnp.nan, y)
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


def members_weights(point: Point, rows: Rows) -> np.ndarray:
    """`Fit.weights` for a batch of padded samples."""
    return _over_members(_weights_of_one, point, rows)


def members_tails(point: Point, rows: Rows) -> np.ndarray:
    """Their tail probabilities."""
    return _over_members(_tails_of_one, point, rows)


def _over_members(kernel: Callable, point: Point, rows: Rows) -> np.ndarray:
    member, lanes = (rows, point.origin, point.tuning, point.cut), point.theta[:, None]
    length = rows.weight.shape[1]
    return tiled(kernel, point.objective, point.fixed, member, lanes, rows=length, width=1)[:, 0]


def _weights_of_one(objective: Objective, fixed: Params, member: Any, theta: Array) -> Array:
    rows, origin, tuning, cut = member
    if cut is None:
        return weights(objective, rows, theta[0], fixed, origin, tuning)[None]
    return block_weights(objective.space, rows, theta[0], fixed, origin, cut)[None]


def _tails_of_one(objective: Objective, fixed: Params, member: Any, theta: Array) -> Array:
    static, (rows, origin, *_) = (objective.space, tail_probability), member
    return on_fitted_rows(static, rows, theta[0], fixed, origin)[None]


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
        raise InputError("There are no rows to apply the fit to.")
    size = min(bucket(len(y)), _BLOCK)
    with working():
        for start in range(0, len(y), size):
            block = rows.take(slice(start, start + size)).padded(size)
            parts.append(_on_block(model, function, params, block.y, block.known, args))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(y)], *parts)
