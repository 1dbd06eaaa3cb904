"""Starts for a regression: least squares on the link scale, then Fisher scoring."""

from typing import Any

import numpy as np

from l2ejax.execution.arrays import Arr, library, repeated
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models import weighted
from l2ejax.models.atoms import at_atoms
from l2ejax.models.base import Params
from l2ejax.models.composite.modified import plain
from l2ejax.models.links import LINKS, Linkable
from l2ejax.models.matrices import times
from l2ejax.models.quick_fits import by_row, quick_fit

_STEPS = 4
_LONGEST_STEP = 1.5
"""The most by which one step may move η, in root mean square, under a link that is not linear."""
_FLAT = 1e-100
"""A scale's first slopes. At 0, a row whose x² overflows would count, and spoil the step."""


class Reweighting:
    """The weighted rows of one `Regression`, with fixed coefficients moved into the offset.

    This is array code, with the axes of `quick_fit`. β has those of the weightings, then one of
    columns, then any of y's own.
    """

    def __init__(self, model: Any, y: Arr, weight: Arr, known: Params):
        self.xp = xp = library(y, weight, known)
        self.model, self.y, self.every, self.known = model, y, weight, known
        self.axes, self.vector = weight.ndim - 1, y.ndim > weight.ndim
        self.weight = weight * ~at_atoms(model, y) if model.atoms else weight
        self.family, self.link = plain(model.inner), LINKS[model.link_name]
        self.scoring = isinstance(self.family, Linkable) and not model.by_least_squares
        x = model.own_x(model.linked_name, known[PREDICTORS])
        self.free_intercept = model.intercept and "intercept" not in known
        offset = known.get("offset", np.zeros((1,) * y.ndim))
        self.offset = offset if offset.ndim == y.ndim else self._against_y(offset)
        if "intercept" in known:
            self.offset = self.offset + known["intercept"]
        if "coef" in known:
            self.offset = self.offset + (self._against_y(x) * known["coef"]).sum(self.axes + 1)
            x = x[..., :0]
        ones = xp.ones((*x.shape[:-1], int(self.free_intercept)))
        self.design = xp.concatenate([ones, x], -1)

    def first(self) -> Params | None:
        family, weight = self.family, self.weight
        guess = family.guess(self.y, self.known) if isinstance(family, Linkable) else self.y
        target = self.link.forward(guess) - self.offset
        if family.spread in self.known and not self.vector:
            weight = weighted.precision(self.known[family.spread], weight)
        params: Any = self._completed(self._solve(target, weight))
        return repeated(self.step, params, _STEPS) if params and self.scoring else params

    def step(self, params: Params) -> Params | None:
        if not self.scoring:
            return self.first()
        xp, own = self.xp, by_row(params, self.axes)
        pieces = [own["intercept"]] if self.free_intercept else []
        pieces += [] if "coef" in self.known else [params["coef"]]
        none = np.zeros((*self.weight.shape[:-1], 0, *self.y.shape[self.axes + 1 :]))
        beta = xp.concatenate([none, *pieces], self.axes)

        residual, deviation = self._working(own | self.known, self._fitted(beta) + self.offset)
        weight = self.weight * (xp.isfinite(deviation) & (deviation > 0))
        change = self._solve(residual, weighted.precision(deviation, weight))
        if self.model.link_name != "identity":
            length = weighted.root_mean_square(self._fitted(change), self.weight)
            change = change * xp.minimum(_LONGEST_STEP / length, 1.0)[..., None]
        finite = xp.isfinite(change).all(tuple(range(self.axes, change.ndim)), keepdims=True)
        return self._completed(beta + xp.where(finite, change, 0.0))

    def _against_y(self, values: Arr) -> Arr:
        """With a last axis of length 1 if y is a vector."""
        return values[..., None] if self.vector else values

    def _fitted(self, beta: Arr) -> Arr:
        return self.design @ beta if self.vector else times(beta, self.design.mT)

    def _working(self, own: Params, eta: Arr) -> tuple[Arr, Arr]:
        """Each row's residual and deviation on the scale of η."""
        model, family, y = self.model, self.family, self.y
        own = own | model.linked_values(eta) | model.other_values(model.other_predictors(own))
        residual, deviation = family.working(own, y)
        if self.vector:
            return residual, deviation
        (low, high), slope = family.bounds(own), self.link.slope(eta)
        inside = (low <= y) & (y <= high) | family.circular
        return self.xp.where(inside, residual / slope, np.nan), deviation / slope

    def _solve(self, target: Arr, weight: Arr) -> Arr:
        usable = self.xp.isfinite(target)
        if self.xp is not np or not usable.all():
            usable = usable.all(-1) if self.vector else usable
            target, weight = self.xp.where(self._against_y(usable), target, 0.0), weight * usable
        return weighted.least_squares(self.design, target, weight)

    def _completed(self, beta: Arr) -> Params | None:
        """The coefficients by name, with the family's start for its other parameters."""
        model, groups = self.model, (slice(None),) * self.axes
        params = self._others(beta)
        if params is None:
            return None
        for name, link in model.driven.items():
            columns = model.own_x(name, self.known[PREDICTORS]).shape[-1]
            params[f"{name}_intercept"] = link.forward(params.pop(name))
            params[f"{name}_coef"] = self.xp.full((*self.weight.shape[:-1], columns), _FLAT)
        if self.free_intercept:
            params["intercept"] = beta[(*groups, 0)]
        if "coef" not in self.known:
            params["coef"] = beta[(*groups, slice(int(self.free_intercept), None))]
        return params

    def _others(self, beta: Arr) -> Params | None:
        model = self.model
        if model.estimated.keys() - self.known.keys() <= {model.linked_name}:
            return {}
        linked = model.linked_values(self._fitted(beta) + self.offset)
        known = {
            name: value for name, value in self.known.items() if name in model.inner_parameters
        }
        return quick_fit(model.inner, self.y, self.every, known | linked)
