"""Cross-validation of the likelihood on chosen rows, with the folds as one batch."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.execution.arrays import either
from l2ejax.search.penalised.columns import Design
from l2ejax.search.penalised.descent import PenalisedDescent, Standing, limited, rise
from l2ejax.search.penalised.parabolas import Parabolas
from l2ejax.search.penalised.remainder import Losses, RowLosses
from l2ejax.search.quantiles import weighted_quantile

_LASSO_STEP, _RIDGE_STEP, _ROUGH_STEP = 0.85, 0.6, 0.7
"""The ratio of one strength to the last. A ridge's fit changes more slowly with it."""
_IDLE, _STILL, _STRIDE = 0.05, 1e-6, 3
"""In squared standard errors of a mean. A gain under the first is none, and a step that moves the
fit so little is followed by one as long as so many. Under the second the path has ended."""
_FAR = 10.0
"""So is a step that moves it by so many for each column: shrinkage is then nearly all its error."""
_BETTER = 0.5
"""Standard errors by which a lower strength must gain. The scores are often flat far below the
strength that estimates best, and the lowest of them is then a matter of chance."""
_LOWEST = 1e-9
"""The last strength, as a share of one at which every direction is still shrunk."""
_RIDGE_TOP = 0.1
"""The degrees of freedom at which a ridge's path begins."""
_CLEARLY, _CROWDED = 2.0, 0.5
"""The walk may end so many standard errors above the best score; or anywhere above it, with so
many coefficients for each row."""
_MORE, _SPARE, _PAST = 1.5, 10, 0.1
"""It goes on at least to a·(the best's coefficients) + b, or to a share of the best's strength."""
_ROUGH, _ROUGHER, _ROUGH_STEPS = 0.1, 2.0, 25
"""A fold is fitted to this share of one coefficient's sampling variance (the second under Huber's
loss, which only screens), in at most so many steps."""
_LONG, _ROWS_A_COLUMN, _MOST_EXPANSIONS = 4096, 40, 8
"""Data are long from so many rows, in all and for each column."""
_PROHIBITIVE = 1e100
"""A strength that leaves only what is unpenalised."""


class Stand(NamedTuple):
    """The folds' fits at one strength."""

    strength: float
    point: Standing


class Walk(NamedTuple):
    """The strengths tried, from the highest, and the one that predicted best."""

    strengths: np.ndarray
    best: Stand


