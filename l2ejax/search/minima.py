"""Which lanes are minima, which are the same one, and which is best."""

from typing import Any

import jax
import numpy as np

from l2ejax.criteria.objective import Objective
from l2ejax.execution.arrays import either, picked, repeated, taken, written
from l2ejax.search.descent import ITERATIONS, Lanes, descend
from l2ejax.search.guards.spikes import without_spikes
from l2ejax.search.peaks import at_peak, may_have_peaks
from l2ejax.search.problem import Problem
from l2ejax.search.roots import best_roots
from l2ejax.search.samples import Samples
from l2ejax.search.starts import Starts
from l2ejax.solvers.status import Status

SOUND_SHARE = 0.45
_MORE_ROUNDS = 2
_HOPS = 16
_MOST_PEAKS = 3
_PEAK_GAIN = 1e-6
"""Nats a row. Less is the same minimum again."""


def explore(
    problem: Problem,
    objective: Objective,
    samples: Samples,
    alpha: Any,
    starts: Starts,
    coverage: np.ndarray,
) -> Lanes:
    """Descend from every start of every member.

    Args:
        coverage: For each member, the share of all rows that `samples` holds.
    """
    ranked = starts.ranked
    alpha = np.full(len(ranked), alpha, float)[:, None]
    lanes = descend(problem, objective, samples, starts.theta, alpha, ranked=ranked)
    for _ in range(_MORE_ROUNDS):
        # A start far too wide looks like a spike, or runs out of iterations, on its way down.
        unfinished = ((lanes.status == Status.RUNNING) | (lanes.status == Status.UNBOUNDED)).any(1)
        again = np.flatnonzero(unfinished & ~valid(problem, lanes).any(1))
        if not len(again):
            break
        further = descend(
            problem,
            objective,
            samples.take(again),
            lanes.theta[again],
            alpha[again],
            ranked=ranked[again],
            iterations=2 * ITERATIONS,
            gain=40.0,
        )
        lanes = written(lanes, again, further)
    if may_have_peaks(problem, samples):
        lanes = jax.tree.map(np.array, lanes)
        for member in range(len(ranked)):
            own = Lanes(*(array[member : member + 1] for array in lanes))
            _seek_peaks(problem, objective, samples.take([member]), own, alpha[member])
    if not (problem.smooth or problem.limited) and problem.restarts != 0:
        lanes = _hopped(problem, objective, samples, lanes, alpha, ranked)
    lanes = without_spikes(problem, samples, lanes, coverage)
    if not (problem.space.layout.censored and objective.integral):
        return lanes
    roots = valid(problem, lanes)
    best = best_roots(problem, objective, samples, lanes.theta, alpha[:, 0], roots, ranked)
    beaten = roots & ~same(problem, lanes, best, samples)
    return lanes._replace(status=np.where(beaten, Status.UNBOUNDED, lanes.status))


def _seek_peaks(
    problem: Problem, objective: Objective, sample: Samples, lanes: Lanes, alpha: np.ndarray
) -> None:
    """Descend onto clumps that one member's best lane missed. A gain replaces its worst lane."""
    for _ in range(_MOST_PEAKS):
        usable = ~np.isin(lanes.status, (Status.SPURIOUS, Status.UNBOUNDED, Status.INVALID))
        score = np.where(usable & np.isfinite(lanes.score), lanes.score, np.inf)[0]
        theta = at_peak(problem, sample, lanes.theta[0, score.argmin()])
        if theta is None:
            return
        more = descend(problem, objective, sample, theta[None], alpha)
        new = np.where(valid(problem, more), more.score, np.inf)[0]
        if not new.min() < score.min() - _PEAK_GAIN:
            return
        for array, update in zip(lanes, more, strict=True):
            array[0, score.argmax()] = update[0, new.argmin()]


def _hopped(
    problem: Problem,
    objective: Objective,
    samples: Samples,
    lanes: Lanes,
    alpha: np.ndarray,
    ranked: np.ndarray,
) -> Lanes:
    """Kinks make a cluster of shallow minima. Restart between and beyond those found."""
    best = _chosen(problem, lanes, samples, valid(problem, lanes))
    centre = picked(lanes.theta, best[:, None])
    near = valid(problem, lanes) & same(problem, lanes, best, samples)
    others = np.where(near[..., None], lanes.theta - centre, 0)
    mix = np.random.default_rng(problem.seed).standard_normal((_HOPS, others.shape[1]))
    theta = centre + mix @ others / np.sqrt(near.sum(1) + 1)[:, None, None]
    more = descend(problem, objective, samples, theta, alpha, ranked=ranked)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), lanes, more)


def drift(problem: Problem, status: Any, step: np.ndarray) -> np.ndarray:
    """The sign in which each constrained coordinate is running to its limit, or 0."""
    running = (np.asarray(status) == Status.DRIFTED)[..., None] & (np.abs(step) > 0.2)
    return np.where(running & problem.space.unitless, np.sign(step), 0.0)


def valid(problem: Problem, lanes: Lanes) -> np.ndarray:
    """Which lanes ended at a minimum, inside the parameter space or at a limit of it."""
    ended = (lanes.status == Status.CONVERGED) | drift(problem, lanes.status, lanes.step).any(-1)
    if problem.limited:  # a network never quite stops, and is judged where it has got to
        ended |= lanes.status == Status.RUNNING
    return ended & np.isfinite(lanes.score) & (lanes.hits > 0)


def same(problem: Problem, lanes: Lanes, lane: np.ndarray, samples: Samples) -> np.ndarray:
    """Which lanes of each member ended at the same minimum as its `lane`."""
    tolerance = np.full(len(lane), 1e-4 if problem.newton else 1e-3)
    if not problem.smooth:
        tolerance = np.sqrt(problem.space.size / samples.rows.weight.sum(-1))
    with np.errstate(invalid="ignore"):
        gap = lanes.signature - picked(lanes.signature, lane[:, None])
    return np.abs(gap).max(-1) < tolerance[:, None]


def _chosen(problem: Problem, lanes: Lanes, samples: Samples, among: np.ndarray) -> np.ndarray:
    """Each member's lane with the best score or, among its twins, the lowest objective."""
    best = np.where(among, lanes.score, np.inf).argmin(1)
    twins = among & same(problem, lanes, best, samples)
    return np.where(twins.any(1), np.where(twins, lanes.signature[..., -1], np.inf).argmin(1), best)


def merged(problem: Problem, lanes: Lanes, samples: Samples, among: np.ndarray) -> Lanes:
    """The distinct minima `among` the lanes, best first, each with the hits of all its twins."""
    index = np.arange(among.shape[1])

    def add(state: tuple[Any, ...]) -> tuple[Any, ...]:
        left, found, column = state
        best = _chosen(problem, lanes, samples, left)
        twins = left & (same(problem, lanes, best, samples) | (index == best[:, None]))
        new = best, np.vecdot(twins, lanes.hits), lanes.share.max(1, where=twins, initial=0)
        at = (index == column) & twins.any(1, keepdims=True)
        return left & ~twins, either(at, taken(new, np.s_[:, None]), found), column + 1

    best = _chosen(problem, lanes, samples, among)[:, None]
    found = best + 0 * index, np.zeros_like(lanes.hits), np.zeros_like(lanes.share)
    found = repeated(add, (among, found, 0), len(index), lambda state: state[0])[1]
    used = max(np.count_nonzero(found[1], axis=1).max(), 1)
    order, hits, share = taken(found, np.s_[:, :used])
    return picked(lanes, order)._replace(hits=hits, share=share)
