"""The one pool of threads. XLA runs a small program on one core, so programs run side by side."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from functools import cache
from threading import Lock
from typing import Any

from threadpoolctl import ThreadpoolController

from l2ejax.execution.place import current_device, working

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
    if len(jobs) == 1:
        return (job() for job in jobs)
    return streamed(jobs, len(jobs))


class _OneBlasThread:
    """A context in which BLAS has one thread. The last caller to leave puts its count back.

    BLAS's idle threads spin, and take from XLA's far more than they gain on a search's matrices.
    """

    def __init__(self) -> None:
        self._lock, self._callers, self._limit = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._limit.enter_context(_controller().limit(limits=1, user_api="blas"))
            self._callers += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._limit.close()


_controller, one_blas_thread = cache(ThreadpoolController), _OneBlasThread()
