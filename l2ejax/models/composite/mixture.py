"""Finite mixtures of any model."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from numbers import Integral
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints, transforms

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library, taken
from l2ejax.inputs.rows import Layout
from l2ejax.models import numeric
from l2ejax.models.array_code import array_code, relabelled, translated
from l2ejax.models.atoms import WithAtoms
from l2ejax.models.base import Family, Model, Nesting, Parameter, Params, Predicted
from l2ejax.models.composite import mixture_integral as routes
from l2ejax.models.composite import mixture_start
from l2ejax.models.composite.components import Parts, as_groups, each, landmark, leaf_of, one, split
from l2ejax.models.composite.wrapper import Wrapper, check_wrapped
from l2ejax.models.distributions import Distributions
from l2ejax.models.quick_fits import has_quick_fit
from l2ejax.models.within import log_sum

_MOST_UNROLLED = 4
"""A few light components, written out one by one, halve the cost of a row."""


@dataclass(frozen=True, repr=False)
class Mixture(WithAtoms):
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
    core_share = 0.9

    def __post_init__(self) -> None:
        check_wrapped(self.family, "family")
        if not isinstance(self.components, Integral):
            raise TypeError(f"`components` must be a whole number, not {self.components!r}.")
        if self.components < 2:
            raise InputError(f"`components` must be at least 2. For one, fit {self.family!r}.")
        if self.family.own_search or self.family.mass_name:
            raise InputError(f"{self.family!r} cannot be a component of a mixture.")

    def __repr__(self) -> str:
        return f"Mixture({self.family!r}, {self.components})"

    @property
    def discrete(self) -> bool:
        return self.family.discrete

    @property
    def circular(self) -> bool:
        return self.family.circular

    @property
    def constant(self) -> Literal["exact", "declared", "numerical"]:
        return self.family.constant

    @property
    def multivariate(self) -> bool | None:
        return self.family.multivariate

    @property
    def atoms(self) -> tuple[float, ...]:
        return self.family.atoms

    @property
    def stretchable(self) -> Literal["atoms"] | None:
        return "atoms" if self.mixed else None

    @property
    def dimension(self) -> int | None:
        return self.family.dimension

    @property
    def samples(self) -> bool:
        return self.family.samples

    @property
    def nesting(self) -> Nesting:
        return self.family.nesting

    @property
    def smooth(self) -> bool:
        return self.family.smooth

    @property
    def location(self) -> str | None:
        return self.family.location

    @property
    def coefficients(self) -> tuple[str | None, str | None]:
        return self.family.coefficients

    @property
    def mixture(self) -> Self:
        return self

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        own = self.family.declare(layout)
        if "weights" in own:
            raise InputError("Mixture adds `weights`, but the family has a parameter of that name.")
        declared = {"weights": Parameter(constraints.simplex, (self.components,))}
        for name, entry in own.items():
            shared = name in self.family.shared or (entry.default is not None and not entry.shape)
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
        if not isinstance(self._leaf, routes.Panelled) or self.components > _MOST_UNROLLED:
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

    def recordable(self, known: Params, low: Any, high: Any) -> Any:
        return self.family.recordable(known, low, high)

    def derived(self, params: Params) -> Params:
        return each(self.family.derived, params)

    def embedding(self, params: Params) -> transforms.Transform:
        return self.family.embedding(one(params, 0))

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

    @property
    def _leaf(self) -> Any:
        """The family, or the one inside a regression."""
        return leaf_of(self.family)[0]

    def _leaf_params(self, params: Params) -> Params:
        if not isinstance(self.family, Wrapper):
            return params
        family, names = self.family, split(params)[1].keys()
        return each(
            lambda own: {k: v for k, v in family.conditional(own).items() if k not in names}, params
        )

    @property
    def closed_form(self) -> bool:
        return False

    @property
    def own_nodes(self) -> bool:
        return isinstance(self._leaf, routes.Panelled | routes.Tiltable)

    @property
    def integral_tolerance(self) -> float:
        return 1e-3 if isinstance(self._leaf, routes.Tiltable) else super().integral_tolerance

    def nodes(self, params: Params) -> tuple[Array, Array]:
        if not self.own_nodes:
            return super().nodes(params)
        return taken(routes.nodes(self._parts(params)), 0)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        if not self.own_nodes:
            return super().log_integral(params, alpha)
        leaf, own = self._leaf, self._leaf_params(params)
        if isinstance(leaf, routes.Tiltable):
            count = routes.tilted_count(own[str(self._leaf.location)].shape[1], self.resolution)
            value = routes.log_tilted_integral(leaf, own, alpha, count)
        else:
            y, log_weight = self.nodes(params)
            log_f = jax.vmap(self._stacked_log_density, (None, 0))(params, y)
            value = logsumexp((1 + alpha) * log_f + log_weight)
        if isinstance(leaf, routes.Overlapping):
            return jnp.where(alpha == 1, routes.log_square_integral(leaf, own), value)
        return value

    def integrates_each_row(self, layout: Layout) -> bool:
        return layout.censored or self.family.integrates_each_row(layout)

    def integral_error(self, params: Params, alpha: Array) -> tuple[Array, Array]:
        if not self.own_nodes:
            return super().integral_error(params, alpha)
        both = jnp.stack([jnp.zeros_like(alpha), alpha])
        log_mass, value = jax.vmap(self.log_integral, (None, 0))(params, both)
        return log_mass, jnp.abs(self.refined().log_integral(params, alpha) - value)

    def log_peak(self, params: Params) -> Array:
        return self._parts(params).log_peak()[0] if self.own_nodes else super().log_peak(params)

    def tail_probability(self, params: Params, y: Array) -> Array:
        if not isinstance(self._leaf, routes.Tiltable):
            return super().tail_probability(params, y)
        return routes.tail_probability(self._parts(params), self.log_density(params, y))

    # Aids to the search

    @property
    def has_start(self) -> bool:
        return has_quick_fit(self.family)

    @array_code
    def start(
        self, y: Arr, weight: Arr, known: Params, last: Params | None = None
    ) -> Params | None:
        if not self.has_start:
            return None
        if last is None:
            return mixture_start.clustered(self.family, self.components, y, weight, known)
        return mixture_start.EM(self.family, y, weight, known).step(last)

    @cached_property
    def linear(self) -> Predicted | None:
        inner = self.family.linear
        return inner and inner._replace(model=replace(self, family=inner.model))

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        order = np.argsort(y.reshape(len(y), -1)[:, 0])
        found = []
        for rows in np.array_split(order, self.components):
            centre = {self.location: np.median(y[rows], axis=0)} if self.location else {}
            found.append(centre | self.family.suggest(y[rows], None if x is None else x[rows]))
        stacked = {name: np.stack([own[name] for own in found]) for name in found[0]}
        stacked |= {name: stacked[name].mean() for name in self.family.shared & stacked.keys()}
        return {**stacked, "weights": np.full(self.components, 1 / self.components)}

    def subset_size(self, layout: Layout) -> int | None:
        own = self.family.fullness(layout)
        return own and self.components * (own + max(own, 4))

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        return self.family.movable(fixed, layout)

    @array_code
    def translate(self, params: Params, y_shift: Arr, x_shift: Arr) -> Params:
        xp, axes = library(y_shift, x_shift), x_shift.ndim - 1
        shifts = (xp.expand_dims(shift, axes) for shift in (y_shift, x_shift))
        moved = translated(self.family, as_groups(params, axes), *shifts)
        return params | {name: moved[name] for name in split(params, axes)[0]}

    @array_code
    def canonical(self, params: Params, axes: int = 0) -> Params:
        xp, names = library(params), list(split(params, axes)[0])
        own = relabelled(self.family, as_groups(params, axes), axes + 1)
        family = self.family.plain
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
