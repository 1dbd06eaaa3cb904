"""The estimator for a minimum Hellinger distance.

The distance is 2 − 2∫√f√ĝ. On a rule's nodes the integral is a weighted sum of √f, which is the
data term of a density power divergence at α = ½. So the usual descent minimises it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.hellinger import Hellinger
from l2ejax.criteria.objective import Objective, distributions
from l2ejax.errors import FitError, InputError
from l2ejax.estimators.base import ALONE, Estimator
from l2ejax.execution.arrays import taken
from l2ejax.inference.covariance import Errors
from l2ejax.inference.hellinger import hellinger_errors
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.layers import mass_name
from l2ejax.results.fit import Fit
from l2ejax.results.hellinger import HellingerFit
from l2ejax.search.answers import answer_at
from l2ejax.search.candidates import SOUND_SHARE, Candidates, merged, valid
from l2ejax.search.descent import descend
from l2ejax.search.guards.checks import accurate, refinement
from l2ejax.search.guards.diagnosis import describe_ends
from l2ejax.search.guards.kinks import stuck_at_kink
from l2ejax.search.members import Estimate, Members, Point
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.smoothing import Smoothed, default_bandwidth, smoothed
from l2ejax.search.starts.drawing import starts
from l2ejax.solvers.status import Status
from l2ejax.sources.source import Source

MOST_ROWS = 100_000
_FINENESS, _KINK_FINENESS = 3, 48
_GOLDEN = (5**0.5 - 1) / 2
_BIAS = "The estimates and their intervals describe the data smoothed by the kernel."


class _Distances(NamedTuple):
    bandwidth: np.ndarray
    candidates: Candidates
    """Their `value` is the distance, and their `share` the squared affinity."""


class _Ending(NamedTuple):
    bandwidth: np.ndarray
    minima: Candidates
    starts: np.ndarray


class HellingerEstimator(Estimator[Hellinger, _Distances]):
    def size(self, source: Source) -> int:
        _support(self.problem, source.per_row)
        if source.count > MOST_ROWS:
            raise InputError(
                f"Hellinger holds a kernel estimate of all rows, so it takes at most "
                f"{MOST_ROWS:,}, and `y` has {source.count:,}. Use the default criterion, or "
                "fit a sample."
            )
        return source.count

    def kinds(self, members: Members) -> np.ndarray:
        _support(self.problem, tuple(members.samples.rows.known))
        return np.where(_bandwidths(members.samples, self.criterion) > 0, 0, ALONE)

    def search(self, members: Members) -> _Distances:
        bandwidth = _bandwidths(members.samples, self.criterion)
        if not (bandwidth > 0).all():
            raise InputError(
                "Nearly all of `y` is one value, so no `bandwidth` suits it. Give one."
            )
        return _search(members.problem, self.criterion, members.samples, bandwidth)

    def finish(self, members: Members, found: _Distances) -> Estimate | None:
        problem, samples, ends = members.problem, members.samples, found.candidates
        minima = merged(problem, ends, samples, valid(problem, ends))
        best, stuck = (
            taken(minima, np.s_[:, 0]),
            problem.smooth & stuck_at_kink(problem, samples, ends),
        )
        tuning = np.full_like(best.level, self.criterion.power), best.level, 0 * best.level
        point = Point(
            Objective(problem.space), problem.fixed, tuning, best.theta, samples.origin, best.drift
        )
        details = _Ending(found.bandwidth, minima, ends.hits.sum(1))
        estimate = Estimate(members, point, best.value, details)
        likelihood = point._replace(tuning=(0 * best.level, 0))
        if not members.alone:
            usual = (best.status == Status.CONVERGED) & (best.hits > 0) & ~stuck
            return estimate.take(np.flatnonzero(usual & accurate(members, likelihood)))
        if stuck[0]:
            members = members.with_problem(smooth=False)
        elif not minima.hits.any():
            raise FitError(
                f"The Hellinger distance has no minimum at bandwidth {details.bandwidth[0]:.3g}. "
                "Check that `y` lies in the model's support, or try another `bandwidth` or a "
                "simpler model. "
                + describe_ends(problem, samples, ends.status, ends.theta, ends.score)
            )
        elif finer := refinement(members, likelihood):
            members = members.with_problem(space=finer)
        else:
            return estimate
        return self.finish(members, self.search(members))

    def errors(self, estimate: Estimate) -> Errors:
        return _errors_and_moves(estimate)[0]

    def report(self, estimate: Estimate, given: Params) -> Fit:
        members, details, source = estimate.members, estimate.details, estimate.members.source
        criterion = replace(self.criterion, bandwidth=details.bandwidth[0])
        ends = details.minima.each()
        answer = answer_at(
            members.problem, estimate.point.take(0), criterion, ends, int(details.starts[0])
        )
        distances = tuple(
            each._replace(
                objective=float(end.value), rows=source.count, sound=bool(end.share > SOUND_SHARE)
            )
            for each, end in zip(answer.minima, ends, strict=True)
        )
        answer = replace(answer, minima=distances).noted(_BIAS)
        errors, moves = _errors_and_moves(estimate)
        if moves.size:
            moves = moves[0, np.argsort(members.samples.order[0])[: source.count]]
        return HellingerFit(
            self.problem, answer, errors.only(), source, source.labels, given, moves=moves
        )


def _errors_and_moves(estimate: Estimate) -> tuple[Errors, np.ndarray]:
    problem, samples = estimate.members.problem, estimate.members.samples
    if not problem.smooth:
        reason = "as the density has a kink: use `bootstrap`"
        return Errors.unavailable(problem.space, reason), np.empty(0)
    smooth = _smoothed(problem, samples, estimate.details.bandwidth)
    return hellinger_errors(estimate.point, samples.rows, smooth)


def _smoothed(problem: Problem, samples: Samples, bandwidth: np.ndarray) -> Smoothed:
    ends = _support(problem, tuple(samples.rows.known)) - samples.origin.y[:, None]
    return smoothed(samples.rows, bandwidth, ends, _FINENESS if problem.smooth else _KINK_FINENESS)


def _bandwidths(samples: Samples, criterion: Hellinger) -> np.ndarray:
    if criterion.bandwidth is None:
        return default_bandwidth(samples.rows)
    return np.full(len(samples.order), criterion.bandwidth)


def _support(problem: Problem, per_row: tuple[str, ...]) -> np.ndarray:
    """The ends of the support, once the model is known to suit a kernel estimate."""
    space = problem.space

    def refuse(reason: str) -> InputError:
        return InputError(
            f"Hellinger compares one density with a kernel estimate, so it does not suit "
            f"{space.model!r} here: {reason}. Use the default criterion, or Trimmed()."
        )

    if space.model.discrete or space.layout.event:
        raise refuse("y must be a single continuous value")
    if space.model.circular:
        raise refuse("y is an angle, and the kernel does not wrap")
    if per_row:
        raise refuse("with `X`, or a `fixed` value for each row, the rows have different densities")
    if problem.limited:
        raise refuse("it takes no `solver`, and only a model with few parameters")
    if mass_name(space.model) in space.slots:
        raise refuse("its mass is free")
    blank = Rows(np.zeros((1, 1)), {}, np.ones((1, 1)))
    theta = np.arange(2.0).repeat(space.size).reshape(1, 2, -1)
    ends = np.stack(
        np.broadcast_arrays(*distributions(space, theta, problem.fixed, blank).bounds()), -1
    )[0, :, 0]
    if not np.array_equal(ends[0], ends[-1]):
        raise refuse("its support moves with its parameters")
    return ends[0]


def _search(
    problem: Problem,
    criterion: Hellinger,
    samples: Samples,
    bandwidth: np.ndarray,
) -> _Distances:
    rows, space = samples.rows, problem.space
    estimate = _smoothed(problem, samples, bandwidth)
    weight = estimate.widths * np.sqrt(estimate.density * bandwidth[:, None])
    mass = weight.sum(1, keepdims=True)
    # The search's tolerances read the total weight as the size of the sample.
    weight *= rows.weight.sum(1, keepdims=True) / np.where(mass > 0, mass, 1)
    every = np.ones(weight.shape, bool)
    nodes = samples._replace(
        rows=Rows(estimate.nodes * bandwidth[:, None], {}, weight), ordinary=every
    )

    theta = starts(problem, _jittered(samples, bandwidth), DPD(criterion.power)).theta
    candidates = descend(problem, criterion.objective(space), nodes, theta, criterion.power)
    with np.errstate(all="ignore"):
        affinity = mass * np.exp(criterion.power * candidates.level) * (2 - candidates.value) / 3
        # A density that has shrunk onto one node is no longer integrated by the rule.
        score = np.where(affinity < 1 + 1e-3, -2 * np.log(affinity), np.nan)
    return _Distances(
        bandwidth, candidates._replace(score=score, value=2 - 2 * affinity, share=affinity**2)
    )


def _jittered(samples: Samples, bandwidth: np.ndarray) -> Samples:
    """A sample from the kernel estimate, so that starts are as wide as it is."""
    rows = samples.rows
    noise = ndtri((0.5 + _GOLDEN * np.arange(rows.y.shape[1])) % 1)
    rows = rows._replace(y=rows.y + bandwidth[:, None] * noise)
    order = np.argsort(np.where(rows.weight > 0, rows.y, np.inf))
    return samples._replace(rows=rows.take((np.arange(len(order))[:, None], order)))
