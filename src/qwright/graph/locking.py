"""Locks between processes, which end with their holder however it ends."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock file, and remove it afterwards. Yields whether the lock was had.

    It is not if the file system has no locks. Without `wait`, the file must exist and be free.
    """
    with contextlib.ExitStack() as held:
        try:
            is_held = _acquire(path, wait, held)
        except OSError:
            is_held = False
        try:
            yield is_held
        finally:
            if is_held or wait:
                with contextlib.suppress(OSError):  # Windows keeps a file that is open
                    path.unlink()


def _acquire(path: Path, wait: bool, held: contextlib.ExitStack) -> bool:
    from filelock import lock_descriptor  # which takes a while to import

    while True:
        descriptor = held.enter_context(path.open("ab" if wait else "r+b")).fileno()
        if not lock_descriptor(descriptor, blocking=wait, poll_interval=0.01):
            return False
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return True
        held.close()  # its last holder removed this file while we waited
