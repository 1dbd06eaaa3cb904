"""The estimator for a trimmed likelihood: search, then reweight."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective
from l2ejax.criteria.trimmed import Trimming
from l2ejax.errors import FitError, InputError
from l2ejax.estimators.base import ALONE, Estimator
from l2ejax.estimators.reweighted import reported, reweighted
from l2ejax.execution.arrays import picked, taken
from l2ejax.inference import reweighting
from l2ejax.inference.covariance import Errors, divergence_errors
from l2ejax.inference.reweighting import Reweighted
from l2ejax.models.base import Params
from l2ejax.models.layers import is_normalisable
from l2ejax.results.fit import Fit
from l2ejax.results.trimmed import TrimmedFit
from l2ejax.search.answers import exact_answer
from l2ejax.search.concentration import TrimmedCandidates, TrimmedRows
from l2ejax.search.divergence import minimised
from l2ejax.search.given import natural_values
from l2ejax.search.guards.checks import accurate, refinement
from l2ejax.search.guards.diagnosis import describe_ends, refuse_undefined, refuse_undefined_slope
from l2ejax.search.guards.exact import ExactFit, is_rounding
from l2ejax.search.guards.levels import has_lost_levels
from l2ejax.search.members import Estimate, Members, Point
from l2ejax.search.samples import search_size
from l2ejax.search.starts.subsets import has_ties
from l2ejax.search.trimming import answers
from l2ejax.search.trimming.concentration import met_kink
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

_SLOW = "as a least quantile converges more slowly than √n, and has no Wald errors: use `bootstrap`"
_ROUNDED = "The values of y are rounded, and the kept rows all round to their fitted value."


class _Optima(NamedTuple):
    """Every array has a leading member axis."""

    keep: int
    explored: Explored


class _Details(NamedTuple):
    keep: int
    optima: Explored
    """Without their rows' losses and weights."""
    final: Reweighted | None
    carried: Found | None = None
    """The optima of a member that is alone, if they needed care."""
    exact: ExactFit | None = None
    substitute: Estimate | None = None
    """A divergence's, where reweighting has no regular solution."""


