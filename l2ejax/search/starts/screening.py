"""Which fits to subsets are worth a descent, judged after two steps of concentration."""

import math
from typing import NamedTuple

import numpy as np

from l2ejax.execution.arrays import library, picked
from l2ejax.models.layers import core_share
from l2ejax.models.quick_fits import has_exact_start
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import Samples, is_telling
from l2ejax.search.weighted import best_distinct, best_fitted, weighted_fits

_DESCENT_WORK = 2.5e5  # starts × rows × q²
_MOST_DEAR_STARTS = 12  # each costs as much as a hundred others
_ROOMY = 16
"""Rows for each of a subset's. With fewer, the tightest cores are often overfitted ones."""
_SHORTLIST, _CORES, _WIDENED = 16, 2, 4
"""Where screening is sure, the default descends from two large subsets and from these few of a
shortlist. A core leads to a narrow minimum, which the same fit misses once it is widened."""
_ALIKE = 0.8
"""Starts that share this much of the rows that they explain lead to the same minimum."""


class SubsetFits(NamedTuple):
    """Arrays with leading member and start axes."""

    theta: np.ndarray
    log_f: np.ndarray


def core_size(problem: Problem, weight: np.ndarray) -> np.ndarray:
    """How many rows a concentration step keeps, for weights of shape (members, 1, rows)."""
    total, share = weight.sum(-1), core_share(problem.space.model)
    return library(total).minimum(share * total + (1 - share) * problem.fullness, total)


def core(problem: Problem, fits: SubsetFits, weight: np.ndarray) -> np.ndarray:
    """The weights of each candidate's best-fitted rows, and 0 for the others."""
    return best_fitted(-fits.log_f, weight, core_size(problem, weight))[0]


def tightness(fits: SubsetFits, kept: np.ndarray) -> np.ndarray:
    """Each candidate's mean log f over its kept rows."""
    return (kept * library(kept).maximum(fits.log_f, -1e290)).sum(-1) / kept.sum(-1)


def shortlisted(
    problem: Problem,
    samples: Samples,
    fits: SubsetFits,
    large: int,
    ranked: np.ndarray,
    *,
    majority: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The θ to descend from, some as they are and some refined; and the highest `tightness`.

    Args:
        large: How many of the `fits`, which come first, are to large subsets.
        majority: Whether only minima that explain most rows are wanted.
    """
    size, weight, xp = problem.space.size, samples.rows.weight, library(fits)
    descents = min(max(8 * round(_DESCENT_WORK / (samples.length * size**2) / 8), 12), 64)
    descents = min(descents, _MOST_DEAR_STARTS) if problem.dear else descents
    descents = min(fits.theta.shape[1], descents, 8 * max(size, 2))
    promising = math.ceil(2 * (descents - large) / 3)
    few = majority and _screens_well(problem, samples)
    telling = ranked & is_telling(problem.space, samples.rows)
    enough = (weight * telling).sum(-1) > 2 * problem.subset_size
    judges = (weight * xp.where(enough[:, None], telling, ranked))[:, None]

    best, kept, tightest = _screened(
        problem, samples, fits, judges, _SHORTLIST if few else promising
    )
    unrefined, theta = fits.theta[:, : descents - promising], best.theta
    wide = xp.maximum(kept, weight[:, None] * _explained(problem, best, judges))
    if few:
        cores = picked(theta, _varied(kept > 0, _CORES))
        unrefined = xp.hstack([fits.theta[:, xp.array([1, large - 1])], cores])
        theta, wide = picked((theta, wide), _varied(wide > 0, _WIDENED))
    widened = weighted_fits(problem, samples, wide, theta, first=False)[0]
    return xp.hstack([unrefined, widened]), tightest


def _screens_well(problem: Problem, samples: Samples) -> bool:
    """Whether concentration is exact, as in FAST-LTS, and has too many rows to overfit."""
    space = problem.space
    return (
        has_exact_start(space.model, space.fixed) and samples.length >= _ROOMY * problem.subset_size
    )


def _screened(
    problem: Problem, samples: Samples, fits: SubsetFits, weight: np.ndarray, number: int
) -> tuple[SubsetFits, np.ndarray, np.ndarray]:
    """Concentrate every fit. Returns the best, their kept rows, and the highest `tightness`."""
    kept = core(problem, fits, weight)
    for survivors in (max(number, fits.theta.shape[1] // 4), number):
        fits = SubsetFits(*weighted_fits(problem, samples, kept, fits.theta, first=False))
        kept = core(problem, fits, weight)
        scores = tightness(fits, kept)
        fits, kept = picked(
            (fits, kept), best_distinct(-scores, np.ones(scores.shape, int), survivors)[0]
        )
    return fits, kept, scores.max(1)


def _explained(problem: Problem, fits: SubsetFits, weight: np.ndarray) -> np.ndarray:
    """The rows that each fit explains: for a normal, about those in its 99% region."""
    half = (weight.sum(-1) + problem.fullness) / 2
    quartile, median = (-weighted_quantile(-fits.log_f, weight, mass) for mass in (half / 2, half))
    with np.errstate(invalid="ignore", over="ignore"):
        cut = median - (4 + 13 / problem.space.dimension) * (quartile - median)
    return fits.log_f >= cut[..., None]


def _varied(rows: np.ndarray, number: int) -> np.ndarray:
    """Of fits in order of merit, the first with rows of their own, and then the least alike."""
    xp, rows = library(rows), rows.astype(np.float32)
    shared, size = rows @ rows.mT, rows.sum(-1)
    overlap = shared / (size[:, None] + size[..., None] - shared)
    chosen, nearest = [xp.zeros(len(rows), int)], overlap[:, 0]
    while len(chosen) < number:
        chosen.append(xp.maximum(nearest, _ALIKE).argmin(1))
        nearest = xp.maximum(nearest, picked(overlap, chosen[-1]))
    return xp.stack(chosen, 1)
