"""A fit's rows as the plots need them."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri_exp

import l2ejax
from l2ejax.errors import FitError, InputError
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.atoms import at_atoms
from l2ejax.models.base import Model, Params
from l2ejax.models.layers import log_mass, mass_name
from l2ejax.models.support import wrapped
from l2ejax.models.within import log_within
from l2ejax.results import rowwise
from l2ejax.results.fitted import BaseFit

MOST_ROWS = 2**20
_COMPARED_ROWS = 2**16
_COPIES = 2**16
_SEED = 0x51A7E5D1
"""Not a common one: the draws that simulated a binary y would make its residuals look wrong."""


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
        if not (alpha or self.fit._is_likelihood):
            return "robust fit"
        return {0.0: "maximum likelihood", 1.0: "L2E"}.get(alpha, f"robust fit, α = {alpha:.2g}")

    def y_name(self, column: int = 0) -> str:
        default = f"y[{column}]" if self.rows.y.ndim > 1 else "y"
        return self.fit.labels.y[column] if self.fit.labels.y else default

    def x_name(self) -> str:
        return self.fit.labels.x[0] if self.fit.labels.x else "x"

    def copies(self) -> tuple[np.ndarray, Rows]:
        """Positions and rows, with frequent counts repeated: each copy has its own residual."""
        weight, model = self.rows.weight, self.fit._space.model
        most = max(_COPIES // len(weight), 1) if model.discrete or model.atoms else 1
        count = np.where(self.outliers, 1, np.clip(np.ceil(weight), 1, most)).astype(int)
        index = np.arange(len(weight)).repeat(count)
        return index, self.rows._replace(weight=weight / count).take(index)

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
            return l2ejax.fit(
                fit._space.model, y, rows.known.get(PREDICTORS), weight_kind="frequency", **options
            )
        except (FitError, InputError):
            return None


def curve(fit: BaseFit, y: np.ndarray, known: Params | None = None) -> np.ndarray:
    """The fitted density at values of y."""
    return np.exp(fit._on_new(rowwise.log_density, y, known or {}))


def standardised(fit: BaseFit, rows: Rows) -> np.ndarray:
    """Quantile residuals, which are standard normal under the model, or a vector's distances."""
    if rows.y.ndim > 1:
        return fit._on_new(_distance, rows.y, rows.known)
    below, own, above = fit._on_new(_log_shares, rows.y, rows.known)
    # Dunn and Smyth (1996) place a row at random within the probability of its own value.
    share = np.random.default_rng(_SEED).random(len(own))
    with np.errstate(all="ignore"):
        below = below + np.log1p(-share * np.exp(np.fmin(own - below, 0)))
        above = above + np.log1p((share - 1) * np.exp(np.fmin(own - above, 0)))
    return np.where(below < above, ndtri_exp(below), -ndtri_exp(above))


@rowwise.of_each_row
def _log_shares(model: Model, params: Params, y: Array) -> tuple[Array, ...]:
    """log P(Y ≤ y), log P(Y = y) and log P(Y ≥ y). Each tail keeps its digits, however far out."""
    low, high = jnp.array([-jnp.inf, jnp.inf])
    if model.circular:
        low = model.mean(params) - np.pi
        y, high = wrapped(y, low), low + 2 * np.pi
    tails = jax.vmap(partial(log_within, model, params))(jnp.array([low, y]), jnp.array([y, high]))
    own = jnp.where(model.discrete | at_atoms(model, y), model.log_density(params, y), -jnp.inf)
    return tuple(each - log_mass(model, params) for each in (tails[0][0], own, tails[0][1]))


@rowwise.of_each_row
def _distance(model: Model, params: Params, y: Array) -> Array:
    """√(2·log(peak/f)), which in a normal is the Mahalanobis distance."""
    log_f = jnp.fmax(model.log_density(params, y), -jnp.inf)
    return jnp.sqrt(2 * jnp.maximum(model.log_peak(params) - log_f, 0))


def require(condition: Any, plot: str, needs: str, instead: str) -> None:
    if not condition:
        raise InputError(f"`{plot}` needs {needs}. For this fit, use {instead}.")
