"""The one loop that a solver's step runs in, whether an evaluation is traced or is a pass."""

from collections.abc import Callable
from typing import Any

from l2ejax.execution.fusing import repeated
from l2ejax.solvers.status import Status


def iterated(advance: Callable[[Any], Any], state: Any, most: Any, *, traced: bool = True) -> Any:
    """Advance a solver's state, or several at once, until none is running or `most` times."""
    return repeated(lambda _, state: advance(state), state, _is_running, most, traced=traced)


def _is_running(state: Any) -> Any:
    return state.status == Status.RUNNING
