"""Values of y that are known only to lie in an interval."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from l2ejax.errors import InputError
from l2ejax.inputs.rows import ENDS, OPEN
from l2ejax.inputs.scan import first_fault
from l2ejax.inputs.tables import Table, aligned, read


@jax.tree_util.register_pytree_node_class
class Censored:
    """Rows of y that lie from `low` to `high`, ends included. Pass them to a fit as `y`.

    Equal ends are an exact value, and an infinite end is open. A row with NaN at either end, or
    with both ends open, is missing. A single number stands for every row.

    Examples:
        Exactly 2, from 3 to 4, at least 5, and at most 1:

        >>> y = l2.Censored([2, 3, 5, -np.inf], [2, 4, np.inf, 1])
    """

    low: Any
    high: Any
    _index: Any = None
    """The rows' pandas index, if they came with one."""

    def __init__(self, low: Any, high: Any):
        low, high = self._read(low=low, high=high)
        self.low, self.high = low, _valid(high, ~(low > high))
        self._refuse(low > high, "`low` is above `high`: it is", low, "Swap or mend the ends.")

    @classmethod
    def right(cls, time: Any, event: Any) -> Self:
        """y equals `time` where `event` is 1, and is at least that where it is 0.

        Examples:
            >>> days, died, *_ = l2.datasets.load("lung").values()
            >>> fit = l2.fit(l2.Weibull(), l2.Censored.right(days, died), criterion=l2.MLE())
            >>> print("{shape:.2f} {scale:.0f}".format(**fit.params))
            1.32 418
        """
        made = cls.__new__(cls)
        time, exact, xp = made._flagged(time=time, event=event)
        made.low, made.high = time, xp.where(exact == 0, np.inf, time * exact)
        return made

    @classmethod
    def left(cls, value: Any, below: Any) -> Self:
        """y is at most `value` where `below` is 1, and equals it where that is 0.

        Examples:
            >>> reading, limit = np.array([0.1, 0.7, 1.2]), 0.5
            >>> y = l2.Censored.left(np.maximum(reading, limit), reading < limit)
        """
        made = cls.__new__(cls)
        value, under, xp = made._flagged(value=value, below=below)
        made.low, made.high = xp.where(under == 1, -np.inf, value * (1 - under)), value
        return made

    def _read(self, **arguments: Any) -> list[Any]:
        if any(isinstance(value, jax.core.Tracer) for value in arguments.values()):
            return jnp.broadcast_arrays(*(jnp.asarray(v, float) for v in arguments.values()))
        tables = {name: read(value, name) for name, value in arguments.items()}
        columns = {name: table for name, table in tables.items() if table.values.ndim}
        if not columns or len({table.values.shape[1:] for table in columns.values()}) > 1:
            shapes = " and ".join(f"`{k}` has shape {t.values.shape}" for k, t in tables.items())
            raise InputError(f"{shapes}. Give one value for each row.")
        self._index = aligned(columns)
        arrays = np.broadcast_arrays(*(table.values for table in tables.values()))
        return [np.array(array, float) for array in arrays]

    def _flagged(self, **arguments: Any) -> tuple[Any, Any, Any]:
        """Values, their flags, and their array library."""
        value, flag = self._read(**arguments)
        xp, known = value.__array_namespace__(), (flag == 0) | (flag == 1)
        name = list(arguments)[1]
        remedy = f"It must be 0 or 1: for other codes, compare, as in `{name} == 2`."
        self._refuse(~known & ~xp.isnan(flag), f"`{name}` is", flag, remedy)
        return _valid(value, known & xp.isfinite(value)), flag, xp

    def _refuse(self, bad: Any, subject: str, shown: Any, remedy: str) -> None:
        if isinstance(bad, np.ndarray) and bad.any():
            table = Table(np.where(bad, shown, np.nan), None, self._index)
            found = first_fault(table, np.asarray(bad.reshape(len(bad), -1).any(1)), np.isnan, 0)
            raise InputError(f"{subject} {found}. {remedy}")

    @property
    def ndim(self) -> int:
        return self.low.ndim

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, rows: Any) -> Self:
        """Some rows, by position or by a mask."""
        rows = rows if isinstance(rows, slice | tuple) else np.asarray(rows)
        taken = jax.tree.map(lambda end: end[rows], self)
        if self._index is not None and taken.ndim == self.ndim == 1:
            taken._index = self._index[rows]
        return taken

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            "Censored values are intervals, not numbers. They can be the `y` of `fit`, `fit_many`, "
            "`fit_path` or `log_density`, and nothing else."
        )

    def __repr__(self) -> str:
        return f"<Censored: {self.low.size:,} values, {(self.low == self.high).sum():,} exact>"

    def tree_flatten(self) -> tuple[Any, None]:
        return (self.low, self.high), None

    @classmethod
    def tree_unflatten(cls, _: None, ends: Any) -> Self:
        made = cls.__new__(cls)
        made.low, made.high = ends
        return made


def _valid(values: Any, valid: Any) -> Any:
    return values.__array_namespace__().where(valid, values, np.nan)


def unpacked(y: Any, discrete: bool) -> tuple[Any, dict[str, Any]]:
    """y as plain numbers, and the `ENDS` if it is censored. Samples keep their list or dict.

    The number that stands for an interval is its middle or its one finite end. It guides starts.
    """
    samples = list(y.values()) if isinstance(y, Mapping) else y
    if isinstance(y, Censored):
        plain, *ends = _columns(y, discrete)
    elif isinstance(samples, list | tuple) and Censored in map(type, samples):
        whole = [each if isinstance(each, Censored) else Censored(each, each) for each in samples]
        plain, *ends = (
            dict(zip(y, part, strict=True)) if isinstance(y, Mapping) else list(part)
            for part in zip(*(_columns(each, discrete) for each in whole), strict=True)
        )
    else:
        return y, {}
    return plain, dict(zip(ENDS, ends, strict=True))


def _columns(y: Censored, discrete: bool) -> tuple[Any, Any, Any]:
    low, high = (np.clip(np.asarray(end, float), -OPEN, OPEN) for end in (y.low, y.high))
    plain = np.where(low == -OPEN, high, np.where(high == OPEN, low, low / 2 + high / 2))
    plain = np.where((abs(plain) == OPEN) | np.isnan(low + high), np.nan, plain)
    if discrete:
        plain = np.where(low < high, np.floor(plain), plain)
    if y._index is not None:
        import pandas as pd

        plain = (pd.Series if plain.ndim == 1 else pd.DataFrame)(plain, y._index)
    return plain, low, high
