"""From trimmed optima to the estimates that their fits report."""

from dataclasses import replace
from typing import Any

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.inference import reweighting
from l2ejax.inference.reweighting import Reweighted
from l2ejax.models.layers import is_normalisable
from l2ejax.search.concentration import TrimmedRows
from l2ejax.search.divergence import answer_of
from l2ejax.search.given import natural_values
from l2ejax.search.guards.levels import recentred, retried
from l2ejax.search.guards.limits import FAR
from l2ejax.search.members import Members
from l2ejax.search.problem import Answer
from l2ejax.sources.source import Source


def reweighted(members: Members, task: TrimmedRows, first: np.ndarray, drift: np.ndarray) -> Any:
    """A `Reweighted`, from optima with this `drift`.

    Alone, it is None where the equation has no regular solution, as when the support moves.
    """
    if not is_normalisable(task.problem.space.model):
        return None
    whole = bool((task.samples.count == members.count).all())

    def tried(theta: np.ndarray) -> Reweighted:
        final = reweighting.reweighted(task, theta, rough=not whole)
        on_sample = not whole and final.solved[0]
        return reweighting.on_all_rows(task, final, members.source) if on_sample else final

    def again(final: Reweighted, theta: np.ndarray) -> Reweighted | None:
        moved = final._replace(theta=theta[None])
        moved = (
            tried(moved.theta) if whole else reweighting.on_all_rows(task, moved, members.source)
        )
        return moved if moved.solved[0] else None

    final = tried(first)
    if members.alone:
        # The optimum may have trimmed a whole level, and left it far from all of its rows.
        where = task.problem, members.source, task.samples
        if not final.solved[0] and (theta := recentred(*where, final.theta[0])) is not None:
            final = tried(theta[None])
        if not final.solved[0]:
            return None
        final = retried(*where, final, again)
    # The equation's numerical expectations can halt a parameter far out but short of its limit.
    still = drift * (drift * final.theta > FAR)
    return final._replace(drift=np.where(still != 0, still, final.drift))


def reported(
    task: TrimmedRows, optimum: Answer, final: Any, substitute: Any, source: Source
) -> Answer:
    """The consistent estimate, with the optimum's objective and rivals."""
    problem, (first, *others) = task.problem, optimum.minima
    if final is None:
        own = answer_of(substitute, DPD())
        params = own.minima[0].params
        note = f"The estimate minimises a {own.criterion.describe()}, as reweighting has no "
        note += "regular solution here. `raw` is the bare optimum."
    else:
        status = "boundary" if final.drift.any() else "converged"
        own = replace(optimum, theta=final.theta[0], drift=final.drift[0], status=status, notes=())
        flat = natural_values(problem, optimum.origin, (final.theta + 1e3 * final.drift)[0])
        params = problem.space.unflatten(flat)
        note = "The estimate is consistent and reweighted; `raw` is the bare optimum."
    whole = task.samples.count[0] == source.count
    passes = "" if whole else f"The fit made {source.passes} passes over the rows."
    minima = (first._replace(params=params), *others)
    answer = replace(own, criterion=optimum.criterion, minima=minima, starts=optimum.starts)
    return answer.noted(*optimum.notes, note, passes)
