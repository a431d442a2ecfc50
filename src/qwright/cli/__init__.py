"""The `qwright` command: arguments in, reports out."""

from qwright.cli.commands import main

__all__ = ["main"]
