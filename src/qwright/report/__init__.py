"""What qwright tells its user, as plain data: the report and the errors."""

from qwright.report.errors import InputError, QwrightError, VerificationError
from qwright.report.records import (
    Change,
    Decline,
    Fidelity,
    Finding,
    InterfaceChange,
    ModelSummary,
    OutputError,
    PredictionError,
    Report,
    ShapeReport,
    Status,
    StepRecord,
    TensorInfo,
    Verification,
)
from qwright.report.wording import brief, byte_size, counted, listed, progress, unknown_name

__all__ = [
    "Change",
    "Decline",
    "Fidelity",
    "Finding",
    "InputError",
    "InterfaceChange",
    "ModelSummary",
    "OutputError",
    "PredictionError",
    "QwrightError",
    "Report",
    "ShapeReport",
    "Status",
    "StepRecord",
    "TensorInfo",
    "Verification",
    "VerificationError",
    "brief",
    "byte_size",
    "counted",
    "listed",
    "progress",
    "unknown_name",
]
