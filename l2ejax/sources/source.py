"""What the engine may ask of data, wherever they live."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from l2ejax.execution.place import Devices
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Layout, Rows
from l2ejax.sources import rare
from l2ejax.sources.pages import Kernel
from l2ejax.sources.sampling import RESERVOIR, Picked, by_weight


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
    weighted: bool = False
    """Whether any row has a weight other than 1."""
    passes: int = 0
    """How often the rows have been read."""

    @abstractmethod
    def sample(self, size: int, seed: int) -> Rows:
        """NumPy rows: all, in order, if there are at most `size`; otherwise a random sample.

        A sample has `size` rows. It is uniform, except that rows of rare categories take the place
        of some others, so that its X has the rank of the whole X with rows to spare.
        """

    def miniature(self, size: int, seed: int) -> Rows:
        """A `sample` for a search, which stands for the rows as one of their copies would.

        Weighted rows are drawn by their weight, and add up to no more than `size`.
        """
        if self.count <= size or not self.weighted:
            return self.sample(size, seed)
        pool = self.heaviest(max(size, RESERVOIR))
        drawn = by_weight(pool, size, np.random.default_rng(seed).random(len(pool.position)))
        weight = drawn.rows.weight * min(size / drawn.rows.weight.sum(), 1)
        drawn = drawn._replace(rows=drawn.rows._replace(weight=weight))

        def spares() -> Picked:
            position, rows = self.spares()
            return Picked(position, rows._replace(weight=np.minimum(rows.weight, weight.min())))

        return rare.completed(drawn, spares)

    def heaviest(self, size: int) -> Picked:
        """So many rows by their weight. Only a `weighted` source needs this and `spares`."""
        raise NotImplementedError

    def spares(self) -> Picked:
        """A few rows of every category."""
        raise NotImplementedError

    @abstractmethod
    def sum(self, kernel: Kernel, static: Any, *args: Any) -> Any:
        """Add up the pytree `kernel(static, block, *args)` over blocks of all rows, as NumPy.

        Blocks are padded, so the kernel must honour `block.weight`. `static` is hashable and
        `args` are traced.
        """

    @abstractmethod
    def map(self, kernel: Kernel, static: Any, *args: Any) -> Iterator[Any]:
        """Yield a kernel's pytree of per-row arrays, in row order, piece by piece, unpadded."""
