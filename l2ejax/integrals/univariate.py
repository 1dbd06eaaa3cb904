"""What the adaptive rules can say of distributions of a scalar y, from their density alone."""

from typing import NamedTuple

import numpy as np

from l2ejax.execution.arrays import Arr, library
from l2ejax.integrals import continuous, counts, gauss_hermite, locate, tables
from l2ejax.integrals.chart import Chart
from l2ejax.integrals.gauss_hermite import GaussHermite
from l2ejax.integrals.locate import SIDES, Curve, finite, joined, merged
from l2ejax.integrals.rule import Rule

Cover = continuous.Panels | counts.Ranges

_PANELS, _ROW_PANELS = 21, 8
"""In a rule that all rows share, and in one that each row needs for itself."""
_CELLS, _ROW_CELLS = 64, 24
_AFIELD = np.geomspace(1.05, 200, 128)
"""Multiples of a mode's reach, close enough for another mode as wide to show at one of them."""


class Univariate(NamedTuple):
    """A batch of distributions. This is array code.

    NumPy's arrays have one axis of distributions, and JAX's describe one alone. After that comes
    an axis of points, whose length is 1 for a single value.
    """

    log_f: Curve
    low: Arr
    """An end of the support: a float, unless it depends on the parameters."""
    high: Arr
    marks: Arr
    """Values of y at which f may have a mode or a kink."""
    discrete: bool
    by_row: bool
    """Whether each row has its own distribution, and so gets fewer nodes."""
    resolution: int
    hermite: GaussHermite | None
    log_stretch: Curve | None
    """log dy/dt, if powers of f are to be those of the density of t."""
    terms: float
    """The most integers that the support can hold, if that is known."""

    def log_power(self, power: Arr) -> Curve:
        """The log of what integrates over y to ∫f^power."""
        if (log_stretch := self.log_stretch) is None:
            return lambda y: power * self.log_f(y)
        return lambda y: power * self.log_f(y) + (power - 1) * log_stretch(y)

    def _panels(self, power: Arr = 1.0, doublings: int = 0, flat: float = 1e-2) -> Cover:
        log_g, marks = self.log_power(power), self.marks
        if self.discrete and self.terms <= counts.FEW:
            low = self.low + library(marks).zeros((*marks.shape[:-1], 1))
            return counts.every_term(low, self.high, max(int(self.terms), 1))

        def cover(marks: Arr, doublings: int) -> Cover:
            count = ((_ROW_PANELS if self.by_row else _PANELS) + 2 * marks.shape[-1]) << doublings
            if self.discrete:
                return counts.panels(log_g, self.low, self.high, marks, count, flat)
            return continuous.panels(log_g, Chart(self.low, self.high), marks, count, power)

        if self.resolution:  # what the first rule lacked may be a whole mode
            marks = joined(marks, self._far_modes(log_g, cover(marks, 0).rule()))
        return cover(marks, self.resolution + doublings)

    def _far_modes(self, log_g: Curve, rule: Rule) -> Arr:
        """On each side, the rule's last high point, and the highest of many beyond its mass."""
        xp, heights = library(rule.y), finite(log_g(rule.y))
        near = rule.pruned(heights).y[..., None, :]
        least, most = near.min(-1, keepdims=True), near.max(-1, keepdims=True)
        y = (most + least) / 2 + SIDES[:, None] * (most - least) / 2 * _AFIELD
        y = xp.round(y) if self.discrete else y
        far = locate.at_highest(y, finite(log_g(merged(y))).reshape(y.shape))
        high = heights > heights.max(-1, keepdims=True) - locate.NEGLIGIBLE / 2
        last = xp.where(high[..., None, :], SIDES[:, None] * rule.y[..., None, :], -np.inf).max(-1)
        return joined(far[..., 0], SIDES * last)

    def rule(self, power: Arr = 1.0, doublings: int = 0) -> tuple[Rule, Arr]:
        """The rule for f^power, and the log of that at its points where they have weight."""
        log_g = self.log_power(power)
        if self.hermite:
            grid = self.hermite.grid(1, self.resolution + doublings)
            rule = gauss_hermite.univariate(log_g, Chart(self.low, self.high), self.marks, grid)
        else:
            rule = self._panels(power, doublings).rule()
        heights = finite(log_g(rule.y))
        return rule.pruned(heights), heights

    def packed_rule(self, power: Arr) -> Arr:
        """The rule for f^power, as one array of floats."""
        return self.rule(power)[0].packed()

    def log_integral(self, power: Arr, doublings: int = 0) -> Arr:
        """log ∫f^power, without derivatives. It is +inf where that diverges."""
        rule, heights = self.rule(power, doublings)
        return rule.log_sum(heights)[..., None]

    def nodes(self) -> tuple[Arr, Arr]:
        """Points and log weights for integrands like f. Weightless points have a finite log f."""
        rule, heights = self.rule()
        return rule.y, rule.completed(heights)

    def log_peak(self) -> Arr:
        """The largest log f or, where f has a pole, its value among typical rows."""
        return self._panels(flat=locate.EXACTLY).log_peak(self.log_f)

    def _cells(self, found: Cover) -> tuple[tables.Cells, Arr]:
        """The cells of some panels, and the mass beyond each end."""
        cells = found.cells(self.log_f, _ROW_CELLS if self.by_row else _CELLS)
        if self.discrete:
            return cells, np.zeros(2)
        rule = found.rule()
        probes = self.log_f(rule.y[..., -4:])
        beyond = finite(rule.completed(probes)[..., -4:-2] + probes[..., :2])
        return cells, library(beyond).exp(beyond)

    def mass_below(self, level: Arr) -> Arr:
        """P(log f(Y) ≤ level)."""
        cells, beyond = self._cells(self._panels())
        if self.discrete:
            return tables.points_below(cells.points, level)
        covered = 1 + beyond.sum(-1, keepdims=True) / cells.mass.sum(-1, keepdims=True)
        return tables.cells_below(cells, level) / covered

    def quantile(self, probability: Arr) -> Arr:
        """The inverse distribution function."""
        return self._quantile(self._panels(), probability)

    def _quantile(self, found: Cover, probability: Arr) -> Arr:
        cells, beyond = self._cells(found)
        return found.point(cells.position(probability, beyond))

    def mean(self) -> Arr:
        """The mean or, where the tails are too heavy for the nodes to give one, the median."""
        found = self._panels()
        rule = found.rule()
        heights = finite(self.log_f(rule.y))
        xp, log_mass = library(heights), rule.completed(heights) + heights
        if xp is np:  # the median costs more than all the rest, and is seldom the answer
            mode = locate.at_highest(rule.y, log_mass)
            if ((average := mean(rule.y, log_mass, mode)) != mode).all():
                return average
        median = self._quantile(found, xp.full_like(heights[..., :1], 0.5))
        return mean(rule.y, log_mass, median)

    def mean_direction(self) -> Arr:
        """That of an angle."""
        rule, heights = self.rule()
        return mean_direction(rule.y, rule.completed(heights) + heights)


def mean(y: Arr, log_mass: Arr, median: Arr) -> Arr:
    """The mean of points or, if too much of it rests on the rarest of them, the `median`."""
    xp, share = library(log_mass), locate.shares(log_mass)
    moment = share * abs(y - median)
    rare = xp.where(share < 1e-10, moment, 0.0).sum(-1, keepdims=True)
    average = (share * y).sum(-1, keepdims=True)
    return xp.where(rare < 0.02 * moment.sum(-1, keepdims=True), average, median)


def mean_direction(y: Arr, log_mass: Arr) -> Arr:
    """The mean direction of angles."""
    xp, share = library(log_mass), locate.shares(log_mass)
    return xp.arctan2(*((share * f(y)).sum(-1, keepdims=True) for f in (xp.sin, xp.cos)))
