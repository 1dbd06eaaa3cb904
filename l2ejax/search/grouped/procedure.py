"""From a fit that ignores the groups to the default's, or to maximum likelihood.

The default starts from Huber's estimate, which is convex, with little say for rows that are far out
in X. It then judges each row by the others of its groups, and each random effect by the other
levels. Last it holds those weights, so that the end is that of a weighted likelihood.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.designs.groups import Grouping
from l2ejax.search import remote
from l2ejax.search.grouped.family import Expectations, Observed
from l2ejax.search.grouped.leverage import Leverage, is_remote, measured, unfitted, varying
from l2ejax.search.grouped.scoring import FLOOR, Beliefs, Estimates, Round, Scoring
from l2ejax.search.grouped.weights import CUT, LARGEST, Taper, as_normal, huber
from l2ejax.search.quantiles import weighted_quantile

MOST_ROUNDS = 300
_HELD_ROUNDS, _START_ROUNDS, _JUDGED_ROUNDS, _FREE_ROUNDS = 10, 40, 15, 4
_FITTED = 1e-6
_MOSTLY = 0.75
"""Remote rows are tried only if the others predict this share of them."""
_BELIEVED = 0.6
"""About the mean weight of a row under a cautious fit, which the rule for remote rows assumes."""
_SLOWEST, _FASTEST = 0.02, 1.8
_OUTSIDERS = 0.3
"""The say in the start of a row that is remote from all of the others. In its own group it then
needs a majority of over three to one."""
_SETTLED = 0.01, 1e-5, 1e-4
"""For each row: the start's squared step in typical residuals; and the squared change in weight,
at first and once it is damped. In long data a few rows take turns for ever."""
_TOLERANCES = (1e-9, 1e-4), (1e-13, 0.0)
"""A bound a·n + b on the last step's square, in standard errors: by default, and otherwise."""


class Weighed(NamedTuple):
    last: Round
    beliefs: Beliefs
    weights: np.ndarray
    level_weights: list[np.ndarray]
    """As they are reported, with zeros."""
    converged: bool
    robust: bool


def likelihood(scoring: Scoring, point: Estimates) -> Weighed:
    beliefs = Beliefs(np.ones(len(point.eta)), [np.ones(each.count) for each in scoring.groupings])
    if scoring.random:  # beside the pooled scale, which holds the effects, Σ would look like 0
        point = _settled(scoring, point, beliefs)
    last, converged = _converged(scoring, point, beliefs, _TOLERANCES[1])
    return Weighed(last, beliefs, *beliefs[:2], converged, robust=False)


def default(scoring: Scoring, pooled: Estimates) -> Weighed:
    """Large counts are tried apart from the rows that are remote in X, which may be wrong."""
    judge, point, beliefs = _started(scoring, pooled)
    allowed = ~judge.apart
    found, earned = judge(point, beliefs, allowed)
    for tried in judge.leverage.large, judge.leverage.apart:
        frequency = scoring.frequency * tried
        if frequency @ earned <= _MOSTLY * frequency.sum():
            continue
        last, beliefs = found.last, found.beliefs
        wider = beliefs._replace(rows=np.maximum(beliefs.rows, earned * tried))
        every, then = judge(_restart(scoring, last.point, pooled, wider), wider, allowed | tried)
        root = np.linalg.cholesky(last.system.information / beliefs.taper.dispersion)
        change = (every.last.point.coef - last.point.coef) @ root
        if remote.may_return(_BELIEVED + 0 * change, change, len(root)):
            found, earned, allowed = every, then, allowed | tried
    point, (beliefs, weights, level_weights) = found.last.point, found[1:4]
    del found  # a round holds several copies of X
    last, converged = _converged(scoring, point, beliefs, _TOLERANCES[0])
    return Weighed(last, beliefs, weights, level_weights, converged, robust=True)


def _settled(scoring: Scoring, point: Estimates, beliefs: Beliefs) -> Estimates:
    """After some rounds in which the weights and the covariances are held."""
    for _ in range(_HELD_ROUNDS):
        point = (last := scoring(point, beliefs)).point
        if last.moved + last.change @ last.change < _SETTLED[0] * scoring.frequency.sum():
            break
    return point


def _restart(scoring: Scoring, point: Estimates, pooled: Estimates, beliefs: Beliefs) -> Estimates:
    """Under a link, the mean at a remote row may be so vast that the pooled fit is nearer."""
    if not scoring.family.linked:
        return point
    other = point._replace(coef=pooled.coef, effects=pooled.effects, eta=pooled.eta)
    here, there = (scoring.family.observed(each.eta, each.phi).log_f for each in (point, other))
    gain = np.sum(scoring.frequency * beliefs.rows * (there - here), where=beliefs.rows > FLOOR)
    return _settled(scoring, other, beliefs) if gain > 0 else point


