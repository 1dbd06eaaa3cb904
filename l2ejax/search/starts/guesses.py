"""Random values for a curve's parameters, in each of the units that they might have."""

import numpy as np

from l2ejax.execution.arrays import picked
from l2ejax.models.space import Space, limits
from l2ejax.search.quantiles import reaching
from l2ejax.search.starts.separable import Points

_NEGATIVE = 0.3
_SHARES = np.array([3, 2, 2, 2, 2, 1, 1, 2, 1, 1]) / 17
"""Of the kinds of value in `guesses`."""


def guesses(
    space: Space,
    positions: np.ndarray,
    points: Points,
    misfit: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """So many points in the curve's coordinates for each member, from the same random numbers.

    Args:
        misfit: By member and row, how likely a feature of the curve is to be missing there.
    """
    shape, x, weight = (count, len(positions)), points.rows.x, points.rows.weight
    column, kind = rng.integers(x.shape[-1], size=shape), rng.choice(len(_SHARES), shape, p=_SHARES)
    level, sign = rng.random(shape), np.where(rng.random(shape) < _NEGATIVE, -1, 1)

    def between(low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
        return sign * low * (high / low) ** level

    def row_by(mass: np.ndarray) -> np.ndarray:
        through = np.cumsum(mass / mass.sum(1, keepdims=True), 1)
        rows = reaching(through, np.tile(level.ravel(), (len(x), 1))).reshape(-1, *shape)
        return np.take_along_axis(picked(x, rows), column[None, ..., None], -1)[..., 0]

    size, span = np.abs(x), np.ptp(x, axis=1)[:, column]
    largest, least = size.max(1)[:, column], size.min(1, where=size > 0, initial=1e300)[:, column]
    typical = np.sqrt(np.vecdot(weight, points.target**2) / weight.sum(1))[:, None, None]
    finest = np.clip(np.count_nonzero(weight, 1), 10, 300)[:, None, None]
    place = row_by(weight)
    kinds = [
        between(0.2, 8),
        row_by(weight * misfit),
        span * between(1 / finest, 3),
        between(0.3, 2 * finest) / span,
        between(least, 3 * largest),
        1 / between(least, 3 * largest),
        place,
        np.where(sign > 0, np.log(np.abs(place)) / rng.choice([1, np.log(10)], shape), typical),
        between(0.3, 100) / largest ** rng.choice([-2, 2, 2, 3], shape),
        between(1e-5, 1e5),
    ]
    value = np.choose(kind, kinds)
    value = np.where(np.isfinite(value) & (value != 0), value, kinds[0])
    interval = _is_interval(space)[positions]
    free = np.where(interval, 8 * level - 4, np.log(np.abs(value)))
    return np.where(space.unitless[positions], free, value)


def _is_interval(space: Space) -> np.ndarray:
    """Which coordinates of θ are logits."""
    mask = np.zeros(space.size, bool)
    for slot in space.slots.values():
        mask[slot.theta] = np.isfinite(limits(slot.parameter.constraint)).all()
    return mask
