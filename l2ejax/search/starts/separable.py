"""Least squares for a curve, by variable projection (Golub and Pereyra 1973).

Parameters that enter linearly are solved for at every point, so only the others are searched.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.curves import curve_jet, curve_positions
from l2ejax.execution.arrays import Arr, either, library, picked
from l2ejax.execution.stages import by_starts
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.matrices import gram_matrix, solve
from l2ejax.models.space import Space
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.solvers.loop import carried
from l2ejax.solvers.status import Status, first_of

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
    status: Any


@dataclass(frozen=True)
class Separable:
    """The curve of a problem. All but `linear` and the methods that run stages is array code."""

    space: Space
    fixed: Any
    solved: tuple[int, ...] = ()
    """The coordinates that are linear for some member."""

    @cached_property
    def positions(self) -> np.ndarray:
        return curve_positions(self.space)

    @cached_property
    def logarithms(self) -> np.ndarray:
        return self.space.unitless[self.positions]

    def at(self, rows: Rows, theta: Arr) -> tuple[Arr, Arr]:
        """The curves at their own coordinates, and their slopes on an axis before the rows."""
        value, slopes = self._jet(rows, theta)
        return value, library(value).stack(slopes, -2)

    def whole(self, theta: Arr) -> Arr:
        """With zeros for the family's coordinates."""
        return _among(theta, self.positions, self.space.size)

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

    def projected(self, points: Points, theta: Arr, weight: Arr) -> Curves:
        """With the linear coordinates at their best for these weights, by curve and row."""
        xp, linear, used = library(theta), points.linear[:, None], np.array(self.solved, int)
        theta = xp.where(linear, _ABSENT * self.logarithms, theta)
        value, slopes = self._jet(points.rows, theta)
        precision = points.precision[:, None]
        residual = (points.target[:, None] - value) * precision
        if not self.solved:
            return Curves(theta, residual)
        basis = [xp.where(linear[..., at, None], slopes[at], 0) * precision for at in self.solved]
        coef, norm = _solved(*_products(basis, residual, weight))
        least = _LEAST_SHARE * xp.sqrt((weight * residual**2).sum(-1))[..., None] / norm
        coef = xp.where(self.logarithms[used] & ~(coef > 0), least, coef)
        solved = xp.where(self.logarithms[used], _ABSENT + xp.log(coef), coef)
        theta = xp.where(linear, _among(solved, used, theta.shape[-1]), theta)
        return Curves(theta, residual - sum(coef[..., at, None] * a for at, a in enumerate(basis)))

    def best(self, points: Points, guesses: np.ndarray, weight: np.ndarray) -> Curves:
        """The best projection of each curve's guesses, which are on an axis after the curves'."""
        cells = guesses.shape[2] * weight.shape[2]
        return by_starts(_best, self._static, self.fixed, points, (guesses, weight), rows=cells)

    def descended(
        self, points: Points, curves: Curves, weight: np.ndarray | None, steps: Any
    ) -> Curves:
        """By Levenberg and Marquardt's steps.

        Args:
            weight: By member, curve and row; or None for a Cauchy's weights at each step.
        """
        status = first_of((~np.isfinite(curves.residual).all(-1), Status.INVALID))
        state = _Steps(curves, np.full(status.shape, 0.01), np.zeros(curves.theta.shape), status)
        arguments = self._static, self.fixed, points, weight
        return carried(_step, arguments, state, steps, rows=points.target.shape[1]).curves

    def scale(self, points: Points, residual: Arr) -> Arr:
        """The median size of the residuals that the parameters have not used up."""
        xp, weight = library(residual), points.rows.weight[:, None]
        middle = xp.minimum(weight.sum(-1) + len(self.positions) + 1, 2 * weight.sum(-1)) / 2
        rounding = 1e-14 * abs(points.target * points.precision).max(1, keepdims=True) + 1e-300
        return xp.maximum(weighted_quantile(abs(residual), weight, middle), rounding)[..., None]

    @property
    def _static(self) -> "Separable":
        return replace(self, fixed=None)

    def _jet(self, rows: Rows, theta: Arr) -> tuple[Arr, list[Arr]]:
        found = curve_jet(self.space, self.whole(theta), self.fixed, rows, 1)
        return found.value[..., 0], [each[..., 0] for each in found.slopes]


