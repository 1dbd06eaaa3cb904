"""Which fits to subsets are worth a descent, judged after two steps of concentration."""

import math

import numpy as np

from l2ejax.execution.arrays import Arr, library, picked
from l2ejax.models.quick_fits import has_exact_start
from l2ejax.search.concentration import TrimmedRows, screened
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import Samples, is_telling
from l2ejax.search.weighted import weighted_fits

_DESCENT_WORK = 2.5e5  # starts × rows × q²
_MOST_DEAR_STARTS = 12  # each costs as much as dozens of others
_ROOMY = 16
"""Rows for each of a subset's. With fewer, the tightest cores are often overfitted ones."""
_SHORTLIST, _CORES, _WIDENED = 16, 2, 4
"""Where screening is sure, the default descends from two large subsets and from these few of a
shortlist. A core leads to a narrow minimum, which the same fit misses once it is widened."""
_ALIKE = 0.8
"""Starts that share this much of the rows that they explain lead to the same minimum."""


def shortlisted(
    problem: Problem,
    samples: Samples,
    subsets: Arr,
    begin: Arr,
    large: int,
    ranked: np.ndarray,
    *,
    majority: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The θ to descend from, some as they are and some refined; and the best mean log f of a core.

    Args:
        subsets: Their weights. The fits to them begin from the θ in `begin`.
        large: How many of them, which come first, are large.
        majority: Whether only minima that explain most rows are wanted.
    """
    size, weight, xp = problem.space.size, samples.rows.weight, library(subsets)
    descents = min(max(8 * round(_DESCENT_WORK / (samples.length * size**2) / 8), 12), 64)
    descents = min(descents, _MOST_DEAR_STARTS) if problem.dear or problem.summed else descents
    descents = min(subsets.shape[1], descents, 8 * max(size, 2))
    promising = math.ceil(2 * (descents - large) / 3)
    few = majority and _screens_well(problem, samples)
    telling = ranked & is_telling(problem.space, samples.rows)
    enough = (weight * telling).sum(-1) > 2 * problem.subset_size
    judges = weight * xp.where(enough[:, None], telling, ranked)
    task = TrimmedRows.cores(problem, samples._replace(rows=samples.rows._replace(weight=judges)))
    fits = task.begun(subsets, begin)
    found = screened(task, fits, _SHORTLIST if few else promising, one_in=4)
    unrefined, theta, kept = fits.theta[:, : descents - promising], found.theta, found.weight
    wide = xp.maximum(kept, weight[:, None] * _explained(problem, found.loss, judges[:, None]))
    if few:
        cores = picked(theta, _varied(kept > 0, _CORES))
        unrefined = xp.hstack([fits.theta[:, xp.array([1, large - 1])], cores])
        theta, wide = picked((theta, wide), _varied(wide > 0, _WIDENED))
    widened = weighted_fits(problem, samples, wide, theta, first=False)[0]
    return xp.hstack([unrefined, widened]), -found.value[:, 0]


def _screens_well(problem: Problem, samples: Samples) -> bool:
    """Whether concentration is exact, as in FAST-LTS, and has too many rows to overfit."""
    space = problem.space
    return (
        has_exact_start(space.model, space.fixed) and samples.length >= _ROOMY * problem.subset_size
    )


def _explained(problem: Problem, loss: Arr, weight: Arr) -> Arr:
    """The rows that each fit explains: for a normal, about those in its 99% region."""
    half = (weight.sum(-1) + problem.fullness) / 2
    quartile, median = (weighted_quantile(loss, weight, mass) for mass in (half / 2, half))
    return loss <= (median + (4 + 13 / problem.space.dimension) * (median - quartile))[..., None]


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
