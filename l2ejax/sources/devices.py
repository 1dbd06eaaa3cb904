"""Which devices a pass runs on."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from l2ejax.execution.place import Devices, current_device, host_device
from l2ejax.execution.stages import MOST_DIRECT_ROWS
from l2ejax.inputs.rows import Rows
from l2ejax.sources.cores import Cores, Direct
from l2ejax.sources.pages import Runner
from l2ejax.sources.shards import Shards

_DIRECT_BLOCK = 8192


def holding(arrays: Iterable[Any]) -> Devices | None:
    """The devices of the largest `jax.Array`, in the order of its rows. None if there is none."""
    placed = [array for array in arrays if is_placed(array)]
    if not placed:
        return None
    largest = max(placed, key=lambda array: array.nbytes)
    parts = largest.sharding.devices_indices_map(largest.shape)
    return tuple(sorted(parts, key=lambda device: (parts[device][0].start or 0, device.id)))


def is_placed(value: Any) -> bool:
    """Whether `value` is an array of rows on some device."""
    return (
        isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.ndim > 0
    )


def plan(like: Rows, count: int, devices: Sequence[Any] | None) -> Runner:
    """How to run passes over `count` rows shaped as `like`. None means JAX's default device."""
    devices = devices or [current_device()]
    if len(devices) > 1:
        return Shards.plan(like, count, devices)
    if devices[0].platform != "cpu":
        return Shards.plan(like, count, devices)
    if count <= MOST_DIRECT_ROWS and devices[0] == host_device():
        return Direct(_DIRECT_BLOCK, _DIRECT_BLOCK)
    # JAX keys its caches on this setting, so leave it unset where that means the same.
    return Cores.plan(like, count, None if devices[0] == jax.local_devices()[0] else devices[0])
