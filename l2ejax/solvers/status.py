"""How a descent ended."""

from enum import IntEnum

import numpy as np

from l2ejax.execution.arrays import Arr, library


class Status(IntEnum):
    RUNNING = 0
    """Still under way, or out of iterations."""
    CONVERGED = 1
    """At a minimum: the Hessian is positive definite and steady, and the gradient is 0."""
    DRIFTED = 2
    """The objective has settled while a parameter runs off and its curvature fades."""
    UNBOUNDED = 3
    """The objective fell through the floor, as it does into a spike."""
    STALLED = 4
    """No step helps, yet this is no smooth minimum: a kink, an edge or a flat valley."""
    INVALID = 5
    """The objective or its derivatives are not finite at the start."""
    SPURIOUS = 6
    """The model is no density where it ended: it has too much mass, or is rounding noise."""


def first_of(*cases: tuple[Arr, Status]) -> Arr:
    """The status of the first condition that holds, or `RUNNING`, as floats."""
    xp, status = library(cases[0][0]), np.float64(Status.RUNNING)
    for holds, then in reversed(cases):
        status = xp.where(holds, float(then), status)
    return status
