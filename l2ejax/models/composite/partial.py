"""Scott's partial density: a model for only a share of the rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jax import Array
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr
from l2ejax.inputs.rows import Layout
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Model, Parameter, Params
from l2ejax.models.composite.wrapper import Wrapper, check_wrapped
from l2ejax.models.families.uniform import Uniform
from l2ejax.models.layers import log_mass, offered
from l2ejax.models.quick_fits import quick_fit
from l2ejax.models.within import log_within

_START = {"mass": np.float64(0.8)}


@dataclass(frozen=True, repr=False)
class Partial(Wrapper):
    """`mass`·f for the density f of `model` (Scott 2001, section 5).

    `mass` estimates the share of the rows that follow f, and the others no longer inflate its
    scale. On clean data it may pass 1. Draws, tail probabilities and predictions are those of f.
    It needs a divergence with α > 0, since a likelihood grows with `mass` without limit.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> fit = l2.fit(l2.Partial(l2.Normal()), np.append(time, time[:22] + 500))
        >>> print(fit.params["mass"].round(1))
        0.7
    """

    model: Model
    mass_name = "mass"

    def __post_init__(self) -> None:
        check_wrapped(self.model, "model")

    def __repr__(self) -> str:
        return f"Partial({self.model!r})"

    @property
    def inner(self) -> Model:
        return self.model

    @property
    def location(self) -> str | None:
        return self.model.location

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        others = self.model.declare(layout)
        if "mass" in others:
            raise InputError("Partial adds `mass`, but the model has a parameter of that name.")
        return {"mass": Parameter(constraints.positive), **others}

    def fullness(self, layout: Layout) -> int | None:
        return self.model.fullness(layout)

    def log_density(self, params: Params, y: Array) -> Array:
        return log_mass(self, params) + self.model.log_density(params, y)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        return (1 + alpha) * log_mass(self, params) + self.model.log_integral(params, alpha)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        share, power = log_within(self.model, params, low, high, alpha)
        return share + log_mass(self, params), power + (1 + alpha) * log_mass(self, params)

    def log_peak(self, params: Params) -> Array:
        return log_mass(self, params) + self.model.log_peak(params)

    def mapped(self, change: Callable[[Model], Model]) -> Self:
        return replace(self, model=change(self.model))

    @array_code
    def start(
        self, y: Arr, weight: Arr, known: Params, last: Params | None = None
    ) -> Params | None:
        found = quick_fit(self.model, y, weight, known, last)
        return None if found is None else found | _START

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        return {**self.model.suggest(y, x), **_START}

    def minimise(
        self, y: np.ndarray, weight: np.ndarray, alpha: float, fixed: Params
    ) -> Params | None:
        if "mass" in fixed:
            return offered(self.model, "minimise")(y, weight, alpha, fixed)
        if isinstance(self.model, Uniform):
            return self.model.minimise_partial(y, weight, alpha, fixed)
        return None
