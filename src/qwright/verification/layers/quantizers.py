"""The quantizers of a layer's activations: what they clip, what they round, and what they see."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import Q, operator, required
from qwright.graph.qdq import quant_params
from qwright.kernels.formats import FLOAT32, Array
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

    def add(self, values: Array, places: Array | None, gain: Array | None = None) -> None:
        """The values are quantized with their channels times `gain`."""
        if (steps := self._steps(values.ndim)) is None:
            return
        low, high, step = steps if gain is None else (each / gain for each in steps)
        held = np.clip(values, low, high)
        signal, clipping, rounding = (
            power(array if places is None else array[places])
            for array in (values, held - values, np.rint(held / step) * step - held)
        )
        self.signal += signal
        self.clipping += clipping
        self.rounding += rounding

    def histogram(self, name: str, arrays: Callable[[], Iterator[Array]]) -> TensorHistogram | None:
        """NaN marks the places that do not count. Ranges by channel show as the widest."""
        start, stop = math.inf, -math.inf
        for array in arrays():
            start = min(start, float(np.fmin.reduce(array, None, initial=math.inf)))
            stop = max(stop, float(np.fmax.reduce(array, None, initial=-math.inf)))
        if start > stop:
            return None
        stop = max(stop, start + max(abs(start), 1) * 1e-6)
        counts, clipped, steps = np.zeros(_BINS, np.int64), 0, None
        for array in arrays():
            counts += np.histogram(array.astype(np.float64), _BINS, (start, stop))[0]
            if (steps := self._steps(array.ndim)) is not None:
                low, high, step = steps
                clipped += int(
                    np.count_nonzero(np.abs(array - np.clip(array, low, high)) > step / 2)
                )
        least = None if steps is None else float(steps[0].min())
        most = None if steps is None else float(steps[1].max())
        share = clipped / int(counts.sum())
        return TensorHistogram(name, start, stop, counts.tolist(), least, most, share)

    def _steps(self, rank: int) -> tuple[Array, Array, Array] | None:
        """The lowest and highest value and the step, shaped to fit a tensor."""
        if (grid := self.grid) is None or (codes := grid.code_range) is None:
            return None
        shape = () if grid.axis is None else (-1, *[1] * (rank - 1 - grid.axis % rank))
        step, zero = (x.astype(FLOAT32).reshape(shape) for x in (grid.scale, grid.zero_point))
        return (codes[0] - zero) * step, (codes[1] - zero) * step, step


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
            if operator(node) == DYNAMIC or (grid is not None and not grid.block_size):
                found.append(Quantizer(str(required(node).name), grid))
    return found


def shares(quantizers: Sequence[Quantizer]) -> tuple[float, float] | None:
    """Clipping and rounding noise, each over the power of the tensor that is quantized."""
    static = [quantizer for quantizer in quantizers if quantizer.signal > 0]
    if not static:
        return None
    return sum(q.clipping / q.signal for q in static), sum(q.rounding / q.signal for q in static)
