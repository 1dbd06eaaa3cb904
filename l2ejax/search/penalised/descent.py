"""Minimise weighted losses plus a penalty, for a batch of weightings of the same rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from l2ejax.execution.arrays import either, some
from l2ejax.search.penalised.columns import Design
from l2ejax.search.penalised.remainder import Losses, RowLosses
from l2ejax.solvers.elastic_net import combined, newton_step, product
from l2ejax.solvers.loop import descended, is_running
from l2ejax.solvers.status import Status, first_of

_MOST_HALVINGS = 30
_SUFFICIENT = 0.1
"""The share of the promised decrease that a step must achieve."""
_ROUNDING = 1e-14
"""Of a sum of losses, and of a slope in standardised units."""
_UNPENALISED = 1e-9
"""Of the curvature: a ridge that stands for none, so that one formula serves every column."""
_AT_A_KINK = 1e-9
"""There the slope never vanishes, and reweighting nears the minimum too slowly for more."""


class Standing(NamedTuple):
    """Where each member stands. Every array has a leading member axis and a last of rows."""

    coef: np.ndarray
    """Axes (member, output, column)."""
    eta: np.ndarray
    terms: RowLosses


def _sizes(values: np.ndarray) -> np.ndarray:
    """The length over the outputs."""
    return abs(values[..., 0, :]) if values.shape[-2] == 1 else np.linalg.norm(values, axis=-2)


def limited(slope: np.ndarray, limit: float) -> np.ndarray:
    """Huber's weights: the factor that keeps each row's slope within `limit`."""
    return 1 / np.maximum(_sizes(slope) / limit, 1)


def rise(old: Standing, new: Standing, limit: float) -> np.ndarray:
    """How much each row's loss rises, if its slope is kept within `limit`."""
    plain = new.terms.loss - old.terms.loss
    if limit == np.inf:
        return plain
    move, before, after = new.eta - old.eta, old.terms.slope, new.terms.slope
    share, most = limited(before, limit), limit * _sizes(move)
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
        return product(point.terms.slope * self.pulling(point)[:, None], self.design.x.T)

    def curvature(self, point: Standing) -> np.ndarray:
        return point.terms.curvature * self.pulling(point)[:, None, None]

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
        tolerance = tolerance if self.losses.solution.smooth else max(tolerance, _AT_A_KINK)
        rule = _Proximal(
            self, strength * self.design.absolute, strength * self.design.ridge, tolerance
        )
        ended = descended(
            rule.step, lambda state: self.at(state.trial), rule.init(point), steps + _MOST_HALVINGS
        )
        return ended.point, bool((ended.status == Status.CONVERGED).all())

    def freedom(self, point: Standing, strength: float) -> float:
        """The trace of the first member's hat matrix. It takes no more memory than its columns."""
        design, total = self.design, 0.0
        curvatures = np.einsum("aan->an", self.curvature(point)[0])
        for coef, curvature in zip(point.coef[0], curvatures, strict=True):
            used = (coef != 0) | (design.absolute == 0)
            ridge = strength * design.ridge[used] + _UNPENALISED * curvature.sum() + 1e-300
            root = design.x[used] * np.sqrt(curvature) / np.sqrt(ridge)[:, None]
            values = np.linalg.eigvalsh(root @ root.T if len(root) < len(root.T) else root.T @ root)
            total += (values / (1 + values)).sum()
        return round(float(total), 5)

    def pulling(self, point: Standing) -> np.ndarray:
        """The weights, less what the `limit` takes."""
        if self.limit == np.inf:
            return self.weight
        return self.weight * limited(point.terms.slope, self.limit)


class _State(NamedTuple):
    trial: np.ndarray
    point: Standing
    slope: np.ndarray
    """At `point`, with the ridge's."""
    halvings: np.ndarray
    status: np.ndarray


class _Proximal(NamedTuple):
    """Proximal Newton steps, each halved until it lowers the objective."""

    descent: PenalisedDescent
    absolute: np.ndarray
    ridge: np.ndarray
    tolerance: float

    def init(self, point: Standing) -> _State:
        slope, zero = self._slope(point), np.zeros(len(point.coef))
        target = self._target((self.descent.curvature(point), slope, point.coef))
        return _State(target, point, slope, zero, zero)

    def step(self, state: _State, new: Standing) -> _State:
        descent, old = self.descent, state.point
        move, moved = new.coef - old.coef, new.eta - old.eta
        kinks = (self.absolute * (abs(new.coef) - abs(old.coef))).sum((1, 2))
        change = np.vecdot(descent.weight, rise(old, new, descent.limit)) + kinks
        change += (self.ridge * move * (old.coef + move / 2)).sum((1, 2))
        promised = (state.slope * move).sum((1, 2)) + kinks
        slack = _ROUNDING * np.vecdot(descent.pulling(old), abs(old.terms.loss))
        lower = change <= _SUFFICIENT * promised + slack

        slope, curvature = self._slope(new), descent.curvature(new)
        enough = self.tolerance * descent.noise(new) + _ROUNDING**2 * new.coef[0].size
        beyond = np.maximum(abs(slope) - self.absolute, 0)
        excess = np.where(new.coef != 0, slope + self.absolute * np.sign(new.coef), beyond)
        unmet = (excess**2).sum((1, 2)) > np.einsum("kaan->k", curvature) * enough
        size = np.einsum("kan,kabn,kbn->k", moved, descent.curvature(old), moved)
        size += (self.ridge * move**2).sum((1, 2))
        going = (size > enough / 100) & (unmet | (not descent.losses.solution.smooth))
        wanted = lower & going & is_running(state)
        target = some(wanted, self._target, (curvature, slope, new.coef), new.coef)
        taken = _State(target, new, slope, 0 * size, first_of((~going, Status.CONVERGED)))

        spent = first_of((state.halvings >= _MOST_HALVINGS, Status.CONVERGED))
        halved = _State(old.coef + move / 2, old, state.slope, state.halvings + 1, spent)
        return either(lower, taken, halved)

    def _slope(self, point: Standing) -> np.ndarray:
        return self.descent.slope(point) + self.ridge * point.coef

    def _target(self, at: tuple[np.ndarray, ...]) -> np.ndarray:
        curvature, slope, coef = at
        return newton_step(self.descent.design.x, curvature, slope, coef, self.absolute, self.ridge)
