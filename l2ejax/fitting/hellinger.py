"""The estimator for a minimum Hellinger distance.

The distance is 2 − 2∫√f√ĝ. On a rule's nodes the integral is a weighted sum of √f, which is the
data term of a density power divergence at α = ½. So the usual descent minimises it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.hellinger import Hellinger
from l2ejax.criteria.objective import Objective, Setting, distributions
from l2ejax.errors import FitError, InputError
from l2ejax.execution.arrays import taken
from l2ejax.fitting.estimator import ALONE, Estimates, Estimator
from l2ejax.inference.covariance import Errors
from l2ejax.inference.expected import Point
from l2ejax.inference.hellinger import hellinger_errors
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.search.cohort import Cohort
from l2ejax.search.descent import Lanes, descend
from l2ejax.search.given import natural_values
from l2ejax.search.guards.checks import accurate, refinement
from l2ejax.search.guards.diagnosis import endings
from l2ejax.search.minima import SOUND_SHARE, drift, merged, valid
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.smoothing import Smoothed, default_bandwidth, smoothed
from l2ejax.search.solutions import candidates, solution_of
from l2ejax.search.starts import starts
from l2ejax.solvers.status import Status
from l2ejax.sources.source import Source

MOST_ROWS = 100_000
_FINENESS, _KINK_FINENESS = 3, 48
_GOLDEN = (5**0.5 - 1) / 2
_BIAS = "The estimates and their intervals describe the data smoothed by the kernel."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HellingerFit(Fit):
    """A `Fit` by `Hellinger`. Its `objective` is ∫(√f − √ĝ)², and its `weights` are √(f/max f)."""

    moves: np.ndarray

    def _row_moves(self) -> Iterator[np.ndarray]:
        yield self.moves


class _Distances(NamedTuple):
    estimate: Smoothed
    lanes: Lanes
    """Their `value` is the distance, and their `share` the squared affinity."""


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

    def kinds(self, cohort: Cohort) -> np.ndarray:
        return np.where(_bandwidths(cohort.samples, self.criterion) > 0, 0, ALONE)

    def search(self, cohort: Cohort) -> _Distances:
        ends = _support(self.problem, tuple(cohort.samples.rows.known))
        bandwidth = _bandwidths(cohort.samples, self.criterion)
        if not (bandwidth > 0).all():
            raise InputError(
                "Nearly all of `y` is one value, so no `bandwidth` suits it. Give one."
            )
        return _search(self.problem, self.criterion, cohort.samples, bandwidth, ends)

    def estimates(self, cohort: Cohort, found: _Distances) -> Estimates:
        problem, samples, lanes = self.problem, cohort.samples, found.lanes
        best = taken(merged(problem, lanes, samples, valid(problem, lanes)), np.s_[:, 0])
        settled = (best.status == Status.CONVERGED) & (best.hits > 0)
        settled &= ~(problem.smooth & _is_stuck(problem, lanes))
        point = self._point(samples, best)
        errors = (
            hellinger_errors(point, samples.rows, found.estimate)[0] if problem.smooth else None
        )
        members = np.arange(len(settled))
        natural = natural_values(problem, samples.origin, best.theta)
        return Estimates(members, found, settled, natural, best.value, errors, point)

    def are_sound(self, cohort: Cohort, estimates: Estimates) -> np.ndarray:
        point: Any = estimates.point
        return accurate(self.problem, point.objective, cohort.samples, point.theta, 0.0)

    def finish(self, cohort: Cohort, found: _Distances, given: Params) -> Fit:
        problem, samples, source = self.problem, cohort.samples, cohort.source
        estimate, lanes = found
        if problem.smooth and _is_stuck(problem, lanes)[0]:
            return replace(self, problem=replace(problem, smooth=False)).fit(cohort, given)
        minima, bandwidth = (
            merged(problem, lanes, samples, valid(problem, lanes)),
            estimate.bandwidth[0],
        )
        if not minima.hits.any():
            raise FitError(
                f"The Hellinger distance has no minimum at bandwidth {bandwidth:.3g}. Check that "
                "`y` lies in the model's support, or try another `bandwidth` or a simpler model. "
                + endings(problem, samples, lanes.status, lanes.theta, lanes.score)
            )
        setting = Setting(problem.fixed, np.float64(self.criterion.power), 0.0)
        ends = candidates(problem, minima, setting, source.count)
        criterion = replace(self.criterion, bandwidth=bandwidth)
        solution = solution_of(
            problem, Objective(problem.space), criterion, samples, ends, lanes.hits.size
        )
        distances = tuple(
            each._replace(objective=end.value, sound=end.share > SOUND_SHARE)
            for each, end in zip(solution.minima, ends, strict=True)
        )
        solution = replace(solution, minima=distances).noted(_BIAS)
        if finer := refinement(problem, samples, solution):
            return replace(self, problem=finer).fit(cohort, given)
        errors = Errors.unavailable(problem.space, "as the density has a kink: use `bootstrap`")
        moves = np.empty(0)
        if problem.smooth:
            point = self._point(samples, taken(minima, np.s_[:, 0]))
            errors, moves = hellinger_errors(point, samples.rows, estimate)
            errors, moves = taken(errors, 0), moves[0, np.argsort(samples.order[0])[: source.count]]
        return HellingerFit(problem, solution, errors, source, source.labels, given, moves=moves)

    def _point(self, samples: Samples, best: Lanes) -> Point:
        problem, zeros = self.problem, np.zeros(len(best.theta))
        tuning, held = (
            (zeros + self.criterion.power, best.level, zeros),
            drift(problem, best.status, best.step) != 0,
        )
        return Point(
            Objective(problem.space), problem.fixed, tuning, best.theta, samples.origin, held
        )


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
    if space.model.mass_name in space.slots:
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
    ends: np.ndarray,
) -> _Distances:
    rows, space = samples.rows, problem.space
    fineness = _FINENESS if problem.smooth else _KINK_FINENESS
    estimate = smoothed(rows, bandwidth, ends - samples.origin.y[:, None], fineness)
    weight = estimate.widths * np.sqrt(estimate.density * bandwidth[:, None])
    mass = weight.sum(1, keepdims=True)
    # The search's tolerances read the total weight as the size of the sample.
    weight *= rows.weight.sum(1, keepdims=True) / np.where(mass > 0, mass, 1)
    every = np.ones(weight.shape, bool)
    nodes = samples._replace(
        rows=Rows(estimate.nodes * bandwidth[:, None], {}, weight), ordinary=every
    )

    theta = starts(problem, _jittered(samples, bandwidth), DPD(criterion.power)).theta
    lanes = descend(problem, criterion.objective(space), nodes, theta, criterion.power)
    with np.errstate(all="ignore"):
        affinity = mass * np.exp(criterion.power * lanes.level) * (2 - lanes.value) / 3
        # A density that has shrunk onto one node is no longer integrated by the rule.
        score = np.where(affinity < 1 + 1e-3, -2 * np.log(affinity), np.nan)
    return _Distances(
        estimate, lanes._replace(score=score, value=2 - 2 * affinity, share=affinity**2)
    )


def _jittered(samples: Samples, bandwidth: np.ndarray) -> Samples:
    """A sample from the kernel estimate, so that starts are as wide as it is."""
    rows = samples.rows
    noise = ndtri((0.5 + _GOLDEN * np.arange(rows.y.shape[1])) % 1)
    rows = rows._replace(y=rows.y + bandwidth[:, None] * noise)
    order = np.argsort(np.where(rows.weight > 0, rows.y, np.inf))
    return samples._replace(rows=rows.take((np.arange(len(order))[:, None], order)))


def _is_stuck(problem: Problem, lanes: Lanes) -> np.ndarray:
    """Per member, whether Newton's method stalled below every minimum, as it does at a kink."""
    best = np.where(valid(problem, lanes), lanes.score, np.inf).min(1, keepdims=True)
    return ((lanes.status == Status.STALLED) & (lanes.score < best - 1e-6)).any(1)
