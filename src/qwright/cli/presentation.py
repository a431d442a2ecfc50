"""Run one verb, and turn its outcome into output and an exit status."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import typer

from qwright.report import InputError, Report, VerificationError, brief

FAILED, BAD_INPUT = 1, 2


def print_error(message: str) -> None:
    from qwright.cli.text import printable

    with printing():
        print(f"error: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """The exit status tells of the work, whether or not anyone reads what is printed."""
    try:
        yield
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            with contextlib.suppress(OSError):
                print(f"warning: Cannot print the report: {error.strerror}.", file=sys.stderr)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and change the status
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), stream.fileno())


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
        from qwright.graph.placing import place, scratch_folder, writing

        if self.report_file is None:
            return
        self._check_report_file()  # again: the run may have written a folder around it
        text = as_page() if self.wants_page else as_json() + "\n"
        content, path = text.encode(errors="backslashreplace"), self.report_file
        with writing(path):
            if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout
                path.write_bytes(content)
                return
            with scratch_folder(path) as scratch:
                (scratch / "report").write_bytes(content)
                place(scratch / "report", [], path)

    def keep_report_off(self, files: Iterable[object]) -> None:
        """Raise if the report would replace one of the run's inputs or outputs."""
        from qwright.graph.overwriting import paths_among, replaces_input

        if (path := self.report_file) is None:
            return
        others = paths_among(*files)
        taken = {os.path.realpath(f"{other}{end}") for other in others for end in ("", ".data")}
        # An unknown file may be the model's sidecar, whose name only the model knows.
        if (
            os.path.realpath(path) in taken
            or replaces_input(path, others)
            or _holds_no_report(path)
        ):
            raise InputError(f"--report would overwrite {path}. Give the report a name of its own.")

    def _check_report_file(self) -> None:
        if (path := self.report_file) is None:
            return
        self.keep_report_off(self.other_files)
        existing = next(p for p in (path, *path.absolute().parents) if os.path.lexists(p))
        if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
            raise InputError(
                f"Cannot write the report to {path}. Name a file in a writable folder."
            )

    def _show(self, report: Report) -> None:
        from qwright.cli.terminal import print_report, print_warnings

        with printing():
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
