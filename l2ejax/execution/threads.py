"""The one pool of threads. XLA runs a small program on one core, so programs run side by side."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

from l2ejax.execution.place import batch_mesh, current_device, working

MOST_THREADS = 16
"""Beyond this the threads mostly wait for Python's lock."""

_in_pool = ContextVar("in_pool", default=False)


def thread_count() -> int:
    """One for each core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "l2ejax")


def streamed(jobs: Iterable[Callable[[], Any]], ahead: int) -> Iterator[Any]:
    """The jobs' results in order, from the caller's device, with at most `ahead` of them waiting.

    A job's own jobs run in its thread, since they would wait for ever on a full pool.
    """
    if _in_pool.get():
        yield from (job() for job in jobs)
        return
    pool, device = _pool(thread_count()), current_device()

    def run(job: Callable[[], Any]) -> Any:
        _in_pool.set(True)
        with working([device]):
            return job()

    waiting: deque[Future] = deque()
    try:
        for job in jobs:
            waiting.append(pool.submit(copy_context().run, run, job))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()


def overlapped(jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    """The results of a batch's jobs, in order."""
    # Threads could enqueue their programs on several devices in different orders.
    if len(jobs) == 1 or batch_mesh.get():
        return (job() for job in jobs)
    return streamed(jobs, len(jobs))
