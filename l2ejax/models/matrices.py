"""Linear algebra on stacks of positive definite matrices, as array code. A failure gives NaN."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from l2ejax.execution.arrays import Arr, library


def cholesky(matrix: Arr) -> Arr:
    if library(matrix) is np:
        return _or_nan(np.linalg.cholesky, matrix)
    return jnp.linalg.cholesky(matrix)


def solve(matrix: Arr, right: Arr) -> Arr:
    """matrix⁻¹ @ right, for the same leading axes."""
    if library(matrix, right) is np:
        return _or_nan(np.linalg.solve, matrix, right)
    return cho_solve((jnp.linalg.cholesky(matrix, symmetrize_input=False), True), right)


def _or_nan(function: Callable[..., np.ndarray], *stacks: np.ndarray) -> np.ndarray:
    """NumPy raises for a whole stack if one matrix fails, so such a stack is taken apart."""
    try:
        return function(*stacks)
    except np.linalg.LinAlgError:
        if stacks[0].ndim == 2:
            return np.full(stacks[-1].shape, np.nan)
        return np.stack([_or_nan(function, *parts) for parts in zip(*stacks, strict=True)])
