"""Find where functions of one variable have their mass, knowing nothing of their units.

This is array code. Every array has the axes of a batch of functions, and then one of points, whose
length is 1 for a single value. Each search takes a few rounds of many points, and no derivatives.
Heights are logarithms, and one that is not finite counts as no mass.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from l2ejax.execution.arrays import Arr, library, repeated

Curve = Callable[[Arr], Arr]
"""A batch of functions, each applied to its own points along the last axis."""

NEGLIGIBLE = 28.0
"""How far the log of an integrand falls below its peak before the rest is ignored."""
EXACTLY = 1e-10
"""How far below its top a peak may be left when that height is the answer."""
SIDES = np.array([-1.0, 1.0])

_RADII = np.append(5.0 ** np.arange(-9, 0), np.arange(1, 23)) / 22
"""Shares of an interval. The small ones soon confirm a centre that is already the mode."""
_AROUND = np.concatenate([[0], -_RADII, _RADII])
_RUNGS = (np.arange(len(_AROUND)) - 1) % len(_RADII)
_GOLDEN = 0.6180339887498949
_BLIND_ROUNDS, _MOST_ROUNDS = 24, 64
_STEPS = np.linspace(0, 1, 32)
_CLIFF = 100.0
"""Nats below the negligible. A function that falls there at once has an edge."""
_ROUGHEST = 300.0
"""Panels whose errors are within this factor of the worst are split in the same round."""


def precision() -> tuple[float, float]:
    """The relative spacing of floats, and the largest magnitude at which nodes are placed."""
    info = np.finfo(jax.dtypes.canonicalize_dtype(float))
    return float(info.eps), float(info.max) ** 0.65


def finite(height: Arr) -> Arr:
    """Replace NaN and +inf by −inf."""
    return library(height).where(height < np.inf, height, -np.inf)


def joined(*arrays: Arr) -> Arr:
    """Concatenate along the last axis, and broadcast along the others."""
    xp = library(arrays)
    batch = np.broadcast_shapes(*(each.shape[:-1] for each in arrays))
    return xp.concatenate([xp.broadcast_to(each, (*batch, each.shape[-1])) for each in arrays], -1)


def merged(array: Arr, axes: int = 2) -> Arr:
    """With the last few axes as one."""
    return array.reshape(*array.shape[:-axes], -1)


def at_highest(values: Arr, heights: Arr) -> Arr:
    """The first of the values whose height is greatest."""
    return library(values).take_along_axis(values, heights.argmax(-1, keepdims=True), -1)


def shares(heights: Arr) -> Arr:
    """exp(heights), scaled to sum to 1."""
    terms = library(heights).exp(heights - heights.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


class Peak(NamedTuple):
    """A local maximum."""

    point: Arr
    height: Arr
    radius: Arr
    """The distance to the points beside it that were tried."""
    known: Arr
    """On each side, the distance to the furthest mark that has mass."""


def climb(
    height: Curve,
    place: Callable[[Arr, Arr], Arr],
    marks: Arr,
    limits: tuple[Arr, Arr],
    grain: float,
    flat: float,
) -> Peak:
    """Try the marks and points of all magnitudes, then ever finer grids about the best point.

    Args:
        place: From signs and logs of magnitudes to points.
        grain: 1 for a function of the integers, and otherwise 0.
        flat: The search ends when the points beside the best are lower by no more than this.
    """
    xp, (eps, huge) = library(marks), precision()

    def step(state: tuple) -> tuple:
        turn, going, centre, top, radius, _ = state
        rungs = (_RUNGS + turn * _GOLDEN % 1) / len(_RADII)
        blind = place(np.sign(_AROUND), 2 + xp.sinh((4 + turn % 3) * (2 * rungs - 1)))
        points = joined(marks, xp.where(top > -np.inf, centre + radius * _AROUND, blind))
        points = xp.clip(xp.round(points) if grain else points, *limits)
        heights = finite(height(points))
        best, highest = at_highest(points, heights), heights.max(-1, keepdims=True)

        offset = points - best
        left = xp.where(offset < 0, -offset, np.inf).min(-1, keepdims=True)
        right = xp.where(offset > 0, offset, np.inf).min(-1, keepdims=True)
        left, right = xp.where(best > limits[0], left, 0), xp.where(best < limits[1], right, 0)
        gap = xp.maximum(left, right)
        lowest = xp.where(abs(offset) <= gap, heights, np.inf).min(-1, keepdims=True)
        found = (highest - lowest < flat) | (gap <= grain + 4 * eps * abs(best) + 1 / huge)
        gap = xp.where(gap < np.inf, gap, 1e3 * xp.minimum(left, right))  # it is the last point
        again = xp.where(highest > -np.inf, ~found, turn < _BLIND_ROUNDS)
        kept = map(xp.where, [going] * 3, (best, highest, gap), (centre, top, radius))
        return turn + 1, going & again, *kept, heights[..., : marks.shape[-1]]

    zero = xp.zeros((*marks.shape[:-1], 1))
    state = xp.zeros(()), zero == 0, zero, zero - np.inf, zero, xp.zeros_like(marks)
    _, _, centre, top, radius, marked = repeated(step, state, _MOST_ROUNDS, lambda state: state[1])
    offset = xp.where(marked > top - NEGLIGIBLE, marks - centre, 0.0)
    return Peak(centre, top, radius, (SIDES[:, None] * offset[..., None, :]).max(-1, initial=0.0))


def extent(height: Curve, peak: Peak, room: Arr, grain: float, power: Arr) -> tuple[Arr, Arr]:
    """The width of a peak on its two sides, and the distances beyond which no mass is left.

    All four are bracketed together, by grids in the log of the distance, up to `room`. A gradual
    fall is found roughly, and a cliff exactly.

    Args:
        power: That of the density in the height. It deepens the valley before a second mode.
    """
    xp, (eps, huge) = library(peak), precision()
    least = xp.maximum(peak.radius, eps * abs(peak.point) + 1 / huge)
    is_reach = np.array([False, True])
    depth = xp.where(is_reach, NEGLIGIBLE * power, 0.5) - peak.height

    def step(state: tuple) -> tuple:
        """The logs of the brackets have the axes (side, width or reach)."""
        going, near, far, _ = state
        logs = near[..., None] + (far - near)[..., None] * _STEPS
        offset = merged(SIDES[:, None, None] * xp.exp(logs), 3)
        excess = finite(height(peak.point + offset)).reshape(logs.shape) + depth[..., None, :, None]
        width = xp.where(excess > 0, logs, logs[..., :1])[..., :1, :].max(-1, keepdims=True)
        excess = excess + is_reach[:, None] * xp.maximum(logs - width, 0.0)

        outside = (excess <= 0) & (_STEPS > 0)
        around = outside.argmax(-1, keepdims=True) + np.array([-1, 0])
        ends, levels = (xp.take_along_axis(each, around, -1) for each in (logs, excess))
        ends = xp.where(outside.any(-1, keepdims=True), ends, far[..., None])
        inner, outer, sheer = ends[..., 0], ends[..., 1], levels[..., 1] < -_CLIFF
        rough = (outer - inner > 0.4) | (sheer & (levels[..., 0] > 4) & is_reach)
        rough &= (outer - inner > 200 * eps) & (xp.exp(outer) - xp.exp(inner) > grain)
        found = inner, outer, xp.where(sheer | ~is_reach, inner, outer)
        return going & rough, *map(xp.where, [going] * 3, found, state[1:])

    near = xp.where(is_reach, xp.maximum(peak.known, least)[..., None], least[..., None])
    room = xp.maximum(room, 1 / huge)
    far = xp.log(room)[..., None] + xp.zeros_like(near)
    state = xp.ones(near.shape, bool), xp.minimum(xp.log(near), far), far, far
    found = repeated(step, state, _MOST_ROUNDS, lambda state: state[0])[3]
    found = xp.where(found < far, xp.exp(found), room[..., None])
    return found[..., 0], found[..., 1]


def subdivide(error: Curve, middle: Callable[[Arr, Arr], Arr], edges: Arr, count: int) -> Arr:
    """Split the worst of the panels between the `edges`, round by round, until there are `count`.

    A panel whose `error` is negative is left whole. The edges are returned in order, and the last
    one is repeated for any panels that were not needed.
    """
    xp, slots = library(edges), np.arange(count)

    def step(state: tuple) -> tuple:
        edges = state[1]
        starts, ends, last = edges[..., :-1], edges[..., 1:], edges[..., -1:]
        used = ends > starts
        errors = xp.where(used, error(edges) + 1e-12, -1.0)
        spare = count - used.sum(-1, keepdims=True)
        rough = (errors > 0) & (errors * _ROUGHEST >= errors.max(-1, keepdims=True))
        cuts = xp.where(rough, middle(starts, ends), last)
        cuts = xp.where(slots < spare, xp.take_along_axis(cuts, xp.argsort(-errors), -1), last)
        edges = xp.sort(xp.concatenate([xp.where(used, starts, last), cuts, last], -1))
        splits = rough.sum(-1, keepdims=True)
        return (splits > 0) & (splits < spare), edges[..., : count + 1]

    edges = xp.sort(edges[..., np.minimum(np.arange(count + 1), edges.shape[-1] - 1)])
    state = xp.ones(edges[..., :1].shape, bool), edges
    return repeated(step, state, count, lambda state: state[0])[1]


def roughness(points: Arr, heights: Arr) -> Arr:
    """The two highest divided differences of exp(heights), along the last axis of `points`."""
    xp = library(heights)
    gaps = points[..., :, None] - points[..., None, :] + np.eye(points.shape[-1])
    terms = xp.exp(xp.minimum(finite(heights), 60.0)) / gaps.prod(-1)
    return abs(terms.sum(-1)) + abs((terms * points).sum(-1))
