"""Which of a model's methods are closed forms, and which are left to the numerical defaults."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.models import numeric
from l2ejax.models.atoms import WithAtoms
from l2ejax.models.base import Model, Params
from l2ejax.models.composite.truncated import RECORDED as RECORDED
from l2ejax.models.composite.truncated import Truncated
from l2ejax.models.composite.wrapper import Wrapper
from l2ejax.models.numeric import CONSTANT

_INTEGRALS = "log_integral", "integral_error", "nodes"


def _nested(model: Model) -> list[Model]:
    return [model, *_nested(model.inner)] if isinstance(model, Wrapper) else [model]


def innermost(model: Model) -> Model:
    """The model that answers for a regression or a partial density."""
    return _nested(model)[-1]


def locations(model: Model) -> set[str]:
    """The parameters that each shift all of a distribution, and do nothing else."""
    return {each.location for each in _nested(model) if each.location and not model.mixture}


@lru_cache(maxsize=1024)
def constant(model: Model) -> str:
    """The key in `params` of a log constant that is an integral of the density, if it has one."""
    family = innermost(model)
    if family.mixture:
        return ""
    if not isinstance(family, Truncated):
        return CONSTANT if family.plain is family and family.constant == "numerical" else ""
    summed = type(innermost(family.family)).log_within is Model.log_within
    return RECORDED if summed and family.constant != "numerical" else ""


@lru_cache(maxsize=1024)
def is_numerical(model: Model, method: str) -> bool:
    """Whether the method comes down to its numerical default."""
    if not all(getattr(each, method).__module__.startswith("l2ejax.") for each in _nested(model)):
        return False  # a user's own
    family = innermost(model)
    inherited = getattr(type(family), method) in (
        getattr(Model, method),
        getattr(WithAtoms, method),
    )
    if method == "centre":
        return inherited and not family.location and is_numerical(model, "mean")
    if family.mixture is family:
        exceptions = {"mean": family.circular, "tail_probability": True, "quantile": True}
        return exceptions.get(method, not family.own_nodes)
    if method == "log_integral":
        return not family.closed_form if family.plain is family else bool(constant(model))
    return inherited


@lru_cache(maxsize=1024)
def is_adaptive(model: Model, method: str, columns: bool) -> bool:
    """Whether the adaptive rules can stand in for the method, given only the log density.

    Args:
        columns: Whether a row's x has any.
    """
    *wrappers, family = _nested(model)
    if model.multivariate or model.dimension or not is_numerical(model, method):
        return False
    if model.mixed and (method == "quantile" or model.mass_name):
        return False
    if family.own_nodes and method in (*_INTEGRALS, "mean"):
        return False
    # Rows of such a regression share one integral, which only its own methods know.
    moved = any(getattr(each, "linked_name", "") == family.location for each in wrappers)
    return not (moved and method in _INTEGRALS[:2] and (columns or not model.location))


def _is_closed(model: Model, method: str) -> bool:
    """Whether it is a closed form, and so is that of any family from which the model is made."""
    family = innermost(model)
    part = family.mixture.family if family.mixture else family.plain
    return not is_numerical(model, method) and (part is family or _is_closed(part, method))


@lru_cache(maxsize=1024)
def quick(model: Model) -> tuple[str, ...]:
    """The methods of the parameters alone that compile in a moment."""
    closed = [method for method in ("mean", "centre", "log_peak") if _is_closed(model, method)]
    return ("bounds", *closed)


def described(model: Model, params: Params) -> dict[str, Any]:
    """What the `quick` methods give for one row, and its landmarks as "marks"."""
    found = {method: getattr(model, method)(params) for method in quick(model)}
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
