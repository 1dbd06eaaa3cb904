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
_BLIND_ROUNDS, _MOST_ROUNDS = 24, 64
_TURNS = np.arange(_BLIND_ROUNDS + 1)[:, None]
_RUNGS = ((np.arange(len(_AROUND)) - 1) % len(_RADII) + _TURNS * 0.618034 % 1) / len(_RADII)
_MAGNITUDES = 2 + np.sinh((4 + _TURNS % 3) * (2 * _RUNGS - 1))
"""The logs of those to try in each round until one has mass. Each round fills others' gaps."""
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
        turn, going, last, _ = state
        centre, top, radius = _columns(last)
        blind = place(np.sign(_AROUND), xp.asarray(_MAGNITUDES)[xp.minimum(turn, _BLIND_ROUNDS)])
        points = joined(marks, xp.where(top > -np.inf, centre + radius * _AROUND, blind))
        points = xp.clip(xp.round(points) if grain else points, *limits)
        heights = finite(height(points))
        best, highest = at_highest(points, heights), heights.max(-1, keepdims=True)

        offset = SIDES[:, None] * (points - best)[..., None, :]
        gaps = xp.where(best == ends, 0.0, xp.where(offset > 0, offset, np.inf).min(-1))
        near, gap = xp.minimum(*_columns(gaps)), xp.maximum(*_columns(gaps))
        level = ((abs(points - best) > gap) | (highest - heights < flat)).all(-1, keepdims=True)
        found = level | (gap <= grain + 4 * eps * abs(best) + 1 / huge)
        gap = xp.where(gap < np.inf, gap, 1e3 * near)  # the best point is the outermost
        again = going & xp.where(highest > -np.inf, ~found, turn < _BLIND_ROUNDS)
        last = xp.where(going, joined(best, highest, gap), last)
        return turn + 1, again, last, heights[..., : marks.shape[-1]]

    ends, going = xp.where(SIDES < 0, *limits), xp.ones((*marks.shape[:-1], 1), bool)
    state = xp.zeros((), int), going, xp.where(going, np.array([0, -np.inf, 0]), 0.0), marks
    _, _, last, marked = repeated(step, state, _MOST_ROUNDS, lambda state: state[1])
    centre, top, radius = _columns(last)
    offset = xp.where(marked > top - NEGLIGIBLE, marks - centre, 0.0)
    return Peak(centre, top, radius, (SIDES[:, None] * offset[..., None, :]).max(-1, initial=0.0))


def _columns(array: Arr) -> list[Arr]:
    """A loop's state compiles sooner as the columns of one array."""
    return [array[..., at : at + 1] for at in range(array.shape[-1])]


def extent(height: Curve, peak: Peak, room: Arr, grain: float, power: Arr) -> tuple[Arr, Arr]:
    """The width of a peak on its two sides, and the distances beyond which no mass is left.

    All four are bracketed together, by grids in the log of the distance, up to `room`. A gradual
    fall is found roughly, and a cliff exactly.

    Args:
        power: That of the density in the height. It deepens the valley before a second mode.
    """
    xp, (eps, huge) = library(peak), precision()
    is_reach = np.array([[False], [True]])
    depth = xp.where(is_reach, NEGLIGIBLE * xp.atleast_1d(power)[..., None, None], 0.5)
    floor = peak.height[..., None, None] - depth

    def step(state: Arr) -> Arr:
        """Its axes are the side, the width or the reach, and then the columns."""
        going, near, far, _ = _columns(state)
        logs = near + (far - near) * _STEPS
        offset = merged(SIDES[:, None, None] * xp.exp(logs), 3)
        excess = finite(height(peak.point + offset)).reshape(logs.shape) - floor
        # The width is where the height first falls, and the reach where the mass last does.
        outer = xp.where((excess <= 0) & (_STEPS > 0), logs, far).min(-1, keepdims=True)
        spacing = (far - near) * _STEPS[1]
        excess += is_reach * xp.maximum(logs - (outer - spacing)[..., :1, :], 0.0)
        inside = xp.where(is_reach, excess > 0, logs < outer - spacing / 2) | (_STEPS == 0)
        inner = xp.where(inside, logs, near).max(-1, keepdims=True)
        outer = xp.minimum(inner + spacing, far)

        next_to = abs(logs - (inner + outer) / 2) < spacing
        sheer = (next_to & (excess < -_CLIFF)).any(-1, keepdims=True)
        high = (next_to & (excess > 4)).any(-1, keepdims=True)
        rough = (outer - inner > 0.4) | (is_reach & sheer & high)
        rough &= (outer - inner > 200 * eps) & (xp.exp(outer) - xp.exp(inner) > grain)
        found = joined(rough, inner, outer, xp.where(sheer | ~is_reach, inner, outer))
        return xp.where(going > 0, found, state)

    room = xp.maximum(room, 1 / huge)
    far = xp.log(room)[..., None, None]
    least = xp.maximum(peak.radius, eps * abs(peak.point) + 1 / huge)[..., None, None]
    near = xp.minimum(xp.log(xp.maximum(is_reach * peak.known[..., None, None], least)), far)
    state = joined(np.ones(1), near, far, far)
    found = repeated(step, state, _MOST_ROUNDS, lambda state: state[..., 0] > 0)[..., 3:]
    found = xp.where(found < far - 2000 * eps, xp.exp(found), room[..., None, None])
    return found[..., 0, 0], found[..., 1, 0]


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
