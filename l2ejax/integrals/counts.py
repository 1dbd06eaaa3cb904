"""Sums over the integers, from a few terms in each of some adaptive panels.

A short panel is summed term by term. A long one uses the integers nearest its Gauss points, with
weights that sum polynomials exactly. The summand is never evaluated between integers.
This is array code.
"""

from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from l2ejax.execution.arrays import Arr, library
from l2ejax.integrals import locate
from l2ejax.integrals.chart import is_finite
from l2ejax.integrals.locate import SIDES, Curve, joined, merged
from l2ejax.integrals.rule import Rule
from l2ejax.integrals.tables import Cells

ORDER = 12
"""Terms in a panel."""

FEW = 10 * ORDER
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


def _panel_rule(length: Arr) -> tuple[Arr, Arr]:
    """Integers in [0, length) and weights for a sum over that range, along a new last axis."""
    xp, (nodes, squeeze, series) = library(length), _constants()
    if xp is np and (length <= ORDER).all():
        return np.arange(ORDER), 1.0 * (np.arange(ORDER) < length[..., None])
    size = xp.maximum(length, ORDER)[..., None]
    offset = xp.floor((size + nodes * xp.sqrt(size**2 - squeeze)) / 2)
    x = (2 * offset + 1) / size - 1
    at_nodes = reduce(lambda total, term: total / size**2 + term, series[::-1], 0.0) * size / 2
    # Lagrange's basis on the integers, at the Gauss nodes, with the axes (integer, node)
    gaps = nodes - x[..., None]
    gaps = xp.where(gaps == 0, 1e-20, gaps)
    above = ((gaps.prod(-2) * at_nodes)[..., None, :] / gaps).sum(-1)
    below = (x[..., None, :] - x[..., None] + np.eye(ORDER)).prod(-2)
    return offset, xp.where(size > ORDER, above / below, offset < length[..., None])


class Ranges(NamedTuple):
    """Ranges of integers, in order, that hold the mass of a summand."""

    starts: Arr
    lengths: Arr
    mode: Arr

    def point(self, position: Arr) -> Arr:
        """The integer k whose interval (k, k + 1] holds the position."""
        xp = library(position)
        return xp.maximum(xp.ceil(position - 1e-9) - 1, self.starts[..., :1])

    def rule(self) -> Rule:
        """The terms of every panel."""
        offset, weight = _panel_rule(self.lengths)
        return Rule(merged(self.starts[..., None] + offset), merged(library(weight).log(weight)))

    def cells(self, log_f: Curve, count: int) -> Cells:
        """`count` cells in each panel, measured at two integers: exactly, if they have no more."""
        xp = library(self.lengths)
        if xp is np:
            count = int(np.fmin(count, self.lengths.max() // 2 + 1))
        cuts = xp.floor(self.lengths[..., None] * np.arange(count + 1) / count)
        starts, lengths = merged(self.starts[..., None] + cuts[..., :-1]), merged(xp.diff(cuts))
        margin = xp.floor(lengths * (1 - 3**-0.5) / 2)
        apart = xp.maximum(lengths - 1 - 2 * margin, 0)
        level = locate.finite(
            log_f(merged(xp.stack([starts + margin, starts + margin + apart], -1)))
        )
        return Cells.measured(starts, lengths, level, level, lengths / xp.maximum(apart, 1))

    def log_peak(self, log_f: Curve) -> Arr:
        """The largest log f."""
        return locate.finite(log_f(joined(self.rule().y, self.mode))).max(-1, keepdims=True)


def every_term(low: Arr, high: Arr, terms: int) -> Ranges:
    """The whole of a support that has no more than so many `terms`."""
    starts = low + np.arange(0.0, terms, ORDER)
    return Ranges(starts, library(starts).clip(high + 1 - starts, 0, ORDER), starts[..., :1])


def holding_all(log_f: Curve, low: np.ndarray) -> float:
    """The number of terms from `low` that leave nothing of any distribution, if they are `FEW`."""
    terms = np.exp(log_f(low + np.arange(FEW + 1.0)))
    left = terms[..., ::-1].cumsum(-1)
    if not (abs(left[..., -1] - 1) < 1e-8).all():
        return np.inf
    return float((left > np.exp(-locate.NEGLIGIBLE - 2)).sum(-1).max())


def panels(log_g: Curve, low: Arr, high: Arr, marks: Arr, count: int, flat: float) -> Ranges:
    """Cover the mass of g with `count` panels, some of which meet at its mode and the marks.

    The terms at a finite end, where counts are often inflated, have a further panel to themselves.
    """
    xp, (eps, _) = library(marks), locate.precision()
    first, last = xp.atleast_1d(xp.maximum(low, -0.25 / eps), xp.minimum(high, 0.25 / eps))
    origin, second = xp.where(is_finite(low), first, 0.0), xp.minimum(first + 1, last)
    limits = second, xp.maximum(last - 1, second)

    def place(signs: Arr, logs: Arr) -> Arr:
        return origin + signs * xp.exp(logs)

    marks = xp.clip(xp.round(xp.nan_to_num(marks)), *limits)
    peak = locate.climb(log_g, place, marks, limits, 1.0, flat)
    room = xp.where(SIDES < 0, peak.point - limits[0], limits[1] - peak.point)
    _, reach = locate.extent(lambda k: log_g(xp.round(k)), peak, room, 1.0, 1.0)

    def error(edges: Arr) -> Arr:
        lengths = xp.diff(edges)
        size = xp.maximum(lengths, ORDER)[..., None]
        offset = np.arange(len(_PROBES)) + xp.round((size - len(_PROBES)) * _PROBES)
        heights = log_g(merged(edges[..., :-1, None] + offset)) - peak.height
        rough = locate.roughness(2 * offset / (size - 1) - 1, heights.reshape(offset.shape))
        return xp.where(lengths > ORDER, lengths * rough, -1.0)

    def middle(start: Arr, end: Arr) -> Arr:
        near, far = start - origin, end - origin
        cut = xp.where((near > 0) & (far > 8 * near), xp.sqrt(near * far), (near + far) / 2)
        return xp.floor(origin + cut)

    head = xp.minimum(first + ORDER, last + 1)
    foot = xp.maximum(last + 1 - ORDER, head)
    ends = xp.clip(peak.point + SIDES * (xp.ceil(reach) + 1), head, foot)
    start, end = ends[..., :1], ends[..., 1:]
    edges = xp.minimum(start + ORDER * np.arange(count + 1), end)  # every term, if they all fit
    short = edges[..., -1:] == end
    if xp is not np or not short.all():
        inner = xp.clip(joined(peak.point, marks), start, end)
        halves = middle(start, inner[..., :1]), middle(inner[..., :1], end)
        seeds = joined(start, *halves, inner, end)
        seeds = seeds[..., np.minimum(np.arange(count + 1), seeds.shape[-1] - 1)]
        edges = locate.subdivide(error, middle, xp.where(short, edges, seeds), count)
    starts, lengths = joined(first, edges[..., :-1]), joined(head - first, xp.diff(edges))
    if not isinstance(high, float) or high < np.inf:
        starts, lengths = joined(starts, foot), joined(lengths, last + 1 - foot)
    return Ranges(starts, lengths, peak.point)
