"""What a user gives to `Density`: its checks, and what tracing its functions reveals."""

import inspect
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.inputs.rows import PREDICTORS, Layout
from l2ejax.integrals.gauss_hermite import MOST_DIMENSIONS, GaussHermite
from l2ejax.models import support as supports
from l2ejax.models.base import Nesting, Parameter, Params
from l2ejax.models.declared.derivatives import Differentiable
from l2ejax.models.declared.residual import Residual, residual_of, traced
from l2ejax.models.nesting import nested


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether the function can be called with this many positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def with_predictors(function: Callable[..., Any], *arguments: Any, x: Any) -> tuple[Any, ...]:
    """The arguments for a user's function, with x last if there is one and it takes that."""
    takes_x = x is not None and accepts(function, len(arguments) + 1)
    return (*arguments, x) if takes_x else arguments


def _abstract(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.result_type(float))


@dataclass(frozen=True, eq=False)
class Declaration:
    """It is compared and hashed by value, constraints included."""

    log_density: Callable[..., Any]
    parameters: dict[str, Parameter]
    nesting: Nesting
    support: Any
    log_integral: Callable[..., Any] | None
    quadrature: GaussHermite | None
    start: Any
    sample: Callable[..., Any] | None
    fullness: int | None
    smooth: bool
    location: str | None
    spread: str | None
    dimension: int | None
    normalize: bool = False
    atoms: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name, second in {"log_density": "y", "log_integral": "alpha", "sample": "key"}.items():
            function = getattr(self, name)
            if function is None and name != "log_density":
                continue
            if not callable(function) or not (accepts(function, 2) or accepts(function, 3)):
                raise TypeError(
                    f"`{name}` must be a function of (params, {second}), "
                    f"or of (params, {second}, x)."
                )
        if not callable(self.support):
            raise TypeError(
                "`support` must be a numpyro constraint, such as constraints.interval(0, 1), or a "
                "function of the parameters that returns (low, high)."
            )
        if not isinstance(self.quadrature, GaussHermite | None):
            raise TypeError("`quadrature` must be None or a rule such as GaussHermite(64).")
        if not (self.start is None or callable(self.start) or isinstance(self.start, dict)):
            raise TypeError(
                "`start` must be a dict of values, or a function of y that returns one."
            )
        if self.fullness is not None and not self.fullness == int(self.fullness) >= 1:
            raise InputError(f"`fullness` must be a whole number of rows, not {self.fullness!r}.")
        if not isinstance(self.normalize, bool):
            raise TypeError(f"`normalize` must be True or False, not {self.normalize!r}.")
        if not all(map(math.isfinite, self.atoms)):
            raise InputError(f"`atoms` must be finite values of y, not {list(self.atoms)}.")
        if self.atoms and (self.location or self.kind.event_dim or self.kind.is_circular):
            raise InputError(
                "`atoms` are fixed points of a line: y is one value, with no `location`."
            )
        self.check_names("start", self.start if isinstance(self.start, dict) else ())
        self.check_names("location", [self.location])
        self.check_names("spread", [self.spread])

    def __reduce__(self) -> Any:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _key(self) -> Any:
        return supports.frozen(self.__reduce__()[1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Declaration) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def check_names(self, argument: str, names: Iterable[str | None]) -> None:
        for name in names:
            if name is not None and name not in self.parameters:
                known = ", ".join(self.parameters)
                raise InputError(f"`{argument}` names {name!r}, but the parameters are {known}.")

    def own(self, params: Params) -> Params:
        """The declared parameters alone, as arrays."""
        return {
            name: jnp.asarray(params[name] if default is None or name in params else default, float)
            for name, (_, _, default) in self.parameters.items()
        }

    @cached_property
    def _differentiable(self) -> dict[str, Differentiable]:
        return {
            name: Differentiable(getattr(self, name)) for name in ("log_density", "log_integral")
        }

    def apply(self, name: str, params: Params, *arguments: Any) -> Any:
        """Call one of the user's functions for the row that `params` describe."""
        function = getattr(self, name)
        arguments = nested(self.nesting, self.own(params)), *arguments
        arguments = with_predictors(function, *arguments, x=params.get(PREDICTORS))
        try:
            return self._differentiable.get(name, function)(*arguments)
        except (NotImplementedError, ValueError) as error:
            if not re.search("differentiation rule|gradient|jvp", str(error), re.IGNORECASE):
                raise
            raise InputError(
                f"JAX cannot differentiate the density in its free parameters ({error}). "
                "Write that part with other functions, give it a rule with jax.custom_jvp or "
                "jax.custom_vjp, or hold the parameter in `fixed`."
            ) from error

    def constraint(self, params: Params) -> constraints.Constraint:
        """The support of that row."""
        if isinstance(self.support, constraints.Constraint):
            return self.support
        return supports.as_constraint(self.apply("support", params))

    def shapes(self, columns: int | None = None) -> Params:
        own = {name: _abstract(*entry.shape) for name, entry in self.parameters.items()}
        return own if columns is None else own | {PREDICTORS: _abstract(columns)}

    @cached_property
    def kind(self) -> supports.Kind:
        """Whether y is a count, a vector or an angle, which a function shows only when run."""
        if not accepts(self.support, 1):
            return supports.Kind(False, 0)
        kinds = []

        def run(params: Params) -> None:
            support = self.constraint(params)
            circular = support is constraints.circular
            kinds.append(supports.Kind(support.is_discrete, support.event_dim, circular))

        jax.eval_shape(run, self.shapes())
        return kinds[0]

    @property
    def length(self) -> int | None:
        """That of a vector y."""
        sizes = [entry.shape[-1] for entry in self.parameters.values() if entry.shape]
        return (self.dimension or [*sizes, 2][0]) if self.kind.event_dim else None

    def residual(self, columns: int) -> Residual | None:
        """The residual, if x only moves a density on the whole line."""
        return _residuals(self, _abstract(columns)).get(None)

    def plane(self, columns: int) -> tuple[str, Residual] | None:
        """The intercept and the residual, if the density is one of distances from a plane."""
        for name, found in _residuals(self, _abstract(columns)).items():
            if name is not None and found and found.plane and name in found.parameters:
                return name, found
        return None


@lru_cache(maxsize=256)
def _residuals(given: Declaration, x: Any) -> dict[str | None, Residual | None]:
    """By the parameter that is tried as the intercept."""
    if given.support is not constraints.real or not accepts(given.log_density, 2 + bool(x.size)):
        return {}
    _check_result(given, "log_density", Layout((), x.size or None), _abstract(), ())

    def log_density(params: Params, y: Any, row: Any) -> Any:
        return given.apply("log_density", params | ({PREDICTORS: row} if x.size else {}), y)

    function, names = traced(log_density, given.shapes(), _abstract(), x), list(given.parameters)
    scalars = [name for name in names if given.parameters[name] == Parameter(constraints.real)]
    return {name: residual_of(function, names, name) for name in [None, *scalars]}


@lru_cache(maxsize=256)
def check_layout(given: Declaration, layout: Layout) -> None:
    """Check the user's functions against the shape of a row, without running them."""
    with_x = layout.columns is not None
    if with_x and not accepts(given.log_density, 3):
        raise InputError(
            "`X` was given, but `log_density` takes (params, y). Write it as (params, y, x), or "
            "name the density's `location` and fit Regression(density)."
        )
    for name, count in [("log_density", 2), ("log_integral", 2), ("sample", 2), ("support", 1)]:
        function = getattr(given, name)
        if not with_x and function is not None and not accepts(function, count):
            raise InputError(f"`{name}` takes x as its last argument, but no `X` was given.")
    _check_event(given, layout.event)
    _check_result(given, "log_density", layout, _abstract(*layout.event), ())
    if given.log_integral:
        _check_result(given, "log_integral", layout, _abstract(), ())
    if given.sample:
        _check_result(given, "sample", layout, jax.eval_shape(jax.random.key, 0), layout.event)


def _check_result(
    given: Declaration, name: str, layout: Layout, argument: Any, wanted: tuple[int, ...]
) -> None:
    def run(params: Params, argument: Any) -> Any:
        return given.apply(name, params, argument)

    arguments = given.shapes(layout.columns), argument
    try:
        result = jax.eval_shape(run, *arguments)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"JAX cannot trace `{name}`. Use jax.numpy and jax.scipy in place of NumPy, SciPy "
            "and math, and jnp.where in place of `if`."
        ) from error
    except KeyError as error:
        given.check_names(name, error.args)
        raise
    if (shape := getattr(result, "shape", None)) != wanted:
        found = f"a {type(result).__name__}" if shape is None else f"shape {shape}"
        raise InputError(
            f"`{name}` must return {f'shape {wanted}' if wanted else 'a scalar'} for one row, "
            f"but it returned {found}. It sees one row at a time: sum over a vector's entries."
        )


def _check_event(given: Declaration, event: tuple[int, ...]) -> None:
    kind = given.kind
    if kind.event_dim > 1 or (kind.event_dim and kind.is_discrete):
        raise InputError("`support` must describe a number, a count or a continuous vector.")
    if kind.is_discrete and given.quadrature:
        raise InputError("`quadrature` is for a continuous y. Counts are summed: leave it out.")
    if given.normalize and not given.log_integral and (given.length or 1) > MOST_DIMENSIONS:
        raise InputError(
            f"normalize=True finds the constant in up to {MOST_DIMENSIONS} dimensions, and y has "
            f"{given.length}. Write the constant into `log_density`, or give `log_integral`."
        )
    if event and not kind.event_dim:
        raise InputError(
            f"Each row of `y` has shape {event}, but `support` is for one number. "
            "For a vector, pass support=constraints.real_vector."
        )
    if kind.event_dim and not event:
        raise InputError("`support` is for a vector, so `y` must have shape (rows, dimension).")
    if event and event != (given.length,):
        raise InputError(
            f"`y` has {event[0]} columns, but the density is taken to have {given.length}. "
            f"If `y` is right, pass dimension={event[0]} to Density."
        )
