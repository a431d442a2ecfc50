"""Do a command's work in a child process, so that its drafts go even if it crashes or is stuck."""

import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from types import FrameType

from qwright.cli.presentation import BAD_INPUT, FAILED, print_error

_GRACE_SECONDS = 2  # for the child to stop by itself. One long node cannot be interrupted.
_STEPS, _DRAFTS = "qwright.progress", "qwright.drafts"
_STEPS_OF_THE_RESULT = ("Verifying", "Compiling", "Timing", "Writing")
_SHOW_CURSOR = "\x1b[?25h"


def _requests_to_stop() -> list[signal.Signals]:
    """Those that this system has, and that the caller has not turned off, as nohup does."""
    found = (getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"))
    return [number for number in found if number and signal.getsignal(number) != signal.SIG_IGN]


def exit_on_signals() -> None:
    """As an exception, a request to stop removes the drafts and gives the cursor back."""
    numbers = _requests_to_stop()

    def stop(number: int, _: FrameType | None) -> None:
        for other in numbers:  # Ctrl-C comes from the terminal, and again from the supervisor
            signal.signal(other, lambda *_: None)
        sys.exit(128 + number)

    for number in numbers:
        signal.signal(number, stop)


def supervised(work: Callable[[], None]) -> None:
    if not hasattr(os, "fork"):
        return work()
    ours, theirs = socket.socketpair()
    numbers = _requests_to_stop()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or else the child's status would be lost
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # until both sides can handle them
    child = os.fork()
    (theirs if child else ours).close()
    if child:
        sys.exit(_supervise(child, ours, numbers))
    for name in (_STEPS, _DRAFTS):
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).addHandler(_Tell(theirs))
    threading.Thread(target=_die_with_supervisor, args=(theirs,), daemon=True).start()
    exit_on_signals()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    return work()


class _Tell(logging.Handler):
    def __init__(self, supervisor: socket.socket) -> None:
        super().__init__()
        self._supervisor = supervisor

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            self._supervisor.sendall(f"{json.dumps([record.name, record.getMessage()])}\n".encode())


def _die_with_supervisor(supervisor: socket.socket) -> None:
    with contextlib.suppress(OSError):
        supervisor.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


def _supervise(child: int, channel: socket.socket, numbers: list[signal.Signals]) -> int:
    """Wait for the child, remove what it left, and return the exit status."""
    requests: list[int] = []

    def forward(number: int, _: FrameType | None) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL if number == signal.SIGALRM else number)
        if not requests:
            signal.alarm(_GRACE_SECONDS)
        requests.append(number)

    for number in (*numbers, signal.SIGALRM):
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    told: dict[str, list[str]] = {_STEPS: ["Starting"], _DRAFTS: []}
    for line in channel.makefile("rb"):
        if line.endswith(b"\n"):
            name, message = json.loads(line)
            told[name].append(message)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, [*numbers, signal.SIGALRM])
    for draft in told[_DRAFTS]:
        shutil.rmtree(draft, ignore_errors=True)
    if status < 0 and os.isatty(2):
        os.write(2, f"{_SHOW_CURSOR}\n".encode())
    if status and requests:
        return 128 + requests[0]
    return status if status >= 0 else _explain_death(-status, told[_STEPS][-1])


def _explain_death(number: int, step: str) -> int:
    way_out = (
        "The system may have run out of memory: try smaller samples, or fewer."
        if number == signal.SIGKILL
        else "ONNX Runtime may not survive this model on these inputs: try other --data."
    )
    print_error(f"The work died ({signal.strsignal(number)}) at the step '{step}'. {way_out}")
    return FAILED if step.startswith(_STEPS_OF_THE_RESULT) else BAD_INPUT
