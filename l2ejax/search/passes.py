"""The solvers' loops in Python, where each evaluation is a pass over a source."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from l2ejax.criteria.evaluation import evaluate
from l2ejax.criteria.objective import Objective, Setting, Sums, as_member
from l2ejax.execution.arrays import Arr, repeated, taken
from l2ejax.inputs.rows import Rows
from l2ejax.models.space import Origin
from l2ejax.search.descent import as_evaluation, gradient_scale, in_nats
from l2ejax.search.minima import drift
from l2ejax.search.problem import HESSIAN_LIMIT, Problem
from l2ejax.search.samples import Samples
from l2ejax.solvers import bfgs, newton
from l2ejax.solvers.loop import is_running
from l2ejax.solvers.minibatch import Minibatch
from l2ejax.solvers.status import Status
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


@dataclass(frozen=True)
class Candidate:
    """A minimum on its way to all the rows."""

    theta: np.ndarray
    setting: Setting
    value: float
    score: float
    handicap: float
    """The search's handicap for a spike, times its number of rows."""
    share: float
    hits: int
    rows: int
    drift: np.ndarray
    sums: Sums | None = None
    checked: bool = True
    """Whether it has been shown to be a minimum, on these rows or on fewer."""

    @property
    def nats(self) -> float:
        """Its value, free of the level."""
        return in_nats(np.float64(self.value), self.setting.alpha, self.setting.base)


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
    source: Source
    sample: Samples
    final: bool
    rivals: bool = False
    """Without rivals to tell apart, a subsample needs no more precision than its own noise."""

    def __call__(self, start: Candidate) -> Candidate | None:
        """The nearest minimum, or None. A first-order solver may give an unchecked point."""
        problem = self.problem
        if not problem.limited:
            return self._newton(start) if problem.smooth else self._bfgs(start)
        trained, dear = isinstance(problem.solver, Minibatch), problem.space.size > _DEAR_HESSIAN
        if (trained or not dear) and (finished := self._finished(start)):
            return finished
        if trained:
            sums = self._at(start, start.theta, 1)
            return self._judged(self._moved(start, start.theta, sums, checked=False))
        moved = self._bfgs(start)
        if moved is None or (dear and not self.final):
            return moved
        return self._finished(moved) or self._judged(moved)

    def _judged(self, found: Candidate) -> Candidate:
        """A point with no Hessian is finished if L-BFGS gains no more from it than noise would."""
        probe = self._bfgs(found, _PROBING_PASSES) if self.final and not found.checked else None
        if probe is None or probe.sums is None:
            return found
        noise = max(self.problem.space.size / self.source.total, _NEGLIGIBLE)
        return replace(found, checked=bool(found.value - probe.value < noise * probe.sums.mass))

    def from_elsewhere(self, found: Candidate, theta: np.ndarray) -> Candidate | None:
        """The minimum nearest to another θ, to stand in for `found`."""
        return self(replace(found, theta=theta, sums=None, checked=False))

    def _finished(self, start: Candidate) -> Candidate | None:
        """Newton's method after a first-order one, if there is a positive definite Hessian."""
        possible = self.problem.smooth and self.problem.space.size <= HESSIAN_LIMIT
        # Unlike a network, a regression has a regular minimum past the bends of its rare levels.
        convex_only = not self.problem.space.coef
        return self._newton(start, convex_only=convex_only) if possible else None

    def _begun(self, theta: np.ndarray) -> newton.State:
        return newton.init(theta, slips=self.source.layout.censored)

    def _at(self, start: Candidate, theta: Any, order: int) -> Sums:
        return pass_sums(
            self.source, self.objective, order, theta, start.setting, self.sample.origin
        )

    def _moved(self, start: Candidate, theta: Any, sums: Sums, **changes: Any) -> Candidate:
        means = jax.tree.map(np.asarray, sums.mean())
        moved = replace(start, theta=np.asarray(theta), value=float(means.value))
        return replace(moved, rows=self.source.count, sums=means, **changes)

    def _bfgs(self, start: Candidate, passes: int = _MOST_BFGS_PASSES) -> Candidate | None:
        limited = self.problem.limited
        sample = start.theta[None, None], start.setting.fixed, self.sample.rows.take(None)
        scale = gradient_scale(self.objective.space, *sample)[0, 0]

        def advance(state: Any) -> Any:
            return bfgs.step(state, as_evaluation(self._at(start, state.trial, 1)), _floor(start))

        first = bfgs.init(start.theta, scale, limited=limited, slips=self.source.layout.censored)
        state = repeated(advance, first, passes, is_running)
        status = float(state.status)
        if status != Status.CONVERGED and not (limited and status == Status.RUNNING):
            return None
        sums = self._at(start, state.point, 1)
        flat = np.sum((sums.gradient * np.asarray(scale) / sums.mass) ** 2) < 10 * newton.TOLERANCE
        checked = not limited or bool(flat)
        return self._moved(start, state.point, sums, drift=0 * start.drift, checked=checked)

    def _newton(self, start: Candidate, *, convex_only: bool = False) -> Candidate | None:
        """Steps that borrow the last stage's Hessian while it serves, and end on the true one."""
        borrowed, most = None, _MOST_PASSES if start.setting.alpha else _MOST_LIKELIHOOD_PASSES
        if self.final and start.checked and start.sums and self.source.count > _BORROWING_ROWS:
            borrowed = as_evaluation(start.sums._replace(weight=np.ones(()))).hessian
        advance, first = partial(self._pass, start, convex_only), self._begun(start.theta)
        ended = repeated(advance, _Passing(first, borrowed), most, is_running)
        state, sums = ended.state, ended.sums
        if ended.status == Status.CONVERGED:
            still = start.drift * (np.abs(state.trial) > 10)
            return self._moved(start, state.trial, sums, drift=still, checked=ended.checked)
        drifting = drift(self.problem, ended.status, state.trial - state.point)
        if drifting.any():
            return self._moved(start, state.point, sums, drift=drifting, checked=True)
        return None

    def _pass(self, start: Candidate, convex_only: bool, last: _Passing) -> _Passing:
        (state, borrowed, *_), space = last, self.problem.space
        sums = self._at(start, state.trial, 3 if borrowed is None else 1)
        new = as_evaluation(sums)
        # Under the likelihood, a wild row that the sample missed can outweigh all the others.
        excess = max(new.value - start.value - _FAR, 0)
        if excess and np.isinf(state.at_point.value):
            leap = _leap(new, space.unitless) if borrowed is None else 0
            if borrowed is not None or np.any(leap):
                return _Passing(self._begun(state.trial + leap))
        new = new._replace(unit=new.unit + excess)
        new = new if borrowed is None else new._replace(hessian=borrowed)
        state = newton.step(state, new, space.unitless, _floor(start))
        status, decrement = int(state.status), float(state.decrement)
        convex, now = np.isfinite(state.log_det), _Passing(state, borrowed, sums, decrement, status)
        if convex_only and not convex:
            return now._replace(status=Status.STALLED)
        if borrowed is not None:
            # The next decrement is about this one times the rate at which they have fallen.
            rate = decrement / last.decrement
            slow = not 0 <= rate < 0.05 or status != Status.RUNNING
            near = 0 < decrement * rate < 3 * newton.TOLERANCE
            return _Passing(self._begun(state.trial)) if slow or near else now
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


def _floor(start: Candidate) -> np.float64:
    return np.float64(start.value - 100 * (1 + abs(start.value)))
