"""Penalties on a regression's `coef`: the lasso, ridge and the elastic net."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from l2ejax.errors import InputError
from l2ejax.inputs.tables import as_numbers

_ROUNDING = 1e-8
"""Of a matrix's largest entry: less asymmetry, or a less negative eigenvalue, is rounding."""


@dataclass(frozen=True)
class Penalty:
    """strength·Σ(r·|b| + (1 − r)·b²/2), over the coefficients b of standardised columns."""

    strength: float | None = None

    def __post_init__(self) -> None:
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
        return repr(replace(self, strength=float(f"{self.strength:.4g}")))

    def form(self, columns: int) -> np.ndarray | None:
        """The quadratic form in `coef` that takes the place of Σb², if there is one."""
        return None


@dataclass(frozen=True)
class Lasso(Penalty):
    """strength·Σ|b|, where b is `coef` for standardised X and y. It sets many to exactly 0.

    Args:
        strength: None chooses it by cross-validation, and `fit.penalty` holds the choice.
            0 gives the ordinary fit, with no penalty.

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

    def form(self, columns: int) -> np.ndarray | None:
        if self.matrix is not None and len(self.matrix) != columns:
            raise InputError(
                f"`matrix` has shape {self.matrix.shape}, but `X` has {columns} column(s), so it "
                f"needs {(columns, columns)}. The intercept has no row; give a column that should "
                "go unpenalised a row of zeros."
            )
        return self.matrix

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Ridge) and self.strength == other.strength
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
