"""Huber's estimate of a grouped regression, which is convex. Rows far out in X have little say."""

from typing import Any, NamedTuple

import numpy as np

from l2ejax.designs.groups import Grouping
from l2ejax.search.grouped.family import Expectations, Observed
from l2ejax.search.grouped.leverage import Leverage, is_remote, measured, unfitted, varying
from l2ejax.search.grouped.scoring import FLOOR, Beliefs, Estimates, Scoring
from l2ejax.search.grouped.weights import Taper, huber
from l2ejax.search.quantiles import weighted_quantile

SHORT_STEP = 0.01
"""For each row, the square of a step in typical residuals that leaves a rough fit settled."""
_MOST_ROUNDS = 40
_FITTED = 1e-6
"""A residual with no more of its row's noise is 0 but for shrinkage."""
_OUTSIDERS = 0.3
"""The say of a row that is remote from all of the others. In its own group it then needs a majority
of over three to one."""


class Start(NamedTuple):
    point: Estimates
    beliefs: Beliefs
    floor: np.ndarray
    """Each row's least weight."""
    leverage: Leverage
    telling: np.ndarray
    """The rows whose y is not the median, which most may share."""


def started(scoring: Scoring, point: Estimates) -> Start:
    family, frequency = scoring.family, scoring.frequency
    columns = measured(scoring.x, scoring.curves[0])
    expected = family.expected(point.eta, point.phi, Taper(), frequency > 0)
    weights, distance = _huber(scoring, family.observed(point.eta, point.phi), expected)
    floor, say = FLOOR * weights**2, np.where(is_remote(distance, frequency), _OUTSIDERS, 1)
    others = np.hstack([scoring.x[:, :0], *family.designs.values()])
    of_x = Leverage.of(others, others, measured(others, scoring.curves[1]), frequency)
    of_x = of_x.joined(Leverage.of(scoring.x, scoring.x, columns, frequency))
    leverage = of_x = of_x.with_slopes(scoring.groupings, frequency)
    levels = [np.ones(each.count) for each in scoring.groupings]
    telling = family.y != weighted_quantile(family.y, frequency, frequency.sum() / 2)
    left = 1.0 if family.discrete else unfitted(scoring.groupings, frequency) * telling
    for number in range(_MOST_ROUNDS):
        last = scoring(point, Beliefs(weights * say * leverage.say, levels, bounded=True))
        if scoring.groupings and not number:
            own = varying(scoring.x, scoring.groupings)
            within = Leverage.of(own * last.system.within, own * scoring.x, columns, frequency)
            of_x = of_x.joined(within)
        leverage = (
            of_x.with_counts(last.expected.information, frequency) if family.discrete else of_x
        )
        point, (weights, distance) = last.point, _huber(scoring, last.observed, last.expected, left)
        # Counts leave many effects near 0, beside which the others would lose their priors.
        levels = [_huber_of_levels(each, float(family.discrete)) for each in point.effects]
        typical = np.mean((weights * last.observed.scores[0]) ** 2 / last.expected.information)
        # The smoothness is chosen next, and that needs the scale.
        lag = last.change @ last.change * any(scoring.curves)
        if number and max(last.moved / typical, lag) < SHORT_STEP * frequency.sum():
            break
    spreads = list(map(_spread, scoring.groupings, point.effects, point.covariances))
    floor = np.maximum(floor * leverage.say, 1e-250)
    beliefs = Beliefs(weights * say * leverage.say, levels, bounded=True)
    return Start(point._replace(covariances=spreads), beliefs, floor, leverage, telling)


def _huber_of_levels(effects: np.ndarray, least: float = 0.0) -> np.ndarray:
    return huber(np.linalg.norm(effects, axis=1), np.ones(len(effects)), least)[0]


def _spread(grouping: Grouping, effects: np.ndarray, first: Any) -> Any:
    """The covariance of effects that are hardly shrunk, and so rather too large."""
    if not grouping.random:
        return first
    weights = _huber_of_levels(effects)
    found = effects.T @ (effects * weights[:, None] ** 2) / (weights @ weights)
    return found * grouping.covaries + 1e-8 * first


def _huber(
    scoring: Scoring, observed: Observed, expected: Expectations, left: Any = 1.0
) -> tuple[np.ndarray, ...]:
    """From Pearson's residuals. A count of one is never far out, however rare it is.

    Args:
        left: The share of each row's noise that its residual holds. With none it shows no scale.
    """
    discrete, shows = scoring.family.discrete, left > _FITTED
    variances = (expected.information + discrete) * np.where(shows, left, 1)
    sizes = np.where(observed.log_f > -np.inf, abs(observed.scores[0]) / np.sqrt(variances), np.inf)
    return huber(sizes, scoring.frequency * shows, float(discrete))
