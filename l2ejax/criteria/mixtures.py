"""A mixture's losses and derivatives from those of its components. This is array code.

log f is a log-sum-exp of terms tₖ = log wₖfₖ, each with coordinates of its own. With shares rₖ,

    ∇log f = Σ rₖ∇tₖ,    ∇²log f = Σ rₖ(∇²tₖ + ∇tₖ∇tₖᵀ) − ∇log f·∇log fᵀ,

which is block diagonal, less an outer product. The integral is the same at its nodes. A
multivariate normal is a mixture of one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from l2ejax.criteria.interpolation import interpolated
from l2ejax.criteria.jets import Jet, jet
from l2ejax.criteria.objective import (
    Objective,
    Pulls,
    Setting,
    Sums,
    by_start,
    distributions,
    normalised,
    pulls,
)
from l2ejax.criteria.row_kernel import RowTerms
from l2ejax.designs.components import ComponentDesign
from l2ejax.designs.linear import Coordinates
from l2ejax.execution.arrays import Arr, added, library
from l2ejax.execution.kernels import over_rows
from l2ejax.inputs.rows import Rows
from l2ejax.integrals.rule import Rule
from l2ejax.models.base import Model
from l2ejax.models.composite.components import (
    Parts,
    Series,
    block_diagonal,
    bordered,
    closed_up,
    log_sum_and_shares,
)
from l2ejax.models.composite.mixture_integral import of_normals
from l2ejax.models.composite.regression import Regression
from l2ejax.models.families.multivariate_normal import Normals, NormalTerms
from l2ejax.models.families.normal import Normal
from l2ejax.models.layers import log_stretch
from l2ejax.models.links import LOG_LARGEST
from l2ejax.models.matrices import triangle_places
from l2ejax.models.methods import is_shifted_pair, locations, shifts_log
from l2ejax.models.special import HALF_LOG_2PI

_NUMBERS = 2**17
"""In one of NumPy's arrays over starts, coordinates and rows, so that a few stay in the cache."""
_NODES = 72
"""About the number that each component adds to a rule."""
_BLOCK = 256
_EVEN = 4.0
"""Up to so many scales between two components, a panel spans one. Beyond, the panels widen."""


class _Jets(NamedTuple):
    """Components of a scalar y at some points, which are the last axis. See `Jet`."""

    log_f: Arr
    slopes: list[Arr]
    curves: list[Arr]

    def kept(self, mask: Arr) -> "_Jets":
        where = library(self).where
        return _Jets(self.log_f, *([where(mask, a, 0) for a in each] for each in self[1:]))

    def each(self) -> Arr:
        xp = library(self)
        return xp.stack(xp.broadcast_arrays(xp.ones_like(self.log_f), *self.slopes), -2)

    def gradient(self, weight: Arr) -> Arr:
        return _totals(self.slopes, weight)

    def curvature(self, weight: Arr) -> Arr:
        return _totals(self.curves, weight)[..., 1 + triangle_places(len(self.slopes))]


def _totals(terms: list[Arr], weight: Arr) -> Arr:
    """The weight's own sum, and then the weighted sum of each."""
    xp = library(terms, weight)
    return xp.stack([weight.sum(-1), *(xp.vecdot(each, weight) for each in terms)], -1)


def _component_jet(static: tuple[Coordinates, int], common: Any, row: Any) -> Jet:
    """The kernel, which gives the jet of one component's log density."""
    (coordinates, order), (params, theta), (own, y) = static, common, row

    def log_density(shift: Any) -> Array:
        moved = coordinates.moved(params | own, theta, shift)
        return coordinates.shared.model.log_density(moved, y)

    return jet(log_density, coordinates.size, order if coordinates.size else 0)


def _normal_location(family: Model) -> str | None:
    """The parameter that is the mean, if this is a plain normal or a linear regression of one."""
    if type(family) is Regression and type(family.inner) is Normal:
        return "intercept" if "intercept" in locations(family) and not family.driven else None
    return "loc" if type(family) is Normal else None


