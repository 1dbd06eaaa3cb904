"""One row's loss, with two derivatives in its few coordinates. This is all that a descent compiles.

A censored row gives the model's expectation over its interval. With P the interval's probability
and T = ∫f^(1+α) over it, E[f^α] = T/P, and E[f^α·score] is that times ∇log T/(1+α). So the row acts
as an exact one whose log density is log(T/P)/α, and whose score is ∇log T/(1+α). Only at α = 0 is
that score a gradient of the row's loss.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from l2ejax.criteria.jets import Jet, jet, pairs
from l2ejax.criteria.objective import Setting, less_integral, normalised, pulls
from l2ejax.designs.linear import Coordinates
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import ENDS, without_ends
from l2ejax.models.base import Model, Params
from l2ejax.models.layers import log_stretch
from l2ejax.models.within import interval, log_within


class RowTerms(NamedTuple):
    """What each row gives. The loss, the mass and the derivatives are 0 if it has no weight."""

    log_density: Arr
    """On the objective's scale. That of a censored row is at the value that stands for it."""
    log_f: Arr
    """The same, or the one that a censored row acts as."""
    log_integral: Arr
    loss: Arr
    mass: Arr
    outside: Arr
    """Whether its log density is not finite."""
    slopes: Arr = None
    curves: Arr = None
    """The derivative of `slopes`[i] in coordinate j, at [i, j]."""

    def stacked(self) -> "RowTerms":
        """With derivatives that were `Entries` as arrays, whose last axes are the coordinates."""
        slopes, curves, xp = self.slopes, self.curves, library(self)
        if not slopes:
            return self
        every = range(len(slopes))
        if curves:
            lines = [[curves.get((i, j), curves.get((j, i))) for j in every] for i in every]
            curves = xp.moveaxis(xp.array(lines), (0, 1), (-2, -1))
        slopes = xp.moveaxis(xp.array([slopes[i,] for i in every]), 0, -1)
        return self._replace(slopes=slopes, curves=curves)

    def unstacked(self) -> "RowTerms":
        """The reverse, for symmetric `curves`."""
        size, curves = self.slopes.shape[-1], self.curves
        return self._replace(
            slopes={(i,): self.slopes[..., i] for i in range(size)},
            curves=None if curves is None else {pair: curves[..., *pair] for pair in pairs(size)},
        )


class Form(NamedTuple):
    """The part of a row's loss that is compiled in."""

    coordinates: Coordinates
    order: int
    powers: bool = True
    """Whether α may be above 0. Without it, a censored row needs only its probability."""


class Tuning(NamedTuple):
    """The part that is not, as floats. The first three are as in `Setting`."""

    alpha: Arr
    level: Arr
    normaliser: Arr
    stretched: Arr
    affinity: Arr

    @property
    def setting(self) -> Setting:
        return Setting({}, *self[:3])


def row_loss(form: Form, common: Any, row: Any) -> RowTerms:
    """The kernel, whose derivatives are `Entries`. The integral's jet may be given."""
    (params, theta, tuning, of_start), (own, y, weight, of_row) = common, row
    coordinates, size = form.coordinates, form.coordinates.size * (form.order > 0)
    model, setting, params = coordinates.shared.model, tuning.setting, params | own

    def moved(shift: Sequence[Array]) -> Params:
        return coordinates.moved(params, theta, shift) if size else params

    def log_density(shift: Sequence[Array]) -> Array:
        return on_scale(model, moved(shift), y, tuning)

    if ENDS[0] in own:
        low, high = interval(own)

        def acting(shift: Sequence[Array]) -> tuple[Array, ...]:
            exact, parts = log_density(shift), _censored(form, moved(shift), tuning.alpha)
            return exact, *(jnp.where(low < high, each, exact) for each in parts)

        found = jet(acting, size, form.order, dear=True)
        density, f, scored = found.value[0], found.part(1), found.part(2)
        # A censored row makes up for no coefficients.
        plain = jnp.minimum(setting.normaliser, 1 / (1 + setting.alpha))
        setting = setting._replace(normaliser=jnp.where(low < high, plain, setting.normaliser))
    else:
        f = scored = jet(log_density, size, form.order, dear=model.constant == "numerical")
        density = f.value

    if (given := of_start if of_row is None else of_row) is None:
        given = row_integral(form, (params, theta, tuning.alpha), {})
    g = Jet.unstacked(given, size)
    g = g._replace(value=jnp.where(tuning.affinity > 0, -jnp.inf, g.value))
    loss, mass, pull, push = (
        jnp.where(weight > 0, each, 0)
        for each in pulls(f.value, g.value, setting, discrete=model.discrete)
    )
    outside = ~jnp.isfinite(normalised(f.value, g.value, setting))
    terms = RowTerms(density, f.value, g.value, loss, mass, outside)
    if not size:
        return terms

    def combined(of_f: Array, of_g: Array) -> Array:
        return jnp.where(push != 0, push * of_g, 0) - jnp.where(pull != 0, pull * of_f, 0)

    rise, score, bend = (
        [less_integral(*pair, setting) for pair in zip(*both, strict=True)]
        for both in ((f.slopes, g.slopes), (scored.slopes, g.slopes), (scored.curves, g.curves))
    )
    terms = terms._replace(slopes={(i,): combined(score[i], g.slopes[i]) for i in range(size)})
    if form.order == 1:
        return terms

    def curve(i: int, j: int) -> Array:
        at = pairs(size).index((min(i, j), max(i, j)))
        of_f = setting.alpha * score[i] * rise[j] + bend[at]
        return combined(of_f, g.slopes[i] * g.slopes[j] + g.curves[at])

    entries = product(range(size), repeat=2) if ENDS[0] in own else pairs(size)
    return terms._replace(curves={pair: curve(*pair) for pair in entries})


def row_log_density(form: Form, common: Any, row: Any) -> Array:
    """The kernel for the stacked jet of a row's log f alone."""
    (params, theta, tuning), (own, y), coordinates = common, row, form.coordinates
    model = coordinates.shared.model

    def log_density(shift: Sequence[Array]) -> Array:
        return on_scale(model, coordinates.moved(params | own, theta, shift), y, tuning)

    dear = model.constant == "numerical"
    return jet(log_density, coordinates.size, form.order, dear=dear).stacked()


def row_integral(form: Form, common: Any, own: Params) -> Array:
    """The kernel for the stacked jet of a row's log ∫f^(1+α)."""
    (params, theta, alpha), coordinates = common, form.coordinates
    model, size = coordinates.shared.model, coordinates.size * (form.order > 0)
    params = without_ends(params | own)

    def log_integral(shift: Sequence[Array]) -> Array:
        moved = coordinates.moved(params, theta, shift) if size else params
        return model.log_integral(moved, alpha)

    return jet(log_integral, size, form.order, dear=True).stacked()


def on_scale(model: Model, params: Params, y: Array, tuning: Tuning) -> Array:
    """log f on the objective's scale."""
    log_f = model.log_density(params, y)
    return log_f + tuning.stretched * log_stretch(model, y) if model.stretchable else log_f


def _censored(form: Form, params: Params, alpha: Array) -> tuple[Array, Array]:
    """The log density that the row acts as, and the function whose gradient is its score."""
    model = form.coordinates.shared.model
    share, power = log_within(model, without_ends(params), *interval(params), alpha)
    if not form.powers:
        return share, share
    acting = jnp.where(alpha > 0, (power - share) / jnp.where(alpha > 0, alpha, 1), share)
    return jnp.where(jnp.isfinite(acting), acting, -jnp.inf), power / (1 + alpha)
