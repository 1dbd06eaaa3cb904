"""Descend from one candidate, where each evaluation is a pass over a source."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from l2ejax.criteria.evaluation import design_of, evaluate
from l2ejax.criteria.objective import Objective, Setting, Sums, as_member
from l2ejax.execution.arrays import Arr, taken
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.models.space import Origin
from l2ejax.search.candidates import Candidates
from l2ejax.search.descent import ROUGH, in_nats
from l2ejax.search.metric import Metric
from l2ejax.search.problem import HESSIAN_LIMIT, Problem
from l2ejax.search.samples import Samples
from l2ejax.search.solving import as_evaluation, drift
from l2ejax.solvers import bfgs, newton
from l2ejax.solvers.loop import descended
from l2ejax.solvers.minibatch import Minibatch
from l2ejax.solvers.status import Status
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

_MOST_PASSES, _MOST_LIKELIHOOD_PASSES = 60, 300
_MOST_BFGS_PASSES = 1000
_PROBING_PASSES, _NEGLIGIBLE = 40, 0.005
"""The passes that test a first-order solver's answer, and a gain, in nats a row, of no account."""
_FAR = 10.0
_DEAR_HESSIAN = 500
"""Past so many parameters one Hessian costs more than a whole descent by L-BFGS."""
_BORROWING_ROWS = 32768
"""From here on, passes without a Hessian save more than the extra ones cost."""


def pass_sums(
    source: Source, objective: Objective, order: int, theta: Any, setting: Setting, origin: Origin
) -> Sums:
    """`evaluate`, over all of a source's rows."""
    return source.sum(_block_sums, (objective, order), np.asarray(theta), setting, origin)


def _block_sums(
    static: tuple[Objective, int], block: Rows, theta: Arr, setting: Setting, origin: Origin
) -> Sums:
    objective, order = static
    return taken(evaluate(objective, *as_member(block, theta, origin), setting, order), (0, 0))


class Refined(NamedTuple):
    """A single candidate, and the means over the rows at its θ if a pass has found them."""

    found: Candidates
    means: Sums | None = None

    @property
    def theta(self) -> np.ndarray:
        return self.found.theta

    def changed(self, **fields: Any) -> "Refined":
        return self._replace(found=self.found._replace(**fields))


class _Passing(NamedTuple):
    """Newton's method between two passes."""

    state: newton.State
    borrowed: Any = None
    """The Hessian of fewer rows, for as long as it serves."""
    sums: Any = None
    decrement: float = np.inf
    status: int = Status.RUNNING
    checked: bool = True