class TrimmedEstimator(Estimator[Trimming, _Optima]):
    def numbers(self, length: int) -> int:
        problem = self.problem
        most = 2 * search_size(problem) if is_normalisable(problem.space.model) else length
        return max(super().numbers(length), min(length, most) * (problem.restarts or MOST_SUBSETS))

    def size(self, source: Source) -> int | None:
        refuse_unsuited(self.problem)
        return None if is_normalisable(self.problem.space.model) else source.count

    def kinds(self, members: Members) -> np.ndarray:
        """Members that agree in k and in their counts are given the same subsets."""
        refuse_unsuited(self.problem)
        keeps, weight = np.zeros(len(members.total), int), members.samples.rows.weight
        for member, ends in enumerate(self._ends(members)):
            with suppress(InputError, FitError):  # alone, the member will raise it again
                keep = resolved(self.problem, self.criterion, members.total[member], ends)
                self.criterion.ranks(keep)  # which checks that there are weights for so many
                keeps[member] = keep
        shares = kept_of(members.samples.rows, keeps / members.total, self.problem.fullness)
        plain = ((weight == 0) | (weight == 1)).all(1)
        traits = np.column_stack([keeps, shares, members.samples.count, plain])
        return np.where(keeps > 0, np.unique(traits, axis=0, return_inverse=True)[1], ALONE)

    def search(self, members: Members) -> _Optima:
        ends = self._ends(members.take(np.arange(1)))[0]
        keep = resolved(self.problem, self.criterion, members.total[0], ends)
        task = replace(self._task(members, keep), tied=bool(has_ties(members.samples).any()))
        return _Optima(keep, explore(task, whole=members.whole))

    def finish(self, members: Members, found: _Optima) -> Estimate | None:
        problem, keep, carried = members.problem, found.keep, None
        task, optima = self._task(members, keep), found.explored.candidates
        if not (members.alone or (members.whole and is_normalisable(problem.space.model))):
            return None
        real = members.samples.rows.weight > 0
        usual = answers.sound(optima)[:, 0] & (np.isfinite(optima.loss[:, 0]) | ~real).all(1)
        usual &= ~answers.suspect(task, optima) & members.whole
        first = optima.theta[:, 0]
        brief = found.explored._replace(candidates=optima._replace(loss=None, weight=None))
        if not members.alone:
            if not len(at := np.flatnonzero(usual & ~is_captured(task, first))):
                return None
            members = members.take(at)
            task = task.take(at)
            first, brief = taken((first, brief), at)
        else:
            if not usual[0]:
                carried, exact = self._carried(members, found)
                if exact:
                    return _exact(members, _Details(keep, brief, None, carried, exact))
                first = carried.candidates.theta[:, 0]
            first = uncaptured(task, first[0])[None]
            task = carried.task if carried else task

        optima = carried.candidates if carried else brief.candidates
        final = reweighted(members, task, first, optima.drift[:, 0])
        details = _Details(keep, brief, final, carried)
        if not members.alone:
            estimate = _estimate(members, task, details)
            usual = final.solved & ~final.drift.any(1) & accurate(members, estimate.point)
            usual &= ~has_lost_levels(problem, members.samples, final.theta[:, None])
            return estimate.take(np.flatnonzero(usual))
        if final is None:
            details = _substituted(members, task, details)
        estimate = _estimate(members, task, details)
        bare = estimate.point._replace(theta=(details.carried or brief).candidates.theta[:, 0])
        if finer := refinement(members, bare):
            members = members.with_problem(space=finer)
            return self.finish(members, self.search(members))
        return estimate

    def errors(self, estimate: Estimate) -> Errors:
        members, point, _, details = estimate
        if details.exact and not details.substitute:
            return Errors.unavailable(members.problem.space, "as the scale is 0")
        if self.criterion.ranks(details.keep).last:
            return Errors.unavailable(members.problem.space, _SLOW)
        if details.substitute:
            return divergence_errors(details.substitute)
        return reweighting.errors(members, point, details.final)

    def report(self, estimate: Estimate, given: Params) -> Fit:
        members, details = estimate.members, estimate.details
        problem, source, keep = members.problem, members.source, details.keep
        task, optima, cuts, starts, note = details.carried or _with_rows(
            self._task(members, keep), details.optima
        )
        criterion, errors = replace(self.criterion, keep=keep), self.errors(estimate).only()
        extras: dict[str, Any] = {"cut": cuts[0]}
        if details.exact:
            kept = task.samples.rows.take((0, optima.weight[0, 0] > 0)).take(None)
            on_plane, extras["cut"] = task.samples._replace(rows=kept), Cut(0.0, 0.5, keep)
            answer = optimum = exact_answer(
                problem, criterion, source, on_plane, details.exact, starts
            )
            if details.substitute:
                answer = reported(
                    task, replace(optimum, notes=(_ROUNDED,)), None, details.substitute, source
                )
        else:
            optimum = answers.solution(task, optima, criterion, starts, source.count)
            optimum = optimum.noted(breakdown(problem, keep, source.total), note)
            answer = reported(task, optimum, details.final, details.substitute, source)
            extras |= {
                "rank_weights": _rank_weights(task, optima),
                "taper": details.final and float(details.final.cut[0]),
            }
        return TrimmedFit(
            self.problem, answer, errors, source, source.labels, given, optimum=optimum, **extras
        )

    def _carried(self, members: Members, found: _Optima) -> tuple[Found, ExactFit | None]:
        """One member's sound optima over all rows, or its exact fit. Raises if it has neither."""
        problem = members.problem
        samples = members.samples
        source = members.source
        keep = found.keep
        minima = _with_rows(self._task(members, keep), found.explored, only_sound=False)
        exact = answers.exact(minima.task, minima.candidates, source, keep)
        if not (exact or members.whole):
            minima = extended(minima, source, keep)
            exact = answers.exact(minima.task, minima.candidates, source, keep)
        task, optima = minima.task, minima.candidates
        if exact:
            return minima, exact
        if met_kink(task, optima):
            members = members.with_problem(smooth=False)
            return self._carried(members, self.search(members))
        if answers.suspect(task, optima)[0] and (error := answers.degenerate(task, optima, keep)):
            raise error
        if not np.isfinite(optima.loss[0, 0]).all():
            refuse_undefined(problem, source, samples, optima.theta[0, 0])
        if error := answers.failure(task, optima, keep):
            if (optima.status == Status.INVALID).any():
                refuse_undefined_slope(problem, source, samples, optima.theta[0, 0])
            ends = describe_ends(problem, samples, optima.status, optima.theta, optima.value)
            raise FitError(f"{error} {ends}")
        return _sound(minima), None

    def _ends(self, members: Members) -> np.ndarray:
        """Per member, the weight of the counts at either end of their range."""
        space, fixed, rows = self.problem.space, self.problem.fixed, members.samples.rows
        if not space.model.discrete:
            return np.zeros((len(members.total), 1))
        if not members.whole:
            return np.array([source.sum(at_ends, space, fixed) for source in members.sources])
        return weight_at_ends(space, fixed, rows)

    def _task(self, members: Members, keep: int) -> TrimmedRows:
        problem, samples, criterion = members.problem, members.samples, self.criterion
        share = kept_of(samples.rows, keep / members.total, problem.fullness)
        return TrimmedRows(problem, samples, share, criterion.ranks(keep), criterion.scale_ratio)