def _normal_jets(loc: Arr, scale: Arr, y: Arr) -> _Jets:
    """The same in `loc` and log `scale`. Doing without the kernel saves a third of the time."""
    xp, inverse = library(loc, scale, y), 1 / scale
    z = (y[..., None, :] - loc) * inverse
    slope, square = z * inverse, z * z
    curves = [xp.broadcast_to(-(inverse**2), z.shape), -2 * slope, -2 * square]
    return _Jets(xp.log(inverse) - HALF_LOG_2PI - square / 2, [slope, square - 1], curves)


@dataclass(frozen=True)
class _LogSum:
    """The derivatives of log f at some points, in the stacked coordinates of the components."""

    terms: _Jets | NormalTerms
    shares: Arr

    @classmethod
    def where(cls, wanted: Arr, terms: _Jets | NormalTerms, shares: Arr) -> "_LogSum":
        """With zeros wherever a component does not count, since its derivatives may be NaN."""
        counts = wanted[..., None, :] & (shares > 0)
        return cls(terms.kept(counts), library(shares).where(counts, shares, 0))

    @cached_property
    def _slopes(self) -> Arr:
        return self.terms.each()

    @cached_property
    def _shared_out(self) -> Arr:
        alone = self.shares.shape[-2] == 1
        return self._slopes if alone else self._slopes * self.shares[..., None, :]

    @property
    def scores(self) -> Arr:
        """Each point's gradient, with the axes (..., coordinate, point)."""
        return _stacked(self._shared_out)

    def gradient(self, weight: Arr) -> Arr:
        return _stacked(self.terms.gradient(self.shares * weight[..., None, :])[..., None])[..., 0]

    def hessian(self, weight: Arr, power: Arr) -> Arr:
        """Σ `weight`·(∇²log f + `power`·∇log f·∇log fᵀ)."""
        blocks = bordered(self.terms.curvature(self.shares * weight[..., None, :]))
        if self.shares.shape[-2] > 1:
            blocks = blocks + self._shared_out * weight[..., None, None, :] @ self._slopes.mT
            power = power - 1
        return block_diagonal(blocks) + power[..., None] * _outer_products(self.scores, weight)


def _stacked(each: Arr) -> Arr:
    """One axis in place of those of the components and of their coordinates."""
    return each.reshape(*each.shape[:-3], -1, each.shape[-1])


def _outer_products(vectors: Arr, weight: Arr) -> Arr:
    """Their sum over the points, whose weights are not negative."""
    if vectors.shape[-1] == 1:
        return vectors * weight[..., None] * vectors.mT
    if library(vectors, weight) is not np:
        return (vectors * weight[..., None, :]) @ vectors.mT
    rooted = vectors * np.sqrt(weight)[..., None, :]
    return rooted @ rooted.mT  # BLAS then computes only one triangle


