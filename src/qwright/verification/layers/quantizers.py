"""The quantizers of a layer's activations: what they clip, what they round, and what they see."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import Q, operator, required
from qwright.graph.qdq import quant_params
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.report import TensorHistogram
from qwright.verification.layers.noise import power
from qwright.verification.layers.points import Point

DYNAMIC = "DynamicQuantizeLinear"
_BINS = 64
_FARTHEST = 32  # nodes before a layer's result


@dataclass
class Quantizer:
    """The sums are over samples."""

    tensor: str  # of the result: what it reads, or for a layer's output what it gives
    grid: QuantParams | None  # None where the range is found at run time
    signal: float = 0
    clipping: float = 0
    rounding: float = 0

    @property
    def ends(self) -> tuple[float, float] | None:
        if self.grid is None or (codes := self.grid.code_range) is None:
            return None
        low, high = ((code - int(self.grid.zero_point)) * float(self.grid.scale) for code in codes)
        return min(low, high), max(low, high)

    def add(self, values: Array, places: Array | None, gain: Array | None = None) -> None:
        """The values are quantized with their channels times `gain`."""
        if self.grid is None or (ends := self.ends) is None:
            return
        given = values if gain is None else values * gain
        held = np.clip(given, *ends)
        errors = [held - given, np.rint(held / self.grid.scale) * self.grid.scale - held]
        errors = errors if gain is None else [error / gain for error in errors]
        signal, clipping, rounding = (
            power(array if places is None else array[places]) for array in (values, *errors)
        )
        self.signal += signal
        self.clipping += clipping
        self.rounding += rounding

    def histogram(self, name: str, arrays: Callable[[], Iterator[Array]]) -> TensorHistogram | None:
        extremes = [
            float(end) for array in arrays() if array.size for end in (array.min(), array.max())
        ]
        if not extremes:
            return None
        start, stop = min(extremes), max(extremes)
        stop = max(stop, start + max(abs(start), 1) * 1e-6)
        low, high = self.ends or (None, None)
        counts, clipped = np.zeros(_BINS, np.int64), 0
        for array in arrays():
            counts += np.histogram(array.astype(np.float64), _BINS, (start, stop))[0]
            if self.grid is not None and low is not None and high is not None:
                slack = float(self.grid.scale) / 2  # within which it is only rounded
                clipped += int(np.count_nonzero((array < low - slack) | (array > high + slack)))
        share = clipped / int(counts.sum())
        return TensorHistogram(name, start, stop, counts.tolist(), low, high, share)


def quantizers_before(
    point: Point, stops: Collection[ir.Value], constants: Collection[ir.Value]
) -> list[Quantizer]:
    """Between the result's node and the twins that it reads."""
    found, seen, pending = [], {point.node}, [point.node]
    while pending and len(seen) < _FARTHEST:
        for value in pending.pop(0).inputs:
            node = (
                None if value is None or value in stops or value in constants else value.producer()
            )
            if node is None or node in seen or operator(node) in ("Shape", "Size"):
                continue
            seen.add(node)
            pending.append(node)
            grid = quant_params(node, None, None) if operator(node) == Q else None
            if operator(node) == DYNAMIC or (grid is not None and grid.scale.ndim == 0):
                found.append(Quantizer(str(required(node).name), grid))
    return found


def shares(quantizers: Sequence[Quantizer]) -> tuple[float, float] | None:
    """Clipping and rounding noise, each over the power of the tensor that is quantized."""
    static = [quantizer for quantizer in quantizers if quantizer.signal > 0]
    if not static:
        return None
    return sum(q.clipping / q.signal for q in static), sum(q.rounding / q.signal for q in static)
