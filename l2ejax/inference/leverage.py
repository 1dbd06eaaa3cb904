"""The model's own variance, for the directions of θ that few rows decide.

Such rows pull the fit onto themselves, so their residuals say little about their variance. With Jᵢ
a row's expected Hessian, J their sum and hᵢ = tr(J⁻¹Jᵢ) its leverage, the eigenvalues of J⁻¹ΣhᵢJᵢ
are the mean leverages along its eigenvectors: 1/m for a level of m rows. The larger one is, the
more of the variance in that direction is the model's, times a dispersion that all rows estimate.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from l2ejax.data import rare
from l2ejax.data.rows import PREDICTORS, Rows, without_ends
from l2ejax.data.source import Source
from l2ejax.inference.expected import Expected, Point, expected, located
from l2ejax.models.space import Space
from l2ejax.search.samples import is_telling, taken, weighted_quantile

SMALL_SAMPLE = 1024
"""Up to so many rows have a jackknife, which needs the model later than the sandwich does."""
_JACKKNIFE_START, _SANDWICH_START, _HALF = 1 / 7, 1 / 12, 1 / 5
"""The mean leverages at which the model's share leaves 0, and is a half. At 1 it is the whole."""
_MOST_EMPIRICAL = 9.0
"""Times the model's variance. Few rows can leave a robust Hessian nearly singular by chance."""
_ALONE = 1 / 2
"""Past this mean leverage one row has the say, and its cluster shows none of its variance."""
_COUNTS = 1 / 25, 1 / 10
"""The same ends for counts that vary as the model says, since each is many observations."""
_OVERDISPERSED = 0.005, 0.05
"""Over these p-values of Pearson's statistic, trust in a variance that the mean fixes is won."""
_SAMPLE = 4096
_GROSS = 12.0
"""A squared residual of so many dispersions is an outlier's, if the fit does not believe it."""
_LARGEST_MEDIAN = 1.32
"""The median square of standard normal residuals, of which a third are replaced by outliers."""
_COLLAPSED = 2.0
"""Past this dispersion a fitted scale is too small to say which rows are outliers."""
_TRIMMINGS = 5


class Blend(NamedTuple):
    """An empirical covariance V of θ becomes KVKᵀ + AAᵀ. Each field has a leading member axis."""

    members: np.ndarray
    """Those that change."""
    limit: np.ndarray
    """L: V is first cut down until no eigenvalue of LᵀVL passes 1."""
    keep: np.ndarray
    add: np.ndarray
    alone: np.ndarray
    """Like `add`, for the directions that a single row decides."""
    estimated: np.ndarray
    """The largest share, in any direction, of variance that is estimated and not known."""

    def applied(self, middle: np.ndarray, to_theta: np.ndarray) -> np.ndarray:
        """The new covariance, given and returned in the coordinates that `to_theta` maps from."""
        limit = to_theta.mT @ self.limit
        values, vectors = np.linalg.eigh(np.nan_to_num(limit.mT @ middle @ limit))
        values = np.maximum(values, 1)[:, None]
        excess = middle @ limit @ vectors * np.sqrt(values - 1) / values
        keep, add = (np.linalg.solve(to_theta, each) for each in (self.keep @ to_theta, self.add))
        return keep @ (middle - excess @ excess.mT) @ keep.mT + add @ add.mT


def representatives(source: Source) -> Rows:
    """Rows whose weighted sums stand for the source's. Finding them takes no pass.

    A sample holds the whole of a rare category, so those rows stand for themselves alone.
    """
    rows = source.sample(max(_SAMPLE, 2 * rare.LEAST_DEPTH * (1 + (source.layout.columns or 0))), 0)
    if len(rows.weight) == source.count:
        return rows
    leverage = (_basis(rows, np.ones(len(rows.weight))) ** 2).sum(-1)
    common = leverage * rare.depth(rows) < 4 / 3
    scale = (source.total - rows.weight @ ~common) / (rows.weight @ common)
    return rows._replace(weight=rows.weight * np.where(common, scale, 1))


