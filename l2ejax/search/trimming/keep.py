"""How many rows to keep, and the breakdown point that follows."""

import math
from typing import Any

import numpy as np

from l2ejax.criteria.trimmed import Trimming
from l2ejax.errors import FitError, InputError
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import Layout, Rows
from l2ejax.models.base import Params
from l2ejax.models.layers import mass_name
from l2ejax.models.space import Space
from l2ejax.search.concentration import core_size
from l2ejax.search.problem import HESSIAN_LIMIT, Problem
from l2ejax.search.weighted import fixed_ends

USE_DPD = "use a density power divergence: criterion=DPD(), the default."


def at_ends(space: Space, block: Rows, fixed: Params) -> Arr:
    """The weight of the counts at the bottom of their range, and at the top."""
    return weight_at_ends(space, fixed, block.take(None))[0]


def weight_at_ends(space: Space, fixed: Params, rows: Rows) -> Arr:
    """The same for each member."""
    ends = fixed_ends(space, fixed, rows)
    return library(rows).stack([(rows.weight * (rows.y == end)).sum(1) for end in ends], 1)


def resolved(problem: Problem, criterion: Trimming, total: float, ends: Any) -> int:
    """k, for rows of this total weight, of which `ends` are counts at either end of their range."""
    keep, fewest, extreme = criterion.own_keep, problem.fullness, float(np.max(ends))
    rows = math.floor(total * (1 + 1e-12))
    if keep is None:
        keep = math.floor(core_size(problem, total) * (1 + 1e-12))
        # Zeros alone are fitted perfectly, so half of the other rows must stay too.
        if keep < extreme + fewest:
            keep = min(math.ceil((total + extreme + fewest - 1) / 2), rows)
    elif isinstance(keep, float):
        keep = min(math.floor(keep * total + 0.5), rows)
    if not fewest <= keep <= rows:
        raise InputError(
            f"`keep` is {keep} row(s), but must be between {fewest}, the fewest that determine "
            f"this model, and {rows}, all of them."
        )
    if keep <= extreme:
        what = ["zeros, or the model's least count", "the model's greatest count"][np.argmax(ends)]
        raise FitError(
            f"`keep` is {keep}, and {extreme:g} of the {total:g} values of `y` are {what}, so "
            f"trimming would keep only those and fit them perfectly. Keep more rows, or {USE_DPD}"
        )
    return keep


def breakdown(problem: Problem, keep: int, total: float) -> str:
    """What Vandev's theorem says of this k."""
    space, n, k, d = problem.space, total, keep, problem.fullness
    if space.model.fullness(space.layout) is None:
        return (
            f"Breakdown point: at most (n − k)/n = {(n - k) / n:.1%}. "
            "Declare the model's `fullness` for a lower bound."
        )
    conditions = {"n ≥ 3d": n >= 3 * d, "k ≥ (n + d)/2": 2 * k >= n + d, "k ≤ n − d": k <= n - d}
    failed = " and ".join(condition for condition, holds in conditions.items() if not holds)
    sizes = f"n = {n:,.10g}, k = {k:,} and d = {d}"
    position = "" if space.layout == Layout() else ", for rows in general position"
    if not failed:
        return f"Breakdown point: (n − k)/n = {(n - k) / n:.1%}, with {sizes}{position}."
    return (
        f"Breakdown point: at least min(n − k, k − d)/n = {min(n - k, k - d) / n:.1%}, with "
        f"{sizes}{position}. The theorem that gives (n − k)/n needs {failed}."
    )


def refuse_unsuited(problem: Problem) -> None:
    """Raise for the few problems that no k suits."""
    space = problem.space
    if mass_name(space.model) in space.slots:
        raise InputError(
            "A likelihood grows with a Partial model's `mass` without limit, and trimming already "
            f"sets a part of the rows aside. Fit the model inside Partial(...), or {USE_DPD}"
        )
    if problem.solver is not None or space.size > HESSIAN_LIMIT:
        raise InputError(
            f"A trimmed criterion takes no `solver`, and at most {HESSIAN_LIMIT:,} free parameters "
            f"(this model has {space.size:,}). Otherwise {USE_DPD}"
        )
