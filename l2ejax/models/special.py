"""Special functions that stay accurate where the plain ones cancel, and are quick to compile."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.arrays import Arr, library, repeated
from l2ejax.models.array_code import special

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_SHIFT = 8
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


@partial(jax.jit, static_argnums=1)
def stirling_series(x: Array, order: int = 0) -> Array:
    """`stirling_error`, or a derivative of it, for x ≥ 8."""
    u = 1 / x
    total: Any = 0.0
    for index, term in reversed(list(enumerate(_STIRLING))):
        total = total * u**2 + term * math.perm(2 * index + order, order)
    return (-1) ** order * total * u ** (order + 1)


def stirling_error(x: Any) -> Array:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π."""
    return _stirling_derivative(0, jnp.asarray(x, float))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)  # so that nested derivatives and maps trace it once
def _stirling_derivative(order: int, x: Array) -> Array:
    """A small x is raised by Γ(x + 1) = xΓ(x). JAX's own polygamma takes seconds to compile."""
    small = x < _SHIFT
    raised = jnp.where(small, x + _SHIFT, x)
    if order == 0:
        pair = x * (x + 7)
        product = (x + 7) * (pair + 6) * (pair + 10) * (pair + 12)
        steps = (x + 0.5) * jnp.log(raised / x) + jnp.log(raised**7 / product) - _SHIFT
    else:
        low, high = 1 / x, 1 / raised
        inner = sum((1 / (x + step)) ** order for step in range(1, _SHIFT))
        poles = math.factorial(order - 1) * ((low**order + high**order) / 2 + inner)
        if order == 1:
            steps = jnp.log(raised * low) - poles
        else:
            ends = math.factorial(order - 2) * (high ** (order - 1) - low ** (order - 1))
            steps = (-1) ** order * (ends + poles)
    return stirling_series(raised, order) + jnp.where(small, steps, 0.0)


@_stirling_derivative.defjvp
def _stirling_jvp(order: int, x: tuple[Array], tangent: tuple[Array]) -> tuple[Array, Array]:
    return _stirling_derivative(order, *x), _stirling_derivative(order + 1, *x) * tangent[0]


def log_gamma(x: Any) -> Array:
    """log Γ(x) for x > 0, with derivatives that are quick to compile."""
    return (x - 0.5) * jnp.log(x) - x + HALF_LOG_2PI + stirling_error(x)


def log_gamma_ratio(x: Any, a: Any) -> Array:
    """log Γ(x + a) − log Γ(x) − a log x, which tends to 0 as x grows."""
    return (x + a - 0.5) * jnp.log1p(a / x) - a + stirling_error(x + a) - stirling_error(x)


@jax.jit
def log_beta(a: Any, b: Any) -> Array:
    """log B(a, b)."""
    main = -(a - 0.5) * jnp.log1p(b / a) - (b - 0.5) * jnp.log1p(a / b) - 0.5 * jnp.log(a + b)
    return main + HALF_LOG_2PI + stirling_error(a) + stirling_error(b) - stirling_error(a + b)


@jax.custom_jvp
@jax.jit
def exp_excess(r: Array) -> Array:
    """eʳ − 1 − r, from one exponential. XLA's `expm1` costs several."""
    series = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040 + r / 40320)))
    return jnp.where(abs(r) < 0.04, r * r * (1 / 2 + r * (1 / 6 + r * series)), jnp.exp(r) - 1 - r)


exp_excess.defjvps(lambda tangent, _, r: (jnp.exp(r) - 1) * tangent)


def whole_stirling_error(k: Array) -> Array:
    """`stirling_error` for whole k ≥ 1, without a logarithm."""
    few = np.arange(1.0, _SHIFT + 1)
    table = np.cumsum(np.log(few)) - (few + 0.5) * np.log(few) + few - HALF_LOG_2PI
    small = jnp.asarray(table).at[jnp.minimum(k, _SHIFT).astype(np.int32) - 1]
    return jnp.where(k < _SHIFT, small.get(mode="clip"), stirling_series(k))


def log_gamma_kernel(shape: Any, log_ratio: Any, error: Any = stirling_error) -> Array:
    """log(xᵏ e⁻ˣ / Γ(k)) for k = `shape`, from log(x/k)."""
    return 0.5 * jnp.log(shape) - HALF_LOG_2PI - error(shape) - shape * exp_excess(log_ratio)


def level_pair(t: Arr) -> tuple[Arr, Arr]:
    """The two solutions of eᵛ − v = eᵗ − t, the lower first. One of them is t. Array code."""
    xp = library(t)
    height = xp.clip(xp.expm1(xp.minimum(t, 600.0)) - t, 1e-30, 1e260)
    root = xp.sqrt(2 * height)

    def newton(v: Arr) -> Arr:
        return v - (xp.expm1(v) - v - height) / xp.expm1(v)

    other = repeated(newton, xp.where(t > 0, -root - height, xp.log1p(root + height)), 6)
    return xp.minimum(t, other), xp.maximum(t, other)


def extreme_value_tail(t: Array, mode: Any) -> Array:
    """P(g(W) ≤ g(w)) for an exponential W, g(w) = w^mode·e⁻ʷ and t = log(w/mode)."""
    low, high = level_pair(t)
    return -jnp.expm1(-mode * jnp.exp(low)) + jnp.exp(-mode * jnp.exp(high))


def log1p_square(z: Array) -> Array:
    """log(1 + z²), with finite derivatives for any finite z."""
    excess = jnp.maximum(jnp.abs(z) * 1e-30, 1.0)
    held = jax.lax.stop_gradient(excess)  # keeps the tangents of the logarithm near 1
    return jnp.log1p(jnp.clip(z, -1e30, 1e30) ** 2) + 2 * (jnp.log(excess / held) + jnp.log(held))


def upper_gamma(shape: Any, x: Arr) -> Arr:
    """The regularised upper incomplete gamma function, for any x up to infinity. Array code."""
    return special(shape, x).gammaincc(shape, library(x).minimum(x, 1e100))


@jax.custom_jvp
@jax.jit
def cholesky_pair(matrix: Array) -> tuple[Array, Array]:
    """The lower Cholesky factor and its inverse, whose derivatives are matrix products.

    Batched LAPACK calls wait on XLA's thread pool from inside it, and can hang.
    """
    size = len(matrix)
    index = jnp.arange(size)[:, None]

    def eliminate(k: Array, system: Array) -> Array:
        inverse_root = jax.lax.rsqrt(system[k, k])
        row, column = system[k, None] * inverse_root, system[:, k, None] * inverse_root
        return jnp.where(index > k, system - column * row, jnp.where(index == k, row, system))

    system = jax.lax.fori_loop(0, size, eliminate, jnp.hstack([matrix, jnp.eye(size)]))
    return jnp.tril(system[:, :size].T), system[:, size:]


@cholesky_pair.defjvp
def _cholesky_pair_jvp(matrix: tuple[Array], tangent: tuple[Array]) -> Any:
    factor, inverse = cholesky_pair(*matrix)
    half = np.tri(len(factor)) - np.eye(len(factor)) / 2
    change = inverse @ ((tangent[0] + tangent[0].T) / 2) @ inverse.T * half
    return (factor, inverse), (factor @ change, -change @ inverse)
