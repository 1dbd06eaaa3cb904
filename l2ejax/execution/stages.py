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
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from l2ejax.compiling import program
from l2ejax.execution import memory
from l2ejax.execution.arrays import taken
from l2ejax.execution.place import MEMBERS, batch_mesh, current_device, host_device
from l2ejax.execution.stalls import may_stall
from l2ejax.execution.threads import overlapped

MOST_DIRECT_ROWS = 20_000
"""A pass over more is compiled."""
_MIDDLING_BATCH, _LARGE_BATCH = 2**14, 2**18
"""Members × rows, from which a batch repays the compiling of its own kernels, and of its stages."""
_DIRECT_CELLS, _COMPILED_CELLS = 2**16, 2**13
"""Members × starts × rows in a tile on a CPU."""
_TILES = 8
"""In one call on a CPU."""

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
    stage: Stage, static: Any, shared: Any, members: Any, starts: Any, *, rows: int, width: int = 0
) -> Any:
    """Run a stage by the driver that suits the size of the work.

    Args:
        members: Arrays with a leading axis of members, which the result has too.
        starts: Arrays with the axes (member, start).
        rows: The length of a member.
        width: If the starts are independent, and the result has their axis, how many share a tile.
    """
    count, each = jax.tree.leaves(starts)[0].shape[:2]
    on_cpu, mesh = current_device().platform == "cpu", batch_mesh.get()
    few = count == 1 or (not mesh and count * each * rows < _DIRECT_CELLS // 4)
    if (few and current_device() == host_device()) or not compiles_stages():
        return directly(partial(stage, static, shared), members, starts, cells=each * rows)

    width = min(width, each) if on_cpu and width else each
    # A member with many starts counts as several, so that one program serves any number.
    # Starts of one number are alike in how long they take, and so share tiles.
    parts = -(-each // width)
    member = np.tile(np.arange(count), parts)
    start = np.minimum(np.arange(parts * width), each - 1).reshape(parts, width).repeat(count, 0)
    devices = mesh.size if mesh else 1
    if on_cpu:
        depth, height = _TILES, max(_COMPILED_CELLS // (width * rows), 1)
    else:
        one = shared, taken(members, np.s_[:1]), taken(starts, np.s_[:1])
        depth = 1
        height = memory.members(
            -(-count // devices), _footprint(stage, static, one), current_device()
        )
    span = depth * height * devices

    def run(first: int) -> Any:
        at = np.minimum(np.arange(first, first + span), len(member) - 1).reshape(depth, -1)
        tiles = taken(members, member[at]), taken(starts, (member[at, None], start[at]))
        with memory.turn(current_device()):
            found = _compiled(stage, static, mesh, shared, tiles)
            return jax.tree.map(lambda a: np.asarray(a).reshape(span, *a.shape[2:]), found)

    found = _joined(overlapped([partial(run, first) for first in range(0, len(member), span)]))
    found = taken(found, np.s_[: len(member)])
    if width == each:
        return found
    return jax.tree.map(lambda a: np.concatenate(np.split(a, parts), 1)[:, :each], found)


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
def _compiled(stage: Stage, static: Any, mesh: Mesh | None, shared: Any, tiles: Any) -> Any:
    """A stack of tiles, each shared out among the devices."""

    def stack(shared: Any, tiles: Any) -> Any:
        together = jax.jit(lambda tile: stage(static, shared, *tile))

        def apart(tile: Any) -> Any:
            return taken(jax.lax.map(together, taken(tile, np.s_[:, None])), np.s_[:, 0])

        traced = together.trace(taken(tiles, 0)).jaxpr.jaxpr
        stalls = current_device().platform == "cpu" and may_stall(traced)
        return jax.lax.map(apart if stalls else together, tiles)

    if mesh is None:
        return stack(shared, tiles)
    split = PartitionSpec(None, MEMBERS)
    return jax.shard_map(
        stack, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )(shared, tiles)


def _footprint(stage: Stage, static: Any, arguments: Any) -> int:
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct(np.shape(a), np.result_type(a)) for a in leaves)
    return _footprint_of(stage, static, structure, shapes)


@lru_cache(maxsize=256)
def _footprint_of(stage: Stage, static: Any, structure: Any, leaves: tuple[Any, ...]) -> int:
    traced = jax.make_jaxpr(partial(stage, static))(*structure.unflatten(leaves))
    return memory.footprint(traced.jaxpr)
