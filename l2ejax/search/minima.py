"""Descend from every start, and from more where those were not enough."""

from functools import partial
from typing import Any

import numpy as np

from l2ejax.criteria.objective import Objective
from l2ejax.execution.arrays import picked, taken, written
from l2ejax.execution.stages import compiles_stages
from l2ejax.search.candidates import SOUND_SHARE, Candidates, best_of, same, side_by_side, valid
from l2ejax.search.default.widths import may_vary
from l2ejax.search.descent import FIRST_LEG, ITERATIONS, descend
from l2ejax.search.guards.spikes import without_spikes
from l2ejax.search.problem import Problem
from l2ejax.search.roots import best_roots
from l2ejax.search.samples import Samples
from l2ejax.search.starts.drawing import Starts
from l2ejax.search.starts.peaks import at_peaks, may_have_peaks
from l2ejax.search.starts.splits import may_split, resplit
from l2ejax.solvers.status import Status

_MORE_ROUNDS = 2
_BEHIND = 0.1, 30.0
"""Nats a row, and in all. A start still so far above a confirmed minimum hardly ever wins."""
_SPLIT_LEG = FIRST_LEG // 2
"""A mixture's start that needs more is creeping on two components that overlap."""
_HOPS = 16
_MOST_MOVES = 5
_LEAST_GAIN = 1e-6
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
    leg = _SPLIT_LEG if may_split(problem) else FIRST_LEG
    options: Any = {"ranked": ranked, "rough": rough, "first_leg": leg}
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
    if may_have_peaks(problem, samples) or may_split(problem):
        candidates = without_spikes(problem, samples, candidates, coverage)
        candidates = _improved(problem, objective, candidates, (samples, alpha, ranked, coverage))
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
    """Once two starts agree on a fit to most rows: the spikes, and those that are far behind.

    A mixture that will be `resplit` needs only one minimum, and no start that is behind it.
    """
    found = without_spikes(problem, samples, found, coverage)
    ended = valid(problem, found)
    at = best_of(problem, found, samples, ended)
    best, agreed = picked(found, at[:, None]), (ended & same(problem, found, at, samples)).sum(1)
    margin = np.maximum(_BEHIND[0], _BEHIND[1] / found.rows)
    margin, needed = (0, 1) if may_split(problem) else (margin, 2)
    behind = (found.score > best.score + margin) | (found.status == Status.UNBOUNDED)
    return behind & (agreed[:, None] >= needed) & (best.share > 1 - SOUND_SHARE)


def _improved(
    problem: Problem, objective: Objective, candidates: Candidates, members: tuple[Any, ...]
) -> Candidates:
    """Descend from variants of each member's best candidate. A gain replaces its worst."""
    variants = resplit if may_split(problem) else at_peaks
    going = np.arange(len(candidates.score))
    for _ in range(_MOST_MOVES):
        usable = ~np.isin(candidates.status, (Status.SPURIOUS, Status.UNBOUNDED, Status.INVALID))
        score = np.where(usable & np.isfinite(candidates.score), candidates.score, np.inf)
        best = candidates.theta[going, score[going].argmin(1)]
        theta = variants(problem, members[0].take(going), best)
        going, theta = taken((going, theta), np.isfinite(theta).all(2).any(1))
        if not len(going):
            break
        least, (samples, alpha, ranked, coverage) = score[going].min(1), taken(members, going)
        options: Any = {"hopeless": partial(_is_behind, least), "first_leg": _SPLIT_LEG}
        options = options if may_split(problem) else {}
        more = descend(problem, objective, samples, theta, alpha, ranked=ranked, **options)
        more = without_spikes(problem, samples, more, coverage)
        new = np.where(valid(problem, more), more.score, np.inf)
        going, more = taken((going, picked(more, new.argmin(1))), new.min(1) < least - _LEAST_GAIN)
        if not len(going):
            break
        candidates = written(candidates, (going, score[going].argmax(1)), more)
    return candidates


def _is_behind(least: np.ndarray, found: Candidates) -> np.ndarray:
    return found.score > least[:, None]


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
