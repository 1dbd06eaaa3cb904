"""Starting points: fits to subsets of the rows, and the most promising of them concentrated."""

import math
from typing import NamedTuple

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.search.checks import refuse_unnormalised
from l2ejax.search.given import placed
from l2ejax.search.pilot import pilots
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples, is_telling, picked, weighted_quantile
from l2ejax.search.subsets import large_subsets, random_subsets, with_full_rank
from l2ejax.search.units import standard_pilots
from l2ejax.search.weighted import best_fitted, has_start, weighted_fits

_MOST_SUBSETS = 500
_MOST_WITHOUT_START = 27
_SCREENING_WORK = 2.5e7  # subsets × rows × subset size²
_HOPELESS_WORK = 1e9  # for one subset: so large a one is never clean
_DESCENT_WORK = 2.5e5  # lanes × rows × q²
_MOST_DEAR_LANES = 12  # each costs as much as a hundred others
_ROOMY = 16
"""Rows for each of a subset's. With fewer, the tightest cores are often overfitted ones."""
_SHORTLIST, _CORES, _WIDENED = 16, 2, 4
"""Where screening is sure, the default descends from two large subsets and from these few of a
shortlist. A core leads to a narrow minimum, which the same fit misses once it is widened."""
_ALIKE = 0.8
"""Starts that share this much of the rows that they explain lead to the same minimum."""


class SubsetFits(NamedTuple):
    """Arrays with leading member and lane axes."""

    theta: np.ndarray
    log_f: np.ndarray


class Starts(NamedTuple):
    theta: np.ndarray
    """Of shape (members, lanes, q)."""
    tightest: np.ndarray
    """Per member, the highest mean log f that any start reached on about half of the rows."""
    ranked: np.ndarray
    """Per member and row, whether it has a say between minima."""


def default_subsets(problem: Problem, samples: Samples) -> int:
    """Enough for one to be clean in 99% of samples with 40% outliers, within a budget."""
    size, length = problem.subset_size, samples.length
    if length * size**2 > _HOPELESS_WORK:
        return 0
    if size <= 2:
        return 4
    needed = 4.6 / 0.6 ** min(size, 50)
    most = _MOST_SUBSETS if has_start(problem, samples) else _MOST_WITHOUT_START
    return math.ceil(np.clip(min(needed, _SCREENING_WORK / (length * size**2)), 11, most))


def subset_fits(
    problem: Problem, samples: Samples, number: int | None, begin: np.ndarray
) -> tuple[SubsetFits, int]:
    """Fits to `number` subsets, the large ones first, and how many of them are large."""
    large = large_subsets(samples)[:, :number]
    drawn = default_subsets(problem, samples) if number is None else number - large.shape[1]
    small = random_subsets(samples, problem.subset_size, drawn, problem.seed)
    masks = with_full_rank(samples, np.concatenate([large, small], 1), problem.seed)
    theta = begin.take(range(masks.shape[1]), axis=1, mode="wrap")
    weight = masks * samples.rows.weight[:, None]
    return SubsetFits(*weighted_fits(problem, samples, weight, theta, first=True)), large.shape[1]


def beginnings(problem: Problem, samples: Samples) -> np.ndarray:
    """The θ from which fits to subsets begin in turn. A model's own quick fit ignores them."""
    if has_start(problem, samples):
        return np.zeros((len(samples.order), 1, problem.space.size))
    return pilots(problem, samples)


def core_size(problem: Problem, weight: np.ndarray) -> np.ndarray:
    """How many rows a concentration step keeps, for weights of shape (members, 1, rows)."""
    total, share = weight.sum(-1), problem.space.model.core_share
    return np.minimum(share * total + (1 - share) * problem.fullness, total)


def core(problem: Problem, fits: SubsetFits, weight: np.ndarray) -> np.ndarray:
    """The weights of each lane's best-fitted rows, and 0 for the others."""
    return best_fitted(-fits.log_f, weight, core_size(problem, weight))[0]


def tightness(fits: SubsetFits, kept: np.ndarray) -> np.ndarray:
    """Each lane's mean log f over its kept rows."""
    return (kept * np.maximum(fits.log_f, -1e290)).sum(-1) / kept.sum(-1)


