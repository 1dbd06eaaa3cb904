"""Models that are built on another, and what follows from a model's layers and its few members.

The protocol in `base.py` imports this module, so a model is `Any` here.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

import jax.numpy as jnp
from numpyro.distributions import transforms

from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import Layout

Model = Any
Params = dict[str, Any]
Method = TypeVar("Method", bound=Callable[..., Any])


class Layer:
    """The part of a model that is built on a `family`."""

    @property
    def inner(self) -> Model:
        """The model that it asks."""
        return self.family  # type: ignore[attr-defined]

    def conditional(self, params: Params) -> Params:
        """The parameters of `inner` for this row, or of its first component."""
        return params

    def mapped(self: Any, change: Callable[[Model], Model]) -> Model:
        """The same layer, on a changed model."""
        return replace(self, family=change(self.family))


class Components(Layer):
    """The layer that mixes several members of its family."""


def layers(model: Model) -> list[Model]:
    """The model, and then each that it is built on."""
    return [model, *layers(model.inner)] if isinstance(model, Layer) else [model]


def offered(model: Model, name: str, default: Any = None) -> Any:
    """One of the `Optional` members, from the outermost layer that has it."""
    return next((getattr(each, name) for each in layers(model) if hasattr(each, name)), default)


def numerical(method: Method) -> Method:
    """Mark a default that works from the log density alone."""
    method.is_numerical = True  # type: ignore[attr-defined]
    return method


def gives(model: Model, method: str) -> bool:
    """Whether the model has its own form of a method that has a numerical default."""
    inherited = getattr(getattr(model, method), "is_numerical", False)
    return not (inherited or method in getattr(model, "left_out", ()))


def mixture_of(model: Model) -> Any:
    """The mixture that the model is, or is built on; or None."""
    return next((each for each in layers(model) if isinstance(each, Components)), None)


def curve_of(model: Model) -> Any:
    """The nonlinear regression that the model is, or is built on; or None."""
    found = (each.predicted.predictors[0].curve for each in layers(model) if each.predicted)
    return next(filter(None, found), None)


def has_other_predictors(model: Model) -> bool:
    """Whether X drives more than one parameter, such as a spread as well as a mean."""
    return bool(model.predicted and model.predicted.predictors[1:])


def mass_name(model: Model) -> str | None:
    """The parameter that is ∫f, in a model for only a share of the rows."""
    return offered(model, "mass_name")


def log_mass(model: Model, params: Params) -> Any:
    """log ∫f."""
    return jnp.log(params[name]) if (name := mass_name(model)) else 0.0


def is_mixed(model: Model) -> bool:
    """Whether it has both probabilities and a density."""
    return bool(model.atoms) and not model.discrete


def has_own_search(model: Model) -> bool:
    return hasattr(layers(model)[-1], "minimise")


def is_normalisable(model: Model) -> bool:
    """Whether the default's normalised loss determines every parameter by gradient steps."""
    return not (has_own_search(model) or mass_name(model))


def has_closed_form(model: Model) -> bool:
    """Whether `log_integral` is exact, and so needs no check."""
    return not mixture_of(model) and gives(layers(model)[-1], "log_integral")


def can_sample(model: Model) -> bool:
    """Whether `sample` can draw. Inversion needs a scalar y."""
    return not model.dimension or gives(layers(model)[-1], "sample")


def integral_tolerance(model: Model) -> float:
    """The largest error that a fit accepts in a numerical log ∫f^(1+α)."""
    if model.dimension:
        return 1e-4
    return 1e-3 if model.multivariate and mixture_of(model) else 1e-7


def core_share(model: Model) -> float:
    """The smallest share of the rows on which a start can be judged."""
    return 0.9 if mixture_of(model) else 0.5


def is_dear(model: Model, layout: Layout) -> bool:
    """Whether every row needs its own adaptive rule or solver."""
    if own := offered(model, "is_dear"):
        return own(layout)
    return layout.censored and not gives(layers(model)[-1], "log_within")


def is_recordable(model: Model, known: Params, low: Any, high: Any) -> Any:
    """Whether rows with y in these intervals could have been recorded. Any arrays will do."""
    own = offered(model, "recordable")
    return own(known, low, high) if own else True


def embedding(model: Model, params: Params) -> transforms.Transform:
    """The map from all of space onto the support of a vector y."""
    if isinstance(model, Layer):
        return embedding(model.inner, model.conditional(params))
    own = offered(model, "embedding")
    return own(params) if own else transforms.IdentityTransform()


def unshifted(model: Model, params: Params) -> Params:
    """`params` without the row's x, if that only moves the density. Rows then share work."""
    return getattr(model, "unshifted", dict)(params)


def log_stretch(model: Model, y: Arr) -> Arr:
    """log dy/dt, where t is y on the model's `stretchable` scale. This is array code.

    It is 0 outside the support, and at an atom.
    """
    if own := offered(model, "log_stretch"):
        return own(y)
    xp = library(y)
    slope = y * (1 - y) if model.stretchable == "logit" else y
    if model.stretchable == "atoms":
        atoms = layers(model)[-1].atoms or model.atoms
        slope = 1 / sum(1 / abs(xp.asarray(y) - atom) for atom in atoms)
    for atom in model.atoms:
        slope = xp.where(y == atom, 1.0, slope)
    log_slope = xp.log(xp.where(slope > 0, slope, 1.0))
    return log_slope.sum(-1) if model.dimension else log_slope


def refined(model: Model) -> Model:
    """The same model with twice the nodes."""
    finer = model.mapped(refined) if isinstance(model, Layer) else copy(model)
    object.__setattr__(finer, "resolution", model.resolution + 1)
    return finer
