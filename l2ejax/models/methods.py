"""Which of a model's methods are closed forms, and which are left to the numerical defaults."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.models import numeric
from l2ejax.models.array_code import is_array_code
from l2ejax.models.base import Family, Model, Params
from l2ejax.models.composite.modified import plain
from l2ejax.models.composite.regression import Regression
from l2ejax.models.composite.truncated import RECORDED as RECORDED
from l2ejax.models.composite.truncated import Truncated
from l2ejax.models.composite.wrapper import centre, innermost, innermost_params, wrappers
from l2ejax.models.composite.zero_inflated import ZeroInflated
from l2ejax.models.layers import Layer, gives, is_mixed, layers, mass_name, mixture_of
from l2ejax.models.links import Linkable
from l2ejax.models.numeric import CONSTANT

_INTEGRALS = "log_integral", "nodes"


def locations(model: Model) -> set[str]:
    """The parameters that each shift all of a distribution, and do nothing else."""
    return {each.location for each in wrappers(model) if each.location and not mixture_of(model)}


def shifts_log(model: Model) -> bool:
    """Whether it is a regression whose intercept shifts log y, and does nothing else."""
    if not isinstance(model, Regression) or is_users(model, "log_density"):
        return False
    return isinstance(model.inner, Linkable) and model.inner.scaling_link == model.link_name


@lru_cache(maxsize=1024)
def is_shifted_pair(model: Model) -> bool:
    """Whether it mixes two components of a scalar y, which X only shifts in y or in log y."""
    if not (model.predicted and (mixture := mixture_of(model.predicted.model))):
        return False
    family, moved = mixture.family, {each.intercept for each in model.predicted.predictors}
    in_y = moved <= locations(family) and bool(family.spread) and not model.multivariate
    return mixture.components == 2 and (in_y or (len(moved) == 1 and shifts_log(family)))


@lru_cache(maxsize=1024)
def constant(model: Model) -> str:
    """The key in `params` of a log constant that is an integral of the density, if it has one."""
    family = innermost(model)
    if mixture_of(family):
        return ""
    if not isinstance(family, Truncated):
        return CONSTANT if plain(family) is family and family.constant == "numerical" else ""
    summed = not gives(innermost(family.family), "log_within")
    return RECORDED if summed and family.constant != "numerical" else ""


@lru_cache(maxsize=1024)
def is_numerical(model: Model, method: str) -> bool:
    """Whether the method comes down to its numerical default."""
    family = innermost(model)
    if method == "centre":
        return not (hasattr(family, method) or family.location) and is_numerical(model, "mean")
    if is_users(model, method):
        return False
    if mixture_of(family) is family:
        exceptions = {"mean": family.circular, "tail_probability": True, "quantile": True}
        return exceptions.get(method, not has_own_nodes(model))
    if method == "log_integral" and plain(family) is not family:
        return bool(constant(model))
    return method == "nodes" or not gives(family, method)


def is_users(model: Model, method: str) -> bool:
    """Whether a user's subclass overrides the method."""
    own = [getattr(each, method) for each in wrappers(model) if hasattr(each, method)]
    return not all(each.__module__.startswith("l2ejax.") for each in own)


@lru_cache(maxsize=1024)
def has_law(model: Model) -> bool:
    """Whether SciPy has its distribution function, which no user's subclass has changed."""
    family = innermost(model)
    changed = "log_density", "log_within", "quantile", "tail_probability"
    if not hasattr(family, "law") or any(is_users(model, method) for method in changed):
        return False
    return plain(family) is family or (hasattr(family.family, "law") and has_law(family.family))


def is_amount_or_zero(model: Model) -> bool:
    """Whether it adds zeros to a continuous family that has a closed `tail_probability`."""
    family = innermost(model)
    if not isinstance(family, ZeroInflated) or family.discrete:
        return False
    return isinstance(family.rest, Family) and gives(family.rest, "tail_probability")


def has_terms(model: Model) -> bool:
    """Whether its integral is a sum over the family's `terms`."""
    return hasattr(innermost(model), "terms") and not is_users(model, "log_integral")


