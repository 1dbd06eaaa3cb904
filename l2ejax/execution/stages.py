"""The two drivers of a heavy stage: NumPy for small work, and a compiled program for large.

Either way the members and their starts go in tiles that stay in a core's cache, or fill an
accelerator's memory. The starts of a compiled tile wait for its slowest, so on a CPU it is small.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from l2ejax.compiling import program
from l2ejax.execution import memory
from l2ejax.execution.arrays import library, taken
from l2ejax.execution.place import current_device
from l2ejax.execution.stalls import unsplit
from l2ejax.execution.threads import overlapped

_MIDDLING_BATCH, _LARGE_BATCH = 2**14, 2**18
"""Members × rows, from which a batch repays the compiling of its own kernels, and of its stages."""
_DIRECT_CELLS, _COMPILED_CELLS = 2**16, 2**14
"""Members × starts × rows in a tile on a CPU."""
_IDLE_CELLS = 2048
"""Starts × rows, whose evaluation in NumPy costs as much as gathering the others."""
_MOST_ABREAST, _TILES = 128, 8
"""On a CPU, the most members in a tile, and the fewest tiles in a call."""
_SHARING = 4
"""A call has room for the rows of one member for so many starts."""

Stage = Callable[[Any, Any, Any, Any], Any]
"""Array code at module level: (static, what all share, arrays by member, arrays by start)."""

_batch_rows: ContextVar[float] = ContextVar("batch_rows", default=0)
_uncompiled: ContextVar[bool] = ContextVar("uncompiled", default=False)


@contextmanager
def batch_of(rows: float) -> Iterator[None]:
    """What follows is a part of a batch that has so many rows in all."""
    token = _batch_rows.set(rows)
    try:
        yield
    finally:
        _batch_rows.reset(token)


@contextmanager
def uncompiled_passes(wanted: bool) -> Iterator[None]:
    """In what follows, whether a CPU takes any number of rows in NumPy."""
    token = _uncompiled.set(wanted)
    try:
        yield
    finally:
        _uncompiled.reset(token)


def compiles_passes() -> bool:
    return not _uncompiled.get()


def repays_kernels() -> bool:
    return _batch_rows.get() >= _MIDDLING_BATCH


def compiles_stages() -> bool:
    return _batch_rows.get() >= _LARGE_BATCH


def tiled(
    stage: Stage,
    static: Any,
    shared: Any,
    members: Any,
    starts: Any,
    *,
    rows: int,
    only: Any = None,
) -> Any:
    """Run a stage by the driver that suits the size of the work.

    Args:
        members: Arrays with a leading axis of members, which the result has too.
        starts: Arrays with the axes (member, start).
        rows: The length of a member.
        only: If the starts are independent, a mask of those that are wanted. The result then has
            one axis of them, in place of the first two.
    """
    count, each = jax.tree.leaves(starts)[0].shape[:2]
    if count == 1 or not compiles_stages():
        return in_numpy(stage, static, shared, members, starts, rows=rows, only=only)

    if only is None:
        member, start = np.arange(count), np.broadcast_to(np.arange(each), (count, each))
    else:
        # Each start counts as a member, so that one program serves any number of them.
        member, start = np.nonzero(only)[0], np.argwhere(only)[:, 1:]
    device, cells = current_device(), start.shape[1] * rows
    if device.platform == "cpu":
        height = min(memory.floored(_COMPILED_CELLS // cells), _MOST_ABREAST)
        depth = max(_DIRECT_CELLS // (height * cells), _TILES)
    else:
        one = shared, taken(members, np.s_[:1]), taken(starts, np.s_[:1, : start.shape[1]])
        depth, height = 1, memory.members(cells, _footprint(stage, static, one), device)
    span = depth * height
    held = span if only is None else max(span // _SHARING, 1)
    owners, rank = np.unique(member, return_inverse=True)

    def run(first: int, stop: int) -> Any:
        at = np.minimum(np.arange(first, first + span), stop - 1).reshape(depth, height)
        own = taken(members, owners.take(rank[first] + np.arange(held), mode="clip"))
        tiles = rank[at] - rank[first], taken(starts, (member[at, None], start[at]))
        with memory.turn(device):
            found = _compiled(stage, static, shared, -((first - stop) // height), own, tiles)
            found = jax.tree.map(np.asarray, found)
        return jax.tree.map(
            lambda array: array.reshape(span, *array.shape[2:])[: stop - first], found
        )

    found = _joined(overlapped([partial(run, *call) for call in _calls(rank, span, held)]))
    return found if only is None else taken(found, np.s_[:, 0])


def _calls(rank: np.ndarray, span: int, held: int) -> Iterator[tuple[int, int]]:
    """Runs of the members' ranks, each of up to `span` entries and `held` different ones."""
    first = 0
    while first < len(rank):
        stop = min(first + span, int(np.searchsorted(rank, rank[first] + held)))
        yield first, stop
        first = stop


