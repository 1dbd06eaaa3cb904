"""What a density power divergence does when the model is true: influence, variance, efficiency."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import program
from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.efficiency import Moments, moments
from l2ejax.criteria.objective import Objective
from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.inference import intervals
from l2ejax.inputs.checks import new_predictors, new_response
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import PREDICTORS, Layout, Rows, bucket
from l2ejax.inputs.tables import as_numbers
from l2ejax.models.base import Model, Params
from l2ejax.models.composite.wrapper import check_wrapped
from l2ejax.models.layers import has_own_search, is_normalisable, log_mass, log_stretch
from l2ejax.models.nesting import flattened, nested
from l2ejax.models.space import Space
from l2ejax.models.values import checked_values, completed_values

_ROWS_AT_ONCE = 32


def asymptotic_covariance(
    model: Model, params: Params, alpha: Any, X: Any = None, *, fixed: Params | None = None
) -> np.ndarray:
    """n times the covariance of the estimates, J⁻¹KJ⁻¹: Scott's Proposition 4.1, for any α.

    Args:
        model: The true model.
        params: Its true parameters.
        alpha: The power, or a criterion with one, such as a default fit's. A list of powers gives
            the result a leading axis.
        X: For a regression, predictors that stand for the design.
        fixed: The parameters that are known, and not estimated.

    Returns:
        A matrix in the order of `Fit.names`. It is infinite where ∫f^(1+2α) diverges.

    Examples:
        >>> np.diag(l2.asymptotic_covariance(l2.Normal(), {"loc": 0.0, "scale": 1.0}, 1)).round(2)
        array([1.54, 0.92])
    """
    truth = _Truth.checked(model, params, X, fixed)
    shown = list(intervals.labelled(truth.space, Labels()))
    return _over_powers(truth.covariance, alpha)[..., shown, :][..., shown]


def efficiency(
    model: Model, params: Params, alpha: Any, X: Any = None, *, fixed: Params | None = None
) -> dict[str, Any]:
    """For each parameter, the asymptotic variance of maximum likelihood over that at `alpha`.

    The arguments are those of `asymptotic_covariance`.

    Examples:
        >>> l2.efficiency(l2.Normal(), {"loc": 0.0, "scale": 1.0}, [0, 0.5, 1])["loc"].round(2)
        array([1.  , 0.84, 0.65])
    """
    truth = _Truth.checked(model, params, X, fixed)
    variances = _over_powers(lambda power: np.diag(truth.covariance(power)), alpha)
    return truth.named(np.diag(truth.covariance(DPD(0.0))) / variances)


def influence(
    model: Model, params: Params, alpha: Any, y: Any, X: Any = None, *, fixed: Params | None = None
) -> dict[str, Any]:
    """The influence function J⁻¹(s f^α − ξ) of each parameter (Scott's Example 3.2, for any α).

    It is n times the change in the estimate that one more row at y would make. The result has an
    axis for y. In a regression `X` has a row for each y, and also stands for the design. The other
    arguments are those of `asymptotic_covariance`.

    Examples:
        >>> l2.influence(l2.Normal(), {"loc": 0.0, "scale": 1.0}, 1, [1, 2, 3])["loc"].round(2)
        array([1.72, 0.77, 0.09])
    """
    truth = _Truth.checked(model, params, X, fixed)
    y = new_response(y, truth.space.layout, Labels())
    if truth.known and len(y) != truth.length:
        raise InputError(f"`y` has {len(y)} rows, but `X` or `fixed` has {truth.length}.")
    return truth.named(_over_powers(lambda power: truth.influence(power, y), alpha))


def _over_powers(function: Any, alpha: Any) -> np.ndarray:
    if isinstance(alpha, DPD) and alpha.alpha is not None:
        return function(alpha)
    powers = as_numbers(alpha, "alpha")
    results = [function(DPD(power)) for power in powers.ravel()]
    return np.reshape(results, powers.shape + np.shape(results)[1:])


class _Truth(NamedTuple):
    """A model at known parameters, with the rows of its design."""

    space: Space
    free: Params
    fixed: Params
    known: Params

    @classmethod
    def checked(cls, model: Model, params: Any, X: Any, fixed: Any) -> "_Truth":
        check_wrapped(model, "model")
        if has_own_search(model):
            raise InputError(f"{model!r} has a moving support, so its estimates are not normal.")
        if not isinstance(params, Mapping):
            raise TypeError("`params` must be a dict from parameter names to their true values.")
        held = flattened(model.nesting, fixed or {})
        values = flattened(model.nesting, params) | held
        event, columns = (), None if X is None else np.shape(as_numbers(X, "X"))[1:] or (1,)
        if model.multivariate or model.dimension:
            event = np.shape(values.get(str(model.location), np.zeros(model.dimension or 1)))[-1:]
        layout = Layout(event, columns and columns[0])
        declared = model.declare(layout)
        held = checked_values(model, layout, held, "fixed", per_row=True)
        free = checked_values(model, layout, params, "params")
        values = completed_values(model, layout, free | held, "params")
        space = Space(model, layout, frozenset(held))
        known = {} if X is None else {PREDICTORS: new_predictors(X, layout, Labels())}
        for name in declared.keys() - space.slots.keys():
            if np.ndim(values[name]) > len(declared[name].shape):
                known[name] = values.pop(name)
        return cls(space, {name: values.pop(name) for name in space.slots}, values, known)

    @property
    def length(self) -> int:
        return max(map(len, self.known.values()), default=1)

    def named(self, flat: np.ndarray) -> dict[str, Any]:
        return nested(self.space.model.nesting, self.space.unflatten(flat))

    def covariance(self, criterion: DPD) -> np.ndarray:
        bread, (_, k, *_), _ = self._parts(criterion)
        return bread @ k @ bread.T if np.isfinite(k).all() else np.full((len(bread),) * 2, np.inf)

    def influence(self, criterion: DPD, y: np.ndarray) -> np.ndarray:
        bread, each, level = self._parts(criterion)
        rows = Rows(y, self.known, np.ones(len(y))).padded(bucket(len(y)))
        at = self._objective(criterion), self.free, self.fixed, rows, criterion.alpha
        with working():
            return np.asarray(_pulls(*at, level, each))[: len(y)] @ bread.T

    def _objective(self, criterion: DPD) -> Objective:
        return Adaptive().objective(self.space) if criterion.adapts else Objective(self.space)

    def _parts(self, criterion: DPD) -> tuple[np.ndarray, Moments, np.ndarray]:
        """J⁻¹ carried to the natural parameters, the moments, and the level of log f."""
        alpha, normalised = criterion.alpha, criterion.adapts and is_normalisable(self.space.model)
        rows = Rows(np.zeros(self.length), self.known, np.full(self.length, 1 / self.length))
        rows = rows.padded(bucket(self.length)) if self.known else rows
        with working():
            at = self._objective(criterion), self.free, self.fixed, rows, alpha
            found, level, jacobian = jax.tree.map(np.asarray, _design_moments(*at, normalised))
        with np.errstate(all="ignore"):
            scale = np.outer(*[np.diag(found.j) ** -0.5] * 2)
            scaled = np.nan_to_num(found.j * scale, posinf=0, neginf=0)
        if np.linalg.eigvalsh(scaled)[0] < 1e-12:
            raise InputError(
                f"At alpha={alpha:g} these parameters are not determined: ∫f^(1+alpha) diverges, "
                "or the model or the columns of `X` do not tell them apart."
            )
        return jacobian @ (np.linalg.inv(scaled) * scale), found, level


@program(static_argnums=0)
def _design_moments(
    objective: Objective, free: Params, fixed: Params, rows: Rows, alpha: Array, normalised: Array
) -> Any:
    """J and K over the design, and the other moments for each of its rows."""
    space = objective.space
    model, theta = space.model, space.unconstrain(free)
    level = model.log_peak(fixed | free | rows.take(0).known)

    def one(row: Rows) -> Moments:
        j, k, xi, *rest = moments(objective, theta, fixed | row.known, alpha, level, normalised)
        params = objective.on_scale(fixed | free | row.known)
        once, twice = jax.vmap(model.log_integral, (None, 0))(params, jnp.array([1, 2]) * alpha)
        # The rows that a partial model leaves out are taken to be far away.
        mass = jnp.exp(log_mass(model, params))
        k = mass * (k + (1 - mass) * jnp.outer(xi, xi))
        j, k = mass * j * (once < jnp.inf), jnp.where(twice < jnp.inf, k, jnp.inf)
        return Moments(j, k, mass * xi, *rest)

    each = jax.lax.map(one, rows, batch_size=min(_ROWS_AT_ONCE, len(rows.weight)))
    jacobian = jax.jacfwd(lambda t: jnp.hstack([v.ravel() for v in space.constrain(t).values()]))
    j, k = (jnp.tensordot(rows.weight, matrices, 1) for matrices in each[:2])
    return each._replace(j=j, k=k), level, jacobian(theta)


@program(static_argnums=0)
def _pulls(
    objective: Objective,
    free: Params,
    fixed: Params,
    rows: Rows,
    alpha: Array,
    level: Array,
    each: Moments,
) -> Any:
    """Each row's s·f^α − ξ. The first term is 0 where α > 0 and the density vanishes."""
    theta = objective.space.unconstrain(free)
    log_f = objective.space.log_densities(theta, fixed, rows)
    log_f += log_stretch(objective.space.model, rows.y) if objective.stretched else 0
    scores = jax.jacfwd(objective.space.log_densities)(theta, fixed, rows) - each.centre
    tilt = jnp.exp(alpha * (log_f - level) - each.divisor)[:, None]
    return jnp.where((tilt > 0) | (alpha == 0), scores * tilt, 0) - each.xi
