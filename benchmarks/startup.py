"""How long `qwright --help` takes, beside a Python that does nothing."""

import functools
import subprocess
import sys
from pathlib import Path

from benchmarks import harness

if __name__ == "__main__":
    commands = {
        "qwright --help": [Path(sys.executable).with_name("qwright"), "--help"],
        "python -c pass": [sys.executable, "-c", "pass"],
    }
    run = functools.partial(subprocess.run, check=True, capture_output=True)
    times = harness.interleaved_ms({k: functools.partial(run, c) for k, c in commands.items()}, 20)
    harness.print_table(["command", "ms"], [[name, f"{ms:.0f}"] for name, ms in times.items()])
