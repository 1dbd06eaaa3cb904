"""Fit every sample of a batch: search them together, and finish alone only those that need it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.errors import InputError
from l2ejax.estimators.base import ALONE, Estimator
from l2ejax.execution.arrays import taken
from l2ejax.execution.place import in_turn, working
from l2ejax.execution.progress import Advance
from l2ejax.execution.stages import batch_of
from l2ejax.execution.threads import overlapped
from l2ejax.fitting.batch_checks import checked_rows, doubtful_columns
from l2ejax.fitting.options import problem_for
from l2ejax.fitting.ranges import refuse_unsuited, require_fittable
from l2ejax.fitting.single import estimator_for, explaining, fit_source
from l2ejax.fitting.steps import Step, buckets, steps
from l2ejax.inference.clusters import derivative_order, members_codes, members_errors
from l2ejax.inference.covariance import Errors
from l2ejax.inputs.checks import Request
from l2ejax.inputs.rows import ENDS, PREDICTORS, Rows, bucket
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.results.many import CONVERGED, Outcomes, RowValue
from l2ejax.search.given import natural_values
from l2ejax.search.members import SUBSAMPLE, Estimate, Members, Point
from l2ejax.search.problem import Problem
from l2ejax.search.samples import rows_to_search, search_size
from l2ejax.sources.batch import Batch
from l2ejax.sources.source import Source


@dataclass(frozen=True)
class BatchFitter:
    """A batch, how to fit it, and what its searches have found."""

    problem: Problem
    criterion: Criterion
    batch: Batch
    missing: str = "raise"
    planned: int = 0
    """How many samples a study fits in all, of which these are a part."""
    settled: list[tuple[np.ndarray, Estimate]] = field(default_factory=list, init=False)
    """The positions in the batch of members that were finished together, and their estimates."""
    finished: dict[int, Fit] = field(default_factory=dict, init=False)
    """The fits of the others, less their copies of the rows."""

    def outcomes(self, advance: Advance) -> Outcomes:
        """Fit them all. Call it under `working()`."""
        problem, count = self.problem, self.batch.count
        refuse_unsuited(problem.space, self.criterion)
        outcomes = Outcomes.blank(problem.space, len(count))
        shared = [] if problem.penalty else steps(self._estimator, count)
        left = np.ones(len(count), bool)
        with batch_of(count.sum() * max(self.planned / len(count), 1)), problem.context():
            jobs = [
                partial(self._step, *each, outcomes)
                for each in zip(shared, in_turn(), strict=False)
            ]
            for done in overlapped(jobs):
                left[done] = False
                advance(len(done))
        for member in np.flatnonzero(left).tolist():
            self._attempt(member, partial(self.fit, member), outcomes)
            advance(1)
        return outcomes

    def fit(self, member: int) -> Fit:
        """One member, as `l2ejax.fit` would fit it. It is searched only if it has not been."""
        with working():
            given, source = self._given(member), self._source(member)
            if member in self.finished:
                return replace(self.finished[member], source=source, checksums=None)
            for numbers, estimate in self.settled:
                if len(at := np.flatnonzero(numbers == member)):
                    alone = Members.of(self.problem, source, self._estimator.size(source))
                    own = Estimate(alone, estimate.point.take(at), *taken(estimate[2:], at))
                    return self._clustered(member, self._estimator.report(own, given))
            return self._clustered(member, fit_source(self.problem, source, self.criterion, given))

    def by_row(self, value: RowValue) -> np.ndarray:
        """A value for each row of the batch, member after member. It is NaN without a fit."""
        count = self.batch.count
        first, flat = np.cumsum(count) - count, np.full(count.sum(), np.nan)
        for member in self.finished:
            flat[first[member] :][: count[member]] = value.of_fit(self.fit(member))

        def fill(members: np.ndarray, point: Any) -> None:
            rows, used = self._rows(members)
            length = used.shape[1]
            values = np.full(used.shape, value.left_out)
            values[used] = value.of_members(point, rows)[rows.weight > 0]
            real = np.arange(length) < count[members, None]
            flat[(first[members, None] + np.arange(length))[real]] = values[real]

        jobs = [partial(fill, own, each.point) for own, each in self.settled if len(own)]
        with working():
            list(overlapped(jobs))
        return flat

    @cached_property
    def _estimator(self) -> Estimator:
        return estimator_for(self.problem, self.criterion)

    def _step(self, step: Step, device: Any, outcomes: Outcomes) -> list[int]:
        """Record the members that can share a search, and return them."""
        (members, length), done = step, []
        short = length <= 2 * search_size(self.problem)
        with working([device]):
            for own, group in self._short(members, length) if short else self._long(members):
                kinds = self._estimator.kinds(group)
                for kind in np.unique(kinds[kinds != ALONE]):
                    alike = np.flatnonzero(kinds == kind)
                    done += own[alike].tolist()
                    self._together(own[alike], group.take(alike), outcomes)
        return done

    def _short(self, members: np.ndarray, length: int) -> Iterator[tuple[np.ndarray, Members]]:
        """Groups of the members that pass the checks, each with one `bucket` of usable rows."""
        rows, used, passed = checked_rows(
            self.problem, self.batch.padded(members, length), self.missing
        )
        for at in np.flatnonzero(passed & doubtful_columns(rows)):
            try:
                rows_to_search(self.problem, self._source(members[at]))
            except InputError:
                passed[at] = False
        sizes = buckets(used.sum(1))
        for size in np.unique(sizes[passed]):
            alike = passed & (sizes == size)
            own, numbers = rows if alike.all() else rows.take(alike), members[alike]
            yield numbers, Members.short(self.problem, own, numbers, self._source)

    def _long(self, members: np.ndarray) -> Iterator[tuple[np.ndarray, Members]]:
        """The same for members that are checked and sampled one by one."""
        alike = defaultdict(list)
        for member in members.tolist():
            with suppress(InputError):  # alone, the member will raise it again
                source, _ = self._source(member), self._given(member)
                require_fittable(self.problem, source, self.criterion)
                rows = rows_to_search(self.problem, source, self._estimator.size(source))
                length = bucket(len(rows.weight))
                count = min(source.count, 2 * max(SUBSAMPLE, length))  # more make no difference
                alike[length, bucket(count)].append((member, source, rows))
        for each in alike.values():
            own, sources, samples = zip(*each, strict=True)
            yield np.array(own), Members.sampled(self.problem, sources, samples)

    def _together(self, numbers: np.ndarray, members: Members, outcomes: Outcomes) -> None:
        """Search the members at these positions in the batch, and finish them."""
        found, left = self._estimator.search(members), np.ones(len(numbers), bool)
        estimate = self._estimator.finish(members, found)
        if estimate is not None and len(estimate.objective):
            at = np.flatnonzero(np.isin(members.numbers, estimate.members.numbers))
            left[at[self._record(numbers[at], estimate, outcomes)]] = False
        for position in np.flatnonzero(left).tolist():
            member, alone = int(numbers[position]), members.one(position)
            self._attempt(
                member, partial(self._finish, member, alone, taken(found, [position])), outcomes
            )

    def _record(self, numbers: np.ndarray, estimate: Estimate, into: Outcomes) -> np.ndarray:
        """Keep the estimates whose errors can be found together, and return their positions."""
        errors, at = self._estimator.errors(estimate), np.arange(len(numbers))
        if self.batch.clusters is not None:
            errors, at = self._in_clusters(numbers, estimate.point, errors)
        (members, point, objective, details), done = estimate.take(at), numbers[at]
        into.natural[done] = natural_values(self.problem, point.origin, point.theta)
        into.objective[done], into.nobs[done], into.code[done] = objective, members.total, CONVERGED
        variance = np.diagonal(errors.covariance, 0, -2, -1)
        into.stderr[done], into.dof[done] = np.sqrt(np.abs(variance)), errors.dof
        self.settled.append((done, Estimate(None, point, objective, details)))  # type: ignore[arg-type]
        return at

    def _in_clusters(
        self, numbers: np.ndarray, point: Point, errors: Errors
    ) -> tuple[Errors, np.ndarray]:
        """Cluster-robust errors, and the positions of the members that they are sound for."""
        (rows, used), problem = self._rows(numbers), self.problem
        assert self.batch.clusters is not None
        codes = members_codes(self.batch.gathered(self.batch.clusters, numbers, len(used.T)), used)
        count = codes.max(1) + 1
        order = derivative_order(problem.space, count, used.sum(1), smooth=problem.smooth)
        usable = (count > 1) & (order == order.max()) & np.isfinite(errors.covariance).all((-2, -1))
        at = np.flatnonzero(usable & (errors.bread is not None or point.cut is not None))
        if not len(at):
            return Errors.unavailable(problem.space, "as no member has them"), at
        rows, errors, codes = taken((rows, errors, codes), at)
        return members_errors(point.take(at), rows, errors, codes, int(order.max())), at

    def _rows(self, members: np.ndarray) -> tuple[Rows, np.ndarray]:
        """The usable rows of some members, in their order; and where those were."""
        padded = self.batch.padded(members, bucket(int(self.batch.count[members].max())))
        return checked_rows(self.problem, padded, self.missing)[:2]

    def _attempt(self, member: int, fitting: Callable[[], Fit], outcomes: Outcomes) -> None:
        if (fit := outcomes.attempt(member, fitting)) is not None:
            self.finished[member] = replace(fit, source=None, checksums={})  # type: ignore[arg-type]

    def _finish(self, member: int, group: Members, found: Any) -> Fit:
        with explaining(self.problem, group.source):
            fit = self._estimator.fit(group, self._given(member), found)
        return self._clustered(member, fit)

    def _clustered(self, member: int, fit: Fit) -> Fit:
        clusters = self.batch.clusters
        return fit if clusters is None else fit.clustered(self.batch.own(clusters, member))

    def _given(self, member: int) -> Params:
        """Its fixed values, which are checked."""
        space, known = self.problem.space, self.batch.known
        fixed = {name: value for name, value in self.problem.fixed.items() if name in space.fixed}
        for name in known.keys() - {PREDICTORS, *ENDS}:
            fixed[name] = self.batch.own(known[name], member)
        return problem_for(space.model, space.layout, fixed, None, None, 0)[1]

    def _source(self, member: int) -> Source:
        model = self.problem.space.model
        return self.batch.source(member, Request(model.multivariate, model.discrete, self.missing))
