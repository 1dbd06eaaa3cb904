"""The exact derivatives of an objective in θ, by the cheapest route that its model allows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from l2ejax.compiling import sums
from l2ejax.criteria import censored, jets
from l2ejax.criteria.objective import (
    Objective,
    Setting,
    Sums,
    data_term,
    integral_term,
    less_integral,
    log_densities,
    log_integrals,
    loss_of,
    matters,
    normalised,
    overflows,
)
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Linear, Params
from l2ejax.models.space import Space
from l2ejax.sources.pages import width

# Second derivatives taken row by row cost the square of the number of coordinates.
_MOST_APART, _MOST_ROWWISE = 2, 4
_CERTAIN = -1e-12


class PredictorSums(Sums):
    """Sums whose derivatives are still in a `Linear` model's coefficients and other scalars."""


def evaluate(objective: Objective, theta: Array, rows: Rows, setting: Setting, order: int) -> Sums:
    """Sum over `rows`: order 1 gives the gradient, 2 the Hessian too, and 3 the meat as well."""
    totals = accumulate(objective, theta, rows, setting, order)
    if isinstance(totals, PredictorSums):
        return in_theta(objective.space, theta, setting.fixed, totals)
    return totals


def in_theta(space: Space, theta: Array, fixed: Params, totals: PredictorSums) -> Sums:
    """The chain rule. It costs q³, so a pass takes it once, and not for each block."""
    linear = space.model.features(space.layout)
    assert linear is not None

    def pulled_back(theta: Array) -> tuple[Array, Array]:
        local, transpose = jax.vjp(
            lambda t: ravel_pytree(_reduced(space, linear, t, fixed))[0], theta
        )
        return transpose(totals.gradient)[0], local

    if totals.hessian is None:
        return Sums.of(totals[:4], pulled_back(theta)[0])
    bend, jacobian = jax.jacfwd(pulled_back)(theta)
    hessian, meat = jax.tree.map(lambda m: jacobian.T @ m @ jacobian, (totals.hessian, totals.meat))
    return Sums.of(totals[:4], totals.gradient @ jacobian, hessian + bend, meat)


def accumulate(
    objective: Objective, theta: Array, rows: Rows, setting: Setting, order: int
) -> Sums:
    """The part of `evaluate` that reads the rows. It may give `PredictorSums`."""
    space, rows = objective.space, setting.applied(rows)[0]
    if space.layout.censored:
        return _equation(objective, theta, rows, setting.by_row(rows), order)
    linear = space.model.features(space.layout)
    if linear is not None and not linear.parameters & set(rows.known):
        shapes = jax.eval_shape(lambda t: _reduced(space, linear, t, setting.fixed), theta)
        others = jax.tree.leaves(shapes[1])
        few = len(shapes[0]) + len(others) <= _MOST_ROWWISE and not any(a.shape for a in others)
        # Features that far outnumber a row's values pay for themselves only in a Hessian.
        if few and (order > 1 or shapes[0].shape[1] <= 8 * width(rows)):
            return _through_predictors(objective, linear, theta, rows, setting, order)
    if space.size <= _MOST_ROWWISE:
        return _rowwise(objective, theta, rows, setting, order)
    return _summed(objective, theta, rows, setting, order)


def _certain(objective: Objective, log_f: Array) -> Any:
    """A count with probability 1 has derivatives of rounding error, which can mimic a minimum."""
    return objective.space.model.discrete and (log_f > _CERTAIN) & (log_f <= 0)


def _mass(weight: Array, log_f: Array, setting: Setting) -> Array:
    """Each row's weight times f^α, which is how hard it pulls."""
    power = jnp.where(matters(log_f, setting), jnp.exp(setting.alpha * (log_f - setting.level)), 0)
    return jnp.where(weight > 0, weight * power, 0)


def _totals(weight: Array, loss: Array, log_f: Array, setting: Setting) -> Any:
    """The rows' terms in the first four fields of `Sums`, from their `normalised` log f."""
    loss, outside = jnp.where(weight > 0, weight * loss, 0), ~jnp.isfinite(log_f)
    return [weight, loss, _mass(weight, log_f, setting), jnp.where(outside, weight, 0)]


def _loss_jet(
    objective: Objective,
    log_density: jets.Function,
    log_integral: jets.Function,
    size: int,
    weight: Array,
    setting: Setting,
    order: int,
) -> jets.Jet:
    """The rows' `_totals`, and the derivatives of their losses, by the chain rule."""
    alpha, level = setting.alpha, setting.level
    f = (jets.apart if size <= _MOST_APART else jets.together)(log_density, size, order)
    g = jets.together(log_integral, size, order)
    live = (weight > 0) & jnp.logical_not(_certain(objective, f.value))
    derivatives = jax.tree.map(partial(less_integral, setting=setting), f[1:], g[1:])
    f = jets.Jet(normalised(f.value, g.value, setting), *derivatives)
    counts = matters(f.value, setting)
    in_data = live & counts
    in_integral = live & ~overflows(g.value, counts) & (setting.normaliser == 0)
    pull, push = (1 + alpha) * jnp.exp(alpha * (f.value - level)), jnp.exp(g.value - alpha * level)

    def combined(of_f: Array, of_g: Array) -> Array:
        return jnp.where(in_integral, push * of_g, 0) - jnp.where(in_data, pull * of_f, 0)

    curves = {
        (i, j): combined(
            alpha * f.slopes[i] * f.slopes[j] + curve, g.slopes[i] * g.slopes[j] + g.curves[i, j]
        )
        for (i, j), curve in f.curves.items()
    }
    totals = _totals(weight, loss_of(f.value, g.value, setting), f.value, setting)
    return jets.Jet(totals, list(map(combined, f.slopes, g.slopes)), curves)


