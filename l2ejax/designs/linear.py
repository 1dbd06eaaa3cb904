"""A row's coordinates are its linear predictors, and then the parts of θ that all rows share.

A row is differentiated in those alone. Products with X then give the gradient and the Hessian.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import row_sums
from l2ejax.designs.sparse import Sparse
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Space

Entries = dict[tuple[int, ...], Arr]
"""A tensor in the rows' coordinates, as an array (member, start, row) for each index. A symmetric
matrix needs only its upper triangle."""


class Coordinates(NamedTuple):
    """What a kernel differentiates. It does not depend on the number of columns."""

    predictors: tuple[str, ...]
    """The parameters that hold the linear predictors."""
    shared: Space
    """The other free parameters, in the model that has no columns."""

    @property
    def size(self) -> int:
        declared = self.shared.model.declare(self.shared.layout)
        return sum(math.prod(declared[name].shape) for name in self.predictors) + self.shared.size

    @property
    def defaults(self) -> Params:
        """The values that are neither fitted nor given, which a kernel can take as constants."""
        space = self.shared
        return {
            name: np.float64(default)
            for name, (_, shape, default) in space.model.declare(space.layout).items()
            if default is not None and not shape and name not in space.fixed
        }

    def moved(self, params: Params, theta: Array, shift: Sequence[Array]) -> Params:
        """One row's `params` after a shift in each coordinate. `theta` is that of `shared`."""
        params, steps = params | self.defaults, iter(shift)
        for name in self.predictors:
            value = params[name]
            params[name] = value + jnp.array([next(steps) for _ in range(value.size)]).reshape(
                value.shape
            )
        return params | self.shared.constrain(tuple(theta[i] + by for i, by in enumerate(steps)))


class _Term(NamedTuple):
    """What one predictor's free coefficients multiply."""

    constant: bool
    columns: Any


@dataclass(frozen=True, eq=False)
class LinearDesign:
    """Array code. X has the axes (member, row, column), and θ (member, start, coordinate)."""

    coordinates: Coordinates
    terms: tuple[_Term, ...]
    positions: tuple[np.ndarray, ...]
    """In θ, of each predictor's coefficients."""
    shared: np.ndarray
    """In θ, of the other coordinates. They include those of a nonlinear mean."""
    held: np.ndarray
    """In θ, of those that are in `coordinates.shared`."""

    @property
    def size(self) -> int:
        """The number of a row's coordinates."""
        return len(self.terms) + len(self.shared)

    @staticmethod
    def identity(space: Space) -> "LinearDesign":
        """Every coordinate of θ is one of the row's, which reads its own x."""
        every = np.arange(space.size)
        return LinearDesign(Coordinates((), space), (), (), every, every)

    @staticmethod
    def of(space: Space) -> "LinearDesign":
        """With the model's predictors, if it has any."""
        linear = None if space.layout.columns is None else space.model.predicted
        if linear is None:
            return LinearDesign.identity(space)
        layout, every = space.layout._replace(columns=0), np.arange(space.size)
        declared, terms, positions = linear.model.declare(layout), [], []
        for predictor in (each for each in linear.predictors if not each.curve):
            outputs, parts = math.prod(declared[predictor.intercept].shape), []
            if intercept := space.slots.get(predictor.intercept):
                parts.append(every[intercept.theta].reshape(outputs, 1))
            columns: Any = slice(0)
            if coef := space.slots.get(predictor.coef):
                index = every[coef.theta].reshape(coef.theta_shape)
                index = np.moveaxis(index, predictor.axis, -1)
                parts.append(index.reshape(outputs, index.shape[-1]))
                chosen = predictor.columns
                columns = slice(None) if chosen is None else np.array(chosen, int)
            terms += [_Term(intercept is not None, columns)] * outputs
            positions += list(np.hstack([np.zeros((outputs, 0), int), *parts]))
        names = {name for each in linear.predictors for name in each[:3]}
        shared = Space(linear.model, layout, frozenset(declared.keys() & (space.fixed | names)))
        coordinates = Coordinates(tuple(each.intercept for each in linear.predictors), shared)
        others = np.setdiff1d(every, np.concatenate([[], *positions]))
        held = space.positions(shared.slots)
        return LinearDesign(coordinates, tuple(terms), tuple(positions), others, held)

    def compact(self, rows: Rows) -> Rows:
        """NumPy's rows, with their X `Sparse` if it suits that and only one predictor reads it."""
        alone = len(self.terms) == len(self.coordinates.predictors) == 1
        if not (alone and "coef" not in rows.known):
            return rows
        return rows._replace(known=rows.known | {PREDICTORS: Sparse.of(rows.x)})

    def summed(self, x: Arr, *tensors: Entries) -> list[Arr]:
        """The sums over the rows of scalars, vectors and matrices, with their axes in θ."""
        keys, columns = tuple(tuple(each) for each in tensors), x.shape[-1]
        arrays = [array for each in tensors for array in each.values()]
        xp, (lines, blocks, places) = library(x, arrays), _places(self, keys, columns)
        shape = np.broadcast_shapes(*{array.shape for array in arrays})
        arrays = [a if a.shape == shape else xp.broadcast_to(a, shape) for a in arrays]
        parts = [each[..., None] for each in row_sums(arrays)]
        parts += [arrays[at] @ x for at in lines]
        parts += _cross_products(x, [arrays[at] for at in blocks])
        flat = xp.concatenate(parts, -1)
        return [flat[..., place] for place in places]

    def total(self, x: Arr, weight: Arr, terms: Arr) -> Arr:
        """By member, the weighted sum of the rows' vectors or symmetric matrices."""
        if not self.terms:
            return (weight.reshape(*weight.shape, *[1] * (terms.ndim - 2)) * terms).sum(1)
        keys = combinations_with_replacement(range(terms.shape[-1]), terms.ndim - 2)
        return self.summed(x, {key: (weight * terms[..., *key])[:, None] for key in keys})[0][:, 0]

    def each(self, x: Arr, terms: Arr) -> Arr:
        """Row by row, the last axis of `terms` in θ. Further axes may come before that."""
        if not self.terms:
            return terms
        between = (..., *[None] * (terms.ndim - 4), slice(None))
        features = self.features(x, range(len(self.terms)))
        parts = [terms[..., at, None] * own.mT[between] for at, own in enumerate(features)]
        return self._in_order([*parts, terms[..., len(self.terms) :]])

    def touches(self, mask: np.ndarray) -> np.ndarray:
        """Which of a row's coordinates depend on the coordinates of θ in `mask`."""
        return np.append([mask[each].any() for each in self.positions], mask[self.shared]) > 0

    def features(self, x: Arr, predictors: Iterable[int]) -> list[Arr]:
        """For each of these, an array with the axes (member, 1, coefficient, row)."""
        xp, x = library(x), x.dense() if isinstance(x, Sparse) else x
        return [
            xp.concatenate([xp.ones((len(x), int(constant), x.shape[1])), x[..., columns].mT], 1)[
                :, None
            ]
            for constant, columns in map(self.terms.__getitem__, predictors)
        ]

    def _in_order(self, parts: list[Arr]) -> Arr:
        """The parts of θ, end to end, in its own order."""
        joined = library(parts).concatenate(parts, -1)
        return joined if self._order is None else joined[..., self._order]

    @cached_property
    def _order(self) -> np.ndarray | None:
        order = np.argsort(np.concatenate([*self.positions, self.shared]))
        return None if (np.diff(order) == 1).all() else order


