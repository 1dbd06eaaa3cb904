"""The device that work runs on, and the settings of JAX that it runs under."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import cycle
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from l2ejax.errors import InputError
from l2ejax.execution.forks import refuse_fork

Devices = tuple[Any, ...]

_batch_devices: ContextVar[Devices] = ContextVar("batch_devices", default=())

# glibc returns to the system every array that is larger than any it has freed, up to 32 MB. Page
# faults could then take two thirds of a fit. This one is freed at once, and is never touched.
np.empty(31 * 2**20, np.uint8)


@contextmanager
def numpy_rules() -> Iterator[None]:
    """Broadcast, and mix types, as NumPy does, however strict the user's settings are."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextmanager
def working(devices: Iterable[Any] | None = None) -> Iterator[None]:
    """Set JAX as l2ejax needs it, and leave the user's settings as they were afterwards.

    Work runs on the first of `devices`, or else of the user's mesh, or else on the default device.
    """
    refuse_fork()
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(jax.enable_x64(True))
        stack.enter_context(numpy_rules())
        if not jax.sharding.get_abstract_mesh().empty:
            devices = devices or jax.sharding.get_mesh().local_devices
            stack.enter_context(jax.set_mesh(None))
        # JAX keys its caches on this setting, so leave it unset where that means the same.
        if devices and (first := next(iter(devices))) != current_device():
            stack.enter_context(jax.default_device(first))
        yield


@contextmanager
def sharded(devices: Any) -> Iterator[None]:
    """`working`, with the members of every batch shared among the user's `devices`, if any."""
    chosen = () if devices is None else resolve(devices)
    if any(device.process_index != jax.process_index() for device in chosen):
        raise InputError(
            "`devices` belong to several processes. Give each process its own samples, or its "
            "own `seed`, and `jax.local_devices()`."
        )
    token = _batch_devices.set(chosen)
    try:
        with working(chosen):
            yield
    finally:
        _batch_devices.reset(token)


def in_turn() -> Iterator[Any]:
    """The device for each step of a batch."""
    return cycle(_batch_devices.get() or [current_device()])


def current_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def resolve(devices: Any) -> Devices:
    """The user's `devices`: a list of them, one, a `Mesh`, or how many local ones to use."""
    if isinstance(devices, int) and not isinstance(devices, bool):
        local = jax.local_devices()
        if not 1 <= devices <= len(local):
            raise InputError(
                f"`devices` is {devices}, but JAX has {len(local)} local device(s). "
                f"Give a number from 1 to {len(local)}."
            )
        return tuple(local[:devices])
    if isinstance(devices, Mesh):
        return tuple(devices.devices.flat)
    chosen = tuple(devices) if isinstance(devices, Iterable) else (devices,)
    if not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(
            f"`devices` is {devices!r:.60}. Give a list such as `jax.devices()`, or a number."
        )
    if len(set(chosen)) < len(chosen) or len({device.platform for device in chosen}) != 1:
        raise InputError("`devices` must list one or more different devices, all of one platform.")
    return chosen


def host_device() -> Any:
    """The one whose memory NumPy's arrays are in."""
    return jax.local_devices(backend="cpu")[0]
