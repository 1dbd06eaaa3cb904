"""How much memory a program needs, and so how many members a tile or rows a block can hold."""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from threading import Lock
from typing import Any

from jax.extend import core

_UNKNOWN_BYTES = 2**33
_MOST_MEMBERS, _MOST_CELLS = 2**14, 2**22
"""These fill any accelerator: members in a tile, and those times their starts and rows."""
_SHARE = 4
"""A tile gets one part in so many of a device's memory. Rows and other tiles need the rest."""
_TURNS: defaultdict[int, Lock] = defaultdict(Lock)


def budget(device: Any) -> int:
    """The bytes that one tile may take on a device."""
    memory = device.memory_stats() or {}
    limit = memory.get("bytes_limit", _UNKNOWN_BYTES)
    # Halving it while that is too much, and no finer, keeps the shapes that compile few.
    free = max(limit - memory.get("bytes_in_use", 0), 1)
    return limit // _SHARE >> (2 * limit // _SHARE // free).bit_length()


def turn(device: Any) -> AbstractContextManager:
    """To hold while a program is in flight. An accelerator has the budget for one at a time."""
    return nullcontext() if device.platform == "cpu" else _TURNS[device.id]


def rows(most: int, each: int, device: Any) -> int:
    """How many rows of `each` bytes a block holds. Two blocks may be in flight."""
    return min(floored(budget(device) // (2 * each)), most)


def members(cells: int, each: int, device: Any) -> int:
    """How many members a tile holds, where each has so many starts × rows, and so many bytes."""
    return floored(min(budget(device) // each, _MOST_CELLS // cells, _MOST_MEMBERS))


def floored(count: int) -> int:
    """The largest power of 2 within a count, or 1. With such sizes, few shapes compile."""
    return 1 << (max(count, 1).bit_length() - 1)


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
