"""The blocks of a stream, checked one by one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inputs.checks import Request, check
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import PREDICTORS, Block, Layout, Rows
from l2ejax.inputs.tables import read_rows
from l2ejax.sources.chunks import Chunks


class Reader:
    """Reads `Chunks`. After one whole pass it knows their `layout` and `labels`."""

    layout: Layout
    labels: Labels

    def __init__(self, chunks: Chunks, request: Request):
        self.number = 0
        """The block being read."""
        self._chunks, self._request, self._form = chunks, request, ""
        # What was given to `fit` row by row is as long as the whole stream.
        self._fixed: dict[str, Any] = {}
        self._weight = request.sample_weight
        if self._weight is not None:
            self._weight = read_rows(self._weight, "sample_weight").values

    def rows(self) -> Iterator[Rows]:
        """One pass over the usable rows."""
        first_pass, start, dropped = not self._form, 0, 0
        left_out = []
        for self.number, block in enumerate(self._chunks.blocks()):  # noqa: B020
            count = _length(block.y)
            if count == 0 and (block.X is None or _length(block.X) == 0):
                continue
            try:
                rows, labels = self._checked(block, slice(start, start + count))
            except (ValueError, TypeError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                place = block.place or f"from row {start}"
                raise kind(f"In block {self.number} of `Chunks` ({place}): {error}") from None
            if first_pass and labels.used is not None:
                left_out.append((start, labels.used))
            start, dropped = start + count, dropped + labels.dropped
            if len(rows.weight):
                yield rows
        if first_pass and start:
            self._conclude(start, left_out, dropped)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_chunks": self._chunks.without_rows()}

    def _conclude(self, count: int, left_out: list[tuple[int, np.ndarray]], dropped: int) -> None:
        given = {f"fixed[{name!r}]": values for name, values in self._fixed.items()}
        for argument, values in {**given, "sample_weight": self._weight}.items():
            if values is not None and len(values) != count:
                raise InputError(
                    f"`{argument}` has {len(values)} rows but `Chunks` gave {count}. "
                    "Give one for each row."
                )
        if left_out:
            used = np.ones(count, dtype=bool)
            for start, part in left_out:
                used[start : start + len(part)] = part
            self.labels = replace(self.labels, used=used, dropped=dropped)

    def _checked(self, block: Block, span: slice) -> tuple[Rows, Labels]:
        def per_row(layout: Layout) -> dict[str, Any]:
            for name, value in self._request.per_row(layout).items():
                self._fixed[name] = read_rows(value, f"fixed[{name!r}]").values
            fixed = dict(block.fixed or {})
            for name, values in self._fixed.items():
                fixed[name] = _part(values, span, fixed.get(name), f"fixed[{name!r}]")
            return fixed

        weight = _part(self._weight, span, block.sample_weight, "sample_weight")
        request = replace(self._request, sample_weight=weight, per_row=per_row)
        rows, layout, labels = check(block.y, block.X, request, first_row=span.start)

        form = _form(rows, labels)
        if not self._form:
            self._form, self.layout, self.labels = form, layout, Labels(labels.y, labels.x)
            self._request = Request(request.multivariate, request.discrete, request.missing)
        if form != self._form:
            raise InputError(
                f"it has {form}, but the first block has {self._form}. "
                "Give every block the same columns, in the same order."
            )
        return rows, labels


def _form(rows: Rows, labels: Labels) -> str:
    """The shapes and column names of a row, in words."""
    names = {"y": labels.y if rows.y.ndim > 1 else None, PREDICTORS: labels.x}
    parts = []
    for name, column in {"y": rows.y, **dict(sorted(rows.known.items()))}.items():
        shape = ", ".join(["rows", *map(str, column.shape[1:])])
        parts.append(f"{name} ({shape})" + (f" named {names[name]}" if names.get(name) else ""))
    return " and ".join(parts)


def _part(whole: Any, span: slice, own: Any, argument: str) -> Any:
    """A block's share of values given for the whole stream, or else its own."""
    if whole is None:
        return own
    if own is not None:
        raise InputError(f"`{argument}` is given both here and to `fit`. Drop one.")
    if len(whole) < span.stop:
        raise InputError(f"`{argument}` ends after {len(whole)} rows. Give one for each row.")
    return whole[span]


def _length(value: Any) -> int:
    """The rows of one part of a block. `check` refuses whatever has no length."""
    if isinstance(value, Mapping):
        return _length(next(iter(value.values()), None))
    try:
        return len(value)
    except TypeError:
        return 1
