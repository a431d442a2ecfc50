"""The `qwright` command: arguments in, reports out."""

from qwright.cli.commands import main, supervised_main

__all__ = ["main", "supervised_main"]
