"""Least squares for a curve, by variable projection (Golub and Pereyra 1973).

Parameters that enter linearly are solved for at every point, so only the others are searched.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.curves import curve_jet, curve_positions
from l2ejax.execution.arrays import either, some
from l2ejax.inputs.rows import Rows
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import weighted_quantile

_ABSENT = -200.0
"""The logarithm at which a positive coefficient adds nothing, yet shows what it multiplies."""
_LEAST_SHARE = 1e-4
"""Of the residuals' size, that a positive coefficient explains when it would rather be negative."""
_RIDGE = 1e-13
_LONGEST_LOG_STEP = 2.0
_STILL, _DAMPING = 1e-4, (1e-8, 1e5)
"""The relative gain, and the least and the most damping, at which the steps end."""


class Points(NamedTuple):
    """What curves are fitted to. Every array has the axes (member, row)."""

    rows: Rows
    target: Any
    """The value of the curve that each row suggests."""
    precision: Any
    """One over its standard deviation, up to a factor. Frequencies are in `rows`."""
    ordinary: Any
    """As in `Samples`."""
    linear: Any
    """With the axes (member, coordinate): whether it is solved for."""


class Curves(NamedTuple):
    """Every array has the axes (member, curve)."""

    theta: Any
    residual: Any
    """By row, times its precision."""


class _Steps(NamedTuple):
    curves: Curves
    damping: Any
    metric: Any
    going: Any


