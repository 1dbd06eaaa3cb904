"""One proximal Newton step for a batch of weighted elastic nets that share their columns.

Each member minimises qᵀδ + δᵀHδ/2 + Σ absolute·|b + δ|, with H = Xᵀ diag(h) X + diag(ridge), by an
active set: guess the signs, solve for the coefficients that are not 0, and mend the guess. Zeros
are therefore exact, and correlated columns cost no extra steps.

It is in NumPy because the set of columns changes size at every step, which would recompile.
Arrays have axes (member, output, column) or (member, output, row), and `x` is (column, row).
"""

import numpy as np
from scipy.linalg.lapack import dposv

_NEARLY = 0.9
"""A column whose slope is this share of its threshold may enter in the course of the step."""
_FEWEST_ENTERING = 16
"""So many columns may enter in one step; or as many as are in, if the rows can determine them."""
_MOST_GUESSES = 40
"""Most steps need about four. Where these are too few, the next step carries on."""
_DAMPING = 1e-10
"""Of the curvature. It makes collinear columns solvable, and does not move the minimum."""
_DIRECT_WORK = 2**24
"""Rows × columns², up to which forming H is quicker than conjugate gradients."""
_REDUCTION, _MOST_PRODUCTS = 1e-6, 500
"""Conjugate gradients stop at this share of the squared residual, or after so many products."""


def newton_step(
    x: np.ndarray,
    curvature: np.ndarray,
    slope: np.ndarray,
    coef: np.ndarray,
    absolute: np.ndarray,
    ridge: np.ndarray,
) -> np.ndarray:
    """The coefficients that minimise the quadratic model, over the columns most likely to matter.

    Args:
        curvature: Each row's weighted h, with axes (member, output, output, row).
        slope: The gradient q at `coef`, with the ridge term in it.
        absolute: Each column's weight on its absolute value.
        ridge: Each column's weight on half of its square.
    """
    members, outputs, count = *coef.shape[:2], x.shape[1]
    flat, slope = coef.reshape(members, -1).copy(), slope.reshape(members, -1)
    chosen = _working_set(flat, slope, np.tile(absolute, outputs), count * outputs)
    output, column = np.divmod(chosen, len(x))
    small = count * outputs * chosen.shape[1] ** 2 <= _DIRECT_WORK
    hessian = (_Formed if small else _Applied)(x, curvature, output, column, ridge[column])
    at = np.arange(members)[:, None], chosen
    flat[at] = _minimum(hessian, slope[at], flat[at], absolute[column])
    return flat.reshape(coef.shape)


def combined(coef: np.ndarray, x: np.ndarray) -> np.ndarray:
    """coef @ x, without reading the columns that no member uses if those are most."""
    used = coef.any((0, 1))
    return product(coef[..., used], x[used]) if 4 * used.sum() < len(x) else product(coef, x)


