"""What stands for the inverse Hessian, in a solver that forms none.

Correlated columns, of X or of y, would otherwise cost L-BFGS thousands of steps. Array code.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpyro.distributions import constraints

from l2ejax.criteria.evaluation import design_of, scores
from l2ejax.designs.linear import LinearDesign
from l2ejax.designs.sparse import Sparse
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.layers import layers
from l2ejax.models.matrices import whitener
from l2ejax.models.space import Space
from l2ejax.search.problem import HESSIAN_LIMIT

_SCALE_ROWS = 1024
_RIDGE = 1e-10


@dataclass(frozen=True, eq=False)
class _Block:
    """Coordinates of θ that form matrices, each of which is multiplied by a factor."""

    positions: np.ndarray
    """With the axes (matrix, row, column). An entry that is always 0 has the position `size`."""
    size: int

    @cached_property
    def _order(self) -> np.ndarray:
        order = np.arange(self.size + 1)
        order[self.positions.ravel()] = self.size + np.arange(self.positions.size)
        return order[:-1]

    @cached_property
    def on_diagonal(self) -> np.ndarray:
        """Which coordinates of θ are on that of a matrix."""
        return np.isin(np.arange(self.size), np.diagonal(self.positions, 0, 1, 2))

    def matrices(self, vectors: Arr) -> Arr:
        """From the axes (member, start, coordinate, vector), with three in place of the third."""
        xp = library(vectors)
        return xp.concatenate([vectors, xp.zeros_like(vectors[:, :, :1])], 2)[:, :, self.positions]

    def times(self, factor: Arr, vectors: Arr) -> Arr:
        xp, groups, own = library(factor, vectors), vectors.shape[:2], self.matrices(vectors)
        found = factor @ own.reshape(*own.shape[:4], -1)
        found = found.reshape(*groups, -1, vectors.shape[-1])
        return xp.concatenate([vectors, found], 2)[:, :, self._order]


class _Blocks(NamedTuple):
    of_x: list[tuple[_Block, int]]
    """The coefficients of predictors that read the same columns, and the number of the first."""
    of_y: list[tuple[_Block, int]]
    """A covariance's Cholesky factor beside its location, and its order."""