def by_starts(
    stage: Stage, static: Any, shared: Any, members: Any, starts: Any, *, rows: int
) -> Any:
    """`tiled` for all of the starts, which are independent. The result has their axes."""
    every = np.ones(jax.tree.leaves(starts)[0].shape[:2], bool)
    found = tiled(stage, static, shared, members, starts, rows=rows, only=every)
    return jax.tree.map(lambda array: array.reshape(*every.shape, *array.shape[1:]), found)


def in_numpy(
    stage: Stage,
    static: Any,
    shared: Any,
    members: Any,
    starts: Any,
    *,
    rows: int,
    only: Any = None,
) -> Any:
    """`tiled`, for work that is small or is not array code."""
    work = partial(stage, static, shared)
    if only is None or only.all():
        found = directly(work, members, starts, cells=rows * jax.tree.leaves(starts)[0].shape[1])
        return found if only is None else taken(found, only)
    member, start = np.nonzero(only)
    if len(only) == 1:
        return taken(work(members, taken(starts, np.s_[:, start])), 0)

    def of_some(member: np.ndarray, start: np.ndarray) -> Any:
        return work(taken(members, member), taken(starts, (member[:, None], start[:, None])))

    return taken(directly(of_some, member, start, cells=rows), np.s_[:, 0])


def worth_gathering(running: Any, rows: int) -> float:
    """The share of a tile's starts at which those that still run had better go on without the rest.

    Args:
        running: A mask of the starts, which shows the driver.
    """
    if library(running) is np:
        return max(3 / 4, 1 - _IDLE_CELLS / (running.size * rows))
    return 1 / 2 if current_device().platform == "cpu" else 0


def directly(work: Callable[..., Any], *members: Any, cells: int) -> Any:
    """`work(*members)` in NumPy, a few members at a time, where each takes so many `cells`."""
    count, height = len(jax.tree.leaves(members)[0]), max(_DIRECT_CELLS // cells, 1)
    if count <= height:
        return work(*members)
    parts = (taken(members, slice(first, first + height)) for first in range(0, count, height))
    return _joined(overlapped([partial(work, *part) for part in parts]))


def _joined(parts: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


@partial(program, static_argnums=(0, 1))
def _compiled(stage: Stage, static: Any, shared: Any, used: int, members: Any, tiles: Any) -> Any:
    """So many of a stack of tiles. Each has the positions of its members, and their starts."""
    work = unsplit(partial(stage, static))

    def of_tile(at: Any) -> Any:
        owner, starts = taken(tiles, at)
        return work(shared, taken(members, owner), starts)

    def step(at: Any, stacks: Any) -> Any:
        return jax.tree.map(lambda stack, one: stack.at[at].set(one), stacks, of_tile(at))

    depth, shapes = len(tiles[0]), jax.eval_shape(of_tile, 0)
    blank = jax.tree.map(lambda a: jnp.zeros((depth, *a.shape), a.dtype), shapes)
    return jax.lax.fori_loop(0, used if depth > 1 else 1, step, blank)


def _footprint(stage: Stage, static: Any, arguments: Any) -> int:
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct(np.shape(a), np.result_type(a)) for a in leaves)
    return _footprint_of(stage, static, structure, shapes)


@lru_cache(maxsize=256)
def _footprint_of(stage: Stage, static: Any, structure: Any, leaves: tuple[Any, ...]) -> int:
    traced = jax.make_jaxpr(partial(stage, static))(*structure.unflatten(leaves))
    return memory.footprint(traced.jaxpr)