def _best(static: Separable, fixed: Params, points: Points, starts: tuple[Arr, Arr]) -> Curves:
    (guesses, weight), xp = starts, library(starts)
    members, count, each, size = guesses.shape
    weight = weight.repeat(each, 1)
    tried = replace(static, fixed=fixed).projected(
        points, guesses.reshape(members, -1, size), weight
    )
    loss = squares(tried, weight).reshape(members, count, each)
    return picked(tried, loss.argmin(2) + each * xp.arange(count))


def _step(static: Separable, fixed: Params, points: Points, weight: Arr, state: _Steps) -> _Steps:
    curve, (curves, damping, metric, _), xp = replace(static, fixed=fixed), state, library(state)
    if weight is None:
        ratio = curves.residual / (2 * curve.scale(points, curves.residual))
        weight = points.rows.weight[:, None] / (1 + ratio**2)
    slopes = [each * points.precision[:, None] for each in curve._jet(points.rows, curves.theta)[1]]
    slopes = [xp.where(xp.isfinite(each), each, 0) for each in slopes]
    gram, right = _products(slopes, curves.residual, weight)
    metric, searched = xp.maximum(metric / 4, gram.diagonal(0, -2, -1)), ~points.linear[:, None]
    step = _solved(gram, right, damping[..., None] * metric * searched)[0]
    longest = abs(step * (curve.logarithms & searched)).max(-1, keepdims=True)
    step /= xp.maximum(longest / _LONGEST_LOG_STEP, 1)
    trial = curve.projected(points, curves.theta + step, weight)
    gain = 1 - squares(trial, weight) / squares(curves, weight)
    # In a long valley even slight damping stops the steps, so they end only without it.
    still = abs(gain) < _STILL
    status = first_of(
        (still & (damping < _DAMPING[0]), Status.CONVERGED),
        (~(damping < _DAMPING[1]), Status.STALLED),
    )
    damping = damping * xp.where(still & (damping < 1), 1e-5, xp.where(gain > 0, 1 / 5, 8))
    return _Steps(either(gain > 0, trial, curves), damping, metric, status)


def squares(curves: Curves, weight: Arr) -> Arr:
    """The weighted sum of squared residuals, or ∞ for a curve that is not defined."""
    xp, total = library(curves), (weight * curves.residual**2).sum(-1) + 0 * curves.theta.sum(-1)
    return xp.where(xp.isfinite(total), total, np.inf)


def own_norms(basis: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The norm of the part of each vector of a basis that the others do not span."""
    correlation, norm = _correlations(gram_matrix(list(np.moveaxis(basis, -2, 0)), weight))
    return norm / np.sqrt(np.abs(np.diagonal(np.linalg.inv(correlation), axis1=-2, axis2=-1)))


def _among(values: Arr, positions: np.ndarray, size: int) -> Arr:
    """Vectors of this size, with the values at these positions and zeros elsewhere."""
    xp, source = library(values), np.full(size, len(positions))
    source[positions] = np.arange(len(positions))
    return xp.concatenate([values, xp.zeros((*values.shape[:-1], 1))], -1)[..., source]


def _products(basis: list[Arr], target: Arr, weight: Arr) -> tuple[Arr, Arr]:
    """The weighted inner products of the basis with itself, and with the target."""
    every = gram_matrix([*basis, target], weight)
    return every[..., :-1, :-1], every[..., :-1, -1]


def _solved(gram: Arr, right: Arr, penalty: Any = 0.0) -> tuple[Arr, Arr]:
    """The coefficients of a basis with these `_products`, and its norms."""
    correlation, norm = _correlations(gram, penalty)
    norm = library(norm).where(norm > 0, norm, 1)
    return solve(correlation, (right / norm)[..., None])[..., 0] / norm, norm


def _correlations(gram: Arr, penalty: Any = 0.0) -> tuple[Arr, Arr]:
    """The penalised matrix, scaled to a unit diagonal and safe to invert; and the scales."""
    xp, identity = library(gram), np.eye(gram.shape[-1])
    norm = xp.sqrt(gram.diagonal(0, -2, -1) + penalty)
    unit = xp.where(norm > 0, 1 / norm, 0)
    matrix = gram * unit[..., None] * unit[..., None, :] * (1 - identity) + (1 + _RIDGE) * identity
    return xp.where(xp.isfinite(matrix).all((-2, -1), keepdims=True), matrix, identity), norm
