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
from l2ejax.models.composite.columns import (
    checked_choices,
    checked_columns,
    positions,
    shown_columns,
)
from l2ejax.models.composite.modified import Modified, plain
from l2ejax.models.composite.regression_start import Reweighting
from l2ejax.models.composite.wrapper import Wrapper, check_wrapped
from l2ejax.models.declared.derivatives import Differentiable
from l2ejax.models.layers import has_closed_form, has_own_search, is_dear
from l2ejax.models.links import LINKS, LOG_LARGEST, Linkable, RangeLink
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
        columns: For any other parameter, the columns of X that it follows: their positions or
            names, or True for all. Its link is the logarithm if it is positive, and the logit if
            it has two ends. `scale` is then replaced by `scale_intercept` and `scale_coef`, and so
            on. The linked parameter follows all of X, unless it is named here too.
        scale_columns: The same for `scale`, `shape`, `dispersion` or `precision`, whichever the
            family has.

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
    columns: Any = None

    def __post_init__(self) -> None:
        check_wrapped(self.family, "family")
        if self.link is not None and self.link not in LINKS:
            raise InputError(f"`link` must be one of {', '.join(LINKS)}, not {self.link!r}.")
        if (self.function is None) != (self.parameters is None):
            raise InputError("`function` and its `parameters` must be given together.")
        object.__setattr__(
            self, "scale_columns", checked_columns(self.scale_columns, "scale_columns")
        )
        object.__setattr__(self, "columns", checked_choices(self.columns))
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
        if target.shape and (self.link_name != "identity" or self.scale_columns or self.columns):
            raise InputError(
                "A multivariate regression takes no `link`, `columns` or `scale_columns`."
            )
        known = [name for name, entry in self.estimated.items() if not entry.shape]
        for unknown in self.chosen.keys() - set(known):
            raise InputError(
                f"{self.family!r} has no parameter {unknown!r} to give predictors. In a regression "
                f"it has {known}."
            )
        if self.function and self.linked_name in self.chosen:
            raise InputError(
                f"`function` gives `{self.linked_name}`, so leave it out of `columns`."
            )

    def __repr__(self) -> str:
        shown = [repr(self.family)] + ([] if self.intercept else ["intercept=False"])
        for name in ("link", "linked", "scale_columns"):
            shown += [] if getattr(self, name) is None else [f"{name}={getattr(self, name)!r}"]
        if self.columns:
            each = (f"{k!r}: {shown_columns(own)}" for k, own in self.columns)
            shown.append(f"columns={{{', '.join(each)}}}")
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

    @cached_property
    def chosen(self) -> dict[str, Any]:
        """The columns that were chosen for each parameter, or True."""
        chosen = dict(self.columns or ())
        if self.scale_columns is None:
            return chosen
        for name, entry in self.estimated.items():
            if name != self.linked_name and tuple(limits(entry.constraint)) == (0, math.inf):
                if name in chosen:
                    raise InputError(f"`{name}` is in `columns` too, so leave out `scale_columns`.")
                return chosen | {name: self.scale_columns}
        raise InputError(f"{type(self.family).__name__} has no scale for `scale_columns` to drive.")

    @cached_property
    def driven(self) -> dict[str, RangeLink]:
        """The other parameters that have predictors, with their links."""
        others = (
            name for name in self.estimated if name in self.chosen and name != self.linked_name
        )
        return {
            name: RangeLink(*map(float, limits(self.estimated[name].constraint))) for name in others
        }

    def by_position(self, names: Sequence[str] | None) -> "Regression":
        """The same, where `columns` has the positions of the columns that it named."""
        if not self.columns:
            return self
        return replace(self, columns={k: positions(own, names, k) for k, own in self.columns})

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
        return None if self.inner.spread in self.driven else self.inner.spread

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
            own["coef"] = Parameter(real, (self._count(self.linked_name, layout.columns), *shape))
        for name in self.driven:
            del others[name]
            own[f"{name}_intercept"] = Parameter(real)
            own[f"{name}_coef"] = Parameter(real, (self._count(name, layout.columns),))
        if clash := sorted(own.keys() & {*others, self.linked_name, "offset"}):
            raise InputError(f"The family already has a parameter called `{clash[0]}`: rename one.")
        return {**own, **others, "offset": Parameter(real, default=0.0)}

    def fullness(self, layout: Layout) -> int | None:
        family = self.inner.fullness(Layout(layout.event))
        if family is None:
            return None
        count = self._count(self.linked_name, layout.columns or 0) + self.intercept
        if self.parameters is not None:
            count = sum(math.prod(entry.shape) for entry in self._own[0].values())
        return count + family - 1 + sum(self._count(k, layout.columns or 0) for k in self.driven)

    def _count(self, name: str, columns: int) -> int:
        """How many of so many columns a parameter follows."""
        if (chosen := self.chosen.get(name, True)) is True:
            return columns
        if wrong := [at for at in chosen if not (isinstance(at, str) or -columns <= at < columns)]:
            argument = "columns" if name in dict(self.columns or ()) else "scale_columns"
            raise InputError(f"`{argument}` names column {wrong[0]}, but `X` has {columns}.")
        return len(chosen)

    # The distribution of one row

    def reads(self, name: str) -> tuple[int, ...] | None:
        """The columns of X that a parameter follows, or None for all."""
        if (chosen := self.chosen.get(name, True)) is True:
            return None
        return positions(chosen, None, name)

    def own_x(self, name: str, x: Arr) -> Arr:
        """Those columns."""
        return x if (chosen := self.reads(name)) is None else x[..., np.array(chosen, int)]

    def linked_values(self, eta: Arr) -> Params:
        """The linked parameter, and the logarithms that keep it accurate, from its predictor."""
        return LINKS[self.link_name].values(self.linked_name, eta, *self._range)

    def other_predictors(self, params: Params) -> Params:
        """Those of the `driven` parameters. This is array code."""
        xp, x = library(params), params[PREDICTORS]
        slopes = {
            name: xp.vecdot(self.own_x(name, x), params[f"{name}_coef"]) for name in self.driven
        }
        return {name: params[f"{name}_intercept"] + each for name, each in slopes.items()}

    def other_values(self, predictors: Params) -> Params:
        """The parameters themselves."""
        return {name: link.inverse(predictors[name]) for name, link in self.driven.items()}

    def predictor(self, params: Params) -> Array:
        """One row's, before any offset."""
        x = params[PREDICTORS]
        if self._function is None:
            return self.own_x(self.linked_name, x) @ params["coef"] + (
                params["intercept"] if self.intercept else 0
            )
        eta = jnp.asarray(self._function(nested(self.nesting, params), x))
        if eta.ndim != len(self._linked_parameter.shape):
            raise InputError(
                f"`function` returned shape {eta.shape} for one row of `X`. "
                "It must return one value for each value of that row's y: index x, as in x[0]."
            )
        return eta

    def conditional(self, params: Params) -> Params:
        eta, others = (
            self.predictor(params) + params.get("offset", 0.0),
            self.other_predictors(params),
        )
        own, wild = params | self.linked_values(eta) | self.other_values(others), False
        if self.link_name != "identity" and self._range[0] == 0:
            wild = abs(eta) > LOG_LARGEST
        for name, link in self.driven.items():
            wild |= link.overflows(others[name])
        if self.discrete or wild is False:
            return own
        return own | {_WILD: wild | (abs(params[PREDICTORS]) > 1e150).any()}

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
        return self.by_least_squares and not self.driven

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
        own = self.reads(self.linked_name)
        predictors = [Predictor("intercept", "coef", "offset", own, axis, curve)]
        for name in self.driven:
            predictors.append(
                Predictor(f"{name}_intercept", f"{name}_coef", columns=self.reads(name))
            )
        bare = replace(
            self,
            intercept=True,
            function=None,
            parameters=None,
            scale_columns=None,
            columns=dict.fromkeys(self.driven, True),
        )
        return Predicted(bare, tuple(predictors), self._guess)

    @property
    def curve_names(self) -> list[str]:
        """The parameters of `function`."""
        return list(self._own[0])

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        free = self.intercept and self.function is None and "intercept" not in fixed
        pinned = any(f"{name}_intercept" in fixed for name in self.driven)
        return free and self.location is not None, free and not pinned

    @array_code
    def translate(self, params: Params, y_shift: Arr, x_shift: Arr) -> Params:
        if not self.intercept or self.function is not None:
            return params
        coef, own = params["coef"], self.own_x(self.linked_name, x_shift)
        change = (own[..., None] * coef).sum(-2) if coef.ndim > own.ndim else (own * coef).sum(-1)
        moved = {"intercept": params["intercept"] + y_shift - change}
        for name in self.driven:
            change = (self.own_x(name, x_shift) * params[f"{name}_coef"]).sum(-1)
            moved[f"{name}_intercept"] = params[f"{name}_intercept"] - change
        return {**params, **moved}


def _regressed(family: Model) -> Model:
    """The same family, in the parameters that a regression uses."""
    if isinstance(family, Modified):
        return family.mapped(_regressed)
    return family.regressed() if isinstance(family, Linkable) else family
