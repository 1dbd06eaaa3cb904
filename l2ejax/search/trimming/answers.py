"""What the best candidates amount to: a minimum, an exact fit, or an error that says why not."""

import numpy as np

from l2ejax.criteria.objective import Objective, Setting
from l2ejax.criteria.trimmed import Trimming
from l2ejax.errors import FitError
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models.layers import mixture_of
from l2ejax.search.concentration import TrimmedCandidates, TrimmedRows
from l2ejax.search.given import natural_values
from l2ejax.search.guards.collapse import can_fit_exactly
from l2ejax.search.guards.exact import ExactFit, through
from l2ejax.search.problem import Answer, Minimum
from l2ejax.search.trimming.concentration import SAME_BASIN
from l2ejax.search.trimming.keep import USE_DPD
from l2ejax.solvers.status import Status
from l2ejax.sources.source import Source

_TIGHT = 8.0
"""A loss this many nats under the log of the spread of y may be an exact fit."""
_PERFECT = 1e-3
"""Counts with a smaller objective are predicted with certainty."""


def sound(candidates: TrimmedCandidates) -> np.ndarray:
    """Which candidates are distinct, checked minima."""
    return (
        (candidates.status == Status.CONVERGED)
        & np.isfinite(candidates.value)
        & (candidates.hits > 0)
    )


def suspect(task: TrimmedRows, candidates: TrimmedCandidates) -> np.ndarray:
    """Per member, whether the best candidate fits its rows so well that it may be degenerate."""
    space, rows = task.problem.space, task.samples.rows
    if space.model.discrete:
        return candidates.value[:, 0] < _PERFECT
    y = np.where(
        candidates.weight[:, 0, :, None] > 0, rows.y.reshape(*rows.weight.shape, -1), np.nan
    )
    with np.errstate(divide="ignore", over="ignore"):
        spread = np.log(np.nanmax(y, 1) - np.nanmin(y, 1)).sum(-1)
    least = candidates.loss[:, 0].min(1)
    return np.isfinite(least) & ((least < spread - _TIGHT) | np.isneginf(spread))


def exact(
    task: TrimmedRows, candidates: TrimmedCandidates, source: Source, keep: int
) -> ExactFit | None:
    """The exact fit, if the best one passes through all of its rows and has a scale to make 0."""
    if not (can_fit_exactly(task.problem.space) and suspect(task, candidates)[0]):
        return None
    kept = candidates.weight[0, 0] > 0
    return through(task.problem, source, task.samples, candidates.theta[0, 0], kept, keep)


def degenerate(task: TrimmedRows, candidates: TrimmedCandidates, keep: int) -> FitError | None:
    """The error for kept rows that a density can close in on without limit."""
    space, rows = task.problem.space, task.samples.rows.take((0, candidates.weight[0, 0] > 0))
    if space.model.discrete:
        return _separated(keep)
    if space.model.spread in space.fixed:
        return None
    y = rows.y.reshape(len(rows.y), -1)
    if (y == y[0]).all():
        value = y[0] + np.ravel(task.samples.origin.y)
        return FitError(
            f"The {keep} kept rows of `y` all equal {value.squeeze()}, so the density collapses "
            "on them. Keep more rows; or, if the values are rounded, use a discrete family."
        )
    if not space.layout.event:
        return None
    x = rows.known.get(PREDICTORS, y[:, :0])
    if _rank(np.column_stack([x, y])) == _rank(x) + y.shape[1]:
        return None
    return FitError(
        f"The {keep} kept rows of `y` lie on a hyperplane, so their covariance is singular: an "
        "exact fit. Keep more rows, or drop a column that is constant, or determined by the "
        "others, in most of the rows."
    )


def _rank(columns: np.ndarray) -> int:
    columns = columns - np.median(columns, 0)
    columns = columns / np.maximum(np.abs(columns).max(0), 1e-300)
    return int(np.linalg.matrix_rank(np.column_stack([np.ones(len(columns)), columns]), rtol=1e-9))


def _separated(keep: int) -> FitError:
    return FitError(
        f"The coefficients run to infinity: among the {keep} rows that trimming keeps, the "
        "predictors separate the outcomes, wholly or within some category. Trimming does that to "
        f"most binary data, and to counts with many zeros. Keep more rows, or {USE_DPD}"
    )


def failure(task: TrimmedRows, candidates: TrimmedCandidates, keep: int) -> FitError | None:
    """Why the search has no answer, if it has none."""
    model = task.problem.space.model
    mixture = mixture_of(model)
    separable = model.discrete and PREDICTORS in task.samples.rows.known and not mixture
    if separable and np.isfinite(candidates.value[0, 0]) and not sound(candidates)[0, 0]:
        return _separated(keep)
    if sound(candidates).any():
        return None
    opening = f"The {type(model).__name__} fit found no valid minimum with keep = {keep}. "
    if mixture:
        return FitError(
            opening + "A component vanishes, or collapses so that the scales differ by more than "
            f"`scale_ratio` = {task.scale_ratio:g}. Fit fewer components, keep more rows, or "
            "raise `scale_ratio`."
        )
    if not np.isfinite(candidates.value).any():
        return FitError(
            opening + "No start gave that many rows a positive density. Check that they are "
            "inside the model's support, keep fewer rows, or give `start`."
        )
    return FitError(
        opening + "The likelihood of the kept rows is flat, or keeps rising, in some direction, so "
        f"they do not determine every parameter. Keep more rows, fix a parameter, or {USE_DPD}"
    )


def solution(
    task: TrimmedRows, candidates: TrimmedCandidates, criterion: Trimming, starts: int, rows: int
) -> Answer:
    """Sound candidates of a single member, as the bare optimum and its rivals."""
    problem, kept = task.problem, candidates.weight[0] > 0
    natural = natural_values(
        problem, task.samples.origin, candidates.theta + 1e3 * candidates.drift
    )[0]
    # Nearby minima differ in a few rows. Only one that keeps quite other rows is a serious rival.
    rival = (kept & kept[0]).sum(1) < SAME_BASIN * kept[0].sum()
    rival &= candidates.value[0] < candidates.value[0, 0] + 1 / np.sqrt(rows)
    minima = tuple(
        Minimum(problem.space.unflatten(flat), float(value), int(hits), rows, bool(serious))
        for flat, value, hits, serious in zip(
            natural, candidates.value[0], candidates.hits[0], [True, *rival[1:]], strict=True
        )
    )
    return Answer(
        criterion,
        Objective.likelihood(problem.space),
        Setting(problem.fixed, np.float64(0), np.float64(0)),
        candidates.theta[0, 0],
        task.samples.take(0).origin,
        minima,
        starts,
        "boundary" if candidates.drift[0, 0].any() else "converged",
        candidates.drift[0, 0],
        problem.smooth,
    )
