"""What the engine may ask of data, wherever they live."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from l2ejax.execution.place import Devices
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Layout, Rows

Kernel = Callable[..., Any]
"""Array code `(static, block: Rows, *args)`, defined at module level."""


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
