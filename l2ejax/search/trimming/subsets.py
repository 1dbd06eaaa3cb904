"""The subsets that a trimmed search starts from: all of a kind if they are few, or random ones."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from l2ejax.models.quick_fits import has_quick_fit
from l2ejax.search.concentration import TrimmedRows
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.starts.subsets import large_subsets, packed, random_subsets, with_full_rank

MOST_SUBSETS, _FEWEST, _WITHOUT_START = 512, 96, 48
_SCREENING_WORK = 4e7  # subsets × rows × subset size²
_MOST_CELLS = 2**21  # runs × rows


class Subsets(NamedTuple):
    masks: np.ndarray
    """Of shape (members, subsets, rows), and `packed` once they are chosen."""
    note: str = ""
    """For the summary, if they are all the subsets of their kind."""
    complete: bool = False
    """Whether they are every choice of the rows to keep."""
    runs: bool = False
    """Whether they are runs of sorted values, which is what a density with one mode keeps."""
    random: bool = False
    """Only then is their number the same for samples of nearly equal size."""


def budget(problem: Problem, samples: Samples) -> int:
    """How many random subsets to try."""
    if problem.restarts is not None:
        return max(problem.restarts, 1)
    if not has_quick_fit(problem.space.model):
        return _WITHOUT_START
    work = samples.length * problem.subset_size**2
    return int(np.clip(_SCREENING_WORK / work, _FEWEST, MOST_SUBSETS))


def subsets_for(task: TrimmedRows, *, whole: bool) -> Subsets:
    """`whole` says that the task has all of the rows, and not a sample."""
    problem, samples, number = task.problem, task.samples, budget(task.problem, task.samples)
    count, keep = int(samples.count[0]), int(task.keep[0])
    size = min(problem.subset_size, count)
    few = whole * (4 * number if problem.restarts is None else number)

    def every(size: int) -> np.ndarray:
        masks = np.zeros((math.comb(count, size), task.length), bool)
        np.put_along_axis(masks, np.array(list(combinations(range(count), size))), True, 1)
        return np.broadcast_to(masks, (len(task.keep), *masks.shape))

    plain = (samples.rows.weight[:, :count] == 1).all()
    if plain and keep < count and _at_most(count, keep, few):
        masks = every(keep)
        note = f"All {masks.shape[1]:,} subsets of {keep} rows were tried: the optimum is global."
        return Subsets(packed(masks), note, complete=True)

    large = large_subsets(samples)[:, :number]
    univariate = not samples.rows.known and not problem.space.layout.event
    if univariate and size == problem.fullness and problem.restarts is None:
        chosen = _runs(task, count - keep + 1 if plain else count, whole)
    elif _at_most(count, size, few):
        masks = every(size)
        chosen = Subsets(masks, f"All {masks.shape[1]:,} subsets of {size} rows were tried.")
    else:
        masks = random_subsets(samples, size, number - large.shape[1], problem.seed)
        chosen = Subsets(masks, random=True)
    masks = with_full_rank(samples, np.concatenate([large, chosen.masks], 1), problem.seed)
    return chosen._replace(masks=packed(masks))


def _at_most(count: int, size: int, limit: int) -> bool:
    """Whether there are so few subsets, without the cost of counting very many."""
    return min(size, count - size) < 20 and math.comb(count, size) <= limit


def _runs(task: TrimmedRows, number: int, whole: bool) -> Subsets:
    """Runs of the sorted rows that hold `keep`: all, or else the shortest."""
    rows, keep = task.samples.rows, task.keep[:, None]
    after = np.cumsum(rows.weight, 1)
    before = after - rows.weight
    starts = np.minimum(before[:, :number], after[:, -1:] - keep)
    most = max(_MOST_CELLS // task.samples.length, 8) if whole else 32
    note = f"All runs of {task.keep[0]:g} consecutive values were tried." if whole else ""
    if number > most and whole:
        first, last = np.searchsorted(after[0], [starts[0] + 1e-9, starts[0] + keep[0] - 1e-9])
        starts, note = starts[:, np.argsort(rows.y[0, last] - rows.y[0, first])[:most]], ""
    elif number > most:
        starts = starts[:, np.linspace(0, number - 1, most).astype(int)]
    starts = starts[..., None]
    masks = (after[:, None] > starts) & (before[:, None] < starts + keep[..., None])
    return Subsets(masks & (rows.weight[:, None] > 0), note, runs=True)
