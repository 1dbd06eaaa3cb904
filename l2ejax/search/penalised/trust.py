"""Decide, from held-out predictions, which rows a penalised fit can trust.

With more columns than rows, a fit can pass through any outlier that it sees. So a row is judged
only by fits that left it out, and the strength is chosen on the rows that pass.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtri

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.penalties import Penalty
from l2ejax.search.default.caution import TOLERATED, first_alpha, objective_of
from l2ejax.search.default.views import IMPOSSIBLE, deviations
from l2ejax.search.penalised.columns import Columns, Design
from l2ejax.search.penalised.folds import Folds, Stand, Walk
from l2ejax.search.penalised.remainder import Losses, Remainder
from l2ejax.search.samples import weighted_quantile

_REJECTED = 3.5
"""Standard deviations of a held-out residual. A normal passes it once in 2,000 rows."""
_HARMFUL = 1.0
"""Standard errors by which rows with extreme predictors may worsen the prediction of the rest."""
_MOST_WALKS, _SETTLED = 4, 0.005
"""The rows are judged again after each walk, until no more than this share changes sides."""


def loss_factor(losses: Losses, unit: np.ndarray, used: np.ndarray) -> float:
    """What makes the mean loss of the `used` rows as curved as glmnet's deviance over 2.

    A family's own scale then cancels, and a strength means about the same under every criterion.
    """
    weight = losses.remainder.rows.weight * used
    wanted = weight.sum()
    if not losses.remainder.others:
        wanted = losses.likelihood.as_fitted(unit).information[0] @ weight
    found = losses.as_fitted(unit).information[0] @ weight
    return float(wanted / found) if found > 0 else 1.0


@dataclass(frozen=True)
class Trusted:
    """The folds of the rows that passed."""

    folds: Folds
    ordinary: np.ndarray
    """The rows that were not set aside for their predictors."""

    @cached_property
    def walk(self) -> Walk:
        return self.folds.walk()


@dataclass(frozen=True)
class Trial:
    """The rows of one penalised problem, and their folds."""

    remainder: Remainder
    columns: Columns
    fold: np.ndarray
    penalty: Penalty

    def everyone(self, criterion: DPD, *, exact: bool) -> Trusted:
        """For the likelihood. Unless the fit is `exact`, a first walk finds the family's shape."""
        every = np.ones(len(self.fold), bool)
        trusted = Trusted(self._folds(self._null(every, criterion), every), every)
        if exact or not self.remainder.others:
            return trusted
        predictor = trusted.folds.predictor(trusted.walk.best)
        return Trusted(
            self._folds(self.remainder.fitted(predictor, every, criterion), every), every
        )

    def screened(self, extreme: np.ndarray) -> Trusted:
        """Walk by Huber's loss without the `extreme` rows, and then by likelihood without outliers.

        Huber's loss is convex, so it follows a rare level or a sharp peak, which weights that fall
        to 0 would give up before the fit came near.
        """
        ordinary = ~extreme
        folds = self._folds(self._null(ordinary, Adaptive()), ordinary, resistant=True)
        stand = folds.walk().best
        if extreme.any():
            folds, stand = self._admitting(folds, stand)
        ordinary, trusted = folds.kept, None
        for _ in range(_MOST_WALKS):
            losses = self.remainder.fitted(folds.predictor(stand), ordinary, Adaptive())
            kept = ordinary & _plausible(losses, folds, stand, ordinary)
            if trusted and (kept != folds.kept).mean() <= _SETTLED:
                break
            folds = self._folds(losses, kept)
            trusted = Trusted(folds, ordinary)
            stand = trusted.walk.best
        assert trusted is not None
        return trusted

    def _admitting(self, folds: Folds, stand: Stand) -> tuple[Folds, Stand]:
        """With the extreme rows that are plausible, unless together they harm the others."""
        losses = self.remainder.fitted(folds.predictor(stand), folds.kept, Adaptive())
        wider = replace(folds, kept=folds.kept | _plausible(losses, folds, stand, folds.kept))
        refitted = wider.step(stand, stand.strength)
        excess, error = folds.excess(stand, refitted)
        return (wider, refitted) if excess <= _HARMFUL * error else (folds, stand)

    def _null(self, used: np.ndarray, criterion: DPD) -> Losses:
        zeros = np.zeros((self.remainder.problem.space.dimension, len(used)))
        return self.remainder.fitted(zeros, used, criterion)

    def _folds(self, losses: Losses, kept: np.ndarray, *, resistant: bool = False) -> Folds:
        weight, intercept = self.remainder.rows.weight * kept, self.remainder.intercept
        unit = self.remainder.unit(weight)
        design = Design.of(self.columns, weight, self.penalty, unit, intercept=intercept)
        factor = 1.0 if resistant else loss_factor(losses.likelihood, unit, kept)
        return Folds(design, losses, self.fold, kept, factor, resistant)


def _plausible(losses: Losses, folds: Folds, stand: Stand, ordinary: np.ndarray) -> np.ndarray:
    """Which held-out residuals are within reach of the model and of the error of its predictor.

    The spread of the folds gives that error. A row that some of them saw is allowed only a typical
    one, since an outlier that drags them would excuse itself.
    """
    space, unit = losses.remainder.problem.space, folds.design.unit
    weight = losses.remainder.rows.weight * ordinary

    def median(values: np.ndarray) -> float:
        return float(weighted_quantile(values, weight, weight.sum() / 2))

    alpha = float(first_alpha(space, np.inf))
    surprise = losses.under(objective_of(space), alpha).as_fitted(unit).surprise[0]
    curvature = np.einsum("kaan->n", losses.likelihood.as_fitted(unit).curvature)
    variance = (len(stand.point.eta) - 1) * stand.point.eta.var(0).mean(0)
    widening = 1 + curvature * np.where(ordinary, median(variance), variance)
    possible, surprise = surprise < IMPOSSIBLE, surprise / widening
    if space.model.discrete:  # counts have no scale to take up what the fit has yet to explain
        surprise /= max(2 * median(surprise) / chdtri(space.dimension, 0.5) / TOLERATED, 1)
    else:
        surprise *= median(widening)
    return possible & (deviations(surprise, space) < _REJECTED)
