"""Spread independent jobs over the cores or, inside `using`, over a cluster."""

import contextlib
import contextvars
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from qwright.kernels.execute import usable_cores
from qwright.quantization.cluster import Cluster, connected
from qwright.runtime.interruption import stoppable_threads

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

ALL_ROOM = 256 << 20  # bytes, for all the jobs that run here at once
_libraries = functools.cache(ThreadpoolController)
_cluster = contextvars.ContextVar[Cluster | None]("cluster", default=None)


@contextlib.contextmanager
def using(address: str | None) -> Iterator[None]:
    with contextlib.nullcontext() if address is None else connected(address) as cluster:
        token = _cluster.set(cluster)
        try:
            yield
        finally:
            _cluster.reset(token)


def parallel_map(
    work: Callable[..., Outcome], jobs: Iterable[Any], *shared: Any, nbytes: int = 1
) -> Iterator[Outcome]:
    """Yield `work(*shared, job)` for each job, in order. All of these must survive pickling.

    `nbytes` is the size of the largest job, and limits how many run on this machine at once.
    """
    if (cluster := _cluster.get()) is None:
        threads = max(1, min(usable_cores(), ALL_ROOM // max(1, nbytes)))
        with _one_blas_thread(), stoppable_threads(threads) as pool:
            yield from _in_order(pool, Future.result, threads, work, shared, jobs)
    else:
        sent = [work, *map(cluster.share, shared)]
        yield from _in_order(cluster.executor, cluster.result, cluster.threads, _alone, sent, jobs)


def on_this_machine(work: Callable[[Job], Outcome], jobs: Sequence[Job]) -> list[Outcome]:
    """Return `work(job)` for jobs that cannot leave this process."""
    with _one_blas_thread(), stoppable_threads(usable_cores()) as pool:
        return list(pool.map(work, jobs))


def _in_order(
    executor: Executor,
    result: Callable[[Future[Outcome]], Outcome],
    threads: int,
    work: Callable[..., Outcome],
    shared: Sequence[Any],
    jobs: Iterable[Any],
) -> Iterator[Outcome]:
    """Unlike `Executor.map`, this takes the next job only when there is room for it."""
    pending: deque[Future[Outcome]] = deque()
    for job in jobs:
        pending.append(executor.submit(work, *shared, job))
        if len(pending) > threads:
            yield result(pending.popleft())
    while pending:
        yield result(pending.popleft())


def _alone(work: Callable[..., Outcome], *arguments: Any) -> Outcome:
    with _one_blas_thread():
        return work(*arguments)


def _one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """A job for each core is faster, and its last bits do not depend on the number of cores."""
    limit: contextlib.AbstractContextManager[object] = _libraries().limit(limits=1, user_api="blas")
    return limit
