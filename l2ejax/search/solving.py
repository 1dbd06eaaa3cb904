"""Join a solver to the evaluation of an objective, for many starts at once."""

from functools import partial
from typing import Any, NamedTuple

from l2ejax.criteria.evaluation import evaluate
from l2ejax.criteria.objective import Objective, Setting, Sums, box_cox
from l2ejax.execution.arrays import Arr, either, library
from l2ejax.execution.stages import directly
from l2ejax.inputs.rows import Rows
from l2ejax.models.space import Space
from l2ejax.search.metric import Metric
from l2ejax.solvers import bfgs, newton
from l2ejax.solvers.loop import carried, descended
from l2ejax.solvers.status import Status


def as_evaluation(totals: Sums) -> newton.Evaluation:
    means = totals.mean()
    hessian = means.hessian
    if means.slip is not None and hessian is not None:
        hessian = (hessian + hessian.mT) / 2  # steps by a Jacobian's symmetric part reach its root
    return newton.Evaluation(means.value, means.mass, means.gradient, hessian, means.slip)


class Descents(NamedTuple):
    """What many starts minimise, and by which solver. That is Newton's unless `by_bfgs`."""

    objective: Objective
    rows: Rows
    setting: Setting
    weight: Arr
    """By member, start and row. They replace the rows' own."""
    tolerance: float | None = None
    metric: Metric | None = None
    """That of a limited memory."""

    def begun(self, theta: Arr, gain: float) -> newton.State:
        """The state at θ. It is a spike once it has gained so much, as in `descent.GAIN`."""
        return newton.init(theta, self._floor(gain), slips=self.objective.space.layout.censored)

    def by_bfgs(
        self, theta: Arr, gain: float, ordinary: Arr, limited: bool, tolerance: float
    ) -> tuple["Descents", bfgs.BFGSState]:
        """The same descents by that solver, and its state at θ."""
        space, cells = self.objective.space, self.weight[0].size

        def metric_of(theta: Arr, *rows: Any) -> Metric:
            return Metric.of(space, theta, self.setting.fixed, *rows)

        metric = directly(metric_of, theta, self.rows, self.weight, ordinary, cells=cells)
        guess, slips = partial(metric.times, space, theta), space.layout.censored
        state = bfgs.init(theta, guess, self._floor(gain), limited=limited, slips=slips)
        return self._replace(tolerance=tolerance, metric=metric if limited else None), state

    def carried(self, state: Any, most: Any) -> Any:
        """The state after so many more evaluations, which may differ by start."""
        return carried(_turn, self._arguments, state, most, rows=self.rows.weight.shape[1])

    def traced(self, state: Any, most: Any) -> Any:
        """The same inside a caller's program, where no start can be dropped."""
        return descended(lambda _, new: new, partial(_turn, *self._arguments), state, most)

    @property
    def _arguments(self) -> tuple[Any, Any, Any, Any]:
        (of_x, scale), shared = self.metric or (None, None), (self.setting.fixed, self.tolerance)
        starts = self.weight, tuple(self.setting[1:4]), scale
        return self.objective, shared, (self.rows, of_x), starts

    def _floor(self, gain: float) -> Arr:
        alpha = self.setting.alpha
        return -(1 + alpha) * box_cox(gain * self.objective.space.dimension, alpha)


def _turn(objective: Objective, shared: Any, members: Any, starts: Any, state: Any) -> Any:
    (fixed, tolerance), (rows, of_x), (weight, tuning, scale) = shared, members, starts
    space, order = objective.space, 1 + (tolerance is None)
    totals = evaluate(objective, state.trial, rows, Setting(fixed, *tuning), order, weight)
    if tolerance is None:
        return newton.step(state, as_evaluation(totals), space.unitless)
    guess = partial(Metric(of_x, scale).times, space, state.trial)
    return bfgs.step(state, as_evaluation(totals), guess, tolerance)


def answer(state: Any) -> Arr:
    """The θ at which a solver ended."""
    return either(state.status == Status.CONVERGED.value, state.trial, state.point)


def drift(space: Space, state: Any) -> Arr:
    """The sign in which each constrained coordinate is running to its limit, or 0."""
    xp, step = library(state.trial), state.trial - state.point
    running = xp.asarray(state.status == Status.DRIFTED.value)[..., None] & (abs(step) > 0.2)
    return xp.where(running & space.unitless, xp.sign(step), 0.0)
