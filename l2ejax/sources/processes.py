"""One source made of the rows of every process under `jax.distributed`.

All that is global goes through `_shared`, which every process calls at the same points. It carries
errors as well as values, so a process that fails takes the others with it.
"""

import io
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from l2ejax.errors import InputError
from l2ejax.execution.arrays import added
from l2ejax.execution.place import working
from l2ejax.inputs.rows import Rows, bucket
from l2ejax.sources import rare
from l2ejax.sources.paged import PagedSource
from l2ejax.sources.pages import Kernel, joined
from l2ejax.sources.sampling import Picked, scrambled
from l2ejax.sources.source import Source

_SAME_CALL = "Every process must make the same call, with the same model, options and seed."


class ProcessSource(Source):
    """`count`, `total`, `sample` and `sum` are global, and identical to the bit in every process.

    `map` and `labels` describe this process's own rows.
    """

    def __init__(self, open_local: Callable[[], PagedSource]):
        self._together = True

        def describe() -> tuple[Any, ...]:
            self.local = local = open_local()
            if not local.count:
                raise InputError("It has no rows. Give every process some, or start fewer.")
            event, columns, censored = local.layout
            form = f"y of shape {event}, X of {columns} columns named {local.labels.x}"
            form = "censored " * censored + form
            return (
                local.count,
                local.total,
                local.weighted,
                f"{form} and the row-wise values {local.per_row}",
            )

        _shared("meet", tuple)  # JAX links the processes at first contact, and cannot wait long
        counts, totals, weighted, forms = zip(*_shared("open", describe), strict=True)
        for process, form in enumerate(forms):
            if form != forms[0]:
                raise InputError(
                    f"A row of process {process} has {form}, but one of process 0 has {forms[0]}. "
                    "Give every process the same columns, in the same order."
                )
        self._starts = np.cumsum([0, *counts])
        self.count, self.total = int(self._starts[-1]), float(sum(totals))
        self.weighted = bool(any(weighted))
        self.layout, self.labels = self.local.layout, self.local.labels
        self.per_row, self.passes = self.local.per_row, self.local.passes

    def sample(self, size: int, seed: int) -> Rows:
        if self.count <= size:
            return self._gathered("all rows", lambda: self.local.draw(size, seed)).rows
        rng, me = np.random.default_rng(seed), jax.process_index()
        shares, _ = np.histogram(rng.choice(self.count, size, replace=False), self._starts)
        seeds = rng.integers(2**63, size=len(shares))
        name = f"sample {size} with seed {seed}"
        drawn = self._gathered(name, lambda: self.local.draw(int(shares[me]), int(seeds[me])))
        return rare.completed(drawn.take(rng.permutation(size)), self.spares)

    def heaviest(self, size: int) -> Picked:
        return self._gathered(f"{size} rows by weight", lambda: self.local.heaviest(size))

    def spares(self) -> Picked:
        return self._all_spares

    def sum(self, kernel: Kernel, static: Any, *args: Any) -> Any:
        self.passes += 1

        def local_sum() -> tuple[Any, Any]:
            return self.local.sum(kernel, static, *args), jax.tree.leaves(args)

        parts, points = zip(*self._shared(f"sum {kernel.__name__}", local_sum), strict=True)
        for process, point in enumerate(points):
            if not all(map(_alike, point, points[0])):
                raise InputError(f"Process {process} is not at process 0's estimate. {_SAME_CALL}")
        return added(parts)

    def map(self, kernel: Kernel, static: Any, *args: Any) -> Iterator[Any]:
        self.passes += 1
        return self.local.map(kernel, static, *args)

    @cached_property
    def _all_spares(self) -> Picked:
        spares = self._gathered("rare rows", self.local.spares)
        return spares.take(np.argsort(scrambled(spares.position)))

    def _gathered(self, name: str, pick: Callable[[], Picked]) -> Picked:
        parts = zip(self._shared(name, pick), self._starts, strict=False)
        return joined(part._replace(position=part.position + start) for part, start in parts)

    def _shared(self, name: str, work: Callable[[], Any]) -> list[Any]:
        if not self._together:
            raise InputError("This needs the rows of all processes, which a saved copy lacks.")
        return _shared(name, work)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_together": False}


def _shared(name: str, work: Callable[[], Any]) -> list[Any]:
    """Every process's value of `work()`, a pytree of arrays. If it fails in one, all raise."""
    try:
        leaves, structure = jax.tree.flatten(work())
    except Exception as error:
        _gather(["failed", type(error).__name__, str(error)])
        raise
    messages = _gather(["done", name, *leaves])
    for process, (outcome, what, *details) in enumerate(messages):
        if outcome == "failed":
            kind = {"ValueError": ValueError, "TypeError": TypeError}.get(str(what), RuntimeError)
            raise kind(f"Process {process} failed with {what}: {details[0]}")
    for process, (_, what, *details) in enumerate(messages):
        if what != name or len(details) != len(leaves):
            raise InputError(f"Process {process} asks for '{what}', not '{name}'. {_SAME_CALL}")
    return [jax.tree.unflatten(structure, details) for _, _, *details in messages]


def _gather(arrays: list[Any]) -> list[list[np.ndarray]]:
    """Every process's arrays, which may differ in number and shape."""
    buffer = io.BytesIO()
    for array in arrays:
        np.save(buffer, array, allow_pickle=False)
    data = np.frombuffer(buffer.getvalue(), np.uint8)
    try:
        with working():
            sizes = process_allgather(np.array([len(arrays), len(data)]))
            longest = max(bucket(int(sizes[:, 1].max())), 2**15)
            rows = process_allgather(np.pad(data, (0, longest - len(data))))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise RuntimeError(f"Another process has died or cannot be reached: {error}") from error
    files = map(io.BytesIO, rows)
    return [[np.load(file) for _ in range(n)] for file, n in zip(files, sizes[:, 0], strict=True)]


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Equal, but for the rounding in which two kinds of processor may differ."""
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    size = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=1e-6 * size, equal_nan=True)
