"""Run models where they can be stopped.

A thread inside ONNX Runtime hears no signal. So runs take place on other threads, and whatever ends
the wait for them, such as Ctrl-C or a time limit, also ends the runs before their next node.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass
class _Stop:
    """How to end what one pool's threads are running."""

    actions: list[Callable[[], object]] = field(default_factory=list)
    is_due: bool = False


_thread = threading.local()


@contextlib.contextmanager
def stoppable_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool whose runs end with this block."""
    stop = _Stop()
    with ThreadPoolExecutor(count, initializer=setattr, initargs=(_thread, "stop", stop)) as pool:
        try:
            yield pool
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            stop.is_due = True
            for action in tuple(stop.actions):
                action()


@contextlib.contextmanager
def stopped_by(action: Callable[[], object]) -> Iterator[None]:
    """Inside `interruptibly`, say how this block is to be ended from another thread."""
    stop: _Stop = _thread.stop
    stop.actions.append(action)
    try:
        if stop.is_due:
            action()
        yield
    finally:
        stop.actions.remove(action)


def interruptibly(work: Callable[[], T], seconds: float | None = None) -> T:
    """Return `work()`. Raises `TimeoutError` if that takes more than `seconds`."""
    if seconds is None and hasattr(_thread, "stop"):
        return work()
    with stoppable_threads(1) as pool:
        future = pool.submit(work)
        if not wait([future], seconds).done:
            raise TimeoutError
    try:
        return future.result()
    finally:
        del future  # whose exception would keep the work, and its model, in a cycle
