"""Closed forms for the probability of an interval, accurate however far in a tail it lies."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc

from l2ejax.models.special import HALF_LOG_2PI, log_beta, log_gamma

Tail = Callable[[Array], tuple[Array, Array]]
"""z → the log probability on one side of it, and whether that side is the lower."""

_FARTHEST = 1e100
"""Stands for an open end. Its square is still finite."""
_NORMAL_SERIES = 20.0
"""From here the normal tail's asymptotic series has 14 digits. `erfc` underflows at 37."""
_GAMMA_SERIES, _TERMS, _DEPTH = 4.0, 32, 18
"""Below this x a series of so many terms, and above it a continued fraction, has 14 digits."""
_BETA_TERMS = 52
_LOG_LARGEST = 300.0


def log_between(tail: Tail, ends: Any, loc: Any, scale: Any) -> Array:
    """The log probability that loc + scale·z is between two `ends`, which may be infinite."""

    ends = jnp.array(ends, float)
    z = (jnp.where(jnp.isinf(ends), 0.0, ends) - loc) * (1 / scale)
    z = jnp.clip(jnp.where(jnp.isinf(ends), ends, z), -_FARTHEST, _FARTHEST)
    (first, last), (first_lower, last_lower) = tail(z)
    # From the whole, or from the one tail that holds the interval, take what lies outside it.
    whole = jnp.where(last_lower, last, jnp.where(first_lower, 0.0, first))
    left = 1 - jnp.exp(jnp.where(first_lower, first - whole, -jnp.inf))
    left -= jnp.exp(jnp.where(last_lower, -jnp.inf, last - whole))
    return jnp.where(left > 0, whole + jnp.log(jnp.where(left > 0, left, 1.0)), -jnp.inf)


def log_extreme_between(ends: Any, loc: Any, scale: Any, alpha: Any) -> tuple[Array, Array]:
    """`log_between` for the density of minima, exp(z − eᶻ), and for its normalised power 1 + α."""
    tilted = partial(_gamma_side, 1 + alpha), ends, loc - scale * jnp.log1p(alpha), scale
    return log_between(exponential_tail, ends, loc, scale), log_between(*tilted)


def log_ends(low: Any, high: Any) -> list[Array]:
    """The logarithms of the ends of an interval of positive values."""
    return [jnp.log(jnp.maximum(end, 0.0)) for end in (low, high)]


def laplace_tail(z: Array) -> tuple[Array, Array]:
    return jnp.where(z < 0, z, -z) - math.log(2), z < 0


def logistic_tail(alpha: Any, z: Array) -> tuple[Array, Array]:
    """That of the logistic density's normalised power 1 + α: an incomplete beta function."""
    return _logistic_tail(1.0 + alpha, jnp.where(z < 0, -z, z))[0], z < 0


@jax.custom_jvp
@jax.jit
def _logistic_tail(shape: Array, z: Array) -> tuple[Array, Array]:
    """The log probability above z ≥ 0, and its slope. The `shape` is not differentiated."""
    u, k = jax.nn.sigmoid(-z), np.arange(_BETA_TERMS)
    factors = jnp.cumprod((2 * shape + k) / (shape + 1 + k))
    series = 1 + u * jnp.polyval(factors[::-1], u, unroll=_BETA_TERMS)
    log_density = shape * (2 * jnp.log1p(-u) - z) - log_beta(shape, shape)
    return log_density + jnp.log(series / shape), -shape / series


@_logistic_tail.defjvp
def _logistic_tail_jvp(primals: Any, tangents: Any) -> Any:
    (value, slope), (shape, z) = _logistic_tail(*primals), primals
    bend = -slope * (shape * jnp.tanh(z / 2) + slope)
    return (value, slope), (slope * tangents[1], bend * tangents[1])


def normal_tail(z: Array) -> tuple[Array, Array]:
    return _normal_tail(jnp.where(z < 0, -z, z))[0], z < 0


@jax.custom_jvp
@jax.jit
def _normal_tail(z: Array) -> tuple[Array, Array]:
    """The log probability above z ≥ 0, and how far the mean there is beyond z."""
    far, near, beyond = z > _NORMAL_SERIES, jnp.minimum(z, _NORMAL_SERIES), jnp.maximum(z, 1.0)
    rest: Any = 1.0
    for odd in range(15, 2, -2):
        rest = 1 - odd * rest * (1 / beyond**2)
    series = 1 - rest * (1 / beyond**2)
    factor = jnp.where(far, series / beyond, erfc(near / math.sqrt(2)) / 2)
    hazard = jnp.exp(-(near**2) / 2 - HALF_LOG_2PI) / factor
    value = jnp.log(factor) - jnp.where(far, z**2 / 2 + HALF_LOG_2PI, 0.0)
    return value, jnp.where(far, rest / (beyond * series), hazard - z)


@_normal_tail.defjvp
def _normal_tail_jvp(primals: Any, tangents: Any) -> Any:
    (value, excess), (z,), (tangent,) = _normal_tail(*primals), primals, tangents
    return (value, excess), (-(z + excess) * tangent, ((z + excess) * excess - 1) * tangent)


def exponential_tail(log_x: Array) -> tuple[Array, Array]:
    """That of the logarithm of a standard exponential variable."""
    x = jnp.exp(jnp.minimum(log_x, _LOG_LARGEST))
    small = jnp.minimum(x, 0.02)
    return jnp.where(x < 0.01, log_x - small / 2 + small**2 / 24 - small**4 / 2880, -x), x < 0.01


def _gamma_side(shape: Any, log_x: Array) -> tuple[Array, Array]:
    """That of the logarithm of a gamma variable, whose small `shape` is not differentiated."""
    lower = log_x < jnp.log(jnp.maximum(_GAMMA_SERIES, shape))
    return _gamma_tail(shape, jnp.minimum(log_x, _LOG_LARGEST), lower)[0], lower


@jax.custom_jvp
@jax.jit
def _gamma_tail(shape: Array, log_x: Array, lower: Array) -> tuple[Array, Array, Array]:
    """The log probability; its slope; and x, which the next derivative needs."""
    x = jnp.exp(log_x)
    series, fraction = jnp.ones_like(x), x
    inverses = 1 / (shape + np.arange(_TERMS + 1))  # each division apart would compile apart
    for k in range(_TERMS, 0, -1):
        series = 1 + series * x * inverses[k]
    for k in range(_DEPTH, 0, -1):
        fraction = x + 2 * k - 1 - shape - k * (k - shape) / fraction
    slope = jnp.where(lower, shape / series, -fraction)
    return shape * log_x - x - log_gamma(shape) - jnp.log(abs(slope)), slope, x


@_gamma_tail.defjvp
def _gamma_tail_jvp(primals: Any, tangents: Any) -> Any:
    value, slope, x = _gamma_tail(*primals)
    bend = jnp.where(x > 1e6, -x, slope * (primals[0] - x - slope))  # which cancels out there
    return (value, slope, x), tuple(each * tangents[1] for each in (slope, bend, x))
