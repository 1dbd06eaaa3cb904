"""Choose the `Source` for the user's data."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from l2ejax.errors import InputError
from l2ejax.execution.place import Devices, resolve, working
from l2ejax.inputs.arrays import LARGE, is_placed
from l2ejax.inputs.checks import Request, check
from l2ejax.sources.chunks import Chunks
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.paged import PagedSource
from l2ejax.sources.shards import by_rows
from l2ejax.sources.source import Source
from l2ejax.sources.stream import StreamSource


def open_source(y: Any, X: Any, request: Request, *, devices: Any = None) -> Source:
    """Check the data and return their source.

    If `devices` belong to several processes, `y` and `X` are this process's share of the rows.
    """
    chosen = _holding(y, X) if devices is None else resolve(devices)
    if chosen is None:
        return _local(y, X, request, None)
    here = tuple(device for device in chosen if device.process_index == jax.process_index())
    if here == chosen:
        return _local(y, X, request, chosen)
    if len({device.process_index for device in chosen}) < jax.process_count():
        raise InputError(
            "`devices` leaves out some processes. Pass `jax.devices()` to fit the rows of all "
            "processes together, or `jax.local_devices()` to fit this one's alone."
        )
    counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
    if len(set(counts)) > 1:
        raise InputError(
            f"The processes have {counts} devices, and JAX shares values only between equal "
            "numbers. Give each the same, with `local_device_ids` in `jax.distributed.initialize`."
        )
    from l2ejax.sources.processes import ProcessSource

    return ProcessSource(lambda: _local(_own_rows(y, "y"), _own_rows(X, "X"), request, here))


def _holding(*arrays: Any) -> Devices | None:
    """The devices of the largest `jax.Array`, in the order of its rows. None if there is none."""
    largest = max(filter(is_placed, arrays), key=lambda array: array.nbytes, default=None)
    if largest is None:
        return None
    parts = largest.sharding.devices_indices_map(largest.shape)
    return tuple(sorted(parts, key=lambda device: (parts[device][0].start or 0, device.id)))


def _local(y: Any, X: Any, request: Request, devices: Devices | None) -> PagedSource:
    if isinstance(X, Chunks) or (isinstance(y, Chunks) and X is not None):
        raise TypeError("Pass `Chunks` as `y`, with no `X`: each block is a pair `(y, X)`.")
    if isinstance(y, Iterator):
        raise TypeError(
            "`y` is a one-shot iterator, but a fit reads the data several times. "
            "Pass `Chunks(factory)`, where `factory()` returns a new iterator of blocks."
        )
    if _would_load(y, X, request):
        y = _Arrays(partial(_slices, y, X))
    if isinstance(y, Chunks):
        return StreamSource(y, request, devices)
    with working():
        y, X = (_readable(value, devices) for value in (y, X))
        return MemorySource(*check(y, X, request), devices)


def _readable(value: Any, devices: Devices | None) -> Any:
    """A large `jax.Array` in the form that passes read, without a copy if it is in place."""
    if devices is None or not is_placed(value) or value.nbytes <= LARGE:
        return value
    if len(devices) == 1 and devices[0].platform == "cpu":
        return np.asarray(value)
    if len(value) % len(devices):
        return jax.device_put(value, by_rows(devices[:1]))  # JAX has no uneven shards
    return jax.device_put(value, by_rows(devices))


def _own_rows(value: Any, argument: str) -> Any:
    """This process's part of an array that is sharded over several."""
    if not is_placed(value) or value.is_fully_addressable:
        return value
    shards = sorted(value.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    length, *rest = shards[0].data.shape
    if length * len(value.sharding.device_set) != len(value) or (*rest,) != value.shape[1:]:
        raise InputError(f"`{argument}` spans processes. Shard it by rows alone, over all devices.")
    return jax.make_array_from_single_device_arrays(
        (length * len(shards), *rest),
        by_rows([shard.device for shard in shards]),
        [shard.data for shard in shards],
    )


def _would_load(y: Any, X: Any, request: Request) -> bool:
    """Whether leaving rows out of a large memory map could copy all the others into memory."""
    arrays = [y] if X is None else [y, X]
    return (
        (request.missing == "drop" or request.sample_weight is not None)
        and all(isinstance(array, np.ndarray) and array.ndim for array in arrays)
        and len({len(array) for array in arrays}) == 1
        and any(isinstance(array, np.memmap) and array.nbytes > LARGE for array in arrays)
    )


class _Arrays(Chunks):
    """Arrays read as a stream. A fit's pickle holds them, as it does any others."""

    def without_rows(self) -> Chunks:
        return self


def _slices(y: np.ndarray, X: np.ndarray | None) -> Iterator[tuple[Any, Any]]:
    step = max(2**18 * len(y) // (y.size + (0 if X is None else X.size)), 1)
    for start in range(0, len(y), step):
        yield y[start : start + step], None if X is None else X[start : start + step]