@dataclass(frozen=True)
class Separable:
    """The curve of a problem."""

    problem: Problem

    @cached_property
    def positions(self) -> np.ndarray:
        return curve_positions(self.problem.space)

    @cached_property
    def logarithms(self) -> np.ndarray:
        return self.problem.space.unitless[self.positions]

    def at(self, rows: Rows, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The curves at their own coordinates, and their slopes on an axis before the rows."""
        found = curve_jet(self.problem.space, self.whole(theta), self.problem.fixed, rows, 1)
        return found.value[..., 0], np.stack([each[..., 0] for each in found.slopes], -2)

    def whole(self, theta: np.ndarray) -> np.ndarray:
        """With zeros for the family's coordinates."""
        whole = np.zeros((*theta.shape[:-1], self.problem.space.size))
        whole[..., self.positions] = theta
        return whole

    def linear(self, rows: Rows, theta: np.ndarray) -> np.ndarray:
        """Per member, coordinates that leave their own and each other's slopes alone at these θ."""
        size = theta.shape[-1]
        moves = np.vstack([np.zeros(size), np.eye(size)])
        step = np.where(self.logarithms, 0.3, 0.3 * theta)
        moved = theta[:, :, None] + moves * step[:, :, None]
        slopes = self.at(rows, moved.reshape(len(theta), -1, size))[1]
        slopes = slopes.reshape(*moved.shape, -1) / np.exp(moved * self.logarithms)[..., None]
        change = np.abs(slopes[:, :, 1:] - slopes[:, :, :1])
        disturbs = (change > 1e-9 * np.abs(slopes[:, :, :1])).any((1, 4))
        disturbs |= disturbs.mT
        linear = (np.abs(slopes[:, :, 0]) > 0).any((1, 3))
        for at in range(size):
            linear[:, at] &= ~(disturbs[:, at] & linear)[:, : at + 1].any(1)
        return linear

    def projected(self, points: Points, theta: np.ndarray, weight: np.ndarray) -> Curves:
        """With the linear coordinates at their best for these weights, by curve and row."""
        linear, used = points.linear[:, None], points.linear.any(0)
        theta = np.where(linear, _ABSENT * self.logarithms, theta)
        value, slopes = self.at(points.rows, theta)
        precision = points.precision[:, None]
        residual = (points.target[:, None] - value) * precision
        basis = np.where(linear[..., used, None], slopes[:, :, used], 0) * precision[:, :, None]
        coef, norm = _least_squares(basis, residual, weight)
        least = _LEAST_SHARE * np.sqrt(np.vecdot(weight, residual**2))[..., None] / norm
        coef = np.where(self.logarithms[used] & ~(coef > 0), least, coef)
        solved = np.where(self.logarithms[used], _ABSENT + np.log(coef), coef)
        theta[..., used] = np.where(linear[..., used], solved, theta[..., used])
        return Curves(theta, residual - (coef[..., None, :] @ basis)[..., 0, :])

    def descended(
        self, points: Points, curves: Curves, weight: np.ndarray | None, steps: int
    ) -> Curves:
        """By Levenberg and Marquardt's steps, for one curve a member.

        Args:
            weight: By member, curve and row; or None for a Cauchy's weights at each step.
        """
        going = np.isfinite(curves.residual).all(-1)
        state = _Steps(curves, np.full(going.shape, 0.01), np.zeros(curves.theta.shape), going)
        for _ in range(steps):
            state = some(state.going, self._step, (points, weight, state), state)
        return state.curves

    def scale(self, points: Points, residual: np.ndarray) -> np.ndarray:
        """The median size of the residuals that the parameters have not used up."""
        weight = points.rows.weight[:, None]
        middle = np.minimum(weight.sum(-1) + len(self.positions) + 1, 2 * weight.sum(-1)) / 2
        rounding = 1e-14 * np.abs(points.target * points.precision).max(1, keepdims=True) + 1e-300
        return np.maximum(weighted_quantile(np.abs(residual), weight, middle), rounding)[..., None]

    def _step(self, inputs: tuple[Points, Any, _Steps]) -> _Steps:
        points, weight, (curves, damping, metric, _) = inputs
        if weight is None:
            ratio = curves.residual / (2 * self.scale(points, curves.residual))
            weight = points.rows.weight[:, None] / (1 + ratio**2)
        slopes = self.at(points.rows, curves.theta)[1] * points.precision[:, None, None]
        slopes = np.where(np.isfinite(slopes), slopes, 0)
        metric = np.maximum(metric / 4, np.vecdot(slopes**2, weight[:, :, None]))
        penalty = damping[..., None] * metric * ~points.linear[:, None]
        step = _least_squares(slopes, curves.residual, weight, penalty)[0]
        longest = np.abs(step * (self.logarithms & ~points.linear[:, None])).max(-1, keepdims=True)
        step /= np.maximum(longest / _LONGEST_LOG_STEP, 1)
        trial = self.projected(points, curves.theta + step, weight)
        gain = 1 - squares(trial, weight) / squares(curves, weight)
        # In a long valley even slight damping stops the steps, so they end only without it.
        still = np.abs(gain) < _STILL
        going = ~(still & (damping < _DAMPING[0])) & (damping < _DAMPING[1])
        damping = damping * np.select([still & (damping < 1), gain > 0], [1e-5, 1 / 5], 8)
        return _Steps(either(gain > 0, trial, curves), damping, metric, going)


def squares(curves: Curves, weight: np.ndarray) -> np.ndarray:
    """The weighted sum of squared residuals, or ∞ for a curve that is not defined."""
    total = np.vecdot(weight, curves.residual**2) + 0 * curves.theta.sum(-1)
    return np.where(np.isfinite(total), total, np.inf)


def own_norms(basis: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The norm of the part of each vector of a basis that the others do not span."""
    correlation, norm = _correlations((basis * weight[..., None, :]) @ basis.mT)
    return norm / np.sqrt(np.abs(np.diagonal(np.linalg.inv(correlation), axis1=-2, axis2=-1)))


def _least_squares(
    basis: np.ndarray, target: np.ndarray, weight: np.ndarray, penalty: Any = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of the basis, whose axis is before the rows', and its norms."""
    weighted = basis * weight[..., None, :]
    correlation, norm = _correlations(weighted @ basis.mT, penalty)
    norm = np.where(norm > 0, norm, 1)
    right = np.vecdot(weighted, target[..., None, :]) / norm
    return np.linalg.solve(correlation, right[..., None])[..., 0] / norm, norm


def _correlations(gram: np.ndarray, penalty: Any = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """The penalised matrix, scaled to a unit diagonal and safe to invert; and the scales."""
    norm, identity = np.sqrt(np.diagonal(gram, 0, -2, -1) + penalty), np.eye(gram.shape[-1])
    unit = np.where(norm > 0, 1 / norm, 0)
    matrix = gram * unit[..., None] * unit[..., None, :] * (1 - identity) + (1 + _RIDGE) * identity
    return np.where(np.isfinite(matrix).all((-2, -1), keepdims=True), matrix, identity), norm
