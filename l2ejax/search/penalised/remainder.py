"""The model without its penalised coefficients, whose predictor then enters as an offset.

The ordinary search fits what remains, such as a scale or a shape, to held-out predictions. One
kernel then gives each row's loss and its derivatives in the predictor, for any family.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import program
from l2ejax.criteria.dpd import DPD, MLE
from l2ejax.criteria.objective import (
    Objective,
    Setting,
    log_densities,
    log_integrals,
    normalised,
    row_losses,
)
from l2ejax.errors import FitError
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import PREDICTORS, Layout, Rows, bucket
from l2ejax.models.space import Space
from l2ejax.search.cohort import Cohort
from l2ejax.search.default.minimising import minimised
from l2ejax.search.default.views import surprises
from l2ejax.search.penalised.columns import ScaledColumns
from l2ejax.search.problem import Answer, Problem
from l2ejax.sources.memory import MemorySource

_LARGEST = 1e100
"""No derivative is larger, and an impossible row's loss is its square."""
_NEAREST = 1e-7
"""In standardised units. A row that is nearer to a kink is given the curvature at this distance."""


class RowLosses(NamedTuple):
    """What each row adds. The axes are the member, an output for each derivative, and the row."""

    loss: Any
    slope: Any
    curvature: Any
    """Positive semi-definite: that of −log f, times the row's weight under the criterion."""
    surprise: Any


@dataclass(frozen=True)
class Remainder:
    """A penalised problem's other parameters, and its rows without the penalised columns."""

    problem: Problem
    rows: Rows
    """Their offsets hold all that is fixed in the predictor."""
    labels: Labels
    intercept: bool
    """Whether the whole model has a free one."""
    shift: Any
    """What was taken from y, so that a far origin costs no digits."""
    response: ScaledColumns | None
    """y on the scale of the predictor, if that has units."""

    @classmethod
    def of(cls, problem: Problem, rows: Rows, labels: Labels) -> "Remainder":
        space, event = problem.space, problem.space.layout.event
        model, columns, has_units = space.model.unpenalised(space.layout)
        known = rows.known | {PREDICTORS: rows.known[PREDICTORS][:, columns]}
        fixed = problem.fixed | {"coef": np.zeros((len(columns), *event))}
        offset = np.zeros(rows.y.shape) + fixed.pop("offset", 0) + fixed.pop("intercept", 0)
        known["offset"] = (offset.T + known.get("offset", 0)).T + known.pop("intercept", 0)
        shift, response, intercept = np.zeros(event), None, "intercept" in space.slots
        if space.model.movable(space.fixed, space.layout)[0]:
            y = ScaledColumns.of(np.atleast_2d(rows.y.T), rows.weight)
            shift = (y.median + y.typical * y.moments(rows.weight)[0]).reshape(event)
        if not intercept and space.slots.keys() - {"coef"}:
            fixed["intercept"] = np.zeros(event)  # otherwise it is all that there is to fit
        space = Space(
            model, Layout(event, len(columns)), frozenset({*fixed, *known} - {PREDICTORS})
        )
        rows = Rows(rows.y - shift, known, rows.weight)
        problem = Problem(space, fixed, {}, None, problem.seed, problem.smooth)
        if has_units:
            guess = np.asarray(_guesses(space, fixed, rows.padded(bucket(len(rows.y)))))
            guess = guess[: len(rows.y)].reshape(len(rows.y), -1)
            response = ScaledColumns.of(
                np.nan_to_num(guess.T), rows.weight * np.isfinite(guess).all(1)
            )
        return cls(problem, rows, replace(labels, x=None), intercept, shift, response)

    @property
    def others(self) -> list[str]:
        """The free parameters that are no part of the predictor."""
        return [name for name in self.problem.space.slots if name != "intercept"]

    def unit(self, weight: np.ndarray) -> np.ndarray:
        """For each output, the robust standard deviation of y if the predictor has its units."""
        if self.response is None:
            return np.ones(self.problem.space.dimension)
        return self.response.typical * self.response.moments(weight)[1]

    def fitted(self, predictor: np.ndarray, used: np.ndarray, criterion: DPD) -> "Losses":
        """Fit the `used` rows, about a predictor with axes (output, row)."""
        offset = self.rows.known["offset"] + predictor.T.reshape(self.rows.y.shape)
        rows = self.rows._replace(known=self.rows.known | {"offset": offset}).take(used)
        source = MemorySource(rows, self.problem.space.layout, self.labels)
        cohort = Cohort.of(self.problem, source)
        solution = minimised(self.problem, cohort, criterion)
        if solution.status == "exact_fit" and criterion.adapts:  # most of y may be one value
            solution = minimised(self.problem, cohort, MLE())
        if solution.status == "exact_fit":
            raise FitError(
                "`y` is constant, or is exactly fitted in most rows. The scale is then 0, and no "
                "penalty can be weighed against it. Use a family for counts, give the scale in "
                "`fixed`, or let every row count with `MLE()`."
            )
        return Losses(self, solution, source, predictor)


