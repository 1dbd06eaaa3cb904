"""Exact fits: more than half of the rows on one plane, or at one value."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaincinv

from l2ejax.criteria.objective import on_block
from l2ejax.execution.arrays import Arr, repeated
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Origin, Space
from l2ejax.search.concentration import TrimmedRows, best
from l2ejax.search.guards.collapse import can_fit_exactly, rounding
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import Samples
from l2ejax.search.starts.drawing import beginnings, default_subsets, subset_fits, subsets
from l2ejax.search.weighted import finite_log_densities, weighted_fits
from l2ejax.sources.sampling import RESERVOIR
from l2ejax.sources.source import Source

_EXACT = 1e-9
"""A residual this small, beside a typical y, is 0."""
_WITHIN = 0.9999
"""Rows on a hyperplane but outside this region within it are left out of the estimate."""
_FEWEST_STEPS, _ONE_STEP, _ON_GRID = 3, 1 / 3, 0.9
"""Rounding leaves so many rows a step away, which are this share of those that miss the plane. And
that share of all rows are on its grid, which allows for a few imputed or mistyped values."""


class ExactFit(NamedTuple):
    theta: np.ndarray
    """Its coordinate for a scalar y's scale means nothing."""
    slack: Any
    """A residual under this, beyond the rounding of y, is 0. For a vector y, it is a matrix whose
    columns are normal to the hyperplane, and take a residual within it to less than 1."""
    rows: float
    """The weight of the rows that fit."""


def exact_fit(problem: Problem, source: Source, samples: Samples) -> ExactFit | None:
    """The fit through at least (n + d)/2 rows, if there is one and it is not mere rounding."""
    if not can_fit_exactly(problem.space):
        return None
    number = 32 + default_subsets(problem, samples)
    draws = subsets(problem, samples, number, beginnings(problem, samples))
    task = TrimmedRows.cores(problem, samples)
    fits = best(task, repeated(task.stepped, subset_fits(problem, samples, draws), 4), 1)
    needed = min((source.total + problem.fullness) / 2, source.total)
    exact = through(problem, source, samples, fits.theta[0, 0], fits.weight[0, 0] > 0, needed)
    return None if exact is None or is_rounding(problem, samples, exact) else exact


def through(
    problem: Problem,
    source: Source,
    samples: Samples,
    theta: np.ndarray,
    kept: np.ndarray,
    needed: float,
) -> ExactFit | None:
    """θ, which was fitted to the sample's `kept` rows, if it passes through the `needed` weight."""
    space, sample = problem.space, samples.take(0)
    slack: Any = _EXACT * float(np.median(np.abs(sample.rows.y[kept])))
    slack += float(rounding(space, samples.rows.y, samples.origin.y).min())
    if space.layout.event:
        weight = (samples.rows.weight * kept)[:, None]
        theta = weighted_fits(problem, samples, weight, theta[None, None], first=False)[0][0, 0]
        residual = _residuals(space, sample.rows, theta, problem.fixed)
        slack = _normals(residual[kept], sample.rows.y[kept], sample.origin.y)
        if not slack.size:
            return None
    rows = float(source.sum(_exact_weight, space, theta, problem.fixed, sample.origin, slack))
    if rows < needed:
        return None
    exact = ExactFit(theta, slack, rows)
    return _within_plane(problem, source, samples, exact) if space.layout.event else exact


