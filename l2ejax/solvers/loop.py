"""The one descent: evaluate where a solver asks, and let it name the next point.

A solver is a state, with a `status`, and a pure step from that and an evaluation to the next state.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from l2ejax.execution.arrays import Arr, either, library, repeated, written
from l2ejax.execution.stages import tiled, worth_gathering
from l2ejax.solvers.status import Status

Turn = Callable[[Any, Any, Any, Any, Any], Any]
"""An evaluation and a step: from a `Stage`'s arguments and a state, to the next state."""


def descended(
    step: Callable[[Any, Any], Any], evaluate: Callable[[Any], Any], state: Any, most: Any
) -> Any:
    """`step(state, evaluate(state))` up to `most` times. A start that has ended stays put."""

    def once(state: Any) -> Any:
        return either(is_running(state), step(state, evaluate(state)), state)

    return repeated(once, state, most, is_running)


def carried(
    turn: Turn,
    arguments: tuple[Any, Any, Any, Any],
    state: Any,
    most: Any,
    *,
    rows: int,
    driver: Callable[..., Any] = tiled,
) -> Any:
    """The same for many starts, in legs. Those that still run are gathered after each.

    Args:
        state: With the axes (member, start).
        most: One number, or one for each start.
        rows: The length of a member.
    """
    static, shared, members, starts = arguments
    ahead = state, np.full(state.status.shape, most, int)
    while (going := _may_go_on(ahead)).any():
        own = starts, ahead
        found = driver(_leg, (turn, static, rows), shared, members, own, rows=rows, only=going)
        ahead = written(ahead, going, found)
    return ahead[0]


def _leg(static: tuple[Turn, Any, int], shared: Any, members: Any, starts: Any) -> Any:
    """The stage. Each state has beside it the number of steps that it has left."""
    (turn, static, rows), (starts, ahead) = static, starts
    least = worth_gathering(ahead[1], rows)

    def once(ahead: tuple[Any, Arr]) -> tuple[Any, Arr]:
        (state, left), going = ahead, _may_go_on(ahead)
        return either(going, turn(static, shared, members, starts, state), state), left - going

    return repeated(once, ahead, ahead[1].max(), lambda ahead: _may_go_on(ahead).mean() > least)


def _may_go_on(ahead: tuple[Any, Arr]) -> Arr:
    return is_running(ahead[0]) & (ahead[1] > 0)


def is_running(state: Any) -> Arr:
    return library(state.status).equal(state.status, Status.RUNNING.value)