def product(batch: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """batch @ matrix, in one pass over the matrix where NumPy would make one for each member."""
    members, outputs, size = batch.shape
    return (batch.reshape(members * outputs, size) @ matrix).reshape(members, outputs, -1)


def _working_set(
    coef: np.ndarray, slope: np.ndarray, absolute: np.ndarray, rank: int
) -> np.ndarray:
    """Per member, equally many positions: those in use, and then the steepest of the others."""
    used = (coef != 0) | (absolute == 0)
    count, near = used.sum(1), (~used & (np.abs(slope) > _NEARLY * absolute)).sum(1)
    room = np.maximum(np.minimum(count, abs(rank - count)), _FEWEST_ENTERING)
    size = max((count + np.minimum(near, room)).max(), 1)
    return np.argpartition(np.where(used, -np.inf, -np.abs(slope)), size - 1)[:, :size]


def _damping(diagonal: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    typical = np.einsum("kaan->k", curvature)[:, None]
    return _DAMPING * (diagonal + typical) + 1e-200


class _Formed:
    """H on each member's own few columns, as a matrix."""

    def __init__(
        self,
        x: np.ndarray,
        curvature: np.ndarray,
        output: np.ndarray,
        column: np.ndarray,
        ridge: np.ndarray,
    ):
        own = x[column]
        if curvature.shape[1] == 1:
            own *= np.sqrt(curvature[:, 0])
            self.matrix = own @ own.mT
        else:
            rows = curvature[np.arange(len(own))[:, None], output]
            blocks = np.moveaxis(rows, 2, 0) * own @ own.mT
            self.matrix = np.take_along_axis(blocks, output[None, :, None], 0)[0]
        self.diagonal = np.einsum("kjj->kj", self.matrix)  # a view
        self.diagonal += ridge + _damping(self.diagonal, curvature)

    def times(self, vector: np.ndarray) -> np.ndarray:
        return (self.matrix @ vector[..., None])[..., 0]

    def solve(self, free: np.ndarray, target: np.ndarray) -> np.ndarray:
        """H⁻¹·target on the `free` coordinates, and 0 on the others.

        If rounding leaves H indefinite, its diagonal still gives a way down.
        """
        found = np.zeros(free.shape)
        for member in np.flatnonzero(free.any(1)):  # LAPACK takes one size at a time
            at = np.flatnonzero(free[member])
            matrix = self.matrix[member].take(at, 0).take(at, 1).T
            _, solution, failed = dposv(matrix, target[member, at], lower=1, overwrite_a=1)
            found[member, at] = (
                target[member, at] / self.diagonal[member, at] if failed else solution
            )
        return found


class _Applied:
    """H through products with the columns that any member uses, so that it takes no memory."""

    def __init__(
        self,
        x: np.ndarray,
        curvature: np.ndarray,
        output: np.ndarray,
        column: np.ndarray,
        ridge: np.ndarray,
    ):
        used, place = np.unique(column, return_inverse=True)
        self.x, self.curvature = x if len(used) == len(x) else x[used], curvature
        self.at = np.arange(len(column))[:, None], output, place.reshape(column.shape)
        diagonal = product(np.einsum("kaan->kan", curvature), np.square(self.x).T)[self.at]
        self.ridge = ridge + _damping(diagonal, curvature)
        self.diagonal = diagonal + self.ridge

    def times(self, vector: np.ndarray) -> np.ndarray:
        spread = np.zeros((*self.curvature.shape[:2], len(self.x)))
        spread[self.at] = vector
        bent = np.einsum("kabn,kbn->kan", self.curvature, product(spread, self.x))
        return product(bent, self.x.T)[self.at] + self.ridge * vector

    def solve(self, free: np.ndarray, target: np.ndarray) -> np.ndarray:
        """As for `_Formed`, by conjugate gradients."""
        found, residual = np.zeros(free.shape), target * free
        direction = residual / self.diagonal
        first = size = _dot(residual, direction)
        for _ in range(_MOST_PRODUCTS):
            if not (busy := size > _REDUCTION * first).any():
                break
            bent = self.times(direction) * free
            length = busy * size / np.where(busy, _dot(direction, bent), 1)
            found, residual = found + length * direction, residual - length * bent
            scaled = residual / self.diagonal
            size, last = _dot(residual, scaled), np.where(busy, size, np.inf)
            direction = scaled + size / last * direction
        return found


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(first, second)[:, None]


def _minimum(
    hessian: _Formed | _Applied, slope: np.ndarray, coef: np.ndarray, absolute: np.ndarray
) -> np.ndarray:
    """Every guess lowers the objective or frees fewer coefficients, so none comes back."""
    smooth = absolute == 0
    free = smooth | (coef != 0) | (np.abs(slope) > absolute)
    for _ in range(_MOST_GUESSES):
        sign = np.sign(np.where(coef != 0, coef, -slope))
        direction = hessian.solve(free, -slope - absolute * sign)
        crosses = ~smooth & (sign * (coef + direction) < 0)
        zero_at = np.divide(-coef, direction, out=np.full(coef.shape, np.inf), where=crosses)

        # Stopping at the first zero is safe. Going on, and holding each at 0, is usually better.
        first = np.minimum(zero_at.min(1, keepdims=True), 1)
        length, least, bend = first, np.inf, np.zeros(coef.shape)
        for trial in (first, (1 + 3 * first) / 4, np.ones_like(first))[: 1 + 2 * crosses.any()]:
            move = np.where(zero_at <= trial, -coef, trial * direction)
            bent = hessian.times(move)
            change = _dot(slope + bent / 2, move) + _dot(absolute, abs(coef + move) - abs(coef))
            better, least = change < least, np.minimum(change, least)
            length, bend = np.where(better, trial, length), np.where(better, bent, bend)
        stopped = zero_at <= length
        coef, slope = np.where(stopped, 0, coef + length * direction), slope + bend

        entering = ~free & (np.abs(slope) > absolute) & free.any(1, keepdims=True)
        grown = (free | entering) & entering.any(1, keepdims=True)
        free = np.where(crosses.any(1, keepdims=True), free & ~stopped, grown)
        if not free.any():
            break
    return coef
