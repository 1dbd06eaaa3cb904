"""A model from a user's log density."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to, constraints, transforms

from l2ejax.inputs.rows import PREDICTORS, Layout
from l2ejax.inputs.tables import as_numbers
from l2ejax.integrals.gauss_hermite import GaussHermite
from l2ejax.models import numeric
from l2ejax.models import support as supports
from l2ejax.models.atoms import WithAtoms, at_atoms
from l2ejax.models.base import Nesting, Parameter, Params
from l2ejax.models.declared.declaration import Declaration, accepts, check_layout, with_predictors
from l2ejax.models.layers import has_closed_form, is_mixed
from l2ejax.models.nesting import declared, flattened
from l2ejax.models.numeric import CONSTANT, MASS_RULE, RULE

_UNSHIFTED = "shape of X"
"""In place of the row's x, it marks parameters that describe the density of the residual."""


class Density(WithAtoms):
    """A model given by its log density, written in JAX for one row.

    Args:
        log_density: `(params, y) -> log f`, or `(params, y, x)` when the fit has `X`.
        parameters: Each name's numpyro constraint, or a pair `(constraint, shape)`, or nested
            dicts, lists and tuples of these.
        support: The constraint on y. Ends that depend on the parameters are a function
            `params -> (low, high)` or `params -> constraint`, which may also take x.
        log_integral: `(params, alpha) -> log ∫f^(1+α)`, which may also take x. Without it the
            integral is numerical, and is checked at the fit.
        quadrature: A `GaussHermite` rule to use in place of the adaptive one.
        start: Values for any of the parameters, or a function of NumPy `y` or `(y, X)` that
            returns them. None is needed.
        sample: `(params, key) -> y`, which may also take x. A scalar y defaults to inversion.
        fullness: The fewest rows that determine a fit, for trimmed criteria.
        smooth: False if log f has a kink in the parameters, as |y − loc| has.
        location: The parameter that a shift of y moves by as much. It is noticed if y is
            used only in y − location.
        spread: The parameter that is 0 when the rows fit exactly, if there is one.
        dimension: The length of a vector y. By default, that of the first vector parameter, or 2.
        normalize: True if the function lacks its normalising constant, which is then found for
            each value of the parameters. A `log_integral` is that of the function as written.
        atoms: Values of a continuous y at which the function returns a log probability, and not
            a log density.

    Examples:
        >>> from numpyro.distributions import constraints
        >>> def rayleigh(p, y):
        ...     return jnp.log(y / p["s"] ** 2) - (y / p["s"]) ** 2 / 2
        >>> model = l2.Density(rayleigh, {"s": constraints.positive}, constraints.positive)
        >>> print(l2.fit(model, [1, 3, 5, 7, 4], criterion=l2.MLE()).params["s"].round(2))
        3.16
    """

    _given: Declaration

    def __init__(
        self,
        log_density: Callable[..., Any],
        parameters: Mapping[str, Any],
        support: Any = constraints.real,
        log_integral: Callable[..., Any] | None = None,
        quadrature: GaussHermite | None = None,
        start: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
        sample: Callable[..., Any] | None = None,
        fullness: int | None = None,
        *,
        smooth: bool = True,
        location: str | None = None,
        spread: str | None = None,
        dimension: int | None = None,
        normalize: bool = False,
        atoms: Any = (),
    ):
        flat, nesting = declared(parameters)
        given = Declaration(
            log_density,
            flat,
            nesting,
            support,
            log_integral,
            quadrature,
            flattened(nesting, start) if isinstance(start, Mapping) else start,
            sample,
            fullness,
            smooth,
            location,
            spread,
            dimension,
            normalize,
            tuple(np.unique(as_numbers(atoms, "atoms")).tolist()),
        )
        vars(self).update(_given=given, resolution=0)

    # A value: equal declarations share compiled code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Density) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._given, self.resolution))

    def __repr__(self) -> str:
        name = getattr(self._given.log_density, "__name__", "<lambda>")
        return "Density()" if name == "<lambda>" else f"Density({name})"

    # What kind of model this is

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The declared parameters."""
        return dict(self._given.parameters)

    @property
    def nesting(self) -> Nesting:
        return self._given.nesting

    @property
    def discrete(self) -> bool:
        return self._given.kind.is_discrete

    @property
    def circular(self) -> bool:
        return self._given.kind.is_circular

    @property
    def multivariate(self) -> bool:
        return self._given.kind.event_dim > 0

    @property
    def dimension(self) -> int | None:
        return self._given.length

    @property
    def smooth(self) -> bool:
        return self._given.smooth

    @property
    def location(self) -> str | None:
        plane = self._given.plane(0)
        return self._given.location or (plane[0] if plane and plane[1].plain else None)

    @property
    def spread(self) -> str | None:
        return self._given.spread

    @property
    def atoms(self) -> tuple[float, ...]:
        return self._given.atoms

    @property
    def stretchable(self) -> Literal["log", "logit", "atoms"] | None:
        support = self._given.support
        if has_closed_form(self):
            return None
        if is_mixed(self):
            return "atoms"
        if getattr(support, "base_constraint", None) is constraints.unit_interval:
            return "logit"  # a copula has poles in its corners
        return "log" if support is constraints.positive else None

    @property
    def hermite(self) -> GaussHermite | None:
        return self._given.quadrature

    @property
    def left_out(self) -> list[str]:
        return [name for name in ("log_integral", "sample") if getattr(self._given, name) is None]

    @property
    def constant(self) -> Literal["declared", "numerical"]:
        return "numerical" if self._given.normalize and not has_closed_form(self) else "declared"

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        check_layout(self._given, layout)
        return self.parameters

    def fullness(self, layout: Layout) -> int | None:
        return self._given.fullness

    # The distribution of one row

    def bounds(self, params: Params) -> tuple[Any, Any]:
        if self.circular:
            return numeric.turn(self, params | {CONSTANT: 0.0})
        return supports.ends(self._given.constraint(params))

    def embedding(self, params: Params) -> transforms.Transform:
        return biject_to(self._given.constraint(params))

    def landmarks(self, params: Params) -> list[Array]:
        if _UNSHIFTED in params:
            return [jnp.zeros(())]
        if self._given.location or accepts(self._given.log_density, 3):
            return super().landmarks(params)
        entries = self._given.parameters
        likely = sorted(entries, key=lambda name: entries[name].constraint != constraints.real)
        return [params[name] for name in likely if name in params]

    def derived(self, params: Params) -> Params:
        given = self._given
        if not given.normalize:
            return {}
        if CONSTANT in params:
            return {CONSTANT: params[CONSTANT]}
        if not accepts(given.log_density, 3) and self.location:  # rows then share the constant
            params = {name: value for name, value in params.items() if name != PREDICTORS}
            params[self.location] = np.zeros(given.parameters[self.location].shape)
        as_written = {name: value for name, value in params.items() if name != RULE}
        as_written |= {CONSTANT: 0.0} | ({RULE: params[MASS_RULE]} if MASS_RULE in params else {})
        return {CONSTANT: self.log_integral(as_written, jnp.zeros(()))}

    def log_density(self, params: Params, y: Array) -> Array:
        value = self._as_written(params, jnp.asarray(y, float))
        return value - self.derived(params)[CONSTANT] if self._given.normalize else value

    def _as_written(self, params: Params, y: Array) -> Array:
        if _UNSHIFTED in params and (residual := self._given.residual(len(params[_UNSHIFTED]))):
            return residual.log_density(self._given.own(params), y)
        support, y = self._given.constraint(params), supports.wrapped(y) if self.circular else y
        inside = supports.contains(support, y) | (bool(self.atoms) and at_atoms(self, y))
        safe = jnp.where(inside, y, supports.interior(support, y))
        value = self._given.apply("log_density", params, safe)
        return jnp.where(inside, value, -jnp.inf)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        if self._given.log_integral is None:
            return super().log_integral(params, alpha)
        value = jnp.asarray(self._given.apply("log_integral", params, alpha), float)
        return value - (1 + alpha) * self.derived(params).get(CONSTANT, 0.0)

    def sample(self, params: Params, key: Array) -> Array:
        if self._given.sample is None:
            return super().sample(params, key)
        return jnp.asarray(self._given.apply("sample", params, key), float)

    def is_dear(self, layout: Layout) -> bool:
        columns = layout.columns
        shared = has_closed_form(self) or columns is None or self._given.residual(columns)
        return layout.censored or not shared

    def unshifted(self, params: Params) -> Params:
        if PREDICTORS not in params or not self._given.residual(params[PREDICTORS].shape[-1]):
            return params
        own = {name: value for name, value in params.items() if name != PREDICTORS}
        return own | {_UNSHIFTED: np.zeros(params[PREDICTORS].shape[-1])}

    # Aids to the search

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        plane = layout and self._given.plane(layout.columns or 0)
        if not plane:
            return super().movable(fixed)
        free = plane[1].parameters.isdisjoint(fixed)
        return free, free

    def translate(self, params: Params, y_shift: Any, x_shift: Any) -> Params:
        plane = self._given.plane(len(x_shift))
        if not plane or not plane[1].parameters <= params.keys():
            return super().translate(params, y_shift, x_shift)
        name, residual = plane
        unused = {name: np.ones(entry.shape) for name, entry in self.parameters.items()}
        own = self._given.own(unused | params)
        return params | {name: residual.moved(own, name, y_shift, x_shift)}

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        start = self._given.start
        values = start(*with_predictors(start, y, x=x)) if callable(start) else start or {}
        values = flattened(self.nesting, values)
        self._given.check_names("start", values)
        return values
