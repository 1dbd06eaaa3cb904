"""From a bare trimmed optimum to a consistent, efficient estimate, and its errors.

The optimum fits the densest rows only, so its scale is too small and, in a skewed family, it is
off centre. A few fits take back the rows that are plausible under the last one. Fisher scoring then
solves the equation of `truncation`. The steps are bounded in number and length, so the estimate
keeps the optimum's breakdown point.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.special import gammaincinv

from l2ejax.execution.arrays import Arr, either
from l2ejax.execution.stages import tiled
from l2ejax.inference import truncation
from l2ejax.inference.covariance import Errors, Spread, errors_of, inverted, jacobians
from l2ejax.inference.leverage import representatives
from l2ejax.inference.truncation import TaperedSums, block_weights, taper, typical_cut
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows, bucket
from l2ejax.models.base import Params
from l2ejax.models.composite.wrapper import is_normal
from l2ejax.models.space import Space
from l2ejax.search.concentration import TrimmedRows
from l2ejax.search.members import Members, Point
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.trimming.passes import likelihood_sums
from l2ejax.search.trimming.stages import MOST_SORTED, resized
from l2ejax.search.weighted import weighted_fits
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

_FIRST, _LATER, _FINAL = 6.0, 4.0, 2.0
"""Times d/n, how much wider each stage's cut is in a small sample."""
_USUAL = 0.99
"""The share of the model's rows that have full weight."""
_NARROW = (1, 6), (0.92, 0.75)
"""The same beside a near cluster, by the length of y. In more dimensions one hides better."""
_BY_CHANCE = 0.01
"""The share of the rows that the usual fit may take back from beyond the narrow one's reach. It
grows with d/n, since a narrow fit to few rows closes in on half of them."""
_GROWTHS = 4
_THINNING = 16
"""The model's expectations are averaged over one row in so many."""
_MOST_STEPS = 80
_MOST_PASSES = 12
_OVERSAMPLED = 1.5
"""A coordinate with this many times its share of a sample's curvature is a rare category's."""
_LONGEST = 0.7
"""Of a step, in standard deviations of one row."""
_LONGEST_UNITLESS = 1.5
_FADED = 1e-9
"""The information a row at which a coordinate that keeps running counts as at its limit."""


class Reweighted(NamedTuple):
    """Every array has a leading member axis."""

    theta: np.ndarray
    cut: np.ndarray
    drift: np.ndarray
    solved: np.ndarray
    """False where scoring failed, and the rest means nothing."""
    terms: TaperedSums
    shrink: np.ndarray | None = None
    """For one member: J⁻¹ for all of the rows is that of `terms`, on a sample, times this."""


def _each(function: Callable, task: TrimmedRows, theta: np.ndarray, *others: np.ndarray) -> Any:
    """`function(space, rows, θ, fixed, *others)`, where θ and the others are by member.

    The work grows with θ's length, so its coordinates stand where a stage has its starts.
    """
    static, members = (function, task.problem.space), (task.samples.rows, others)
    return tiled(_of_members, static, task.problem.fixed, members, theta, rows=task.length)


def _of_members(static: tuple[Callable, Space], fixed: Params, members: Any, theta: Arr) -> Any:
    (function, space), (rows, others) = static, members
    return function(space, rows, theta, fixed, *others)


def _crowding(task: TrimmedRows) -> np.ndarray:
    """d/n. The larger it is, the more a fit flatters its own rows, and the wider a cut must be."""
    return task.problem.fullness / task.samples.rows.weight.sum(1)


