"""The range of a function over the parameters whose objective is within a margin of its minimum."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from l2ejax.criteria.objective import Sums

Linearised = Callable[[np.ndarray], tuple[Any, np.ndarray]]
"""From a point to a value and its gradient."""

_STAGES = (0.4, 0.7, 0.9, 1.0)
"""Shares of the root of the margin. Each end starts from the last, so it stays by this minimum."""
_ROUGH = 3e-3
_FARTHEST = 1e4
"""Half-widths of Wald's interval. An objective that has not risen by then has levelled off."""
_OUTSIDE, _SLACK = 1e6, 0.01
"""In margins: the rise where the objective is not defined, and the error allowed at an end."""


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
    function: Linearised,
    objective: Linearised,
    theta: np.ndarray,
    root: np.ndarray,
    margin: float,
    *,
    exact: bool,
) -> float:
    """The function's greatest value where the objective's `rise` is at most `margin`.

    Args:
        root: Times its transpose, the inverse of the objective's Hessian at its minimum θ.
        exact: Whether the objective's gradient is that of its value. If not, the best direction is
            found only roughly, which costs the end the square of that error.
    """
    basis, (estimate, slope) = root * np.sqrt(2 * margin), function(theta)
    width = np.linalg.norm(slope @ basis)

    def loss(u: np.ndarray) -> tuple[float, np.ndarray]:
        """On a scale that is linear nearby, and that an exponential does not swamp."""
        value, slope = function(theta + basis @ u)
        gain = (value - estimate) / width
        return -np.arcsinh(gain), -np.nan_to_num(slope @ basis / width / np.hypot(1, gain))

    def room(u: np.ndarray, share: float) -> float:
        value = objective(theta + basis @ u)[0] / margin
        if value <= 1:
            inside.append(u.copy())
        return share**2 - (value if np.isfinite(value) else _OUTSIDE)

    def room_slope(u: np.ndarray, _: float) -> np.ndarray:
        return -np.nan_to_num(objective(theta + basis @ u)[1] @ basis / margin)

    u = _STAGES[0] / 2 * slope @ basis / width
    inside, tolerance = [0 * u], 1e-9 if exact else _ROUGH
    for share in _STAGES:
        found = optimize.minimize(
            loss,
            u,
            jac=True,
            method="SLSQP",
            bounds=[(-_FARTHEST, _FARTHEST)] * len(u),
            constraints={"type": "ineq", "fun": room, "jac": room_slope, "args": (share,)},
            options={"ftol": tolerance if share == 1 else _ROUGH, "maxiter": 100},
        )
        ended = np.isfinite(found.fun) and room(found.x, share) > -_SLACK
        u = found.x if ended else min(inside, key=lambda u: np.nan_to_num(loss(u)[0], nan=0))
    if abs(left := room(u, 1)) < _SLACK:
        u = u * (1 - left / (room_slope(u, 1) @ u))
    value, further, furthest = (function(theta + basis @ u * times)[0] for times in (1, 3, 9))
    remote = np.abs(u).max() > 0.99 * _FARTHEST or value - estimate > _FARTHEST * width
    if not remote and abs(room(u, 1)) < _SLACK:
        return value
    # The function may have a limit of its own, as a positive parameter has at 0.
    if furthest - further <= (further - value) / 2 < np.inf:
        return max(value, furthest)
    return np.inf if remote or ended else np.nan
