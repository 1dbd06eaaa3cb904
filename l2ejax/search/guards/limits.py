"""Parameters that have run to a limit, which Newton's method notices and BFGS does not."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from l2ejax.criteria.objective import Objective
from l2ejax.inputs.labels import Labels
from l2ejax.models.space import Origin, Space
from l2ejax.search.passes import Candidate, pass_sums
from l2ejax.search.samples import Samples
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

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


def at_limits(objective: Objective, source: Source, origin: Origin, found: Candidate) -> Candidate:
    """`found`, with the coordinates that have run off marked in its `drift`."""

    def value(theta: np.ndarray) -> Any:
        return pass_sums(source, objective, 1, theta, found.setting, origin).mean().value

    far = running_off(objective.space, found.theta, value)
    return replace(found, drift=np.where(far != 0, far, found.drift))


def short_of_limits(objective: Objective, samples: Samples, found: Candidate) -> Candidate:
    """A sample's minimum as a start for more rows, which may not share its limits."""
    sample = samples.take(0)
    source = MemorySource(sample.rows, objective.space.layout, Labels())
    drift = at_limits(objective, source, jax.tree.map(np.zeros_like, sample.origin), found).drift
    return replace(found, theta=np.where(drift != 0, _SHORT * drift, found.theta))
