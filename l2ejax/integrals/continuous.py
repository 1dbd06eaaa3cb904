"""Adaptive Gauss–Legendre panels on the line, a half-line or an interval. This is array code.

The support is mapped to the line (z), and each side of the integrand's mode is compressed twice by
sinh (s), so that a few panels in s span a narrow peak and a heavy tail alike.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from l2ejax.execution.arrays import Arr, library
from l2ejax.integrals import locate
from l2ejax.integrals.chart import Chart
from l2ejax.integrals.locate import SIDES, Curve, joined, merged
from l2ejax.integrals.rule import Rule, Tails
from l2ejax.integrals.tables import Cells

ORDER = 10
"""Nodes in a panel."""

_PROBES = np.cos(np.linspace(np.pi, 0, 9)) * (1 - 1e-9)
_POWER_LAW = 150.0
"""This far from the mode in z, a tail at a mapped end is taken to be a power law."""


@cache
def _legendre() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes and weights on [−1, 1], and the matrix that differentiates values at the nodes."""
    nodes, weights = np.polynomial.legendre.leggauss(ORDER)
    gaps = nodes[:, None] - nodes + np.eye(ORDER)
    derivative = gaps.prod(1)[:, None] / gaps.prod(1) / gaps
    return nodes, weights, derivative - np.diag(derivative.sum(1))


def _spread(edges: Arr, points: np.ndarray) -> Arr:
    """Points of [−1, 1] in each panel, along one axis."""
    starts, ends = edges[..., :-1, None], edges[..., 1:, None]
    return merged(starts + (ends - starts) * ((1 + points) / 2))


class Bell(NamedTuple):
    """Where an integrand has its mass in z. The last three have an axis of the two sides."""

    chart: Chart
    mode: Arr
    top: Arr
    width: Arr
    reach: Arr
    """The distance from the mode to the outer edges."""
    cut_short: Arr
    """Whether mass remains beyond them."""

    @classmethod
    def of(cls, height: Curve, chart: Chart, marks: Arr, power: Arr = 1.0) -> "Bell":
        """From the log of the integrand and some marks, both in z."""
        xp, peak, (low, high) = library(marks), chart.peak(height, marks), chart.limits()
        room = xp.where(SIDES < 0, peak.point - low, high - peak.point)
        room = xp.where(chart.either, xp.minimum(room, _POWER_LAW), room)
        width, reach = locate.extent(height, peak, room, 0.0, power)
        return cls(chart, peak.point, peak.height, width, reach, reach >= room)

    def by_side(self, lower: Arr, upper: Arr) -> Arr:
        """One of the chart's values for each side."""
        return library(self.mode).where(SIDES < 0, lower, upper)

    def stretch(self, s: Arr) -> tuple[Arr, Arr]:
        """The offset in z from the mode at s, and its derivative."""
        xp = library(s, self.width)
        scale, half = xp.where(s < 0, self.width[..., :1], self.width[..., 1:]), xp.exp(s / 2)
        grown = xp.exp(half - 1 / half)
        return scale * (grown - 1 / grown) / 2, scale * (grown + 1 / grown) * (half + 1 / half) / 4

    def compress(self, offset: Arr) -> Arr:
        """The s of an offset in z from the mode."""
        xp = library(offset)

        def arcsinh(x: Arr) -> Arr:
            return xp.log(x + xp.where(x > 1e15, x, xp.sqrt(1 + x * x)))

        scaled = abs(offset) / xp.where(offset < 0, self.width[..., :1], self.width[..., 1:])
        return 2 * xp.sign(offset) * arcsinh(arcsinh(scaled) / 2)


