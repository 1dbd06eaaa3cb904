"""Small counts at extreme predictors, which a trimmed likelihood prefers to the other rows.

A count is most likely where its rate is low, so the optimum may bend to pass through such rows.
The reweighted estimate then starts from the optimum of the others, and takes back those that fit.
"""

from dataclasses import replace

import numpy as np

from l2ejax.criteria.objective import Setting
from l2ejax.execution.fusing import picked
from l2ejax.search.default import gaps
from l2ejax.search.default.views import predicts
from l2ejax.search.trimming.concentration import TrimmedRows
from l2ejax.search.trimming.exploration import explore
from l2ejax.search.trimming.stages import kept_of


def is_captured(task: TrimmedRows, theta: np.ndarray) -> np.ndarray:
    """Per member, whether its optimum θ keeps counts that lie beyond a gap in X."""
    space = task.problem.space
    if not (space.model.discrete and predicts(space)):
        return np.zeros(len(theta), bool)
    return ((task.at(theta[:, None]).weight[:, 0] > 0) & ~_inner(task)).any(1)


def uncaptured(task: TrimmedRows, theta: np.ndarray) -> np.ndarray:
    """One member's optimum θ; or if that `is_captured`, the optimum of the inner rows."""
    if not is_captured(task, theta[None])[0]:
        return theta
    samples, inner = task.samples, _inner(task)
    rows = samples.rows._replace(weight=samples.rows.weight * inner)
    order = np.argsort(~inner, kind="stable")
    rows, ordinary = picked((rows, samples.ordinary), order)
    keep = kept_of(rows, task.keep / samples.rows.weight.sum(1), task.problem.fullness)
    fewer = replace(task, samples=samples._replace(rows=rows, ordinary=ordinary), keep=keep)
    return explore(fewer, whole=False).lanes.theta[0, 0]


def _inner(task: TrimmedRows) -> np.ndarray:
    """The real rows before any gap in X, or all of them where those are no majority."""
    rows = task.samples.rows
    real = rows.weight > 0
    low, high = gaps.fences(rows, real, np.zeros(real.shape), task.problem.bases)
    low[:, 0], high[:, 0] = -np.inf, np.inf
    inner = Setting({}, 0, 0, fences=(low, high)).admits(rows)
    return real & (inner | (2 * np.vecdot(rows.weight, inner) <= rows.weight.sum(1))[:, None])
