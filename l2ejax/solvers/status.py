"""How a descent ended."""

from enum import IntEnum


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
