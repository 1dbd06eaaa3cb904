"""Rows that are read from `Chunks` on every pass."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, zip_longest
from typing import Any, Self

import jax
import numpy as np

from l2ejax.errors import InputError
from l2ejax.execution.place import Devices
from l2ejax.execution.threads import streamed
from l2ejax.inputs.checks import Request
from l2ejax.inputs.rows import Rows, without_ends
from l2ejax.sources.chunks import Chunks
from l2ejax.sources.paged import PagedSource, plan, watched
from l2ejax.sources.pages import joined
from l2ejax.sources.rare import Spares
from l2ejax.sources.reader import Reader
from l2ejax.sources.sampling import Pool

_LEAST_PIECE = 2048
_UNKNOWN_COUNT = 2**62


class StreamSource(PagedSource):
    """A stream. The first pass, made here, checks the rows and keeps what samples need.

    Blocks are regrouped into pieces of one size, so that no result depends on how they were cut.
    Later passes compare each piece's checksum with the first.
    """

    def __init__(self, chunks: Chunks, request: Request, devices: Devices | None = None):
        self.devices, self.count, self.total, self.passes = devices, 0, 0.0, 1
        self._reader = Reader(chunks, request)
        self._pool: Pool | None = Pool()
        self._spares = Spares()
        self._marks: list[tuple[int, int]] = []

        blocks = self._reader.rows()
        first = next(blocks, None)
        if first is None and hasattr(self._reader, "labels") and self._reader.labels.dropped:
            raise InputError('`Chunks` gave no rows that are complete. missing="raise" says why.')
        if first is None:
            raise InputError(
                "`Chunks` gave no rows to fit. If its factory returns an iterator that was used "
                "before, make it return a new one at each call."
            )
        self._shapes = jax.tree.map(lambda column: np.empty((0, *column.shape[1:])), first)
        self._size = max(plan(first, _UNKNOWN_COUNT, devices).rows, _LEAST_PIECE)
        pieces = ((piece, len(piece[0].weight)) for piece in self._marked(chain([first], blocks)))
        for (rows, mark, _), count in watched(pieces, 1, None):
            self._pool.add(rows, self.count)
            self._spares.add(rows, self.count)
            self._marks.append(mark)
            self.count += count
            self.weighted |= bool((rows.weight != 1).any())
            self.total += float(rows.weight.sum())

        self.per_row = tuple(sorted(without_ends(first.known)))
        self.layout, self.labels = self._reader.layout, self._reader.labels

    def take(self, position: np.ndarray) -> Rows:
        if self._pool and (kept := self._pool.find(position)) is not None:
            return kept
        self.passes += 1
        order = np.argsort(position)
        piece, within = np.divmod(position[order], self._size)
        found = [rows.take(within[piece == at]) for at, rows in enumerate(self._pieces())]
        return joined(found).take(np.argsort(order))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no rows, so its samples cost a pass. It runs on the default device."""
        kept = {name: value for name, value in vars(self).items() if name != "runner"}
        return kept | {"devices": None, "_pool": None, "_spares": None, "_heaviest": None}

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _pieces(self) -> Iterator[Rows]:
        pieces = zip_longest(self._marked(self._reader.rows()), self._marks)
        for at, (piece, before) in enumerate(pieces):
            rows, mark, block = piece or (self._shapes, (0, 0), 0)
            if mark != before:
                rows_before = before[0] if before else 0
                raise InputError(self._change(at * self._size, mark[0], rows_before, block))
            yield rows

    _scanned = _pieces

    def _marked(self, blocks: Iterable[Rows]) -> Iterator[Any]:
        """Each piece, its mark, and its last block. Threads mark them while the next is read."""
        jobs = (partial(_mark, rows, self._reader.number) for rows in self._regrouped(blocks))
        return streamed(jobs, 1)

    def _change(self, start: int, now: int, before: int, block: int) -> str:
        if start + now == 0:
            return (
                f"`Chunks` gave {self.count} rows on pass 1 and none on pass {self.passes}: "
                "its factory returns a one-shot iterator, which is now exhausted. "
                "Make it return a new iterator at each call."
            )
        if now < before:
            what = f"ended after {start + now} rows, not {self.count}"
        elif now > before:
            what = f"went on past the {self.count} rows of the first, to block {block}"
        else:
            first, last = self.labels.position(start), self.labels.position(start + now - 1)
            what = f"gave other values somewhere in rows {first} to {last}, by block {block}"
        return (
            f"The data changed between passes: pass {self.passes} {what}. The factory of `Chunks` "
            "must give the same rows in the same order each time: seed any random numbers inside "
            "it, and read a copy of files that are being written."
        )

    def _regrouped(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        """Each block is copied before the next is asked for, so a factory may reuse its arrays."""
        piece, filled = self._blank(), 0
        for rows in blocks:
            at, count = 0, len(rows.weight)
            while at < count:
                step = min(count - at, self._size - filled)
                for to, column in zip(jax.tree.leaves(piece), jax.tree.leaves(rows), strict=True):
                    to[filled : filled + step] = column[at : at + step]
                at, filled = at + step, filled + step
                if filled == self._size:
                    yield piece
                    piece, filled = self._blank(), 0
        if filled:
            yield piece.take(slice(filled))

    def _blank(self) -> Rows:
        return jax.tree.map(lambda like: np.empty((self._size, *like.shape[1:])), self._shapes)


def _mark(rows: Rows, block: int) -> tuple[Rows, tuple[int, int], int]:
    """A piece's mark is its length and its checksum."""
    checksum = 0
    for column in jax.tree.leaves(rows):
        checksum = zlib.crc32(column, checksum)
    return rows, (len(rows.weight), checksum), block
