"""The sum of the rows' losses, which every criterion minimises in some form.

With c a `level` near the typical log f, a row's loss is

    expm1(log ∫f^(1+α) − αc) − (1 + α)·expm1(α(log f − c))/α.

It is an increasing affine function of the row's term in Scott's equation 9, does not cancel as
α → 0, and is c − log f there. Weighted likelihood is therefore the case α = 0.

The normalised loss has no first term. It divides f by a power of ∫f^(1+α) instead, so that a far
outlier adds exactly nothing.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.distributions import Distributions
from l2ejax.models.numeric import STRETCHED
from l2ejax.models.space import Origin, Space

_CERTAIN = -1e-12
_UNDERFLOW = -700.0
_FAINT, _SLIGHT = -300.0, -30.0
"""A row this far down in log f, and in the log of its weight, is left out. Where a user takes the
log of f itself, f² soon underflows, and the second derivatives are NaN."""


@dataclass(frozen=True)
class Objective:
    """Which terms a row's loss has, and on what scale."""

    space: Space
    integral: bool = True
    """False takes ∫f^(1+α) to be ∫f, which is right at α = 0."""
    stretched: bool = False
    """Whether f is the density of log y or of logit y, for a model that is `stretchable`."""
    affinity: bool = False
    """Whether the integral is left out. At α = ½, over weighted nodes, the rest is −∫√f√ĝ."""
    chains: bool = True
    """Whether a row's derivatives in a nonlinear mean are carried on to its parameters."""

    @classmethod
    def likelihood(cls, space: Space) -> "Objective":
        """The objective for α = 0."""
        return cls(space, integral=False)

    def on_scale(self, params: Params) -> Params:
        """`params`, marked so that a model takes its integral on the objective's scale."""
        return params | {STRETCHED: 1.0} if self.stretched else params


class Widths(NamedTuple):
    """A spread that follows X, in units of the model's one scale."""

    coef: Any
    """Its logarithm is linear in a constant and the centred X."""
    limits: Any
    """The least and the greatest logarithm."""

    def of(self, rows: Rows) -> Arr:
        xp = library(self, rows)
        linear = self.coef[..., :1] + (rows.x @ self.coef[..., 1:, None])[..., 0]
        return xp.exp(xp.fmin(xp.fmax(linear, self.limits[..., :1]), self.limits[..., 1:]))


class Setting(NamedTuple):
    """The part of an objective that may change without compiling."""

    fixed: Params
    alpha: Any
    level: Any
    normaliser: Any = np.float64(0)
    """For the normalised loss, the power of ∫f^(1+α) that f is divided by. Otherwise 0."""
    fences: Any = None
    """The lowest and highest centred y and x, by column, of a row that counts. None for any."""
    widths: Widths | None = None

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

    def simplified(self) -> "Setting":
        """One member's, without the fences or widths that only the others of its batch need."""
        fenced = self.fences is not None and np.isfinite(self.fences[0]).any()
        unequal = self.widths is not None and self.widths.limits.any()
        return self._replace(
            fences=self.fences if fenced else None, widths=self.widths if unequal else None
        )

    def applied(self, rows: Rows) -> tuple[Rows, "Setting"]:
        """Centred rows with their widths and the fences in their weights, and the rest of this."""
        rows = widened(rows, self.widths)._replace(weight=rows.weight * self.admits(rows))
        return rows, self._replace(fences=None, widths=None)


def widened(rows: Rows, widths: Widths | None) -> Rows:
    return rows if widths is None else rows._replace(width=widths.of(rows))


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

    def mean(self) -> "Sums":
        """Each sum over the weight, whatever the leading axes."""

        def divided(total: Arr) -> Arr:
            return total / self.weight.reshape(
                self.weight.shape + (1,) * (total.ndim - self.weight.ndim)
            )

        return jax.tree.map(divided, self)._replace(weight=self.weight, outside=self.outside)


def distributions(space: Space, theta: Arr, fixed: Params, rows: Rows) -> Distributions:
    """The model at θ, with the axes (member, start, coordinate), for each member's rows.

    A row with a `width` has its residual divided by that, so the result holds for its own y alone.
    """
    at = Distributions.of(space.model, *row_parameters(space, theta, fixed, rows), 2)
    return at if rows.width is None else at.towards(rows.y[:, None], 1 - 1 / rows.width[:, None])


