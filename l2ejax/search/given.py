"""Values that the user gave as a point in θ, and a point in θ as values to show the user."""

from typing import Any

import jax
import numpy as np
from jax import Array

from l2ejax.execution.fusing import taken, xp
from l2ejax.models.base import Params
from l2ejax.models.space import Origin, Space
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.tiles import tiled

_MOST_SHOWN = 8


def natural_values(problem: Problem, origin: Origin, theta: Any) -> np.ndarray:
    """The flat parameters in the data's units, at one θ or at those of (members, lanes)."""
    if theta.ndim == 1:
        return natural_values(problem, taken(origin, None), theta[None, None])[0, 0]
    return tiled(_natural, problem.space, problem.fixed, origin, theta, rows=32, width=8)


def _natural(space: Space, fixed: Params, origin: Origin, theta: Array) -> Array:
    return jax.vmap(space.natural, (0, None, None))(theta, fixed, origin)


def placed(problem: Problem, samples: Samples, theta: np.ndarray, given: Params) -> np.ndarray:
    """Each member's θ, of shape (members, q), with the parameters in `given` overwritten."""
    slots = problem.space.slots
    given = {name: xp.asarray(value, float) for name, value in given.items() if name in slots}
    shared = problem.fixed, given
    lanes = theta[:, None]
    return tiled(_place, problem.space, shared, samples.origin, lanes, rows=32, width=1)[:, 0]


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


def _place(space: Space, shared: Any, origin: Origin, theta: Array) -> Array:
    fixed, given = shared
    given = {
        name: jax.numpy.broadcast_to(value, space.slots[name].parameter.shape)
        for name, value in given.items()
    }

    def one(theta: Array) -> Array:
        centred = fixed | space.constrain(theta)
        natural = space.model.translate(centred, *origin) | given
        moved = space.model.translate(natural, -origin.y, -origin.x)
        return space.unconstrain(centred | {name: moved[name] for name in given})

    return jax.vmap(one)(theta)
