"""Values that the user gave as a point in θ, and a point in θ as values to show the user."""

from typing import Any

import numpy as np

from l2ejax.execution.arrays import taken
from l2ejax.models.base import Params
from l2ejax.models.space import Origin
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples

_MOST_SHOWN = 8


def natural_values(problem: Problem, origin: Origin, theta: np.ndarray) -> np.ndarray:
    """The flat parameters in the data's units. θ may have an axis of starts that `origin` lacks."""
    if theta.ndim > origin.x.ndim:
        origin = taken(origin, np.s_[:, None])
    return problem.space.natural(theta, problem.fixed, origin)


def placed(problem: Problem, samples: Samples, theta: np.ndarray, given: Params) -> np.ndarray:
    """Each member's θ, of shape (members, q), with the parameters in `given` overwritten."""
    slots = problem.space.slots
    given = {name: np.asarray(value, float) for name, value in given.items() if name in slots}
    return problem.space.placed(theta, given, problem.fixed, samples.origin)


def shown(problem: Problem, samples: Samples, theta: np.ndarray) -> str:
    """The parameters at a single member's θ, for a message."""
    space = problem.space
    flat = natural_values(problem, samples.take(0).origin, theta)
    formats: Any = {"float_kind": "{:.4g}".format}
    parts = [
        f"{name}={np.array2string(np.asarray(value), formatter=formats, threshold=_MOST_SHOWN)}"
        for name, value in space.unflatten(flat).items()
    ]
    return " ".join(", ".join(parts[:_MOST_SHOWN] + ["..."] * (len(parts) > _MOST_SHOWN)).split())
