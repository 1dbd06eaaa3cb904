"""Run a kernel over members and their lanes in tiles of one shape, so that counts compile nothing.

A lane is one start of one member. Lanes of a tile wait for its slowest, so on a CPU tiles are
small. A batch's call loops over a stack of them, and calls are spread over threads. On an
accelerator a tile is as large as its memory allows.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from l2ejax.compiling import program
from l2ejax.execution import memory
from l2ejax.execution.fusing import is_fused, taken
from l2ejax.execution.place import MEMBERS, batch_mesh, current_device, working
from l2ejax.execution.stalls import may_stall
from l2ejax.execution.threads import overlapped
from l2ejax.inputs.rows import bucket

_CELLS = 2**13  # members × lanes × rows in one tile on a CPU, which should stay in cache
_STACK = 16  # tiles in one call on a CPU
_WIDER = 8
"""An accelerator takes so many times the lanes of a CPU at once."""


def _safely(together: Callable, apart: Callable, *args: Any) -> Callable:
    """`together`; or `apart`, which loops over its tile, if the first could hang."""
    together = jax.jit(together)
    stalls = current_device().platform == "cpu" and may_stall(together.trace(*args).jaxpr.jaxpr)
    return jax.jit(apart) if stalls else together


def _lane_by_lane(kernel: Callable, member: Any, lanes: Any) -> Any:
    results = jax.lax.map(partial(kernel, member), jax.tree.map(lambda a: a[:, None], lanes))
    return jax.tree.map(lambda array: array[:, 0], results)


def _alone(own: Callable, member: Any, lanes: Any) -> Any:
    return _safely(own, partial(_lane_by_lane, own), member, lanes)(member, lanes)


def _stack(own: Callable, tiles: Any) -> Any:
    """Work through tiles (real, members, lanes), up to the last with a real member."""

    def together(real: Any, *tile: Any) -> Any:
        if len(real) > 1:
            return jax.vmap(own)(*tile)
        return jax.tree.map(lambda array: array[None], own(*_entry(tile, 0)))

    def apart(real: Any, *tile: Any) -> Any:
        return _looped(jax.jit(partial(_lane_by_lane, own)), tile, real.sum())

    return _looped(_safely(together, apart, *_entry(tiles, 0)), tiles, tiles[0].any(1).sum())


@partial(program, static_argnums=(0, 1))
def _one(kernel: Callable, static: Any, shared: Any, member: Any, lanes: Any) -> Any:
    return _alone(partial(kernel, static, shared), member, lanes)


@partial(program, static_argnums=(0, 1, 2))
def _many(kernel: Callable, static: Any, mesh: Mesh | None, shared: Any, tiles: Any) -> Any:
    """A stack of tiles, each shared out among the devices."""

    def stack(shared: Any, tiles: Any) -> Any:
        return _stack(partial(kernel, static, shared), tiles)

    if mesh is None:
        return stack(shared, tiles)
    split = PartitionSpec(None, MEMBERS)
    return jax.shard_map(
        stack, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )(shared, tiles)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _within(
    kernel: Callable, static: Any, shape: tuple[int, int], shared: Any, members: Any, lanes: Any
) -> Any:
    """All the tiles of one shape, inside a program that is being traced."""
    sizes = jax.tree.leaves(lanes)[0].shape[:2]
    top, left = (
        np.minimum(np.arange(-(-size // each) * each), size - 1).reshape(-1, each)
        for size, each in zip(sizes, shape, strict=True)
    )
    grid = len(top), len(left), *shape
    top, left = top.repeat(grid[1], 0), np.tile(left, (grid[0], 1))
    tiles = top >= 0, taken(members, top), taken(lanes, (top[..., None], left[:, None]))

    def whole(array: Any) -> Any:
        array = array.reshape(*grid, *array.shape[3:]).swapaxes(1, 2)
        return array.reshape(grid[0] * grid[2], -1, *array.shape[4:])[: sizes[0], : sizes[1]]

    return jax.tree.map(whole, _stack(partial(kernel, static, shared), tiles))


def _looped(work: Callable, arguments: Any, count: Any) -> Any:
    """`lax.map`, except that it stops after `count` entries and leaves the rest blank."""
    length = len(jax.tree.leaves(arguments)[0])
    shapes = jax.eval_shape(work, *_entry(arguments, 0))
    blank = jax.tree.map(lambda array: jnp.zeros((length, *array.shape), array.dtype), shapes)
    arguments = jax.tree.map(jnp.asarray, arguments)

    def step(at: Any, results: Any) -> Any:
        result = work(*_entry(arguments, at))
        return jax.tree.map(lambda array, new: array.at[at].set(new), results, result)

    return jax.lax.fori_loop(0, count, step, blank)


def _entry(arrays: Any, at: Any) -> Any:
    return jax.tree.map(lambda array: array[at], arrays)


def tiled(
    kernel: Callable, static: Any, shared: Any, members: Any, lanes: Any, *, rows: int, width: int
) -> Any:
    """Apply `kernel(static, shared, member, lanes)`, whose outputs have a leading lane axis.

    Args:
        members: Arrays with a leading member axis.
        lanes: Arrays with leading member and lane axes, which the result has too.
        rows: The padded length of a member.
        width: Lanes in a tile of a single member on a CPU.
    """
    count, lane_count = jax.tree.leaves(lanes)[0].shape[:2]
    on_cpu = current_device().platform == "cpu"
    depth, height, narrow = _in_cache(count, lane_count, bucket(rows), width)
    if is_fused():  # no small batch is padded here, so a tile may be higher
        shape = (min(2 * height, count), min(narrow, lane_count)) if on_cpu else (count, lane_count)
        return _within(kernel, static, shape, shared, members, lanes)
    call = kernel, static, shared, members, lanes
    if on_cpu:
        return launched(*call, (depth, height, narrow), rows)
    wanted = -(-count // shares(count)), min(lane_count, _WIDER * width)
    return launched(*call, (1, *in_memory(*call, wanted)), rows)


def shares(count: int) -> int:
    """How many devices share so many members."""
    mesh = batch_mesh.get()
    return mesh.size if mesh and count > 1 else 1


def launched(
    kernel: Callable,
    static: Any,
    shared: Any,
    members: Any,
    lanes: Any,
    shape: tuple[int, ...],
    rows: int,
) -> Any:
    """`tiled`, with the tiles in a call, and a device's members and lanes in a tile, all given."""
    (own, of_members), (each, of_lanes) = jax.tree.flatten(members), jax.tree.flatten(lanes)
    (count, lane_count), (depth, height, width) = each[0].shape[:2], shape
    mesh, height = batch_mesh.get(), height * shares(count)
    span = depth * height

    def stacked(array: np.ndarray, top: int) -> np.ndarray:
        if count == 1:
            return array[0]
        return _window(array, 0, top, span).reshape(depth, height, *array.shape[1:])

    def run(top: int, left: int) -> tuple[list[np.ndarray], Any]:
        member = jax.tree.unflatten(of_members, [stacked(array, top) for array in own])
        cut = [stacked(_window(a[top : top + span], 1, left, width), 0) for a in each]
        tile = jax.tree.unflatten(of_lanes, cut)
        if count == 1:
            result = _one(kernel, static, shared, member, tile)
        else:
            real = (np.arange(top, top + span) < count).reshape(depth, height)
            result = _many(kernel, static, mesh, shared, (real, member, tile))
        parts, structure = jax.tree.flatten(result)
        leading = 0 if count == 1 else 2
        return [np.asarray(a).reshape(span, *a.shape[leading:]) for a in parts], structure

    corners = [(top, left) for top in range(0, count, span) for left in range(0, lane_count, width)]
    jobs = [partial(run, *corner) for corner in corners]
    brief = (len(jobs) - 1) * span * width * rows < _CELLS
    with working():
        results = [job() for job in jobs] if brief else list(overlapped(jobs))
    first, structure = results[0]
    whole = [np.empty((count, lane_count, *part.shape[2:]), part.dtype) for part in first]
    for (top, left), (parts, _) in zip(corners, results, strict=True):
        for array, part in zip(whole, parts, strict=True):
            array[top : top + span, left : left + width] = part[: count - top, : lane_count - left]
    return structure.unflatten(whole)


