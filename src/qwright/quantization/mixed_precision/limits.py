"""What a 16-bit float type can hold."""

from dataclasses import dataclass

import ml_dtypes
import onnx_ir as ir


@dataclass(frozen=True)
class Limits:
    largest: float
    smallest: float  # normal. GPUs may flush what is under it.
    whole: int  # up to which it holds every integer
    mask: float  # two of these and a score still add up to a finite number

    @staticmethod
    def of(half: ir.DataType) -> "Limits":
        info = ml_dtypes.finfo(half.numpy())  # type: ignore[no-untyped-call]
        mask = float(half.numpy().type(-0.458 * float(info.max)))
        return Limits(float(info.max), float(info.tiny), 2 << info.nmant, mask)