def _with_rows(task: TrimmedRows, explored: Explored, *, only_sound: bool = True) -> Found:
    """One member's optima on its sample, with each row's loss and weight."""
    optima, starts, note = explored
    rows = task.at(optima.theta)
    optima = optima._replace(loss=rows.loss, weight=rows.weight)
    found = Found(task, optima, cuts_of(task, optima), int(starts[0]), note)
    return _sound(found) if only_sound else found


def _sound(found: Found) -> Found:
    at = np.flatnonzero(answers.sound(found.candidates))
    return found._replace(
        candidates=picked(found.candidates, at[None]), cuts=[found.cuts[each] for each in at]
    )


def _estimate(members: Members, task: TrimmedRows, details: _Details) -> Estimate:
    optima, zeros = (details.carried or details.optima).candidates, np.zeros(len(task.keep))
    end: Any = details.final or taken(optima, np.s_[:, 0])
    at = end.theta, task.samples.origin, end.drift, details.final and details.final.cut
    point = Point(Objective.likelihood(task.problem.space), task.problem.fixed, (zeros,) * 3, *at)
    return Estimate(members, point, optima.value[:, 0], details)


def _exact(members: Members, details: Any) -> Estimate:
    """Where the exact fit is mere rounding, a divergence gives the estimate."""
    task = details.carried.task
    if is_rounding(members.problem, task.samples, details.exact):
        with suppress(FitError):
            details = details._replace(substitute=_by_divergence(members, {}))
    return _estimate(members, task, details)


def _substituted(members: Members, task: TrimmedRows, details: _Details) -> _Details:
    """Reweighting fails where a parameter moves the support, and gradients stick there too."""
    found = details.carried or _with_rows(task, details.optima)
    if task.samples.count[0] == members.count[0]:
        optima = along_edges(task, found.candidates)
        found = found._replace(candidates=optima, cuts=cuts_of(task, optima))
    theta = (found.candidates.theta + 1e3 * found.candidates.drift)[:, 0]
    params = task.problem.space.unflatten(
        natural_values(task.problem, task.samples.origin, theta)[0]
    )
    start = {name: value for name, value in params.items() if np.isfinite(value).all()}
    return details._replace(carried=found, substitute=_by_divergence(members, start))


def _by_divergence(members: Members, start: Params) -> Estimate:
    return minimised(Members.of(replace(members.problem, start=start), members.source), DPD())


def _rank_weights(
    task: TrimmedRows, candidates: TrimmedCandidates
) -> tuple[np.ndarray, np.ndarray] | None:
    """The kept rows' losses in order, and the weights of their ranks, unless those are equal."""
    if task.ranks.flat or task.ranks.last:
        return None
    order = np.argsort(candidates.loss[0, 0])
    kept = task.kept(candidates.loss[:, :1])[0, 0, order]
    loss, kept = candidates.loss[0, 0, order][kept > 0], kept[kept > 0]
    density = task.ranks.between(np.cumsum(kept) / kept.sum()) / kept
    return loss, density / density.max()
