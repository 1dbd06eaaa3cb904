"""The procedure for a minimum Hellinger distance.

The distance is 2 − 2∫√f√ĝ. On a rule's nodes the integral is a weighted sum of √f, which is the
data term of a density power divergence at α = ½. So the usual descent minimises it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from l2ejax.compiling import program
from l2ejax.criteria.hellinger import Hellinger
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.data.rows import Rows, bucket
from l2ejax.data.source import Source
from l2ejax.errors import FitError, InputError
from l2ejax.fitting.procedures import Estimates
from l2ejax.inference.covariance import Errors
from l2ejax.inference.hellinger import hellinger_errors
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.results.fit import Fit
from l2ejax.search.checks import accurate, refinement
from l2ejax.search.descent import Lanes, descend
from l2ejax.search.diagnosis import endings
from l2ejax.search.given import natural_values
from l2ejax.search.minima import SOUND_SHARE, chosen, distinct, drift, valid
from l2ejax.search.problem import Minimum, Problem, Solution
from l2ejax.search.samples import Samples, prepare
from l2ejax.search.smoothing import Smoothed, default_bandwidth, smoothed
from l2ejax.search.starts import starts
from l2ejax.solvers.status import Status

MOST_ROWS = 100_000
_POWER = 0.5
_FINENESS, _KINK_FINENESS = 3, 48
_GOLDEN = (5**0.5 - 1) / 2
_BIAS = "The estimates and their intervals describe the data smoothed by the kernel."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HellingerFit(Fit):
    """A `Fit` by `Hellinger`. Its `objective` is ∫(√f − √ĝ)², and its `weights` are √(f/max f)."""

    moves: np.ndarray

    def _row_moves(self) -> Iterator[np.ndarray]:
        yield self.moves


class _Search(NamedTuple):
    estimate: Smoothed
    nodes: Samples
    lanes: Lanes
    """Their `value` is the distance, and their `share` the squared affinity."""


def fit_by(problem: Problem, source: Source, criterion: Hellinger, given: Params) -> HellingerFit:
    ends, space = _support(problem, source.per_row), problem.space
    if source.count > MOST_ROWS:
        raise InputError(
            f"Hellinger holds a kernel estimate of all rows, so it takes at most {MOST_ROWS:,}, "
            f"and `y` has {source.count:,}. Use the default criterion, or fit a sample."
        )
    rows = source.sample(source.count, problem.seed).padded(bucket(source.count))
    samples = prepare(space, rows.take(None))
    bandwidth = _bandwidths(samples, criterion)
    if not bandwidth[0] > 0:
        raise InputError("Nearly all of `y` is one value, so no `bandwidth` suits it. Give one.")
    found = _search(problem, samples, bandwidth, ends)
    if problem.smooth and _is_stuck(problem, found.lanes)[0]:
        problem = replace(problem, smooth=False)
        found = _search(problem, samples, bandwidth, ends)
    minima = distinct(problem, found.lanes, found.nodes, valid(problem, found.lanes))
    origin = samples.take(0).origin
    if not minima:
        raise FitError(
            f"The Hellinger distance has no minimum at bandwidth {bandwidth[0]:.3g}. Check that "
            "`y` lies in the model's support, or try another `bandwidth` or a simpler model. "
            + endings(problem, samples, found.lanes.status, found.lanes.theta, found.lanes.score)
        )

    def minimum(lane: Lanes, twins: np.ndarray) -> Minimum:
        natural, running = lane.natural, drift(problem, lane.status, lane.step)
        if running.any():
            natural = natural_values(space, lane.theta + 1e3 * running, problem.fixed, origin)
        params = space.unflatten(np.asarray(natural))
        hits = int(twins.sum())
        return Minimum(params, float(lane.value), hits, source.count, lane.share > SOUND_SHARE)

    best = minima[0][0]
    running = drift(problem, best.status, best.step)
    solution = Solution(
        replace(criterion, bandwidth=bandwidth[0]),
        Objective(space),
        Setting(problem.fixed, np.float64(_POWER), best.level),
        best.theta,
        origin,
        tuple(minimum(*each) for each in minima),
        found.lanes.status.size,
        "boundary" if running.any() else "converged",
        running,
        problem.smooth,
        notes=(_BIAS,),
    )
    if finer := refinement(problem, samples, solution):
        return fit_by(finer, source, criterion, given)
    errors, moves = (
        Errors.unavailable(space, "as the density has a kink: use `bootstrap`"),
        np.empty(0),
    )
    if problem.smooth:
        point = best.theta[None], running[None] != 0
        errors, moves = hellinger_errors(problem, samples, found.estimate, *point)
        errors, moves = errors.member(0), moves[0, np.argsort(samples.order[0])[: source.count]]
    return HellingerFit(problem, solution, errors, source, source.labels, given, moves=moves)


def fit_batch(problem: Problem, rows: Rows, criterion: Hellinger) -> Estimates | None:
    """The members whose best minimum is smooth and interior."""
    ends, samples = _support(problem, tuple(rows.known)), prepare(problem.space, rows)
    if not problem.newton:
        return None
    bandwidth = _bandwidths(samples, criterion)
    usable = bandwidth > 0
    estimate, nodes, lanes = _search(problem, samples, np.where(usable, bandwidth, 1), ends)
    lane = chosen(problem, lanes, nodes)
    best = Lanes(*(array[np.arange(len(lane)), lane] for array in lanes))
    settled = usable & (best.status == Status.CONVERGED) & np.isfinite(best.score)
    held = np.zeros(best.theta.shape, bool)
    errors, _ = hellinger_errors(problem, samples, estimate, best.theta, held)
    settled &= ~_is_stuck(problem, lanes)
    settled &= accurate(problem, Objective(problem.space), samples, best.theta, 0.0)
    return Estimates(settled, best.natural, errors.covariance, errors.dof, best.value)


def _bandwidths(samples: Samples, criterion: Hellinger) -> np.ndarray:
    if criterion.bandwidth is None:
        return default_bandwidth(samples.rows)
    return np.full(len(samples.order), criterion.bandwidth)


def _support(problem: Problem, per_row: tuple[str, ...]) -> np.ndarray:
    """The ends of the support, once the model is known to suit a kernel estimate."""
    space = problem.space

    def refuse(reason: str) -> InputError:
        return InputError(
            f"Hellinger compares one density with a kernel estimate, so it does not suit "
            f"{space.model!r} here: {reason}. Use the default criterion, or Trimmed()."
        )

    if space.model.discrete or space.layout.event:
        raise refuse("y must be a single continuous value")
    if space.model.circular:
        raise refuse("y is an angle, and the kernel does not wrap")
    if per_row:
        raise refuse("with `X`, or a `fixed` value for each row, the rows have different densities")
    if problem.limited:
        raise refuse("it takes no `solver`, and only a model with few parameters")
    here, there = np.asarray(_outline(space, problem.fixed))
    if here[2] != there[2]:
        raise refuse("its mass is free")
    if not np.array_equal(here, there):
        raise refuse("its support moves with its parameters")
    return here[:2]


@program(static_argnums=0)
def _outline(space: Space, fixed: Params) -> Array:
    """The ends of the support and the log of the mass, at two values of the parameters."""
    both = [fixed | space.constrain(jnp.full(space.size, value)) for value in (0.0, 1.0)]
    return jnp.array([[*space.model.bounds(each), space.model.log_mass(each)] for each in both])


def _search(problem: Problem, samples: Samples, bandwidth: np.ndarray, ends: np.ndarray) -> _Search:
    rows, space = samples.rows, problem.space
    fineness = _FINENESS if problem.smooth else _KINK_FINENESS
    estimate = smoothed(rows, bandwidth, ends - samples.origin.y[:, None], fineness)
    weight = estimate.widths * np.sqrt(estimate.density * bandwidth[:, None])
    mass = weight.sum(1, keepdims=True)
    # The search's tolerances read the total weight as the size of the sample.
    weight *= rows.weight.sum(1, keepdims=True) / np.where(mass > 0, mass, 1)
    every = np.ones(weight.shape, bool)
    nodes = samples._replace(
        rows=Rows(estimate.nodes * bandwidth[:, None], {}, weight), ordinary=every
    )

    theta = starts(problem, _jittered(samples, bandwidth), "all").theta
    objective = Hellinger().objective(space)
    lanes = descend(problem, objective, nodes, theta, _POWER)
    with np.errstate(all="ignore"):
        affinity = mass * np.exp(_POWER * lanes.level) * (2 - lanes.value) / 3
        # A density that has shrunk onto one node is no longer integrated by the rule.
        score = np.where(affinity < 1 + 1e-3, -2 * np.log(affinity), np.nan)
    return _Search(
        estimate, nodes, lanes._replace(score=score, value=2 - 2 * affinity, share=affinity**2)
    )


def _jittered(samples: Samples, bandwidth: np.ndarray) -> Samples:
    """A sample from the kernel estimate, so that starts are as wide as it is."""
    rows = samples.rows
    noise = ndtri((0.5 + _GOLDEN * np.arange(rows.y.shape[1])) % 1)
    rows = rows._replace(y=rows.y + bandwidth[:, None] * noise)
    order = np.argsort(np.where(rows.weight > 0, rows.y, np.inf))
    return samples._replace(rows=rows.take((np.arange(len(order))[:, None], order)))


def _is_stuck(problem: Problem, lanes: Lanes) -> np.ndarray:
    """Per member, whether Newton's method stalled below every minimum, as it does at a kink."""
    best = np.where(valid(problem, lanes), lanes.score, np.inf).min(1, keepdims=True)
    return ((lanes.status == Status.STALLED) & (lanes.score < best - 1e-6)).any(1)
