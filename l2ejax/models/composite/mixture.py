"""Finite mixtures of any model."""

from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from numbers import Integral
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library, taken
from l2ejax.inputs.rows import Layout
from l2ejax.models import numeric
from l2ejax.models.array_code import array_code, translated
from l2ejax.models.atoms import WithAtoms
from l2ejax.models.base import Family, Model, Parameter, Params, Predicted
from l2ejax.models.composite import mixture_integral as routes
from l2ejax.models.composite import mixture_start
from l2ejax.models.composite.components import Parts, as_groups, each, landmark, one, split
from l2ejax.models.composite.modified import Modified, plain
from l2ejax.models.composite.wrapper import (
    Composite,
    Wrapper,
    check_wrapped,
    innermost,
    innermost_params,
)
from l2ejax.models.distributions import Distributions
from l2ejax.models.families.elliptical import Elliptical
from l2ejax.models.families.location_scale import LocationScale
from l2ejax.models.families.multivariate_normal import MultivariateNormal
from l2ejax.models.families.normal import Normal
from l2ejax.models.layers import Components, has_own_search, is_dear, is_mixed, layers, mass_name
from l2ejax.models.quick_fits import has_quick_fit
from l2ejax.models.within import log_sum

_MOST_UNROLLED = 4
"""A few light components, written out one by one, halve the cost of a row."""


