"""Concentration steps: refit each start to the rows that it fits best, until they stay."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.objective import Objective, distributions
from l2ejax.criteria.trimmed import Ranks
from l2ejax.execution.arrays import either, picked, repeated, some
from l2ejax.models.array_code import is_array_code
from l2ejax.models.composite.components import Parts
from l2ejax.models.composite.wrapper import innermost
from l2ejax.models.layers import mixture_of
from l2ejax.models.quick_fits import has_exact_start
from l2ejax.search.candidates import valid
from l2ejax.search.descent import descend
from l2ejax.search.guards.kinks import stuck_at_kink
from l2ejax.search.guards.limits import running_off
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.starts.subsets import with_full_rank
from l2ejax.search.trimming.rising import lowered
from l2ejax.search.weighted import best_distinct, best_fitted, finite_log_densities, weighted_fits
from l2ejax.solvers.status import Status

SAME_BASIN = 0.6
"""Minima that share more than this part of their kept rows tell the same story."""
_GAIN = 1e-12
"""A step that lowers the objective by less ends a candidate."""
_MOST_STEPS = 200
_MOST_REPAIRED = 2**13


@dataclass(frozen=True)
class TrimmedRows:
    """The rows of a batch, and how they are trimmed."""

    problem: Problem
    samples: Samples
    keep: np.ndarray
    """Per member, the weight to keep."""
    ranks: Ranks
    scale_ratio: float
    tied: bool = True
    """Whether any member may be one that `has_ties`."""

    def take(self, members: np.ndarray) -> "TrimmedRows":
        if len(members) == len(self.keep):
            return self
        return replace(self, samples=self.samples.take(members), keep=self.keep[members])

    def where(self, wanted: Any, work: Callable[["TrimmedRows", Any], Any], state: Any) -> Any:
        """`work(task, state)` for the `wanted` members. The others keep their state."""

        def part(inputs: tuple[Any, ...]) -> Any:
            return work(replace(self, samples=inputs[0], keep=inputs[1]), inputs[2])

        return some(wanted, part, (self.samples, self.keep, state), state)

    @property
    def length(self) -> int:
        return self.samples.rows.weight.shape[1]

    @cached_property
    def closed_form(self) -> bool:
        """Whether the model's quick weighted fit is the weighted maximum likelihood."""
        space = self.problem.space
        sees_all_rows = is_array_code(innermost(space.model).start)  # a user's gets a sample
        return has_exact_start(space.model, space.fixed) and sees_all_rows

    def kept(self, loss: np.ndarray) -> np.ndarray:
        """How much of each row is among the `keep` of least loss. Of tied rows, the first stay."""
        weight, keep = self.samples.rows.weight[:, None], self.keep[:, None]
        kept, cut = best_fitted(loss, weight, keep)
        lines = [each.reshape(-1, each.shape[-1]) for each in (kept, loss, cut)]
        excess = (kept.sum(-1) - keep).ravel()
        return some(excess > 0, _without_ties, (*lines, excess), lines[0]).reshape(kept.shape)

    def judged(self, theta: np.ndarray, log_f: np.ndarray) -> "TrimmedCandidates":
        """The candidates at θ, where the rows have these log densities."""
        loss = -log_f
        weight = kept = self.kept(loss)
        if not self.ranks.flat and not self.ranks.last:
            order = np.argsort(loss, stable=True)
            through = np.cumsum(np.take_along_axis(kept, order, -1), -1)
            shares = self.ranks.between(through / through[..., -1:])
            weight = np.take_along_axis(shares * through[..., -1:], np.argsort(order), -1)
        counted = np.clip(loss, -1e290, 1e290)
        if self.ranks.last:
            value = np.where(kept > 0, counted, -np.inf).max(-1)
        else:
            value = np.vecdot(weight, counted) / self.keep[:, None]
        value = np.where(value < 1e270, value, np.inf)
        status = np.full(value.shape, Status.CONVERGED, int)
        weight = kept if self.ranks.rising else weight
        return TrimmedCandidates(
            theta, loss, weight, value, status, np.ones_like(status), np.zeros_like(theta)
        )

    def at(self, theta: np.ndarray) -> "TrimmedCandidates":
        return self.judged(theta, finite_log_densities(self.problem, self.samples, theta))

    def fitted(
        self, weight: np.ndarray, theta: np.ndarray, *, first: bool = False
    ) -> "TrimmedCandidates":
        """Quick fits to these weights."""
        return self.judged(*weighted_fits(self.problem, self.samples, weight, theta, first=first))


class TrimmedCandidates(NamedTuple):
    """Every array has leading member and start axes."""

    theta: Any
    loss: Any
    """Each row's −log f."""
    weight: Any
    """Each row's weight in the next step."""
    value: Any
    """The objective."""
    status: Any
    """How the last exact step ended."""
    hits: Any
    """How many starts the candidate stands for."""
    drift: Any


def _without_ties(lines: tuple[Any, ...]) -> Any:
    kept, loss, cut, excess = lines
    tied = kept * (loss == cut)
    later = tied.sum(-1, keepdims=True) - tied.cumsum(-1)
    return kept - np.clip(excess[:, None] - later, 0, tied)


def best(task: TrimmedRows, candidates: TrimmedCandidates, number: int) -> TrimmedCandidates:
    """The candidates of lowest objective. Repeats come last, and give their hits to the first."""
    space = task.problem.space
    if mixture_of(space.model):
        # A mixture's likelihood grows without limit along a spike.
        first = task.samples.rows.take(np.s_[:, :1])
        ratio = Parts.of(
            distributions(space, candidates.theta, task.problem.fixed, first)
        ).scale_ratio()
        candidates = candidates._replace(
            value=np.where(ratio <= task.scale_ratio, candidates.value, np.inf)
        )
    chosen, hits = best_distinct(candidates.value, candidates.hits, number)
    return picked(candidates, chosen)._replace(hits=hits)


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
    return task.fitted(candidates.weight, candidates.theta)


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
    ended = _descended(task, candidates.theta, weight)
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
