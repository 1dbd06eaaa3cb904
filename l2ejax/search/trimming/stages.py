"""The whole trimmed search: explore a sample, then carry its best minima to all of the rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.objective import Objective, Setting
from l2ejax.criteria.trimmed import Ranks
from l2ejax.execution.arrays import picked
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.search.candidates import Candidates
from l2ejax.search.concentration import TrimmedCandidates, TrimmedRows, best
from l2ejax.search.guards.edges import slid
from l2ejax.search.guards.limits import pulled_back
from l2ejax.search.members import SUBSAMPLE
from l2ejax.search.passes import Descent
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.refining import contends, stages
from l2ejax.search.samples import padded_length
from l2ejax.search.trimming.concentration import SAME_BASIN, concentrated, settled
from l2ejax.search.trimming.exploration import FINALISTS
from l2ejax.search.trimming.passes import Cut, Passes
from l2ejax.solvers.status import Status
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

MOST_SORTED = 2**17
"""Up to this many rows are held in memory, where concentration ends at an exact fixed point."""
_MOST_RIVALS = 3
_MOST_SLIDES = 10


class Found(NamedTuple):
    """The minima of one member, best first."""

    task: TrimmedRows
    """On all of the rows if they are few, and otherwise on a `SUBSAMPLE` of them."""
    candidates: TrimmedCandidates
    """Its `value`, `theta`, `status` and `drift` are for all of the rows."""
    cuts: list[Cut]
    starts: int
    note: str


def resized(task: TrimmedRows, rows: Rows, share: float) -> TrimmedRows:
    """A single member's task on other rows, which keeps this share of them."""
    origin = task.samples.take(0).origin
    rows = origin.centred(rows).padded(padded_length(len(rows.weight))).take(None)
    samples = task.samples._replace(rows=rows, ordinary=rows.weight > 0, order=None)
    return replace(task, samples=samples, keep=kept_of(rows, share, task.problem.fullness))


def kept_of(rows: Rows, share: Any, fullness: int) -> np.ndarray:
    total = rows.weight.sum(1)
    return np.minimum(np.maximum(np.round(share * total), fullness), total)


def cuts_of(task: TrimmedRows, candidates: TrimmedCandidates) -> list[Cut]:
    """The boundary of the rows that each candidate of a single member keeps."""
    loss, weight, keep = candidates.loss[0], task.samples.rows.weight[0], task.keep[0]
    level = np.minimum(weighted_quantile(loss, weight, keep), 1e300)
    slack = 1e-7 * (1 + np.abs(level))  # another kernel may round the same loss differently
    ties = keep - (loss < (level - slack)[:, None]) @ weight
    return list(map(Cut, level, slack, ties))


def extended(found: Found, source: Source, keep: int) -> Found:
    """The minima of a sample, carried to the whole source."""
    task, size = found.task, source.count if source.count <= 2 * SUBSAMPLE else SUBSAMPLE
    rows = source.miniature(max(size, int(task.samples.count[0])), task.problem.seed)
    task, whole = resized(task, rows, keep / source.total), len(rows.weight) == source.count
    candidates = _carried(task, found.candidates, exact=whole or not task.closed_form)
    cuts = cuts_of(task, candidates)
    if not whole and np.isfinite(candidates.value[0, 0]):
        sample = MemorySource(rows, source.layout, Labels())
        candidates, cuts = _on_all_rows(
            Passes(task, sample, source, keep), _rivals(task, candidates)
        )
    return found._replace(task=task, candidates=candidates, cuts=cuts)


def along_edges(task: TrimmedRows, candidates: TrimmedCandidates) -> TrimmedCandidates:
    """Finish the best candidate, which gradients leave stuck where a moving support meets a row."""
    if task.closed_form or not task.ranks.flat:
        return candidates
    problem, sample, first = task.problem, task.samples.take(0), np.zeros((1, 1), int)
    objective, setting = Objective.likelihood(problem.space), Setting(problem.fixed, 0.0, 0.0)
    for _ in range(_MOST_SLIDES):
        old = picked(candidates, first)
        kept = sample._replace(rows=sample.rows._replace(weight=old.weight[0, 0]))
        descent, value = Descent.of_sample(problem, objective, setting, kept), old.value[0, 0]
        moved = slid(descent, Candidates.at(old.theta[0, 0], value, sample.count))
        if not moved.value < value - 1e-9:
            break
        candidates = task.at(moved.theta[None, None])._replace(hits=old.hits, drift=old.drift)
    return candidates


