"""What the models that are built on another one share."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from jax import Array

from l2ejax.execution.arrays import Arr
from l2ejax.inputs.rows import Layout
from l2ejax.integrals.gauss_hermite import GaussHermite
from l2ejax.models import numeric
from l2ejax.models.array_code import array_code, translated
from l2ejax.models.base import Model, Nesting, Params, Predicted
from l2ejax.models.families.multivariate_normal import MultivariateNormal
from l2ejax.models.families.normal import Normal
from l2ejax.models.layers import Layer


@dataclass(frozen=True)
class Composite(Layer, Model):
    """A model that is of the same kind as its `inner` one, unless it says otherwise."""

    @property
    def discrete(self) -> bool:
        return self.inner.discrete

    @property
    def circular(self) -> bool:
        return self.inner.circular

    @property
    def multivariate(self) -> bool | None:
        return self.inner.multivariate

    @property
    def dimension(self) -> int | None:
        return self.inner.dimension

    @property
    def smooth(self) -> bool:
        return self.inner.smooth

    @property
    def atoms(self) -> tuple[float, ...]:
        return self.inner.atoms

    @property
    def stretchable(self) -> Literal["log", "logit", "atoms"] | None:
        return self.inner.stretchable

    @property
    def constant(self) -> Literal["exact", "declared", "numerical"]:
        return self.inner.constant

    @property
    def nesting(self) -> Nesting:
        return self.inner.nesting

    @cached_property
    def predicted(self) -> Predicted | None:
        found = self.inner.predicted
        return found and found._replace(model=self.mapped(lambda _: found.model))

    def landmarks(self, params: Params) -> list[Array]:
        return self.inner.landmarks(self.conditional(params))

    def derived(self, params: Params) -> Params:
        return self.inner.derived(self.conditional(params))

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        return self.inner.suggest(y, x)

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        return self.inner.movable(fixed, layout)

    @array_code
    def translate(self, params: Params, y_shift: Arr, x_shift: Arr) -> Params:
        return translated(self.inner, params, y_shift, x_shift)


@dataclass(frozen=True)
class Wrapper(Composite):
    """Each row follows `inner`, with the parameters that `conditional` gives it."""

    @property
    def spread(self) -> str | None:
        return self.inner.spread

    @property
    def hermite(self) -> GaussHermite | None:
        return getattr(self.inner, "hermite", None)

    def bounds(self, params: Params) -> tuple[Any, Any]:
        return self.inner.bounds(self.conditional(params))

    def nodes(self, params: Params) -> tuple[Array, Array]:
        return numeric.nodes(self.inner, self.conditional(params))

    def log_peak(self, params: Params) -> Array:
        return self.inner.log_peak(self.conditional(params))

    def tail_probability(self, params: Params, y: Array) -> Array:
        return self.inner.tail_probability(self.conditional(params), y)

    def mean(self, params: Params) -> Array:
        return self.inner.mean(self.conditional(params))

    def quantile(self, params: Params, probability: Array) -> Array:
        return self.inner.quantile(self.conditional(params), probability)

    def sample(self, params: Params, key: Array) -> Array:
        return self.inner.sample(self.conditional(params), key)


def wrappers(model: Model) -> list[Model]:
    """The model, and then those to which it hands its rows."""
    return [model, *wrappers(model.inner)] if isinstance(model, Wrapper) else [model]


def innermost(model: Model) -> Any:
    """The model that answers for a regression or a partial density."""
    return wrappers(model)[-1]


def innermost_params(model: Model, params: Params) -> Params:
    """One row's parameters for that."""
    if isinstance(model, Wrapper):
        return innermost_params(model.inner, model.conditional(params))
    return params


def is_normal(model: Model) -> bool:
    return isinstance(innermost(model), Normal | MultivariateNormal)


def centre(model: Model, params: Params) -> Array:
    """The value that y takes when `spread` is 0."""
    family, params = innermost(model), innermost_params(model, params)
    if hasattr(family, "centre"):
        return family.centre(params)
    return params[family.location] if family.location else family.mean(params)


def check_wrapped(model: Any, argument: str) -> None:
    """Raise unless `model` is an instance of a model."""
    if not isinstance(model, Model):
        hint = f" Write {model.__name__}()." if isinstance(model, type) else ""
        raise TypeError(f"`{argument}` must be a model such as Normal(), not {model!r}.{hint}")
