"""Test that a model's parts agree with its log density."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.compiling import run_once
from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.inputs.rows import PREDICTORS, Layout
from l2ejax.integrals import brute
from l2ejax.integrals.gauss_hermite import MOST_DIMENSIONS
from l2ejax.models import brute_force, numeric
from l2ejax.models.atoms import at_atoms
from l2ejax.models.base import Model, Params
from l2ejax.models.layers import can_sample, has_closed_form, integral_tolerance, is_mixed, log_mass
from l2ejax.models.nesting import flattened
from l2ejax.models.space import Space
from l2ejax.models.support import wrapped
from l2ejax.models.values import checked_values, completed_values

_DRAWS = 4096
_PROBES = 16
_STEP = 1e-3


class Report(NamedTuple):
    """What `check_model` measured on a model that passed."""

    mass: float
    """∫f."""
    integral_error: float
    """The largest gap between `log_integral` and independent quadrature."""
    checks: tuple[str, ...]
    """What was tested."""


def check_model(
    model: Model,
    params: Mapping[str, Any],
    *,
    x: Any = None,
    alphas: Sequence[float] = (0.25, 1.0),
    tolerance: float | None = None,
    seed: int = 0,
) -> Report:
    """Test a model at one value of its parameters, and raise ValueError on the first failure.

    The density must have total mass 1, `log_integral` must match independent quadrature, and both
    must have finite first and second derivatives. The sampler, the tail probability and any
    declared change of units must agree with the density.

    Args:
        params: A value for each parameter, fixed ones included.
        x: One row of predictors, for a model that has them.
        alphas: Where to test ∫f^(1+α). It must be finite there.
        tolerance: On the logarithms of the mass and the integral. By default ten times what a
            fit accepts. The error of the independent quadrature is added to it.
        seed: For the draws.

    Examples:
        >>> round(l2.check_model(l2.Normal(), {"loc": 0.0, "scale": 1.0}).mass, 6)
        1.0
    """
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be a model such as Density(...) or Normal(), not {model!r}.")
    if not len(alphas) or min(alphas) < 0:
        raise InputError("`alphas` must hold at least one value, and none below 0.")
    with working(), np.errstate(all="ignore"):
        space, values = _completed(model, params, x)
        tolerance = 10 * integral_tolerance(model) if tolerance is None else tolerance
        return _check(space, values, np.asarray(alphas, float), tolerance, seed)


def _completed(model: Model, params: Mapping[str, Any], x: Any) -> tuple[Space, Params]:
    """The layout that the values imply, and the values with defaults and x beside them."""
    values = flattened(model.nesting, params)
    row = None if x is None else np.atleast_1d(np.asarray(x, float))
    if row is not None and row.ndim > 1:
        raise InputError(f"`x` must be one row of predictors, but it has shape {row.shape}.")
    sizes = (
        [model.dimension] if model.dimension else [n for v in values.values() for n in np.shape(v)]
    )
    events = [()] * (not model.multivariate) + [(n,) for n in sizes] * (model.multivariate != 0)
    problems = []
    for event in events or [(1,)]:
        layout = Layout(event, None if row is None else len(row))
        try:
            values = completed_values(
                model, layout, checked_values(model, layout, values, "params"), "params"
            )
        except InputError as problem:
            problems.append(problem)
            continue
        return Space(model, layout), values | ({} if row is None else {PREDICTORS: row})
    raise problems[0]


def _draws(model: Model, params: Params, seed: Array) -> Array:
    key = jax.random.key(seed)
    if can_sample(model):
        return jax.vmap(partial(model.sample, params))(jax.random.split(key, _DRAWS))
    y, log_weight = numeric.nodes(model, params)
    mass = jax.nn.softmax(log_weight + jax.vmap(partial(model.log_density, params))(y))
    return jax.random.choice(key, y, (_DRAWS,), p=mass)


def _has_integral(model: Model) -> bool:
    return has_closed_form(model) or (model.dimension or 1) <= MOST_DIMENSIONS


@run_once(static_argnums=0)
def _measure(space: Space, values: Params, alphas: Array, shift: Array, seed: Array) -> Any:
    """All that is asked of the model, in one program, at `values` moved by `shift` in θ."""
    model = space.model
    theta = space.unconstrain(values) + shift
    params = values | space.constrain(theta)
    draws = _draws(model, params, seed)
    draws = wrapped(draws, model.bounds(params)[0]) if model.circular else draws
    y = draws[:_PROBES]

    def outputs(theta: Array) -> tuple[Array, Array]:
        moved = values | space.constrain(theta)
        log_f = jax.vmap(partial(model.log_density, moved))(y)
        if not _has_integral(model):
            return log_f, jnp.zeros_like(alphas)
        return log_f, jax.vmap(partial(model.log_integral, moved))(alphas)

    def slopes(theta: Array) -> tuple[Array, Any]:
        found, transpose = jax.vjp(outputs, theta)
        return transpose(jax.tree.map(jnp.ones_like, found))[0], found

    (gradient, found), (curvature, derivatives) = jax.vmap(
        lambda direction: jax.jvp(slopes, (theta,), (direction,)), out_axes=(None, 0)
    )(jnp.eye(len(theta)))
    result = {
        "draws": draws,
        "log_f": found[0],
        "log_integral": found[1],
        "score": derivatives[0],
        "slope": derivatives[1],
        "reverse": jnp.append(gradient, curvature),
        "log_mass": log_mass(model, params),
        "log_peak": model.log_peak(params),
        "tail": jax.vmap(partial(model.tail_probability, params))(y),
    }
    moves_y, moves_x = model.movable((), space.layout)
    if moves_y or moves_x:
        x = values.get(PREDICTORS, np.zeros(0))
        y_shift, x_shift = moves_y * (y[0] - y[1]), moves_x * (1 + x)
        moved = model.translate(params, y_shift, x_shift)
        moved = moved | {PREDICTORS: x + x_shift} if len(x) else moved
        result["shifted"] = jax.vmap(lambda y: model.log_density(moved, y + y_shift))(y)
    return result


def _require(holds: Any, message: str) -> None:
    if not np.all(holds):
        raise InputError(message)


def _check(space: Space, values: Params, alphas: np.ndarray, tolerance: float, seed: int) -> Report:
    model = space.model

    def measure(shift: np.ndarray) -> dict[str, Any]:
        try:
            return jax.device_get(_measure(space, values, alphas, shift, seed))
        except NotImplementedError as error:
            raise InputError(f"JAX cannot differentiate the model twice: {error}") from error

    found = measure(np.zeros(space.size))
    draws, log_f = found["draws"], partial(brute_force.log_densities, model, values)
    _require(
        np.isfinite(draws).all() and np.isfinite(log_f(draws)).all(),
        "The log density is NaN or infinite at the model's own draws. Check the density at these "
        "parameters, its `support`, and `sample` if there is one.",
    )
    spread = model.discrete or np.ptp(draws, axis=0) > 0
    _require(spread, "The density has no spread: draws are equal.")
    grid = brute_force.grid(model, values, draws)
    nan = brute_force.undefined(grid, draws)
    _require(~nan, f"The log density is NaN at y = {grid.y[nan.argmax()]}, inside the support.")
    grid = grid.defined()

    log_mass, doubt = grid.integral(1.0)
    _require(
        abs(log_mass - found["log_mass"]) <= min(tolerance + doubt, 0.5),
        f"The density integrates to {np.exp(log_mass):.8g}, not {np.exp(found['log_mass']):.8g}. "
        "Include the normalising constant or pass normalize=True, and declare the whole `support`.",
    )
    checks, gap = ["total mass", "derivatives", "tail probability"], np.nan
    if _has_integral(model):
        gap = _check_integral(found, grid, alphas, tolerance)
        checks.append("integral")
    _check_derivatives(space, found, measure, alphas)
    _check_distribution(model, found, grid, log_f(draws))
    checks += ["sampler"] * can_sample(model)

    if "shifted" in found:
        _require(
            np.isclose(found["shifted"], found["log_f"], rtol=1e-5, atol=1e-5),
            "Shifting the rows and the parameters together changes the density, so the declared "
            "`location` (or `translate`) is wrong.",
        )
        checks.append("change of units")
    return Report(float(np.exp(log_mass)), gap, tuple(checks))


def _check_integral(found: Any, grid: brute.Grid, alphas: np.ndarray, tolerance: float) -> float:
    gaps = []
    for alpha, value in zip(alphas, found["log_integral"], strict=True):
        expected, doubt = grid.integral(1 + alpha)
        _require(
            np.isfinite(value),
            f"`log_integral` is {value} at alpha={alpha:g}. Where ∫f^(1+α) diverges, only a "
            "smaller alpha can be used: pass it in `alphas`.",
        )
        _require(
            abs(value - expected) <= tolerance + doubt,
            f"`log_integral` is {value:.9g} at alpha={alpha:g}, but quadrature gives {expected:.9g}"
            " for log ∫f^(1+α).",
        )
        gaps.append(abs(value - expected))
    return float(max(gaps))


def _check_derivatives(space: Space, found: Any, measure: Any, alphas: np.ndarray) -> None:
    model = space.model
    _require(np.isfinite(found["log_peak"]), f"`log_peak` is {found['log_peak']}.")
    for name in ("score", "slope", "reverse"):
        _require(
            np.isfinite(found[name]),
            "A first or second derivative in the parameters is not finite. A common cause is a "
            "jnp.where whose unused branch is NaN or infinite: make that branch's input safe too.",
        )
    size = np.sqrt(np.mean(found["score"] ** 2, axis=1))
    step = _STEP * np.cos(np.arange(len(size))) / np.where(size > 0, size, 1.0) / len(size) ** 0.5
    step = np.where(space.unitless, np.clip(step, -_STEP, _STEP), step)
    after, before = measure(step), measure(-step)
    change = (after["log_integral"] - before["log_integral"]) / 2
    _require(
        np.abs(change - step @ found["slope"])
        <= 1e-3 * (_STEP + np.abs(change)) + integral_tolerance(model),
        "The derivative of `log_integral` disagrees with finite differences. If an end of the "
        "support depends on the parameters, declare that in `support`.",
    )


def _check_distribution(model: Model, found: Any, grid: brute.Grid, levels: np.ndarray) -> None:
    """The sampler and the tail probability, against the grid."""
    mass, draws = grid.probabilities(), found["draws"]
    slack = 0.01 + grid.random * 2 * np.linalg.norm(mass)

    def below(keys: np.ndarray, weights: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        order = np.argsort(keys)
        return np.append(0, weights[order].cumsum())[np.searchsorted(keys[order], cuts, "right")]

    expected = below(grid.log_f, mass, found["log_f"] + 1e-9)
    if is_mixed(model):
        expected = below(grid.log_f, mass * ~at_atoms(model, grid.y), found["log_f"] + 1e-9)
        expected = np.where(at_atoms(model, draws[:_PROBES]), np.exp(found["log_f"]), expected)
    worst = np.nan_to_num(np.abs(found["tail"] - expected), nan=1).argmax()
    _require(
        abs(found["tail"][worst] - expected[worst]) <= 2 * slack,
        f"`tail_probability` is {found['tail'][worst]:.4g} at y = {draws[worst]}, but the density "
        f"gives {expected[worst]:.4g}.",
    )
    columns = zip(grid.y.reshape(len(mass), -1).T, draws.reshape(_DRAWS, -1).T, strict=True)
    for points, drawn in [*columns, (grid.log_f.round(9), levels.round(9))] * can_sample(model):
        gap = np.abs(below(points, mass, drawn) - below(drawn, np.full(_DRAWS, 1 / _DRAWS), drawn))
        _require(
            gap.max() <= 2.3 / np.sqrt(_DRAWS) + slack,
            f"`sample` does not follow the density: their distributions differ by {gap.max():.2g}.",
        )