def _carried(task: TrimmedRows, candidates: TrimmedCandidates, *, exact: bool) -> TrimmedCandidates:
    """Concentrate on other rows from where these candidates are."""
    candidates = concentrated(task, task.at(candidates.theta)._replace(hits=candidates.hits), 12)
    candidates = best(task, candidates, FINALISTS)
    return best(task, settled(task, candidates), FINALISTS) if exact else candidates


def _rivals(task: TrimmedRows, candidates: TrimmedCandidates) -> TrimmedCandidates:
    """The best candidate, and those that keep quite other rows and could win on more."""
    chosen: list[int] = []
    hits, kept = candidates.hits.copy(), candidates.weight[0] > 0
    close = contends(candidates.value[0], candidates.value[0, 0], task.samples.count[0])
    for candidate in np.flatnonzero(close & (hits[0] > 0)):
        shared = (kept[chosen] & kept[candidate]).sum(1) / kept[candidate].sum()
        twins = np.array(chosen, int)[shared > SAME_BASIN]
        if len(twins):
            hits[0, twins[0]] += hits[0, candidate]
        else:
            chosen.append(int(candidate))
    return picked(candidates._replace(hits=hits), np.array([chosen[:_MOST_RIVALS]]))


def _on_all_rows(
    passes: Passes, candidates: TrimmedCandidates
) -> tuple[TrimmedCandidates, list[Cut]]:
    guide, source, keep = passes.guide, passes.source, passes.keep
    theta, share = candidates.theta[0], keep / source.total
    if not guide.problem.smooth:  # a sharp edge that holds enough of a sample may not of all rows
        theta = pulled_back(theta, candidates.drift[0])
    for rows in stages(source, guide.problem.seed, int(guide.samples.count[0])):
        stage = passes if rows is source else replace(passes, source=rows, keep=share * rows.total)
        stage, ranks = _smoothed(stage, guide.ranks)
        ends = [stage.minimised(each, ranks) for each in theta]
        theta = np.array([each for each, _ in ends])

    if source.count <= MOST_SORTED:
        task = resized(guide, source.sample(source.count, 0), share)
        ended = task.at(theta[None])._replace(hits=candidates.hits)
        ended = best(task, settled(task, ended), _MOST_RIVALS)
        seen = guide.at(ended.theta)
        return ended._replace(loss=seen.loss, weight=seen.weight), cuts_of(task, ended)

    values, cuts = np.full(len(theta), np.inf), [Cut(np.inf, 0.0, 0.0)] * len(theta)
    for candidate, (_, found) in enumerate(ends):
        found = passes.histogram(theta[candidate], guide.ranks) if guide.ranks.last else found
        if found is not None:
            cuts[candidate], values[candidate] = passes.cut(theta[candidate], found, guide.ranks)
    ended = guide.at(theta[None])._replace(
        value=values[None], hits=candidates.hits, drift=candidates.drift
    )
    ended = ended._replace(status=np.where(np.isfinite(values), candidates.status, Status.INVALID))
    order = np.argsort(values)
    return picked(ended, order[None]), [cuts[candidate] for candidate in order]


def _smoothed(passes: Passes, ranks: Ranks) -> tuple[Passes, Ranks]:
    """One rank has no useful gradient, so the n^(2/3) on either side stand in for it."""
    if not ranks.last:
        return passes, ranks
    total = passes.source.total
    half = min(total * passes.source.count ** (-1 / 3), passes.keep / 2)
    keep = min(passes.keep + half, total)
    window = Ranks(np.array([0, (passes.keep - half) / keep, 1]), np.array([0.0, 0.0, 1.0]))
    return replace(passes, keep=keep), window
