"""Repeat concentration steps, quick or exact, until each start's rows stay."""

from functools import partial
from typing import Any

import numpy as np

from l2ejax.criteria.objective import Objective
from l2ejax.execution.arrays import either, picked, repeated
from l2ejax.search.candidates import valid
from l2ejax.search.concentration import TrimmedCandidates, TrimmedRows
from l2ejax.search.descent import descend
from l2ejax.search.guards.kinks import stuck_at_kink
from l2ejax.search.guards.limits import running_off
from l2ejax.search.starts.subsets import with_full_rank
from l2ejax.search.trimming.rising import lowered
from l2ejax.solvers.status import Status

SAME_BASIN = 0.6
"""Minima that share more than this part of their kept rows tell the same story."""
_GAIN = 1e-12
"""A step that lowers the objective by less ends a candidate."""
_RUN_UP = 4.0
"""How far a descent runs to see a limit. Step after step, it would run on into rounding error."""
_MOST_STEPS = 200
_MOST_REPAIRED = 2**13


def concentrated(task: TrimmedRows, candidates: TrimmedCandidates, steps: int) -> TrimmedCandidates:
    """Quick steps, for as long as they help."""
    return _repeated(_quick_step, task, candidates, np.ones_like(candidates.value, bool), steps)


def settled(task: TrimmedRows, candidates: TrimmedCandidates) -> TrimmedCandidates:
    """Exact steps, to a checked minimum or to a status that says why there is none."""
    first = exact_step(task, candidates)._replace(hits=candidates.hits)
    # Only rounding makes a step go uphill: that of an exact fit's residuals, over a scale near 0.
    uphill = first.value > candidates.value + 1
    first = TrimmedCandidates(*either(uphill, candidates[:4], first[:4]), *first[4:])
    candidates = _repeated(
        exact_step, task, first, _unfinished(task, candidates, first), _MOST_STEPS
    )
    by_bfgs = task.ranks.rising or not (task.closed_form or task.problem.newton)
    if not by_bfgs:
        return candidates
    far = running_off(task.problem.space, candidates.theta, lambda theta: task.at(theta).value)
    return candidates._replace(drift=far)


def _unfinished(task: TrimmedRows, old: TrimmedCandidates, new: TrimmedCandidates) -> np.ndarray:
    moved = (new.weight != old.weight).any(-1) | task.ranks.rising
    return moved & (new.status == Status.CONVERGED)


def _repeated(
    step: Any, task: TrimmedRows, candidates: TrimmedCandidates, active: np.ndarray, steps: int
) -> TrimmedCandidates:
    """Step the active candidates for as long as they improve. No candidate depends on another."""

    def once(state: tuple[TrimmedCandidates, Any]) -> tuple[TrimmedCandidates, Any]:
        return task.where(state[1].any(1), partial(_stepped, step), state)

    return repeated(
        once, (candidates, active & (candidates.hits > 0)), steps, lambda state: state[1]
    )[0]


def _stepped(step: Any, task: TrimmedRows, state: tuple[Any, ...]) -> tuple[TrimmedCandidates, Any]:
    old, active = state
    if (number := active.sum(1).max()) < active.shape[1]:
        order = np.argsort(~active, 1, stable=True)
        new = step(task, picked(old, order[:, :number]))
        new = picked(new, np.minimum(np.argsort(order), number - 1))
    else:
        new = step(task, old)
    new = new._replace(hits=old.hits)
    onward = active & (new.value < old.value - _GAIN) & _unfinished(task, old, new)
    return either(active & (new.value <= old.value + _GAIN), new, old), onward


def _quick_step(task: TrimmedRows, candidates: TrimmedCandidates) -> TrimmedCandidates:
    if task.ranks.rising:
        return _lowered(task, candidates, 1)
    return task.stepped(candidates)


def _lowered(task: TrimmedRows, candidates: TrimmedCandidates, effort: int) -> TrimmedCandidates:
    arguments = task.problem, task.samples, task.ranks, candidates.theta, candidates.weight, effort
    return task.at(lowered(*arguments))


def exact_step(task: TrimmedRows, candidates: TrimmedCandidates) -> TrimmedCandidates:
    """Minimise the objective over each candidate's kept rows."""
    problem, weight = task.problem, candidates.weight
    if task.ranks.rising:
        return _lowered(task, candidates, 20)
    if task.tied and task.samples.length <= _MOST_REPAIRED:
        # A category that lost all its rows gets one back, which the others' fit does not feel.
        weight = weight + (with_full_rank(task.samples, weight > 0, problem.seed) & (weight == 0))
    if task.closed_form:
        return task.fitted(weight, candidates.theta)
    ended = _descended(task, candidates.theta - _RUN_UP * candidates.drift, weight)
    status = np.where(valid(problem, ended), Status.CONVERGED, ended.status)
    return task.at(ended.theta)._replace(status=status.astype(int), drift=ended.drift)


def _descended(task: TrimmedRows, theta: np.ndarray, weight: np.ndarray) -> Any:
    objective = Objective.likelihood(task.problem.space)
    return descend(task.problem, objective, task.samples, theta, 0.0, weight=weight)


def met_kink(task: TrimmedRows, candidates: TrimmedCandidates) -> bool:
    """Whether a single member's Newton steps stalled at a kink that the model did not declare."""
    if not task.problem.newton or candidates.status[0, 0] not in (Status.STALLED, Status.RUNNING):
        return False
    ended = _descended(task, candidates.theta[:, :1], candidates.weight[:, :1])
    return bool(stuck_at_kink(task.problem, task.samples, ended)[0])
