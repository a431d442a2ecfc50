"""The options of `quantize` that shape a plan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from qwright.report import InputError, unknown_name
from qwright.targets import Target

ACTIVATIONS = ("uint8", "int8", "uint16", "int16")
RANGES = ("static", "dynamic")
CALIBRATIONS = ("search", "minmax", "percentile")
# By effort: the most samples, and multiply-adds in all, with which to measure sensitivities.
PROBING = {"low": (0, 0), "normal": (8, 3e11), "high": (32, 3e12)}


@dataclass(frozen=True)
class Settings:
    target: Target
    keep: Sequence[re.Pattern[str]] = ()
    has_data: bool = False
    activations: str = "uint8"
    ranges: str | None = None  # None lets the plan choose for each layer
    calibration: str = "search"
    reduce_range: bool = False
    effort: str = "normal"

    def __post_init__(self) -> None:
        for kind, given, known in (
            ("activation type", self.activations, ACTIVATIONS),
            ("kind of range", self.ranges or RANGES[0], RANGES),
            ("calibration", self.calibration, CALIBRATIONS),
            ("effort", self.effort, PROBING),
        ):
            if given not in known:
                raise unknown_name(kind, given, known)
        if self.activations != "uint8" and self.ranges == "dynamic":
            raise InputError("Dynamic ranges give uint8. Leave out --activations or --ranges.")
        if not self.has_data and (self.is_static_only or self.calibration != "search"):
            raise InputError("Static ranges are measured on samples. Give --data.")

    @property
    def is_static_only(self) -> bool:
        return self.ranges == "static" or self.activations != "uint8"

    @property
    def highest_weight(self) -> int:
        return 63 if self.reduce_range else 127
