"""Small counts at extreme predictors, which a trimmed likelihood prefers to the other rows.

A count is most likely where its rate is low, so the optimum may bend to pass through such rows.
The reweighted estimate then starts from the optimum of the others, and takes back those that fit.
"""

from dataclasses import replace

import numpy as np

from l2ejax.execution.arrays import picked
from l2ejax.search import remote
from l2ejax.search.concentration import TrimmedRows
from l2ejax.search.default.views import predicts
from l2ejax.search.trimming.exploration import explore
from l2ejax.search.trimming.stages import kept_of


def is_captured(task: TrimmedRows, theta: np.ndarray) -> np.ndarray:
    """Per member, whether its optimum θ keeps counts that lie beyond a gap in X."""
    if not _are_counts(task):
        return np.zeros(len(theta), bool)
    return _keeps_any(task, theta, ~_inner(task))


def uncaptured(task: TrimmedRows, theta: np.ndarray) -> np.ndarray:
    """One member's optimum θ; or if that `is_captured`, the optimum of the inner rows."""
    if not _are_counts(task) or not _keeps_any(task, theta[None], ~(inner := _inner(task)))[0]:
        return theta
    samples = task.samples
    rows = samples.rows._replace(weight=samples.rows.weight * inner)
    rows, ordinary = picked((rows, samples.ordinary), np.argsort(~inner, stable=True))
    keep = kept_of(rows, task.keep / samples.rows.weight.sum(1), task.problem.fullness)
    fewer = replace(task, samples=samples._replace(rows=rows, ordinary=ordinary), keep=keep)
    return explore(fewer, whole=False).candidates.theta[0, 0]


def _are_counts(task: TrimmedRows) -> bool:
    space = task.problem.space
    return space.model.discrete and space.layout.columns is not None and predicts(space)


def _keeps_any(task: TrimmedRows, theta: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return ((task.at(theta[:, None]).weight[:, 0] > 0) & rows).any(1)


def _inner(task: TrimmedRows) -> np.ndarray:
    rows = task.samples.rows
    return remote.inside(rows, remote.fences_of_x(rows, task.problem.bases, 1 / 2))
