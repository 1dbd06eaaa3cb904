"""The search on a small sample: many subsets, concentration, and hops between nearby minima."""

import math
from typing import NamedTuple

import numpy as np

from l2ejax.search.given import placed
from l2ejax.search.starts import beginnings, own_start
from l2ejax.search.trimming.concentration import (
    TrimmedLanes,
    TrimmedRows,
    best,
    concentrated,
    exact_step,
    joined,
    settled,
)
from l2ejax.search.trimming.subsets import Subsets, budget, subsets_for

FINALISTS = 8
_PATIENCE = 4
"""Hopping ends after this many rounds without a better minimum, or three times as many in all."""


class Explored(NamedTuple):
    lanes: TrimmedLanes
    """The best distinct minima, in order. A lane without hits repeats another."""
    starts: np.ndarray
    """Per member, how many were tried."""
    note: np.ndarray


def explore(task: TrimmedRows, *, whole: bool) -> Explored:
    """Search members that have equal counts and keep as many rows.

    Args:
        whole: Whether these are all of the rows. On a sample, the basin is all that matters.
    """
    problem, samples = task.problem, task.samples
    subsets = subsets_for(task, whole=whole)
    lanes = task.at(own_start(problem, samples)) if problem.only_start else _begun(task, subsets)
    starts = np.full(len(task.keep), lanes.value.shape[1])
    notes = np.full(len(starts), subsets.note, object)

    if not subsets.complete:
        lanes = _screened(task, lanes)
    lanes = best(task, concentrated(task, best(task, lanes, 4 * FINALISTS), 30), FINALISTS)
    if not whole:
        return Explored(lanes, starts, notes)
    if problem.restarts != 0 and not subsets.complete and (task.ranks.rising or not subsets.runs):
        lanes, hops = _hopped(task, lanes)
        starts += hops
    return Explored(best(task, settled(task, lanes), FINALISTS), starts, notes)


def _begun(task: TrimmedRows, subsets: Subsets) -> TrimmedLanes:
    """A fit to each subset, after the user's own start."""
    problem, samples = task.problem, task.samples
    theta = beginnings(problem, samples).take(range(subsets.masks.shape[1]), axis=1, mode="wrap")
    weight = subsets.masks * samples.rows.weight[:, None]
    lanes = task.fitted(weight, theta, first=True)
    if subsets.complete and (task.ranks.rising or not task.closed_form):
        lanes = exact_step(task, lanes._replace(weight=weight))
    if not problem.start:
        return lanes
    return joined(
        task.at(placed(problem, samples, lanes.theta[:, 0], problem.start)[:, None]), lanes
    )


def _screened(task: TrimmedRows, lanes: TrimmedLanes) -> TrimmedLanes:
    """Two steps from every start, the second for the better half only."""
    if not task.ranks.rising:
        lanes = concentrated(task, lanes, 1)
        return concentrated(task, best(task, lanes, max(lanes.value.shape[1] // 2, FINALISTS)), 1)
    # A fit to a few rows has too small a scale to begin a descent from.
    for _ in range(2):
        lanes = task.fitted(lanes.weight, lanes.theta)
    return concentrated(task, best(task, lanes, _hops(task)), 1)


def _hops(task: TrimmedRows) -> int:
    """Lanes in a round of hops. Nearby minima matter less the more rows there are."""
    share = 1 if task.closed_form else 2
    if task.ranks.rising:
        share *= 2 * math.ceil(task.problem.space.size / 8) ** 2
    return FINALISTS * max(
        min(budget(task.problem, task.samples) // 32, 2**11 // task.samples.length + 2) // share, 1
    )


def _hopped(task: TrimmedRows, lanes: TrimmedLanes) -> tuple[TrimmedLanes, np.ndarray]:
    """Concentrate from the best minima, with their rows' ranks shaken. Keep whatever is better."""
    rng, count = np.random.default_rng(task.problem.seed), int(task.samples.count[0])
    number, (idle, tried) = _hops(task), np.zeros((2, len(task.keep)), int)
    lanes = TrimmedLanes(*map(np.array, lanes))
    patience = _PATIENCE if task.samples.length <= 128 else 1
    for _ in range(3 * patience):
        members = np.flatnonzero(idle < patience)
        if not len(members):
            break
        part, old = task.take(members), TrimmedLanes(*(array[members] for array in lanes))
        index = np.arange(number) % old.value.shape[1]
        loss = np.where(part.samples.rows.weight[:, None] > 0, old.loss, np.inf)
        rank = np.argsort(np.argsort(loss, kind="stable"))[:, index]
        strength = rng.uniform(0.1, 0.6, (number, 1)) * count / 2
        shape, padding = (number, count), ((0, 0), (0, task.length - count))
        shaken = part.kept(rank + strength * np.pad(rng.standard_normal(shape), padding))
        thinned = np.pad(rng.exponential(size=shape) ** rng.uniform(0, 2, (number, 1)), padding)
        new = part.fitted(shaken * thinned, old.theta[:, index])
        new = concentrated(part, new, 2 if task.ranks.rising else 10)
        new = best(task, joined(old, new), old.value.shape[1])
        improved = new.value[:, 0] < old.value[:, 0] - 1e-6
        idle[members] = np.where(improved, 0, idle[members] + 1)
        for array, update in zip(lanes, new, strict=True):
            array[members] = update
        tried[members] += number
    return lanes, tried
