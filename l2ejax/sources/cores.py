"""Passes on one device that shares the host's memory, or directly in NumPy."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, Self

import jax
import numpy as np

from l2ejax.compiling import program
from l2ejax.execution.place import working
from l2ejax.execution.threads import MOST_THREADS, streamed, thread_count
from l2ejax.inputs.rows import Rows, bucket
from l2ejax.sources import pages
from l2ejax.sources.pages import Columns, Runner, Task, Window

_BLOCK_NUMBERS = 2**15
"""What a kernel makes of a block should stay in one core's cache."""
_PAGE_NUMBERS = 1_500_000
"""A page hides the cost of a call and of waking a core, and a few are held."""
_LINE = 8
"""The numbers in a cache line. JAX reads a buffer in place if it starts on one."""

_spare: deque[np.ndarray] = deque(maxlen=MOST_THREADS)
"""Page buffers between uses. Fresh memory costs more to touch than a page costs to read."""

_sweep = program(pages.sweep, static_argnums=(0, 1))


@dataclass(frozen=True)
class Direct(Runner):
    """Rows that would not repay a compilation. The kernel runs in NumPy, and gets no padding."""

    def keep(self, rows: Rows) -> list[Any]:
        return [pages.owned(part) for part in pages.split(rows, self.rows)]

    def run(self, pieces: Iterable[Any], task: Task, args: tuple) -> Iterator[tuple[Any, int]]:
        blocks = (part for piece in pieces for part in pages.split(piece, self.rows))
        return _side_by_side(partial(self._block, task, args, block) for block in blocks)

    def _block(self, task: Task, args: tuple, block: Rows) -> tuple[Any, int]:
        with working():
            result = task.kernel(task.static, pages.owned(block), *args)
        return jax.tree.map(np.array, result), len(block.weight)


@dataclass(frozen=True)
class Cores(Runner):
    """Pages side by side on the CPU's cores, since XLA sweeps small blocks on a single thread.

    Float64 rows in C order are read in place. Any others are copied, a page at a time, to a buffer
    that stays in cache.
    """

    capacity: int
    """The length of a page's arrays, of which only the filled blocks are visited."""
    device: Any = None

    @classmethod
    def plan(cls, like: Rows, count: int, device: Any) -> Self:
        """The cut for `count` rows. It ignores the number of cores, and so do the sums."""
        block = pages.fitting(_BLOCK_NUMBERS, pages.working_width(like), 256, 4096)
        capacity = pages.fitting(_PAGE_NUMBERS, pages.width(like), block, 2**17)
        return cls(block, min(max(bucket(count) // 4, 4 * block), capacity), capacity, device)

    def run(self, pieces: Iterable[Rows], task: Task, args: tuple) -> Iterator[tuple[Any, int]]:
        spans = ((rows, at) for rows in pieces for at in range(0, len(rows.weight), self.rows))
        return _side_by_side(partial(self._page, task, args, *span) for span in spans)

    def _page(self, task: Task, args: tuple, rows: Rows, start: int) -> tuple[Any, int]:
        count = min(self.rows, len(rows.weight) - start)
        blocks = -(-count // self.block)
        memory = free = _borrow((self.capacity + _LINE) * pages.width(rows))

        def paged(column: np.ndarray) -> Any:
            nonlocal free
            shape = (self.capacity, *column.shape[1:])
            size = (self.capacity + _LINE) * math.prod(shape[1:])
            buffer, free = free[:size], free[size:]
            window = None if count % self.block else _in_place(column, start, shape)
            return window or _copied(column[start : start + count], buffer, shape, self.block)

        page = jax.tree.map(paged, rows)
        if count % self.block:
            page.weight.flat[count : blocks * self.block] = 0
        with working(), jax.default_device(self.device):
            result = jax.tree.map(np.array, _sweep(task, self.block, page, blocks, args))
        _spare.append(memory)
        return result, count


def _side_by_side(jobs: Iterator[Callable[[], Any]]) -> Iterator[Any]:
    first = list(islice(jobs, 2))
    if len(first) < 2:
        return (job() for job in first)
    return streamed(chain(first, jobs), thread_count() + 1)


def _in_place(column: np.ndarray, start: int, shape: tuple[int, ...]) -> Window | None:
    """A view from the cache line of row `start`, if the array's layout and ends allow one."""
    if column.dtype != np.float64 or not (column.flags.c_contiguous and column.flags.aligned):
        return None
    first = start * math.prod(shape[1:])
    offset = (column.ctypes.data // 8 + first) % _LINE
    stop = first - offset + math.prod(shape) + _LINE
    if first < offset or stop > column.size:
        return None
    return Window(np.asarray(column).reshape(-1)[first - offset : stop], offset, shape)


def _copied(part: np.ndarray, buffer: np.ndarray, shape: tuple[int, ...], block: int) -> Any:
    """`part` in `buffer`, in its own order, with copies of its first row to end a block."""
    page: Window | Columns
    if part.ndim == 2 and part.shape[1] > 1 and abs(part.strides[0]) < abs(part.strides[1]):
        # The spare line after each column keeps them from competing for the same cache sets.
        page = Columns(buffer.reshape(shape[1], -1))
        target = page.transposed.T
    else:
        page = Window(buffer[: math.prod(shape) + _LINE], 0, shape)
        target = buffer[: math.prod(shape)].reshape(shape)
    target[: len(part)] = part
    target[len(part) : len(part) + -len(part) % block] = target[0]
    return page


def _borrow(size: int) -> np.ndarray:
    """At least `size` numbers of memory that start on a cache line."""
    try:
        memory = _spare.pop()
    except IndexError:
        memory = np.empty(0)
    if len(memory) < size:
        memory = np.zeros(size + _LINE)
        memory = memory[-(memory.ctypes.data // 8) % _LINE :]
    return memory
