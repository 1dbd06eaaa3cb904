"""A few rows that stand for many, near one fit, so that a walk costs the same for any number."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from l2ejax.search.penalised.remainder import RowLosses
from l2ejax.search.problem import Answer

_NULL = 1e-13


@dataclass(frozen=True)
class Parabolas:
    """They act as `Losses`. Within a group, their sum is the true one's expansion to second order.

    They come in pairs whose slopes differ as the true rows' do, so a score keeps its error.
    """

    solution: Answer
    group: np.ndarray
    weight: np.ndarray
    x: np.ndarray
    """Axes (column, row)."""
    about: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray

    @classmethod
    def of(
        cls,
        solution: Answer,
        group: np.ndarray,
        weight: np.ndarray,
        x: np.ndarray,
        eta: np.ndarray,
        slope: np.ndarray,
        curvature: np.ndarray,
    ) -> "Parabolas":
        """For rows whose losses have this `slope` and `curvature` at `eta`."""
        parts = []
        for number in np.unique(group[weight > 0]):
            rows = np.flatnonzero((group == number) & (weight > 0))
            own = (each.take(rows, -1) for each in (weight, x, eta, slope, curvature))
            parts.append((np.full(2 * len(x), number), *_of_group(*own)))
        return cls(solution, *(np.concatenate(each, -1) for each in zip(*parts, strict=True)))

    @property
    def likelihood(self) -> "Parabolas":
        return self

    def __call__(self, eta: np.ndarray, _: Any) -> RowLosses:
        move = eta - self.about
        slope = self.slope + self.curvature * move
        curvature = np.broadcast_to(self.curvature, move.shape)[:, None]
        return RowLosses(((self.slope + slope) / 2 * move)[:, 0], slope, curvature)


def _of_group(
    weight: np.ndarray, x: np.ndarray, eta: np.ndarray, slope: np.ndarray, curvature: np.ndarray
) -> tuple[np.ndarray, ...]:
    """A pair of rows along each principal axis of the Hessian. It overwrites x."""
    size, share = len(x), weight / weight.sum()
    bend = share @ curvature + 1e-300
    pulls = x @ (share * np.stack([curvature * eta / bend, slope])).T
    x *= np.sqrt(share * curvature / bend)
    products = x @ x.T
    unit = np.sqrt(np.diag(products))[:, None] + 1e-150
    values, vectors = np.linalg.eigh(products / unit / unit.T)
    roots = np.sqrt(values * (values > _NULL))
    about, mean = (pulls / unit).T @ vectors * np.sqrt(size) / np.where(roots > 0, roots, np.inf)
    spread = np.sqrt(share @ slope**2)
    return (
        np.full(2 * size, weight.sum() / (2 * size)),
        np.tile(unit * vectors * roots * np.sqrt(size), 2),
        np.tile(about, 2),
        np.append(mean + spread, mean - spread),
        np.full(2 * size, bend),
    )