def starts(problem: Problem, samples: Samples, criterion: DPD) -> Starts:
    """The points to descend from. The user's own comes first."""
    ranked = samples.ordinary | (criterion.ranking == "all")
    number = None if problem.restarts is None else max(problem.restarts, 1)
    tightest = np.full(len(ranked), -np.inf)
    if problem.only_start:
        return Starts(own_start(problem, samples), tightest, ranked)
    if problem.limited and not has_start(problem, samples):
        theta = standard_pilots(problem, samples)[:, :number]  # a subset would need most rows
    else:
        begin = beginnings(problem, samples)
        fits, large = subset_fits(problem, samples, number, begin)
        theta = fits.theta
        if problem.subset_size > 2 and theta.shape[1] > large:
            work = samples.length * problem.space.size**2
            lanes = int(np.clip(8 * round(_DESCENT_WORK / work / 8), 12, 64))
            lanes = min(lanes, _MOST_DEAR_LANES) if problem.dear else lanes
            lanes = min(theta.shape[1], lanes, 8 * max(problem.space.size, 2))
            promising = math.ceil(2 * (lanes - large) / 3)
            telling = ranked & is_telling(problem.space, samples.rows)
            enough = np.vecdot(samples.rows.weight, telling) > 2 * problem.subset_size
            judges = np.where(enough[:, None], telling, ranked)
            few = criterion.adapts and number is None and _screens_well(problem, samples)
            fits, kept, tightest = _screened(
                problem, samples, fits, judges, _SHORTLIST if few else promising
            )
            wide = _widened(problem, samples, fits, judges, kept)
            unrefined, best = theta[:, : lanes - promising], fits.theta
            if few:
                cores = picked(best, _varied(kept > 0, _CORES))
                unrefined = np.hstack([theta[:, [1, large - 1]], cores])
                best, wide = picked((best, wide), _varied(wide > 0, _WIDENED))
            theta = np.hstack(
                [unrefined, weighted_fits(problem, samples, wide, best, first=False)[0]]
            )
        if number is None and not has_start(problem, samples):
            # Every subset has a sharp edge, which a flexible density may have followed to a limit.
            theta = np.concatenate([theta, begin], 1)
    if problem.start:
        own = placed(problem, samples, theta[:, 0], problem.start)[:, None]
        theta = np.concatenate([own, theta], 1)
    return Starts(theta, tightest, ranked)


def own_start(problem: Problem, samples: Samples) -> np.ndarray:
    """The user's `start` as one lane. Only the values that it lacks are searched for."""
    theta = np.zeros((len(samples.order), 1, problem.space.size))
    if not problem.space.slots.keys() <= problem.start.keys():
        theta = beginnings(problem, samples)
        if has_start(problem, samples):
            theta = subset_fits(problem, samples, 1, theta)[0].theta
    theta = placed(problem, samples, theta[:, 0], problem.start)[:, None]
    refuse_unnormalised(problem, samples, theta)
    return theta


def _screens_well(problem: Problem, samples: Samples) -> bool:
    """Whether concentration is exact, as in FAST-LTS, and has too many rows to overfit."""
    space = problem.space
    return space.model.exact_start(space.fixed) and samples.length >= _ROOMY * problem.subset_size


def _screened(
    problem: Problem, samples: Samples, fits: SubsetFits, ranked: np.ndarray, number: int
) -> tuple[SubsetFits, np.ndarray, np.ndarray]:
    """Concentrate every fit. Returns the best, their kept rows, and the highest `tightness`."""
    weight = (samples.rows.weight * ranked)[:, None]
    kept = core(problem, fits, weight)
    for survivors in (max(number, fits.theta.shape[1] // 4), number):
        fits = SubsetFits(*weighted_fits(problem, samples, kept, fits.theta, first=False))
        kept = core(problem, fits, weight)
        scores = tightness(fits, kept)
        fits, kept = picked((fits, kept), _best_distinct(scores, survivors))
    return fits, kept, scores.max(1)


def _widened(
    problem: Problem, samples: Samples, fits: SubsetFits, ranked: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """The weights of all the rows that each fit explains: for a normal, about its 99% region."""
    weight = (samples.rows.weight * ranked)[:, None]
    half = (weight.sum(-1) + problem.fullness) / 2
    quartile, median = (-weighted_quantile(-fits.log_f, weight, mass) for mass in (half / 2, half))
    with np.errstate(invalid="ignore", over="ignore"):
        cut = median - (4 + 13 / problem.space.dimension) * (quartile - median)
    return np.maximum(kept, samples.rows.weight[:, None] * (fits.log_f >= cut[..., None]))


def _varied(rows: np.ndarray, number: int) -> np.ndarray:
    """Of lanes in order of merit, the first with rows of their own, and then the least alike."""
    rows = rows.astype(np.float32)
    shared, size = rows @ rows.mT, rows.sum(-1)
    overlap = shared / (size[:, None] + size[..., None] - shared)
    chosen, nearest = np.zeros((len(rows), number), int), overlap[:, 0]
    for at in range(1, number):
        chosen[:, at] = np.maximum(nearest, _ALIKE).argmin(1)
        nearest = np.maximum(nearest, picked(overlap, chosen[:, at]))
    return chosen


def _best_distinct(scores: np.ndarray, number: int) -> np.ndarray:
    """The lanes with the highest scores. Repeats of a score come last."""
    order = np.argsort(-scores, axis=1, kind="stable")
    ordered = np.take_along_axis(scores, order, 1)
    repeat = np.diff(ordered, axis=1, prepend=np.inf) > -1e-9
    return np.take_along_axis(order, np.argsort(repeat, axis=1, kind="stable")[:, :number], 1)
