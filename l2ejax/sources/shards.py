"""Passes on an accelerator, or with the rows sharded over several devices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from l2ejax.compiling import program
from l2ejax.execution import memory
from l2ejax.execution.place import working
from l2ejax.execution.threads import streamed
from l2ejax.inputs.rows import Rows, bucket
from l2ejax.sources import pages
from l2ejax.sources.cores import Cores
from l2ejax.sources.pages import Runner, Task

_AXIS = "rows"
_BLOCK_NUMBERS = 2**23
"""On an accelerator, enough work to hide the launch of each operation."""
_PAGE_NUMBERS = 2**25
_PAGES_AHEAD, _PROBED = 4, 1024
_UNKNOWN_ROOM = 2**28
"""The bytes to keep on a device that does not report its memory."""


class _Placed(NamedTuple):
    page: Rows
    real: int


@partial(program, static_argnums=(0, 1, 2))
def _sweep(task: Task, size: int, mesh: Mesh, page: Rows, args: tuple) -> Any:
    """Each device's result, stacked. The host adds them, in an order that never varies."""

    def shard(page: Rows, args: tuple) -> Any:
        length = len(page.y)
        block = min(size, length)
        # A constant number of blocks, or an accelerator would ask the host after each one.
        result = pages.sweep(task, block, page, -(-length // block), args)
        return jax.tree.map(lambda leaf: leaf[None], result) if task.summed else result

    by_row = PartitionSpec(_AXIS)
    return jax.shard_map(
        shard, mesh=mesh, in_specs=(by_row, PartitionSpec()), out_specs=by_row, check_vma=False
    )(page, args)


def block_for(task: Task, most: int, page: Rows, args: tuple, device: Any) -> int:
    """The rows in a block. A kernel may make far more of a row than it reads, as integrals do."""
    if device.platform == "cpu":
        return most
    probe = jax.tree.map(lambda a: jax.ShapeDtypeStruct((_PROBED, *a.shape[1:]), float), page)
    probe = probe._replace(weight=jax.ShapeDtypeStruct((_PROBED,), float))
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (probe, *args))
    leaves, structure = jax.tree.flatten(shapes)
    return memory.rows(most, _row_bytes(task, structure, tuple(leaves)), device)


@lru_cache(maxsize=256)
def _row_bytes(task: Task, structure: Any, leaves: tuple[Any, ...]) -> int:
    traced = jax.make_jaxpr(partial(task.kernel, task.static))(*structure.unflatten(leaves))
    return memory.footprint(traced.jaxpr) // _PROBED + 1


def by_rows(devices: Sequence[Any]) -> NamedSharding:
    """Equal runs of rows, one a device."""
    return NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS))


@dataclass(frozen=True)
class Shards(Runner):
    """Each page is shared out among the devices."""

    sharding: NamedSharding

    @classmethod
    def plan(cls, like: Rows, count: int, devices: Sequence[Any]) -> Self:
        """The cut for `count` rows: at least four pages, so that little of the last is padding."""
        if devices[0].platform == "cpu":
            host = Cores.plan(like, count, None)
            block, most = host.block, host.capacity
        else:
            block = pages.fitting(_BLOCK_NUMBERS, pages.working_width(like), 1024, 2**21)
            most = pages.fitting(_PAGE_NUMBERS, pages.width(like), block, 2**23)
        share = bucket(-(-count // len(devices)))
        each = min(max(share // 8, min(share, block)), most)
        return cls(block, each * len(devices), by_rows(devices))

    def keep(self, rows: Rows) -> list[Any]:
        count, devices = len(rows.weight), list(self.sharding.mesh.devices)
        on_device = any(isinstance(column, jax.Array) for column in jax.tree.leaves(rows))
        if on_device and count % len(devices) == 0:
            unit = rows.weight.strides == (0,) and rows.weight[0] == 1
            return [self._put(rows._replace(weight=None) if unit else rows, count)]
        if 8 * count * pages.width(rows) > sum(map(_room, devices)):
            return [rows]
        return list(self._placed([rows]))

    def run(self, pieces: Iterable[Any], task: Task, args: tuple) -> Iterator[tuple[Any, int]]:
        mesh = self.sharding.mesh
        with working():
            args = jax.device_put(args, NamedSharding(mesh, PartitionSpec()))

        def start(placed: _Placed) -> tuple[Any, int]:
            with working():
                block = block_for(task, self.block, placed.page, args, mesh.devices[0])
                return _sweep(task, block, mesh, placed.page, args), placed.real

        # A sum over resident pages is queued whole. Otherwise memory bounds the queue.
        resident = isinstance(pieces, list) and isinstance(pieces[0], _Placed)
        placed: Any = pieces if resident else self._placed(pieces)
        queued = len(placed) if resident and task.summed else 2
        for result, count in pages.ahead(map(start, placed), queued):
            result = jax.device_get(result)
            yield jax.tree.map(_over_devices, result) if task.summed else result, count

    def _placed(self, pieces: Iterable[Rows]) -> Iterator[_Placed]:
        """Threads convert and transpose the next pages while the devices work."""

        def ready(part: Rows) -> tuple[Rows, int]:
            return pages.owned(part).padded(self.rows), len(part.weight)

        jobs = (partial(ready, part) for rows in pieces for part in pages.split(rows, self.rows))
        return (self._put(*page) for page in streamed(jobs, _PAGES_AHEAD))

    def _put(self, page: Rows, count: int) -> _Placed:
        with working():
            return _Placed(jax.device_put(page, self.sharding), count)


def _over_devices(stacked: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(stacked.sum(axis=0))


def _room(device: Any) -> int:
    """The bytes of rows that may stay on a device: half of what is free."""
    stats = device.memory_stats()
    return (stats["bytes_limit"] - stats["bytes_in_use"]) // 2 if stats else _UNKNOWN_ROOM