def _in_cache(count: int, lane_count: int, rows: int, width: int) -> tuple[int, int, int]:
    """On a CPU: the tiles in a call, the members in a tile, and the lanes of each."""
    if count == 1:
        return 1, 1, width
    width = min(width // 2, lane_count) or 1
    depth = int(np.clip(_STACK * _CELLS // (rows * width), 1, _STACK))
    return depth, max(_CELLS // (rows * width), 1), width


def in_memory(
    kernel: Callable, static: Any, shared: Any, members: Any, lanes: Any, wanted: tuple[int, int]
) -> tuple[int, int]:
    """On an accelerator: how many of the `wanted` members and lanes a tile has room for."""
    one = shared, _entry(members, 0), jax.tree.map(lambda array: array[0, :1], lanes)
    leaves, structure = jax.tree.flatten(one)
    shapes = tuple(jax.ShapeDtypeStruct(np.shape(a), np.result_type(a)) for a in leaves)
    needs = _footprint(kernel, static, structure, shapes)
    return memory.tile(*wanted, needs, memory.budget(current_device()))


@lru_cache(maxsize=256)
def _footprint(kernel: Callable, static: Any, structure: Any, leaves: tuple[Any, ...]) -> int:
    with working():
        traced = jax.make_jaxpr(partial(kernel, static))(*structure.unflatten(leaves))
    return memory.footprint(traced.jaxpr)


def _window(array: np.ndarray, axis: int, start: int, size: int) -> np.ndarray:
    """`size` entries along an axis, with the last repeated where they run out."""
    if start + size <= array.shape[axis]:
        return array[(slice(None),) * axis + (slice(start, start + size),)]
    return array.take(np.arange(start, start + size), axis, mode="clip")
