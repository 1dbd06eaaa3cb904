"""The one loop that a solver's step runs in."""

from collections.abc import Callable
from typing import Any

import numpy as np

from l2ejax.execution.arrays import Arr, either, library, repeated, taken, written
from l2ejax.solvers.status import Status

_WORTH_DROPPING = 2048
"""Starts × rows that must have ended before it pays to go on without them."""


def iterated(
    advance: Callable[[Any, Any, Any], Any],
    state: Any,
    most: Any,
    members: Any,
    starts: Any,
    rows: int,
) -> Any:
    """`advance(state, members, starts)` up to `most` times, for the starts that are running.

    Args:
        state: A solver's, with the axes (member, start). One that has ended stays as it is.
        members: Arrays with a leading axis of members. `starts` have both axes.
        rows: The length of a member.
    """

    def once(state: Any) -> Any:
        return either(is_running(state), advance(state, members, starts), state)

    if library(state.status) is not np:
        return repeated(once, state, most, is_running)
    for done in range(most):
        each = (running := is_running(state)).sum(1)
        if not len(busy := np.flatnonzero(each)):
            break
        if (running.size - len(busy) * each.max()) * rows >= _WORTH_DROPPING:
            at = busy[:, None], np.argsort(~running[busy], 1, stable=True)[:, : each.max()]
            part = taken(members, busy), taken(starts, at)
            return written(state, at, iterated(advance, taken(state, at), most - done, *part, rows))
        state = once(state)
    return state


def is_running(state: Any) -> Arr:
    return library(state.status).equal(state.status, Status.RUNNING.value)
