"""What the sources of one process share: passes through a runner, and samples."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import jax
import numpy as np

from l2ejax.execution.arrays import added
from l2ejax.execution.place import current_device
from l2ejax.execution.progress import progress
from l2ejax.execution.stages import compiles_passes
from l2ejax.inputs.rows import Rows
from l2ejax.sources import rare, sampling
from l2ejax.sources.cores import Cores, Direct
from l2ejax.sources.pages import Kernel, Runner, Task
from l2ejax.sources.sampling import Picked
from l2ejax.sources.shards import Shards
from l2ejax.sources.source import Source

_DIRECT = Direct(20_000, 20_000)
"""An accelerator takes the passes over more rows than one of these blocks."""
_MOST_DIRECT_ROWS = 100_000
"""On a CPU a pass over more is compiled, which takes seconds. Up to here that would save a fifth of
a fit's time, and only from the second fit with as many columns."""


class PagedSource(Source):
    """Rows that this process can read."""

    _shapes: Rows
    """Rows with the shapes of this source's."""
    _spares: rare.Spares | None = None
    _heaviest: Picked | None = None

    @abstractmethod
    def take(self, position: np.ndarray) -> Rows:
        """A float64 NumPy copy of the rows at these positions."""

    @abstractmethod
    def _scanned(self) -> Iterable[Rows]:
        """All rows, as NumPy, a few at a time."""

    @abstractmethod
    def _pieces(self) -> Iterable[Any]:
        """All rows, as the runner reads them."""

    @cached_property
    def runner(self) -> Runner:
        return plan(self._shapes, self.count, self.devices)

    def spares(self) -> Picked:
        if self._spares is None:
            self.passes += 1
            found, start = rare.Spares(), 0
            for rows in self._scanned():
                found.add(rows, start)
                start += len(rows.weight)
            self._spares = found
        return self._spares.rows()

    def heaviest(self, size: int) -> Picked:
        if self._heaviest is None or len(self._heaviest.position) < min(size, self.count):
            self.passes += 1
            self._heaviest = sampling.heaviest(self._scanned(), size)
        return self._heaviest

    def draw(self, size: int, seed: int) -> Picked:
        """A uniform sample."""
        position = sampling.positions(self.count, size, seed)
        return Picked(position, self.take(position))

    def sample(self, size: int, seed: int) -> Rows:
        drawn = self.draw(size, seed)
        return drawn.rows if self.count <= size else rare.completed(drawn, self.spares)

    def sum(self, kernel: Kernel, static: Any, *args: Any) -> Any:
        return added(part for part, _ in self._pass(Task(kernel, static, True), args))

    def map(self, kernel: Kernel, static: Any, *args: Any) -> Iterator[Any]:
        for part, count in self._pass(Task(kernel, static, False), args):
            yield jax.tree.map(lambda column, count=count: column[:count], part)

    def _pass(self, task: Task, args: tuple) -> Iterator[tuple[Any, int]]:
        self.passes += 1
        runner = self.runner
        if isinstance(runner, Cores) and not compiles_passes():
            runner = _DIRECT
        return watched(runner.run(self._pieces(), task, args), self.passes, self.count)


def plan(like: Rows, count: int, devices: Sequence[Any] | None) -> Runner:
    """How to run passes over `count` rows shaped as `like`. None means JAX's default device."""
    devices = devices or [current_device()]
    on_cpu = devices[0].platform == "cpu"
    if len(devices) == 1 and count <= (_MOST_DIRECT_ROWS if on_cpu else _DIRECT.rows):
        return _DIRECT
    if len(devices) > 1 or not on_cpu:
        return Shards.plan(like, count, devices)
    # JAX keys its caches on this setting, so leave it unset where that means the same.
    return Cores.plan(like, count, None if devices[0] == jax.local_devices()[0] else devices[0])


def watched(steps: Any, number: int, total: int | None) -> Iterator[tuple[Any, int]]:
    """A generator's (item, rows) pairs, with a progress bar if they are slow and someone looks."""
    with closing(steps), ExitStack() as stack:
        advance = None
        for item, count in steps:
            # The clock starts after the first step, which may have been compiling.
            advance = advance or stack.enter_context(progress(total, "rows", f"Pass {number}"))
            advance(count)
            yield item, count
