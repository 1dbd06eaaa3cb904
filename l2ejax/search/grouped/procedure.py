"""From a fit that ignores the groups to the default's, or to maximum likelihood.

The default starts from Huber's estimate. It then judges each row by the others of its groups, and
each random effect by the other levels. Last it holds those weights, so that the end is that of a
weighted likelihood.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.designs.groups import Grouping
from l2ejax.search import remote
from l2ejax.search.grouped.scoring import FLOOR, Beliefs, Estimates, Round, Scoring
from l2ejax.search.grouped.start import SHORT_STEP, Start, started
from l2ejax.search.grouped.weights import CUT, LARGEST, Taper, as_normal

MOST_ROUNDS = 300
_HELD_ROUNDS, _JUDGED_ROUNDS, _FREE_ROUNDS = 10, 15, 4
_MOSTLY = 0.75
"""Remote rows are tried only if the others predict this share of them."""
_BELIEVED = 0.6
"""About the mean weight of a row under a cautious fit, which the rule for remote rows assumes."""
_MOST_PULL = 1e-3
"""A rejected row's, in deviations. Its least weight would otherwise bias a fit of slight noise."""
_SLOWEST, _FASTEST = 0.02, 1.8
_SETTLED = 1e-5, 1e-4
"""The mean squared change in weight, at first and once it is damped. In long data a few rows take
turns for ever."""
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
    judge = _Judge(scoring, start := started(scoring, pooled))
    allowed = ~judge.apart
    found, earned = judge(start.point, start.beliefs, allowed)
    for tried in start.leverage.large, start.leverage.apart:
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
        if last.moved + last.change @ last.change < SHORT_STEP * scoring.frequency.sum():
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
    start: Start

    @cached_property
    def apart(self) -> np.ndarray:
        """Which rows are remote, in either way."""
        return self.start.leverage.apart | self.start.leverage.large

    def __call__(
        self, point: Estimates, beliefs: Beliefs, allowed: np.ndarray
    ) -> tuple[Weighed, np.ndarray]:
        """Also the weights that the rows earn. They have them only where `allowed`."""
        scoring, total = self.scoring, self.scoring.frequency.sum()
        weights = [beliefs.rows, *beliefs.levels]
        for number in range(_JUDGED_ROUNDS):
            last: Any = None  # let the old round go before the next is made
            last, before = scoring(point, beliefs), weights
            rows, taper = self._rows(squares := _squares(scoring, last, point, beliefs))
            most = np.where(squares < LARGEST, _MOST_PULL / np.sqrt(squares), 1)
            floor = np.minimum(self.start.floor * (rows + 0.01), most)
            levels = map(_levels, scoring.levels(last), point.covariances, point.effects)
            weights, floors = map(list, zip((rows * allowed, floor), *levels, strict=True))
            if number >= _FREE_ROUNDS:
                weights = list(map(_damped, before, weights))
            own, *held = map(np.maximum, weights, floors)
            held = [
                each * self._hold(g, own, allowed)
                for g, each in zip(scoring.groupings, held, strict=True)
            ]
            beliefs, last = Beliefs(own, held, taper), scoring.with_covariances(last, held)
            point, steady = last.point, last.change @ last.change < SHORT_STEP * total
            of_rows, *of_levels = (each**2 for each in map(np.subtract, before, weights))
            changes = scoring.frequency @ of_rows / total, *map(np.mean, of_levels)
            if steady and max(changes) < _SETTLED[number >= _FREE_ROUNDS]:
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
        taper = Taper.fitted(squares, counted, self.start.telling, counts=known_scale)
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
        last: Any = None  # let the old round go before the next is made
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
