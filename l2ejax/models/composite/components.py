"""A mixture's parameters, taken apart by component."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.integrals.locate import finite
from l2ejax.models.base import Model, Params
from l2ejax.models.composite.wrapper import centre
from l2ejax.models.families.multivariate_normal import MultivariateNormal
from l2ejax.models.layers import is_mixed, layers, mixture_of
from l2ejax.models.matrices import cholesky, whitener
from l2ejax.models.numeric import CUTS

Distributions = Any
"""The class of that name, whose module imports this one."""
Series = tuple[Arr, ...]
"""A value, and then as far as they are wanted its gradient and its Hessian."""

_NEGLIGIBLE = -100.0
"""The log of a share that counts as 0, since products of subnormal numbers are slow."""
_APART = 128.0
"""The widths that a row's adaptive rule can span. Beyond, the distance between two components
moves the log integral by 1e-4 if they are Cauchy, and not at all if their tails are light."""


def split(params: Params, axes: int = 0) -> tuple[Params, Params]:
    """The values that have a component axis after so many others, and those that are shared."""
    stacked = {
        name: value
        for name, value in params.items()
        if name != PREDICTORS and np.ndim(value) > axes
    }
    return stacked, {name: value for name, value in params.items() if name not in stacked}


def as_groups(params: Params, axes: int) -> Params:
    """The components as one more leading axis, along which the shared values broadcast."""
    expand_dims, shared = library(params).expand_dims, split(params, axes)[1]
    return params | {name: expand_dims(value, axes) for name, value in shared.items()}


def each(function: Callable[[Params], Any], params: Params) -> Any:
    """Stack `function` of each component's parameters. Its share of the mass is `weights`."""
    stacked, shared = split(params)
    return jax.vmap(lambda own: function({**shared, **own}))(stacked)


def one(params: Params, index: Any) -> Params:
    """The parameters of one component."""
    stacked, shared = split(params)
    return {**shared, **{name: jnp.asarray(value)[index] for name, value in stacked.items()}}


@lru_cache(maxsize=1024)
def by_parts(model: Model) -> bool:
    """Whether it is a mixture for which `Parts` can answer."""
    mixture = mixture_of(model)
    if mixture is None or mixture is not model or is_mixed(model):
        return False
    if not type(model).__module__.startswith("l2ejax."):  # a user's subclass may differ
        return False
    return type(layers(model)[1]) is MultivariateNormal or not (
        model.multivariate or model.dimension
    )


class Parts(NamedTuple):
    """Mixtures as distributions of their family, whose kernels serve any number of components.

    This is array code. Its arguments and results are as in `Distributions`.
    """

    model: Model
    family: Distributions
    """The components are the last axis of its groups."""
    log_weights: Arr
    """With the axes of those groups, and one of rows."""

    @classmethod
    def of(cls, at: Distributions) -> "Parts":
        """The mixture in `at`. Any other model, alike for all rows, is a mixture of one."""
        xp, (model, common, own, axes) = library(at[1:3]), at
        if (mixture := mixture_of(model)) is None:
            common = {name: xp.expand_dims(value, axes) for name, value in common.items()}
            return cls(model, type(at)(model, common, {}, axes + 1), np.zeros((1,) * (axes + 2)))
        common = as_groups(common, axes)
        own = {name: v.swapaxes(axes, axes + 1) for name, v in as_groups(own, axes + 1).items()}
        weights = own.pop("weights") if "weights" in own else common.pop("weights")[..., None]
        return cls(mixture, type(at)(mixture.family, common, own, axes + 1), xp.log(weights))

    def by_row(self) -> "Parts":
        """With the rows as one more axis of groups, so that nodes can take their place."""
        family, axis = self.family, self.family.axes - 1
        xp = library(family[1:3])
        common = {name: xp.expand_dims(value, axis) for name, value in family.common.items()}
        common |= {name: value.swapaxes(axis, axis + 1) for name, value in family.own.items()}
        family = family._replace(common=common, own={}, axes=axis + 2)
        return Parts(self.model, family, self.log_weights.mT[..., None])

    def of_each(self, function: Callable[..., Array]) -> Arr:
        """`function(family, one component's params, 0)`, for every component in every row."""
        return self.family.apply(function, np.zeros((1,) * (self.family.axes + 1)))

    def terms(self, y: Arr) -> Arr:
        """log wₖfₖ(y), with the axis of the components before that of the rows."""
        y = library(y).expand_dims(y, self.family.axes - 1)
        return self.log_weights + self.family.log_density(y)

    def log_density(self, y: Arr) -> Arr:
        return log_sum_and_shares(self.terms(y))[0]

    def bounds(self) -> tuple[Arr, Arr]:
        if self.model.circular:  # a turn that begins where f is lowest
            cuts = CUTS[(None,) * self.family.axes]
            low = CUTS[finite(self.by_row().log_density(cuts)).argmin(-1)]
            return low, low + 2 * np.pi
        low, high = self.family.bounds()
        return low.min(-2), high.max(-2)

    def marks(self) -> Arr:
        """A landmark of each component, on a last axis."""
        return self.of_each(landmark).mT

    def mean(self) -> Arr:
        means = self.family.mean()
        weights = library(self.log_weights).exp(self.log_weights)
        weights = weights.reshape(weights.shape + (1,) * (means.ndim - weights.ndim))
        return (weights * means).sum(self.family.axes - 1)

    def log_peak(self) -> Arr:
        """The highest log f on the lines between the components' centres."""
        axis, at = self.family.axes - 1, self.by_row()
        centres = self.family.centre().swapaxes(axis, axis + 1)
        event = centres.shape[axis + 2 :]
        centres = centres.reshape(*centres.shape[: axis + 2], 1, -1)
        first, second = (centres[..., k, :, :] for k in np.triu_indices(centres.shape[-3], 1))
        y = first + np.linspace(0, 1, 33)[:, None] * (second - first)
        return at.log_density(y.reshape(*y.shape[: axis + 1], -1, *event)).max(-1)

    def widths(self) -> Arr:
        """Each component's spread, or else 1 over its peak, on a last axis."""
        if spread := self.family.model.spread:
            return self.by_row().family.common[spread]
        return library(self.family[1:3]).exp(-self.family.log_peak()).mT

    def narrowness(self) -> Arr:
        """How many times narrower each component is than the heaviest other, in the first row."""
        xp, ratios = library(self.family[1:3]), self.ratios()
        others = xp.where(np.eye(ratios.shape[-1]), -np.inf, self.log_weights[..., None, :, 0])
        heaviest = others.argmax(-1)[..., None] == np.arange(ratios.shape[-1])
        return xp.where(heaviest, ratios.mT, 0).sum(-1)

    def scale_ratio(self) -> Arr:
        """The largest component's spread over the smallest's, in the direction where it is most.

        A likelihood is unbounded unless this is bounded. For counts, where it never is, this is 1.
        """
        return np.ones(()) if self.model.discrete else self.ratios().max((-2, -1))

    def ratios(self) -> Arr:
        """At [i, j], component i's spread over component j's in the first row, where it is most."""
        family, xp = self.family, library(self.family[1:3])
        if family.model.spread is None:
            peaks = family.log_peak()[..., 0]
            return xp.exp(peaks[..., None, :] - peaks[..., None])
        spreads = self.by_row().family.common[family.model.spread].take(0, family.axes - 1)
        if spreads.ndim == family.axes:
            return spreads[..., None] / spreads[..., None, :]
        relative = whitener(spreads)[..., None, :, :, :] @ cholesky(spreads)[..., None, :, :]
        squares = relative @ relative.mT
        known = xp.isfinite(squares).all((-2, -1))
        largest = xp.linalg.eigvalsh(xp.where(known[..., None, None], squares, 0))[..., -1]
        return xp.where(known, xp.sqrt(largest), np.inf)


