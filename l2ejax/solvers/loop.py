"""The one loop that a solver's step runs in, wherever its rows fit in a program."""

from collections.abc import Callable
from typing import Any

import jax

from l2ejax.solvers.status import Status


def iterated(advance: Callable[[Any], Any], state: Any, most: Any) -> Any:
    """Advance a solver's state, or several at once, until none is running or `most` times."""
    return jax.lax.while_loop(
        lambda carry: (carry[0] < most) & (carry[1].status == Status.RUNNING).any(),
        lambda carry: (carry[0] + 1, advance(carry[1])),
        (0, state),
    )[1]
