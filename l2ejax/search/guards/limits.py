"""Parameters that have run to a limit, which Newton's method notices and BFGS does not."""

from collections.abc import Callable
from typing import Any

import numpy as np

from l2ejax.models.space import Space
from l2ejax.search.passes import Descent, Refined

FAR = 8.0
"""A logarithm or logit beyond this may be on its way to a limit."""
_FURTHER, _NOTHING = 5.0, 1e-5
"""It is if going this much further raises the objective by less than that."""
_SHORT = 4.0
"""Back here the objective has a slope again, and a row just past a sharp edge has a density."""


def running_off(space: Space, theta: np.ndarray, value: Callable[[np.ndarray], Any]) -> np.ndarray:
    """The sign in which each coordinate of θ has run off, or 0. Leading axes pass to `value`."""
    far = np.sign(theta) * (space.unitless & (abs(theta) > FAR))
    if not far.any():
        return far
    here = value(theta)
    for coordinate in np.flatnonzero(far.reshape(-1, space.size).any(0)):
        moved = theta + _FURTHER * far * (np.arange(space.size) == coordinate)
        far[..., coordinate] *= value(moved) < here + _NOTHING
    return far


def at_limits(descent: Descent, end: Refined) -> Refined:
    """`end`, with the coordinates that have run off marked in its `drift`."""
    found = end.found
    far = running_off(
        descent.problem.space, found.theta, lambda theta: descent.sums(found, theta, 1).mean().value
    )
    return end.changed(drift=np.where(far != 0, far, found.drift))


def short_of_limits(descent: Descent, start: Refined) -> Refined:
    """A sample's minimum as a start for more rows, which may not share its limits."""
    own = Descent.of_sample(descent.problem, descent.objective, descent.setting, descent.sample)
    drift = at_limits(own, start).found.drift
    return start.changed(theta=pulled_back(start.theta, drift))


def pulled_back(theta: np.ndarray, drift: np.ndarray) -> np.ndarray:
    """θ, with the coordinates that have run off well short of their limits."""
    return np.where(drift != 0, _SHORT * drift, theta)
