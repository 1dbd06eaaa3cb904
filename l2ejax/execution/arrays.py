"""Array code: functions that run directly on NumPy's arrays, and are traced on JAX's."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Arr = Any
"""An array of either library. A docstring gives its axes."""
Tree = TypeVar("Tree")
_PLAIN = frozenset({np.ndarray, np.float64, float})


def library(*arrays: Any) -> Any:
    """`jax.numpy` if any array in these trees is JAX's, and otherwise `numpy`."""
    for leaf in jax.tree_util.tree_leaves(arrays):
        if type(leaf) not in _PLAIN and isinstance(leaf, jax.Array):
            return jnp
    return np


def taken(arrays: Tree, index: Any) -> Tree:
    """Index the leading axes of every array in a tree. Its texts and plain integers stay."""
    convert = library(arrays, index).asarray
    return jax.tree.map(lambda a: a if isinstance(a, str | int) else convert(a)[index], arrays)


def picked(arrays: Tree, starts: Arr) -> Tree:
    """From arrays with the axes (member, start), each member's own start, or its own several."""
    return taken(arrays, (np.arange(len(starts)).reshape(-1, *[1] * (starts.ndim - 1)), starts))


def either(mask: Arr, new: Tree, old: Tree) -> Tree:
    """`new` where a mask of the leading axes is true, and `old` elsewhere."""
    if isinstance(mask, np.ndarray | np.generic) and mask.all():
        return new
    where = library(mask, new, old).where

    def one(new: Arr, old: Arr) -> Arr:
        return where(
            mask.reshape(mask.shape + (1,) * (max(old.ndim, new.ndim) - mask.ndim)), new, old
        )

    return jax.tree.map(one, new, old)


def repeated(
    step: Callable[[Tree], Tree], state: Tree, most: Any, going: Callable[[Tree], Arr] | None = None
) -> Tree:
    """Apply `step` up to `most` times, and only while some entry of `going(state)` is true."""
    if library(state) is np:
        for _ in range(most):
            if going and not going(state).any():
                break
            state = step(state)
        return state
    if going is None:
        return jax.lax.fori_loop(0, most, lambda _, state: step(state), state)
    return jax.lax.while_loop(
        lambda carry: (carry[0] < most) & going(carry[1]).any(),
        lambda carry: (carry[0] + 1, step(carry[1])),
        (0, state),
    )[1]


def added(parts: Iterable[Tree]) -> Tree:
    """The sum of trees, from first to last."""
    return reduce(partial(jax.tree.map, lambda a, b: library(a).asarray(a + b)), parts)


def some(wanted: Arr, work: Callable[[Any], Tree], inputs: Any, others: Tree) -> Tree:
    """In NumPy, `work(inputs)` where the first axis is `wanted`, and `others` elsewhere."""
    at = np.flatnonzero(wanted)
    if len(at) in (0, len(wanted)):
        return work(inputs) if len(at) else others
    return written(others, at, work(taken(inputs, at)))


def in_runs(group: np.ndarray, overhead: float) -> np.ndarray:
    """The positions of some items, as lines of one length, each of which is of a single group.

    A line repeats its last item to fill up. The length makes the work least, where each line costs
    as much as `overhead` items more.
    """
    count = np.bincount(group)
    widths = np.union1d(count[count > 0], 2 ** np.arange(int(count.max()).bit_length()))
    width = widths[((-(-count[:, None] // widths)).sum(0) * (widths + overhead)).argmin()]
    owner, run = np.nonzero(np.arange(0, count.max(), width) < count[:, None])
    end = count.cumsum()[owner, None]
    place = end - count[owner, None] + run[:, None] * width + np.arange(width)
    order = np.argsort(group.astype(np.min_scalar_type(len(count))), stable=True)  # by radix
    return order[np.minimum(place, end - 1)]


def written(arrays: Tree, index: Any, parts: Tree) -> Tree:
    """Copies of NumPy arrays, with `parts` at an index of their leading axes."""
    results = jax.tree.map(np.array, arrays)
    for array, part in zip(*map(jax.tree.leaves, (results, parts)), strict=True):
        array[index] = part
    return results
