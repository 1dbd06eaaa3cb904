"""The fit of the majority at the cautious α, and the rows that stand apart from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.objective import Objective
from l2ejax.execution.arrays import picked
from l2ejax.models.atoms import at_atoms
from l2ejax.models.layers import core_share, curve_of, has_other_predictors
from l2ejax.search import remote
from l2ejax.search.default.cautious import CautiousAlpha
from l2ejax.search.default.views import IMPOSSIBLE, View, deviations, predicts, viewed
from l2ejax.search.default.widths import may_vary
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples

REJECTED = 4.5
"""Standard deviations. A normal passes it once in 150,000 rows."""
EXPLAINED = 2.7
"""Standard deviations, within which a row is plainly one of the fit's own."""
_INTERPOLATED = 2
"""A flexible mean may pass through so many outliers."""
_FEW_ZEROS = 0.2
"""Under this share, rows at the lowest count may be errors, such as a code for a missing value."""
_NARROWER, _MINORITY = 0.15, 0.45
"""A narrow minimum wins if it leaves so many more of the rows clearly apart, but not this many."""
_SHARPER = 0.15
"""And if its rows gain this many nats more than they would by merely cutting the others off, as an
edge through the middle of one group does."""


class Majority(NamedTuple):
    """The cautious fit of each member, and how it sees the rows."""

    theta: Any
    z: Any
    """Their deviations."""
    seen: View
    apart: Any


@dataclass(frozen=True)
class CautiousSamples:
    """Samples that stand for `total` rows each, as a fit at the cautious α sees them."""

    problem: Problem
    samples: Samples
    cautious: CautiousAlpha
    total: np.ndarray

    @property
    def _weight(self) -> np.ndarray:
        return self.samples.rows.weight

    @property
    def _objective(self) -> Objective:
        return Adaptive().objective(self.problem.space)

    @property
    def _of_x(self) -> np.ndarray:
        """For the fences, which are those of X and not of y."""
        return np.arange(1 + self.samples.rows.x.shape[-1]) > 0

    @cached_property
    def _informative(self) -> np.ndarray:
        """The weights in a search for gaps. Many zeros are no evidence of a narrow fit."""
        y, space = self.samples.rows.y, self.problem.space
        weight = self._weight * ~at_atoms(space.model, y) if space.model.atoms else self._weight
        if not space.model.discrete or space.layout.event:
            return weight
        above = y > y.min(1, keepdims=True)
        few = np.vecdot(weight, ~above) < _FEW_ZEROS * weight.sum(1)
        return weight * (above | few[:, None])

    def _view(self, theta: np.ndarray) -> View:
        return viewed(self.problem, self._objective, self.samples, theta, self.cautious.alpha)

    def _edges(self, z: np.ndarray, informative: np.ndarray) -> remote.Groups:
        informative = informative * (z < IMPOSSIBLE)
        return remote.edges(
            z, informative, remote.Groups(True, True), self.problem.fullness - 1, REJECTED
        )

    def _majority(self, pair: np.ndarray) -> Majority:
        """The best minimum, or the narrowest if that leaves a large group clearly apart."""
        view = self._view(pair)
        z = deviations(view.surprise / self.cautious.excess[:, None, None], self.problem.space)
        z = np.where(view.surprise < IMPOSSIBLE, z, IMPOSSIBLE)
        apart = z > self._edges(z, self._informative[:, None]).loose
        apart |= remote.past_valley(z, self._informative[:, None] * (z < IMPOSSIBLE), REJECTED)
        possible = self._weight * (z < IMPOSSIBLE).any(1)
        (best, narrow), count = np.einsum("mln,mn->lm", apart, possible), possible.sum(1)
        # To a mixture, a group that stands apart is a component.
        most = min(_MINORITY, 1 - core_share(self.problem.space.model))
        wins = (best + _NARROWER * count < narrow) & (narrow <= most * count)
        kept = possible * ~apart[:, 1]
        gain = np.vecdot(kept, view.log_f[:, 1] - view.log_f[:, 0])
        with np.errstate(divide="ignore", invalid="ignore"):
            wins &= gain / kept.sum(1) > np.log((count - best) / (count - narrow)) + _SHARPER
        return picked(Majority(pair, z, view, apart), wins.astype(int))

    def _fences(self, majority: Majority, fenced: bool) -> Any:
        if not (fenced and predicts(self.problem.space)):
            return None
        rows, rejected = self.samples.rows, majority.z > REJECTED
        ends = remote.fences(rows, rejected, majority.seen.error, self.problem.bases)
        if has_other_predictors(self.problem.space.model):  # a vast spread rejects nothing
            low, high = remote.fences_of_x(rows, self.problem.bases, remote.STRAYS)
            ends = np.maximum(ends[0], low), np.minimum(ends[1], high)
        if curve := curve_of(self.problem.space.model):
            # The other rows may not determine a curve that passes through the remote ones.
            beyond = rows.weight * ~remote.inside(rows, only(self._of_x, ends))
            ends = only(~self._of_x | (np.vecdot(beyond, rejected - 0.5) > 0)[:, None], ends)
        if curve or may_vary(self.problem.space):
            ends = only(self._of_x | ~self._cuts_good_rows(majority.z, ends)[:, None], ends)
        for atom in self.problem.space.model.atoms:  # they stand apart by design
            at = np.where(self._of_x, np.nan, atom)
            ends = np.fmin(ends[0], at), np.fmax(ends[1], at)
        most = remote.has_majority(rows, remote.inside(rows, ends))
        return only(most[:, None], ends) if most.any() else None

    def _cuts_good_rows(self, z: np.ndarray, fences: Any) -> np.ndarray:
        """Whether the fence in y cuts through a wide level, or one that reaches the outliers."""
        rows = self.samples.rows
        beyond = remote.inside(rows, only(self._of_x, fences)) & ~remote.inside(rows, fences)
        good, bad = (np.vecdot(rows.weight * beyond, m) for m in (z < EXPLAINED, z > REJECTED))
        wide = rows.width is not None and (rows.width != 1).any(1)
        # If most of them are explained, a fit may have covered the outliers by being wide.
        return (good > _INTERPOLATED) & (wide | (bad > good))

    def _judged_weight(self, z: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """The weights of the rows that a fit should be near: all inner ones but a far cluster.

        Rows far beyond the cluster stay, as do a spline's, which can give up a whole region.
        """
        edge = np.inf if self.problem.bases else self._edges(z, self._informative * inner).cluster
        return self._weight * inner * ((z < edge) | (z > 4 * edge))


def only(chosen: np.ndarray, fences: Any) -> Any:
    """The fences of these members and columns, and none for the others."""
    return np.where(chosen, fences[0], -np.inf), np.where(chosen, fences[1], np.inf)
