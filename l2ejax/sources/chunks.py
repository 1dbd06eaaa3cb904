"""Data that are read block by block, afresh on each pass."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from l2ejax.errors import InputError
from l2ejax.inputs.rows import Block


class Chunks:
    """Data too large for memory. Pass them to `fit` as `y`.

    Args:
        factory: A function that returns a new iterator over the same blocks at every call, or a
            collection of blocks. A block is `y`, `(y, X)`, `(y, X, sample_weight)` or
            `(y, X, sample_weight, fixed)`, where `fixed` maps parameters to one value a row and
            any part but `y` may be None. Blocks may have any number of rows.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> def blocks():
        ...     yield from np.array_split(time, 3)
        >>> l2.fit(l2.Normal(), l2.Chunks(blocks)).nobs
        66
    """

    def __init__(self, factory: Callable[[], Iterable[Any]] | Iterable[Any]):
        if isinstance(factory, Iterator):
            raise TypeError(
                "`factory` is a one-shot iterator, but a fit reads the data several times. "
                "Pass the function that makes it: `Chunks(blocks)`, not `Chunks(blocks())`."
            )
        if callable(factory):
            self.factory = factory
        elif isinstance(factory, Iterable) and not (
            isinstance(factory, str | bytes | Mapping) or hasattr(factory, "shape")
        ):
            self.factory = partial(iter, factory)
        else:
            raise TypeError(
                f"`factory` is a {type(factory).__name__}. Pass a function that returns an "
                "iterator of blocks. For files, use `Chunks.from_parquet`."
            )

    @classmethod
    def from_parquet(
        cls,
        path: Any,
        y: str | Sequence[str],
        x: str | Sequence[str] | None = None,
        *,
        sample_weight: str | None = None,
        fixed: Mapping[str, str] | None = None,
    ) -> Self:
        """Stream the named columns of Parquet files. This needs pyarrow.

        Columns are matched by name in each file, and may be floats, integers, decimals or booleans.
        A null is a missing value. A folder such as `year=2020` gives its files that column.

        Args:
            path: A file, a list of files, or a folder, whose files are read in order of name.
            y: The response, or several columns for a multivariate model.
            x: The predictors.
            sample_weight: A column of frequencies.
            fixed: For each parameter that is known row by row, its column.
        """
        try:
            from l2ejax.sources.parquet import Parquet
        except ImportError as error:
            raise ImportError(
                'Parquet needs pyarrow. Run: pip install pyarrow (or pip install ".[parquet]" in a '
                "clone of l2ejax)."
            ) from error

        return cls(Parquet.of(path, y, x, sample_weight, fixed))

    def blocks(self) -> Iterator[Block]:
        """One pass."""
        items = self.factory()
        if not isinstance(items, Iterable) or hasattr(items, "shape"):
            raise TypeError(
                f"The `factory` of `Chunks` returned a {type(items).__name__}. "
                "It must return an iterator of blocks, or yield them."
            )
        for number, item in enumerate(items):
            if isinstance(item, tuple) and not isinstance(item, Block) and not 1 <= len(item) <= 4:
                raise InputError(
                    f"Block {number} is a tuple of {len(item)} items. "
                    "Give `y`, `(y, X)`, `(y, X, sample_weight)` or `(y, X, sample_weight, fixed)`."
                )
            yield Block(*item) if isinstance(item, tuple) else Block(item)

    def without_rows(self) -> "Chunks":
        """What a fit's pickle keeps: the factory, unless it would bring rows along."""
        try:
            _NoRows(io.BytesIO()).dump(self.factory)
        except (pickle.PicklingError, AttributeError, TypeError):
            return Chunks(_left_behind)
        return self


class _NoRows(pickle.Pickler):
    """Refuses what may be rows: a collection of blocks, an array, a frame or a list of numbers."""

    def persistent_id(self, part: Any) -> None:
        numbers = isinstance(part, list | tuple) and any(isinstance(each, float) for each in part)
        if part is iter or numbers or hasattr(type(part), "shape"):
            raise pickle.PicklingError


def _left_behind() -> Iterable[Any]:
    raise InputError(
        "The rows cannot be read again, because the `factory` of their `Chunks` held them or could "
        "not be pickled. Use a function at the top level of a module, which reads them from files."
    )
