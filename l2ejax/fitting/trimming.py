"""The procedure for a trimmed likelihood: search, then reweight."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective
from l2ejax.criteria.trimmed import Trimming
from l2ejax.data.rows import Rows
from l2ejax.data.source import Source
from l2ejax.errors import FitError, InputError
from l2ejax.fitting.procedures import Estimates
from l2ejax.inference import reweighting
from l2ejax.inference.covariance import Errors, divergence_errors
from l2ejax.inference.reweighting import Reweighted
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.results.trimmed import TrimmedFit
from l2ejax.search.checks import accurate, refinement
from l2ejax.search.default.single import minimise_by_default
from l2ejax.search.diagnosis import endings, refuse_undefined, refuse_undefined_slope
from l2ejax.search.exact import ExactFit, is_rounding
from l2ejax.search.levels import has_lost_levels, recentred, retried
from l2ejax.search.limits import FAR
from l2ejax.search.problem import Problem, Solution
from l2ejax.search.samples import prepare, search_sample
from l2ejax.search.solutions import exact_solution
from l2ejax.search.tiles import tiled
from l2ejax.search.trimming import verdict
from l2ejax.search.trimming.concentration import TrimmedLanes, TrimmedRows, met_kink
from l2ejax.search.trimming.exploration import explore
from l2ejax.search.trimming.keep import at_ends, breakdown, refuse_unsuited, resolved
from l2ejax.search.trimming.passes import Cut
from l2ejax.search.trimming.stages import Found, along_edges, cuts_of, explored, extended, kept_of
from l2ejax.search.trimming.subsets import budget
from l2ejax.solvers.status import Status

_BATCH_CELLS = 2**21  # members × subsets × rows
_SLOW = "as a least quantile converges more slowly than √n, and has no Wald errors: use `bootstrap`"
_ROUNDED = "The values of y are rounded, and the kept rows all round to their fitted value."


def fit_by(problem: Problem, source: Source, criterion: Trimming, given: Params) -> TrimmedFit:
    refuse_unsuited(problem)
    space = problem.space
    ends = source.sum(at_ends, space, problem.fixed) if space.model.discrete else 0.0
    keep = resolved(problem, criterion, source.total, ends)
    criterion = replace(criterion, keep=keep)
    size = source.count if not space.model.normalisable else None
    samples = search_sample(problem, source, size)
    share = kept_of(samples.rows, keep / source.total, problem.fullness)
    task = TrimmedRows(problem, samples, share, criterion.ranks(keep), criterion.scale_ratio)
    found, exact = _searched(task, source, criterion)
    if not exact and met_kink(found.task, found.lanes):
        kinked = replace(task, problem=replace(problem, smooth=False))
        found, exact = _searched(kinked, source, criterion)

    task, lanes = found.task, found.lanes
    record = partial(TrimmedFit, problem, source=source, labels=source.labels, given=given)
    if exact:
        kept = task.samples.rows.take((0, lanes.weight[0, 0] > 0)).take(None)
        on_plane = task.samples._replace(rows=kept)
        optimum = exact_solution(problem, criterion, source, on_plane, exact, found.starts)
        estimate = optimum, Errors.unavailable(space, "as the scale is 0")
        if is_rounding(problem, task.samples, exact):
            rounded = replace(optimum, notes=(_ROUNDED,))
            with suppress(FitError):
                estimate = _estimate(replace(task, problem=problem), rounded, None, source)
        return record(*estimate, optimum=optimum, cut=Cut(0.0, 0.5, keep))
    if verdict.suspect(task, lanes)[0] and (error := verdict.degenerate(task, lanes, keep)):
        raise error
    if not np.isfinite(lanes.loss[0, 0]).all():
        refuse_undefined(problem, source, samples, lanes.theta[0, 0])
    if error := verdict.failure(task, lanes, keep):
        if (lanes.status == Status.INVALID).any():
            refuse_undefined_slope(problem, source, samples, lanes.theta[0, 0])
        raise FitError(
            f"{error} {endings(problem, samples, lanes.status, lanes.theta, lanes.value)}"
        )

    sound = np.flatnonzero(verdict.sound(lanes))
    lanes, cut = lanes.take(sound[None]), found.cuts[sound[0]]
    final = _reweighted(task, lanes, source)
    if final is None and task.samples.count[0] == source.count:
        lanes = along_edges(task, lanes)
        cut = cuts_of(task, lanes)[0]
    optimum = verdict.solution(task, lanes, criterion, found.starts, source.count)
    if finer := refinement(problem, samples, optimum):
        return fit_by(finer, source, criterion, given)
    optimum = _noted(optimum, breakdown(problem, keep, source.total), found.note)
    return record(
        *_estimate(task, optimum, final, source),
        optimum=optimum,
        cut=cut,
        profile=_profile(task, lanes),
        taper=None if final is None else float(final.cut[0]),
    )


def _searched(
    task: TrimmedRows, source: Source, criterion: Trimming
) -> tuple[Found, ExactFit | None]:
    """The minima over all rows, or an exact fit as soon as a stage shows one."""
    found, keep = explored(task, source), int(criterion.keep or 0)
    exact = verdict.exact(task, found.lanes, source, keep)
    if exact or task.samples.count[0] == source.count:
        return found, exact
    found = extended(found, source, keep)
    return found, verdict.exact(found.task, found.lanes, source, keep)


def _noted(solution: Solution, *notes: str) -> Solution:
    return replace(solution, notes=(*solution.notes, *filter(None, notes)))


def _reweighted(task: TrimmedRows, lanes: TrimmedLanes, source: Source) -> Reweighted | None:
    """None where the equation has no regular solution, as when a parameter moves the support."""
    if not task.problem.space.model.normalisable:
        return None
    whole = task.samples.count[0] == source.count

    def tried(theta: np.ndarray) -> Reweighted:
        final = reweighting.reweighted(task, theta[None], rough=not whole)
        on_sample = final.solved[0] and not whole
        return reweighting.on_all_rows(task, final, source) if on_sample else final

    def again(final: Reweighted, theta: np.ndarray) -> Reweighted | None:
        moved = final._replace(theta=theta[None])
        moved = tried(theta) if whole else reweighting.on_all_rows(task, moved, source)
        return moved if moved.solved[0] else None

    where, final = (task.problem, source, task.samples), tried(lanes.theta[0, 0])
    # The optimum may have trimmed a whole level, and left it far from all of its rows.
    if not final.solved[0] and (theta := recentred(*where, final.theta[0])) is not None:
        final = tried(theta)
    return retried(*where, final, again) if final.solved[0] else None


def _estimate(
    task: TrimmedRows, optimum: Solution, final: Reweighted | None, source: Source
) -> tuple[Solution, Errors]:
    """The consistent estimate, with the optimum's objective and rivals, and its errors."""
    problem, (first, *others) = task.problem, optimum.minima
    if final is None:
        start = {name: v for name, v in first.params.items() if np.isfinite(v).all()}
        start = {} if optimum.status == "exact_fit" else start
        own = minimise_by_default(replace(problem, start=start), source, DPD())
        params, errors = own.minima[0].params, divergence_errors(own, source)
        note = f"The estimate minimises a {own.criterion.describe()}, as reweighting has no "
        note += "regular solution here. `raw` is the bare optimum."
    else:
        # The equation's numerical expectations can halt a parameter far out but short of its limit.
        still = optimum.drift * (optimum.drift * final.theta > FAR)
        final = final._replace(drift=np.where(still != 0, still, final.drift))
        status = "boundary" if final.drift.any() else "converged"
        own = replace(optimum, theta=final.theta[0], drift=final.drift[0], status=status, notes=())
        flat = verdict.natural_values(task, (final.theta + 1e3 * final.drift)[:, None])[0, 0]
        params, errors = problem.space.unflatten(flat), reweighting.errors(task, final, source)
        errors = errors.member(0)
        note = "The estimate is consistent and reweighted; `raw` is the bare optimum."
    whole = task.samples.count[0] == source.count
    passes = "" if whole else f"The fit made {source.passes} passes over the rows."
    minima = (first._replace(params=params), *others)
    solution = replace(own, criterion=optimum.criterion, minima=minima, starts=optimum.starts)
    errors = Errors.unavailable(problem.space, _SLOW) if task.ranks.last else errors
    return _noted(solution, *optimum.notes, note, passes), errors


