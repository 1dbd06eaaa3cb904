"""A scale on its way to 0, which floating point has halted at what looks like a minimum.

This is array code, with the axes (member, start, row).
"""

import numpy as np

from l2ejax.criteria.objective import Objective, log_densities
from l2ejax.criteria.row_kernel import RowTerms
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.composite.wrapper import innermost
from l2ejax.models.layers import log_stretch
from l2ejax.models.space import Origin, Space

_EPSILON = np.finfo(float).eps
_JUMP = 0.2
"""Nats a row, by which rounding may move the log density of a true fit."""
_NO_SAY = 1e-6
"""Rows with this share of the pull could not hold a scale up."""


def can_fit_exactly(space: Space) -> bool:
    continuous = not (space.model.discrete or space.model.atoms or space.layout.censored)
    return continuous and space.model.spread in space.slots


def _has_place_and_scale(space: Space) -> bool:
    return can_fit_exactly(space) and space.model.movable(space.fixed, space.layout)[0]


def _can_close_in(space: Space) -> bool:
    """Whether every row's density is free to narrow on one value, by a scale or by a shape."""
    model, layout = space.model, space.layout
    if space.fixed or layout.censored or model.atoms:
        return False
    shaped = model.constant == "exact" and (innermost(model).fullness(layout) or 0) > 1
    level = layout.columns is None or "intercept" in space.slots
    return level and (shaped or _has_place_and_scale(space))


def rounding(space: Space, y: Arr, origin: Arr) -> Arr:
    """A few times that of each centred y. Beside a location, 0 is no more exact than the rest."""
    xp, size = library(y, origin), abs(y) + abs(origin[:, None])
    if space.model.movable(space.fixed, space.layout)[0]:
        least = xp.where(size > 0, size, np.inf).min(1, keepdims=True)
        size = xp.maximum(size, xp.where(least < np.inf, least, 0))
    return 16 * _EPSILON * size


def has_collapsed(
    objective: Objective,
    theta: Arr,
    fixed: Params,
    rows: Rows,
    origin: Origin,
    terms: RowTerms,
    pull: Arr,
) -> Arr:
    """For each start of a continuous model, given its rows' `terms` and how hard each pulls."""
    space, xp = objective.space, library(terms, pull)
    nudge, total = rounding(space, rows.y, origin.y), pull.sum(-1)
    nudged = log_densities(space, theta, fixed, rows._replace(y=rows.y + nudge))
    if objective.stretched:
        nudged = nudged + log_stretch(space.model, rows.y)[:, None]
    jump = xp.fmin(abs(nudged - terms.log_density), 1)
    exact = xp.equal(*rows.ends)[:, None] if space.layout.censored else True
    found = xp.where((pull > 0) & exact, pull * jump, 0).sum(-1) > _JUMP * total
    if space.layout.event:
        return found
    if _can_close_in(space):  # a steep edge stops a descent long before rounding would
        closest = xp.take_along_axis(rows.y, pull.argmax(-1), 1)
        found |= (pull * (rows.y[:, None] != closest[..., None])).sum(-1) < _NO_SAY * total
    if _has_place_and_scale(space):  # and a cusp long after
        scale = space.constrain(theta)[str(space.model.spread)].reshape(*total.shape, -1).max(-1)
        found |= scale < _EPSILON * nudge.min(1, keepdims=True)
    return found