class Metric(NamedTuple):
    """FFᵀ, where F multiplies by `scale` and then each of the `_Blocks` by its factor."""

    of_x: list[Arr]
    """Those factors, by member. A covariance's is read from θ, and so moves with it."""
    scale: Arr
    """With the axes (member, start, coordinate)."""

    @classmethod
    def of(
        cls, space: Space, theta: Arr, fixed: Params, rows: Rows, weight: Arr, ordinary: Arr
    ) -> "Metric":
        """Such that F moves a typical row's log density by about 1 in any direction.

        Args:
            weight: For each start, weights that replace the rows' own; or None.
            ordinary: The rows that show how the columns of X are related.
        """
        blocks, of_x = _blocks(space), []
        if blocks.of_x and not isinstance(rows.x, Sparse):
            features = LinearDesign.of(space).features(rows.x, [at for _, at in blocks.of_x])
            of_x = [_decorrelating(each, rows.weight * ordinary) for each in features]
        found = cls(of_x, library(theta).ones_like(theta))
        with_units = np.flatnonzero(~space.unitless)
        if len(of_x) == len(blocks.of_x) and any(
            np.isin(with_units, each.positions).all() for each, _ in blocks.of_y
        ):
            return found  # a covariance's factor has all the units in it
        return found._replace(scale=found._typical(space, theta, fixed, rows, weight))

    def times(self, space: Space, theta: Arr, vectors: Arr) -> Arr:
        """At θ, for vectors with the axes (member, start, coordinate, vector)."""
        factors, unit = self._at(space, theta)
        found = _transposed(factors, unit * vectors) * self.scale[..., None] ** 2
        for block, factor in factors:
            found = block.times(factor, found)
        return unit * found

    def _at(self, space: Space, theta: Arr) -> tuple[list[tuple[_Block, Arr]], Arr]:
        """The factors, and the derivative of each coordinate in the entry that it stands for."""
        xp, blocks = library(theta), _blocks(space)
        factors = [(blocks.of_x[at][0], each) for at, each in enumerate(self.of_x)]
        unit = xp.ones_like(theta)
        for block, size in blocks.of_y:
            entries = xp.where(block.on_diagonal, xp.exp(theta), theta)
            factors.append((block, block.matrices(entries[..., None])[..., :size, 0]))
            unit = xp.where(block.on_diagonal, 1 / entries, unit)
        return factors, unit[..., None]

    def _typical(self, space: Space, theta: Arr, fixed: Params, rows: Rows, weight: Arr) -> Arr:
        """One over the root mean square of the likelier rows' scores, after the blocks."""
        some = np.s_[:, :: max(rows.weight.shape[1] // _SCALE_ROWS, 1)]
        weight = (rows.weight[:, None] if weight is None else weight)[:, *some]
        terms = scores(space, theta, fixed, rows := rows.take(some))
        xp, each = library(terms), design_of(space).each(rows.x, terms.slopes)
        usable = xp.isfinite(each).all(-1) & xp.isfinite(terms.log_f) & (weight > 0)
        log_f = xp.where(usable, terms.log_f, -np.inf)
        below = (log_f - log_f.max(-1, keepdims=True)) / math.sqrt(space.dimension)
        pull, (factors, unit) = (weight * xp.exp(below / 2))[..., None, :], self._at(space, theta)
        each = _transposed(factors, unit * xp.where(pull > 0, each.mT, 0))
        information = xp.maximum((pull * each**2).sum(-1) / pull.sum(-1), 0.1 * space.unitless)
        return xp.where(information > 0, information**-0.5, 1.0)


def _transposed(factors: list[tuple[_Block, Arr]], vectors: Arr) -> Arr:
    for block, factor in reversed(factors):
        vectors = block.times(factor.mT, vectors)
    return vectors


def _decorrelating(features: Arr, weight: Arr) -> Arr:
    """A factor of the inverse of the features' mean products."""
    xp = library(features, weight)
    features = xp.where(weight[:, None, None] > 0, features, 0)
    size = abs(features).max(-1, keepdims=True)
    size = xp.where(size > 0, size, 1)
    features = features / size * xp.sqrt(weight / weight.sum(-1, keepdims=True))[:, None, None]
    products = features @ features.mT + _RIDGE * np.eye(features.shape[-2])
    return (whitener(products).mT / size)[:, :, None]


@lru_cache(maxsize=256)
def _blocks(space: Space) -> _Blocks:
    design, every, found = LinearDesign.of(space), np.arange(space.size), _Blocks([], [])
    columns = np.arange(space.layout.columns or 0)
    alike: dict[Any, list[int]] = {}
    for at, (term, own) in enumerate(zip(design.terms, design.positions, strict=True)):
        if 1 < len(own) <= HESSIAN_LIMIT:
            alike.setdefault((term.constant, *columns[term.columns]), []).append(at)
    for each in alike.values():
        positions = np.stack([design.positions[at] for at in each], -1)
        found.of_x.append((_Block(positions[None], space.size), each[0]))

    for name, slot in space.slots.items():
        if slot.parameter.constraint is not constraints.positive_definite:
            continue
        size, own = slot.parameter.shape[-1], every[slot.theta].reshape(-1, slot.theta_shape[-1])
        positions = np.full((len(own), size, size), space.size)
        row, column = np.hstack([np.tril_indices(size, -1), np.diag_indices(size)])
        positions[:, row, column] = own
        if name == layers(space.model)[-1].spread:
            positions = np.dstack([positions, _located(space, design, len(own), size)])
        found.of_y.append((_Block(positions, space.size), size))
    return found


def _located(space: Space, design: LinearDesign, count: int, size: int) -> np.ndarray:
    """The coordinates that move a vector y, with the axes (covariance, value of y, coordinate)."""
    location = space.positions(name for name in space.slots if name == space.model.location)
    every = design.positions or location[:, None]
    own = [each for each in every if len(each) == len(every[0])]
    if len(own) % (count * size) or not np.size(own):
        return np.zeros((count, size, 0), int)
    by_value = np.reshape(own, (count, -1, size, len(own[0]))).swapaxes(1, 2)
    return by_value.reshape(count, size, -1)
