"""Decide, from held-out predictions, which rows a penalised fit can trust.

With more columns than rows, a fit can pass through any outlier that it sees. So a row is judged
only by fits that left it out, and the strength is chosen on the rows that pass.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtri, ndtr

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.penalties import Penalty
from l2ejax.execution.arrays import written
from l2ejax.search import remote
from l2ejax.search.default.cautious import TOLERATED, first_alpha
from l2ejax.search.default.steps import STEPS, WALKED
from l2ejax.search.default.views import IMPOSSIBLE, deviations
from l2ejax.search.penalised.columns import Design, ScaledColumns
from l2ejax.search.penalised.descent import rise
from l2ejax.search.penalised.finish import loss_factor
from l2ejax.search.penalised.folds import Folds, Stand, Walk
from l2ejax.search.penalised.remainder import Losses, Remainder
from l2ejax.search.quantiles import weighted_quantile

_RARE = 0.0014
"""The tail probability at which a held-out row is rejected: 3.2 standard deviations."""
_FALSE_COUNTS = 0.1
"""Of clean counts, about so many are rejected in all: a fixed share could be every rare event."""
_REMOTE, _MOST_REMOTE = 3.5, 0.4
"""Standard deviations beyond which predictors are remote, and the most rows that may be so."""
_TAINTED = 0.8
"""Unless over this share of them are plausible, those that are may owe it to luck."""
_CORE, _NARROWER, _MOST_CONCENTRATIONS = 2.0, 0.95, 10
"""A concentration step keeps the rows within so many standard deviations, and must bring the
variance under this share of what it was."""
_UNMASKED = 0.5
"""The steps together must bring it under this share. Trimming alone narrows clean rows less, and
would have good rows rejected for disagreeing with its errors."""
_MOST_WALKS, _SETTLED, _FEW = 4, 0.005, 0.05
"""The rows are judged after each walk. Its strength stands if at most these shares of them change
sides, and are newly admitted."""


@dataclass(frozen=True)
class Trusted:
    """The folds of the rows that passed."""

    folds: Folds
    ordinary: np.ndarray
    """The rows that were not set aside for their predictors."""
    walked: Walk | None = None

    @property
    def alpha(self) -> float:
        """The default's. The outliers are out, so it need not be higher than that of clean rows."""
        solution = self.folds.losses.solution
        clean = STEPS[WALKED - 1] * first_alpha(solution.objective.space, np.inf)
        return float(min(solution.setting.alpha, clean))

    @cached_property
    def walk(self) -> Walk:
        return self.walked or self.folds.walk()


@dataclass(frozen=True)
class Trial:
    """The rows of one penalised problem, and their folds."""

    remainder: Remainder
    columns: ScaledColumns
    fold: np.ndarray
    penalty: Penalty
    remoteness: np.ndarray
    """Of each row's predictors, in standard deviations."""

    @cached_property
    def remote(self) -> np.ndarray:
        """The rows that have no say in a column's scale, or in the strength."""
        return self.remoteness > max(_REMOTE, self._remoteness_of(_MOST_REMOTE))

    @cached_property
    def extreme(self) -> np.ndarray:
        """The remote rows that lie beyond a gap. A long tail is judged row by row."""
        return self.remote & remote.beyond_gap(self.remoteness.clip(0), self.remainder.rows.weight)

    def _remoteness_of(self, share: float) -> float:
        """That which this share of the rows exceed."""
        weight = self.remainder.rows.weight
        return float(weighted_quantile(self.remoteness, weight, (1 - share) * weight.sum()))

    def everyone(self, criterion: DPD, *, exact: bool) -> Trusted:
        """For the likelihood. Unless the fit is `exact`, a first walk finds the family's shape."""
        every = np.ones(len(self.fold), bool)
        trusted = Trusted(self._folds(self._null(every, criterion), every), every)
        if exact or not self.remainder.others:
            return trusted
        predictor = trusted.folds.predictor(trusted.walk.best)
        losses = self.remainder.fitted(predictor, every, criterion)
        return Trusted(self._folds(losses, every), every)

    def screened(self, sampled: np.ndarray) -> Trusted:
        """Walk by Huber's loss without the remote rows, and then by likelihood without outliers.

        Huber's loss is convex, so it follows a rare level or a sharp peak, which weights that fall
        to 0 would give up before the fit came near. It needs only the `sampled` rows.
        """
        ordinary = ~self.extreme
        share = np.average(self.remote, weights=self.remainder.rows.weight)
        # A remote group has stragglers, so as many rows again sit out the first walk.
        calm = self.remoteness <= self._remoteness_of(min(2 * share, _MOST_REMOTE))
        folds = self._folds(self._null(calm & sampled, Adaptive()), calm, resistant=True)
        few = folds.take(sampled)
        core, stand = _concentrated(few, few.walk().best)
        folds, walk = replace(folds, kept=written(calm & sampled, sampled, core)), None
        stand = folds.at(stand)
        for _ in range(_MOST_WALKS):
            losses = self.remainder.fitted(folds.predictor(stand), folds.kept, Adaptive())
            plausible = _plausible(losses, folds, stand)
            if not walk and 2 * (plausible & self.remote).sum() < self.remote.sum():
                ordinary = ~self.remote  # they disagree as a group, gap or no gap
            settled = ((ordinary & plausible) != folds.kept).mean() <= _SETTLED
            if walk:
                admitted = self._admitted(folds, stand, losses, plausible, ~ordinary)
                ordinary, plausible = ordinary | admitted, plausible | admitted
                if settled and admitted.mean() <= _FEW:
                    return Trusted(replace(folds, kept=ordinary & plausible), ordinary, walk)
            folds = self._folds(losses, ordinary & plausible)
            walk = folds.walk()
            stand = walk.best
        return Trusted(folds, ordinary, walk)

    def _admitted(
        self, folds: Folds, stand: Stand, losses: Losses, plausible: np.ndarray, aside: np.ndarray
    ) -> np.ndarray:
        """Those of the rows set `aside` that `may_return`.

        A shrunk fit cannot predict far out, so those that it rejects are judged by one another.
        """
        if not aside.any():
            return aside
        doubted = plausible[aside].mean() < _TAINTED
        rows = aside & (plausible | doubted)
        wider = replace(folds, kept=folds.kept | rows)
        refitted = wider.step(stand, stand.strength)
        if doubted:
            rows = aside & _plausible(
                replace(losses, about=wider.predictor(refitted)), wider, refitted
            )
        change = rise(folds.held_out(stand.point), folds.held_out(refitted.point), np.inf)
        believed = folds.weight * folds.judged * np.exp(-_alpha(losses) * _surprise(losses))
        agree = remote.may_return(believed, np.where(believed > 0, change, 0), folds.freedom(stand))
        return rows & agree & (rows[aside].mean() >= _TAINTED)

    def _null(self, used: np.ndarray, criterion: DPD) -> Losses:
        zeros = np.zeros((self.remainder.problem.space.dimension, len(used)))
        return self.remainder.fitted(zeros, used, criterion)

    def _folds(self, losses: Losses, kept: np.ndarray, *, resistant: bool = False) -> Folds:
        weight = self.remainder.rows.weight * (kept & ~self.remote)
        intercept = self.remainder.intercept
        unit = self.remainder.unit(weight)
        design = Design.of(self.columns, weight, self.penalty, unit, intercept=intercept)
        factor = 1.0 if resistant else loss_factor(losses, unit, kept)
        return Folds(design, losses, self.fold, kept, ~self.remote, factor, resistant)


