"""What a fit holds, and its estimate. The other parts of `Fit` build on this."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.penalties import Penalty
from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.execution.stages import uncompiled_passes
from l2ejax.inference.covariance import Errors
from l2ejax.inputs.arrays import LARGE
from l2ejax.inputs.groups import Effects, Smooth
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Model, Params
from l2ejax.models.composite.precise import unweighted
from l2ejax.models.methods import prefers_numpy
from l2ejax.models.nesting import flattened, nested
from l2ejax.models.space import Space
from l2ejax.search.given import natural_values
from l2ejax.search.guards.exact import invertible
from l2ejax.search.problem import Answer, Minimum, Problem
from l2ejax.sources.source import Source

_SUMMED_BYTES = 2**30
_PROBES = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """The estimate, and how it was found."""

    problem: Problem
    solution: Answer
    errors: Errors
    source: Source
    labels: Labels
    given: Params = field(default_factory=dict)
    """The values that the user fixed."""
    encoder: Any = None
    """A formula's `Encoder`, which turns a new frame into X and per-row fixed values."""
    checksums: dict[int, tuple[int, int]] | None = field(default=None, kw_only=True)
    """Of the user's arrays that the source reads in place, as they were at the fit."""

    def __post_init__(self) -> None:
        if self.checksums is None:
            columns = enumerate(self._columns)
            sums = {at: _checksum(column) for at, column in columns if _is_borrowed(column)}
            object.__setattr__(self, "checksums", sums)

    @property
    def model(self) -> Model:
        """The fitted model."""
        return unweighted(self._space.model)

    @property
    def criterion(self) -> Criterion:
        """The criterion with its defaults resolved. Passing it back gives the same fit."""
        return self.solution.criterion

    @property
    def penalty(self) -> Penalty | None:
        """The penalty, if any, with its strength resolved. Passing it back gives the same fit."""
        return self.solution.shrinkage and self.solution.shrinkage.penalty

    @property
    def penalty_scales(self) -> dict[str, Any]:
        """The robust standard deviations s of `"X"` and u of `"y"`: the penalty is on coef·s/u."""
        if (shrinkage := self.solution.shrinkage) is None:
            raise AttributeError("Only a fit with a `penalty` has `penalty_scales`.")
        return {"X": _copied(shrinkage.x_scale), "y": _copied(shrinkage.y_scale)}

    @property
    def effective_df(self) -> float:
        """The effective degrees of freedom of `intercept` and `coef`: their number, unpenalised."""
        if self.solution.shrinkage:
            return self.solution.shrinkage.freedom
        return self._linear_size - sum(self._shrunk(of_coef=True))

    @property
    def effects(self) -> dict[str, Any]:
        """For each grouping term of the formula, a pandas frame with a row for each level.

        It has a column for each effect; then `(rows)`; and `(weight)`, which is near 0 for a level
        whose effect, or most of whose rows, the fit does not believe.
        """
        import pandas as pd

        return _ByTerm(
            (
                term.name,
                pd.DataFrame(term.estimates, term.levels, list(term.columns), copy=True).assign(
                    **{"(rows)": _whole(term.rows), "(weight)": term.weight}
                ),
            )
            for term in self._effects("effects").terms
        )

    @property
    def effect_covariance(self) -> dict[str, Any]:
        """For each random term, the covariance matrix of a level's effects, as a pandas frame."""
        import pandas as pd

        return _ByTerm(
            (term.name, pd.DataFrame(term.covariance, *[list(term.columns)] * 2, copy=True))
            for term in self._effects("effect_covariance").terms
            if term.covariance is not None
        )

    @property
    def smooths(self) -> dict[str, float]:
        """The effective degrees of freedom of each smooth term, by name. A line has 1."""
        return {self._smooth_name(each): float(each.freedom) for each in self.solution.smooths}

    @staticmethod
    def _smooth_name(smooth: Smooth) -> str:
        parameter = smooth.parameter.removesuffix("coef").removesuffix("_")
        return f"{parameter}: {smooth.name}" if parameter else smooth.name

    def _shrunk(self, *, of_coef: bool) -> Iterator[float]:
        """The degrees of freedom that each smooth term leaves unused."""
        own = (each for each in self.solution.smooths if (each.parameter == "coef") == of_coef)
        return (len(each.columns) - each.freedom for each in own)

    def _flat_columns(self, smooth: Smooth) -> np.ndarray:
        return self._space.slots[smooth.parameter].flat.start + smooth.columns

    def _effects(self, subject: str) -> Effects:
        if self.solution.effects is None:
            raise AttributeError(f"Only a fit whose formula has a `|` has `{subject}`.")
        return self.solution.effects

    @property
    def params(self) -> dict[str, Any]:
        """The estimates and the fixed values, in the data's own units."""
        return self._complete(jax.tree.map(_copied, self.solution.minima[0].params))

    @property
    def minima(self) -> list[Minimum]:
        """Every distinct minimum found, the chosen one first."""
        return [
            each._replace(params=self._complete(jax.tree.map(_copied, each.params)))
            for each in self.solution.minima
        ]

    @property
    def objective(self) -> float:
        """The criterion's value: Scott's equation 9 for α > 0, the mean of −log f for α = 0."""
        return self.solution.minima[0].objective

    @property
    def status(self) -> str:
        """`"converged"`, `"boundary"` (a parameter is at its limit) or `"exact_fit"` (scale 0)."""
        return self.solution.status

    @property
    def converged(self) -> bool:
        """Whether the estimate is a checked minimum in every parameter that is not at a limit."""
        return self.status in ("converged", "boundary")

    @property
    def nobs(self) -> float:
        """The number of rows used, counting frequencies."""
        total = self.source.count if self.labels.weights else self.source.total
        return int(total) if total == int(total) else total

    @property
    def _space(self) -> Space:
        return self.solution.objective.space

    @property
    def _is_likelihood(self) -> bool:
        criterion = self.criterion
        return not (
            criterion.power or criterion.compares_rows or getattr(criterion, "adapts", False)
        )

    @property
    def _size(self) -> float:
        """The effective number of free parameters."""
        effects = self.solution.effects.size if self.solution.effects else 0
        return (
            self._space.size
            - self._linear_size
            + self.effective_df
            + effects
            - sum(self._shrunk(of_coef=False))
        )

    @property
    def _linear_size(self) -> int:
        linear = filter(None, (self._space.intercept, self._space.coef))
        return sum(slot.theta.stop - slot.theta.start for slot in linear)

    def _require_errors(self, subject: str) -> None:
        if not self.errors.available:
            raise InputError(f"{subject} needs errors, and this fit has {self.errors.method}.")

    def _complete(self, free: Params) -> Params:
        """With the fixed values, in the order of declaration, and in the user's nesting."""
        merged, declared = free | self.given, self._space.model.declare(self._space.layout)
        ordered = {name: merged[name] for name in declared if name in merged}
        return nested(self.model.nesting, ordered)

    @cached_property
    def _flat(self) -> np.ndarray:
        return packed(self._space, self.solution.minima[0].params)

    @cached_property
    def _working_params(self) -> Params:
        """The parameters to compute with: one at a limit stays just short of it."""
        free = self.solution.minima[0].params
        if self.status == "exact_fit" and self._space.layout.event:
            name = str(self.model.spread)
            free = free | {name: invertible(free[name], self.solution.origin.y)}
        if self.status == "boundary":
            with working():
                flat = natural_values(self.problem, self.solution.origin, self.solution.theta)
                free = self._space.unflatten(flat)
        return self.problem.fixed | free

    # The rows. Small arrays were copied, and a stream checks itself on every pass.

    @property
    def _columns(self) -> list[Any]:
        return jax.tree.leaves(getattr(self.source, "rows", None))

    @property
    def _intact_source(self) -> Source:
        recorded = (self.checksums or {}).items()
        if any(_checksum(self._columns[at]) != checksum for at, checksum in recorded):
            raise InputError(
                f"The data were changed after the fit. Arrays over {LARGE >> 20} MiB are read in "
                "place, so results for the fitted rows are no longer available; the estimates, "
                "their errors and `predict(X)` still are. Fit again, on a copy."
            )
        return self.source

    def _own_rows(self, most: int | None = None) -> Rows:
        """This process's rows, in order, or a sample if there are more than `most`."""
        source = getattr(self._intact_source, "local", self.source)
        with working():
            return source.sample(most or source.count, 0)

    def _mapped(self, kernel: Any, static: Any, *args: Any, asks: str = "") -> Iterator[Any]:
        """A pass over the rows, which holds JAX in float64 only while it works.

        Args:
            asks: The model's method on which the kernel rests.
        """
        in_numpy = bool(asks) and prefers_numpy(self._space.model, asks)
        point = self.solution.theta, self.problem.fixed, self.solution.origin
        pieces = self._intact_source.map(kernel, static, *point, *args)
        while True:
            with working(), uncompiled_passes(in_numpy):
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece


