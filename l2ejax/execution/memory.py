"""How much memory a program needs, and so how many members a tile or rows a block can hold."""

from contextlib import AbstractContextManager, nullcontext
from threading import Lock
from typing import Any

from jax.extend import core

_UNKNOWN_BYTES = 2**33
_MOST_MEMBERS = 4096
"""A tile waits for its slowest member, and this many fill any accelerator."""
_SHARE = 4
"""A tile gets one part in so many of a device's memory. Rows and other tiles need the rest."""
_TURN = Lock()


def budget(device: Any) -> int:
    """The bytes that one tile may take on a device."""
    memory = device.memory_stats() or {}
    limit = memory.get("bytes_limit", _UNKNOWN_BYTES)
    # Halving it while that is too much, and no finer, keeps the shapes that compile few.
    free = max(limit - memory.get("bytes_in_use", 0), 1)
    return limit // _SHARE >> (2 * limit // _SHARE // free).bit_length()


def turn(device: Any) -> AbstractContextManager:
    """To hold while a program is in flight. An accelerator has the budget for one at a time."""
    return nullcontext() if device.platform == "cpu" else _TURN


def rows(most: int, each: int, device: Any) -> int:
    """How many rows of `each` bytes a block holds. Two blocks may be in flight."""
    return min(1 << (max(budget(device) // (2 * each), 1).bit_length() - 1), most)


def members(wanted: int, each: int, device: Any) -> int:
    """How many members of `each` bytes a tile holds: a power of 2, so that few shapes compile."""
    most = 1 << (max(budget(device) // each, 1).bit_length() - 1)
    return min(1 << (wanted - 1).bit_length(), most, _MOST_MEMBERS)


def footprint(jaxpr: Any) -> int:
    """The most bytes that are live at once, if the compiler fuses nothing.

    It grows with whatever the program holds: a Hessian for each row, or the nodes of an integral.
    """
    live = {var for var in (*jaxpr.invars, *jaxpr.outvars) if isinstance(var, core.Var)}
    most = size = _bytes(live)
    for equation in reversed(jaxpr.eqns):
        read = {var for var in equation.invars if isinstance(var, core.Var)} - live
        made = live.intersection(equation.outvars)
        size += _bytes(read)
        most = max(most, size + sum(map(footprint, core.jaxprs_in_params(equation.params))))
        size -= _bytes(made)
        live |= read
        live -= made
    return most


def _bytes(variables: Any) -> int:
    return sum(var.aval.size * var.aval.dtype.itemsize for var in variables)