@dataclass(frozen=True)
class Losses:
    """The rows' losses as functions of their predictor, with the other parameters held."""

    remainder: Remainder
    solution: Answer
    source: MemorySource
    about: np.ndarray
    """The predictor that `solution` was fitted about."""

    @cached_property
    def intercept(self) -> np.ndarray:
        """What `solution` adds to that predictor, with axes (output, 1)."""
        found = self.solution.minima[0].params.get("intercept", 0.0)
        return np.reshape(found + np.zeros(len(self.about)), (-1, 1))

    @property
    def likelihood(self) -> "Losses":
        """The same parameters, with −log f as the loss."""
        return self.under(Objective(self.remainder.problem.space, integral=False), 0.0)

    def under(self, objective: Objective, alpha: float) -> "Losses":
        setting = Setting(self.solution.setting.fixed, np.float64(alpha), np.float64(0))
        return replace(self, solution=replace(self.solution, objective=objective, setting=setting))

    def __call__(self, eta: np.ndarray, unit: np.ndarray) -> RowLosses:
        """At the predictors `unit`·`eta`, of axes (member, output, row)."""
        solution, count = self.solution, eta.shape[-1]
        padded = np.zeros((*eta.shape[:-1], bucket(count)))
        padded[..., :count] = eta - self.intercept / unit[:, None]
        found = _terms(solution.objective, solution.smooth, *self._held, padded, unit)
        return RowLosses(*(np.asarray(each)[..., :count] for each in found))

    def as_fitted(self, unit: np.ndarray) -> RowLosses:
        """At the predictors of the fit of the other parameters, as a batch of one."""
        return self(((self.about + self.intercept) / unit[:, None])[None], unit)

    def tails(self) -> np.ndarray:
        """Each row's tail probability, at the same predictors."""
        theta, setting, rows = self._held
        count, space = len(self.about.T), self.solution.objective.space
        about = np.pad(self.about.T, ((0, len(rows.y) - count), (0, 0))).reshape(rows.y.shape)
        return np.asarray(_tails(space, theta, setting.fixed, rows, about))[:count]

    @cached_property
    def _held(self) -> Any:
        solution, rows = self.solution, self.remainder.rows
        rows = solution.origin.centred(rows).padded(bucket(len(rows.y)))
        setting = Setting(solution.setting.fixed, *map(np.float64, solution.setting[1:4]))
        return solution.theta, setting, rows


def _residuals(space: Space, params: Any, rows: Rows) -> Array:
    one = lambda y, known: space.model.predictor_residual(params | known, y)  # noqa: E731
    return jax.vmap(one)(rows.y, rows.known)


@program(static_argnums=0)
def _guesses(space: Space, fixed: Any, rows: Rows) -> Array:
    return _residuals(space, fixed | space.constrain(jnp.zeros(space.size)), rows)


@program(static_argnums=0)
def _tails(space: Space, theta: Array, fixed: Any, rows: Rows, about: Array) -> Array:
    params, known = fixed | space.constrain(theta), rows.known
    one = lambda y, row: space.model.tail_probability(params | row, y)  # noqa: E731
    return jax.vmap(one)(rows.y, known | {"offset": known["offset"] + about})


@program(static_argnums=(0, 1))
def _terms(
    objective: Objective,
    smooth: bool,
    theta: Array,
    setting: Setting,
    rows: Rows,
    etas: Array,
    unit: Array,
) -> RowLosses:
    space, zero = objective.space, jnp.zeros(len(unit))

    def member(eta: Array) -> RowLosses:
        def moved(shift: Array) -> Rows:
            offset = rows.known["offset"] + (unit * (eta.T + shift)).reshape(rows.y.shape)
            return rows._replace(known=rows.known | {"offset": offset})

        def scores(shift: Array) -> tuple[Array, Array]:
            log_f = lambda by: log_densities(objective, theta, moved(by), setting.fixed)  # noqa: E731
            return (-jax.jacfwd(log_f)(shift),) * 2

        here = moved(zero)
        loss, log_f = row_losses(objective, theta, here, setting)
        slope = jax.jacfwd(lambda by: row_losses(objective, theta, moved(by), setting)[0])(zero)
        curvature, score = jax.jacfwd(scores, has_aux=True)(zero)
        residual = _residuals(space, setting.fixed | space.constrain(theta), here)
        curvature = _convex(curvature, score, residual.reshape(score.shape) / unit, smooth)
        log_integral = log_integrals(objective, theta, here.known, setting)
        relative = normalised(log_f, log_integral, setting) - setting.level
        pull = (1 + setting.alpha) * jnp.exp(setting.alpha * relative)

        def bounded(values: Array) -> Array:
            usable = jnp.isfinite(loss) & ~jnp.isnan(values)
            return jnp.where(usable, values.clip(-_LARGEST, _LARGEST), 0)

        return RowLosses(
            jnp.fmin(loss, _LARGEST**2),
            bounded(slope.T),
            bounded(pull * curvature.T),
            surprises(objective, theta, here, setting),
        )

    return jax.vmap(member)(etas)


def _convex(curvature: Array, score: Array, residual: Array, smooth: bool) -> Array:
    """Where −log f is flat or concave, the curvature of the parabola that has the same slope, and
    its bottom where the row is fitted. That is reweighted least squares, as for a t or a Laplace.
    """
    length = jnp.linalg.norm(residual, axis=1, keepdims=True)
    along = jnp.where(length > 0, residual / length, 1)
    own = jnp.einsum("na,nab,nb->n", along, curvature, along)
    rise = jnp.abs(jnp.vecdot(score, along))
    lacking = (rise / jnp.maximum(length[:, 0], _NEAREST) - own) * ((own <= 0) | (not smooth))
    added = jnp.where(rise > 0, jnp.maximum(lacking, 0) / rise**2, 0)
    return curvature + added[:, None, None] * score[:, None] * score[..., None]
