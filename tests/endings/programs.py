"""The command as users start it, in a process of its own."""

import resource
import subprocess
import sys
import time
from pathlib import Path

CASES = Path(__file__).parent
_MEMORY = 1 << 30  # bytes of data


def start(*arguments, before="", **options):
    """`before` is Python code that runs first."""
    code = f"import qwright.cli\n{before}\nqwright.cli.supervised_main()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([sys.executable, "-c", code, *arguments], **options)


def finish(process, seconds=60):
    """Return the status, and all that was printed."""
    with process:
        try:
            streams = process.communicate(timeout=seconds)
        finally:
            process.kill()
    return process.returncode, " ".join(b"".join(filter(None, streams)).decode().split())


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))

    return finish(start(*arguments, preexec_fn=cap))


def wait_for(folder, pattern):
    deadline = time.monotonic() + 60
    while not any(folder.glob(pattern)):
        assert time.monotonic() < deadline, f"{pattern} did not appear"
        time.sleep(0.02)
