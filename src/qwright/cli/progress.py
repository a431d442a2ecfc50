"""Show work that turns out to be long: beside a spinner or, in a log, as a line now and then."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

from rich.status import Status
from rich.text import Text

from qwright.cli.text import console, printable

DELAY_SECONDS, LOG_SECONDS = 2.0, 60.0


class _ShowStep(logging.Handler):
    def __init__(self, status: Status) -> None:
        super().__init__()
        self._status = status

    def emit(self, record: logging.LogRecord) -> None:
        self._status.update(Text(printable(record.getMessage())))


class _LogStep(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._last = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) - self._last >= LOG_SECONDS:
            self._last = now
            console(stderr=True).print(Text(printable(record.getMessage())))


@contextlib.contextmanager
def spinner(*, enabled: bool) -> Iterator[None]:
    if not (enabled and sys.stderr.isatty()):
        with _handling(_LogStep()) if enabled else contextlib.nullcontext():
            yield
        return
    status = Status("Starting", console=console(stderr=True))
    timer = threading.Timer(DELAY_SECONDS, status.start)
    timer.start()
    try:
        with _handling(_ShowStep(status)):
            yield
    finally:
        timer.cancel()
        timer.join()
        status.stop()


@contextlib.contextmanager
def _handling(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("qwright.progress")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
