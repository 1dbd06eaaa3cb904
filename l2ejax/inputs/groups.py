"""The groups that rows belong to, the effects that a fit has given them, and smooth terms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

WILD = 0.5
"""A row or a level with less weight is reported."""
_LIMIT = 40.0
"""It stands for the infinite effect of a group whose counts are all at one end of their range."""


class TermRows(NamedTuple):
    """One term of a formula, at some rows."""

    name: str
    codes: np.ndarray
    """Each row's position in `levels`."""
    levels: Any
    """A pandas index."""
    columns: tuple[str, ...]
    values: np.ndarray
    """What a row's effects multiply."""
    covaries: np.ndarray | None
    """Which pairs of a level's random effects have a covariance. None for absorbed effects."""


class Places(NamedTuple):
    """The same for rows that a fit is applied to. A code of −1 is a typical group."""

    codes: np.ndarray
    values: np.ndarray


class TermEffects(NamedTuple):
    """One term's, by level."""

    name: str
    levels: Any
    columns: tuple[str, ...]
    estimates: np.ndarray
    rows: np.ndarray
    weight: np.ndarray
    covariance: np.ndarray | None
    """Of random effects."""
    variance: np.ndarray
    """Of each level's estimates, given all else."""
    following: np.ndarray
    """How far they fall when the intercept, if there is one, or a coefficient rises by 1."""


class Effects(NamedTuple):
    """All of a fit's."""

    terms: tuple[TermEffects, ...]
    typical: float
    typical_following: np.ndarray
    """The sum of a typical row's absorbed effects, and of their `following`."""
    log_likelihood: float
    """What integrating the random effects out adds to that of the rows, given the effects."""
    size: int
    """The number of absorbed effects that are free, and of variances and covariances."""

    def of_rows(self, places: Sequence[Places]) -> np.ndarray:
        """The sum of each row's effects."""
        found = self._summed(places, [each.estimates for each in self.terms], self.typical)
        return found[:, 0]

    def doubt(self, places: Sequence[Places], *, new_groups: bool) -> tuple[np.ndarray, np.ndarray]:
        """The `following` of that sum, and its variance given the coefficients.

        Args:
            new_groups: Whether a row in no known group has a random effect, and not one of 0.
        """
        variance = self.unknown(places) * new_groups
        for term, (codes, values) in zip(self.terms, places, strict=True):
            variance += np.einsum("ni,nij,nj->n", values, term.variance[codes], values) * (
                codes >= 0
            )
        following = [each.following for each in self.terms]
        return self._summed(places, following, self.typical_following), variance

    def unknown(self, places: Sequence[Places]) -> np.ndarray:
        """The variance of each row's random effects in the groups that are new."""
        variance = np.zeros(len(places[0].codes))
        for term, (codes, values) in zip(self.terms, places, strict=True):
            if term.covariance is not None:
                variance += np.vecdot(values @ term.covariance, values) * (codes < 0)
        return variance

    def _summed(self, places: Sequence[Places], arrays: list[np.ndarray], typical: Any) -> Any:
        total, untold = 0.0, np.zeros(len(places[0].codes), bool)
        for term, array, (codes, values) in zip(self.terms, arrays, places, strict=True):
            array = np.nan_to_num(np.atleast_3d(array), posinf=_LIMIT, neginf=-_LIMIT)
            total += np.einsum("ni,nij->nj", values * (codes >= 0)[:, None], array[codes])
            untold |= term.covariance is None and codes < 0
        return total + np.multiply.outer(untold, np.atleast_1d(typical))


class Smooth(NamedTuple):
    """A curve, whose coefficients are random effects with a variance that sets its smoothness."""

    name: str
    parameter: str
    """The name of the coefficients that it is among, such as "coef"."""
    columns: np.ndarray
    """Its positions in those."""
    free: int
    """How many of the first have no penalty. The last of them is a line."""
    grid: np.ndarray
    basis: np.ndarray
    """Some values of its x, and its columns there."""
    freedom: float = np.nan
    """Its effective degrees of freedom, once it is fitted."""

    @property
    def rough(self) -> np.ndarray:
        return self.columns[self.free :]
