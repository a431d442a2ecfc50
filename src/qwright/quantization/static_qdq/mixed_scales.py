"""Find the nodes that join parts of different scales, which no one range can serve.

A detector ends by joining boxes in pixels to scores under 1. Left in float, that Concat reads each
part with a scale of its own.
"""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import is_weight
from qwright.graph.operators import MOVES_DATA, operator
from qwright.kernels.formats import Array
from qwright.quantization.calibration.observers import Calibration
from qwright.quantization.calibration.sequential import Observer, Sample, run_sequentially
from qwright.verification.output_parts import OutputParts

MIXED_SCALES = "the parts of its tensor differ too much in size to share a scale"
_CARRIERS = MOVES_DATA | {"Concat", "Add", "Sub", "Mul", "Div", "Where"}
_SAMPLES = 4
_DEPTH = 8  # nodes before an output


class _Values(list[Array]):
    def merge(self, other: "_Values") -> None:
        self.extend(other)


class _ValueObserver(Observer[_Values]):
    def start(self) -> _Values:
        return _Values()

    def add(self, statistics: _Values, tensor: Array, sample: Sample) -> None:
        statistics.extend([tensor] * (tensor.dtype == np.float32))


def nodes_with_mixed_scales(calibration: Calibration) -> set[ir.Node]:
    """Return the last nodes before an output that has parts, back to where those parts meet."""
    model, samples = calibration.model, calibration.samples.spread(_SAMPLES)
    parts = samples.judge.parts
    ends = [v for v in model.graph.outputs if v.name in parts and parts[str(v.name)].is_mixed]
    candidates, front = dict.fromkeys(ends), ends
    for _ in range(_DEPTH):
        nodes = filter(_is_carrier, map(ir.Value.producer, front))
        front = [v for node in nodes if node for v in node.inputs if v and not is_weight(v)]
        candidates |= dict.fromkeys(front)
    names = {str(v.name): v for v in candidates if _is_carrier(v.producer())}
    if not names:
        return set()
    observers = [_ValueObserver(name, name) for name in names]
    seen = run_sequentially(model, observers, samples, calibration.cache.scratch)
    mixed = {*ends, *(names[x.tensor] for x, arrays in seen if OutputParts.of(arrays).is_mixed)}
    found: set[ir.Node] = set()
    while ends:
        if (node := ends.pop().producer()) and _is_carrier(node) and node not in found:
            found.add(node)
            ends += (value for value in node.inputs if value in mixed)
    return found


def _is_carrier(node: ir.Node | None) -> bool:
    return operator(node) in _CARRIERS
