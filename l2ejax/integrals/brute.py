"""Slow, plain integration in NumPy. It shares no method with the fast rules, which it checks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from l2ejax.integrals.gauss_hermite import scattered

LogDensity = Callable[[np.ndarray], np.ndarray]

_MOST_TERMS = 2**21
_MOST_PANELS = 4096


class Grid(NamedTuple):
    """Points, in order if they are numbers, with their weights and log densities."""

    y: np.ndarray
    weight: np.ndarray
    log_f: np.ndarray
    doubt: np.ndarray
    """For each point, the share of its term by which the sum may be off."""
    random: bool = False
    """Whether those errors are independent."""

    @classmethod
    def sampled(cls, y: np.ndarray, weight: np.ndarray, log_f: np.ndarray) -> "Grid":
        """Points of an importance sample, whose sum is trusted to three standard errors."""
        return cls(y, weight, log_f, np.full(len(y), 3.0), random=True)

    def defined(self) -> "Grid":
        """The grid with no mass where the log density is NaN or +inf."""
        return self._replace(log_f=np.where(self.log_f < np.inf, self.log_f, -np.inf))

    def integral(self, power: float) -> tuple[float, float]:
        """log ∫f^power, and a bound on the error of that logarithm."""
        top = self.log_f.max()
        terms = self.weight * np.exp(power * (self.log_f - top))
        error = np.linalg.norm(terms * self.doubt, 2 if self.random else 1)
        return float(power * top + np.log(terms.sum())), float(error / terms.sum())

    def probabilities(self) -> np.ndarray:
        """Each point's share of the mass."""
        terms = self.weight * np.exp(self.log_f - self.log_f.max())
        return terms / terms.sum()


def over_counts(log_f: LogDensity, draws: np.ndarray, low: float, high: float) -> Grid:
    """Every term, out to where they vanish or become too many."""
    margin = 64 + 2 * np.ptp(draws)
    while True:
        first = max(low, np.floor(draws.min() - min(margin, _MOST_TERMS / 4)))
        k = np.arange(first, min(high, draws.max() + margin, first + _MOST_TERMS) + 1)
        levels = log_f(k)
        if k[-1] == high or len(k) > _MOST_TERMS or not levels[-1] > np.nanmax(levels) - 45:
            doubt = np.zeros(len(k))
            doubt[-1] = 0 if k[-1] == high else 10 * len(k)
            return Grid(k, np.ones(len(k)), levels, doubt)
        margin *= 8


def over_interval(log_f: LogDensity, draws: np.ndarray, low: float, high: float) -> Grid:
    """Panels between the draws, graded towards the ends, and halved until halving does nothing."""
    draws = np.sort(draws[(low < draws) & (draws < high)])
    edges = [draws[:: max(len(draws) // 128, 1)], draws[-1:]]
    centre, steps = np.median(draws), 2.0 ** np.arange(200)
    for end, last, sign in ((low, draws[0], -1), (high, draws[-1], 1)):
        if np.isfinite(end):
            distance = abs(centre - end) / np.append(steps, steps * 2.0**200)
            edges.append(end - sign * distance[distance > 1e-14 * abs(end)])
        else:
            edges.append(last + sign * np.ptp(draws) / 100 * steps)
    cuts = np.unique(np.concatenate(edges))
    nodes, weights = np.polynomial.legendre.leggauss(7)

    def rule(cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        half = np.diff(cuts)[:, None] / 2
        y = (cuts[:-1, None] + half * (1 + nodes)).ravel()
        return y, (half * weights).ravel(), log_f(y)

    def masses(weight: np.ndarray, levels: np.ndarray, panels: int) -> np.ndarray:
        return np.nan_to_num(weight * np.exp(levels), posinf=0).reshape(panels, -1).sum(1)

    for _ in range(40):
        middles = (cuts[:-1] + cuts[1:]) / 2
        y, weight, levels = rule(np.sort(np.append(cuts, middles)))
        fine = masses(weight, levels, len(middles))
        change = np.abs(fine - masses(*rule(cuts)[1:], len(middles)))
        rough = change > 1e-12 * fine.sum()
        if not rough.any() or len(cuts) > _MOST_PANELS:
            break
        cuts = np.unique(np.append(cuts, middles[rough]))
    doubt = change / np.maximum(fine, 1e-300)
    doubt[[0, -1]] = 200  # for what lies beyond
    return Grid(y, weight, levels, np.repeat(doubt, 2 * len(nodes)))


def over_space(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights from a heavy-tailed law that has the bulk of the draws' shape."""
    draws = draws[np.isfinite(draws).all(1)]
    centre = np.median(draws, axis=0)
    distance = np.abs((draws - centre) / np.quantile(np.abs(draws - centre), 0.9, axis=0)).max(1)
    bulk = draws[distance <= np.quantile(distance, 0.95)]
    root = np.linalg.cholesky(np.atleast_2d(np.cov(bulk.T)))
    points, log_weights = scattered(len(centre))
    return bulk.mean(0) + points @ root.T, np.exp(log_weights) * np.diag(root).prod()
