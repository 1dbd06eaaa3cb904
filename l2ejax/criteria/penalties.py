"""Penalties on a regression's `coef`: the lasso, ridge and the elastic net."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import sparse

from l2ejax.errors import InputError
from l2ejax.inputs.tables import as_numbers, listed

_ROUNDING = 1e-8
"""Of a matrix's largest entry: less asymmetry, or a less negative eigenvalue, is rounding."""


@dataclass(frozen=True)
class Penalty:
    """strength·Σ(r·|b| + (1 − r)·b²/2), over the coefficients b of standardised columns."""

    strength: float | None = None
    multipliers: Any = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "multipliers", _multipliers(self.multipliers))
        if self.strength is None:
            return
        strength = _number(self.strength, "strength")
        if not 0 <= strength < math.inf:
            raise InputError(
                f"`strength` must be finite and at least 0, not {strength}. "
                "Leave it out to have it chosen by cross-validation."
            )
        object.__setattr__(self, "strength", strength)

    @property
    def absolute(self) -> float:
        """r, the share of the strength that is on absolute values, and so makes zeros."""
        return 0.0

    def describe(self) -> str:
        """One line for the summary, once the strength is known."""
        shown = repr(replace(self, strength=float(f"{self.strength:.4g}")))
        return shown + " with multipliers" * (self.multipliers is not None)

    def by_column(self, count: int, named: Mapping[str, Sequence[int]]) -> Self:
        """With one multiplier for each of so many columns, given the columns of each name."""
        if (given := self.multipliers) is None:
            return self
        if isinstance(given[0], tuple):
            found = np.ones(count)
            for name, value in given:
                if name not in named:
                    known = f"They are {listed(list(named))}." if named else "`X` has no names."
                    raise InputError(
                        f"`multipliers` has {name!r}, which is no column or term. {known}"
                    )
                found[list(named[name])] = value
            given = tuple(found.tolist())
        if len(given) != count:
            raise InputError(
                f"There are {len(given)} `multipliers`, but `X` has {count} column(s)."
            )
        if not any(given):
            raise InputError("All `multipliers` are 0, which is no penalty. Leave `penalty` out.")
        return replace(self, multipliers=given)

    def form(self, columns: int) -> np.ndarray | None:
        """The quadratic form in `coef` that takes the place of Σb², if there is one."""
        return None


@dataclass(frozen=True)
class Lasso(Penalty):
    """strength·Σ|b|, where b is `coef` for standardised X and y. It sets many to exactly 0.

    Args:
        strength: None chooses it by cross-validation, and `fit.penalty` holds the choice.
            0 gives the ordinary fit, with no penalty.
        multipliers: A multiple of the strength for each column of X; or a dict of them by column
            or term, where any other has 1. They are used as given, and 0 is no penalty.

    Examples:
        >>> *columns, loss = l2.datasets.load("stackloss").values()
        >>> X = np.column_stack(columns)
        >>> fit = l2.fit(l2.Regression(l2.Normal()), loss, X, penalty=l2.Lasso(0.2))
        >>> fit.params["coef"] != 0
        array([ True,  True, False])
    """

    @property
    def absolute(self) -> float:
        return 1.0


@dataclass(frozen=True)
class ElasticNet(Penalty):
    """strength·Σ(l1_ratio·|b| + (1 − l1_ratio)·b²/2). Correlated columns tend to enter together.

    Args:
        strength: As for `Lasso`.
        multipliers: As for `Lasso`.
        l1_ratio: From 0, which is `Ridge`, to 1, which is `Lasso`.

    Examples:
        >>> *columns, loss = l2.datasets.load("stackloss").values()
        >>> X = np.column_stack(columns)
        >>> fit = l2.fit(l2.Regression(l2.Normal()), loss, X, penalty=l2.ElasticNet(0.2, 0.8))
        >>> fit.params["coef"] != 0
        array([ True,  True, False])
    """

    l1_ratio: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "l1_ratio", _number(self.l1_ratio, "l1_ratio"))
        if not 0 <= self.l1_ratio <= 1:
            raise InputError(
                f"`l1_ratio` must be from 0 (ridge) to 1 (the lasso), not {self.l1_ratio}."
            )

    @property
    def absolute(self) -> float:
        return self.l1_ratio


