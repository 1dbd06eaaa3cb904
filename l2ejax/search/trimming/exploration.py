"""The search on a small sample: many subsets, concentration, and hops between nearby minima."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.execution.arrays import Arr
from l2ejax.execution.stages import tiled
from l2ejax.models.base import Params
from l2ejax.models.quick_fits import has_quick_fit
from l2ejax.search.candidates import side_by_side
from l2ejax.search.concentration import TrimmedCandidates, TrimmedRows, best, screened
from l2ejax.search.given import placed
from l2ejax.search.starts.drawing import beginnings, own_start
from l2ejax.search.starts.subsets import unpacked
from l2ejax.search.trimming.concentration import concentrated, exact_step, settled
from l2ejax.search.trimming.subsets import Subsets, budget, subsets_for

FINALISTS = 8
_PATIENCE = 4
"""Hopping ends after this many rounds without a better minimum, or three times as many in all."""


class Explored(NamedTuple):
    candidates: TrimmedCandidates
    """The best distinct minima, in order. A candidate without hits repeats another."""
    starts: np.ndarray
    """Per member, how many were tried."""
    note: str


def explore(task: TrimmedRows, *, whole: bool) -> Explored:
    """Search members that have equal counts and keep as many rows.

    Args:
        whole: Whether the task has all of the rows. On a sample, the basin is all that matters.
    """
    problem, subsets = task.problem, subsets_for(task, whole=whole)
    begin = (own_start if problem.only_start else beginnings)(problem, task.samples)
    tried = 1 if problem.only_start else subsets.masks.shape[1] + bool(problem.start)
    starts, quick = np.full(len(task.keep), tried), has_quick_fit(problem.space.model)
    if quick and task.ranks.flat and subsets.random and not problem.start:
        static = problem.static, task.scale_ratio
        members = task.samples._replace(order=None), task.keep, begin
        candidates = tiled(
            _from_subsets, static, problem.fixed, members, subsets.masks, rows=task.length
        )
    else:
        candidates = task.at(begin) if problem.only_start else _begun(task, subsets, begin)
        candidates = candidates if subsets.complete else _screened(task, candidates)
    candidates = best(
        task, concentrated(task, best(task, candidates, 4 * FINALISTS), 30), FINALISTS
    )
    if not whole:
        return Explored(candidates, starts, subsets.note)
    if problem.restarts != 0 and not subsets.complete and (task.ranks.rising or not subsets.runs):
        candidates, hops = _hopped(task, candidates, int(task.samples.count[0]))
        starts += hops
    return Explored(best(task, settled(task, candidates), FINALISTS), starts, subsets.note)


def _from_subsets(static: Any, fixed: Params, members: Any, masks: Arr) -> TrimmedCandidates:
    """The next two as one stage, where they are array code."""
    (problem, scale_ratio), (samples, keep, begin) = static, members
    task = TrimmedRows(replace(problem, fixed=fixed), samples, keep, scale_ratio=scale_ratio)
    return _screened(task, _begun(task, Subsets(masks), begin))


def _begun(task: TrimmedRows, subsets: Subsets, begin: np.ndarray) -> TrimmedCandidates:
    """A fit to each subset, after the user's own start."""
    problem, samples = task.problem, task.samples
    weight = unpacked(samples, subsets.masks)
    candidates = task.begun(weight, begin)
    if subsets.complete and (task.ranks.rising or not task.closed_form):
        candidates = exact_step(task, candidates._replace(weight=weight))
    if not problem.start:
        return candidates
    return side_by_side(
        task.at(placed(problem, samples, candidates.theta[:, 0], problem.start)[:, None]),
        candidates,
    )


def _screened(task: TrimmedRows, candidates: TrimmedCandidates) -> TrimmedCandidates:
    if not task.ranks.rising:
        return screened(task, candidates, 4 * FINALISTS, one_in=2)
    # A fit to a few rows has too small a scale to begin a descent from.
    return concentrated(task, best(task, task.stepped(task.stepped(candidates)), _hops(task)), 1)


def _hops(task: TrimmedRows) -> int:
    """Candidates in a round of hops. Nearby minima matter less the more rows there are."""
    share = 1 if task.closed_form else 2
    if task.ranks.rising:
        share *= 2 * math.ceil(task.problem.space.size / 8) ** 2
    return FINALISTS * max(
        min(budget(task.problem, task.samples) // 32, 2**11 // task.samples.length + 2) // share, 1
    )


def _hopped(
    task: TrimmedRows, candidates: TrimmedCandidates, count: int
) -> tuple[TrimmedCandidates, Any]:
    """Concentrate from the best minima, with their rows' ranks shaken. Keep whatever is better."""
    number, patience = _hops(task), _PATIENCE if task.samples.length <= 128 else 1
    shakes = _shakes(task.problem.seed, 3 * patience, number, count, task.length)

    idle, rounds = np.zeros((2, len(task.keep)), int)
    for shake in shakes:
        candidates, idle, rounds = task.where(
            idle < patience, partial(_hop, shake), (candidates, idle, rounds)
        )
    return candidates, rounds * number


def _hop(shake: Any, task: TrimmedRows, state: tuple[Any, ...]) -> tuple[Any, ...]:
    (shift, thinning), (old, idle, rounds) = shake, state
    index = np.arange(len(shift)) % old.value.shape[1]
    loss = np.where(task.samples.rows.weight[:, None] > 0, old.loss, np.inf)
    rank = np.argsort(np.argsort(loss, stable=True))[:, index]
    new = task.fitted(task.kept(rank + shift) * thinning, old.theta[:, index])
    new = concentrated(task, new, 2 if task.ranks.rising else 10)
    new = best(task, side_by_side(old, new), old.value.shape[1])
    return new, np.where(new.value[:, 0] < old.value[:, 0] - 1e-6, 0, idle + 1), rounds + 1


@lru_cache(maxsize=8)
def _shakes(seed: int, rounds: int, number: int, count: int, length: int) -> np.ndarray:
    """For each round and hop, how far each row's rank moves, and a factor on its weight."""
    rng, shakes = np.random.default_rng(seed), np.zeros((rounds, 2, number, length))
    for shift, thinning in shakes[..., :count]:
        shift[:] = rng.uniform(0.1, 0.6, (number, 1)) * count / 2 * rng.standard_normal(shift.shape)
        thinning[:] = rng.exponential(size=shift.shape) ** rng.uniform(0, 2, (number, 1))
    return shakes
