"""A fit without its rows, as `load` gives it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from l2ejax.errors import InputError
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Layout, Rows
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.sources.source import Kernel, Source

_NO_ROWS = (
    "This fit was loaded from a file, which holds no rows. Pass new ones, as to `predict(X)` or "
    "`log_density(y, X)`, or fit again."
)


@dataclass
class NoRows(Source):
    """What is known of the rows of a stored fit."""

    layout: Layout
    labels: Labels
    per_row: tuple[str, ...]
    count: int
    total: float

    def sample(self, size: int, seed: int) -> Rows:
        raise InputError(_NO_ROWS)

    def sum(self, kernel: Kernel, static: Any, *args: Any) -> Any:
        raise InputError(_NO_ROWS)

    def map(self, kernel: Kernel, static: Any, *args: Any) -> Iterator[Any]:
        raise InputError(_NO_ROWS)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RestoredFit(Fit):
    """A `Fit` that takes from its file what another computes from its rows."""

    working: Params
    outlier_count: int | None
    explained: Any
    signature: dict[str, Any] | None
    """Of a user's own model."""

    @cached_property
    def rsquared(self) -> Any:
        return super().rsquared if self.explained is None else self.explained

    @property
    def _statistics(self) -> tuple[int | None, Any]:
        return self.outlier_count, self.explained

    @cached_property
    def _working_params(self) -> Params:
        return self.working

    def clustered(self, groups: Any) -> Any:
        raise InputError(_NO_ROWS)

    def _untrimmed(self, name: str, remedy: str) -> AttributeError:
        return AttributeError(f"A fit that was loaded from a file has no `{name}`: fit again.")