class _ByTerm(dict):
    """`a:b` is also `b:a`, as lme4 names it."""

    def __missing__(self, name: Any) -> Any:
        for known in self:
            if sorted(known.split(":")) == sorted(str(name).split(":")):
                return self[known]
        raise KeyError(f"There is no such term as {name!r}. The fit has {list(self)}.")


def _whole(counts: np.ndarray) -> np.ndarray:
    return counts if (counts % 1).any() else counts.astype(int)


def packed(space: Space, params: Params) -> np.ndarray:
    """The free parameters in the order of `Space.natural`."""
    flat = flattened(space.model.nesting, params)
    return np.concatenate([np.ravel(flat[name]) for name in space.slots])


def named(space: Space, values: np.ndarray, fixed: Params | None = None) -> Params:
    """The inverse of `packed`, along the last axis of a copy."""
    return nested(space.model.nesting, space.unflatten(values.copy()) | (fixed or {}))


def named_intervals(space: Space, ends: np.ndarray) -> dict[str, np.ndarray]:
    """Split intervals of shape (..., values, 2) into named parameters."""
    split = space.unflatten(np.moveaxis(ends, -1, 0))
    return nested(space.model.nesting, {k: np.moveaxis(value, 0, -1) for k, value in split.items()})


def _copied(value: Any) -> Any:
    return np.array(value)[()]


def _is_borrowed(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.nbytes > LARGE and column.strides[0] != 0


def _checksum(column: np.ndarray) -> tuple[int, int]:
    """The sum of the bits, which any edit changes, and a hash of some rows, which a sort does."""
    probes = np.ascontiguousarray(column[:: max(len(column) // _PROBES, 1)])
    bits = (column if column.nbytes <= _SUMMED_BYTES else probes).view(f"u{column.itemsize}")
    return int(bits.sum(dtype=np.uint64)), zlib.crc32(probes.data)
