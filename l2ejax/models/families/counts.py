"""Sums of f^(1+α) over the counts that are cheap enough to take once a row."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.models.families.incomplete import exponential_tail, log_between

_DEPTH = 28.0
"""A sum within an interval leaves out tails of mass exp(−_DEPTH)."""
_LATTICE = 48
_HEAD = 24
_TAIL = 48
# Euler–Maclaurin at a midpoint, in central differences of order 1, 3, 5 and 7.
_CORRECTIONS = (1 / 24, -17 / 5760, 367 / 967680, -27859 / 464486400)


def lattice(mean: Any, deviation: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """Evenly spaced counts that cover a bell-shaped distribution, and their spacing.

    By Poisson's summation formula, the sum of every h-th term of a smooth bell, times h, is the
    whole sum to many digits while h is under its width.
    """
    step = xp.maximum(xp.ceil(deviation / 3.4), 1.0)
    first = xp.maximum(xp.round(mean - step * (_LATTICE / 2 - 2)), 0.0)
    return first + step * np.arange(_LATTICE), step


def long_tailed_terms(first: int, low: Any, high: Array) -> tuple[Array, Array]:
    """Points and weights for a sum from k = `first`, where `low` and `high` enclose all the mass.

    The leading terms are added, and the rest integrated in log k. A few weights are negative.
    """
    head_weights, points, weights = _rule()
    start = jnp.log(jnp.maximum(low, first + _HEAD - 0.5))
    width = jnp.maximum(jnp.log(high) - start, 0.0)
    start, width = jax.lax.stop_gradient((start, width))
    tail = jnp.exp(start + width * points)
    head = first + np.arange(len(head_weights), dtype=float)
    return jnp.append(head, tail), jnp.append(head_weights, width * weights * tail)


def long_tailed_sum(
    log_term: Callable[[Any, bool], Array], terms: tuple[Array, Array], alpha: Array
) -> Array:
    """log Σ f^(1+α) over those. `log_term(k, large)` is log f(k), and a `large` k is past 20."""
    (head, tail), (head_weights, weights) = ((each[:-_TAIL], each[-_TAIL:]) for each in terms)
    leading, rest = (1 + alpha) * log_term(head, False), (1 + alpha) * log_term(tail, True)
    top = jax.lax.stop_gradient(jnp.maximum(leading.max(), rest.max()))
    total = jnp.sum(head_weights * jnp.exp(leading - top))
    return top + jnp.log(total + jnp.sum(weights * jnp.exp(rest - top)))


def enclosure(mean: Any, dispersion: Any, depth: Any) -> tuple[Array, Array]:
    """Counts beyond which a negative binomial has tails of mass exp(−`depth`).

    Its rate is gamma and the count Poisson given that, so the tails of each are bounded in turn.
    """
    reach = jnp.sqrt(2 * depth * dispersion)
    slow = mean * jnp.exp(-reach - depth * dispersion)
    fast = mean * (1 + reach + depth * dispersion)
    return slow - jnp.sqrt(2 * depth * slow), fast + jnp.sqrt(2 * depth * fast) + depth


def sums_within(
    log_term: Callable[[Any], Array], log_mean: Array, dispersion: Any, ends: Any, alpha: Any
) -> tuple[Array, Array]:
    """log Σf and log Σf^(1+α) between two ends, for a negative binomial or a limit of one."""
    mean, (low, high) = jnp.exp(jnp.minimum(log_mean, 300.0)), ends

    def of_positives() -> Array:
        """The chance of a 0 is exp(−x), so this is that of an exponential variable under x."""
        excess = jnp.maximum(mean * dispersion, 1e-30)
        log_x = log_mean + jnp.log(jnp.log1p(excess) / excess)
        return log_between(exponential_tail, (-jnp.inf, log_x), 0.0, 1.0)

    summed = partial(_summed, log_term, mean, dispersion, low, high, alpha)
    positives = (low > 0) & (low <= 1) & (high == jnp.inf)
    return jax.lax.cond(positives, of_positives, lambda: summed()[0]), summed()[1]


def _summed(
    log_term: Callable[[Any], Array], mean: Array, dispersion: Any, low: Any, high: Any, alpha: Any
) -> tuple[Array, Array]:
    """The terms at each end are added, and those between are integrated in log k."""
    end_weights, points, weights = _rule()
    mean, dispersion = jax.lax.stop_gradient((mean, dispersion))
    least, most = enclosure(mean, dispersion, _DEPTH)
    low, high = jnp.ceil(jnp.maximum(low, 0.0)), jnp.floor(high)
    # An interval in a tail loses its mass no more slowly than the whole does from its mean.
    first = jnp.maximum(low, jnp.floor(least - jnp.maximum(mean - high, 0)))
    last = jnp.minimum(high, jnp.ceil(most + jnp.maximum(low - mean, 0)))
    index = np.arange(len(end_weights))
    count, start = last - first + 1, jnp.log(first + _HEAD - 0.5)
    long = count > 2 * len(index)
    width = jnp.where(long, jnp.log(last - _HEAD + 0.5) - start, 0.0)
    middle = jnp.exp(start + width * points)
    log_f = log_term(jnp.concatenate([first + index, jnp.maximum(last - index, first), middle]))
    head, foot = (jnp.where(long, end_weights, index < count - by) for by in (0, len(index)))
    weight = jnp.concatenate([head, foot, width * weights * middle])
    top = jax.lax.stop_gradient(jnp.max(log_f, where=weight > 0, initial=-1e300))
    below = jnp.where(weight != 0, log_f - top, 0.0)
    share, power = (p * top + jnp.log(jnp.sum(weight * jnp.exp(p * below))) for p in (1, 1 + alpha))
    return jnp.where(count > 0, share, -jnp.inf), jnp.where(count > 0, power, -jnp.inf)


@cache
def _rule() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    reach = len(_CORRECTIONS)
    head = np.r_[np.ones(_HEAD), np.zeros(reach)]
    for m, coefficient in enumerate(_CORRECTIONS, 1):
        head[_HEAD - m : _HEAD + m] += coefficient * np.diff(np.eye(2 * m), 2 * m - 1, axis=0)[0]
    points, weights = np.polynomial.legendre.leggauss(_TAIL)
    return head, (points + 1) / 2, weights / 2


def poisson_draw(key: Array, rate: Array) -> Array:
    """One Poisson draw. JAX's own works in float32, which distorts it at large rates."""
    first, second = jax.random.split(key)
    z = jax.random.normal(first)
    large = jnp.round(rate + jnp.sqrt(rate) * z + (z**2 - 1) / 6)
    return jnp.where(rate > 1e4, large, jax.random.poisson(second, jnp.minimum(rate, 1e4)))
