"""Random values for a curve's parameters, in each of the units that they might have."""

from collections.abc import Callable
from typing import Any

import numpy as np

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

    base, power = rng.choice([1, np.log(10)], shape), rng.choice([-2, 2, 2, 3], shape)
    size, span, members = np.abs(x), np.ptp(x, axis=1), np.arange(len(x))[:, None]
    largest, least = size.max(1), size.min(1, where=size > 0, initial=1e300)
    typical = np.sqrt(np.vecdot(weight, points.target**2) / weight.sum(1))[:, None]
    finest = np.clip(np.count_nonzero(weight, 1), 10, 300)[:, None]

    def between(at: Any, low: Any, high: Any) -> np.ndarray:
        return sign[at] * low * (high / low) ** level[at]

    def row_by(at: Any, mass: np.ndarray) -> np.ndarray:
        through = np.cumsum(mass / mass.sum(1, keepdims=True), 1)
        return x[members, reaching(through, np.tile(level[at], (len(x), 1))), column[at]]

    def in_x(at: Any) -> np.ndarray:
        return between(at, least[:, column[at]], 3 * largest[:, column[at]])

    kinds: list[Callable[[Any], np.ndarray]] = [
        lambda at: between(at, 0.2, 8),
        lambda at: row_by(at, weight * misfit),
        lambda at: span[:, column[at]] * between(at, 1 / finest, 3),
        lambda at: between(at, 0.3, 2 * finest) / span[:, column[at]],
        in_x,
        lambda at: 1 / in_x(at),
        lambda at: row_by(at, weight),
        lambda at: np.where(sign[at] > 0, np.log(np.abs(row_by(at, weight))) / base[at], typical),
        lambda at: between(at, 0.3, 100) / largest[:, column[at]] ** power[at],
        lambda at: between(at, 1e-5, 1e5),
    ]
    value = np.empty((len(x), *shape))
    for number, drawn in enumerate(kinds):
        value[:, kind == number] = drawn(kind == number)
    value = np.where(np.isfinite(value) & (value != 0), value, kinds[0](...))
    interval = _is_interval(space)[positions]
    free = np.where(interval, 8 * level - 4, np.log(np.abs(value)))
    return np.where(space.unitless[positions], free, value)


def _is_interval(space: Space) -> np.ndarray:
    """Which coordinates of θ are logits."""
    mask = np.zeros(space.size, bool)
    for slot in space.slots.values():
        mask[slot.theta] = np.isfinite(limits(slot.parameter.constraint)).all()
    return mask
