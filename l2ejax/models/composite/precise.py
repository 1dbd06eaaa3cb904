"""Rows whose variances differ by known factors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from jax import Array
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import PRECISION, Layout
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Model, Parameter, Params
from l2ejax.models.composite.regression import Regression
from l2ejax.models.composite.wrapper import Wrapper, innermost
from l2ejax.models.families.gamma import Gamma
from l2ejax.models.layers import has_own_search
from l2ejax.models.quick_fits import quick_fit
from l2ejax.models.within import log_within


@dataclass(frozen=True, repr=False)
class Precise(Wrapper):
    """`model`, with each row's variance divided by its weight. It shows as `model` does."""

    model: Model

    def __post_init__(self) -> None:
        family = innermost(self.model)
        scaled = family.spread and not (family.multivariate or has_own_search(family))
        if not (scaled or self._is_gamma):
            raise InputError(
                f"Precision weights divide a variance, and {self.model!r} has no scale for them. "
                'Use weight_kind="sampling", or for counts an offset or `trials`.'
            )

    def __repr__(self) -> str:
        return repr(self.model)

    @property
    def inner(self) -> Model:
        return self.model

    @property
    def location(self) -> str | None:
        return self.model.location

    @property
    def _is_gamma(self) -> bool:
        return isinstance(self.model, Regression) and isinstance(self.model.family, Gamma)

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        return self.model.declare(layout) | {
            PRECISION: Parameter(constraints.positive, default=1.0)
        }

    def fullness(self, layout: Layout) -> int | None:
        return self.model.fullness(layout)

    def conditional(self, params: Params) -> Params:
        name, power = ("shape", 1) if self._is_gamma else (innermost(self.model).spread, -0.5)
        factor = params.get(PRECISION, 1.0) ** power
        if name in getattr(self.model, "driven", ()):
            name = f"{name}_intercept"
            return params | {name: params[name] + library(params).log(factor)}
        return params | {name: params[name] * factor}

    def log_density(self, params: Params, y: Array) -> Array:
        return self.model.log_density(self.conditional(params), y)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        return self.model.log_integral(self.conditional(params), alpha)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        return log_within(self.model, self.conditional(params), low, high, alpha)

    def mapped(self, change: Callable[[Model], Model]) -> Self:
        return replace(self, model=change(self.model))

    @array_code
    def start(
        self, y: Arr, weight: Arr, known: Params, last: Params | None = None
    ) -> Params | None:
        return quick_fit(self.model, y, weight * known.get(PRECISION, 1.0), known, last)


def unweighted(model: Model) -> Any:
    """The model as the user gave it."""
    return model.model if isinstance(model, Precise) else model
