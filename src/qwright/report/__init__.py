"""What qwright tells its user, as plain data: the report and the errors."""

from qwright.report.errors import InputError, QwrightError, VerificationError
from qwright.report.records import (
    Change,
    Decline,
    Fidelity,
    ModelSummary,
    OutputError,
    Report,
    Status,
    Verification,
)
from qwright.report.wording import brief, counted, listed, progress, unknown_name

__all__ = [
    "Change",
    "Decline",
    "Fidelity",
    "InputError",
    "ModelSummary",
    "OutputError",
    "QwrightError",
    "Report",
    "Status",
    "Verification",
    "VerificationError",
    "brief",
    "counted",
    "listed",
    "progress",
    "unknown_name",
]
