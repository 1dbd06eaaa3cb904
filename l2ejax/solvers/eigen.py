"""Eigenvalues of many small symmetric matrices, where LAPACK's cost is mostly that of a call."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.place import numpy_rules

_LARGEST, _FEWEST = 14, 32
"""Rotations win up to this order, once there are so many matrices to fill the vector units."""
_SWEEPS, _SLIGHT, _ROUNDING = 12, 1e-7, 1e-15
"""An entry that is slight beside its two diagonal ones changes the values by its square."""


def eigh(matrices: Arr) -> tuple[Arr, Arr]:
    """The values, in any order, and the vectors of matrices whose entries are near 1 or under."""
    if library(matrices) is not np:
        return _traced(matrices)
    finite = np.isfinite(matrices)
    if finite.all():
        return np.linalg.eigh(matrices)
    values, vectors = np.linalg.eigh(np.where(finite, matrices, 0))  # LAPACK would raise
    return np.where(finite.all((-2, -1))[..., None], values, np.nan), vectors


@jax.custom_batching.custom_vmap
def _traced(matrices: Array) -> tuple[Array, Array]:
    *batch, order, _ = matrices.shape
    if order == 2:
        a, b, d = matrices[..., 0, 0], matrices[..., 1, 0], matrices[..., 1, 1]
        tangent = _tangent(a, b, d)[..., None]
        turn = jnp.eye(2) + tangent[..., None] * jnp.array([[0.0, 1.0], [-1.0, 0.0]])
        values = jnp.stack([a, d], -1) + tangent * b[..., None] * jnp.array([-1.0, 1.0])
        return values, turn / jnp.sqrt(1 + tangent[..., None] ** 2)
    if not 2 < order <= _LARGEST or math.prod(batch) < _FEWEST:
        vectors, values = jax.lax.linalg.eigh(matrices, symmetrize_input=False)
        return values, vectors
    even = order + order % 2
    lower = jnp.where(np.tri(order, dtype=bool), matrices, matrices.mT).reshape(-1, order, order)
    padded = jnp.pad(lower.transpose(1, 2, 0), [(0, even - order)] * 2 + [(0, 0)])
    diagonal, vectors = _jacobi(padded)
    values = diagonal[np.arange(order), np.arange(order)].T.reshape(*batch, order)
    return values, vectors[:order, :order].T.reshape(matrices.shape)


@_traced.def_vmap
def _all_at_once(_: int, __: Any, matrices: Array) -> Any:
    with numpy_rules():  # a user's `vmap` calls this under their own setting
        return _traced(matrices), (True, True)


def _tangent(a: Array, b: Array, d: Array) -> Array:
    """Of the least rotation that makes [[a, b], [b, d]] diagonal."""
    gap = (d - a) / 2
    root = jnp.sqrt(gap**2 + b**2) + 1e-150
    return b / (gap + jnp.where(gap < 0, -root, root))


def _jacobi(matrices: Array) -> tuple[Array, Array]:
    """Along the last axis. Each round turns half of the rows against the others, who then move
    on as in a tournament (Brent and Luk 1985). After a sweep all are back in their places.
    """
    order = len(matrices)
    half, identity = order // 2, np.eye(order)[..., None]
    upper, lower = np.arange(half), np.arange(half, order)

    def round_(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrices, vectors = state
        corners = matrices[upper, upper], matrices[upper, lower], matrices[lower, lower]
        tangent = _tangent(*corners)[:, None]
        cosine = jax.lax.rsqrt(1 + tangent**2)

        def turned(rows: Array) -> Array:
            first = cosine * rows[:half] - cosine * tangent * rows[half:]
            second = cosine * tangent * rows[:half] + cosine * rows[half:]
            return jnp.concatenate([first[:1], second[:1], first[1:-1], second[1:], first[-1:]])

        return turned(turned(matrices).swapaxes(0, 1)), turned(vectors)

    def sweep(state: tuple[Any, ...]) -> tuple[Any, ...]:
        return state[0] + 1, jax.lax.fori_loop(0, order - 1, round_, state[1])

    def unfinished(state: tuple[Any, ...]) -> Array:
        count, (now, _) = state
        diagonal = abs(now[np.arange(order), np.arange(order)])
        least = _SLIGHT**2 * diagonal * diagonal[:, None] + _ROUNDING**2
        return (count < _SWEEPS) & (now**2 * (1 - identity) > least).any()

    first = matrices, jnp.broadcast_to(identity, matrices.shape)
    return jax.lax.while_loop(unfinished, sweep, (0, first))[1]
