"""The estimator for a trimmed likelihood: search, then reweight."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.trimmed import Trimming
from l2ejax.errors import FitError, InputError
from l2ejax.execution.arrays import picked, taken
from l2ejax.fitting.estimator import ALONE, Estimates, Estimator
from l2ejax.fitting.reweighted import reported, reweighted
from l2ejax.inference import reweighting
from l2ejax.inference.covariance import Errors
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.results.trimmed import TrimmedFit
from l2ejax.search.cohort import Cohort
from l2ejax.search.given import natural_values
from l2ejax.search.guards.checks import accurate, refinement
from l2ejax.search.guards.diagnosis import endings, refuse_undefined, refuse_undefined_slope
from l2ejax.search.guards.exact import ExactFit, is_rounding
from l2ejax.search.guards.levels import has_lost_levels
from l2ejax.search.guards.limits import FAR
from l2ejax.search.samples import search_size
from l2ejax.search.solutions import exact_solution
from l2ejax.search.subsets import has_ties
from l2ejax.search.trimming import verdict
from l2ejax.search.trimming.concentration import TrimmedLanes, TrimmedRows, met_kink
from l2ejax.search.trimming.exploration import Explored, explore
from l2ejax.search.trimming.keep import (
    at_ends,
    breakdown,
    refuse_unsuited,
    resolved,
    weight_at_ends,
)
from l2ejax.search.trimming.leverage import is_captured, uncaptured
from l2ejax.search.trimming.passes import Cut
from l2ejax.search.trimming.stages import Found, along_edges, cuts_of, extended, kept_of
from l2ejax.search.trimming.subsets import MOST_SUBSETS
from l2ejax.solvers.status import Status
from l2ejax.sources.source import Source

_ROUNDED = "The values of y are rounded, and the kept rows all round to their fitted value."


class _Optima(NamedTuple):
    """Every array has a leading member axis."""

    keep: int
    explored: Explored


class TrimmedEstimator(Estimator[Trimming, _Optima]):
    def numbers(self, length: int) -> int:
        problem = self.problem
        most = 2 * search_size(problem) if problem.space.model.normalisable else length
        return max(super().numbers(length), min(length, most) * (problem.restarts or MOST_SUBSETS))

    def size(self, source: Source) -> int | None:
        refuse_unsuited(self.problem)
        return None if self.problem.space.model.normalisable else source.count

    def kinds(self, cohort: Cohort) -> np.ndarray:
        """Members that agree in k and in their counts are given the same subsets."""
        refuse_unsuited(self.problem)
        keeps, weight = np.zeros(len(cohort.total), int), cohort.samples.rows.weight
        for member, ends in enumerate(self._ends(cohort)):
            with suppress(InputError, FitError):  # alone, the member will raise it again
                keep = resolved(self.problem, self.criterion, cohort.total[member], ends)
                self.criterion.ranks(keep)  # which checks that there are weights for so many
                keeps[member] = keep
        shares = kept_of(cohort.samples.rows, keeps / cohort.total, self.problem.fullness)
        plain = ((weight == 0) | (weight == 1)).all(1)
        traits = np.column_stack([keeps, shares, cohort.samples.count, plain])
        return np.where(keeps > 0, np.unique(traits, axis=0, return_inverse=True)[1], ALONE)

    def search(self, cohort: Cohort) -> _Optima:
        ends = self._ends(cohort.take(np.arange(1)))[0]
        keep = resolved(self.problem, self.criterion, cohort.total[0], ends)
        task = replace(self._task(cohort, keep), tied=bool(has_ties(cohort.samples).any()))
        return _Optima(keep, explore(task, whole=cohort.whole))

    def estimates(self, cohort: Cohort, found: _Optima) -> Estimates | None:
        problem, task, lanes = self.problem, self._task(cohort, found.keep), found.explored.lanes
        if not (cohort.whole and problem.space.model.normalisable):
            return None
        real = cohort.samples.rows.weight > 0
        ordinary = verdict.sound(lanes)[:, 0] & (np.isfinite(lanes.loss[:, 0]) | ~real).all(1)
        ordinary &= ~verdict.suspect(task, lanes) & ~is_captured(task, lanes.theta[:, 0])
        if not len(members := np.flatnonzero(ordinary)):
            return None
        task, lanes = task.take(members), taken(lanes._replace(loss=None, weight=None), members)
        final = reweighting.reweighted(task, lanes.theta[:, 0])
        point = reweighting.point_of(task, final)
        settled = (
            final.solved & ~final.drift.any(1) & (lanes.drift[:, 0] * final.theta <= FAR).all(1)
        )
        natural = natural_values(problem, task.samples.origin, final.theta[:, None])[:, 0]
        errors = None if task.ranks.last else reweighting.errors(task, final)
        brief = _Optima(found.keep, Explored(lanes, *taken(found.explored[1:], members)))
        return Estimates(members, brief, settled, natural, lanes.value[:, 0], errors, point)

    def are_sound(self, cohort: Cohort, estimates: Estimates) -> np.ndarray:
        point: Any = estimates.point
        sound = ~has_lost_levels(self.problem, cohort.samples, point.theta[:, None])
        return sound & accurate(self.problem, point.objective, cohort.samples, point.theta, 0.0)

    def finish(self, cohort: Cohort, found: _Optima, given: Params) -> Fit:
        problem, samples, source = self.problem, cohort.samples, cohort.source
        space, keep = problem.space, found.keep
        criterion = replace(self.criterion, keep=keep)
        minima, exact = self._minima(cohort, found)
        if not exact and met_kink(minima.task, minima.lanes):
            kinked = replace(self, problem=replace(problem, smooth=False))
            minima, exact = kinked._minima(cohort, kinked.search(cohort))

        task, lanes = minima.task, minima.lanes
        record = partial(TrimmedFit, problem, source=source, labels=source.labels, given=given)
        if exact:
            kept = task.samples.rows.take((0, lanes.weight[0, 0] > 0)).take(None)
            on_plane = task.samples._replace(rows=kept)
            optimum = exact_solution(problem, criterion, source, on_plane, exact, minima.starts)
            estimate = optimum, Errors.unavailable(space, "as the scale is 0")
            if is_rounding(problem, task.samples, exact):
                rounded = replace(optimum, notes=(_ROUNDED,))
                with suppress(FitError):
                    estimate = reported(replace(task, problem=problem), rounded, None, source)
            return record(*estimate, optimum=optimum, cut=Cut(0.0, 0.5, keep))
        if verdict.suspect(task, lanes)[0] and (error := verdict.degenerate(task, lanes, keep)):
            raise error
        if not np.isfinite(lanes.loss[0, 0]).all():
            refuse_undefined(problem, source, samples, lanes.theta[0, 0])
        if error := verdict.failure(task, lanes, keep):
            if (lanes.status == Status.INVALID).any():
                refuse_undefined_slope(problem, source, samples, lanes.theta[0, 0])
            raise FitError(
                f"{error} {endings(problem, samples, lanes.status, lanes.theta, lanes.value)}"
            )

        sound = np.flatnonzero(verdict.sound(lanes))
        lanes, cut = picked(lanes, sound[None]), minima.cuts[sound[0]]
        first = uncaptured(self._task(cohort, found.keep), lanes.theta[0, 0])
        final = reweighted(task, first, source)
        if final is None and task.samples.count[0] == source.count:
            lanes = along_edges(task, lanes)
            cut = cuts_of(task, lanes)[0]
        optimum = verdict.solution(task, lanes, criterion, minima.starts, source.count)
        if finer := refinement(problem, samples, optimum):
            return replace(self, problem=finer).fit(cohort, given)
        optimum = optimum.noted(breakdown(problem, keep, source.total), minima.note)
        return record(
            *reported(task, optimum, final, source),
            optimum=optimum,
            cut=cut,
            profile=_profile(task, lanes),
            taper=None if final is None else float(final.cut[0]),
        )

    def _ends(self, cohort: Cohort) -> np.ndarray:
        """Per member, the weight of the counts at either end of their range."""
        space, fixed, rows = self.problem.space, self.problem.fixed, cohort.samples.rows
        if not space.model.discrete:
            return np.zeros((len(cohort.total), 1))
        if not cohort.whole:
            return np.array([source.sum(at_ends, space, fixed) for source in cohort.sources])
        return weight_at_ends(space, fixed, rows)

    def _task(self, cohort: Cohort, keep: int) -> TrimmedRows:
        problem, samples, criterion = self.problem, cohort.samples, self.criterion
        share = kept_of(samples.rows, keep / cohort.total, problem.fullness)
        return TrimmedRows(problem, samples, share, criterion.ranks(keep), criterion.scale_ratio)

    def _minima(self, cohort: Cohort, found: _Optima) -> tuple[Found, ExactFit | None]:
        """One member's minima over all rows, or an exact fit as soon as a stage shows one."""
        task, source, keep = self._task(cohort, found.keep), cohort.source, found.keep
        lanes, starts, note = found.explored
        if lanes.loss is None:
            rows = task.at(lanes.theta)
            lanes = lanes._replace(loss=rows.loss, weight=rows.weight)
        minima = Found(task, lanes, cuts_of(task, lanes), int(starts[0]), note)
        exact = verdict.exact(task, lanes, source, keep)
        if exact or cohort.whole:
            return minima, exact
        minima = extended(minima, source, keep)
        return minima, verdict.exact(minima.task, minima.lanes, source, keep)


def _profile(task: TrimmedRows, lanes: TrimmedLanes) -> tuple[np.ndarray, np.ndarray] | None:
    """The kept rows' losses in order, and the weights of their ranks, unless those are equal."""
    if task.ranks.flat or task.ranks.last:
        return None
    order = np.argsort(lanes.loss[0, 0])
    kept = task.kept(lanes.loss[:, :1])[0, 0, order]
    loss, kept = lanes.loss[0, 0, order][kept > 0], kept[kept > 0]
    density = task.ranks.between(np.cumsum(kept) / kept.sum()) / kept
    return loss, density / density.max()
