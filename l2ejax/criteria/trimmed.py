"""Weighted trimmed likelihood (Hadi and Luceño 1997; Vandev and Neykov 1998)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.errors import InputError
from l2ejax.inputs.tables import as_numbers

_MOST_RANKS = 2**17
"""A function of rank is asked for no more values. Between them it counts as constant."""


class Ranks(NamedTuple):
    """How weight is shared among the kept rows, from the best fitted (0) to the last kept (1)."""

    position: np.ndarray
    mass: np.ndarray
    """The share of the weight that lies before each position. It is linear between them."""
    rising: bool = False
    """Whether some rank weighs more than a better one, which concentration steps cannot handle."""
    last: bool = False
    """Whether the last kept row has all of the weight."""

    @property
    def flat(self) -> bool:
        return len(self.position) == 2 and not self.last

    def between(self, through: np.ndarray) -> np.ndarray:
        """The weight of each of a run of rows, from the positions at which they end."""
        return np.diff(np.interp(through, self.position, self.mass), prepend=0.0)

    def shares(self, loss: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """Each row's share of the weight, along the last axis, where so much of it is `kept`."""
        if self.last:
            return 1.0 * (np.arange(loss.shape[-1]) == loss.argmax(-1, keepdims=True))
        order = np.argsort(loss, stable=True)
        through = np.take_along_axis(kept, order, -1).cumsum(-1)
        return np.take_along_axis(self.between(through / through[..., -1:]), np.argsort(order), -1)


EQUAL = Ranks(np.array([0.0, 1.0]), np.array([0.0, 1.0]))


@dataclass(frozen=True)
class Trimming(Criterion):
    """A criterion that counts only the `keep` rows of highest density."""

    keep: int | float | None = None
    _: KW_ONLY
    scale_ratio: float = 20.0
    tuning: ClassVar[str] = "keep"
    name: ClassVar[str]

    def __post_init__(self) -> None:
        if not isinstance(self.scale_ratio, Real) or not self.scale_ratio > 1:
            raise InputError(f"`scale_ratio` must be a number above 1, not {self.scale_ratio!r}.")
        if self.keep is None:
            return
        keep = np.asarray(self.keep).item() if np.ndim(self.keep) == 0 else self.keep
        if isinstance(keep, bool) or not isinstance(keep, Real):
            raise TypeError(f"`keep` must be a number of rows, a share or None, not {keep!r}.")
        if not (int(keep) >= 1 if isinstance(keep, Integral) else 0 < float(keep) <= 1):
            raise InputError(
                f"`keep` must be a number of rows (an int, from 1) or a share (a float above 0 "
                f"and at most 1), not {keep!r}."
            )
        object.__setattr__(self, "keep", keep)

    @property
    def own_keep(self) -> int | float | None:
        """The count or share that the arguments ask for, if they do."""
        return self.keep

    def ranks(self, keep: int) -> Ranks:
        """The weights of the ranks 1 to `keep`."""
        return EQUAL

    def describe(self) -> str:
        return self.name if self.keep is None else f"{self.name}, keep = {self.keep:,}"


@dataclass(frozen=True)
class Trimmed(Trimming):
    """Minimise Σ wᵢ·ℓ₍ᵢ₎ / Σ wᵢ over i ≤ k, where ℓ₍₁₎ ≤ ℓ₍₂₎ ≤ … are the rows' −log f.

    This is equation 6 of Vandev and Neykov. With equal weights it is least trimmed squares for a
    normal regression, and the minimum covariance determinant for a multivariate normal.
    `Fit.raw` is the bare optimum, and `Fit.params` is consistent and reweighted.

    Args:
        keep: k, as a number of rows (int) or a share (float). None gives ⌊(n + d)/2⌋ for a model
            of fullness d, the highest breakdown point; a mixture keeps 90%.
        rank_weights: The wᵢ, best-fitted row first: an array, or a function of the rank, from 1.
            Without `keep`, an array keeps the rows up to its last positive weight.
        scale_ratio: In a mixture, the largest ratio allowed between two components' scales.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> fit = l2.fit(l2.Normal(), time, criterion=l2.Trimmed(keep=64))
        >>> np.delete(time, fit.kept)
        array([-44.,  -2.])
    """

    rank_weights: Any = None
    name: ClassVar[str] = "trimmed likelihood"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank_weights is not None and not callable(self.rank_weights):
            object.__setattr__(self, "rank_weights", tuple(_checked(self.rank_weights).tolist()))

    @property
    def own_keep(self) -> int | float | None:
        if self.keep is None and isinstance(self.rank_weights, tuple):
            return int(np.flatnonzero(self.rank_weights)[-1]) + 1
        return self.keep

    def ranks(self, keep: int) -> Ranks:
        if self.rank_weights is None:
            return EQUAL
        rank = np.arange(1, keep + 1)
        if callable(self.rank_weights):
            rank = np.linspace(1, keep, min(keep, _MOST_RANKS)).round().astype(int)
            weights = _called(self.rank_weights, rank)
        elif len(self.rank_weights) < keep:
            raise InputError(
                f"`rank_weights` has {len(self.rank_weights)} values, but `keep` is {keep} rows. "
                "Give one weight for each kept rank, or a function of rank."
            )
        else:
            weights = self.rank_weights[:keep]
        weights = _checked(weights)
        if (weights == weights[0]).all():
            return EQUAL
        mass = np.cumsum(weights / weights.max() * np.diff(rank, prepend=0))
        rising, last = bool((np.diff(weights) > 0).any()), not weights[:-1].any()
        return Ranks(np.append(0, rank / keep), np.append(0, mass / mass[-1]), rising, last)

    def describe(self) -> str:
        return super().describe() + ("" if self.rank_weights is None else ", with rank weights")


@dataclass(frozen=True)
class LeastQuantile(Trimming):
    """Minimise the `keep`-th smallest of the rows' −log f: Neykov and Neytchev's LME.

    It is least median (or quantile) of squares for a normal regression, the minimum volume
    ellipsoid for a multivariate normal, and Chebyshev's fit when every row is kept. It converges
    more slowly than √n and has no Wald errors: `bootstrap` gives intervals.

    Args:
        keep: A number of rows (int) or a share (float). None gives the highest breakdown point.
        scale_ratio: In a mixture, the largest ratio allowed between two components' scales.

    Examples:
        Keeping every row gives the midrange.

        >>> time = l2.datasets.load("newcomb")["time"]
        >>> fit = l2.fit(l2.Normal(), time, criterion=l2.LeastQuantile(keep=66))
        >>> round(fit.raw.params["loc"])
        -2
    """

    name: ClassVar[str] = "least quantile of the likelihood"

    def ranks(self, keep: int) -> Ranks:
        return EQUAL._replace(rising=True, last=True)


def _called(function: Callable, rank: np.ndarray) -> Any:
    """The function's values, whether it was written for an array of ranks or for one."""
    try:
        return np.broadcast_to(function(rank), rank.shape)
    except (TypeError, ValueError):
        return [function(one) for one in rank.tolist()]


def _checked(weights: Any) -> np.ndarray:
    weights = np.asarray(as_numbers(weights, "rank_weights"), float)
    if weights.ndim != 1:
        raise InputError(f"`rank_weights` must give one number a rank, not shape {weights.shape}.")
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise InputError(
            f"`rank_weights` is {weights[bad][0]} at rank {bad.argmax() + 1}, "
            "but must be finite and at least 0."
        )
    if not weights.any():
        raise InputError("`rank_weights` must be positive at some kept rank.")
    return weights
