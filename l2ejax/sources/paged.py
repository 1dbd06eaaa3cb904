"""What the sources of one process share: passes through a runner, and samples."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import jax
import numpy as np

from l2ejax.execution.arrays import added
from l2ejax.execution.progress import progress
from l2ejax.inputs.rows import Rows
from l2ejax.sources import rare, sampling
from l2ejax.sources.devices import plan
from l2ejax.sources.pages import Runner, Task
from l2ejax.sources.sampling import Picked
from l2ejax.sources.source import Kernel, Source


class PagedSource(Source):
    """Rows that this process can read."""

    @abstractmethod
    def take(self, position: np.ndarray) -> Rows:
        """A float64 NumPy copy of the rows at these positions."""

    @abstractmethod
    def spares(self) -> Picked:
        """A few rows of every category."""

    @abstractmethod
    def _like(self) -> Rows:
        """Rows with the shapes of this source's."""

    @abstractmethod
    def _pieces(self) -> Iterable[Any]:
        """All rows, as the runner reads them."""

    @cached_property
    def runner(self) -> Runner:
        return plan(self._like(), self.count, self.devices)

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
        return watched(self.runner.run(self._pieces(), task, args), self.passes, self.count)

    def __getstate__(self) -> dict[str, Any]:
        """A copy runs on the default device of the process that loads it."""
        state = {**vars(self), "devices": None}
        state.pop("runner", None)
        return state


def watched(steps: Any, number: int, total: int | None) -> Iterator[tuple[Any, int]]:
    """A generator's (item, rows) pairs, with a progress bar if they are slow and someone looks."""
    with closing(steps), ExitStack() as stack:
        advance = None
        for item, count in steps:
            # The clock starts after the first step, which may have been compiling.
            advance = advance or stack.enter_context(progress(total, "rows", f"Pass {number}"))
            advance(count)
            yield item, count
