"""What samples show: tensors out of range, and operators that would magnify their rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import MOVES_DATA, operator
from qwright.kernels.formats import Array
from qwright.quantization.calibration.sequential import (
    Observer,
    Sample,
    observable_nodes,
    run_sequentially,
)
from qwright.quantization.masks import Masks
from qwright.quantization.mixed_precision.limits import Limits
from qwright.quantization.mixed_precision.wiring import Wiring
from qwright.quantization.samples import Samples

_HEADROOM = 4  # over the largest value seen
_MAGNIFIED = 32  # times the usual rounding error: 30 dB
_ABSOLUTE = ("Sin", "Cos", "Tan", "Exp", "Softmax")  # an error passes through whatever the size
_LINEAR = MOVES_DATA | {"Add", "Sub", "Mul", "Div", "Concat", "Resize", "CumSum"}

OVERFLOW = "on the samples, its values come close to the largest {half}"
UNDERFLOW = "on the samples, its values are too small for {half}"
MAGNIFIED = "on the samples, the rounding of its values in {half} would be magnified later"


@dataclass
class Magnitude:
    peak: float = 0
    energy: float = 0
    count: int = 0

    def merge(self, other: "Magnitude") -> None:
        self.peak = max(self.peak, other.peak)
        self.energy, self.count = self.energy + other.energy, self.count + other.count

    @property
    def size(self) -> float:
        return float(np.sqrt(self.energy / max(1, self.count)))


class _MagnitudeObserver(Observer[Magnitude]):
    def start(self) -> Magnitude:
        return Magnitude()

    def add(self, statistics: Magnitude, tensor: Array, sample: Sample) -> None:
        flat = tensor.ravel()
        if not np.isfinite(peak := max(flat.max(), -flat.min())):
            flat = flat[np.isfinite(flat)]
            peak = np.abs(flat).max(initial=0)
        scaled = flat / (peak or 1)  # since a mask's square would overflow
        energy = float(np.einsum("i,i", scaled, scaled)) * float(peak) ** 2
        statistics.merge(Magnitude(float(peak), energy, flat.size))


def observe_magnitudes(
    model: ir.Model, wiring: Wiring, samples: Samples, scratch: Path
) -> dict[ir.Value, Magnitude]:
    written = (value for node in observable_nodes(model.graph) for value in node.outputs)
    values = {
        str(value.name): value
        for value in (*model.graph.inputs, *written)
        if samples.feeds and value in wiring.writer and wiring.is_tensor(value)
    }
    observers = [_MagnitudeObserver(name, name) for name in values]
    found = {x.tensor: own for x, own in run_sequentially(model, observers, samples, scratch)}
    return {value: found[name] for name, value in values.items() if found[name].count}


def observed_hazards(
    seen: Mapping[ir.Value, Magnitude], masks: Masks, limits: Limits
) -> dict[ir.Value, str]:
    found: dict[ir.Value, str] = {}
    sizes = {value: one.size for value, one in seen.items() if value not in masks.values}

    def protect(values: Sequence[ir.Value | None], larger_than: float) -> None:
        """Keep these in float32, and the earlier tensors that are as large."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is not None and value not in found and sizes.get(value, 0) > larger_than:
                found[value] = MAGNIFIED
                if (node := value.producer()) is not None and operator(node) in _LINEAR:
                    pending += node.inputs

    for value, size in sizes.items():
        node = value.producer()
        if seen[value].peak * _HEADROOM > limits.largest:
            found[value] = OVERFLOW
        elif 0 < seen[value].peak < limits.smallest * _HEADROOM:
            found[value] = UNDERFLOW
        if node is not None and operator(node) in _ABSOLUTE:
            protect(node.inputs, _MAGNIFIED)
        elif node is not None and operator(node) in ("Add", "Sub") and size:  # they may cancel
            protect(node.inputs, _MAGNIFIED * size)
    return found
