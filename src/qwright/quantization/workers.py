"""Spread independent jobs over the cores."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from qwright.kernels.execute import usable_cores

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")
_libraries = functools.cache(ThreadpoolController)


def spread(work: Callable[[Job], Outcome], jobs: Sequence[Job]) -> list[Outcome]:
    """A job for each core beats all cores on each product: BLAS's threads wait for each other."""
    cores = usable_cores()
    limit = _libraries().limit(limits=max(1, cores // max(1, len(jobs))), user_api="blas")
    with limit, ThreadPoolExecutor(cores) as pool:
        return list(pool.map(work, jobs))