def closed_up(at: Distributions) -> tuple[Distributions, Arr | None]:
    """A mixture of regressions with about the same ∫f^(1+α), and no gap over `_APART` widths.

    A wild x puts components where floats cannot hold the nodes. It would also multiply any rounding
    error in the integral's slope, which is 0 in the predictor of a component that is alone.

    Returns:
        The mixture, and whether each component has another near it. Any other model, and None.
    """
    model, centres = at.model, at.own.get("intercept")
    shifted = mixture_of(model) and model.location == "intercept" and not model.circular
    if not shifted or model.multivariate or centres is None or PREDICTORS in at.own:
        return at, None
    xp = library(at[1:3])
    width, ordered = Parts.of(at).widths().max(-1, keepdims=True), xp.sort(centres)
    most = _APART * xp.exp2(xp.round(xp.log2(width)))  # so that it has no slope in the widths
    places = xp.cumsum(xp.fmin(xp.diff(ordered, prepend=ordered[..., :1]), most), -1)
    places = xp.take_along_axis(places, xp.argsort(xp.argsort(centres)), -1)
    near = abs(centres[..., None] - centres[..., None, :]) < most[..., None]
    return at._replace(own=at.own | {"intercept": places}), near.sum(-1) > 1


def landmark(family: Model, params: Params, _: Any = None) -> Array:
    """The one value of y that marks a component."""
    return (family.landmarks(params) or [centre(family, params)])[0]


def log_sum_and_shares(terms: Arr) -> tuple[Arr, Arr]:
    """log Σ exp over the last axis but one, and each term's share, which is NaN if all are −inf."""
    xp = library(terms)
    top = xp.maximum(terms.max(-2, keepdims=True), -1e308)
    relative = terms - top
    parts = xp.where(relative > _NEGLIGIBLE, xp.exp(xp.maximum(relative, _NEGLIGIBLE)), 0)
    total = parts.sum(-2, keepdims=True)
    return (top + xp.log(total))[..., 0, :], parts * (1 / total)


def block_diagonal(blocks: Arr) -> Arr:
    """One matrix from a square block for each component."""
    count, size = blocks.shape[-3:-1]
    stacked, own = blocks.reshape(*blocks.shape[:-3], -1, size), np.arange(count * size) // size
    return library(blocks).tile(stacked, count) * (own[:, None] == own)


def bordered(blocks: Arr) -> Arr:
    """Second derivatives, with a first row and column of zeros for the log weight."""
    return library(blocks).pad(blocks, [(0, 0)] * (blocks.ndim - 2) + [(1, 0), (1, 0)])
