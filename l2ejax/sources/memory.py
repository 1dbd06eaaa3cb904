"""Rows held in arrays: NumPy's, memory maps, or JAX's on their devices."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from l2ejax.execution.place import Devices, working
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Layout, Rows, without_ends
from l2ejax.sources import pages
from l2ejax.sources.paged import PagedSource
from l2ejax.sources.rare import Spares
from l2ejax.sources.sampling import Picked

_SCAN_NUMBERS = 2**19


class MemorySource(PagedSource):
    """Checked arrays of any real type and strides, which are read where they lie."""

    def __init__(self, rows: Rows, layout: Layout, labels: Labels, devices: Devices | None = None):
        self.rows, self.layout, self.labels, self.devices = rows, layout, labels, devices
        self.per_row = tuple(sorted(without_ends(rows.known)))
        self.count = len(rows.weight)
        weight = rows.weight
        self.total = float(self.count * weight[:1].sum() if _repeated(weight) else weight.sum())
        self._spares: Picked | None = None

    def take(self, position: np.ndarray) -> Rows:
        return pages.owned(jax.tree.map(lambda column: _gather(column, position), self.rows))

    def spares(self) -> Picked:
        if self._spares is None:
            self.passes += 1
            found, step = Spares(), max(_SCAN_NUMBERS // pages.width(self.rows), 1)
            for at, rows in enumerate(pages.split(self.rows, step)):
                found.add(rows, at * step)
            self._spares = found.rows()
        return self._spares

    def _like(self) -> Rows:
        return self.rows

    def _pieces(self) -> list[Any]:
        return self._kept

    @cached_property
    def _kept(self) -> list[Any]:
        return self.runner.keep(self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        rows = jax.tree.map(np.asarray, self.rows)
        return MemorySource, (rows, self.layout, self.labels), {"passes": self.passes}


def _repeated(column: np.ndarray) -> bool:
    return column.strides == (0,)


def _gather(column: Any, position: np.ndarray) -> Any:
    if isinstance(column, np.ndarray) and column.flags.c_contiguous and column.flags.aligned:
        return column.take(position, axis=0)  # quicker, but it would copy any other array whole
    with working():
        return column[position]