@dataclass(frozen=True, eq=False, repr=False)
class Ridge(Penalty):
    """strength·Σb²/2, where b is `coef` for standardised X and y. The fit has standard errors.

    Args:
        strength: As for `Lasso`.
        multipliers: As for `Lasso`.
        matrix: A positive semi-definite M with a row for each column of X. The penalty is then
            strength·bᵀMb/2, and the columns are not standardised.

    Examples:
        A penalty on differences draws neighbouring coefficients together, as for B-splines.

        >>> *columns, loss = l2.datasets.load("stackloss").values()
        >>> X = np.column_stack(columns)
        >>> D = np.diff(np.eye(3), axis=0)
        >>> fit = l2.fit(l2.Regression(l2.Normal()), loss, X, penalty=l2.Ridge(1e6, matrix=D.T @ D))
        >>> print(np.ptp(fit.params["coef"]).round(2))
        0.0
    """

    matrix: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matrix is not None:
            object.__setattr__(self, "matrix", _semidefinite(self.matrix))
            if self.multipliers is not None:
                raise InputError("Give `matrix` or `multipliers`: a matrix can hold the multiples.")

    def form(self, columns: int) -> np.ndarray | None:
        if self.matrix is not None and len(self.matrix) != columns:
            raise InputError(
                f"`matrix` has shape {self.matrix.shape}, but `X` has {columns} column(s), so it "
                f"needs {(columns, columns)}. The intercept has no row; give a column that should "
                "go unpenalised a row of zeros."
            )
        return self.matrix

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Ridge) and (self.strength, self.multipliers) == (
            other.strength,
            other.multipliers,
        )
        return same and np.array_equal(self.matrix, other.matrix)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.strength)

    def __repr__(self) -> str:
        shown = "" if self.matrix is None else ", matrix=<{} × {}>".format(*self.matrix.shape)
        return f"Ridge(strength={self.strength}{shown})"


def _number(value: Any, argument: str) -> float:
    array = np.asarray(value)
    if array.ndim or array.dtype == bool or not isinstance(array.item(), Real):
        raise TypeError(f"`{argument}` must be one number, not {value!r:.60}.")
    return float(array)


def _multipliers(given: Any) -> Any:
    """Numbers, or pairs of a name and a number, in a tuple."""
    if given is None:
        return None
    pairs = isinstance(given, tuple) and given and isinstance(given[0], tuple)
    named = dict(given) if pairs or hasattr(given, "keys") else None
    values = as_numbers(given if named is None else list(named.values()), "multipliers")
    if values.ndim != 1 or not ((values >= 0) & (values < math.inf)).all():
        raise InputError("`multipliers` must be a list or a dict of finite numbers, at least 0.")
    return (
        tuple(values.tolist() if named is None else zip(named, values.tolist(), strict=True))
        or None
    )


def _semidefinite(value: Any) -> np.ndarray:
    """A symmetric, read-only copy."""
    matrix = np.array(as_numbers(value.toarray() if sparse.issparse(value) else value, "matrix"))
    remedy = "To penalise the values D @ coef, pass D.T @ D."
    if matrix.ndim != 2 or not 0 < len(matrix) == len(matrix.T):
        raise InputError(f"`matrix` has shape {matrix.shape}, but must be square. {remedy}")
    if not np.isfinite(matrix).all() or not matrix.any():
        raise InputError("`matrix` must be finite, and not all zeros.")
    slack = _ROUNDING * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > slack:
        raise InputError(f"`matrix` must be symmetric and positive semi-definite. {remedy}")
    matrix = matrix / 2 + matrix.T / 2
    if (least := np.linalg.eigvalsh(matrix)[0]) < -slack * len(matrix):
        raise InputError(
            f"`matrix` must be positive semi-definite, but has the eigenvalue {least:.3g}. {remedy}"
        )
    matrix.flags.writeable = False
    return matrix
