"""Scott's partial density: a model for only a share of the rows."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr
from l2ejax.inputs.rows import Layout
from l2ejax.models.array_code import array_code, relabelled, translated
from l2ejax.models.base import Model, Parameter, Params, Predicted
from l2ejax.models.composite.wrapper import Wrapper, check_wrapped
from l2ejax.models.quick_fits import has_quick_fit, quick_fit
from l2ejax.models.within import log_within

_START = {"mass": np.float64(0.8)}


@runtime_checkable
class SearchesPartial(Protocol):
    """A model with its own `minimise`, which can also find the best `mass`."""

    def minimise_partial(
        self, y: np.ndarray, weight: np.ndarray, alpha: float, fixed: Params
    ) -> Params: ...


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

    @property
    def coefficients(self) -> tuple[str | None, str | None]:
        return self.model.coefficients

    @property
    def own_search(self) -> bool:
        return self.model.own_search

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        others = self.model.declare(layout)
        if "mass" in others:
            raise InputError("Partial adds `mass`, but the model has a parameter of that name.")
        return {"mass": Parameter(constraints.positive), **others}

    def fullness(self, layout: Layout) -> int | None:
        return self.model.fullness(layout)

    def log_mass(self, params: Params) -> Array:
        return jnp.log(params["mass"])

    def log_density(self, params: Params, y: Array) -> Array:
        return self.log_mass(params) + self.model.log_density(params, y)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        return (1 + alpha) * self.log_mass(params) + self.model.log_integral(params, alpha)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        share, power = log_within(self.model, params, low, high, alpha)
        return share + self.log_mass(params), power + (1 + alpha) * self.log_mass(params)

    def log_peak(self, params: Params) -> Array:
        return self.log_mass(params) + self.model.log_peak(params)

    def refined(self) -> Self:
        return replace(self, model=self.model.refined(), resolution=self.resolution + 1)

    @property
    def has_start(self) -> bool:
        return has_quick_fit(self.model)

    @array_code
    def start(
        self, y: Arr, weight: Arr, known: Params, last: Params | None = None
    ) -> Params | None:
        found = quick_fit(self.model, y, weight, known, last)
        return None if found is None else found | _START

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        return {**self.model.suggest(y, x), **_START}

    def subset_size(self, layout: Layout) -> int | None:
        return self.model.subset_size(layout)

    @cached_property
    def linear(self) -> Predicted | None:
        inner = self.model.linear
        return inner and inner._replace(model=replace(self, model=inner.model))

    def minimise(
        self, y: np.ndarray, weight: np.ndarray, alpha: float, fixed: Params
    ) -> Params | None:
        if "mass" in fixed:
            return self.model.minimise(y, weight, alpha, fixed)
        if isinstance(self.model, SearchesPartial):
            return self.model.minimise_partial(y, weight, alpha, fixed)
        return None

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        return self.model.movable(fixed, layout)

    @array_code
    def translate(self, params: Params, y_shift: Arr, x_shift: Arr) -> Params:
        return translated(self.model, params, y_shift, x_shift)

    @array_code
    def canonical(self, params: Params, axes: int = 0) -> Params:
        return relabelled(self.model, params, axes)