@dataclass(frozen=True)
class Descent:
    """Minimises over one source."""

    problem: Problem
    objective: Objective
    setting: Setting
    """Each candidate brings its own level."""
    source: Source
    sample: Samples
    final: bool = True
    rivals: bool = False
    """Without rivals to tell apart, a subsample needs no more precision than its own noise."""

    def __call__(self, start: Refined) -> Refined | None:
        """The nearest minimum, or None. A first-order solver may give an unchecked point."""
        problem = self.problem
        if not problem.limited:
            return self._newton(start) if problem.smooth else self._bfgs(start.found)
        trained, dear = isinstance(problem.solver, Minibatch), problem.space.size > _DEAR_HESSIAN
        if (trained or not dear) and (finished := self._finished(start)):
            return finished
        if trained:
            sums = self.sums(start.found, start.theta, 1)
            return self._judged(self._moved(start.found, start.theta, sums, checked=False))
        moved = self._bfgs(start.found)
        if moved is None or (dear and not self.final):
            return moved
        return self._finished(moved) or self._judged(moved)

    def from_elsewhere(self, start: Refined, theta: np.ndarray) -> Refined | None:
        """The minimum nearest to another θ, to stand in for `start`."""
        return self(Refined(start.found._replace(theta=theta, status=_status(False))))

    @classmethod
    def of_sample(
        cls, problem: Problem, objective: Objective, setting: Setting, sample: Samples
    ) -> Self:
        """Over the rows of one member's sample, which are centred already."""
        sample = sample._replace(origin=jax.tree.map(np.zeros_like, sample.origin))
        source = MemorySource(sample.rows, problem.space.layout, Labels())
        return cls(problem, objective, setting, source, sample)

    def setting_of(self, found: Candidates) -> Setting:
        return self.setting._replace(level=found.level)

    def sums(self, found: Candidates, theta: np.ndarray, order: int) -> Sums:
        """One pass, at the candidate's level."""
        point = theta, self.setting_of(found), self.sample.origin
        return pass_sums(self.source, self.objective, order, *point)

    def means(self, found: Candidates, theta: np.ndarray, order: int) -> Sums:
        """The means at each θ, with the axes (member, start) of one member."""
        each = [self.sums(found, one, order).mean() for one in theta[0]]
        return jax.tree.map(lambda *values: np.array([values]), *each)

    def _judged(self, end: Refined) -> Refined:
        """A point with no Hessian is finished if L-BFGS gains no more from it than noise would."""
        found = end.found
        probe = self._bfgs(found, _PROBING_PASSES) if self.final and not found.checked else None
        if probe is None or probe.means is None:
            return end
        noise = max(self.problem.space.size / self.source.total, _NEGLIGIBLE)
        return end.changed(
            status=_status(found.value - probe.found.value < noise * probe.means.mass)
        )

    def _finished(self, start: Refined) -> Refined | None:
        """Newton's method after a first-order one, if there is a positive definite Hessian."""
        possible = self.problem.smooth and self.problem.space.size <= HESSIAN_LIMIT
        # Unlike a network, a regression has a regular minimum past the bends of its rare levels.
        convex_only = not self.problem.space.coef
        return self._newton(start, convex_only=convex_only) if possible else None

    def _moved(self, start: Candidates, theta: np.ndarray, sums: Sums, *, checked: Any) -> Refined:
        means, rows = jax.tree.map(np.asarray, sums.mean()), np.int64(self.source.count)
        found = start._replace(
            theta=theta,
            status=_status(checked),
            value=means.value,
            nats=in_nats(means.value, self.setting.alpha, self.setting_of(start).base),
            handicap=start.handicap * start.rows / rows,
            rows=rows,
        )
        return Refined(found, means)

    def _bfgs(self, start: Candidates, passes: int = _MOST_BFGS_PASSES) -> Refined | None:
        limited, space = self.problem.limited, self.objective.space
        sample = self.sample.take(None)
        rows = self.setting.fixed, design_of(space).compact(sample.rows), None, sample.ordinary
        metric = Metric.of(space, start.theta[None, None], *rows)

        def guess(theta: np.ndarray, columns: np.ndarray) -> np.ndarray:
            return metric.times(space, theta[None, None], columns[None, None])[0, 0]

        def step(state: Any, new: newton.Evaluation) -> bfgs.BFGSState:
            tolerance = bfgs.TOLERANCE if self.final else ROUGH
            return bfgs.step(state, new, partial(guess, state.trial), tolerance)

        def evaluation(state: Any) -> newton.Evaluation:
            return as_evaluation(self.sums(start, state.trial, 1))

        slips = space.layout.censored
        first = bfgs.init(
            start.theta, partial(guess, start.theta), _floor(start), limited=limited, slips=slips
        )
        state = descended(step, evaluation, first, passes)
        state = state if limited else bfgs.concluded(state)
        if state.status != Status.CONVERGED and not (limited and state.status == Status.RUNNING):
            return None
        sums = self.sums(start, state.point, 1)
        slope = sums.gradient / sums.mass
        flat = slope @ guess(state.point, slope[:, None])[:, 0] < 10 * newton.TOLERANCE
        moved = self._moved(start, state.point, sums, checked=flat or not limited)
        return moved.changed(drift=0 * start.drift)

    def _newton(self, begun: Refined, *, convex_only: bool = False) -> Refined | None:
        """Steps that borrow the last stage's Hessian while it serves, and end on the true one."""
        start, means = begun
        borrowed, most = None, _MOST_PASSES if self.setting.alpha else _MOST_LIKELIHOOD_PASSES
        if self.final and start.checked and means and self.source.count > _BORROWING_ROWS:
            borrowed = as_evaluation(means._replace(weight=np.ones(()))).hessian

        def evaluation(last: _Passing) -> Sums:
            return self.sums(start, last.state.trial, 3 if last.borrowed is None else 1)

        first = _Passing(self._begun(start, start.theta), borrowed)
        ended = descended(partial(self._step, start, convex_only), evaluation, first, most)
        state, sums = ended.state, ended.sums
        if ended.status == Status.CONVERGED:
            still = start.drift * (np.abs(state.trial) > 10)
            return self._moved(start, state.trial, sums, checked=ended.checked).changed(drift=still)
        running = drift(self.problem.space, state._replace(status=ended.status))
        if running.any():
            return self._moved(start, state.point, sums, checked=True).changed(drift=running)
        return None

    def _begun(self, start: Candidates, theta: np.ndarray) -> newton.State:
        return newton.init(theta, _floor(start), slips=self.source.layout.censored)

    def _step(self, start: Candidates, convex_only: bool, last: _Passing, sums: Sums) -> _Passing:
        (state, borrowed, *_), space = last, self.problem.space
        new = as_evaluation(sums)
        # Under the likelihood, a wild row that the sample missed can outweigh all the others.
        excess = max(new.value - start.value - _FAR, 0)
        if excess and np.isinf(state.at_point.value):
            leap = _leap(new, space.unitless) if borrowed is None else 0
            if borrowed is not None or np.any(leap):
                return _Passing(self._begun(start, state.trial + leap))
        new = new._replace(unit=new.unit + excess)
        new = new if borrowed is None else new._replace(hessian=borrowed)
        state = newton.step(state, new, space.unitless)
        status, decrement = int(state.status), float(state.decrement)
        convex, now = np.isfinite(state.log_det), _Passing(state, borrowed, sums, decrement, status)
        if convex_only and not convex:
            return now._replace(status=Status.STALLED)
        if borrowed is not None:
            # The next decrement is about this one times the rate at which they have fallen.
            rate = decrement / last.decrement
            slow = not 0 <= rate < 0.05 or status != Status.RUNNING
            near = 0 < decrement * rate < 3 * newton.TOLERANCE
            return _Passing(self._begun(start, state.trial)) if slow or near else now
        noise = 0.0 if self.final else (1e-4 if self.rivals else space.size) / self.source.count
        enough = max(noise, 10 * newton.TOLERANCE * start.checked)
        if status == Status.RUNNING and convex and decrement < enough:
            # One look is enough where fewer rows have shown that the curvature is steady.
            return now._replace(status=Status.CONVERGED, checked=start.checked)
        return now


def _leap(at: newton.Evaluation, unitless: np.ndarray) -> np.ndarray:
    """The move to the foot of an exponential wall, down which Newton's method would creep."""
    steep = np.where(unitless & (np.diag(at.hessian) > 0), np.abs(at.gradient), 0)
    leap, j = np.zeros(len(steep)), steep.argmax()
    if _FAR < steep[j] < np.inf:
        leap[j] = -at.gradient[j] / at.hessian[j, j] * np.log(steep[j])
    return leap


def _floor(start: Candidates) -> np.float64:
    return np.float64(start.value - 100 * (1 + abs(start.value)))


def _status(checked: Any) -> np.float64:
    return np.float64(Status.CONVERGED if checked else Status.RUNNING)
