"""Regression: a family with one parameter that follows the predictors through a link."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import PREDICTORS, Layout
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Model, Nesting, Parameter, Params, Predicted, Predictor
from l2ejax.models.bijections import is_angle
from l2ejax.models.composite.modified import Modified, plain
from l2ejax.models.composite.regression_start import Reweighting
from l2ejax.models.composite.wrapper import Wrapper, check_wrapped
from l2ejax.models.declared.derivatives import Differentiable
from l2ejax.models.layers import has_closed_form, has_own_search, is_dear
from l2ejax.models.links import LINKS, LOG_LARGEST, Linkable
from l2ejax.models.nesting import declared, nested
from l2ejax.models.quick_fits import has_quick_fit
from l2ejax.models.space import limits
from l2ejax.models.within import log_within

_WILD = "wild row"
"""True where x puts a continuous density's scale beyond the floats. Such a row is left out."""


@dataclass(frozen=True, repr=False)
class Regression(Wrapper):
    """y follows `family`, with link(linked parameter) = intercept + x @ coef + offset.

    Args:
        family: Any model without predictors. With a multivariate one, `intercept` has shape (d,)
            and `coef` (columns, d).
        link: "identity", "log", "logit", "probit" or "cloglog". The default is the identity for a
            real parameter, log for a positive one and logit for a probability.
        intercept: Whether the linear predictor has a constant term.
        linked: For a family of your own, the parameter that follows the predictors. The default
            is its location, or else its first parameter.
        function: `(params, x)` → a nonlinear predictor to take the place of intercept + x @ coef.
        parameters: The parameters of `function`, declared as for a `Density`.
        scale_columns: The columns of X, or True for all, in a linear predictor for the logarithm
            of `scale` (or of `shape`, `dispersion` or `precision`, whichever the family has).
            Its parameters are then `scale_intercept` and `scale_coef`.

    Examples:
        >>> heat, light = l2.datasets.load("stars").values()
        >>> fit = l2.fit(l2.Regression(l2.Normal()), light, heat)
        >>> round(fit.params["coef"][0])
        3
    """

    family: Model
    link: str | None = None
    intercept: bool = True
    _: KW_ONLY
    linked: str | None = None
    function: Callable[[Params, Array], Array] | None = None
    parameters: Mapping[str, Any] | None = field(default=None, hash=False)
    scale_columns: Sequence[int] | bool | None = None

    def __post_init__(self) -> None:
        check_wrapped(self.family, "family")
        if self.link is not None and self.link not in LINKS:
            raise InputError(f"`link` must be one of {', '.join(LINKS)}, not {self.link!r}.")
        if (self.function is None) != (self.parameters is None):
            raise InputError("`function` and its `parameters` must be given together.")
        if self.scale_columns is False:
            object.__setattr__(self, "scale_columns", None)
        elif self.scale_columns is not None and self.scale_columns is not True:
            columns = np.ravel(self.scale_columns)
            if columns.dtype.kind not in "iu":
                raise TypeError("`scale_columns` must be True or the positions of columns of `X`.")
            object.__setattr__(self, "scale_columns", tuple(columns.tolist()))
        if isinstance(plain(self.family), Wrapper):
            raise InputError("`family` must be a plain family. Put Regression(...) inside Partial.")
        name, target = type(self.family).__name__, self._linked_parameter
        if has_own_search(self.family):
            raise InputError(f"{name} is fitted by a search of its own, so it has no regression.")
        if target.shape and not self.inner.multivariate:
            raise InputError(
                f"A regression cannot link `{self.linked_name}` of {name}, which is a vector. "
                "For a mixture of regressions, fit Mixture(Regression(...), components)."
            )
        if target.shape and (self.link_name != "identity" or self.scale_columns is not None):
            raise InputError("A multivariate regression takes no `link` and no `scale_columns`.")

    def __repr__(self) -> str:
        shown = [repr(self.family)] + ([] if self.intercept else ["intercept=False"])
        for name in ("link", "linked", "scale_columns"):
            shown += [] if getattr(self, name) is None else [f"{name}={getattr(self, name)!r}"]
        if self.function is not None:
            shown.append(f"function={getattr(self.function, '__name__', '...')}")
        return f"Regression({', '.join(shown)})"

    # What is linked

    @cached_property
    def inner(self) -> Model:
        return _regressed(self.family)

    @cached_property
    def _own(self) -> tuple[dict[str, Parameter], Nesting]:
        return ({}, {}) if self.parameters is None else declared(self.parameters)

    @cached_property
    def _function(self) -> Differentiable | None:
        return self.function and Differentiable(self.function)

    @property
    def nesting(self) -> Nesting:
        return self.inner.nesting | self._own[1]

    @cached_property
    def inner_parameters(self) -> dict[str, Parameter]:
        """Those of `inner`. A vector y is taken to have length 1, unless `inner` knows it."""
        return self.inner.declare(
            Layout((self.inner.dimension or 1,) if self.inner.multivariate else ())
        )

    @cached_property
    def estimated(self) -> dict[str, Parameter]:
        return {k: entry for k, entry in self.inner_parameters.items() if entry.default is None}

    @property
    def linked_name(self) -> str:
        """The parameter of `inner` that follows the predictors."""
        family = plain(self.inner)
        own = family.linked if isinstance(family, Linkable) else family.location
        return self.linked or own or next(iter(self.estimated))

    @property
    def _linked_parameter(self) -> Parameter:
        family = plain(self.inner)
        valid = [family.linked] if isinstance(family, Linkable) else list(self.estimated)
        if self.linked_name not in valid:
            raise InputError(f"`linked` must be one of {valid}, not {self.linked!r}.")
        return self.estimated[self.linked_name]

    @cached_property
    def _range(self) -> tuple[float, float]:
        low, high = limits(self._linked_parameter.constraint)
        return float(low), float(high)

    @property
    def link_name(self) -> str:
        return self.link or {(0.0, 1.0): "logit", (0.0, math.inf): "log"}.get(
            self._range, "identity"
        )

    @property
    def scale_name(self) -> str:
        """The parameter of `inner` that follows `scale_columns`."""
        for name, entry in self.estimated.items():
            if name != self.linked_name and tuple(limits(entry.constraint)) == (0, math.inf):
                return name
        raise InputError(f"{type(self.family).__name__} has no scale for `scale_columns` to drive.")

    @property
    def by_least_squares(self) -> bool:
        """Whether least squares gives the coefficients of greatest likelihood."""
        linear = self.link_name == "identity" and self.function is None
        return linear and isinstance(self.inner, Linkable) and self.inner.least_squares

    @property
    def location(self) -> str | None:
        shifts = self.link_name == "identity" and self.linked_name == self.inner.location
        return "intercept" if shifts and self.intercept and self.function is None else None

    @property
    def spread(self) -> str | None:
        return self.inner.spread if self.scale_columns is None else None

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        if layout.columns is None:
            raise InputError(f"Regression needs `X`. Without predictors, fit {self.family!r}.")
        others = dict(self.inner.declare(Layout(layout.event)))
        (constraint, shape, _), real = others.pop(self.linked_name), constraints.real
        level = constraint if is_angle(constraint) and self.link_name == "identity" else real
        if self.parameters is not None:
            own = dict(self._own[0])
        else:
            own = {"intercept": Parameter(level, shape)} if self.intercept else {}
            own["coef"] = Parameter(real, (layout.columns, *shape))
        if self.scale_columns is not None:
            del others[self.scale_name]
            own[f"{self.scale_name}_intercept"] = Parameter(real)
            own[f"{self.scale_name}_coef"] = Parameter(real, self.scale_index(layout.columns).shape)
        if clash := sorted(own.keys() & {*others, self.linked_name, "offset"}):
            raise InputError(f"The family already has a parameter called `{clash[0]}`: rename one.")
        return {**own, **others, "offset": Parameter(real, default=0.0)}

    def fullness(self, layout: Layout) -> int | None:
        family = self.inner.fullness(Layout(layout.event))
        if family is None:
            return None
        count = (layout.columns or 0) + self.intercept
        if self.parameters is not None:
            count = sum(math.prod(entry.shape) for entry in self._own[0].values())
        if self.scale_columns is not None:
            count += len(self.scale_index(layout.columns or 0))
        return count + family - 1

    # The distribution of one row

    def scale_index(self, columns: int) -> np.ndarray:
        chosen = range(columns) if self.scale_columns is True else self.scale_columns or ()
        if wrong := [column for column in chosen if not -columns <= column < columns]:
            raise InputError(f"`scale_columns` names column {wrong[0]}, but `X` has {columns}.")
        return np.array(chosen, int)

    def scale_predictors(self, known: Params) -> Arr:
        x = known[PREDICTORS]
        return x[..., self.scale_index(x.shape[-1])]

    def linked_values(self, eta: Arr) -> Params:
        """The linked parameter, and the logarithms that keep it accurate, from its predictor."""
        return LINKS[self.link_name].values(self.linked_name, eta, *self._range)

    def scale_values(self, log_scale: Arr) -> Params:
        """The parameter that follows `scale_columns`, from its predictor."""
        xp = library(log_scale)
        return {self.scale_name: xp.exp(xp.clip(log_scale, -320.0, 320.0))}

    def predictor(self, params: Params) -> Array:
        """One row's, before any offset."""
        x = params[PREDICTORS]
        if self._function is None:
            return x @ params["coef"] + (params["intercept"] if self.intercept else 0)
        eta = jnp.asarray(self._function(nested(self.nesting, params), x))
        if eta.ndim != len(self._linked_parameter.shape):
            raise InputError(
                f"`function` returned shape {eta.shape} for one row of `X`. "
                "It must return one value for each value of that row's y: index x, as in x[0]."
            )
        return eta

    def _linked(self, params: Params, eta: Array, log_scale: Any = None) -> Params:
        eta = eta + params.get("offset", 0.0)
        own, wild = {**params, **self.linked_values(eta)}, False
        if self.link_name != "identity" and self._range[0] == 0:
            wild = abs(eta) > LOG_LARGEST
        if log_scale is not None:
            own |= self.scale_values(log_scale)
            wild |= abs(log_scale) > 320
        if self.discrete or wild is False:
            return own
        return own | {_WILD: wild | (abs(params[PREDICTORS]) > 1e150).any()}

    def conditional(self, params: Params) -> Params:
        log_scale = None
        if self.scale_columns is not None:
            name = self.scale_name
            log_scale = self.scale_predictors(params) @ params[f"{name}_coef"]
            log_scale += params[f"{name}_intercept"]
        return self._linked(params, self.predictor(params), log_scale)

    def log_density(self, params: Params, y: Array) -> Array:
        own = self.conditional(params)
        log_f = self.inner.log_density(own, y)
        return jnp.where(own[_WILD], -jnp.inf, log_f) if _WILD in own else log_f

    def log_integral(self, params: Params, alpha: Array) -> Array:
        """A location is left out of a numerical integral, so that the rows share one."""
        family, own = self.inner, self.conditional(params)
        wild = own.pop(_WILD, None)
        if not has_closed_form(family) and self.linked_name == family.location:
            own[self.linked_name] = np.zeros(jnp.shape(own[self.linked_name]))
            del own[PREDICTORS]
        value = family.log_integral(own, alpha)
        return value if wild is None else jnp.where(wild, jnp.inf, value)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        own = self.conditional(params)
        wild = own.pop(_WILD, False)
        share, power = log_within(self.inner, own, low, high, alpha)
        return jnp.where(wild, -jnp.inf, share), jnp.where(wild, -jnp.inf, power)

    def is_dear(self, layout: Layout) -> bool:
        own = not has_closed_form(self.inner) and self.linked_name != self.inner.location
        return own or is_dear(self.inner, layout) or self.has_solver(layout)

    def has_solver(self, layout: Layout) -> bool:
        """Whether `function` runs a solver, such as an ODE's, whose derivatives need rules."""
        params = {name: np.zeros(entry.shape) for name, entry in self.declare(layout).items()}
        row = nested(self.nesting, params), np.zeros(layout.columns or 0)
        return self._function is not None and self._function.needs_rules(*row)

    # Aids to the search

    @array_code
    def start(
        self, y: Arr, weight: Arr, known: Params, last: Params | None = None
    ) -> Params | None:
        if not has_quick_fit(self):
            return None
        rows = Reweighting(self, y, weight, known)
        return rows.first() if last is None else rows.step(last)

    def exact_start(self, fixed: Collection[str]) -> bool:
        return self.by_least_squares and self.scale_columns is None

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        return self.inner.suggest(y, None)

    def _guess(self, y: Arr, known: Params) -> Arr:
        family = plain(self.inner)
        return LINKS[self.link_name].forward(
            family.guess(y, known) if isinstance(family, Linkable) else y
        )

    @cached_property
    def predicted(self) -> Predicted:
        axis, curve = -1 - len(self._linked_parameter.shape), self if self.function else None
        predictors = [Predictor("intercept", "coef", "offset", axis=axis, curve=curve)]
        if scaled := self.scale_columns is not None:
            columns: Any = None if self.scale_columns is True else self.scale_columns
            names = f"{self.scale_name}_intercept", f"{self.scale_name}_coef"
            predictors.append(Predictor(*names, columns=columns))
        bare = replace(self, intercept=True, function=None, parameters=None, scale_columns=scaled)
        return Predicted(bare, tuple(predictors), self._guess)

    @property
    def curve_names(self) -> list[str]:
        """The parameters of `function`."""
        return list(self._own[0])

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        free = self.intercept and self.function is None and "intercept" not in fixed
        pinned = self.scale_columns is not None and f"{self.scale_name}_intercept" in fixed
        return free and self.location is not None, free and not pinned

    @array_code
    def translate(self, params: Params, y_shift: Arr, x_shift: Arr) -> Params:
        if not self.intercept or self.function is not None:
            return params
        coef = params["coef"]
        if coef.ndim > x_shift.ndim:
            change = (x_shift[..., None] * coef).sum(-2)
        else:
            change = (x_shift * coef).sum(-1)
        moved = {"intercept": params["intercept"] + y_shift - change}
        if self.scale_columns is not None:
            name = self.scale_name
            change = (self.scale_predictors({PREDICTORS: x_shift}) * params[f"{name}_coef"]).sum(-1)
            moved[f"{name}_intercept"] = params[f"{name}_intercept"] - change
        return {**params, **moved}


def _regressed(family: Model) -> Model:
    """The same family, in the parameters that a regression uses."""
    if isinstance(family, Modified):
        return family.mapped(_regressed)
    return family.regressed() if isinstance(family, Linkable) else family
