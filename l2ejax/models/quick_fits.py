"""A model's quick fit to many weightings of its rows at once. This is array code.

A built-in `start` takes leading axes itself. One that a user wrote in JAX goes through a kernel.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.kernels import over_groups
from l2ejax.inputs.rows import PREDICTORS, Layout
from l2ejax.models.array_code import is_array_code
from l2ejax.models.base import Family, Model, Params
from l2ejax.models.layers import Layer, curve_of, mixture_of

_KERNEL_ROWS = 1024
"""The one length for which a user's `start` is compiled."""
_MOST_WEIGHTS, _MOST_NUMBERS = 2**17, 2**22
"""NumPy takes so many weights at a time, and so many numbers in the matrices of their fits."""
_SPARSE, _FEWEST_ROWS = 4, 128
"""Subsets are copied out if they hold one row in so many, of at least so many."""


def has_quick_fit(model: Model) -> bool:
    """Whether `quick_fit` gives parameters."""
    if is_array_code(model.start):
        return not curve_of(model) and (not isinstance(model, Layer) or has_quick_fit(model.inner))
    return type(model).start is not Model.start and not _declines(model)


def has_exact_start(model: Model, fixed: Collection[str]) -> bool:
    """Whether that is the weighted maximum likelihood when these parameters are fixed."""
    return hasattr(model, "exact_start") and model.exact_start(fixed)


def quick_fit(
    model: Model, y: Arr, weight: Arr, known: Params, last: Params | None = None
) -> Params | None:
    """The parameters that are not `known`, near their maximum likelihood for each weighting.

    Args:
        y: With the axes (member, 1, row, *event). There may be any number of leading axes.
        weight: (member, start, row).
        known: The fixed values and X, each (member or 1, 1, row or 1, ...).
        last: The fit to similar weights, (member, start, ...). A regression or a mixture then
            takes one step from it, of reweighting or of EM.

    Returns:
        Values with the axes (member, start, ...), or None if the model has no `start`.
    """
    if type(model).start is Model.start:
        return None
    xp, groups = library(y, weight, known, last), weight.shape[:-1]
    if xp is np:
        if (most := _most_at_once(weight, known)) < math.prod(groups):
            return _in_parts(model, most, y, weight, known, last)
        if not (
            mixture_of(model) or model.circular
        ):  # theirs also depend on the rows without weight
            y, weight, known = condensed(y, weight, known)

    start: Any = model.start
    if not is_array_code(start):
        found = _own_start(model, y, weight, known)
    elif isinstance(model, Family):
        found = start(y, weight, known)
    else:
        found = start(y, weight, known, last and _unknown(last, known))
    return found and {
        name: _for_each(xp.asarray(value, float), groups)
        for name, value in _unknown(found, known).items()
    }


def by_row(params: Params, axes: int) -> Params:
    """Values with so many leading axes, given a row axis of length 1 after them."""
    return {name: value[(slice(None),) * axes + (None,)] for name, value in params.items()}


def condensed(y: Arr, weight: Arr, known: Params) -> tuple[Arr, Arr, Params]:
    """Each weighting with only its own rows, if all are small subsets held by NumPy."""
    rows = weight.shape[-1]
    if rows < _FEWEST_ROWS or library(y, weight, known) is not np:
        return y, weight, known
    count = np.count_nonzero(weight, -1).max(initial=1)
    if _SPARSE * count > rows:
        return y, weight, known
    return _rows_at((y, weight, known), np.argsort(weight == 0, -1, stable=True)[..., :count])


def _unknown(params: Params, known: Params) -> Params:
    return {name: value for name, value in params.items() if name not in known}


def _for_each(value: Arr, groups: tuple[int, ...]) -> Arr:
    if value.shape[: len(groups)] == groups:
        return value
    return library(value).broadcast_to(value, groups + value.shape[len(groups) :]).copy()


def _rows_at(arrays: Any, index: np.ndarray) -> Any:
    """Each weighting's own choice of rows, from arrays whose leading axes may broadcast."""
    axes = index.ndim - 1

    def chosen(array: np.ndarray) -> np.ndarray:
        if array.shape[axes] == 1:
            return array
        return array[(*np.indices((*array.shape[:axes], 1), sparse=True)[:-1], index)]

    return jax.tree.map(chosen, arrays)


# Bounded memory


def _most_at_once(weight: np.ndarray, known: Params) -> int:
    rows, columns = weight.shape[-1], known[PREDICTORS].shape[-1] if PREDICTORS in known else 0
    numbers = (columns + 1) * max(columns, rows // _SPARSE, 1)
    return max(min(_MOST_WEIGHTS // rows, _MOST_NUMBERS // numbers), 1)


def _in_parts(model: Model, most: int, *arrays: Any) -> Params | None:
    """`quick_fit` for about `most` weightings at a time, along the first axis that has several."""
    groups = arrays[1].shape[:-1]
    axis = next(at for at, length in enumerate(groups) if length > 1)
    step = max(most // math.prod(groups[axis + 1 :]), 1)

    def part(first: int) -> Any:
        index = (slice(None),) * axis + (slice(first, first + step),)
        return quick_fit(
            model, *jax.tree.map(lambda a: a[index] if a.shape[axis] > 1 else a, arrays)
        )

    parts = [part(first) for first in range(0, groups[axis], step)]
    return jax.tree.map(lambda *values: np.concatenate(values, axis), *parts)


# A user's own `start`


def _own_start(model: Model, y: Arr, weight: Arr, known: Params) -> Params | None:
    axes = weight.ndim - 1
    if axes and library(y, weight, known) is np:
        drawn = [_to_kernel_length(each) for each in weight.reshape(-1, weight.shape[-1])]
        index, weight = (
            np.reshape(each, (*weight.shape[:-1], -1)) for each in zip(*drawn, strict=True)
        )
        y, known = _rows_at((y, known), index)
    return over_groups(_one_start, model, (y, weight, known), axes)[0]


def _to_kernel_length(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and weights that stand for these: all that have weight, or a systematic sample."""
    rows = np.flatnonzero(weight)
    if len(rows) <= _KERNEL_ROWS:
        index, padded = np.zeros(_KERNEL_ROWS, int), np.zeros(_KERNEL_ROWS)
        index[: len(rows)], padded[: len(rows)] = rows, weight[rows]
        return index, padded
    below = np.cumsum(weight)
    share = below[-1] / _KERNEL_ROWS
    index = np.searchsorted(below, (np.arange(_KERNEL_ROWS) + 0.5) * share)
    return index, np.full(_KERNEL_ROWS, share)


def _one_start(model: Model, rows: tuple[Arr, Arr, Params]) -> tuple[Params | None, Arr]:
    """The start, and the total weight, since a kernel needs some result when there is none."""
    count = len(rows[1])
    y, weight, known = jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape[1:])), rows)
    found = model.start(y, weight, known)
    return jax.tree.map(jnp.asarray, found and _unknown(found, known)), weight.sum()


@lru_cache(maxsize=256)
def _declines(model: Model) -> bool:
    """Whether a user's `start` returns None for the simplest rows."""
    event = (model.dimension or 2,) if model.multivariate else ()
    y, weight = (jax.ShapeDtypeStruct((_KERNEL_ROWS, *shape), float) for shape in (event, ()))
    with suppress(Exception):  # it needs predictors or fixed values, which it will be given
        declared = model.declare(Layout(event)).items()
        known = {
            name: jax.ShapeDtypeStruct((_KERNEL_ROWS, *shape), float)
            for name, (_, shape, default) in declared
            if default is not None
        }
        return jax.eval_shape(model.start, y, weight, known) is None
    return False
