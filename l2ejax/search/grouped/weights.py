"""How far to believe a row or a group, from its squared deviation."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from l2ejax.search.quantiles import weighted_quantile

CUT, _END = 3.0, 1.5
"""Weights fall from 1 at the cut, which is at least so many deviations, to 0 at that times it."""
LARGEST = 1e200
_HUBER = 1.345
_LONG_TAIL, _MOST_REJECTED = 0.005, 0.4
_STEPS = 60
_FARTHEST_COUNT = 7.0
"""Counts that are nearly all alike may have no ordinary rows nearer than this, but some by then."""


class Taper(NamedTuple):
    """Weights that are 1 for all but a few rows of the model, and 0 for those far from it."""

    dispersion: float = 1.0
    """The typical square."""
    cut: float = np.inf
    corner: float = np.inf
    """Beyond so many deviations a row pulls no harder, even if it is within the cut."""

    @classmethod
    def fitted(
        cls, squares: np.ndarray, weight: np.ndarray, telling: Any = True, *, counts: bool = False
    ) -> "Taper":
        """Cut at the first place where few rows are, so that a long tail is kept whole.

        Args:
            telling: Which rows differ from a y that most may share. Rare events are no outliers.
            counts: Whether the squares have a known scale, which they may only exceed.
        """
        dispersion = max(_dispersion(squares, weight), float(counts))
        far = np.flatnonzero(squares > CUT**2 * dispersion)
        step = np.log(squares[far] / dispersion / CUT**2) / (2 * np.log(_END))
        within = np.bincount(np.fmin(step, _STEPS).astype(int), weight[far], _STEPS + 3)
        total, cuts = np.sum(weight * telling), CUT * _END ** np.arange(len(within))
        many = within[::-1].cumsum()[::-1] > _MOST_REJECTED * total
        first = np.argmin(many & (cuts < (_FARTHEST_COUNT if counts else cuts[-2])))
        tail = (within[:-1] > max(_LONG_TAIL * total, 2)) & (np.diff(within) < 0)
        return cls(dispersion * _END ** (2 * first), cuts[np.argmin(tail[first:])])

    def allowing_for(self, freedom: float) -> "Taper":
        """For a robust dispersion, which gets half the good of so many degrees of freedom."""
        quantile = special.stdtrit(max(freedom / 2, 1), special.ndtr(CUT))
        return self._replace(dispersion=self.dispersion * (quantile / CUT) ** 2)

    def __call__(self, squares: np.ndarray) -> np.ndarray:
        z = np.sqrt(squares / self.dispersion)
        way = np.clip((z / self.cut - 1) / (_END - 1), 0, 1)
        return (1 - way**2 * (3 - 2 * way)) / np.maximum(z / self.corner, 1)


def huber(sizes: np.ndarray, weight: np.ndarray, least: float = 0.0) -> tuple[np.ndarray, ...]:
    """Weights under which no row pulls harder than a fairly ordinary one; and the `distances`."""
    distance = distances(sizes, weight, least)
    return _HUBER / np.maximum(distance, _HUBER), distance


def distances(sizes: np.ndarray, weight: np.ndarray, least: float = 0.0) -> np.ndarray:
    """Absolute values over their robust deviation, or over `least`."""
    return np.fmin(sizes / max(median(sizes, weight, 1e-10) / 0.6745, least), LARGEST)


def median(squares: np.ndarray, weight: np.ndarray, rounding: float = 1e-20) -> float:
    """That of the squares which are not 0 by rounding or by a tie."""
    used = (weight > 0) & (squares > rounding)
    squares, weight = squares[used], weight[used]
    if not len(squares):
        return 1.0
    if not np.ptp(weight):
        return np.partition(squares, middle := (len(squares) - 1) // 2)[middle]
    return weighted_quantile(squares[None], weight[None], weight.sum()[None] / 2).item()


def as_normal(squares: np.ndarray, most: np.ndarray, size: int, freedom: float) -> np.ndarray:
    """The squares of a normal that are as rare as these, of `size` values and an unknown scale.

    Args:
        most: What each would be at the least scale that there could be.
    """
    dispersion = _dispersion(squares, np.ones(len(squares)), size)
    tail = special.fdtrc(size, max(freedom, 1), np.minimum(squares / dispersion, most) / size)
    return special.ndtri(np.maximum(tail, 1e-300) / 2) ** 2


def _dispersion(squares: np.ndarray, weight: np.ndarray, size: int = 1) -> float:
    """A few steps from the median towards the normalised divergence's variance, at α = ½."""
    found = median(squares, weight) / special.chdtri(size, 0.5)
    for _ in range(3):
        believed = weight * np.exp(squares * (-0.25 / found))
        found = max(1.5 * (believed @ squares) / (size * believed.sum() + 1e-300), found / 2)
    return found
