"""Fit every sample of a batch: the ordinary ones together, and the others one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.data.batch import Batch
from l2ejax.data.inputs import Request
from l2ejax.data.rows import PREDICTORS, Rows, bucket
from l2ejax.data.source import Source
from l2ejax.errors import InputError
from l2ejax.execution.place import current_device, working
from l2ejax.execution.progress import Advance
from l2ejax.execution.threads import overlapped
from l2ejax.fitting.options import problem_for
from l2ejax.fitting.procedures import batch_estimates
from l2ejax.fitting.ranges import are_fittable
from l2ejax.fitting.single import fit_source
from l2ejax.results.fit import Fit
from l2ejax.results.many import CONVERGED, Outcomes
from l2ejax.search.problem import Problem
from l2ejax.search.samples import search_sample, search_size

_HOST_NUMBERS = 2**21
"""Members × starts × rows in one step. The search holds a few arrays of this size."""
_SPARE_ROWS = 2**19
"""So many rows of padding cost less than compiling for a shorter length."""


@dataclass(frozen=True)
class Members:
    """A batch, and how to fit it."""

    problem: Problem
    criterion: Criterion
    batch: Batch
    missing: str = "raise"

    def fit(self, member: int) -> Fit:
        """One member, as `l2ejax.fit` would fit it."""
        problem, space = self.problem, self.problem.space
        fixed = {name: value for name, value in problem.fixed.items() if name in space.fixed}
        fixed |= self.batch.padded(np.array([member]), self.batch.count[member]).take(0).fixed
        with working():
            given = problem_for(space.model, space.layout, fixed, None, None, 0)[1]
            fit = fit_source(problem, self._source(member), self.criterion, given)
        if self.batch.clusters is None:
            return fit
        labels, start = self.batch.clusters
        return fit.clustered(labels[start[member] :][: self.batch.count[member]])

    def outcomes(self, advance: Advance) -> Outcomes:
        """Fit them all. Call it under `working()`."""
        count = self.batch.count
        outcomes = Outcomes.blank(self.problem.space, len(count))
        small = (count > 0) & (count <= 2 * search_size(self.problem))
        small &= self.batch.clusters is None and self.problem.penalty is None
        steps = [
            partial(self._together, members[start : start + size], length, outcomes)
            for members, length in _lengths(count, np.flatnonzero(small))
            for size in [_step_size(self.problem, length)]
            for start in range(0, len(members), size)
        ]
        for settled in overlapped(steps):
            advance(settled)
        for member in np.flatnonzero(outcomes.code != CONVERGED).tolist():
            outcomes.attempt(member, partial(self.fit, member))
            advance(1)
        return outcomes

    def _source(self, member: int) -> Source:
        model = self.problem.space.model
        return self.batch.source(member, Request(model.multivariate, model.discrete, self.missing))

    def _together(self, members: np.ndarray, length: int, outcomes: Outcomes) -> int:
        """Record the members that the batch route settles, and return their number."""
        rows, ordinary = self._checked(self.batch.padded(members, length))
        for at in np.flatnonzero(ordinary & _doubtful_columns(rows)):
            try:
                search_sample(self.problem, self._source(members[at]))
            except InputError:
                ordinary[at] = False
        buckets = _buckets(np.count_nonzero(rows.weight, axis=1))
        for size in np.unique(buckets[ordinary]):
            alike = ordinary & (buckets == size)
            own = rows if alike.all() else rows.take(alike)
            found = batch_estimates(self.problem, own, self.criterion)
            if found is None:
                continue
            settled = found.settled
            done = members[alike][settled]
            outcomes.natural[done], outcomes.code[done] = found.natural[settled], CONVERGED
            variance = np.diagonal(found.covariance, axis1=1, axis2=2)
            outcomes.stderr[done] = np.sqrt(np.abs(variance[settled]))
            outcomes.dof[done] = np.broadcast_to(found.dof, len(settled))[settled]
            outcomes.objective[done] = found.objective[settled]
            outcomes.nobs[done] = own.weight.sum(1)[settled]
        return int((outcomes.code[members] == CONVERGED).sum())

    def _checked(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """The rows to use, moved to the front, and which members surely pass a fit's checks."""
        space, weight = self.problem.space, rows.weight

        def by_row(passed: Any) -> Any:
            return np.reshape(passed, (*weight.shape, -1)).all(-1)

        complete = np.logical_and.reduce([by_row(np.isfinite(a)) for a in jax.tree.leaves(rows)])
        used = (weight != 0) & (complete | (self.missing == "raise"))
        bad = used & ~complete | (weight < 0)
        if space.model.discrete:
            bad |= used & ~by_row(rows.y == np.floor(rows.y))
        declared = space.model.declare(space.layout)
        for name, values in rows.fixed.items():
            allowed = by_row(np.asarray(declared[name].constraint(np.nan_to_num(values))))
            bad |= ~(allowed & by_row(np.isfinite(values))) & ~by_row(np.isnan(values))
        count = used.sum(1)
        real = np.arange(used.shape[1]) < count[:, None]
        if (used != real).any() or not complete.all():
            order = np.argsort(~used, axis=1, kind="stable")
            rows = rows.take((np.arange(len(used))[:, None], np.where(real, order, order[:, :1])))
            rows = rows._replace(weight=np.where(real, rows.weight, 0))
        enough = np.minimum(count, rows.weight.sum(1)) >= self.problem.fullness
        return rows, enough & ~bad.any(1) & are_fittable(self.problem, rows)


def held_at_once(problem: Problem, length: int) -> int:
    """How many samples of this padded length a study should make at a time."""
    return 8 * _step_size(problem, length)


def _step_size(problem: Problem, length: int) -> int:
    """How many members to search at once: a power of 2, so that they fill whole tiles."""
    size = min(problem.subset_size, 12)
    starts = problem.restarts or (12 if size <= 2 else min(10 + 5 / 0.6**size, 500))
    numbers = _HOST_NUMBERS * (1 if current_device().platform == "cpu" else 8)
    return 1 << int(np.log2(max(numbers / (length * (starts + 2 * problem.space.size)), 1)))


def _buckets(count: np.ndarray) -> np.ndarray:
    counts, which = np.unique(count, return_inverse=True)
    return np.array([bucket(each) for each in counts.tolist()], int)[which]


def _lengths(count: np.ndarray, members: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """The members by padded length. A small group takes the length of a longer one."""
    buckets, length = _buckets(count[members]), 0
    for size in np.unique(buckets)[::-1].tolist():
        group = members[buckets == size]
        if not length or len(group) * (length - size) > _SPARE_ROWS:
            length = size
        yield group, length


def _doubtful_columns(rows: Rows) -> np.ndarray:
    """Which members have columns, in X or in y, that are anywhere near dependent."""
    doubtful = np.zeros(len(rows.weight), bool)
    real = (rows.weight > 0)[..., None]
    for columns in (rows.known.get(PREDICTORS), rows.y):
        if columns is None or columns.ndim < 3 or not columns.size:
            continue
        with np.errstate(all="ignore"):
            mean = (columns * real).sum(1, keepdims=True) / real.sum(1, keepdims=True)
            centred = (columns - mean) * real
            norm = np.sqrt((centred**2).sum(1, keepdims=True))
            unit = np.where(norm > 1e-6 * np.abs(mean), centred / norm, 0)
        correlation = np.nan_to_num(unit.swapaxes(1, 2) @ unit, posinf=0, neginf=0)
        doubtful |= np.linalg.eigvalsh(correlation)[:, 0] < 1e-6
    return doubtful
