"""Starts for a nonlinear mean, from a search by least squares that needs no hint.

A few chains each improve a random guess by drawing its coordinates again, descend by least squares,
and then by a Cauchy's likelihood. Rounds go on until chains agree and the residuals look random.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.curves import curve_positions
from l2ejax.criteria.objective import row_parameters
from l2ejax.execution.arrays import either, picked, some, taken
from l2ejax.execution.stages import directly
from l2ejax.inputs.rows import PRECISION, Rows, without_ends
from l2ejax.models.composite.modified import plain
from l2ejax.models.composite.precise import unweighted
from l2ejax.models.composite.regression import Regression
from l2ejax.models.links import LINKS, Linkable
from l2ejax.models.quick_fits import has_quick_fit, quick_fit
from l2ejax.search.given import placed
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.starts.guesses import guesses
from l2ejax.search.starts.separable import Curves, Points, Separable, own_norms, squares

_MOST_COORDINATES = 16
"""More are a network's, whose units are all alike."""
_ROUNDS = (4, 16, 2, 15), *[(12, 32, 3, 40)] * 7
"""The chains, the guesses of each in a generation, the generations, and the steps of a descent."""
_WHOLE, _STRETCH = 6, 0.25
"""Chains after so many each leave out this share of the rows, which may be a false feature."""
_LEAST_EFFECT = 0.3
"""Of doubling a coordinate, in median residuals."""
_LAST_STEPS = 200
_CONTRADICTED = 4.0
"""Nats, beyond a half for each coordinate. Under 1% of clean dilution series gain more."""
_KEPT = 3
_PATIENCE = 3
"""A pattern that so many rounds have not lessened is the model's own."""
_ALIKE, _RIVAL = 0.01, 0.4
"""Nats a row, within which two curves count as one, and within which the worse is kept."""
_PATTERN = 2.0
"""Standard errors of the correlation of neighbouring residuals."""
_WINDOW, _SPIKE = 7, 6.0
"""Hampel's filter: a row is a spike this many median deviations from the median of its window."""
_EXPLAINED = 4.5
"""Median residuals, or 3 standard deviations."""


class _Found(NamedTuple):
    """Every array has a leading member axis."""

    robust: Curves
    """The best few by a Cauchy's likelihood, in order."""
    plain: Curves
    """The best by least squares."""
    idle: Any
    """The rounds since the best has changed."""
    going: Any


def has_curve_search(problem: Problem) -> bool:
    """Whether this is a regression on a curve that is cheap, of a family with a quick fit."""
    model, layout = unweighted(problem.space.model), problem.space.layout
    if type(model) is not Regression or not model.function or layout.event or not layout.columns:
        return False
    few = 0 < len(curve_positions(problem.space)) <= _MOST_COORDINATES
    return few and not model.has_solver(layout) and has_quick_fit(_about_curve(model))


def curve_starts(problem: Problem, samples: Samples, *, cautious: bool = False) -> np.ndarray:
    """A few θ for each member, the best first. They are NaN if no curve tried is defined.

    The last is the fit by least squares. A `cautious` search leaves it rough if outliers hold it.
    """
    given = placed(
        problem, samples, np.full((len(samples.order), problem.space.size), np.nan), problem.start
    )
    with np.errstate(all="ignore"):
        cells = 8 * samples.length
        points = directly(partial(_points, problem), samples.rows, samples.ordinary, cells=cells)
        solved = tuple(np.flatnonzero(points.linear.any(0)).tolist())
        curve = Separable(problem.space, problem.fixed, solved)
        found = _searched(curve, problem.seed, points, given[:, curve.positions])
        return _finished(curve, points, found, cautious)


def _searched(curve: Separable, seed: int, points: Points, given: np.ndarray) -> _Found:
    (members, length), size = points.target.shape, len(curve.positions)
    none = Curves(np.full((members, 1, size), np.nan), np.full((members, 1, length), np.nan))
    found = _Found(
        taken(none, np.s_[:, [0] * _KEPT]), none, np.zeros(members), np.ones(members) > 0
    )
    for number in range(len(_ROUNDS)):
        work = partial(_round, curve, number, np.random.default_rng([seed, number]))
        found = some(found.going, work, (points, given, found), found)
    return found


