"""The sum of the rows' losses, which every criterion minimises in some form.

With c a `level` near the typical log f, a row's loss is

    expm1(log ∫f^(1+α) − αc) − (1 + α)·expm1(α(log f − c))/α.

It is an increasing affine function of the row's term in Scott's equation 9, does not cancel as
α → 0, and is c − log f there. Weighted likelihood is therefore the case α = 0.

The normalised loss has no first term. It divides f by a power of ∫f^(1+α) instead, so that a far
outlier adds exactly nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.criteria import censored
from l2ejax.execution.fusing import xp
from l2ejax.inputs.rows import ENDS, Rows
from l2ejax.models.base import Params
from l2ejax.models.numeric import STRETCHED
from l2ejax.models.space import Space

_UNDERFLOW = -700.0
_FAINT, _SLIGHT = -300.0, -30.0
"""A row this far down in log f, and in the log of its weight, is left out. Where a user takes the
log of f itself, f² soon underflows, and the second derivatives are NaN."""


@dataclass(frozen=True)
class Objective:
    """The part of an objective that is compiled in."""

    space: Space
    integral: bool = True
    """False takes ∫f^(1+α) to be ∫f, which is right at α = 0."""
    stretched: bool = False
    """Whether f is the density of log y or of logit y, for a model that is `stretchable`."""

    @classmethod
    def likelihood(cls, space: Space) -> "Objective":
        """The objective for α = 0. A closed-form integral stays, so as to share compiled code."""
        return cls(space, integral=space.model.closed_form and not space.layout.censored)

    def log_stretch(self, y: Array) -> Any:
        """What turns the log density of y into that on the objective's scale."""
        return self.space.model.log_stretch(y) if self.stretched else 0.0

    def on_scale(self, params: Params) -> Params:
        """`params`, marked so that a model takes its integral on the objective's scale."""
        return params | {STRETCHED: 1.0} if self.stretched else params

    def log_integral(self, function: Any, params: Params, alpha: Array) -> Array:
        """A row's log ∫f^(1+α) on the objective's scale, by `function(params, α)`."""
        if not self.integral:
            return jnp.asarray(self.space.model.log_mass(params), float)
        return function(self.on_scale(params), alpha)


class Setting(NamedTuple):
    """The part of an objective that may change without compiling."""

    fixed: Params
    alpha: Any
    level: Any
    normaliser: Any = np.float64(0)
    """For the normalised loss, the power of ∫f^(1+α) that f is divided by. Otherwise 0."""
    fences: Any = None
    """The lowest and highest centred y and x, by column, of a row that counts. None for any."""

    @property
    def base(self) -> Any:
        """What the losses take from log f, once it is normalised."""
        return self.level * (1 - self.alpha * self.normaliser)

    def admits(self, rows: Rows) -> Any:
        """Which centred rows are inside the fences."""
        if self.fences is None:
            return True
        x, (low, high) = rows.x, (end[..., None, :] for end in self.fences)
        inside = ((low[..., 1:] <= x) & (x <= high[..., 1:])).all(-1)
        return inside & (low[..., 0] <= rows.y) & (rows.y <= high[..., 0])

    def by_row(self, rows: Rows) -> "Setting":
        """With a `normaliser` for each row. A censored one makes up for no coefficients."""
        if ENDS[0] not in rows.known:
            return self
        plain = jnp.minimum(self.normaliser, 1 / (1 + self.alpha))
        return self._replace(normaliser=jnp.where(jnp.less(*rows.ends), plain, self.normaliser))

    def applied(self, rows: Rows) -> tuple[Rows, "Setting"]:
        """Centred rows with the fences in their weights, and the setting without them."""
        return rows._replace(weight=rows.weight * self.admits(rows)), self._replace(fences=None)


class Sums(NamedTuple):
    """Weighted sums over rows. Those of two blocks add. Orders not asked for are None."""

    weight: Any
    value: Any
    mass: Any
    """Σ exp(α(log f − c)), the natural unit of the value."""
    outside: Any
    """The weight of the rows whose log density is not finite."""
    gradient: Any
    hessian: Any = None
    meat: Any = None
    """Σ g gᵀ over the rows' gradients."""
    slip: Any = None
    """The value and then the gradient of the rows for which one is not the other's derivative."""

    @classmethod
    def of(cls, totals: Sequence[Any], *derivatives: Any) -> "Sums":
        return cls(*totals, *derivatives)

    def mean(self) -> "Sums":
        return jax.tree.map(lambda total: total / self.weight, self)._replace(
            weight=self.weight, outside=self.outside
        )