def _profile(task: TrimmedRows, lanes: TrimmedLanes) -> tuple[np.ndarray, np.ndarray] | None:
    """The kept rows' losses in order, and the weights of their ranks, unless those are equal."""
    if task.ranks.flat or task.ranks.last:
        return None
    order = np.argsort(lanes.loss[0, 0])
    kept = task.kept(lanes.loss[:, :1])[0, 0, order]
    loss, kept = lanes.loss[0, 0, order][kept > 0], kept[kept > 0]
    density = task.ranks.between(np.cumsum(kept) / kept.sum()) / kept
    return loss, density / density.max()


def fit_batch(problem: Problem, rows: Rows, criterion: Trimming) -> Estimates | None:
    space, members = problem.space, len(rows.weight)
    if not space.model.normalisable:
        return None
    refuse_unsuited(problem)
    samples = prepare(space, rows)
    size = max(slot.flat.stop for slot in space.slots.values())
    found = Estimates(
        np.zeros(members, bool),
        np.full((members, size), np.nan),
        np.full((members, size, size), np.nan),
        np.full(members, np.inf),
        np.full(members, np.nan),
    )
    # Members that agree in these are given the same subsets.
    plain = ((rows.weight == 0) | (rows.weight == 1)).all(1)
    kinds = np.column_stack([_keeps(problem, rows, criterion), samples.count, plain])
    for kind in np.unique(kinds[kinds[:, 0] > 0], axis=0):
        group, keep = np.flatnonzero((kinds == kind).all(1)), int(kind[0])
        ranks, kept = criterion.ranks(keep), np.full(len(group), float(keep))
        task = TrimmedRows(problem, samples.take(group), kept, ranks, criterion.scale_ratio)
        step = max(_BATCH_CELLS // (budget(task) * task.length), 2)
        for part in np.array_split(np.arange(len(group)), -(-len(group) // step)):
            _fit_group(task.take(part), group[part], found)
    return found


def _keeps(problem: Problem, rows: Rows, criterion: Trimming) -> np.ndarray:
    """Each member's k, or 0 where it is an error."""
    space, total = problem.space, rows.weight.sum(1)
    ends = np.zeros((len(total), 1, 2))
    if space.model.discrete:
        ends = tiled(_ends, space, problem.fixed, rows, ends, rows=rows.y.shape[1], width=1)
    keeps = np.zeros(len(total), int)
    for member, each in enumerate(ends[:, 0]):
        with suppress(InputError, FitError):
            keeps[member] = resolved(problem, criterion, total[member], each)
    return keeps


def _ends(space: Space, fixed: Params, rows: Rows, _: Any) -> jax.Array:
    return at_ends(space, rows, fixed)[None]


def _fit_group(task: TrimmedRows, members: np.ndarray, into: Estimates) -> None:
    lanes = explore(task, whole=True).lanes
    real = task.samples.rows.weight > 0
    ordinary = verdict.sound(lanes)[:, 0] & (np.isfinite(lanes.loss[:, 0]) | ~real).all(1)
    chosen = np.flatnonzero(ordinary & ~verdict.suspect(task, lanes))
    if not len(chosen):
        return
    task, members = task.take(chosen), members[chosen]
    final = reweighting.reweighted(task, lanes.theta[chosen, 0])
    lost = has_lost_levels(task.problem, task.samples, final.theta)
    far = (lanes.drift[chosen, 0] * final.theta > FAR).any(1)
    into.settled[members] = final.solved & ~final.drift.any(1) & ~lost & ~far
    objective = Objective.likelihood(task.problem.space)
    into.settled[members] &= accurate(task.problem, objective, task.samples, final.theta, 0.0)
    into.natural[members] = verdict.natural_values(task, final.theta[:, None])[:, 0]
    into.objective[members] = lanes.value[chosen, 0]
    if not task.ranks.last:
        errors = reweighting.errors(task, final)
        into.covariance[members], into.dof[members] = errors.covariance, errors.dof
