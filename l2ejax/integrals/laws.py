"""Quantiles and tail probabilities from a distribution function that SciPy has in closed form.

They take a few microseconds a row, where a table of cells for each takes a hundred.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, betaincc, ndtr

from l2ejax.integrals.locate import SIDES, Curve
from l2ejax.integrals.tables import TIE

_NO_MASS = -800.0
"""A log probability that no float can tell from none."""
_VAST = 1e3
"""Past this a search squares its step, so that one wild row does not hold up the rest."""
_ROUNDING, _NEAR_ONE = 1e-13, 1e-4
_GRID = ndtr(np.array([-8, -5.5, *np.linspace(-4, 4, 17), 5.5, 8]))
"""Quantiles of each component, between which a mixture's density turns once at most."""
_TURN_STEPS, _LEVEL_STEPS, _QUANTILE_STEPS = 12, 30, 64


class Law(NamedTuple):
    """Distributions of a scalar y. Their parameters broadcast against each function's argument."""

    below: Curve
    """P(Y ≤ y)."""
    quantile: Curve
    mass_below: Callable[[Curve, np.ndarray], np.ndarray] | None = None
    """P(log f(Y) ≤ level), from the level and a log f that takes several y along a first axis."""


def of_counts(through: Curve, beyond: Curve, mode: np.ndarray) -> Law:
    """From P(Y ≤ k) and P(Y > k) for whole k ≥ 0, whose terms rise to a `mode` and then fall."""
    mode = np.floor(mode)

    def below(y: np.ndarray) -> np.ndarray:
        inside = through(np.floor(y).clip(0, np.finfo(float).max))
        return np.select([y < 0, y == np.inf], [0.0, 1.0], inside)

    def quantile(probability: np.ndarray) -> np.ndarray:
        least = probability * (1 - _ROUNDING * (1 - probability))
        return _last(lambda k: through(k - 1) < least, mode + least)

    def mass_below(log_f: Curve, level: np.ndarray) -> np.ndarray:
        possible = level > _NO_MASS
        level = np.where(possible, level + TIE, np.inf)
        sides = np.multiply.outer(SIDES, np.ones_like(mode + level))
        left, right = _last(lambda k: log_f(mode + sides * k) > level, sides)
        outside = below(mode - left - 1) + beyond(mode + right)
        return np.select([~possible, log_f(mode[None])[0] > level], [0.0, outside], 1.0)

    return Law(below, quantile, mass_below)


def of_trials(failures: Curve, odds: np.ndarray, mode: np.ndarray) -> Law:
    """That of a count which is over k if k + 1 successes come before so many `failures(k)`."""
    success, failure = 1 / (1 + 1 / odds), 1 / (1 + odds)

    def through(k: np.ndarray) -> np.ndarray:
        return np.where(failures(k) <= 0, 1.0, _beta(failures(k), k + 1, failure, success))

    def beyond(k: np.ndarray) -> np.ndarray:
        return np.where(failures(k) <= 0, 0.0, _beta(k + 1, failures(k), success, failure))

    return of_counts(through, beyond, mode)


def _beta(a: np.ndarray, b: np.ndarray, x: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """The incomplete beta function. Near 1 it takes the `rest`, 1 − x, which is far slower."""
    found = np.asarray(betainc(a, b, x))
    return betaincc(b, a, rest, out=found, where=rest < _NEAR_ONE)


def with_zeros(law: Law, share: np.ndarray) -> Law:
    """0 with this probability, and otherwise a draw from a `law` that has no negative values."""

    def below(y: np.ndarray) -> np.ndarray:
        return share * (y >= 0) + (1 - share) * law.below(y)

    def quantile(probability: np.ndarray) -> np.ndarray:
        rest = ((probability - share) / (1 - share)).clip(0, 1)
        return np.where(rest > 0, law.quantile(rest), 0.0)

    def mass_below(log_f: Curve, level: np.ndarray) -> np.ndarray:
        assert law.mass_below
        own = (1 - share) * law.below(np.zeros(1))
        log_zero = log_f(np.zeros_like(level)[None])[0]
        log_own = log_zero + np.log(own / (share + own))
        drawn = law.mass_below(lambda k: np.where(k == 0, log_own, log_f(k)), level)
        counted = own * (log_own <= level + TIE)
        zero = (share + own) * (log_zero <= level + TIE)
        return (1 - share) * drawn - counted + zero

    return Law(below, quantile, law.mass_below and mass_below)


def of_mixture(each: Law, weights: np.ndarray) -> Law:
    """That of continuous components, which are the last axis but one."""

    def below(y: np.ndarray) -> np.ndarray:
        return (weights * each.below(y[..., None, :])).sum(-2)

    def quantile(probability: np.ndarray) -> np.ndarray:
        own = each.quantile(probability[..., None, :])
        ends = own.min(-2), own.max(-2)
        return _crossing(lambda y: below(y) < probability, *ends, _QUANTILE_STEPS)

    def mass_below(log_f: Curve, level: np.ndarray) -> np.ndarray:
        y = np.moveaxis(each.quantile(_GRID.reshape(-1, *[1] * weights.ndim)), -2, 0)
        y = _with_turns(log_f, np.sort(y.reshape(-1, *y.shape[2:]), 0) + np.zeros_like(level))
        dense = log_f(y) > level
        at = _places(dense[1:] != dense[:-1])
        low, high, before, after = (
            np.take_along_axis(a, at + i, 0) for a in (y, dense) for i in (0, 1)
        )
        ends = below(_crossing(lambda y: (log_f(y) > level) == before, low, high, _LEVEL_STEPS))
        return ((after * 1.0 - before) * ends).sum(0) + ~dense[-1]

    return Law(below, quantile, mass_below)


def _with_turns(log_f: Curve, y: np.ndarray) -> np.ndarray:
    """Points in order along the first axis, and among them the peaks and troughs that they show."""
    rises = np.diff(log_f(y), axis=0) > 0
    at = _places(rises[1:] != rises[:-1])
    low, high, first = (np.take_along_axis(a, at, 0) for a in (y[:-2], y[2:], rises))
    nudge = (high - low) / 2**_TURN_STEPS
    turns = _crossing(lambda y: (log_f(y + nudge) > log_f(y)) == first, low, high, _TURN_STEPS)
    return np.sort(np.concatenate([y, turns]), 0)


def _places(wanted: np.ndarray) -> np.ndarray:
    """Indices along the first axis: those `wanted`, and others to make all equally many."""
    return np.argsort(~wanted, 0, kind="stable")[: wanted.sum(0).max(initial=1)]


def _crossing(holds: Curve, low: np.ndarray, high: np.ndarray, steps: int) -> np.ndarray:
    """By bisection, where something that holds at `low` ceases to."""
    for _ in range(steps):
        middle = (low + high) / 2
        held = holds(middle)
        low, high = np.where(held, middle, low), np.where(held, high, middle)
    return (low + high) / 2


def _last(holds: Curve, like: np.ndarray) -> np.ndarray:
    """The greatest whole k for which something holds at all of 1, …, k. It fails ever after."""
    low, high = np.zeros(like.shape), np.full(like.shape, np.inf)
    while True:
        middle = np.where(high > 4 * low + 4, np.sqrt(low) * np.sqrt(high), (low + high) / 2)
        k = np.floor(np.where(high < np.inf, middle, low * (2 + low / _VAST) + 1))
        if not (going := (low < k) & (k < high)).any():
            return low
        held = holds(np.where(going, k, 1.0))
        low, high = np.where(going & held, k, low), np.where(going & ~held, k, high)
