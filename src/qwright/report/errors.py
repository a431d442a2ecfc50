"""The errors that qwright raises on purpose. Each message names the cause and the way out."""

from qwright.report.records import Report


class QwrightError(Exception):
    """The base of qwright's own errors."""


class InputError(QwrightError, ValueError):
    """A model, data set, option or output path that qwright cannot work with."""


class NothingToDo(InputError):
    """The model lacks what was to be changed, which an optional step of a recipe forgives."""


class VerificationError(QwrightError):
    """The result failed its check, and nothing was written."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])