def _finished(curve: Separable, points: Points, found: _Found, cautious: bool) -> np.ndarray:
    every, best = points.rows.weight[:, None], taken(found.robust, np.s_[:, :1])
    plain = curve.projected(points, found.plain.theta, every)
    behind = np.subtract(*_cauchy_loss(curve, points, _side_by_side(plain, best).residual).T)
    wanted = ~(behind > _RIVAL) | (not cautious)
    # Newton's method would crawl along a curved valley that the projection removes.
    plain = curve.descended(points, plain, every, _LAST_STEPS * wanted[:, None])
    remote = ((every[:, 0] > 0) & ~points.ordinary).any(1)
    robust = some(remote, partial(_doubting_remote, curve), (points, found.robust), found.robust)
    return _completed(curve, points, _side_by_side(robust, plain))


def _doubting_remote(curve: Separable, inputs: tuple[Points, Curves]) -> Curves:
    """The curves, led by one for the rows with an ordinary x if those contradict the best.

    Otherwise none is offered, since rows that are far in x may be all that shows a plateau.
    """
    points, curves = inputs
    weight, best = points.rows.weight * points.ordinary, taken(curves, np.s_[:, :1])
    near, steps = points._replace(rows=points.rows._replace(weight=weight)), _ROUNDS[0][-1]
    own = curve.descended(near, best, _smooth(points)[:, None] * weight[:, None], steps)
    own = curve.descended(near, own, None, steps // 2)
    gain = np.subtract(*_cauchy_loss(curve, near, _side_by_side(best, own).residual).T)
    contradicted = gain * weight.sum(1) > len(curve.positions) / 2 + _CONTRADICTED
    return either(contradicted, _side_by_side(own, taken(curves, np.s_[:, :-1])), curves)


def _points(problem: Problem, rows: Rows, ordinary: np.ndarray) -> Points:
    """The rows in order of x, with the curve's value that each suggests and how precisely."""
    curve, model = Separable(problem.space, problem.fixed), unweighted(problem.space.model)
    order = np.lexsort([*np.moveaxis(rows.x, -1, 0)[::-1], rows.weight == 0])
    rows, ordinary = picked((rows, ordinary), order)
    rows = rows._replace(known=without_ends(rows.known))
    zero, y = np.zeros((1, 1, problem.space.size)), rows.y[:, None]
    common, own = row_parameters(problem.space, zero, problem.fixed, rows)
    known = {name: value[:, :, None] for name, value in common.items()} | own
    predictor, deviation = model.predicted.guess(y, known), np.ones(y.shape)
    if isinstance(family := plain(model.inner), Linkable):
        scale = model.other_values(dict.fromkeys(model.driven, deviation * 0))
        working = family.working(known | scale | model.linked_values(predictor), y)[1]
        deviation = deviation * working / LINKS[model.link_name].slope(predictor)
    target, precision = (predictor - known.get("offset", 0))[:, 0], 1 / deviation[:, 0]
    precision = precision * np.sqrt(rows.known.get(PRECISION, 1))
    usable = np.isfinite(target + precision)
    target, precision = np.where(usable, target, 0), np.where(usable, precision, 0)
    points = Points(rows, target, precision, ordinary, None)
    rng = np.random.default_rng(problem.seed)
    probes = guesses(problem.space, curve.positions, points, np.ones(target.shape), 6, rng)
    probes[:, 0] = 0.7 + rng.random(len(curve.positions))
    return points._replace(linear=curve.linear(rows, probes))


def _round(
    curve: Separable, number: int, rng: Any, inputs: tuple[Points, np.ndarray, _Found]
) -> _Found:
    (points, given, found), (chains, _, _, steps) = inputs, _ROUNDS[number]
    weight = _chain_weights(points, chains, rng)
    begun = _evolved(curve, number, rng, points, weight, given, found.robust)
    begun = _within_a_turn(curve, points, begun, weight)
    plain = curve.descended(points, begun, weight, steps)
    robust = curve.descended(points, plain, None, steps // 2)

    plain, robust = _side_by_side(found.plain, plain), _side_by_side(found.robust, robust)
    plain = picked(plain, squares(plain, points.rows.weight[:, None]).argmin(1)[:, None])
    score = _cauchy_loss(curve, points, robust.residual)
    best = score.min(1, keepdims=True)
    agreed = (score < best + _ALIKE).sum(1) > 1
    idle = (found.idle + 1) * (score[:, 0] < best[:, 0] + _ALIKE)
    robust = picked(robust, _distinct(score))
    settled = agreed & ~_has_pattern(curve, points, robust.residual[:, :1])
    settled &= _is_determined(curve, points, taken(robust, np.s_[:, :1]))
    return _Found(robust, plain, idle, ~settled & (idle < _PATIENCE))


def _evolved(
    curve: Separable, number: int, rng: Any, points: Points, weight: Any, given: Any, known: Curves
) -> Curves:
    """Each chain's best guess. Every other chain begins at a `known` curve, if there is one."""
    (chains, each, generations, _), size = _ROUNDS[number], given.shape[1]
    typical = np.nanmedian(np.where(weight[:, 0] > 0, points.target, np.nan), 1, keepdims=True)
    misfit = known.residual[:, 0] if number else (points.target - typical) * points.precision
    misfit = np.nan_to_num(misfit / np.abs(misfit).max(1, keepdims=True)) ** 2 * (weight[:, 0] > 0)
    parents = known.theta[:, np.arange(chains) // 2 % _KEPT]
    parents[:, ::2], best, least = np.nan, None, np.inf
    for _ in range(generations):
        drawn = guesses(curve.space, curve.positions, points, misfit + 1e-6, chains * each, rng)
        # One or two of the coordinates that are searched are drawn again.
        order = rng.random((chains, each, size)) + points.linear[:, None, None]
        again = order.argsort().argsort() <= rng.integers(2, size=(chains, each, 1))
        theta = np.where(again, np.nan, parents[:, :, None])
        if number == 0:
            theta[:, 0] = np.where(np.isnan(given[:, None]), theta[:, 0], given[:, None])
        theta = np.where(np.isnan(theta), drawn.reshape(theta.shape), theta)
        loss = squares(tried := curve.best(points, theta, weight), weight)
        best, least = either(loss < least, tried, best or tried), np.minimum(loss, least)
        parents = best.theta
    assert best is not None
    return best


def _within_a_turn(curve: Separable, points: Points, curves: Curves, weight: np.ndarray) -> Curves:
    """With whole turns taken off any coordinate that is a phase, since each costs it digits."""
    for at in np.flatnonzero(~curve.logarithms & ~points.linear.all(0)):
        theta = curves.theta.copy()
        if (turned := np.abs(theta[..., at]) > np.pi).any():
            theta[..., at] = np.angle(np.exp(1j * theta[..., at]))
            trial = curve.projected(points, theta, weight)
            same = np.abs(squares(trial, weight) / squares(curves, weight) - 1) < _ALIKE
            curves = either(turned & same, trial, curves)
    return curves


def _chain_weights(points: Points, chains: int, rng: np.random.Generator) -> np.ndarray:
    """Most chains leave out spikes. The later ones leave out a stretch too."""
    weight, chain = points.rows.weight[:, None], np.arange(chains)[:, None]
    place = (np.arange(weight.shape[2]) + 0.5) / np.count_nonzero(weight, 2, keepdims=True)
    centre = (chain - _WHOLE + rng.random()) / max(chains - _WHOLE, 1)
    outside = np.abs(place - np.clip(centre, _STRETCH / 2, 1 - _STRETCH / 2)) > _STRETCH / 2
    return weight * (_smooth(points)[:, None] | (chain % 4 == 3)) * (outside | (chain < _WHOLE))


def _smooth(points: Points) -> np.ndarray:
    """False for a spike among its neighbours in x, which the rows of a peak are not."""
    target, count = points.target, np.count_nonzero(points.rows.weight, 1, keepdims=True)
    first = np.clip(np.arange(target.shape[1]) - _WINDOW // 2, 0, np.maximum(count - _WINDOW, 0))
    window = picked(target, np.minimum(first[..., None] + np.arange(_WINDOW), count[..., None] - 1))
    middle = np.median(window, -1)
    deviation = np.median(np.abs(window - middle[..., None]), -1)
    return np.abs(target - middle) <= _SPIKE * deviation + 1e-9 * np.abs(middle)


def _is_determined(curve: Separable, points: Points, best: Curves) -> np.ndarray:
    """Whether every coordinate matters, even once the others have made up for it."""
    slopes = curve.at(points.rows, best.theta)[1] * points.precision[:, None, None]
    effect = own_norms(slopes, points.rows.weight[:, None])
    effect *= np.where(curve.logarithms, 1, np.abs(best.theta))
    matters = effect > _LEAST_EFFECT * curve.scale(points, best.residual)
    return (matters[:, 0] | points.linear).all(1)


def _cauchy_loss(curve: Separable, points: Points, residual: np.ndarray) -> np.ndarray:
    """The mean of −log f, up to a constant, for each curve; or ∞."""
    weight, scale = points.rows.weight[:, None], curve.scale(points, residual)
    loss = np.vecdot(weight, np.log1p((residual / scale) ** 2) + np.log(scale)) / weight.sum(-1)
    return np.where(np.isfinite(loss), loss, np.inf)


def _distinct(score: np.ndarray) -> np.ndarray:
    """The best few curves that differ. The best stands in for any that are lacking."""
    chosen, left = [], np.where(score < score.min(1, keepdims=True) + _RIVAL, score, np.inf)
    for _ in range(_KEPT):
        chosen.append(np.where(np.isfinite(left).any(1), left.argmin(1), score.argmin(1)))
        left = np.where(left < left.min(1, keepdims=True) + _ALIKE, np.inf, left)
    return np.stack(chosen, 1)


def _has_pattern(curve: Separable, points: Points, residual: np.ndarray) -> np.ndarray:
    real = points.rows.weight > 0
    count, z = real.sum(1), np.clip(residual / curve.scale(points, residual), -4, 4)[:, 0]
    z = real * (z - (np.vecdot(real, z) / count)[:, None])
    return np.vecdot(z[:, 1:], z[:, :-1]) / np.vecdot(z, z) * np.sqrt(count) > _PATTERN


def _completed(curve: Separable, points: Points, curves: Curves) -> np.ndarray:
    """θ, with the family's other parameters fitted to the rows near each curve."""
    space, (members, count, size) = curve.space, curves.theta.shape
    model = unweighted(space.model)
    theta = curve.whole(curves.theta)
    if size == space.size:
        return theta
    near = np.abs(curves.residual) <= _EXPLAINED * curve.scale(points, curves.residual)
    near[:, -1] = True  # it is the fit by least squares
    rows = taken(points.rows, np.s_[np.arange(members).repeat(count), None])
    known = {name: np.asarray(value)[None, None, None] for name, value in curve.fixed.items()}
    known = {k: v for k, v in (known | rows.known).items() if k not in model.curve_names}
    mean = curve.at(points.rows, curves.theta)[0].reshape(rows.y.shape)
    known |= {
        "offset": known.get("offset", 0) + mean,
        "coef": np.zeros((1, 1, 1, rows.x.shape[-1])),
    }
    weight = rows.weight * near.reshape(rows.y.shape)
    others: Any = quick_fit(_about_curve(space.model), rows.y, weight, known)
    flat = theta.reshape(-1, 1, space.size)
    found = space.unconstrain(
        others | {k: v for k, v in space.constrain(flat).items() if k in model.curve_names}
    )
    found[..., curve.positions] = flat[..., curve.positions]
    return found.reshape(theta.shape)


def _about_curve(model: Any) -> Any:
    """The regression in which the curve is an offset."""
    if not isinstance(model, Regression):
        return model.mapped(_about_curve)
    return replace(model, function=None, parameters=None, intercept=False)


def _side_by_side(first: Curves, second: Curves) -> Curves:
    return Curves(*map(np.hstack, zip(first, second, strict=True)))
