"""The model's own variance, for the directions of θ that few rows decide.

Such rows pull the fit onto themselves, so their residuals say little about their variance. With Jᵢ
a row's expected Hessian, J their sum and hᵢ = tr(J⁻¹Jᵢ) its leverage, the eigenvalues of J⁻¹ΣhᵢJᵢ
are the mean leverages along its eigenvectors: 1/m for a level of m rows. The larger one is, the
more of the variance in that direction is the model's, times a dispersion that all rows estimate.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from l2ejax.criteria.objective import Objective
from l2ejax.execution.arrays import either, picked, some
from l2ejax.inference.expected import Expected, expected, located
from l2ejax.inputs.rows import PREDICTORS, Rows, without_ends
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.search.members import SUBSAMPLE, Members, Point
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import is_telling
from l2ejax.sources import rare
from l2ejax.sources.source import Source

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
_GROSS = 12.0
"""A squared residual of so many dispersions is an outlier's, if the fit does not believe it."""
_LARGEST_MEDIAN = 1.32
"""The median square of standard normal residuals, of which a third are replaced by outliers."""
_COLLAPSED = 2.0
"""Past this dispersion a fitted scale is too small to say which rows are outliers."""
_TRIMMINGS = 5


class Blend(NamedTuple):
    """Each field has a leading member axis."""

    changed: Any
    middle: Any
    """The new covariance, in the coordinates of the empirical one."""
    alone: Any
    """A root of the model's covariance of θ, in the directions that a single row decides."""
    estimated: Any
    """The largest share, in any direction, of variance that is estimated and not known."""

    @classmethod
    def none(cls, middle: Any) -> "Blend":
        count = len(middle)
        return cls(np.zeros(count, bool), middle, np.zeros(middle.shape), np.ones(count))


def representatives(members: Members) -> Rows:
    """Centred rows whose weighted sums stand for those of all of each member's."""
    if members.subsample_is_whole:
        return members.subsample.rows
    return members.samples.take(0).origin.centred(representatives_of(members.source)).take(None)


def representatives_of(source: Source) -> Rows:
    """Rows whose weighted sums stand for the source's. Finding them takes no pass.

    A sample holds the whole of a rare category, so those rows stand for themselves alone.
    """
    rows = source.sample(
        max(SUBSAMPLE, 2 * rare.LEAST_DEPTH * (1 + (source.layout.columns or 0))), 0
    )
    if len(rows.weight) == source.count:
        return rows
    leverage = (_basis(rows, np.ones(len(rows.weight))) ** 2).sum(-1)
    common = leverage * rare.depth(rows) < 4 / 3
    scale = (source.total - rows.weight @ ~common) / (rows.weight @ common)
    return rows._replace(weight=rows.weight * np.where(common, scale, 1))


def blend(point: Point, rows: Rows, pulling: Any, middle: Any, to_theta: Any, exact: bool) -> Blend:
    """The errors of centred rows, from their empirical covariance and its map to θ.

    Args:
        exact: Whether that covariance is from true refits, and so is believed where it is large.
    """
    space = point.objective.space
    if not len(located(space)):
        return Blend.none(middle)
    if space.layout.censored:  # it is the events that decide
        telling = rows.weight * is_telling(space, rows)
        weight = np.where(telling.sum(1, keepdims=True) > space.size, telling, rows.weight)
        plain = point._replace(objective=replace(point.objective, space=space.uncensored))
        events = Rows(rows.y, without_ends(rows.known), weight)
        return blend(plain, events, pulling, middle, to_theta, exact)
    start = np.where(rows.weight.sum(1) <= SMALL_SAMPLE, _JACKKNIFE_START, _SANDWICH_START)
    known = ~(space.unitless & ~point.held).any(1) | (space.size == 1)
    counts = known & space.model.discrete & (rows.y.reshape(len(known), -1).max(1) > 1)
    used = rows._replace(weight=rows.weight * pulling)
    thin = _thin(space, used, np.where(counts, _COUNTS[0], start))
    inputs = point[2:], rows, middle, to_theta, start[:, None], known, counts
    return some(thin, partial(_blended, *point[:2], exact), inputs, Blend.none(middle))


