"""Starting points: fits to subsets of the rows, and the most promising of them concentrated."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.stages import tiled
from l2ejax.models.base import Params
from l2ejax.models.quick_fits import has_quick_fit
from l2ejax.search.concentration import TrimmedCandidates, TrimmedRows
from l2ejax.search.given import placed
from l2ejax.search.guards.checks import refuse_unnormalised
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.starts.curves import curve_starts, has_curve_search
from l2ejax.search.starts.pilot import pilots
from l2ejax.search.starts.screening import shortlisted
from l2ejax.search.starts.subsets import (
    large_subsets,
    packed,
    random_subsets,
    unpacked,
    with_full_rank,
)
from l2ejax.search.starts.units import standard_pilots

_MOST_SUBSETS = 500
_MOST_WITHOUT_START = 27
_SCREENING_WORK = 2.5e7  # subsets × rows × subset size²
_HOPELESS_WORK = 1e9  # for one subset: so large a one is never clean


class Starts(NamedTuple):
    theta: np.ndarray
    """Of shape (members, starts, q)."""
    tightest: np.ndarray
    """Per member, the highest mean log f that any start reached on about half of the rows."""
    ranked: np.ndarray
    """Per member and row, whether it has a say between minima."""


class Draws(NamedTuple):
    """What the starts are made from. Every array has a leading member axis."""

    begin: np.ndarray
    """The `beginnings`; or, without subsets, the starts themselves."""
    subsets: np.ndarray | None = None
    """Masks of rows, `packed`."""
    large: int = 0
    """How many of them, which come first, are large."""


def default_subsets(problem: Problem, samples: Samples) -> int:
    """Enough for one to be clean in 99% of samples with 40% outliers, within a budget."""
    size, length = problem.subset_size, samples.length
    if length * size**2 > _HOPELESS_WORK:
        return 0
    if size <= 2:
        return 4
    needed = 4.6 / 0.6 ** min(size, 50)
    most = _MOST_SUBSETS if has_quick_fit(problem.space.model) else _MOST_WITHOUT_START
    return math.ceil(np.clip(min(needed, _SCREENING_WORK / (length * size**2)), 11, most))


def drawn(problem: Problem, samples: Samples, *, cautious: bool) -> Draws:
    """All that the starts need from the host: random numbers, ranks and pilots."""
    number = None if problem.restarts is None else max(problem.restarts, 1)
    if problem.only_start:
        return Draws(own_start(problem, samples))
    if problem.limited and not has_quick_fit(problem.space.model):
        return Draws(standard_pilots(problem, samples)[:, :number])  # a subset would need most rows
    if number is None and has_curve_search(problem):
        return Draws(curve_starts(problem, samples, cautious=cautious))
    return subsets(problem, samples, number, beginnings(problem, samples))


def subsets(problem: Problem, samples: Samples, number: int | None, begin: np.ndarray) -> Draws:
    large = large_subsets(samples)[:, :number]
    number = default_subsets(problem, samples) if number is None else number - large.shape[1]
    small = random_subsets(samples, problem.subset_size, number, problem.seed)
    masks = with_full_rank(samples, np.concatenate([large, small], 1), problem.seed)
    return Draws(begin, packed(masks), large.shape[1])


def subset_fits(problem: Problem, samples: Samples, draws: Draws) -> TrimmedCandidates:
    return TrimmedRows.cores(problem, samples).begun(unpacked(samples, draws.subsets), draws.begin)


def beginnings(problem: Problem, samples: Samples) -> np.ndarray:
    """The θ from which fits to subsets begin in turn. A model's own quick fit ignores them."""
    if has_quick_fit(problem.space.model):
        return np.zeros((len(samples.order), 1, problem.space.size))
    return (curve_starts if has_curve_search(problem) else pilots)(problem, samples)


def starts(problem: Problem, samples: Samples, criterion: DPD) -> Starts:
    """The points to descend from. The user's own comes first."""
    draws, free = drawn(problem, samples, cautious=criterion.adapts), problem.restarts is None
    ranked, theta = samples.ordinary | (criterion.ranking == "all"), draws.begin
    tightest = np.full(len(ranked), -np.inf)
    if draws.subsets is not None:
        static = problem.static, draws.large, criterion.adapts and free
        members, length = (samples._replace(order=None), ranked, draws.begin), ranked.shape[1]
        if has_quick_fit(problem.space.model):
            theta, tightest = tiled(
                _screened, static, problem.fixed, members, draws.subsets, rows=length
            )
        else:
            theta, tightest = _screened(static, problem.fixed, members, draws.subsets)
            # Every subset has a sharp edge, which a flexible density may have followed to a limit.
            theta = np.hstack([theta, draws.begin]) if free else theta
    if problem.start and not problem.only_start:
        theta = np.hstack([placed(problem, samples, theta[:, 0], problem.start)[:, None], theta])
    return Starts(theta, tightest, ranked)


def _screened(static: Any, fixed: Params, members: Any, masks: Arr) -> tuple[Arr, Arr]:
    """The stage from subsets to the most promising fits, and the highest tightness."""
    (problem, large, majority), (samples, ranked, begin) = static, members
    problem = replace(problem, fixed=fixed)
    if problem.subset_size > 2 and masks.shape[1] > large:
        weight = unpacked(samples, masks)
        return shortlisted(problem, samples, weight, begin, large, ranked, majority=majority)
    theta = subset_fits(problem, samples, Draws(begin, masks)).theta
    return theta, library(masks).full(len(masks), -np.inf)


def own_start(problem: Problem, samples: Samples) -> np.ndarray:
    """The user's `start` as one candidate. Only the values that it lacks are searched for."""
    theta = np.zeros((len(samples.order), 1, problem.space.size))
    if not problem.space.slots.keys() <= problem.start.keys():
        theta = beginnings(problem, samples)
        if has_quick_fit(problem.space.model):
            theta = subset_fits(problem, samples, subsets(problem, samples, 1, theta)).theta
    theta = placed(problem, samples, theta[:, 0], problem.start)[:, None]
    refuse_unnormalised(problem, samples, theta)
    return theta
