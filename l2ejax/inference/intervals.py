"""Wald intervals that stay inside a parameter's range, and the labels of the parameters."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpyro.distributions import constraints
from scipy.special import expit, stdtr, stdtrit

from l2ejax.errors import InputError
from l2ejax.inputs.labels import Labels
from l2ejax.models.base import Parameter
from l2ejax.models.space import Space, limits
from l2ejax.models.support import wrapped

_SIDES = np.array([-1.0, 1.0])


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"`level` must be a probability between 0 and 1, not {level!r}.")


def critical_value(level: float, dof: Any) -> Any:
    check_level(level)
    return stdtrit(dof, (1 + level) / 2)


def p_value(statistic: Any, dof: Any) -> Any:
    """Two-sided, for a t statistic."""
    return 2 * stdtr(dof, -np.abs(statistic))


def _symmetric(parameter: Parameter) -> bool:
    return parameter.constraint in (constraints.positive_definite, constraints.corr_matrix)


def ranges(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value of each flattened natural parameter."""
    ends = []
    for parameter, *_ in space.slots.values():
        low, high = limits(parameter.constraint)
        if parameter.constraint is constraints.positive_definite:
            low = np.where(np.eye(parameter.shape[-1]), 0, -np.inf)
        elif parameter.constraint is constraints.corr_matrix:
            low, high = -1.0, 1.0
        ends.append([np.broadcast_to(end, parameter.shape).ravel() for end in (low, high)])
    low, high = np.concatenate(ends, axis=1)
    return low, high


def wald_interval(estimate: Any, margin: Any, low: Any, high: Any) -> np.ndarray:
    """estimate ± margin, taken on the log or logit scale where the range has ends."""
    estimate, margin, low, high = (np.asarray(a)[..., None] for a in (estimate, margin, low, high))
    with np.errstate(all="ignore"):
        return moved(estimate, margin * _SIDES * _stretch(estimate, low, high), low, high)


def around(space: Space, estimate: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """The Wald intervals of the flat natural parameters."""
    return on_circle(wald_interval(estimate, margin, *ranges(space)), space.angles)


def on_circle(ends: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Intervals, with the ends of the `angles` in [−π, π]. One that passes ±π has low > high."""
    with np.errstate(invalid="ignore"):
        arcs = np.where(np.diff(ends) >= 2 * np.pi, np.pi * _SIDES, wrapped(ends))
    return np.where(angles[..., None], arcs, ends)


def covers(space: Space, ends: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Whether each interval holds the flat `truth`. That of an angle may pass ±π."""
    truth = space.nearest(truth, np.zeros_like(truth))
    above, below = ends[..., 0] <= truth, truth <= ends[..., 1]
    return np.where(ends[..., 0] > ends[..., 1], above | below, above & below)


def widened(ends: np.ndarray, centre: Any, margin: Any, low: Any, high: Any) -> np.ndarray:
    """Add an independent error of `centre` to an interval about it, on the same scale."""
    centre, margin, low, high = (np.asarray(a)[..., None] for a in (centre, margin, low, high))
    with np.errstate(all="ignore"):
        gap = np.abs(unbounded(ends, low, high) - unbounded(centre, low, high))
        extra = np.hypot(gap, margin * _stretch(centre, low, high)) - gap
        return np.where(np.isinf(gap), ends, moved(ends, extra * _SIDES, low, high))


def unbounded(value: Any, low: Any, high: Any) -> np.ndarray:
    above = np.log(np.where(np.isfinite(low), value - low, 1))
    below = np.log(np.where(np.isfinite(high), high - value, 1))
    return np.where(np.isfinite(low) | np.isfinite(high), above - below, value)


def _stretch(value: Any, low: Any, high: Any) -> np.ndarray:
    """The derivative of `unbounded`."""
    return np.where(np.isfinite(low) | np.isfinite(high), 1 / (value - low) + 1 / (high - value), 1)


def moved(value: Any, step: Any, low: Any, high: Any) -> np.ndarray:
    """`value` after a step on the scale of `unbounded`."""
    line = unbounded(value, low, high) + step
    choices = [low + (high - low) * expit(line), low + np.exp(line), high - np.exp(-line)]
    floored, capped = np.isfinite(low), np.isfinite(high)
    return np.select([floored & capped, floored, capped], choices, line)


def labelled(space: Space, labels: Labels, only: Iterable[str] | None = None) -> dict[int, str]:
    """The flat position and name of each free value. A symmetric matrix has its upper triangle."""
    names = {}
    for name in space.slots if only is None else only:
        slot = space.slots[name]
        shape = slot.parameter.shape
        for offset, index in enumerate(np.ndindex(shape)):
            if not (_symmetric(slot.parameter) and index[-2] > index[-1]):
                names[slot.flat.start + offset] = _label(space, labels, name, shape, index)
    return names


def _label(
    space: Space, labels: Labels, name: str, shape: tuple[int, ...], index: tuple[int, ...]
) -> str:
    if not shape:
        return labels.intercept if name == "intercept" else name
    parts = [str(position) for position in index]
    axis = len(shape) - 1 - len(space.layout.event)
    columns = space.reads.get(name, range(len(labels.x or ())))
    if name.endswith("coef") and labels.x and axis >= 0 and shape[axis] == len(columns):
        parts[axis] = labels.x[columns[index[axis]]]
        if name == "coef" and len(shape) == 1 and parts[0] not in {*space.slots, labels.intercept}:
            return parts[0]
    if labels.y and space.layout.event and name != "weights":
        axes = 2 if _symmetric(space.slots[name].parameter) else 1
        if shape[-axes:] == space.layout.event * axes:
            parts[-axes:] = [labels.y[position] for position in index[-axes:]]
    return f"{name}[{', '.join(parts)}]"