def _blended(objective: Objective, fixed: Params, exact: bool, inputs: tuple[Any, ...]) -> Blend:
    """The empirical V is cut down to a limit, and then becomes KVKᵀ + AAᵀ."""
    own, rows, middle, to_theta, start, known, counts = inputs
    point, space = Point(objective, fixed, *own), objective.space
    index = located(space)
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
    trust = known * _ramp(special.gammaincc(dof / 2, dof * dispersion / 2), *_OVERDISPERSED)
    dispersion += trust * (1 - dispersion)

    share = (_ramp(mean, start, _HALF) + _ramp(mean, _HALF, 1)) / 2
    share = np.maximum(share, (counts * trust)[:, None] * _ramp(mean, *_COUNTS))
    precision, spread = _roots(variance * dispersion[:, None, None], np.ones(free.shape, bool))

    place = np.full(space.size, -1)
    place[index] = np.arange(len(index))

    def in_theta(left: Any, factors: Any, right: Any) -> Any:
        block = left @ (axes * factors[:, None]) @ axes.mT @ right
        return np.pad(block, ((0, 0), (0, 1), (0, 1)))[:, place[:, None], place]

    limit = in_theta(root.mT, np.sqrt(np.minimum(2 * share, 1) / _MOST_EMPIRICAL), precision)
    limit = to_theta.mT @ limit  # no eigenvalue of LᵀVL may pass 1
    values, vectors = np.linalg.eigh(np.nan_to_num(limit.mT @ middle @ limit))
    values = np.maximum(values, 1)[:, None]
    excess = middle @ limit @ vectors * np.sqrt(values - 1) / values
    keep = np.eye(space.size) - in_theta(whiten, 1 - np.sqrt(1 - share), root)
    add = in_theta(whiten, np.sqrt(share), spread.mT)
    keep, add = np.split(np.linalg.solve(to_theta, np.concatenate([keep @ to_theta, add], 2)), 2, 2)
    limited = middle - excess @ excess.mT
    mixed = keep @ limited @ keep.mT + add @ add.mT
    found = Blend(
        share.any(1),
        mixed + (1 - trust)[:, None, None] * _beyond(limited, mixed) if exact else mixed,
        in_theta(whiten, np.sqrt(_ramp(mean, _ALONE, 1)), spread.mT),
        1 - trust * picked(np.sort(share), -free.sum(1)).round(9),
    )
    return either(found.changed, found, Blend.none(middle))


def _beyond(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """What the first covariance has more than the second, in the directions where it has more."""
    whiten, root = _roots(np.nan_to_num(second), np.ones(second.shape[:2], bool))
    values, vectors = np.linalg.eigh(np.nan_to_num(whiten.mT @ first @ whiten))
    excess = root.mT @ vectors * np.sqrt(np.maximum(values - 1, 0))[:, None]
    return excess @ excess.mT


def _thin(space: Space, rows: Rows, start: np.ndarray) -> np.ndarray:
    """Per member, whether the design's own leverages pass `start`. This compiles nothing."""
    count, weight = len(located(space)), rows.weight
    thin = count > start * space.dimension * weight.sum(1)
    if PREDICTORS not in rows.known:
        return thin
    # A count is about as informative as it is large.
    sizes = [np.abs(rows.y) + 0.5] if space.model.discrete and not space.layout.event else []
    for size in (1, *sizes):
        basis = _basis(rows, weight * size)
        leverage = (basis**2).sum(-1) / np.maximum(weight, 1)
        if np.any(leverage.max(1) > start):
            thin |= np.linalg.eigvalsh((basis * leverage[..., None]).mT @ basis)[:, -1] > start
    return thin


def _basis(rows: Rows, weight: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span √weight·[1, X]."""
    x = rows.x
    design = np.concatenate([np.ones((*weight.shape, 1)), x / 2 - x[..., :1, :] / 2], -1)
    design *= np.sqrt(weight / (weight.max(-1, keepdims=True) + 1e-300))[..., None]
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