def _normals(residual: np.ndarray, y: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The directions in which these residuals are 0, each over the error that it allows."""
    largest = np.abs(y).max(0)
    unit = _EXACT * largest + 64 * np.finfo(float).eps * (largest + np.abs(origin)) + 1e-140
    axes = np.linalg.svd(residual / unit, full_matrices=False)[2].T / unit[:, None]
    return axes[:, np.abs(residual @ axes).max(0) <= 1]


def _within_plane(problem: Problem, source: Source, samples: Samples, exact: ExactFit) -> ExactFit:
    """Refit to the rows on the hyperplane, of which the search kept only the central ones."""
    space, origin = problem.space, samples.take(0).origin
    rows = source.miniature(RESERVOIR, problem.seed)
    on = fits_exactly(space, rows, exact.theta, problem.fixed, origin, exact.slack)
    samples, weight = samples._replace(rows=origin.centred(rows).take(None)), rows.weight * on
    half = max(space.dimension - exact.slack.shape[1], 1) / 2
    reach = gammaincinv(half, _WITHIN) / gammaincinv(half, 0.5)
    theta = exact.theta[None, None]
    log_f = finite_log_densities(problem, samples, theta)
    for _ in range(3):
        fall = log_f[0, 0, on].max() - log_f
        cut = reach * weighted_quantile(fall, weight, weight.sum() / 2) + 1
        theta, log_f = weighted_fits(problem, samples, weight * (fall <= cut), theta, first=False)
    return exact._replace(theta=theta[0, 0])


def flattened(matrix: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """A covariance, less the trace of variance across its hyperplane that kept it invertible."""
    scale = np.sqrt(np.diag(matrix))[:, None]
    across = np.linalg.qr(normals * scale)[0]
    along = scale * (np.eye(len(matrix)) - across @ across.T) / scale.T
    flat = along @ matrix @ along.T
    return (flat + flat.T) / 2 * (len(matrix) > normals.shape[1])


def invertible(matrix: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """A singular covariance, with enough variance across its hyperplane to cover rounding error."""
    return matrix + np.diag(1e-13 * np.diag(matrix) + (1e-13 * centre) ** 2 + 1e-280)


def is_rounding(problem: Problem, samples: Samples, exact: ExactFit) -> bool:
    """Whether y takes a few evenly spaced values, and many rows miss the fit by just one step.

    The rows that fit are then the mode of a rounded distribution, and the others are no outliers.
    A vector y is judged column by column.
    """
    sample, count = samples.take(0), int(samples.count[0])
    residual = _residuals(problem.space, sample.rows, exact.theta, problem.fixed)
    columns = (each[:count].reshape(count, -1).T for each in (sample.rows.y, residual))
    weight = sample.rows.weight[:count]
    return any(rounding_step(y, own, weight) for y, own in zip(*columns, strict=True))


def rounding_step(y: np.ndarray, residual: np.ndarray, weight: np.ndarray) -> float:
    """That of y's grid, if most residuals are 0 only because of it; or else 0."""
    values, total = np.unique(y), weight.sum()
    if not 2 <= len(values) <= total / 2:
        return 0.0
    off = np.abs(residual) > 1e-3 * np.diff(values).min()
    if not 0 < weight[off].sum() <= total / 2:
        return 0.0
    step = weighted_quantile(np.abs(residual), weight * off, _ONE_STEP * weight[off].sum())
    steps = (y - y[~off][0]) / step
    on_grid = np.abs(steps - np.round(steps)) < 1e-3
    one_away = weight @ (np.abs(np.abs(residual) / step - 1) < 1e-3)
    # Any two values are evenly spaced. It takes three in a row to show a grid, or whole numbers.
    used = np.unique(np.round(steps[on_grid]))
    shown = (used[2:] - used[:-2] == 2).any() or abs(step - 1) < 1e-6
    many = one_away >= max(_FEWEST_STEPS, _ONE_STEP * weight[off].sum())
    return float(step) if shown and many and weight @ on_grid >= _ON_GRID * total else 0.0


def fits_exactly(
    space: Space, block: Rows, theta: Arr, fixed: Params, origin: Origin, slack: Any
) -> Arr:
    """Per row, whether y is at the model's centre, or a vector y on the hyperplane through it."""
    residual = _residuals(space, origin.centred(block), theta, fixed)
    error = 64 * np.finfo(float).eps * (abs(block.y) + abs(origin.y))
    if space.layout.event:
        return (abs(residual @ slack) <= 1 + error @ abs(slack)).all(1)
    return abs(residual) <= slack + error


def contradicts(problem: Problem, samples: Samples, exact: ExactFit, theta: np.ndarray) -> bool:
    """Whether the minimum at θ misses the exact rows, which a fit to rounded data does not."""
    if problem.space.layout.event:
        return True
    rows, nowhere = samples.rows.take(0), Origin(0.0, 0.0)
    on = fits_exactly(problem.space, rows, exact.theta, problem.fixed, nowhere, exact.slack)
    at, y = on_block(problem.space, rows, theta, problem.fixed, nowhere)
    drop, weight = at.log_density(at.centre() + 0 * y) - at.log_density(y), rows.weight * on
    mean_drop = weight @ np.where(weight > 0, drop, 0) / weight.sum()
    return mean_drop > 0.125  # half a standard deviation


def _residuals(space: Space, rows: Rows, theta: Arr, fixed: Params) -> Arr:
    at, y = on_block(space, rows, theta, fixed, Origin(0.0, 0.0))
    return y - at.centre()


def _exact_weight(space: Space, block: Rows, *arguments: Any) -> Arr:
    return (block.weight * fits_exactly(space, block, *arguments)).sum()
