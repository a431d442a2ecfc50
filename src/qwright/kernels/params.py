"""`QuantParams`: how real numbers map to stored codes."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from qwright.kernels.formats import FORMATS, Array, DType, Integer
from qwright.kernels.linear import dequantize_linear, quantize_linear


@dataclass(frozen=True, eq=False)
class QuantParams:
    """Scale, zero point and granularity. Equal when their values and types are.

    The zero point is always stated, and its type is the storage type. Parameters for a whole
    tensor are scalars, with no axis and no block size, however they were written.
    """

    scale: Array
    zero_point: Array
    axis: int | None = None
    block_size: int = 0

    def __post_init__(self) -> None:
        whole_tensor = self.scale.shape in ((), (1,))
        if whole_tensor:
            object.__setattr__(self, "axis", None)
            object.__setattr__(self, "block_size", 0)
        for name in ("scale", "zero_point"):
            view = np.asarray(getattr(self, name)).reshape(() if whole_tensor else self.scale.shape)
            view.flags.writeable = False
            object.__setattr__(self, name, view)

    @property
    def storage(self) -> DType:
        return self.zero_point.dtype

    @property
    def code_range(self) -> tuple[int, int] | None:
        """The lowest and highest code of an integer storage type."""
        storage = FORMATS.get(self.storage)
        return (storage.lowest, storage.highest) if isinstance(storage, Integer) else None

    def difference(self, other: "QuantParams") -> str | None:
        """The first way in which two sets of parameters differ, in words."""
        if self.scale.dtype != other.scale.dtype:
            return f"the scale types differ ({self.scale.dtype} and {other.scale.dtype})"
        if self.storage != other.storage:
            return f"the storage types differ ({self.storage} and {other.storage})"
        if self.axis != other.axis:
            return "the axes differ"
        if self.block_size != other.block_size:
            return "the block sizes differ"
        if not _same_bits(self.scale, other.scale):
            return "the scales differ"
        if not _same_bits(self.zero_point, other.zero_point):
            return "the zero points differ"
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantParams) and self.difference(other) is None

    def __hash__(self) -> int:
        return hash((self.scale.tobytes(), self.storage, self.axis, self.block_size))

    def quantize(
        self, x: Array, *, saturate: bool = True, precision: npt.DTypeLike | None = None
    ) -> Array:
        return quantize_linear(
            x,
            self.scale,
            self.zero_point,
            axis=self.axis or 0,
            block_size=self.block_size,
            saturate=saturate,
            precision=precision,
        )

    def dequantize(self, codes: Array, dtype: npt.DTypeLike | None = None) -> Array:
        return dequantize_linear(
            codes,
            self.scale,
            self.zero_point,
            axis=self.axis or 0,
            block_size=self.block_size,
            dtype=dtype,
        )


def _same_bits(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()
