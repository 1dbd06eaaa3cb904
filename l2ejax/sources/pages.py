"""How a pass is cut up: into pages of a fixed shape, and each page into cache-sized blocks.

One compiled program serves every page, so a new number of rows compiles nothing.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from l2ejax.execution.memory import floored
from l2ejax.execution.place import working
from l2ejax.execution.stalls import unsplit
from l2ejax.inputs.rows import Rows

Kernel = Callable[..., Any]
"""Array code `(static, block: Rows, *args)`, defined at module level."""

_T = TypeVar("_T")


class Task(NamedTuple):
    """The part of a pass that is compiled."""

    kernel: Kernel
    static: Any
    summed: bool
    """Whether the kernel's results are added up, or kept one a row."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Window:
    """A page of an array that is stored row by row, from `offset` in a flat buffer."""

    flat: Any
    offset: Any
    shape: tuple[int, ...] = field(metadata={"static": True})

    def __len__(self) -> int:
        return self.shape[0]


class Columns(NamedTuple):
    """A page of a matrix that is stored column by column."""

    transposed: Any


@dataclass(frozen=True)
class Runner(ABC):
    """Runs a task over pages, on some hardware."""

    block: int
    """The rows that a kernel sees at a time."""
    rows: int
    """The most rows in a page."""

    def keep(self, rows: Rows) -> list[Any]:
        """Rows that will be read many times, in the form that `run` reads fastest."""
        return [rows]

    @abstractmethod
    def run(self, pieces: Iterable[Any], task: Task, args: tuple) -> Iterator[tuple[Any, int]]:
        """Yield each page's result as NumPy, and its number of rows, in row order."""


def width(rows: Rows) -> int:
    """The numbers in one row."""
    return sum(math.prod(column.shape[1:]) for column in jax.tree.leaves(rows))


def working_width(rows: Rows) -> int:
    """About the numbers a kernel makes of one row: its own, and the products of its y's."""
    return width(rows) + math.prod(rows.y.shape[1:]) ** 2 // 2


def fitting(budget: int, each: int, low: int, high: int) -> int:
    """The largest power of two of items, of size `each`, within `budget`, clipped to a range."""
    return min(max(floored(budget // each), low), high)


def split(rows: Rows, size: int) -> Iterator[Rows]:
    """NumPy rows, at most `size` at a time. Those of NumPy arrays are views."""
    for start in range(0, len(rows.weight), size):
        yield jax.tree.map(partial(_run, start, start + size), rows)


def _run(start: int, stop: int, column: Any) -> np.ndarray:
    if not isinstance(column, jax.Array):
        return column[start:stop]
    # Shard by shard, since JAX would gather the whole array to slice it.
    parts = {}
    for shard in column.addressable_shards:
        first, last, _ = shard.index[0].indices(len(column))
        if first < stop and start < last:
            with working():
                parts[first] = np.asarray(shard.data[max(start - first, 0) : stop - first])
    return np.concatenate([parts[first] for first in sorted(parts)])


def owned(rows: Rows) -> Rows:
    """NumPy float64 rows in C order. Only what is not yet in that form is copied."""
    return jax.tree.map(lambda column: np.ascontiguousarray(column, np.float64), rows)


def joined(parts: Iterable[_T]) -> _T:
    """Pytrees of NumPy rows, end to end."""
    return jax.tree.map(lambda *columns: np.concatenate(columns), *parts)


def ahead(items: Iterable[_T], count: int) -> Iterator[_T]:
    """The same items, each yielded only after `count` more have been started."""
    waiting: deque[_T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def sweep(task: Task, size: int, page: Rows, blocks: Any, args: tuple) -> Any:
    """Run the task over the first `blocks` blocks of a page. Traced.

    A weight of None stands for ones. If `size` does not divide the page, its last block overlaps
    the one before.
    """
    length = len(page.y if page.weight is None else page.weight)
    kernel = unsplit(partial(task.kernel, task.static))

    def start_of(index: Any) -> Any:
        return jnp.minimum(index * size, length - size) if length % size else index * size

    def block_at(index: Any) -> Rows:
        start = start_of(index)
        block = jax.tree.map(
            partial(_cut, start, size),
            page,
            is_leaf=lambda leaf: isinstance(leaf, Window | Columns),
        )
        weight = jnp.ones(size) if block.weight is None else block.weight
        if task.summed and length % size:
            weight = jnp.where(start + jnp.arange(size) >= index * size, weight, 0)
        return block._replace(weight=weight)

    def step(index: Any, so_far: Any) -> Any:
        result = kernel(block_at(index), *args)
        if task.summed:
            return jax.tree.map(lax.add, so_far, result)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start_of(index), axis=0)
        return jax.tree.map(write, so_far, result)

    def blank(leaf: Any) -> jax.Array:
        return jnp.zeros(leaf.shape if task.summed else (length, *leaf.shape[1:]), leaf.dtype)

    shapes = jax.eval_shape(lambda: kernel(block_at(0), *args))
    return lax.fori_loop(0, blocks, step, jax.tree.map(blank, shapes))


def _cut(start: Any, size: int, column: Any) -> jax.Array:
    cut = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    if isinstance(column, Window):
        each = math.prod(column.shape[1:])
        flat = cut(column.flat, column.offset + start * each, size * each)
        return flat.reshape(size, *column.shape[1:])
    if isinstance(column, Columns):
        return cut(column.transposed, start, size, axis=1).T
    return cut(column, start, size).astype(jnp.float64)
