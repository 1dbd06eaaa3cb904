"""The range of a function over the parameters whose objective is within a margin of its minimum."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import optimize

from l2ejax.criteria.objective import Sums

Linearised = Callable[[np.ndarray], tuple[Any, np.ndarray]]
"""From a point to a value and its gradient."""

_TARGETS = 0.5, 0.95, 1.4, 2, 2.8, 4, 6, 9, 14
"""The asinh of so many half-widths of Wald's interval. An objective that has not risen by the last
has levelled off. Each point starts from the one before, so the profile stays by this minimum."""
_STIFFNESS = 10.0
"""Of the penalty for missing a target. However soft it is, its minimum lies on the profile."""
_NEAR = 0.005
_OUTSIDE = 1e6
"""In margins, the rise where the objective is not defined."""


def rise(sums: Callable[[np.ndarray], Sums], theta: np.ndarray) -> Linearised:
    """How far the objective is above its value at θ.

    A censored row's gradient is not that of its value, so it is integrated along the way instead.
    """
    least = sums(theta)

    def at(moved: np.ndarray) -> tuple[Any, np.ndarray]:
        here = sums(moved)
        value = here.value - least.value
        if here.slip is not None:
            slope = (least.slip + 4 * sums((theta + moved) / 2).slip + here.slip)[1:] / 6
            value += slope @ (moved - theta) - (here.slip[0] - least.slip[0])
        return value, here.gradient

    return at


def highest(
    function: Linearised, objective: Linearised, theta: np.ndarray, root: np.ndarray, margin: float
) -> float:
    """The function's greatest value where the objective's `rise` is at most `margin`.

    Args:
        root: Times its transpose, the inverse of the objective's Hessian at its minimum θ.
    """
    basis, (estimate, slope) = root * np.sqrt(2 * margin), function(theta)
    width = np.linalg.norm(slope @ basis)
    points, rises = {0.0: np.zeros(basis.shape[1])}, {0.0: 0.0}

    def value_at(u: np.ndarray) -> float:
        return function(theta + basis @ u)[0]

    def penalised(u: np.ndarray, target: float) -> tuple[float, np.ndarray]:
        (value, slope), (height, gradient) = (f(theta + basis @ u) for f in (function, objective))
        gain = (value - estimate) / width
        miss = np.arcsinh(gain) - target
        total = height / margin / 2 + _STIFFNESS * miss**2 / 2
        gradient = gradient / margin / 2 + _STIFFNESS * miss * slope / width / np.hypot(1, gain)
        if not np.isfinite(total + gradient.sum()):
            return _OUTSIDE * (1 + u @ u), 2 * _OUTSIDE * u
        return total, gradient @ basis

    def excess(target: float) -> float:
        """The root of the profile's rise in margins, less 1."""
        if target not in rises:
            start = points[max(each for each in rises if each < target and rises[each] < 1)]
            options = {"gtol": 1e-4, "maxiter": 500}
            points[target] = optimize.minimize(
                penalised, start, (target,), jac=True, options=options
            ).x
            rises[target] = max(objective(theta + basis @ points[target])[0] / margin, 0)
        return np.sqrt(rises[target]) - 1

    for inside, target in pairwise((0.0, *_TARGETS)):
        if excess(target) < 0:
            continue
        end = optimize.brentq(excess, inside, target, xtol=1e-4)
        if abs(excess(end)) < _NEAR:
            return estimate + (value_at(points[end]) - estimate) / (1 + excess(end))
        # The profile has a jump, unless a long step only left its valley.
        rises = {each: height for each, height in rises.items() if height < 1}
        last = points[max(rises)]
        if excess(target) >= 0:
            return value_at(last)
    # The function may have a limit of its own, as a positive parameter has at 0.
    value, further, furthest = (value_at(points[target] * k) for k in (1, 3, 9))
    return max(value, furthest) if furthest - further <= (further - value) / 2 < np.inf else np.inf
