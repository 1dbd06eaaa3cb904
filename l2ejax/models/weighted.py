"""Weighted summaries for starts. A row without weight may hold any value, even NaN.

This is array code. The rows are on the last axis of `weight`, and the leading axes broadcast.
"""

import math

import numpy as np

from l2ejax.execution.arrays import Arr, library
from l2ejax.models.matrices import solve, times

_MOST_PRODUCTS = 2**17
"""So many products of columns stay in cache, and give all starts their equations in one step."""
_FEWEST_SHARING = 8
"""So many weightings of the same rows repay forming the products of the columns."""


def shares(weight: Arr) -> Arr:
    """The weights over their total, or 0 if no row has weight."""
    return weight / library(weight).maximum(weight.sum(-1, keepdims=True), 1e-300)


def average(values: Arr, weight: Arr) -> Arr:
    """The weighted mean, or 0 if no row has weight."""
    xp, share = library(values, weight), shares(weight)
    if xp is np and np.shape(values)[-1:] == share.shape[-1:]:
        mean = np.vecdot(share, values)
        if np.isfinite(mean).all():
            return mean
    return xp.where(share > 0, share * values, 0.0).sum(-1)


def median(values: Arr, weight: Arr) -> Arr:
    """The weighted median, halfway between two values that tie for it."""
    xp = library(values, weight)
    order = xp.argsort(values, -1, stable=True)
    below = xp.take_along_axis(weight, order, -1).cumsum(-1)
    half = below[..., -1:] / 2
    middle = xp.stack([(below >= half).argmax(-1), (below > half).argmax(-1)], -1)
    return (xp.take_along_axis(values, xp.take_along_axis(order, middle, -1), -1) / 2).sum(-1)


def largest(values: Arr, weight: Arr, floor: float = -np.inf) -> Arr:
    """The largest value in a row with weight, where the other rows count as `floor`."""
    return library(values, weight).where(weight > 0, values, floor).max(-1)


def positive(value: Arr) -> Arr:
    """A scale that is positive and whose square is finite, whatever the rows were."""
    return value.clip(1e-140, 1e140)


def root_mean_square(values: Arr, weight: Arr) -> Arr:
    return library(values, weight).sqrt(average(values**2, weight).clip(1e-280, 1e280))


def precision(deviation: Arr, weight: Arr) -> Arr:
    """`weight`/`deviation`², up to a factor that keeps it in range."""
    xp = library(deviation, weight)
    deviation = xp.where(weight > 0, deviation, np.inf)
    least = deviation.min(-1, keepdims=True)
    return xp.where(weight > 0, weight * (least / deviation) ** 2, 0.0)


def mean_count(y: Arr, weight: Arr) -> Arr:
    """The mean of the counts. If all are 0 it allows half a count, so as to be positive."""
    xp, weight = library(y, weight), weight * (y >= 0)
    mean = average(y, weight)
    return xp.where(mean > 0, mean, 0.5 / xp.maximum((weight > 0).sum(-1), 1))


def least_squares(design: Arr, target: Arr, weight: Arr) -> Arr:
    """Weighted least squares. A column that the weighted rows leave empty gets 0.

    `design` has an axis of columns after the rows. So may `target`, and then the result too.
    """
    gram = _cross_products(design, weight)
    ridge = 1e-14 * gram.diagonal(0, -2, -1) + 1e-290
    gram += ridge[..., None] * np.eye(design.shape[-1])
    if target.ndim > weight.ndim:
        return solve(gram, design.mT @ (target * weight[..., None]))
    return solve(gram, times(target * weight, design)[..., None])[..., 0]


def _cross_products(design: Arr, weight: Arr) -> Arr:
    """XᵀWX for each weighting. The products are finite, so a row without weight adds 0."""
    *own, rows, columns = design.shape
    traced, shape = library(design, weight) is not np, (*weight.shape[:-1], columns, columns)
    shared = traced or math.prod(weight.shape[:-1]) >= _FEWEST_SHARING * math.prod(own)
    if shared and rows * columns**2 <= _MOST_PRODUCTS:
        products = (design[..., None] * design[..., None, :]).clip(-1e300, 1e300)
        return times(weight, products.reshape(*own, rows, columns**2)).reshape(shape)
    if traced or not shared:
        return (design.mT * weight[..., None, :]) @ design
    gram, by_column = np.empty(shape), design.mT.copy()
    for at in range(columns):
        products = (by_column[..., at:, :] * by_column[..., at, None, :]).clip(-1e300, 1e300)
        gram[..., at, at:] = gram[..., at:, at] = times(weight, products.mT)
    return gram
