"""The options of `quantize` that shape a plan."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from qwright.graph.former_names import former_names, former_operators
from qwright.graph.walk import known_names
from qwright.kernels.blocks import BlockFormat
from qwright.report import InputError, unknown_name
from qwright.targets import Target

HALVES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
INTEGERS = ("int8", "int4", "int2")
FORMATS = (*INTEGERS, *HALVES)
_SPELLINGS = {"float16": "fp16", "bfloat16": "bf16"}
BLOCK_SIZE = 32
LONG_BLOCK = 64  # which a size goal may choose for a layer
ACTIVATIONS = ("uint8", "int8", "uint16", "int16")
RANGES = ("static", "dynamic")
CALIBRATIONS = ("search", "minmax", "percentile")


class Probing(NamedTuple):
    """The most with which sensitivities are measured."""

    samples: int
    multiply_adds: float  # in all
    tokens: int  # of a language model for which one whole sample is too much
    text_multiply_adds: float  # for a language model's weights, whose losses vary much by token


PROBING = {
    "low": Probing(0, 0, 0, 0),
    "normal": Probing(8, 3e11, 32, 8e12),
    "high": Probing(32, 3e12, 128, 4e13),
}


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
    mixes_widths: bool = False  # no type was asked for, so some activations may have 16 bits
    decodes: bool = False  # what is no part of an encoder runs once for each token
    has_size_goal: bool = False  # so bytes count for more than time
    is_tried: bool = False  # a plan is run, and repaired if it falls under its floor
    drops_notes: bool = False  # the exporter's, whose bytes are better spent on weights
    spare_bytes: int = 0  # that those notes took
    allow: Sequence[str] = ()  # rules, as for `optimize`
    skip: Sequence[str] = ()
    latency_at: Mapping[str, int] = field(default_factory=dict)  # sizes of the inputs' dims

    def __post_init__(self) -> None:
        for kind, given, known in (
            *(("format", name, FORMATS) for name in self._formats),
            ("activation type", self.activations, ACTIVATIONS),
            ("kind of range", self.ranges or RANGES[0], RANGES),
            ("calibration", self.calibration, CALIBRATIONS),
            ("effort", self.effort, PROBING),
        ):
            if given not in known:
                raise unknown_name(kind, given, known)
        self._check_formats()
        self._check_block_options()
        if self.activations != "uint8" and self.ranges == "dynamic":
            raise InputError("Dynamic ranges give uint8. Leave out --activations or --ranges.")
        if self.is_static_qdq and self.ranges == "dynamic":
            raise InputError(
                f"The {self.target.name} target runs only static ranges. Leave out --ranges."
            )
        if not self.has_data and (self.is_static_only or self.calibration != "search"):
            raise InputError("Static ranges are measured on samples. Give --data.")

    def _check_formats(self) -> None:
        if len(self._formats) > bool(self.integer_format) + bool(self.float_format):
            raise InputError(f"--to {self.to} names two formats for one thing. Try int4,fp16.")
        if self.integer_format and self.half and (not self.blocks or self.float_format != "fp16"):
            raise InputError("Only blocked weights and fp16 go together, as in --to int4,fp16.")
        if self.half and self.float_format not in self.target.halves:
            raise InputError(
                f"The {self.target.name} target does not run {self.float_format}."
                " Choose --target onnx, or another format."
            )
        if self.weight_only and not self.integer_format:
            raise InputError("--weight-only is for integers. Try --to int8,fp16.")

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
        for option, is_given in for_blocks.items():
            if is_given and self.blocks is None:
                raise InputError(
                    f"{option} is for blocked weights. Add --to int4 or --weight-only."
                )
        for option, is_given in for_activations.items():
            if is_given and (self.blocks or self.half):
                raise InputError(f"These formats leave activations in float. Leave out {option}.")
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
    def _formats(self) -> list[str]:
        names = (name.strip().lower() for name in self.to.split(","))
        return [_SPELLINGS.get(name, name) for name in names]

    @property
    def integer_format(self) -> str | None:
        return next((name for name in self._formats if name in INTEGERS), None)

    @property
    def float_format(self) -> str | None:
        return next((name for name in self._formats if name in HALVES), None)

    @property
    def half(self) -> ir.DataType | None:
        return HALVES.get(self.float_format or "")

    @property
    def blocks(self) -> BlockFormat | None:
        """None where activations are quantized too."""
        if (name := self.integer_format) is None or (name == "int8" and not self.weight_only):
            return None
        bits, size = int(name.removeprefix("int")), self.block_size or BLOCK_SIZE
        negative_scales = self.target.has_block_kernels
        return BlockFormat(bits, size, self.symmetric, negative_scales, self.half is not None)

    @property
    def bits(self) -> int:
        """Of the narrowest weights."""
        return int((self.integer_format or "int16").removeprefix("int"))

    @property
    def chooses_block_sizes(self) -> bool:
        return self.block_size is None and self.has_size_goal

    @property
    def may_use_6_bits(self) -> bool:
        """They take two products, and so only a size goal is worth them."""
        is_fast = self.target.has_fast_2_bit_kernel and self.accuracy_level in (None, 4)
        return self.has_size_goal and is_fast and not (self.symmetric or self.half)

    @property
    def is_static_only(self) -> bool:
        return self.ranges == "static" or self.activations != "uint8" or self.is_static_qdq

    @property
    def is_static_qdq(self) -> bool:
        """Whether every tensor is quantized, and not only the inputs of layers."""
        return self.target.quantizes_every_tensor and not (self.blocks or self.half)

    @property
    def highest_weight(self) -> int:
        return 63 if self.reduce_range else 127

    @property
    def mixes_in_blocks(self) -> bool:
        """Whether an int8 plan may use 8-bit MatMulNBits: no option has ruled on its integers."""
        is_ruled = self.ranges or self.reduce_range or self.is_static_only
        return self.target.has_block_kernels and not is_ruled

    def keeps(self, node: ir.Node, weight: ir.Value | None = None) -> bool:
        return any(matches(pattern, node, weight) for pattern in self.keep)


def matches(pattern: re.Pattern[str], node: ir.Node, weight: ir.Value | None = None) -> bool:
    """Return whether a pattern of --keep names a node or its weight, now or formerly."""
    names = [*known_names(node), *former_names(node), *([weight.name or ""] if weight else [])]
    operators = [node.op_type, *former_operators(node)]
    return any(map(pattern.fullmatch, operators)) or any(map(pattern.search, names))
