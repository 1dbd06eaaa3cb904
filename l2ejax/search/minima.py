"""Descend from every start, and from more where those were not enough."""

from functools import partial
from typing import Any

import jax
import numpy as np

from l2ejax.criteria.objective import Objective
from l2ejax.execution.arrays import picked, written
from l2ejax.execution.stages import compiles_stages
from l2ejax.search.candidates import SOUND_SHARE, Candidates, best_of, same, side_by_side, valid
from l2ejax.search.default.widths import may_vary
from l2ejax.search.descent import ITERATIONS, descend
from l2ejax.search.guards.spikes import without_spikes
from l2ejax.search.problem import Problem
from l2ejax.search.roots import best_roots
from l2ejax.search.samples import Samples
from l2ejax.search.starts.drawing import Starts
from l2ejax.search.starts.peaks import at_peak, may_have_peaks
from l2ejax.solvers.status import Status

_MORE_ROUNDS = 2
_BEHIND = 0.1, 30.0
"""Nats a row, and in all. A start still so far above a confirmed minimum hardly ever wins."""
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
    *,
    final: bool = True,
) -> Candidates:
    """Descend from every start of every member.

    Args:
        coverage: For each member, the share of all rows that `samples` holds.
        final: Whether the answer is to be a minimum of this objective, and not just start there.
    """
    ranked = starts.ranked
    alpha = np.full(len(ranked), alpha, float)[:, None]
    rough = not final or bool((coverage < 1).all())
    options: Any = {"ranked": ranked, "rough": rough}
    if not (final or problem.space.layout.censored) and problem.restarts is None:
        options["hopeless"] = partial(_outrun, problem, samples, coverage)
    if not final and compiles_stages() and may_vary(problem.space):
        # The default's later descents have widths, and one program then serves them all.
        samples = samples._replace(rows=samples.rows._replace(width=np.ones(ranked.shape)))
    candidates = descend(problem, objective, samples, starts.theta, alpha, **options)
    for _ in range(_MORE_ROUNDS):
        # A start far too wide looks like a spike, or runs out of iterations, on its way down.
        unfinished = (
            (candidates.status == Status.RUNNING) | (candidates.status == Status.UNBOUNDED)
        ).any(1)
        again = np.flatnonzero(unfinished & ~valid(problem, candidates).any(1))
        if not len(again):
            break
        further = descend(
            problem,
            objective,
            samples.take(again),
            candidates.theta[again],
            alpha[again],
            ranked=ranked[again],
            iterations=2 * ITERATIONS,
            gain=40.0,
        )
        candidates = written(candidates, again, further)
    if may_have_peaks(problem, samples):
        candidates = jax.tree.map(np.array, candidates)
        for member in range(len(ranked)):
            own = Candidates(*(array[member : member + 1] for array in candidates))
            _seek_peaks(problem, objective, samples.take([member]), own, alpha[member])
    if not (problem.smooth or problem.limited or rough) and problem.restarts != 0:
        candidates = _hopped(problem, objective, samples, candidates, alpha, ranked)
    candidates = without_spikes(problem, samples, candidates, coverage)
    if not (problem.space.layout.censored and objective.integral):
        return candidates
    roots = valid(problem, candidates)
    best = best_roots(problem, objective, samples, candidates.theta, alpha[:, 0], roots, ranked)
    beaten = roots & ~same(problem, candidates, best, samples)
    return candidates._replace(status=np.where(beaten, Status.UNBOUNDED, candidates.status))


def _outrun(
    problem: Problem, samples: Samples, coverage: np.ndarray, found: Candidates
) -> np.ndarray:
    """Once two starts agree on a fit to most rows: the spikes, and those that are far behind."""
    found = without_spikes(problem, samples, found, coverage)
    ended = valid(problem, found)
    at = best_of(problem, found, samples, ended)
    best, agreed = picked(found, at[:, None]), (ended & same(problem, found, at, samples)).sum(1)
    margin = np.maximum(_BEHIND[0], _BEHIND[1] / found.rows)
    behind = (found.score > best.score + margin) | (found.status == Status.UNBOUNDED)
    return behind & (agreed[:, None] > 1) & (best.share > 1 - SOUND_SHARE)


def _seek_peaks(
    problem: Problem,
    objective: Objective,
    sample: Samples,
    candidates: Candidates,
    alpha: np.ndarray,
) -> None:
    """Descend onto clumps that one member's best candidate missed. A gain replaces its worst."""
    for _ in range(_MOST_PEAKS):
        usable = ~np.isin(candidates.status, (Status.SPURIOUS, Status.UNBOUNDED, Status.INVALID))
        score = np.where(usable & np.isfinite(candidates.score), candidates.score, np.inf)[0]
        theta = at_peak(problem, sample, candidates.theta[0, score.argmin()])
        if theta is None:
            return
        more = descend(problem, objective, sample, theta[None], alpha)
        new = np.where(valid(problem, more), more.score, np.inf)[0]
        if not new.min() < score.min() - _PEAK_GAIN:
            return
        for array, update in zip(candidates, more, strict=True):
            array[0, score.argmax()] = update[0, new.argmin()]


def _hopped(
    problem: Problem,
    objective: Objective,
    samples: Samples,
    candidates: Candidates,
    alpha: np.ndarray,
    ranked: np.ndarray,
) -> Candidates:
    """Kinks make a cluster of shallow minima. Restart between and beyond those found."""
    best = best_of(problem, candidates, samples, valid(problem, candidates))
    centre = picked(candidates.theta, best[:, None])
    near = valid(problem, candidates) & same(problem, candidates, best, samples)
    others = np.where(near[..., None], candidates.theta - centre, 0)
    mix = np.random.default_rng(problem.seed).standard_normal((_HOPS, others.shape[1]))
    theta = centre + mix @ others / np.sqrt(near.sum(1) + 1)[:, None, None]
    more = descend(problem, objective, samples, theta, alpha, ranked=ranked)
    return side_by_side(candidates, more)