class Mixtures:
    """One objective at θ, with the axes (member, start)."""

    def __init__(
        self,
        objective: Objective,
        design: ComponentDesign,
        theta: Arr,
        setting: Setting,
        order: int,
    ):
        self.objective, self.design, self.theta, self.order = objective, design, theta, order
        self.setting = Setting(setting.fixed, *(by_start(each)[..., None] for each in setting[1:4]))

    def sums(self, rows: Rows, weight: Arr) -> Sums:
        """The sums, for rows that all have the same distribution."""
        at, order, setting = self._at(rows), self.order, self.setting
        parts, g = Parts.of(at), tuple(each[:, :, 0] for each in self._integral(at))
        terms_at = self._terms(parts)

        def of_block(block: slice) -> Sums:
            terms, own = terms_at(y := rows.y[:, None, block]), weight[..., block]
            log_f, shares = log_sum_and_shares(terms.log_f + parts.log_weights)
            found, outside = self._pulls(log_f + self._stretch(y), g[0][..., None], own)
            f = _LogSum.where(found.pull != 0, terms, shares)
            totals = (own * each for each in (1 + 0 * found.mass, *found[:2], outside))
            series = _derivatives(f, g, own * found.pull, own * found.push, setting, order)
            sums = Sums(*(each.sum(-1) for each in totals), *series)
            if order < 3:
                return sums
            return sums._replace(meat=_outer_products(_slopes(f, g, found, setting), own))

        size = self.design.stacked_size
        numbers = size if order > 1 or not rows.y.shape[2:] else 2 * rows.y.shape[2]
        sums = added(map(of_block, self._blocks(rows, weight, numbers, max(2 * numbers, _BLOCK))))
        chain = self.design.at(parts.log_weights[..., 0])
        return sums._replace(
            gradient=chain.vector(sums.gradient),
            hessian=chain.hessian(sums.hessian, sums.gradient) if order > 1 else None,
            meat=chain.matrix(sums.meat) if order > 2 else None,
        )

    def row_terms(self, rows: Rows, weight: Arr, y: Arr) -> RowTerms:
        """Each row's, which are sums over one point with the rows as an axis of groups."""
        if not rows.known:
            return self._row_terms(rows, weight, y)
        known = self._own_integrals(rows, weight)

        def of_block(block: slice) -> RowTerms:
            own = (a[:, :, block] if a.shape[2] > 1 else a for a in (weight, y, *known))
            return self._row_terms(rows.take(np.s_[:, block]), *own)

        blocks = self._blocks(rows, weight, self.design.stacked_size, _BLOCK // 8)
        parts = [of_block(block) for block in blocks]
        join = library(parts).concatenate
        return RowTerms(*(None if a[0] is None else join(a, 2) for a in zip(*parts, strict=True)))

    def _row_terms(self, rows: Rows, weight: Arr, y: Arr, *integral: Arr) -> RowTerms:
        at, order = self._at(rows), self.order
        xp, parts, g = library(at[1:3], y, weight), Parts.of(at), integral or self._integral(at)
        terms = self._terms(parts)(y) if order else None
        log_f, shares = log_sum_and_shares(
            parts.terms(y) if terms is None else terms.log_f + parts.log_weights
        )
        log_f = log_f + self._stretch(y)
        found, outside = self._pulls(log_f, g[0], weight)
        values = RowTerms(*xp.broadcast_arrays(log_f, log_f, g[0], *found[:2], outside))
        if terms is None:
            return values
        found = Pulls(*(each[..., None] for each in found))
        setting = Setting({}, *(each[..., None] for each in self.setting[1:4]))
        f = _LogSum.where(found.pull != 0, _by_row(terms), shares.mT[..., None])
        chain, slopes = self.design.at(parts.log_weights.mT), _slopes(f, g, found, setting)[..., 0]
        values = values._replace(slopes=chain.vector(slopes))
        if order == 1:
            return values
        curves = _derivatives(f, g, found.pull, found.push, setting, 2)[1]
        return values._replace(curves=chain.hessian(curves, slopes))

    @property
    def _integrates(self) -> bool:
        return self.objective.integral and not self.objective.affinity

    @property
    def _nodes(self) -> int:
        return _NODES * len(self.design.positions)

    def _stretch(self, y: Arr) -> Arr:
        """What takes log f to the objective's scale."""
        return log_stretch(self.objective.space.model, y) if self.objective.stretched else 0.0

    def _at(self, rows: Rows) -> Any:
        return distributions(self.objective.space, self.theta, self.setting.fixed, rows)

    def _blocks(self, rows: Rows, weight: Arr, numbers: int, fewest: int) -> list[slice]:
        """NumPy takes the rows a few at a time, where each has so many numbers for each start."""
        count, starts = rows.weight.shape[1], self.theta.shape[0] * self.theta.shape[1]
        if library(self.theta, rows, weight) is not np:
            return [slice(None)]
        size = -(-max(_NUMBERS // (starts * numbers), fewest) // fewest) * fewest
        return [slice(first, first + size) for first in range(0, count, size)]

    def _pulls(self, log_f: Arr, log_integral: Arr, weight: Arr) -> tuple[Pulls, Arr]:
        """With whether each row is outside."""
        xp, discrete = library(log_f, weight), self.objective.space.model.discrete
        found = pulls(log_f, log_integral, self.setting, discrete=discrete)
        outside = ~xp.isfinite(normalised(log_f, log_integral, self.setting))
        return Pulls(*(xp.where(weight > 0, each, 0) for each in found)), outside

    def _terms(self, parts: Parts) -> Callable[[Arr], Any]:
        """From each row's y to the components there."""
        family = parts.family
        if family.model.multivariate:
            normals = Normals.of(family.common)
            return lambda y: normals.at(y[:, :, None].mT)
        if (location := _normal_location(family.model)) and self.design.coordinates.size == 2:
            params = {name: value[..., None] for name, value in family.common.items()} | family.own
            return partial(_normal_jets, params[location], params["scale"])
        shared = self.theta[..., self.design.shared]
        common = family.common, shared if family.axes == 3 else shared[:, :, None]

        def jets(y: Arr) -> _Jets:
            rows = family.own, y[..., None, :]
            order = 2 if library(common, rows) is np else min(self.order, 2)  # one kernel for all
            static = self.design.coordinates, order
            return _Jets(*over_rows(_component_jet, static, common, rows, family.axes, _BLOCK))

        return jets

    def _own_integrals(self, rows: Rows, weight: Arr) -> Series:
        """Each row's own `_integral`; or nothing, if none is needed."""
        at = self._at(rows)
        if not (at.own and self._integrates):
            return ()
        pair = is_shifted_pair(self.objective.space.model) and len(at.own) == 1
        if not (pair and library(at[1:3], self.setting) is np):
            return self._by_blocks(rows, weight)
        found = self._by_distance(at)
        if not shifts_log(at.model.inner):
            return found
        if not self.objective.stretched:  # the second predictor is the log of y's unit
            found[0][...] -= self.setting.alpha * at.predictor[..., 1]
        # A component whose scale is beyond the floats has no mass, which no distance can show.
        if (wild := (abs(at.predictor) > LOG_LARGEST / 2).any((0, 1, 3))).any():
            direct = self._by_blocks(rows.take(np.s_[:, wild]), weight)
            for each, own in zip(found, direct, strict=True):
                each[:, :, wild] = own
        return found

    def _by_blocks(self, rows: Rows, weight: Arr) -> Series:
        """The same, a few rows at a time."""
        blocks = self._blocks(rows, weight, self.design.stacked_size * self._nodes // 2, 1)
        parts = [self._integral(self._at(rows.take(np.s_[:, block]))) for block in blocks]
        return tuple(library(each).concatenate(each, 2) for each in zip(*parts, strict=True))

    def _by_distance(self, at: Any) -> Series:
        """The same for a shifted pair whose second is at 0, interpolated in their distance."""
        (name, centres), size = next(iter(at.own.items())), self.design.stacked_size
        scales = Parts.of(at._replace(own={name: np.zeros((1, 1, 1, 2))})).widths()
        units, reach = _units(scales, size)[: min(self.order, 2) + 1], _EVEN * scales.max(-1)

        def standardised(shared: Any, stretched: np.ndarray) -> np.ndarray:
            common, theta, alpha, reach, units = shared
            own = {name: (reach * np.sinh(stretched / _EVEN))[..., None] * [1, 0]}
            setting = Setting(self.setting.fixed, alpha[..., 0], 0.0)
            mixtures = Mixtures(self.objective, self.design, theta, setting, self.order)
            series = mixtures._integral(at._replace(common=common, own=own))
            parts = (each * unit for each, unit in zip(series, units, strict=True))
            return np.concatenate([each.reshape(*stretched.shape, -1) for each in parts], -1)

        shared = at.common, self.theta, self.setting.alpha, reach, units
        stretched = _EVEN * np.arcsinh((centres[..., 0] - centres[..., 1]) / reach)
        found = interpolated(standardised, shared, stretched, 2 * _NUMBERS // (self._nodes * size))
        parts = zip(np.split(found, [1, 1 + size], -1), units, strict=False)
        return tuple(each.reshape(found.shape[:3] + unit.shape[3:]) / unit for each, unit in parts)

    def _integral(self, at: Any) -> Series:
        """log ∫f^(1+α) and its derivatives, with an axis of rows whose length may be 1."""
        at, near = closed_up(at)
        series = self._quadrature(at)
        if near is None or not self._integrates:
            return series
        masks = _units(near, self.design.stacked_size)
        return tuple(each * mask for each, mask in zip(series, masks, strict=False))

    def _quadrature(self, at: Any) -> Series:
        order, alpha, parts = min(self.order, 2), self.setting.alpha, Parts.of(at)
        xp, by_row = library(at[1:3], alpha), parts.by_row()
        if not self._integrates:
            size, value = self.design.stacked_size, -np.inf if self.objective.affinity else 0.0
            return np.full((1, 1, 1), value), np.zeros((1, 1, 1, size)), np.zeros((1,) * 5)
        if at.model.multivariate:
            normals, log_weights = Normals.of(by_row.family.common), by_row.log_weights[..., 0]
            series = of_normals(normals, log_weights, alpha, at.model.resolution, order)
            return series[0], *(_finite(series[0], each) for each in series[1:])

        y, log_weight = at.rule(alpha[..., 0], self.objective.stretched)
        log_weight = log_weight + alpha[..., None] * self._stretch(y)
        power, rule = 1 + alpha[..., None], Rule(y, log_weight)
        terms = self._terms(by_row)(y)
        log_f, shares = log_sum_and_shares(terms.log_f + by_row.log_weights)
        value = rule.log_sum(power * log_f)
        if not order:
            return (value,)
        weight = power * xp.exp(power * log_f + log_weight - value[..., None])
        weight = xp.where(weight > 1e-40, weight, 0)
        f = _LogSum.where(weight > 0, terms, shares)
        gradient = f.gradient(weight)
        if order == 1:
            return value, gradient
        return value, gradient, f.hessian(weight, power) - _outer(gradient, gradient)


def _units(units: Arr, size: int) -> Series:
    """The factors of a `Series`, from one for each predictor, which follows its log weight."""
    is_predictor = np.arange(size // units.shape[-1]) == 1
    unit = library(units).where(is_predictor, units[..., None], 1.0).reshape(*units.shape[:3], size)
    return np.ones(unit.shape[:3]), unit, _outer(unit, unit)


def _by_row(terms: _Jets | NormalTerms) -> _Jets | NormalTerms:
    """With the points as an axis of groups, before that of the components."""
    xp = library(terms)
    if isinstance(terms, _Jets):
        return jax.tree.map(lambda each: each.mT[..., None], terms)
    normals = Normals(*(each[:, :, None] for each in terms.normals))
    log_f, z = (xp.moveaxis(each, -1, 2)[..., None] for each in (terms.log_f, terms.standard))
    return NormalTerms(log_f, normals, z)


def _finite(value: Arr, derivative: Arr) -> Arr:
    xp, own = library(value), (1,) * (derivative.ndim - value.ndim)
    return xp.where(xp.isfinite(value).reshape(value.shape + own), derivative, 0)


def _outer(left: Arr, right: Arr) -> Arr:
    return left[..., None] * right[..., None, :]


def _slopes(f: _LogSum, g: Series, found: Pulls, setting: Setting) -> Arr:
    """The gradient of each point's loss, with the axes (..., coordinate, point)."""
    of_integral = found.push + setting.normaliser * found.pull
    return g[1][..., None] * of_integral[..., None, :] - found.pull[..., None, :] * f.scores


def _derivatives(
    f: _LogSum, g: Series, pull: Arr, push: Arr, setting: Setting, order: int
) -> Series:
    """The gradient and the Hessian of the sum of the points' losses. `g` is their log integral."""
    alpha, normaliser = setting.alpha, setting.normaliser
    pulled, pushed = (each.sum(-1, keepdims=True) for each in (pull, push))
    of_f, of_integral = f.gradient(pull), pushed + normaliser * pulled
    gradient = of_integral * g[1] - of_f
    if order == 1:
        return (gradient,)
    half = alpha * normaliser * of_f + (pushed - alpha * normaliser**2 * pulled) / 2 * g[1]
    of_g = of_integral[..., None] * g[2] + _outer(half, g[1]) + _outer(g[1], half)
    return gradient, of_g - f.hessian(pull, alpha)
