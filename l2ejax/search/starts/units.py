"""How θ changes with the units and origin of y, for a model that does not say.

If rescaling y can be undone by scaling or shifting whole parameters, such as a network's last
layer, then the slopes of log f along those moves cancel its slope in y, at every θ and row. That is
a linear equation for how far each parameter moves.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.special import exprel

from l2ejax.compiling import program
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples, bulk
from l2ejax.search.starts.pilot import pilots

_POINTS, _ROWS = 4, 32
"""Random values of θ, and rows at each, that give the equations."""
_EXACT = 1e-8


class Units(NamedTuple):
    """y = unit·y′ + centre, and θ = factor·θ′ + offset, where y′ is about standard."""

    unit: float
    centre: float
    factor: np.ndarray
    offset: np.ndarray


def units_of(problem: Problem, sample: Samples) -> Units:
    """For one member. A change of y that no change of θ can undo is left out."""
    space, rows, rng = problem.space, sample.rows, np.random.default_rng(0)
    if space.model.discrete:
        return Units(1.0, 0.0, np.ones(space.size), np.zeros(space.size))
    middle, spread = (a.mean() for a in bulk(rows.y.reshape(1, len(rows.y), -1), rows.weight[None]))
    y = rng.uniform(0.1, 0.9, (_ROWS, *space.layout.event))  # inside every usual support
    probes = rows.take(rng.integers(sample.count, size=_ROWS))._replace(y=y)
    theta = rng.normal(0, space.size**-0.5, (_POINTS, space.size))
    in_theta, in_y = map(np.asarray, _slopes(space, theta, problem.fixed, probes))
    sizes = [slot.theta.stop - slot.theta.start for slot in space.slots.values()]

    def moves(slopes: list[np.ndarray], target: np.ndarray) -> np.ndarray | None:
        """How far each coordinate goes in each kind of move, if the equations hold."""
        columns = np.dstack([np.add.reduceat(a, np.cumsum(sizes) - sizes, -1) for a in slopes])
        columns, target = columns.reshape(target.size, -1), -target.ravel()
        if not np.isfinite(columns.sum() + target.sum()):
            return None
        found = np.linalg.lstsq(columns, target, rcond=_EXACT**1.5)[0]
        exact = np.abs(columns @ found - target).max() < _EXACT * np.abs(target).max()
        return np.repeat(found.round(6).reshape(len(slopes), -1), sizes, 1) if exact else None

    in_y = in_y.reshape(_POINTS, _ROWS, -1)
    stretch = (in_y * y.reshape(_ROWS, -1) + 1).sum(-1)
    scaling = moves([in_theta * theta[:, None], in_theta], stretch) if spread > 0 else None
    shifting = moves([in_theta], in_y.sum(-1))
    still = np.zeros(space.size)
    unit, power, drift = (1.0, still, still) if scaling is None else (spread, *scaling)
    centre, along = (0.0, still) if shifting is None else (middle, *shifting)
    offset = drift * np.log(unit) * exprel(power * np.log(unit)) + along * centre
    return Units(unit, centre, unit**power, offset)


@program(static_argnums=0)
def _slopes(space: Space, thetas: Array, fixed: Params, rows: Rows) -> tuple[Array, Array]:
    """Of each row's log f at each θ: in θ, and in y."""

    def log_f(theta: Array, y: Array, known: Params) -> Array:
        return space.model.log_density(fixed | space.constrain(theta) | known, y)

    over_rows = jax.vmap(jax.grad(log_f, (0, 1)), (None, 0, 0))
    return jax.lax.map(lambda theta: over_rows(theta, rows.y, rows.known), thetas)


def standard_pilots(problem: Problem, samples: Samples) -> np.ndarray:
    """The `pilots` of a standardised y, so that a network ends alike in any units."""
    if problem.start or len(samples.order) > 1:
        return pilots(problem, samples)
    units = units_of(problem, samples.take(0))
    rows = samples.rows._replace(y=(samples.rows.y - units.centre) / units.unit)
    origin = samples.origin._replace(y=0 * samples.origin.y)
    return units.factor * pilots(problem, samples._replace(rows=rows, origin=origin)) + units.offset