class Panels(NamedTuple):
    """Panels that hold the mass of an integrand."""

    bell: Bell
    edges: Arr
    """In s."""

    def point(self, s: Arr) -> Arr:
        """y at s."""
        return self.bell.chart.rounded(self.bell.mode, self.bell.stretch(s)[0])[0]

    def rule(self) -> Rule:
        """The nodes of every panel, and the probes of the tails."""
        nodes, weights, derivative = _legendre()
        xp, bell = library(self.edges), self.bell
        chart, mode, _, _, reach, cut_short = bell
        offset, slope = bell.stretch(_spread(self.edges, nodes))
        inward = xp.where(chart.either, reach - 1, reach / 2)
        y, error = chart.rounded(mode, joined(offset, SIDES * reach, SIDES * inward))

        by_panel = *offset.shape[:-1], -1, ORDER
        slope = (slope * xp.exp(chart.log_slope(mode + offset))).reshape(by_panel)
        weight = weights * slope * xp.diff(self.edges)[..., None] / 2
        # Floats are sparse at 1e9 ± 1. This cancels the rounding of the nodes to first order.
        change = (weights * error[..., :-4].reshape(by_panel)) @ derivative
        weight -= xp.where((abs(change) < weight).all(-1, keepdims=True), change, 0.0)
        log_weight = joined(xp.log(merged(weight)), np.full(4, -np.inf))

        centre, bounded = chart.point(mode), bell.by_side(chart.has_low, chart.has_high)
        origin = xp.where(bounded, bell.by_side(chart.low, chart.high), centre)
        outer, inner = abs(y[..., -4:-2] - origin), abs(y[..., -2:] - origin)
        tails = Tails(
            cut_short,
            xp.where(cut_short, xp.log(outer), 0.0),
            xp.where(cut_short, xp.log(inner), 1.0),
            xp.where(cut_short & bounded, xp.log1p(SIDES * error[..., -4:-2] / outer), 0.0),
        )
        return Rule(y, log_weight, bounded & (outer < 0.1 * abs(centre - origin)), tails)

    def cells(self, log_f: Curve, count: int) -> Cells:
        """`count` equal cells in each panel, measured at their two Gauss points."""
        xp, chart = library(self.edges), self.bell.chart
        edges = joined(
            _spread(self.edges, np.linspace(-1, 1, count + 1)[:-1]), self.edges[..., -1:]
        )
        offset, slope = self.bell.stretch(_spread(edges, SIDES / np.sqrt(3)))
        z = self.bell.mode + offset
        level = locate.finite(log_f(chart.point(z)))
        heights = level + xp.log(slope) + chart.log_slope(z)
        return Cells.measured(edges[..., :-1], abs(xp.diff(edges)), level, heights, np.sqrt(3))

    def log_peak(self, log_f: Curve) -> Arr:
        """The largest log f or, for a density with a pole, log f at its mode in z."""
        xp, chart, mode = library(self.edges), self.bell.chart, self.bell.mode

        def level(z: Arr) -> Arr:
            return log_f(chart.point(z))

        z, top, *_ = chart.peak(level, mode + self.bell.stretch(self.edges)[0], locate.EXACTLY)
        near = level(joined(mode, z + xp.sign(mode - z)))
        low, high = chart.limits()
        at_end = chart.either & ((z < low + 1) | (z > high - 1) | (abs(z - mode) > _POWER_LAW))
        return xp.where(at_end & (top > near[..., 1:] + 1e-3), near[..., :1], top)


def panels(log_g: Curve, chart: Chart, marks: Arr, count: int, power: Arr = 1.0) -> Panels:
    """Cover the mass of g with `count` panels, some of which meet at its mode and the marks."""
    xp, height, marks = library(marks), chart.height(log_g), chart.invert(marks)
    bell = Bell.of(height, chart, marks, power)
    reach, log_size = bell.reach, bell.top + xp.log(bell.width.max(-1, keepdims=True))

    def error(edges: Arr) -> Arr:
        offset, slope = bell.stretch(_spread(edges, _PROBES))
        heights = height(bell.mode + offset) + xp.log(slope) - log_size
        heights = heights.reshape(*edges.shape[:-1], -1, len(_PROBES))
        return xp.diff(edges) * locate.roughness(_PROBES, heights)

    inner = xp.clip(marks - bell.mode, -reach[..., :1], reach[..., 1:])
    s, each = bell.compress(joined(SIDES * reach, inner)), (count - marks.shape[-1]) // 4
    even = np.arange(-each, each + 1) / each
    edges = joined(abs(even) * xp.where(even < 0, s[..., :1], s[..., 1:2]), s[..., 2:])
    return Panels(bell, locate.subdivide(error, lambda start, end: (start + end) / 2, edges, count))
