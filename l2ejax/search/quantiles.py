"""Weighted order statistics along the last axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.arrays import library, some

_ROUNDING = 1 - 1e-12
_LEAST, _GREATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def weighted_quantile(values: Any, weight: Any, mass: Any) -> Any:
    """The smallest value at or under which the weights add up to `mass`."""
    xp = library(values, weight)
    mass = xp.broadcast_to(mass, values.shape[:-1])[..., None]
    values = xp.where(weight > 0, values, np.inf)
    if xp is not np:
        return _bisected(values, weight, mass[..., 0] * _ROUNDING)
    last = values.shape[-1] - 1
    if ((weight == 0) | (weight == 1)).all():
        ordered, rank = values, np.ceil(mass * _ROUNDING).astype(int) - 1
        ordered.sort()
    else:
        order = np.argsort(values)
        ordered = np.take_along_axis(values, order, -1)
        weight = np.take_along_axis(np.broadcast_to(weight, values.shape), order, -1)
        rank = (np.cumsum(weight, -1) < mass * _ROUNDING).sum(-1, keepdims=True)
    return np.take_along_axis(ordered, np.clip(rank, 0, last), -1)[..., 0]


def _bisected(values: Array, weight: Array, mass: Array) -> Array:
    """XLA sorts twenty times slower than NumPy. This halves a range whose ends are values."""

    keys = _as_ordered(jnp.fmin(values, jnp.inf).view(jnp.int64))

    def halved(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        under = keys <= ((low >> 1) + (high >> 1) + (low & high & 1))[..., None]
        total, below, above = jax.lax.reduce(
            (under * weight, jnp.where(under, keys, _LEAST), jnp.where(under, _GREATEST, keys)),
            (0.0, _LEAST, _GREATEST),
            lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1]), jnp.minimum(a[2], b[2])),
            (keys.ndim - 1,),
        )
        enough = total >= mass
        return jnp.where(enough, low, jnp.minimum(above, high)), jnp.where(enough, below, high)

    ends = jax.lax.reduce(
        (keys, keys),
        (_GREATEST, _LEAST),
        lambda a, b: (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])),
        (keys.ndim - 1,),
    )
    ends = jax.lax.while_loop(lambda ends: jnp.less(*ends).any(), halved, ends)
    return _as_ordered(ends[1]).view(jnp.float64)


def reaching(through: Any, wanted: Any) -> Any:
    """In each line of running weights, the first position that reaches each of its `wanted`."""
    wanted, length = np.maximum(wanted - 1e-6, 0), through.shape[1]
    counted = (through == np.minimum(np.arange(1, length + 1), through[:, -1:])).all(1)
    return some(~counted, _searched, (through, wanted), np.floor(wanted).astype(int))


def _searched(both: tuple[Any, Any]) -> Any:
    (through, wanted), lines = both, np.arange(len(both[0]))[:, None]
    offset = lines * (through.max() + 1)
    at = np.searchsorted((through + offset).ravel(), wanted + offset)
    return at - lines * through.shape[1]


def _as_ordered(bits: Array) -> Array:
    """The bits of floats as integers in the same order, or the reverse."""
    return bits ^ ((bits >> 63) & _GREATEST)
