"""A spinner for work that turns out to be long."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator

from rich.status import Status
from rich.text import Text

from qwright.cli.text import console, printable

DELAY_SECONDS = 2.0


class _ShowStep(logging.Handler):
    def __init__(self, status: Status) -> None:
        super().__init__()
        self._status = status

    def emit(self, record: logging.LogRecord) -> None:
        self._status.update(Text(printable(record.getMessage())))


@contextlib.contextmanager
def spinner(*, enabled: bool) -> Iterator[None]:
    if not (enabled and sys.stderr.isatty()):
        yield
        return
    status = Status("Starting", console=console(stderr=True))
    logger, handler = logging.getLogger("qwright.progress"), _ShowStep(status)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    timer = threading.Timer(DELAY_SECONDS, status.start)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        status.stop()
        logger.removeHandler(handler)