def _concentrated(folds: Folds, stand: Stand) -> tuple[np.ndarray, Stand]:
    """Refit to the rows nearest to their held-out predictions, if that narrows them greatly.

    Many outliers on one side blur Huber's fit so much that they no longer stand out.

    Returns:
        The rows that were fitted, and their fits.
    """
    remainder = folds.losses.remainder
    if remainder.near_mode.any():
        return folds.kept, stand  # the nearest rows would all be tied
    losses = remainder.fitted(folds.predictor(stand), folds.kept, Adaptive())

    def seen(stand: Stand) -> tuple[np.ndarray, float]:
        about = folds.predictor(stand) - losses.intercept
        surprise = _surprise(replace(losses, about=about))
        level = _level(losses, surprise, folds.kept)
        return deviations(surprise / level, remainder.problem.space) < _CORE, level

    (core, first), found = seen(stand), (folds.kept, stand)
    level = first
    if remainder.problem.space.model.discrete and _UNMASKED * first < 1:
        return found  # `_level` has a floor
    for _ in range(_MOST_CONCENTRATIONS):
        narrower = replace(folds, kept=folds.kept & core)
        refitted = narrower.step(found[1], stand.strength * np.sqrt(level / first))
        core, lower = seen(refitted)
        if not lower < _NARROWER * level:
            break
        found, level = (narrower.kept, refitted), lower
    return found if level < _UNMASKED * first else (folds.kept, stand)


def _alpha(losses: Losses) -> float:
    """The default's cautious α."""
    return float(first_alpha(losses.remainder.problem.space, np.inf))


def _surprise(losses: Losses) -> np.ndarray:
    objective = Adaptive().objective(losses.remainder.problem.space)
    return losses.under(objective, _alpha(losses)).surprises()


def _median(losses: Losses, values: np.ndarray, used: np.ndarray) -> float:
    weight = losses.remainder.rows.weight * used
    return float(weighted_quantile(values, weight, weight.sum() / 2))


def _level(losses: Losses, surprise: np.ndarray, used: np.ndarray) -> float:
    """The median surprise over a normal's. Counts are never taken to vary less than they may."""
    space = losses.remainder.problem.space
    level = 2 * _median(losses, surprise, used) / chdtri(space.dimension, 0.5)
    return max(level / TOLERATED, 1) if space.model.discrete else max(level, 1 / IMPOSSIBLE)


def _plausible(losses: Losses, folds: Folds, stand: Stand) -> np.ndarray:
    """Which held-out residuals are within reach of the model and of the error of its predictor."""
    space, unit, used = losses.remainder.problem.space, folds.design.unit, folds.kept
    terms = losses.likelihood.as_fitted(unit)
    variance = np.minimum(folds.uncertainty(stand), IMPOSSIBLE)
    widening = 1 + variance * np.einsum("kaan->n", terms.curvature) / len(unit)
    # The predictor may move towards the row, at a price. A normal's surprise falls by `widening`.
    move, surprise = -terms.slope[0] * (variance / widening), _surprise(losses)
    nearer = _surprise(replace(losses, about=losses.about + move * unit[:, None]))
    price = -(move * terms.slope[0] / widening).sum(0) / 2
    possible, surprise = surprise < IMPOSSIBLE, np.minimum(surprise, nearer + price)
    if space.model.discrete:  # counts have no scale to take up what the fit has yet to explain
        surprise /= _level(losses, surprise, used)
        return possible & (surprise < np.log(folds.weight.sum() / _FALSE_COUNTS))
    near = 2 * ndtr(-deviations(surprise * _median(losses, widening, used), space)) > _RARE
    near |= losses.remainder.near_mode & folds.judged
    return possible & (near if near.all() else near | (losses.tails() > _RARE))  # for long tails