def terms(model: Model, params: Params, alpha: Array) -> tuple[Array, Array]:
    return innermost(model).terms(innermost_params(model, params), alpha)


def is_truncated(model: Model) -> bool:
    """Whether each row has one share that is `recorded`."""
    return not mixture_of(model) and any(isinstance(each, Truncated) for each in layers(model))


def recorded(model: Model, params: Params) -> Array:
    """The log of the share that a truncation keeps."""
    return innermost(model).derived(innermost_params(model, params))[RECORDED]


def family_params(model: Model, params: Params) -> Params:
    """The scalars among the `innermost_params`."""
    found = innermost_params(model, params)
    return {name: value for name, value in found.items() if not jnp.ndim(value)}


def has_own_nodes(model: Model) -> bool:
    """Whether it is a mixture whose family says where the nodes go."""
    return getattr(innermost(model), "own_nodes", False)


@lru_cache(maxsize=1024)
def is_adaptive(model: Model, method: str, columns: bool) -> bool:
    """Whether the adaptive rules can stand in for the method, given only the log density.

    Args:
        columns: Whether a row's x has any.
    """
    *outer, family = wrappers(model)
    if model.multivariate or model.dimension or not is_numerical(model, method):
        return False
    if is_mixed(model) and (method == "quantile" or mass_name(model)):
        return False
    if has_own_nodes(model) and method in (*_INTEGRALS, "mean"):
        return False
    # Rows of such a regression share one integral, which only its own methods know.
    moved = any(getattr(each, "linked_name", "") == family.location for each in outer)
    return not (moved and method == "log_integral" and (columns or not model.location))


def prefers_numpy(model: Model, method: str) -> bool:
    """Whether SciPy or the adaptive rules give the method, which is then slow in JAX."""
    return is_adaptive(model, method, False) or is_array_code(getattr(innermost(model), method))


def _is_closed(model: Model, method: str) -> bool:
    """Whether it is a closed form, and so is that of any family from which the model is made."""
    family = innermost(model)
    part = layers(mixture_of(family) or family)[1] if isinstance(family, Layer) else family
    return not is_numerical(model, method) and (part is family or _is_closed(part, method))


@lru_cache(maxsize=1024)
def quick(model: Model) -> tuple[str, ...]:
    """The methods of the parameters alone that compile in a moment."""
    closed = [method for method in ("mean", "centre", "log_peak") if _is_closed(model, method)]
    for_scipy = has_law(model) and is_numerical(model, "quantile")
    return ("bounds", *closed, *["family_params"] * for_scipy)


def asked(model: Model, method: str) -> Callable[..., Any]:
    """A method by name, or a function that stands in for one."""
    optional = {"centre": centre, "nodes": numeric.nodes, "family_params": family_params}
    return partial(optional[method], model) if method in optional else getattr(model, method)


def described(model: Model, params: Params) -> dict[str, Any]:
    """What the `quick` methods give for one row, and its landmarks as "marks"."""
    found = {method: asked(model, method)(params) for method in quick(model)}
    found["marks"] = jnp.zeros(0) if model.multivariate else numeric.marks(model, params)
    return jax.tree.map(lambda value: jnp.asarray(value, float), found)


def rule(model: Model, params: Params, alpha: Array) -> tuple[Array, Array]:
    """One row's points and log weights for f^(1+α), without derivatives."""
    placed, heights = numeric.rule_and_values(model, params | model.derived(params), 1 + alpha)
    return jax.lax.stop_gradient((placed.y, placed.completed(heights)))


@lru_cache(maxsize=1024)
def fixed_bounds(model: Model, shapes: tuple[tuple[str, tuple], ...]) -> tuple[float, float] | None:
    """The ends of the support, unless they depend on a row's values, which have these shapes."""
    ends: list[Any] = []
    params = {name: jax.ShapeDtypeStruct(shape, float) for name, shape in shapes}
    jax.eval_shape(lambda params: ends.extend(model.bounds(params)), params)
    if any(isinstance(end, jax.core.Tracer) for end in ends):
        return None
    return float(ends[0]), float(ends[1])
