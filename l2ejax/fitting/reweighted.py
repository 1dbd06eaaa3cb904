"""From one member's trimmed optimum to the estimate that its `Fit` reports."""

from dataclasses import replace

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.execution.arrays import taken
from l2ejax.inference import reweighting
from l2ejax.inference.covariance import Errors, divergence_errors
from l2ejax.inference.reweighting import Reweighted
from l2ejax.search.cohort import Cohort
from l2ejax.search.default.minimising import minimised
from l2ejax.search.given import natural_values
from l2ejax.search.guards.levels import recentred, retried
from l2ejax.search.guards.limits import FAR
from l2ejax.search.problem import Answer
from l2ejax.search.trimming.concentration import TrimmedRows
from l2ejax.sources.source import Source

_SLOW = "as a least quantile converges more slowly than √n, and has no Wald errors: use `bootstrap`"


def reweighted(task: TrimmedRows, first: np.ndarray, source: Source) -> Reweighted | None:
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

    where, final = (task.problem, source, task.samples), tried(first)
    # The optimum may have trimmed a whole level, and left it far from all of its rows.
    if not final.solved[0] and (theta := recentred(*where, final.theta[0])) is not None:
        final = tried(theta)
    return retried(*where, final, again) if final.solved[0] else None


def reported(
    task: TrimmedRows, optimum: Answer, final: Reweighted | None, source: Source
) -> tuple[Answer, Errors]:
    """The consistent estimate, with the optimum's objective and rivals, and its errors."""
    problem, (first, *others) = task.problem, optimum.minima
    if final is None:
        start = {name: v for name, v in first.params.items() if np.isfinite(v).all()}
        start = {} if optimum.status == "exact_fit" else start
        own = minimised(replace(problem, start=start), Cohort.of(problem, source), DPD())
        params, errors = own.minima[0].params, divergence_errors(own, source)
        note = f"The estimate minimises a {own.criterion.describe()}, as reweighting has no "
        note += "regular solution here. `raw` is the bare optimum."
    else:
        # The equation's numerical expectations can halt a parameter far out but short of its limit.
        still = optimum.drift * (optimum.drift * final.theta > FAR)
        final = final._replace(drift=np.where(still != 0, still, final.drift))
        status = "boundary" if final.drift.any() else "converged"
        own = replace(optimum, theta=final.theta[0], drift=final.drift[0], status=status, notes=())
        flat = natural_values(problem, optimum.origin, (final.theta + 1e3 * final.drift)[0])
        params, errors = problem.space.unflatten(flat), reweighting.errors(task, final, source)
        errors = taken(errors, 0)
        note = "The estimate is consistent and reweighted; `raw` is the bare optimum."
    whole = task.samples.count[0] == source.count
    passes = "" if whole else f"The fit made {source.passes} passes over the rows."
    minima = (first._replace(params=params), *others)
    solution = replace(own, criterion=optimum.criterion, minima=minima, starts=optimum.starts)
    errors = Errors.unavailable(problem.space, _SLOW) if task.ranks.last else errors
    return solution.noted(*optimum.notes, note, passes), errors
