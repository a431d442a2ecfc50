"""The options of `quantize` that shape a plan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from qwright.kernels.blocks import BlockFormat
from qwright.report import InputError, unknown_name
from qwright.targets import Target

FORMATS = ("int8", "int4", "int2")
BLOCK_SIZE = 32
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
    to: str = "int8"
    weight_only: bool = False
    block_size: int | None = None
    symmetric: bool = False
    accuracy_level: int | None = None

    def __post_init__(self) -> None:
        for kind, given, known in (
            ("format", self.to, FORMATS),
            ("activation type", self.activations, ACTIVATIONS),
            ("kind of range", self.ranges or RANGES[0], RANGES),
            ("calibration", self.calibration, CALIBRATIONS),
            ("effort", self.effort, PROBING),
        ):
            if given not in known:
                raise unknown_name(kind, given, known)
        self._check_block_options()
        if self.activations != "uint8" and self.ranges == "dynamic":
            raise InputError("Dynamic ranges give uint8. Leave out --activations or --ranges.")
        if not self.has_data and (self.is_static_only or self.calibration != "search"):
            raise InputError("Static ranges are measured on samples. Give --data.")

    def _check_block_options(self) -> None:
        for_blocks = {
            "--block-size": self.block_size is not None,
            "--symmetric": self.symmetric,
            "--accuracy-level": self.accuracy_level is not None,
        }
        for_activations = {
            "--activations": self.activations != "uint8",
            "--ranges": self.ranges is not None,
            "--calibration": self.calibration != "search",
            "--reduce-range": self.reduce_range,
        }
        for option, is_given in (for_blocks if self.blocks is None else for_activations).items():
            if is_given and self.blocks is None:
                raise InputError(
                    f"{option} is for blocked weights. Add --to int4 or --weight-only."
                )
            if is_given:
                raise InputError(f"Blocked weights leave activations in float. Leave out {option}.")
        if self.block_size not in (None, *self.target.block_sizes):
            sizes = ", ".join(map(str, self.target.block_sizes))
            raise InputError(f"There is no kernel for blocks of {self.block_size}. Choose {sizes}.")
        if self.accuracy_level not in (None, *range(5)):
            raise InputError("--accuracy-level is 0 to 4: 1 computes in float32, and 4 in int8.")
        if self.accuracy_level is not None and not self.target.has_block_kernels:
            raise InputError(
                f"The {self.target.name} target has no MatMulNBits. Leave out --accuracy-level."
            )

    @property
    def blocks(self) -> BlockFormat | None:
        """None where activations are quantized too."""
        if self.to == "int8" and not self.weight_only:
            return None
        bits, size = int(self.to.removeprefix("int")), self.block_size or BLOCK_SIZE
        return BlockFormat(bits, size, self.symmetric, self.target.has_block_kernels)

    @property
    def product_accuracy_level(self) -> int:
        return self.target.accuracy_level if self.accuracy_level is None else self.accuracy_level

    @property
    def is_static_only(self) -> bool:
        return self.ranges == "static" or self.activations != "uint8"

    @property
    def highest_weight(self) -> int:
        return 63 if self.reduce_range else 127
