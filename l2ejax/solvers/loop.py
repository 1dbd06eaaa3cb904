"""The one descent: evaluate where a solver asks, and let it name the next point.

A solver is a state, with a `status`, and a pure step from that and an evaluation to the next state.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from l2ejax.execution.arrays import Arr, either, library, repeated, taken, written
from l2ejax.solvers.status import Status

_WORTH_DROPPING = 2048
"""Starts × rows that must have ended, or a quarter of all, to go on without them."""


def descended(
    step: Callable[[Any, Any], Any],
    evaluate: Callable[..., Any],
    state: Any,
    most: Any,
    data: tuple[Any, ...] = (),
    rows: int = 0,
) -> Any:
    """`step(state, evaluate(state, *data))` up to `most` times. A start that has ended stays put.

    Args:
        data: For a state with the axes (member, start): arrays with the first, and with both.
            In NumPy the starts that have ended are then no longer evaluated.
        rows: The length of a member.
    """

    def once(state: Any) -> Any:
        return either(is_running(state), step(state, evaluate(state, *data)), state)

    if not data or library(state.status) is not np:
        return repeated(once, state, most, is_running)
    for done in range(most):
        each = (running := is_running(state)).sum(1)
        if not len(busy := np.flatnonzero(each)):
            break
        idle = running.size - len(busy) * each.max()
        if idle * rows >= _WORTH_DROPPING or 4 * idle >= running.size:
            at = busy[:, None], np.argsort(~running[busy], 1, stable=True)[:, : each.max()]
            part = taken(data[0], busy), taken(data[1], at)
            ended = descended(step, evaluate, taken(state, at), most - done, part, rows)
            return written(state, at, ended)
        state = once(state)
    return state


def is_running(state: Any) -> Arr:
    return library(state.status).equal(state.status, Status.RUNNING.value)
