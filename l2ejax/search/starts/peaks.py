"""Starts that put a narrow part of a user's density on a clump of rows that a fit has missed.

A peak on a background has no slope towards its place, and its place and width only help together.
Nothing says which coordinates they are, so every pair is tried.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from l2ejax.models.space import Space, limits
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.weighted import finite_log_densities

_SIZES = range(3, 13)
"""Of θ. A peak has a place, a width and a share, and the pairs grow as the square."""
_FEWEST_ROWS = 4
_EVIDENCE = 12.0
"""A clump's log likelihood ratio. Chance gives about log n + 2 in the best of all windows."""
_DEPTH = 8.0
"""Nats under the median row. Lower rows are outliers: they form no clump, and count no lower."""
_SHARES = (None, -1.5, 1.5)
"""Logits for the parameters between two limits, as the fit may have given the peak no share."""
_STARTS = 8


class _Clump(NamedTuple):
    rows: slice
    evidence: float
    excess: float
    """The log of its rows over those that the fit expects there."""


def may_have_peaks(problem: Problem, samples: Samples) -> bool:
    """Whether this is a search of a user's density of one continuous variable."""
    space, model = problem.space, problem.space.model
    plain = not (model.discrete or space.layout.event or samples.rows.known or problem.limited)
    return plain and model.constant != "exact" and space.size in _SIZES and problem.restarts != 0


def at_peaks(problem: Problem, samples: Samples, theta: np.ndarray) -> np.ndarray:
    """Variants of each member's θ that cover its worst clump. They are NaN if it missed none."""
    found = np.full((len(theta), _STARTS, theta.shape[1]), np.nan)
    for member, own in enumerate(theta):
        if (variants := _at_peak(problem, samples.take([member]), own)) is not None:
            found[member] = np.resize(variants, found.shape[1:])
    return found


def _at_peak(problem: Problem, sample: Samples, theta: np.ndarray) -> np.ndarray | None:
    count = int(sample.count[0])
    y, weight = sample.rows.y[0, :count], sample.rows.weight[0, :count]
    log_f = finite_log_densities(problem, sample, theta[None, None])[0, 0, :count]
    floor = np.median(log_f) - _DEPTH
    with np.errstate(all="ignore"):
        clump = _worst_clump(y, weight, log_f, floor)
        if clump is None:
            return None
        trials = _variants(problem.space, theta, np.median(y[clump.rows]), y[clump.rows].std())
        moved = np.maximum(finite_log_densities(problem, sample, trials[None])[0, :, :count], floor)
        covers = (moved - log_f)[:, clump.rows].mean(1) > clump.excess / 2
    best = np.argsort(-(moved[covers] @ weight), kind="stable")[:_STARTS]
    return trials[covers][best] if covers.any() else None


def _worst_clump(
    y: np.ndarray, weight: np.ndarray, log_f: np.ndarray, floor: float
) -> _Clump | None:
    """The run of sorted rows that is densest against f, by a Poisson likelihood ratio."""
    f = np.where(log_f > floor, np.exp(log_f), 0)
    between = weight.sum() * np.diff(y) * (f[1:] + f[:-1]) / 2
    mass, seen, lost = (np.append(0, np.cumsum(a)) for a in (between, weight[1:], f == 0))
    worst, size = None, _FEWEST_ROWS
    while size < len(y) / 2:
        expected, observed = mass[size:] - mass[:-size], seen[size:] - seen[:-size]
        excess = np.log(observed / expected)
        usable = (excess > 0) & (expected > 0) & (lost[size + 1 :] == lost[: -size - 1])
        evidence = np.where(usable, observed * (excess - 1) + expected, 0)
        at = int(evidence.argmax())
        if evidence[at] > (worst.evidence if worst else _EVIDENCE):
            worst = _Clump(slice(at, at + size + 1), evidence[at], excess[at])
        size *= 2
    return worst


def _variants(space: Space, theta: np.ndarray, place: float, width: float) -> np.ndarray:
    """θ with one coordinate at the place and another at the width, in the usual forms of each."""
    low, high = np.zeros((2, space.size))
    for slot in space.slots.values():
        low[slot.theta], high[slot.theta] = map(np.mean, limits(slot.parameter.constraint))

    def settings(*values: float) -> list[tuple[int, float]]:
        """Each coordinate that can take one of the values, with what it then is in θ."""
        value = np.array(values)[:, None]
        line = np.log(np.where(low > -np.inf, value - low, 1))
        line -= np.log(np.where(high < np.inf, high - value, 1))
        line = np.where(space.unitless, line, value)
        return [(at, line[form, at]) for form, at in np.argwhere(np.isfinite(line))]

    places = settings(place, np.log(place))
    widths = settings(width, width / abs(place), width**2, 1 / width, np.log(width))
    trials = []
    for share, (first, there), (second, wide) in product(_SHARES, places, widths):
        trial = np.where(np.isfinite(high - low) & (share is not None), share or 0, theta)
        trial[[first, second]] = there, wide
        trials.append(trial)
    return np.unique(trials, axis=0)