def blend(point: Point, rows: Rows) -> Blend | None:
    """What the model adds to the errors of centred rows, or None where all directions have many."""
    space, index = point.objective.space, located(point.objective.space)
    if space.layout.censored:  # as in any survival study, it is the events that decide
        telling = rows.weight * is_telling(space, rows)
        weight = np.where(telling.sum(1, keepdims=True) > space.size, telling, rows.weight)
        exact = point._replace(objective=replace(point.objective, space=space.uncensored))
        return blend(exact, Rows(rows.y, without_ends(rows.known), weight))
    start = np.where(rows.weight.sum(1) <= SMALL_SAMPLE, _JACKKNIFE_START, _SANDWICH_START)
    known = ~(space.unitless & ~point.held).any(1) | (space.size == 1)
    counts = known & space.model.discrete & (rows.y.reshape(len(known), -1).max(1) > 1)
    members = np.flatnonzero(_thin(space, rows, np.where(counts, _COUNTS[0], start)))
    if not len(members):
        return None
    point = point.take(members)
    rows, start, known, counts = taken((rows, start[:, None], known, counts), members)
    free = ~point.held[:, index]
    each = expected(point, rows)
    used = rows.weight * each.belief
    curvature = -_summed(used, each.gradients, each.scores)
    whiten, root = _roots((curvature + curvature.mT) / 2, free)
    each = Expected(each.belief, each.score @ whiten, *(_times(a, whiten) for a in each[2:]))

    scores, gradients = each.scores, each.gradients
    reach, information, noise = (
        np.einsum("mnra,mnra->mn", a, b) / space.dimension
        for a, b in ((-gradients, scores), (scores, scores), (gradients, gradients))
    )
    leverage = np.clip(np.minimum(rows.weight, 1) * each.belief * reach, 0, 1)
    mean, axes = np.linalg.eigh(-_summed(used * leverage, gradients, scores))
    # A row that is fitted exactly is fitted alike by every criterion, so none loses efficiency.
    efficiency = np.minimum(reach**2 / (information * noise + 1e-300), 1)
    variance = _summed(used * (1 - leverage * (1 - efficiency)), gradients, gradients)
    squares = (each.score**2).sum(-1) / (space.dimension * information + 1e-300)
    residual = np.maximum(1 + reach * (1 - 2 * each.belief), 0)
    dispersion, dof = _dispersion(squares, residual, rows.weight, each.belief, known)
    trust = known * np.interp(chdtrc(dof, dof * dispersion), _OVERDISPERSED, (0, 1))
    dispersion += trust * (1 - dispersion)

    share = (_ramp(mean, start, _HALF) + _ramp(mean, _HALF, 1)) / 2
    share = np.maximum(share, (counts * trust)[:, None] * _ramp(mean, *_COUNTS))
    precision, spread = _roots(variance * dispersion[:, None, None], np.ones(free.shape, bool))

    def in_theta(left: np.ndarray, factors: np.ndarray, right: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(members), space.size, space.size))
        whole[:, index[:, None], index] = left @ (axes * factors[:, None]) @ axes.mT @ right
        return whole

    found = Blend(
        members,
        in_theta(root.mT, np.sqrt(np.minimum(2 * share, 1) / _MOST_EMPIRICAL), precision),
        np.eye(space.size) - in_theta(whiten, 1 - np.sqrt(1 - share), root),
        in_theta(whiten, np.sqrt(share), spread.mT),
        in_theta(whiten, np.sqrt(_ramp(mean, _ALONE, 1)), spread.mT),
        1 - trust * np.sort(share)[np.arange(len(members)), -free.sum(1)].round(9),
    )
    changed = share.any(1)
    return taken(found, changed) if changed.any() else None


def _thin(space: Space, rows: Rows, start: np.ndarray) -> np.ndarray:
    """Per member, whether the design's own leverages pass `start`. This compiles nothing."""
    count, weight = len(located(space)), rows.weight
    thin = count > start * space.dimension * weight.sum(1)
    if not count or PREDICTORS not in rows.known:
        return thin
    # A count is about as informative as it is large.
    sizes = [np.abs(rows.y) + 0.5] if space.model.discrete and not space.layout.event else []
    for size in (1, *sizes):
        basis = _basis(rows, weight * size)
        leverage = (basis**2).sum(-1) / np.maximum(weight, 1)
        at = np.flatnonzero(leverage.max(1) > start)
        mean = np.linalg.eigvalsh((basis[at] * leverage[at, :, None]).mT @ basis[at])
        thin[at] |= mean[:, -1] > start[at]
    return thin


def _basis(rows: Rows, weight: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span √weight·[1, X]."""
    x = rows.known.get(PREDICTORS, np.zeros((*weight.shape, 0)))
    design = np.concatenate([np.ones((*weight.shape, 1)), x / 2 - x[..., :1, :] / 2], -1)
    design *= np.sqrt(weight / weight.max(-1, keepdims=True))[..., None]
    design /= np.abs(design).max(-2, keepdims=True) + 1e-300
    values, vectors = np.linalg.eigh(design.mT @ design)
    values = np.where(values > 1e-14 * values[..., -1:], values, np.inf)
    return design @ (vectors / np.sqrt(values)[..., None, :])


def _dispersion(
    squares: np.ndarray,
    variance: np.ndarray,
    weight: np.ndarray,
    belief: np.ndarray,
    known: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Pearson's statistic over its degrees of freedom, at least 1 and free of outliers; and those.

    Where the variance is `known` from the mean, the fit gives up rows that are only overdispersed,
    so they are taken back.
    """
    freedom = weight * np.minimum(variance, 1) * (variance > 1e-6)
    ratio = squares / np.maximum(variance, 1e-6)
    dispersion = weighted_quantile(ratio, freedom, freedom.sum(1) / 2) / _LARGEST_MEDIAN
    for _ in range(_TRIMMINGS):
        reach = _GROSS * np.maximum(dispersion, 1) * (known | (dispersion > _COLLAPSED))
        kept = freedom * np.maximum(ratio < reach[:, None], belief)
        dof = np.maximum(kept.sum(1), 1)
        dispersion = np.where(kept > 0, kept * ratio, 0).sum(1) / dof
    return np.maximum(dispersion, 1), dof


def _roots(matrix: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """W with WᵀMW = I on the free coordinates, and its inverse. Both are 0 where M is singular."""
    diagonal = np.diagonal(matrix, axis1=1, axis2=2)
    scale = (np.where(free & (diagonal > 0), diagonal, np.inf) ** -0.5)[..., None]
    values, vectors = np.linalg.eigh(matrix * scale * scale.mT)
    whiten = scale * vectors / np.sqrt(np.where(values > 1e-13, values, np.inf))[:, None]
    return whiten, whiten.mT @ matrix * free[:, None]


def _times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (rows.reshape(len(rows), -1, rows.shape[-1]) @ matrix).reshape(rows.shape)


def _summed(weight: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Σ wᵢ·LᵢᵀRᵢ over each member's rows."""
    shape = len(weight), -1, left.shape[-1]
    return (left * weight[..., None, None]).reshape(shape).mT @ right.reshape(shape)


def _ramp(value: np.ndarray, low: Any, high: Any) -> np.ndarray:
    return np.clip((value - low) / (high - low), 0, 1)
