"""Effects for groups of rows, and the equations for them. No dummy is ever made.

The matrix is M = ZᵀWZ + P, where P has the random effects' precisions. The grouping with the most
effects is a block diagonal of M, and is eliminated first. That leaves a Schur complement S.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from operator import iadd
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

MOST_INVERTED = 2500
"""A larger S is solved by conjugate gradients, and its block diagonal stands for it in traces."""
_RIDGE = 1e-9
"""Two absorbed factors share a constant, which leaves S singular. This changes only the steps."""
_NUMBERS = 2**22


@dataclass(frozen=True, eq=False)
class Grouping:
    """One way to group the rows. Each level has an effect for each column of `values`."""

    name: str
    codes: np.ndarray
    count: int
    values: np.ndarray
    covaries: np.ndarray | None = None
    """Which pairs of a level's random effects have a covariance. None for absorbed effects."""

    @property
    def random(self) -> bool:
        return self.covaries is not None

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def size(self) -> int:
        return self.count * self.width

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """Its columns of Z."""
        index = (self.codes[:, None] * self.width + np.arange(self.width)).astype(np.int32)
        starts = np.arange(0, index.size + 1, self.width, dtype=np.int32)
        shape = len(index), self.size
        return sparse.csr_array((self.values.ravel(), index.ravel(), starts), shape)

    def totals(self, by_row: np.ndarray) -> np.ndarray:
        """The sum in each level."""
        return np.bincount(self.codes, by_row, self.count)

    def gathered(self, by_row: np.ndarray) -> np.ndarray:
        """Zᵀ times a vector or a matrix, with the axes (level, effect) first."""
        return (self.matrix.T @ by_row).reshape(self.count, self.width, *by_row.shape[1:])

    def scattered(self, effects: np.ndarray) -> np.ndarray:
        """Z times the same."""
        return self.matrix @ effects.reshape(self.size, *effects.shape[2:])

    def blocks(self, weight: np.ndarray) -> np.ndarray:
        """The diagonal blocks of ZᵀWZ."""
        return self.gathered(weight[:, None] * self.values)

    def quadratic(self, blocks: np.ndarray) -> np.ndarray:
        """zᵀBz for each row, with the B of its level."""
        return np.einsum("ij,ij->i", self.scattered(blocks), self.values)


def scattered(groupings: Sequence[Grouping], effects: Sequence[np.ndarray]) -> Any:
    """The sum of each row's effects."""
    return reduce(iadd, map(Grouping.scattered, groupings, effects)) if groupings else 0.0


def inverses(blocks: np.ndarray) -> np.ndarray:
    if blocks.shape[-1] == 2 and (determinants := _determinants(blocks)).min() > 0:
        return blocks[:, ::-1, ::-1].mT * [[1, -1], [-1, 1]] / determinants[:, None, None]
    return 1 / blocks if blocks.shape[-1] == 1 else np.linalg.inv(blocks)


def log_determinants(blocks: np.ndarray) -> np.ndarray:
    if blocks.shape[-1] > 2:
        return np.linalg.slogdet(blocks)[1]
    return np.log(np.abs(_determinants(blocks) if blocks.shape[-1] == 2 else blocks[:, 0, 0]))


def _determinants(pairs: np.ndarray) -> np.ndarray:
    return pairs[:, 0, 0] * pairs[:, 1, 1] - pairs[:, 0, 1] * pairs[:, 1, 0]