def _grown(task: TrimmedRows, theta: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Plain fits to ever more rows, cut at a normal model's `level`. Returns θ and the last cut."""
    problem, weight = task.problem, task.samples.rows.weight
    half, total = problem.space.dimension / 2, weight.sum(1)
    share = np.minimum(task.keep / total, 0.9)
    for step in range(_GROWTHS):
        fall = _each(truncation.falls, task, theta)
        edge = weighted_quantile(fall, weight, share * total)
        cut = np.maximum(edge, gammaincinv(half, level) * (1 + _LATER * _crowding(task)))
        if step == 0 and level == _USUAL:
            # This stops short of the classical cut, which 40% of outliers would double.
            ratio = gammaincinv(half, 0.9) / gammaincinv(half, share)
            cut = np.maximum(cut, edge * ratio * (1 + _FIRST * _crowding(task)) ** 2)
        cut = np.minimum(cut, 1e300)
        own = (weight * taper(fall, cut[:, None]))[:, None]
        theta = weighted_fits(problem, task.samples, own, theta[:, None], first=step == 0)[0][:, 0]
    return theta, cut


class _Scoring(NamedTuple):
    """Every array has a leading member axis."""

    found: Reweighted
    last: Any
    """The step."""
    inverse: Any
    rate: Any
    floor: Any
    """Under the cut."""
    going: Any


def reweighted(task: TrimmedRows, theta: np.ndarray, *, rough: bool = False) -> Reweighted:
    """Solve for every member, from its bare optimum, or only `rough`ly on a mere sample.

    A cluster just past the usual cut gives up a few rows, which widen the fit, which then takes
    more. Where that has happened, the cut is a narrow one.
    """

    level = np.interp(task.problem.space.dimension, *_NARROW)

    def narrowly(task: TrimmedRows, state: Any) -> Any:
        usual, first = state
        narrow = _solved(task, first, level, rough)
        return either(narrow.solved & _has_crept(task, narrow.theta, usual), narrow, usual), first

    usual = _solved(task, _grown(task, theta, _USUAL), _USUAL, rough)
    first = _grown(task, theta, level)
    return task.where(_has_crept(task, first[0], usual), narrowly, (usual, first))[0]


def _has_crept(task: TrimmedRows, theta: np.ndarray, usual: Reweighted) -> np.ndarray:
    """Whether the `usual` fit takes back more than chance would of the rows that θ rejects."""
    weight, half = task.samples.rows.weight, task.problem.space.dimension / 2
    edge = gammaincinv(half, _USUAL) * (1 + _FIRST * _crowding(task))
    beyond = _each(truncation.falls, task, theta) > edge[:, None]
    regained = taper(_each(truncation.falls, task, usual.theta), usual.cut[:, None])
    chance = (_BY_CHANCE + (_LATER * _crowding(task)) ** 2) * weight.sum(1)
    return np.vecdot(weight * beyond, regained) > chance + 2 * np.sqrt(chance) + 1


def _solved(task: TrimmedRows, first: tuple[Any, Any], level: float, rough: bool) -> Reweighted:
    """Fisher scoring from a `first` θ and cut, with the cut at the `level` point of the model."""
    # In standard errors. A numerical rule makes the steps dear, and is less exact itself.
    precision = 0.09 if rough else 1e-8 if is_normal(task.problem.space.model) else 1e-4
    members, size = first[0].shape
    zero, vector, matrix = (np.zeros((members, *[size] * axes)) for axes in range(3))
    terms = TaperedSums(zero, vector, vector, matrix, matrix, matrix, np.zeros((members, 3)))
    found = Reweighted(*first, vector, zero > 0, terms)

    state = _Scoring(found, vector, matrix, zero + 1, zero, zero == 0)
    for count in range(_MOST_STEPS):
        if not state.going.any():
            break
        state = task.where(state.going, partial(_scored, precision, level, count), state)
    return state.found


def _scored(
    precision: float, level: float, count: Any, task: TrimmedRows, state: _Scoring
) -> _Scoring:
    (theta, cut, *_), last, inverse, rate, floor, _ = state
    terms, weight = _each(truncation.terms, task, theta, cut, inverse), task.samples.rows.weight
    with np.errstate(all="ignore"):
        pull = terms.score - terms.centre
        step, drift, inverse = _scoring(task.problem.space, theta, pull, terms)
        # A kink makes the steps swing to and fro for ever, unless they shrink.
        swing = np.vecdot(pull, last) / _length(last, terms.information) ** 2
        rate = rate * np.where(swing < -0.5, 0.5, 1.0)
        step = step * rate[:, None]
        length = _length(step, terms.information)
        new_cut = typical_cut(terms.moments / terms.weight[:, None], level)
        # A score is far from mean 0 where its parameter moves the edge of the support.
        variance = np.diagonal(terms.information, axis1=1, axis2=2)
        regular = (terms.centre**2 <= terms.weight[:, None] * (variance + 1e-20)).all(1)
    fine, fewest = np.isfinite(length + new_cut) & regular, np.minimum(task.keep, weight.sum(1) / 2)
    # The scale must not close in on a cluster of ties, so the cut widens to hold half.
    if np.any(few := fine & (terms.weight < fewest)):
        edge = weighted_quantile(_each(truncation.falls, task, theta), weight, fewest)
        floor, step = either(few, (edge, np.zeros_like(step)), (floor, step))
    new_cut = np.maximum(
        new_cut * (1 + (_FINAL if level == _USUAL else _FIRST) * _crowding(task)), floor
    )
    going = fine & ((length > precision) | few | (count < 2))
    theta, cut = either(going, (theta + step, new_cut), (theta, cut))
    found = Reweighted(theta, cut, drift, fine & (length < 0.1), terms)
    return _Scoring(found, step, inverse, rate, floor, going)


def _length(step: np.ndarray, metric: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...a,...ab,...b->...", step, metric, step))


def _scoring(
    space: Space, theta: np.ndarray, pull: np.ndarray, terms: TaperedSums
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The step, the sign in which each coordinate has run to its limit, and J⁻¹."""
    each = terms.information / terms.weight[:, None, None]
    inverse = inverted(terms.information, np.zeros(theta.shape, bool))
    step = np.einsum("mab,mb->ma", inverse, pull)
    diagonal = np.diagonal(each, axis1=1, axis2=2)
    # Where a logarithm's information fades, its step is cut short and the others are found afresh.
    running = space.unitless & (np.abs(step) > _LONGEST_UNITLESS) & (diagonal < 0.05)
    drift = np.sign(step) * (running & (diagonal < _FADED) & (step * theta > 0))
    if np.any(running):
        inverse = inverted(terms.information, running)
        own = _LONGEST_UNITLESS * np.sign(step) * (running & (drift == 0))
        rest = pull - np.einsum("mab,mb->ma", terms.information, own)
        step = own + np.einsum("mab,mb->ma", inverse, rest)
    length = _length(step, each) / np.sqrt(space.dimension)
    return step * np.minimum(_LONGEST / length, 1)[:, None], drift, inverse


def errors(members: Members, point: Point, found: Reweighted) -> Errors:
    """Each member's sandwich, with what its rows' leverages take from it put back."""
    terms, rows = found.terms, representatives(members)
    inverse, middle = inverted(terms.information, point.held), terms.meat + terms.absorbed
    inverse = inverse if found.shrink is None else inverse @ found.shrink
    spread = Spread(jacobians(point), inverse, middle, terms.meat, np.zeros(len(inverse)))
    return errors_of(point, rows, spread, "sandwich of the reweighted fit")


def _tapered_sums(static: tuple[Space, bool], block: Rows, point: Any, cut: Array) -> Any:
    """Σ w and Σ ws; and, if asked for, the second derivatives with weights w²."""
    (space, second), (theta, fixed, origin) = static, point
    own, rows = block_weights(space, block, theta, fixed, origin, cut), origin.centred(block)

    def sums(power: int, order: int) -> Any:
        weighted = rows._replace(weight=rows.weight * own**power)
        return likelihood_sums(space, weighted, theta, fixed, order)

    return sums(1, 1), sums(2, 3) if second else None


def on_all_rows(task: TrimmedRows, found: Reweighted, source: Source) -> Reweighted:
    """Go on from the solution for a sample, with one pass a step.

    The model's expectations cost too much to take at every row, so they come from the sample. It
    misjudges the share of a rare category, which the ratio of the two curvatures puts right.
    """
    problem, sample = task.problem, task.samples.take(0)
    space, theta, held, terms = problem.space, found.theta[0], found.drift != 0, found.terms
    cut, meat = found.cut, None
    rarity, offset, last = np.ones(len(theta)), np.zeros(len(theta)), np.inf
    for count in range(_MOST_PASSES):
        terms = _each(truncation.terms, task, theta[None], cut, inverted(terms.information, held))
        point, second = (theta, problem.fixed, sample.origin), count == 1 and bool(source.per_row)
        first, whole = source.sum(_tapered_sums, (space, second), point, cut[0])
        share = terms.weight[0] / first.weight
        if second:
            own = MemorySource(sample.rows, source.layout, Labels())
            centred = theta, problem.fixed, jax.tree.map(np.zeros_like, sample.origin)
            part = own.sum(_tapered_sums, (space, True), centred, cut[0])[1]
            small, large = (each.hessian if problem.smooth else each.meat for each in (part, whole))
            shrink, meat = small @ inverted(large, held[0]), whole.meat[None]
            with np.errstate(all="ignore"):
                excess = np.diag(small) / np.diag(large) / share
            rarity = np.where(excess > _OVERSAMPLED, excess, 1)
            if not is_normal(space.model):  # a normal's expectations are the same at every row
                better = _mean_centre(task, source, theta, cut)
                offset = (better - terms.centre[0] / terms.weight[0]) * (rarity == 1)
        elif meat is None:
            shrink = share * np.eye(len(theta))
        centre = first.weight * (terms.centre[0] / terms.weight[0] / rarity + offset)
        step = inverted(terms.information, held)[0] @ shrink @ (-first.gradient - centre)
        theta = theta + step
        # In standard errors. The next step would shrink by as much again.
        length = _length(step, terms.information[0]) / np.sqrt(share * len(theta))
        if count and not length * min(length / last, 1) > 0.05:
            break
        last = length + 1e-300
    terms = terms._replace(meat=terms.meat / share if meat is None else meat)
    return Reweighted(
        theta[None],
        cut,
        found.drift,
        np.array([length < 1 or length**2 < 0.05 * last]),
        terms,
        shrink,
    )


def _mean_centre(
    task: TrimmedRows, source: Source, theta: np.ndarray, cut: np.ndarray
) -> np.ndarray:
    """The mean of a over enough rows that its error is small beside the estimate's."""
    size = max(bucket(source.count // _THINNING), task.length)
    if size > MOST_SORTED:
        point = theta, task.problem.fixed, task.samples.take(0).origin
        centre, weight = source.sum(_thinned_centre, task.problem.space, point, cut[0])
        return centre / weight
    larger = resized(task, source.sample(size, task.problem.seed), 1.0)
    terms = _each(truncation.terms, larger, theta[None], cut, np.zeros((1, *theta.shape * 2)))
    return terms.centre[0] / terms.weight[0]


def _thinned_centre(space: Space, block: Rows, point: Any, cut: Array) -> tuple[Array, Array]:
    """Σ wa and Σ w over some of a block. An odd stride keeps in step with no periodic design."""
    (theta, fixed, origin), length = point, len(block.weight)
    rows = origin.centred(block.take(np.arange(length // _THINNING) * (_THINNING + 1) % length))
    member = rows.take(None), theta[None], fixed, cut[None], np.zeros((1, *theta.shape * 2))
    terms = truncation.terms(space, *member)
    return terms.centre[0], terms.weight[0]
