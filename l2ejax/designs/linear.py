"""A row's coordinates are its linear predictors, and then the parts of θ that all rows share.

A row is differentiated in those alone. Products with X then give the gradient and the Hessian.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.arrays import Arr, library
from l2ejax.models.base import Params
from l2ejax.models.space import Space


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

    def moved(self, params: Params, theta: Array, shift: Sequence[Array]) -> Params:
        """One row's `params` after a shift in each coordinate. `theta` is that of `shared`."""
        params, steps = dict(params), iter(shift)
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
    """In θ, of the other coordinates."""

    @staticmethod
    def identity(space: Space) -> "LinearDesign":
        """Every coordinate of θ is one of the row's, which reads its own x."""
        return LinearDesign(Coordinates((), space), (), (), np.arange(space.size))

    @staticmethod
    def of(space: Space) -> "LinearDesign":
        """With the model's linear predictors, if it has any."""
        linear = None if space.layout.columns is None else space.model.linear
        if linear is None:
            return LinearDesign.identity(space)
        layout, every = space.layout._replace(columns=0), np.arange(space.size)
        declared, terms, positions = linear.model.declare(layout), [], []
        for predictor in linear.predictors:
            outputs, parts = math.prod(declared[predictor.intercept].shape), []
            if intercept := space.slots.get(predictor.intercept):
                parts.append(every[intercept.theta].reshape(outputs, 1))
            columns: Any = slice(0)
            if coef := space.slots.get(predictor.coef):
                index = every[coef.theta].reshape(coef.theta_shape)
                index = np.moveaxis(index, predictor.axis, -1)
                parts.append(index.reshape(outputs, index.shape[-1]))
                columns = slice(None) if predictor.columns is None else np.array(predictor.columns)
            terms += [_Term(intercept is not None, columns)] * outputs
            positions += list(np.hstack([np.zeros((outputs, 0), int), *parts]))
        names = {name for each in linear.predictors for name in each[:3]}
        shared = Space(linear.model, layout, space.fixed | names)
        coordinates = Coordinates(tuple(each.intercept for each in linear.predictors), shared)
        others = np.setdiff1d(every, np.concatenate(positions))
        return LinearDesign(coordinates, tuple(terms), tuple(positions), others)

    def vector(self, x: Arr, slopes: Arr) -> Arr:
        """The sum over the rows of `slopes`, with the axes (member, start, row, coordinate)."""
        parts = []
        for at, term in enumerate(self.terms):
            parts += [slopes[..., at].sum(-1, keepdims=True)] * term.constant
            parts.append(slopes[..., at] @ x[..., term.columns])
        return self._in_order([*parts, slopes[..., len(self.terms) :].sum(-2)])

    def matrix(self, x: Arr, curves: Arr) -> Arr:
        """The same for `curves`, which have two axes of coordinates, and need not be symmetric."""
        count, features = len(self.terms), self._features(x)
        bands = []
        for at, left in enumerate(features):
            own = curves[..., at, :]
            blocks = [left * own[..., None, :, j] @ right.mT for j, right in enumerate(features)]
            bands.append(self._in_order([*blocks, left @ own[..., count:]]))
        rest = curves[..., count:, :]
        blocks = [(right @ rest[..., j]).mT for j, right in enumerate(features)]
        bands.append(self._in_order([*blocks, rest[..., count:].sum(-3)]))
        return self._in_order([band.mT for band in bands]).mT

    def each(self, x: Arr, terms: Arr) -> Arr:
        """Row by row, the last axis of `terms` in θ. Further axes may come before that."""
        between = (..., *[None] * (terms.ndim - 4), slice(None))
        parts = [terms[..., at, None] * own.mT[between] for at, own in enumerate(self._features(x))]
        return self._in_order([*parts, terms[..., len(self.terms) :]])

    def touches(self, mask: np.ndarray) -> np.ndarray:
        """Which of a row's coordinates depend on the coordinates of θ in `mask`."""
        return np.append([mask[each].any() for each in self.positions], mask[self.shared]) > 0

    def _features(self, x: Arr) -> list[Arr]:
        """For each predictor, an array with the axes (member, 1, coefficient, row)."""
        xp = library(x)
        return [
            xp.concatenate([xp.ones((len(x), int(constant), x.shape[1])), x[..., columns].mT], 1)[
                :, None
            ]
            for constant, columns in self.terms
        ]

    def _in_order(self, parts: list[Arr]) -> Arr:
        """The parts of θ, end to end, in its own order."""
        joined = library(parts).concatenate(parts, -1)
        return joined if self._order is None else joined[..., self._order]

    @cached_property
    def _order(self) -> np.ndarray | None:
        order = np.argsort(np.concatenate([*self.positions, self.shared]))
        return None if (np.diff(order) == 1).all() else order