def row_parameters(space: Space, theta: Arr, fixed: Params, rows: Rows) -> tuple[Params, Params]:
    """What the rows of a start have in common, and what each has of its own."""
    common = {name: library(value).asarray(value)[None, None] for name, value in fixed.items()}
    return common | space.constrain(theta), {name: v[:, None] for name, v in rows.known.items()}


def log_densities(space: Space, theta: Arr, fixed: Params, rows: Rows) -> Arr:
    """log f, with the axes (member, start, row)."""
    return distributions(space, theta, fixed, rows).log_density(rows.y[:, None])


def by_start(value: Any) -> Arr:
    """A number, or one for each member, or for each start too, with two axes."""
    value = library(value).asarray(value, float)
    return value.reshape(value.shape + (1,) * (2 - value.ndim))


class Pulls(NamedTuple):
    """A row's loss. Its derivative is `push`·∇log ∫f^(1+α) − `pull`·∇(the `normalised` log f)."""

    loss: Arr
    mass: Arr
    """exp(α(log f − c)), which is how hard the row pulls."""
    pull: Arr
    push: Arr


def pulls(log_f: Arr, log_integral: Arr, setting: Setting, *, discrete: bool) -> Pulls:
    """This is elementwise array code. A derivative that is multiplied by 0 may be NaN."""
    xp, alpha = library(log_f, log_integral), setting.alpha
    # A count with probability 1 has derivatives of rounding error, which can mimic a minimum.
    certain = (log_f > _CERTAIN) & (log_f <= 0) & discrete
    log_f = normalised(log_f, log_integral, setting)
    counts = matters(log_f, setting)
    gap = xp.where(counts, log_f - setting.level, 0)
    mass = xp.where(counts, xp.exp(alpha * gap), 0)
    # With so wild an x that neither term can be computed, both are 0 in the limit.
    idle = (setting.normaliser > 0) | (~counts & ~xp.isfinite(log_integral))
    shifted = xp.where(setting.normaliser > 0, 0, log_integral - alpha * setting.level)
    push = xp.where(idle, 0, xp.exp(shifted))
    loss = push - 1 - (1 + alpha) * xp.where(counts, box_cox(gap, alpha), -1 / alpha)
    return Pulls(loss, mass, xp.where(certain, 0, (1 + alpha) * mass), xp.where(certain, 0, push))


def normalised(log_f: Arr, log_integral: Arr, setting: Setting) -> Arr:
    """The log f of the loss's second term."""
    return less_integral(log_f, log_integral - setting.alpha * setting.level, setting)


def less_integral(of_f: Arr, of_integral: Arr, setting: Setting) -> Arr:
    xp = library(of_f, of_integral)
    return of_f - xp.where(setting.normaliser > 0, setting.normaliser * of_integral, 0)


def matters(log_f: Arr, setting: Setting) -> Arr:
    """Whether a row's density is large enough to affect the objective."""
    xp, gap = library(log_f), log_f - setting.level
    least = xp.where(gap > _FAINT, _UNDERFLOW, _SLIGHT)
    return xp.isfinite(log_f) & (setting.alpha * gap > least)


def box_cox(log_ratio: Arr, alpha: Arr) -> Arr:
    """(exp(α·r) − 1)/α, which is r at α = 0. XLA's own `expm1` costs several exponentials."""
    xp, x = library(log_ratio, alpha), alpha * log_ratio
    small = xp.abs(x) < 0.03
    near = xp.where(small, x, 0)
    series: Any = 1.0
    for order in range(7, 1, -1):
        series = 1 + near * (1 / order) * series
    return xp.where(
        small, log_ratio * series, (xp.exp(x) - 1) * (1 / xp.where(alpha > 0, alpha, 1))
    )


def equation_nine(mean_loss: Any, alpha: Any, level: Any) -> Any:
    """Turn the mean of the shifted losses back into Scott's objective, or the mean of −log f."""
    shifted = np.exp(alpha * level) * (mean_loss - 1 / np.asarray(alpha))
    return np.where(alpha > 0, shifted, mean_loss - level)


def on_block(
    space: Space, block: Rows, theta: Arr, fixed: Params, origin: Origin
) -> tuple[Distributions, Arr]:
    """In a pass: the model at one θ for each row of a block, and their centred y."""
    rows = origin.centred(block)
    return Distributions.of(space.model, fixed | space.constrain(theta), rows.known, 0), rows.y


def as_member(block: Rows, theta: Arr, origin: Origin) -> tuple[Arr, Rows]:
    """In a pass: one θ and a block's centred rows, with the axes of a batch of one."""
    return theta[None, None], origin.centred(block).take(None)
