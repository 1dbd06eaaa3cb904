"""The steps by which α falls, and the choice among their fits."""

from typing import Any

import numpy as np

from l2ejax.execution.arrays import either
from l2ejax.inputs.rows import Rows
from l2ejax.models.composite.wrapper import innermost
from l2ejax.models.families.binomial import Binomial
from l2ejax.models.space import Space
from l2ejax.search.default.majority import EXPLAINED, REJECTED, Majority
from l2ejax.search.default.views import View, predicts
from l2ejax.search.quantiles import weighted_quantile

STEPS = np.array([1, 0.6, 0.35, 0.2, 0.07, 0.2, 0.05, 0.001])
"""Multiples of the cautious α."""
WALKED, FROM_MAJORITY = 4, 5
"""So many steps are taken for efficiency alone. Those after that many start from the likelihood."""
_MISSED = 0.035
"""The share of y's total by which a step may miss it more than the best does."""
_UPPER, _STRETCH = 0.2, 2.0
"""A tail is measured under this share of the rows, and may reach so many times as far as an
exponential one."""
_LONG_TAIL = 2.5, 0.25
"""A tail has at most so many rejected rows for each that lies on the way to them: in a family whose
mean fixes its variance, and in one whose dispersion has already lengthened it."""
_NEARER = 0.02
"""A lower α must bring the fit this much nearer to its rows."""
_DOUBTED, _CROWDED = 3.3, 11.5
"""A surprise outside a normal's 99% region. Giving up m such rows of n with p coefficients is
suspect once m·p/n² nears the inverse of the second: 4 rows of 21 cost 3%, and 6 cost 15%."""
_MOST_SPENT = 0.75


def spent(space: Space, total: Any) -> Any:
    """The share of the rows that coefficients use up, at the expense of a fitted scale."""
    free = sum(
        slot.theta.stop - slot.theta.start
        for slot in space.slots.values()
        if slot.parameter.constraint.event_dim < 2 and not space.unitless[slot.theta].any()
    )
    return np.minimum(free / space.dimension / total, _MOST_SPENT) * (not space.model.discrete)


def last_still(usable: np.ndarray, still: np.ndarray) -> np.ndarray:
    """The last step before the fit leaves the first usable one."""
    step = np.arange(len(STEPS))
    onward = still & (step < WALKED) | ~usable | (step <= usable.argmax(1)[:, None])
    return np.where(usable & ((~onward).cumsum(1) == 0), step, 0).max(1)


def keeping_total(
    space: Space, rows: Rows, view: View, judged: np.ndarray, majority: Majority, allowed: Any
) -> Any:
    """The steps whose α is low enough for the means to add up to these counts, gross ones aside."""
    family = innermost(space.model)
    if not (family.discrete and predicts(space)) or isinstance(family, Binomial):
        return allowed
    weight = judged * ~majority.apart
    rejected, outside = (np.vecdot(weight, majority.z > each) for each in (REJECTED, EXPLAINED))
    tail = rejected <= _LONG_TAIL[bool(space.unitless.any())] * (outside - rejected)
    weight = weight * ~_past_tail(rows.y, weight, majority)
    miss = np.where(allowed, np.abs(np.vecdot(weight[:, None], view.residual)), np.inf)
    most = miss.min(1) + _MISSED * np.vecdot(weight, rows.y)
    highest = (STEPS * (miss <= most[:, None])).max(1, keepdims=True)
    return either(tail, allowed & (highest >= STEPS), allowed)


def _past_tail(y: np.ndarray, weight: np.ndarray, majority: Majority) -> np.ndarray:
    """The rejected counts that are larger multiples of their means than overdispersion would give.

    The multiples are taken to have an exponential tail, through their median and a higher quantile.
    In deviations, gross errors at small and at large means lie scattered, and leave no gap.
    """
    multiple = (y + 1) / (y - majority.seen.residual + 1)
    weight = weight * (y > y.min(1, keepdims=True))
    total = weight.sum(1)
    median, high = (weighted_quantile(multiple, weight, p * total) for p in (0.5, 1 - _UPPER))
    reach = (high - median) * np.log(np.maximum(_UPPER * total, 2)) / np.log(0.5 / _UPPER)
    return (majority.z > REJECTED) & (multiple > (high + _STRETCH * reach)[:, None])


def nearest(
    share: np.ndarray, rows: Rows, view: View, judged: Any, apart: Any, allowed: Any
) -> Any:
    """The first step whose absolute error is about the least.

    With few rows a coefficient, a cautious fit flatters itself by passing through some and giving
    up the others, so it pays for its α and for each row that it gives up.

    Args:
        share: Of each member's rows, that is `spent`.
    """
    doubted = np.vecdot((judged * ~apart)[:, None], view.surprise > _DOUBTED)
    handicap = (_CROWDED * share * doubted / rows.weight.sum(1, keepdims=True)) ** 4
    handicap += 2 * share**2 * np.maximum(STEPS - STEPS[WALKED - 1], 0)
    error = np.where(allowed, np.vecdot(judged[:, None], view.error) * (1 + handicap), np.inf)
    return (error <= (1 + _NEARER) * error.min(1, keepdims=True)).argmax(1)
