"""Run one verb, and turn its outcome into output and an exit status."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import typer

from qwright.report import InputError, Report, VerificationError, brief

FAILED, BAD_INPUT = 1, 2


def print_error(message: str) -> None:
    from qwright.cli.text import printable

    print(f"error: {printable(message)}", file=sys.stderr)


@dataclass(frozen=True)
class Presentation:
    json: bool
    report_file: Path | None
    quiet: bool
    verbose: bool
    other_files: list[str | None]  # which the report must not overwrite

    @property
    def wants_page(self) -> bool:
        return self.report_file is not None and _is_page(self.report_file)

    def run(self, verb: Callable[[], Report]) -> None:
        from qwright.cli.progress import spinner

        with self.guarded():
            try:
                with spinner(enabled=not self.quiet):
                    report = verb()
            except VerificationError as error:
                self._show(error.report)
                raise
            self._show(report)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Refuse a bad report file before any work, and turn an error into a line and a status."""
        from qwright.cli.text import printable

        try:
            self._check_report_file()
            yield
        except BrokenPipeError:
            raise
        except Exception as error:
            if self.verbose:
                lines = traceback.format_exc().splitlines()
                print(*map(printable, lines), sep="\n", file=sys.stderr)
            message = str(error)
            if not isinstance(error, InputError | VerificationError):
                message = f"{type(error).__name__}: {brief(error)}. Add -v for the traceback."
            print_error(message)
            raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else FAILED) from None

    def save(self, *, as_page: Callable[[], str], as_json: Callable[[], str]) -> None:
        from qwright.graph.placing import writing

        if self.report_file is None:
            return
        self._check_report_file()  # again: a recipe names an output of its own
        text = as_page() if self.wants_page else as_json() + "\n"
        with writing(self.report_file):
            self.report_file.parent.mkdir(parents=True, exist_ok=True)
            self.report_file.write_text(text, encoding="utf-8")

    def _check_report_file(self) -> None:
        path = self.report_file
        if path is None:
            return
        taken = {
            Path(name + end).resolve() for name in self.other_files if name for end in ("", ".data")
        }
        # An unknown file may be the model's sidecar, whose name only the model knows.
        if path.resolve() in taken or _holds_no_report(path):
            raise InputError(f"--report would overwrite {path}. Give the report a name of its own.")
        existing = next(p for p in (path, *path.absolute().parents) if os.path.lexists(p))
        if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
            raise InputError(
                f"Cannot write the report to {path}. Name a file in a writable folder."
            )

    def _show(self, report: Report) -> None:
        from qwright.cli.terminal import print_report, print_warnings

        if self.json:
            print(report.to_json())
        elif self.quiet:
            print_warnings(report)
        else:
            print_report(report, verbose=self.verbose)
        self.save(as_page=report.to_html, as_json=report.to_json)


def _is_page(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm")


def _holds_no_report(path: Path) -> bool:
    if path.suffix.lower() == ".json" or not (os.access(path, os.R_OK) and path.is_file()):
        return False
    with path.open("rb") as file:
        head = file.read(256)
    if head[:2].strip() in (b"", b"{"):
        return False
    from qwright.report.page import SIGNATURE

    return not (_is_page(path) and SIGNATURE.encode() in head)
