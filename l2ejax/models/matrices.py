"""Linear algebra on stacks of matrices, as array code. A matrix that fails gives NaN."""

import math
from collections.abc import Callable
from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from l2ejax.compiling import row_sums
from l2ejax.execution.arrays import Arr, library
from l2ejax.models.special import cholesky_pair

_SMALL = 8
"""Up to this order, LAPACK's cost is mostly that of a call for each matrix."""


def times(vectors: Arr, matrix: Arr) -> Arr:
    """Each vector @ its matrix. Along the last leading axes that share one, it is one product."""
    own = max((at + 1 for at, length in enumerate(matrix.shape[:-2]) if length > 1), default=0)
    shared = vectors.shape[own:-1]
    vectors = vectors.reshape(*vectors.shape[:own], math.prod(shared), vectors.shape[-1])
    found = vectors @ matrix.reshape(matrix.shape[:own] + matrix.shape[-2:])
    return found.reshape(found.shape[:own] + shared + found.shape[-1:])


def cholesky(matrix: Arr) -> Arr:
    return _or_nan(library(matrix).linalg.cholesky, matrix)


def whitener(matrix: Arr) -> Arr:
    """The inverse of the lower Cholesky factor."""
    if library(matrix) is np:  # an upper triangle is inverted with no exchange of rows
        return _or_nan(np.linalg.inv, cholesky(matrix).mT).mT
    return jnp.vectorize(cholesky_pair, signature="(d,d)->(d,d),(d,d)")(matrix)[1]


def solve(matrix: Arr, right: Arr) -> Arr:
    """matrix⁻¹ @ right, for positive definite matrices. Both have the same leading axes."""
    if library(matrix, right) is not np:
        if matrix.shape[-1] <= _SMALL:
            return _eliminated(matrix, right)
        return cho_solve((jnp.linalg.cholesky(matrix, symmetrize_input=False), True), right)
    unit = matrix.diagonal(0, -2, -1)[..., None] ** -0.5  # or the units would choose the pivots
    return unit * _or_nan(np.linalg.solve, matrix * unit * unit.mT, right * unit)


def gram_matrix(vectors: list[Arr], weight: Arr) -> Arr:
    """The weighted inner products of a few arrays, along their last axis."""
    xp = library(vectors, weight)
    if xp is np:
        stacked = np.stack(vectors, -2)
        return (stacked * weight[..., None, :]) @ stacked.mT
    left, right = np.triu_indices(len(vectors))
    sums = row_sums([weight * vectors[i] * vectors[j] for i, j in zip(left, right, strict=True)])
    return jnp.stack(sums, -1)[..., triangle_places(len(vectors))]


@lru_cache
def triangle_places(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix is, in its upper triangle read row by row."""
    places, (left, right) = np.zeros((size, size), int), np.triu_indices(size)
    places[left, right] = places[right, left] = np.arange(len(left))
    return places


def _eliminated(matrix: Arr, right: Arr) -> Arr:
    """By Gauss and Jordan, with the stack on the last axes, where it fills the vector units."""
    system, size = (
        jnp.moveaxis(jnp.concatenate([matrix, right], -1), (-2, -1), (0, 1)),
        matrix.shape[-1],
    )
    for k in range(size):
        row = system[k, 1:] / system[k, 0]
        others = (np.arange(size) != k).reshape(size, *[1] * row.ndim)
        system = jnp.where(others, system[:, 1:] - system[:, :1] * row, row)
    return jnp.moveaxis(system, (0, 1), (-2, -1))


def _or_nan(function: Callable[..., np.ndarray], *stacks: np.ndarray) -> np.ndarray:
    """NumPy raises for a whole stack if one matrix fails, so such a stack is taken apart."""
    try:
        return function(*stacks)
    except np.linalg.LinAlgError:
        if stacks[0].ndim == 2:
            return np.full(stacks[-1].shape, np.nan)
        return np.stack([_or_nan(function, *parts) for parts in zip(*stacks, strict=True)])
