"""The cautious α at which the default searches, and what it asks of the minima there."""

import math
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.execution.arrays import picked
from l2ejax.models.layers import mixture_of
from l2ejax.models.space import Space
from l2ejax.search.candidates import SOUND_SHARE, Candidates
from l2ejax.search.default.views import viewed
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import Samples
from l2ejax.search.weighted import finite_log_densities

_MEDIAN_SURPRISE = 0.2275
"""That of a normal: half the median of χ² with one degree of freedom."""
TOLERATED = 1.5
"""Counts may look this many times too variable by chance, or because some are outliers."""
_MOST_EXCESS = 1e8


class CautiousAlpha(NamedTuple):
    """One value for each member."""

    alpha: Any
    excess: Any
    """The counts' dispersion over what is `TOLERATED`, and at least 1. It has divided `alpha`."""
    possible: Any
    """The share of the rows that have a density."""

    def sound(self, share: Any) -> Any:
        """Whether a minimum that explains this share is a fit to the majority."""
        return share > SOUND_SHARE * self.possible[:, None]

    @property
    def dispersion(self) -> Any:
        return np.where(self.excess > 1, TOLERATED * self.excess, 1)


def first_alpha(space: Space, total: Any) -> Any:
    """min(0.5, 1.1/√d, n/(8q)): larger values implode in small or high-dimensional samples.

    A mixture needs twice the rows, as one component can implode while the others take its rows.
    """
    needed = 8 * space.size * (2 if mixture_of(space.model) else 1)
    return np.minimum(min(0.5, 1.1 / math.sqrt(space.dimension)), total / needed)


def cautious_alpha(
    problem: Problem, samples: Samples, starts: np.ndarray, total: np.ndarray
) -> CautiousAlpha:
    """Counts that vary more than any start allows would all be outliers, so α shrinks to match."""
    space, weight = problem.space, samples.rows.weight[:, None]
    alpha = first_alpha(space, total)
    inside = weight * np.isfinite(finite_log_densities(problem, samples, starts)).any(
        1, keepdims=True
    )
    excess = np.ones(len(alpha))
    if space.model.discrete:
        surprise = viewed(problem, Adaptive().objective(space), samples, starts, alpha).surprise
        median = weighted_quantile(surprise, inside, inside.sum(-1) / 2).min(1)
        excess = median / (_MEDIAN_SURPRISE * space.dimension * TOLERATED)
        # A coin, or a count that is nearly always 0, has this surprise however well it is fitted.
        coarse = 1.1 * space.dimension * np.log1p(alpha) / (2 * alpha)
        excess = np.clip(excess * (median > coarse), 1, _MOST_EXCESS)
    return CautiousAlpha(alpha / excess, excess, inside.sum((1, 2)) / weight.sum((1, 2)))


def rivals(first: CautiousAlpha, minima: Candidates) -> tuple[np.ndarray, np.ndarray]:
    """Of each member's minima, in order, the best sound one and the narrowest; and if it has any.

    The narrowest has the highest peak of those that explain half of the rows. The divergence is
    −log ∫f^(1+α)/α less a term in the share, and that term is taken back.
    """
    theta, nats, share = minima.theta, minima.nats, minima.share * (minima.hits > 0)
    alpha, sound = first.alpha[:, None], first.sound(share)
    with np.errstate(all="ignore"):
        height = -nats - np.log((1 + alpha) * share - alpha) / alpha
    best, narrow = sound.argmax(1), np.where(share > 0.5, height, -np.inf).argmax(1)
    pair = np.stack([best, np.where((share > 0.5).any(1), narrow, best)], 1)
    return picked(theta, pair), sound.any(1)
