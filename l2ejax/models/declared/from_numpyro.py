"""A model from a numpyro distribution."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions
from numpyro.distributions import biject_to, constraints

from l2ejax.errors import InputError
from l2ejax.models import support as supports
from l2ejax.models.base import Parameter, Params
from l2ejax.models.declared.density import Density
from l2ejax.models.declared.numpyro_refusals import attempted, refuse_class, refuse_unsuited

_KINKED = (
    distributions.Laplace,
    distributions.AsymmetricLaplace,
    distributions.AsymmetricLaplaceQuantile,
)
_INDEXED = distributions.CategoricalProbs, distributions.CategoricalLogits
"""Their y is a position in an array."""
_TRIALS = 0.45, 1.85
"""Values for every parameter, either side of the shapes at which an end turns from 0 to a pole."""
_UNLISTED = {"probs": constraints.unit_interval, "total_count": constraints.positive}
"""For arguments of the negative binomial factory, whose instances are in other terms."""


@dataclass(frozen=True)
class _Part:
    """One part of a distribution as a function of its parameters. It is equal by value."""

    factory: Callable[..., Any]

    @property
    def __name__(self) -> str:
        return getattr(self.factory, "__name__", "numpyro")

    def build(self, params: Params) -> Any:
        unchecked = "validate_args" in inspect.signature(self.factory).parameters
        inner = instance = self.factory(**params, **({"validate_args": False} if unchecked else {}))
        while inner := getattr(inner, "base_dist", None):  # its own check would open a closed end
            inner._validate_args = False
        return instance


class _LogProb(_Part):
    def __call__(self, params: Params, y: Any) -> Any:
        instance = self.build(params)
        return instance.log_prob(y.astype(int) if isinstance(instance, _INDEXED) else y)


class _Support(_Part):
    def __call__(self, params: Params) -> Any:
        return self.build(params).support


class _ClosedSupport(_Part):
    def __call__(self, params: Params) -> Any:
        return supports.closed(self.build(params).support)


class _Sample(_Part):
    def __call__(self, params: Params, key: Any) -> Any:
        return self.build(params).sample(key)


def from_numpyro(
    distribution: Callable[..., Any],
    parameters: Iterable[str] | Mapping[str, Any] | None = None,
    *,
    dimension: int | None = None,
    **constants: float,
) -> Density:
    """A model from a numpyro distribution, whose parameters keep numpyro's names.

    Args:
        distribution: A class such as `numpyro.distributions.Gumbel`, or a function that returns
            a distribution, such as `numpyro.distributions.Bernoulli`.
        parameters: The arguments to use, where there is a choice (`["logits"]`), or a dict that
            gives their constraints as for `Density`. By default the first choice is taken.
        dimension: The length of a vector y, and of any argument that is an array.
        **constants: Arguments that are not estimated, such as `total_count=10` or `low=0`.
            `fixed` can replace them, also with one value a row. Whole numbers are never estimated.

    Examples:
        >>> from numpyro.distributions import BetaBinomial
        >>> list(l2.from_numpyro(BetaBinomial, total_count=20).parameters)
        ['concentration1', 'concentration0', 'total_count']
    """
    if isinstance(distribution, distributions.Distribution) or not callable(distribution):
        raise TypeError(
            "`distribution` must be a numpyro class, such as numpyro.distributions.Gumbel, and not "
            "an instance. Known values go in `fixed`."
        )
    arguments = dict(inspect.signature(distribution).parameters)
    arguments.pop("validate_args", None)
    refuse_class(distribution, arguments, constants)
    chosen = [*(parameters or ()), *constants]
    if unknown := [name for name in chosen if name not in arguments]:
        raise InputError(
            f"The distribution has no argument {unknown[0]!r}. It takes {', '.join(arguments)}."
        )
    names = _names(arguments, chosen)
    given = dict(parameters) if isinstance(parameters, Mapping) else {}
    known = bool(given) and given.keys() >= set(names)
    listed = {} if known else _listed_constraints(distribution, names, dimension or ())
    declared = {
        name: given.get(name) or _declared(arguments[name], listed.get(name), dimension)
        for name in names
    }
    for name, entry in declared.items():
        entry = Parameter(*entry) if isinstance(entry, tuple) else Parameter(entry)
        default: Any = constants.get(name, entry.default)
        if np.ndim(default):
            raise InputError(f"`{name}` must be one number here. One value a row goes in `fixed`.")
        if default is None and entry.constraint.is_discrete:
            raise InputError(f"`{name}` is a whole number, so it is not estimated: pass {name}=...")
        declared[name] = entry._replace(default=None if default is None else float(default))

    instance = _described(distribution, declared)
    fixed_support = instance.fixed_support
    if fixed_support is constraints.circular and "loc" in declared and "loc" not in given:
        declared["loc"] = declared["loc"]._replace(constraint=constraints.circular)
    located = "loc" in declared and fixed_support in (constraints.real, constraints.real_vector)
    support = fixed_support or _Support(distribution)
    if instance.has_open_end and _is_finite_at_ends(distribution, declared):
        support = supports.closed(fixed_support) if fixed_support else _ClosedSupport(distribution)
    return Density(
        _LogProb(distribution),
        declared,
        support,
        sample=_Sample(distribution) if instance.length else None,
        smooth=not issubclass(instance.kind, _KINKED),
        location="loc" if located else None,
        spread="scale" if located and "scale" in declared else None,
        dimension=instance.length,
    )


def _names(arguments: Mapping[str, inspect.Parameter], chosen: list[str]) -> list[str]:
    """The arguments that have no default or a numeric one, and one of any alternatives."""
    positional = {
        name: argument.default
        for name, argument in arguments.items()
        if argument.kind is argument.POSITIONAL_OR_KEYWORD
        and not isinstance(argument.default, bool)
    }
    alternatives = [name for name, default in positional.items() if default is None]
    if not set(alternatives) & set(chosen):
        chosen = chosen + alternatives[:1]
    return [name for name in arguments if name in chosen or positional.get(name) is not None]


def _listed_constraints(
    distribution: Callable[..., Any], names: list[str], length: Any
) -> dict[str, Any]:
    """What numpyro says of the arguments. A factory says nothing until it has made an instance."""
    listed = dict(getattr(distribution, "arg_constraints", {}))

    def inspect_instance(params: Params) -> None:
        instance = _Part(distribution).build(params)
        for source in (getattr(instance, "base_dist", instance), instance):
            listed.update(source.arg_constraints)

    if not (names and set(names) <= set(listed)):
        attempted(distribution, inspect_instance, dict.fromkeys(names, np.full(length, 0.5)))
    return _UNLISTED | {"logits": constraints.real} | listed


def _declared(argument: inspect.Parameter, constraint: Any, dimension: int | None) -> Parameter:
    name = argument.name
    if constraint is None:
        raise InputError(
            f"numpyro gives no constraint for `{name}`. Declare it, as in "
            f"parameters={{{name!r}: constraints.positive}}. If it is no number to estimate, pass "
            "a function of the other arguments that returns the distribution."
        )
    if isinstance(constraint, type(constraints.dependent)):  # an end of the support
        whole = constraint.tree_flatten()[1][1]["_is_discrete"] is True
        return Parameter(constraints.nonnegative_integer if whole else constraints.real)
    if name == "cov_factor":  # of a low-rank normal
        raise InputError(
            "No data determine `cov_factor` as a square matrix. Use MultivariateNormal, or declare "
            "one factor: parameters={'cov_factor': (constraints.real, (dimension, 1))}."
        )
    if constraint.event_dim and dimension is None:
        raise InputError(f"`{name}` is an array, so pass its length as `dimension`.")
    known = constraint.is_discrete and isinstance(argument.default, int)
    return Parameter(
        constraint, (dimension or 1,) * constraint.event_dim, argument.default if known else None
    )


class _Instance(NamedTuple):
    """What holds for a distribution at all values of its parameters."""

    kind: type
    length: int | None
    """That of a vector y."""
    fixed_support: Any
    """The support, if it has no numbers in it."""
    has_open_end: bool


def _described(distribution: Callable[..., Any], declared: dict[str, Parameter]) -> _Instance:
    """Trace the distribution and its log density, and raise unless a fit can use them."""
    found = []

    def describe(params: Params) -> None:
        instance = _Part(distribution).build(params)
        refuse_unsuited(instance)
        support, event = instance.support, instance.event_shape
        _LogProb(distribution)(params, jnp.zeros(event))
        fixed = None if jax.tree.leaves(support) else support
        is_open = supports.closed(support) is not support
        found.append(_Instance(type(instance), event[0] if event else None, fixed, is_open))

    attempted(distribution, describe, {k: np.zeros(entry.shape) for k, entry in declared.items()})
    return found[0]


def _is_finite_at_ends(distribution: Callable[..., Any], declared: dict[str, Parameter]) -> bool:
    """Whether the ends have a density, like a half-normal's 0, though numpyro leaves them out."""

    def at_ends(value: Array) -> Array:
        params = {}
        for name, (constraint, shape, default) in declared.items():
            if default is None:
                onto = biject_to(constraint)
                params[name] = onto(jnp.full(onto.inverse_shape(shape), jnp.log(value)))
            else:
                params[name] = jnp.full(shape, default)
        instance = _Part(distribution).build(params)
        ends = jnp.array(supports.ends(instance.support))
        return jnp.isinf(ends) | jnp.isfinite(jax.vmap(instance.log_prob)(ends))

    return bool(np.all(jax.jit(jax.vmap(at_ends))(np.array(_TRIALS))))
