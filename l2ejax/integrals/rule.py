"""Nodes and weights, and the differentiable sum over them. This is array code."""

from typing import NamedTuple

import jax
import numpy as np

from l2ejax.execution.arrays import Arr, library
from l2ejax.integrals.chart import Chart
from l2ejax.integrals.locate import finite, joined

_WEIGHTLESS = 60.0
_SLOWEST_DECAY = 1e-9


class Tails(NamedTuple):
    """What lies beyond the last node on each side, taken to follow a power law.

    Each has a last axis of the two sides. A distance is from the finite end, or else from the mode.
    """

    present: Arr
    """Whether the side has mass beyond its last node."""
    outer: Arr
    """The log of the distance of the outer probe."""
    inner: Arr
    overlap: Arr
    """The log of the distance of the rule's edge over that of the outer probe."""


class Rule(NamedTuple):
    """∫g ≈ Σ exp(log_weight)·g(y), along the last axis of the weights.

    With `tails`, the last four points are their outer probes and then their inner ones.
    """

    y: Arr
    log_weight: Arr
    anchored: Arr | None = None
    """Whether there is mass close to each end, so that the nodes must move with it."""
    tails: Tails | None = None

    def packed(self) -> Arr:
        """As one array of floats."""
        return joined(*jax.tree.leaves(self))

    @classmethod
    def unpacked(cls, flat: Arr, anchored: bool, tails: bool) -> "Rule":
        """The inverse of `packed`, for one rule that has these parts."""
        count = len(flat) // 2 - anchored - 4 * tails
        pairs = flat[2 * count :].reshape(-1, 2)
        return cls(
            flat[:count],
            flat[count : 2 * count],
            pairs[0] > 0 if anchored else None,
            Tails(pairs[1] > 0, *pairs[2:]) if tails else None,
        )

    def pruned(self, log_g: Arr) -> "Rule":
        """Move the points without mass onto the heaviest, where derivatives are finite."""
        xp, terms = library(log_g), finite(log_g + self.log_weight)
        stay = alive = terms > terms.max(-1, keepdims=True) - _WEIGHTLESS
        if self.tails is not None:
            stay = joined(alive[..., :-4], self.tails.present, self.tails.present)
        own = (..., *[None] * (self.y.ndim - terms.ndim))
        heaviest = xp.take_along_axis(self.y, terms.argmax(-1, keepdims=True)[own], terms.ndim - 1)
        return self._replace(
            y=xp.where(stay[own], self.y, heaviest),
            log_weight=xp.where(alive, self.log_weight, -np.inf),
        )

    def following(self, low: Arr, high: Arr) -> "Rule":
        """One rule, with the derivatives that it has from ends that are parameters."""
        xp = library(low, high)
        if self.anchored is None or xp is np:
            return self
        chart = Chart(low, high)
        held_low, held_high, span = jax.lax.stop_gradient((chart.low, chart.high, chart.span))
        lower = xp.where(self.anchored[0], chart.low - held_low, 0.0)
        upper = xp.where(self.anchored[1], chart.high - held_high, 0.0)
        growth = xp.where(chart.both, (upper - lower) / span, 0.0)
        shift = xp.where(chart.both, lower + growth * (self.y - held_low), lower + upper)
        stretch, tails = xp.log1p(growth), self.tails
        tails = tails and tails._replace(outer=tails.outer + stretch, inner=tails.inner + stretch)
        return self._replace(y=self.y + shift, log_weight=self.log_weight + stretch, tails=tails)

    def completed(self, log_g: Arr) -> Arr:
        """The log weights, with each tail's mass on its outer probe: +inf if that diverges."""
        if self.tails is None:
            return self.log_weight
        xp, (present, outer, inner, overlap) = library(log_g), self.tails
        decay = (log_g[..., -2:] + inner - log_g[..., -4:-2] - outer) / abs(inner - outer)
        converges = decay > _SLOWEST_DECAY
        decay = xp.where(converges, decay, 1.0)
        tail = xp.where(converges, outer + decay * overlap - xp.log(decay), np.inf)
        tail = xp.where(present, tail, -np.inf)
        return joined(self.log_weight[..., :-4], tail, self.log_weight[..., -2:])

    def log_sum(self, log_g: Arr) -> Arr:
        """log ∫g from log g at the points. It is +inf if it diverges or if no mass was found."""
        xp, terms = library(log_g), log_g + self.completed(log_g)
        top = (terms if xp is np else jax.lax.stop_gradient(terms)).max(-1, keepdims=True)
        valid = xp.isfinite(top)
        total = xp.exp(xp.where(valid, terms - top, 0.0)).sum(-1, keepdims=True)
        return xp.where(valid, top + xp.log(total), np.inf)[..., 0]
