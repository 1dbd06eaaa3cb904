"""Carry the minima of a small sample to ever more rows, and the best of them to all."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from l2ejax.criteria.evaluation import row_terms
from l2ejax.criteria.objective import Objective, Setting, as_member
from l2ejax.execution.arrays import Arr, either, taken
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.search.cohort import POOL
from l2ejax.search.descent import Lanes, descend, in_nats
from l2ejax.search.minima import merged, valid
from l2ejax.search.passes import Candidate, Descent
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples, within
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

_STAGES = (POOL, 32768)
_MOST_CANDIDATES = 6


def on_pool(
    problem: Problem,
    objective: Objective,
    pool: Samples,
    minima: Lanes,
    alpha: np.ndarray,
    ranked: np.ndarray,
) -> tuple[Lanes, np.ndarray]:
    """A cohort's best minima, carried to its pool; and which members had any that survived.

    The others keep their own, since a rare event may be missing from the pool.
    """
    minima = taken(minima, np.s_[:, :_MOST_CANDIDATES])
    moved = descend(problem, objective, pool, minima.theta, alpha[:, None], ranked=ranked)
    hits = minima.hits * valid(problem, moved)
    carried = hits.any(1)
    moved = either(carried, moved._replace(hits=hits), minima)
    return merged(problem, moved, pool, moved.hits > 0), carried


def refined(
    problem: Problem,
    objective: Objective,
    source: Source,
    samples: Samples,
    candidates: list[Candidate],
    ranking: str,
    *,
    final: bool,
) -> list[Candidate]:
    """The minima that survive, with the best first and exact over all rows; none if it fails."""
    sample = samples.take(0)
    contenders = candidates[:_MOST_CANDIDATES]
    losers: list[Candidate] = []
    if not problem.newton:
        contenders, losers = _split(contenders)
    if problem.limited:
        contenders, losers = contenders[:1], contenders[1:] + losers
    for stage in stages(source, problem.seed, candidates[0].rows):
        move = Descent(
            problem, objective, stage, sample, final and stage is source, len(contenders) > 1
        )
        survivors = _merged([moved for moved in map(move, contenders) if moved])
        if not survivors and stage is not source:
            continue  # a rare event may be missing from this sample
        while losers and not survivors:
            survivors = [moved for moved in [move(losers.pop(0))] if moved]
        if len(survivors) > 1:
            reach = sample.reach if ranking == "ordinary" else np.full_like(sample.reach, np.inf)
            fence = sample.origin, sample.middle, reach
            survivors = [_scored(objective, stage, each, *fence) for each in survivors]
        contenders, beaten = _split(sorted(survivors, key=lambda each: each.score))
        losers = beaten + losers
    return contenders + [each for each in losers if each.checked] if contenders else []


def stages(source: Source, seed: int, searched: int) -> Iterator[Source]:
    """The ever larger samples between so many rows and all of them, and then the source."""
    for size in _STAGES:
        if 2 * searched <= size < source.count / 2:
            yield MemorySource(source.sample(size, seed), source.layout, Labels())
    yield source


def contends(score: Any, best: Any, rows: Any) -> Any:
    """Whether more rows could still prove a minimum best, from scores in nats on these."""
    return score <= best + 5 / np.sqrt(rows)


def _split(ranked: list[Candidate]) -> tuple[list[Candidate], list[Candidate]]:
    close = sum(contends(each.score, ranked[0].score, each.rows) for each in ranked)
    return ranked[:close], ranked[close:]


def _merged(candidates: list[Candidate]) -> list[Candidate]:
    kept: list[Candidate] = []
    for candidate in candidates:
        for index, other in enumerate(kept):
            if abs(candidate.nats - other.nats) < 1e-3 / candidate.rows:
                kept[index] = replace(other, hits=other.hits + candidate.hits)
                break
        else:
            kept.append(candidate)
    return kept


def _ranked_loss(
    objective: Objective, block: Rows, theta: Arr, setting: Setting, *fence: Any
) -> Any:
    origin, middle, reach = fence
    theta, rows = as_member(block, theta, origin)
    weight = rows.weight * within(rows.x, middle, reach)
    return (
        weight * row_terms(objective, theta, rows, setting, 0, weight[None]).loss
    ).sum(), weight.sum()


def _scored(objective: Objective, source: Source, candidate: Candidate, *fence: Any) -> Candidate:
    value = np.float64(candidate.value)
    if np.isfinite(fence[-1]).any():
        total, weight = source.sum(
            _ranked_loss, objective, candidate.theta, candidate.setting, *fence
        )
        value = total / weight
    score = in_nats(value, candidate.setting.alpha, candidate.setting.base)
    return replace(candidate, score=float(score + candidate.handicap / candidate.rows))
