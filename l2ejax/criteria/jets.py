"""First and second derivatives of a row's value, with respect to a few scalars."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.arrays import taken

_MOST_APART = 2

Function = Callable[[Sequence[Array]], Any]
"""From a shift in each scalar to a value, or to a tree of values."""


class Jet(NamedTuple):
    """A function's value and derivatives at a shift of 0."""

    value: Any
    slopes: list[Any]
    curves: list[Any]
    """In the order of `pairs`."""

    @classmethod
    def unstacked(cls, stacked: Array, size: int) -> "Jet":
        value, *rest = stacked
        return cls(value, rest[:size], rest[size:])

    def stacked(self) -> Array:
        return jnp.stack([self.value, *self.slopes, *self.curves])

    def part(self, index: int) -> "Jet":
        """That of one value of a function that returns a tuple."""
        return Jet(self.value[index], *([each[index] for each in found] for found in self[1:]))


def pairs(size: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(size) for j in range(i, size)]


def jet(
    function: Function, size: int, order: int, *, dear: bool = False, apart: int = _MOST_APART
) -> Jet:
    """The derivatives up to `order`.

    The function is traced for each of them, unless it is `dear` or has more scalars than `apart`.
    """
    if order == 0:
        return Jet(function([jnp.zeros(())] * size), [], [])
    return (_together if dear or size > apart else _apart)(function, size, order)


def _together(function: Function, size: int, order: int) -> Jet:
    """All directions at once."""
    basis, zero = np.eye(size), jnp.zeros(size)

    def first(at: Array) -> tuple[Any, Any]:
        def along(direction: Any) -> tuple[Any, Any]:
            return jax.jvp(lambda shift: function(list(shift)), (at,), (direction,))[::-1]

        return jax.vmap(along, out_axes=(0, None))(basis)

    if order == 1:
        slopes, value = first(zero)
        return Jet(value, [taken(slopes, i) for i in range(size)], [])
    slopes, curves, value = jax.vmap(
        lambda direction: jax.jvp(first, (zero,), (direction,), has_aux=True),
        out_axes=(None, 0, None),
    )(basis)
    slopes = [taken(slopes, i) for i in range(size)]
    return Jet(value, slopes, [taken(curves, pair) for pair in pairs(size)])


def _apart(function: Function, size: int, order: int) -> Jet:
    """One scalar at a time, which leaves no products with 0 to compute."""

    def along(inner: Callable, i: int) -> Callable:
        return lambda at: jax.jvp(
            lambda shift: inner([*at[:i], shift, *at[i + 1 :]]), (at[i],), (jnp.ones(()),)
        )

    zero, slopes, curves = [jnp.zeros(())] * size, {}, []
    for i, j in pairs(size):
        if order > 1:
            (value, slopes[i]), (_, curve) = along(along(function, i), j)(zero)
            curves.append(curve)
        elif i == j:
            value, slopes[i] = along(function, i)(zero)
    return Jet(value, list(slopes.values()), curves)
