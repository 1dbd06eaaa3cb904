"""An X that is mostly zeros, such as a factor's dummies, as index arrays. This is array code."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np

from l2ejax.execution.arrays import Arr, library

_FEWEST_COLUMNS, _DENSEST = 32, 1 / 8
"""A dense product is quicker with fewer, or if a row uses a greater share of them."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse:
    """It stands in for an array with the axes (member, row, column), in products with it."""

    index: Arr
    """For each row, the columns of its few entries. Spare places have a value of 0."""
    value: Arr
    columns: int = field(metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})

    __array_ufunc__ = None  # so that NumPy leaves `@` to this class

    @classmethod
    def of(cls, x: np.ndarray) -> "Sparse | np.ndarray":
        """x in this form, if that saves work."""
        if x.shape[-1] < _FEWEST_COLUMNS:
            return x
        most = np.count_nonzero(x, -1).max()
        if most > _DENSEST * x.shape[-1]:
            return x
        index = np.argsort(x == 0, -1, stable=True)[..., :most].copy()
        return cls(index, np.take_along_axis(x, index, -1), x.shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.index.shape[:-1], self.columns

    @property
    def mT(self) -> Self:
        return replace(self, transposed=True)

    def __getitem__(self, leading: Any) -> Self:
        return replace(self, index=self.index[leading], value=self.value[leading])

    def __rmatmul__(self, left: Arr) -> Arr:
        """`left` has the axes (member, start), and then one of rows or, for Xᵀ, of columns."""
        if not self.transposed:
            return _scattered(self.index, left[..., None] * self.value[:, None], self.columns)
        index = self.index.reshape(len(self.index), 1, -1)
        found = library(left, index).take_along_axis(left, index, -1)
        return (found.reshape(*found.shape[:2], *self.index.shape[1:]) * self.value[:, None]).sum(
            -1
        )

    def cross_products(self, weight: Arr) -> Arr:
        """XᵀWX for each start's weights, with its two axes as one."""
        index = self.index[..., None] * self.columns + self.index[..., None, :]
        products = (self.value[..., None] * self.value[..., None, :])[:, None]
        return _scattered(index, weight[..., None, None] * products, self.columns**2)

    def dense(self) -> Arr:
        at = self.index[..., None] == np.arange(self.columns)
        return (at * self.value[..., None]).sum(-2)


def _scattered(index: Arr, values: Arr, size: int) -> Arr:
    """By member and start, the sum of the values at each index. `index` has no axis of starts."""
    groups = values.shape[:2]
    count = groups[0] * groups[1]
    places = index.reshape(len(index), 1, -1) + size * np.arange(count).reshape(*groups, 1)
    if library(index, values) is np:
        return np.bincount(places.ravel(), values.ravel(), count * size).reshape(*groups, size)
    return jax.ops.segment_sum(values.ravel(), places.ravel(), count * size).reshape(*groups, size)