def row_losses(
    objective: Objective, theta: Array, rows: Rows, setting: Setting
) -> tuple[Array, Array]:
    """Each row's loss and log density. Only forward-mode derivatives of this are free of NaN."""
    log_f = acting_log_densities(objective, theta, rows, setting)
    log_integral = log_integrals(objective, theta, rows.known, setting)
    setting = setting.by_row(rows)
    return loss_of(normalised(log_f, log_integral, setting), log_integral, setting), log_f


def log_densities(objective: Objective, theta: Any, rows: Rows, fixed: Params) -> Array:
    """Each row's log f, on the objective's scale."""
    return objective.space.log_densities(theta, fixed, rows) + objective.log_stretch(rows.y)


def acting_log_densities(objective: Objective, theta: Any, rows: Rows, setting: Setting) -> Array:
    """The same, except that a censored row has the one whose power α is the mean of f^α in it."""
    log_f = log_densities(objective, theta, rows, setting.fixed)
    if not objective.space.layout.censored:
        return log_f
    acting = censored.acting_log_densities(objective, theta, rows, setting)
    return jnp.where(jnp.less(*rows.ends), acting, log_f)


def log_integrals(objective: Objective, theta: Any, known: Params, setting: Setting) -> Any:
    """Each row's log ∫f^(1+α), or the one that all rows share."""
    model, params = objective.space.model, {**setting.fixed, **objective.space.constrain(theta)}

    def one(row: Params) -> Array:
        return objective.log_integral(model.log_integral, params | row, setting.alpha)

    return jax.vmap(one)(known) if known else one({})


def normalised(log_f: Array, log_integral: Array, setting: Setting) -> Array:
    """The log f of the loss's second term."""
    return less_integral(log_f, log_integral - setting.alpha * setting.level, setting)


def less_integral(of_f: Array, of_integral: Array, setting: Setting) -> Array:
    return of_f - jnp.where(setting.normaliser > 0, setting.normaliser * of_integral, 0)


def matters(log_f: Array, setting: Setting) -> Array:
    """Whether a row's density is large enough to affect the objective."""
    gap = log_f - setting.level
    least = jnp.where(gap > _FAINT, _UNDERFLOW, _SLIGHT)
    return jnp.isfinite(log_f) & (setting.alpha * gap > least)


def data_term(log_f: Array, counts: Array, setting: Setting) -> Array:
    alpha, level = setting.alpha, setting.level
    return -(1 + alpha) * jnp.where(counts, box_cox(log_f - level, alpha), -1 / alpha)


def integral_term(log_integral: Array, overflowed: Any, setting: Setting) -> Array:
    shifted = jnp.where(
        setting.normaliser > 0, -jnp.inf, log_integral - setting.alpha * setting.level
    )
    return jnp.where(overflowed, 0, jnp.exp(shifted)) - 1  # rows that share it share one exp


def overflows(log_integral: Array, counts: Array) -> Array:
    """Rows with so wild an x that neither term can be computed. Both are 0 in the limit."""
    return ~counts & ~jnp.isfinite(log_integral)


def loss_of(log_f: Array, log_integral: Array, setting: Setting) -> Array:
    counts = matters(log_f, setting)
    integral = integral_term(log_integral, overflows(log_integral, counts), setting)
    return data_term(log_f, counts, setting) + integral


@jax.custom_jvp
def box_cox(log_ratio: Array, alpha: Array) -> Array:
    """(exp(α·r) − 1)/α, which is r at α = 0. It is not differentiated with respect to α."""
    x = alpha * log_ratio
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x / 5040)))))
    inverse = 1 / jnp.maximum(alpha, 1e-300)
    return jnp.where(jnp.abs(x) < 0.03, log_ratio * series, (jnp.exp(x) - 1) * inverse)


@box_cox.defjvp
def _box_cox_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    log_ratio, alpha = primals
    return box_cox(log_ratio, alpha), jnp.exp(alpha * log_ratio) * tangents[0]


def equation_nine(mean_loss: Any, alpha: Any, level: Any) -> Any:
    """Turn the mean of the shifted losses back into Scott's objective, or the mean of −log f."""
    with np.errstate(all="ignore"):
        shifted = xp.exp(alpha * level) * (mean_loss - 1 / xp.asarray(alpha))
        return xp.where(alpha > 0, shifted, mean_loss - level)
