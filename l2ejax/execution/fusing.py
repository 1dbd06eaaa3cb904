"""Code between kernels that is written once, and runs either in NumPy or inside one program.

In NumPy it compiles nothing, and may skip any work that no member needs. Fused, its shapes are
fixed and its values unknown, so every choice that depends on them goes through this module.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

_Tree = TypeVar("_Tree")

_PARTS = 4
"""Fused work for some of the members takes one part in so many of them at a time."""
_deferred: ContextVar[list[Any] | None] = ContextVar("deferred", default=None)


@contextmanager
def fusing() -> Iterator[list[Any]]:
    """Trace what follows. The list gains a mask of members for each `rare` case."""
    masks: list[Any] = []
    token = _deferred.set(masks)
    try:
        yield masks
    finally:
        _deferred.reset(token)


def is_fused() -> bool:
    return _deferred.get() is not None


class _Library:
    def __init__(self, plain: Any, fused: Any, **quicker: Callable) -> None:
        self._plain, self._fused, self._quicker = plain, fused, quicker

    def __getattr__(self, name: str) -> Any:
        if _deferred.get() is None:
            return getattr(self._plain, name)
        return self._quicker.get(name) or getattr(self._fused, name)


def as_ordered(bits: Any) -> Any:
    """The bits of floats as integers in the same order, or the reverse."""
    return bits ^ ((bits >> 63) & np.iinfo(np.int64).max)


def _argsort(values: Any, axis: int = -1, *, stable: bool = True) -> Any:
    """XLA sorts one array five times faster than two. Positions replace each key's last bits."""
    axis %= values.ndim
    spare = (1 << values.shape[axis].bit_length()) - 1
    keys = as_ordered(jnp.fmin(values.astype(float), jnp.inf).view(int)) & ~spare
    keys |= jax.lax.broadcasted_iota(int, values.shape, axis)
    return jax.lax.sort(keys, axis, is_stable=False) & spare


def _vecdot(a: Any, b: Any) -> Any:
    """XLA's own calls a library for each row."""
    return (a * b).sum(-1)


xp: Any = _Library(np, jnp, argsort=_argsort, vecdot=_vecdot)
special: Any = _Library(scipy.special, jax.scipy.special)


def taken(arrays: _Tree, index: Any) -> _Tree:
    """Index the leading axes of every array in a tree. Its texts and plain integers stay."""
    convert = xp.asarray
    return jax.tree.map(lambda a: a if isinstance(a, str | int) else convert(a)[index], arrays)


def picked(arrays: _Tree, lanes: Any) -> _Tree:
    """From arrays with member and lane axes, each member's own lane, or its own several."""
    return taken(arrays, (np.arange(len(lanes)).reshape(-1, *[1] * (lanes.ndim - 1)), lanes))


def either(mask: Any, new: _Tree, old: _Tree) -> _Tree:
    """`new` where a mask of the leading axes is true, and `old` elsewhere."""

    def one(new: Any, old: Any) -> Any:
        return xp.where(mask.reshape(*mask.shape, *[1] * (old.ndim - mask.ndim)), new, old)

    return jax.tree.map(one, new, old)


def maybe(mask: Any) -> bool:
    """Whether any entry may be true. It guards work that would otherwise change nothing."""
    return is_fused() or bool(np.any(mask))


def rare(members: Any) -> np.ndarray:
    """The positions in a mask. Fused, there are none: those members are searched again in NumPy."""
    if (masks := _deferred.get()) is None:
        return np.flatnonzero(members)
    masks.append(members)
    return np.zeros(0, int)


def usual(members: Any) -> np.ndarray:
    """The positions in a mask, outside which members are `rare`."""
    return np.delete(np.arange(len(members)), rare(~members))


def some(
    wanted: Any, work: Callable[[Any], _Tree], inputs: Any, others: _Tree, *, most: bool = False
) -> _Tree:
    """`work(inputs)` where the first axis is `wanted`, and `others` elsewhere.

    Args:
        most: Whether so many are usually wanted that a program had better work on all.
    """
    count = len(wanted)
    if is_fused() and most:
        return either(wanted, work(inputs), others)
    if is_fused():
        size = max(count // _PARTS, 1)
        order = jnp.flatnonzero(wanted, size=count + size, fill_value=count)

        def part(number: Any, results: _Tree) -> _Tree:
            at = jax.lax.dynamic_slice_in_dim(order, number * size, size)
            new = work(taken(inputs, jnp.where(at < count, at, at[0])))
            return jax.tree.map(lambda old, new: old.at[at].set(new, mode="drop"), results, new)

        parts = (wanted.sum() + size - 1) // size
        return jax.lax.fori_loop(0, parts, part, jax.tree.map(jnp.asarray, others))
    at = np.flatnonzero(wanted)
    if len(at) in (0, count):
        return work(inputs) if len(at) else others
    results = jax.tree.map(np.array, others)
    for array, new in zip(*map(jax.tree.leaves, (results, work(taken(inputs, at)))), strict=True):
        array[at] = new
    return results


def repeated(
    step: Callable[[Any, _Tree], _Tree],
    state: _Tree,
    going: Callable[[_Tree], Any],
    most: Any,
    *,
    traced: bool = False,
) -> _Tree:
    """Apply `step(number, state)` while any entry of `going(state)` is true, up to `most` times."""
    if traced or is_fused():
        return jax.lax.while_loop(
            lambda carry: (carry[0] < most) & going(carry[1]).any(),
            lambda carry: (carry[0] + 1, step(*carry)),
            (0, state),
        )[1]
    for number in range(most):
        if not np.any(going(state)):
            break
        state = step(number, state)
    return state
