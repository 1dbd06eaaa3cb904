"""Minimise weighted losses plus a penalty, for a batch of weightings of the same rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from l2ejax.search.penalised.columns import Design
from l2ejax.search.penalised.remainder import Losses, RowLosses
from l2ejax.solvers.elastic_net import combined, newton_step, product

_MOST_HALVINGS = 30
_SUFFICIENT = 0.1
"""The share of the promised decrease that a step must achieve."""
_ROUNDING = 1e-14
"""Of a sum of losses, and of a slope in standardised units."""
_AT_A_KINK = 1e-9
"""There the slope never vanishes, and reweighting nears the minimum too slowly for more."""


class Standing(NamedTuple):
    """Where each member stands. Every array has a leading member axis and a last of rows."""

    coef: np.ndarray
    """Axes (member, output, column)."""
    eta: np.ndarray
    terms: RowLosses


def limited(slope: np.ndarray, limit: float) -> np.ndarray:
    """Huber's weights: the factor that keeps each row's slope within `limit`."""
    return 1 / np.maximum(np.linalg.norm(slope, axis=-2) / limit, 1)


def rise(old: Standing, new: Standing, limit: float) -> np.ndarray:
    """How much each row's loss rises, if its slope is kept within `limit`."""
    plain = new.terms.loss - old.terms.loss
    if limit == np.inf:
        return plain
    move, before, after = new.eta - old.eta, old.terms.slope, new.terms.slope
    share, most = limited(before, limit), limit * np.linalg.norm(move, axis=-2)
    # A far outlier's loss is too large for its difference to have any digits.
    beyond = (share < 1) & (limited(after, limit) < 1) & ((before * after).sum(-2) > 0)
    return np.where(beyond, share * (before * move).sum(-2), plain.clip(-most, most))


@dataclass(frozen=True)
class PenalisedDescent:
    """For each member, Σ weight·loss + strength·penalty."""

    design: Design
    losses: Losses
    weight: np.ndarray
    """Axes (member, row)."""
    limit: float = np.inf
    """The largest slope that a row may have."""

    def at(self, coef: np.ndarray) -> Standing:
        eta = combined(coef, self.design.x)
        return Standing(coef, eta, self.losses(eta, self.design.unit))

    def slope(self, point: Standing) -> np.ndarray:
        """The gradient of the losses in the coefficients."""
        return product(point.terms.slope * self._weight(point)[:, None], self.design.x.T)

    def curvature(self, point: Standing) -> np.ndarray:
        return point.terms.curvature * self._weight(point)[:, None, None]

    def noise(self, point: Standing) -> np.ndarray:
        """Each member's residual variance, in the units of its objective."""
        if not self.losses.solution.smooth:
            return self.weight.sum(1)  # one nat, as the rows at a kink have any curvature
        slope = point.terms.slope * limited(point.terms.slope, self.limit)[:, None]
        squares = np.vecdot(self.weight, (slope**2).sum(1)) * self.weight.sum(1)
        return squares / np.maximum(np.einsum("kaan->k", self.curvature(point)), 1e-300)

    def __call__(
        self, point: Standing, strength: float, tolerance: float, steps: int
    ) -> tuple[Standing, bool]:
        """The minimum from `point`, and whether every member reached it.

        Args:
            tolerance: For the squared distance from optimality, over the residual variance.
        """
        absolute, ridge = strength * self.design.absolute, strength * self.design.ridge
        if kinked := not self.losses.solution.smooth:
            tolerance = max(tolerance, _AT_A_KINK)
        moving = np.ones(len(point.coef), bool)
        for step in range(steps):
            coef, curvature = point.coef, self.curvature(point)
            slope = self.slope(point) + ridge * coef
            enough = tolerance * self.noise(point) + _ROUNDING**2 * coef[0].size
            excess = np.where(coef != 0, slope + absolute * np.sign(coef), _beyond(slope, absolute))
            unmet = (excess**2).sum((1, 2)) > np.einsum("kaan->k", curvature) * enough
            if step and not (moving & (unmet | kinked)).any():
                return point, True
            target = newton_step(self.design.x, curvature, slope, coef, absolute, ridge)
            point, gain = self._searched(point, target, slope, absolute, ridge)
            moving &= gain > enough / 100
        return point, not moving.any()

    def _weight(self, point: Standing) -> np.ndarray:
        if self.limit == np.inf:
            return self.weight
        return self.weight * limited(point.terms.slope, self.limit)

    def _searched(
        self,
        point: Standing,
        target: np.ndarray,
        slope: np.ndarray,
        absolute: np.ndarray,
        ridge: np.ndarray,
    ) -> tuple[Standing, np.ndarray]:
        """The first of the halved steps to lower the objective, and its size as a quadratic."""
        coef, slack = point.coef, _ROUNDING * np.vecdot(self._weight(point), abs(point.terms.loss))
        for halvings in range(_MOST_HALVINGS + 2):
            new, move = self.at(target), target - coef
            kinks = (absolute * (abs(target) - abs(coef))).sum((1, 2))
            change = np.vecdot(self.weight, rise(point, new, self.limit)) + kinks
            change += (ridge * move * (coef + move / 2)).sum((1, 2))
            failed = ~(change <= _SUFFICIENT * ((slope * move).sum((1, 2)) + kinks) + slack)
            if not failed.any():
                break
            target = target.copy()
            target[failed] = (coef + move / 2 * (halvings < _MOST_HALVINGS))[failed]
        moved = new.eta - point.eta
        size = np.einsum("kan,kabn,kbn->k", moved, self.curvature(point), moved)
        return new, size + (ridge * move**2).sum((1, 2))


def _beyond(slope: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(slope) - threshold, 0)
