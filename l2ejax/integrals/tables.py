"""Quantiles and tail probabilities from a table of small cells. This is array code.

Where many values share a table, as under `vmap` over y alone, each costs a binary search.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from l2ejax.execution.arrays import Arr, library, taken

_LEVELS = 256
TIE = 1e-10


class Cells(NamedTuple):
    """Adjoining cells, in each of which the log density is taken as linear."""

    starts: Arr
    lengths: Arr
    points: tuple[Arr, Arr]
    """log f and the probability at two points in each cell."""
    mass: Arr
    level: Arr
    """log f in the middle."""
    tilt: Arr
    """The rise in the log of the integrand across the cell, never exactly 0."""
    rise: Arr
    """The rise in log f across the cell."""

    @classmethod
    def measured(cls, starts: Arr, lengths: Arr, level: Arr, heights: Arr, ratio: Arr) -> "Cells":
        """From log f and the log integrand at pairs of points, each `ratio` times too close."""
        xp = library(level)

        def across(values: Arr) -> Arr:
            change = (values[..., 1::2] - values[..., ::2]) * ratio
            return xp.where(xp.isfinite(change) & (abs(change) > 1e-30), change, 1e-30)

        mass = xp.exp(heights) * xp.repeat(lengths / 2, 2, -1)
        whole, middle = mass[..., ::2] + mass[..., 1::2], (level[..., ::2] + level[..., 1::2]) / 2
        tilt = xp.clip(across(heights), -60, 60)
        return cls(starts, lengths, (level, mass), whole, middle, tilt, across(level))

    def position(self, probability: Arr, beyond: Arr) -> Arr:
        """Where the distribution function reaches `probability`, with mass `beyond` each end."""
        xp = library(self.mass)
        through = xp.cumsum(self.mass, -1)
        total = through[..., -1:]
        target = probability * (total + beyond.sum(-1, keepdims=True)) - beyond[..., :1]
        index = _by_table(xp.searchsorted, through, xp.clip(target, 1e-30, total))
        at = partial(xp.take_along_axis, indices=xp.minimum(index, through.shape[-1] - 1), axis=-1)
        share, tilt = xp.clip(1 - (at(through) - target) / at(self.mass), 0.0, 1.0), at(self.tilt)
        inside = xp.log1p(share * xp.expm1(tilt)) / tilt
        return at(self.starts) + at(self.lengths) * xp.clip(inside, 0.0, 1.0)


def _by_table(function: Callable[[Any, Arr], Arr], table: Any, values: Arr) -> Arr:
    """A function of one table and its values, for each of a batch if there is one."""
    if values.ndim == 1:
        return function(table, values)
    return np.stack([function(taken(table, at), own) for at, own in enumerate(values)])


def _shared(direct: Callable[..., Arr], tabulated: Callable[..., Arr]) -> Callable[..., Arr]:
    """A function of (table, levels) that turns to `tabulated` when many levels share one table."""
    traced = custom_vmap(direct)

    @traced.def_vmap
    def _(size: int, batched: Any, table: Any, level: Arr) -> tuple[Arr, bool]:
        if not any(jax.tree.leaves(batched[0])):
            return tabulated(table, level), True
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        return jax.vmap(direct, axes)(table, level), True

    def function(table: Any, level: Arr) -> Arr:
        if library(table, level) is not np:
            return traced(table, level)
        if level.shape[-1] == 1:
            return direct(table, level[..., 0])[..., None]
        return _by_table(tabulated if level.shape[-1] > _LEVELS else direct, table, level)

    return function


def _points_below(points: tuple[Arr, Arr], level: Arr) -> Arr:
    levels, mass = points
    below = library(mass).where(levels <= level[..., None] + TIE, mass, 0.0)
    return below.sum(-1) / mass.sum(-1)


def _points_table(points: tuple[Arr, Arr], level: Arr) -> Arr:
    xp = library(points)
    levels, mass = taken(points, xp.argsort(points[0]))
    through = xp.append(0.0, xp.cumsum(mass))
    return through[xp.searchsorted(levels, level + TIE, side="right")] / through[-1]


def _cells_below(cells: Cells, level: Arr) -> Arr:
    xp = library(cells)
    position = xp.clip(0.5 + (level[..., None] + TIE - cells.level) / abs(cells.rise), 0.0, 1.0)
    tilt = cells.tilt * xp.sign(cells.rise)
    below = cells.mass / xp.expm1(tilt) * xp.expm1(tilt * position)
    return xp.where(cells.mass > 0, below, 0.0).sum(-1) / cells.mass.sum(-1)


def _cells_table(cells: Cells, level: Arr) -> Arr:
    """Interpolate the log probability against √(top − level), in which it is nearly a parabola."""
    xp, highest = library(cells), cells.level + abs(cells.rise) / 2
    alive = (cells.mass > 0) & (highest > -np.inf)
    top = xp.where(alive, highest, -np.inf).max()
    depth = xp.sort(xp.sqrt(xp.where(alive, top - highest, np.inf)))
    depth = depth[xp.arange(_LEVELS) * (alive.sum() - 1) // (_LEVELS - 1)]
    table = _cells_below(cells, top - depth**2)
    wanted = xp.sqrt(xp.maximum(top - level - TIE, 0.0))
    found = xp.interp(wanted, depth, xp.log(xp.maximum(table, 1e-300)), right=-np.inf)
    return xp.where(wanted > 0, xp.exp(found), 1.0)


points_below = _shared(_points_below, _points_table)
"""((levels, masses) of points, level) → the probability of the points no denser than the level."""
cells_below = _shared(_cells_below, _cells_table)
"""(cells, level) → the probability of the region no denser than the level."""
