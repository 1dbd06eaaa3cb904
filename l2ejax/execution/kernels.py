"""Apply a JAX function of one row to arrays of any shape, with one compilation for them all.

Rows come in groups, such as those of one start, which have some values in common. What depends on
those alone is computed once for a block of a group's rows, and not once a row.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from l2ejax.compiling import program
from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.jaxprs import equations
from l2ejax.execution.place import host_device
from l2ejax.execution.stages import repays_kernels
from l2ejax.execution.stalls import unsplit

BLOCK = 128
"""The rows that a kernel takes at a time."""
_MOST_TURNS, _MOST_NUMBERS = 64, 2**16
"""The turns of the loop in a call, and the numbers in their result. Unused turns are skipped."""
_SHORT, _ABREAST = 32, 16
"""Among many members, groups of up to two such blocks go so many blocks to a turn of the loop."""
LONG_GROUP, _LONG, _ROOMIER = 2**16, 1024, 4
"""So many rows repay a kernel with blocks so long, whose results are so many times as large."""

RowFunction = Callable[[Any, Any, Any], Any]
"""(static, a group's common values, one row's own) → a tree of arrays. It is defined at module
level, since its identity and that of `static` decide whether it is compiled again."""


class _Packing(NamedTuple):
    """How a tree of arrays lies along one axis."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    """Of the leaves, without their leading axes."""

    @property
    def ends(self) -> list[int]:
        return list(accumulate(map(math.prod, self.shapes), initial=0))

    def unpacked(self, flat: Arr) -> Any:
        ends = self.ends
        parts = zip(ends, ends[1:], self.shapes, strict=False)
        return self.structure.unflatten([flat[a:b].reshape(shape) for a, b, shape in parts])


def over_rows(
    function: RowFunction, static: Any, common: Any, rows: Any, axes: int, block: int = BLOCK
) -> Any:
    """`function` for every row of every group. It is compiled for NumPy's arrays, or else inlined.

    Args:
        common: A tree of floats, whose first `axes` axes are those of the groups. They broadcast.
        rows: The same, with an axis of rows after those.
        block: More rows suit a function that spends most of its time on the common values.

    Returns:
        The function's tree, with the axes of the groups and of the rows in front.
    """
    if library(common, rows) is jnp:
        return _inlined(partial(function, static), common, rows, axes)
    (values, of_values), (columns, of_columns) = jax.tree.flatten(common), jax.tree.flatten(rows)
    groups = np.broadcast_shapes(*(each.shape[:axes] for each in values + columns))
    count = max(each.shape[axes] for each in columns)
    inputs = (
        _Packing(of_values, tuple(each.shape[axes:] for each in values)),
        _Packing(of_columns, tuple(each.shape[axes + 1 :] for each in columns)),
    )
    return _kernel(function, static, *inputs, *_turn(count, block))(values, columns, groups, count)


def _turn(count: int, block: int) -> tuple[int, int]:
    """For groups of so many rows: the length of a block, and how many go side by side."""
    if repays_kernels() and count <= 2 * _SHORT and _SHORT <= block <= BLOCK:
        return _SHORT, _ABREAST
    return _LONG if count >= LONG_GROUP and block == BLOCK else block, 1


def over_groups(function: Callable[[Any, Any], Any], static: Any, common: Any, axes: int) -> Any:
    """`function(static, values)` for every group, where there are no rows."""
    found = over_rows(
        _without_rows, (function, static), common, np.zeros((1,) * axes + (1,)), axes, 1
    )
    return jax.tree.map(lambda array: array[(slice(None),) * axes + (0,)], found)


def _without_rows(static: tuple[Callable, Any], common: Any, _: Any) -> Any:
    return static[0](static[1], common)


def _inlined(function: Callable, common: Any, rows: Any, axes: int) -> Any:
    """A `vmap` for each axis, which leaves out the arrays that only broadcast along it."""
    (values, of_values), (columns, of_columns) = jax.tree.flatten(common), jax.tree.flatten(rows)

    def mapped(depth: int, *leaves: Arr) -> Any:
        if depth > axes:
            split = len(values)
            common = jax.tree.unflatten(of_values, leaves[:split])
            return function(common, jax.tree.unflatten(of_columns, leaves[split:]))
        first = len(values) if depth == axes else 0
        size = max(len(each) for each in leaves[first:])
        along = [0 if at >= first and len(each) > 1 else None for at, each in enumerate(leaves)]
        leaves = tuple(a[0] if at >= first and len(a) == 1 else a for at, a in enumerate(leaves))
        if size == 1:
            return jax.tree.map(lambda a: jnp.asarray(a)[None], mapped(depth + 1, *leaves))
        return jax.vmap(partial(mapped, depth + 1), along)(*leaves)

    return mapped(0, *map(jnp.asarray, values + columns))


class _Kernel:
    """A loop over blocks of rows, compiled once. Its arguments and its result are flat buffers."""

    def __init__(
        self, function: Callable, values: _Packing, columns: _Packing, block: int, abreast: int
    ):
        self.values, self.columns, self.block = values, columns, block

        def of_block(common: Arr, rows: Arr) -> Any:
            common = values.unpacked(common)
            return jax.vmap(lambda row: function(common, columns.unpacked(row)), 1, -1)(rows)

        shapes = (values.ends[-1],), (columns.ends[-1], block)
        traced = jax.jit(of_block).trace(*(jax.ShapeDtypeStruct(each, float) for each in shapes))
        operations = {equation.primitive.name for equation in equations(traced.jaxpr)}
        _refuse_rounded_callback(operations)
        # A solver's loop would make all the blocks of a turn wait for the slowest.
        self.abreast = abreast = 1 if operations & {"while", "scan"} else abreast
        results, structure = jax.tree.flatten(traced.out_info)
        self.results = _Packing(structure, tuple(each.shape[:-1] for each in results))
        self.types = [each.dtype for each in results]
        numbers = max(self.results.ends[-1], columns.ends[-1]) * block * abreast
        most = _MOST_NUMBERS * (_ROOMIER if block == _LONG else 1)
        self.capacity = abreast * min(max(most // numbers, 1), _MOST_TURNS)
        run = jax.extend.core.jaxpr_as_fun(traced.jaxpr)

        @unsplit
        def of_turn(first: Arr, common: Arr, rows: Arr) -> list[Arr]:
            if abreast == 1:
                return run(common[first], rows[:, first])
            part = partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=abreast)
            return jax.vmap(run, (0, 1), -2)(part(common), part(rows, axis=1))

        def loop(turns: Arr, common: Arr, rows: Arr) -> Arr:
            def step(turn: Arr, out: Arr) -> Arr:
                at = turn * abreast
                # One write each, since XLA would not vectorise the loop of a concatenation.
                for each, first in zip(of_turn(at, common, rows), firsts, strict=True):
                    each = each.reshape(-1, abreast, block).astype(float)
                    out = jax.lax.dynamic_update_slice(
                        out, each, (first, at, 0), allow_negative_indices=False
                    )
                return out

            blank = jnp.zeros((self.results.ends[-1], self.capacity, block))
            return jax.lax.fori_loop(0, turns, step, blank)

        capacity, firsts = self.capacity, self.results.ends[:-1]
        buffers = (capacity, values.ends[-1]), (columns.ends[-1], capacity, block)
        with jax.default_device(host_device()):
            self.program = program(loop).lower(0, *map(np.empty, buffers)).compile()

    def __call__(
        self, values: list[Arr], columns: list[Arr], groups: tuple[int, ...], count: int
    ) -> Any:
        block, capacity, each = self.block, self.capacity, -(-count // self.block)
        used = math.prod(groups) * each
        room = -(-used // capacity) * capacity
        common = np.empty((room, self.values.ends[-1]))
        rows = np.empty((self.columns.ends[-1], room, block))

        filled, ends = common[:used].reshape(*groups, each, common.shape[1]), self.values.ends
        for value, first, last in zip(values, ends, ends[1:], strict=False):
            filled[..., first:last] = value.reshape(*value.shape[: len(groups)], 1, last - first)
        filled, ends = rows[:, :used].reshape(len(rows), *groups, each * block), self.columns.ends
        last_first = (len(groups) + 1, *range(len(groups) + 1))
        for column, first, last in zip(columns, ends, ends[1:], strict=False):
            flat = column.reshape(*column.shape[: len(groups) + 1], last - first)
            filled[first:last, ..., :count] = flat.transpose(last_first)
        filled[..., count:] = filled[..., :1]
        if spare := -used % self.abreast:
            common[used : used + spare], rows[:, used : used + spare] = common[:1], rows[:, :1]

        flat = self._run(common, rows, used).reshape(-1, *groups, each * block)[..., :count]
        flat, ends = flat.transpose(*range(1, flat.ndim), 0), self.results.ends
        parts = zip(ends, ends[1:], self.results.shapes, self.types, strict=False)
        return self.results.structure.unflatten(
            flat[..., first:last].reshape(*groups, count, *shape).astype(kind, copy=False)
            for first, last, shape, kind in parts
        )

    def _run(self, common: np.ndarray, rows: np.ndarray, used: int) -> np.ndarray:
        """Each call's result is copied while the next runs, so that few are held at once."""

        def begun(at: int) -> Arr:
            turns, part = -(-min(used - at, size) // self.abreast), slice(at, at + size)
            return self.program(turns, common[part], rows[:, part])

        size = self.capacity
        running = begun(0)
        if used <= size:
            return np.asarray(running)[:, :used]
        flat = np.empty((self.results.ends[-1], used, self.block))
        for at in range(0, used, size):
            done, running = running, begun(at + size) if at + size < used else None
            flat[:, at : at + size] = np.asarray(done)[:, : used - at]
        return flat


def _refuse_rounded_callback(operations: set[str]) -> None:
    if not jax.enable_x64.get_global() and "pure_callback" in operations:
        raise InputError(
            "The model uses jax.pure_callback. JAX runs that on another thread, which would round "
            'its values to float32. Call jax.config.update("jax_enable_x64", True) first. JAX also '
            "cannot differentiate the density through a callback that has no jax.custom_jvp."
        )


@lru_cache(maxsize=1024)
def _kernel(
    function: RowFunction, static: Any, values: _Packing, columns: _Packing, *turn: int
) -> _Kernel:
    return _Kernel(partial(function, static), values, columns, *turn)