@dataclass(frozen=True, repr=False)
class Mixture(Components, Composite, WithAtoms):
    """Σₖ `weights`[k]·fₖ, where each of the `components` densities fₖ is a member of `family`.

    The family's parameters gain a leading axis, and are reported in order of location. Those that
    are never estimated, such as `trials` and `offset`, are shared.

    Examples:
        >>> minutes = l2.datasets.load("faithful")["eruptions"]
        >>> l2.fit(l2.Mixture(l2.Normal(), 2), minutes).params["loc"].round()
        array([2., 4.])
    """

    family: Model
    components: int

    def __post_init__(self) -> None:
        check_wrapped(self.family, "family")
        if not isinstance(self.components, Integral):
            raise TypeError(f"`components` must be a whole number, not {self.components!r}.")
        if self.components < 2:
            raise InputError(f"`components` must be at least 2. For one, fit {self.family!r}.")
        if has_own_search(self.family) or mass_name(self.family):
            raise InputError(f"{self.family!r} cannot be a component of a mixture.")

    def __repr__(self) -> str:
        return f"Mixture({self.family!r}, {self.components})"

    @property
    def stretchable(self) -> Literal["log", "logit", "atoms"] | None:
        return "atoms" if is_mixed(self) else self.family.stretchable

    @property
    def location(self) -> str | None:
        return self.family.location

    @cached_property
    def shared(self) -> set[str]:
        """The parameters of which the components have one between them."""
        modified = [each for each in layers(self.family) if isinstance(each, Modified)]
        return {name for each in modified for name in each.added}

    def conditional(self, params: Params) -> Params:
        return one(params, 0)

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        own = self.family.declare(layout)
        if "weights" in own:
            raise InputError("Mixture adds `weights`, but the family has a parameter of that name.")
        declared = {"weights": Parameter(constraints.simplex, (self.components,))}
        for name, entry in own.items():
            shared = name in self.shared or (entry.default is not None and not entry.shape)
            declared[name] = (
                entry if shared else entry._replace(shape=(self.components, *entry.shape))
            )
        return declared

    def fullness(self, layout: Layout) -> int | None:
        own = self.family.fullness(layout)
        return own and self.components * own

    def _parts(self, params: Params) -> Parts:
        return Parts.of(Distributions(self, jax.tree.map(jnp.asarray, params), {}, 0))

    def shares(self, params: Params, y: Array) -> Array:
        """The probability that the row belongs to each component."""
        return mixture_start.shares_of(routes.log_terms(self.family.log_density, params, y), 0)

    # The distribution of one row

    def log_density(self, params: Params, y: Array) -> Array:
        if not isinstance(innermost(self.family), Normal) or self.components > _MOST_UNROLLED:
            return self._stacked_log_density(params, y)
        parts = [one(params, k) for k in range(self.components)]
        terms = [jnp.log(own["weights"]) + self.family.log_density(own, y) for own in parts]
        top = jax.lax.stop_gradient(reduce(jax.lax.max, terms, jnp.asarray(-1e308)))
        return top + jnp.log(sum(jnp.exp(term - top) for term in terms))

    def _stacked_log_density(self, params: Params, y: Array) -> Array:
        return log_sum(routes.log_terms(self.family.log_density, params, y))

    def bounds(self, params: Params) -> tuple[Any, Any]:
        if self.circular:
            return numeric.turn(self, params)
        low, high = self.family.bounds(one(params, 0))
        if isinstance(low, Array):
            low = each(lambda own: self.family.bounds(own)[0], params).min()
        if isinstance(high, Array):
            high = each(lambda own: self.family.bounds(own)[1], params).max()
        return low, high

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        shares = each(lambda own: self.family.log_within(own, low, high, alpha)[0], params)
        return None if shares is None else log_sum(jnp.log(params["weights"]) + shares), None

    def derived(self, params: Params) -> Params:
        return each(self.family.derived, params)

    def landmarks(self, params: Params) -> list[Array]:
        return [each(partial(landmark, self.family), params)]

    def mean(self, params: Params) -> Array:
        if self.circular:
            return super().mean(params)
        return params["weights"] @ each(self.family.mean, params)

    def sample(self, params: Params, key: Array) -> Array:
        first, second = jax.random.split(key)
        index = jax.random.categorical(first, jnp.log(params["weights"]))
        return self.family.sample(one(params, index), second)

    # Its integral: by the family's own routes, or else by adaptive panels around the landmarks

    def _leaf_params(self, params: Params) -> Params:
        """Those of the family inside a regression, for each component."""
        names = split(params)[1].keys()

        def own(params: Params) -> Params:
            found = innermost_params(self.family, params)
            return {name: value for name, value in found.items() if name not in names}

        return each(own, params) if isinstance(self.family, Wrapper) else params

    @property
    def own_nodes(self) -> bool:
        leaf = innermost(self.family)
        if isinstance(leaf, LocationScale):
            return bool(leaf.breaks)
        return isinstance(leaf, Elliptical)

    def nodes(self, params: Params) -> tuple[Array, Array]:
        if not self.own_nodes:
            return super().nodes(params)
        return taken(routes.nodes(self._parts(params)), 0)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        if not self.own_nodes:
            return super().log_integral(params, alpha)
        leaf, own = innermost(self.family), self._leaf_params(params)
        if isinstance(leaf, Elliptical):
            count = routes.tilted_count(
                own[str(innermost(self.family).location)].shape[1], self.resolution
            )
            value = routes.log_tilted_integral(leaf, own, alpha, count)
        else:
            y, log_weight = self.nodes(params)
            log_f = jax.vmap(self._stacked_log_density, (None, 0))(params, y)
            value = logsumexp((1 + alpha) * log_f + log_weight)
        if isinstance(leaf, Normal | MultivariateNormal):
            return jnp.where(alpha == 1, routes.log_square_integral(leaf, own), value)
        return value

    def is_dear(self, layout: Layout) -> bool:
        return layout.censored or is_dear(self.family, layout)

    def log_peak(self, params: Params) -> Array:
        return self._parts(params).log_peak()[0] if self.own_nodes else super().log_peak(params)

    def tail_probability(self, params: Params, y: Array) -> Array:
        if not isinstance(innermost(self.family), Elliptical):
            return super().tail_probability(params, y)
        return routes.tail_probability(self._parts(params), self.log_density(params, y))

    # Aids to the search

    @array_code
    def start(
        self, y: Arr, weight: Arr, known: Params, last: Params | None = None
    ) -> Params | None:
        if not has_quick_fit(self.family):
            return None
        if last is None:
            return mixture_start.clustered(self, y, weight, known)
        return mixture_start.EM(self, y, weight, known).step(last)

    @cached_property
    def predicted(self) -> Predicted | None:
        found = self.family.predicted
        if found is None or found.predictors[0].curve:  # its parameters have no axis of components
            return None
        return found._replace(model=replace(self, family=found.model))

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        order = np.argsort(y.reshape(len(y), -1)[:, 0])
        found = []
        for rows in np.array_split(order, self.components):
            centre = {self.location: np.median(y[rows], axis=0)} if self.location else {}
            found.append(centre | self.family.suggest(y[rows], None if x is None else x[rows]))
        stacked = {name: np.stack([own[name] for own in found]) for name in found[0]}
        stacked |= {name: stacked[name].mean() for name in self.shared & stacked.keys()}
        return {**stacked, "weights": np.full(self.components, 1 / self.components)}

    @array_code
    def translate(self, params: Params, y_shift: Arr, x_shift: Arr) -> Params:
        xp, axes = library(y_shift, x_shift), x_shift.ndim - 1
        shifts = (xp.expand_dims(shift, axes) for shift in (y_shift, x_shift))
        moved = translated(self.family, as_groups(params, axes), *shifts)
        return params | {name: moved[name] for name in split(params, axes)[0]}

    def canonical(self, params: Params, axes: int) -> Params:
        """With the components in order of location. Array code, with so many leading axes."""
        xp, names = library(params), list(split(params, axes)[0])
        own = as_groups(params, axes)
        family = plain(self.family)
        if family.location:
            key = own[family.location]
        elif isinstance(family, Family):
            key = _means(family, own, axes + 1)
        else:
            key = next(own[name] for name in names if name != "weights")
        first = key.real[(..., *[0] * (key.ndim - axes - 1))]
        order = xp.argsort(first, axes, stable=True)

        def ordered(value: Arr) -> Arr:
            index = order.reshape(order.shape + (1,) * (value.ndim - order.ndim))
            return xp.take_along_axis(value, index, axes)

        return params | {name: ordered(own[name]) for name in names}


def _means(family: Family, params: Params, axes: int) -> Arr:
    """The mean in each group, where a value that is not given has its default."""
    common = {
        name: params[name].real if name in params else np.full((1,) * axes + shape, default, float)
        for name, (_, shape, default) in family.declare(Layout()).items()
    }
    return Distributions(family, common, {}, axes).mean().squeeze(axes)