def _cross_products(x: Arr, weights: list[Arr]) -> list[Arr]:
    """XᵀWX for each of these, with the axes (member, start, entry)."""
    if isinstance(x, Sparse) or not weights:
        return [x.cross_products(weight) for weight in weights]
    by_column = x.mT[:, None].copy()  # so that the rows are contiguous
    found = ((weight[..., None, :] * by_column) @ x[:, None] for weight in weights)
    return [each.reshape(*each.shape[:2], -1) for each in found]


@lru_cache(maxsize=256)
def _places(
    design: LinearDesign, tensors: tuple[tuple[tuple[int, ...], ...], ...], columns: int
) -> tuple[list[int], list[int], list[np.ndarray]]:
    """Which entries meet X once, and twice; and where each tensor is among all of the sums."""
    size, every = sum(map(len, (*design.positions, design.shared))), np.arange(columns)
    coordinate, column = np.zeros(size, int), np.full(size, -1)
    coordinate[design.shared] = len(design.terms) + np.arange(len(design.shared))
    for at, (term, own) in enumerate(zip(design.terms, design.positions, strict=True)):
        coordinate[own], column[own[term.constant :]] = at, every[term.columns]
    reading = set(coordinate[column >= 0])
    degree = np.array([sum(i in reading for i in key) for keys in tensors for key in keys])
    line = len(degree) + columns * (np.cumsum(degree > 0) - 1)
    block = line[-1] + columns + columns**2 * (np.cumsum(degree > 1) - 1)

    places, first = [], 0
    for keys in tensors:
        axes = len(keys[0])
        entries = np.zeros((design.size,) * axes, int)
        for at, key in enumerate(keys, first):
            entries[key] = entries[key if key[::-1] in keys else key[::-1]] = at
        own, first = entries[np.ix_(*[coordinate] * axes)], first + len(keys)
        left, right = (column[:, None] if axes > 1 else -1), (column if axes else -1)
        single = np.where((left < 0) & (right < 0), own, line[own] + np.maximum(left, right))
        places.append(
            np.where((left < 0) | (right < 0), single, block[own] + left * columns + right)
        )
    return np.flatnonzero(degree).tolist(), np.flatnonzero(degree > 1).tolist(), places
