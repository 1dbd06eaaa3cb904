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
from jax.sharding import Mesh, PartitionSpec

from l2ejax.compiling import program
from l2ejax.execution import memory
from l2ejax.execution.arrays import library, taken
from l2ejax.execution.place import MEMBERS, batch_mesh, current_device, host_device
from l2ejax.execution.stalls import may_stall
from l2ejax.execution.threads import overlapped

MOST_DIRECT_ROWS = 20_000
"""A pass over more is compiled."""
_MIDDLING_BATCH, _LARGE_BATCH = 2**14, 2**18
"""Members × rows, from which a batch repays the compiling of its own kernels, and of its stages."""
_DIRECT_CELLS, _COMPILED_CELLS = 2**16, 2**14
"""Members × starts × rows in a tile on a CPU."""
_IDLE_CELLS = 2048
"""Starts × rows, whose evaluation in NumPy costs as much as gathering the others."""
_MOST_ABREAST, _TILES = 128, 8
"""On a CPU, the most members in a tile, and the fewest tiles in a call."""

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
    large = _batch_rows.get() >= _LARGE_BATCH
    return large or bool(batch_mesh.get()) or current_device() != host_device()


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
    device, mesh = current_device(), batch_mesh.get()
    if (count == 1 and device == host_device()) or not compiles_stages():
        return in_numpy(stage, static, shared, members, starts, rows=rows, only=only)

    on_cpu = device.platform == "cpu"
    if only is not None and on_cpu:
        # Each start counts as a member, so that one program serves any number of them.
        member, start = np.nonzero(only)[0], np.argwhere(only)[:, 1:]
    else:
        member = np.arange(count)
        start = np.broadcast_to(np.arange(each), (count, each))
    devices = mesh.size if mesh else 1
    if on_cpu:
        cells = start.shape[1] * rows
        height = min(1 << max(_COMPILED_CELLS // cells, 1).bit_length() - 1, _MOST_ABREAST)
        depth = max(_DIRECT_CELLS // (height * cells), _TILES)
    else:
        one = shared, taken(members, np.s_[:1]), taken(starts, np.s_[:1])
        depth = 1
        height = memory.members(-(-count // devices), _footprint(stage, static, one), device)
    span = depth * height * devices

    def run(first: int) -> Any:
        used = min(len(member) - first, span)
        at = np.minimum(np.arange(first, first + span), len(member) - 1).reshape(depth, -1)
        tiles = taken(members, member[at]), taken(starts, (member[at, None], start[at]))
        with memory.turn(device):
            found = _compiled(stage, static, mesh, shared, -(-used * depth // span), tiles)
            return jax.tree.map(lambda a: np.asarray(a).reshape(span, *a.shape[2:])[:used], found)

    found = _joined(overlapped([partial(run, first) for first in range(0, len(member), span)]))
    return found if only is None else taken(found, np.s_[:, 0] if on_cpu else only)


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


@partial(program, static_argnums=(0, 1, 2))
def _compiled(
    stage: Stage, static: Any, mesh: Mesh | None, shared: Any, used: int, tiles: Any
) -> Any:
    """So many of a stack of tiles, each shared out among the devices."""

    def stack(shared: Any, used: Any, tiles: Any) -> Any:
        together = jax.jit(lambda tile: stage(static, shared, *tile))

        def apart(tile: Any) -> Any:
            return taken(jax.lax.map(together, taken(tile, np.s_[:, None])), np.s_[:, 0])

        traced = together.trace(taken(tiles, 0))
        stalls = current_device().platform == "cpu" and may_stall(traced.jaxpr.jaxpr)

        def step(at: Any, stacks: Any) -> Any:
            found = (apart if stalls else together)(taken(tiles, at))
            return jax.tree.map(lambda stack, one: stack.at[at].set(one), stacks, found)

        depth = len(jax.tree.leaves(tiles)[0])
        blank = jax.tree.map(lambda a: jnp.zeros((depth, *a.shape), a.dtype), traced.out_info)
        return jax.lax.fori_loop(0, used if depth > 1 else 1, step, blank)

    if mesh is None:
        return stack(shared, used, tiles)
    whole, split = PartitionSpec(), PartitionSpec(None, MEMBERS)
    return jax.shard_map(
        stack, mesh=mesh, in_specs=(whole, whole, split), out_specs=split, check_vma=False
    )(shared, used, tiles)


def _footprint(stage: Stage, static: Any, arguments: Any) -> int:
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct(np.shape(a), np.result_type(a)) for a in leaves)
    return _footprint_of(stage, static, structure, shapes)


@lru_cache(maxsize=256)
def _footprint_of(stage: Stage, static: Any, structure: Any, leaves: tuple[Any, ...]) -> int:
    traced = jax.make_jaxpr(partial(stage, static))(*structure.unflatten(leaves))
    return memory.footprint(traced.jaxpr)
