"""A fit's rows as the plots need them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import l2ejax
from l2ejax.errors import FitError, InputError
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.base import Model, Params
from l2ejax.models.layers import mass_name
from l2ejax.models.within import log_likelihood
from l2ejax.results import rowwise
from l2ejax.results.fitted import BaseFit

MOST_ROWS = 2**20
_COMPARED_ROWS = 2**16


@dataclass
class Shown:
    """All the rows of a fit or, of more than a million, a random sample."""

    fit: BaseFit
    rows: Rows

    @classmethod
    def of(cls, fit: BaseFit, plot: str, *, exact: bool = False, censored: bool = False) -> "Shown":
        """The options say whether the plot can show a fit whose scale is 0, and a censored y."""
        if not isinstance(fit, BaseFit):
            raise TypeError(f"`{plot}` takes a Fit, not a {type(fit).__name__}.")
        if fit.status == "exact_fit" and not exact:
            raise InputError(f"An exact fit has no `{plot}`, as its scale is 0. Use `fit.plot()`.")
        require(censored or not fit.source.layout.censored, plot, "an exact y", "`survival`")
        sampled, rows = fit._on_sample(MOST_ROWS)
        return cls(sampled if len(rows.weight) == MOST_ROWS < fit.source.count else fit, rows)

    @cached_property
    def outliers(self) -> np.ndarray:
        return np.concatenate(list(self.fit.iter_outliers()))

    @property
    def positions(self) -> np.ndarray:
        used = self.fit.labels.used
        return np.arange(len(self.rows.weight)) if used is None else np.flatnonzero(used)

    @property
    def names(self) -> np.ndarray:
        """What the user calls each row: its label in the index, or its position."""
        index = self.fit.labels.index
        return self.positions if index is None else np.asarray(index)[self.positions]

    @property
    def label(self) -> str:
        criterion, alpha = self.fit.criterion, self.fit.criterion.power
        if criterion.tuning != "alpha":
            return type(criterion).__name__
        return {0.0: "maximum likelihood", 1.0: "L2E"}.get(alpha, f"robust fit, α = {alpha:.2g}")

    def y_name(self, column: int = 0) -> str:
        default = f"y[{column}]" if self.rows.y.ndim > 1 else "y"
        return self.fit.labels.y[column] if self.fit.labels.y else default

    def x_name(self) -> str:
        return self.fit.labels.x[0] if self.fit.labels.x else "x"

    def standardised(self) -> np.ndarray:
        return self.fit._on_new(standardised, self.rows.y, self.rows.known)

    def classical(self) -> BaseFit | None:
        """Maximum likelihood on the same rows, unless that is the fit itself or does not exist."""
        fit, rows = self.fit, self.rows
        if fit._is_likelihood:
            return None
        if len(rows.weight) > _COMPARED_ROWS:
            rows = rows.take(np.random.default_rng(0).choice(len(rows.weight), _COMPARED_ROWS))
        fixed = (
            fit.given | rows.fixed | ({mass_name(fit.model): 1.0} if mass_name(fit.model) else {})
        )
        options = {"fixed": fixed, "sample_weight": rows.weight, "criterion": l2ejax.MLE()}
        y = l2ejax.Censored(*rows.ends) if fit.source.layout.censored else rows.y
        try:
            return l2ejax.fit(fit.model, y, rows.known.get(PREDICTORS), **options)
        except (FitError, InputError):
            return None


def curve(fit: BaseFit, y: np.ndarray, known: Params | None = None) -> np.ndarray:
    """The fitted density at values of y."""
    return np.exp(fit._on_new(rowwise.log_density, y, known or {}))


@rowwise.of_each_row
def standardised(model: Model, params: Params, y: Array) -> Array:
    """±√(2·log(peak/f)): in a normal, the residual over the scale, or the Mahalanobis distance."""
    log_f = jnp.fmax(log_likelihood(model, params, y), -jnp.inf)
    size = jnp.sqrt(2 * jnp.maximum(model.log_peak(params) - log_f, 0))
    if y.ndim:
        return size
    slope = model.mean(params) - y
    if not model.discrete:
        own = jax.grad(model.log_density, 1)(params, y)
        slope = jnp.where(jnp.abs(own) > 0, own, slope)
    return jnp.where(slope > 0, -size, size)


def require(condition: Any, plot: str, needs: str, instead: str) -> None:
    if not condition:
        raise InputError(f"`{plot}` needs {needs}. For this fit, use {instead}.")
