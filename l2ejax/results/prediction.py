"""The part of a `Fit` that applies the model to new rows."""

from collections.abc import Mapping
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.inference import intervals
from l2ejax.inference.covariance import Errors, degrees_of_freedom
from l2ejax.inputs.censored import unpacked
from l2ejax.inputs.checks import new_predictors, new_response
from l2ejax.inputs.groups import Places
from l2ejax.inputs.rows import PRECISION, PREDICTORS, without_ends
from l2ejax.inputs.tables import as_numbers, read
from l2ejax.models.base import Params
from l2ejax.models.composite.mixture_integral import log_terms
from l2ejax.models.composite.wrapper import innermost
from l2ejax.models.layers import mixture_of
from l2ejax.models.support import wrapped
from l2ejax.models.values import checked_values
from l2ejax.models.within import log_likelihood
from l2ejax.results import rowwise
from l2ejax.results.uncertainty import Uncertainty

_NUDGE = 1e-3
"""In standard errors, the step for a derivative by differences."""


class Prediction(NamedTuple):
    """Predicted means, and the ends of an interval for each."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class NewRows(Uncertainty):
    """Predictions, densities and draws."""

    def predict(
        self,
        X: Any = None,
        *,
        fixed: Mapping[str, Any] | None = None,
        interval: str | None = None,
        level: float = 0.95,
        effects: bool = True,
    ) -> Any:
        """The mean of y at each row of X or, without X, at the rows that were fitted.

        Args:
            X: New predictors. A frame's columns are found by name.
            fixed: The new rows' offsets, trials and the like, if the fit had one value a row.
            interval: `"confidence"` adds an interval for the mean, and `"prediction"` one for a
                new y that follows the model. The result is then a tuple `(mean, low, high)`.
            level: The interval's probability.
            effects: Whether a row has the effects of its groups, or those of a typical group.
        """
        if interval not in (None, "confidence", "prediction"):
            raise InputError(f"`interval` must be 'confidence' or 'prediction', not {interval!r}.")
        own = self._own_known(X, fixed)
        places = self._places(X, effects=effects)
        known = own or self._known(X, fixed, for_mean=interval != "prediction", places=places)
        if own and places and not effects:
            sums = map(self._effects("effects").of_rows, (places, self._own_places))
            known = own | {"offset": own["offset"] + next(sums) - next(sums)}
        blank = np.zeros(max(map(len, known.values()), default=1))
        if interval is None:
            mean = rowwise.centre if self.status == "exact_fit" else rowwise.mean
            found = self._on_new(mean, blank, known)
        else:
            found = self._with_interval(blank, known, level, interval == "prediction", places)
        if self.model.circular:
            found = jax.tree.map(wrapped, found)
        if own:
            return jax.tree.map(lambda values: self.labels.align(values, np.nan), found)
        return found if known else jax.tree.map(lambda values: values[0], found)

    def log_density(
        self, y: Any, X: Any = None, *, fixed: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """The fitted log density at each row. It is NaN in a row with a missing value.

        A row of a `Censored` y has the log probability of its interval.
        """
        values, known = self._new_rows(y, X, fixed)
        return _unless_missing(self._on_new(rowwise.log_density, values, known), values, known)

    def cdf(self, y: Any, X: Any = None, *, fixed: Mapping[str, Any] | None = None) -> Any:
        """The fitted probability of a value at or below `y`, which broadcasts against X's rows.

        Examples:
            >>> time = l2.datasets.load("newcomb")["time"]
            >>> fit = l2.fit(l2.Normal(), time, criterion=l2.L2E())
            >>> fit.cdf([20, 30]).round(2)
            array([0.06, 0.72])
        """
        table = read(y, "y")
        values = np.asarray(table.values, float)
        if table.names and values.shape[1:] == (1,):  # a frame's one column runs along its rows
            values = values[:, 0]
        function = rowwise.reaches_centre if self.status == "exact_fit" else rowwise.cdf
        return self._elementwise(function, values, "y", X, fixed)

    def quantile(
        self,
        q: Any,
        X: Any = None,
        *,
        fixed: Mapping[str, Any] | None = None,
        interval: str | None = None,
        level: float = 0.95,
    ) -> Any:
        """The least y whose `cdf` reaches `q`, which broadcasts against X's rows.

        Args:
            interval: `"confidence"` gives a tuple of the quantiles and the ends of their intervals.

        Examples:
            >>> heat, light = l2.datasets.load("stars").values()
            >>> low, high = l2.fit(l2.Regression(l2.Normal()), light, heat).quantile([[0.1], [0.9]])
            >>> low.shape
            (47,)
        """
        q = as_numbers(q, "q")
        if not ((q >= 0) & (q <= 1)).all():
            raise InputError("`q` must hold probabilities, from 0 to 1.")
        if interval is None:
            return self._elementwise(rowwise.quantile, q, "q", X, fixed)
        if interval != "confidence":
            raise InputError(f"A quantile's `interval` must be 'confidence', not {interval!r}.")
        if self.model.discrete or self.solution.effects:
            raise InputError(
                "A quantile has no interval if y is a count, or the fit has grouped effects. "
                'The mean has: use `predict(interval="confidence")`.'
            )
        self._require_errors("An interval")
        steps = _root(self.errors, self._at_limit) * _NUDGE
        ask = partial(self._elementwise, rowwise.quantile, argument="q", X=X, fixed=fixed)
        found, low, high = ask(q), ask(0 * q), ask(0 * q + 1)
        moves = [np.subtract(*(ask(q, step=sign * each) for sign in (1, -1))) for each in steps.T]
        error = np.linalg.norm(moves, axis=0) / (2 * _NUDGE)
        margin = intervals.critical_value(level, self.errors.dof) * error
        ends = np.moveaxis(intervals.wald_interval(found, margin, low, high), -1, 0)
        return Prediction(found, *np.where(margin == 0, found, ends))

    def membership(
        self, y: Any = None, X: Any = None, *, fixed: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """A mixture's probability that each row came from each component: rows × components.

        Without arguments, the rows are those that were fitted. One that was left out, has a
        missing value or is impossible under every component has NaN. An outlier is shared out
        like any other row, so look at `outliers()` too.
        """
        if mixture_of(self.model) is None:
            raise InputError(f"Only a Mixture has `membership`, and this is {self.model!r}.")
        if y is None and X is None and fixed is None:
            return self.labels.align(self._on_new(_shares, *self._own_rows()[:2]), np.nan)
        return self._on_new(_shares, *self._new_rows(y, X, fixed))

    def sample(
        self,
        n: int | None = None,
        seed: int = 0,
        *,
        X: Any = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """`n` draws from the fitted model: one at each row of X, or at the fitted rows in turn."""
        if n is not None and not (isinstance(n, Integral) and n > 0):
            raise InputError(f"`n` must be a positive whole number, not {n!r:.40}.")
        known = self._own_known(X, fixed, n, seed) or self._known(X, fixed)
        count = max(map(len, known.values()), default=self.source.count)
        index = np.arange(count if n is None else n)
        known = {name: value[index % len(value)] for name, value in known.items()}
        return self._on_new(rowwise.draw, index, known, seed)

    def _new_rows(self, y: Any, X: Any, fixed: Any) -> tuple[np.ndarray, Params]:
        y, ends = unpacked(y, self.model.discrete)
        return new_response(y, self._space.layout, self.labels), self._known(X, fixed) | ends

    def _elementwise(
        self,
        function: rowwise.RowFunction,
        values: np.ndarray,
        argument: str,
        X: Any,
        fixed: Any,
        step: Any = None,
    ) -> Any:
        """Values whose last axis runs along the rows. Without X, those are the fitted rows.

        Args:
            step: A move of the flat parameters.
        """
        if self._space.layout.event:
            raise InputError(
                "A vector y has no `cdf` or `quantile`. Use `sample` or `log_density`."
            )
        own = {name: self.labels.align(v, np.nan) for name, v in self._own_known(X, fixed).items()}
        known = own or self._known(X, fixed)
        rows = np.arange(max(map(len, known.values()))) if known else np.array(0)
        if rows.size > 1 and values.shape[-1:] not in ((), (1,), rows.shape):
            raise InputError(
                f"`{argument}` has shape {values.shape}, and there are {rows.size} rows. Give one "
                f"value, one for each row, or shape ({values.size}, 1) for each at every row."
            )
        values, rows = np.broadcast_arrays(values, rows)
        known = {name: v[rows.ravel() % len(v)] for name, v in known.items()}
        params = self._working_params
        if step is not None:
            params = params | {k: params[k] + v for k, v in self._space.unflatten(step).items()}
        found = rowwise.on_new_rows(self._space.model, function, params, values.ravel(), known)
        return _unless_missing(found, values.ravel(), known).reshape(values.shape)[()]

    def _with_interval(
        self, blank: np.ndarray, known: Params, level: float, new_row: bool, places: Any = None
    ) -> Prediction:
        space, errors = self._space, self.errors
        self._require_errors("An interval")
        if new_row and space.layout.event:
            raise InputError(
                "A vector y has no prediction interval. Use `sample` or `log_density`."
            )
        mean, slopes, variance, bounds = self._linearised(blank, known, places, new_groups=new_row)
        variance += np.abs(errors.propagated(slopes, diagonal=True))
        error = np.sqrt(variance).reshape(mean.shape)
        margin = intervals.critical_value(level, errors.dof) * error
        low, high = bounds.swapaxes(0, 1).reshape(2, len(mean), *[-1] * (mean.ndim - 1))
        if not new_row:
            ends = intervals.wald_interval(mean, margin, low, high)
            return Prediction(mean, *np.moveaxis(ends, -1, 0))

        # These probabilities allow for an estimated spread, and give a normal y Student's interval.
        dof, reach = degrees_of_freedom(space, self.source.total), np.array([-1.0, 1.0])
        if space.size > self._linear_size and not (self.penalty or places):  # theirs need none
            reach *= intervals.critical_value(level, dof) * np.sqrt(self.source.total / dof)
        else:
            reach *= intervals.critical_value(level, np.inf)
        ends = self._on_new(rowwise.quantiles, blank, known, ndtr(reach.clip(-8, 8)))
        ends = intervals.widened(ends, mean, margin, low, high)
        return Prediction(mean, *(ends.round() if self.model.discrete else ends).T)

    def _linearised(
        self, blank: np.ndarray, known: Params, places: Any, *, new_groups: bool = False
    ) -> tuple[np.ndarray, ...]:
        """The means, their derivatives, what effects add to their variances, and their ranges."""
        slots = self._space.slots
        zeros = {name: np.zeros(slot.parameter.shape) for name, slot in slots.items()}
        zeros |= {"offset": np.zeros(())} if places else {}
        mean, named, bounds = self._on_new(rowwise.mean_and_slopes, blank, known, zeros)
        slopes = np.hstack([named[name].reshape(mean.size, -1) for name in slots])
        if not places:
            return mean, slopes, np.zeros(mean.size), bounds
        following, variance = self._effects("effects").doubt(places, new_groups=new_groups)
        slopes[:, : following.shape[1]] -= named["offset"][:, None] * following
        return mean, slopes, variance * named["offset"] ** 2, bounds

    def _own_known(self, X: Any, fixed: Any, most: int | None = None, seed: int = 0) -> Params:
        """The per-row values of the fitted rows, or none if new ones are given."""
        if X is not None or fixed is not None or not self.source.per_row:
            return {}
        with working():
            return without_ends(self._intact_source.sample(most or self.source.count, seed).known)

    @property
    def _own_places(self) -> list[Places]:
        raise InputError("This fit holds no rows. Pass a frame of new ones.")

    def _places(self, X: Any, *, effects: bool = True) -> list[Places] | None:
        """The groups of new rows, or of the fitted ones; or without `effects`, typical groups."""
        if self.solution.effects is None:
            return None
        if X is not None:
            from l2ejax.formulas import new_frames  # no other fit depends on formulaic

            return new_frames.places(self.encoder, X, self.solution.effects, typical=not effects)
        return [
            own if effects else own._replace(codes=0 * own.codes - 1) for own in self._own_places
        ]

    def _known(
        self, X: Any, fixed: Mapping[str, Any] | None, *, for_mean: bool = False, places: Any = None
    ) -> Params:
        """The per-row values of new rows."""
        known: Params = {}
        places = places or (X is not None and self._places(X))
        if self.encoder is not None and X is not None:
            X, known = self.encoder(X, fixed or ())
        layout, given = self._space.layout, known | dict(fixed or {})
        known = checked_values(self._space.model, layout, given, "fixed", per_row=True)
        declared = self._space.model.declare(layout)
        # A frame without the columns of the trials asks for probabilities.
        count, from_columns = 1, () if X is None else getattr(self.encoder, "sums", ())
        if X is not None or self._space.layout.columns is not None:
            known[PREDICTORS] = new_predictors(X, self._space.layout, self.labels)
            count = len(known[PREDICTORS])
        offset = self.given.get("offset", 0.0)
        if places and ("offset" in known or not np.ndim(offset)):
            known["offset"] = known.get("offset", offset) + self._effects("effects").of_rows(places)
        for name in set(self.source.per_row) - set(known):
            if (
                for_mean
                and name == self.model.spread
                and getattr(innermost(self.model), "symmetric", False)
            ):
                known[name] = np.ones(declared[name].shape)
            elif name == PRECISION or (
                for_mean and name in from_columns and declared[name].default is not None
            ):
                known[name] = np.float64(declared[name].default)
            else:
                raise InputError(
                    f"The fit had one `{name}` a row, so new rows need theirs: pass "
                    f"fixed={{{name!r}: ...}}."
                )
        for name in set(known) - {PREDICTORS}:
            if known[name].ndim == len(declared[name].shape):
                known[name] = np.broadcast_to(known[name], (count, *declared[name].shape))
        return known

    def _on_new(
        self, function: rowwise.RowFunction, y: np.ndarray, known: Params, *args: Any
    ) -> Any:
        known = {name: self._along(name, value, len(y)) for name, value in known.items()}
        return rowwise.on_new_rows(
            self._space.model, function, self._working_params, y, known, *args
        )

    @staticmethod
    def _along(name: str, value: np.ndarray, count: int) -> np.ndarray:
        if len(value) not in (1, count):
            raise InputError(f"`{name}` has {len(value)} rows, where {count} are needed.")
        return np.broadcast_to(value, (count, *value.shape[1:]))


def _root(errors: Errors, held: np.ndarray) -> np.ndarray:
    """R, with a covariance of RRᵀ."""
    back, middle = errors.factors or (np.eye(len(held)), np.nan_to_num(errors.covariance))
    unit = np.sqrt(middle.diagonal() + 1e-300)[:, None]
    values, vectors = np.linalg.eigh(middle / unit / unit.T)
    return np.where(held[:, None], 0, back @ (unit * vectors * np.sqrt(values.clip(0))))


def _unless_missing(found: np.ndarray, y: np.ndarray, known: Params) -> np.ndarray:
    for column in (y, *known.values()):
        found = np.where(np.isnan(column).any(tuple(range(1, column.ndim))), np.nan, found)
    return found


@rowwise.of_each_row
def _shares(model: Any, params: Params, y: Array) -> Array:
    terms = log_terms(partial(log_likelihood, mixture_of(model).family), params, y)
    return jax.nn.softmax(jnp.where(jnp.isnan(terms), -jnp.inf, terms))