def _second_orders(jet: jets.Jet, weight: Array, order: int) -> list[dict[tuple[int, int], Array]]:
    """The rows' terms in the Hessian and in the meat, as far as `order` asks."""
    meat = {(i, j): jet.slopes[i] * jet.slopes[j] for i, j in jet.curves}
    return jax.tree.map(lambda term: weight * term, [jet.curves, meat][: order - 1])


def _added(terms: Any) -> Any:
    leaves, structure = jax.tree.flatten(terms)
    return jax.tree.unflatten(structure, sums(leaves))


def _symmetric(upper: dict[tuple[int, int], Array], size: int) -> Array:
    """A matrix from the blocks of its upper triangle."""
    return jnp.block(
        [[upper[i, j] if i <= j else upper[j, i].T for j in range(size)] for i in range(size)]
    )


def _rowwise(objective: Objective, theta: Array, rows: Rows, setting: Setting, order: int) -> Sums:
    """Differentiate each row in every coordinate of θ."""
    weight, size = rows.weight, len(theta)

    def moved(shift: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(theta[i] + shift[i] for i in range(size))

    jet = _loss_jet(
        objective,
        lambda shift: log_densities(objective, moved(shift), rows, setting.fixed),
        lambda shift: log_integrals(objective, moved(shift), rows.known, setting),
        size,
        weight,
        setting,
        order,
    )
    slopes = [weight * slope for slope in jet.slopes]
    totals, gradient, matrices = _added((jet.value, slopes, _second_orders(jet, weight, order)))
    return Sums.of(totals, jnp.stack(gradient), *(_symmetric(upper, size) for upper in matrices))


def _reduced(space: Space, linear: Linear, theta: Array, fixed: Params) -> tuple[Array, Params]:
    """The predictors' coefficients, and everything else free that a row depends on."""
    free = space.constrain(theta)
    coefficients, derived = linear.reduce({**fixed, **free})
    others = {name: value for name, value in free.items() if name not in linear.parameters}
    return coefficients, {**others, **derived}


def _through_predictors(
    objective: Objective, linear: Linear, theta: Array, rows: Rows, setting: Setting, order: int
) -> Sums:
    """Differentiate each row in its k predictors and r other values."""
    space, weight = objective.space, rows.weight
    coefficients, others = _reduced(space, linear, theta, setting.fixed)
    scalars, structure = jax.tree.flatten(others)
    k, size = len(coefficients), len(coefficients) + len(scalars)
    features = jax.vmap(lambda y, known: linear.features(setting.fixed | known, y))(
        rows.y, rows.known
    )
    predictors = [features @ row for row in coefficients]

    def over_rows(function: Any) -> jets.Function:
        def shifted(shift: Sequence[Array]) -> Array:
            moved = [value + by for value, by in zip(predictors + scalars, shift, strict=True)]
            shared = setting.fixed | jax.tree.unflatten(structure, moved[k:])
            return jax.vmap(lambda eta, y, known: function(jnp.stack(eta), shared | known, y))(
                moved[:k], rows.y, rows.known
            )

        return shifted

    def log_density(eta: Array, params: Params, y: Array) -> Array:
        return linear.log_density(eta, params, y) + objective.log_stretch(y)

    def log_integral(eta: Array, params: Params, y: Array) -> Array:
        return objective.log_integral(partial(linear.log_integral, eta), params, setting.alpha)

    functions = over_rows(log_density), over_rows(log_integral)
    jet = _loss_jet(objective, *functions, size, weight, setting, order)
    slopes, seconds = [weight * slope for slope in jet.slopes], _second_orders(jet, weight, order)
    corners = [{pair: term for pair, term in each.items() if pair[0] >= k} for each in seconds]
    totals, rest, corners = _added((jet.value, slopes[k:], corners))
    gradient = jnp.hstack([slope @ features for slope in slopes[:k]] + rest)

    def assembled() -> list[Array]:
        """The sums over rows, for the coordinates (coefficients, scalars), in one product."""
        keys = [(at, i, j) for at, terms in enumerate(seconds) for i, j in terms if i < k]
        parts = [
            seconds[at][i, j] * (features.T if j < k else jnp.ones((1, 1))) for at, i, j in keys
        ]
        ends = np.cumsum([len(part) for part in parts])
        products = jnp.split(jnp.concatenate(parts) @ features, ends[:-1])
        for (at, i, j), product in zip(keys, products, strict=True):
            corners[at][i, j] = product.T
        return [_symmetric(upper, size) for upper in corners]

    return PredictorSums.of(totals, gradient, *(assembled() if order > 1 else ()))


def _equation(objective: Objective, theta: Array, rows: Rows, setting: Setting, order: int) -> Sums:
    """For a censored y. The gradient is an estimating function, and the Hessian its Jacobian."""
    terms, zero, chain = censored.row_terms(objective, theta, rows, setting)
    alpha, level, weight = setting.alpha, setting.level, rows.weight

    def equation(shift: Array) -> tuple[Array, list[Array]]:
        raw, log_integral, score, slope = terms(shift)
        log_f = normalised(raw, log_integral, setting)
        counts = matters(log_f, setting)
        live = (weight > 0) & jnp.logical_not(_certain(objective, raw))
        pushes = live & ~overflows(log_integral, counts) & (setting.normaliser == 0)
        pull = (1 + alpha) * jnp.exp(alpha * (log_f - level)) * less_integral(score, slope, setting)
        push = jnp.exp(log_integral - alpha * level) * slope
        own = jnp.where(pushes, push, 0) - jnp.where(live & counts, pull, 0)
        return own, _totals(weight, loss_of(log_f, log_integral, setting), log_f, setting)

    if order == 1:
        (own, totals), seconds = equation(zero), []
    else:
        second = jax.vmap(partial(censored.along, equation, zero), out_axes=((1, 0), None))
        (local, _), (own, totals) = second(jnp.eye(len(zero)))
        seconds = [local, own * own[:, None]][: order - 1]
    matrices = [chain.matrix(each * weight) for each in seconds]
    slipping = jnp.less(*rows.ends) & (alpha > 0)
    slip = jnp.append(
        jnp.where(slipping, totals[1], 0).sum(), chain.vector(own * weight * slipping)
    )
    return Sums.of(sums(totals), chain.vector(own * weight), *matrices)._replace(slip=slip)


def _summed(objective: Objective, theta: Array, rows: Rows, setting: Setting, order: int) -> Sums:
    """Reverse mode on the total. It leaks NaN through `where`, so idle rows are replaced first."""
    weight, raw = rows.weight, log_densities(objective, theta, rows, setting.fixed)
    log_integral = log_integrals(objective, theta, rows.known, setting)
    log_f = normalised(raw, log_integral, setting)
    counts = matters(log_f, setting) & (weight > 0)
    stand_in = jnp.argmax(counts)

    def replaced(keep: Array, columns: Any) -> Any:
        def one(column: Array) -> Array:
            return jnp.where(keep.reshape(-1, *[1] * (column.ndim - 1)), column, column[stand_in])

        return jax.tree.map(one, columns)

    safe, known, overflowed = replaced(counts, rows), rows.known, jnp.array(False)
    if known:
        overflowed = overflows(log_integral, counts)
        known = replaced(~overflowed, known)

    space, near = objective.space, None
    integral_at: Callable = partial(log_integrals, objective, known=known, setting=setting)
    if order > 1 and not known:
        near = space.model.expansion(setting.fixed | space.constrain(theta), safe.y)
        integral_at = integral_at if near else _quadratic(integral_at, theta)

    def total(theta: Array) -> tuple[Array, Array]:
        if near is None:
            own, bend = log_densities(objective, theta, safe, setting.fixed), jnp.zeros(())
            integral = integral_at(theta)
        else:  # each log f is taken as linear, and what that leaves out of the total is added
            params = setting.fixed | space.constrain(theta)
            step, power = near.change(params), _mass(weight, log_f, setting)
            own = raw + step @ near.slopes
            bend = -(1 + setting.alpha) * (step @ near.curvature(power) @ step) / 2
            integral = objective.log_integral(near.log_integral, params, setting.alpha)
        own = normalised(own, integral, setting)
        loss = data_term(jnp.where(counts, own, setting.level), counts, setting)
        loss += integral_term(integral, overflowed, setting)
        loss = jnp.where(_certain(objective, raw), jax.lax.stop_gradient(loss), loss)
        return jnp.sum(weight * loss) + bend, loss

    if order == 1:
        gradient, loss = jax.grad(total, has_aux=True)(theta)
        return Sums.of(sums(_totals(weight, loss, log_f, setting)), gradient)
    (gradient, loss), (hessian, slopes) = jax.vmap(
        lambda direction: jax.jvp(jax.grad(total, has_aux=True), (theta,), (direction,)),
        out_axes=(None, 0),
    )(jnp.eye(len(theta)))
    meat = (slopes * weight) @ slopes.T if order > 2 else None
    return Sums.of(sums(_totals(weight, loss, log_f, setting)), gradient, hessian, meat)


def _quadratic(function: Callable[[Array], Array], at: Array) -> Callable[[Array], Array]:
    """Its Taylor polynomial. A `vmap` over rows then differentiates a shared integral only once."""
    (value, gradient), (_, hessian) = jax.vmap(
        lambda direction: jax.jvp(jax.value_and_grad(function), (at,), (direction,)),
        out_axes=(None, 0),
    )(jnp.eye(len(at)))
    return lambda theta: value + (theta - at) @ (gradient + hessian @ (theta - at) / 2)
