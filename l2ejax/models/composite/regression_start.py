"""Starts for a regression: least squares on the link scale, then Fisher scoring."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models import weighted
from l2ejax.models.atoms import at_atoms
from l2ejax.models.base import Params
from l2ejax.models.links import LINKS, Linkable

_STEPS = 4
_LONGEST_STEP = 1.5
"""The most by which one step may move η, in root mean square, under a link that is not linear."""


class Reweighting:
    """The weighted rows of one `Regression`, with fixed coefficients moved into the offset."""

    def __init__(self, model: Any, y: Array, weight: Array, known: Params):
        self.model, self.y, self.every, self.known = model, y, weight, known
        self.weight = weight * ~at_atoms(model, y) if model.atoms else weight
        self.family, self.link = model.inner.plain, LINKS[model.link_name]
        x = known[PREDICTORS]
        self.free_intercept = model.intercept and "intercept" not in known
        self.offset = self._by_row(known.get("offset", 0.0))
        if "intercept" in known:
            self.offset += known["intercept"]
        if "coef" in known:
            self.offset += jax.vmap(jnp.matmul)(x, known["coef"])
            x = x[:, :0]
        self.design = jnp.column_stack([jnp.ones(len(x)), x]) if self.free_intercept else x

    def _by_row(self, values: Any) -> Any:
        """One value a row, against a y that may be a vector."""
        return values[:, None] if self.y.ndim > jnp.ndim(values) > 0 else values

    def first(self) -> Params | None:
        family, weight = self.family, self.weight
        guess = family.guess(self.y, self.known) if isinstance(family, Linkable) else self.y
        target = self.link.forward(guess) - self.offset
        if family.spread in self.known and self.y.ndim == 1:
            weight = weighted.precision(self.known[family.spread], weight)
        params = self._completed(self._solve(target, weight))
        if params is None or self.model.by_least_squares or not isinstance(family, Linkable):
            return params
        return jax.lax.fori_loop(0, _STEPS, lambda _, params: self.step(params), params)

    def step(self, params: Params) -> Params | None:
        model, family = self.model, self.family
        if model.by_least_squares or not isinstance(family, Linkable):
            return self.first()
        pieces = [params["intercept"][None]] if self.free_intercept else []
        pieces += [] if "coef" in self.known else [params["coef"]]
        beta = jnp.concatenate([jnp.zeros((0, *self.y.shape[1:])), *pieces])

        def working(eta: Array, y: Array, row: Params) -> tuple[Array, Array]:
            own = model.conditional({**params, **row})
            residual, deviation = family.working(own, y)
            if y.ndim:
                return residual, deviation
            low, high = family.bounds(own)
            slope = jax.grad(self.link.inverse)(eta)
            inside = (low <= y) & (y <= high) | family.circular
            return jnp.where(inside, residual / slope, jnp.nan), deviation / slope

        eta = self.design @ beta + self.offset
        residual, deviation = jax.vmap(working)(eta, self.y, self.known)
        weight = self.weight * (jnp.isfinite(deviation) & (deviation > 0))
        change = self._solve(residual, weighted.precision(deviation, weight))
        if model.link_name != "identity":
            length = weighted.root_mean_square(self.design @ change, self.weight)
            change *= jnp.minimum(_LONGEST_STEP / length, 1.0)
        return self._completed(beta + jnp.where(jnp.isfinite(change).all(), change, 0.0))

    def _solve(self, target: Array, weight: Array) -> Array:
        usable = jnp.isfinite(target).reshape(len(target), -1).all(1)
        target = jnp.where(self._by_row(usable), target, 0.0)
        return weighted.least_squares(self.design, target, weight * usable)

    def _completed(self, beta: Array) -> Params | None:
        """The coefficients by name, with the family's start for its other parameters."""
        model = self.model
        linked = model.linked_values(self.design @ beta + self.offset)
        others = model.inner.start(self.y, self.every, {**self.known, **linked})
        if others is None:
            return None
        params = {name: value for name, value in others.items() if name != model.linked_name}
        if model.scale_columns is not None:
            columns = model.scale_predictors(self.known).shape[1]
            params[f"{model.scale_name}_intercept"] = jnp.log(params.pop(model.scale_name))
            params[f"{model.scale_name}_coef"] = jnp.zeros(columns)
        if self.free_intercept:
            params["intercept"] = beta[0]
        if "coef" not in self.known:
            params["coef"] = beta[int(self.free_intercept) :]
        return {name: jnp.asarray(value, float) for name, value in params.items()}
