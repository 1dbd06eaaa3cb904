"""Rows held in arrays: NumPy's, memory maps, or JAX's on their devices."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from l2ejax.execution.place import Devices, working
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Layout, Rows, without_ends
from l2ejax.sources import pages
from l2ejax.sources.paged import PagedSource

_SCAN_NUMBERS = 2**19


class MemorySource(PagedSource):
    """Checked arrays of any real type and strides, which are read where they lie."""

    def __init__(self, rows: Rows, layout: Layout, labels: Labels, devices: Devices | None = None):
        self.rows = self._shapes = rows
        self.layout, self.labels, self.devices = layout, labels, devices
        self.per_row = tuple(sorted(without_ends(rows.known)))
        self.count = len(rows.weight)
        repeated = rows.weight.strides == (0,)
        self.total = float(self.count * rows.weight[:1].sum() if repeated else rows.weight.sum())
        self.weighted = bool((rows.weight[: 1 if repeated else None] != 1).any())

    def take(self, position: np.ndarray) -> Rows:
        return pages.owned(jax.tree.map(lambda column: _gather(column, position), self.rows))

    def _scanned(self) -> Iterator[Rows]:
        return pages.split(self.rows, max(_SCAN_NUMBERS // pages.width(self.rows), 1))

    def _pieces(self) -> list[Any]:
        return self._kept

    @cached_property
    def _kept(self) -> list[Any]:
        return self.runner.keep(self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        rows = jax.tree.map(np.asarray, self.rows)
        return MemorySource, (rows, self.layout, self.labels), {"passes": self.passes}


def _gather(column: Any, position: np.ndarray) -> Any:
    if isinstance(column, np.ndarray) and column.flags.c_contiguous and column.flags.aligned:
        return column.take(position, axis=0)  # quicker, but it would copy any other array whole
    with working():
        return column[position]
