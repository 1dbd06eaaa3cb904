"""A model at many values of its parameters, and what can be asked of them all at once.

A regression's columns are multiplied out first, so that nothing compiled depends on their number.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.kernels import BLOCK, over_rows
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.models import within
from l2ejax.models.base import Model, Params, Predictor

_SOLVED_BLOCK = 512
"""Rows in a block for a constant that is an integral, which each block finds again."""


class Distributions(NamedTuple):
    """One distribution for each row of each group. This is array code.

    A y has the axes of the groups, then one of rows, then any of its own. A length of 1 broadcasts.
    """

    model: Model
    common: Params
    """What a group's rows share. Each value has the axes of the groups in front."""
    own: Params
    """What varies by row, with an axis of rows after those."""
    axes: int
    """How many axes the groups have."""

    @classmethod
    def of(cls, model: Model, common: Params, own: Params, axes: int) -> "Distributions":
        """With each linear predictor as the intercept of a model that has no columns."""
        if PREDICTORS not in own or (linear := model.linear) is None:
            return cls(model, common, own, axes)
        common, own = dict(common), dict(own)
        x, by_row = own.pop(PREDICTORS), (slice(None),) * axes + (None,)

        def popped(name: str) -> Arr | None:
            return common.pop(name)[by_row] if name in common else own.pop(name, None)

        for predictor in linear.predictors:
            coef = popped(predictor.coef)
            value = _product(predictor, x, coef, axes)
            if (intercept := popped(predictor.intercept)) is not None:
                value = value + intercept
            if (offset := popped(predictor.offset)) is not None:
                value = value + offset.reshape(offset.shape + (1,) * (value.ndim - offset.ndim))
            own[predictor.intercept] = value
            shape = list(coef.shape[axes + 1 :])  # type: ignore[union-attr]
            shape[predictor.axis] = 0
            common[predictor.coef] = np.zeros((1,) * axes + tuple(shape))
        common[PREDICTORS] = np.zeros((1,) * axes + (0,))
        return cls(linear.model, common, own, axes)

    def apply(self, function: Callable[..., Any], y: Arr, *common: Any) -> Any:
        """`function(model, a row's params, its y, *common)`, for any function at module level."""
        block = _SOLVED_BLOCK if self.model.constant == "numerical" and not self.own else BLOCK
        values = (self.common, common), (self.own, y)
        return over_rows(_applied, (function, self.model), *values, self.axes, block)

    def log_density(self, y: Arr) -> Arr:
        return self.apply(_log_density, y)

    def log_likelihood(self, y: Arr) -> Arr:
        """`log_density`, except that a censored row has the log probability of its interval."""
        return self.apply(within.log_likelihood, y)

    def tail_probability(self, y: Arr) -> Arr:
        return self.apply(within.tail_probability, y)

    def quantile(self, probability: Arr) -> Arr:
        return self.apply(_quantile, probability)

    # These have one value a row, or a row axis of length 1 where nothing varies by row.

    def mean(self) -> Arr:
        return self._asked("mean")

    def centre(self) -> Arr:
        return self._asked("centre")

    def log_peak(self) -> Arr:
        return self._asked("log_peak")

    def bounds(self) -> tuple[Arr, Arr]:
        return self._asked("bounds")

    def nodes(self) -> tuple[Arr, Arr]:
        """Points and log weights, with an axis of nodes after that of the rows."""
        return self._asked("nodes")

    def integral_error(self, alpha: Arr) -> tuple[Arr, Arr]:
        """As `Model.integral_error`, with an α for each group."""
        return self._asked("integral_error", alpha)

    def _asked(self, method: str, *common: Arr) -> Any:
        rows = self.own, np.zeros((1,) * (self.axes + 1))
        block = BLOCK // 8 if self.own else 1
        return over_rows(
            _method, (method, self.model), (self.common, common), rows, self.axes, block
        )


def _product(predictor: Predictor, x: Arr, coef: Arr, axes: int) -> Arr:
    """x @ coef. Both have a row axis, which for `coef` usually has length 1."""
    xp = library(x, coef)
    x = x if predictor.columns is None else x[..., np.array(predictor.columns, int)]
    coef = xp.moveaxis(coef, predictor.axis, axes + 1)
    outputs = coef.shape[axes + 2 :]
    coef = coef.reshape(*coef.shape[: axes + 2], int(np.prod(outputs)))
    if coef.shape[axes] > 1:
        value = (x[..., None] * coef).sum(-2)
    elif axes and x.shape[axes - 1] == 1 and not outputs:  # groups that share x share one product
        value = (coef[..., 0, :, 0] @ x[..., 0, :, :].mT)[..., None]
    else:
        value = x @ coef[..., 0, :, :]
    return value.reshape(*value.shape[:-1], *outputs)


def _applied(static: tuple[Callable, Model], common: Any, row: Any) -> Any:
    function, model = static
    return function(model, common[0] | row[0], row[1], *common[1])


def _method(static: tuple[str, Model], common: Any, row: Any) -> Any:
    return getattr(static[1], static[0])(common[0] | row[0], *common[1])


def _log_density(model: Model, params: Params, y: Arr) -> Arr:
    return model.log_density(params, y)


def _quantile(model: Model, params: Params, probability: Arr) -> Arr:
    return model.quantile(params, probability)
