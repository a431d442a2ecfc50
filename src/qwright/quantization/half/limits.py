"""What a 16-bit float type can hold."""

from dataclasses import dataclass

import ml_dtypes
import onnx_ir as ir


@dataclass(frozen=True)
class Limits:
    largest: float
    smallest: float  # normal. GPUs may flush what is under it.
    whole: int  # up to which it holds every integer

    @staticmethod
    def of(half: ir.DataType) -> "Limits":
        info = ml_dtypes.finfo(half.numpy())  # type: ignore[no-untyped-call]
        return Limits(float(info.max), float(info.tiny), 2 << info.nmant)
