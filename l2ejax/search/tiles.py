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
from l2ejax.execution.place import MEMBERS, batch_mesh, current_device, working
from l2ejax.execution.stalls import may_stall
from l2ejax.execution.threads import overlapped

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


@partial(program, static_argnums=(0, 1))
def _one(kernel: Callable, static: Any, shared: Any, member: Any, lanes: Any) -> Any:
    own = partial(kernel, static, shared)
    return _safely(own, partial(_lane_by_lane, own), member, lanes)(member, lanes)


@partial(program, static_argnums=(0, 1, 2))
def _many(kernel: Callable, static: Any, mesh: Mesh | None, shared: Any, tiles: Any) -> Any:
    """Work through a stack of tiles (real, members, lanes), each shared out among the devices."""

    def stack(shared: Any, tiles: Any) -> Any:
        own, first = partial(kernel, static, shared), _entry(tiles, 0)

        def apart(real: Any, *tile: Any) -> Any:
            return _looped(jax.jit(partial(_lane_by_lane, own)), tile, real.sum())

        work = _safely(lambda _, *tile: jax.vmap(own)(*tile), apart, *first)
        return _looped(work, tiles, tiles[0].any(1).sum())

    if mesh is None:
        return stack(shared, tiles)
    split = PartitionSpec(None, MEMBERS)
    return jax.shard_map(
        stack, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )(shared, tiles)


def _looped(work: Callable, arguments: Any, count: Any) -> Any:
    """`lax.map`, except that it stops after `count` entries and leaves the rest blank."""
    length = len(jax.tree.leaves(arguments)[0])
    shapes = jax.eval_shape(work, *_entry(arguments, 0))
    blank = jax.tree.map(lambda array: jnp.zeros((length, *array.shape), array.dtype), shapes)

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
        members: NumPy arrays with a leading member axis.
        lanes: NumPy arrays with leading member and lane axes, which the result has too.
        rows: The padded length of a member.
        width: Lanes in a tile of a single member on a CPU.
    """
    (own, of_members), (each, of_lanes) = jax.tree.flatten(members), jax.tree.flatten(lanes)
    count, lane_count = each[0].shape[:2]
    mesh, device = batch_mesh.get(), current_device()
    shares = mesh.size if mesh and count > 1 else 1
    if device.platform == "cpu":
        depth, height, width = _in_cache(count, lane_count, rows, width)
    else:
        depth, needs = 1, _footprint(kernel, static, *_shapes(shared, members, lanes))
        wanted = -(-count // shares), min(lane_count, _WIDER * width)
        height, width = memory.tile(*wanted, needs, memory.budget(device))
    height *= shares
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


def _shapes(shared: Any, members: Any, lanes: Any) -> tuple[Any, tuple[Any, ...]]:
    """A kernel's arguments for one lane of one member, in a form that can be hashed."""
    one = shared, _entry(members, 0), jax.tree.map(lambda array: array[0, :1], lanes)
    leaves, structure = jax.tree.flatten(one)
    return structure, tuple(jax.ShapeDtypeStruct(np.shape(a), np.result_type(a)) for a in leaves)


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