@dataclass(frozen=True, eq=False)
class Equations:
    """M, factorised. The groupings are in order of size, the largest first."""

    groupings: Sequence[Grouping]
    weight: np.ndarray
    precisions: Sequence[np.ndarray]
    """For each grouping, a matrix for each level. They are 0 for absorbed effects."""

    @cached_property
    def blocks(self) -> list[np.ndarray]:
        """The diagonal blocks of ZᵀWZ."""
        return [each.blocks(self.weight) for each in self.groupings]

    def solve(self, sides: Sequence[np.ndarray]) -> list[np.ndarray]:
        """M⁻¹ times arrays with the axes (level, effect, column), one for each grouping."""
        if len(sides) < 2:
            return list(map(np.matmul, self.own_inverses, sides))
        first, *others = (self._half.mT @ sides[0], *sides[1:])
        rest = np.vstack([each.reshape(len(each) * each.shape[1], -1) for each in others])
        rest = self._solve_rest(rest - self._cross.T @ first.reshape(self._cross.shape[0], -1))
        first = self._half @ (first - (self._cross @ rest).reshape(first.shape))
        return [
            first,
            *(rest[at].reshape(b.shape) for at, b in zip(self._places, others, strict=True)),
        ]

    @cached_property
    def variances(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """zᵀM⁻¹z for each row, and the diagonal blocks of M⁻¹."""
        if not self.groupings:
            return np.zeros(len(self.weight)), []
        first, *others = self.groupings
        if not others:
            return first.quadratic(self.own_inverses[0]), self.own_inverses
        inverse, halved = self._rest_inverse, first.scattered(self._half)
        index = self._rest.indices.reshape(len(first.codes), -1).T
        values = self._rest.data.reshape(len(first.codes), -1).T
        by_row, own = np.zeros(len(first.codes)), np.empty_like(self._half)
        for at, (left, of_left) in enumerate(zip(index, values, strict=True)):
            by_row += of_left**2 * inverse.diagonal()[left]
            for right, of_right in zip(index[:at], values[:at], strict=True):
                by_row += 2 * of_left * of_right * inverse[left, right]

        step = max(_NUMBERS // (first.width * inverse.shape[0]), 1) if self._dense else first.count
        for start in range(0, first.count, step):
            part = self._cross[start * first.width : (start + step) * first.width]
            joint = part @ inverse
            own[start : start + step] = _diagonal_blocks(joint, part, first.width)
            rows: Any = slice(None)
            if step < first.count:
                rows = np.flatnonzero(first.codes // step == start // step)
            for effect, of_first in enumerate(halved[rows].T):
                level = (first.codes[rows] - start) * first.width + effect
                for column, of_rest in zip(index[:, rows], values[:, rows], strict=True):
                    by_row[rows] -= 2 * of_first * of_rest * joint[level, column]

        own = self.own_inverses[0] + self._half @ own @ self._half.mT
        blocks = [own]
        for grouping, place in zip(others, self._places, strict=True):
            every = np.arange(place.start, place.stop).reshape(grouping.count, -1, 1)
            left, right = np.broadcast_arrays(every, every.mT)
            blocks.append(inverse[left.ravel(), right.ravel()].reshape(left.shape))
        return by_row + first.quadratic(own), blocks

    @property
    def log_determinant(self) -> float:
        found = -log_determinants(self.own_inverses[0]).sum()
        if len(self.groupings) == 1:
            return found
        if self._dense:
            return found + 2 * np.log(self._root.diagonal()).sum()
        return found + sum(log_determinants(each).sum() for each in self._rest_blocks)

    @cached_property
    def own_inverses(self) -> list[np.ndarray]:
        """The inverse of each diagonal block of M."""
        return [inverses(each) for each in map(np.add, self.blocks, self.precisions)]

    @cached_property
    def _half(self) -> np.ndarray:
        """L, where LLᵀ is the first of those."""
        first = self.own_inverses[0]
        return np.sqrt(first) if first.shape[-1] == 1 else np.linalg.cholesky(first)

    @cached_property
    def _places(self) -> list[slice]:
        """Where each of the other groupings is in S."""
        ends = list(accumulate((each.size for each in self.groupings[1:]), initial=0))
        return list(map(slice, ends, ends[1:]))

    @cached_property
    def _rest(self) -> sparse.csr_array:
        first, *more = (each.matrix for each in self.groupings[1:])
        return sparse.hstack([first, *more], "csr") if more else first

    @cached_property
    def _cross(self) -> Any:
        """Lᵀ times the block of M between the first grouping and the rest; dense if it is small."""
        first, rest = self.groupings[0], self._rest
        rows = first.matrix.indices.reshape(len(self.weight), -1, 1)
        columns = rest.indices.reshape(len(rows), 1, -1)
        values = self.weight[:, None] * first.scattered(self._half)
        values = values[..., None] * rest.data.reshape(columns.shape)
        index = tuple(each.ravel() for each in np.broadcast_arrays(rows, columns))
        cross = sparse.coo_array((values.ravel(), index), (first.size, rest.shape[1]))
        small = first.size * rest.shape[1] <= 8 * values.size and rest.shape[1] <= MOST_INVERTED
        return cross.toarray() if small else cross.tocsr()

    @cached_property
    def _own_blocks(self) -> list[np.ndarray]:
        """The diagonal blocks of M for the other groupings."""
        parts = zip(self.groupings[1:], self.blocks[1:], self.precisions[1:], strict=True)
        return [block + (prior if each.random else _RIDGE * block) for each, block, prior in parts]

    @cached_property
    def _corner(self) -> Any:
        """Their whole part of M."""
        corner = _block_diagonal(self._own_blocks)
        if len(self.groupings) == 2:
            return corner
        whole = self._rest.T @ (self._rest * self.weight[:, None])
        return corner + (whole - _block_diagonal(self.blocks[1:]))

    @cached_property
    def _dense(self) -> bool:
        """Whether to factorise S. For one grouping within another, it is its own block diagonal."""
        first, second, *more = self.groupings
        nested = sparse.issparse(self._cross) and self._cross.nnz <= first.size * second.width
        return self._rest.shape[1] <= MOST_INVERTED and (bool(more) or not nested)

    @cached_property
    def _root(self) -> np.ndarray:
        lost = self._cross.T @ self._cross
        complement = self._corner.toarray() - (lost.toarray() if sparse.issparse(lost) else lost)
        return linalg.cholesky(complement, overwrite_a=True, check_finite=False)

    @cached_property
    def _rest_blocks(self) -> list[np.ndarray]:
        """The diagonal blocks of S."""
        cross = sparse.csr_array(self._cross.T)
        return [
            own - _diagonal_blocks(cross[place], cross[place], own.shape[1])
            for own, place in zip(self._own_blocks, self._places, strict=True)
        ]

    @cached_property
    def _rest_inverse(self) -> Any:
        if not self._dense:
            return _block_diagonal([inverses(each) for each in self._rest_blocks])
        upper = linalg.lapack.dpotri(self._root)[0]
        return np.ascontiguousarray(upper + np.triu(upper, 1).T)

    def _solve_rest(self, sides: np.ndarray) -> np.ndarray:
        if self._dense:
            return linalg.cho_solve((self._root, False), sides, check_finite=False)

        def times(vector: np.ndarray) -> np.ndarray:
            return self._corner @ vector - self._cross.T @ (self._cross @ vector)

        complement, found = LinearOperator(self._corner.shape, times), np.empty(sides.shape)
        for at, side in enumerate(sides.T):
            found[:, at] = cg(complement, side, rtol=1e-8, maxiter=2000, M=self._rest_inverse)[0]
        return found


def _block_diagonal(stacks: Sequence[np.ndarray]) -> sparse.csr_array:
    parts = [sparse.bsr_array((s, np.arange(len(s)), np.arange(len(s) + 1))) for s in stacks]
    return sparse.csr_array(sparse.block_diag(parts) if len(parts) > 1 else parts[0])


def _diagonal_blocks(left: Any, right: Any, width: int) -> np.ndarray:
    """Those of left @ rightᵀ, where either may be sparse."""
    every = range(width)
    sums = [[(left[i::width] * right[j::width]).sum(1) for j in every] for i in every]
    return np.moveaxis(np.array(sums), -1, 0)
