"""A map from the line onto a support: the identity, an exponential or a logistic function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from l2ejax.execution.arrays import Arr, library
from l2ejax.integrals.locate import Curve, Peak, climb, precision

_CLOSEST = 64
"""Nodes keep this many floats away from a finite end."""


def is_finite(end: Arr) -> Arr:
    """Whether an end is finite: a Python bool if that is known, and the same for all the batch."""
    flag = abs(end) < np.inf
    if isinstance(flag, jax.Array) or np.any(flag) != np.all(flag):
        return flag
    return bool(np.all(flag))


def _pick(flag: Arr, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    """`where` that computes one branch alone when the flag is known."""
    if isinstance(flag, bool):
        return yes() if flag else no()
    return jax.tree.map(lambda a, b: library(flag, a, b).where(flag, a, b), yes(), no())


def _as_rounded(value: Arr) -> Arr:
    """Keep a compiler from cancelling the sum that gave this value."""
    return jax.lax.optimization_barrier(value) if isinstance(value, jax.Array) else value


class Chart:
    """y as an increasing function of z. A power law at a finite end is exponential in z.

    An end is a float, or an array that broadcasts against the points.
    """

    def __init__(self, low: Arr, high: Arr):
        self.has_low, self.has_high = is_finite(low), is_finite(high)
        self.low = _pick(self.has_low, lambda: low * 1.0, lambda: 0.0)
        self.high = _pick(self.has_high, lambda: high * 1.0, lambda: 0.0)
        self.both = self.has_low & self.has_high
        self.either = self.has_low | self.has_high
        self.span = _pick(self.both, lambda: self.high - self.low, lambda: 1.0)

    def limits(self) -> tuple[Arr, Arr]:
        """The range of z whose y floats can tell from the ends."""
        xp, (eps, huge) = library(self.low, self.high), precision()

        def limit(has_end: Arr, end: Arr) -> Arr:
            return _pick(
                has_end,
                lambda: -xp.log(xp.maximum(_CLOSEST * eps * abs(end), 1 / huge) / self.span),
                lambda: _pick(self.either, lambda: float(np.log(huge)), lambda: huge),
            )

        return -limit(self.has_low, self.low), limit(self.has_high, self.high)

    def _nearest(self, z: Arr) -> tuple[Arr, Arr]:
        """The nearest finite end, and the direction from it into the support."""
        lower = _pick(self.both, lambda: z < 0, lambda: self.has_low)
        return _pick(lower, lambda: (self.low, 1.0), lambda: (self.high, -1.0))

    def _distance(self, z: Arr) -> Arr:
        exp = library(z).exp
        return _pick(self.both, lambda: self.span / (1 + exp(-z)), lambda: exp(z))

    def point(self, z: Arr) -> Arr:
        """y at z."""
        end, sign = self._nearest(z)
        return _pick(self.either, lambda: end + sign * self._distance(sign * z), lambda: z)

    def log_slope(self, z: Arr) -> Arr:
        """log dy/dz."""
        xp = library(z)
        return _pick(
            self.both,
            lambda: xp.log(self.span) - abs(z) - 2 * xp.log1p(xp.exp(-abs(z))),
            lambda: _pick(self.either, lambda: self._nearest(z)[1] * z, lambda: 0.0),
        )

    def rounded(self, centre: Arr, offset: Arr) -> tuple[Arr, Arr]:
        """y at centre + offset, and the error that rounding it to a float has made."""
        xp, z = library(centre, offset), centre + offset

        def from_end() -> tuple[Arr, Arr]:
            end, sign = self._nearest(z)
            distance, near = self._distance(sign * z), abs(offset) < 0.5
            share = _pick(self.both, lambda: 1 / (1 + xp.exp(sign * centre)), lambda: 1.0)
            base = xp.where(near, self._distance(sign * centre), distance)
            step = xp.where(near, -distance * xp.expm1(-sign * offset) * share, 0.0)
            y = _as_rounded(end + sign * (base + step))
            return y, sign * (_as_rounded(sign * (y - end)) - base - step)

        return _pick(self.either, from_end, lambda: (z, (z - centre) - offset))

    def invert(self, y: Arr) -> Arr:
        """z at y, or 0 for a y outside the support."""
        xp = library(y)
        above = _pick(self.has_low, lambda: xp.log(y - self.low), lambda: 0.0)
        below = _pick(self.has_high, lambda: xp.log(self.high - y), lambda: 0.0)
        z = _pick(self.either, lambda: above - below, lambda: y)
        return xp.clip(xp.where(xp.isfinite(z), z, 0.0), *self.limits())

    def height(self, log_f: Curve) -> Curve:
        """The log of the integrand over z."""
        return lambda z: log_f(self.point(z)) + self.log_slope(z)

    def peak(self, height: Curve, marks: Arr, flat: float = 1e-4) -> Peak:
        """A mode of `height` in z, to within `flat` of its height. The marks are in z too."""

        def place(signs: Arr, logs: Arr) -> Arr:
            return signs * _pick(self.either, lambda: logs, lambda: library(logs).exp(logs))

        return climb(height, place, marks, self.limits(), 0.0, flat)
