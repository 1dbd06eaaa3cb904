"""The rows of a grouped regression that are far out in X, or in what the effects leave of it."""

from typing import Any, NamedTuple

import numpy as np

from l2ejax.designs.groups import Grouping, inverses
from l2ejax.search import remote
from l2ejax.search.grouped.weights import distances
from l2ejax.search.quantiles import weighted_quantile

_NEAR, _FAR = 3.0, 5.0
"""Robust deviations of a column. Within the first a row has its whole say in the start."""
_LARGE, _LEAST_LOG_SPREAD = 3.0, 0.7
"""A count is remote if the logarithm of its mean is so many deviations high, gap or no gap."""
_SHOULDER = 1.3
"""A valley begins so much further out than it would among residuals, which are nearer to normal."""
_FEW_VALUES = 40
"""Among so few distinct values a gap is no clearer for their being repeated."""
_DECIDING = 0.1
"""A row decides its level's slope if its leverage there is so near to 1."""
_RIDGE = 1e-8
"""Of the diagonal of a level's ZᵀWZ. A smaller one would be lost in the inverse's rounding."""
_FINE = 200
"""Distances are pooled in so many steps for each factor of e, so that none need be sorted."""


class Leverage(NamedTuple):
    say: np.ndarray
    """Each row's weight in the start."""
    apart: np.ndarray
    """Whether it is remote in X."""
    large: Any = False
    """Whether it is remote only for the size of its count."""

    @classmethod
    def of(cls, x: np.ndarray, raw: np.ndarray, columns: Any, frequency: np.ndarray) -> "Leverage":
        """In these `columns`, whose centre is 0. A row that is 0 in `raw` shows no spread."""
        furthest, apart = np.full(len(x), _NEAR), np.zeros(len(x), bool)
        for column in columns:
            weight = frequency * (raw[:, column] != 0)
            distance = distances(np.abs(x[:, column]), weight)
            furthest = np.maximum(furthest, distance)
            apart |= _remote_on_its_side(distance, x[:, column] > 0, weight)
        return cls(np.maximum((_NEAR / furthest) ** 4, 1e-250), apart)

    def with_slopes(self, groupings: list[Grouping], frequency: np.ndarray) -> "Leverage":
        """A far row that decides its level's slope fits any y, and so is remote without a gap."""
        apart = self.apart.copy()
        for each in (each for each in groupings if each.width > 1):
            decides = unfitted([each], frequency) < _DECIDING
            for column in each.values.T[measured(each.values, [])]:
                middle = weighted_quantile(column, frequency, frequency.sum() / 2)
                apart |= decides & (distances(np.abs(column - middle), frequency) > _FAR)
        return self._replace(apart=apart)

    def with_counts(self, information: np.ndarray, frequency: np.ndarray) -> "Leverage":
        """A large count decides more than a small one, as a row that is far out in X does."""
        distance = distances(np.sqrt(information + 1), frequency)
        say = (_NEAR / np.maximum(distance, _NEAR)) ** 2
        logs = np.log(information + 1e-300)
        logs -= weighted_quantile(logs, frequency, frequency.sum() / 2)
        large = distances(np.abs(logs), frequency, _LEAST_LOG_SPREAD) > _LARGE
        large &= (logs > 0) & (information > 1)
        large |= is_remote(distance, frequency)
        return Leverage(self.say * say, self.apart, large & ~self.apart)

    def joined(self, other: "Leverage") -> "Leverage":
        return Leverage(np.minimum(self.say, other.say), self.apart | other.apart)


def measured(x: np.ndarray, curves: list[np.ndarray]) -> np.ndarray:
    """The columns with over two values, but for the bends of curves. A dummy is not far out."""
    varied = np.flatnonzero(((x > x.min(0)) & (x < x.max(0))).any(0))
    return np.setdiff1d(varied, np.concatenate([[], *curves]))


def varying(x: np.ndarray, groupings: list[Grouping]) -> np.ndarray:
    """Which entries of X their own level's effects could not fit.

    A singleton has none, and nor has a column that describes the groups or has a random slope. What
    shrunk effects leave of those shows only how small the group is.
    """
    found = np.ones(x.shape, bool)
    for each in groupings:
        fitted = _unshrunk(each, np.ones(len(x))) @ each.gathered(x)
        found &= np.abs(x - each.scattered(fitted)) > np.sqrt(_RIDGE)
    return found


def unfitted(groupings: list[Grouping], frequency: np.ndarray) -> np.ndarray:
    """1 less each row's greatest leverage in a level of its own, were the effects not shrunk."""
    found = np.ones(len(frequency))
    for each in groupings:
        found = np.minimum(found, 1 - each.quadratic(_unshrunk(each, frequency)))
    return found


def _unshrunk(grouping: Grouping, weight: np.ndarray) -> np.ndarray:
    """The inverse of each level's ZᵀWZ, which may be singular."""
    blocks = grouping.blocks(weight)
    return inverses(blocks + _RIDGE * np.eye(grouping.width) * (blocks + _RIDGE))


def is_remote(distance: np.ndarray, frequency: np.ndarray) -> Any:
    """Which rows lie beyond a gap or a valley."""
    if distance.max() < _FAR:
        return False
    step = (_FINE * np.log1p(distance)).astype(int)
    weight = np.bincount(step, frequency)
    filled, found = np.flatnonzero(weight), np.zeros(len(weight), bool)
    middle, weight = np.expm1((filled + 0.5) / _FINE), weight[filled]
    if len(filled) <= _FEW_VALUES:  # as for a column that describes the groups
        weight = weight * min(len(filled) / weight.sum(), 1)
    valley = remote.past_valley(middle / _SHOULDER, weight, _FAR)
    found[filled] = remote.beyond_gap(middle, weight) | valley
    return found[step]


def _remote_on_its_side(distance: np.ndarray, above: np.ndarray, frequency: np.ndarray) -> Any:
    """Wrong values at one end of a column leave no gap in a long tail at its other end."""
    found = is_remote(distance, frequency)
    for side in (above, ~above) if np.any(found) else ():
        found &= ~side | is_remote(distance, frequency * (side | (distance < _FAR)))
    return found