@dataclass(frozen=True)
class _Judge:
    """The rounds in which the weights change."""

    scoring: Scoring
    floor: np.ndarray
    """Each row's least weight."""
    leverage: Leverage
    telling: np.ndarray
    """The rows whose y is not the median, which most may share."""

    @cached_property
    def apart(self) -> np.ndarray:
        """Which rows are remote, in either way."""
        return self.leverage.apart | self.leverage.large

    def __call__(
        self, point: Estimates, beliefs: Beliefs, allowed: np.ndarray
    ) -> tuple[Weighed, np.ndarray]:
        """Also the weights that the rows earn. They have them only where `allowed`."""
        scoring, total = self.scoring, self.scoring.frequency.sum()
        weights = [beliefs.rows, *beliefs.levels]
        for number in range(_JUDGED_ROUNDS):
            last, before = scoring(point, beliefs), weights
            rows, taper = self._rows(_squares(scoring, last, point, beliefs))
            levels = map(_levels, scoring.levels(last), point.covariances, point.effects)
            weights, floors = map(
                list, zip((rows * allowed, self.floor * (rows + 0.01)), *levels, strict=True)
            )
            if number >= _FREE_ROUNDS:
                weights = list(map(_damped, before, weights))
            own, *held = map(np.maximum, weights, floors)
            held = [
                each * self._hold(g, own, allowed)
                for g, each in zip(scoring.groupings, held, strict=True)
            ]
            beliefs, last = Beliefs(own, held, taper), scoring.with_covariances(last, held)
            point, steady = last.point, last.change @ last.change < _SETTLED[0] * total
            of_rows, *of_levels = (each**2 for each in map(np.subtract, before, weights))
            changes = scoring.frequency @ of_rows / total, *map(np.mean, of_levels)
            if steady and max(changes) < _SETTLED[1 if number < _FREE_ROUNDS else 2]:
                break
        return Weighed(last, beliefs, weights[0], weights[1:], False, True), rows

    def _hold(self, grouping: Grouping, weights: np.ndarray, allowed: np.ndarray) -> Any:
        """A level that has lost all of its rows is let go, as they may agree on a wild effect."""
        if not grouping.random:
            return 1
        frequency = self.scoring.frequency
        kept, rows = grouping.totals(frequency * weights), grouping.totals(frequency * allowed)
        return np.where((kept < 0.01) & (rows > grouping.width + 1), 1e-3 * kept, 1)

    def _rows(self, squares: np.ndarray) -> tuple[np.ndarray, Taper]:
        """Their weights, under a taper that is fitted to those that are not remote."""
        scoring, family = self.scoring, self.scoring.family
        counted, squares = (
            scoring.frequency * ~(np.isnan(squares) | self.apart),
            np.nan_to_num(squares),
        )
        known_scale = family.discrete or family.objective.space.size == 1
        taper = Taper.fitted(squares, counted, self.telling, counts=known_scale)
        if not known_scale:
            spent = (
                scoring.x.shape[1]
                - sum(map(len, scoring.curves[0])) / 2
                + sum(each.size for each in scoring.groupings if not each.random)
            )
            taper = taper.allowing_for(counted.sum() - spent)
        if family.level:  # under a link, a long tail is part of the mean
            taper = taper._replace(corner=CUT)
        caught_up = taper._replace(dispersion=max(taper.dispersion, 1))  # as φ soon will have
        return taper(squares), caught_up


def _converged(
    scoring: Scoring, point: Estimates, beliefs: Beliefs, tolerance: tuple[float, float]
) -> tuple[Round, bool]:
    """The pace follows Aitken's rule, which damps a swing and hastens a crawl."""
    pace, before = 1.0, None
    for _ in range(MOST_ROUNDS):
        last = scoring.with_covariances(scoring(point, beliefs, pace), beliefs.levels, pace)
        point, change = last.point, last.change
        if last.moved + change @ change < np.polyval(tolerance, scoring.frequency.sum()):
            return last, True
        if before is not None and (turn := before - change).any():
            best = pace * (before @ turn) / (turn @ turn)
            best = best if best > 0 else min(2 * pace, 1)  # the steps grow, and do not swing
            pace = np.clip(best, max(pace / 3, _SLOWEST), _FASTEST)
        before = change
    return last, False


def _started(scoring: Scoring, point: Estimates) -> tuple[_Judge, Estimates, Beliefs]:
    """Huber's estimate."""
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
    for number in range(_START_ROUNDS):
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
        if number and max(last.moved / typical, lag) < _SETTLED[0] * frequency.sum():
            break
    spreads = list(map(_spread, scoring.groupings, point.effects, point.covariances))
    judge = _Judge(scoring, np.maximum(floor * leverage.say, 1e-250), leverage, telling)
    beliefs = Beliefs(weights * say * leverage.say, levels, bounded=True)
    return judge, point._replace(covariances=spreads), beliefs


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


def _squares(scoring: Scoring, last: Round, point: Estimates, beliefs: Beliefs) -> np.ndarray:
    """Each row's squared deviation from what the others predict; NaN if there are none."""
    family, expected, frequency = scoring.family, last.expected, scoring.frequency
    scores = frequency * beliefs.rows * (last.observed.scores[0] - expected.bias[0])
    share = 1 / np.maximum(frequency, 1)
    shift, spread = last.system.held_out(scores, last.point.effects, *beliefs[:2], share)
    eta = last.point.eta + np.nan_to_num(shift)
    if not family.level:
        expected = family.expected(eta, point.phi, beliefs.taper, beliefs.rows > 0.01)
    surprise = np.clip(expected.peak - family.observed(eta, point.phi).log_f, 0, LARGEST)
    squares = 2 * surprise / (1 + expected.information * spread)
    squares[np.isinf(spread) | family.at_atom] = np.nan
    return np.where(np.isnan(shift) | (surprise == LARGEST), LARGEST, squares)


def _levels(levels: Any, covariance: np.ndarray, effects: np.ndarray) -> tuple[Any, Any]:
    """The weights of a grouping's levels, and the least that each is to have."""
    if levels is None:
        return np.ones(len(effects)), 1.0
    squares, size = levels.squares(covariance), len(covariance)
    # Wild levels may have swollen Σ, but not the noise.
    normal = as_normal(squares, levels.squares(0 * covariance), size, len(squares) - 2)
    taper = Taper.fitted(normal, np.ones(len(normal)), counts=True)
    return taper(normal), FLOOR / (1 + squares)


def _damped(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """In a group of three, rows can take turns at being rejected. So in time they return slowly."""
    return np.where(new > old + 0.1, (old + new) / 2, new)
