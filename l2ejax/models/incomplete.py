"""Closed forms for the probability of an interval, accurate however far in a tail it lies."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc

from l2ejax.models.special import HALF_LOG_2PI, log_gamma

Tails = Callable[[Array], tuple[Array, Array]]
"""A standardised value → the log probabilities below it and above it."""

_FARTHEST = 1e100
"""Stands for an open end. Its square is still finite."""
_NORMAL_SERIES = 20.0
"""From here the normal tail's asymptotic series has 14 digits. `erfc` underflows at 37."""
_GAMMA_SERIES, _TERMS, _DEPTH = 4.0, 32, 18
"""Below this x a series of so many terms, and above it a continued fraction, has 14 digits."""


def log_between(tails: Tails, ends: Array, loc: Any, scale: Any) -> Array:
    """The log probability between two `ends`, which may be infinite, of loc + scale·z."""
    is_open = jnp.isinf(ends)
    z = (jnp.where(is_open, 0.0, ends) - loc) / scale
    below, above = tails(jnp.clip(jnp.where(is_open, ends, z), -_FARTHEST, _FARTHEST))
    more, less = jnp.where(below[0] < above[0], below[::-1], above)
    return more + _log_complement(less - more)


def log_ends(low: Any, high: Any) -> Array:
    """The logarithms of the ends of an interval of positive values."""
    return jnp.log(jnp.maximum(jnp.array([low, high], float), 0.0))


def _log_complement(log_p: Array) -> Array:
    return jnp.log(-jnp.expm1(jnp.clip(log_p, -700.0, 0.0)))


def normal_tails(z: Array) -> tuple[Array, Array]:
    size = jnp.where(z < 0, -z, z)
    far = jnp.maximum(size, _NORMAL_SERIES)
    series: Any = 1.0
    for odd in range(15, 0, -2):
        series = 1 - odd * series / far**2
    lesser = jnp.where(
        size > _NORMAL_SERIES,
        jnp.log(series / far) - far**2 / 2 - HALF_LOG_2PI,
        jnp.log(erfc(jnp.where(size > _NORMAL_SERIES, 0.0, size) / math.sqrt(2)) / 2),
    )
    greater = jnp.log1p(-jnp.exp(lesser))
    return jnp.where(z < 0, lesser, greater), jnp.where(z < 0, greater, lesser)


def exponential_tails(log_x: Array) -> tuple[Array, Array]:
    """Those of the logarithm of a standard exponential variable."""
    above = -jnp.exp(jnp.clip(log_x, -40.0, 300.0))
    return jnp.where(log_x < -40, log_x, _log_complement(above)), above


def gamma_tails(shape: Any) -> Tails:
    """Those of the logarithm of a gamma variable, whose small `shape` is not differentiated."""
    return partial(_gamma_tails, jax.lax.stop_gradient(shape))


def _log_height(shape: Array, log_x: Array) -> Array:
    return shape * log_x - jnp.exp(log_x) - log_gamma(shape)


@jax.custom_jvp
def _gamma_tails(shape: Array, log_x: Array) -> tuple[Array, Array]:
    log_x = jnp.minimum(log_x, 300.0)
    x = jnp.exp(log_x)
    series, fraction = jnp.ones_like(x), x
    for k in range(_TERMS, 0, -1):
        series = 1 + series * x * (1 / (shape + k))
    for k in range(_DEPTH, 0, -1):
        fraction = x + 2 * k - 1 - shape - k * (k - shape) / fraction
    low = x < jnp.maximum(_GAMMA_SERIES, shape)
    own = _log_height(shape, log_x) - jnp.log(jnp.where(low, shape / series, fraction))
    other = jnp.log1p(-jnp.exp(own))
    return jnp.where(low, own, other), jnp.where(low, other, own)


@_gamma_tails.defjvp
def _gamma_tails_jvp(primals: Any, tangents: Any) -> Any:
    (shape, log_x), change = primals, tangents[1]
    below, above = _gamma_tails(shape, log_x)
    log_x = jnp.minimum(log_x, 300.0)
    height = _log_height(shape, log_x)
    # At either extreme the difference of the logarithms has cancelled, and the limit is exact.
    small, large = log_x < -40, log_x > 14
    rise = jnp.where(small, shape, jnp.exp(jnp.where(small, 0.0, height - below)))
    fall = jnp.exp(jnp.where(large, log_x, height - above)) + large * (1 - shape)
    return (below, above), (rise * change, -fall * change)
