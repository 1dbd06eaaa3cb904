"""The columns of X in units that outliers do not set, and the rows that are extreme in them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from l2ejax.criteria.penalties import Penalty
from l2ejax.search.problem import HESSIAN_LIMIT
from l2ejax.search.quantiles import weighted_quantile

_EPSILON = float(np.finfo(float).eps)
_LARGEST = 1e50
"""In typical distances. Sums of fourth powers stay finite."""
_FENCE = 6.0
"""Times the upper quartile of the distances from the median: 6.9 standard deviations of a normal,
so that clean columns have their ordinary standard deviation."""
_TIED = 0.25
"""A column with so many rows at its median is coarse, like a dummy: only wild values count."""
_LONGEST = 16
"""So many columns are examined alone."""
_AXES, _POWERS = 2, 6
"""So many principal axes are examined, after so many steps of the power method."""
_NARROWEST = 0.02
"""In typical distances: the least spread of a measure of remoteness, which ties can make 0."""
_FLAT = 1e-7
"""A standard deviation, in typical distances, that is only rounding."""


class ScaledColumns(NamedTuple):
    """Each column as `median` + `typical`·`z`, where `z` has axes (column, row)."""

    z: np.ndarray
    median: np.ndarray
    typical: np.ndarray
    """The median of the distances that are not 0, which suits a dummy as well as a measurement."""
    inside: np.ndarray
    """Which values count towards a standard deviation."""

    @classmethod
    def of(cls, columns: np.ndarray, weight: np.ndarray) -> "ScaledColumns":
        """`columns` has axes (column, row)."""
        z = np.array(columns, float, order="C")
        median = weighted_quantile(z, weight, weight.sum() / 2)
        z -= median[:, None]
        z[np.abs(z) <= 4 * _EPSILON * np.abs(median)[:, None]] = 0
        distance, counted = np.abs(z), weight * (z != 0)
        typical, quartile = (
            weighted_quantile(distance, counted, share * counted.sum(1)) for share in (0.5, 0.75)
        )
        typical = np.where(np.isfinite(typical), typical, np.where(median, np.abs(median), 1))
        z /= typical[:, None]
        inside = distance <= _FENCE * quartile[:, None]
        return cls(z.clip(-_LARGEST, _LARGEST, out=z), median, typical, inside)

    def take(self, rows: np.ndarray) -> "ScaledColumns":
        return self._replace(z=self.z[:, rows], inside=self.inside[:, rows])

    def moments(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each `z` inside its fence, or 1 for a constant's."""
        total = np.maximum(self.inside @ weight, 1e-300)
        near = self.z * self.inside
        mean = near @ weight / total
        variance = np.square(near, out=near) @ weight / total - mean**2
        return mean, np.sqrt(np.where(variance > (_FLAT * (1 + abs(mean))) ** 2, variance, 1))

    def remoteness(self, weight: np.ndarray, skipped: tuple[int, ...], seed: int) -> np.ndarray:
        """How many standard deviations each row is out: in some columns, in all, or on an axis.

        Rows that are moved in a few of many columns are lost in the noise of the others, so the
        columns with the longest tails are also examined alone. A level of a factor is not remote.
        """
        coarse = (self.z == 0) @ weight > _TIED * weight.sum()
        z = np.where(coarse[:, None] & self.inside, 0, self.z)
        z[list(skipped)] = 0
        squares = np.square(z)
        longest = np.argsort(-(squares @ weight))[:_LONGEST]
        sizes = np.einsum("jn,jn->n", squares, squares) ** 0.25, squares[longest].sum(0) ** 0.5
        near = np.clip(z, -_FENCE, _FENCE, out=squares)  # or a few wild rows would own the axes
        axes = [_on_axes(each, weight / weight.sum(), seed) for each in (near, near[longest])]
        return _beyond(np.vstack([*sizes, *axes, *(-each for each in axes)]), weight).max(0)


