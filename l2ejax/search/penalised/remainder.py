"""The model without its penalised coefficients, whose predictor then enters as an offset.

The ordinary search fits what remains, such as a scale or a shape, to held-out predictions. One
kernel then gives each row's loss and its derivatives in the predictor, for any family.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.dpd import DPD, MLE
from l2ejax.criteria.evaluation import row_terms
from l2ejax.criteria.objective import (
    Objective,
    Setting,
    distributions,
    on_block,
)
from l2ejax.errors import FitError
from l2ejax.execution.kernels import LONG_GROUP
from l2ejax.execution.threads import overlapped
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import PREDICTORS, Layout, Rows
from l2ejax.models.space import Origin, Space
from l2ejax.search.default.views import surprises
from l2ejax.search.divergence import answer_of, minimised
from l2ejax.search.guards.exact import rounding_step
from l2ejax.search.members import Estimate, Members
from l2ejax.search.penalised.columns import ScaledColumns
from l2ejax.search.problem import Answer, Problem
from l2ejax.search.quantiles import weighted_quantile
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
        whole: Any = space.model
        every = np.arange(space.layout.columns or 0)
        own = {name: whole.own_x(name, every) for name in whole.driven}
        model, columns = (
            whole.predicted.model,
            np.unique(np.concatenate([every[:0], *own.values()])),
        )
        if own:
            model = replace(model, columns={k: np.searchsorted(columns, v) for k, v in own.items()})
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
        if whole.link_name == "identity":
            at, y = on_block(space, rows, np.zeros(space.size), fixed, Origin(0.0, 0.0))
            guess = (at.fitting(y).predictor - at.predictor).reshape(len(y), -1)
            response = ScaledColumns.of(
                np.nan_to_num(guess.T), rows.weight * np.isfinite(guess).all(1)
            )
        return cls(problem, rows, replace(labels, x=None), intercept, shift, response)

    @property
    def others(self) -> list[str]:
        """The free parameters that are no part of the predictor."""
        return [name for name in self.problem.space.slots if name != "intercept"]

    @cached_property
    def near_mode(self) -> np.ndarray:
        """Where most of a scalar y are one rating, the rows that are at most a step from it."""
        y, weight = self.rows.y, self.rows.weight
        if y.ndim > 1 or self.problem.space.model.discrete:
            return np.zeros(len(y), bool)
        off = y - weighted_quantile(y, weight, weight.sum() / 2)
        return abs(off) < 1.5 * rounding_step(y, off, weight)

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
        members = Members.of(self.problem, source)
        estimate = minimised(members, criterion)
        if estimate.details.exact and criterion.adapts:  # most of y may be one value
            estimate = minimised(members, criterion := MLE())
        if estimate.details.exact:
            raise FitError(
                "`y` is constant, or is exactly fitted in most rows. The scale is then 0, and no "
                "penalty can be weighed against it. Use a family for counts, give the scale in "
                "`fixed`, or let every row count with `MLE()`."
            )
        return Losses(self, answer_of(estimate, criterion), estimate, predictor)


@dataclass(frozen=True)
class Losses:
    """The rows' losses as functions of their predictor, with the other parameters held."""

    remainder: Remainder
    solution: Answer
    estimate: Estimate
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

    def take(self, rows: np.ndarray) -> "Losses":
        remainder = replace(self.remainder, rows=self.remainder.rows.take(rows))
        return replace(self, remainder=remainder, about=self.about[:, rows])

    def under(self, objective: Objective, alpha: float) -> "Losses":
        setting = Setting(self.solution.setting.fixed, np.float64(alpha), np.float64(0))
        return replace(self, solution=replace(self.solution, objective=objective, setting=setting))

    def __call__(self, eta: np.ndarray, unit: np.ndarray) -> RowLosses:
        """At the predictors `unit`·`eta`, of axes (member, output, row)."""
        # Long data have a quicker kernel. Otherwise a block of all members stays in a core's cache.
        size = LONG_GROUP if eta.shape[-1] >= LONG_GROUP else LONG_GROUP // len(eta)
        blocks = (slice(first, first + size) for first in range(0, eta.shape[-1], size))
        parts = overlapped([partial(self._of_block, eta, unit, block) for block in blocks])
        return RowLosses(*(np.concatenate(each, -1) for each in zip(*parts, strict=True)))

    def _of_block(self, eta: np.ndarray, unit: np.ndarray, block: slice) -> RowLosses:
        predictor = eta[..., block] * unit[:, None] - self.intercept
        objective, theta, rows, setting = self._at(predictor, block)
        outputs, plain = len(unit), Objective.likelihood(objective.space)
        terms = likelihood = row_terms(objective, theta, rows, setting, 2)
        if setting.alpha > 0:
            likelihood = row_terms(plain, theta, rows, Setting(setting.fixed, 0.0, 0.0), 2)
        slope, score = (each.slopes[:, 0, :, :outputs] * unit for each in (terms, likelihood))
        curvature = likelihood.curves[:, 0, :, :outputs, :outputs] * unit * unit[:, None]
        at = distributions(objective.space, theta, setting.fixed, rows)
        residual = (at.fitting(rows.y[:, None]).predictor - at.predictor).reshape(score.shape)
        curvature = _convex(curvature, score, residual / unit, self.solution.smooth)
        curvature *= (1 + setting.alpha) * terms.mass[:, 0, :, None, None]

        def bounded(values: np.ndarray) -> np.ndarray:
            values = np.moveaxis(values, 1, -1)
            usable = np.isfinite(terms.loss).reshape(len(eta), *[1] * (values.ndim - 2), -1)
            return np.where(usable & ~np.isnan(values), values.clip(-_LARGEST, _LARGEST), 0)

        return RowLosses(np.fmin(terms.loss[:, 0], _LARGEST**2), bounded(slope), bounded(curvature))

    def as_fitted(self, unit: np.ndarray) -> RowLosses:
        """At the predictors of the fit of the other parameters, as a batch of one."""
        return self(((self.about + self.intercept) / unit[:, None])[None], unit)

    def tails(self) -> np.ndarray:
        """Each row's tail probability, at the same predictors."""
        objective, theta, rows, setting = self._at(self.about[None])
        at = distributions(objective.space, theta, setting.fixed, rows)
        return at.tail_probability(rows.y[:, None])[0, 0]

    def surprises(self) -> np.ndarray:
        """And its surprise."""
        point = self._at(self.about[None])
        return surprises(*point, row_terms(*point, 0))[0, 0]

    def _at(
        self, predictor: np.ndarray, block: slice = slice(None)
    ) -> tuple[Objective, np.ndarray, Rows, Setting]:
        """The arguments of an evaluation, in which each member's predictor is in its offset."""
        objective, theta, rows, setting = self._held
        rows = rows.take(np.s_[:, block])
        offset = rows.known["offset"] + predictor.mT.reshape(len(predictor), *rows.y.shape[1:])
        return objective, theta, rows._replace(known=rows.known | {"offset": offset}), setting

    @cached_property
    def _held(self) -> tuple[Objective, np.ndarray, Rows, Setting]:
        """A vector y has too many other parameters to differentiate, so they are fixed."""
        solution = self.solution
        objective, theta, fixed = solution.objective, solution.theta, solution.setting.fixed
        if (space := objective.space).layout.event:
            fixed, theta = fixed | space.constrain(theta), theta[:0]
            objective = replace(objective, space=replace(space, fixed=space.fixed | {*space.slots}))
        rows = solution.origin.centred(self.remainder.rows).take(None)
        return objective, theta[None, None], rows, Setting(fixed, *solution.setting[1:4])


def _convex(
    curvature: np.ndarray, score: np.ndarray, residual: np.ndarray, smooth: bool
) -> np.ndarray:
    """Where −log f is flat or concave, the curvature of the parabola that has the same slope, and
    its bottom where the row is fitted. That is reweighted least squares, as for a t or a Laplace.
    """
    if smooth and score.shape[-1] == 1 and (curvature > 0).all():
        return curvature
    length = np.linalg.norm(residual, axis=-1, keepdims=True)
    along = np.where(length > 0, residual / length, 1)
    own = np.einsum("...a,...ab,...b->...", along, curvature, along)
    rise = np.abs(np.vecdot(score, along))
    lacking = (rise / np.maximum(length[..., 0], _NEAREST) - own) * ((own <= 0) | (not smooth))
    added = np.where(rise > 0, np.maximum(lacking, 0) / rise**2, 0)
    return curvature + added[..., None, None] * score[..., None, :] * score[..., None]
