"""Sums over the integers, from a few terms in each of some adaptive panels.

A short panel is summed term by term. A long one uses the integers nearest its Gauss points, with
weights that sum polynomials exactly. The summand is never evaluated between integers.
"""

from functools import cache, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from l2ejax.integrals import locate
from l2ejax.integrals.chart import is_finite
from l2ejax.integrals.locate import NEGLIGIBLE, SIDES, Curve
from l2ejax.integrals.rule import Rule
from l2ejax.integrals.tables import Cells

ORDER = 12
"""Terms in a panel."""

_FEW = 10 * ORDER
"""A support this short has no more terms than adaptive panels would, so it is summed whole."""
_PROBES = (1 + np.cos(np.linspace(np.pi, 0, 9))) / 2
_MIDPOINT = (1, -1 / 6, 7 / 360, -31 / 15120, 127 / 604800, -73 / 3421440)
"""The series of x / sinh x, which turns an integral into a sum over midpoints (Euler–Maclaurin)."""


@cache
def _constants() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gauss nodes; how they move in a short panel; their weights' series in 1 / length²."""
    legendre = np.polynomial.legendre
    nodes, weights = legendre.leggauss(ORDER)
    squeeze = ORDER**2 - ((2 * np.arange(ORDER) + 1 - ORDER) / nodes) ** 2
    basis = np.linalg.inv(legendre.legvander(nodes, ORDER - 1))
    series = [
        factor * legendre.legval(nodes, legendre.legder(basis, 2 * order)) @ weights
        for order, factor in enumerate(_MIDPOINT)
    ]
    return nodes, squeeze, np.array(series)


def panel_rule(length: Array) -> tuple[Array, Array]:
    """Integers in [0, length) and weights for a sum over that range, for each of the lengths."""
    nodes, squeeze, series = _constants()
    size = jnp.maximum(length, ORDER)[:, None]
    offset = jnp.floor((size + nodes[None] * jnp.sqrt(size**2 - squeeze[None])) / 2)
    x = (2 * offset + 1) / size - 1
    at_nodes = (
        reduce(lambda total, term: total / size**2 + term[None], series[::-1], 0.0) * size / 2
    )
    # Lagrange's basis on the integers, at the Gauss nodes: (panel, integer, node, other integer)
    same = np.eye(ORDER, dtype=bool)[None]
    above = jnp.where(same[:, :, None], 1.0, nodes[None, None, :, None] - x[:, None, None]).prod(-1)
    below = jnp.where(same, 1.0, x[:, :, None] - x[:, None]).prod(-1)
    weight = (above * at_nodes[:, None]).sum(-1) / below
    return offset, jnp.where(size > ORDER, weight, offset < length[:, None])


class Ranges(NamedTuple):
    """Ranges of integers that hold the mass of a summand."""

    starts: Array
    lengths: Array
    mode: Array

    def point(self, position: Array) -> Array:
        """The integer k whose interval (k, k + 1] holds the position."""
        return jnp.maximum(jnp.ceil(position - 1e-9) - 1, self.starts[0])

    def rule(self) -> Rule:
        """The terms of every panel."""
        offset, weight = panel_rule(self.lengths)
        return Rule((self.starts[:, None] + offset).ravel(), jnp.log(weight).ravel())

    def cells(self, log_f: Curve, count: int) -> Cells:
        """`count` cells in each panel, measured at two integers: exactly, if they have no more."""
        starts, lengths = lax.sort((self.starts, self.lengths), num_keys=1)
        cuts = jnp.floor(lengths[:, None] * np.linspace(0, 1, count + 1)[None])
        starts, lengths = (starts[:, None] + cuts[:, :-1]).ravel(), jnp.diff(cuts).ravel()
        margin = jnp.floor(lengths * (1 - 3**-0.5) / 2)
        apart = jnp.maximum(lengths - 1 - 2 * margin, 0)
        level = locate.finite(log_f(jnp.stack([starts + margin, starts + margin + apart], axis=1)))
        return Cells.measured(starts, lengths, level, level, lengths / jnp.maximum(apart, 1))


def panels(log_g: Curve, low: Any, high: Any, marks: Array, splits: Any, capacity: int) -> Ranges:
    """Cover the mass of g with panels that meet at its mode and the marks, then add `splits`.

    The terms at a finite end, where counts are often inflated, have a panel to themselves.
    """
    if not isinstance(high - low, Array) and high - low < _FEW:
        starts = jnp.arange(low, high + 1, ORDER, float)
        return Ranges(starts, jnp.minimum(high + 1 - starts, ORDER), starts[0])
    eps, _ = locate.precision()
    first = jnp.maximum(jnp.asarray(low, marks.dtype), -0.25 / eps)
    last = jnp.minimum(jnp.asarray(high, marks.dtype), 0.25 / eps)
    origin = jnp.where(is_finite(low), first, 0.0)
    limits = jnp.minimum(first + 1, last), jnp.maximum(last - 1, jnp.minimum(first + 1, last))

    def height(k: Array) -> Array:
        return log_g(jnp.round(k))

    def probe(k: Array) -> tuple[Array, Array]:
        here, after = height(jnp.stack([k, k + 1]))
        return here, after - here

    def place(logs: np.ndarray) -> Array:
        return jnp.clip(origin + SIDES * np.exp(np.minimum(logs, 40)), *limits)

    marks = jnp.clip(jnp.round(marks), *limits)
    best, top, heights = locate.survey(height, place, marks)
    mode, top = locate.climb(probe, best, top, limits, grain=0.5)
    mode = jnp.round(mode)
    least = jnp.full(2, 0.25, marks.dtype)
    room = jnp.maximum(SIDES * (jnp.stack(limits) - mode), least)
    known = jnp.where(heights > top - NEGLIGIBLE, marks - mode, 0.0)
    _, reach = locate.extent(lambda offset: height(mode + offset), top, least, room, known, 0.5)

    head = jnp.minimum(first + ORDER, last + 1)
    foot = jnp.maximum(last + 1 - ORDER, head)
    start, end = jnp.clip(mode + SIDES * (jnp.ceil(reach) + 1), head, foot)
    edges = jnp.sort(jnp.clip(jnp.append(marks, jnp.stack([start, mode, end])), start, end))

    def error(starts: Array, ends: Array) -> Array:
        size = jnp.maximum(ends - starts, ORDER)[:, None]
        offset = np.arange(len(_PROBES))[None] + jnp.round((size - len(_PROBES)) * _PROBES[None])
        rough = locate.roughness(2 * offset / (size - 1) - 1, log_g(starts[:, None] + offset) - top)
        return jnp.where(ends - starts > ORDER, size[:, 0] * rough, -1.0)

    def middle(start: Array, end: Array) -> Array:
        near, far = start - origin, end - origin
        cut = jnp.where((near > 0) & (far > 8 * near), jnp.sqrt(near * far), (near + far) / 2)
        return jnp.floor(origin + cut)

    starts, ends = locate.subdivide(error, middle, edges, splits, capacity)
    starts, ends = jnp.append(first, starts), jnp.append(head, ends)
    if is_finite(high) is not False:
        starts, ends = jnp.append(starts, foot), jnp.append(ends, last + 1)
    return Ranges(starts, ends - starts, mode)
