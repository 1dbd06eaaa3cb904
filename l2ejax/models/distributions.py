"""A model at many values of its parameters, and what can be asked of them all at once.

A regression's columns are multiplied out first, so that nothing compiled depends on their number.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from l2ejax.execution.arrays import Arr, library, taken
from l2ejax.execution.kernels import BLOCK, over_rows
from l2ejax.inputs.rows import ENDS, PREDICTORS
from l2ejax.integrals import laws
from l2ejax.integrals.univariate import Univariate
from l2ejax.models import adaptive, methods, within
from l2ejax.models.array_code import is_array_code
from l2ejax.models.atoms import Mixed, at_atoms
from l2ejax.models.base import Model, Params, Predictor
from l2ejax.models.composite import mixture_integral
from l2ejax.models.composite.components import Parts, by_parts, closed_up
from l2ejax.models.composite.truncated import RECORDED
from l2ejax.models.composite.wrapper import innermost
from l2ejax.models.layers import is_mixed, log_mass, mass_name, mixture_of, refined, unshifted
from l2ejax.models.numeric import CONSTANT, MASS_RULE, RULE, STRETCHED, on_a_line
from l2ejax.models.support import wrapped

_SOLVED_BLOCK = 512
"""Rows in a block for a constant that is an integral, which each block finds again."""
_AIDS = RULE, MASS_RULE, STRETCHED
"""Values for an integral alone. Left in, they would make other kernels compile again."""
_FROM_PARTS: dict[Any, Callable[..., Any]] = {
    "bounds": Parts.bounds,
    "mean": Parts.mean,
    "log_peak": Parts.log_peak,
    "nodes": mixture_integral.nodes,
    "log_integral": mixture_integral.log_integral,
}


class Distributions(NamedTuple):
    """One distribution for each row of each group. This is array code.

    A y has the axes of the groups, then one of rows, then any of its own. A length of 1 broadcasts.
    """

    model: Model
    common: Params
    """What a group's rows share. Each value has the axes of the groups in front."""
    own: Params
    """What varies by row, with an axis of rows after those."""
    axes: int
    """How many axes the groups have."""

    @classmethod
    def of(cls, model: Model, common: Params, own: Params, axes: int) -> "Distributions":
        """With each predictor as the intercept of a model that has no columns."""
        if PREDICTORS not in own or (linear := model.predicted) is None:
            return cls(model, common, own, axes)
        common, own = dict(common), dict(own)
        x, by_row = own.pop(PREDICTORS), (slice(None),) * axes + (None,)

        def popped(name: str) -> Arr | None:
            return common.pop(name)[by_row] if name in common else own.pop(name, None)

        for predictor in linear.predictors:
            if predictor.curve:
                arguments = curve_arguments(predictor.curve, common, own, x)
                value = over_rows(_on_curve, predictor.curve, *arguments, axes)
                for name in predictor.curve.curve_names:
                    popped(name)
            else:
                value = _product(predictor, x, popped(predictor.coef), axes)
                if (intercept := popped(predictor.intercept)) is not None:
                    value = value + intercept
            if (offset := popped(predictor.offset)) is not None:
                value = value + offset.reshape(offset.shape + (1,) * (value.ndim - offset.ndim))
            own[predictor.intercept] = value
            shape = list(value.shape[axes + 1 :])
            shape.insert(len(shape) + 1 + predictor.axis, 0)
            common[predictor.coef] = np.zeros((1,) * axes + tuple(shape))
        common[PREDICTORS] = np.zeros((1,) * axes + (0,))
        return cls(linear.model, common, own, axes)

    def apply(self, function: Callable[..., Any], y: Arr, *common: Any) -> Any:
        """`function(model, a row's params, its y, *common)`, for any function at module level."""
        solved = (
            self.model.constant == "numerical" and methods.constant(self.model) not in self.common
        )
        block = _SOLVED_BLOCK if solved and not self.own else BLOCK
        values = (self.common, common), (self.own, y)
        return over_rows(_applied, (function, self.model), *values, self.axes, block)

    def log_density(self, y: Arr) -> Arr:
        return self._normalised(y)._log_f(y)

    def _log_f(self, y: Arr) -> Arr:
        parts = self._parts(y)
        return parts.log_density(y) if parts else self.apply(_log_density, y)

    def log_density_at(self, nodes: Arr) -> Arr:
        """The same where each row has several values of y, on an axis after its own."""
        xp, axes = library(self.common, self.own, nodes), self.axes
        whole = self._normalised(nodes)
        rows = max(each.shape[axes] for each in (nodes, *whole.own.values()))
        count, event = nodes.shape[axes + 1], nodes.shape[axes + 2 :]

        def spread(array: Arr, copies: int) -> Arr:
            return xp.repeat(array, copies * rows // array.shape[axes], axes)

        y = spread(nodes, 1).reshape(*nodes.shape[:axes], rows * count, *event)
        own = {name: spread(value, count) for name, value in whole.own.items()}
        found = whole._replace(own=own)._log_f(y)
        return found.reshape(*found.shape[:axes], rows, count)

    def log_likelihood(self, y: Arr) -> Arr:
        """`log_density`, except that a censored row has the log probability of its interval."""
        if ENDS[0] not in self.own | self.common:
            return self.log_density(y)
        return self._without(*_AIDS).apply(within.log_likelihood, y)

    def tail_probability(self, y: Arr) -> Arr:
        """P(f(Y) ≤ f(y)). An interval is outside a region of high density only if all of it is."""
        if ENDS[0] not in self.own | self.common:
            return self._tail_probability(y)
        xp = library(self.common, self.own, y)
        low, high = within.interval({name: self._by_row(name) for name in ENDS})
        at_ends = [self._tail_probability(xp.where(xp.isinf(end), y, end)) for end in (low, high)]
        inside = xp.where(low < high, xp.exp(self.log_likelihood(y)), 0.0)
        return xp.fmax(xp.maximum(*at_ends), inside)

    def _tail_probability(self, y: Arr) -> Arr:
        xp, whole = library(self.common, self.own, y), self._normalised(y)
        level, own = whole.log_density(y), innermost(self.model).tail_probability
        if self._adaptive("tail_probability", y):
            found = whole._mass_below(y, level).clip(0.0, 1.0)
            if is_mixed(self.model):  # an atom is as unusual as it is improbable
                found = np.where(at_atoms(self.model, y), np.exp(level), found)
        elif parts := self._parts(y):
            found = mixture_integral.tail_probability(parts, level)
        elif xp is np and is_array_code(own) and not methods.is_users(self.model, own.__name__):
            found = own(self._closed("family_params"), y)
        else:
            found = whole.apply(_tail_probability, y)
        return xp.where(xp.isfinite(level), found, 0.0)

    def _mass_below(self, y: Arr, level: Arr) -> Arr:
        """Rows of one shape share a table, which is then quicker than any closed form."""

        def log_f(y: Arr) -> Arr:
            return np.moveaxis(self.log_density_at(np.moveaxis(y, 0, -1)), -1, 0)

        if self._varies() and methods.is_amount_or_zero(self.model):
            params = self._closed("family_params")
            rest = Distributions(innermost(self.model).rest, {}, params, self.axes)
            return (1 - params["zero_prob"]) * rest._tail_probability(y)
        if self._varies() and (law := self._law()) and law.mass_below:
            return law.mass_below(log_f, level)
        return self._standard()._each("mass_below", level)

    def cdf(self, y: Arr) -> Arr:
        return law.below(y) if (law := self._law(y)) else self.apply(_cdf, y)

    def quantile(self, probability: Arr) -> Arr:
        if law := self._law(probability):
            return law.quantile(probability)
        if not self._adaptive("quantile", probability):
            return self._without(*_AIDS).apply(_quantile, probability)
        centred, shift = self._normalised()._centred()
        return centred._each("quantile", probability) + shift

    # These have one value a row, or a row axis of length 1 where nothing varies by row.

    def mean(self) -> Arr:
        if not self._adaptive("mean"):
            return self._closed("mean")
        centred, shift = self._normalised()._centred()
        if self.model.circular:
            return wrapped(centred._each("mean_direction")[..., 0] + shift, self.bounds()[0])
        return centred._each("mean")[..., 0] + shift

    def centre(self) -> Arr:
        name, family = self.model.location, innermost(self.model)
        if name and not hasattr(family, "centre") and not (self._has_columns or mixture_of(family)):
            return self._by_row(name)
        return self.mean() if methods.is_numerical(self.model, "centre") else self._closed("centre")

    def log_peak(self) -> Arr:
        if not self._adaptive("log_peak"):
            return self._closed("log_peak")
        return self._normalised()._standard()._each("log_peak")[..., 0]

    def bounds(self) -> tuple[Arr, Arr]:
        if (ends := self._fixed_bounds()) is None:
            return self._closed("bounds")
        return self._filled(ends[0]), self._filled(ends[1])

    def nodes(self) -> tuple[Arr, Arr]:
        """Points and log weights, with an axis of nodes after that of the rows."""
        if not self._adaptive("nodes"):
            return self._asked("nodes")
        centred, shift = self._normalised()._centred()
        y, log_weight = adaptive.nodes(centred)
        y = y + shift[..., None]
        return y, np.broadcast_to(log_weight, y.shape)

    def rule(self, alpha: Arr, stretched: bool = False) -> tuple[Arr, Arr]:
        """The same for f^(1+α) of a mixture, with an α for each group. They have no derivatives."""
        if methods.has_own_nodes(self.model):
            return self.nodes()
        if not self._adaptive("log_integral", alpha):
            return self._asked(methods.rule, alpha, stretched=stretched)
        rule, heights = self._normalised()._each("rule", 1 + alpha[..., None], stretched)
        return rule.y, rule.completed(heights)

    def terms(self, alpha: Arr) -> tuple[Arr, Arr]:
        """The same with plain weights, for a model that `has_terms`."""
        return self._asked(methods.terms, alpha)

    def log_integral(self, alpha: Arr, stretched: bool = False, *, finer: bool = False) -> Arr:
        """log ∫f^(1+α), with an α for each group. In NumPy it has no derivatives."""
        at = closed_up(self)[0]
        if self._adaptive("log_integral", alpha):
            standard = at._normalised()._standard()
            return standard._each("log_integral", 1 + alpha[..., None], stretched, doublings=finer)
        at = at._replace(model=refined(self.model)) if finer else at
        return at._asked("log_integral", alpha, stretched=stretched)

    def integral_error(self, alpha: Arr, stretched: bool = False) -> tuple[Arr, Arr]:
        """The log of the rule's total mass, and the change in `log_integral` with more nodes."""
        value, finer = (self.log_integral(alpha, stretched, finer=each) for each in (False, True))
        # The rule that found a constant would only agree with itself.
        mass = self.log_integral(0 * alpha, stretched, finer=self.model.constant == "numerical")
        return mass - self.log_mass(), np.nan_to_num(abs(finer - value), nan=np.inf, posinf=np.inf)

    def with_nodes(self, alpha: Arr, stretched: bool = False) -> "Distributions":
        """With the rules for f^(1+α) and for a constant ready made, if they are numerical.

        The model's `log_integral` and `log_density` then trace only the sums over them.
        """
        given = self.with_nodes_for_constant()
        if methods.constant(self.model) == RECORDED:  # that rule serves for both integrals
            return given
        return given._with_rule(RULE, 1 + alpha[..., None], stretched)

    def with_nodes_for_constant(self) -> "Distributions":
        """The same for `log_density` alone: under normalize=True, or for a truncation's share."""
        if not methods.constant(self.model):
            return self
        return self._with_rule(MASS_RULE, self._filled(1.0), False)

    def _with_rule(self, name: str, power: Arr, stretched: bool) -> "Distributions":
        if not self._adaptive("log_integral", power):
            return self
        standard = self._as_written()._standard()
        packed = standard._each("packed_rule", power, stretched)[..., None, :]
        copies = mixture_of(self.model).components if mixture_of(self.model) else 1
        return self._given({name: packed.repeat(copies, -2)}, by_row=standard._varies())

    def log_mass(self) -> Arr:
        """log ∫f, which is 0 unless the model describes only a share of the rows."""
        name = mass_name(self.model)
        return library(self.common, self.own).log(self._by_row(name)) if name else 0.0

    # A regression

    @property
    def predictor(self) -> Arr:
        """Each row's first linear predictor."""
        return self.own["intercept"]

    def fitting(self, y: Arr) -> "Distributions":
        """With about the first linear predictor that would fit each row best."""
        linear: Any = self.model.predicted
        best = linear.guess(y, {name: self._by_row(name) for name in self.common} | self.own)
        return self._replace(own=self.own | {"intercept": best + 0 * self.predictor})

    def towards(self, y: Arr, share: Arr) -> "Distributions":
        """With that predictor moved by a share of the way."""
        xp, way = library(self.own, y), self.fitting(y).predictor - self.predictor
        moved = self.predictor + share * xp.where(xp.isfinite(way), way, 0)
        return self._replace(own=self.own | {"intercept": moved})

    # Which values there are

    @property
    def _has_columns(self) -> bool:
        x = self.common.get(PREDICTORS)
        return PREDICTORS in self.own or (x is not None and x.size > 0)

    def _filled(self, value: float) -> np.ndarray:
        """One value for every row of every group."""
        return np.full((1,) * (self.axes + 1), value)

    def _by_row(self, name: str) -> Arr:
        if name in self.own:
            return self.own[name]
        return self.common[name][(slice(None),) * self.axes + (None,)]

    def _without(self, *names: str) -> "Distributions":
        def kept(values: Params) -> Params:
            return {name: value for name, value in values.items() if name not in names}

        return self._replace(common=kept(self.common), own=kept(self.own))

    def _given(self, values: Params, by_row: bool = False) -> "Distributions":
        """With more values. They have an axis of rows, whose length is 1 unless `by_row`."""
        if by_row:
            return self._replace(own=self.own | values)
        return self._replace(common=self.common | taken(values, (slice(None),) * self.axes + (0,)))

    def _varies(self) -> bool:
        """Whether rows may have distributions of different shapes."""
        return bool(self.own.keys() - {*ENDS, *methods.locations(self.model)})

    def _centred(self) -> tuple["Distributions", Arr]:
        """Without any location that varies by row, and that location."""
        name = self.model.location
        # Only a symmetric angle is sure to take the ends of its turn along.
        follows = not self.model.circular or getattr(innermost(self.model), "symmetric", False)
        if name in methods.locations(self.model) and name in self.own and follows:
            return self._given({name: self._filled(0.0)}, by_row=True), self.own[name]
        return self, self._filled(0.0)

    def _standard(self) -> "Distributions":
        """The same shapes at a location of 0, and without an x that only shifts them."""
        standard = self
        for name in methods.locations(self.model) & (self.common | self.own).keys():
            standard = standard._given({name: self._filled(0.0)}, by_row=name in self.own)
        left = unshifted(innermost(self.model), self.own)
        added = {name: left[name] for name in left.keys() - self.own.keys()}
        standard = standard._given(taken(added, (None,) * (self.axes + 1)))
        return standard._without(*self.own.keys() - left.keys())

    # A density whose constant is an integral

    def _as_written(self) -> "Distributions":
        """With a constant of 1."""
        bare, name = self._without(*_AIDS), methods.constant(self.model)
        return bare._given({name: self._filled(0.0)}, bare._standard()._varies()) if name else bare

    def _normalised(self, *arguments: Arr) -> "Distributions":
        """With the constant among the values, so that the kernel need not find it."""
        if self.model.constant == "numerical" and (parts := self._parts(*arguments)):
            bare, found = self._without(*_AIDS), parts.family._normalised().common
            each = {CONSTANT: found[CONSTANT]} if CONSTANT in found else {}  # of each component
            return bare._replace(common=bare.common | each)
        name = methods.constant(self.model)
        wanted = name and name not in self.common | self.own
        if not (wanted and self._adaptive("log_integral", *arguments)):
            return self._without(*_AIDS)
        written = self._as_written()
        total = written._standard()._each("log_integral", self._filled(1.0))
        return written._given({name: total - self.log_mass()}, by_row=name in written.own)

    # Closed forms, through kernels

    def _asked(self, method: str | Callable, *common: Arr, stretched: bool = False) -> Any:
        if method in _FROM_PARTS and (parts := self._parts(*common)):
            return _FROM_PARTS[method](parts, *common)
        bare = self._without(*_AIDS, CONSTANT, RECORDED)
        bare = bare._given({STRETCHED: self._filled(1.0)}) if stretched else bare
        values = (bare.common, common), (bare.own, self._filled(0.0))
        block = BLOCK // 8 if bare.own else 1
        return over_rows(_method, (method, self.model), *values, self.axes, block)

    def _closed(self, method: str) -> Any:
        """The methods that are quick to compile have one kernel between them."""
        together = library(self.common, self.own) is np and method in methods.quick(self.model)
        together = together and not by_parts(self.model)
        return self._asked(methods.described)[method] if together else self._asked(method)

    def _law(self, *arguments: Arr) -> laws.Law | None:
        """In NumPy, the distribution function if SciPy has it."""
        if (parts := self._parts(*arguments)) and not self.model.discrete:
            each = parts.family._law()
            return laws.of_mixture(each, np.exp(parts.log_weights)) if each else None
        if library(self.common, self.own, arguments) is np and methods.has_law(self.model):
            return innermost(self.model).law(self._closed("family_params"))
        return None

    def _parts(self, *arguments: Arr) -> Parts | None:
        """In NumPy, a mixture's components, so that nothing compiled depends on their number."""
        if by_parts(self.model) and library(self.common, self.own, arguments) is np:
            return Parts.of(self._without(*_AIDS))
        return None

    def _fixed_bounds(self) -> tuple[float, float] | None:
        bare = self._without(*_AIDS, CONSTANT, RECORDED)
        shapes = [(name, value.shape[self.axes :]) for name, value in bare.common.items()]
        shapes += [(name, value.shape[self.axes + 1 :]) for name, value in bare.own.items()]
        return methods.fixed_bounds(self.model, tuple(sorted(shapes)))

    # Numerical defaults, in NumPy

    def _adaptive(self, method: str, *arguments: Arr) -> bool:
        """Whether the adaptive rules answer, from the kernel of the log density alone."""
        in_numpy = library(self.common, self.own, arguments) is np
        return in_numpy and methods.is_adaptive(self.model, method, self._has_columns)

    def univariate(self, stretched: bool) -> Univariate | Mixed:
        """One axis of groups, each of one row. The nodes take the place of that row."""
        if parts := self._parts():
            described = {"bounds": self.bounds(), "marks": parts.marks()}
        else:
            described = self._asked(methods.described)
        line = on_a_line(
            self.model,
            self._log_f,
            self._fixed_bounds() or described["bounds"],
            described["marks"][:, 0],
            by_row=self._varies(),
            stretched=stretched,
        )
        return Mixed.of(self.model, line) if is_mixed(self.model) else line

    def with_recorded(self) -> "Distributions":
        """With each row's share under a truncation, which every node would otherwise find again."""
        wanted = self._varies() and RECORDED not in self.common | self.own
        if not (wanted and methods.is_truncated(self.model)):
            return self
        return self._given({RECORDED: self._asked(methods.recorded)}, by_row=True)

    def _each(self, method: str, *arguments: Any, **options: Any) -> Any:
        return adaptive.answers(self, method, *arguments, **options)


def _product(predictor: Predictor, x: Arr, coef: Arr, axes: int) -> Arr:
    """x @ coef. Both have a row axis, which for `coef` usually has length 1."""
    xp = library(x, coef)
    x = x if predictor.columns is None else x[..., np.array(predictor.columns, int)]
    coef = xp.moveaxis(coef, predictor.axis, axes + 1)
    outputs = coef.shape[axes + 2 :]
    coef = coef.reshape(*coef.shape[: axes + 2], int(np.prod(outputs)))
    if coef.shape[axes] > 1:
        value = (x[..., None] * coef).sum(-2)
    elif axes and x.shape[axes - 1] == 1:  # groups that share x share one product
        *members, groups, _, columns, width = coef.shape
        value = coef.mT.reshape(*members, groups * width, columns) @ x[..., 0, :, :].mT
        value = value.reshape(*value.shape[:-2], groups, width, value.shape[-1]).mT
    else:
        value = x @ coef[..., 0, :, :]
    return value.reshape(*value.shape[:-1], *outputs)


def curve_arguments(curve: Any, common: Params, own: Params, x: Arr) -> tuple[Params, Params]:
    """Those of the common values, and of each row's own, that a nonlinear mean depends on."""
    common, own = (
        {name: values[name] for name in curve.curve_names if name in values}
        for values in (common, own)
    )
    return common, own | {PREDICTORS: x}


def _on_curve(curve: Any, common: Params, own: Params) -> Arr:
    return curve.predictor(common | own)


def _applied(static: tuple[Callable, Model], common: Any, row: Any) -> Any:
    function, model = static
    return function(model, common[0] | row[0], row[1], *common[1])


def _method(static: tuple[str | Callable, Model], common: Any, row: Any) -> Any:
    method, model = static
    bound = methods.asked(model, method) if isinstance(method, str) else partial(method, model)
    return bound(common[0] | row[0], *common[1])


def _tail_probability(model: Model, params: Params, y: Arr) -> Arr:
    return model.tail_probability(params, y)


def _log_density(model: Model, params: Params, y: Arr) -> Arr:
    return model.log_density(params, y)


def _cdf(model: Model, params: Params, y: Arr) -> Arr:
    log_share = within.log_within(model, params, -jnp.inf, y)[0] - log_mass(model, params)
    return jnp.exp(jnp.minimum(log_share, 0))


def _quantile(model: Model, params: Params, probability: Arr) -> Arr:
    return model.quantile(params, probability)
