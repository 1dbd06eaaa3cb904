"""What the engine may ask of data, wherever they live."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from l2ejax.data.rows import Layout, Rows
from l2ejax.execution.place import Devices

Kernel = Callable[..., Any]
"""A pure JAX function `(static, block: Rows, *args)`, defined at module level."""


@dataclass(frozen=True)
class Labels:
    """How the user knows the rows and columns."""

    y: tuple[str, ...] | None = None
    x: tuple[str, ...] | None = None
    index: Any = None
    """The pandas index of the input, if it had one."""
    used: np.ndarray | None = None
    """Which input rows the source holds, or None for all. Missing and weightless rows are out."""
    dropped: int = 0
    """The number of rows left out by `missing="drop"`."""
    intercept: str = "intercept"
    """What `Fit.names` calls the constant term."""

    def position(self, row: int) -> int:
        """The input position of the source's `row`."""
        return row if self.used is None else int(np.flatnonzero(self.used)[row])

    def align(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """Spread one value per source row over the input's rows."""
        if self.used is None:
            return values
        aligned = np.full((len(self.used), *values.shape[1:]), fill, dtype=values.dtype)
        aligned[self.used] = values
        return aligned


class Source(ABC):
    """Checked rows with positive weights. Call its methods under `working()`."""

    layout: Layout
    labels: Labels
    per_row: tuple[str, ...]
    """The keys of `Rows.known` but the `ENDS`, sorted."""
    count: int
    """The number of rows."""
    total: float
    """The sum of their weights."""
    devices: Devices | None = None
    """Where this process was told to work, or holds the rows. None for the default device."""
    passes: int = 0
    """How often the rows have been read."""

    @abstractmethod
    def sample(self, size: int, seed: int) -> Rows:
        """NumPy rows: all, in order, if there are at most `size`; otherwise a random sample.

        A sample has `size` rows. It is uniform, except that rows of rare categories take the place
        of some others, so that its X has the rank of the whole X with rows to spare.
        """

    @abstractmethod
    def sum(self, kernel: Kernel, static: Any, *args: Any) -> Any:
        """Add up the pytree `kernel(static, block, *args)` over blocks of all rows, as NumPy.

        Blocks are padded, so the kernel must honour `block.weight`. `static` is hashable and
        `args` are traced.
        """

    @abstractmethod
    def map(self, kernel: Kernel, static: Any, *args: Any) -> Iterator[Any]:
        """Yield a kernel's pytree of per-row arrays, in row order, piece by piece, unpadded."""
