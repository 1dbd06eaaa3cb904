"""How a batch is cut into steps: members of one padded length, as many as memory suits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.estimators.base import Estimator
from l2ejax.execution.memory import floored
from l2ejax.execution.place import current_device
from l2ejax.execution.stages import batch_of, compiles_stages
from l2ejax.fitting.single import estimator_for
from l2ejax.inputs.rows import bucket
from l2ejax.search.problem import Problem
from l2ejax.search.samples import search_size

_HOST_NUMBERS = 2**22
"""Members × starts × rows in one step. The search holds a few arrays of this size."""
_MOST_IN_STEP = 1024
"""Larger steps would be too few to share evenly among threads."""
_SPARE_ROWS = 2**19
"""So many rows of padding cost less than compiling for a shorter length."""
_VECTOR = 16
"""Compiled loops are quickest over a multiple of so many rows."""


class Step(NamedTuple):
    members: np.ndarray
    length: int


def steps(estimator: Estimator, count: np.ndarray) -> Iterator[Step]:
    """For members with these counts of rows."""
    for members, length in _lengths(count, 2 * search_size(estimator.problem)):
        size = _step_size(estimator, length)
        if not compiles_stages():
            length = int(count[members].max())
        elif not np.ptp(count[members]):
            length = min(-(-int(count[members[0]]) // _VECTOR) * _VECTOR, length)
        for part in np.split(members, range(size, len(members), size)):
            yield Step(part, length)


def held_at_once(problem: Problem, length: int) -> int:
    """How many samples of this padded length a study should make at a time."""
    with batch_of(np.inf):  # a study that needs several rounds is a large one
        return 8 * _step_size(estimator_for(problem, DPD()), length)


def buckets(count: np.ndarray) -> np.ndarray:
    counts, which = np.unique(count, return_inverse=True)
    return np.array([bucket(each) for each in counts.tolist()], int)[which]


def _step_size(estimator: Estimator, length: int) -> int:
    """How many members to search at once: a power of 2, so that they fill whole tiles."""
    members = floored(min(_HOST_NUMBERS // estimator.numbers(length), _MOST_IN_STEP))
    return (1 if current_device().platform == "cpu" else 8) * members


def _lengths(count: np.ndarray, short: int) -> Iterator[tuple[np.ndarray, int]]:
    """The members by padded length. A small group takes that of a longer one that is `short`."""
    members, length = np.flatnonzero(count), 0
    sizes = buckets(count[members])
    for size in np.unique(sizes)[::-1].tolist():
        group = members[sizes == size]
        if not 0 < length <= short or len(group) * (length - size) > _SPARE_ROWS:
            length = size
        yield group, length