@dataclass(frozen=True)
class Folds:
    """The likelihood of the `kept` rows, with each fold held out in turn."""

    design: Design
    losses: Losses
    fold: np.ndarray
    kept: np.ndarray
    judged: np.ndarray
    """The rows whose held-out loss counts, if they are kept."""
    factor: float = 1.0
    """What the mean loss is multiplied by, before the penalty is added."""
    resistant: bool = False
    """Whether each row's slope is limited, as in Huber's loss."""

    @cached_property
    def weight(self) -> np.ndarray:
        return self.losses.remainder.rows.weight * self.kept

    @cached_property
    def top(self) -> Stand:
        """The least strength at which no fold has a penalised coefficient, or hardly any."""
        design, losses = self.design, self.losses
        start = np.average(losses.about + losses.intercept, 1, self.weight)
        coef = np.zeros((len(self._descent.weight), len(design.unit), len(design.x)))
        coef[..., 0] = start / design.unit * design.intercept
        point = self._descent.at(coef)
        point = self.step(
            Stand(_PROHIBITIVE, point), _PROHIBITIVE, 0 if self.resistant else 1e-8
        ).point
        descent, shrunk = self._limited(point), design.absolute + design.ridge > 0
        point = point._replace(coef=point.coef * ~shrunk)
        if design.absolute.any():
            strength = (np.abs(descent.slope(point)[..., shrunk]) / design.absolute[shrunk]).max()
        else:
            curvature = np.einsum("kaan->k", descent.curvature(point)).max()
            strength = curvature * (1 / design.ridge[shrunk]).sum() / _RIDGE_TOP
        return Stand(max(float(strength), 1 / _PROHIBITIVE), point)

    def take(self, rows: np.ndarray) -> "Folds":
        """Those of the rows in a mask, on the same standardised columns."""
        if rows.all():
            return self
        design = replace(self.design, x=self.design.x.compress(rows, 1))
        fold, kept, judged = (each[rows] for each in (self.fold, self.kept, self.judged))
        losses = self.losses.take(rows)
        return Folds(design, losses, fold, kept, judged, self.factor, self.resistant)

    def at(self, stand: Stand) -> Stand:
        """The same coefficients, on these rows."""
        return stand._replace(point=self._descent.at(stand.point.coef))

    def walk(self) -> Walk:
        """The strengths and the best. Long data are walked by an expansion about the last best."""
        columns, rows = self.design.x.shape
        expands = self.losses.solution.smooth and len(self.design.unit) == 1
        if not expands or rows < max(_LONG, _ROWS_A_COLUMN * columns):
            return self._walked()
        best = self.top
        for _ in range(_MOST_EXPANSIONS):
            walk = _Expansion.of(self, best)._walked()
            if _ROUGH_STEP < walk.best.strength / best.strength < 1 / _ROUGH_STEP:
                break
            best = self._reached(best, walk.best)
        settled = walk.best.strength == best.strength
        return walk._replace(best=best if settled else self._reached(best, walk.best))

    def _reached(self, stand: Stand, promised: Stand) -> Stand:
        """The true fits at the strength of an expansion's, which may have overshot."""
        descent = self._limited(stand.point)
        point = descent.at(promised.point.coef)
        lower = np.vecdot(descent.weight, rise(stand.point, point, descent.limit)) < 0
        return self.step(stand._replace(point=either(lower, point, stand.point)), promised.strength)

    def _walked(self) -> Walk:
        """Lower the strength until the held-out loss has clearly passed its lowest."""
        ridge, sparse = self.design.ridge, self.design.absolute.any()
        ratio = _RIDGE_STEP if not sparse else _ROUGH_STEP if self.resistant else _LASSO_STEP
        last = best = self.top
        shrinking = last.strength * (
            1 if sparse else _RIDGE_TOP / (ridge.max() / ridge[ridge > 0]).sum()
        )
        strengths, moved = [last.strength], _IDLE
        while last.strength > _LOWEST * shrinking:
            telling = _IDLE <= moved <= _FAR * last.point.coef[0].size
            new = self.step(last, last.strength * ratio ** (1 if telling else _STRIDE))
            excess, error = self.excess(best, new)
            strengths.append(new.strength)
            unit = self._variance((new if excess < 0 else best).point) / self._count
            last, moved = new, self._moved(last.point, new.point) / unit
            if excess < -max(_IDLE * unit, _BETTER * error):
                best = new
            elif self._hopeless(best, new, clearly=excess > _CLEARLY * error):
                break
            if moved < _STILL and new.strength < shrinking / 2:
                break
        return Walk(np.array(strengths), best)

    def step(self, stand: Stand, strength: float, tolerance: float | None = None) -> Stand:
        """The folds' fits at a strength near that of `stand`."""
        rough = _ROUGHER / min(self._count, _LONG) if self.resistant else _ROUGH / self._count
        tolerance = tolerance or rough
        point = self._limited(stand.point)(stand.point, strength, tolerance, _ROUGH_STEPS)[0]
        return Stand(strength, point)

    def reach(self, stand: Stand, strength: float, tolerance: float) -> Stand:
        """The folds' fits at any strength. Far below `stand`, few columns at a time enter."""
        lowest = max(strength, _LOWEST * stand.strength)
        for _ in range(math.floor(math.log(lowest / stand.strength, _RIDGE_STEP))):
            stand = self.step(stand, stand.strength * _RIDGE_STEP)
        return self.step(stand, strength, tolerance)

    def held_out(self, point: Standing) -> Standing:
        """Each row as the fold that left it out sees it. The member axis is gone."""
        return Standing(point.coef, self._own(point.eta), RowLosses(*map(self._own, point.terms)))

    def _own(self, values: np.ndarray) -> np.ndarray:
        return values[self.fold, ..., np.arange(len(self.fold))].T

    def predictor(self, stand: Stand) -> np.ndarray:
        """Each row's held-out predictor, in its own units."""
        return self._own(stand.point.eta) * self.design.unit[:, None]

    def freedom(self, stand: Stand) -> float:
        """The effective number of a fold's coefficients."""
        return self._descent.freedom(stand.point, stand.strength)

    def uncertainty(self, stand: Stand) -> np.ndarray:
        """About each row's squared error of prediction, from its x alone.

        A coefficient's variance is the jackknife's over the folds, and its bias is its shrinkage.
        """
        point, descent = stand.point, self._limited(stand.point)
        curvature = np.einsum("kaan->ka", descent.curvature(point))[..., None]
        shrinkage = np.minimum(abs(descent.slope(point)) / (curvature + 1e-300), abs(point.coef))
        squared = ((len(point.coef) - 1) * point.coef.var(0) + shrinkage.mean(0) ** 2).mean(0)
        return np.einsum("j,jn,jn->n", squared, self.design.x, self.design.x)

    def excess(self, old: Stand, new: Stand) -> tuple[float, float]:
        """How much worse `new` predicts the judged than `old`, and the error of that."""
        limit, share = self._limited(old.point).limit, self.weight * self.judged
        share /= share.sum()
        change = rise(self.held_out(old.point), self.held_out(new.point), limit)
        change = self.factor * change.clip(-_PROHIBITIVE, _PROHIBITIVE)
        mean = share @ change
        return mean, math.sqrt(share @ (change - mean) ** 2 / self._count)

    @cached_property
    def _count(self) -> float:
        return max(self.kept.sum(), self.weight.sum())

    @cached_property
    def _descent(self) -> PenalisedDescent:
        weight = self.weight * (self.fold != np.arange(self.fold.max() + 1)[:, None])
        weight *= self.factor / np.maximum(weight.sum(1, keepdims=True), 1e-300)
        return PenalisedDescent(self.design, self.losses.likelihood, weight)

    def _limited(self, point: Standing) -> PenalisedDescent:
        """With Huber's limit at the median held-out slope."""
        if not self.resistant:
            return self._descent
        size = np.linalg.norm(self._own(point.terms.slope), axis=0)
        weight = self.weight * (size > 0)
        limit = float(weighted_quantile(size, weight, weight.sum() / 2))
        return replace(self._descent, limit=max(limit, self._least_limit))

    @cached_property
    def _least_limit(self) -> float:
        """A count may always be off by one, and so may a rating of which most are the same."""
        losses, near = self.losses, self.losses.remainder.near_mode
        if not near.any():
            return float(losses.solution.objective.space.model.discrete)
        return float(abs(losses.likelihood.as_fitted(self.design.unit).slope[..., near]).max() / 2)

    def _hopeless(self, best: Stand, new: Stand, *, clearly: bool) -> bool:
        """Whether to stop at a stand that predicts worse than the best."""
        if not self.design.absolute.any():
            return clearly and new.strength < _PAST * best.strength
        before, now = (
            np.count_nonzero(each.point.coef[:, 0], axis=1).mean() for each in (best, new)
        )
        crowded = now > _CROWDED * self.kept.sum()
        return (clearly or crowded) and now > min(_MORE * before + _SPARE, self.kept.sum() * 0.75)

    def _variance(self, point: Standing) -> float:
        """That of the held-out residuals, in the units of the scores."""
        descent, own = self._limited(point), self.held_out(point)
        alone = Standing(point.coef, own.eta[None], RowLosses(*(each[None] for each in own.terms)))
        weight = self.factor * self.weight / self.weight.sum()
        return max(float(replace(descent, weight=weight[None]).noise(alone)[0]), 1e-300)

    def _moved(self, old: Standing, new: Standing) -> float:
        """The largest change of a fold's fit, in the units of the scores."""
        move = new.eta - old.eta
        return np.einsum("kan,kabn,kbn->k", move, self._limited(new).curvature(new), move).max()


@dataclass(frozen=True)
class _Expansion(Folds):
    """The same folds, with `Parabolas` for their rows."""

    whole: Any = None

    @classmethod
    def of(cls, folds: Folds, stand: Stand) -> "_Expansion":
        own, design = folds.held_out(stand.point), folds.design
        share = limited(own.terms.slope, folds._limited(stand.point).limit)
        terms = own.eta[0], share * own.terms.slope[0], share * own.terms.curvature[0, 0]
        group = 2 * folds.fold + folds.judged
        rows: Any = Parabolas.of(folds.losses.solution, group, folds.weight, design.x, *terms)
        fold, judged = np.divmod(rows.group, 2)
        design = replace(design, x=rows.x)
        return cls(design, rows, fold, rows.weight > 0, judged > 0, folds.factor, whole=folds)

    @cached_property
    def weight(self) -> np.ndarray:
        return self.losses.weight  # type: ignore[attr-defined]

    @cached_property
    def top(self) -> Stand:
        return self.at(self.whole.top)

    @cached_property
    def _count(self) -> float:
        return self.whole._count