def _beyond(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Standard deviations above the median, measured below it, where high outliers do not reach."""
    low, middle = (weighted_quantile(values, weight, s * weight.sum()) for s in (0.16, 0.5))
    return (values - middle[:, None]) / np.maximum(middle - low, _NARROWEST)[:, None]


def _on_axes(z: np.ndarray, share: np.ndarray, seed: int) -> np.ndarray:
    """The rows' places on the first principal axes."""
    axes = np.random.default_rng(seed).normal(size=(min(_AXES, len(z)), len(z)))
    for _ in range(_POWERS):
        scores = axes @ z
        scores -= (scores @ share)[:, None]
        axes = np.linalg.qr(z @ (scores * share).T).Q.T
    return axes @ z


@dataclass(frozen=True)
class Design:
    """Standardised columns, after a column of ones if there is an intercept, and their penalty.

    A quadratic form is made diagonal, so that one solver serves every penalty.
    """

    x: np.ndarray
    """Axes (column, row)."""
    absolute: np.ndarray
    ridge: np.ndarray
    """With `absolute`, each column's weights in the penalty at a strength of 1."""
    intercept: bool
    centre: np.ndarray
    scale: np.ndarray
    unit: np.ndarray
    """For each output, the unit in which its predictor is measured."""
    basis: np.ndarray | None
    """The standardised coefficients that each of the rotated columns stands for."""

    @classmethod
    def of(
        cls,
        columns: ScaledColumns,
        weight: np.ndarray,
        penalty: Penalty,
        unit: np.ndarray,
        *,
        intercept: bool,
    ) -> "Design":
        mean, deviation = columns.moments(weight)
        mean = mean if intercept else -columns.median / columns.typical
        centre = (columns.median + columns.typical * mean) * intercept
        scale, first = columns.typical * deviation, int(intercept)
        x = np.ones((first + len(scale), len(weight)))
        np.subtract(columns.z, mean[:, None], out=x[first:])
        x[first:] /= deviation[:, None]
        times = np.array(penalty.multipliers or np.ones(len(scale)))
        ridge, basis = times * (1 - penalty.absolute), None
        if (form := penalty.form(len(scale))) is not None:
            ridge, basis = _diagonal(form / np.outer(scale, scale), x[first:], weight, intercept)
        elif not (penalty.absolute or penalty.multipliers) and len(scale) > max(
            len(weight), HESSIAN_LIMIT
        ):
            # A ridge's fit lies in the span of the rows. Only its errors would need the rest.
            ridge, basis = ridge[: len(weight)], np.linalg.qr(x[first:]).Q.T
        if basis is not None:
            x = np.vstack([x[:first], basis @ x[first:]])
        absolute = times[: len(ridge)] * penalty.absolute
        absolute, ridge = (np.pad(each, (first, 0)) for each in (absolute, ridge))
        return cls(x, absolute, ridge, intercept, centre, scale, unit, basis)

    def natural(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The user's `intercept` and `coef`, from coefficients with last axes (output, column)."""
        coef = coef * self.unit[:, None]
        slopes = coef[..., int(self.intercept) :]
        slopes = (slopes if self.basis is None else slopes @ self.basis) / self.scale
        return coef[..., 0] * self.intercept - slopes @ self.centre, slopes.mT


def _diagonal(
    form: np.ndarray, x: np.ndarray, weight: np.ndarray, intercept: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A form's eigenvalues, and its eigenvectors as rows.

    Directions that neither it nor the rows determine are left out. B-splines beside an intercept
    have one, as they add up to 1.
    """
    values, vectors = np.linalg.eigh(form)
    null = values <= len(values) * _EPSILON * values[-1]
    share, free = weight / weight.sum(), vectors.T[null] @ x
    free -= intercept * (free @ share)[:, None]
    directions, sizes, _ = np.linalg.svd(free * np.sqrt(share), full_matrices=False)
    unpenalised = (vectors[:, null] @ directions)[:, sizes > _FLAT]
    basis = np.hstack([unpenalised, vectors[:, ~null]]).T
    return np.pad(values[~null], (unpenalised.shape[1], 0)), basis
