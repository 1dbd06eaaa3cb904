"""Carry the minima of a small sample to ever more rows, and the best of them to all."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from l2ejax.criteria.evaluation import row_terms
from l2ejax.criteria.objective import Objective, Setting, as_member
from l2ejax.execution.arrays import Arr, either, taken
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.search.candidates import Candidates, merged, valid
from l2ejax.search.descent import descend, in_nats
from l2ejax.search.guards.edges import slid
from l2ejax.search.guards.kinks import secant_hessians
from l2ejax.search.guards.levels import retried
from l2ejax.search.guards.limits import at_limits, short_of_limits
from l2ejax.search.members import SUBSAMPLE, Members
from l2ejax.search.passes import Descent, Refined
from l2ejax.search.samples import Samples, within
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

_STAGES = (SUBSAMPLE, 32768)
_MOST_CANDIDATES = 6


def on_subsample(
    members: Members,
    subsample: Samples,
    objective: Objective,
    minima: Candidates,
    alpha: np.ndarray,
    ranking: Any,
) -> Candidates:
    """The best minima, carried to these rows of the members' subsample.

    A member keeps its own if none survives, since a rare event may be missing from the subsample.
    """
    problem = members.problem
    minima = taken(minima, np.s_[:, :_MOST_CANDIDATES])
    ranked = subsample.ordinary | (ranking == "all")
    moved = descend(problem, objective, subsample, minima.theta, alpha[:, None], ranked=ranked)
    moved = moved.standing_for(members.subsample.count)
    hits = minima.hits * valid(problem, moved)
    moved = either(hits.any(1), moved._replace(hits=hits), minima)
    return merged(problem, moved, subsample, moved.hits > 0)


def on_all_rows(descent: Descent, found: list[Refined], ranking: Any) -> list[Refined]:
    """One member's minima, with the best first and checked on all of a source; none if it fails."""
    problem, source, samples = descent.problem, descent.source, descent.sample.take(None)
    part, last = any(each.found.rows < source.count for each in found), replace(descent, final=True)
    if part and not problem.smooth:
        found = [short_of_limits(descent, each) for each in found]
    if found and (part or problem.limited or not found[0].found.checked):
        found = _refined(descent, found, ranking)
    if found and descent.setting.alpha > 0:
        found = [retried(problem, source, samples, found[0], last.from_elsewhere), *found[1:]]
    while found and not (problem.smooth or problem.limited):
        best, means = found[0].found, partial(descent.means, found[0].found)
        secant = taken(secant_hessians(means, best.theta[None], np.array([source.total])), 0)
        if secant.edge and not source.layout.event:
            found = [Refined(slid(descent, best)), *found[1:]]
            break
        if secant.curved:
            found = [Refined(best, secant.means), *found[1:]]
            break
        found = found[1:]
    if found and not problem.newton:
        found = [at_limits(descent, found[0]), *found[1:]]
    return found


def _refined(descent: Descent, found: list[Refined], ranking: Any) -> list[Refined]:
    """The minima that survive ever more rows."""
    problem, source = descent.problem, descent.source
    contenders = found[:_MOST_CANDIDATES]
    losers: list[Refined] = []
    if not problem.newton:
        contenders, losers = _split(contenders)
    if problem.limited:
        contenders, losers = contenders[:1], contenders[1:] + losers
    for stage in stages(source, problem.seed, found[0].found.rows):
        final = descent.final and stage is source
        move = replace(descent, source=stage, final=final, rivals=len(contenders) > 1)
        survivors = _merged(list(filter(None, map(move, contenders))))
        if not survivors and stage is not source:
            continue  # a rare event may be missing from this sample
        while losers and not survivors:
            survivors = list(filter(None, [move(losers.pop(0))]))
        if len(survivors) > 1:
            survivors = [_scored(move, each, ranking) for each in survivors]
        contenders, beaten = _split(sorted(survivors, key=lambda each: each.found.score))
        losers = beaten + losers
    return contenders + [each for each in losers if each.found.checked] if contenders else []


def stages(source: Source, seed: int, searched: int) -> Iterator[Source]:
    """The ever larger samples between so many rows and all of them, and then the source."""
    for size in _STAGES:
        if 2 * searched <= size < source.count / 2:
            yield MemorySource(source.miniature(size, seed), source.layout, Labels())
    yield source


def contends(score: Any, best: Any, rows: Any) -> Any:
    """Whether more rows could still prove a minimum best, from scores in nats on these."""
    return score <= best + 5 / np.sqrt(rows)


def _split(ranked: list[Refined]) -> tuple[list[Refined], list[Refined]]:
    close = sum(contends(each.score, ranked[0].found.score, each.rows) for each, _ in ranked)
    return ranked[:close], ranked[close:]


def _merged(ends: list[Refined]) -> list[Refined]:
    kept: list[Refined] = []
    for end in ends:
        for index, (other, _) in enumerate(kept):
            if abs(end.found.nats - other.nats) < 1e-3 / other.rows:
                kept[index] = kept[index].changed(hits=other.hits + end.found.hits)
                break
        else:
            kept.append(end)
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


def _scored(descent: Descent, end: Refined, ranking: Any) -> Refined:
    sample, setting, value = descent.sample, descent.setting_of(end.found), end.found.value
    if ranking == "ordinary" and np.isfinite(sample.reach).any():
        fence = sample.origin, sample.middle, sample.reach
        total, weight = descent.source.sum(
            _ranked_loss, descent.objective, end.theta, setting, *fence
        )
        value = total / weight
    return end.changed(score=in_nats(value, setting.alpha, setting.base) + end.found.handicap)
