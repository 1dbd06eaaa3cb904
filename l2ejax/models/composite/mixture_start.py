"""Starts for a mixture: clusters around rows drawn as in k-means++, then steps of EM.

This is array code, with the axes of `quick_fit`. The components are one more axis of weightings.
"""

from typing import Any

import numpy as np

from l2ejax.execution.arrays import Arr, library, repeated
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models import weighted
from l2ejax.models.base import Params
from l2ejax.models.composite.components import as_groups, split
from l2ejax.models.distributions import Distributions
from l2ejax.models.layers import log_stretch
from l2ejax.models.quick_fits import condensed, quick_fit

_STEPS = 3
_COMPONENTS_A_TRIAL = 3
"""Many clusters are rarely all hit by luck, so each seed is the best of several draws."""
_FAR = 100.0
"""Times the median squared distance from a seed."""
_TIED = 1 + 1e-12
"""A count halfway between two seeds belongs to both, however its distances are rounded."""


def clustered(mixture: Any, y: Arr, weight: Arr, known: Params) -> Params | None:
    """A fit from clusters of the weighted rows. Different rows give different draws."""
    count = mixture.components
    key = (weight > 0) @ np.sqrt(np.arange(2.0, weight.shape[-1] + 2))
    if not mixture.circular:
        y, weight, known = condensed(y, weight, known)
    points = standardised(mixture, y, weight, known)
    trials = max(count // _COMPONENTS_A_TRIAL, 1)
    # The cap on the distance keeps a wild row from being a sure choice.
    cap = 4.0 * points.shape[-2] / trials**2
    distances = _distances_from_seeds(points, weight, key, count, trials, cap)
    least = distances.min(-2)
    if trials > 1:  # among many clusters, the one that took the wild rows would be lost
        typical = weighted.median(least.clip(max=cap), weight)[..., None]
        weight = weight * (least <= _FAR * typical + 1e-4 * cap)
    nearest = distances <= _TIED * least[..., None, :]
    em = EM(mixture, y, weight, known)
    params: Any = em.maximised(nearest / nearest.sum(-2, keepdims=True))
    return params and repeated(em.step, params, _STEPS)


def standardised(mixture: Any, y: Arr, weight: Arr, known: Params) -> Arr:
    """y and x about their means, over their mean deviations, with the axes (..., value, row)."""
    xp = library(y, weight, known)
    y = log_stretch(mixture, y) if mixture.stretchable == "log" else y  # that is log y
    parts = [y.mT if y.ndim > weight.ndim else y[..., None, :]]
    parts += [known[PREDICTORS].mT] if PREDICTORS in known else []
    weight = weight[..., None, :]
    centred = [part - weighted.average(part, weight)[..., None] for part in parts]
    points = xp.where(weight > 0, xp.concatenate(centred, -2), 0.0)
    return points / weighted.positive(weighted.average(abs(points), weight))[..., None]


def _distances_from_seeds(
    points: Arr, weight: Arr, key: Arr, count: int, trials: int, cap: float
) -> Arr:
    """Squared, with the axes (..., seed, row). Rows far from the earlier seeds are likelier."""
    xp = library(points)

    def seed(state: tuple[Any, Arr, Arr]) -> tuple[Any, Arr, Arr]:
        at, nearest, found = state
        draws = key[..., None] * xp.sqrt(at * trials + np.arange(trials) + 1.5) % 1
        chance = (weight * (nearest + 1e-30)).cumsum(-1)[..., None, :]
        drawn = (chance > draws[..., None] * chance[..., -1:]).argmax(-1)
        tried = xp.take_along_axis(points, drawn[..., None, :], -1)
        distances = ((points[..., None, :] - tried[..., None]) ** 2).sum(-3)
        left = xp.vecdot(xp.minimum(nearest[..., None, :], distances), weight[..., None, :])
        best = xp.take_along_axis(distances, left.argmin(-1)[..., None, None], -2)
        found = xp.where(xp.arange(count)[:, None] == at, best, found)
        return at + 1, xp.minimum(nearest, best[..., 0, :]), found

    blank = xp.zeros((*weight.shape[:-1], count, weight.shape[-1]))
    return repeated(seed, (0, xp.full(weight.shape, cap), blank), count)[2]


def shares_of(terms: Arr, axis: int) -> Arr:
    """A row's probabilities from its log wₖfₖ. They are equal if no component can give it."""
    xp = library(terms)
    terms = xp.where(terms > -1e300, terms, -1e300)
    relative = xp.exp(terms - terms.max(axis, keepdims=True))
    return relative / relative.sum(axis, keepdims=True)


class EM:
    """The weighted rows of one mixture, with an axis of components before that of the rows."""

    def __init__(self, mixture: Any, y: Arr, weight: Arr, known: Params):
        self.xp = xp = library(y, weight, known)
        self.family, self.shared, self.axes = mixture.family, mixture.shared, weight.ndim - 1
        self.y, self.weight = xp.expand_dims(y, self.axes), weight[..., None, :]
        stacked, shared = split(known, self.axes + 1)
        self.known = {
            name: value.swapaxes(self.axes, self.axes + 1) for name, value in stacked.items()
        }
        self.known |= {name: xp.expand_dims(value, self.axes) for name, value in shared.items()}
        self.fixed_weights = self.known.pop("weights", None)

    def step(self, params: Params) -> Params | None:
        """Share each row among the components by its density under them, and refit each."""
        last = as_groups(params, self.axes)
        last.pop("weights", None)
        weights = params["weights"][..., None] if self.fixed_weights is None else self.fixed_weights
        terms = self.xp.log(weights) + self._distributions(last).log_density(self.y)
        return self.maximised(shares_of(terms, -2), last)

    def maximised(self, shares: Arr, last: Params | None = None) -> Params | None:
        """Each component's fit to its `shares` of the rows."""
        family = self.family
        # A trace of every row keeps a component from closing in on a few, where `_pooled` cannot.
        trace = 1e-30 if family.spread or family.discrete else 0.02
        weight = self.weight * (shares + trace / self.weight.sum(-1, keepdims=True))
        found = quick_fit(family, self.y, weight, self.known, last)
        if found is None:
            return None
        sizes = weight.sum(-1)
        if family.spread in found:
            found[family.spread] = _pooled(found[family.spread], sizes)
        found |= {name: found[name].mean(self.axes) for name in self.shared & found.keys()}
        return found | {"weights": weighted.shares(sizes + 0.5)}

    def _distributions(self, params: Params) -> Distributions:
        axes, common, own = self.axes + 1, dict(params), {}
        for name, value in self.known.items():
            if value.shape[axes] == 1 and name != PREDICTORS:
                common[name] = value.squeeze(axes)
            else:
                own[name] = value
        return Distributions.of(self.family, common, own, axes)


def _pooled(spreads: Arr, sizes: Arr) -> Arr:
    """Give each component one more row, with the pooled variance, so that none is a spike."""
    scalar, axis = spreads.ndim == sizes.ndim, sizes.ndim - 1
    variances, counts = (spreads**2, sizes) if scalar else (spreads, sizes[..., None, None])
    totals = counts * variances
    pooled = totals.sum(axis, keepdims=True) / counts.sum(axis, keepdims=True)
    blended = (totals + pooled) / (counts + 1)
    return library(blended).sqrt(blended) if scalar else blended
