"""The factors that the columns of X code, found from the numbers alone."""

import numpy as np

_EXACT = 1e-6
"""An indicator that the columns reproduce this closely is one of their combinations."""


def coding_columns(x: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Per member and column, whether it takes few enough values to help to code a factor."""
    values = np.sort(np.where(real[..., None], x, x[:, :1]), axis=1)
    return (values[:, 1:] != values[:, :-1]).sum(1) <= x.shape[-1]


def factors(x: np.ndarray, intercept: bool) -> list[np.ndarray]:
    """For each factor, the changes of (intercept, coef) that add 1 to a single level's predictor.

    Each has shape (1 + columns, levels). Under dummy, sum, Helmert and difference codings the rows
    at a column's greatest value are a union of levels. Such sets belong to one factor if any two
    are nested or disjoint, and its levels are the parts into which they cut the rows.
    """
    used = np.append(intercept, coding_columns(x[None], np.ones((1, len(x)), bool))[0])
    design = np.column_stack([np.ones(len(x)), x])[:, used]
    size = np.abs(design).max(0, initial=1e-300)
    unit = design / size
    inverse = np.linalg.pinv(unit.T @ unit, 1e-13, hermitian=True) / size[:, None] @ unit.T

    def in_span(sets: np.ndarray) -> np.ndarray:
        exact = (np.abs(design @ (inverse @ sets) - sets) < _EXACT).all(0)
        return sets[:, exact & sets.any(0) & ~sets.all(0)]

    sets = in_span((x == x.max(0))[:, used[1:]])
    sets = np.column_stack([sets, in_span(sets.sum(1, keepdims=True) == 0)])
    found = []
    for family in _families(sets):
        level = np.unique(np.packbits(sets[:, family], axis=1), axis=0, return_inverse=True)[1]
        levels = in_span(level.reshape(-1, 1) == np.arange(level.max() + 1))
        found.append(np.zeros((len(used), levels.shape[1])))
        found[-1][used] = inverse @ levels
    return found


def _families(sets: np.ndarray) -> list[list[int]]:
    """Groups of nested or disjoint sets. Each set is in one group at least."""
    shared = sets.T.astype(float) @ sets
    sizes = np.diag(shared)
    agree = (shared == 0) | (shared == np.minimum(sizes, sizes[:, None]))
    left, families = np.ones(len(sizes), bool), []
    while left.any():
        family, allowed = [], np.ones(len(sizes), bool)
        for candidate in np.argsort(~left, kind="stable").tolist():
            if allowed[candidate]:
                family.append(candidate)
                allowed &= agree[candidate]
        left[family] = False
        families.append(family)
    return families
