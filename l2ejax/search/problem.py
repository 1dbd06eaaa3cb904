"""What a search is asked, and what it answers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.criteria.penalties import Penalty
from l2ejax.execution.stages import uncompiled_passes
from l2ejax.execution.threads import one_blas_thread
from l2ejax.inputs.groups import Effects, Smooth
from l2ejax.models.base import Params
from l2ejax.models.composite.modified import plain
from l2ejax.models.composite.regression import Regression
from l2ejax.models.composite.wrapper import innermost, wrappers
from l2ejax.models.layers import is_dear, mixture_of
from l2ejax.models.methods import has_terms, is_shifted_pair, is_truncated
from l2ejax.models.space import Origin, Space

NEWTON_LIMIT = 150
"""Past this many free parameters the search is by L-BFGS."""
HESSIAN_LIMIT = 2000
"""Past this many no Hessian is formed at all, so there are no standard errors."""


@dataclass(frozen=True)
class Problem:
    """Everything about a fit except its rows and its criterion."""

    space: Space
    fixed: Params
    """The fixed values that all rows share."""
    start: Params
    restarts: int | None
    seed: int
    smooth: bool
    solver: Any = None
    """None to choose by size, "lbfgs", or a `Minibatch`."""
    bases: tuple[int, ...] = ()
    """The columns of X that a formula made as a basis, such as a spline's."""
    penalty: Penalty | None = None

    @property
    def limited(self) -> bool:
        """Whether the search must do without q × q matrices."""
        return self.solver is not None or self.space.size > NEWTON_LIMIT

    @property
    def newton(self) -> bool:
        """Whether restarts descend by Newton's method, and not by BFGS."""
        return self.smooth and not self.limited

    @property
    def only_start(self) -> bool:
        """Whether the user's `start` is to be the only one."""
        return self.restarts == 0 and bool(self.start)

    @property
    def static(self) -> "Problem":
        """Without its arrays, so that it can key a compiled program."""
        return replace(self, fixed=(), start=())  # type: ignore[arg-type]

    @contextmanager
    def context(self) -> Iterator[None]:
        """That to work in. Only large matrices gain from BLAS's own threads.

        Dear rows gain nothing from a compiled pass, in which no integral can be interpolated.
        """
        threads = nullcontext() if self.limited or self.penalty else one_blas_thread
        model = self.space.model
        truncated = is_truncated(model) and bool(self.space.layout.columns)
        interpolated = self.summed or truncated or is_shifted_pair(model)
        with threads, uncompiled_passes(self.dear or interpolated):
            yield

    @cached_property
    def summed(self) -> bool:
        """Whether each row's integral is a long sum of its own."""
        return has_terms(plain(innermost(self.space.model))) and bool(self.space.layout.columns)

    @cached_property
    def dear(self) -> bool:
        """Whether each row has its own numerical integral, so that no start should wait."""
        return is_dear(self.space.model, self.space.layout)

    @cached_property
    def fullness(self) -> int:
        """The fewest rows that determine a fit."""
        space = self.space
        fewest = math.ceil(space.size / space.dimension)
        return min(space.model.fullness(space.layout) or fewest, space.size)

    @cached_property
    def subset_size(self) -> int:
        """How many random rows a restart is fitted to."""
        model, layout = self.space.model, self.space.layout
        if (fewest := model.fullness(layout)) is None:
            return self.fullness + 2
        if mixture := mixture_of(model):
            return fewest + max(fewest, 4 * mixture.components)
        if model.discrete and any(isinstance(each, Regression) for each in wrappers(model)):
            return 3 * fewest  # a few counts say too little
        return self.fullness


class Minimum(NamedTuple):
    """One local minimum of the objective."""

    params: Params
    objective: float
    hits: int
    """How many starts ended here."""
    rows: int
    """On how many rows it was refined. In large data, clear losers are left at a subsample."""
    sound: bool = True
    """Whether it is a real rival: it explains half of the rows, and scores about as well."""


class Shrinkage(NamedTuple):
    """What a penalty did."""

    penalty: Penalty
    """With its strength resolved."""
    folds: int
    """How many folds chose the strength, or 0 if it was given."""
    freedom: float
    """The effective degrees of freedom of `intercept` and `coef`."""
    x_scale: np.ndarray
    y_scale: Any
    """The penalty is on `coef`·`x_scale`/`y_scale`."""


@dataclass(frozen=True)
class Answer:
    """The chosen point, with what inference needs to know about it."""

    criterion: Criterion
    """With every default resolved."""
    objective: Objective
    setting: Setting
    theta: np.ndarray
    origin: Origin
    minima: tuple[Minimum, ...]
    """The chosen one first."""
    starts: int
    status: str = "converged"
    drift: Any = None
    """At a boundary, the sign in which each coordinate of θ runs off, or 0."""
    smooth: bool = True
    notes: tuple[str, ...] = ()
    """Sentences for the summary."""
    slack: Any = 0.0
    """In an exact fit, which residuals count as 0: see `ExactFit`."""
    shrinkage: Shrinkage | None = None
    effects: Effects | None = None
    smooths: tuple[Smooth, ...] = ()

    def noted(self, *notes: str) -> "Answer":
        """With those of these sentences that are not empty."""
        return replace(self, notes=(*self.notes, *filter(None, notes)))
